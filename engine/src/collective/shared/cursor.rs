//! One collective's use of a shared segment: beginning steps, publishing and waiting.

use std::sync::atomic::Ordering::{Relaxed, Release};

use twill_profile::record;

use super::{
    pool::{SegmentSlot, sets_up_at_once},
    ring::{Flag, Header, INLINE, Ring},
    segment::Segment,
    wake::{self, WakeRequest},
};
use crate::{
    Result,
    collective::{memory::Span, subteam::Subteam},
    group::Address,
    worker::until,
};

/// A wait begins with about one exchange's worth of polls that skip the transports.
const SPINS: usize = 48;
/// Longer data streams well without being fetched ahead.
const MAX_PREFETCH: usize = 8 << 10;
/// After this many polls a wait checks for the loss of its rank, even if its caller never sleeps.
const POLLS_BEFORE_WAKE_REQUEST: u32 = 1 << 16;
const LENGTH_BITS: u32 = 40;

/// Its futures borrow it, since copying it into each would cost more than a short step does.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub team: Subteam<'a>,
    segment: &'a Segment,
    ring: &'a Ring,
    /// The length of the vector, or of what the table chose by.
    bytes: usize,
    /// Must be in every rank's headers: the call, above [`LENGTH_BITS`] of its lengths. Ranks that
    /// differ in it take no further step together, and none reads another call's data.
    signature: u64,
}

impl<'a> Cursor<'a> {
    /// Whether the team has a segment or is to set one up now, in a collective of `bytes` that
    /// `is_shared` or only takes a first step there.
    #[inline(always)]
    pub fn is_available(team: Subteam<'a>, bytes: usize, is_shared: bool) -> bool {
        let slot = team.call.slot_if_any(team.subgroup.id);
        team.call.turn.is_some_and(|turn| {
            slot.is_some_and(|slot| slot.segment.get().is_some())
                || SegmentSlot::is_due(slot, turn, is_shared && sets_up_at_once(bytes))
        })
    }

    /// A cursor on the segment that [is available](Self::is_available), unless its setup fails.
    #[inline(always)]
    pub async fn take(team: Subteam<'a>, bytes: usize) -> Option<Self> {
        let (slot, turn) = (team.call.slot(team.subgroup.id), team.call.turn?);
        if slot.segment.get().is_none() {
            Box::pin(slot.set_up(team, turn)).await;
        }
        let cursor = Self::if_attached(team, bytes)?;
        // On an inner level, ranks of different patterns share one step and would diverge later.
        let pattern = team.call.pattern().filter(|_| team.subgroup.id != 0).unwrap_or(0);
        Some(Self { signature: cursor.signature ^ u64::from(pattern) << LENGTH_BITS, ..cursor })
    }

    /// As [`Self::take`], if the team has its segment already.
    #[inline(always)]
    pub fn if_attached(team: Subteam<'a>, bytes: usize) -> Option<Self> {
        let segment = team.call.slot_if_any(team.subgroup.id)?.segment.get()?;
        let lengths = team.call.lengths().wrapping_add(bytes as u64) % (1 << LENGTH_BITS);
        let signature = u64::from(team.call.id.tags.bits()) << LENGTH_BITS | lengths;
        Some(Self { team, segment, ring: &segment.ring, bytes, signature })
    }

    /// For a collective in which every rank reads every other in each step.
    #[inline(always)]
    pub fn in_lockstep(self) -> Self {
        Self { ring: self.segment.bounce.as_ref().unwrap_or(self.ring), ..self }
    }

    /// The most data that a rank publishes in one step.
    #[inline(always)]
    pub fn chunk(self) -> usize {
        self.ring.chunk()
    }

    /// The other ranks, starting after this one.
    #[inline(always)]
    pub fn others(self) -> impl Iterator<Item = usize> {
        (1..self.team.size()).map(move |distance| self.team.after(distance))
    }

    /// Begins the next step, and returns its number and the buffer for this rank's `len` bytes.
    #[inline(always)]
    pub async fn begin(&self, len: usize) -> (u64, Span) {
        let (step, needed) = self.ring.next_step(len);
        if let Some(needed) = needed {
            self.wait_for_space(needed, step - 1).await;
        }
        if self.team.call.has_failed() {
            // It may have given up waiting for a rank that is still using that buffer.
            return (step, Span::absent(len));
        }
        (step, self.data(self.team.rank(), step, len))
    }

    /// A whole step for a blocking caller: publishes `own`, and waits for as much from all others.
    ///
    /// A short collective takes less time than building and polling its future, so this makes
    /// one only if something has to be waited for.
    ///
    /// # Safety
    /// `own` is not absent, and is no part of a segment.
    #[inline(always)]
    pub unsafe fn exchange_blocking(self, own: Span) -> u64 {
        let (call, len) = (self.team.call, own.len());
        let (step, needed) = self.ring.next_step(len);
        if let Some(needed) = needed {
            call.drive_cold(move || async move { self.wait_for_space(needed, step - 1).await });
            if self.team.call.has_failed() {
                return step;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.data(self.team.rank(), step, len).fill_from(own) };
        let flag = Flag::new(step, len, true, false);
        if self.store_flag(step, flag) {
            call.drive_cold(move || async move { self.wake_waiters().await });
        }
        self.prefetch_next(step, len);
        for rank in self.others() {
            let header = self.ring.header(rank, step);
            if self.spin(header, step, len) != Some(flag)
                || header.signature.load(Relaxed) != self.signature
            {
                call.drive_cold(move || async move { self.read_all(step, len).await });
                break;
            }
            self.prefetch_bounce(rank, step, len);
        }
        self.all_published(step);
        step
    }

    /// Waits until all have published `needed`. If they are near `latest`, that saves the next checks.
    async fn wait_for_space(&self, needed: u64, latest: u64) {
        let recent = needed.max(latest - 1);
        if self.others().all(|rank| self.poll_flag(rank, recent, 0).is_some()) {
            return self.all_published(recent);
        }
        for rank in self.others() {
            self.wait(rank, needed, 0).await;
        }
        self.all_published(needed);
    }

    /// Records that every rank was seen to have published `step`.
    #[inline(always)]
    pub fn all_published(self, step: u64) {
        self.ring.common_step.set(step);
    }

    /// Publishes the first `bytes` of this step's data, which may be the `whole`. Returns false if
    /// the call has failed.
    #[inline(always)]
    pub async fn publish(&self, step: u64, bytes: usize, whole: bool) -> bool {
        let failed = self.team.call.has_failed();
        if failed && self.team.call.is_abandoned() {
            return false;
        }
        if self.store_flag(step, Flag::new(step, bytes, whole, failed)) {
            self.wake_waiters().await;
        }
        self.team.call.engine().record_step();
        !failed
    }

    /// Returns whether a rank may be asleep.
    #[inline(always)]
    fn store_flag(self, step: u64, flag: Flag) -> bool {
        let Header { flag: word, signature } = self.ring.header(self.team.rank(), step);
        signature.store(self.signature, Relaxed);
        // Pairs with the acquire in `Flag::reached`.
        word.store(flag.0, Release);
        !self.segment.waiters().are_none_and_unfenced()
            && wake::has_waiters(self.team, self.segment)
    }

    async fn wake_waiters(&self) {
        for wake_up in wake::wake_all(self.team, self.segment) {
            // A rank that is lost is reported by the next wait for it.
            let _ = wake_up.await;
        }
    }

    /// Prefetches the buffer of the next step in a ring, guessing that it will hold `len` bytes as this
    /// one does. Publishing then costs one trip between cores and not two.
    #[inline(always)]
    pub fn prefetch_next(self, step: u64, len: usize) {
        if !self.ring.swaps() {
            self.prefetch(self.team.rank(), step + 1, len);
        }
    }

    /// Fetches the peer's bounce buffer for writing, since this rank's next step uses it.
    #[inline(always)]
    fn prefetch_bounce(self, rank: usize, step: u64, len: usize) {
        if self.ring.swaps() {
            self.prefetch(rank, step, len);
        }
    }

    #[inline(always)]
    fn prefetch(self, rank: usize, step: u64, len: usize) {
        self.data(rank, step, 1).prefetch_for_write();
        if len > INLINE && len <= MAX_PREFETCH {
            self.data(rank, step, len).prefetch_for_write();
        }
    }

    /// Waits for the first `bytes` of the `len` that `rank` has in `step`, and returns all `len`.
    #[inline(always)]
    pub async fn read(&self, rank: usize, step: u64, bytes: usize, len: usize) -> Span {
        let flag = self.wait(rank, step, bytes).await;
        if self.accepts(rank, step, flag)
            && flag.whole_len().is_some_and(|published| published != len)
        {
            self.team.call.mismatch(self.team.subgroup.global(rank), flag.whole_len(), len);
        }
        self.prefetch_bounce(rank, step, len);
        if self.team.call.has_failed() { Span::absent(len) } else { self.data(rank, step, len) }
    }

    /// Whether the header of `rank`, which has `flag`, is valid and agrees with this rank's. If not,
    /// the call fails.
    #[inline(always)]
    fn accepts(&self, rank: usize, step: u64, flag: Flag) -> bool {
        let theirs = self.ring.header(rank, step).signature.load(Relaxed);
        let is_good = !flag.has_failed() && theirs == self.signature;
        if !is_good {
            self.reject(rank, flag, theirs);
        }
        is_good
    }

    #[cold]
    fn reject(&self, rank: usize, flag: Flag, theirs: u64) {
        let (call, rank) = (self.team.call, self.team.subgroup.global(rank));
        match i32::try_from(theirs.wrapping_sub(self.signature) as i64) {
            _ if flag.has_failed() => call.mismatch(rank, None, self.bytes),
            _ if (theirs ^ self.signature) >> LENGTH_BITS != 0 => call.halt_for_lengths_of(rank),
            Ok(more) => {
                call.mismatch(rank, self.bytes.checked_add_signed(more as isize), self.bytes)
            }
            Err(_) => call.other_lengths(rank),
        }
    }

    /// Whether a collective continues after its first `step`. `published` is from [`Self::publish`].
    ///
    /// Ranks with different lengths would take different numbers of steps, so all stop there. Those
    /// that have more to do read the same headers, and so decide alike.
    pub async fn all_agree(&self, step: u64, published: bool) -> bool {
        let mut agreed = published;
        for rank in self.others() {
            agreed &= self.accepts(rank, step, self.wait(rank, step, Flag::ALL).await);
        }
        self.all_published(step);
        agreed
    }

    /// Waits until every other rank has published `len` bytes in `step`.
    #[inline(always)]
    pub async fn read_all(&self, step: u64, len: usize) {
        for rank in self.others() {
            self.read(rank, step, len, len).await;
        }
        self.all_published(step);
    }

    #[inline(always)]
    pub fn data(self, rank: usize, step: u64, len: usize) -> Span {
        self.ring.data(rank, step, len)
    }

    #[inline(always)]
    fn poll_flag(self, rank: usize, step: u64, bytes: usize) -> Option<Flag> {
        Flag::reached(&self.ring.header(rank, step).flag, step, bytes)
    }

    /// Polls briefly, unless the core is contended.
    #[inline(always)]
    fn spin(self, header: &Header, step: u64, bytes: usize) -> Option<Flag> {
        let engine = self.team.call.engine();
        let polls = if engine.is_core_contended() || engine.may_sleep() { 1 } else { SPINS };
        for _ in 0..polls {
            if let Some(flag) = Flag::reached(&header.flag, step, bytes) {
                return Some(flag);
            }
            // Each poll takes the line from a rank that is about to write it.
            std::hint::spin_loop();
        }
        None
    }

    /// A rank that is lost counts as having published a failure. Shared memory has no waker, so this
    /// is polled in every round, but only by the one call whose turn it is.
    #[inline(always)]
    fn wait(&self, rank: usize, step: u64, bytes: usize) -> impl Future<Output = Flag> {
        let (mut polls, mut request) = (0u32, None);
        until(move || {
            let poll_flag = || self.poll_flag(rank, step, bytes);
            let engine = self.team.call.engine();
            polls = polls.saturating_add(1);
            let spin = || self.spin(self.ring.header(rank, step), step, bytes);
            if let Some(flag) = if polls == 1 { spin() } else { poll_flag() } {
                if polls > 1 && record::is_on() {
                    self.record_end_of_wait(rank);
                }
                return Some(flag);
            }
            if polls < POLLS_BEFORE_WAKE_REQUEST
                && !engine.may_sleep()
                && !self.team.call.has_failed()
            {
                return None;
            }
            let lost = self.request_wake_up(&mut request, rank).err();
            poll_flag().or_else(|| {
                self.team.call.fail(lost?);
                Some(Flag::new(step, 0, true, true))
            })
        })
    }

    #[cold]
    fn record_end_of_wait(&self, rank: usize) {
        let peer = self.team.call.team.group.address(self.team.subgroup.global(rank));
        record::waits::heard_from(peer.and_then(Address::own_rank));
        record::waits::busy();
    }

    #[cold]
    fn request_wake_up(
        &self,
        request: &mut Option<Box<WakeRequest<'a>>>,
        rank: usize,
    ) -> Result<()> {
        if let Some(outcome) = request.as_ref().and_then(|request| request.outcome()) {
            outcome?;
            *request = None;
        }
        let request = request
            .get_or_insert_with(|| Box::new(WakeRequest::new(self.team, self.segment, rank)));
        request.outcome().unwrap_or(Ok(()))
    }
}
