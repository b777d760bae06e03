//! Records this process's calls. While it is off, each hook is one load and one branch.
//!
//! A binding brackets each call with [`enter`] and [`leave`]. The engine says through [`waits`] when
//! the call has nothing to do, and who ended that.

mod regions;
mod snapshot;
mod thread;
pub mod waits;

use std::{
    collections::BTreeMap,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

pub use regions::{begin_region, end_region};
pub use snapshot::snapshot;
use thread::with_thread;

use crate::{Class, Location};

static IS_ON: AtomicBool = AtomicBool::new(false);
static RUN: OnceLock<Run> = OnceLock::new();

/// By a routine's name and a place.
type Sites = BTreeMap<(&'static str, Location), (SiteId, Class)>;

/// What the threads share.
struct Run {
    clock: quanta::Clock,
    began: u64,
    /// The time since 1970 at `began`.
    epoch: Duration,
    /// When the current pause began, or 0.
    paused_at: AtomicU64,
    /// The length of the pauses that have ended.
    paused: AtomicU64,
    /// What the scheduler had counted at `began`.
    preempted: f64,
    /// The most events that a thread keeps for the timeline.
    most_events: usize,
    sites: Mutex<Sites>,
}

/// A function of MPI.
#[derive(Debug)]
pub struct Routine {
    /// As in [`Function::name`](crate::Function::name).
    pub name: &'static str,
    /// Its chapter.
    pub class: Class,
}

/// The calls of one routine from one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SiteId(u32);

/// Starts recording, once in a process's life. Each thread keeps `most_events` for a timeline.
pub fn start(most_events: usize) {
    RUN.get_or_init(|| {
        let clock = quanta::Clock::new();
        Run {
            began: clock.raw(),
            epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            clock,
            paused_at: AtomicU64::new(0),
            paused: AtomicU64::new(0),
            preempted: snapshot::preempted(),
            most_events,
            sites: Mutex::default(),
        }
    });
    IS_ON.store(true, Relaxed);
}

/// Whether [`start`] was called.
#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// Leaves the time from now on, and the calls that end in it, out of the profile, or ends that.
pub fn set_paused(is_paused: bool) {
    let Some(run) = RUN.get() else { return };
    let now = run.clock.raw();
    let since = run.paused_at.swap(if is_paused { now } else { 0 }, Relaxed);
    if since != 0 {
        run.paused.fetch_add(now.saturating_sub(since), Relaxed);
    }
}

/// The id of the calls of `routine` at `location`. It is slow, so callers keep it.
pub fn site(routine: &Routine, location: Location) -> Option<SiteId> {
    let mut sites = lock(&RUN.get()?.sites);
    let next = (SiteId(sites.len() as u32), routine.class);
    Some(sites.entry((routine.name, location)).or_insert(next).0)
}

/// Begins a call with a buffer of `bytes`. One inside another, as from a callback, is part of that.
#[inline]
pub fn enter(routine: &Routine, bytes: Option<u64>, site: impl FnOnce() -> Option<SiteId>) {
    with_thread(|run, thread| thread.enter(run, routine.class, bytes, site));
}

/// Ends the call that this thread entered last, if there is one.
#[inline(always)]
pub fn leave() {
    #[cold]
    #[inline(never)]
    fn leave() {
        with_thread(|run, thread| thread.leave(run));
    }

    if is_on() {
        leave();
    }
}

/// Counts a message that the call has received, unless it has counted a buffer.
#[inline(always)]
pub fn received(bytes: usize) {
    #[cold]
    #[inline(never)]
    fn received(bytes: usize) {
        with_thread(|_, thread| thread.add_received(bytes as u64));
    }

    if is_on() {
        received(bytes);
    }
}

/// A call of the Rust API, which ends when this is dropped.
pub struct Entered(());

impl Entered {
    /// Enters `routine` at the caller's line.
    #[inline(always)]
    #[track_caller]
    pub fn new(routine: &'static Routine, bytes: impl FnOnce() -> Option<usize>) -> Self {
        #[cold]
        #[inline(never)]
        fn enter(routine: &'static Routine, bytes: Option<usize>, line: thread::Line) {
            with_thread(|run, thread| {
                let site = || thread.site_at(routine, line);
                thread.enter(run, routine.class, bytes.map(|it| it as u64), site)
            });
        }

        if is_on() {
            enter(routine, bytes(), std::panic::Location::caller());
        }
        Self(())
    }
}

impl Drop for Entered {
    #[inline(always)]
    fn drop(&mut self) {
        leave();
    }
}

impl Run {
    /// The ticks from the start to `now`, without the pauses.
    fn elapsed(&self, now: u64) -> u64 {
        let end = Some(self.paused_at.load(Relaxed)).filter(|it| *it != 0).unwrap_or(now);
        end.saturating_sub(self.began + self.paused.load(Relaxed))
    }

    fn seconds(&self, ticks: u64) -> f64 {
        self.clock.delta_as_nanos(0, ticks) as f64 / 1e9
    }
}

/// Counts stay usable whatever has panicked.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
