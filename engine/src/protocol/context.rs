//! A communicator's matching context: its queues, and the end of its life.

use twill_matching::{ContextId, Envelope, Pattern, Queues};
use twill_transport::Flow;

use super::message::{Arrival, Receive, Unexpected};
use crate::{
    Error,
    process::{Address, Group},
    request::Outcome,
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

    #[inline(always)]
    pub(crate) fn post(&mut self, engine: &Engine, pattern: Pattern, receive: Receive) {
        match self.queues.take_unexpected(pattern) {
            None if self.failed.is_empty() => self.queues.push_posted(pattern, receive),
            None => self.post_after_failure(pattern, receive),
            Some((envelope, message)) => engine.pair(receive, envelope, message.view()),
        }
    }

    #[cold]
    fn post_after_failure(&mut self, pattern: Pattern, receive: Receive) {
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
