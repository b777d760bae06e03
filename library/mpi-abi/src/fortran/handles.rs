//! Handles behind a pointer. Fortran's have 32 bits, and C's may have 64.
//!
//! Only a handle that has changed is written back, since a program may pass a constant where it
//! knows that none will.

use std::ffi::c_void;

use smallvec::SmallVec;
use twill::raw::Comm;

use crate::{
    abi::ABI,
    handle::Handle,
    objects::{Communicator, Object},
};

/// One handle, as wide as a pointer. C may use either half or all of it.
pub struct WideHandle {
    original: *mut Handle,
    before: Handle,
    wide: usize,
}

impl WideHandle {
    #[inline(always)]
    pub unsafe fn read(original: *mut c_void) -> Self {
        Self::new(original, *original.cast())
    }

    /// For a result, whose place may be uninitialized.
    #[inline(always)]
    pub fn unread(original: *mut c_void) -> Self {
        Self::new(original, Handle::NONE)
    }

    #[inline(always)]
    fn new(original: *mut c_void, before: Handle) -> Self {
        Self { original: original.cast(), before, wide: before.widened() }
    }

    #[inline(always)]
    pub fn as_mut_ptr(&mut self) -> *mut usize {
        &raw mut self.wide
    }

    #[inline(always)]
    pub unsafe fn write_back(&self) {
        let after = Handle(self.wide as u32);
        if after != self.before {
            *self.original = after;
        }
    }
}

/// An array of handles. The MPICH ABI needs no copy.
pub struct WideHandles {
    original: *mut Handle,
    was_read: bool,
    wide: SmallVec<[usize; 64]>,
}

impl WideHandles {
    #[inline]
    pub unsafe fn read(original: *mut c_void, len: i64) -> Self {
        let original = original.cast::<Handle>();
        let wide = Self::indices(len).map(|index| original.add(index).read().widened()).collect();
        Self { original, was_read: true, wide }
    }

    /// For results, whose places may be uninitialized.
    pub fn unread(original: *mut c_void, len: i64) -> Self {
        let wide = Self::indices(len).map(|_| Handle::NONE.widened()).collect();
        Self { original: original.cast(), was_read: false, wide }
    }

    /// The C function refuses a negative length.
    #[inline]
    fn indices(len: i64) -> std::ops::Range<usize> {
        0..if ABI.is_mpich() { 0 } else { len.max(0) as usize }
    }

    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        if ABI.is_mpich() { self.original.cast() } else { self.wide.as_mut_ptr().cast() }
    }

    #[inline]
    pub unsafe fn write_back(&self) {
        for (index, &wide) in self.wide.iter().enumerate() {
            let (place, after) = (self.original.add(index), Handle(wide as u32));
            if after != if self.was_read { *place } else { Handle::NONE } {
                *place = after;
            }
        }
    }
}

// The lengths of arrays that a communicator decides. For an invalid one they are 0, and the C
// function reports the error.

unsafe fn find<'a>(comm: Handle) -> Option<&'a Comm> {
    Communicator::find(comm)?.raw().ok()
}

/// The number of processes that a rank of `comm` sends to.
pub unsafe fn peers(comm: Handle) -> i64 {
    find(comm).map_or(0, |comm| comm.remote_group().unwrap_or(comm.group()).size().into())
}

/// The numbers of sources and of destinations in the topology of `comm`.
pub unsafe fn degrees(comm: Handle) -> (i64, i64) {
    let neighbours = find(comm).and_then(|comm| comm.neighbours().ok());
    neighbours.map_or((0, 0), |(from, to)| (from.len() as i64, to.len() as i64))
}

/// Whether this process is the one whose arguments to a spawn count.
pub unsafe fn is_root(root: i32, comm: Handle) -> bool {
    find(comm).is_some_and(|comm| comm.rank() == root as u32)
}
