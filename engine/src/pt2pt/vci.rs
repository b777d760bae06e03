//! Moving a context's sends from the first VCI to one of its own, so that threads on different
//! communicators share nothing.
//!
//! A context moves, for good, once threads other than the first have sent on it for a while. The VCI
//! follows from its id, so peers choose the same one, but each sender moves by itself.
//!
//! Later messages must not overtake those on the first VCI. So moves are numbered, and an endpoint
//! holds a send back until a *fence* with that number has gone to the peer on the first VCI and come
//! back. The reply also has the address to connect to.

use std::sync::{
    Arc, Mutex,
    atomic::{
        AtomicU32, AtomicU64, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use serde::{Deserialize, Serialize};
use twill_matching::{barrier, thread};
use twill_transport::{Kind, settings::VCIS};

use super::{
    Chapter, ContextCell, Engine, Evidence, Pt2pt, SharedContext, decode,
    endpoint::{Endpoint, Queued, State},
};
use crate::{
    group::Address,
    worker::{EndpointAddress, EndpointId, Hooks, MOST_VCIS, VciSet, lock},
};

/// The sends by other threads that make a context worth the links and descriptors of a VCI.
const SENDS_BEFORE_MOVE: u32 = if cfg!(shuttle) { 3 } else { 256 };

/// Which VCIs a context uses.
pub(crate) struct Placement {
    /// The thread whose sends take the fast path: the engine's first, or nobody after a move.
    home: AtomicUsize,
    /// The sends of other threads so far.
    foreign_sends: AtomicU32,
    /// Where it sends if it has moved.
    vci: AtomicU32,
    /// The number of its move, or 0.
    move_number: AtomicU32,
    /// The further VCIs that it has had arrivals on, whose routes therefore list it.
    pub(super) listed_on: AtomicU64,
}

impl Placement {
    pub(super) fn new(home: usize) -> Self {
        let (foreign_sends, vci, move_number, listed_on) = Default::default();
        Self { home: home.into(), foreign_sends, vci, move_number, listed_on }
    }

    #[inline(always)]
    pub(super) fn is_home(&self) -> bool {
        self.home.load(Relaxed) == thread::id()
    }

    #[inline(always)]
    pub(super) fn move_number(&self) -> u32 {
        self.move_number.load(Relaxed)
    }

    /// The VCIs that its messages are expected on.
    #[inline(always)]
    pub(crate) fn arrivals(&self) -> VciSet {
        VciSet(self.listed_on.load(Relaxed).max(VciSet::FIRST.0))
    }
}

/// The chapter.
#[derive(Default)]
pub(crate) struct VirtualInterfaces {
    /// Counts moves. A context has its number before the next is given out.
    moves: Mutex<u32>,
    /// The highest number that a heavy barrier has followed, so that 10,000 fences need only one.
    published: AtomicU32,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Fence {
        vci: u8,
        number: u32,
    },
    /// With the address of each transport, by kind, or with none if the VCI cannot be opened.
    Reply {
        vci: u8,
        number: u32,
        addresses: Vec<(u8, Vec<u8>)>,
    },
}

impl Hooks<Pt2pt> for VirtualInterfaces {}

impl Chapter for VirtualInterfaces {
    fn control_message(&self, engine: &Engine, from: Address, body: &[u8]) {
        let is_valid = |vci| from.world == 0 && (1..MOST_VCIS).contains(&usize::from(vci));
        match decode(body) {
            Ok(Message::Fence { vci, number }) if is_valid(vci) => engine.reply(from, vci, number),
            Ok(Message::Reply { vci, number, addresses })
                if is_valid(vci) && engine.vcis.all().any(|it| it == vci) =>
            {
                engine.with_endpoint(EndpointId::new(from, vci), move |engine, endpoint| {
                    endpoint.end_fence(engine, number, addresses);
                });
            }
            _ => engine.reject(from, format_args!("a fence for no VCI")),
        }
    }
}

impl Engine {
    /// How many VCIs this process may have. Recovery and checks go by one order of arrivals.
    pub(crate) fn most_vcis(&self) -> u8 {
        match self.is_fault_tolerant() || self.is_checked() {
            true => 1,
            false => self.settings().value(&VCIS),
        }
    }

    /// The VCI for a send that does not take the fast path.
    #[inline(always)]
    pub(super) fn vci_for_send(&self, context: &SharedContext) -> u8 {
        let placement = &context.placement;
        // Pairs with the release in `number_move`.
        if placement.move_number.load(Acquire) != 0 {
            return placement.vci.load(Relaxed) as u8;
        }
        if !placement.is_home() && placement.foreign_sends.load(Relaxed) < SENDS_BEFORE_MOVE {
            self.count_foreign_send(context);
        }
        0
    }

    #[cold]
    fn count_foreign_send(&self, context: &SharedContext) {
        let Placement { foreign_sends, listed_on, .. } = &context.placement;
        // A peer that has moved has paid for the VCI already.
        let step = if listed_on.load(Relaxed) == 0 { 1 } else { SENDS_BEFORE_MOVE };
        if self.is_concurrent()
            && !self.is_progress_thread()
            && foreign_sends.fetch_add(step, Relaxed) + step >= SENDS_BEFORE_MOVE
            && let further @ 1.. = self.most_vcis() - 1
            && !context.senders().has_other_worlds()
        {
            let vci = 1 + (context.id().ordinal() % u64::from(further)) as u8;
            let context = Arc::clone(context);
            self.with(&self.poller, move |engine, poller| {
                if engine.open_vci(poller, vci) {
                    tracing::debug!(context = ?context.id(), vci, "a context moves");
                    context.placement.vci.store(vci.into(), Relaxed);
                    engine.number_move(&context);
                }
            });
        }
    }

    fn number_move(&self, context: &ContextCell) {
        let mut moves = lock(&self.chapter::<VirtualInterfaces>().moves);
        *moves += 1;
        // In this order, or a thread that has sent on the new VCI could still take the fast path.
        context.placement.home.store(0, Relaxed);
        context.placement.move_number.store(*moves, Release);
    }

    /// Follows a send that was submitted on the first VCI. If the context has moved meanwhile, a fence
    /// may have gone ahead of the send, so later ones need a new fence.
    #[inline(always)]
    pub(super) fn check_for_move(&self, context: &ContextCell) {
        // Pairs with the heavy barrier in `Endpoint::begin_fence`.
        barrier::light();
        if context.placement.move_number() != 0 {
            self.number_move(context);
        }
    }

    /// Answers a fence, after all that came before it has been routed.
    fn reply(&self, peer: Address, vci: u8, number: u32) {
        let reply = move |engine: &Self, addresses: Vec<(Kind, _)>| {
            let addresses = addresses.into_iter().map(|(kind, it)| (kind as u8, it)).collect();
            let reply = Message::Reply { vci, number, addresses };
            drop(engine.send_to_handler::<VirtualInterfaces>(peer, reply));
        };
        self.with(&self.poller, move |engine, poller| {
            match engine.most_vcis() > 1 && engine.open_vci(poller, vci) {
                true => engine.with_vci(vci, move |engine, it| reply(engine, it.addresses())),
                false => reply(engine, Vec::new()),
            }
        });
    }
}

impl Endpoint {
    /// Holds later sends back, unless a fence has gone for the move with this `number` or a later one.
    #[inline(always)]
    pub(super) fn fence(&mut self, engine: &Engine, number: u32) {
        if number > self.fence && self.vci != 0 {
            self.fence = number;
            // An endpoint that is unused sends a fence in order to connect.
            if !matches!(self.state, State::Unused) {
                self.begin_fence(engine);
            }
            self.submit(engine, Queued::Fence(number));
        }
    }

    #[cold]
    pub(super) fn begin_fence(&self, engine: &Engine) {
        let (id, fence) = (self.id(), Message::Fence { vci: self.vci, number: self.fence });
        // Either a send on the first VCI is ahead of this fence, or its thread sees the move.
        let published = &engine.chapter::<VirtualInterfaces>().published;
        if self.fence > published.load(Acquire) {
            barrier::heavy();
            published.fetch_max(self.fence, Release);
        }
        engine.with_endpoint(self.peer, move |engine, first| match first.transport() {
            Some(Err(error)) => engine.with_endpoint(id, move |_, it| it.fail(&error)),
            _ => drop(engine.send_to_handler::<VirtualInterfaces>(id.peer(), fence)),
        });
    }

    fn end_fence(&mut self, engine: &Engine, number: u32, addresses: Vec<(u8, Vec<u8>)>) {
        let is_first = self.fenced.is_none();
        self.fenced = self.fenced.max(Some(number));
        let reconnects = self.fallback().is_some_and(|it| std::mem::take(&mut it.awaits_fence));
        let connects = is_first && matches!(self.state, State::Connecting);
        if !connects && !reconnects {
            return engine.wake();
        }
        if connects && addresses.is_empty() {
            tracing::debug!(peer = self.peer.rank, vci = self.vci, "the peer has no such VCI");
            return self.bypass(engine);
        }
        let (id, kind) = (self.id(), |kind| Kind::ALL.get(usize::from(kind)).copied());
        let addresses = addresses.into_iter().filter_map(|it| Some((kind(it.0)?, it.1))).collect();
        let shared = engine.shared();
        engine.spawn_detached(async move {
            let address = match shared.endpoint_address_of(id.peer()).await {
                Ok(first) => EndpointAddress { addresses, ..*first },
                Err(error) => return shared.peer_ended(id.peer(), Evidence::Unreachable(error)),
            };
            shared.connect_to(id, address);
        });
    }
}
