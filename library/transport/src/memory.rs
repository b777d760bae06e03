//! Remote memory access: rendezvous and one-sided communication share it.

use bytemuck::{Pod, Zeroable};
use std::sync::atomic::AtomicU64;

use crate::{Error, Mapping};

/// Registers this process's memory for remote access.
pub trait Registry: Send + Sync {
    /// Lets peers that have the key access `region`, until the result is dropped.
    ///
    /// [`Error::Refused`] means that the caller should copy instead.
    ///
    /// # Safety
    /// The region stays mapped until the result is dropped, and peers may access it meanwhile.
    unsafe fn register(&self, region: Region, access: Access) -> Result<RegisteredMemory, Error>;

    /// Promises that `region` keeps its pages until the guard is dropped, so that registrations
    /// inside it may be cached for the next transfer.
    ///
    /// # Safety
    /// The promise is kept.
    unsafe fn cache_registrations(&self, region: Region) -> Option<Box<dyn Send + Sync>> {
        let _ = region;
        None
    }

    /// Allocates `len` bytes, aligned to a page, that this transport moves faster than other
    /// memory.
    fn allocate(&self, len: usize) -> Option<Box<dyn Mapping>> {
        let _ = len;
        None
    }
}

/// How often a transport has found no cached registration for a buffer of this process.
pub static REGISTRATION_MISSES: AtomicU64 = AtomicU64::new(0);

/// A range of this process's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The first byte.
    pub start: *mut u8,
    /// The number of bytes.
    pub len: usize,
}

impl Region {
    /// For a long buffer that is about to be filled: if it has no pages yet, as when it comes straight
    /// from `malloc`, this asks for all at once, which is much quicker than a fault for each.
    pub fn populate_if_fresh(self) {
        /// Looking costs a system call, which is lost in the copy of this much.
        const LONG: usize = 512 << 10;
        if self.len < LONG || cfg!(miri) {
            return;
        }
        let page = rustix::param::page_size();
        let first = self.start.map_addr(|it| it.next_multiple_of(page));
        let (len, mut state) = ((self.len - page) / page * page, 1);
        // SAFETY: neither call changes a byte of the region, and both may fail freely.
        unsafe {
            libc::mincore(first.wrapping_add(len / page / 2 * page).cast(), 1, &mut state);
            if state & 1 == 0 {
                libc::madvise(first.cast(), len, libc::MADV_POPULATE_WRITE);
            }
        }
    }
}

// SAFETY: a region only names memory. Each function that touches it is unsafe and has its terms.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

/// What peers may do with registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Get. The pages may be read-only.
    Read,
    /// Get, put and atomics.
    ReadWrite,
}

/// Memory that peers can access while this value lives.
pub struct RegisteredMemory {
    /// What a peer needs to access it.
    pub key: RemoteKey,
    /// Keeps it registered, if the transport needs that.
    pub guard: Option<Box<dyn Registration>>,
}

/// Keeps memory registered. A key for [`Access::Read`] may stay valid after this is dropped, since
/// the registration may be cached.
pub trait Registration: Send + Sync {
    /// Keeps it out of the cache, because a peer may still use the key when it should not.
    fn revoke(&self) {}
}

/// Names a byte of a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RemoteKey {
    /// The byte's address. Adding to it names a later byte of the same registration.
    pub address: u64,
    /// The transport's own part, such as one key for each port.
    pub rkeys: [u32; 4],
}

/// One access to a peer's memory.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// What to do.
    pub operation: Operation,
    /// The local memory, of any length. For an atomic it is 8 bytes, and receives the old value.
    pub local: Region,
    /// The remote memory.
    pub remote: RemoteKey,
}

/// The kinds of [`Transfer`]. Atomics work on aligned 64-bit words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Reads remote memory.
    Get,
    /// Writes remote memory. When it completes, the bytes are there.
    Put,
    /// Adds to a word.
    FetchAdd(u64),
    /// Replaces a word if it holds `expected`.
    CompareSwap {
        /// The value that must be there.
        expected: u64,
        /// The value to store.
        desired: u64,
    },
}

/// The caller's id for a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransferId(pub u64);
