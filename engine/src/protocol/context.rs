//! A communicator's matching context: its queues, and the end of its life.

use twill_matching::{ContextId, Envelope, Pattern, Queues};
use twill_transport::Flow;

use super::message::{Arrival, Receive, Unexpected};
use crate::{
    Buffer, Error,
    process::{Address, Group},
    request::{Completer, Outcome, Status},
    runtime::Engine,
};

pub(crate) struct Context {
    id: ContextId,
    pub(crate) queues: Queues<Receive, Unexpected>,
    /// The processes that can send here, by their rank in envelopes.
    senders: Group,
    life: Life,
    /// The senders that have failed.
    failed: Vec<(u32, Error)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Open,
    /// Its communicator was freed, and its last receives have yet to match.
    Closing,
    /// The directory will forget it as soon as it hears.
    Retired,
}

impl Context {
    pub(crate) fn new(id: ContextId, senders: Group) -> Self {
        Self { id, queues: Queues::default(), senders, life: Life::Open, failed: Vec::new() }
    }

    /// Whether a receive would be the only one, and would have to wait for an arrival.
    #[inline(always)]
    pub(super) fn is_quiet(&self) -> bool {
        self.queues.posted_len() == 0 && self.has_nothing_to_tell()
    }

    #[inline(always)]
    fn has_nothing_to_tell(&self) -> bool {
        self.queues.unexpected_len() == 0 && self.failed.is_empty()
    }

    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        engine: &Engine,
        pattern: Pattern,
        buffer: Buffer,
        completer: Completer,
    ) {
        if self.has_nothing_to_tell() {
            self.queues.push_posted(pattern, Receive { buffer, completer });
        } else {
            self.match_or_post(engine, pattern, buffer, completer);
        }
    }

    #[inline(never)]
    fn match_or_post(
        &mut self,
        engine: &Engine,
        pattern: Pattern,
        buffer: Buffer,
        completer: Completer,
    ) {
        let receive = Receive { buffer, completer };
        if let Some((envelope, message)) = self.queues.take_unexpected(pattern) {
            return engine.pair(receive, envelope, message.view());
        }
        match self.failure_for(pattern) {
            Some(error) => receive.completer.complete(error),
            None => self.queues.push_posted(pattern, receive),
        }
    }

    /// The failure that may keep a message for `pattern` from ever coming.
    pub(crate) fn failure_for(&self, pattern: Pattern) -> Option<Error> {
        let (_, error) = self.failed.iter().find(|(rank, _)| could_come_from(pattern, *rank))?;
        Some(error.clone())
    }

    /// The short path of [`Self::arrive`]: an eager message that fits the oldest receive. The
    /// caller refunds its credit.
    #[inline(always)]
    pub(super) fn arrive_in_order(&mut self, envelope: Envelope, payload: &[u8]) -> Option<Flow> {
        if self.life != Life::Open {
            return None;
        }
        let receive = self.queues.take_oldest_posted(
            envelope,
            #[inline(always)]
            |it| it.buffer.write_plainly(payload),
        )?;
        receive.completer.complete(Status::of(envelope, payload.len()));
        Some(if self.queues.posted_len() == 0 { Flow::Pause } else { Flow::Continue })
    }

    /// Asks for a pause when no receive is left, since somebody then probably waits to return.
    #[inline(always)]
    pub(super) fn arrive(
        &mut self,
        engine: &Engine,
        envelope: Envelope,
        message: Arrival<'_>,
    ) -> Flow {
        let Some(receive) = self.queues.take_posted(envelope) else {
            self.keep(engine, envelope, message);
            return Flow::Continue;
        };
        engine.pair(receive, envelope, message);
        if self.queues.posted_len() > 0 {
            return Flow::Continue;
        }
        self.retire_if_drained(engine);
        Flow::Pause
    }

    /// As [`Self::arrive`], for a message that had to wait on its way here.
    pub(crate) fn replay(&mut self, engine: &Engine, envelope: Envelope, message: &Unexpected) {
        self.arrive(engine, envelope, message.view());
    }

    #[inline(never)]
    fn keep(&mut self, engine: &Engine, envelope: Envelope, message: Arrival<'_>) {
        match self.life {
            Life::Open => self.queues.push_unexpected(envelope, message.keep()),
            Life::Closing | Life::Retired => engine.discard(&message.keep()),
        }
    }

    /// Cancels the receive posted with `pattern` that is marked as unwanted.
    pub(crate) fn cancel(&mut self, engine: &Engine, pattern: Pattern) {
        let unwanted = |receive: &Receive| receive.completer.is_unwanted();
        if let Some(receive) = self.queues.cancel_posted(pattern, unwanted) {
            receive.completer.complete(Outcome::CANCELLED);
            self.retire_if_drained(engine);
        }
    }

    /// Fails the receives that might wait for ever now that `peer` is gone.
    pub(crate) fn lose(&mut self, engine: &Engine, peer: Address, error: &Error) {
        let Some(rank) = self.senders.rank_of(peer) else { return };
        self.failed.push((rank, error.clone()));
        for receive in self.queues.drain_posted(|pattern| could_come_from(pattern, rank)) {
            receive.completer.complete(error.clone());
        }
        self.retire_if_drained(engine);
    }

    /// Notes that no more receives will be posted.
    pub(crate) fn close(&mut self, engine: &Engine) {
        self.life = Life::Closing;
        if self.queues.unexpected_len() > 0 {
            self.queues.drain_unexpected().iter().for_each(|message| engine.discard(message));
        }
        self.retire_if_drained(engine);
    }

    #[inline(always)]
    fn retire_if_drained(&mut self, engine: &Engine) {
        if self.life == Life::Closing && self.queues.posted_len() == 0 {
            self.life = Life::Retired;
            engine.retire(self.id);
        }
    }
}

fn could_come_from(pattern: Pattern, rank: u32) -> bool {
    pattern.source == rank || pattern.source == Pattern::ANY_SOURCE
}
