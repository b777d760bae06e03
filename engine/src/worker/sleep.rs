//! Sleeping on all transports at once, and waking sleepers for what other threads do.
//!
//! Sleepers follow the leader/followers pattern. The leader waits in `poll(2)`. The others wait for
//! [their own requests](super::follower) if they can, and otherwise until the leader's *epoch* ends.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Condvar, Mutex, OnceLock,
        atomic::{
            AtomicBool, AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
            fence,
        },
    },
    time::Duration,
};

use crossbeam_utils::CachePadded;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use smallvec::SmallVec;
use twill_matching::{barrier, thread};
use twill_transport::WakeSource;

use super::{
    Protocols, VciSet, WakeSources, Worker,
    follower::Follower,
    lock,
    watchdog::{Asleep, Watchdog},
};
use crate::{Result, error::fail};

/// The longest sleep where the kernel has no heavy barrier, so that another thread may miss it.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Default)]
struct Waiters {
    /// Counts the leaders that have woken.
    epoch: u64,
    /// The program's threads whose wait has outlasted its spinning, less those in `following`. If
    /// that has any, this is not 0.
    polling: usize,
    following: Vec<Arc<Follower>>,
    /// Whether the progress thread has left its timer for the last of them to restart.
    is_timer_stopped: bool,
}

#[derive(Default)]
pub(super) struct Sleep {
    /// Something changed after the leader began its last poll.
    is_woken: AtomicBool,
    /// Another thread has been in the engine since the progress thread last looked.
    is_recalled: AtomicBool,
    /// The [`thread::id`] of the leader, or 0. Changed only under the lock of `waiters`.
    leader: AtomicUsize,
    waiters: CachePadded<Mutex<Waiters>>,
    epoch_ended: Condvar,
    /// The eventfd that wakes the leader. A simulated engine, which never sleeps, has none.
    doorbell: OnceLock<OwnedFd>,
    /// The shortest time that preparing to sleep has taken, in nanoseconds, or 0 before the first time.
    least_cost: AtomicU64,
}

/// Proof that the leader has found nothing to do, and would sleep through `epoch`.
#[derive(Clone, Copy)]
pub(crate) struct Sleeping<'a> {
    pub(crate) epoch: u64,
    /// Readable if another thread has done something since.
    pub(crate) doorbell: BorrowedFd<'a>,
}

impl Sleep {
    /// How long a thread yields before it sleeps: long enough that sleeping adds little to the wait,
    /// on a slow machine too.
    pub(super) fn yield_time(&self) -> Duration {
        let cost = Duration::from_nanos(self.least_cost.load(Relaxed));
        (cost * 50).clamp(Duration::from_millis(1), Duration::from_millis(20))
    }

    fn record_cost(&self, cost: Duration) {
        let (cost, least) = (cost.as_nanos() as u64, self.least_cost.load(Relaxed));
        self.least_cost.store(if least == 0 { cost } else { least.min(cost) }, Relaxed);
    }

    /// As [`Worker::wake`], also where the kernel has no heavy barrier.
    #[inline]
    pub(super) fn wake_from_any_thread(&self) {
        fence(SeqCst);
        if self.leader.load(Relaxed) != 0 {
            self.wake_leader();
        }
    }

    #[cold]
    fn wake_leader(&self) {
        self.ring_doorbell(|| self.recall());
    }

    fn ring_doorbell(&self, before: impl FnOnce()) {
        if !self.is_woken.swap(true, SeqCst)
            && self.leader.load(Relaxed) != thread::id()
            && let Some(doorbell) = self.doorbell.get()
        {
            before();
            // It can fail only if the eventfd is readable already.
            let _ = rustix::io::write(doorbell, &1u64.to_ne_bytes());
        }
    }

    /// As [`Worker::wake`], but a progress thread that has taken over stays, to run a new task.
    pub(super) fn wake_for_task(&self) {
        barrier::light();
        if self.leader.load(Relaxed) != 0 {
            self.ring_doorbell(|| ());
        }
    }

    pub(super) fn recall(&self) {
        self.is_recalled.store(true, Relaxed);
    }

    pub(super) fn take_recall(&self) -> bool {
        self.is_recalled.swap(false, Relaxed)
    }

    /// Makes this thread the leader unless there is one. Returns the leader before, and the epoch.
    fn try_lead(&self) -> (usize, u64) {
        let (waiters, leader) = (lock(&self.waiters), self.leader.load(Relaxed));
        if leader == 0 {
            self.is_woken.store(false, SeqCst);
            self.leader.store(thread::id(), SeqCst);
        }
        (leader, waiters.epoch)
    }

    fn end_epoch(&self) {
        let mut waiters = lock(&self.waiters);
        self.leader.store(0, SeqCst);
        waiters.epoch += 1;
        // A notification is a system call, even with nobody to notify.
        if waiters.polling > 1 {
            self.epoch_ended.notify_all();
        }
    }

    pub(super) fn has_waiters(&self) -> bool {
        lock(&self.waiters).polling > 0
    }

    pub(super) fn has_other_waiter(&self) -> bool {
        lock(&self.waiters).polling > 1
    }

    /// For the progress thread: whether the program waits, and will restart the timer afterwards.
    pub(super) fn stop_timer_while_waiting(&self) -> bool {
        let mut waiters = lock(&self.waiters);
        waiters.is_timer_stopped = waiters.polling > 0;
        waiters.is_timer_stopped
    }

    /// Runs `sleep` if another waiting thread polls, and returns whether it did. The last such thread
    /// to leave wakes a follower to take its place.
    pub(super) fn while_another_polls(&self, me: &Arc<Follower>, sleep: impl FnOnce()) -> bool {
        let mut waiters = lock(&self.waiters);
        if waiters.polling < 2 {
            return false;
        }
        waiters.polling -= 1;
        waiters.following.push(Arc::clone(me));
        drop(waiters);
        sleep();
        let mut waiters = lock(&self.waiters);
        if let Some(at) = waiters.following.iter().position(|it| Arc::ptr_eq(it, me)) {
            waiters.following.swap_remove(at);
            waiters.polling += 1;
        }
        true
    }
}

impl<P: Protocols> Worker<P> {
    /// Counts this thread among those that wait, while the result lives.
    pub(super) fn join_waiters(&self) -> impl Drop {
        lock(&self.sleep.waiters).polling += 1;
        self.recall_progress_thread();
        scopeguard::guard(self, |worker| {
            let mut waiters = lock(&worker.sleep.waiters);
            if waiters.polling == 1
                && let Some(successor) = waiters.following.pop()
            {
                return successor.wake();
            }
            waiters.polling -= 1;
            if waiters.polling == 0 && std::mem::take(&mut waiters.is_timer_stopped) {
                worker.progress_thread.restart_timer();
            }
        })
    }

    /// Follows finding a cell in use: this thread's current poll must not end in sleep.
    #[cold]
    pub(super) fn stay_awake(&self) {
        if self.sleep.leader.load(Relaxed) == thread::id() {
            self.sleep.is_woken.store(true, Relaxed);
        }
        if self.is_progress_thread() {
            self.sleep.recall();
        }
    }

    /// Signals a change that a sleeping thread, or one about to sleep, may be waiting for.
    #[inline(always)]
    pub(crate) fn wake(&self) {
        // Pairs with the heavy barrier in `try_sleep`: either the sleeper's last poll sees what this
        // thread did, or this thread sees that there is a leader.
        barrier::light();
        if self.sleep.leader.load(Relaxed) != 0 {
            self.sleep.wake_leader();
        }
    }

    /// Whether a change was made since the leader's last poll began.
    pub(crate) fn is_woken(&self) -> bool {
        self.sleep.is_woken.load(Relaxed)
    }

    /// Whether this poll may be the last until something arrives: a thread is about to sleep, or a
    /// simulator drives the engine.
    #[inline(always)]
    pub(crate) fn may_sleep(&self) -> bool {
        let leader = self.sleep.leader.load(Relaxed);
        leader != 0 && (leader != self.progress_thread.id() || leader == thread::id())
            || self.sleep.doorbell.get().is_none()
    }

    /// Creates what sleeping needs, unless that has been done.
    pub(crate) fn prepare_to_sleep(&self) -> Result<BorrowedFd<'_>> {
        if let Some(doorbell) = self.sleep.doorbell.get() {
            return Ok(doorbell.as_fd());
        }
        match eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK) {
            Ok(doorbell) => Ok(self.sleep.doorbell.get_or_init(|| doorbell).as_fd()),
            Err(error) => fail!(NoMem, "cannot make an event descriptor: {error}; raise ulimit -n"),
        }
    }

    /// Sleeps unless there is a reason not to. Returns whether `done`, or whether anything happened.
    /// Only the progress thread has no `watchdog`.
    pub(super) fn try_sleep(
        &self,
        watchdog: Option<&Watchdog<'_, P>>,
        done: &mut dyn FnMut() -> bool,
    ) -> bool {
        let Ok(doorbell) = self.prepare_to_sleep() else { return false };
        let (leader, epoch) = self.sleep.try_lead();
        fence(SeqCst);
        // The progress thread ends with a real fence, so the program alone needs no more.
        if self.is_concurrent() || watchdog.is_none() {
            barrier::heavy();
        }
        if leader == 0 {
            // A panic must leave no follower waiting.
            scopeguard::defer!(self.sleep.end_epoch());
            return self.lead(Sleeping { epoch, doorbell }, watchdog, done);
        }
        // The progress thread neither follows nor has followers: it gives way.
        let Some(watchdog) = watchdog.filter(|_| leader != self.progress_thread.id()) else {
            self.wake();
            return false;
        };
        if done() {
            return true;
        }
        let limit = self.longest_sleep_of(watchdog).unwrap_or(Duration::MAX);
        watchdog.while_asleep(Asleep::InEpoch(epoch), || {
            let waiters = lock(&self.sleep.waiters);
            drop(self.sleep.epoch_ended.wait_timeout_while(waiters, limit, |it| it.epoch == epoch));
        });
        false
    }

    fn longest_sleep_of(&self, watchdog: &Watchdog<'_, P>) -> Option<Duration> {
        let may_be_missed = self.is_concurrent() && !barrier::is_available();
        watchdog.longest_sleep().into_iter().chain(may_be_missed.then_some(POLL_INTERVAL)).min()
    }

    /// Does what a waiting thread does last before it sleeps, and returns whether it would stay awake.
    /// A simulator at [`Threads::OneAtATime`](super::Threads) drives an engine with this alone.
    pub fn poll_before_sleep(&self, done: &mut dyn FnMut() -> bool) -> bool {
        self.sleep.try_lead();
        scopeguard::defer!(self.sleep.end_epoch());
        self.poll_everything(done) || self.is_woken()
    }

    fn poll_everything(&self, done: &mut dyn FnMut() -> bool) -> bool {
        done() || self.advance() || self.check_launcher()
    }

    fn lead(
        &self,
        sleeping: Sleeping<'_>,
        watchdog: Option<&Watchdog<'_, P>>,
        done: &mut dyn FnMut() -> bool,
    ) -> bool {
        let (began, mut sources, mut armed) = (self.now(), WakeSources::new(), VciSet::default());
        let is_in_use = self.on_vcis(self.vcis.all(), |vci| {
            let entered = match self.vcis.further(vci) {
                Some(it) => self.enter_or_stay_awake(&it.poller).map(|mut it| it.arm(&mut sources)),
                None => self
                    .enter_or_stay_awake(&self.poller)
                    .map(|mut it| sources.extend(it.arm(self))),
            };
            entered.map(|()| armed.0 |= VciSet::of(vci).0).is_none()
        });
        let happened = !is_in_use && self.poll_everything(done);
        if !is_in_use && !happened && !self.is_woken() {
            let own_limit = watchdog.and_then(|it| self.longest_sleep_of(it));
            let limit = self.longest_sleep().into_iter().chain(own_limit).min();
            sources.push(WakeSource { descriptor: None, limit });
            self.sleep.record_cost(self.now() - began);
            let block = || self.block(sleeping, &sources);
            match watchdog {
                Some(watchdog) => watchdog.while_asleep(Asleep::InEpoch(sleeping.epoch), block),
                None => self.block_progress_thread(block),
            }
        }
        // Followers poll again after this epoch, so nothing that wrote the doorbell is missed.
        let was_rung = rustix::io::read(sleeping.doorbell, &mut [0; 8]).is_ok();
        self.on_vcis(armed, |vci| {
            match self.vcis.further(vci) {
                Some(it) => self.with(&it.poller, |_, poller| poller.disarm()),
                None => self.with(&self.poller, |worker, poller| poller.disarm(worker)),
            }
            false
        });
        // Arming again at once beside a busy thread would make each of its messages a system call.
        happened || self.advance() || was_rung || is_in_use
    }

    /// Sleeps until one of `sources` or the doorbell ends that.
    fn block(&self, sleeping: Sleeping<'_>, sources: &[WakeSource]) {
        // SAFETY: transports keep their descriptors open, and are closed only when no thread waits.
        let borrow = |raw| unsafe { BorrowedFd::borrow_raw(raw) };
        let descriptors = sources.iter().filter_map(|source| source.descriptor.map(borrow));
        let readable = |descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN);
        let mut watched: SmallVec<[_; 8]> =
            descriptors.chain([sleeping.doorbell]).map(readable).collect();
        let limit = sources.iter().filter_map(|source| source.limit).min();
        let mut hooks = self.protocols.hooks().filter(|_| !self.is_progress_thread());
        if !hooks.any(|it| it.sleep(self, sleeping, &watched, limit)) {
            self.clock.sleep(&mut watched, limit);
        }
        self.record_idle();
    }

    /// Ends this process if its launcher has died, since no other process would.
    fn check_launcher(&self) -> bool {
        let Some(mut poller) = self.enter_or_stay_awake(&self.poller) else { return false };
        let received = poller.poll_launcher();
        if let Some(error) = poller.orphaned().filter(|_| !received && !self.is_progress_thread()) {
            eprintln!("twill: rank {}: {error}", self.me().rank);
            std::process::exit(1);
        }
        received
    }
}
