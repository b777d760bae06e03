//! A communicator's matching context: its queues, and the end of its life.

mod short;

use twill_matching::{ContextId, Envelope, Pattern, Queues};
use twill_transport::{Flow, cold_path};

use super::{
    Halt,
    message::{Arrival, Receive, Unexpected},
};
use crate::{
    Buffer, Error, ErrorClass,
    comm::Label,
    process::{Address, Group},
    request::{Completer, Outcome},
    runtime::{Engine, Queue},
};

pub(crate) struct Context {
    id: ContextId,
    pub(crate) queues: Queues<Receive, Unexpected>,
    /// The processes that can send here, by their rank in envelopes.
    senders: Group,
    life: Life,
    pub(crate) label: Label,
    /// Absent until something goes wrong.
    troubles: Option<Box<Troubles>>,
}

#[derive(Default)]
struct Troubles {
    halt: Option<Halt>,
    /// The senders that have failed.
    failed: Vec<(u32, Error)>,
    /// Those of them that wildcard receives pass over.
    acknowledged: Vec<u32>,
    /// The senders that a wait has found to have finalized.
    departed: Vec<(u32, Error)>,
}

impl Troubles {
    fn halt_of(&self, tag: i32) -> Option<&Halt> {
        self.halt.as_ref().filter(|halt| halt.covers(tag))
    }

    /// The failure of a sender that a receive from `source` depends on.
    fn failure_of(&self, source: u32) -> Option<&Error> {
        let matters = |rank| match source {
            Pattern::ANY_SOURCE => !self.acknowledged.contains(rank),
            _ => source == *rank,
        };
        self.failed.iter().find(|(rank, _)| matters(rank)).map(|(_, error)| error)
    }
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
        Self {
            id,
            queues: Queues::default(),
            senders,
            life: Life::Open,
            label: Label::default(),
            troubles: None,
        }
    }

    pub(crate) fn id(&self) -> ContextId {
        self.id
    }

    pub(crate) fn senders(&self) -> &Group {
        &self.senders
    }

    /// Whether a receive would be the only one, and would have to wait for an arrival.
    #[inline(always)]
    pub(super) fn is_quiet(&self) -> bool {
        self.queues.posted_len() == 0 && self.has_nothing_to_tell()
    }

    #[inline(always)]
    fn has_nothing_to_tell(&self) -> bool {
        self.queues.unexpected_len() == 0 && self.troubles.is_none()
    }

    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        engine: &Engine,
        pattern: Pattern,
        buffer: Buffer,
        completer: Completer,
    ) {
        if self.has_nothing_to_tell() && self.queues.reserve_posted() {
            self.queues.push_posted(pattern, Receive { buffer, completer });
        } else {
            cold_path();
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
        if let Some(status) = self.serve_kept(engine, pattern, &buffer) {
            return completer.complete(status);
        }
        let receive = Receive { buffer, completer };
        if let Some((envelope, message)) = self.queues.take_unexpected(pattern) {
            return engine.pair(receive, envelope, message.view());
        }
        match self.failure_for(pattern) {
            Some(error) if !self.stalls(engine, pattern, &receive) => {
                receive.completer.complete(error)
            }
            _ if !self.queues.reserve_posted() => {
                let posted = self.queues.posted_len();
                let reason = format!("there is no memory for more than {posted} posted receives");
                receive.completer.complete(Error::new(ErrorClass::NoMem, reason));
            }
            failure => {
                receive.completer.set_stalled(failure.is_some());
                self.queues.push_posted(pattern, receive);
            }
        }
    }

    /// Whether `receive` stays posted when a possible sender fails, as a wildcard's request does.
    fn stalls(&self, engine: &Engine, pattern: Pattern, receive: &Receive) -> bool {
        pattern.source == Pattern::ANY_SOURCE
            && engine.is_fault_tolerant()
            && receive.completer.can_stall()
            && self.troubles.as_ref().is_none_or(|it| it.halt_of(pattern.tag).is_none())
    }

    /// The failure that may keep a message for `pattern` from ever coming.
    pub(crate) fn failure_for(&self, pattern: Pattern) -> Option<Error> {
        let troubles = self.troubles.as_ref()?;
        let halt = troubles.halt_of(pattern.tag).map(Halt::error);
        let failure = halt.or_else(|| troubles.failure_of(pattern.source));
        failure.or_else(|| departure(&troubles.departed, &self.senders, pattern)).cloned()
    }

    /// Fails the receives that only `peer`, or others that have finalized too, could match.
    pub(crate) fn part_from(&mut self, engine: &Engine, peer: Address, error: Error) {
        let Some(rank) = self.senders.rank_of(peer) else { return };
        let departed = &mut self.troubles.get_or_insert_default().departed;
        if departed.iter().all(|it| it.0 != rank) {
            departed.push((rank, error.clone()));
        }
        let is_hopeless = |pattern| departure(departed, &self.senders, pattern).is_some();
        for receive in self.queues.drain_posted(is_hopeless) {
            receive.completer.complete(error.clone());
        }
        self.retire_if_drained(engine);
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
        if let Some(halt) = self.troubles.as_ref().and_then(|it| it.halt_of(envelope.tag)) {
            return engine.turn_back(&message.keep(), halt);
        }
        if self.life == Life::Open {
            self.queues.push_unexpected(envelope, message.keep());
            return engine.note_length(Queue::Unexpected, || self.queues.unexpected_len());
        }
        let message = message.keep();
        engine.note_unreceived(Some(self), envelope, &message);
        engine.discard(&message);
    }

    /// Cancels the receive whose slot is at `address`, if it is marked as unwanted.
    pub(crate) fn cancel(&mut self, engine: &Engine, address: usize) {
        let identity = |receive: &Receive| Some(receive.completer.address() as u128);
        let unwanted = |receive: &Receive| receive.completer.is_unwanted();
        if let Some(receive) = self.queues.remove_posted(address as u128, identity, unwanted) {
            receive.completer.complete(Outcome::CANCELLED);
            self.retire_if_drained(engine);
        }
    }

    /// Fails the receives that might wait for ever now that `peer` is gone.
    pub(crate) fn lose(&mut self, engine: &Engine, peer: Address, error: &Error) {
        let Some(rank) = self.senders.rank_of(peer) else { return };
        let failed = &mut self.troubles.get_or_insert_default().failed;
        debug_assert!(failed.iter().all(|it| it.0 != rank), "a sweep saw {:?} twice", self.id);
        failed.push((rank, error.clone()));
        let wildcards = self.queues.posted().filter(|it| it.0.source == Pattern::ANY_SOURCE);
        let doomed = wildcards.filter(|(pattern, receive)| !self.stalls(engine, *pattern, receive));
        let doomed: Vec<_> = doomed.map(|(pattern, _)| pattern).collect();
        let mut ended = self.queues.drain_posted(|pattern| pattern.source == rank);
        let chosen = |it: &Receive| !engine.is_fault_tolerant() || !it.completer.can_stall();
        ended.extend(doomed.into_iter().filter_map(|it| self.queues.cancel_posted(it, chosen)));
        ended.into_iter().for_each(|receive| receive.completer.complete(error.clone()));
        self.mark_stalls();
        self.retire_if_drained(engine);
    }

    /// Lets wildcard receives go on without the `failed` processes.
    pub(crate) fn acknowledge(&mut self, failed: &[Address]) {
        let ranks = failed.iter().filter_map(|&peer| self.senders.rank_of(peer));
        self.troubles.get_or_insert_default().acknowledged = ranks.collect();
        self.mark_stalls();
    }

    fn mark_stalls(&self) {
        let any = Pattern::ANY_SOURCE;
        let stalled = self.troubles.as_ref().is_some_and(|it| it.failure_of(any).is_some());
        for (_, receive) in self.queues.posted().filter(|(pattern, _)| pattern.source == any) {
            receive.completer.set_stalled(stalled);
        }
    }

    /// Ends the receives that `halt` covers, and drops such messages, now and later.
    pub(super) fn halt(&mut self, engine: &Engine, halt: Halt) {
        for receive in self.queues.drain_posted(|pattern| halt.covers(pattern.tag)) {
            receive.completer.complete(halt.error().clone());
        }
        let waiting = self.queues.unexpected().map(|(envelope, _)| envelope);
        for envelope in waiting.filter(|it| halt.covers(it.tag)).collect::<Vec<_>>() {
            let message = self.queues.cancel_unexpected(envelope, |_| true);
            message.inspect(|message| engine.turn_back(message, &halt));
        }
        let known = &mut self.troubles.get_or_insert_default().halt;
        if !matches!(known, Some(Halt::Everything(_))) {
            *known = Some(halt);
        }
        self.retire_if_drained(engine);
    }

    /// Notes that no more receives will be posted.
    pub(crate) fn close(&mut self, engine: &Engine) {
        self.life = Life::Closing;
        if self.queues.unexpected_len() > 0 {
            engine.note_all_unreceived(self);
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

/// Why no other process will send for `pattern`, if all that could have `departed`.
fn departure<'a>(
    departed: &'a [(u32, Error)],
    senders: &Group,
    pattern: Pattern,
) -> Option<&'a Error> {
    let others = senders.size() as usize - usize::from(senders.rank().is_some());
    let found = match pattern.source {
        Pattern::ANY_SOURCE => departed.first().filter(|_| departed.len() == others),
        source => departed.iter().find(|(rank, _)| *rank == source),
    };
    found.map(|(_, error)| error)
}
