//! The send side of one peer: its link, its backlog, and every transfer in flight with it.

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::{FxBuildHasher, FxHashMap};
use slab::Slab;
use twill_transport::{Header, Kind, Limits, Link, Registry, Sent};

use super::{
    Engine, Evidence, Inventory, PeerCredit, RmaOperation,
    control::ControlMessage,
    counters::Queue,
    credit::{self, Account, Starved},
    handoff::Fallback,
    idle::{LazyInFlight, Usage},
    multi_fragment::Reassembly,
    rendezvous::RendezvousReceive,
    send::{FragmentedSend, Send},
};
use crate::{
    Error, ErrorClass, Result,
    group::Address,
    worker::{Completer, EndpointId, Outcome},
};

/// A link, with what the protocols need to know about it.
pub(crate) struct Connection {
    pub(crate) link: Box<dyn Link>,
    /// Of the link's [`Limits`].
    pub(super) eager: usize,
    pub(super) max_payload: u32,
    pub(crate) kind: Kind,
    /// Whether `link` adds to the [counters](super::counters).
    pub(super) is_counted: bool,
    pub(crate) registry: Option<Arc<dyn Registry>>,
    /// The bytes that may still be sent eagerly.
    pub(super) credit: usize,
    pub(super) starved: Starved,
}

impl Connection {
    pub(super) fn new(
        link: Box<dyn Link>,
        kind: Kind,
        registry: Option<Arc<dyn Registry>>,
        credit: usize,
    ) -> Self {
        let Limits { eager, max_payload, .. } = link.limits();
        let max_payload = max_payload.try_into().unwrap_or(u32::MAX);
        let (is_counted, starved) = Default::default();
        Self { link, eager, max_payload, kind, is_counted, registry, credit, starved }
    }

    #[inline(always)]
    pub(super) fn max_payload(&self) -> usize {
        self.max_payload as usize
    }

    /// Goes on with the link of `next`, and with its own credit.
    pub(super) fn continue_on(&mut self, next: Self) {
        *self = Self { credit: self.credit, starved: std::mem::take(&mut self.starved), ..next };
    }
}

pub(super) enum State {
    Unused,
    Connecting,
    Up(Connection),
    /// The peer lacks this VCI, so sends go on to the endpoint on the first.
    Bypassed,
    Failed(Error),
}

/// What waits in the backlog for space on the link. Nothing waits there for credit.
pub(super) enum Queued {
    Send(Send),
    Control(Header),
    PendingFin(Box<PendingFin>),
    ControlMessage(Box<ControlMessage>),
    RmaOperation(Box<RmaOperation>),
    /// The first step of the entry in `rendezvous` with this index.
    Rendezvous(usize),
    /// A request to cancel the entry in `open_sends` with this index.
    Cancel(usize),
    /// The promotions of starved sends that there is credit for.
    Promotions,
    /// It waits until the fence with this number has [come back](super::vci).
    Fence(u32),
    /// The place of a send that was cancelled, which keeps the others' numbers.
    Cancelled,
}

impl Queued {
    fn fail(self, error: &Error) {
        match self {
            Self::Send(send) => send.fail(error),
            Self::PendingFin(pending) => pending.end(),
            Self::ControlMessage(message) => message.fail(error),
            Self::RmaOperation(operation) => operation.fail(error),
            _ => {}
        }
    }
}

/// A receive that has its data, and the FIN that its sender waits for. It completes once that
/// has left, because its caller may make no other call for hours.
pub(super) struct PendingFin {
    pub(super) header: Header,
    pub(super) completer: Completer,
    pub(super) outcome: Outcome,
}

impl PendingFin {
    fn end(self) {
        self.completer.complete(self.outcome);
    }
}

pub(crate) struct Endpoint {
    pub(super) peer: Address,
    pub(super) vci: u8,
    /// The number of its last fence, and of the last that has come back.
    pub(super) fence: u32,
    pub(super) fenced: Option<u32>,
    /// Dropped first, because the link may be using the buffers of the fields below.
    pub(super) state: State,
    /// Nothing that is sent later overtakes this.
    pub(super) backlog: VecDeque<Queued>,
    /// Counts what has been added to the backlog, wrapping around.
    pub(super) queued: u32,
    /// No more of the backlog than this is [`Queued::Cancelled`].
    pub(super) cancelled: u32,
    /// The number of multi-fragment eager messages that were sent to the peer.
    pub(super) multi_fragment_sends: u64,
    pub(super) in_flight: LazyInFlight,
    pub(super) usage: Usage,
    /// Whether progress calls [`Self::advance`].
    is_scheduled: bool,
}

/// The part of an endpoint that is empty while its peer is [idle](super::idle).
pub(super) struct InFlight {
    /// Present while the peer moves to another transport. The endpoint stays scheduled that long.
    pub(super) fallback: Option<Box<Fallback>>,
    /// Sends that wait for the receiver's reply, by id.
    pub(super) open_sends: Slab<Send>,
    /// Rendezvous and multi-fragment eager sends that are going in fragments, one after the other.
    pub(super) fragmented: VecDeque<FragmentedSend>,
    /// Receives that have matched an RTS from the peer and wait for its data, by id.
    pub(super) rendezvous: Slab<RendezvousReceive>,
    /// Multi-fragment eager messages from the peer, by number.
    pub(super) reassemblies: FxHashMap<u64, Reassembly>,
    /// RMA operations whose transfer or reply has yet to end, by id.
    pub(super) rma_operations: Slab<Box<RmaOperation>>,
    /// Sends that the link still holds. Completing them would let the caller leave them there.
    unflushed: Vec<Completer>,
    /// Likewise, receives whose FINs it holds.
    pending_fins: Vec<PendingFin>,
    /// Failed sends whose buffers the peer can still read, if it lives.
    registered: Vec<Send>,
}

impl InFlight {
    pub(super) const fn new() -> Self {
        Self {
            fallback: None,
            open_sends: Slab::new(),
            fragmented: VecDeque::new(),
            rendezvous: Slab::new(),
            reassemblies: FxHashMap::with_hasher(FxBuildHasher),
            rma_operations: Slab::new(),
            unflushed: Vec::new(),
            pending_fins: Vec::new(),
            registered: Vec::new(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        let Self {
            fallback,
            open_sends,
            fragmented,
            rendezvous,
            reassemblies,
            rma_operations,
            unflushed,
            pending_fins,
            registered,
        } = self;
        fallback.is_none()
            && open_sends.is_empty()
            && fragmented.is_empty()
            && rendezvous.is_empty()
            && reassemblies.is_empty()
            && rma_operations.is_empty()
            && unflushed.is_empty()
            && pending_fins.is_empty()
            && registered.is_empty()
    }
}

impl Endpoint {
    pub(crate) fn new(id: EndpointId) -> Self {
        Self {
            peer: id.peer(),
            vci: id.vci(),
            fence: 0,
            fenced: None,
            state: State::Unused,
            backlog: VecDeque::new(),
            queued: 0,
            cancelled: 0,
            multi_fragment_sends: 0,
            in_flight: LazyInFlight::default(),
            usage: Usage::Unlisted,
            is_scheduled: false,
        }
    }

    /// Sends `item` now if nothing is ahead of it and the link has space, and otherwise later.
    pub(super) fn submit(&mut self, engine: &Engine, item: Queued) {
        let left = if self.backlog.is_empty() { self.transmit(engine, item) } else { Some(item) };
        if let Some(item) = left {
            self.queue(engine, item);
            self.schedule(engine);
            if self.backlog.len() == 1 {
                // A thread that armed the transports before the link filled up must arm again.
                engine.wake();
            }
        }
    }

    /// Adds to the backlog, which progress advances as long as it is not empty.
    #[inline(always)]
    pub(super) fn queue(&mut self, engine: &Engine, item: Queued) {
        if let Queued::Send(send) = &item {
            send.completer.set_position(self.queued);
        }
        self.mark_used(engine);
        self.queued = self.queued.wrapping_add(1);
        self.backlog.push_back(item);
        engine.record_length(Queue::Backlog, || self.backlog.len());
    }

    /// Returns `item` if it has to wait.
    fn transmit(&mut self, engine: &Engine, item: Queued) -> Option<Queued> {
        match (&mut self.state, item) {
            (_, Queued::Cancelled) => None,
            (State::Unused | State::Connecting, item) => Some(item),
            (State::Failed(error), Queued::Rendezvous(id)) => {
                self.in_flight.rendezvous.remove(id).fail(error);
                None
            }
            (State::Failed(error), item) => {
                item.fail(error);
                None
            }
            (State::Bypassed, item) => {
                if let send @ Queued::Send(_) = item {
                    engine.with_endpoint(self.peer, |engine, first| first.submit(engine, send));
                }
                None
            }
            (State::Up(_), Queued::Fence(number)) => {
                (self.fenced < Some(number)).then_some(Queued::Fence(number))
            }
            (State::Up(connection), Queued::Control(header)) => {
                let sent = connection.link.send(&header, &[]);
                (!self.after_send(engine, sent)).then_some(Queued::Control(header))
            }
            (State::Up(_), Queued::PendingFin(pending)) => {
                self.transmit_fin(engine, *pending).map(|it| Queued::PendingFin(Box::new(it)))
            }
            (State::Up(_), Queued::Send(send)) => {
                self.transmit_send(engine, send).map(Queued::Send)
            }
            (State::Up(_), Queued::ControlMessage(message)) => {
                self.transmit_control(engine, message)
            }
            (State::Up(_), Queued::RmaOperation(operation)) => self.transmit_rma(engine, operation),
            (State::Up(_), Queued::Rendezvous(id)) => self.begin_rendezvous(engine, id),
            (State::Up(_), Queued::Promotions) => self.transmit_promotions(engine),
            (State::Up(_), Queued::Cancel(id)) => self.transmit_cancel(engine, id),
        }
    }

    /// Sends the FIN of `pending`, and then completes its receive.
    pub(super) fn send_fin(&mut self, engine: &Engine, pending: PendingFin) {
        let left = match self.backlog.is_empty() {
            true => self.transmit_fin(engine, pending),
            false => Some(pending),
        };
        left.into_iter().for_each(|it| self.submit(engine, Queued::PendingFin(Box::new(it))));
    }

    /// Returns `pending` if it has to wait.
    fn transmit_fin(&mut self, engine: &Engine, pending: PendingFin) -> Option<PendingFin> {
        let State::Up(connection) = &mut self.state else { return Some(pending) };
        let sent = connection.link.send(&pending.header, &[]);
        self.after_send(engine, sent);
        match sent {
            Sent::Done => pending.end(),
            Sent::Buffered => {
                self.mark_used(engine);
                self.in_flight.pending_fins.push(pending);
            }
            Sent::Full => return Some(pending),
        }
        None
    }

    /// Schedules the endpoint if the link has work left, and returns whether it took the packet.
    pub(super) fn after_send(&mut self, engine: &Engine, sent: Sent) -> bool {
        if sent != Sent::Done {
            self.schedule(engine);
        }
        sent != Sent::Full
    }

    /// Completes a send whose last byte the link has taken.
    #[inline(always)]
    pub(super) fn finish_send(&mut self, engine: &Engine, sent: Sent, completer: Completer) {
        if sent == Sent::Done {
            return completer.complete(Outcome::SUCCESS);
        }
        self.mark_used(engine);
        self.in_flight.unflushed.push(completer);
        self.schedule(engine);
    }

    /// Has progress advance this endpoint, connecting it first if need be.
    pub(crate) fn schedule(&mut self, engine: &Engine) {
        match self.state {
            State::Unused => {
                self.state = State::Connecting;
                if self.vci == 0 { engine.connect(self.peer) } else { self.begin_fence(engine) }
            }
            State::Up(_) if !self.is_scheduled => {
                self.is_scheduled = true;
                engine.schedule_endpoint(self.id());
            }
            _ => {}
        }
    }

    /// Takes the link that [`Engine::connect`] made.
    pub(crate) fn connected(&mut self, engine: &Engine, connection: Connection) {
        if let State::Connecting = self.state {
            self.state = State::Up(connection);
            // During a handoff it must take nothing yet.
            if self.in_flight.fallback.is_none() {
                self.flush(engine);
                self.shrink_if_among_many(engine);
            }
            self.schedule(engine);
        } else if let Some(fallback) = self.fallback() {
            fallback.next.get_or_insert(connection);
            engine.wake();
        }
    }

    pub(super) fn bypass(&mut self, engine: &Engine) {
        self.state = State::Bypassed;
        self.flush(engine);
    }

    /// The transport in use, once that is settled.
    pub(crate) fn transport(&self) -> Option<Result<Kind>> {
        match &self.state {
            State::Unused | State::Connecting | State::Bypassed => None,
            State::Up(connection) => Some(Ok(connection.kind)),
            State::Failed(error) => Some(Err(error.clone())),
        }
    }

    /// Advances all transfers, and returns whether anything moved and whether to call again.
    pub(crate) fn advance(&mut self, engine: &Engine) -> (bool, bool) {
        let mut moved = self.in_flight.fallback.is_some() && self.advance_fallback(engine);
        moved |= self.flush(engine) | self.send_fragments(engine);
        let mut link_busy = false;
        if let State::Up(connection) = &mut self.state {
            let mut ended = smallvec::SmallVec::<[_; 4]>::new();
            let activity = connection.link.advance(&mut |id, result| ended.push((id, result)));
            // Ending a get sends a FIN, which the link may need another call for.
            link_busy = !ended.is_empty();
            moved |= link_busy;
            ended.into_iter().for_each(|(id, result)| self.end_transfer(engine, id, result));
            match activity {
                Ok(activity) => {
                    (moved, link_busy) = (moved | activity.moved, link_busy | activity.unfinished)
                }
                Err(error @ twill_transport::Error::Unreachable { kind, .. }) => {
                    engine.fall_back(self.id(), kind, error);
                    (moved, link_busy) = (true, true);
                }
                Err(error) => {
                    self.link_failed(engine, error.into());
                    moved = true;
                }
            }
        }
        if !link_busy
            && let Some(InFlight { unflushed, pending_fins, .. }) = self.in_flight.existing()
        {
            moved |= !unflushed.is_empty() || !pending_fins.is_empty();
            pending_fins.drain(..).for_each(PendingFin::end);
            unflushed.drain(..).for_each(|send| send.complete(Outcome::SUCCESS));
        }
        self.is_scheduled =
            link_busy || !self.backlog.is_empty() || !self.in_flight.fragmented.is_empty();
        // Becoming idle counts as moving, since a disconnect may be waiting for just that.
        (moved || !self.is_scheduled, self.is_scheduled)
    }

    pub(super) fn fallback(&mut self) -> Option<&mut Fallback> {
        self.in_flight.existing()?.fallback.as_deref_mut()
    }

    pub(super) fn link_failed(&mut self, engine: &Engine, error: Error) {
        self.suspect(&error);
        engine.peer_ended(self.peer, Evidence::Unreachable(error));
    }

    fn flush(&mut self, engine: &Engine) -> bool {
        let mut moved = self.flush_eagerly(engine);
        while let Some(item) = self.backlog.pop_front() {
            if let Some(item) = self.transmit(engine, item) {
                self.backlog.push_front(item);
                break;
            }
            self.flush_eagerly(engine);
            moved = true;
        }
        moved
    }

    /// Adds this endpoint to `inventory`, given its peer's `account`.
    pub(crate) fn count(&self, engine: &Engine, account: &Account, inventory: &mut Inventory) {
        inventory.sends += self.backlog.len()
            + self.in_flight.open_sends.len()
            + self.in_flight.fragmented.len()
            + self.in_flight.unflushed.len();
        let reassemblies =
            self.in_flight.reassemblies.values().filter(|it| !matches!(it, Reassembly::Abandoned));
        inventory.rendezvous += self.in_flight.rendezvous.len() + reassemblies.count();
        for reassembly in self.in_flight.reassemblies.values() {
            if let Reassembly::Unmatched(early) = reassembly {
                inventory.unexpected_bytes += early.len();
            }
        }
        inventory.credits.push(PeerCredit {
            peer: engine.processes.name_of(self.peer),
            vci: self.vci,
            held: if let State::Up(it) = &self.state {
                Some(it.credit + it.starved.reserved())
            } else {
                None
            },
            granted: credit::floor(self.id(), engine.protocols.budget.floor) + account.borrowed(),
            borrowed: account.borrowed(),
            owed: account.owed(),
        });
    }

    pub(crate) fn peer(&self) -> Address {
        self.peer
    }

    pub(crate) fn id(&self) -> EndpointId {
        EndpointId::new(self.peer, self.vci)
    }

    pub(crate) fn is_linked(&self) -> bool {
        matches!(self.state, State::Connecting | State::Up(_))
    }

    /// Whether nothing is in flight, so that all that was sent arrives even if the link is dropped.
    pub(crate) fn is_quiet(&self) -> bool {
        !self.is_scheduled
            && self.in_flight.fallback.is_none()
            && self.backlog.is_empty()
            && !self.carries_messages()
    }

    /// Whether something is on its way that needs no receive to be posted.
    pub(crate) fn is_under_way(&self) -> bool {
        matches!(self.state, State::Connecting)
            || self.is_scheduled
            || !self.backlog.is_empty()
            || !self.in_flight.rendezvous.is_empty()
            || !self.in_flight.rma_operations.is_empty()
    }

    fn carries_messages(&self) -> bool {
        !self.in_flight.open_sends.is_empty()
            || !self.in_flight.fragmented.is_empty()
            || !self.in_flight.rendezvous.is_empty()
            || self
                .in_flight
                .reassemblies
                .values()
                .any(|reassembly| matches!(reassembly, Reassembly::Matched { .. }))
            || !self.in_flight.rma_operations.is_empty()
            || !self.in_flight.pending_fins.is_empty()
            || self.backlog.iter().any(|item| {
                matches!(item, Queued::Send(_) | Queued::PendingFin(_) | Queued::RmaOperation(_))
            })
    }

    /// Drops the link, with any control messages that have not left, unless a message needs it. The
    /// next use connects again.
    pub(crate) fn close_link(&mut self) {
        if self.is_linked() && !self.carries_messages() {
            self.fail(&Error::new(ErrorClass::ProcFailed, "the connection was given up"));
            self.state = State::Unused;
        }
    }

    /// Lets an endpoint that has failed connect again.
    pub(crate) fn reset_failure(&mut self) {
        if let State::Failed(_) = self.state {
            self.state = State::Unused;
        }
    }

    /// Drops the link, and ends everything in flight with `error`.
    pub(crate) fn fail(&mut self, error: &Error) {
        self.suspect(error);
        if let Some(in_flight) = self.in_flight.existing() {
            in_flight.registered.drain(..).for_each(|send| send.fail(error));
        }
    }

    /// As [`Self::fail`], which must follow, except for registered sends: if the peer is alive it
    /// may still read their buffers, so those stay lent.
    pub(crate) fn suspect(&mut self, error: &Error) {
        if let State::Failed(_) = self.state {
            return;
        }
        self.state = State::Failed(error.clone());
        // Its link may be using buffers too.
        self.in_flight.existing().into_iter().for_each(|it| it.fallback = None);
        std::mem::take(&mut self.backlog).into_iter().for_each(|item| item.fail(error));
        let Some(in_flight) = self.in_flight.existing() else { return };
        for send in in_flight.open_sends.drain() {
            if send.is_registered() { in_flight.registered.push(send) } else { send.fail(error) }
        }
        in_flight.rendezvous.drain().for_each(|receive| receive.fail(error));
        in_flight.pending_fins.drain(..).for_each(PendingFin::end);
        in_flight.fail_reassemblies(error);
        in_flight.rma_operations.drain().for_each(|operation| operation.fail(error));
        let fragmented = in_flight.fragmented.drain(..).map(|send| send.completer);
        fragmented
            .chain(in_flight.unflushed.drain(..))
            .for_each(|send| send.complete(error.clone()));
    }
}

impl Engine {
    /// Sends a message that needs no credit and no match.
    pub(crate) fn send_packet(&self, to: impl Into<EndpointId>, header: Header) {
        self.with_endpoint(to, move |engine, it| it.submit(engine, Queued::Control(header)));
    }
}
