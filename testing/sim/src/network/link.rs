//! The sending side of a virtual fabric.

use std::collections::VecDeque;

use twill_transport::{
    Activity, Atomics, Error, Header, Limits, Link, Operation, ProcessName, Sent, Transfer,
    TransferId, Transport,
};

use super::{Event, Locality, Network, Packet, Pid, VirtualTransport, Wire};
use crate::Fabric;

/// The most messages that a link buffers.
const MAX_BUFFERED: usize = 3;

pub(super) struct VirtualLink {
    owner: VirtualTransport,
    path: Path,
    held: VecDeque<(Header, Vec<u8>)>,
    /// Each with the time at which it ends.
    transfers: Vec<(u64, Transfer, TransferId)>,
}

struct Path {
    wire: usize,
    inbox: usize,
    fabric: Fabric,
    up_at: u64,
    /// No later message arrives before this, which keeps them in order.
    last_arrival: u64,
    /// Whether the last send returned `Sent::Full`.
    was_full: bool,
}

impl VirtualLink {
    pub(super) fn new(
        owner: VirtualTransport,
        network: &mut Network,
        (to, vci): (Pid, u64),
        endpoints: Option<[ProcessName; 2]>,
    ) -> Self {
        let mut fabric = network.fabric(owner.locality).clone();
        fabric.latency += network.rng.u64(..=fabric.jitter);
        let (wire, up_at) = (network.wires.len(), network.within(fabric.connecting));
        let cut = network.has_exited(to);
        network.wires.push(Wire {
            from: owner.pid,
            to,
            locality: owner.locality,
            endpoints,
            vci,
            sender_vci: owner.vci,
            undelivered: 0,
            awaited: false,
            cut,
        });
        network.hosts[to].incoming.extend((!cut).then_some(wire));
        network.schedule(up_at, Event::Wake(owner.pid));
        let path = Path {
            wire,
            inbox: owner.locality as usize,
            fabric,
            up_at,
            last_arrival: 0,
            was_full: false,
        };
        Self { owner, path, held: VecDeque::new(), transfers: Vec::new() }
    }
}

impl Path {
    /// If it has no free space, the sender is woken when it has.
    fn has_space(&self, network: &mut Network) -> bool {
        let wire = &mut network.wires[self.wire];
        let full = wire.undelivered >= self.fabric.queue;
        wire.awaited |= full;
        !full && !wire.cut && network.now >= self.up_at
    }

    fn transit(&self, network: &mut Network) -> u64 {
        network.within(self.fabric.jitter).max(self.up_at) + self.fabric.latency
    }

    fn launch(&mut self, network: &mut Network, mut header: Header, mut payload: Vec<u8>) {
        if let Some(corruption) = network.conditions.corruption
            && network.happens(corruption.chance)
        {
            (corruption.corrupt)(&mut network.rng, &mut header, &mut payload);
        }
        self.last_arrival = self.last_arrival.max(self.transit(network));
        let (wire, depth) = (self.wire, network.count(self.wire, payload.len()));
        network.wires[wire].undelivered += 1;
        if network.loses(wire, self.last_arrival) {
            return;
        }
        let to = network.wires[wire].to;
        let arrival = network.schedule(self.last_arrival, Event::Wake(to));
        network.hosts[to].inboxes[self.inbox]
            .insert(arrival, Packet { wire, header, payload, depth, lost: None });
    }
}

impl Link for VirtualLink {
    fn limits(&self) -> Limits {
        self.path.fabric.limits
    }

    fn send(&mut self, header: &Header, payload: &[u8]) -> Sent {
        self.send_with(header, payload.len(), &mut |capacity| capacity.copy_from_slice(payload))
    }

    fn send_with(&mut self, header: &Header, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Sent {
        let Fabric { limits, buffering, .. } = self.path.fabric;
        assert!(len <= limits.max_payload, "a payload of {len} bytes was sent past {limits:?}");
        let mut network = self.owner.network.lock();
        if network.sender_of(self.path.wire).is_some_and(|it| it.is_handed_off) {
            return Sent::Full;
        }
        let hold = !self.held.is_empty() || network.happens(buffering);
        self.path.was_full =
            if hold { self.held.len() == MAX_BUFFERED } else { !self.path.has_space(&mut network) };
        if self.path.was_full {
            return Sent::Full;
        }
        let mut payload = vec![0; len];
        fill(&mut payload);
        let mut header = *header;
        network.keep_until_acknowledged(self.path.wire, &mut header, &payload);
        if hold {
            self.held.push_back((header, payload));
            return Sent::Buffered;
        }
        self.path.launch(&mut network, header, payload);
        Sent::Done
    }

    unsafe fn start(&mut self, transfer: Transfer, ticket: TransferId) -> Result<(), Error> {
        let is_atomic = !matches!(transfer.operation, Operation::Get | Operation::Put);
        if is_atomic && self.owner.capabilities().atomics == Atomics::None {
            return Err(Error::Refused("the transport has no atomics".into()));
        }
        let mut network = self.owner.network.lock();
        if self.owner.locality == Locality::Fallback
            || network.sender_of(self.path.wire).is_some_and(|it| it.is_handed_off)
        {
            return Err(Error::Refused("the link only carries messages, if anything".into()));
        }
        network.maybe_refuse(self.owner.locality)?;
        if is_atomic && self.owner.capabilities().atomics == Atomics::Adapter {
            network.load_into_adapter(transfer.remote);
        }
        let end = self.path.transit(&mut network);
        network.schedule(end, Event::Wake(self.owner.pid));
        self.transfers.push((end, transfer, ticket));
        Ok(())
    }

    fn advance(
        &mut self,
        ended: &mut dyn FnMut(TransferId, Result<(), Error>),
    ) -> Result<Activity, Error> {
        let mut network = self.owner.network.lock();
        if network.has_timed_out(self.path.wire) {
            let error = self.owner.unreachable(&network, network.wires[self.path.wire].to);
            let is_handed_off =
                network.sender_of(self.path.wire).is_some_and(|it| it.is_handed_off);
            drop(network);
            for (.., ticket) in self.transfers.extract_if(.., |_| is_handed_off) {
                ended(ticket, Err(Error::Refused("the peer was handed off".into())));
            }
            return Err(error);
        }
        if let Wire { cut: true, to, .. } = network.wires[self.path.wire]
            && (self.path.was_full || !self.held.is_empty() || !self.transfers.is_empty())
        {
            let (kind, peer) = (self.owner.kind(), network.hosts[to].identity.name);
            return Err(Error::Lost { kind, peer, reason: "it has closed the connection".into() });
        }
        let (now, held) = (network.now, self.held.len());
        while !self.held.is_empty()
            && self.path.has_space(&mut network)
            && let Some((header, payload)) = self.held.pop_front()
        {
            self.path.launch(&mut network, header, payload);
        }
        for (end, transfer, _) in self.transfers.iter_mut().filter(|it| it.0 <= now) {
            if let (is_performed, false) = network.fate_of(self.path.wire, transfer.operation) {
                *end = u64::MAX;
                if is_performed {
                    // SAFETY: the caller of `start` keeps the local region valid.
                    _ = unsafe { network.perform(self.path.wire, *transfer) };
                }
            }
        }
        let due = self.transfers.extract_if(.., |(end, ..)| *end <= now);
        let results: Vec<_> = due
            .map(|(_, transfer, ticket)| {
                let allowed = network.maybe_refuse(self.owner.locality);
                // SAFETY: the caller of `start` keeps the local region valid.
                (
                    ticket,
                    allowed.and_then(|()| unsafe { network.perform(self.path.wire, transfer) }),
                )
            })
            .collect();
        let has_lost_any = network.sender_of(self.path.wire).is_some_and(|it| it.has_lost_any());
        drop(network);
        let moved = self.held.len() < held || !results.is_empty();
        results.into_iter().for_each(|(ticket, result)| ended(ticket, result));
        Ok(Activity {
            moved,
            unfinished: has_lost_any || !self.held.is_empty() || !self.transfers.is_empty(),
        })
    }
}
