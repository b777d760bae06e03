//! What an algorithm works with: some ranks, and messages between them.
//!
//! An error does not end an algorithm. The call records it and continues, so that no partner is
//! left waiting and no buffer is released while a message still refers to it. Whatever the call
//! sends from then on is empty, which passes the failure on to every rank that expects data from
//! it.

use std::{
    future::poll_fn,
    sync::atomic::Ordering::Relaxed,
    task::{Context, Poll, ready},
};

use super::{
    call::Call,
    layout::Subgroup,
    memory::{self, Direction, Span},
    select::{Algorithm, Case, Kind},
    tag::Content,
};
use crate::{
    Buffer, Error, ErrorClass,
    op::Reduction,
    worker::{Outcome, Request},
};

/// The ranks of one subgroup, in one call of a collective.
#[derive(Clone, Copy)]
pub struct Subteam<'a> {
    pub(super) call: &'a Call<'a>,
    pub(super) subgroup: &'a Subgroup,
    pub(super) content: Content,
}

/// A send or receive in flight.
#[must_use]
pub(super) struct Transfer {
    request: Request,
    /// Its rank in the team.
    peer: u32,
    /// The fewest bytes that a receive must get.
    least: usize,
}

impl Transfer {
    /// If it has ended with an error or too few bytes, `call` fails.
    #[inline(always)]
    fn poll(&self, call: &Call<'_>, context: &Context<'_>) -> Poll<()> {
        let Some(outcome) = self.request.outcome() else {
            self.request.register(context.waker());
            return Poll::Pending;
        };
        if outcome.error.is_some() || outcome.status.bytes < self.least {
            self.fail(call, outcome);
        }
        Poll::Ready(())
    }

    #[cold]
    fn fail(&self, call: &Call<'_>, Outcome { status, error }: &Outcome) {
        match error {
            Some(error) => call.fail(error.clone()),
            None => call.mismatch(self.peer, Some(status.bytes).filter(|&it| it != 0), self.least),
        }
    }
}

impl<'a> Subteam<'a> {
    #[inline(always)]
    pub(super) fn new(call: &'a Call<'a>, subgroup: &'a Subgroup) -> Self {
        Self { call, subgroup, content: Content::Whole }
    }

    /// The same ranks, for messages of `content`.
    #[inline(always)]
    pub(super) fn sending(self, content: Content) -> Self {
        Self { content, ..self }
    }

    #[inline(always)]
    pub(super) fn rank(self) -> usize {
        self.subgroup.rank
    }

    #[inline(always)]
    pub(super) fn size(self) -> usize {
        self.subgroup.size
    }

    /// The rank `distance` further round the ring. The distance is at most the size.
    #[inline(always)]
    pub(super) fn after(self, distance: usize) -> usize {
        let rank = self.rank() + distance;
        if rank >= self.size() { rank - self.size() } else { rank }
    }

    #[inline(always)]
    pub(super) fn before(self, distance: usize) -> usize {
        self.after(self.size() - distance)
    }

    #[inline(always)]
    pub(super) fn choose(
        self,
        kind: Kind,
        bytes: usize,
        commutes: bool,
        may_share: bool,
    ) -> Algorithm {
        let may_share = may_share && self.call.turn.is_some();
        let case = Case { subgroup: self.subgroup, bytes, commutes, may_share };
        self.subgroup.tuning.choose(kind, case).algorithm
    }

    /// Counts and logs the choice of `algorithm`, if either is on, and returns it.
    #[inline(always)]
    pub(super) fn record_run(self, kind: Kind, algorithm: Algorithm) -> Algorithm {
        #[cold]
        fn record(call: &Call<'_>, subgroup: &Subgroup, kind: Kind, algorithm: Algorithm) {
            let (context, number, ranks) = (call.team.id, call.id.number, subgroup.size);
            tracing::trace!(?context, number, ranks, %kind, %algorithm, "chose an algorithm");
            let runs = &call.resources().runs[kind as usize][algorithm as usize];
            // An atomic addition would wait for the step's stores.
            match call.engine().is_concurrent() {
                true => _ = runs.fetch_add(1, Relaxed),
                false => runs.store(runs.load(Relaxed) + 1, Relaxed),
            }
        }

        if self.subgroup.tuning.logs_runs || self.call.engine().protocols.counters.get().is_some() {
            record(self.call, self.subgroup, kind, algorithm);
        }
        algorithm
    }

    #[inline]
    pub(super) fn start(self, direction: Direction, rank: usize, buffer: Buffer) -> Transfer {
        let (call, peer, len) = (self.call, self.subgroup.global(rank), buffer.len());
        let (request, least) = match direction {
            Direction::In => (call.receive(peer, call.tag(self.content), buffer), len),
            Direction::Out if call.has_failed() && call.is_abandoned() => (Request::succeeded(), 0),
            Direction::Out if call.has_failed() => {
                (call.send(peer, self.content, Buffer::EMPTY), 0)
            }
            Direction::Out => (call.send(peer, self.content, buffer), 0),
        };
        Transfer { request, peer, least }
    }

    /// Whether its blocks go straight to their final places, and are neither forwarded nor reduced.
    #[inline(always)]
    pub(super) fn is_direct(self) -> bool {
        self.content == Content::Whole && self.subgroup.id == 0
    }

    /// As [`Self::start`], but a direct block may be shorter than its place, as in other libraries.
    #[inline]
    pub(super) fn start_block(self, direction: Direction, rank: usize, buffer: Buffer) -> Transfer {
        let mut transfer = self.start(direction, rank, buffer);
        if self.is_direct() {
            transfer.least = transfer.least.min(1);
        }
        transfer
    }

    /// An exchange of no data, in which a failure is passed on as one byte too many.
    pub(super) async fn signal(self, to: usize, from: usize) {
        static FAILED: [u8; 1] = [0];
        let (call, peer) = (self.call, self.subgroup.global(to));
        let request = if call.has_failed() && call.is_abandoned() {
            Request::succeeded()
        } else {
            // SAFETY: the byte is static, and a send only reads it.
            let data = unsafe { Buffer::contiguous(FAILED.as_ptr(), call.has_failed().into()) };
            call.send(peer, self.content, data)
        };
        let receive = self.start(Direction::In, from, Buffer::EMPTY);
        self.finish(Transfer { request, peer, least: 0 }).await;
        self.finish(receive).await;
    }

    #[inline]
    pub(super) fn finish(self, transfer: Transfer) -> impl Future<Output = ()> {
        let call = self.call;
        poll_fn(move |context| transfer.poll(call, context))
    }

    #[inline]
    pub(super) fn transfer(
        self,
        direction: Direction,
        rank: usize,
        buffer: Buffer,
    ) -> impl Future<Output = ()> {
        self.finish(self.start(direction, rank, buffer))
    }

    #[inline]
    pub(super) fn send(self, to: usize, buffer: Buffer) -> impl Future<Output = ()> {
        self.transfer(Direction::Out, to, buffer)
    }

    #[inline]
    pub(super) fn receive(self, from: usize, buffer: Buffer) -> impl Future<Output = ()> {
        self.transfer(Direction::In, from, buffer)
    }

    /// The send goes first, since the partner waits for it, and nothing arrives before progress.
    #[inline]
    pub(super) fn exchange(
        self,
        to: usize,
        out: Buffer,
        from: usize,
        into: Buffer,
    ) -> impl Future<Output = ()> {
        let (send, receive) =
            (self.start(Direction::Out, to, out), self.start(Direction::In, from, into));
        let call = self.call;
        poll_fn(move |context| {
            ready!(send.poll(call, context));
            receive.poll(call, context)
        })
    }

    /// Delivers this rank's block to itself, with the rule for lengths of [`Self::start_block`].
    pub(super) fn copy(self, target: &Buffer, source: &Buffer) {
        if source.len() > target.len() || source.len() < target.len() && !self.is_direct() {
            self.own_block_mismatch(source.len(), target.len());
        }
        memory::copy(target, source);
    }

    #[cold]
    fn own_block_mismatch(self, sent: usize, place: usize) {
        let class = if sent > place { ErrorClass::Truncate } else { ErrorClass::Count };
        let message = format!(
            "this rank's own block has {sent} bytes, but its place has {place}; the counts must match"
        );
        self.call.fail(Error::new(class, message));
    }

    /// Fails the call unless `digest`, which came from `rank`, is that of its own lengths.
    pub(super) fn compare_lengths(self, rank: usize, digest: Span) {
        let mut theirs = [0; size_of::<u64>()];
        digest.get(&mut theirs);
        if u64::from_le_bytes(theirs) != self.call.lengths() {
            self.call.other_lengths(self.subgroup.global(rank));
        }
    }

    /// Sets `out` to `left op right`. After a failure the operands may be anything, which a user's
    /// operation must not see.
    #[inline(always)]
    pub(super) fn combine(self, reduction: &Reduction, out: Span, left: Span, right: Span) {
        if !self.call.has_failed()
            && let Err(error) = out.combine(reduction, left, right)
        {
            self.call.fail(error);
        }
    }
}

/// Concurrent transfers, a bounded number at a time.
pub(super) struct Batch<'a> {
    team: Subteam<'a>,
    in_flight: [Option<Transfer>; Batch::MAX_IN_FLIGHT],
    added: usize,
}

impl<'a> Batch<'a> {
    const MAX_IN_FLIGHT: usize = 16;

    pub fn new(team: Subteam<'a>) -> Self {
        Self { team, in_flight: [const { None }; Self::MAX_IN_FLIGHT], added: 0 }
    }

    pub fn add(
        &mut self,
        direction: Direction,
        rank: usize,
        buffer: Buffer,
    ) -> impl Future<Output = ()> + use<'a> {
        self.push(self.team.start(direction, rank, buffer))
    }

    /// As [`Self::add`], by [`Subteam::start_block`].
    pub fn add_block(
        &mut self,
        direction: Direction,
        rank: usize,
        buffer: Buffer,
    ) -> impl Future<Output = ()> + use<'a> {
        self.push(self.team.start_block(direction, rank, buffer))
    }

    /// The future waits for the oldest transfer, if the limit was reached.
    fn push(&mut self, transfer: Transfer) -> impl Future<Output = ()> + use<'a> {
        let team = self.team;
        let oldest = self.in_flight[self.added % Self::MAX_IN_FLIGHT].replace(transfer);
        self.added += 1;
        async move {
            if let Some(oldest) = oldest {
                team.finish(oldest).await;
            }
        }
    }

    pub async fn finish(&mut self) {
        for index in 0..std::mem::take(&mut self.added).min(Self::MAX_IN_FLIGHT) {
            if let Some(transfer) = self.in_flight[index].take() {
                self.team.finish(transfer).await;
            }
        }
    }
}
