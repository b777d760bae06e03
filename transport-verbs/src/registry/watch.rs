//! Notices when pages leave the address space, with no hook in any allocator.
//!
//! Take a [`Watch`] before pinning pages, and ask [`Watch::is_current`] before each use of them.
//!
//! Whole mappings are registered with userfaultfd, since registering a part would split one, and
//! `mremap` refuses a range that spans two. So any `free` in the process may wait for the thread that
//! reads the events. That thread therefore takes no lock and never allocates: it puts them in a queue.

mod interpose;
mod mappings;
mod userfaultfd;

use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    process, ptr,
    sync::{
        Arc, Mutex, MutexGuard, Weak,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crossbeam_queue::ArrayQueue;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    mm::{self, MapFlags, ProtFlags},
    param::page_size,
};
use twill_transport::{descriptors, threads, valgrind};
use userfaultfd::Userfaultfd;

use crate::{lock, resources::Eventfd};

/// A mapping can have only one userfaultfd, so a process has one watcher.
static WATCHER: Mutex<Weak<Watcher>> = Mutex::new(Weak::new());
/// The process that has one, or 0. A forked child has the descriptor, but not the thread.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// Pages have gone by a call that gives no event.
static HAS_SILENT_CHANGE: AtomicBool = AtomicBool::new(false);

pub struct Watcher {
    events: Arc<Events>,
    state: Mutex<State>,
    /// A registered page, which is never touched.
    sentinel: Range<usize>,
    thread: Option<JoinHandle<()>>,
    /// The count of [`Events::queued`] that has been applied.
    applied: AtomicU64,
}

/// What the reading thread shares.
struct Events {
    source: Userfaultfd,
    changed: ArrayQueue<Range<usize>>,
    /// An event did not fit in the queue, so any page may have changed.
    has_overflowed: AtomicBool,
    /// Odd from before the thread reads, which lets the changing call return, until it has queued.
    /// It is 0 until the thread runs.
    rounds: AtomicU64,
    queued: AtomicU64,
    stop: Eventfd,
    on_change: Eventfd,
}

struct State {
    /// The end of each range that is registered and anonymous, by its start. None overlap.
    registered: BTreeMap<usize, usize>,
    watches: Vec<Weak<Pages>>,
    /// By a hash of its address, how often a buffer has needed its mapping to be looked up since a
    /// watch on it was last reused.
    lookups: [(usize, u32); 64],
}

/// Some pages, and whether they are still the ones that were there at first.
pub struct Watch {
    watcher: Arc<Watcher>,
    pages: Arc<Pages>,
}

struct Pages {
    range: Range<usize>,
    is_stale: AtomicBool,
    was_reused: AtomicBool,
}

impl Watcher {
    /// The process's watcher. If this starts it, it notifies `on_change` after each change.
    pub fn get(on_change: &Eventfd) -> io::Result<Arc<Self>> {
        let mut known = match Self::current() {
            Ok(watcher) => return Ok(watcher),
            Err(none) => none,
        };
        if valgrind::is_running() {
            return Err(io::Error::other("Valgrind does not know userfaultfd"));
        }
        if interpose::is_bypassed() {
            return Err(io::Error::other("the program has a userfaultfd of its own"));
        }
        let events = Arc::new(Events {
            source: Userfaultfd::open()?,
            changed: ArrayQueue::new(1024),
            has_overflowed: false.into(),
            rounds: 0.into(),
            queued: 0.into(),
            stop: Eventfd::new()?,
            on_change: on_change.clone(),
        });
        descriptors::announce(&events.source);
        // SAFETY: the kernel chooses the address. With no access it merges with no watched mapping.
        let page = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), page_size(), ProtFlags::empty(), MapFlags::PRIVATE)
        }?;
        let shared = events.clone();
        let thread = Some(threads::spawn("twill-unmaps", move || shared.read())?);
        // It cannot start while this thread is in a constructor that `dlopen` runs.
        let began = Instant::now();
        while events.rounds.load(SeqCst) == 0 && began.elapsed() < Duration::from_millis(100) {
            thread::yield_now();
        }
        OWNER.store(process::id(), SeqCst);
        let (registered, watches) = Default::default();
        let state = Mutex::new(State { registered, watches, lookups: [(0, 0); 64] });
        let sentinel = page.expose_provenance()..page.addr() + page_size();
        let watcher = Self { events, state, sentinel, thread, applied: 0.into() };
        if let Err(error) = watcher.events.source.register(&watcher.sentinel) {
            drop(known);
            return Err(error);
        }
        let watcher = Arc::new(watcher);
        *known = Arc::downgrade(&watcher);
        Ok(watcher)
    }

    /// The watcher, or else the lock under which there is none. It waits for one that is ending.
    fn current() -> Result<Arc<Self>, MutexGuard<'static, Weak<Self>>> {
        loop {
            let known = lock(&WATCHER);
            if OWNER.load(SeqCst) != process::id() {
                return Err(known);
            }
            if let Some(watcher) = known.upgrade() {
                return Ok(watcher);
            }
            drop(known);
            thread::yield_now();
        }
    }

    /// Whether `bytes` can be watched. It may say no to save time.
    pub fn can_watch(&self, bytes: &Range<usize>) -> bool {
        self.apply_events();
        self.cover(&mut lock(&self.state), bytes).is_some()
    }

    /// Watches the pages of `bytes`. Unless they are all the caller's `own`, so that no other thread
    /// changes them meanwhile, their mappings must be registered already.
    pub fn watch(self: &Arc<Self>, bytes: &Range<usize>, own: bool) -> Option<Watch> {
        // The record of what is registered may be from an earlier mapping at this address.
        self.catch_up().then_some(())?;
        let mut state = lock(&self.state);
        let range = if own {
            self.cover(&mut state, bytes)
        } else {
            pages_of(bytes).filter(|it| state.has(it))
        }?;
        let pages = Arc::new(Pages { range, is_stale: false.into(), was_reused: false.into() });
        if state.watches.len() == state.watches.capacity() {
            state.watches.retain(|it| it.strong_count() > 0);
        }
        state.watches.push(Arc::downgrade(&pages));
        Some(Watch { watcher: self.clone(), pages })
    }

    /// Registers the mappings of `bytes` unless they are, and returns the pages to watch.
    fn cover(&self, state: &mut State, bytes: &Range<usize>) -> Option<Range<usize>> {
        // Starting a thread frees memory, which would wait for itself once anything is registered.
        let pages = pages_of(bytes).filter(|_| self.events.rounds.load(SeqCst) > 0)?;
        if state.has(&pages) {
            return Some(pages);
        }
        // Reading the list of mappings takes as long as a registration. So back off from a buffer
        // that cannot be watched, or is mapped anew for each use.
        let lookups = state.lookups_of(pages.start);
        *lookups += 1;
        if *lookups > 8 && !lookups.is_power_of_two() && !lookups.is_multiple_of(256) {
            return None;
        }
        let around = mappings::anonymous_around(&pages)?;
        self.events.source.register(&around).ok()?;
        // Another thread may have replaced a part just before, which gave no event.
        let still = mappings::anonymous_around(&pages)?;
        state.add(around.start.max(still.start).min(pages.start)..around.end.min(still.end));
        Some(pages)
    }

    /// Applies every change that began before this call. Returns false if one is still under way.
    fn catch_up(&self) -> bool {
        if self.events.source.check_for_changes(&self.sentinel).is_err() {
            return false;
        }
        let round = self.events.rounds.load(SeqCst);
        while round % 2 == 1 && self.events.rounds.load(SeqCst) == round {
            thread::yield_now();
        }
        self.apply_events();
        true
    }

    /// Marks the watches that the queued events are about. Returns a count that changes with each.
    pub fn apply_events(&self) -> u64 {
        let (is_silent, queued) = (HAS_SILENT_CHANGE.load(SeqCst), self.events.queued.load(SeqCst));
        if is_silent || self.applied.load(SeqCst) < queued {
            let mut state = lock(&self.state);
            if HAS_SILENT_CHANGE.load(SeqCst) {
                // Until this is applied, other threads must come here and wait.
                self.events.queued.fetch_add(1, SeqCst);
                HAS_SILENT_CHANGE.store(false, SeqCst);
                state.remove(&(0..usize::MAX));
            }
            // No more than it held on entry, since this may itself free watched memory.
            for _ in 0..self.events.changed.len() {
                self.events.changed.pop().inspect(|pages| state.remove(pages));
            }
            if self.events.has_overflowed.swap(false, SeqCst) {
                state.remove(&(0..usize::MAX));
            }
            self.applied.fetch_max(queued, SeqCst);
        }
        queued
    }

    /// Runs `call` while none of `pages` is registered.
    fn without<T>(pages: Range<usize>, call: impl FnOnce() -> T) -> T {
        let is_owner = OWNER.load(SeqCst) == process::id();
        let Some(watcher) = is_owner.then(|| Self::current().ok()).flatten() else { return call() };
        let mut state = lock(&watcher.state);
        state.remove(&pages);
        watcher.events.queued.fetch_add(1, SeqCst);
        watcher.events.on_change.notify();
        let parts =
            mappings::anonymous().map(|it| it.start.max(pages.start)..it.end.min(pages.end));
        parts.filter(|it| !it.is_empty()).for_each(|it| watcher.events.source.unregister(&it));
        call()
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if OWNER.load(SeqCst) != process::id() {
            return std::mem::forget(thread);
        }
        let (_no_successor, source) = (lock(&WATCHER), &self.events.source);
        // Closing would unregister nothing while a forked child has the descriptor.
        mappings::anonymous().for_each(|pages| source.unregister(&pages));
        let is_changing = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        while source.check_for_changes(&self.sentinel).is_err_and(is_changing) {
            thread::yield_now();
        }
        self.events.stop.notify();
        thread.map(JoinHandle::join);
        OWNER.store(0, SeqCst);
        // SAFETY: it is this watcher's own page.
        _ = unsafe {
            mm::munmap(ptr::with_exposed_provenance_mut(self.sentinel.start), page_size())
        };
    }
}

impl Events {
    fn read(&self) {
        self.rounds.store(2, SeqCst);
        loop {
            let mut sources =
                [PollFd::new(&self.source, PollFlags::IN), PollFd::new(&self.stop, PollFlags::IN)];
            if poll(&mut sources, None).is_ok() && !sources[1].revents().is_empty() {
                return;
            }
            self.rounds.fetch_add(1, SeqCst);
            let read = self.source.read_events(|pages| {
                self.has_overflowed.fetch_or(self.changed.push(pages).is_err(), SeqCst);
            });
            self.queued.fetch_add(1, SeqCst);
            self.rounds.fetch_add(1, SeqCst);
            if read == Err(Errno::BADF) {
                return;
            }
            self.on_change.notify();
        }
    }
}

impl State {
    fn has(&self, pages: &Range<usize>) -> bool {
        self.registered.range(..=pages.start).next_back().is_some_and(|(_, &end)| pages.end <= end)
    }

    /// Takes out the ranges that overlap or touch `pages`, and returns what they all span.
    fn take_around(&mut self, pages: &Range<usize>) -> Range<usize> {
        let mut span = pages.clone();
        while let Some((&start, &end)) = self.registered.range(..=pages.end).next_back()
            && end >= pages.start
        {
            self.registered.remove(&start);
            span = span.start.min(start)..span.end.max(end);
        }
        span
    }

    fn add(&mut self, pages: Range<usize>) {
        let span = self.take_around(&pages);
        self.registered.insert(span.start, span.end);
    }

    /// Notes that `pages` have changed.
    fn remove(&mut self, pages: &Range<usize>) {
        let span = self.take_around(pages);
        let rest = [(span.start, pages.start), (pages.end, span.end)];
        self.registered.extend(rest.into_iter().filter(|(start, end)| start < end));
        let mut watches = std::mem::take(&mut self.watches);
        watches.retain(|watch| {
            let Some(watch) = watch.upgrade() else { return false };
            let overlaps = watch.range.start < pages.end && pages.start < watch.range.end;
            watch.is_stale.fetch_or(overlaps, SeqCst);
            if overlaps && watch.was_reused.load(SeqCst) {
                *self.lookups_of(watch.range.start) = 0;
            }
            !overlaps
        });
        self.watches = watches;
    }

    fn lookups_of(&mut self, address: usize) -> &mut u32 {
        let hash = (address as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58;
        let slot = &mut self.lookups[hash as usize];
        if slot.0 != address {
            *slot = (address, 0);
        }
        &mut slot.1
    }
}

impl Watch {
    /// Whether the pages are certainly still there. It takes one system call.
    pub fn is_current(&self) -> bool {
        let is_current = self.watcher.catch_up() && !self.is_stale();
        if is_current && !self.pages.was_reused.load(SeqCst) {
            self.pages.was_reused.store(true, SeqCst);
        }
        is_current
    }

    /// Whether any of the pages is known to have gone.
    pub fn is_stale(&self) -> bool {
        self.pages.is_stale.load(SeqCst)
    }
}

fn pages_of(bytes: &Range<usize>) -> Option<Range<usize>> {
    let page = page_size();
    Some(bytes.start / page * page..bytes.end.checked_next_multiple_of(page)?)
}

#[cfg(test)]
mod tests;
