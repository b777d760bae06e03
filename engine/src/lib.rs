//! A message-passing engine for InfiniBand, RoCE and shared memory.

pub mod attribute;
mod buffer;
pub mod collective;
mod comm;
pub mod datatype;
mod error;
mod info;
pub mod op;
mod process;
mod protocol;
pub mod raw;
mod request;
mod runtime;

pub use buffer::{Buffer, Scatter};
pub use error::{Error, ErrorClass, Result};
pub use info::Info;
