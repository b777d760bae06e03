//! What processes tell each other besides messages: addresses and control datagrams.

use bytemuck::{Pod, Zeroable, bytes_of, try_pod_read_unaligned};
use siphasher::sip128::SipHasher24;
use twill_transport::{Identity, JobKey};

use crate::{
    device::{Gid, Mtu},
    select::MAX_PORTS,
};

/// In [`Header::frame`](twill_transport::Header::frame): the sender asks for more credit.
pub const ASKS: u32 = 1;

/// The queue key of control datagrams. Its top bit is clear, as an unprivileged one's must be.
pub const QUEUE_KEY: u32 = u32::from_be_bytes(*b"Twil");

/// Changes whenever anything in this file does.
const VERSION: u32 = u32::from_be_bytes(*b"vrb1");

/// What a peer needs to know of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PortAddress {
    pub gid: Gid,
    pub max_message: u32,
    pub lid: u16,
    pub mtu: Mtu,
    /// A [`GidKind`](crate::device::GidKind).
    pub kind: u8,
    pub needs_global_route: u8,
    pub reads_in_flight: u8,
    pub atomics: u8,
    pub unused: u8,
}

/// A queue pair on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Socket {
    pub port: PortAddress,
    pub number: u32,
}

/// What a process publishes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    /// Where it takes control datagrams.
    pub mailbox: Socket,
    /// Random, so that what was said to an earlier process is no use with this one.
    pub instance: u64,
    /// Tells a caller at once that it has the wrong name or key. It proves nothing.
    check: u32,
    version: u32,
}

impl Address {
    pub fn new(owner: &Identity, instance: u64, mailbox: Socket) -> Self {
        let check = keyed_hash(&owner.key, bytes_of(&[instance, owner.name.bits()])) as u32;
        Self { mailbox, instance, check, version: VERSION }
    }

    pub fn read(owner: &Identity, bytes: &[u8]) -> Result<Self, &'static str> {
        let address = try_pod_read_unaligned::<Self>(bytes).ok().filter(|it| it.version == VERSION);
        let address = address.ok_or("its address is damaged, or from another version of Twill")?;
        let genuine = Self::new(owner, address.instance, address.mailbox).check == address.check;
        genuine.then_some(address).ok_or("its address does not go with its name and job key")
    }
}

/// What a datagram says. The caller is the end that holds the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// Caller: connect to my `lanes`.
    Connect,
    /// Callee: these are my `lanes`, and `value` credits.
    Accept,
    /// Callee: I cannot, for the error number in `value`.
    Reject,
    /// Caller: I have no credit left to ask with. This is the `value`th time.
    Ask,
    /// Callee: I heard the `value`th ask.
    Heard,
    /// Callee: others need the credit that you are not using.
    Recall,
    /// Caller: I have given up `value` credits in all.
    Returned,
    /// Caller: I sent `value` messages, and will send no more.
    Close,
    /// Callee: I heard the close.
    Closed,
    /// Callee: I am shutting down in good order.
    Goodbye,
    /// Caller: I heard the goodbye.
    Farewell,
}

impl Word {
    const ALL: [Self; 11] = {
        use Word::*;
        [Connect, Accept, Reject, Ask, Heard, Recall, Returned, Close, Closed, Goodbye, Farewell]
    };

    pub fn is_from_caller(self) -> bool {
        matches!(self, Self::Connect | Self::Ask | Self::Returned | Self::Close | Self::Farewell)
    }
}

/// A control message about one link. Either end seals it with the callee's job key, which is
/// thereby proved and never sent. Any may be lost or repeated.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Datagram {
    seal: [u8; 16],
    /// The callee's [`Address::instance`].
    pub instance: u64,
    /// The caller's process name.
    pub caller: u64,
    /// The caller's number for the link, which it never uses again.
    pub link: u64,
    pub value: u64,
    /// Where the answer goes.
    pub sender: Socket,
    lanes: [Socket; MAX_PORTS],
    lane_count: u32,
    word: u32,
}

// A datagram is one packet, and the smallest MTU is 256 bytes.
const _: () = assert!(size_of::<Datagram>() <= 256 && size_of::<Address>() <= 128);

impl Datagram {
    pub fn about(instance: u64, caller: u64, link: u64) -> Self {
        Self { instance, caller, link, ..Self::zeroed() }
    }

    /// Another datagram about the same link.
    pub fn saying(&self, word: Word, value: u64) -> Self {
        Self { word: word as u32, value, ..Self::about(self.instance, self.caller, self.link) }
    }

    pub fn with_lanes(mut self, lanes: impl Iterator<Item = Socket>) -> Self {
        for (slot, lane) in self.lanes.iter_mut().zip(lanes) {
            *slot = lane;
            self.lane_count += 1;
        }
        self
    }

    pub fn word(&self) -> Option<Word> {
        Word::ALL.get(self.word as usize).copied()
    }

    /// One queue pair for each rail, in the order of the rails.
    pub fn lanes(&self) -> &[Socket] {
        self.lanes.get(..self.lane_count as usize).unwrap_or_default()
    }

    pub fn sealed(mut self, key: &JobKey) -> Self {
        self.seal = self.digest(key).to_ne_bytes();
        self
    }

    /// Takes the same time wherever the seals differ.
    pub fn is_sealed_with(&self, key: &JobKey) -> bool {
        std::hint::black_box(u128::from_ne_bytes(self.seal) ^ self.digest(key)) == 0
    }

    fn digest(&self, key: &JobKey) -> u128 {
        keyed_hash(key, &bytes_of(self)[self.seal.len()..])
    }
}

fn keyed_hash(key: &JobKey, bytes: &[u8]) -> u128 {
    SipHasher24::new_with_key(&key.0).hash(bytes).as_u128()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_covers_every_byte_and_does_not_show_the_key() {
        let key = JobKey(*b"0123456789abcdef");
        let datagram = Datagram::about(1, 2, 3).saying(Word::Close, 4).sealed(&key);
        assert!(datagram.is_sealed_with(&key) && !datagram.is_sealed_with(&JobKey([0; 16])));
        assert!(!bytes_of(&datagram).windows(4).any(|part| part == &key.0[..4]));
        for index in 0..size_of::<Datagram>() {
            let mut damaged = datagram;
            bytemuck::bytes_of_mut(&mut damaged)[index] ^= 1;
            assert!(!damaged.is_sealed_with(&key), "byte {index}");
        }
    }

    #[test]
    fn every_word_reads_back_and_nonsense_does_not() {
        let blank = Datagram::zeroed();
        assert!(Word::ALL.iter().all(|word| blank.saying(*word, 0).word() == Some(*word)));
        let nonsense = Datagram { word: 99, lane_count: 99, ..blank };
        assert_eq!((nonsense.word(), nonsense.lanes()), (None, &[][..]));
    }
}
