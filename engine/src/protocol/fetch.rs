//! The receiver's half of a rendezvous.

use twill_transport::{Header, Operation, Region, Ticket, Transfer};

use super::{
    channel::{Channel, Queued, State},
    message::Receive,
    wire::{Offer, Verb},
};
use crate::{Error, process::Address, request::Outcome, runtime::Engine};

/// A matched offer whose data has yet to come.
pub(super) struct Fetch {
    receive: Receive,
    /// How the receive ends if the data comes. Its status has the number of bytes wanted.
    outcome: Outcome,
    /// The sender's id.
    send: usize,
    offer: Offer,
    /// The bytes that have come with the offer and in pieces.
    received: usize,
    /// Whether pieces were asked for.
    accepted: bool,
}

impl Fetch {
    pub(super) fn new(receive: Receive, outcome: Outcome, send: usize, offer: Offer) -> Self {
        Self { receive, outcome, send, offer, received: 0, accepted: false }
    }

    pub(super) fn fail(self, error: &Error) {
        self.receive.completer.complete(error.clone());
    }

    fn finish(self) {
        self.receive.completer.complete(self.outcome);
    }

    fn wanted(&self) -> usize {
        self.outcome.status.bytes
    }

    fn ask_for_pieces(&mut self, id: usize) -> Header {
        self.accepted = true;
        Verb::Accept.control(self.send, [id as u64, self.wanted() as u64])
    }
}

impl Channel {
    fn fetch(&mut self, engine: &Engine, fetch: Fetch, head: &[u8]) {
        if fetch.wanted() <= head.len() {
            fetch.receive.buffer.write(0, &head[..fetch.wanted()]);
            return self.finish_get(engine, fetch);
        }
        let id = self.fetches.insert(Fetch { received: head.len(), ..fetch });
        // Asking comes first, so that the sender copies the next piece while the head is copied here.
        self.submit(engine, Queued::Fetch(id));
        if let Some(fetch) = self.fetches.get(id) {
            fetch.receive.buffer.write(0, head);
        }
    }

    /// Starts a get, or else asks for pieces. It gives back what is left to send.
    pub(super) fn begin_fetch(&mut self, engine: &Engine, id: usize) -> Option<Queued> {
        let State::Up(connection) = &mut self.state else { return Some(Queued::Fetch(id)) };
        let fetch = &mut self.fetches[id];
        if let Some(remote) = fetch.offer.key_for(connection.kind)
            && let Some(room) = fetch.receive.buffer.region()
        {
            let local = Region { len: fetch.wanted(), ..room };
            let transfer = Transfer { operation: Operation::Get, local, remote };
            // SAFETY: the buffer is lent until the receive completes, which it does only after the
            // get has ended or the link was dropped.
            if unsafe { connection.link.start(transfer, Ticket(id as u64)) }.is_ok() {
                self.schedule(engine);
                return None;
            }
        }
        let accept = fetch.ask_for_pieces(id);
        let sent = connection.link.send(&accept, &[]);
        (!self.note(engine, sent)).then_some(Queued::Control(accept))
    }

    pub(super) fn end_get(
        &mut self,
        engine: &Engine,
        ticket: Ticket,
        result: Result<(), twill_transport::Error>,
    ) {
        let id = ticket.0 as usize;
        match result {
            Ok(()) => {
                let fetch = self.fetches.remove(id);
                self.finish_get(engine, fetch);
            }
            Err(twill_transport::Error::Refused(_)) => {
                let accept = self.fetches[id].ask_for_pieces(id);
                self.submit(engine, Queued::Control(accept));
            }
            Err(error) => self.fetches.remove(id).fail(&error.into()),
        }
    }

    fn finish_get(&mut self, engine: &Engine, fetch: Fetch) {
        self.submit(engine, Queued::Control(Verb::Taken.control(fetch.send, [0; 2])));
        fetch.finish();
    }

    fn take_piece(&mut self, engine: &Engine, [id, offset]: [u64; 2], piece: &[u8]) {
        let (id, offset) = (id as usize, offset as usize);
        let expected = |it: &&mut Fetch| {
            it.accepted && it.received == offset && piece.len() <= it.wanted() - offset
        };
        let Some(fetch) = self.fetches.get_mut(id).filter(expected) else {
            return engine.reject(self.peer, format_args!("a piece that no receive asked for"));
        };
        fetch.receive.buffer.write(offset, piece);
        fetch.received += piece.len();
        if fetch.received == fetch.wanted() {
            self.fetches.remove(id).finish();
        }
    }
}

impl Engine {
    /// Goes on with a matched offer, which came with the bytes of `head`.
    pub(super) fn fetch(&self, from: Address, fetch: Fetch, head: &[u8]) {
        self.with_bytes(from, head, move |engine, it, head| it.fetch(engine, fetch, head));
    }

    pub(super) fn take_piece(&self, from: Address, words: [u64; 2], piece: &[u8]) {
        self.with_bytes(from, piece, move |engine, it, piece| it.take_piece(engine, words, piece));
    }

    /// As [`Self::with_channel`], copying `bytes` only if the operation has to be handed over.
    fn with_bytes(
        &self,
        peer: Address,
        bytes: &[u8],
        operation: impl FnOnce(&Self, &mut Channel, &[u8]) + Send + 'static,
    ) {
        let channel = &self.processes.peer(peer).channel;
        match channel.enter(self.sharing()) {
            Some(mut channel) => operation(self, &mut channel, bytes),
            None => {
                let bytes = bytes.to_vec();
                self.hand_over(channel, move |engine, it| operation(engine, it, &bytes));
            }
        }
    }
}
