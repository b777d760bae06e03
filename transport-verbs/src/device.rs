//! A safe layer over libibverbs, with no policy of its own.
//!
//! Start from [`Library::load`]. Each object keeps alive what it was made from, so they may be
//! dropped in any order. Handles are cheap to clone, and any thread may use them. Giving memory to
//! the adapter is `unsafe`, and so is making an object that has no lock.
//!
//! Each extended interface is used where the provider has it, and the plain call elsewhere.

mod completion;
mod context;
mod event;
mod library;
mod memory;
mod mlx5;
mod port;
mod queue_pair;
mod request;

use std::{
    ffi::{c_char, c_int},
    io,
    os::fd::BorrowedFd,
    ptr::NonNull,
};

pub use completion::{
    Completion, CompletionChannel, CompletionError, CompletionQueue, Received, WorkCompletion,
};
pub use context::{Device, DeviceAttributes};
pub use event::Event;
#[cfg(feature = "strict")]
pub(crate) use library::Provider;
pub use library::{ForkSupport, Library};
pub use memory::{AccessFlags, Buffers, MemoryRegion, ProtectionDomain};
pub use port::{Gid, GidEntry, GidKind, LinkLayer, Mtu, PartitionKey, Port, PortState};
pub use queue_pair::{
    AddressHandle, GlobalRoute, Path, QueuePair, QueuePairConfig, QueuePairState, QueuePairType,
    ReceiveQueue, Route,
};
pub use request::{Opcode, RemoteAddress, SendRequest, Sge, SharedReceiveQueue};

/// An object of the library, which its holder keeps alive.
struct Raw<T>(NonNull<T>);

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        Self(self.0)
    }
}

// SAFETY: libibverbs lets any thread use any object, and locks inside where it must.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    /// Takes the result of a call that returns null and sets `errno` when it fails.
    fn new(pointer: *mut T) -> io::Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(io::Error::last_os_error)
    }

    #[inline]
    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Takes the result of a call that returns an error number, or, with some providers, -1.
#[inline]
fn check(code: c_int) -> io::Result<()> {
    #[cold]
    fn error(code: c_int) -> io::Error {
        match code {
            -1 => io::Error::last_os_error(),
            _ => io::Error::from_raw_os_error(code.saturating_abs()),
        }
    }
    if code == 0 { Ok(()) } else { Err(error(code)) }
}

fn text(characters: &[c_char]) -> String {
    let bytes: &[u8] = bytemuck::cast_slice(characters);
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

fn never_block(descriptor: BorrowedFd<'_>) -> io::Result<()> {
    use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
    Ok(fcntl_setfl(descriptor, fcntl_getfl(descriptor)? | OFlags::NONBLOCK)?)
}
