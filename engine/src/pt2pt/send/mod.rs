//! The sender's half of the protocols.

mod cancel;
mod payload;
mod start;

use std::sync::atomic::Ordering::Relaxed;

use twill_diagnosis::SendBlocker;
use twill_transport::{Access, Header, RegisteredMemory, Sent};

use self::payload::Payload;
use super::{
    Engine, Halt,
    counters::Queue,
    credit,
    duplex::Rendezvous,
    endpoint::{Connection, Endpoint, Queued, State},
    multi_fragment,
    wire::{EAGER, MAX_OPEN_SENDS, PacketType, Rts},
};
use crate::{
    Buffer, Error, ErrorClass,
    worker::{Completer, Outcome},
};

/// How a send is to be made.
#[derive(Clone, Copy)]
pub(crate) struct SendFlags {
    /// It completes only once it has matched.
    pub(crate) synchronous: bool,
    /// As for [`Request::start`](crate::worker::Request::start).
    pub(crate) wakes: bool,
}

/// A send's bytes, or the buffer in which they lie scattered.
type Data<'a> = Result<&'a [u8], &'a Buffer>;

/// A send that could not end at once.
pub(crate) struct Send {
    header: Header,
    buffer: Payload,
    synchronous: bool,
    /// Whether a request to cancel it has been submitted.
    is_cancelling: bool,
    /// How it ends, if its context was halted while it waited for a reply.
    halted: Option<Error>,
    /// Dropped before the send completes, when the buffer is given back.
    registration: Option<Box<(RegisteredMemory, Rendezvous)>>,
    pub(super) completer: Completer,
}

/// A [`Send`] as reports describe it.
pub(crate) struct BlockedSend {
    pub(crate) header: Header,
    pub(crate) len: usize,
    pub(crate) blocker: SendBlocker,
    /// The address of its request's slot.
    pub(crate) slot: usize,
}

/// A send that goes in fragments: after a CTS, or as a multi-fragment eager message.
pub(super) struct FragmentedSend {
    buffer: Payload,
    /// The receiver's id for it, or its multi-fragment number.
    receive: u64,
    offset: usize,
    end: usize,
    _counted: Option<Rendezvous>,
    pub(super) completer: Completer,
}

impl Send {
    #[inline(always)]
    fn new(header: Header, buffer: Buffer, synchronous: bool, completer: Completer) -> Self {
        let (buffer, is_cancelling, halted, registration) =
            (Payload::Lent(buffer), false, None, None);
        Self { header, buffer, synchronous, is_cancelling, halted, registration, completer }
    }

    fn end(self, outcome: impl Into<Outcome>) {
        drop(self.registration);
        self.completer.complete(outcome);
    }

    pub(super) fn fail(self, error: &Error) {
        // The receiver may live, and would read whatever the buffer holds by then.
        self.registration.iter().flat_map(|it| &it.0.guard).for_each(|it| it.revoke());
        self.end(error.clone());
    }

    pub(super) fn header_and_len(&self) -> (Header, usize) {
        (self.header, self.buffer.len())
    }

    pub(super) fn is_registered(&self) -> bool {
        self.registration.is_some()
    }

    fn rts(&mut self, engine: &Engine, connection: &Connection) -> Rts {
        if self.registration.is_none()
            && let (Some(registry), Some(region)) = (&connection.registry, self.buffer.region())
            && connection.link.favours_get(region)
        {
            // SAFETY: the buffer is lent until the send completes, and the registration ends before.
            let registered = unsafe { registry.register(region, Access::Read) };
            let trace = |error: &_| tracing::debug!(%error, "a rendezvous falls back to fragments");
            self.registration = registered
                .inspect_err(trace)
                .ok()
                .map(|it| Box::new((it, engine.protocols.duplex.begin_send())));
        }
        Rts::new(
            self.buffer.len(),
            self.registration.as_ref().map(|it| (connection.kind, it.0.key)),
        )
    }
}

impl Connection {
    #[inline(always)]
    fn admits_eager(&self, len: usize) -> bool {
        len <= self.eager && credit::cost(len) <= self.credit
    }

    /// The eager protocol's whole sending half. [`Sent::Full`] also stands for a message that is too
    /// long, or has no credit.
    #[inline(always)]
    fn send_eager(&mut self, header: &Header, data: Data<'_>) -> Sent {
        let len = data.map_or_else(Buffer::len, <[u8]>::len);
        if !self.admits_eager(len) {
            return Sent::Full;
        }
        let sent = self.send_range(header, data, 0, len);
        if sent != Sent::Full {
            self.credit -= credit::cost(len);
        }
        sent
    }

    /// Sends `len` bytes of `data` from `offset` as one packet.
    #[inline(always)]
    fn send_range(&mut self, header: &Header, data: Data<'_>, offset: usize, len: usize) -> Sent {
        match data {
            Ok(bytes) => self.link.send(header, &bytes[offset..][..len]),
            Err(buffer) => self.link.send_with(header, len, &mut |out| buffer.read(offset, out)),
        }
    }
}

impl Endpoint {
    /// Sends the eager messages at the front of the backlog without moving them out of it first, and
    /// returns whether any was sent.
    pub(super) fn flush_eagerly(&mut self, engine: &Engine) -> bool {
        let waiting = self.backlog.len();
        while self.backlog.len() > 1 && self.send_chain() {}
        while let State::Up(connection) = &mut self.state
            && let Some(Queued::Send(send @ Send { synchronous: false, .. })) = self.backlog.front()
            && let sent @ (Sent::Done | Sent::Buffered) =
                connection.send_eager(&send.header, send.buffer.bytes())
            && let Some(Queued::Send(Send { completer, registration, .. })) =
                self.backlog.pop_front()
        {
            drop(registration);
            self.finish_send(engine, sent, completer);
        }
        self.backlog.len() < waiting
    }

    /// Offers the link the eager messages at the front of the backlog all at once. Returns whether
    /// it took any.
    fn send_chain(&mut self) -> bool {
        let State::Up(Connection { link, eager, credit, .. }) = &mut self.state else {
            return false;
        };
        let mut left = *credit;
        let taken = link.send_chain(&mut self.backlog.iter().map_while(|item| {
            let Queued::Send(send @ Send { synchronous: false, .. }) = item else { return None };
            let bytes = send.buffer.bytes().ok().filter(|it| it.len() <= *eager)?;
            left = left.checked_sub(credit::cost(bytes.len()))?;
            Some((&send.header, bytes))
        }));
        for _ in 0..taken {
            if let Some(Queued::Send(send)) = self.backlog.pop_front() {
                *credit -= credit::cost(send.buffer.len());
                send.end(Outcome::SUCCESS);
            }
        }
        taken > 0
    }

    /// Chooses the protocol of `send`, and starts it. Returns `send` if the link is full.
    pub(super) fn transmit_send(&mut self, engine: &Engine, mut send: Send) -> Option<Send> {
        let State::Up(connection) = &mut self.state else { return Some(send) };
        let (len, id) = (send.buffer.len(), self.in_flight.open_sends.vacant_key());
        let (has_credit, eager) =
            (credit::cost(len) <= connection.credit, connection.admits_eager(len));
        let needs_no_rendezvous = !eager
            && !send.synchronous
            && (len <= connection.eager
                || len <= multi_fragment::LONGEST
                    && !send.buffer.region().is_some_and(|it| connection.link.favours_get(it)));
        if needs_no_rendezvous && has_credit {
            return self.send_multi_fragment(engine, send);
        }
        let is_starved = needs_no_rendezvous && len <= multi_fragment::LONGEST;
        let stays_open = send.synchronous || !eager;
        if stays_open && id >= MAX_OPEN_SENDS {
            let reason =
                format!("{MAX_OPEN_SENDS} sends to one rank are unreceived, which is the limit");
            send.end(Error::new(ErrorClass::NoMem, reason));
            return None;
        }
        let sent = if eager {
            let control = if stays_open { PacketType::EagerSync.with(id) } else { EAGER };
            connection.send_eager(&Header { control, ..send.header }, send.buffer.bytes())
        } else {
            let rts = match is_starved {
                true => Rts::starved(len, self.multi_fragment_sends, connection.starved.used()),
                false => send.rts(engine, connection),
            };
            let header = Header { control: PacketType::Rts.with(id), ..send.header };
            connection.link.send(&header, bytemuck::bytes_of(&rts))
        };
        if is_starved && sent != Sent::Full {
            tracing::trace!(
                peer = self.peer.rank,
                len,
                "no credit, so a short send uses rendezvous"
            );
            engine
                .protocols
                .counters
                .get()
                .inspect(|it| _ = it.sends_without_credit.fetch_add(1, Relaxed));
            connection.starved.insert(id, self.multi_fragment_sends);
            self.multi_fragment_sends += 1;
        }
        if !self.after_send(engine, sent) {
            return Some(send);
        }
        if stays_open {
            send.completer.set_position(id as u32);
            self.mark_used(engine);
            self.in_flight.open_sends.insert(send);
            engine.record_length(Queue::OpenSends, || self.in_flight.open_sends.len());
        } else {
            drop(send.registration);
            self.finish_send(engine, sent, send.completer);
        }
        None
    }

    /// Sends the envelope, and the fragments after it. Returns `send` if the link is full.
    fn send_multi_fragment(&mut self, engine: &Engine, send: Send) -> Option<Send> {
        let State::Up(connection) = &mut self.state else { return Some(send) };
        let (end, receive) =
            (send.buffer.len(), multi_fragment::NUMBERS | self.multi_fragment_sends);
        let header = Header { control: PacketType::Rts.with(0), ..send.header };
        let sent =
            connection.link.send(&header, bytemuck::bytes_of(&Rts::multi_fragment(end, receive)));
        if sent != Sent::Full {
            connection.credit -= credit::cost(end);
        }
        if !self.after_send(engine, sent) {
            return Some(send);
        }
        self.multi_fragment_sends += 1;
        let Send { buffer, completer, registration, .. } = send;
        drop(registration);
        self.mark_used(engine);
        self.in_flight.fragmented.push_back(FragmentedSend {
            buffer,
            receive,
            offset: 0,
            end,
            _counted: None,
            completer,
        });
        self.send_fragments(engine);
        if !self.in_flight.fragmented.is_empty() {
            self.schedule(engine);
            engine.wake();
        }
        None
    }

    /// Handles a CTS, FIN or cancel acknowledgement for send `id`, or credit or its recall.
    pub(super) fn receive_reply(
        &mut self,
        engine: &Engine,
        packet_type: PacketType,
        id: usize,
        words: [u64; 2],
    ) {
        match packet_type {
            PacketType::Credit => return self.receive_credit(engine, words[0] as usize),
            PacketType::CreditRecall => return self.return_credit(engine, words[0] as usize),
            _ => {}
        }
        let Some(send) = self.in_flight.open_sends.try_remove(id) else {
            return engine.reject(self.peer, format_args!("{packet_type:?} for no send"));
        };
        if let State::Up(connection) = &mut self.state
            && connection.starved.contains(id)
        {
            connection.end_starvation(id);
            // The next may be shorter.
            self.promote(engine);
        }
        match packet_type {
            PacketType::Cts => {
                let Send { buffer, completer, registration, .. } = send;
                let end = buffer.len().min(words[1] as usize);
                self.in_flight.fragmented.push_back(FragmentedSend {
                    buffer,
                    receive: words[0],
                    offset: 0,
                    end,
                    _counted: registration.map(|it| it.1),
                    completer,
                });
                self.schedule(engine);
            }
            PacketType::CancelAck => {
                let halted = send.halted.clone();
                let error = halted.or_else(|| Some(Halt::from_word(words[0])?.error().clone()));
                send.end(error.map_or(Outcome::CANCELLED, Outcome::from));
            }
            _ => send.end(Outcome::SUCCESS),
        }
    }

    /// Sends a bounded number of fragments, so as not to starve arrivals. Returns whether it sent any.
    pub(super) fn send_fragments(&mut self, engine: &Engine) -> bool {
        const BURST: usize = 8;
        for fragments in 0..BURST {
            let (State::Up(connection), Some(send)) = (
                &mut self.state,
                self.in_flight.existing().and_then(|it| it.fragmented.front_mut()),
            ) else {
                return fragments > 0;
            };
            let len = connection.max_payload().min(send.end - send.offset);
            let header = PacketType::Fragment.control(0, [send.receive, send.offset as u64]);
            let sent = connection.send_range(&header, send.buffer.bytes(), send.offset, len);
            if sent == Sent::Full {
                return fragments > 0;
            }
            send.offset += len;
            if send.offset == send.end
                && let Some(send) = self.in_flight.fragmented.pop_front()
            {
                self.finish_send(engine, sent, send.completer);
            }
        }
        true
    }

    /// The sends that wait for the receiver or for the link.
    pub(crate) fn blocked_sends(&self) -> impl Iterator<Item = BlockedSend> {
        let open = self.in_flight.open_sends.iter().map(|(id, send)| match &self.state {
            State::Up(it) if it.starved.contains(id) => (send, SendBlocker::Credit),
            _ => (send, SendBlocker::Receive),
        });
        let queued = self.backlog.iter().filter_map(|item| match item {
            Queued::Send(send) => Some((send, SendBlocker::Link)),
            _ => None,
        });
        open.chain(queued).map(|(send, blocker)| BlockedSend {
            header: send.header,
            len: send.buffer.len(),
            blocker,
            slot: send.completer.address(),
        })
    }
}
