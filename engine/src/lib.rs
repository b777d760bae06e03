//! A message-passing engine for InfiniBand, RoCE and shared memory.

pub mod attribute;
mod buffer;
mod error;
mod info;

pub use buffer::{Buffer, Scatter};
pub use error::{Error, ErrorClass, Result};
pub use info::Info;
