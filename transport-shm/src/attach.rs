//! Cross-memory attach: the kernel copies straight between two processes.

use std::{io, ops::Range};

use rustix::{
    io::{Errno, Result},
    process::{PTracer, set_ptracer},
    time::{ClockId, Timespec, clock_gettime},
};

use crate::{node, wire::Address};

/// Yama's usual mode lets only ancestors attach, and ranks are siblings or cousins at best.
pub fn admit_peers() {
    if node::read("/proc/sys/kernel/yama/ptrace_scope").is_some_and(|mode| mode == "1") {
        // If this fails, so do the peers' probes.
        let _ = set_ptracer(PTracer::Any);
    }
}

/// The two buffers of a transfer, as one of its processes sees them.
#[derive(Clone, Copy)]
pub struct Route {
    pub here: u64,
    pub there: u64,
    /// The bytes go from here to there.
    pub outward: bool,
}

/// A peer's address space.
pub struct PeerMemory {
    pid: libc::pid_t,
    id: [u8; 16],
    id_address: u64,
    /// The clock tick in which `pid` was last seen to be the peer.
    verified: Option<Timespec>,
    denied: Option<Errno>,
}

impl PeerMemory {
    pub fn new(pid: libc::pid_t, peer: &Address, own: &Address) -> Self {
        let wanted = pid != 0 && peer.id_address != 0 && own.id_address != 0;
        let denied = (!wanted).then_some(Errno::PERM);
        Self { pid, id: peer.id, id_address: peer.id_address, verified: None, denied }
    }

    /// Checks that the peer's memory can be reached, by reading its id. This is repeated once a
    /// clock tick, so that a process that inherits a dead peer's pid is never written to.
    pub fn probe(&mut self) -> Result<()> {
        if let Some(errno) = self.denied {
            return Err(errno);
        }
        let now = Some(clock_gettime(ClockId::MonotonicCoarse));
        if self.verified != now {
            let mut id = [0_u8; 16];
            let here = id.as_mut_ptr().expose_provenance() as u64;
            let route = Route { here, there: self.id_address, outward: false };
            // SAFETY: `id` is ours to write.
            let read = unsafe { self.copy(route, 0..id.len()) };
            self.denied = read.err().or((id != self.id).then_some(Errno::SRCH));
            self.verified = now;
        }
        self.denied.map_or(Ok(()), Err)
    }

    /// Copies the bytes `part` of a transfer, after a [`Self::probe`].
    ///
    /// # Safety
    /// If the route leads here, that part of the buffer may be written.
    pub unsafe fn copy(&mut self, route: Route, mut part: Range<usize>) -> Result<()> {
        let call = if route.outward { libc::process_vm_writev } else { libc::process_vm_readv };
        while !part.is_empty() {
            let [here, there] = [route.here, route.there].map(|start| libc::iovec {
                iov_base: (start as usize).wrapping_add(part.start) as *mut _,
                iov_len: part.len(),
            });
            // SAFETY: the kernel checks both ranges, and the caller vouches for what is written.
            match unsafe { call(self.pid, &here, 1, &there, 1, 0) } {
                copied @ 1.. => part.start += copied as usize,
                0 => return Err(Errno::FAULT),
                _ => return Err(self.note_failure()),
            }
        }
        Ok(())
    }

    fn note_failure(&mut self) -> Errno {
        let errno = Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
        // These are about one buffer, such as a device's memory. Others are about the peer.
        if !matches!(errno, Errno::FAULT | Errno::NOMEM) {
            self.denied = Some(errno);
        }
        errno
    }
}
