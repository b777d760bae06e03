//! What the engine puts in a [`Header`].

use bytemuck::{Pod, Zeroable};
use twill_matching::{ContextId, Envelope};
use twill_transport::{Header, Kind, RemoteKey};

use super::{Chapter, Engine, multi_fragment};

/// The types of packet. `id` is the header's argument, and `words` its context field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum PacketType {
    /// A whole message.
    Eager,
    /// A whole message whose sender waits for [`Self::Fin`] with its `id`.
    EagerSync,
    /// Ready to send: an envelope with an [`Rts`] as payload. The sender waits for a reply with its
    /// `id`, unless this begins an eager message of several fragments.
    Rts,
    /// The receiver has all that it wants of send `id`.
    Fin,
    /// Clear to send: the receiver wants `words[1]` bytes of send `id`, for its receive `words[0]`.
    Cts,
    /// The bytes of receive or eager message `words[0]` from offset `words[1]`.
    Fragment,
    /// `words[0]` bytes of credit come back, or are lent.
    Credit,
    /// The sender of the message with this envelope and `id` requests its cancellation.
    Cancel,
    /// Send `id` was dropped before it matched: cancelled, or else halted as `words[0]` says.
    CancelAck,
    /// A fragment of a control message. `id` is 1 if more follow.
    Control,
    /// As [`Self::Active`], for a fragment of an RMA operation. Its tag is the id for the reply.
    RmaRequest,
    /// A fragment of the reply to RMA operation `words[0]`. `id` is an error's number, or 0.
    RmaReply,
    /// An active message for the chapter `id`.
    Active,
    /// Nothing: sending it shows whether the receiver still exists.
    Probe,
    /// The sender has paid for its starved send `id` in this context, whose length is the tag. Unless
    /// that has matched, the receiver answers it now.
    Promote,
    /// The receiver wants up to `words[0]` bytes of unused credit back.
    CreditRecall,
    /// The sender gives up `words[0]` bytes of credit.
    CreditReturn,
    /// The sender has [handed off](super::handoff) the transport whose kind is the low byte of
    /// `words[1]`, with the receipt `words[0]`. The payload is its address on the later ones.
    Handoff,
}

/// The control word of an eager message.
pub(super) const EAGER: u32 = PacketType::Eager.with(0);

/// The most sends to one peer that can wait for a reply at once.
pub(crate) const MAX_OPEN_SENDS: usize = 1 << 24;

impl PacketType {
    const ALL: [Self; 18] = [
        Self::Eager,
        Self::EagerSync,
        Self::Rts,
        Self::Fin,
        Self::Cts,
        Self::Fragment,
        Self::Credit,
        Self::Cancel,
        Self::CancelAck,
        Self::Control,
        Self::RmaRequest,
        Self::RmaReply,
        Self::Active,
        Self::Probe,
        Self::Promote,
        Self::CreditRecall,
        Self::CreditReturn,
        Self::Handoff,
    ];

    /// The type and the id in a header's control word.
    #[inline(always)]
    pub(crate) fn decode(control: u32) -> Option<(Self, usize)> {
        Some((*Self::ALL.get(control as u8 as usize)?, (control >> 8) as usize))
    }

    #[inline(always)]
    pub(crate) const fn with(self, id: usize) -> u32 {
        self as u32 | (id as u32) << 8
    }

    /// The header of a message that is not matched.
    pub(crate) fn control(self, id: usize, words: [u64; 2]) -> Header {
        Header { context: words, control: self.with(id), ..Header::default() }
    }
}

impl Engine {
    /// The header of a packet of this `kind` for the handler of the chapter `C`.
    #[inline]
    pub(crate) fn active_header<C: Chapter>(&self, kind: PacketType, words: [u64; 2]) -> Header {
        debug_assert!(matches!(kind, PacketType::Active | PacketType::RmaRequest));
        kind.control(self.protocols.chapters.id::<C>().0.into(), words)
    }
}

/// The header of an eager message. The other matched packet types change its control word.
#[inline(always)]
pub(crate) fn eager(context: ContextId, Envelope { source, tag }: Envelope) -> Header {
    Header {
        context: context.to_words(),
        source,
        tag,
        control: PacketType::Eager.with(0),
        frame: 0,
    }
}

#[inline(always)]
pub(crate) fn envelope(header: &Header) -> Envelope {
    Envelope { source: header.source, tag: header.tag }
}

/// The length of a message, and where the receiver can get it. It shares a header's cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Rts {
    /// The length, below a byte that is 0, [`Self::MULTI_FRAGMENT`], [`Self::STARVED`], or one more
    /// than `key`'s transport.
    len_and_kind: u64,
    key: RemoteKey,
}

const _: () = assert!(size_of::<Rts>() == 32);

impl Rts {
    const LEN_BITS: u32 = 56;
    const MULTI_FRAGMENT: u64 = 0xff;
    const STARVED: u64 = 0xfe;
    /// The longest message, in bytes.
    pub(crate) const MAX_LEN: usize = (1 << Self::LEN_BITS) - 1;

    pub(crate) fn new(len: usize, registered: Option<(Kind, RemoteKey)>) -> Self {
        let (kind, key) =
            registered.map_or_else(Default::default, |(kind, key)| (kind as u64 + 1, key));
        Self { len_and_kind: len as u64 | kind << Self::LEN_BITS, key }
    }

    /// Announces the multi-fragment eager message `number`, whose fragments follow without a CTS.
    pub(crate) fn multi_fragment(len: usize, number: u64) -> Self {
        let key = RemoteKey { address: number, rkeys: [0; 4] };
        Self { len_and_kind: len as u64 | Self::MULTI_FRAGMENT << Self::LEN_BITS, key }
    }

    /// The message's number, if it is a multi-fragment eager one.
    pub(crate) fn multi_fragment_number(&self) -> Option<u64> {
        (self.len_and_kind >> Self::LEN_BITS == Self::MULTI_FRAGMENT).then_some(self.key.address)
    }

    /// Announces a send that lacks only [credit](super::credit). If it is promoted, it becomes the
    /// multi-fragment message `number`. `used` is as for [`Engine::add_demand`].
    pub(crate) fn starved(len: usize, number: u64, used: u64) -> Self {
        let key = RemoteKey { address: number, rkeys: bytemuck::cast([used, 0]) };
        Self { len_and_kind: len as u64 | Self::STARVED << Self::LEN_BITS, key }
    }

    /// The `number` and `used` of a starved send.
    pub(crate) fn starvation(&self) -> Option<(u64, u64)> {
        let [used, _]: [u64; 2] = bytemuck::cast(self.key.rkeys);
        (self.len_and_kind >> Self::LEN_BITS == Self::STARVED
            && self.len() <= multi_fragment::LONGEST)
            .then_some((self.key.address | multi_fragment::NUMBERS, used))
    }

    pub(crate) fn len(&self) -> usize {
        self.len_and_kind as usize & Self::MAX_LEN
    }

    /// The key of the data, if it is registered on the transport of this `kind`.
    pub(crate) fn key_for(&self, kind: Kind) -> Option<RemoteKey> {
        (self.len_and_kind >> Self::LEN_BITS == kind as u64 + 1).then_some(self.key)
    }
}
