//! A message-passing engine for InfiniBand, RoCE and shared memory.

pub mod attribute;
mod buffer;
pub mod datatype;
mod error;
mod info;
pub mod op;

pub use buffer::{Buffer, Scatter};
pub use error::{Error, ErrorClass, Result};
pub use info::Info;
