//! Local and remote completion: counts outstanding RMA operations, and flushes them.

use std::{
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
            fence,
        },
    },
};

use super::{
    Window,
    wire::{Opcode, RequestHeader},
};
use crate::{
    Buffer, Error, Result,
    pt2pt::{RmaOperation, RmaOutcome},
    worker::{Completer, Request, lock, until},
};

/// A new operation waits while its window has this many outstanding, which bounds their memory.
const MAX_OUTSTANDING: u64 = 4096;

pub(super) struct Outstanding {
    by_rank: Box<[Counters]>,
    total: Counters,
    /// The first failure that no call has reported.
    failure: Mutex<Option<Error>>,
    has_failure: AtomicBool,
}

#[derive(Default)]
struct Counters {
    /// The operations that are not locally complete, by the parity of the generation they began in.
    pending: [AtomicU64; 2],
    /// A wait increments it, so that later operations are counted apart from those it waits for. It
    /// does so only after seeing zero in the count that they will join.
    generation: AtomicU64,
    /// The messages without a reply that are ordered before any later message, and how many of
    /// those are known to be complete at the target.
    posted: AtomicU64,
    confirmed: AtomicU64,
    /// Those of `posted` that fell back from RDMA, and so were counted only on completion.
    fallbacks: AtomicU64,
}

fn parity(generation: u64) -> usize {
    generation as usize % 2
}

impl Counters {
    #[inline]
    fn pending(&self) -> u64 {
        // Pairs with the release in `Outstanding::begin`.
        self.pending[0].load(Acquire) + self.pending[1].load(Acquire)
    }

    /// Returns a test of whether the operations outstanding now have completed. They have once each
    /// count has been zero, so other threads' later operations cannot prolong the wait for ever.
    fn completion_test(&self) -> impl FnMut() -> bool {
        let (first, mut was_zero) = (self.generation.load(SeqCst), [false; 2]);
        move || {
            let generation = self.generation.load(SeqCst);
            let is_zero = self.pending.each_ref().map(|count| count.load(SeqCst) == 0);
            was_zero = [was_zero[0] | is_zero[0], was_zero[1] | is_zero[1]];
            // The second and third increments each saw one count at zero since `first`.
            if was_zero == [true; 2] || generation >= first + 3 {
                return true;
            }
            if is_zero[parity(generation + 1)] {
                let _ =
                    self.generation.compare_exchange(generation, generation + 1, SeqCst, SeqCst);
            }
            false
        }
    }

    /// Waits until the operations that are outstanding now are locally complete.
    #[inline]
    async fn wait_local(&self) {
        if self.pending() != 0 {
            let mut have_ended = self.completion_test();
            until(move || have_ended().then_some(())).await;
        }
    }

    /// The count that a flush would confirm, unless it is confirmed already.
    #[inline]
    fn unconfirmed(&self) -> Option<u64> {
        Some(self.posted.load(Acquire)).filter(|&posted| posted > self.confirmed.load(Acquire))
    }
}

impl Outstanding {
    pub(super) fn new(size: usize) -> Self {
        let by_rank = std::iter::repeat_with(Counters::default).take(size).collect();
        let (total, failure, has_failure) = Default::default();
        Self { by_rank, total, failure, has_failure }
    }

    fn both(&self, rank: u32) -> [&Counters; 2] {
        [&self.by_rank[rank as usize], &self.total]
    }

    /// Counts an operation on `rank`, and returns its completion callback. A failure goes to
    /// `completer` if there is one, and otherwise to the next flush. Unless it `may_be_direct`, the
    /// caller must call [`Self::record_posted`] for one that has no reply.
    pub(super) fn begin(
        self: &Arc<Self>,
        rank: u32,
        may_be_direct: bool,
        completer: Option<Completer>,
    ) -> Box<dyn FnOnce(Result<RmaOutcome>) + Send> {
        let parities = self.both(rank).map(|counters| {
            let parity = parity(counters.generation.load(Relaxed));
            counters.pending[parity].fetch_add(1, Relaxed);
            parity
        });
        let outstanding = Arc::clone(self);
        Box::new(move |outcome| {
            if let (Err(error), None) = (&outcome, &completer) {
                lock(&outstanding.failure).get_or_insert_with(|| error.clone());
                outstanding.has_failure.store(true, Release);
            }
            for (counters, parity) in outstanding.both(rank).into_iter().zip(parities) {
                if may_be_direct && matches!(outcome, Ok(RmaOutcome::Posted)) {
                    counters.posted.fetch_add(1, Release);
                    counters.fallbacks.fetch_add(1, Release);
                }
                counters.pending[parity].fetch_sub(1, Release);
            }
            completer.into_iter().for_each(|it| it.complete(outcome.clone().map(drop)));
        })
    }

    /// Counts a message without a reply, once it is queued to `rank`.
    pub(super) fn record_posted(&self, rank: u32) {
        for counters in self.both(rank) {
            counters.posted.fetch_add(1, Release);
        }
    }

    /// Whether `rank` may not have applied a message that was recorded as posted.
    pub(super) fn has_unconfirmed(&self, rank: u32) -> bool {
        self.by_rank[rank as usize].unconfirmed().is_some()
    }

    /// Waits until another operation may begin. Other threads may take every slot that is freed, so
    /// the wait also ends when the operations outstanding now have completed.
    pub(super) async fn throttle(&self) {
        let below_limit = || self.total.pending() < MAX_OUTSTANDING;
        if !below_limit() {
            let mut have_ended = self.total.completion_test();
            until(move || (below_limit() || have_ended()).then_some(())).await;
        }
    }

    #[inline]
    fn take_failure(&self) -> Result<()> {
        if !self.has_failure.load(Acquire) {
            return Ok(());
        }
        let mut failure = lock(&self.failure);
        self.has_failure.store(false, Relaxed);
        failure.take().map_or(Ok(()), Err)
    }

    /// The counters of one rank, or of all.
    #[inline]
    fn counters(&self, rank: Option<u32>) -> &Counters {
        rank.map_or(&self.total, |rank| &self.by_rank[rank as usize])
    }
}

impl Window {
    /// Sends `rank` a request that has no data. The result completes with the reply.
    pub(super) fn send_request(&self, rank: u32, header: RequestHeader) -> Request {
        let (request, completer) = Request::pending();
        let message = self.message(header, &[], &[], Buffer::EMPTY, Some(Buffer::EMPTY));
        let message = Some(message.expect("a header alone needs no allocation"));
        let then = Box::new(|outcome: Result<_>| completer.complete(outcome.map(drop)));
        let peer = self.members[rank as usize].address;
        self.engine().start_rma_operation(peer, RmaOperation { direct: None, message, then });
        request
    }

    /// Waits for local completion of the operations so far, in any kind of epoch.
    pub(crate) async fn wait_for_buffers(&self) {
        self.outstanding.total.wait_local().await;
    }

    /// Waits for local completion of the operations on `rank`, or on all ranks.
    #[inline]
    pub(super) async fn complete_locally(&self, rank: Option<u32>) -> Result<()> {
        let _timer = self.time_answers();
        self.outstanding.counters(rank).wait_local().await;
        self.outstanding.take_failure()
    }

    /// Waits for remote completion of the operations on `rank`, or on all ranks.
    #[inline]
    pub(super) async fn complete(&self, rank: Option<u32>) -> Result<()> {
        let (counters, _timer) = (self.outstanding.counters(rank), self.time_answers());
        let fallbacks = counters.fallbacks.load(Acquire);
        // Sending the flush before waiting puts it ahead of what other threads issue meanwhile.
        let confirmation = counters.unconfirmed().map(|posted| self.confirm(rank, posted));
        let mut result = self.complete_locally(rank).await;
        if let Some(confirmation) = confirmation {
            result = result.and(confirmation.await);
        }
        if counters.fallbacks.load(Acquire) != fallbacks
            && let Some(posted) = counters.unconfirmed()
        {
            result = result.and(self.confirm(rank, posted).await);
        }
        fence(SeqCst);
        result
    }

    /// Times a wait until the result is dropped, if it may be for a target that was not in MPI.
    #[inline]
    fn time_answers(&self) -> Option<impl Sized> {
        self.memory.control.update_attention(self.engine());
        let record = |began| self.attention.record_wait(self.engine().now() - began);
        self.attention.take_sent().then(|| scopeguard::guard(self.engine().now(), record))
    }

    /// Whether [`Self::complete`] has nothing to wait for.
    #[inline]
    pub(super) fn is_complete(&self, rank: Option<u32>) -> bool {
        let counters = self.outstanding.counters(rank);
        counters.pending() == 0 && counters.unconfirmed().is_none()
    }

    /// Whether the operations on `rank` are complete, and no failure waits to be reported.
    #[inline]
    pub(super) fn has_succeeded(&self, rank: u32) -> bool {
        self.is_complete(Some(rank)) && !self.outstanding.has_failure.load(Acquire)
    }

    /// Sends a flush to `rank`, or to all ranks, at once. Its reply confirms `posted` operations.
    #[inline(never)]
    fn confirm(
        &self,
        rank: Option<u32>,
        posted: u64,
    ) -> Pin<Box<impl Future<Output = Result<()>>>> {
        let flush = |rank| {
            let counters = self.outstanding.counters(Some(rank));
            let posted = counters.unconfirmed()?;
            Some((counters, posted, self.send_request(rank, RequestHeader::new(Opcode::Flush))))
        };
        let ranks = rank.map_or(0..self.comm.size(), |rank| rank..rank + 1);
        let flushes: Vec<_> = ranks.filter_map(flush).collect();
        Box::pin(async move {
            let mut result = Ok(());
            for (counters, posted, reply) in flushes {
                result = result.and(reply.await.map(drop));
                counters.confirmed.fetch_max(posted, Release);
            }
            self.outstanding.counters(rank).confirmed.fetch_max(posted, Release);
            result
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::VecDeque,
        pin::pin,
        task::{Context, Waker},
    };

    use super::*;

    /// How many operations complete before `wait` does, while a new one replaces each. With
    /// `rival`, another thread flushes repeatedly.
    fn ended_before(pending: u64, rival: bool, wait: impl AsyncFnOnce(&Outstanding)) -> u64 {
        let outstanding = Arc::new(Outstanding::new(1));
        let mut operations: VecDeque<_> =
            (0..pending).map(|_| outstanding.begin(0, true, None)).collect();
        let (mut wait, mut flush) = (pin!(wait(&outstanding)), outstanding.total.completion_test());
        for ended in 0..10 * pending {
            if wait.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
                return ended;
            }
            operations.pop_front().unwrap()(Ok(RmaOutcome::Done));
            operations.push_back(outstanding.begin(0, true, None));
            while rival && flush() {
                flush = outstanding.total.completion_test();
            }
        }
        panic!("the wait does not end");
    }

    #[test]
    fn a_flush_waits_for_the_operations_before_it_and_not_for_those_after() {
        for rank in [Some(0), None] {
            assert_eq!(
                ended_before(50, false, async |it| it.counters(rank).wait_local().await),
                50
            );
        }
    }

    #[test]
    fn a_flush_ends_while_another_thread_flushes_too() {
        let ended = ended_before(50, true, async |it| it.total.wait_local().await);
        assert!((50..=150).contains(&ended), "{ended}");
    }

    #[test]
    fn an_access_proceeds_although_others_keep_the_window_full() {
        assert_eq!(ended_before(MAX_OUTSTANDING, false, Outstanding::throttle), MAX_OUTSTANDING);
    }
}
