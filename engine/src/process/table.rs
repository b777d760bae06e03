//! The process table: the worlds that this process knows, and its state for each peer.

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use once_cell::race::OnceBox;
use rustc_hash::FxHashMap;
use twill_matching::Handover;
use twill_transport::{JobKey, ProcessName, WorldName};

use super::{Card, sparse::Sparse};
use crate::{protocol::Channel, runtime::lock};

/// The one address of a process: a world, as this process numbers them, and a rank in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address {
    /// World 0 is the process's own. Spawn and connect add more.
    pub world: u32,
    /// The rank in that world.
    pub rank: u32,
}

impl Address {
    /// The process with `rank` in this process's own world.
    #[inline(always)]
    pub const fn own(rank: u32) -> Self {
        Self { world: 0, rank }
    }
}

/// What this process keeps for a peer that it has exchanged messages with.
pub(crate) struct Peer {
    pub(crate) channel: Handover<Channel>,
    /// Credit that the peer has used and this process has freed, but not yet returned.
    pub(crate) owed: AtomicUsize,
    /// Whether it is known for certain to have died.
    pub(crate) is_dead: AtomicBool,
    /// How to reach the peer, once known. Only connecting reads it.
    pub(crate) card: Mutex<Option<Arc<Card>>>,
}

pub(crate) struct ProcessTable {
    own_world: WorldName,
    own_peers: Box<[OnceBox<Peer>]>,
    /// By index, from 1.
    other_worlds: Sparse<World>,
    /// Locked only when a world is first met or named, never for a message.
    indices: Mutex<FxHashMap<WorldName, u32>>,
}

struct World {
    name: WorldName,
    /// Tells it from another job that has drawn the same name.
    key: OnceLock<JobKey>,
    peers: Sparse<Peer>,
}

impl ProcessTable {
    pub(crate) fn new(own_world: WorldName, size: u32) -> Self {
        Self {
            own_world,
            own_peers: (0..size).map(|_| OnceBox::new()).collect(),
            other_worlds: Sparse::default(),
            indices: Mutex::new(FxHashMap::from_iter([(own_world, 0)])),
        }
    }

    /// The address of `name`, if it is a process of this process's own world.
    #[inline(always)]
    pub(crate) fn own_address(&self, name: ProcessName) -> Option<Address> {
        (name.world() == self.own_world && (name.rank() as usize) < self.own_peers.len())
            .then_some(Address::own(name.rank()))
    }

    /// The index of the world called `name`, which is added if it is new.
    pub(crate) fn world_index(&self, name: WorldName) -> u32 {
        let mut indices = lock(&self.indices);
        let next = indices.len() as u32;
        *indices.entry(name).or_insert_with(|| {
            let world = || Box::new(World { name, key: OnceLock::new(), peers: Sparse::default() });
            self.other_worlds.slot(next).get_or_init(world);
            next
        })
    }

    /// The name on the wire of the process at `address`.
    pub(crate) fn name_of(&self, address: Address) -> ProcessName {
        let world = if address.world == 0 { self.own_world } else { self.world(address).name };
        ProcessName::new(world, address.rank)
    }

    #[inline(always)]
    pub(crate) fn peer(&self, address: Address) -> &Peer {
        match self.own_peers.get(address.rank as usize).and_then(OnceBox::get) {
            Some(peer) if address.world == 0 => peer,
            _ => self.new_or_foreign_peer(address),
        }
    }

    #[cold]
    fn new_or_foreign_peer(&self, address: Address) -> &Peer {
        let slot = match address.world {
            0 => &self.own_peers[address.rank as usize],
            _ => self.world(address).peers.slot(address.rank),
        };
        slot.get_or_init(|| {
            let channel = Handover::new(Channel::new(address));
            Box::new(Peer {
                channel,
                owed: AtomicUsize::new(0),
                is_dead: AtomicBool::new(false),
                card: Mutex::new(None),
            })
        })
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
                let index = lock(&self.indices).get(&name.world()).copied();
                index.and_then(|index| self.other_worlds.get(index)?.peers.get(name.rank()))
            }
        };
        peer.is_some_and(|peer| peer.is_dead.load(Relaxed))
    }

    /// Every peer that has been used.
    pub(crate) fn peers(&self) -> impl Iterator<Item = &Peer> {
        let others = self.other_worlds.iter().flat_map(|world| world.peers.iter());
        self.own_peers.iter().filter_map(OnceBox::get).chain(others)
    }

    /// Every peer of another world that has been used.
    pub(crate) fn strangers(&self) -> Vec<Address> {
        let members = |world| {
            let ranks = self.world(Address { world, rank: 0 }).peers.indices();
            ranks.map(move |rank| Address { world, rank })
        };
        self.other_worlds.indices().flat_map(members).collect()
    }

    /// The job key of the other world that `member` is in: the first that was `offered` for it.
    pub(crate) fn key_of_world(&self, member: Address, offered: JobKey) -> JobKey {
        *self.world(member).key.get_or_init(|| offered)
    }

    fn world(&self, address: Address) -> &World {
        self.other_worlds.get(address.world).expect("addresses come from this table")
    }
}
