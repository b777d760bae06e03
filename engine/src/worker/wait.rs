//! Waiting: spin briefly, then yield, then sleep.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU8, AtomicU16, AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use twill_profile::record;
use twill_transport::threads;

use super::{
    Outcome, Protocols, Request, Worker, progress::SLOW_PATH_INTERVAL, task::without_unwinding,
    watchdog::Watchdog, yield_cost::YieldCost,
};

/// The idle rounds, some tens of microseconds' worth, before the first yield.
const SPINS: u32 = if cfg!(shuttle) { 16 } else { 4096 };
/// The idle rounds before the first spin-loop hint, which adds latency.
const TIGHT_SPINS: u32 = 256;
/// A profile reads the clock once in so many idle rounds.
const ROUNDS_PER_READING: u32 = 64;
/// How often a yielding process accepts connections before it sleeps.
const IDLE_SLOW_PATHS: u32 = 10;
/// How long a wait spins while yields are too expensive: long enough for a peer to wake up and answer,
/// or about the cost of a sleep if recent spins were in vain.
const LONG_SPIN: Duration = Duration::from_micros(50);
const SHORT_SPIN: Duration = Duration::from_micros(10);

thread_local! {
    /// Counts calls of [`Worker::progress`] that found nothing to do.
    static IDLE_CALLS: Cell<u16> = const { Cell::new(0) };
}

/// Whether another thread wants this core, judging by the cost of recent yields.
#[derive(Default)]
pub(super) struct Contention {
    /// The quick yields that are still needed before spinning resumes.
    score: AtomicU8,
    /// The sleeps that are still to take the place of yields.
    sleeps: AtomicU16,
    /// What the next full slice adds to [`Self::SLEEPS`].
    extra_sleeps: AtomicU16,
    /// The job's other ranks for each core, where it has more ranks than cores.
    sharers: AtomicU16,
    yields: YieldCost,
    /// The clock's tick at the last idle test.
    tick: AtomicU32,
}

impl Contention {
    const MOST_SCORE: u8 = 32;
    const SLEEPS: u16 = 24;
    const MOST_EXTRA_SLEEPS: u16 = 2048;
    /// One in this many spins is long whatever the score, to notice that the peer runs again.
    const LONG_SPIN_EVERY: u16 = 8;
    /// The idle calls between yields.
    const CALLS: u16 = 1024;
    const CALLS_OF_LONG_SPIN: u16 = 8192;
    /// The most that a rank which only waits takes of a core before it passes it on.
    const TURN: Duration = Duration::from_micros(150);

    #[inline(always)]
    fn is_core_contended(&self) -> bool {
        self.score.load(Relaxed) > 0
    }

    /// A thread that computes keeps a core that is yielded to it for its whole time slice, but
    /// loses it at once to one that wakes. So the next waits sleep instead: as many as cost about one
    /// slice, since among ranks that only wait for each other a sleep is ten times the cost of a yield.
    /// The number doubles while yields keep costing a slice.
    fn record_full_slice(&self) {
        let sleeps = Self::SLEEPS + self.extra_sleeps.load(Relaxed);
        self.sleeps.store(sleeps, Relaxed);
        self.extra_sleeps.store((2 * sleeps - Self::SLEEPS).min(Self::MOST_EXTRA_SLEEPS), Relaxed);
        self.raise_score();
    }

    fn record_yield(&self, took: Duration) {
        let extra = self.extra_sleeps.load(Relaxed);
        self.extra_sleeps.store(extra - extra.div_ceil(8), Relaxed);
        match self.yields.has_switched(took, threads::involuntary_switches) {
            true => self.raise_score(),
            false => self.score.store(self.score.load(Relaxed).saturating_sub(1), Relaxed),
        }
    }

    fn raise_score(&self) {
        self.score.store((self.score.load(Relaxed) + 4).min(Self::MOST_SCORE), Relaxed);
    }

    fn avoids_yields(&self) -> bool {
        self.sleeps.load(Relaxed) > 0
    }

    fn may_spin_long(&self) -> bool {
        self.score.load(Relaxed) < Self::MOST_SCORE
            || self.sleeps.load(Relaxed) % Self::LONG_SPIN_EVERY == 1
    }

    /// The peer runs on another core, so spinning pays although this core is shared.
    fn record_useful_spin(&self) {
        self.score.store(self.score.load(Relaxed) / 2, Relaxed);
    }

    fn record_useless_spin(&self) {
        self.sleeps.store(self.sleeps.load(Relaxed).saturating_sub(1), Relaxed);
        self.raise_score();
    }

    /// For a caller that tests, and so cannot sleep. Returns whether it should yield now.
    #[inline(always)]
    fn count_idle_call(&self) -> bool {
        let most = match self.avoids_yields() {
            true if self.may_spin_long() => Self::CALLS_OF_LONG_SPIN,
            false if self.is_core_contended() => 1,
            _ => Self::CALLS,
        };
        let is_due = IDLE_CALLS.with(|calls| {
            calls.set(Some(calls.get() + 1).filter(|it| *it < most).unwrap_or(0));
            calls.get() == 0
        });
        if is_due {
            // A yield that costs a slice again renews them.
            self.sleeps.store(0, Relaxed);
        }
        is_due
    }

    fn count_useful_call(&self) {
        if self.avoids_yields() && IDLE_CALLS.get() > 0 {
            IDLE_CALLS.set(0);
            self.record_useful_spin();
        }
    }
}

impl<P: Protocols> Worker<P> {
    /// Makes progress for a caller that tests instead of waiting. If there is nothing to do and
    /// the core is wanted, it yields.
    pub fn progress(&self) {
        self.progress_or_yield();
    }

    /// As [`Self::progress`]. It is false if this thread has neither done nor let happen anything.
    #[inline(always)]
    pub(crate) fn progress_or_yield(&self) -> bool {
        if self.round() || self.has_ticked() && self.progress_slow_every(SLOW_PATH_INTERVAL) {
            self.contention.count_useful_call();
            return true;
        }
        if record::is_on() && !P::is_moving_data(self) {
            record::waits::tested_in_vain();
        }
        self.contention.count_idle_call().then(|| self.yield_core()).is_some()
    }

    /// Whether a caller that tests should read the time, which would cost it more than its round.
    #[inline(always)]
    fn has_ticked(&self) -> bool {
        if self.vcis.are_in_use() {
            return true;
        }
        let (tick, last) = (self.clock.tick(), &self.contention.tick);
        (last.load(Relaxed) != tick).then(|| last.store(tick, Relaxed)).is_some()
    }

    /// Tells waits how many `processors` the job has on this node.
    pub(crate) fn share_processors(&self, processors: usize) {
        let ranks = self.job.nodes.most_on_a_node(self.job.size);
        if let sharers @ 1.. = ranks.saturating_sub(1) / processors.max(1) {
            self.contention.sharers.store(sharers.try_into().unwrap_or(u16::MAX), Relaxed);
            self.contention.raise_score();
        }
    }

    /// How long a wait yields before it sleeps. A single yield that lasts longer met a computation.
    fn yield_time(&self) -> Duration {
        self.sleep.yield_time() + Contention::TURN * self.contention.sharers.load(Relaxed).into()
    }

    /// Whether another thread seems to want this core.
    #[inline(always)]
    pub(crate) fn is_core_contended(&self) -> bool {
        self.contention.is_core_contended()
    }

    /// Waits for `request`, and returns its outcome.
    #[inline]
    pub fn wait<'r>(&self, request: &'r Request) -> &'r Outcome {
        self.wait_for_requests(|| request.outcome())
    }

    /// Makes progress until `check` gives something. Only progress, or [`Self::complete`], may
    /// change its result, since the thread sleeps when nothing happens.
    ///
    /// A panic meanwhile aborts the process: unwinding would free buffers that are still lent.
    #[inline(always)]
    pub fn wait_for<T>(&self, check: impl FnMut() -> Option<T>) -> T {
        self.wait_until(false, check)
    }

    /// As [`Self::wait_for`], for a `check` that depends only on the requests that it finds unfinished,
    /// on a probe, or on some request failing. While the thread sleeps, nothing else then wakes it.
    #[inline(always)]
    pub fn wait_for_requests<T>(&self, check: impl FnMut() -> Option<T>) -> T {
        self.wait_until(true, check)
    }

    #[inline(always)]
    fn wait_until<T>(&self, has_keys: bool, mut check: impl FnMut() -> Option<T>) -> T {
        without_unwinding(|| {
            if let Some(found) = self.spin(&mut check) {
                return found;
            }
            let mut found = None;
            self.wait_slowly(has_keys, &mut || {
                found = found.take().or_else(&mut check);
                found.is_some()
            });
            found.expect("a wait ends only when it has found something")
        })
    }

    /// Makes progress until `check` gives something, or nothing has happened for a while.
    #[inline(always)]
    fn spin<T>(&self, mut check: impl FnMut() -> Option<T>) -> Option<T> {
        let mut idle_rounds = 0;
        loop {
            if let found @ Some(_) = check() {
                return found;
            }
            if self.round() {
                if idle_rounds >= ROUNDS_PER_READING && record::is_on() {
                    record::waits::busy();
                }
                idle_rounds = 0;
            } else if idle_rounds < SPINS && !self.contention.is_core_contended() {
                idle_rounds += 1;
                if idle_rounds % ROUNDS_PER_READING == 0 {
                    self.record_idle();
                }
                if idle_rounds > TIGHT_SPINS {
                    std::hint::spin_loop();
                }
            } else {
                return None;
            }
        }
    }

    /// Tells the profile that the call has nothing to do. While a transfer runs, that is moving.
    #[inline(always)]
    pub(crate) fn record_idle(&self) {
        if record::is_on() && !P::is_moving_data(self) {
            record::waits::idle();
        }
    }

    /// The rest of a wait that spinning has not ended. `done` stays true once it is.
    #[inline(never)]
    fn wait_slowly(&self, has_keys: bool, done: &mut dyn FnMut() -> bool) {
        let (_waiting, mut watchdog) = (self.join_waiters(), Watchdog::new(self));
        loop {
            self.record_idle();
            self.idle(&mut watchdog, has_keys && self.is_concurrent(), &mut || {
                self.record_idle();
                done()
            });
            if record::is_on() {
                record::waits::busy();
            }
            if self.spin(|| done().then_some(())).is_some() {
                return;
            }
        }
    }

    /// Yields, then sleeps, until `done` or until something happens.
    fn idle(
        &self,
        watchdog: &mut Watchdog<'_, P>,
        may_follow: bool,
        done: &mut dyn FnMut() -> bool,
    ) {
        let follow = |watchdog: &Watchdog<'_, P>, done: &mut dyn FnMut() -> bool| {
            may_follow && self.try_follow(watchdog, &mut || watchdog.poll(done))
        };
        // Where threads want each other's cores, one is enough to poll.
        if may_follow
            && self.is_core_contended()
            && (watchdog.poll_at(self.clock.now(), done) || follow(watchdog, done))
            || self.contention.avoids_yields()
                && self.wait_without_yielding(self.clock.now(), watchdog, done)
        {
            return;
        }
        let mut since = None;
        loop {
            let now = self.yield_core();
            if watchdog.poll_at(now, done) || self.round() || self.contention.avoids_yields() {
                return;
            }
            let yield_time = self.yield_time();
            let is_sleepy = now - *since.get_or_insert(now) > yield_time;
            if self.progress_slow_every(self.sleep.yield_time() / IDLE_SLOW_PATHS)
                || (is_sleepy || self.is_core_contended()) && follow(watchdog, done)
            {
                return;
            }
            // Arming takes the cells of busy threads, so it becomes rare while they keep waking this one.
            if since.is_some_and(|it| now - it > yield_time * (1 << watchdog.short_sleeps)) {
                let happened = self.try_sleep(Some(watchdog), &mut || watchdog.poll(done));
                let is_short = self.vcis.are_in_use() && self.clock.now() - now < yield_time;
                watchdog.short_sleeps =
                    if is_short { (watchdog.short_sleeps + 1).min(6) } else { 0 };
                if happened {
                    return;
                }
            }
        }
    }

    /// Spins, and then sleeps. Returns whether anything happened.
    fn wait_without_yielding(
        &self,
        began: Duration,
        watchdog: &mut Watchdog<'_, P>,
        done: &mut dyn FnMut() -> bool,
    ) -> bool {
        let end = began + if self.contention.may_spin_long() { LONG_SPIN } else { SHORT_SPIN };
        while self.clock.now() < end {
            if done() || self.round() {
                self.contention.record_useful_spin();
                return true;
            }
        }
        self.contention.record_useless_spin();
        watchdog.poll_at(began, done)
            || self.try_sleep(Some(watchdog), &mut || watchdog.poll(done))
            || done()
            || self.round()
    }

    /// Yields the core, and returns the time afterwards.
    fn yield_core(&self) -> Duration {
        let before = self.clock.now();
        std::thread::yield_now();
        let after = self.clock.now();
        match after - before {
            took if took > self.yield_time() => self.contention.record_full_slice(),
            took => self.contention.record_yield(took),
        }
        after
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The yields among `waits` beside a computation, if each spin `is_useful` or none is.
    fn yields(contention: &Contention, waits: usize, is_useful: bool) -> usize {
        let wait = |_: &usize| {
            let yields = !contention.avoids_yields();
            match (yields, is_useful) {
                (true, _) => contention.record_full_slice(),
                (false, true) => contention.record_useful_spin(),
                (false, false) => contention.record_useless_spin(),
            }
            yields
        };
        (0..waits).filter(wait).count()
    }

    #[test]
    fn beside_a_computation_a_wait_for_another_core_spins_and_never_yields() {
        let contention = Contention::default();
        assert_eq!(yields(&contention, 10_000, true), 1);
        assert!(!contention.is_core_contended());
    }

    #[test]
    fn yields_that_cost_a_slice_become_rare_and_cheap_ones_undo_that() {
        let contention = Contention::default();
        assert!(yields(&contention, 10_000, false) < 12);
        (0..100).for_each(|_| contention.record_yield(Duration::ZERO));
        contention.record_full_slice();
        assert_eq!(contention.sleeps.load(Relaxed), Contention::SLEEPS);
    }
}
