//! One collective's use of a board: taking steps, posting and waiting.

use std::sync::atomic::{
    Ordering::{Acquire, Relaxed, Release, SeqCst},
    compiler_fence, fence,
};

use super::{
    board::{Board, CHUNKS, INLINE, Mark, NOTES},
    sleeper::{self, Sleeper},
};
use crate::{
    Result,
    collective::{memory::Span, team::Team},
    runtime::until,
};

/// A wait begins with about one exchange's worth of looks that leave the transports alone.
const QUICK_LOOKS: usize = 256;
/// Longer data streams well without being fetched ahead.
const MOST_AHEAD: usize = 8 << 10;
/// After this many polls a wait watches for the loss of its rank, even if its caller never sleeps.
const PATIENCE: u32 = 1 << 16;

#[derive(Clone, Copy)]
pub struct Desk<'a> {
    pub team: Team<'a>,
    board: &'a Board,
}

impl<'a> Desk<'a> {
    /// The team's board, if it has one or gets one now, for a collective of `bytes`.
    #[inline(always)]
    pub async fn take(team: Team<'a>, bytes: usize) -> Option<Self> {
        // Many communicators serve one short collective, and never need a seat.
        if team.call.is_first() && bytes <= INLINE {
            return None;
        }
        let seat = team.call.seat(team.tier.id);
        if seat.board.get().is_none() && seat.is_due(bytes) {
            Box::pin(seat.ask(team)).await;
        }
        Some(Self { team, board: seat.board.get()? })
    }

    /// The other ranks, starting after this one.
    #[inline(always)]
    pub fn others(self) -> impl Iterator<Item = usize> {
        (1..self.team.size()).map(move |distance| self.team.after(distance))
    }

    /// Begins the next step, and gives its number and the place for this rank's `len` bytes.
    #[inline(always)]
    pub async fn begin(self, len: usize) -> (u64, Span) {
        let (board, step) = (self.board, self.board.step.get() + 1);
        board.step.set(step);
        let mut overwritten = step.saturating_sub(NOTES as u64);
        if len > INLINE {
            let chunk_step = &board.chunk_steps[step as usize % CHUNKS];
            overwritten = overwritten.max(chunk_step.get());
            chunk_step.set(step);
        }
        if overwritten != 0 && board.common_step.get() <= overwritten {
            self.catch_up(overwritten + 1, step - 1).await;
        }
        (step, board.data(self.team.rank(), step, len))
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
        self.board.common_step.set(step);
    }

    /// Posts that the first `bytes` of this step's data are there, and whether that is the `whole`.
    #[inline(always)]
    pub async fn post(self, step: u64, bytes: usize, whole: bool) {
        let mark = Mark::new(step, bytes, whole, self.team.call.has_failed());
        // Pairs with the acquire in `look`.
        self.board.mark(self.team.rank(), step).store(mark.0, Release);
        // Pairs with the fence in `Sleeper::new`: it sees the mark, or we see it.
        if self.board.fenced {
            fence(SeqCst)
        } else {
            compiler_fence(SeqCst)
        }
        if self.board.sleepers().load(Relaxed) != 0 {
            for wake_up in sleeper::wake_all(self.team, self.board) {
                // A rank that is lost is reported by the next wait for it.
                let _ = wake_up.await;
            }
        }
        self.team.call.engine().note_step();
    }

    /// Readies the place of the next step, guessing that it will hold `len` bytes as this one does.
    /// Posting then costs one trip between cores and not two.
    #[inline(always)]
    pub fn look_ahead(self, step: u64, len: usize) {
        let me = self.team.rank();
        self.board.data(me, step + 1, 1).prefetch_for_write();
        if len > INLINE && len <= MOST_AHEAD {
            self.board.data(me, step + 1, len).prefetch_for_write();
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
        self.board.data(rank, step, len)
    }

    #[inline(always)]
    fn look(self, rank: usize, step: u64, bytes: usize) -> Option<Mark> {
        // Pairs with the release in `post`.
        let mark = Mark(self.board.mark(rank, step).load(Acquire));
        mark.has_reached(Mark::new(step, bytes, false, false)).then_some(mark)
    }

    /// A rank that is lost counts as having posted a failure.
    #[inline(always)]
    fn wait(self, rank: usize, step: u64, bytes: usize) -> impl Future<Output = Mark> {
        let (mut polls, mut sleeper) = (0u32, None);
        until(move || {
            let look = || self.look(rank, step, bytes);
            let engine = self.team.call.engine();
            if let Some(mark) = look() {
                return Some(mark);
            }
            polls = polls.saturating_add(1);
            if polls == 1 && !engine.is_crowded() && !engine.may_sleep() {
                return (0..QUICK_LOOKS).find_map(|_| look());
            }
            if polls < PATIENCE && !engine.may_sleep() {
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
