//! What one thread records. Times are in ticks of the run's clock.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;
use twill_matching::{Handover, Owner};

use super::{RUN, Routine, Run, SiteId, lock, regions::Regions, waits::Waits};
use crate::{Class, Location};

/// The most ranks that a thread blames for the waiting at one site.
const MOST_CAUSES: usize = 16;

pub(super) type Line = &'static std::panic::Location<'static>;

/// Every log. One that no thread has is given to the next, so threads that come and go add none.
pub(super) static LOGS: Mutex<Vec<Arc<Log>>> = Mutex::new(Vec::new());

thread_local!(static THREAD: Thread = Thread::new());

/// The part that another thread reads, perhaps in the middle of a call.
#[repr(align(128))]
pub(super) struct Log {
    /// A mutex would make each call wait until its message's stores have left the core.
    pub(super) tables: Handover<Tables>,
    /// When the current call began, or 0.
    pub(super) began: AtomicU64,
    pub(super) site: AtomicU32,
    /// The current call's waiting, and when the wait that is not yet part of that began, or 0.
    pub(super) waiting: AtomicU64,
    pub(super) idle_since: AtomicU64,
}

#[derive(Clone, Default)]
pub(super) struct Tables {
    /// By [`SiteId`].
    pub(super) sites: Vec<SiteTally>,
    /// By the rank that was waited for.
    pub(super) waited_for: FxHashMap<u32, u64>,
    pub(super) total: Tally,
    pub(super) regions: BTreeMap<String, super::regions::RegionTally>,
    pub(super) events: Vec<Event>,
    /// A shorter call is no event.
    shortest_event: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) calls: u64,
    pub(super) bytes: u64,
    pub(super) ticks: u64,
    pub(super) waiting: u64,
}

#[derive(Clone, Default)]
pub(super) struct SiteTally {
    pub(super) tally: Tally,
    /// Calls and ticks: of no bytes, and then up to each power of two.
    pub(super) sizes: Vec<[u64; 2]>,
    pub(super) waited_for: Vec<(u32, u64)>,
}

#[derive(Clone, Copy)]
pub(super) struct Event {
    pub(super) site: u32,
    pub(super) began: u64,
    pub(super) ticks: u64,
    pub(super) waiting: u64,
    pub(super) bytes: Option<u64>,
}

pub(super) struct Thread {
    pub(super) log: Arc<Log>,
    pub(super) waits: Waits,
    pub(super) regions: RefCell<Regions>,
    depth: Cell<u32>,
    given: Cell<Option<u64>>,
    received: Cell<u64>,
    lines: RefCell<FxHashMap<[usize; 2], Option<SiteId>>>,
}

/// Does nothing in a thread that is ending.
#[inline(always)]
pub(super) fn with_thread(work: impl FnOnce(&Run, &Thread)) {
    if let Some(run) = RUN.get() {
        let _ = THREAD.try_with(|thread| work(run, thread));
    }
}

impl Thread {
    fn new() -> Self {
        let mut logs = lock(&LOGS);
        let log = logs.iter().find(|it| Arc::strong_count(it) == 1).cloned().unwrap_or_else(|| {
            let (tables, (began, site, waiting, idle_since)) =
                (Handover::new(Tables::default()), Default::default());
            logs.push(Arc::new(Log { tables, began, site, waiting, idle_since }));
            Arc::clone(&logs[logs.len() - 1])
        });
        let (waits, regions, depth, given, received, lines) = Default::default();
        Self { log, waits, regions, depth, given, received, lines }
    }

    /// It waits only while another thread copies them.
    #[inline(always)]
    pub(super) fn tables(&self) -> Owner<'_, Tables> {
        loop {
            match self.log.tables.enter() {
                Some(tables) => return tables,
                None => std::thread::yield_now(),
            }
        }
    }

    pub(super) fn is_in_call(&self) -> bool {
        self.depth.get() > 0
    }

    pub(super) fn site_at(&self, routine: &'static Routine, line: Line) -> Option<SiteId> {
        let key = [std::ptr::from_ref(routine).addr(), std::ptr::from_ref(line).addr()];
        *self.lines.borrow_mut().entry(key).or_insert_with(|| {
            let (file, line) = (Some(line.file().into()), Some(line.line()));
            super::site(routine, Location { file, line, ..Location::default() })
        })
    }

    #[inline(always)]
    pub(super) fn enter(
        &self,
        run: &Run,
        class: Class,
        bytes: Option<u64>,
        site: impl FnOnce() -> Option<SiteId>,
    ) {
        if self.depth.replace(self.depth.get() + 1) == 0
            && let Some(SiteId(site)) = site()
        {
            self.given.set(bytes);
            self.received.set(0);
            self.waits.reset(class);
            self.log.site.store(site, Relaxed);
            self.log.waiting.store(0, Relaxed);
            self.log.began.store(run.clock.raw(), Relaxed);
        }
    }

    pub(super) fn add_received(&self, bytes: u64) {
        self.received.set(self.received.get().saturating_add(bytes));
    }

    #[inline(always)]
    pub(super) fn leave(&self, run: &Run) {
        let began = self.log.began.load(Relaxed);
        if self.depth.replace(self.depth.get().saturating_sub(1)) != 1 || began == 0 {
            return;
        }
        let (ticks, site) = (run.clock.raw().saturating_sub(began), self.log.site.load(Relaxed));
        let waiting = self.waits.finish(&self.log, ticks);
        let bytes = self.given.get().or(Some(self.received.get()).filter(|it| *it > 0));
        let mut tables = self.tables();
        // As their owner, so that a reader counts the call once.
        self.log.began.store(0, Relaxed);
        if run.paused_at.load(Relaxed) == 0 {
            tables.add(run, Event { site, began, ticks, waiting, bytes });
            self.waits.causes(|rank, ticks| tables.blame(site, rank, ticks));
        }
    }
}

impl Tally {
    #[inline(always)]
    pub(super) fn add(&mut self, other: Self) {
        self.calls += other.calls;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.ticks += other.ticks;
        self.waiting += other.waiting;
    }
}

impl Tables {
    #[inline(always)]
    pub(super) fn add(&mut self, run: &Run, event: Event) {
        let Event { site, ticks, waiting, bytes, .. } = event;
        let call = Tally { calls: 1, bytes: bytes.unwrap_or(0), ticks, waiting };
        self.total.add(call);
        let site = at(&mut self.sites, site as usize);
        site.tally.add(call);
        if let Some(bytes) = bytes {
            let size = bytes.min(1 << 62).checked_sub(1).map_or(0, |it| 65 - it.leading_zeros());
            let size = at(&mut site.sizes, size as usize);
            *size = [size[0] + 1, size[1] + ticks];
        }
        if run.most_events > 0 && ticks >= self.shortest_event {
            self.add_event(run.most_events, event);
        }
    }

    /// A full timeline drops its shorter half, so it always covers the whole run.
    #[inline(never)]
    fn add_event(&mut self, most: usize, event: Event) {
        self.events.push(event);
        if self.events.len() > most {
            let longer_first = |it: &Event| std::cmp::Reverse(it.ticks);
            self.shortest_event =
                self.events.select_nth_unstable_by_key(most / 2, longer_first).1.ticks;
            self.events.truncate(most / 2);
        }
    }

    /// A full list forgets its least entry, which a rank that is often late soon outgrows.
    fn blame(&mut self, site: u32, rank: u32, ticks: u64) {
        *self.waited_for.entry(rank).or_default() += ticks;
        let causes = &mut at(&mut self.sites, site as usize).waited_for;
        if let Some(cause) = causes.iter_mut().find(|it| it.0 == rank) {
            cause.1 += ticks;
        } else if causes.len() < MOST_CAUSES {
            causes.push((rank, ticks));
        } else if let Some(least) = causes.iter_mut().min_by_key(|it| it.1) {
            *least = (rank, ticks);
        }
    }
}

#[inline(always)]
fn at<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
    if index >= list.len() {
        list.resize_with(index + 1, T::default);
    }
    &mut list[index]
}
