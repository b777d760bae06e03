//! Protection domains and registered memory.

use std::{io, ops::BitOr, ptr, sync::Arc};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use twill_transport::Region;

use super::{Device, Raw, RemoteAddress, Sge, context::extended};
use crate::sys::{self, Blank};

const HUGE_PAGE: usize = 2 << 20;

/// A protection domain: its queue pairs may use its registrations.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<OwnedDomain>);

struct OwnedDomain {
    raw: Raw<sys::ibv_pd>,
    device: Device,
    /// What a parent domain is made of.
    _parts: Option<(ThreadDomain, ProtectionDomain)>,
}

struct ThreadDomain(Raw<sys::ibv_td>, Device);

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        // SAFETY: its parent domain held it, and so is gone.
        extended!(&self.1, dealloc_td).map(|free| unsafe { free(self.0.get()) });
    }
}

impl ProtectionDomain {
    /// Makes a domain on `device`.
    pub fn new(device: &Device) -> io::Result<Self> {
        // SAFETY: the context is open.
        let raw = Raw::new(unsafe { (device.api().ibv_alloc_pd)(device.raw()) })?;
        Ok(Self(Arc::new(OwnedDomain { raw, device: device.clone(), _parts: None })))
    }

    /// The same protection, for queues that need no lock and have a doorbell register of their own
    /// (ibv_alloc_td(3)). `None` if the provider has no thread domains, or no more.
    ///
    /// # Safety
    /// One thread at a time uses the queues that are made in it.
    pub unsafe fn single_threaded(&self) -> Option<Self> {
        let device = self.device();
        let (thread, parent) =
            (extended!(device, alloc_td)?, extended!(device, alloc_parent_domain)?);
        // SAFETY: the context and both domains are alive, and the result keeps them so.
        unsafe {
            let thread = thread(device.raw(), &mut sys::ibv_td_init_attr { comp_mask: 0 });
            let thread = ThreadDomain(Raw::new(thread).ok()?, device.clone());
            let mut wanted = sys::ibv_parent_domain_init_attr::blank();
            (wanted.pd, wanted.td) = (self.raw(), thread.0.get());
            let raw = Raw::new(parent(device.raw(), &mut wanted)).ok()?;
            let (device, _parts) = (device.clone(), Some((thread, self.clone())));
            Some(Self(Arc::new(OwnedDomain { raw, device, _parts })))
        }
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Pins `region` and creates its lkey and rkey (ibv_reg_mr(3)).
    ///
    /// # Safety
    /// While the registration lives the region keeps its pages, and whoever is given a key may use
    /// it as `permissions` allow.
    pub unsafe fn register(
        &self,
        region: Region,
        permissions: AccessFlags,
    ) -> io::Result<MemoryRegion> {
        let (api, start) = (self.device().api(), region.start.cast());
        let required = permissions.0 & !AccessFlags::RELAXED_ORDERING.0;
        // SAFETY: the domain is alive, and the caller is responsible for the region.
        unsafe {
            let raw = Raw::new(match api.ibv_reg_mr_iova2.filter(|_| required != permissions.0) {
                Some(register) => {
                    register(self.raw(), start, region.len, start as u64, permissions.0)
                }
                None => (api.ibv_reg_mr)(self.raw(), start, region.len, required as i32),
            })?;
            let sys::ibv_mr { lkey, rkey, .. } = *raw.get();
            Ok(MemoryRegion { raw, domain: self.clone(), local_key: lkey, remote_key: rkey })
        }
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_pd {
        self.0.raw.get()
    }
}

impl Drop for OwnedDomain {
    fn drop(&mut self) {
        // SAFETY: everything in the domain held it, and so is gone.
        unsafe { (self.device.api().ibv_dealloc_pd)(self.raw.get()) };
    }
}

/// What may be done to memory, besides the local adapter reading it. Combine them with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AccessFlags(pub(super) u32);

impl AccessFlags {
    /// Nothing more. The pages may be read-only.
    pub const LOCAL_READ: Self = Self(0);
    /// Receives, and the results of reads and atomics.
    pub const LOCAL_WRITE: Self = Self(sys::IBV_ACCESS_LOCAL_WRITE);
    /// Peers may read. The pages may be read-only.
    pub const REMOTE_READ: Self = Self(sys::IBV_ACCESS_REMOTE_READ);
    /// Peers may write, which needs and includes local write.
    pub const REMOTE_WRITE: Self = Self(sys::IBV_ACCESS_REMOTE_WRITE | Self::LOCAL_WRITE.0);
    /// Peers may use atomics, which need and include local write.
    pub const REMOTE_ATOMIC: Self = Self(sys::IBV_ACCESS_REMOTE_ATOMIC | Self::LOCAL_WRITE.0);

    /// The adapter's writes may reach memory in any order, though all before a later completion. It
    /// is ignored where it is unknown.
    pub const RELAXED_ORDERING: Self = Self(sys::IBV_ACCESS_RELAXED_ORDERING);

    /// Everything that peers can do on `device`.
    pub fn all(device: &Device) -> Self {
        let copies = Self::REMOTE_READ | Self::REMOTE_WRITE;
        if device.attributes().atomics { copies | Self::REMOTE_ATOMIC } else { copies }
    }
}

impl BitOr for AccessFlags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Pinned memory. Dropping it invalidates its keys.
pub struct MemoryRegion {
    raw: Raw<sys::ibv_mr>,
    domain: ProtectionDomain,
    local_key: u32,
    remote_key: u32,
}

impl MemoryRegion {
    /// Names `part` of the registered region in a request.
    #[inline]
    pub fn segment(&self, part: Region) -> Sge {
        Sge { address: part.start as u64, len: part.len as u32, key: self.local_key }
    }

    /// What a peer needs, besides an address, to reach the region.
    pub fn remote_key(&self) -> u32 {
        self.remote_key
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the registration is alive, and is not used again.
        unsafe { (self.domain.device().api().ibv_dereg_mr)(self.raw.get()) };
    }
}

/// Registered buffers of one size, zeroed, on pages of their own that a forked child does not get.
/// Those are huge pages where there are enough buffers, which spares the adapter's translation cache.
pub struct Buffers {
    /// Before `_pages`, so that it is dropped first.
    registration: MemoryRegion,
    _pages: Pages,
    memory: Region,
    count: usize,
    size: usize,
}

struct Pages(Region);

impl Buffers {
    /// Allocates and registers `count` buffers of `size` bytes.
    pub fn new(
        domain: &ProtectionDomain,
        count: usize,
        size: usize,
        permissions: AccessFlags,
    ) -> io::Result<Self> {
        let len = count.checked_mul(size).ok_or(io::ErrorKind::OutOfMemory)?;
        let writable = ProtFlags::READ | ProtFlags::WRITE;
        let alignment = if len >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let mapped = len.saturating_add(alignment - 1);
        // SAFETY: the mapping is new, holds `memory`, and outlives the registration.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), mapped, writable, MapFlags::PRIVATE)?;
            let _pages = Pages(Region { start: start.cast(), len: mapped });
            mm::madvise(start, mapped, Advice::LinuxDontFork)?;
            let start = start.map_addr(|it| it.next_multiple_of(alignment));
            if alignment == HUGE_PAGE {
                // It fails only on a kernel that has none.
                _ = mm::madvise(start, len / HUGE_PAGE * HUGE_PAGE, Advice::LinuxHugepage);
            }
            let memory = Region { start: start.cast(), len };
            Ok(Self {
                registration: domain.register(memory, permissions)?,
                _pages,
                memory,
                count,
                size,
            })
        }
    }

    /// The number of buffers.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The first `len` bytes of a buffer. Use them only while the adapter does not.
    ///
    /// # Panics
    /// If there is no such buffer, or it is shorter.
    #[inline]
    pub fn region(&self, index: usize, len: usize) -> Region {
        assert!(index < self.count && len <= self.size);
        Region { start: self.memory.start.wrapping_add(index * self.size), len }
    }

    /// [`Self::region`], as a request names it.
    #[inline]
    pub fn segment(&self, index: usize, len: usize) -> Sge {
        self.registration.segment(self.region(index, len))
    }

    /// A buffer's start, as a peer names it.
    pub fn remote(&self, index: usize) -> RemoteAddress {
        RemoteAddress {
            address: self.region(index, 0).start as u64,
            key: self.registration.remote_key,
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole of a mapping that nothing else owns.
        _ = unsafe { mm::munmap(self.0.start.cast(), self.0.len) };
    }
}
