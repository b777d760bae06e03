//! userfaultfd(2), used only for its reports of changes to the address space.
//!
//! Ranges are registered in write-protect mode and no page is ever protected, so no fault is
//! intercepted. A call that unmaps, moves or discards registered pages blocks until its event is read.

use std::{
    ffi::{c_int, c_ulong},
    io,
    ops::Range,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use rustix::io::Errno;

// The numbers of `linux/userfaultfd.h`, which x86-64 and AArch64 share.
pub const API: c_ulong = 0xc018_aa3f;
pub const REGISTER: c_ulong = 0xc020_aa00;
const UNREGISTER: c_ulong = 0x8010_aa01;
const WRITEPROTECT: c_ulong = 0xc018_aa06;
const VERSION: u64 = 0xaa;
const USER_MODE_ONLY: c_int = 1;
const FEATURE_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const FEATURE_EXACT_ADDRESS: u64 = 1 << 11;
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const MODE_DO_NOT_WAKE: u64 = 1 << 1;
const EVENT_REMAP: u8 = 0x14;

pub struct Userfaultfd(OwnedFd);

impl Userfaultfd {
    pub fn open() -> io::Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the call takes no pointer.
        let opened = match unsafe { libc::syscall(libc::SYS_userfaultfd, flags) } {
            -1 => return Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new.
            descriptor => Self(unsafe { OwnedFd::from_raw_fd(descriptor as c_int) }),
        };
        let [_, features, _] = opened.call(API, [VERSION, FEATURE_REMAP_REMOVE_UNMAP, 0])?;
        // Older kernels keep a flag and not a count of unread events. The feature is from 5.18, and
        // marks distributions' backports.
        if features & FEATURE_EXACT_ADDRESS == 0 && twill_transport::kernel_version() < [5, 15] {
            return Err(io::Error::other("Linux is older than 5.15"));
        }
        Ok(opened)
    }

    /// Not through `ioctl`, which [`super::interpose`] replaces.
    fn call<const N: usize>(&self, request: c_ulong, mut words: [u64; N]) -> io::Result<[u64; N]> {
        debug_assert_eq!(request >> 16 & 0xff, size_of_val(&words) as c_ulong);
        // SAFETY: each request's structure is that many words, and none changes a page.
        match unsafe { libc::syscall(libc::SYS_ioctl, self.0.as_raw_fd(), request, &mut words) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(words),
        }
    }

    /// Fails with `EBUSY` if another userfaultfd has any of the pages.
    pub fn register(&self, pages: &Range<usize>) -> io::Result<()> {
        self.call(REGISTER, [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0])
            .map(drop)
    }

    /// Leaves the pages alone if another userfaultfd has any. Old kernels would take them from it.
    pub fn unregister(&self, pages: &Range<usize>) {
        if self.register(pages).is_ok() {
            _ = self.call(UNREGISTER, [pages.start as u64, pages.len() as u64]);
        }
    }

    /// Fails with `EAGAIN` if a change has begun whose event is unread. `page` is a registered one.
    pub fn check_for_changes(&self, page: &Range<usize>) -> io::Result<()> {
        self.call(WRITEPROTECT, [page.start as u64, page.len() as u64, MODE_DO_NOT_WAKE]).map(drop)
    }

    /// Passes on the pages that waiting events are about. It neither allocates nor frees.
    pub fn read_events(&self, mut changed: impl FnMut(Range<usize>)) -> Result<(), Errno> {
        let mut events = [[0u64; 4]; 16];
        let len = rustix::io::read(&self.0, bytemuck::cast_slice_mut::<_, u8>(&mut events))?;
        for &[kind, first, second, third] in &events[..len / size_of::<[u64; 4]>()] {
            let end = if kind.to_ne_bytes()[0] == EVENT_REMAP { first + third } else { second };
            changed(first as usize..end as usize);
        }
        Ok(())
    }
}

impl AsFd for Userfaultfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
