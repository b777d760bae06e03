//! A reliable, ordered stream of frames to each peer, over datagrams and with no handshake.
//!
//! [`Streams`] does no input or output and reads no clock. Its owner queues frames with
//! [`Streams::send`], passes arrivals to [`Streams::receive`] and then calls
//! [`Streams::acknowledge_all`]. It calls [`Streams::retransmit`] at [`Streams::deadline`], and
//! [`Streams::tick`] once in a probe interval.
//!
//! | file | concern |
//! |---|---|
//! | `peer` | the record of an idle peer |
//! | `outbound`, `sending` | what is not acknowledged; sending it, and sending it again |
//! | `reassembly`, `receiving` | what is not a whole frame; taking and acknowledging datagrams |
//! | `paths` | the choice of ports |

mod outbound;
mod paths;
mod peer;
mod reassembly;
mod receiving;
mod sending;
#[cfg(test)]
mod tests;

use std::collections::{VecDeque, hash_map::Entry};

use outbound::{Outbound, is_before};
use paths::Nodes;
pub use paths::{Local, Node, Path, Paths};
pub use peer::{Flags, Peer, Status};
use reassembly::Reassembly;
pub use receiving::Frame;
use rustc_hash::FxHashMap;
use twill_transport::{Handoff, Header, Identity, JobKey, ProcessName};

use crate::wire::{Address, Control, DatagramHeader, FrameType, Ports, QueuePairAddress};

/// A time, or a duration.
pub type Micros = u64;

/// Where datagrams go. It may lose any.
pub trait Wire {
    fn send(&mut self, datagram: Datagram<'_>);
}

pub struct Datagram<'a> {
    pub rail: usize,
    pub to: QueuePairAddress,
    pub header: DatagramHeader,
    pub data: &'a [u8],
    /// It wakes the receiver's control thread.
    pub is_solicited: bool,
    pub confidence: Confidence,
}

/// How likely a datagram's path is to work.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Confidence {
    HasAnswered,
    BestGuess,
    OtherGuess,
}

#[derive(Clone, Copy)]
pub struct Timeouts {
    /// How long a peer may leave a frame unacknowledged.
    pub silence: Micros,
    /// The same when it is known to have failed or may well have left.
    pub brief: Micros,
}

/// The ticks after which a quiet peer is probed, and after which an unused one is. That is removed
/// once it has left or does not answer: while it lives, it may repeat a datagram.
const TICKS_TO_PROBE: u16 = 4;
const TICKS_TO_REMOVE: u16 = 32;
/// The most peers that a tick probes, and that it looks at.
const PROBES_PER_TICK: usize = 32;
const VISITS_PER_TICK: usize = 1024;
const MOST_TOLD_AT_ONCE: usize = 256;

pub struct Streams<W> {
    pub wire: W,
    pub local: Local,
    /// No later than the first retransmission that is due.
    pub deadline: Micros,
    identity: Identity,
    address: Address,
    timeouts: Timeouts,
    peers: FxHashMap<ProcessName, Peer>,
    nodes: Nodes,
    /// Every peer once, the next to visit first.
    visit_order: VecDeque<ProcessName>,
    outbound: FxHashMap<ProcessName, Outbound>,
    /// The bytes in all of those.
    unacknowledged: usize,
    /// Kept for their memory.
    spare: Vec<Outbound>,
    reassembly: FxHashMap<ProcessName, Reassembly>,
    /// The bytes in all of those that came after a gap.
    early_bytes: usize,
    due: Vec<receiving::Due>,
    /// The peers that wait for room, in order.
    refused: VecDeque<ProcessName>,
    round_trip: sending::RoundTrip,
    random: fastrand::Rng,
    last_stream: u32,
    ticks: u16,
    /// Whether any peer has ever answered, and whether any has timed out.
    has_heard: bool,
    has_timed_out: bool,
    is_shutting_down: bool,
    /// The peers that have yet to be sent this process's last frame, once that has begun.
    untold: Option<Vec<ProcessName>>,
}

impl<W: Wire> Streams<W> {
    pub fn new(wire: W, identity: Identity, address: Address, timeouts: Timeouts) -> Self {
        Self {
            wire,
            local: Local {
                ports: address.ports.iter().map(|it| it.port).collect(),
                is_down: Default::default(),
            },
            deadline: Micros::MAX,
            identity,
            random: fastrand::Rng::with_seed(address.instance),
            address,
            timeouts,
            peers: FxHashMap::default(),
            nodes: Nodes::default(),
            visit_order: VecDeque::new(),
            outbound: FxHashMap::default(),
            unacknowledged: 0,
            spare: Vec::new(),
            reassembly: FxHashMap::default(),
            early_bytes: 0,
            due: Vec::new(),
            refused: VecDeque::new(),
            round_trip: Default::default(),
            last_stream: 0,
            ticks: 0,
            has_heard: false,
            has_timed_out: false,
            is_shutting_down: false,
            untold: None,
        }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn peer(&mut self, name: ProcessName) -> Option<&mut Peer> {
        self.peers.get_mut(&name)
    }

    pub fn status(&self, name: ProcessName) -> Status {
        self.peers.get(&name).map_or(Status::Failed, |peer| peer.status)
    }

    pub fn node(&mut self, name: ProcessName) -> Option<(&mut Node, &Local)> {
        Some((&mut self.nodes[self.peers.get(&name)?.node], &self.local))
    }

    pub fn ticks(&self) -> u16 {
        self.ticks
    }

    /// Whether an earlier timeout suggests that `name` will not answer either.
    pub fn seems_unreachable(&self, name: ProcessName) -> bool {
        let is_silent =
            |peer: &Peer| peer.status == Status::Silent || self.nodes[peer.node].is_unreachable;
        self.has_timed_out && !self.has_heard || self.peers.get(&name).is_some_and(is_silent)
    }

    /// Notes the address of a peer that the engine links to.
    pub fn add(&mut self, identity: Identity, address: &Address) {
        let name = identity.name;
        self.insert(name, address.instance, &address.ports, Some(identity.key));
        if matches!(self.status(name), Status::Failed | Status::Unused) {
            self.revive(name, Status::InUse);
        }
    }

    /// Makes the record of a peer, or updates its ports. One of another instance is replaced.
    fn insert(&mut self, name: ProcessName, instance: u64, ports: &Ports, key: Option<JobKey>) {
        let old = self.peers.get(&name).map(|peer| (peer.instance == instance, peer.node));
        let node = self.nodes.join(
            &self.local,
            ports.iter().map(|it| it.port).collect(),
            key,
            old.map(|it| it.1),
        );
        let numbers = std::array::from_fn(|index| ports.get(index).map_or(0, |it| it.number));
        if let (Some((true, _)), Some(peer)) = (old, self.peers.get_mut(&name)) {
            (peer.node, peer.numbers) = (node, numbers);
            return;
        }
        self.discard_outbound(name);
        self.discard_reassembly(name);
        self.last_stream += 1;
        let peer = Peer {
            instance,
            numbers,
            node,
            out_stream: self.last_stream,
            sent: 0,
            in_stream: 0,
            received: 0,
            heard_at: self.ticks,
            load: 0,
            load_at: 0,
            status: Status::Unused,
            flags: Flags::default(),
        };
        if self.peers.insert(name, peer).is_none() {
            self.visit_order.push_back(name);
        }
    }

    /// Sets the status. A stream that has lost frames is replaced by a new one.
    fn revive(&mut self, name: ProcessName, status: Status) {
        if !self.status(name).is_alive() {
            self.discard_outbound(name);
        }
        let Some(peer) = self.peers.get_mut(&name) else { return };
        let before = std::mem::replace(&mut peer.status, status);
        if !before.is_alive() {
            self.last_stream += 1;
            (peer.out_stream, peer.sent, peer.flags) = (self.last_stream, 0, Flags::default());
            peer.flags.set(Flags::HAS_LEFT, before == Status::Left);
        }
        peer.heard_at = self.ticks;
    }

    /// The engine no longer cares for `name`. What was sent still arrives.
    pub fn forget(&mut self, name: ProcessName) {
        self.revive(name, Status::Unused);
    }

    /// Stops all traffic with `name`.
    pub fn end(&mut self, name: ProcessName, status: Status) {
        if let Some(peer) = self.peers.get_mut(&name) {
            peer.status = status;
        }
        match self.outbound.get_mut(&name) {
            // It is kept for the hand-off.
            Some(outbound) if status == Status::Silent => outbound.deadline = Micros::MAX,
            _ => drop(self.discard_outbound(name)),
        }
    }

    fn discard_reassembly(&mut self, name: ProcessName) {
        self.early_bytes -= self.reassembly.remove(&name).map_or(0, |it| it.early_bytes());
    }

    fn discard_outbound(&mut self, name: ProcessName) -> Option<Outbound> {
        self.outbound.remove(&name).inspect(|it| self.unacknowledged -= it.len() as usize)
    }

    /// Whether all traffic with `name` has been in the streams, or is settled.
    pub fn can_hand_off(&self, name: ProcessName) -> bool {
        let closes = |(_, header, _): (u32, Header, &[u8])| {
            Control::read(&header).is_some_and(|it| it.kind.closes())
        };
        let obstacles = Flags::IS_CONNECTED | Flags::IS_SUSPECT | Flags::HAS_ATOMICS;
        self.peers
            .get(&name)
            .is_none_or(|peer| peer.status != Status::Failed && !peer.flags.has(obstacles))
            && !self.outbound.get(&name).is_some_and(|it| it.frames().any(closes))
    }

    /// See [`Transport::hand_off`](twill_transport::Transport::hand_off).
    pub fn hand_off(&mut self, name: ProcessName) -> Handoff {
        if !self.peers.contains_key(&name) {
            // Its first datagram may still come, and must be dropped.
            self.insert(name, 0, &Ports::new(), None);
        }
        self.end(name, Status::Silent);
        let outbound = self.discard_outbound(name).unwrap_or_default();
        let partial = self.reassembly.get(&name).map_or(0, Reassembly::partial_len);
        let Peer { in_stream, received, out_stream, .. } = self.peers[&name];
        let undelivered = move |receipt: u64| {
            let is_missing = |position| {
                (receipt >> 32) as u32 != out_stream || !is_before(position, receipt as u32)
            };
            let missing = outbound
                .frames()
                .filter(|(position, header, _)| is_missing(*position) && header.frame >> 16 == 0);
            missing.map(|(_, header, payload)| (header, payload.to_vec())).collect()
        };
        let receipt = u64::from(in_stream) << 32 | u64::from(received.wrapping_sub(partial));
        Handoff { receipt, undelivered: Box::new(undelivered) }
    }

    /// Probes a bounded number of quiet peers, and removes unused ones.
    pub fn tick(&mut self, now: Micros) {
        self.ticks = self.ticks.wrapping_add(1);
        let mut probes = 0;
        for _ in 0..self.visit_order.len().min(VISITS_PER_TICK) {
            let Some(name) =
                (probes < PROBES_PER_TICK).then(|| self.visit_order.pop_front()).flatten()
            else {
                break;
            };
            let Entry::Occupied(entry) = self.peers.entry(name) else { continue };
            let (peer, is_busy) = (entry.get(), self.outbound.contains_key(&name));
            let quiet = self.ticks.wrapping_sub(peer.heard_at);
            let is_watched = is_busy || peer.flags.has(Flags::IS_CONNECTED);
            // One that has never been heard does not know this process, and may leave without a word.
            let knows = peer.flags.has(Flags::WAS_HEARD) && !peer.flags.has(Flags::HAS_LEFT);
            let is_due = !is_watched
                && match peer.status {
                    Status::InUse => knows && quiet >= TICKS_TO_PROBE,
                    Status::Unused => quiet >= TICKS_TO_REMOVE,
                    _ => false,
                };
            if is_due && !knows {
                self.nodes.leave(entry.remove().node);
                self.discard_reassembly(name);
                continue;
            }
            if is_due {
                self.send_control(name, FrameType::Probe.about(0, 0), &[], now);
                probes += 1;
            }
            self.visit_order.push_back(name);
        }
        // A burst to every peer must not cost memory for ever.
        self.outbound.shrink_to(2 * self.outbound.len().max(32));
        self.reassembly.shrink_to(2 * self.reassembly.len().max(32));
        self.refused.shrink_to(32);
    }

    /// From now on, peers that may have left are waited for only briefly.
    pub fn begin_shutdown(&mut self) {
        self.is_shutting_down = true;
    }

    /// Sends this process's last frame to the next few peers that know of it. Returns whether all have
    /// had all that was sent. Unless it `tells_idle` peers, only those that have yet to are told.
    pub fn advance_shutdown(&mut self, tells_idle: bool, now: Micros) -> bool {
        let shutdown = FrameType::Shutdown.about(0, 0);
        let mut untold = self.untold.take().unwrap_or_else(|| {
            // They come first and all at once, since the frame makes a receiver without room take the rest.
            let awaited: Vec<_> = self.outbound.keys().copied().collect();
            awaited.into_iter().for_each(|name| self.send_control(name, shutdown, &[], now));
            self.visit_order
                .iter()
                .copied()
                .filter(|name| !self.outbound.contains_key(name))
                .collect()
        });
        untold.truncate(if tells_idle { usize::MAX } else { 0 });
        let mut awaited = self.awaited();
        while awaited < MOST_TOLD_AT_ONCE
            && let Some(name) = untold.pop()
        {
            let knows =
                |peer: &Peer| peer.flags.has(Flags::WAS_HEARD) && !peer.flags.has(Flags::HAS_LEFT);
            if self.peers.get(&name).is_some_and(|peer| peer.status.is_alive() && knows(peer)) {
                self.send_control(name, shutdown, &[], now);
                awaited += 1;
            }
        }
        self.untold.insert(untold).is_empty() && awaited == 0
    }

    /// The number of peers that have yet to acknowledge something.
    fn awaited(&self) -> usize {
        self.outbound.values().filter(|it| it.deadline != Micros::MAX).count()
    }
}
