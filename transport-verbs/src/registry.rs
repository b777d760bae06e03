//! Registration of the program's memory: bounded, cached, and never used after its pages have gone.
//!
//! A registration is cached if its pages are promised to stay ([`Registry::cache_registrations`]), or
//! else if they can be [watched](watch). Peers can read what is cached, but never write it: a window
//! has a registration of its own.

mod cache;
mod watch;

use std::{
    io,
    ops::Range,
    sync::{
        Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
        atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed},
    },
};

use cache::{Cache, Promise};
use smallvec::SmallVec;
use twill_transport::{
    Access, Error, REGISTRATION_MISSES, Region, RegisteredMemory, Registry, RemoteKey, valgrind,
};
use watch::{Watch, Watcher};

use crate::{
    Options,
    budget::{Budget, Share},
    device::{AccessFlags, ForkSupport, MemoryRegion, ProtectionDomain},
    rail::Rail,
    resources::Eventfd,
    select::MAX_PORTS,
    sizes::Sizes,
    thresholds::{Costs, Thresholds},
};

/// In a [`RemoteKey`], for a rail on which the memory is not registered.
pub const NO_KEY: u32 = u32::MAX;

const MAX_REGISTRATIONS: usize = 1 << 14;
/// Overlapping registrations are merged up to this length, or twice that of the new one. Without a
/// limit, a sweep over an array would pin its start again at every step.
const MAX_MERGED: usize = 2 << 20;

pub struct Registrations {
    /// One for each rail.
    domains: Vec<ProtectionDomain>,
    /// The rails on which peers may read a message's buffer, as bits.
    read_on: AtomicU8,
    count: Arc<Budget>,
    bytes: Arc<Budget>,
    cached_bytes: usize,
    /// With none, a `fork` could take pinned pages from this process, and nothing is pinned.
    fork_support: Option<ForkSupport>,
    /// What bulk data is registered with, besides its permissions.
    bulk: AccessFlags,
    cache: RwLock<Cache>,
    /// Started by the first large message.
    watcher: OnceLock<Result<Arc<Watcher>, String>>,
    /// What [`Watcher::apply_events`] returned when stale entries were last released.
    released_at: AtomicU64,
    /// Wakes the control thread.
    on_change: Eventfd,
    thresholds: OnceLock<Thresholds>,
    megabits: u32,
}

/// A registration that counts against the budgets.
pub struct Registration {
    pub memory_region: MemoryRegion,
    rail: usize,
    range: Range<usize>,
    /// A cached one has either of these.
    promise: Option<Promise>,
    watch: Option<Watch>,
    /// Since eviction last passed it over.
    was_used: AtomicBool,
    _shares: [Share; 2],
}

impl Registration {
    fn is_stale(&self) -> bool {
        self.watch.as_ref().is_some_and(Watch::is_stale)
    }
}

impl Registrations {
    pub fn new(
        rails: &[Rail],
        sizes: &Sizes,
        options: &Options,
        fork_support: Option<ForkSupport>,
        on_change: Eventfd,
    ) -> Arc<Self> {
        let domains: Vec<_> = rails.iter().map(|rail| rail.domain.clone()).collect();
        // Other processes share the device.
        let limits = domains.iter().map(|domain| domain.device().attributes().registrations / 2);
        let count = limits.fold(MAX_REGISTRATIONS, |count, limit| count.min(limit as usize));
        let preferred = || rails.iter().enumerate().filter(|(_, rail)| !rail.address.is_standby());
        let megabits = preferred().map(|(_, rail)| rail.address.megabits()).sum();
        let unwatched = match (options.registration_cache, fork_support) {
            (false, _) => Some("TWILL_VERBS_REGISTRATION_CACHE is off"),
            // A child would lack pages that the program has long used for something else.
            (_, Some(ForkSupport::Hidden)) => {
                Some("registered pages are hidden from a forked child")
            }
            _ => None,
        };
        Arc::new(Self {
            domains,
            read_on: preferred().fold(0, |rails, (index, _)| rails | 1 << index).into(),
            count: Budget::new(count),
            bytes: Budget::new(sizes.pinned_bytes),
            cached_bytes: sizes.cached_bytes,
            fork_support,
            bulk: match options.relaxed_ordering {
                true => AccessFlags::RELAXED_ORDERING,
                false => AccessFlags::LOCAL_READ,
            },
            cache: RwLock::default(),
            watcher: unwatched.map_or_else(OnceLock::new, |why| Err(why.into()).into()),
            released_at: 0.into(),
            on_change,
            thresholds: options
                .costs
                .map_or_else(OnceLock::new, |it| Thresholds::new(it, megabits).into()),
            megabits,
        })
    }

    /// The first call measures, for about a millisecond.
    pub fn thresholds(&self) -> &Thresholds {
        self.thresholds.get_or_init(|| {
            let measured = self.fork_support.and_then(|_| Costs::measure(&self.domains[0]).ok());
            let thresholds = Thresholds::new(measured.unwrap_or(Costs::MODEL), self.megabits);
            tracing::debug!(?thresholds, "thresholds derived");
            thresholds
        })
    }

    /// The watcher, or why there is none.
    pub fn watcher(&self) -> Result<&Arc<Watcher>, &str> {
        let start = || {
            let started = Watcher::get(&self.on_change).map_err(|it| format!("userfaultfd: {it}"));
            started.inspect_err(|reason| tracing::debug!(reason, "memory cannot be watched"))
        };
        self.watcher.get_or_init(start).as_ref().map_err(String::as_str)
    }

    /// Notes that a connection uses `rail`, so that buffers are registered there from now on.
    pub fn use_rail(&self, rail: usize) {
        self.read_on.fetch_or(1 << rail, Relaxed);
    }

    /// Whether a registration of `region` is cached, or probably would be.
    pub fn is_cacheable(&self, region: Region) -> bool {
        let range = addresses(region);
        let is_known = {
            let cache = self.read();
            cache.find(0, &range).is_some_and(|it| !it.is_stale())
                || cache.promise_for(&range).is_some()
        };
        is_known
            || range.len() <= self.cached_bytes
                && self.watcher().is_ok_and(|it| it.can_watch(&range))
    }

    /// Finds or makes a cached registration that holds `region`. It allows every local use, and
    /// reads by peers.
    ///
    /// # Safety
    /// The region keeps its pages until the result is dropped.
    pub unsafe fn cached(&self, rail: usize, region: Region) -> Option<Arc<Registration>> {
        let mut range = addresses(region);
        loop {
            let Some(found) = self.read().find(rail, &range).cloned() else { break };
            if found.watch.as_ref().is_none_or(Watch::is_current) {
                found.was_used.store(true, Relaxed);
                return Some(found);
            }
            // If it is not stale, another thread is changing a mapping right now.
            found.is_stale().then_some(())?;
            drop(self.remove_if(Registration::is_stale));
        }
        REGISTRATION_MISSES.fetch_add(1, Relaxed);
        (range.len() <= self.cached_bytes).then_some(())?;
        let (promise, merged) = self.merge(rail, &range);
        let span = merged.iter().fold(range.clone(), |span, it| {
            span.start.min(it.range.start)..span.end.max(it.range.end)
        });
        let watch = |range: &_, own| match promise {
            Some(_) => Some(None),
            None => self.watcher().ok()?.watch(range, own).map(Some),
        };
        // The neighbours' pages are not the caller's. If their own watches are intact once the new one
        // is in place, no change to them has gone unseen.
        let widened = (span != range && (promise.is_some() || watch(&range, true).is_some()))
            .then(|| watch(&span, false))
            .flatten();
        let watch = match widened.filter(|_| !merged.iter().any(|it| it.is_stale())) {
            Some(watch) => {
                range = span;
                watch
            }
            None => watch(&range, true)?,
        };
        drop(merged);
        // It is pinned for writing, or a later store could replace a page through copy-on-write.
        let permissions = AccessFlags::LOCAL_WRITE | AccessFlags::REMOTE_READ | self.bulk;
        let region = Region { start: region.start.with_addr(range.start), len: range.len() };
        // SAFETY: it is handed out only while its pages are there, and peers only read.
        let made = unsafe { self.register(rail, region, permissions) }.ok()?;
        let made = Arc::new(Registration { promise, watch, ..made });
        let removed = self.write().insert(made.clone(), self.cached_bytes);
        drop(removed);
        Some(made)
    }

    /// The promise that holds `range`, and the entries to register again with it as one.
    fn merge(
        &self,
        rail: usize,
        range: &Range<usize>,
    ) -> (Option<Promise>, Vec<Arc<Registration>>) {
        let (cache, most) = (self.read(), MAX_MERGED.max(2 * range.len()).min(self.cached_bytes));
        let (promise, mut span) = (cache.promise_for(range), range.clone());
        let merged = cache.overlapping(rail, range).filter(|entry| {
            let wider = span.start.min(entry.range.start)..span.end.max(entry.range.end);
            let fits = entry.promise == promise && !entry.is_stale() && wider.len() <= most;
            span = if fits { wider } else { span.clone() };
            fits
        });
        (promise, merged.cloned().collect())
    }

    /// Registers `region` for one transfer.
    ///
    /// # Safety
    /// As for [`ProtectionDomain::register`].
    pub unsafe fn uncached(
        &self,
        rail: usize,
        region: Region,
        permissions: AccessFlags,
    ) -> Result<Arc<Registration>, String> {
        // SAFETY: the caller's promise.
        unsafe { self.register(rail, region, permissions | self.bulk) }.map(Arc::new)
    }

    /// Registers `region`, evicting cached registrations until it fits.
    ///
    /// # Safety
    /// As for [`ProtectionDomain::register`].
    unsafe fn register(
        &self,
        rail: usize,
        region: Region,
        permissions: AccessFlags,
    ) -> Result<Registration, String> {
        if self.fork_support.is_none() {
            return Err("another library registered memory before fork support was on".into());
        }
        let register = || {
            let shares = self.count.take(1).zip(self.bytes.take(region.len));
            let _shares = shares.ok_or(io::Error::from_raw_os_error(libc::ENOMEM))?.into();
            // SAFETY: the caller's promise.
            let memory_region = unsafe { self.domains[rail].register(region, permissions) }?;
            let (range, promise, watch, was_used) = (addresses(region), None, None, false.into());
            Ok(Registration { memory_region, rail, range, promise, watch, was_used, _shares })
        };
        let made = match region.len <= self.bytes.total() {
            true => self.making_room(register).map_err(|error| error.to_string()),
            false => Err("that is over a quarter of the locked-memory limit".into()),
        };
        made.map_err(|why| format!("{} bytes cannot be registered: {why}", region.len))
    }

    /// Runs `make`, again after each eviction while it runs out of locked memory or registrations.
    pub fn making_room<T>(&self, mut make: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match make() {
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EAGAIN)) => {
                    let evicted = self.write().evict();
                    evicted.ok_or(error)?;
                }
                made => return made,
            }
        }
    }

    /// Unpins what the program has unmapped, so that its memory is really freed.
    pub fn release_stale(&self) {
        let Some(Ok(watcher)) = self.watcher.get() else { return };
        let events = watcher.apply_events();
        if self.released_at.swap(events, Relaxed) != events {
            drop(self.remove_if(Registration::is_stale));
        }
    }

    fn remove_if(&self, is_due: impl Fn(&Registration) -> bool) -> cache::Removed {
        self.write().remove_if(is_due)
    }

    fn read(&self) -> RwLockReadGuard<'_, Cache> {
        self.cache.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Cache> {
        self.cache.write().unwrap_or_else(PoisonError::into_inner)
    }
}

fn addresses(region: Region) -> Range<usize> {
    region.start.addr()..region.start.addr() + region.len
}

/// The [`Registry`] that the engine sees.
pub struct VerbsRegistry(pub Arc<Registrations>);

impl Registry for VerbsRegistry {
    unsafe fn register(&self, region: Region, access: Access) -> Result<RegisteredMemory, Error> {
        let mut key = RemoteKey { address: region.start as u64, rkeys: [NO_KEY; MAX_PORTS] };
        if region.len == 0 {
            return Ok(RegisteredMemory { key, guard: None });
        }
        if access == Access::ReadWrite {
            valgrind::mark_defined(region);
        }
        let (registrations, mut held) = (&self.0, SmallVec::new());
        for (rail, domain) in registrations.domains.iter().enumerate() {
            let is_needed = registrations.read_on.load(Relaxed) & 1 << rail != 0;
            // SAFETY: the caller's promise.
            let registration = unsafe {
                match access {
                    Access::Read if !is_needed => continue,
                    Access::Read => registrations.cached(rail, region).map_or_else(
                        || registrations.uncached(rail, region, AccessFlags::REMOTE_READ),
                        Ok,
                    ),
                    // Not relaxed: a window's program may poll on what was put last.
                    Access::ReadWrite => registrations
                        .register(rail, region, AccessFlags::all(domain.device()))
                        .map(Arc::new),
                }
            };
            match registration {
                Ok(registration) => {
                    key.rkeys[rail] = registration.memory_region.remote_key();
                    held.push(registration);
                }
                Err(_) if !is_needed => {}
                Err(reason) => {
                    tracing::debug!(rail, reason, "registration refused");
                    return Err(Error::Refused(reason));
                }
            }
        }
        Ok(RegisteredMemory { key, guard: Some(Box::new(Held(self.0.clone(), held))) })
    }

    unsafe fn cache_registrations(&self, region: Region) -> Option<Box<dyn Send + Sync>> {
        let promise = self.0.write().add_promise(addresses(region));
        Some(Box::new(Promised(self.0.clone(), promise)))
    }
}

struct Held(Arc<Registrations>, SmallVec<[Arc<Registration>; MAX_PORTS]>);

impl twill_transport::Registration for Held {
    fn revoke(&self) {
        drop(self.0.remove_if(|entry| self.1.iter().any(|held| std::ptr::eq(&**held, entry))));
    }
}

struct Promised(Arc<Registrations>, Promise);

impl Drop for Promised {
    fn drop(&mut self) {
        let removed = self.0.write().end_promise(self.1);
        drop(removed);
    }
}
