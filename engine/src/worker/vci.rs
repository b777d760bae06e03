//! Virtual communication interfaces (VCIs), as in MPICH: threads that use different ones write no
//! memory in common.
//!
//! Each has transports, a poller and endpoints of its own. The first also has the launcher, and is the
//! only one until the protocols open more.
//!
//! A thread polls the VCIs that it *attends*: those of its recent operations. One that nobody has
//! polled for a while is *neglected*, and any thread then polls it now and then, as a guest.

use std::{
    cell::Cell,
    sync::{
        Mutex,
        atomic::{
            AtomicBool, AtomicU32, AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    time::Duration,
};

use crossbeam_utils::CachePadded;
use once_cell::race::OnceBox;
use rustix::process::{Resource, getrlimit};
use twill_matching::Handover;

use super::{EndpointId, Poller, Protocols, VciPoller, Worker, lock, poller::OpenTransport};

pub(crate) const MOST_VCIS: usize = 64;
/// The kernel's default for `vm.max_map_count`.
const MOST_MAPPINGS: u64 = 65_530;
/// A ring, a doorbell and a heap in each direction.
const MAPPINGS_PER_LOCAL_PEER: u64 = 6;

/// How long a VCI goes unpolled before it is neglected, at least.
const REVIEW_INTERVAL: Duration = Duration::from_micros(500);
/// A thread forgets a VCI that it has not used in this many rounds, or twice as many, if it has
/// used others.
const ATTENTION_SPAN: u32 = 1 << 12;
/// One round in this many may poll the neglected VCIs.
const GUEST_ROUNDS: u32 = 64;

/// A set of VCIs, as bits.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct VciSet(pub(crate) u64);

impl VciSet {
    pub(crate) const FIRST: Self = Self(1);

    #[inline(always)]
    pub(crate) fn of(vci: u8) -> Self {
        Self(1 << vci)
    }

    #[inline(always)]
    pub(super) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl Iterator for VciSet {
    type Item = u8;

    #[inline(always)]
    fn next(&mut self) -> Option<u8> {
        let lowest = self.0.trailing_zeros() as u8;
        self.0 &= self.0.checked_sub(1)?;
        Some(lowest)
    }
}

/// What progress keeps for one VCI, beside its poller.
pub(super) struct Schedule {
    /// The endpoints that have a backlog, a transfer or unflushed bytes, oldest first.
    pub(super) busy: Handover<Vec<EndpointId>>,
    /// Written by the owner of `busy`, so that an empty list costs one load.
    pub(super) has_busy: AtomicBool,
    /// The rounds of the threads that attend it, but for those that two count at once.
    rounds: AtomicU32,
    /// The time of its last slow-path progress, in nanoseconds.
    pub(super) last_slow_progress: AtomicU64,
}

impl Default for Schedule {
    fn default() -> Self {
        let (has_busy, rounds, last_slow_progress) = Default::default();
        Self { busy: Handover::new(Vec::new()), has_busy, rounds, last_slow_progress }
    }
}

impl Schedule {
    /// Counts a round, and returns whether it is one of the few that read the clock.
    #[inline(always)]
    pub(super) fn count_round(&self) -> bool {
        let rounds = self.rounds.load(Relaxed).wrapping_add(1);
        self.rounds.store(rounds, Relaxed);
        rounds as u8 == 0
    }

    /// Counts a round and returns true, unless it would be one that reads the clock.
    #[inline(always)]
    pub(super) fn count_round_unless_slow(&self) -> bool {
        let rounds = self.rounds.load(Relaxed).wrapping_add(1);
        (rounds as u8 != 0).then(|| self.rounds.store(rounds, Relaxed)).is_some()
    }
}

/// Any but the first.
pub(super) struct Vci<P: Protocols> {
    pub(super) poller: Handover<VciPoller<P>>,
    pub(super) schedule: Schedule,
}

pub(crate) struct Vcis<P: Protocols> {
    pub(super) first: CachePadded<Schedule>,
    further: [OnceBox<CachePadded<Vci<P>>>; MOST_VCIS],
    /// Those of `further` that exist, and those that never will. The first's poller writes both.
    open: AtomicU64,
    failed: AtomicU64,
    neglected: AtomicU64,
    /// The time of the last review, in nanoseconds, and the counts of rounds that it saw.
    reviewed: CachePadded<(AtomicU64, Mutex<[u32; MOST_VCIS]>)>,
}

impl<P: Protocols> Default for Vcis<P> {
    fn default() -> Self {
        let (first, open, failed, neglected) = Default::default();
        let reviewed = (AtomicU64::new(0), Mutex::new([0; MOST_VCIS])).into();
        let further = std::array::from_fn(|_| OnceBox::new());
        Self { first, further, open, failed, neglected, reviewed }
    }
}

#[derive(Clone, Copy)]
struct Attention {
    /// The VCIs that this thread has used in this span of rounds, and in the one before.
    current: u64,
    previous: u64,
    rounds: u32,
}

impl Attention {
    /// Those of the `open` VCIs that it has used, or else the first.
    #[inline(always)]
    fn among(self, open: VciSet) -> VciSet {
        VciSet(((self.current | self.previous) & open.0).max(VciSet::FIRST.0))
    }
}

thread_local! {
    static ATTENTION: Cell<Attention> =
        const { Cell::new(Attention { current: 0, previous: 0, rounds: 0 }) };
}

impl<P: Protocols> Vcis<P> {
    /// Whether there is any but the first.
    #[inline(always)]
    pub(crate) fn are_in_use(&self) -> bool {
        self.open.load(Relaxed) != 0
    }

    pub(crate) fn all(&self) -> VciSet {
        // Pairs with the release in `Worker::open_vci`.
        VciSet(self.open.load(Acquire) | VciSet::FIRST.0)
    }

    #[inline(always)]
    pub(super) fn further(&self, vci: u8) -> Option<&Vci<P>> {
        self.further[usize::from(vci)].get().map(|it| &**it)
    }

    #[inline(always)]
    pub(super) fn schedule(&self, vci: u8) -> &Schedule {
        self.further(vci).map_or(&self.first, |it| &it.schedule)
    }

    /// Has this thread's rounds poll the `used` VCIs for a while.
    #[inline(always)]
    pub(crate) fn attend(&self, used: impl FnOnce() -> VciSet) {
        #[inline(never)]
        fn add(used: VciSet) {
            ATTENTION
                .with(|it| it.set(Attention { current: it.get().current | used.0, ..it.get() }));
        }

        if self.are_in_use() {
            add(used());
        }
    }

    /// The VCIs that this thread attends.
    pub(super) fn attended(&self) -> VciSet {
        ATTENTION.with(Cell::get).among(self.all())
    }

    /// As [`Self::attended`], for a round. Also returns whether that may poll neglected VCIs.
    #[inline(always)]
    pub(super) fn begin_round(&self) -> (VciSet, bool) {
        let attention = ATTENTION.with(|it| {
            let mut next = Attention { rounds: it.get().rounds.wrapping_add(1), ..it.get() };
            if next.rounds.is_multiple_of(ATTENTION_SPAN) && next.current != 0 {
                next.previous = std::mem::take(&mut next.current);
            }
            it.set(next);
            next
        });
        let VciSet(attended) = attention.among(self.all());
        if self.neglected.load(Relaxed) & attended != 0 {
            self.neglected.fetch_and(!attended, Relaxed);
        }
        (VciSet(attended), attention.rounds.is_multiple_of(GUEST_ROUNDS))
    }

    pub(super) fn neglected(&self) -> VciSet {
        VciSet(self.neglected.load(Relaxed))
    }

    /// Leaves this thread's VCIs to the others, before it sleeps.
    pub(super) fn abandon(&self) {
        self.neglected.fetch_or(self.attended().0, Relaxed);
    }

    /// Finds out which are neglected, unless that was done a moment ago.
    pub(super) fn review(&self, now: Duration) {
        let ((last, seen), now) = (&*self.reviewed, now.as_nanos() as u64);
        let before = last.load(Relaxed);
        if now >= before + REVIEW_INTERVAL.as_nanos() as u64
            && last.compare_exchange(before, now, Relaxed, Relaxed).is_ok()
        {
            let mut seen = lock(seen);
            let neglected = self.all().filter(|&vci| {
                let rounds = self.schedule(vci).rounds.load(Relaxed);
                std::mem::replace(&mut seen[usize::from(vci)], rounds) == rounds
            });
            let neglected = neglected.map(|vci| VciSet::of(vci).0).sum();
            if neglected != self.neglected().0 {
                self.neglected.store(neglected, Relaxed);
            }
        }
    }

    /// A number that changes when a thread that is no guest makes a round.
    pub(super) fn rounds(&self) -> u32 {
        self.all().fold(0, |sum, vci| sum.wrapping_add(self.schedule(vci).rounds.load(Relaxed)))
    }
}

impl<P: Protocols> Worker<P> {
    /// Opens the VCI with this index unless that was tried before, and returns whether it is open.
    pub(crate) fn open_vci(&self, first: &mut Poller<P>, vci: u8) -> bool {
        let Vcis { further, open, failed, neglected, .. } = &self.vcis;
        let bit = VciSet::of(vci).0;
        if (open.load(Relaxed) | failed.load(Relaxed)) & bit == 0 && !first.transports.is_empty() {
            let transports = first.transports.iter().map(|it| it.transport.open_vci());
            let opened = match self.can_afford_vci(first) {
                true => transports.collect::<Result<Vec<_>, _>>().map_err(|it| it.to_string()),
                false => Err("descriptors, mappings or locked memory could run out".into()),
            };
            match opened {
                Ok(transports) => {
                    tracing::debug!(vci, "opened a VCI");
                    let poller = Handover::new(VciPoller::new(vci, transports));
                    let new = Vci { poller, schedule: Schedule::default() };
                    further[usize::from(vci)].get_or_init(|| Box::new(new.into()));
                    open.fetch_or(bit, Release);
                    neglected.fetch_or(bit, Relaxed);
                    // A thread that sleeps does not watch it yet.
                    self.wake();
                }
                Err(error) => {
                    tracing::debug!(vci, %error, "a VCI cannot be opened, so the first serves");
                    failed.fetch_or(bit, Relaxed);
                }
            }
        }
        open.load(Relaxed) & bit != 0
    }

    /// Whether every VCI, with one more, could link to every peer in half of the descriptors and of the
    /// mappings. A link that cannot be made fails its peer, which a
    /// mere optimisation must not cause.
    fn can_afford_vci(&self, first: &Poller<P>) -> bool {
        let is_rdma =
            |it: &OpenTransport| it.capabilities.crosses_nodes && it.capabilities.remote_access;
        let local = u64::from(self.node_local_members(&self.world).size());
        let peers =
            if first.transports.iter().any(is_rdma) { local } else { self.world.size().into() };
        let vcis = self.vcis.all().count() as u64 + 1;
        vcis * local * MAPPINGS_PER_LOCAL_PEER <= MOST_MAPPINGS / 2
            && getrlimit(Resource::Nofile).maximum.is_none_or(|it| vcis * (2 * peers + 8) <= it / 2)
    }

    /// As [`Self::with`], on the poller of an open VCI.
    pub(crate) fn with_vci(
        &self,
        vci: u8,
        operation: impl FnOnce(&Self, &mut VciPoller<P>) + Send + 'static,
    ) {
        match self.vcis.further(vci) {
            Some(it) => self.with(&it.poller, operation),
            None => self.with(&self.poller, |worker, poller| operation(worker, poller)),
        }
    }

    /// Calls `visit` on the routes of each VCI in turn, waiting for them as [`Self::acquire`] does.
    pub(crate) fn visit_routes(&self, mut visit: impl FnMut(&mut P::Routes)) {
        for vci in self.vcis.all() {
            match self.vcis.further(vci) {
                Some(it) => visit(&mut self.acquire(&it.poller).routes),
                None => visit(&mut self.acquire(&self.poller).routes),
            }
        }
    }
}
