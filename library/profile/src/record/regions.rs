//! Regions of a thread. Each is the difference of two readings of its totals, so calls pay nothing.

use std::collections::VecDeque;

use super::thread::{Tally, with_thread};

/// Beyond so many open regions the outermost is forgotten: a program may never end some.
const MOST_OPEN: usize = 64;
/// Regions with further names count under [`OTHERS`].
const MOST_NAMES: usize = 256;
const OTHERS: &str = "(others)";

/// The open ones: each one's key, with the elapsed ticks and the totals at its beginning.
pub(super) type Regions = VecDeque<(u32, u64, Tally)>;

#[derive(Clone, Copy, Default)]
pub(super) struct RegionTally {
    pub(super) entries: u64,
    pub(super) ticks: u64,
    pub(super) mpi: Tally,
}

/// Begins a region, which gets its name when it ends.
pub fn begin_region(key: u32) {
    with_thread(|run, thread| {
        let mut open = thread.regions.borrow_mut();
        if open.len() == MOST_OPEN {
            open.pop_front();
        }
        open.push_back((key, run.elapsed(run.clock.raw()), thread.tables().total));
    });
}

/// Ends the innermost region that began with `key`, if there is one.
pub fn end_region(key: u32, name: impl FnOnce() -> String) {
    with_thread(|run, thread| {
        let mut open = thread.regions.borrow_mut();
        let found = open.iter().rposition(|it| it.0 == key).and_then(|at| open.remove(at));
        let Some((_, began, before)) = found else { return };
        let (ticks, name) = (run.elapsed(run.clock.raw()).saturating_sub(began), name());
        let mut tables = thread.tables();
        let total = tables.total;
        let has_room = tables.regions.len() < MOST_NAMES || tables.regions.contains_key(&name);
        let region = tables.regions.entry(if has_room { name } else { OTHERS.into() }).or_default();
        region.entries += 1;
        region.ticks += ticks;
        region.mpi.add(Tally {
            calls: total.calls - before.calls,
            bytes: total.bytes - before.bytes,
            ticks: total.ticks - before.ticks,
            waiting: total.waiting - before.waiting,
        });
    });
}
