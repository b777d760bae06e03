//! What processes exchange: addresses, datagrams, and the frames that those carry.

use std::{fmt, hash::Hasher};

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use siphasher::sip::SipHasher13;
use smallvec::SmallVec;
use twill_transport::{Header, Identity, JobKey};

use crate::{
    device::{Gid, GidKind, Mtu, PartitionKey},
    select::MAX_PORTS,
};

/// The queue key of datagrams. Its top bit is clear, as an unprivileged one's must be.
pub const QUEUE_KEY: u32 = u32::from_be_bytes(*b"Twil");

/// Changes whenever anything in this file does.
const VERSION: u32 = u32::from_be_bytes(*b"vrb2");

/// What a peer needs to know of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct PortAddress {
    pub gid: Gid,
    pub lid: u16,
    /// In units of 100 Mb/s, for all members of a bond together.
    pub rate: u16,
    pub partition: PartitionKey,
    pub mtu: Mtu,
    /// A [`GidKind`] in the lowest two bits, the further members of a bond in the highest two, and
    /// the constants below.
    pub flags: u8,
}

impl PortAddress {
    pub const NEEDS_GLOBAL_ROUTE: u8 = 1 << 2;
    /// It is slower or further away than the process's best, and serves where those do not.
    pub const STANDBY: u8 = 1 << 3;
    pub const HAS_CONNECTIONS: u8 = 1 << 4;
    pub const HAS_ATOMICS: u8 = 1 << 5;

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn is_standby(&self) -> bool {
        self.has(Self::STANDBY)
    }

    pub fn megabits(&self) -> u32 {
        u32::from(self.rate) * 100
    }

    pub fn bond_members(&self) -> usize {
        usize::from(self.flags >> 6) + 1
    }

    pub fn kind(&self) -> GidKind {
        [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2][usize::from(self.flags & 3).min(2)]
    }

    /// Rules out a port that cannot be on the same fabric. Only an answer shows that one is.
    pub fn may_reach(&self, other: &Self) -> bool {
        let [here, there] = [self, other].map(|port| (port.kind(), port.gid, port.partition));
        crate::select::may_reach(here, there)
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind() {
            GidKind::InfiniBand => write!(f, "LID {} (InfiniBand, GID {}", self.lid, self.gid),
            kind => write!(f, "{} ({kind}", self.gid),
        }?;
        match self.partition {
            PartitionKey(0xffff) => write!(f, ")"),
            other => write!(f, ", partition key {other})"),
        }
    }
}

/// A queue pair on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct QueuePairAddress {
    pub port: PortAddress,
    pub number: u32,
}

/// A process's datagram queue pairs, one for each of its rails.
pub type Ports = SmallVec<[QueuePairAddress; MAX_PORTS]>;

/// Reads one to [`MAX_PORTS`] of anything.
pub fn read_list<T: Pod>(bytes: &[u8]) -> Option<SmallVec<[T; MAX_PORTS]>> {
    let items = bytes.chunks_exact(size_of::<T>());
    let is_whole = items.remainder().is_empty() && (1..=MAX_PORTS).contains(&items.len());
    is_whole.then(|| items.map(pod_read_unaligned).collect())
}

/// What a process publishes for one VCI.
#[derive(Clone, Debug)]
pub struct Address {
    /// Random, so that datagrams for an earlier process are invalid for this one.
    pub instance: u64,
    pub ports: Ports,
}

const _: () = assert!(16 + MAX_PORTS * size_of::<QueuePairAddress>() <= 128);

impl Address {
    /// Besides the version, it has a check that shows a wrong name or key at once. That is no
    /// authentication.
    pub fn encode(&self, owner: &Identity) -> Vec<u8> {
        let check = keyed_hash(&owner.key, &[bytes_of(&[self.instance, owner.name.bits()])]) as u32;
        [bytes_of(&self.instance), bytes_of(&[check, VERSION]), bytemuck::cast_slice(&self.ports)]
            .concat()
    }

    pub fn read(owner: &Identity, bytes: &[u8]) -> Result<Self, &'static str> {
        let parts =
            bytes.split_at_checked(16).filter(|(front, _)| front.ends_with(bytes_of(&VERSION)));
        let address = parts.and_then(|(front, ports)| {
            Some(Self { instance: pod_read_unaligned(&front[..8]), ports: read_list(ports)? })
        });
        let address = address.ok_or("its address is damaged, or from another version of Twill")?;
        let is_genuine = address.encode(owner) == bytes;
        is_genuine.then_some(address).ok_or("its address does not go with its name and job key")
    }
}

/// The start of a datagram. The rest is bytes of the sender's stream to the receiver, unless it is an
/// acknowledgement. Any datagram may be lost, repeated or overtaken.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct DatagramHeader {
    mac: u64,
    /// The sender's process name and [`Address::instance`].
    pub name: u64,
    pub instance: u64,
    /// The stream, and the position in it of the first byte, or of the first that is not acknowledged.
    pub stream: u32,
    pub position: u32,
    /// The sender's microseconds, which an acknowledgement echoes. 0 is none.
    pub time: u32,
    /// Where the acknowledgement goes, with the constants below in the top byte of the number.
    source: QueuePairAddress,
}

impl DatagramHeader {
    pub const ACKNOWLEDGES: u8 = 1;
    /// A receiver that does not know the stream may begin here.
    pub const FIRST: u8 = 1 << 1;
    /// The receiver takes it even if it has no room.
    pub const URGENT: u8 = 1 << 2;
    /// The receiver has later bytes, so those at the position are probably lost.
    pub const GAP: u8 = 1 << 3;
    /// The receiver has no room, and will say when it has.
    pub const NO_ROOM: u8 = 1 << 4;
    /// It is signed with its sender's job key, since that does not know the receiver's.
    pub const OWN_KEY: u8 = 1 << 5;

    pub fn new(stream: u32, position: u32, time: u32, flags: u8) -> Self {
        let source = QueuePairAddress { number: u32::from(flags) << 24, ..Zeroable::zeroed() };
        Self { stream, position, time, source, ..Self::zeroed() }
    }

    pub fn has(&self, flag: u8) -> bool {
        (self.source.number >> 24) as u8 & flag != 0
    }

    pub fn source(&self) -> QueuePairAddress {
        QueuePairAddress { number: self.source.number & 0xff_ffff, ..self.source }
    }

    /// Adds the source and `flags`, and proves knowledge of `key` and of the receiver's instance.
    /// The bytes after the header are not signed, but their number is.
    pub fn signed(
        mut self,
        source: QueuePairAddress,
        flags: u8,
        key: &JobKey,
        to: u64,
        len: usize,
    ) -> Self {
        let number = self.source.number | u32::from(flags) << 24 | source.number;
        self.source = QueuePairAddress { number, ..source };
        Self { mac: self.digest(key, to, len), ..self }
    }

    pub fn is_signed(&self, key: &JobKey, to: u64, len: usize) -> bool {
        self.mac == self.digest(key, to, len)
    }

    fn digest(&self, key: &JobKey, to: u64, len: usize) -> u64 {
        keyed_hash(key, &[&bytes_of(self)[size_of::<u64>()..], bytes_of(&[to, len as u64])])
    }
}

fn keyed_hash(key: &JobKey, parts: &[&[u8]]) -> u64 {
    let mut hasher = SipHasher13::new_with_key(&key.0);
    parts.iter().for_each(|part| hasher.write(part));
    hasher.finish()
}

/// A stream is a series of frames. Each is a [`Header`] and a payload, whose length is in the lower
/// half of [`Header::frame`]. The upper half is 0 for a message, and else a [`FrameType`].
pub fn payload_len(header: &Header) -> usize {
    usize::from(header.frame as u16)
}

/// What a control frame says. All but the first three are about a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameType {
    /// The sender's [`Ports`] follow. It comes first from a sender that has several.
    Ports = 1,
    /// It only needs acknowledging.
    Probe,
    /// The sender shuts down, and this is its last frame.
    Shutdown,
    /// A request, with a [`Lane`] for each queue pair.
    Connect,
    /// The answer, with the other ends of the first of those lanes.
    Accept,
    /// The receiver of a request has no room for a connection.
    Reject,
    /// The requester's queue pairs are connected too.
    Ready,
    /// The sender's later messages are on the connection.
    Open,
    /// `value` credits have been granted in all.
    Grant,
    /// Return unused credit, which other peers need.
    Recall,
    /// `value` credits have been returned in all.
    Returned,
    /// The sender has returned its credit, and needs some again.
    CreditRequest,
    /// The sender has not used the connection for `value` probe intervals. Close it if the same holds
    /// there. With 0, the sender wants to make a faster one.
    Idle,
    /// The sender's first `value` messages on the connection have arrived. The rest come again, next.
    Close,
    /// As [`Self::Close`], and the sender's queue pairs are in the error state.
    Abort,
    /// As [`Self::Abort`], for a fault that another connection would have too.
    Fatal,
}

/// A control frame, without its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Control {
    pub kind: FrameType,
    pub connection: u64,
    pub value: u64,
}

impl FrameType {
    const ALL: [Self; 16] = {
        use FrameType::*;
        [
            Ports,
            Probe,
            Shutdown,
            Connect,
            Accept,
            Reject,
            Ready,
            Open,
            Grant,
            Recall,
            Returned,
            CreditRequest,
            Idle,
            Close,
            Abort,
            Fatal,
        ]
    };

    pub fn about(self, connection: u64, value: u64) -> Control {
        Control { kind: self, connection, value }
    }

    /// Whether it ends its sender's use of a connection.
    pub fn closes(self) -> bool {
        matches!(self, Self::Close | Self::Abort | Self::Fatal)
    }

    /// Whether the receiver's control thread must see it, even while the program computes.
    pub fn is_urgent(self) -> bool {
        use FrameType::*;
        !matches!(self, Ports | Probe | Open | Grant | Returned | CreditRequest)
    }
}

impl Control {
    pub fn header(self) -> Header {
        let frame = (self.kind as u32) << 16;
        Header { context: [self.connection, self.value], frame, ..Header::default() }
    }

    /// `None` for a message, and for a type that does not exist.
    pub fn read(header: &Header) -> Option<Self> {
        let kind = FrameType::ALL.get(((header.frame >> 16) as usize).checked_sub(1)?)?;
        Some(kind.about(header.context[0], header.context[1]))
    }
}

/// One end of one of a connection's queue pairs.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Lane {
    pub address: QueuePairAddress,
    pub max_message: u32,
    pub reads_in_flight: u16,
    /// The index of its rail, and of the rail at the other end.
    pub rail: u8,
    pub other_rail: u8,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mac_covers_every_byte_the_length_and_the_receiver() {
        let key = JobKey(*b"0123456789abcdef");
        let header = DatagramHeader::new(1, 2, 3, 4).signed(Zeroable::zeroed(), 0, &key, 5, 6);
        assert!(header.is_signed(&key, 5, 6) && !header.is_signed(&JobKey([0; 16]), 5, 6));
        assert!(!header.is_signed(&key, 4, 6) && !header.is_signed(&key, 5, 7));
        for index in 0..size_of::<DatagramHeader>() {
            let mut damaged = header;
            bytemuck::bytes_of_mut(&mut damaged)[index] ^= 1;
            assert!(!damaged.is_signed(&key, 5, 6), "byte {index}");
        }
    }

    #[test]
    fn every_type_reads_back_and_a_message_has_none() {
        for control in FrameType::ALL.map(|kind| kind.about(1, 2)) {
            assert_eq!(Control::read(&control.header()), Some(control));
        }
        for frame in [8, 99 << 16] {
            assert_eq!(Control::read(&Header { frame, ..Header::default() }), None);
        }
    }
}
