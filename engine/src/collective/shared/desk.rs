//! One collective's use of a board: taking steps, posting and waiting.

use std::sync::atomic::{
    Ordering::{Relaxed, Release, SeqCst},
    compiler_fence, fence,
};

use super::{
    board::Board,
    pool::Seat,
    sleeper::{self, Sleeper},
    track::{INLINE, Mark, Track},
};
use crate::{
    Result,
    collective::{memory::Span, team::Team},
    runtime::until,
};

/// A wait begins with about one exchange's worth of looks that leave the transports alone.
const QUICK_LOOKS: usize = 48;
/// Longer data streams well without being fetched ahead.
const MOST_AHEAD: usize = 8 << 10;
/// After this many polls a wait watches for the loss of its rank, even if its caller never sleeps.
const PATIENCE: u32 = 1 << 16;

#[derive(Clone, Copy)]
pub struct Desk<'a> {
    pub team: Team<'a>,
    board: &'a Board,
    track: &'a Track,
}

impl<'a> Desk<'a> {
    /// The team's board, if it has one or gets one now, for a collective of `bytes`.
    #[inline(always)]
    pub async fn take(team: Team<'a>, bytes: usize) -> Option<Self> {
        let seat = Self::seat(team, bytes)?;
        if seat.board.get().is_none() && seat.is_due(bytes) {
            Box::pin(seat.ask(team)).await;
        }
        Self::if_seated(team, bytes)
    }

    /// As [`Self::take`], if the team has its board already.
    #[inline(always)]
    pub fn if_seated(team: Team<'a>, bytes: usize) -> Option<Self> {
        let board = Self::seat(team, bytes)?.board.get()?;
        Some(Self { team, board, track: &board.ring })
    }

    #[inline(always)]
    fn seat(team: Team<'a>, bytes: usize) -> Option<&'a Seat> {
        // Many communicators serve one short collective, and never need a seat.
        (!team.call.is_first() || bytes > INLINE).then(|| team.call.seat(team.tier.id))
    }

    /// For a collective in which every rank reads every other in each step.
    #[inline(always)]
    pub fn in_lockstep(self) -> Self {
        Self { track: self.board.trays.as_ref().unwrap_or(self.track), ..self }
    }

    /// The most data that a rank posts in one step.
    #[inline(always)]
    pub fn chunk(self) -> usize {
        self.track.chunk()
    }

    /// The other ranks, starting after this one.
    #[inline(always)]
    pub fn others(self) -> impl Iterator<Item = usize> {
        (1..self.team.size()).map(move |distance| self.team.after(distance))
    }

    /// Begins the next step, and gives its number and the place for this rank's `len` bytes.
    #[inline(always)]
    pub async fn begin(self, len: usize) -> (u64, Span) {
        let (step, needed) = self.track.next_step(len);
        if let Some(needed) = needed {
            self.catch_up(needed, step - 1).await;
        }
        if self.team.call.has_failed() {
            // It may have given up waiting for a rank that is still using that place.
            return (step, self.board.waste(len));
        }
        (step, self.data(self.team.rank(), step, len))
    }

    /// A whole step for a blocking caller: posts `own`, and waits for as much from every other rank.
    ///
    /// A short collective takes less time than building and polling its future, so this makes
    /// one only if something has to be waited for.
    #[inline(always)]
    pub fn exchange_now(self, own: Span) -> u64 {
        let (comm, len) = (self.team.call.comm, own.len());
        let (step, needed) = self.track.next_step(len);
        if let Some(needed) = needed {
            comm.drive_seldom(self.team.call, move || self.catch_up(needed, step - 1));
            if self.team.call.has_failed() {
                return step;
            }
        }
        self.data(self.team.rank(), step, len).fill_from(own);
        let mark = Mark::new(step, len, true, false);
        if self.publish(step, mark) {
            comm.drive_seldom(self.team.call, move || self.wake_sleepers());
        }
        self.look_ahead(step, len);
        for rank in self.others() {
            if self.glance(rank, step, len) != Some(mark) {
                comm.drive_seldom(self.team.call, move || self.read_all(step, len));
                break;
            }
            self.claim(rank, step, len);
        }
        self.all_posted(step);
        step
    }

    /// Waits until all have posted `needed`. If they are near `latest`, that saves looking again soon.
    async fn catch_up(self, needed: u64, latest: u64) {
        let hoped = needed.max(latest - 1);
        if self.others().all(|rank| self.look(rank, hoped, 0).is_some()) {
            return self.all_posted(hoped);
        }
        for rank in self.others() {
            self.wait(rank, needed, 0).await;
        }
        self.all_posted(needed);
    }

    /// Notes that every rank was seen to have posted `step`.
    #[inline(always)]
    pub fn all_posted(self, step: u64) {
        self.track.common_step.set(step);
    }

    /// Posts that the first `bytes` of this step's data are there, and whether that is the `whole`.
    #[inline(always)]
    pub async fn post(self, step: u64, bytes: usize, whole: bool) {
        let failed = self.team.call.has_failed();
        if failed && self.team.call.is_abandoned() {
            return;
        }
        if self.publish(step, Mark::new(step, bytes, whole, failed)) {
            self.wake_sleepers().await;
        }
        self.team.call.engine().note_step();
    }

    /// Says whether a rank may be asleep.
    #[inline(always)]
    fn publish(self, step: u64, mark: Mark) -> bool {
        // Pairs with the acquire in `Mark::reached`.
        self.track.mark(self.team.rank(), step).store(mark.0, Release);
        // Pairs with the fence in `Sleeper::new`: it sees the mark, or we see it.
        if self.board.fenced {
            fence(SeqCst)
        } else {
            compiler_fence(SeqCst)
        }
        self.board.sleepers().load(Relaxed) != 0
    }

    async fn wake_sleepers(self) {
        for wake_up in sleeper::wake_all(self.team, self.board) {
            // A rank that is lost is reported by the next wait for it.
            let _ = wake_up.await;
        }
    }

    /// Readies the place of the next step in a ring, guessing that it will hold `len` bytes as this
    /// one does. Posting then costs one trip between cores and not two.
    #[inline(always)]
    pub fn look_ahead(self, step: u64, len: usize) {
        if !self.track.trades() {
            self.prefetch(self.team.rank(), step + 1, len);
        }
    }

    /// Fetches a tray for writing, since this rank's next post goes there.
    #[inline(always)]
    fn claim(self, rank: usize, step: u64, len: usize) {
        if self.track.trades() {
            self.prefetch(rank, step, len);
        }
    }

    #[inline(always)]
    fn prefetch(self, rank: usize, step: u64, len: usize) {
        self.data(rank, step, 1).prefetch_for_write();
        if len > INLINE && len <= MOST_AHEAD {
            self.data(rank, step, len).prefetch_for_write();
        }
    }

    /// Waits for the first `bytes` of the `len` that `rank` posts in `step`, and gives all `len`.
    #[inline(always)]
    pub async fn read(self, rank: usize, step: u64, bytes: usize, len: usize) -> Span {
        let mark = self.wait(rank, step, bytes).await;
        if mark.has_failed() || mark.whole_len().is_some_and(|posted| posted != len) {
            let posted = mark.whole_len().filter(|_| !mark.has_failed());
            self.team.call.mismatch(self.team.tier.global(rank), posted, len);
        }
        self.claim(rank, step, len);
        self.data(rank, step, len)
    }

    /// Waits until every other rank has posted `len` bytes in `step`.
    #[inline(always)]
    pub async fn read_all(self, step: u64, len: usize) {
        for rank in self.others() {
            self.read(rank, step, len, len).await;
        }
        self.all_posted(step);
    }

    #[inline(always)]
    pub fn data(self, rank: usize, step: u64, len: usize) -> Span {
        self.track.data(rank, step, len)
    }

    #[inline(always)]
    fn look(self, rank: usize, step: u64, bytes: usize) -> Option<Mark> {
        Mark::reached(self.track.mark(rank, step), step, bytes)
    }

    /// Looks for a short while, unless another thread wants the core.
    #[inline(always)]
    fn glance(self, rank: usize, step: u64, bytes: usize) -> Option<Mark> {
        let engine = self.team.call.engine();
        let looks = if engine.is_crowded() || engine.may_sleep() { 1 } else { QUICK_LOOKS };
        let word = self.track.mark(rank, step);
        for _ in 0..looks {
            if let Some(mark) = Mark::reached(word, step, bytes) {
                return Some(mark);
            }
            // Each look takes the line from a rank that is about to write it.
            std::hint::spin_loop();
        }
        None
    }

    /// A rank that is lost counts as having posted a failure.
    #[inline(always)]
    fn wait(self, rank: usize, step: u64, bytes: usize) -> impl Future<Output = Mark> {
        let (mut polls, mut sleeper) = (0u32, None);
        until(move || {
            let look = || self.look(rank, step, bytes);
            let engine = self.team.call.engine();
            polls = polls.saturating_add(1);
            if let Some(mark) = if polls == 1 { self.glance(rank, step, bytes) } else { look() } {
                return Some(mark);
            }
            if polls < PATIENCE && !engine.may_sleep() && !self.team.call.has_failed() {
                return None;
            }
            let lost = self.ask_for_wake_up(&mut sleeper, rank).err();
            look().or_else(|| {
                self.team.call.fail(lost?);
                Some(Mark::new(step, 0, true, true))
            })
        })
    }

    #[cold]
    fn ask_for_wake_up(self, sleeper: &mut Option<Box<Sleeper<'a>>>, rank: usize) -> Result<()> {
        if let Some(outcome) = sleeper.as_ref().and_then(|sleeper| sleeper.outcome()) {
            outcome?;
            *sleeper = None;
        }
        let sleeper =
            sleeper.get_or_insert_with(|| Box::new(Sleeper::new(self.team, self.board, rank)));
        sleeper.outcome().unwrap_or(Ok(()))
    }
}
