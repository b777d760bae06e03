//! Tells waiting from moving. Callers check [`is_on`](super::is_on) first.
//!
//! A stall lasts from its first [`idle`] to its last, so the work that ends it is no part of it.

use std::{
    cell::{Cell, RefCell},
    sync::atomic::Ordering::Relaxed,
};

use super::thread::{Log, with_thread};
use crate::Class;

/// The most stalls with different causes that one call tells apart.
const MOST_CAUSES: usize = 64;

#[derive(Default)]
pub(super) struct Waits {
    /// Whether each stall has its own cause. If not, the last rank to be heard has caused them all.
    is_in_steps: Cell<bool>,
    is_in_vain: Cell<bool>,
    last_idle: Cell<u64>,
    peer: Cell<Option<u32>>,
    causes: RefCell<Vec<(u32, u64)>>,
}

/// The call has nothing to do at this moment.
#[inline(never)]
pub fn idle() {
    with_thread(|run, thread| {
        if thread.is_in_call() {
            let now = run.clock.raw();
            thread.waits.last_idle.set(now);
            if thread.log.idle_since.load(Relaxed) == 0 {
                thread.log.idle_since.store(now, Relaxed);
            }
        }
    });
}

/// The call has had something to do since it was last idle.
#[inline(never)]
pub fn busy() {
    with_thread(|_, thread| thread.waits.end_stall(&thread.log));
}

/// What comes now is from `rank` of the world, or from outside that.
#[cold]
#[inline(never)]
pub fn heard_from(rank: Option<u32>) {
    with_thread(|_, thread| thread.waits.peer.set(rank));
}

/// The call is a test that has found nothing to do, so all of it is waiting.
#[cold]
#[inline(never)]
pub fn tested_in_vain() {
    with_thread(|_, thread| thread.waits.is_in_vain.set(true));
}

impl Waits {
    #[inline(always)]
    pub(super) fn reset(&self, class: Class) {
        self.is_in_steps.set(!matches!(class, Class::PointToPoint | Class::Completion));
        self.is_in_vain.set(false);
        self.peer.set(None);
        self.causes.borrow_mut().clear();
    }

    #[inline(always)]
    fn end_stall(&self, log: &Log) {
        let since = log.idle_since.load(Relaxed);
        if since == 0 {
            return;
        }
        let ticks = self.last_idle.get().saturating_sub(since);
        log.idle_since.store(0, Relaxed);
        log.waiting.store(log.waiting.load(Relaxed) + ticks, Relaxed);
        if let Some(rank) = self.peer.get().filter(|_| ticks > 0) {
            self.blame(rank, ticks);
        }
    }

    fn blame(&self, rank: u32, ticks: u64) {
        let mut causes = self.causes.borrow_mut();
        let has_room = causes.len() < MOST_CAUSES;
        match causes.last_mut() {
            Some(last) if last.0 == rank || !self.is_in_steps.get() => {
                *last = (rank, last.1 + ticks)
            }
            _ if has_room => causes.push((rank, ticks)),
            _ => {}
        }
    }

    /// The waiting of a call that has taken `ticks`.
    #[inline(always)]
    pub(super) fn finish(&self, log: &Log, ticks: u64) -> u64 {
        self.end_stall(log);
        if self.is_in_vain.get() { ticks } else { log.waiting.load(Relaxed).min(ticks) }
    }

    #[inline(always)]
    pub(super) fn causes(&self, mut each: impl FnMut(u32, u64)) {
        self.causes.borrow().iter().for_each(|&(rank, ticks)| each(rank, ticks));
    }
}
