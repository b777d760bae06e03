//! The safe, typed API: lifetimes and marker types carry the raw layer's safety contracts.

mod collective;
mod communicator;
mod completion;
mod creation;
mod dynamic;
mod fault_tolerance;
mod file;
mod intercommunicator;
mod locality;
mod memory;
mod metadata;
mod partitioned;
mod point_to_point;
mod request;
mod scope;
mod session;
mod topology;
mod universe;
mod window;

use bytemuck::Pod;
pub use collective::Collectives;
pub use communicator::Communicator;
pub use completion::{test_all, test_any, test_some, wait_all, wait_any, wait_some};
pub use creation::Duplication;
pub use dynamic::Port;
pub use fault_tolerance::Underway;
pub use file::File;
pub use intercommunicator::Intercommunicator;
pub use locality::{Cpus, Locality, Resource};
pub use memory::Memory;
pub use partitioned::{Partition, PartitionedReceive, PartitionedSend};
pub use point_to_point::Message;
pub use request::Request;
pub use scope::Scope;
pub use session::Session;
pub use universe::{
    Funneled, Multiple, Threading, Universe, check_settings, init, init_multiple, init_with,
};
pub use window::{Epoch, Lock, Window};

use crate::{Buffer, buffer::lend_mut};

/// # Safety
/// Nothing writes `data` until the operation given the result is complete, and that one only sends.
#[inline(always)]
unsafe fn lend<E: Pod>(data: &[E]) -> Buffer {
    // SAFETY: the caller's promise.
    unsafe { Buffer::contiguous(data.as_ptr().cast(), size_of_val(data)) }
}
