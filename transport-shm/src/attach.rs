//! Single copy between two processes: through a mapping of the peer's heap, or else by cross-memory
//! attach (process_vm_readv(2)), in which the kernel copies.

use std::{io, ops::Range, ptr};

use bytemuck::Pod;
use rustix::{
    io::{Errno, Result},
    process::{PTracer, Pid, set_ptracer},
    time::{ClockId, Timespec, clock_gettime},
};
use twill_transport::{
    Region,
    settings::{SHM_SINGLE_COPY, Settings},
    valgrind,
};

use crate::{heap::PeerHeap, node, wire::Address};

/// Lets the descendants of `ancestor`, such as a launcher, copy directly to and from this process.
///
/// Yama's usual mode lets only ancestors attach, and ranks are not each other's ancestors. Any
/// other peer's messages are then copied through shared memory.
pub fn admit_descendants_of(ancestor: u32, settings: &Settings) {
    if settings.value(&SHM_SINGLE_COPY)
        && node::read("/proc/sys/kernel/yama/ptrace_scope").is_some_and(|mode| mode == "1")
        && let Some(ancestor) = i32::try_from(ancestor).ok().and_then(Pid::from_raw)
    {
        // If this fails, so do the peers' probes.
        let _ = set_ptracer(PTracer::ProcessID(ancestor));
    }
}

/// The two buffers of a transfer, as one of its processes sees them.
#[derive(Clone, Copy)]
pub struct CopyPlan {
    pub local_address: u64,
    pub remote_address: u64,
    /// The copy is from local to remote memory.
    pub is_write: bool,
    /// `remote_address` is an offset in the peer's heap, and not an address.
    pub mapped: bool,
}

/// A peer's address space.
pub struct PeerMemory {
    pid: libc::pid_t,
    id: [u8; 16],
    id_address: u64,
    /// The clock tick in which `pid` was last seen to be the peer.
    verified: Option<Timespec>,
    denied: Option<Errno>,
    shares_heaps: bool,
    /// The peer's heap, once its descriptor has arrived.
    pub heap: Option<PeerHeap>,
}

impl PeerMemory {
    pub fn new(pid: libc::pid_t, peer: &Address, own: &Address) -> Self {
        let wanted = pid != 0 && peer.id_address != 0 && own.id_address != 0;
        let denied = (!wanted).then_some(Errno::PERM);
        let shares_heaps = own.shares_heaps != 0 && peer.shares_heaps != 0;
        let (id, id_address) = (peer.id, peer.id_address);
        Self { pid, id, id_address, verified: None, denied, shares_heaps, heap: None }
    }

    /// Checks that the peer's memory can be reached, by reading its id. This is repeated once a
    /// clock tick, so that a process that inherits a dead peer's pid is never written to.
    pub fn probe(&mut self) -> Result<()> {
        if let Some(errno) = self.denied {
            return Err(errno);
        }
        let now = Some(clock_gettime(ClockId::MonotonicCoarse));
        if self.verified != now {
            self.denied = match self.read::<[u8; 16]>(self.id_address) {
                Ok(id) => (id != self.id).then_some(Errno::SRCH),
                Err(errno) => Some(errno),
            };
            if let Some(errno) = self.denied {
                tracing::debug!(pid = self.pid, %errno, "no cross-memory attach; copying through the ring");
            }
            self.verified = now;
        }
        self.denied.map_or(Ok(()), Err)
    }

    /// Whether the two processes map each other's heaps, as far as is known.
    pub fn shares_heaps(&self) -> bool {
        self.shares_heaps
    }

    /// Whether `len` bytes at `offset` in the peer's heap are mapped here. It maps them if it can.
    pub fn maps(&mut self, offset: u64, len: usize) -> bool {
        let end = (offset as usize).saturating_add(len);
        self.heap.as_mut().is_some_and(|heap| heap.ensure_mapped(end))
    }

    /// Copies the bytes `part` of a transfer.
    ///
    /// # Safety
    /// Unless the copy is a write, that part of the local buffer may be written. If it is mapped,
    /// that part can be read.
    pub unsafe fn copy(&mut self, plan: CopyPlan, part: Range<usize>) -> Result<()> {
        if !plan.mapped {
            self.probe()?;
            // SAFETY: the caller's terms are the same.
            return unsafe { self.attach(plan, part) };
        }
        let is_mapped = self.maps(plan.remote_address, part.end);
        let heap = self.heap.as_ref().filter(|_| is_mapped).ok_or(Errno::FAULT)?;
        let start = ptr::with_exposed_provenance_mut(plan.local_address as usize + part.start);
        let (local_address, offset) =
            (Region { start, len: part.len() }, plan.remote_address as usize + part.start);
        // SAFETY: the caller's promise.
        unsafe { heap.copy(local_address, offset, plan.is_write) }.ok_or(Errno::FAULT)
    }

    fn read<T: Pod>(&mut self, remote_address: u64) -> Result<T> {
        let mut value = T::zeroed();
        let local_address = (&raw mut value).expose_provenance() as u64;
        let plan = CopyPlan { local_address, remote_address, is_write: false, mapped: false };
        // SAFETY: `value` is ours to write, and any bit pattern is valid for it.
        unsafe { self.attach(plan, 0..size_of::<T>()) }.map(|()| value)
    }

    /// # Safety
    /// Unless the copy is a write, that part of the local buffer may be written.
    unsafe fn attach(&mut self, plan: CopyPlan, mut part: Range<usize>) -> Result<()> {
        let call = if plan.is_write { libc::process_vm_writev } else { libc::process_vm_readv };
        while !part.is_empty() {
            let [local_address, remote_address] =
                [plan.local_address, plan.remote_address].map(|start| libc::iovec {
                    iov_base: (start as usize).wrapping_add(part.start) as *mut _,
                    iov_len: part.len(),
                });
            // SAFETY: the kernel checks both ranges, and the caller guarantees that the destination
            // may be written.
            let copy = || unsafe { call(self.pid, &local_address, 1, &remote_address, 1, 0) };
            match if plan.is_write { valgrind::unchecked(copy) } else { copy() } {
                copied @ 1.. => part.start += copied as usize,
                0 => return Err(Errno::FAULT),
                _ => return Err(self.record_failure()),
            }
        }
        Ok(())
    }

    #[cold]
    fn record_failure(&mut self) -> Errno {
        let errno = Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
        tracing::debug!(pid = self.pid, %errno, "a cross-memory copy failed");
        // These are about one buffer, such as a device's memory. Others are about the peer.
        if !matches!(errno, Errno::FAULT | Errno::NOMEM) {
            self.denied = Some(errno);
        }
        errno
    }
}
