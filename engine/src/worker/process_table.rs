//! The process table: the worlds that this process knows, and its state for each peer.
//!
//! Threads find a peer with no lock, so entries are never freed. The entry of a world that nothing
//! refers to any more is reset instead, and the next new world gets it and its index.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use once_cell::race::OnceBox;
use rustc_hash::FxHashMap;
use twill_matching::Handover;
use twill_transport::{JobKey, ProcessName, WorldName};

use super::{EndpointAddress, MOST_VCIS, Protocols, lock, sparse::Sparse};
use crate::group::{Address, WorldRef};

/// A peer on one VCI. That is in the top byte of the rank, and only this world has any but the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EndpointId(Address);

impl EndpointId {
    const RANKS: u32 = ProcessName::MAX_WORLD_SIZE;

    #[inline(always)]
    pub(crate) fn new(peer: Address, vci: u8) -> Self {
        Self(Address { rank: peer.rank | (u32::from(vci) * Self::RANKS), ..peer })
    }

    #[inline(always)]
    pub(crate) fn peer(self) -> Address {
        Address { rank: self.0.rank % Self::RANKS, ..self.0 }
    }

    #[inline(always)]
    pub(crate) fn vci(self) -> u8 {
        (self.0.rank / Self::RANKS) as u8
    }
}

impl From<Address> for EndpointId {
    #[inline(always)]
    fn from(peer: Address) -> Self {
        Self(peer)
    }
}

/// What this process keeps for a peer that it has exchanged messages with, on one VCI.
#[repr(align(128))]
pub(crate) struct Peer<P: Protocols> {
    pub(crate) endpoint: Handover<P::Endpoint>,
    pub(crate) account: Handover<P::Account>,
    /// Whether it is known for certain to have died.
    pub(crate) is_dead: AtomicBool,
    /// How to reach the peer, once known. Connecting to one of this world does not keep it.
    pub(crate) endpoint_address: Mutex<Option<Arc<EndpointAddress>>>,
    /// Whether it is of another world, and both have agreed to send nothing until they reconnect.
    pub(crate) is_disconnected: AtomicBool,
    /// Whether they have begun to exchange their last messages for that. It stays set until they reconnect.
    pub(crate) is_disconnecting: AtomicBool,
    /// False from a reset until it is next looked up.
    in_use: AtomicBool,
}

/// By rank.
type Peers<P> = Box<[OnceBox<Peer<P>>]>;

pub(crate) struct ProcessTable<P: Protocols> {
    own_world: WorldName,
    own_peers: Peers<P>,
    /// The same on each further VCI.
    vci_peers: [OnceBox<Peers<P>>; MOST_VCIS],
    /// By index, from 1.
    other_worlds: Sparse<World<P>>,
    /// Locked only when a world is first connected to or named, never for a message.
    indices: Mutex<Indices>,
    /// Whether a world may have become unused since [`Self::unreferenced_worlds`].
    is_sweep_due: AtomicBool,
}

#[derive(Default)]
struct Indices {
    known: FxHashMap<WorldName, Known>,
    /// Of entries that have been reset.
    free: Vec<u32>,
    highest: u32,
}

struct Known {
    /// It is cloned only under the lock, or from another clone.
    world_ref: WorldRef,
    /// Distinguishes it from another job that has drawn the same name.
    key: Option<JobKey>,
}

impl Known {
    fn is_referenced(&self) -> bool {
        Arc::strong_count(&self.world_ref.0) > 1
    }
}

struct World<P: Protocols> {
    /// Written under the lock of `indices`, before the index is handed out.
    name: AtomicU64,
    peers: Sparse<Peer<P>>,
}

impl<P: Protocols> World<P> {
    fn name(&self) -> WorldName {
        WorldName::from_bits(self.name.load(Relaxed))
    }
}

impl<P: Protocols> ProcessTable<P> {
    pub(crate) fn new(own_world: WorldName, size: u32) -> Self {
        Self {
            own_world,
            own_peers: (0..size).map(|_| OnceBox::new()).collect(),
            vci_peers: std::array::from_fn(|_| OnceBox::new()),
            other_worlds: Sparse::default(),
            indices: Mutex::default(),
            is_sweep_due: AtomicBool::new(false),
        }
    }

    /// The address of `name`, if it is a process of this process's own world.
    #[inline(always)]
    pub(crate) fn own_address(&self, name: ProcessName) -> Option<Address> {
        (name.world() == self.own_world && (name.rank() as usize) < self.own_peers.len())
            .then_some(Address::own(name.rank()))
    }

    /// The index of the world called `name`, which is added if it is new. It stays that world's
    /// during a wireup, while the poller is owned, and while there is a [`Self::world_ref`].
    pub(crate) fn world_index(&self, name: WorldName) -> u32 {
        if name == self.own_world { 0 } else { self.with_world(name, |it| it.world_ref.index()) }
    }

    /// A reference to the world called `name`, unless that is this process's own.
    pub(crate) fn world_ref(&self, name: WorldName) -> Option<WorldRef> {
        (name != self.own_world).then(|| self.with_world(name, |it| it.world_ref.clone()))
    }

    /// As [`Self::world_ref`], on the world of `member`.
    pub(crate) fn world_ref_of(&self, member: Address) -> Option<WorldRef> {
        self.world_ref(self.name_of(member).world())
    }

    fn with_world<T>(&self, name: WorldName, operation: impl FnOnce(&mut Known) -> T) -> T {
        let Indices { known, free, highest } = &mut *lock(&self.indices);
        operation(known.entry(name).or_insert_with(|| {
            let index = free.pop().unwrap_or_else(|| {
                *highest += 1;
                *highest
            });
            let world = || Box::new(World { name: AtomicU64::new(0), peers: Sparse::default() });
            self.other_worlds.slot(index).get_or_init(world).name.store(name.bits(), Relaxed);
            self.request_sweep();
            Known { world_ref: WorldRef(Arc::new(index)), key: None }
        }))
    }

    /// Records that a world may have become unused.
    pub(crate) fn request_sweep(&self) {
        self.is_sweep_due.store(true, Relaxed);
    }

    /// The worlds that nothing refers to, if a sweep has been requested since the last call.
    pub(crate) fn unreferenced_worlds(&self) -> Vec<(WorldName, u32)> {
        if !self.is_sweep_due.load(Relaxed) || !self.is_sweep_due.swap(false, Relaxed) {
            return Vec::new();
        }
        let known = &lock(&self.indices).known;
        let unreferenced = known.iter().filter(|(_, it)| !it.is_referenced());
        let mut worlds: Vec<_> =
            unreferenced.map(|(name, it)| (*name, it.world_ref.index())).collect();
        worlds.sort_unstable_by_key(|world| world.1);
        worlds
    }

    /// Forgets the name of a world if nothing refers to it and it `is_unused`, which is called while no
    /// thread can look a world up. [`Self::reset`] must then follow.
    pub(crate) fn remove(&self, name: WorldName, is_unused: impl FnOnce() -> bool) -> bool {
        let known = &mut lock(&self.indices).known;
        known.get(&name).is_some_and(|it| !it.is_referenced())
            && is_unused()
            && known.remove(&name).is_some()
    }

    /// Makes the entry of a removed world free, once its endpoints have been reset.
    pub(crate) fn reset(&self, world: u32) {
        for peer in self.world(Address { world, rank: 0 }).peers.iter() {
            *lock(&peer.endpoint_address) = None;
            peer.account.run(|it| *it = Default::default());
            [&peer.is_dead, &peer.is_disconnected, &peer.is_disconnecting, &peer.in_use]
                .iter()
                .for_each(|it| it.store(false, Relaxed));
        }
        lock(&self.indices).free.push(world);
    }

    /// The name on the wire of the process at `address`.
    pub(crate) fn name_of(&self, address: Address) -> ProcessName {
        let world = if address.world == 0 { self.own_world } else { self.world(address).name() };
        ProcessName::new(world, address.rank)
    }

    #[inline(always)]
    pub(crate) fn peer(&self, id: impl Into<EndpointId>) -> &Peer<P> {
        let id @ EndpointId(Address { world, rank }) = id.into();
        match self.own_peers.get(rank as usize).and_then(OnceBox::get) {
            Some(peer) if world == 0 => peer,
            _ => self.any_peer(id),
        }
    }

    #[cold]
    fn any_peer(&self, id: EndpointId) -> &Peer<P> {
        let (address, new) =
            (id.peer(), || self.own_peers.iter().map(|_| OnceBox::new()).collect());
        let slot = match (address.world, usize::from(id.vci())) {
            (0, 0) => &self.own_peers[address.rank as usize],
            (0, vci) => &self.vci_peers[vci].get_or_init(|| Box::new(new()))[address.rank as usize],
            _ => self.world(address).peers.slot(address.rank),
        };
        let peer = slot.get_or_init(|| {
            let endpoint = Handover::new(P::new_endpoint(id));
            Box::new(Peer {
                endpoint,
                account: Handover::new(Default::default()),
                is_dead: AtomicBool::new(false),
                endpoint_address: Mutex::new(None),
                is_disconnected: AtomicBool::new(false),
                is_disconnecting: AtomicBool::new(false),
                in_use: AtomicBool::new(true),
            })
        });
        if !peer.in_use.load(Relaxed) {
            peer.in_use.store(true, Relaxed);
        }
        peer
    }

    /// As [`Self::peer`], but `None` for one of another world whose entry has been reset.
    pub(crate) fn existing_peer(&self, id: EndpointId) -> Option<&Peer<P>> {
        match id.peer() {
            Address { world: 0, .. } => Some(self.peer(id)),
            peer => self.world(peer).peers.get(peer.rank).filter(|it| it.in_use.load(Relaxed)),
        }
    }

    pub(crate) fn is_dead(&self, address: Address) -> bool {
        self.peer(address).is_dead.load(Relaxed)
    }

    /// As [`Self::is_dead`], for any name at all.
    #[cold]
    pub(crate) fn has_died(&self, name: ProcessName) -> bool {
        let peer = match self.own_address(name) {
            Some(address) => self.own_peers[address.rank as usize].get(),
            None => {
                let index =
                    lock(&self.indices).known.get(&name.world()).map(|it| it.world_ref.index());
                index.and_then(|index| self.other_worlds.get(index)?.peers.get(name.rank()))
            }
        };
        peer.is_some_and(|peer| peer.is_dead.load(Relaxed))
    }

    /// Every peer that has been used.
    pub(crate) fn peers(&self) -> impl Iterator<Item = &Peer<P>> {
        let others = self.other_worlds.iter().flat_map(|world| world.peers.iter());
        let own = self.vci_peers.iter().filter_map(OnceBox::get).chain([&self.own_peers]);
        own.flatten().filter_map(OnceBox::get).chain(others.filter(|it| it.in_use.load(Relaxed)))
    }

    /// The entries of `peer`: on the first VCI, and on each other where it has been used.
    pub(crate) fn on_every_vci(&self, peer: Address) -> impl Iterator<Item = &Peer<P>> {
        let further = self.vci_peers.iter().filter(move |_| peer.world == 0);
        let further = further.filter_map(move |it| it.get()?[peer.rank as usize].get());
        [self.peer(peer)].into_iter().chain(further)
    }

    /// Every peer of another world that has been used.
    pub(crate) fn foreign_peers(&self) -> Vec<Address> {
        self.other_worlds.indices().flat_map(|world| self.used_in(world)).collect()
    }

    /// Every peer of the other world with this index that has been used.
    pub(crate) fn used_in(&self, world: u32) -> impl Iterator<Item = Address> {
        let peers = &self.world(Address { world, rank: 0 }).peers;
        let used = peers
            .indices()
            .filter(|&rank| peers.get(rank).is_some_and(|it| it.in_use.load(Relaxed)));
        used.map(move |rank| Address { world, rank })
    }

    /// The job key of the other world called `name`: the first that was `proposed` for it.
    pub(crate) fn key_of_world(&self, name: WorldName, proposed: JobKey) -> JobKey {
        self.with_world(name, |it| *it.key.get_or_insert(proposed))
    }

    fn world(&self, address: Address) -> &World<P> {
        self.other_worlds.get(address.world).expect("addresses come from this table")
    }
}
