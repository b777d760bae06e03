//! The cached registrations, by rail and address.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::Registration;

const MAX_ENTRIES: usize = 1024;

/// A range that was given to [`Registry::cache_registrations`](twill_transport::Registry), as its
/// start and a serial number.
pub type Promise = (usize, u64);

/// Whoever takes registrations out drops them after the cache's lock, since deregistering is slow.
pub type Removed = Vec<Arc<Registration>>;

#[derive(Default)]
pub struct Cache {
    /// Entries may overlap, but none contains another. So the last that starts at or before an
    /// address also reaches furthest.
    entries: BTreeMap<(usize, usize), Arc<Registration>>,
    bytes: usize,
    /// Where the clock algorithm goes on.
    hand: (usize, usize),
    /// The end of each range that keeps its pages.
    promises: BTreeMap<Promise, usize>,
    serial: u64,
}

impl Cache {
    pub fn find(&self, rail: usize, range: &Range<usize>) -> Option<&Arc<Registration>> {
        let (_, last) = self.entries.range((rail, 0)..=(rail, range.start)).next_back()?;
        (range.end <= last.range.end).then_some(last)
    }

    pub fn overlapping(
        &self,
        rail: usize,
        range: &Range<usize>,
    ) -> impl Iterator<Item = &Arc<Registration>> {
        let before = self.entries.range((rail, 0)..(rail, range.end)).rev();
        before.map(|(_, entry)| entry).take_while(|entry| entry.range.end > range.start)
    }

    /// Adds an entry, and takes out what must go for the cache to stay within `most_bytes`.
    pub fn insert(&mut self, new: Arc<Registration>, most_bytes: usize) -> Removed {
        if new.is_stale() || new.promise.is_some_and(|it| !self.promises.contains_key(&it)) {
            return Vec::new();
        }
        let contains = |a: &Range<usize>, b: &Range<usize>| a.start <= b.start && b.end <= a.end;
        let nested = self
            .overlapping(new.rail, &new.range)
            .filter(|old| contains(&old.range, &new.range) || contains(&new.range, &old.range));
        let nested: Vec<_> = nested.map(|old| (old.rail, old.range.start)).collect();
        let mut removed: Removed = nested.into_iter().filter_map(|key| self.remove(key)).collect();
        while self.entries.len() >= MAX_ENTRIES || self.bytes + new.range.len() > most_bytes {
            let Some(evicted) = self.evict() else { return removed };
            removed.push(evicted);
        }
        self.bytes += new.range.len();
        self.entries.insert((new.rail, new.range.start), new);
        removed
    }

    fn remove(&mut self, key: (usize, usize)) -> Option<Arc<Registration>> {
        self.entries.remove(&key).inspect(|entry| self.bytes -= entry.range.len())
    }

    /// Takes out an entry that no transfer uses, and if possible none has used lately.
    pub fn evict(&mut self) -> Option<Arc<Registration>> {
        let turn = self.entries.range(self.hand..).chain(self.entries.range(..self.hand));
        let mut idle = turn.clone().chain(turn).filter(|(_, entry)| Arc::strong_count(entry) == 1);
        self.hand = *idle.find(|(_, entry)| !entry.was_used.swap(false, Relaxed))?.0;
        self.remove(self.hand)
    }

    pub fn remove_if(&mut self, is_due: impl Fn(&Registration) -> bool) -> Removed {
        let due = self.entries.iter().filter(|(_, entry)| is_due(entry)).map(|(key, _)| *key);
        due.collect::<Vec<_>>().into_iter().filter_map(|key| self.remove(key)).collect()
    }

    /// The promise that starts last before `range`, if it holds it.
    pub fn promise_for(&self, range: &Range<usize>) -> Option<Promise> {
        let (promise, end) = self.promises.range(..=(range.start, u64::MAX)).next_back()?;
        (range.end <= *end).then_some(*promise)
    }

    pub fn add_promise(&mut self, range: Range<usize>) -> Promise {
        self.serial += 1;
        self.promises.insert((range.start, self.serial), range.end);
        (range.start, self.serial)
    }

    pub fn end_promise(&mut self, promise: Promise) -> Removed {
        self.promises.remove(&promise);
        self.remove_if(|entry| entry.promise == Some(promise))
    }
}
