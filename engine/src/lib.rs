//! A message-passing engine for InfiniBand, RoCE and shared memory.

mod buffer;
mod error;

pub use buffer::{Buffer, Scatter};
pub use error::{Error, ErrorClass, Result};
