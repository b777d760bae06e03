//! Receives and messages, and what happens when the two match.

use smallvec::SmallVec;
use twill_matching::Envelope;
use twill_transport::Header;

use super::{
    fetch::Fetch,
    wire::{Offer, Verb},
};
use crate::{
    Buffer, Error, ErrorClass,
    process::Address,
    request::{Completer, Outcome, Status},
    runtime::Engine,
};

/// A receive that waits for its message.
pub(crate) struct Receive {
    pub(crate) buffer: Buffer,
    pub(crate) completer: Completer,
}

/// A matched kind of message, borrowed from wherever it lies.
#[derive(Clone, Copy)]
pub(crate) struct Arrival<'a> {
    pub(super) from: Address,
    pub(super) control: u32,
    pub(super) payload: &'a [u8],
}

/// A message that waits for its receive.
pub(crate) struct Unexpected {
    from: Address,
    control: u32,
    payload: SmallVec<[u8; 32]>,
}

/// A message that waits for its context.
pub(crate) type Early = (Envelope, Unexpected);

impl<'a> Arrival<'a> {
    #[inline]
    pub(super) fn keep(self) -> Unexpected {
        let payload = SmallVec::from_slice(self.payload);
        Unexpected { from: self.from, control: self.control, payload }
    }

    /// The offer if this is one, and the bytes that came with it. Its length was checked on arrival.
    fn offer(self) -> Option<(Offer, &'a [u8])> {
        let (offer, head) = (self.control as u8 == Verb::Offer as u8)
            .then(|| self.payload.split_at(size_of::<Offer>()))?;
        Some((bytemuck::pod_read_unaligned(offer), head))
    }

    fn id(self) -> usize {
        (self.control >> 8) as usize
    }

    fn taken(self) -> Header {
        Verb::Taken.control(self.id(), [0; 2])
    }
}

impl Unexpected {
    #[inline(always)]
    pub(crate) fn view(&self) -> Arrival<'_> {
        Arrival { from: self.from, control: self.control, payload: &self.payload }
    }

    /// The length of the whole message.
    pub(crate) fn len(&self) -> usize {
        self.view().offer().map_or(self.payload.len(), |(offer, _)| offer.len())
    }

    /// Whether this is the send `id` of `sender`, which waits for an answer.
    pub(super) fn is_open_send(&self, sender: Address, id: usize) -> bool {
        self.from == sender && self.control != Verb::Eager.with(0) && self.view().id() == id
    }
}

/// How a receive with `room` bytes ends, given a message of `len`.
pub(super) fn outcome_of(envelope: Envelope, len: usize, room: usize) -> Outcome {
    let Envelope { source, tag } = envelope;
    let error = (len > room).then(|| {
        let message = match tag {
            0.. => format!("the message from rank {source} with tag {tag}"),
            _ => format!("a collective's message from rank {source}"),
        };
        let reason = format!("{message} has {len} bytes, but the receive has room for {room}");
        Error::new(ErrorClass::Truncate, reason)
    });
    Outcome { status: Status::of(envelope, len.min(room)), error }
}

impl Engine {
    /// Gives a message to the receive that it matched.
    #[inline(always)]
    pub(crate) fn pair(&self, receive: Receive, envelope: Envelope, message: Arrival<'_>) {
        let len = message.payload.len();
        if message.control != Verb::Eager.with(0) || !receive.buffer.write_plainly(message.payload)
        {
            return self.pair_otherwise(receive, envelope, message);
        }
        receive.completer.complete(Status::of(envelope, len));
        self.refund(message.from, len);
    }

    #[inline(never)]
    fn pair_otherwise(&self, receive: Receive, envelope: Envelope, message: Arrival<'_>) {
        let room = receive.buffer.len();
        if let Some((offer, head)) = message.offer() {
            let outcome = outcome_of(envelope, offer.len(), room);
            self.fetch(message.from, Fetch::new(receive, outcome, message.id(), offer), head);
            return self.refund_for(message);
        }
        let len = message.payload.len();
        receive.buffer.write(0, &message.payload[..len.min(room)]);
        receive.completer.complete(outcome_of(envelope, len, room));
        self.release(message, message.taken());
    }

    /// Drops and counts a message that nothing can receive any more.
    pub(crate) fn discard(&self, message: &Unexpected) {
        self.count_dropped();
        self.release(message.view(), message.view().taken());
    }

    /// Drops a message that its sender has cancelled.
    pub(super) fn confirm_withdrawal(&self, message: &Unexpected) {
        self.release(message.view(), Verb::Withdrawn.control(message.view().id(), [0; 2]));
    }

    /// A bare offer is the one message that costs no credit.
    fn refund_for(&self, message: Arrival<'_>) {
        match message.offer() {
            Some((_, [])) => {}
            Some((_, head)) => self.refund(message.from, head.len()),
            None => self.refund(message.from, message.payload.len()),
        }
    }

    /// Returns the message's credit, and gives a sender that waits its `answer`.
    fn release(&self, message: Arrival<'_>, answer: Header) {
        self.refund_for(message);
        if message.control != Verb::Eager.with(0) {
            self.send_control(message.from, answer);
        }
    }
}
