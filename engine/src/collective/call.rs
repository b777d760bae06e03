//! One call of a collective: its tag, its turn among the communicator's calls, and its first error.

use std::{
    cmp::Ordering,
    sync::{
        OnceLock,
        atomic::{
            AtomicU32,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use super::{
    Barrier,
    layout::Tier,
    select::Tuning,
    shared::{Pool, Seat},
    terms::HasTerms,
};
use crate::{
    Buffer, Error, ErrorClass, Result,
    comm::Comm,
    request::Request,
    runtime::{Engine, Mention, until},
};

/// Below the tags of ordinary collectives lie those of persistent ones, and then those of wake-ups.
pub(crate) const PERSISTENT_TAGS: i32 = -(1 << 30) - 2;
pub(super) const WAKE_TAGS: i32 = PERSISTENT_TAGS - TAG_RANGE as i32;
pub(super) const TAG_RANGE: u32 = 1 << 28;

pub(crate) fn is_collective_tag(tag: i32) -> bool {
    (WAKE_TAGS - (TAG_RANGE - 1) as i32..crate::ANY_TAG).contains(&tag)
}

/// What a communicator keeps for its collectives.
///
/// Calls that may use a board take turns, in the order in which they were made. That is the same
/// order on every member, so all go through a board's steps alike.
#[derive(Default)]
pub(crate) struct State {
    turns_given: AtomicU32,
    turns_ended: AtomicU32,
    persistent: AtomicU32,
    seats: OnceLock<Box<[Seat; Tier::IDS]>>,
}

impl State {
    /// A tag for a persistent collective, whose starts keep no order with other calls.
    pub(super) fn persistent_tag(&self) -> i32 {
        PERSISTENT_TAGS - (self.persistent.fetch_add(1, Relaxed) % TAG_RANGE) as i32
    }
}

pub(super) struct Call<'a> {
    pub comm: &'a Comm,
    /// What a report calls it. A call on a lane is named by whoever took the lane.
    pub about: &'a (dyn HasTerms + Sync),
    tag: i32,
    turn: Option<u32>,
    /// Shared by the two calls that make up a collective on an intercommunicator.
    error: &'a OnceLock<Error>,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn new(comm: &'a Comm, tag: i32, error: &'a OnceLock<Error>) -> Self {
        Self { comm, about: &Barrier, tag, turn: None, error }
    }

    pub fn mention(&self) -> Mention {
        self.comm.mention_of(self.tag, self.about)
    }

    /// Queues for a turn, which must then be awaited and ended.
    #[inline(always)]
    pub fn queue(&mut self) {
        let given = &self.comm.collective_state().turns_given;
        self.turn = Some(if self.engine().sharing().is_concurrent() {
            given.fetch_add(1, Relaxed)
        } else {
            let turn = given.load(Relaxed);
            given.store(turn.wrapping_add(1), Relaxed);
            turn
        });
    }

    /// Whether its turn has come, or it needs none.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        // Pairs with the release in `end`.
        self.turn.is_none_or(|turn| self.comm.collective_state().turns_ended.load(Acquire) == turn)
    }

    #[inline(always)]
    pub fn await_turn(&self) -> impl Future<Output = ()> {
        until(|| self.is_due().then_some(()))
    }

    /// Picks one of every `count` calls on the communicator.
    #[inline(always)]
    pub fn is_one_in(&self, count: u32) -> bool {
        (self.tag as u32).is_multiple_of(count)
    }

    #[inline(always)]
    pub fn end(&self) -> Result<()> {
        if let Some(next) = self.turn.map(|turn| turn.wrapping_add(1)) {
            let state = self.comm.collective_state();
            state.turns_ended.store(next, Release);
            if self.engine().sharing().is_concurrent() || state.turns_given.load(Relaxed) != next {
                self.engine().note_step();
                self.engine().rouse();
            }
        }
        match self.error.get() {
            None => Ok(()),
            Some(error) => Err(error.clone()),
        }
    }

    #[inline(always)]
    pub fn has_turn(&self) -> bool {
        self.turn.is_some()
    }

    #[inline(always)]
    pub fn is_first(&self) -> bool {
        self.turn == Some(0)
    }

    #[inline(always)]
    pub fn seat(&self, tier: usize) -> &'a Seat {
        &self.comm.collective_state().seats.get_or_init(Box::default)[tier]
    }

    #[inline(always)]
    pub fn engine(&self) -> &'a Engine {
        self.comm.engine()
    }

    #[inline(always)]
    pub fn tuning(&self) -> &'a Tuning {
        &self.engine().collectives.tuning
    }

    pub fn pool(&self) -> &'a Pool {
        &self.engine().collectives.pool
    }

    #[inline(always)]
    pub fn start_send(&self, to: u32, buffer: Buffer) -> Request {
        self.comm.send_internal(buffer, to, self.tag)
    }

    #[inline(always)]
    pub fn start_receive(&self, from: u32, buffer: Buffer) -> Request {
        self.comm.receive_internal(buffer, from, self.tag)
    }

    #[inline(always)]
    pub fn has_failed(&self) -> bool {
        self.error.get().is_some()
    }

    /// Fails it if the communicator is halted. It must have its turn, since the call before it may
    /// have been abandoned, and have left a board in no state for more steps.
    #[inline(always)]
    pub fn may_run(&self) -> bool {
        self.comm.check_whole().map_err(|error| self.fail(error)).is_ok()
    }

    /// Whether it failed in a way that every member will hear of, and so need not be passed on.
    #[cold]
    pub fn is_abandoned(&self) -> bool {
        self.error.get().is_some_and(|error| match error.class() {
            ErrorClass::ProcFailed => self.engine().is_fault_tolerant(),
            class => class == ErrorClass::Revoked,
        })
    }

    #[cold]
    pub fn fail(&self, error: Error) {
        self.error.get_or_init(|| error);
    }

    /// Notes that `rank` gave `sent` bytes where `expected` were due, or passed on a failure.
    #[cold]
    pub fn mismatch(&self, rank: u32, sent: Option<usize>, expected: usize) {
        let Some(sent) = sent else {
            let message = format!("the collective failed at rank {rank}, or at a rank before it");
            return self.fail(Error::new(ErrorClass::Other, message));
        };
        let class = match sent.cmp(&expected) {
            Ordering::Greater => ErrorClass::Truncate,
            _ => ErrorClass::Count,
        };
        let message = format!(
            "rank {rank} gave {sent} bytes to a collective in which this rank expected {expected}; \
             all ranks must call the same collectives in the same order, with matching counts"
        );
        self.fail(Error::new(class, message));
    }
}
