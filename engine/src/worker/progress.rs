//! One round of progress. Nothing in it blocks.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use twill_matching::thread::{as_guest, is_guest};
use twill_profile::record;

use super::{EndpointId, Protocols, VciSet, Worker, vci::Schedule};

/// The longest that a busy process goes without slow-path progress, which accepts connections.
pub(super) const SLOW_PATH_INTERVAL: Duration = Duration::from_millis(2);

impl<P: Protocols> Worker<P> {
    /// Makes one round of progress without waiting or yielding, and returns whether anything
    /// happened.
    pub fn advance(&self) -> bool {
        if !is_guest() {
            self.vcis.first.count_round();
        }
        let happened = self.on_vcis(self.vcis.all(), |vci| self.poll_vci(vci))
            | self.run_ready_tasks()
            | self.on_vcis(self.vcis.all(), |vci| self.progress_slow_on(vci, Duration::ZERO));
        self.wake_if(happened)
    }

    /// One round, for a caller that had no need to wait.
    #[cold]
    pub(crate) fn progress_once(&self) {
        self.round();
    }

    #[inline(always)]
    pub(super) fn round(&self) -> bool {
        if self.vcis.are_in_use() {
            return self.round_on_vcis();
        }
        let mut happened = self.enter_or_stay_awake(&self.poller).is_some_and(
            #[inline(always)]
            |mut poller| poller.poll(self),
        );
        if self.vcis.first.count_round() {
            happened |= self.progress_slow_while_busy();
        }
        if self.has_scheduled_work() {
            happened |= self.advance_endpoints(&self.vcis.first) | self.run_ready_tasks();
        }
        self.wake_if(happened)
    }

    #[inline(never)]
    fn round_on_vcis(&self) -> bool {
        let (attended, may_be_guest) = self.vcis.begin_round();
        let (mut happened, mut is_slow) = (false, false);
        for vci in attended {
            happened |= self.poll_vci(vci);
            is_slow |= self.vcis.schedule(vci).count_round();
        }
        if is_slow {
            happened |= self.progress_slow_while_busy();
        }
        if may_be_guest && !happened {
            happened = self.on_vcis(self.vcis.neglected(), |vci| self.poll_vci(vci));
        }
        self.wake_if(happened | self.run_ready_tasks())
    }

    #[inline(always)]
    fn wake_if(&self, happened: bool) -> bool {
        if happened {
            self.wake();
        }
        happened
    }

    /// Calls `work` for each of `vcis`, as a guest on those that this thread does not attend. Returns
    /// whether any call gave true.
    pub(super) fn on_vcis(&self, vcis: VciSet, mut work: impl FnMut(u8) -> bool) -> bool {
        if !self.vcis.are_in_use() {
            return vcis != VciSet::default() && work(0);
        }
        let others = vcis.without(self.vcis.attended());
        let mut on_each = |vcis: VciSet| vcis.fold(false, |any, vci| any | work(vci));
        on_each(vcis.without(others)) | as_guest(|| on_each(others))
    }

    #[inline(always)]
    fn poll_vci(&self, vci: u8) -> bool {
        let delivered = match self.vcis.further(vci) {
            Some(it) => self.enter_or_stay_awake(&it.poller).is_some_and(|mut it| it.poll(self)),
            None => self.enter_or_stay_awake(&self.poller).is_some_and(|mut it| it.poll(self)),
        };
        delivered | self.advance_endpoints(self.vcis.schedule(vci))
    }

    /// Has every round call [`Protocols::advance`] for an endpoint, until that returns that it is idle.
    pub(crate) fn schedule_endpoint(&self, id: EndpointId) {
        self.with(&self.vcis.schedule(id.vci()).busy, move |worker, busy| {
            busy.push(id);
            worker.vcis.schedule(id.vci()).has_busy.store(true, Relaxed);
        });
        self.wake();
    }

    /// Frees the spare capacity of the tables that can have an entry for each peer, unless they are in use.
    pub(crate) fn shrink_idle_tables(&self) {
        self.shrink_tasks();
        self.poller.enter().into_iter().for_each(|mut it| it.shrink());
        let lists = self.vcis.all().filter_map(|vci| self.vcis.schedule(vci).busy.enter());
        lists.for_each(|mut it| it.shrink_to_fit());
    }

    pub(crate) fn has_busy_endpoints(&self) -> bool {
        self.vcis.all().any(|vci| self.vcis.schedule(vci).has_busy.load(Relaxed))
    }

    /// Whether the first VCI or the tasks have any.
    #[inline(always)]
    pub(super) fn has_scheduled_work(&self) -> bool {
        self.vcis.first.has_busy.load(Relaxed) | self.tasks.has_work()
    }

    /// Advances the busy endpoints and the ready tasks, and returns whether anything happened.
    pub(crate) fn run_scheduled_work(&self) -> bool {
        self.on_vcis(self.vcis.all(), |vci| self.advance_endpoints(self.vcis.schedule(vci)))
            | self.run_ready_tasks()
    }

    #[inline(always)]
    fn run_ready_tasks(&self) -> bool {
        self.tasks.has_work() && self.run_tasks()
    }

    #[inline(always)]
    fn advance_endpoints(&self, schedule: &Schedule) -> bool {
        schedule.has_busy.load(Relaxed) && self.advance_busy_endpoints(schedule)
    }

    #[inline(never)]
    fn advance_busy_endpoints(&self, schedule: &Schedule) -> bool {
        let Some(mut busy) = self.enter_or_stay_awake(&schedule.busy) else { return false };
        let mut happened = false;
        busy.retain(|&id| {
            let endpoint = self.enter_or_stay_awake(&self.processes.peer(id).endpoint);
            let (moved, again) = endpoint.map_or((false, true), |mut it| P::advance(self, &mut it));
            if moved && record::is_on() {
                record::waits::heard_from(id.peer().own_rank());
            }
            happened |= moved;
            again
        });
        if busy.is_empty() {
            schedule.has_busy.store(false, Relaxed);
        }
        happened
    }

    /// Makes slow-path progress on each VCI that this thread attends or that is neglected, unless
    /// that was done less than `interval` ago.
    pub(super) fn progress_slow_every(&self, interval: Duration) -> bool {
        if !self.vcis.are_in_use() {
            return self.wake_if(self.progress_slow_on(0, interval));
        }
        self.vcis.review(self.now());
        let (attended, neglected) = (self.vcis.attended(), self.vcis.neglected());
        let happened = self.on_vcis(VciSet(attended.0 | neglected.0), |vci| {
            self.is_slow_progress_due(vci, interval).is_some()
                && self.poll_vci(vci) | self.progress_slow_on(vci, interval)
        });
        self.wake_if(happened)
    }

    /// The time, if it is.
    fn is_slow_progress_due(&self, vci: u8, interval: Duration) -> Option<Duration> {
        let last = Duration::from_nanos(self.vcis.schedule(vci).last_slow_progress.load(Relaxed));
        Some(self.now()).filter(|now| now.saturating_sub(last) >= interval)
    }

    pub(super) fn progress_slow_on(&self, vci: u8, interval: Duration) -> bool {
        let Some(now) = self.is_slow_progress_due(vci, interval) else { return false };
        let happened = match self.vcis.further(vci) {
            Some(it) => self.enter_or_stay_awake(&it.poller).map(|mut it| it.progress_slow(self)),
            None => {
                self.enter_or_stay_awake(&self.poller).map(|mut it| it.progress_slow(self, now))
            }
        };
        let Some(happened) = happened else { return false };
        self.vcis.schedule(vci).last_slow_progress.store(now.as_nanos() as u64, Relaxed);
        if vci == 0 {
            self.fire_timers(now);
        }
        if !self.is_progress_thread() {
            self.postpone_progress_thread(now);
            let hooks = self.protocols.hooks().filter(|_| vci == 0);
            hooks.for_each(|it| it.after_progress_slow(self, now));
        }
        happened
    }

    #[cold]
    fn progress_slow_while_busy(&self) -> bool {
        self.progress_slow_every(SLOW_PATH_INTERVAL)
    }
}
