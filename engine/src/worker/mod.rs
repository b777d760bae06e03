//! The progress engine: transports, peers, requests, tasks, timers and waiting.
//!
//! A [`Worker`] knows no protocol. It delivers arrivals to its [`Protocols`], calls them for each
//! endpoint that has work, and polls the tasks that are ready.
//!
//! - `progress` is one round, and `poller` its receiving half.
//! - `wait` spins, yields and then goes to `sleep`. The `watchdog` lists the waits that are long.
//! - `follower` lets a thread sleep until its own request ends, while another polls.
//! - `progress_thread` polls while the program does not.
//! - `vci` has the virtual communication interfaces, which keep threads apart.
//! - `task` runs futures, `timer` wakes them by time, and `request` by completion.
//! - `cell` gives a thread access to shared state without a lock.
//! - `process_table` has the state for each peer, and `address` what a peer publishes.

#![expect(private_bounds, reason = "only this crate has protocols")]

/// Declares statics. Explored schedules run side by side and must replay, so each has its own.
macro_rules! statics {
    ($($(#[$meta:meta])* static $name:ident: $kind:ty = $first:expr;)*) => {$(
        #[cfg(not(shuttle))]
        $(#[$meta])*
        static $name: $kind = $first;
        #[cfg(shuttle)]
        static $name: std::thread::PerRun<$kind> = std::thread::PerRun(|| $first);
    )*};
}

mod address;
mod backoff;
mod cell;
mod follower;
mod hooks;
mod locality;
mod poller;
mod process_table;
mod progress;
mod progress_thread;
mod request;
mod sleep;
mod sparse;
mod task;
mod timer;
mod vci;
mod wait;
mod wait_reason;
mod watchdog;
mod yield_cost;

use std::{
    fmt,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

pub(crate) use address::EndpointAddress;
use crossbeam_utils::CachePadded;
pub(crate) use follower::{notify_all_followers, notify_followers, report_key};
pub(crate) use hooks::{Hooks, Protocols};
pub(crate) use poller::{ActiveTransports, Poller, VciPoller, WakeSources};
pub(crate) use process_table::{EndpointId, Peer, ProcessTable};
pub use request::{Completer, FailureWatch, Outcome, Request, Status};
pub(crate) use request::{Origin, Slot};
use rustix::event::{PollFd, Timespec, poll};
pub(crate) use sleep::Sleeping;
pub(crate) use task::{needs_no_wake, poll_again, until, yield_now};
pub(crate) use timer::Stopwatch;
use twill_bootstrap::{
    Bootstrap, Job,
    locality::{Domains, Survey, faked_kernel},
};
use twill_matching::Handover;
use twill_transport::{Transport, WorldName, settings::Settings};
pub(crate) use vci::{MOST_VCIS, VciSet};
pub(crate) use wait_reason::{
    Detail, WaitReason, collect_wait_reasons, is_collecting, report_wait_reason, with_wait_reason,
};
pub(crate) use watchdog::LongWait;

use crate::{
    Result,
    group::{Address, Group},
};

/// A source of time and of sleeps. A simulator's is virtual.
pub trait Clock: Send + Sync {
    /// The time since some fixed moment.
    fn now(&self) -> Duration;

    /// A number that changes every few milliseconds or sooner, and may be cheaper than the time.
    fn tick(&self) -> u32 {
        self.now().subsec_nanos()
    }

    /// Sleeps for up to `limit`, and returns how many of `watched` are ready. It may end early.
    fn sleep(&self, watched: &mut [PollFd<'_>], limit: Option<Duration>) -> usize {
        poll(watched, limit.and_then(|it| Timespec::try_from(it).ok()).as_ref()).unwrap_or(0)
    }
}

/// Whether threads may be inside an engine at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threads {
    /// MPI's single, funneled and serialized levels.
    OneAtATime,
    /// MPI's multiple level.
    Concurrent,
}

/// Takes a warning for the user, as [`warn_once_a_node`](twill_transport::log::warn_once_a_node) does.
type Warn = Box<dyn Fn(WorldName, &str, fmt::Arguments<'_>) + Send + Sync>;

/// The components that an engine is built from.
pub struct Parts {
    /// Its launcher.
    pub bootstrap: Box<dyn Bootstrap>,
    /// Its transports, in order of preference. It adds the one to itself.
    pub transports: Vec<Box<dyn Transport>>,
    /// Its clock.
    pub clock: Box<dyn Clock>,
    /// Its settings.
    pub settings: Settings,
    /// Where its warnings go, each with its world and a topic.
    pub warn: Warn,
}

/// The part of an [`Engine`](crate::raw::Engine) that makes progress, for the protocols `P`.
pub struct Worker<P: Protocols> {
    concurrent: AtomicBool,
    pub(crate) poller: CachePadded<Handover<Poller<P>>>,
    pub(crate) processes: ProcessTable<P>,
    pub(crate) protocols: P,
    pub(crate) vcis: vci::Vcis<P>,
    tasks: task::Tasks,
    timers: timer::Timers,
    /// Shared with wakers, which may outlive the worker.
    sleep: Arc<sleep::Sleep>,
    progress_thread: CachePadded<progress_thread::ProgressThread>,
    contention: CachePadded<wait::Contention>,
    pub(crate) long_waits: watchdog::LongWaits,
    pub(crate) clock: Box<dyn Clock>,
    /// As in this process's endpoint address.
    kernel: u64,
    domains: Domains,
    fault_tolerant: bool,
    job: Job,
    settings: Settings,
    warn: Warn,
    world: Group,
    me: Weak<Self>,
}

impl<P: Protocols> Worker<P> {
    /// Builds a worker and publishes its endpoint address, which waits for the rest of the world.
    ///
    /// # Safety
    /// As for [`Engine::new`](crate::raw::Engine::new).
    pub(crate) unsafe fn build(
        Parts { bootstrap, transports, clock, settings, warn }: Parts,
        threads: Threads,
        credit_per_peer: usize,
        protocols: impl FnOnce(&mut P::Routes) -> P,
    ) -> Result<Arc<Self>> {
        let job = bootstrap.job().clone();
        let name = job.identity.name;
        let mut poller = Poller::new(bootstrap, transports, credit_per_peer);
        let survey = Survey::begin(&mut *poller.bootstrap, &settings)?;
        let kernel = faked_kernel(poller.bootstrap.kernel(), name.rank(), &settings);
        poller.publish(kernel, survey.own)?;
        let domains = survey.finish(&mut *poller.bootstrap)?;
        let fault_tolerant = poller.bootstrap.watch_deaths()?;
        let sleep = Arc::default();
        Ok(Arc::new_cyclic(|me| Self {
            concurrent: AtomicBool::new(threads == Threads::Concurrent),
            protocols: protocols(&mut poller.routes),
            poller: Handover::new(poller).into(),
            processes: ProcessTable::new(name.world(), job.size),
            vcis: Default::default(),
            tasks: task::Tasks::new(Arc::clone(&sleep)),
            timers: Default::default(),
            sleep,
            progress_thread: Default::default(),
            contention: Default::default(),
            long_waits: Default::default(),
            clock,
            kernel,
            domains,
            fault_tolerant,
            world: Group::strided(Address::own(name.rank()), Address::own(0), 1, job.size),
            job,
            settings,
            warn,
            me: me.clone(),
        }))
    }

    /// Moves the engine to [`Threads::Concurrent`] for good.
    ///
    /// # Safety
    /// No other thread is using the engine, unless it is at that level already.
    pub unsafe fn allow_concurrent_threads(&self) {
        self.concurrent.store(true, Relaxed);
    }

    /// This process's place in its world.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// Whether the job goes on when a process dies.
    #[inline]
    pub fn is_fault_tolerant(&self) -> bool {
        self.fault_tolerant
    }

    /// The time on the engine's clock.
    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    /// The settings that the engine was given.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The processes that were launched together with this one.
    pub fn world_group(&self) -> Group {
        self.world.clone()
    }

    /// This process alone.
    pub fn self_group(&self) -> Group {
        Group::listed(self.me(), &[self.me()])
    }

    /// No process.
    pub fn empty_group(&self) -> Group {
        Group::listed(self.me(), &[])
    }

    /// Asks the launcher to end the job with `status`, and exits with it.
    pub fn abort(&self, status: i32, reason: &str) -> ! {
        twill_profile::interruption::interrupt(&format!(
            "rank {} aborted: {reason}",
            self.me().rank
        ));
        self.stop_progress_thread();
        // Called from a callback, or beside another thread, this may find the poller in use. The
        // launcher then gets only the exit status.
        match self.poller.enter() {
            Some(mut poller) => poller.bootstrap.abort(status, reason),
            None => {
                let reason = twill_diagnosis::visible_lines(reason);
                eprintln!("twill: rank {}: {reason}", self.me().rank);
            }
        }
        std::process::exit(status)
    }

    pub(crate) fn warn(&self, topic: &str, warning: fmt::Arguments<'_>) {
        (self.warn)(self.job.identity.name.world(), topic, warning);
    }

    /// This process's address.
    pub(crate) fn me(&self) -> Address {
        self.world.me()
    }

    /// Whether the program may make calls on several threads at once. At any level the progress
    /// thread may be making a round beside a call.
    #[inline(always)]
    pub(crate) fn is_concurrent(&self) -> bool {
        self.concurrent.load(Relaxed)
    }

    pub(crate) fn shared(&self) -> Arc<Self> {
        self.me.upgrade().expect("a worker in use is alive")
    }
}

/// Locks `mutex`. What Twill guards stays consistent if a thread panics, so poison is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
