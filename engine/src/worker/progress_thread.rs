//! The progress thread, which polls while the program is outside Twill.
//!
//! It sleeps on a timer that the program's slow-path progress keeps postponing, so it never runs
//! beside a program that polls. When the timer expires it takes over: it makes rounds as a guest, and
//! between them sleeps as the leader. It stands by again once the program polls, waits or wakes it
//! for anything but a new task.

use std::{
    os::fd::OwnedFd,
    pin::Pin,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{
            AtomicBool, AtomicU32, AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::Poll,
    thread::JoinHandle,
    time::Duration,
};

use rustix::{
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
    time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create},
};
use twill_matching::{
    Handover, Owner,
    thread::{self, as_guest},
};
use twill_transport::threads;

use super::{Protocols, Worker, lock, progress::SLOW_PATH_INTERVAL};

/// How long after the program's last slow-path progress the timer expires. The delay doubles after
/// each expiry that was of no use, since that takes some microseconds from the program,
/// and shrinks after each absence that it was too long for.
const SHORTEST_DELAY: Duration = SLOW_PATH_INTERVAL.saturating_add(Duration::from_millis(1));
const LONGEST_DELAY: Duration = SHORTEST_DELAY.saturating_mul(8);
/// The delay after a [prompt](Worker::prompt_progress_thread).
const PROMPT_DELAY: Duration = Duration::from_micros(20);
/// Prompts that are of no use become this rare.
const MOST_SKIPPED_PROMPTS: u32 = 255;
/// The program is taken to be away if it makes no round for this long.
const ABSENCE: Duration = Duration::from_micros(200);
/// How long it polls on after something has happened, since more is likely to follow.
const LINGER: Duration = Duration::from_micros(20);
/// The longest that the program waits for it to leave a cell. It may be waiting for a caller's mutex.
const LONGEST_WAIT: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct ProgressThread {
    /// A timerfd. The thread shares it, and holds no worker while it stands by.
    timer: OnceLock<Arc<OwnedFd>>,
    /// With the id of the process, since a forked child has no such thread.
    handle: Mutex<Option<(JoinHandle<()>, u32)>>,
    /// Its [`thread::id`].
    id: AtomicUsize,
    has_taken_over: AtomicBool,
    is_blocked: AtomicBool,
    is_stopped: AtomicBool,
    /// In nanoseconds: the timer's delay, when the program last set it, and when it last could have.
    delay: AtomicU64,
    postponed: AtomicU64,
    last_seen: AtomicU64,
    is_prompted: AtomicBool,
    /// The prompts that are still to be ignored.
    skipped_prompts: AtomicU32,
}

impl ProgressThread {
    fn set_timer(&self, delay: Duration) {
        if let (Some(timer), Ok(it_value)) = (self.timer.get(), delay.try_into()) {
            let once = Itimerspec { it_interval: Default::default(), it_value };
            // It fails only for wrong arguments.
            let _ = rustix::time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &once);
        }
    }

    fn delay(&self) -> Duration {
        Duration::from_nanos(self.delay.load(Relaxed)).max(SHORTEST_DELAY)
    }

    pub(super) fn restart_timer(&self) {
        self.set_timer(self.delay());
    }

    pub(super) fn id(&self) -> usize {
        self.id.load(Relaxed)
    }
}

impl Drop for ProgressThread {
    /// The thread ends when it finds its worker gone.
    fn drop(&mut self) {
        if lock(&self.handle).as_ref().is_some_and(|it| it.1 == std::process::id()) {
            self.set_timer(Duration::from_nanos(1));
        }
    }
}

impl<P: Protocols> Worker<P> {
    /// Starts the thread on those of `processors` that this rank is not bound to. So it takes no time
    /// from the rank's work, and finds an idle one or that of the peer who waits for it.
    pub(crate) fn start_progress_thread(&self, processors: Option<CpuSet>) -> std::io::Result<()> {
        let timer = Arc::new(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?);
        let (timer, worker) =
            (self.progress_thread.timer.get_or_init(|| timer).clone(), self.me.clone());
        let handle = threads::spawn("twill-progress", move || {
            if let (Some(mut others), Ok(own)) = (processors, sched_getaffinity(None)) {
                (0..CpuSet::MAX_CPU).filter(|&it| own.is_set(it)).for_each(|it| others.unset(it));
                // There may be none, or a cpuset may refuse them. The thread then stays on the rank's.
                let _ = sched_setaffinity(None, &others);
            }
            // Where every rank computes, interrupting one for each message would slow them all.
            threads::stop_preempting();
            threads::unsanitized(|| Self::run_progress_thread(&worker, &timer));
        })?;
        *lock(&self.progress_thread.handle) = Some((handle, std::process::id()));
        self.progress_thread.restart_timer();
        Ok(())
    }

    fn run_progress_thread(worker: &Weak<Self>, timer: &OwnedFd) {
        let mut skipped_prompts = 0;
        loop {
            let _ = rustix::io::read(timer, &mut [0; 8]);
            let Some(worker) = worker.upgrade() else { return };
            let (own, rounds) = (&worker.progress_thread, worker.vcis.rounds());
            let is_stopped = || own.is_stopped.load(SeqCst);
            let (was_prompted, mut was_of_use) = (own.is_prompted.swap(false, Relaxed), false);
            if !is_stopped() && !worker.sleep.stop_timer_while_waiting() {
                std::thread::sleep(ABSENCE);
                was_of_use = worker.vcis.rounds() == rounds && worker.take_over(&is_stopped);
                if was_of_use || !was_prompted {
                    let delay = if was_of_use { SHORTEST_DELAY } else { own.delay() * 2 };
                    own.delay.store(delay.min(LONGEST_DELAY).as_nanos() as u64, Relaxed);
                }
                own.restart_timer();
            }
            if was_prompted {
                skipped_prompts =
                    if was_of_use { 0 } else { MOST_SKIPPED_PROMPTS.min(2 * skipped_prompts + 1) };
                own.skipped_prompts.store(skipped_prompts, Relaxed);
            }
            // This follows the last setting of the timer, which may have undone that of a stop.
            if is_stopped() {
                return;
            }
        }
    }

    /// Makes progress in the program's place until that is back, or until `should_stop`. Returns
    /// whether anything happened. Only the progress thread calls it, or a simulator's.
    #[doc(hidden)]
    pub fn take_over(&self, should_stop: &dyn Fn() -> bool) -> bool {
        let (own, rounds) = (&self.progress_thread, self.vcis.rounds());
        own.id.store(thread::id(), Relaxed);
        own.has_taken_over.store(true, SeqCst);
        self.sleep.take_recall();
        let mut is_over = false;
        let mut is_over = || {
            is_over = is_over || should_stop() || self.vcis.rounds() != rounds;
            is_over = is_over || self.sleep.take_recall() || self.sleep.has_waiters();
            is_over
        };
        let mut last_event = None;
        super::task::without_unwinding(|| {
            as_guest(|| {
                while !is_over() {
                    let is_lingering = last_event.is_some_and(|it| self.now() < it + LINGER);
                    let happened = if is_lingering {
                        self.advance()
                    } else {
                        self.try_sleep(None, &mut is_over)
                    };
                    if happened && !is_over() {
                        last_event = Some(self.now());
                    }
                }
            })
        });
        own.has_taken_over.store(false, SeqCst);
        // The program may have begun to sleep while this thread completed its request.
        self.sleep.wake_from_any_thread();
        tracing::trace!(was_of_use = last_event.is_some(), "the progress thread stands by");
        last_event.is_some()
    }

    /// Has the thread look at once whether the program is away. It follows the start of a long
    /// operation that needs this rank, since a loop of such waits would postpone the thread for ever.
    pub(crate) fn prompt_progress_thread(&self) {
        let own = &self.progress_thread;
        let skipped = own.skipped_prompts.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1));
        if skipped.is_err()
            && !self.has_progress_thread_taken_over()
            && !own.is_prompted.swap(true, Relaxed)
        {
            own.set_timer(PROMPT_DELAY);
        }
    }

    /// Keeps the thread asleep, or sends it back to sleep.
    pub(super) fn postpone_progress_thread(&self, now: Duration) {
        let (own, now) = (&self.progress_thread, now.as_nanos() as u64);
        let (since, delay) =
            (now.saturating_sub(own.postponed.load(Relaxed)), own.delay().as_nanos() as u64);
        if now.saturating_sub(own.last_seen.swap(now, Relaxed)) > SHORTEST_DELAY.as_nanos() as u64 {
            own.delay.store(delay / 4 * 3, Relaxed);
        }
        if since >= own.delay().as_nanos() as u64 / 3 {
            own.postponed.store(now, Relaxed);
            if !own.is_stopped.load(SeqCst) {
                own.restart_timer();
            }
        }
        self.recall_progress_thread();
    }

    pub(super) fn recall_progress_thread(&self) {
        if self.has_progress_thread_taken_over() {
            self.wake();
        }
    }

    /// Enters `cell` once the thread has left it, so that a program with one thread finds its
    /// operations done when their calls return.
    pub(super) fn enter_after_progress_thread<'a, T>(
        &self,
        cell: &'a Handover<T>,
    ) -> Option<Owner<'a, T>> {
        let own = &self.progress_thread;
        if !self.has_progress_thread_taken_over() || self.is_progress_thread() || cfg!(shuttle) {
            return cell.enter();
        }
        let deadline = self.now() + LONGEST_WAIT;
        loop {
            let is_working =
                || self.has_progress_thread_taken_over() && !own.is_blocked.load(SeqCst);
            let (was_working, owner) = (is_working(), cell.enter());
            if owner.is_some() || !was_working && !is_working() || self.now() > deadline {
                return owner;
            }
            self.sleep.recall();
            std::thread::yield_now();
        }
    }

    /// Runs `block`, in which the thread owns no cell.
    pub(super) fn block_progress_thread(&self, block: impl FnOnce()) {
        self.progress_thread.is_blocked.store(true, SeqCst);
        block();
        self.progress_thread.is_blocked.store(false, SeqCst);
    }

    /// Waits until the thread stands by, and returns whether it did not yet.
    pub(crate) fn await_progress_thread(&self) -> bool {
        let was_active = self.has_progress_thread_taken_over();
        while self.has_progress_thread_taken_over() && !self.is_progress_thread() {
            self.sleep.recall();
            self.wake();
            std::thread::yield_now();
        }
        was_active
    }

    pub(crate) fn has_progress_thread(&self) -> bool {
        self.progress_thread.timer.get().is_some()
    }

    pub(crate) fn has_progress_thread_taken_over(&self) -> bool {
        self.progress_thread.has_taken_over.load(SeqCst)
    }

    pub(crate) fn is_progress_thread(&self) -> bool {
        self.progress_thread.id() == thread::id()
    }

    /// Ends the thread, and waits for that.
    pub(crate) fn stop_progress_thread(&self) {
        let own = &self.progress_thread;
        let handle = lock(&own.handle).take().filter(|it| it.1 == std::process::id());
        if let Some((handle, _)) = handle {
            own.is_stopped.store(true, SeqCst);
            own.set_timer(Duration::from_nanos(1));
            self.sleep.wake_from_any_thread();
            if !self.is_progress_thread() {
                // It aborts the process rather than panic.
                let _ = handle.join();
                own.id.store(0, Relaxed);
            }
        }
    }

    /// `future`, which the progress thread leaves alone if it `has_callback` into the program.
    pub(crate) fn on_program_thread<F: Future>(
        &self,
        has_callback: bool,
        mut future: Pin<&mut F>,
    ) -> impl Future<Output = F::Output> {
        std::future::poll_fn(move |context| {
            if has_callback && self.is_progress_thread() {
                super::poll_again(context.waker());
                return Poll::Pending;
            }
            future.as_mut().poll(context)
        })
    }
}
