//! The state that an endpoint shares with its links.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rustix::{event::epoll, io::Result, rand};
use twill_transport::{
    Access, Error, Identity, Mapping, Region, RegisteredMemory, Registry, descriptors,
    settings::{SHM_HEAP, SHM_SINGLE_COPY, Settings},
    valgrind,
};

use crate::{
    barrier_budget::BarrierBudget,
    doorbell::Doorbell,
    fd_passing::Exports,
    heap,
    huge_pages::HugePages,
    segment::Segment,
    sync::register_for_barriers,
    wire::{Address, RemoteAddress, VERSION},
};

/// Identifies a descriptor in the epoll set. Tokens are never reused.
pub type Token = u64;

/// How many links may use their whole data area, which bounds the memory that they touch. Each
/// further VCI adds one.
const LARGE_AREAS: usize = 8;

pub struct Local {
    pub identity: Identity,
    pub address: Address,
    pub doorbell_file: OwnedFd,
    heap_file: Option<Arc<OwnedFd>>,
    pub exports: Exports,
    pub epoll: OwnedFd,
    pub huge_pages: HugePages,
    pub barriers: Arc<BarrierBudget>,
    /// The VCIs of a process share it.
    large_areas_left: Arc<AtomicUsize>,
    /// The number of connection attempts that must be retried.
    connecting_count: AtomicUsize,
    /// A copy of the address's id, which peers read to probe cross-memory attach.
    _id: Box<[u8; 16]>,
}

/// What all VCIs of a process have in common.
struct Process {
    identity: Identity,
    has_membarrier: bool,
    node: [u8; 16],
    single_copy: bool,
    heap_file: Option<Arc<OwnedFd>>,
    huge_pages: HugePages,
    large_areas_left: Arc<AtomicUsize>,
}

impl Local {
    pub fn new(identity: Identity, settings: &Settings) -> Result<(Self, Segment<Doorbell>)> {
        let single_copy = settings.value(&SHM_SINGLE_COPY);
        let wants_heap = single_copy && settings.value(&SHM_HEAP);
        let shared = Process {
            identity,
            has_membarrier: register_for_barriers(),
            // Zeros if the boot id is unknown, in which case peers simply try to connect.
            node: twill_transport::boot_id().unwrap_or(0).to_be_bytes(),
            single_copy,
            heap_file: wants_heap.then(heap::enable).flatten(),
            huge_pages: HugePages::new(settings),
            large_areas_left: Arc::new(LARGE_AREAS.into()),
        };
        Self::with(shared)
    }

    /// The state for one more VCI of this process.
    pub fn for_vci(&self) -> Result<(Self, Segment<Doorbell>)> {
        let opened = Self::with(Process {
            identity: self.identity,
            has_membarrier: self.address.has_membarrier != 0,
            node: self.address.node,
            single_copy: self.address.id_address != 0,
            heap_file: self.heap_file.clone(),
            huge_pages: self.huge_pages.for_vci(),
            large_areas_left: self.large_areas_left.clone(),
        })?;
        self.return_large_area();
        Ok(opened)
    }

    fn with(process: Process) -> Result<(Self, Segment<Doorbell>)> {
        let Process { identity, node, heap_file, huge_pages, large_areas_left, .. } = process;
        let mut id = Box::new([0; 16]);
        rand::getrandom(&mut *id, rand::GetRandomFlags::empty())?;
        let address = Address {
            version: VERSION,
            has_membarrier: process.has_membarrier.into(),
            node,
            id: *id,
            id_address: if process.single_copy {
                id.as_ptr().expose_provenance() as u64
            } else {
                0
            },
            shares_heaps: heap_file.is_some().into(),
        };
        let (doorbell, doorbell_file) = Segment::create()?;
        let epoll = descriptors::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let local = Self {
            identity,
            address,
            doorbell_file,
            heap_file,
            exports: Exports::default(),
            epoll,
            huge_pages,
            large_areas_left,
            barriers: Arc::new(BarrierBudget::new()),
            connecting_count: 0.into(),
            _id: id,
        };
        Ok((local, doorbell))
    }

    /// The descriptors passed to a peer: the doorbell, and the heap if there is one.
    pub fn files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [&self.doorbell_file].into_iter().chain(self.heap_file.as_deref()).map(AsFd::as_fd)
    }

    pub fn take_large_area(&self) -> bool {
        self.large_areas_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }

    pub fn return_large_area(&self) {
        self.large_areas_left.fetch_add(1, Relaxed);
    }

    pub fn watch(&self, source: impl AsFd, token: Token) -> Result<()> {
        epoll::add(&self.epoll, source, epoll::EventData::new_u64(token), epoll::EventFlags::IN)
    }

    /// As [`Self::watch`], for one event.
    pub fn watch_once(&self, source: impl AsFd, token: Token) -> Result<()> {
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
        epoll::add(&self.epoll, source, epoll::EventData::new_u64(token), flags)
    }

    /// Closing is not enough while a link or a forked child holds the descriptor.
    pub fn unwatch(&self, source: impl AsFd) {
        let _ = epoll::delete(&self.epoll, source);
    }

    pub fn begin_connecting(&self) {
        self.connecting_count.fetch_add(1, Relaxed);
    }

    pub fn end_connecting(&self) {
        self.connecting_count.fetch_sub(1, Relaxed);
    }

    pub fn is_connecting(&self) -> bool {
        self.connecting_count.load(Relaxed) > 0
    }
}

/// Peers can reach all of a process's memory or none, so an address is all that they need.
impl Registry for Local {
    unsafe fn register(
        &self,
        region: Region,
        access: Access,
    ) -> std::result::Result<RegisteredMemory, Error> {
        self.huge_pages.record_use(region);
        if access == Access::ReadWrite {
            valgrind::mark_defined(region);
        }
        let (address, offset) = (region.start.expose_provenance() as u64, heap::offset_of(region));
        Ok(RegisteredMemory { key: RemoteAddress { address, offset }.into(), guard: None })
    }

    fn allocate(&self, len: usize) -> Option<Box<dyn Mapping>> {
        self.heap_file.as_ref()?;
        Some(Box::new(heap::allocate(len)?))
    }
}
