//! Taking datagrams, and acknowledging them.

use bytemuck::pod_read_unaligned;
use twill_transport::{Header, ProcessName};

use super::{Flags, Micros, Status, Streams, Wire, outbound::is_before, sending::Signer};
use crate::{
    sizes::MAX_PAYLOAD,
    wire::{Control, DatagramHeader, FrameType, Ports, QueuePairAddress, read_list},
};

/// The most that is kept, for all peers together, of what has come after a gap.
const MAX_EARLY_BYTES: usize = 16 << 20;

/// What has come from a peer.
pub enum Frame<'a> {
    Message(Header, &'a [u8]),
    Control(Control, &'a [u8]),
    /// It is neither.
    Damaged,
    /// The peer has given up its stream, and what follows is from a new one.
    Restart,
}

/// An acknowledgement to send, on the path by which its datagram came.
pub struct Due {
    name: ProcessName,
    rail: usize,
    to: QueuePairAddress,
    time: u32,
}

impl<W: Wire> Streams<W> {
    /// Takes a datagram that came on `rail`, and passes on the frames that it completes. Unless the
    /// caller `has_room` for those, only urgent ones are taken.
    pub fn receive(
        &mut self,
        rail: usize,
        datagram: &[u8],
        has_room: bool,
        now: Micros,
        mut take: impl FnMut(ProcessName, Frame<'_>),
    ) {
        let Some((header, data)) = datagram.split_at_checked(size_of::<DatagramHeader>()) else {
            return;
        };
        let header: DatagramHeader = pod_read_unaligned(header);
        let (name, source) = (ProcessName::from_bits(header.name), header.source());
        if !self.admit(name, &header, data.len()) {
            return tracing::trace!(%source.port, "dropped a datagram");
        }
        let Some(peer) = self.peers.get_mut(&name) else { return };
        (peer.heard_at, self.has_heard) = (self.ticks, true);
        if let (Some(untold), false) = (&mut self.untold, peer.flags.has(Flags::WAS_HEARD)) {
            untold.push(name);
        }
        peer.flags.set(Flags::WAS_HEARD, true);
        self.nodes[peer.node].heard(rail, &source.port);
        if header.has(DatagramHeader::ACKNOWLEDGES) {
            return self.acknowledged(name, &header, now);
        }
        let due = Due { name, rail, to: source, time: header.time };
        match self.due.iter_mut().find(|it| (it.name, it.rail, it.to) == (name, rail, source)) {
            Some(earlier) => *earlier = due,
            None => self.due.push(due),
        }
        if header.has(DatagramHeader::FIRST)
            && (peer.in_stream == 0 || is_before(peer.in_stream, header.stream))
        {
            if peer.in_stream != 0 {
                take(name, Frame::Restart);
            }
            (peer.in_stream, peer.received) = (header.stream, header.position);
            self.early_bytes -= self.reassembly.remove(&name).map_or(0, |it| it.early_bytes());
        }
        if header.stream != peer.in_stream || data.is_empty() {
            return;
        }
        if !has_room && !header.has(DatagramHeader::URGENT) {
            if !peer.flags.has(Flags::IS_REFUSED) {
                peer.flags.set(Flags::IS_REFUSED, true);
                self.refused.push_back(name);
            }
            return;
        }
        peer.flags.set(Flags::IS_REFUSED, false);
        if is_before(peer.received, header.position) && self.early_bytes >= MAX_EARLY_BYTES {
            return;
        }
        let (mut reassembly, mut ports) = (self.reassembly.remove(&name).unwrap_or_default(), None);
        self.early_bytes -= reassembly.early_bytes();
        reassembly.add(&mut peer.received, header.position, data, &mut |header, payload| {
            let frame = match Control::read(&header) {
                Some(Control { kind: FrameType::Ports, .. }) => return ports = read_list(payload),
                Some(Control { kind: FrameType::Probe, .. }) => return,
                Some(control) => Frame::Control(control, payload),
                None if header.frame as usize <= MAX_PAYLOAD => Frame::Message(header, payload),
                None => Frame::Damaged,
            };
            let is_use = matches!(
                frame,
                Frame::Message(..) | Frame::Control(Control { kind: FrameType::Connect, .. }, _)
            );
            if is_use && peer.status == Status::Unused {
                peer.status = Status::InUse;
            }
            take(name, frame);
        });
        self.early_bytes += reassembly.early_bytes();
        if !reassembly.is_empty() {
            self.reassembly.insert(name, reassembly);
        }
        if let Some(ports) = ports.filter(|_| self.nodes[peer.node].key.is_none()) {
            self.insert(name, header.instance, &ports, None);
        }
    }

    /// Checks the signature, and makes a record for a new peer.
    fn admit(&mut self, name: ProcessName, header: &DatagramHeader, len: usize) -> bool {
        let peer = self.peers.get(&name);
        let known = peer.filter(|peer| peer.instance == header.instance);
        let key = match header.has(DatagramHeader::OWN_KEY) {
            true => known.and_then(|peer| self.nodes[peer.node].key),
            false => Some(self.identity.key),
        };
        if !key.is_some_and(|key| header.is_signed(&key, self.address.instance, len)) {
            return false;
        }
        if let Some(peer) = known {
            // One that has left may still wait for an acknowledgement.
            return peer.status.is_alive() || peer.status == Status::Left;
        }
        let is_new = !header.has(DatagramHeader::ACKNOWLEDGES)
            && peer.is_none_or(|peer| matches!(peer.status, Status::Unused | Status::Left));
        if is_new {
            self.insert(name, header.instance, &Ports::from_slice(&[header.source()]), None);
            // It has this process's address, or it could not have signed.
            self.peers.entry(name).and_modify(|peer| peer.flags.set(Flags::KNOWS_PORTS, true));
        }
        is_new
    }

    /// Acknowledges what [`Self::receive`] was given, once for each peer and path.
    pub fn acknowledge_all(&mut self) {
        while let Some(Due { name, rail, to, time }) = self.due.pop() {
            self.acknowledge(name, Some((rail, to)), time);
        }
    }

    fn acknowledge(
        &mut self,
        name: ProcessName,
        path: Option<(usize, QueuePairAddress)>,
        time: u32,
    ) {
        let Some(peer) = self.peers.get(&name) else { return };
        let has_gap = self.reassembly.get(&name).is_some_and(|it| it.has_gap());
        let flags = DatagramHeader::ACKNOWLEDGES
            | (u8::from(has_gap) * DatagramHeader::GAP)
            | (u8::from(peer.flags.has(Flags::IS_REFUSED)) * DatagramHeader::NO_ROOM);
        let header = DatagramHeader::new(peer.in_stream, peer.received, time, flags);
        let node = &self.nodes[peer.node];
        let signer = Signer { identity: &self.identity, address: &self.address, peer, node };
        match (path, node.best(&self.local)) {
            (Some((rail, to)), _) => self.wire.send(signer.datagram(rail, to, header, &[])),
            // The sender may be computing, and its timer is a slow one.
            (None, Some(best)) => self
                .wire
                .send(super::Datagram { is_solicited: true, ..signer.on_path(best, header, &[]) }),
            (None, None) => {}
        }
    }

    /// Tells the peer that has waited longest that there is room. Returns whether there was one.
    pub fn invite(&mut self) -> bool {
        let Some(name) = self.refused.pop_front() else { return false };
        self.peers.entry(name).and_modify(|peer| peer.flags.set(Flags::IS_REFUSED, false));
        self.acknowledge(name, None, 0);
        true
    }
}
