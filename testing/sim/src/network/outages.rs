//! A transport between nodes that falls silent, and the acknowledgements that let it hand a peer off.
//!
//! A message is numbered in its header's `frame`, and its sender keeps it until the receiver takes it
//! while the way back works. One that is never acknowledged makes the peer unreachable after a timeout.

use std::collections::{BTreeMap, VecDeque};

use twill_transport::{Error, Handoff, Header, Operation, Transport};

use super::{Event, Locality, Network, Pid, VirtualTransport, Wire};

/// A process, its [`VirtualTransport::vci`], and a peer.
pub(super) type Side = (Pid, u64, Pid);

#[derive(Default)]
pub(super) struct State {
    /// When messages from one process to another begin to be lost.
    silent_from: BTreeMap<(Pid, Pid), u64>,
    peers: BTreeMap<Side, Peer>,
    /// The times at which a side's next poll reports its peer.
    reports: BTreeMap<Side, u64>,
}

/// What a transport keeps for a peer.
#[derive(Default)]
pub(super) struct Peer {
    unacknowledged: VecDeque<(Header, Vec<u8>)>,
    /// The number of the last message that has arrived.
    arrived: u32,
    /// When it times out, once something has been lost.
    unreachable_at: Option<u64>,
    pub(super) is_handed_off: bool,
    has_done_atomic: bool,
}

impl Peer {
    pub(super) fn has_lost_any(&self) -> bool {
        self.unreachable_at.is_some()
    }
}

impl Wire {
    pub(super) fn sending_side(&self) -> Side {
        (self.from, self.sender_vci, self.to)
    }

    fn receiving_side(&self) -> Side {
        (self.to, self.vci, self.from)
    }
}

impl Network {
    /// The sender's state, if `wire` can fall silent.
    pub(super) fn sender_of(&mut self, wire: usize) -> Option<&mut Peer> {
        let wire = &self.wires[wire];
        let applies = self.conditions.outages.is_some()
            && wire.locality == Locality::Cluster
            && wire.endpoints.is_none();
        applies.then(|| self.outages.peers.entry(wire.sending_side()).or_default())
    }

    /// Numbers a message that the link of `wire` has taken, and keeps a copy.
    pub(super) fn keep_until_acknowledged(
        &mut self,
        wire: usize,
        header: &mut Header,
        payload: &[u8],
    ) {
        let number = self.serial as u32 + 1;
        if let Some(sender) = self.sender_of(wire) {
            header.frame = number;
            sender.unacknowledged.push_back((*header, payload.to_vec()));
            self.next_serial();
        }
    }

    /// Whether what `wire` would deliver at `time` is lost.
    pub(super) fn loses(&mut self, wire: usize, time: u64) -> bool {
        if self.sender_of(wire).is_none() {
            return false;
        }
        let side @ (to, _, from) = self.wires[wire].receiving_side();
        let is_lost = self.outages.peers.get(&side).is_some_and(|it| it.is_handed_off)
            || self.is_silent(from, to, time);
        if is_lost {
            self.time_out(wire);
        }
        is_lost
    }

    /// Whether an acknowledgement for `wire` is lost now.
    fn loses_acknowledgement(&mut self, wire: usize) -> bool {
        let Wire { from, to, .. } = self.wires[wire];
        let is_lost = self.is_silent(to, from, self.now);
        if is_lost {
            self.time_out(wire);
        }
        is_lost
    }

    /// Records that the receiver of `wire` has taken the message with `header`.
    pub(super) fn acknowledge(&mut self, wire: usize, header: &Header) {
        if self.sender_of(wire).is_none() {
            return;
        }
        let receiver = self.outages.peers.entry(self.wires[wire].receiving_side()).or_default();
        receiver.arrived = receiver.arrived.max(header.frame);
        if !self.loses_acknowledgement(wire)
            && let Some(sender) = self.sender_of(wire)
        {
            sender.unacknowledged.retain(|it| it.0.frame > header.frame);
        }
    }

    /// Whether a transfer that is due on `wire` is performed, and whether its completion is reported.
    pub(super) fn fate_of(&mut self, wire: usize, operation: Operation) -> (bool, bool) {
        if self.sender_of(wire).is_none() {
            return (true, true);
        }
        let is_performed = !self.loses(wire, self.now);
        let is_reported = is_performed && !self.loses_acknowledgement(wire);
        if is_performed
            && !matches!(operation, Operation::Get | Operation::Put)
            && let Some(sender) = self.sender_of(wire)
        {
            sender.has_done_atomic = true;
        }
        (is_reported || is_performed && operation != Operation::Get, is_reported)
    }

    /// Whether the link of `wire` reports its peer as unreachable.
    pub(super) fn has_timed_out(&mut self, wire: usize) -> bool {
        let now = self.now;
        let is_due =
            |it: &mut Peer| it.is_handed_off || it.unreachable_at.is_some_and(|at| at <= now);
        let has_timed_out = self.sender_of(wire).is_some_and(is_due);
        if has_timed_out && self.rng.bool() {
            self.outages.reports.remove(&self.wires[wire].sending_side());
        }
        has_timed_out
    }

    /// A peer that the transport `at` reports as unreachable now. It may do so again.
    pub(super) fn next_unreachable(&mut self, at: &VirtualTransport) -> Option<Pid> {
        let mut own = self.outages.reports.range((at.pid, at.vci, 0)..=(at.pid, at.vci, Pid::MAX));
        let (&side, _) = own.find(|it| at.locality == Locality::Cluster && *it.1 <= self.now)?;
        if self.happens(0.7) {
            self.outages.reports.remove(&side);
        }
        Some(side.2)
    }

    pub(super) fn forget_outages(&mut self, at: &VirtualTransport, peer: Pid) {
        if at.locality == Locality::Cluster {
            self.outages.peers.remove(&(at.pid, at.vci, peer));
            self.outages.reports.remove(&(at.pid, at.vci, peer));
        }
    }

    fn is_silent(&mut self, from: Pid, to: Pid, time: u64) -> bool {
        let Some(outages) = self.conditions.outages else { return false };
        if !self.outages.silent_from.contains_key(&(from, to)) {
            let start = match self.happens(outages.chance) {
                true if self.happens(0.25) => 0,
                true => self.within(outages.latest),
                false => u64::MAX,
            };
            let starts = [[start, start], [start, u64::MAX], [u64::MAX, start]];
            let [there, back] = crate::conditions::pick(&mut self.rng, starts);
            self.outages.silent_from.extend([((from, to), there), ((to, from), back)]);
        }
        self.outages.silent_from[&(from, to)] <= time
    }

    /// Starts the timeout of the sender of `wire`. The receiver may notice too.
    fn time_out(&mut self, wire: usize) {
        let timeout = self.conditions.outages.map_or(0, |it| it.timeout);
        let time = self.within(timeout);
        let Some(sender) = self.sender_of(wire).filter(|it| !it.has_lost_any()) else { return };
        sender.unreachable_at = Some(time);
        let receiver =
            self.happens(0.2).then(|| (self.wires[wire].receiving_side(), self.within(timeout)));
        for (side, time) in receiver.into_iter().chain([(self.wires[wire].sending_side(), time)]) {
            self.outages.reports.insert(side, time);
            self.schedule(time, Event::Wake(side.0));
        }
    }
}

impl VirtualTransport {
    pub(super) fn unreachable(&self, network: &Network, peer: Pid) -> Error {
        let (kind, peer) = (self.kind(), network.hosts[peer].identity.name);
        Error::Unreachable { kind, peer, reason: "it does not answer".into() }
    }

    /// The receipt covers what has arrived by now, though it has not been polled.
    pub(super) fn stop_traffic(&self, peer: Pid) -> Option<Handoff> {
        let network = &mut *self.network.lock();
        network.conditions.outages.filter(|_| self.locality == Locality::Cluster)?;
        let side = (self.pid, self.vci, peer);
        let state = network.outages.peers.entry(side).or_default();
        if state.has_done_atomic {
            return None;
        }
        state.is_handed_off = true;
        let mut dropped = Vec::new();
        network.hosts[self.pid].inboxes[Locality::Cluster as usize].retain(|&(time, _), packet| {
            let wire = &network.wires[packet.wire];
            if packet.lost.is_some() || wire.endpoints.is_some() || wire.receiving_side() != side {
                return true;
            }
            match time <= network.now {
                true => state.arrived = state.arrived.max(packet.header.frame),
                false => dropped.push(packet.wire),
            }
            time <= network.now
        });
        let (receipt, sent) = (state.arrived.into(), std::mem::take(&mut state.unacknowledged));
        dropped.into_iter().for_each(|wire| network.time_out(wire));
        let undelivered =
            move |receipt| sent.into_iter().filter(|it| u64::from(it.0.frame) > receipt).collect();
        Some(Handoff { receipt, undelivered: Box::new(undelivered) })
    }
}
