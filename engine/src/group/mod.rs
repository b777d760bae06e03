//! Groups: ordered sets of processes.

mod algebra;

use std::sync::{Arc, OnceLock};

pub use algebra::{Likeness, RankRange};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::extensions::Extensions;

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

    /// Its rank, if it is of this process's own world.
    pub(crate) fn own_rank(self) -> Option<u32> {
        (self.world == 0).then_some(self.rank)
    }
}

/// A counted reference to another world, which keeps its index from being given to a new one.
#[derive(Clone)]
pub(crate) struct WorldRef(pub(crate) Arc<u32>);

impl WorldRef {
    pub(crate) fn index(&self) -> u32 {
        *self.0
    }
}

/// An ordered set of processes. It is immutable, and cloning shares it.
#[derive(Clone)]
pub struct Group(Arc<Shared>);

struct Shared {
    members: Members,
    size: u32,
    /// This process, whether or not it is a member.
    me: Address,
    rank: Option<u32>,
    has_other_worlds: bool,
    cache: Extensions,
    /// On the other worlds that it has members of, so that their addresses keep their meaning.
    world_refs: Box<[WorldRef]>,
}

enum Members {
    /// Rank `r` is `step * r` ranks after `first`, in the same world.
    Stride {
        first: Address,
        step: i32,
    },
    Table {
        addresses: Box<[Address]>,
        ranks: OnceLock<FxHashMap<Address, u32>>,
    },
}

impl Group {
    /// `size` processes, `step` ranks apart from `first` on, as the process `me` sees them.
    pub(crate) fn strided(me: Address, first: Address, step: i32, size: u32) -> Self {
        let members = Members::Stride { first, step };
        Self::new(me, members.rank_of(me, size), size, members)
    }

    fn new(me: Address, rank: Option<u32>, size: u32, members: Members) -> Self {
        let has_other_worlds = match &members {
            Members::Stride { first, .. } => first.world != 0,
            Members::Table { addresses, .. } => addresses.iter().any(|it| it.world != 0),
        };
        let (cache, world_refs) = Default::default();
        Self(Arc::new(Shared { members, size, me, rank, has_other_worlds, cache, world_refs }))
    }

    /// The distinct processes at `addresses`. It takes constant memory if they form a stride.
    pub(crate) fn listed(me: Address, addresses: &[Address]) -> Self {
        let size = addresses.len() as u32;
        let gap = |pair: &[Address]| {
            (pair[0].world == pair[1].world).then(|| pair[1].rank as i32 - pair[0].rank as i32)
        };
        let mut gaps = addresses.windows(2).map(gap);
        if let Some(step) = gaps.next().unwrap_or(Some(1))
            && gaps.all(|gap| gap == Some(step))
        {
            return Self::strided(me, addresses.first().copied().unwrap_or(me), step, size);
        }
        let rank = addresses.iter().position(|&address| address == me).map(|rank| rank as u32);
        let members = Members::Table { addresses: addresses.into(), ranks: OnceLock::new() };
        Self::new(me, rank, size, members)
    }

    /// Gives a new group those of `world_refs` that it needs.
    pub(super) fn referring_to<'a>(
        mut self,
        world_refs: impl IntoIterator<Item = &'a WorldRef>,
    ) -> Self {
        if self.has_other_worlds() {
            let most = if self.stride().is_some() { 1 } else { usize::MAX };
            let mut worlds: FxHashSet<_> = self.addresses().take(most).map(|it| it.world).collect();
            let needed =
                world_refs.into_iter().filter(|world_ref| worlds.remove(&world_ref.index()));
            Arc::get_mut(&mut self.0).expect("it is new").world_refs = needed.cloned().collect();
        }
        self
    }

    pub(super) fn world_refs(&self) -> &[WorldRef] {
        &self.0.world_refs
    }

    /// The number of members.
    #[inline(always)]
    #[doc(alias = "MPI_Group_size")]
    pub fn size(&self) -> u32 {
        self.0.size
    }

    /// This process's rank, if it is a member.
    #[inline]
    #[doc(alias = "MPI_Group_rank")]
    pub fn rank(&self) -> Option<u32> {
        self.0.rank
    }

    /// The member with `rank`.
    #[inline(always)]
    pub fn address(&self, rank: u32) -> Option<Address> {
        match &self.0.members {
            Members::Stride { first, step } => (rank < self.0.size).then(|| Address {
                world: first.world,
                rank: first.rank.wrapping_add_signed(step.wrapping_mul(rank as i32)),
            }),
            Members::Table { addresses, .. } => addresses.get(rank as usize).copied(),
        }
    }

    /// The members, in rank order.
    pub fn addresses(&self) -> impl Iterator<Item = Address> + Clone {
        (0..self.size()).filter_map(|rank| self.address(rank))
    }

    /// The rank of the process at `address`, if it is a member.
    pub fn rank_of(&self, address: Address) -> Option<u32> {
        self.0.members.rank_of(address, self.0.size)
    }

    /// What higher layers cache about it, such as the placement of its members on nodes.
    #[inline(always)]
    pub(crate) fn cache(&self) -> &Extensions {
        &self.0.cache
    }

    /// Whether a member is of another world than this process.
    #[inline(always)]
    pub(crate) fn has_other_worlds(&self) -> bool {
        self.0.has_other_worlds
    }

    /// The first member and the step, if the members form a stride.
    pub(crate) fn stride(&self) -> Option<(Address, i32)> {
        match self.0.members {
            Members::Stride { first, step } if self.0.size > 0 => Some((first, step)),
            _ => None,
        }
    }

    /// This process's address.
    pub(crate) fn me(&self) -> Address {
        self.0.me
    }
}

impl Members {
    fn rank_of(&self, address: Address, size: u32) -> Option<u32> {
        match self {
            Self::Stride { first, step } => {
                let distance = address.rank as i32 - first.rank as i32;
                let rank = u32::try_from(distance / step).ok()?;
                (address.world == first.world && distance % step == 0 && rank < size)
                    .then_some(rank)
            }
            Self::Table { addresses, ranks } => {
                let invert = || addresses.iter().copied().zip(0..).collect();
                ranks.get_or_init(invert).get(&address).copied()
            }
        }
    }
}
