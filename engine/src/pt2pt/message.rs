//! Receives and messages, and what happens when the two match.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use smallvec::SmallVec;
use twill_matching::Envelope;
use twill_transport::{Header, ShortMessage};

use super::{
    Context, Engine, Halt, credit,
    endpoint::PendingFin,
    multi_fragment::Target,
    rendezvous::RendezvousReceive,
    wire::{EAGER, PacketType, Rts},
};
use crate::{
    Buffer, Error, ErrorClass,
    group::Address,
    worker::{Completer, EndpointId, Outcome, Status},
};

/// A receive that waits for its message.
pub(crate) struct Receive {
    pub(crate) buffer: Buffer,
    pub(crate) completer: Completer,
}

/// An eager message or RTS, borrowed from a transport or a queue.
#[derive(Clone, Copy)]
pub(crate) struct Arrival<'a> {
    pub(super) from: EndpointId,
    pub(super) control: u32,
    pub(super) payload: &'a [u8],
}

/// A message that waits for its receive.
pub(crate) struct Unexpected {
    from: EndpointId,
    /// Its type becomes [`PacketType::Promote`] if it is promoted, which only its queue's owner does.
    control: AtomicU32,
    payload: SmallVec<[u8; ShortMessage::LONGEST]>,
}

/// A message that waits for its context.
pub(crate) type Pending = (Envelope, Unexpected);

impl Arrival<'_> {
    /// The eager protocol's whole receiving half, if this is an eager message that fits `buffer`. The
    /// caller returns its [credit](super::credit::cost).
    #[inline(always)]
    pub(super) fn copy_eager(self, envelope: Envelope, buffer: &Buffer) -> Option<Status> {
        let is_copied = self.control == EAGER && buffer.write_if_fits(self.payload);
        is_copied.then(|| Status::of(envelope, self.payload.len()))
    }

    #[inline]
    pub(super) fn keep(self) -> Unexpected {
        let payload = SmallVec::from_slice(self.payload);
        Unexpected { from: self.from, control: self.control.into(), payload }
    }

    /// The RTS, if this is one. Its length was checked on arrival.
    fn rts(self) -> Option<Rts> {
        (self.control as u8 == PacketType::Rts as u8 || self.is_promoted())
            .then(|| bytemuck::pod_read_unaligned(self.payload))
    }

    fn is_promoted(self) -> bool {
        self.control as u8 == PacketType::Promote as u8
    }

    /// Its number and length, if its fragments come without a match.
    fn multi_fragment(self) -> Option<(u64, usize)> {
        let rts = self.rts()?;
        let number =
            if self.is_promoted() { rts.starvation()?.0 } else { rts.multi_fragment_number()? };
        Some((number, rts.len()))
    }

    /// Whether the sender waits for a reply: FIN, CTS or a cancel acknowledgement.
    fn is_open(self) -> bool {
        self.control != EAGER && self.multi_fragment().is_none()
    }

    fn id(self) -> usize {
        (self.control >> 8) as usize
    }

    fn fin(self) -> Header {
        PacketType::Fin.control(self.id(), [0; 2])
    }
}

impl Unexpected {
    #[inline(always)]
    pub(super) fn short(from: EndpointId, message: &ShortMessage) -> Self {
        let payload = SmallVec::from_buf_and_len(message.bytes, message.payload().len());
        Self { from, control: message.header.control.into(), payload }
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> Arrival<'_> {
        Arrival { from: self.from, control: self.control.load(Relaxed), payload: &self.payload }
    }

    pub(crate) fn sender(&self) -> Address {
        self.from.peer()
    }

    /// The length of the whole message.
    pub(crate) fn len(&self) -> usize {
        self.view().rts().map_or(self.payload.len(), |rts| rts.len())
    }

    /// The bytes of data that it holds itself.
    pub(crate) fn data_len(&self) -> usize {
        if self.view().rts().is_some() { 0 } else { self.payload.len() }
    }

    /// Makes a starved send of `len` bytes a multi-fragment eager message, and returns the reply to it.
    pub(super) fn promote(&self, len: usize) -> Option<Header> {
        let message = self.view();
        let (number, _) = message.rts().filter(|it| it.len() == len)?.starvation()?;
        self.control.store(PacketType::Promote.with(0), Relaxed);
        Some(match len {
            0 => message.fin(),
            _ => PacketType::Cts.control(message.id(), [number, len as u64]),
        })
    }

    /// A key that is unique in its queue, if its sender waits for a reply.
    pub(super) fn identity(&self) -> Option<u128> {
        self.view().is_open().then(|| Self::identity_of(self.from, self.view().id()))
    }

    pub(super) fn identity_of(sender: EndpointId, id: usize) -> u128 {
        let Address { world, rank } = sender.peer();
        u128::from(world) << 96
            | u128::from(rank) << 64
            | u128::from(sender.vci()) << 32
            | id as u128
    }
}

/// How a receive with `capacity` bytes ends, given a message of `len`.
pub(super) fn outcome_of(envelope: Envelope, len: usize, capacity: usize) -> Outcome {
    let Envelope { source, tag } = envelope;
    let error = (len > capacity).then(|| {
        let message = match tag {
            0.. => format!("the message from rank {source} with tag {tag}"),
            _ => format!("a collective's message from rank {source}"),
        };
        let reason = format!("{message} has {len} bytes, but the receive has room for {capacity}");
        Error::new(ErrorClass::Truncate, reason)
    });
    Outcome { status: Status::of(envelope, len.min(capacity)), error }
}

impl Engine {
    /// Gives a message to the receive that it matched.
    #[inline(always)]
    pub(crate) fn complete_match(
        &self,
        receive: Receive,
        envelope: Envelope,
        message: Arrival<'_>,
    ) {
        let freed = self.complete_match_owing(receive, envelope, message);
        self.refund_credit(message.from, freed);
    }

    /// The same, but returns the credit that the caller must refund.
    #[inline(always)]
    pub(super) fn complete_match_owing(
        &self,
        receive: Receive,
        envelope: Envelope,
        message: Arrival<'_>,
    ) -> usize {
        let Some(status) = message.copy_eager(envelope, &receive.buffer) else {
            self.complete_match_slow(receive, envelope, message);
            return 0;
        };
        receive.completer.complete(status);
        credit::cost(status.bytes)
    }

    /// For a rendezvous, a synchronous send, several fragments, or truncation.
    #[inline(never)]
    fn complete_match_slow(&self, receive: Receive, envelope: Envelope, message: Arrival<'_>) {
        let capacity = receive.buffer.len();
        // It has matched, so it is no longer stalled, though the transfer may take long.
        receive.completer.set_stalled(false);
        if let Some(rts) = message.rts() {
            let outcome = outcome_of(envelope, rts.len(), capacity);
            if let Some((number, len)) = message.multi_fragment() {
                return self.claim(message, number, len, Some((receive, outcome)));
            }
            if rts.starvation().is_some() {
                self.remove_demand(message.from, rts.len());
            }
            let receive = RendezvousReceive::new(self, receive, outcome, message.id(), rts);
            return self.with_endpoint(message.from, |engine, endpoint| {
                endpoint.start_rendezvous(engine, receive)
            });
        }
        let len = message.payload.len();
        receive.buffer.write(0, &message.payload[..len.min(capacity)]);
        let (completer, outcome) = (receive.completer, outcome_of(envelope, len, capacity));
        self.refund(message.from, len);
        if !message.is_open() {
            return completer.complete(outcome);
        }
        let pending = PendingFin { header: message.fin(), completer, outcome };
        self.with_endpoint(message.from, |engine, endpoint| endpoint.send_fin(engine, pending));
    }

    /// Drops and counts a message that nothing can receive any more.
    pub(crate) fn discard(&self, message: &Unexpected) {
        self.protocols.dropped.fetch_add(1, Relaxed);
        self.release(message.view(), message.view().fin());
    }

    /// The same for a message that no probe has taken, with its context if that still exists.
    #[cold]
    pub(super) fn discard_unreceived(
        &self,
        on: Option<&Context>,
        envelope: Envelope,
        it: &Unexpected,
    ) {
        self.chapters().for_each(|chapter| chapter.message_dropped(self, on, envelope, it));
        self.discard(it);
    }

    /// Drops a message that `halt` covers, and fails a sender that waits.
    #[cold]
    pub(super) fn drop_halted(&self, message: &Unexpected, halt: &Halt) {
        let reply = PacketType::CancelAck.control(message.view().id(), [halt.to_word(), 0]);
        self.release(message.view(), reply);
    }

    /// Drops a message that its sender has cancelled.
    pub(super) fn confirm_cancel(&self, message: &Unexpected) {
        self.release(message.view(), PacketType::CancelAck.control(message.view().id(), [0; 2]));
    }

    /// Refunds the message's credit, and sends `reply` if the sender waits for one.
    fn release(&self, message: Arrival<'_>, reply: Header) {
        match (message.rts(), message.multi_fragment()) {
            (None, _) => self.refund(message.from, message.payload.len()),
            (_, Some((number, len))) => self.claim(message, number, len, None),
            (Some(rts), _) if rts.starvation().is_some() => {
                self.remove_demand(message.from, rts.len())
            }
            _ => {}
        }
        if message.is_open() {
            self.send_packet(message.from, reply);
        }
    }

    fn claim(
        &self,
        message: Arrival<'_>,
        number: u64,
        len: usize,
        receive: Option<(Receive, Outcome)>,
    ) {
        let (sender, target) = (message.from, Target { len, receive });
        if message.is_promoted() {
            self.refund_credit(sender, credit::promotion_cost(len) - credit::cost(len));
        }
        self.with_endpoint(sender, move |engine, endpoint| endpoint.claim(engine, number, target));
    }
}
