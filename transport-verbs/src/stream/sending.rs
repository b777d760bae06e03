//! Sending a stream's frames, and sending them again.

use twill_transport::{Header, Identity, ProcessName};

use super::{
    Confidence, Datagram, Flags, Micros, Node, Path, Paths, Peer, Status, Streams, Wire,
    outbound::{MAX_WINDOW, Segment, is_before},
    paths::max_data,
};
use crate::wire::{Address, Control, DatagramHeader, FrameType, QueuePairAddress};

/// The bounds of the retransmission timeout. The least is for a peer that is between two calls, and
/// far above a fabric's round trip.
const LEAST_TIMEOUT: Micros = 4_000;
const MOST_TIMEOUT: Micros = 250_000;
/// The most that one attempt counts as silence. A job that was suspended as a whole must not count
/// that time against its peers.
const LONGEST_CHARGE: Micros = 2_000_000;
/// From this many timeouts in a row, every path is tried.
const RETRIES_ON_ONE_PATH: u32 = 3;
/// With this many bytes unacknowledged in all, each peer gets only one message at a time.
const MAX_UNACKNOWLEDGED: usize = 16 << 20;

/// The estimator of RFC 6298, for all peers together.
#[derive(Default)]
pub struct RoundTrip {
    mean: Micros,
    deviation: Micros,
}

impl RoundTrip {
    fn add(&mut self, sample: Micros) {
        let sample = sample.min(MOST_TIMEOUT);
        self.deviation = (3 * self.deviation + self.mean.abs_diff(sample)) / 4;
        self.mean = (7 * self.mean + sample) / 8;
    }

    pub fn timeout(&self) -> Micros {
        (self.mean + 4 * self.deviation).clamp(LEAST_TIMEOUT, MOST_TIMEOUT)
    }
}

/// What signing a datagram for one peer takes.
pub struct Signer<'a> {
    pub identity: &'a Identity,
    pub address: &'a Address,
    pub peer: &'a Peer,
    pub node: &'a Node,
}

impl Signer<'_> {
    pub fn datagram<'a>(
        &self,
        rail: usize,
        to: QueuePairAddress,
        mut header: DatagramHeader,
        data: &'a [u8],
    ) -> Datagram<'a> {
        (header.name, header.instance) = (self.identity.name.bits(), self.address.instance);
        let (key, flags) =
            self.node.key.map_or((self.identity.key, DatagramHeader::OWN_KEY), |key| (key, 0));
        let header =
            header.signed(self.address.ports[rail], flags, &key, self.peer.instance, data.len());
        Datagram {
            rail,
            to,
            header,
            data,
            is_solicited: false,
            confidence: Confidence::HasAnswered,
        }
    }

    pub fn on_path<'a>(&self, path: Path, header: DatagramHeader, data: &'a [u8]) -> Datagram<'a> {
        let to = QueuePairAddress {
            port: self.node.ports[path.there()],
            number: self.peer.numbers[path.there()],
        };
        self.datagram(path.here(), to, header, data)
    }

    /// Sends `segment` on `best`, and copies on `others`.
    fn send(
        &self,
        wire: &mut impl Wire,
        segment: &Segment<'_>,
        best: Option<Path>,
        others: &[Path],
        is_retry: bool,
        now: Micros,
    ) {
        let flags = (u8::from(segment.is_first) * DatagramHeader::FIRST)
            | (u8::from(segment.is_urgent) * DatagramHeader::URGENT);
        let header =
            DatagramHeader::new(self.peer.out_stream, segment.position, (now as u32).max(1), flags);
        for path in best.into_iter().chain(others.iter().copied().filter(|it| Some(*it) != best)) {
            let confidence = match (self.node.works(path), Some(path) == best) {
                (true, _) => Confidence::HasAnswered,
                (false, true) => Confidence::BestGuess,
                (false, false) => Confidence::OtherGuess,
            };
            // A copy on a path with a smaller MTU is cut short.
            let room =
                max_data(self.address.ports[path.here()].port, self.node.ports[path.there()]);
            let datagram =
                self.on_path(path, header, &segment.data[..segment.data.len().min(room.into())]);
            wire.send(Datagram {
                is_solicited: is_retry || segment.is_urgent,
                confidence,
                ..datagram
            });
        }
    }
}

impl<W: Wire> Streams<W> {
    /// Whether the stream to `name` takes another message.
    pub fn has_room(&self, name: ProcessName) -> bool {
        self.status(name).is_alive()
            && self
                .outbound
                .get(&name)
                .is_none_or(|it| it.len() < MAX_WINDOW && self.unacknowledged < MAX_UNACKNOWLEDGED)
    }

    /// Whether all frames for `name` have left at least once since the last timeout.
    pub fn is_all_sent(&self, name: ProcessName) -> bool {
        self.outbound.get(&name).is_none_or(|it| it.is_all_sent())
    }

    /// Whether `name` has acknowledged all before `position`.
    pub fn has_acknowledged(&self, name: ProcessName, position: u32) -> bool {
        self.status(name).is_alive()
            && self.outbound.get(&name).is_none_or(|it| !is_before(it.acknowledged, position))
    }

    pub fn is_awaited(&self, name: ProcessName) -> bool {
        self.outbound.contains_key(&name)
    }

    pub fn timeout(&self) -> Micros {
        self.round_trip.timeout()
    }

    /// Sends a message whose `len` bytes of payload `fill` writes.
    pub fn send(
        &mut self,
        name: ProcessName,
        header: &Header,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
        now: Micros,
    ) {
        self.queue(name, &Header { frame: 0, ..*header }, len, false, fill, now);
        self.transmit(name, false, now);
    }

    pub fn send_control(
        &mut self,
        name: ProcessName,
        control: Control,
        payload: &[u8],
        now: Micros,
    ) {
        let fill = &mut |space: &mut [u8]| space.copy_from_slice(payload);
        self.queue(name, &control.header(), payload.len(), control.kind.is_urgent(), fill, now);
        self.transmit(name, false, now);
    }

    fn queue(
        &mut self,
        name: ProcessName,
        header: &Header,
        len: usize,
        is_urgent: bool,
        fill: &mut dyn FnMut(&mut [u8]),
        now: Micros,
    ) {
        let Some(peer) = self.peers.get_mut(&name).filter(|peer| peer.status.is_alive()) else {
            return;
        };
        let outbound = self.outbound.entry(name).or_insert_with(|| {
            let mut outbound = self.spare.pop().unwrap_or_default().restart(peer.sent);
            // Senders that began together must not try again together.
            let timeout = self.round_trip.timeout();
            (outbound.since, outbound.deadline) =
                (now, now + self.random.u64(timeout..timeout * 3 / 2));
            self.deadline = self.deadline.min(outbound.deadline);
            outbound
        });
        let before = outbound.len();
        if self.address.ports.len() > 1 && !peer.flags.has(Flags::KNOWS_PORTS) {
            peer.flags.set(Flags::KNOWS_PORTS, true);
            let ports = bytemuck::cast_slice(&self.address.ports);
            outbound.push(
                &FrameType::Ports.about(0, 0).header(),
                ports.len(),
                false,
                &mut |space| space.copy_from_slice(ports),
            );
        }
        outbound.push(header, len, is_urgent, fill);
        peer.sent = outbound.end();
        self.unacknowledged += (outbound.len() - before) as usize;
    }

    /// Sends what the window allows.
    fn transmit(&mut self, name: ProcessName, is_retry: bool, now: Micros) {
        let (Some(peer), Some(outbound)) = (self.peers.get(&name), self.outbound.get_mut(&name))
        else {
            return;
        };
        let node = &mut self.nodes[peer.node];
        let (best, retries) = (node.best(&self.local), outbound.retries);
        let tries_all = is_retry
            && (retries >= RETRIES_ON_ONE_PATH
                || retries > 0 && !node.has_working_path(&self.local));
        while let Some(segment) = outbound.take_segment(node.max_data(&self.local, best)) {
            let others: Paths = match tries_all {
                true => node.candidates(&self.local).collect(),
                false => node.take_probes(&self.local, now),
            };
            let signer = Signer { identity: &self.identity, address: &self.address, peer, node };
            signer.send(&mut self.wire, &segment, best, &others, is_retry, now);
        }
        best.into_iter().filter(|_| tries_all).for_each(|path| node.doubt(path));
    }

    /// Asks for an answer on each path that would make a connection to `name` faster. Returns whether
    /// there is any.
    pub fn probe_lanes(&mut self, name: ProcessName, is_new: bool, now: Micros) -> bool {
        let Some(peer) = self.peers.get(&name) else { return false };
        let paths = self.nodes[peer.node].take_lane_probes(&self.local, now, is_new);
        let signer = Signer {
            identity: &self.identity,
            address: &self.address,
            peer,
            node: &self.nodes[peer.node],
        };
        let empty = Segment { position: peer.sent, data: &[], is_first: false, is_urgent: false };
        signer.send(&mut self.wire, &empty, None, &paths, true, now);
        !paths.is_empty()
    }

    /// Handles an acknowledgement.
    pub(super) fn acknowledged(&mut self, name: ProcessName, header: &DatagramHeader, now: Micros) {
        if header.time != 0 {
            self.round_trip.add((now as u32).wrapping_sub(header.time).into());
        }
        let (Some(peer), Some(outbound)) =
            (self.peers.get_mut(&name), self.outbound.get_mut(&name))
        else {
            return;
        };
        if header.stream != peer.out_stream {
            return;
        }
        let (more, was_refused) = (outbound.acknowledge(header.position), outbound.is_refused);
        self.unacknowledged -= more as usize;
        if header.position != outbound.acknowledged {
            return;
        }
        peer.flags.set(Flags::IS_SUSPECT, false);
        if outbound.len() == 0 {
            let done = self.outbound.remove(&name).filter(|_| self.spare.len() < 4);
            return self.spare.extend(done);
        }
        outbound.is_refused = header.has(DatagramHeader::NO_ROOM) && !outbound.has_urgent();
        if more > 0 || outbound.is_refused || was_refused {
            // A refused sender asks again only now and then, in case the receiver's word is lost.
            let timeout = if outbound.is_refused {
                self.timeouts.brief / 2
            } else {
                self.round_trip.timeout()
            };
            (outbound.silence, outbound.since, outbound.retries) = (0, now, 0);
            outbound.deadline = now + self.random.u64(timeout..=timeout * 3 / 2);
            self.deadline = self.deadline.min(outbound.deadline);
        }
        let node = &self.nodes[peer.node];
        if outbound.is_refused {
            outbound.go_back();
        } else if header.has(DatagramHeader::GAP)
            && let Some(segment) =
                outbound.repair_gap(node.max_data(&self.local, node.best(&self.local)))
        {
            let signer = Signer { identity: &self.identity, address: &self.address, peer, node };
            signer.send(&mut self.wire, &segment, node.best(&self.local), &[], false, now);
        }
        self.transmit(name, false, now);
    }

    /// Sends again what is overdue. Returns the peers that have been silent for too long, each with
    /// the time, which the caller must [end](Self::end).
    pub fn retransmit(&mut self, now: Micros) -> Vec<(ProcessName, Micros)> {
        let (mut overdue, mut silent) = (Vec::new(), Vec::new());
        self.deadline = Micros::MAX;
        for (&name, outbound) in &mut self.outbound {
            if outbound.deadline <= now {
                let peer = &self.peers[&name];
                // It may be gone without having acknowledged frames that no longer matter.
                let may_have_left = || {
                    outbound.frames().all(|(_, header, _)| Control::read(&header).is_some())
                        || peer.status == Status::Unused
                };
                let is_brief =
                    peer.flags.has(Flags::IS_SUSPECT) || self.is_shutting_down && may_have_left();
                let limit = if is_brief { self.timeouts.brief } else { self.timeouts.silence };
                outbound.silence +=
                    (now - std::mem::replace(&mut outbound.since, now)).min(LONGEST_CHARGE);
                if peer.flags.has(Flags::IS_CONNECTED) && !self.is_shutting_down {
                    outbound.silence = 0;
                } else if outbound.silence >= limit {
                    let node = &mut self.nodes[peer.node];
                    (node.is_unreachable, self.has_timed_out) = (!node.has_answered, true);
                    silent.push((name, limit));
                    continue;
                }
                outbound.retries += u32::from(!std::mem::take(&mut outbound.is_refused));
                outbound.go_back();
                let timeout =
                    (self.round_trip.timeout() << outbound.retries.min(8)).min(MOST_TIMEOUT);
                outbound.deadline = now + self.random.u64(timeout / 2..timeout * 3 / 2);
                overdue.push(name);
            }
            self.deadline = self.deadline.min(outbound.deadline);
        }
        // Each call looks at every peer that is awaited, which must stay a small part of the time.
        self.deadline = self.deadline.max(now + self.outbound.len() as Micros / 2);
        overdue.into_iter().for_each(|name| self.transmit(name, true, now));
        silent
    }
}
