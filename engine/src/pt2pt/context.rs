//! A communicator's matching context: its queues, its faults and its teardown.

use std::{
    any::Any, collections::BTreeMap, hash::BuildHasher, ops::RangeInclusive, sync::Weak,
    task::Waker,
};

use rustc_hash::FxBuildHasher;
use twill_matching::{ContextId, Envelope, Pattern, Queues};
use twill_transport::{Flow, cold_path};

use super::{
    Engine, Halt,
    counters::Queue,
    engine::world_context,
    message::{Arrival, Receive, Unexpected},
};
use crate::{
    Buffer, Error, ErrorClass,
    group::{Address, Group},
    worker::{Completer, Outcome, Status, notify_all_followers, notify_followers},
};

pub(crate) struct Context {
    id: ContextId,
    pub(crate) queues: Queues<Receive, Unexpected>,
    /// The processes that can send here, by their rank in envelopes.
    senders: Group,
    life: Life,
    /// The name of its communicator in reports. The context may outlive the communicator.
    pub(crate) name: Option<Box<str>>,
    /// Its communicator, for reports.
    pub(crate) owner: Option<Weak<dyn Any + Send + Sync>>,
    /// The wakers for unexpected messages: highest tag to lowest tag and waker.
    wakers: BTreeMap<i32, (i32, Waker)>,
    /// Absent until something goes wrong.
    faults: Option<Box<Faults>>,
}

#[derive(Default)]
struct Faults {
    halt: Option<Halt>,
    /// The senders that have failed.
    failed: Vec<(u32, Error)>,
    /// The failures that were acknowledged, which wildcard receives ignore.
    acknowledged: Vec<u32>,
    /// The senders that a wait has found to have finalized.
    finalized: Vec<(u32, Error)>,
}

impl Faults {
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

impl Receive {
    /// Whether it stays posted when a possible sender fails, as a wildcard request does under ULFM
    /// (`MPI_ERR_PROC_FAILED_PENDING`).
    fn stalls(&self, engine: &Engine, pattern: Pattern, faults: Option<&Faults>) -> bool {
        pattern.source == Pattern::ANY_SOURCE
            && engine.is_fault_tolerant()
            && self.completer.can_stall()
            && faults.is_none_or(|it| it.halt_of(pattern.tag).is_none())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Open,
    /// Its communicator was freed, and its last receives have yet to match.
    Closing,
    /// Its removal from the directory has been requested.
    Retired,
}

impl Context {
    pub(crate) fn new(id: ContextId, senders: Group) -> Self {
        Self {
            id,
            queues: Queues::default(),
            senders,
            life: Life::Open,
            name: None,
            owner: None,
            wakers: BTreeMap::new(),
            faults: None,
        }
    }

    pub(crate) fn id(&self) -> ContextId {
        self.id
    }

    pub(crate) fn senders(&self) -> &Group {
        &self.senders
    }

    /// The name of its communicator in messages to users.
    pub(crate) fn display_name(&self, engine: &Engine) -> String {
        let is_c = engine.long_waits.find_call.get().is_some();
        match &self.name {
            Some(name) => name.to_string(),
            None if self.id == world_context(engine.job().identity.name) => {
                if is_c { "MPI_COMM_WORLD" } else { "the world" }.into()
            }
            None if self.senders.rank().is_none() => "an unnamed intercommunicator".into(),
            None if self.senders.size() == 1 => "a communicator of itself alone".into(),
            None => format!("an unnamed communicator of {} ranks", self.senders.size()),
        }
    }

    /// Wakes `waker` whenever a message with one of these negative `tags` is queued as unexpected,
    /// until this is called with `None`. The ranges of different callers must not overlap.
    pub(crate) fn wake_on_unexpected(&mut self, tags: RangeInclusive<i32>, waker: Option<Waker>) {
        match waker {
            Some(waker) => self.wakers.insert(*tags.end(), (*tags.start(), waker)),
            None => self.wakers.remove(tags.end()),
        };
    }

    /// Whether arrivals may skip the check that their sender is alive.
    #[inline(always)]
    pub(super) fn is_healthy(&self) -> bool {
        self.life == Life::Open && self.faults.is_none()
    }

    /// Whether a receive would be the only one, and would have to wait for an arrival.
    #[inline(always)]
    pub(super) fn is_quiet(&self) -> bool {
        self.queues.posted_len() == 0 && self.has_no_message_or_fault()
    }

    #[inline(always)]
    pub(crate) fn has_no_message_or_fault(&self) -> bool {
        self.queues.unexpected_len() == 0 && self.faults.is_none()
    }

    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        engine: &Engine,
        pattern: Pattern,
        buffer: Buffer,
        completer: Completer,
    ) {
        if self.has_no_message_or_fault() && self.queues.reserve_posted() {
            self.queues.push_posted(pattern, Receive { buffer, completer });
        } else {
            cold_path();
            self.match_or_post(engine, pattern, buffer, completer);
        }
        engine.record_length(Queue::Posted, || self.queues.posted_len());
    }

    #[inline(never)]
    fn match_or_post(
        &mut self,
        engine: &Engine,
        pattern: Pattern,
        buffer: Buffer,
        completer: Completer,
    ) {
        if let Some(status) = self.receive_in_place(engine, pattern, &buffer) {
            return completer.complete(status);
        }
        let receive = Receive { buffer, completer };
        if let Some((envelope, message)) = self.queues.take_unexpected(pattern) {
            return engine.complete_match(receive, envelope, message.view());
        }
        match self.failure_for(pattern) {
            Some(error) if !receive.stalls(engine, pattern, self.faults.as_deref()) => {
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

    /// Receives an eager message that fits `buffer` in place from the unexpected queue.
    /// After `None`, a message may still match `pattern`.
    #[inline(always)]
    pub(super) fn receive_in_place(
        &mut self,
        engine: &Engine,
        pattern: Pattern,
        buffer: &Buffer,
    ) -> Option<Status> {
        let mut received = None;
        self.queues.consume_unexpected(
            pattern,
            #[inline(always)]
            |envelope, message| {
                let message = message.view();
                received = message.copy_eager(envelope, buffer).map(|it| (message.from, it));
                received.is_some()
            },
        );
        let (sender, status) = received?;
        engine.refund(sender, status.bytes);
        Some(status)
    }

    /// The failure that may keep a message for `pattern` from ever coming.
    pub(crate) fn failure_for(&self, pattern: Pattern) -> Option<Error> {
        let faults = self.faults.as_ref()?;
        let halt = faults.halt_of(pattern.tag).map(Halt::error);
        let failure = halt.or_else(|| faults.failure_of(pattern.source));
        failure.or_else(|| all_finalized(&faults.finalized, &self.senders, pattern)).cloned()
    }

    /// Fails the receives that only `peer`, or others that have finalized too, could match.
    pub(crate) fn peer_finalized(&mut self, engine: &Engine, peer: Address, error: Error) {
        let Some(rank) = self.senders.rank_of(peer) else { return };
        let finalized = &mut self.faults.get_or_insert_default().finalized;
        if finalized.iter().all(|it| it.0 != rank) {
            finalized.push((rank, error.clone()));
        }
        let cannot_match =
            |pattern, _: &_| all_finalized(finalized, &self.senders, pattern).is_some();
        for receive in self.queues.drain_posted(cannot_match) {
            receive.completer.complete(error.clone());
        }
        notify_all_followers();
        self.retire_if_drained(engine);
    }

    /// [`Self::arrive`] for an eager message that fits the oldest receive. It calls nothing, which
    /// saves a quarter of the instructions. The caller refunds the credit.
    #[inline(always)]
    pub(super) fn match_oldest(
        &mut self,
        envelope: Envelope,
        message: Arrival<'_>,
    ) -> Option<Flow> {
        self.is_healthy().then_some(())?;
        let receive = self.queues.take_oldest_posted(
            envelope,
            #[inline(always)]
            |it| message.copy_eager(envelope, &it.buffer).is_some(),
        )?;
        receive.completer.complete(Status::of(envelope, message.payload.len()));
        Some(if self.queues.posted_len() == 0 { Flow::Pause } else { Flow::Continue })
    }

    /// Matches a message with a posted receive, or else queues it as unexpected.
    #[inline(always)]
    pub(super) fn arrive(
        &mut self,
        engine: &Engine,
        envelope: Envelope,
        message: Arrival<'_>,
    ) -> Flow {
        let mut freed = 0;
        let flow = self.match_arrival(engine, envelope, message, || message.keep(), &mut freed);
        if freed > 0 {
            engine.refund_credit(message.from, freed);
        }
        flow
    }

    /// As [`Self::arrive`], with `keep` to copy the message. The caller returns the `freed` credit.
    ///
    /// It returns [`Flow::Pause`] when no receive is left, since a caller then probably waits to return.
    #[inline(always)]
    pub(super) fn match_arrival(
        &mut self,
        engine: &Engine,
        envelope: Envelope,
        message: Arrival<'_>,
        keep: impl FnOnce() -> Unexpected,
        freed: &mut usize,
    ) -> Flow {
        let Some(receive) = self.queues.take_posted(envelope) else {
            if self.is_healthy() && envelope.tag >= 0 && engine.protocols.counters.get().is_none() {
                self.queues.push_unexpected(envelope, keep());
            } else {
                self.queue_unexpected(engine, envelope, message);
            }
            notify_followers(|| [envelope.tag, Pattern::ANY_TAG].map(|it| probe_key(self.id, it)));
            return Flow::Continue;
        };
        *freed += engine.complete_match_owing(receive, envelope, message);
        if self.queues.posted_len() > 0 {
            return Flow::Continue;
        }
        self.retire_if_drained(engine);
        Flow::Pause
    }

    /// As [`Self::arrive`], for a message that was deferred.
    pub(super) fn replay(&mut self, engine: &Engine, envelope: Envelope, message: &Unexpected) {
        self.arrive(engine, envelope, message.view());
    }

    #[inline(never)]
    fn queue_unexpected(&mut self, engine: &Engine, envelope: Envelope, message: Arrival<'_>) {
        if let Some(halt) = self.faults.as_ref().and_then(|it| it.halt_of(envelope.tag)) {
            return engine.drop_halted(&message.keep(), halt);
        }
        if self.life != Life::Open {
            return engine.discard_unreceived(Some(self), envelope, &message.keep());
        }
        self.queues.push_unexpected(envelope, message.keep());
        engine.record_length(Queue::Unexpected, || self.queues.unexpected_len());
        if let Some((_, (lowest, waker))) = self.wakers.range(envelope.tag..).next()
            && *lowest <= envelope.tag
        {
            waker.wake_by_ref();
        }
    }

    /// Cancels the receive whose slot is at `address`, if it is marked for cancellation.
    pub(crate) fn cancel(&mut self, engine: &Engine, address: usize) {
        let identity = |receive: &Receive| Some(receive.completer.address() as u128);
        let unwanted = |receive: &Receive| receive.completer.is_unwanted();
        if let Some(receive) = self.queues.remove_posted(address as u128, identity, unwanted) {
            receive.completer.complete(Outcome::CANCELLED);
            self.retire_if_drained(engine);
        }
    }

    /// Fails the receives that might wait for ever now that `peer` is gone.
    pub(super) fn peer_failed(&mut self, engine: &Engine, peer: Address, error: &Error) {
        let Some(rank) = self.senders.rank_of(peer) else { return };
        let failed = &mut self.faults.get_or_insert_default().failed;
        debug_assert!(failed.iter().all(|it| it.0 != rank), "a sweep saw {:?} twice", self.id);
        failed.push((rank, error.clone()));
        let faults = self.faults.as_deref();
        let fails = |pattern: Pattern, receive: &Receive| match pattern.source {
            Pattern::ANY_SOURCE => !receive.stalls(engine, pattern, faults),
            source => source == rank,
        };
        for receive in self.queues.drain_posted(fails) {
            receive.completer.complete(error.clone());
        }
        self.mark_stalls();
        notify_all_followers();
        self.retire_if_drained(engine);
    }

    /// Lets wildcard receives go on without the `failed` processes.
    pub(crate) fn acknowledge(&mut self, failed: &[Address]) {
        let ranks = failed.iter().filter_map(|&peer| self.senders.rank_of(peer));
        self.faults.get_or_insert_default().acknowledged = ranks.collect();
        self.mark_stalls();
    }

    fn mark_stalls(&self) {
        let any = Pattern::ANY_SOURCE;
        let stalled = self.faults.as_ref().is_some_and(|it| it.failure_of(any).is_some());
        for (_, receive) in self.queues.posted().filter(|(pattern, _)| pattern.source == any) {
            receive.completer.set_stalled(stalled);
        }
    }

    /// Ends the receives that `halt` covers, and drops such messages, now and later.
    pub(super) fn halt(&mut self, engine: &Engine, halt: Halt) {
        for receive in self.queues.drain_posted(|pattern, _| halt.covers(pattern.tag)) {
            receive.completer.complete(halt.error().clone());
        }
        for message in self.queues.drain_unexpected(|envelope| halt.covers(envelope.tag)) {
            engine.drop_halted(&message, &halt);
        }
        let known = &mut self.faults.get_or_insert_default().halt;
        if !matches!(known, Some(Halt::Everything(_))) {
            *known = Some(halt);
        }
        notify_all_followers();
        self.retire_if_drained(engine);
    }

    /// Closes the context: no more receives will be posted.
    pub(crate) fn close(&mut self, engine: &Engine) {
        self.life = Life::Closing;
        if self.queues.unexpected_len() > 0 {
            for (envelope, message) in self.queues.unexpected() {
                engine.discard_unreceived(Some(self), envelope, message);
            }
            self.queues.drain_unexpected(|_| true);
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

/// What a thread [follows](notify_followers) while it probes for `tag`. Other keys may equal it.
pub(crate) fn probe_key(id: ContextId, tag: i32) -> usize {
    FxBuildHasher.hash_one((id, tag)) as usize
}

/// Why no other process will send for `pattern`, if all that could have `finalized`.
fn all_finalized<'a>(
    finalized: &'a [(u32, Error)],
    senders: &Group,
    pattern: Pattern,
) -> Option<&'a Error> {
    let others = senders.size() as usize - usize::from(senders.rank().is_some());
    let found = match pattern.source {
        Pattern::ANY_SOURCE => finalized.first().filter(|_| finalized.len() == others),
        source => finalized.iter().find(|(rank, _)| *rank == source),
    };
    found.map(|(_, error)| error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_message_skips_the_check_of_its_sender_once_that_may_be_dead() {
        let me = Address { world: 0, rank: 0 };
        let mut context = Context::new(ContextId::from_words([1, 0]), Group::listed(me, &[me]));
        assert!(context.is_healthy());
        let death = Error::new(ErrorClass::ProcFailed, "it has died");
        context.faults.get_or_insert_default().failed.push((0, death));
        assert!(!context.is_healthy());
    }
}
