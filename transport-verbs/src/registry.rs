//! Registration of the program's memory: bounded, and never kept longer than its pages are.
//!
//! An rkey covers one registered region, and is invalidated when that is dropped. A registration
//! for local use lasts for one fragment of a transfer, unless its memory is in a range that was
//! given to [`Registry::cache_registrations`].
//!
//! The VCIs of a process share one cache, and each link remembers what it has found there. So a
//! fragment whose registration is cached takes no lock, and one that has to ask the cache does not
//! wait for it. Only making room in a budget that is used up does.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, TryLockError, Weak,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use twill_transport::{Access, Error, Region, RegisteredMemory, Registry, RemoteKey, valgrind};

use crate::{
    device::{AccessFlags, MemoryRegion, ProtectionDomain},
    rail::Rail,
};

const MAX_REGISTRATIONS: usize = 1 << 14;
const MAX_CACHED: usize = 256;

pub struct Registrations {
    /// One for each rail.
    domains: Vec<ProtectionDomain>,
    count: Arc<Budget>,
    bytes: Arc<Budget>,
    /// Whether a `fork` leaves pinned pages with this process. If not, nothing is pinned.
    fork_safe: bool,
    cache: Mutex<Cache>,
    /// Counts the changes of the cacheable ranges. Written under the lock of `cache`.
    serial: AtomicU64,
}

#[derive(Default)]
struct Cache {
    /// The end of each cacheable range, by its start and a serial number.
    cacheable: BTreeMap<RangeId, usize>,
    /// Evicted from the back, by the clock algorithm.
    entries: VecDeque<CacheEntry>,
}

type RangeId = (usize, u64);

struct CacheEntry {
    range_id: RangeId,
    place: Place,
    registration: Arc<Registration>,
}

#[derive(Clone)]
struct Place {
    rail: usize,
    range: Range<usize>,
}

impl Place {
    fn covers(&self, rail: usize, range: &Range<usize>) -> bool {
        self.rail == rail && self.range.start <= range.start && range.end <= self.range.end
    }
}

impl Cache {
    /// The cacheable range that starts last before `address`, and its end. If that does not hold the
    /// address, the gap that does.
    fn range_at(&self, address: usize) -> Result<(RangeId, usize), Range<usize>> {
        let key = (address, u64::MAX);
        match self.cacheable.range(..=key).next_back() {
            Some((&range_id, &end)) if address < end => Ok((range_id, end)),
            before => {
                let after = self.cacheable.range(key..).next();
                Err(before.map_or(0, |(_, &end)| end)..after.map_or(usize::MAX, |(id, _)| id.0))
            }
        }
    }

    fn evict(&mut self) -> Option<CacheEntry> {
        let was_used = |entry: &&CacheEntry| entry.registration.was_used.swap(false, Relaxed);
        let used = self.entries.iter().rev().take_while(was_used).count();
        self.entries.rotate_right(used);
        // It is dropped after the lock, when its range may have been freed without finding it.
        self.entries.pop_back().inspect(|it| it.registration.is_cached.store(false, Relaxed))
    }
}

impl Drop for CacheEntry {
    fn drop(&mut self) {
        self.registration.is_cached.store(false, Relaxed);
    }
}

/// What one link has learnt from the cache. It keeps nothing registered.
#[derive(Default)]
pub struct KnownRegistrations {
    cached: Vec<(Place, Weak<Registration>)>,
    /// Addresses that were in no cacheable range at this [`Registrations::serial`].
    uncacheable: (u64, Range<usize>),
}

impl KnownRegistrations {
    fn find(&self, rail: usize, range: &Range<usize>) -> Option<Arc<Registration>> {
        let covering = self.cached.iter().filter(|(place, _)| place.covers(rail, range));
        let found =
            covering.filter_map(|(_, it)| it.upgrade()).find(|it| it.is_cached.load(Relaxed))?;
        found.was_used.store(true, Relaxed);
        Some(found)
    }

    fn add(&mut self, entry: &CacheEntry) -> Arc<Registration> {
        self.cached.retain(|(_, it)| it.strong_count() > 0);
        self.cached.push((entry.place.clone(), Arc::downgrade(&entry.registration)));
        entry.registration.clone()
    }
}

/// A registration that counts against the budgets.
#[repr(align(64))]
pub struct Registration {
    pub memory_region: MemoryRegion,
    /// A fragment in flight may keep it alive when other pages of it have gone. This is cleared before
    /// they do, and so before any transfer starts on their successors.
    is_cached: AtomicBool,
    /// Since eviction last passed it over.
    was_used: AtomicBool,
    _shares: [Share; 2],
}

pub struct Budget(AtomicUsize);

pub struct Share(Arc<Budget>, usize);

impl Budget {
    pub fn new(amount: usize) -> Arc<Self> {
        Arc::new(Self(amount.into()))
    }

    pub fn take(self: &Arc<Self>, amount: usize) -> Option<Share> {
        self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(amount)).ok()?;
        Some(Share(self.clone(), amount))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.0.fetch_add(self.1, Relaxed);
    }
}

impl Registrations {
    pub fn new(rails: &[Rail], bytes: usize, fork_safe: bool) -> Arc<Self> {
        let domains: Vec<_> = rails.iter().map(|rail| rail.domain.clone()).collect();
        // Other processes share the device.
        let limits = domains.iter().map(|domain| domain.device().attributes().registrations / 2);
        let count = limits.fold(MAX_REGISTRATIONS, |count, limit| count.min(limit as usize));
        let (count, bytes) = (Budget::new(count), Budget::new(bytes));
        Arc::new(Self {
            domains,
            count,
            bytes,
            fork_safe,
            cache: Mutex::default(),
            serial: 0.into(),
        })
    }

    /// Registers `region` for this process's own requests on `rail`, or finds it registered.
    ///
    /// # Safety
    /// The region keeps its pages until the result is dropped.
    pub unsafe fn local(
        &self,
        known: &mut KnownRegistrations,
        rail: usize,
        region: Region,
        permissions: AccessFlags,
    ) -> Option<Arc<Registration>> {
        let range = addresses(region);
        if let Some(registration) = known.find(rail, &range) {
            return Some(registration);
        }
        // SAFETY: the caller's promise, and after it that made to `cache_registrations`.
        let register =
            |permissions| unsafe { self.register(rail, region, permissions) }.ok().map(Arc::new);
        let (serial, uncacheable) = &known.uncacheable;
        if *serial == self.serial.load(Relaxed) && uncacheable.contains(&range.start) {
            return register(permissions);
        }
        let Some(cache) = self.try_cache() else { return register(permissions) };
        if let Some(entry) = cache.entries.iter().find(|entry| entry.place.covers(rail, &range)) {
            return Some(known.add(entry));
        }
        let range_id = match cache.range_at(range.start) {
            Ok((range_id, end)) => (range.end <= end).then_some(range_id),
            Err(gap) => {
                known.uncacheable = (self.serial.load(Relaxed), gap);
                None
            }
        };
        drop(cache);
        // A cached registration is pinned for writing, or a later store could replace the page
        // through copy-on-write.
        let Some(registration) = range_id.and_then(|_| register(AccessFlags::LOCAL_WRITE)) else {
            return register(permissions);
        };
        if let Some(mut cache) = self.try_cache()
            && let Some(range_id) = range_id.filter(|it| cache.cacheable.contains_key(it))
        {
            let evicted = (cache.entries.len() == MAX_CACHED).then(|| cache.evict());
            let entry = CacheEntry { range_id, place: Place { rail, range }, registration };
            entry.registration.is_cached.store(true, Relaxed);
            let registration = known.add(&entry);
            cache.entries.push_front(entry);
            drop((cache, evicted));
            return Some(registration);
        }
        Some(registration)
    }

    /// Registers `region`, evicting cached registrations until it fits.
    ///
    /// # Safety
    /// As for [`ProtectionDomain::register`].
    unsafe fn register(
        &self,
        rail: usize,
        region: Region,
        allow: AccessFlags,
    ) -> Result<Registration, String> {
        if !self.fork_safe {
            return Err("another library registered memory before fork support was on".into());
        }
        loop {
            let why = match self.count.take(1).zip(self.bytes.take(region.len)) {
                // SAFETY: the caller's promise.
                Some(shares) => match unsafe { self.domains[rail].register(region, allow) } {
                    Ok(memory_region) => {
                        let (is_cached, was_used, _shares) =
                            (false.into(), false.into(), shares.into());
                        return Ok(Registration { memory_region, is_cached, was_used, _shares });
                    }
                    Err(error) => error.to_string(),
                },
                None => "the share of registrations or of locked memory is used up".into(),
            };
            let evicted = self.cache().evict();
            if evicted.is_none() {
                return Err(format!("{} bytes cannot be registered: {why}", region.len));
            }
        }
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn try_cache(&self) -> Option<MutexGuard<'_, Cache>> {
        match self.cache.try_lock() {
            Ok(cache) => Some(cache),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

fn addresses(region: Region) -> Range<usize> {
    region.start.addr()..region.start.addr() + region.len
}

/// The [`Registry`] that the engine sees.
pub struct VerbsRegistry(pub Arc<Registrations>);

impl Registry for VerbsRegistry {
    unsafe fn register(&self, region: Region, access: Access) -> Result<RegisteredMemory, Error> {
        let mut key = RemoteKey { address: region.start as u64, ..RemoteKey::default() };
        if region.len == 0 {
            return Ok(RegisteredMemory { key, guard: None });
        }
        if access == Access::ReadWrite {
            valgrind::mark_defined(region);
        }
        let mut registrations = Vec::with_capacity(self.0.domains.len());
        for (rail, domain) in self.0.domains.iter().enumerate() {
            let permissions = match (access, rail) {
                (Access::ReadWrite, 0) => AccessFlags::all(domain.device()),
                // Without local write, pinning would take a page that was never written to be the
                // shared zero page, and miss the program's later stores.
                (Access::ReadWrite, _) => AccessFlags::REMOTE_READ | AccessFlags::LOCAL_WRITE,
                (Access::Read, _) => AccessFlags::REMOTE_READ,
            };
            // SAFETY: the caller's promise.
            let registration = unsafe { self.0.register(rail, region, permissions) }
                .inspect_err(|reason| tracing::debug!(rail, reason, "registration refused"))
                .map_err(Error::Refused)?;
            key.rkeys[rail] = registration.memory_region.remote_key();
            registrations.push(registration);
        }
        Ok(RegisteredMemory { key, guard: Some(Box::new(Held(registrations))) })
    }

    unsafe fn cache_registrations(&self, region: Region) -> Option<Box<dyn Send + Sync>> {
        let (mut cache, range) = (self.0.cache(), addresses(region));
        let range_id = (range.start, self.0.serial.fetch_add(1, Relaxed));
        cache.cacheable.insert(range_id, range.end);
        Some(Box::new(CacheGuard(self.0.clone(), range_id)))
    }
}

impl twill_transport::Registration for Held {}
struct Held(#[allow(dead_code)] Vec<Registration>);

struct CacheGuard(Arc<Registrations>, RangeId);

impl Drop for CacheGuard {
    fn drop(&mut self) {
        let mut cache = self.0.cache();
        self.0.serial.fetch_add(1, Relaxed);
        cache.cacheable.remove(&self.1);
        cache.entries.retain(|entry| entry.range_id != self.1);
    }
}
