//! Moving a pair of processes, on one VCI, from a transport that has fallen silent to a later one.
//!
//! A side begins when its transport reports the peer unreachable, or when the peer's receipt comes.
//!
//! 1. It calls [`hand_off`](twill_transport::Transport::hand_off), and its endpoint stops sending.
//! 2. It polls the old transport until that has delivered all that its receipt covers.
//! 3. It connects by a later transport, and sends its receipt.
//! 4. Once it has the peer's receipt, it resends what did not arrive. Then the endpoint goes on.
//!
//! Nothing is resent before the peer's step 3, so nothing overtakes the old transport's last message,
//! and arrivals need no check. The endpoint keeps its [`Connection`] throughout, and so its credit.
//! Transfers that were open end as refused and go on as messages, as do those with the old keys.

use std::{collections::VecDeque, mem, sync::atomic::Ordering::Relaxed, time::Duration};

use rustc_hash::FxHashMap;
use twill_transport::{
    Activity, Error as TransportError, Handoff, Header, Kind, Limits, Link, Messages, Sent,
    TransferId,
};

use super::{
    Engine, Evidence, PacketType, Pt2pt,
    arrival::Router,
    endpoint::{Connection, Endpoint, State},
};
use crate::{
    Error, ErrorClass, Result,
    error::fail,
    group::Address,
    worker::{EndpointAddress, EndpointId, VciPoller, until, yield_now},
};

/// The polls of the old transport in one round of progress.
const MOST_POLLS: usize = 4096;
/// How often a process of another world is probed while its receipt is awaited. It may end cleanly
/// instead, which no transport reports until something is sent there.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);

/// The `id` of a [`PacketType::Handoff`]: a receipt that wants the peer's, one that answers the peer's,
/// or the answer of a side that cannot go on.
const REQUEST: usize = 0;
const ANSWER: usize = 1;
const REFUSAL: usize = 2;
/// Set beside the transport's kind if the sender [is disconnected](Receipt::is_disconnected).
const DISCONNECTED: u64 = 1 << 8;

/// The peers that a VCI has handed off, until its transports forget them.
#[derive(Default)]
pub(super) struct HandedOff(FxHashMap<Address, Record>);

struct Record {
    kind: Kind,
    /// The old transport's report, unless the peer's receipt came first.
    cause: Option<TransportError>,
    awaits_receipt: bool,
}

impl HandedOff {
    /// The transport that `peer` has left, and why.
    pub(super) fn get(&self, peer: Address) -> Option<(Kind, String)> {
        self.0.get(&peer).map(|it| (it.kind, describe(it.kind, it.cause.as_ref())))
    }

    /// Adds the first cause to an `error` of the later transport.
    pub(super) fn explain(&self, peer: Address, error: Error) -> Error {
        let Some((_, cause)) = self.get(peer) else { return error };
        after(error, &cause)
    }

    /// Takes a later receipt from `peer` for the start of another handoff.
    pub(super) fn close(&mut self, peer: Address) {
        self.0.entry(peer).and_modify(|it| it.awaits_receipt = false);
    }

    pub(super) fn forget(&mut self, peer: Address) {
        self.0.remove(&peer);
    }
}

fn describe(kind: Kind, cause: Option<&TransportError>) -> String {
    cause.map_or_else(
        || format!("the peer could not reach this process by {kind}"),
        |it| it.to_string(),
    )
}

fn after(error: Error, cause: &str) -> Error {
    Error::new(error.class(), format_args!("{error}; before that, {cause}"))
}

/// An endpoint's part in a handoff that is under way.
pub(super) struct Fallback {
    /// The old transport.
    kind: Kind,
    cause: Option<TransportError>,
    /// Taken when it is sent.
    receipt: Option<Receipt>,
    /// Whether the old transport has delivered all that the receipt covers.
    is_drained: bool,
    peer_receipt: Option<Receipt>,
    /// Taken when the peer's receipt is applied.
    undelivered: Option<Box<dyn FnOnce(u64) -> Messages + Send>>,
    /// Whether the endpoint's link has been replaced by [`Suspended`].
    is_suspended: bool,
    /// Whether the endpoint has connected only for this.
    was_unused: bool,
    /// Whether the next reply to a fence is to make `next`.
    pub(super) awaits_fence: bool,
    /// The new link. Its credit is not used.
    pub(super) next: Option<Connection>,
    /// What that link has yet to take.
    outgoing: VecDeque<(Header, Vec<u8>)>,
    probe_due: Duration,
}

/// A receipt, with the address at which its sender can be answered. The receiver may have none for
/// it: not on a further VCI, nor after a disconnect.
struct Receipt {
    value: u64,
    /// Whether its sender has yet to connect with the receiver, or has disconnected. Its transport
    /// has then forgotten what arrived before.
    is_disconnected: bool,
    address: EndpointAddress,
}

/// Stands in for an endpoint's link during a handoff, and takes nothing.
struct Suspended(Limits);

impl Link for Suspended {
    fn limits(&self) -> Limits {
        self.0
    }

    fn send(&mut self, _: &Header, _: &[u8]) -> Sent {
        Sent::Full
    }

    fn send_with(&mut self, _: &Header, _: usize, _: &mut dyn FnMut(&mut [u8])) -> Sent {
        Sent::Full
    }

    fn advance(
        &mut self,
        _: &mut dyn FnMut(TransferId, Result<(), TransportError>),
    ) -> Result<Activity, TransportError> {
        Ok(Activity { moved: false, unfinished: true })
    }
}

impl Engine {
    /// Hands the peer of `id` off, after the transport of this `kind` has reported it unreachable with
    /// `cause`. Fails the peer if that cannot be done. It may be called any number of times.
    #[cold]
    pub(super) fn fall_back(&self, id: EndpointId, kind: Kind, cause: TransportError) {
        let world_ref = self.processes.world_ref_of(id.peer());
        self.with_vci(id.vci(), move |engine, poller| {
            let (peer, _world_ref) = (id.peer(), world_ref);
            let error = match poller.routes.handed_off.0.get(&peer) {
                Some(record) if record.kind == kind => return,
                Some(_) => poller.routes.handed_off.explain(peer, cause.into()),
                // Nothing is owed to it, and it has reports of its own for what it sent.
                None if engine.is_disconnected_from(peer) => return,
                None => match begin(engine, poller, id, kind, Some(cause.clone()), None) {
                    Ok(()) => return,
                    Err(_) => cause.into(),
                },
            };
            engine.peer_ended(peer, Evidence::Unreachable(error));
        });
    }

    /// Handles a [`PacketType::Handoff`] whose `id` is `step`.
    #[cold]
    pub(super) fn receive_handoff(
        &self,
        from: EndpointId,
        step: usize,
        [value, kind]: [u64; 2],
        payload: &[u8],
    ) {
        let name = self.processes.name_of(from.peer());
        let address = EndpointAddress::decode(payload).ok().filter(|it| it.identity.name == name);
        let (is_disconnected, kind) = (kind & DISCONNECTED != 0, kind & !DISCONNECTED);
        let (Some(&kind), Some(address), ..=REFUSAL) =
            (Kind::ALL.get(kind as usize), address, step)
        else {
            return self.reject(from.peer(), format_args!("a receipt that cannot be read"));
        };
        let world_ref = self.processes.world_ref_of(from.peer());
        self.with_vci(from.vci(), move |engine, poller| {
            take_receipt(
                engine,
                poller,
                from,
                step,
                kind,
                Receipt { value, is_disconnected, address },
            );
            drop(world_ref);
        });
    }

    /// Tells the user, once, that a later transport is used because of `cause`.
    #[cold]
    pub(super) fn warn_of_fallback(&self, cause: &TransportError, instead: Kind) {
        if !self.protocols.has_warned_of_fallback.swap(true, Relaxed) {
            self.warn(
                "fallback",
                format_args!("{cause}; using {instead} instead, which is slower"),
            );
        }
    }

    fn is_disconnected_from(&self, peer: Address) -> bool {
        let entry = self.processes.peer(peer);
        peer.world != 0 && (entry.is_disconnected.load(Relaxed) || !self.has_endpoint_address(peer))
    }

    /// Lets the endpoint send its receipt, once the old transport has nothing more to deliver.
    fn drain_handed_off(&self, poller: &mut VciPoller<Pt2pt>, id: EndpointId, kind: Kind) {
        let VciPoller { routes, transports } = poller;
        let Some(old) = transports.iter_mut().find(|it| it.transport.kind() == kind) else {
            return;
        };
        let mut sink = Router { engine: self, routes };
        if (0..MOST_POLLS).any(|_| !old.transport.poll(&mut sink)) {
            self.with_endpoint(id, |_, it| {
                it.fallback().into_iter().for_each(|it| it.is_drained = true)
            });
            return self.wake();
        }
        let (engine, world_ref) = (self.shared(), self.processes.world_ref_of(id.peer()));
        self.spawn_detached(async move {
            yield_now().await;
            engine.with_vci(id.vci(), move |engine, poller| {
                engine.drain_handed_off(poller, id, kind);
                drop(world_ref);
            });
        });
    }

    /// Tells a peer that waits for a receipt that none will come. The endpoint has no link by now, so
    /// this makes one of its own.
    fn refuse_handoff(&self, id: EndpointId, kind: Kind, address: EndpointAddress) {
        self.with_vci(id.vci(), move |engine, poller| {
            let payload = own_address(engine, poller, kind).encode();
            let later = poller.transports.iter_mut().filter(|it| it.transport.kind() > kind);
            let mut links = later.filter_map(|it| {
                it.transport.connect(&address.for_transport(it.transport.kind())?).ok()
            });
            let Some(mut link) = links.next() else { return };
            let header = PacketType::Handoff.control(REFUSAL, [0, kind as u64]);
            let mut is_sent = payload.len() > link.limits().max_payload;
            engine.spawn_detached(until(move || {
                // Advancing may be what frees the space.
                let is_dead = link.advance(&mut |_, _| {}).is_err();
                is_sent = is_sent || link.send(&header, &payload) != Sent::Full;
                let is_busy = link.advance(&mut |_, _| {}).map(|it| it.unfinished || !is_sent);
                (is_dead || is_busy != Ok(true)).then_some(())
            }));
        });
    }
}

/// This VCI's address on the transports after `kind`.
fn own_address(engine: &Engine, poller: &VciPoller<Pt2pt>, kind: Kind) -> EndpointAddress {
    EndpointAddress {
        identity: engine.job().identity,
        credit_per_peer: engine.protocols.budget.floor,
        kernel: 0,
        domain: 0,
        addresses: poller.addresses().into_iter().filter(|it| it.0 > kind).collect(),
    }
}

/// The first two steps. `address` is the peer's, if its receipt has brought it.
fn begin(
    engine: &Engine,
    poller: &mut VciPoller<Pt2pt>,
    id: EndpointId,
    kind: Kind,
    cause: Option<TransportError>,
    address: Option<EndpointAddress>,
) -> Result<()> {
    let (name, own) = (engine.processes.name_of(id.peer()), own_address(engine, poller, kind));
    let old = poller.transports.iter_mut().find(|it| it.transport.kind() == kind);
    let old = old.filter(|_| !own.addresses.is_empty());
    let Some(Handoff { receipt, undelivered }) = old.and_then(|it| it.transport.hand_off(name))
    else {
        fail!(
            ProcFailed,
            "{name} cannot reach this process by {kind}, and no other transport can continue their traffic"
        );
    };
    tracing::debug!(peer = %name, vci = id.vci(), transport = %kind, ?cause, receipt, "handing off");
    let record = Record { kind, cause: cause.clone(), awaits_receipt: true };
    poller.routes.handed_off.0.insert(id.peer(), record);
    let fallback = Box::new(Fallback {
        kind,
        cause,
        receipt: Some(Receipt {
            value: receipt,
            is_disconnected: engine.is_disconnected_from(id.peer()),
            address: own,
        }),
        is_drained: false,
        peer_receipt: None,
        undelivered: Some(undelivered),
        is_suspended: false,
        was_unused: false,
        awaits_fence: false,
        next: None,
        outgoing: VecDeque::new(),
        probe_due: Duration::ZERO,
    });
    engine.with_endpoint(id, move |engine, it| it.begin_fallback(engine, fallback, address));
    engine.drain_handed_off(poller, id, kind);
    Ok(())
}

fn take_receipt(
    engine: &Engine,
    poller: &mut VciPoller<Pt2pt>,
    id: EndpointId,
    step: usize,
    kind: Kind,
    receipt: Receipt,
) {
    let address = receipt.address.clone();
    let (peer, name, handed_off) = (id.peer(), address.identity.name, &poller.routes.handed_off);
    let awaits_receipt = handed_off.0.get(&peer).map(|it| it.awaits_receipt);
    match (step, awaits_receipt) {
        (REFUSAL, Some(true)) => {
            let reason = format_args!("{name} cannot continue on another transport");
            let error = handed_off.explain(peer, Error::new(ErrorClass::ProcFailed, reason));
            return engine.peer_ended(peer, Evidence::Unreachable(error));
        }
        (_, Some(true)) => {}
        // The two have disconnected since the request.
        (ANSWER | REFUSAL, _) => return,
        _ => {
            if awaits_receipt.is_some() {
                // Only the peer has forgotten their last handoff in a disconnect, and has tried again.
                let old = poller.transports.iter_mut().filter(|it| it.transport.kind() == kind);
                old.for_each(|it| it.transport.forget(name));
            }
            if let Err(error) = begin(engine, poller, id, kind, None, Some(address.clone())) {
                return engine.with_routes(move |engine, routes| {
                    routes.peer_ended(engine, peer, Evidence::Unreachable(error));
                    engine.with_endpoint(id, move |engine, _| {
                        engine.refuse_handoff(id, kind, address)
                    });
                });
            }
        }
    }
    poller.routes.handed_off.close(peer);
    engine.with_endpoint(id, move |engine, endpoint| match endpoint.fallback() {
        Some(fallback) => fallback.peer_receipt = Some(receipt),
        None if step == REQUEST => engine.refuse_handoff(id, kind, address),
        None => {}
    });
    engine.wake();
}

impl Fallback {
    /// Sends what is due. It is unfinished until the new link has passed everything on. That link has
    /// transfers, which are added to `ended`, only if the endpoint had it before.
    fn advance(
        &mut self,
        engine: &Engine,
        peer: Address,
        ended: &mut Vec<(TransferId, Result<(), TransportError>)>,
    ) -> Result<Activity> {
        let (Some(next), true) = (&mut self.next, self.is_drained) else {
            return Ok(Activity { moved: false, unfinished: true });
        };
        if let Some(Receipt { value, is_disconnected, address }) = self.receipt.take() {
            let step = if self.peer_receipt.is_some() { ANSWER } else { REQUEST };
            let kind = self.kind as u64 | if is_disconnected { DISCONNECTED } else { 0 };
            let header = PacketType::Handoff.control(step, [value, kind]);
            self.outgoing.push_back((header, address.encode()));
        }
        if let Some(receipt) = &self.peer_receipt {
            // A peer that has ended this very disconnect has read everything.
            let has_all = receipt.is_disconnected
                && engine.processes.peer(peer).is_disconnecting.load(Relaxed);
            let undelivered = self.undelivered.take().filter(|_| !has_all);
            self.outgoing.extend(undelivered.into_iter().flat_map(|it| it(receipt.value)));
        } else if peer.world != 0 && engine.now() >= self.probe_due {
            self.probe_due = engine.now() + PROBE_INTERVAL;
            // It limits sleeps until it expires, which also takes it out of the queue.
            mem::forget(engine.timer(PROBE_INTERVAL));
            if self.outgoing.is_empty() {
                self.outgoing.push_back((PacketType::Probe.control(0, [0; 2]), Vec::new()));
            }
        }
        let mut moved = false;
        while let Some((header, payload)) = self.outgoing.front() {
            let (len, kind, most) = (payload.len(), next.kind, next.max_payload());
            if len > most {
                fail!(ProcFailed, "a packet of {len} bytes exceeds the {most} that {kind} carries");
            }
            if next.link.send(header, payload) == Sent::Full {
                break;
            }
            self.outgoing.pop_front();
            moved = true;
        }
        let link = next.link.advance(&mut |id, result| ended.push((id, result)))?;
        let is_sent = self.peer_receipt.is_some() && self.outgoing.is_empty();
        Ok(Activity { moved: moved | link.moved, unfinished: link.unfinished || !is_sent })
    }
}

impl Endpoint {
    fn begin_fallback(
        &mut self,
        engine: &Engine,
        mut fallback: Box<Fallback>,
        address: Option<EndpointAddress>,
    ) {
        if let State::Failed(_) | State::Bypassed = self.state {
            return;
        }
        self.mark_used(engine);
        fallback.was_unused = matches!(self.state, State::Unused);
        if let (true, Some(address)) = (fallback.was_unused, address) {
            (self.state, self.in_flight.fallback) = (State::Connecting, Some(fallback));
            return engine.connect_to(self.id(), address);
        }
        self.in_flight.fallback = Some(fallback);
        self.schedule(engine);
    }

    /// Takes the link from the protocols, and keeps it if it is not of the old transport.
    fn suspend(&mut self, engine: &Engine) {
        let (State::Up(connection), Some(fallback)) =
            (&mut self.state, &mut self.in_flight.fallback)
        else {
            return;
        };
        fallback.is_suspended = true;
        let (limits, kind) = (connection.link.limits(), connection.kind);
        let mut link = mem::replace(&mut connection.link, Box::new(Suspended(limits)));
        let (registry, mut ended) = (connection.registry.take(), Vec::new());
        if kind != fallback.kind {
            fallback.next = Some(Connection::new(link, kind, registry, 0));
            return;
        }
        // It has been handed off, so it ends every transfer and then repeats its error.
        _ = link.advance(&mut |id, result| ended.push((id, result)));
        drop(link);
        fallback.awaits_fence = self.vci != 0;
        ended.into_iter().for_each(|(id, result)| self.end_transfer(engine, id, result));
        if self.vci == 0 { engine.connect(self.peer) } else { self.begin_fence(engine) }
    }

    /// Advances the handoff, and returns whether anything moved.
    #[cold]
    pub(super) fn advance_fallback(&mut self, engine: &Engine) -> bool {
        let State::Up(_) = self.state else { return false };
        let suspends = self.in_flight.fallback.as_ref().is_some_and(|it| !it.is_suspended);
        if suspends {
            self.suspend(engine);
        }
        let Some(fallback) = &mut self.in_flight.fallback else { return false };
        let mut ended = Vec::new();
        let activity = fallback.advance(engine, self.peer, &mut ended);
        let activity =
            activity.map_err(|it| after(it, &describe(fallback.kind, fallback.cause.as_ref())));
        let has_moved = suspends || !ended.is_empty();
        ended.into_iter().for_each(|(id, result)| self.end_transfer(engine, id, result));
        match activity {
            Ok(Activity { moved, unfinished: true }) => return moved | has_moved,
            Ok(_) => self.resume(engine),
            Err(error) => self.link_failed(engine, error),
        }
        true
    }

    /// Gives the new link to the protocols.
    fn resume(&mut self, engine: &Engine) {
        let (State::Up(connection), Some(fallback)) =
            (&mut self.state, self.in_flight.fallback.take())
        else {
            return;
        };
        let Some(next @ Connection { kind, .. }) = fallback.next else { return };
        connection.continue_on(next);
        tracing::debug!(peer = ?self.peer, vci = self.vci, transport = %kind, "handed off");
        // Not earlier, since the peer might have turned out to be dead.
        fallback.cause.inspect(|cause| engine.warn_of_fallback(cause, kind));
        if fallback.was_unused && self.backlog.is_empty() {
            engine.close_if_unused(self);
        }
    }
}
