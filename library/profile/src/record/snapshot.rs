//! Turns what the threads have recorded into this process's part of the profile.

use std::{
    collections::BTreeMap,
    fs,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{
    RUN, Run,
    thread::{Event, LOGS, Log, SiteTally, Tables, Tally},
};
use crate::{
    Cause, Class, Cost, Function, Part, Profile, Rank, Region, Site, Size, Spread, timeline,
};

/// A signal handler may abort the job in a thread that holds a lock.
const PATIENCE: Duration = Duration::from_millis(500);

/// The calls of `rank` so far, with those that have not ended. The engine adds the rest.
pub fn snapshot(rank: u32) -> Part {
    let Some(run) = RUN.get() else { return Part::default() };
    let logs = soon(|| LOGS.try_lock().ok()).map(|it| it.clone()).unwrap_or_default();
    let threads: Vec<_> = logs.iter().filter_map(|log| tables_of(run, log)).collect();
    let elapsed = run.elapsed(run.clock.raw());
    let cost = |tally: Tally| Cost {
        calls: tally.calls,
        bytes: tally.bytes,
        seconds: Spread::of(rank, run.seconds(tally.ticks)),
        waiting: run.seconds(tally.waiting),
    };
    let (mut part, mut total, mut file) = (Part::default(), Tally::default(), 0);
    let mut functions = BTreeMap::<_, (Class, SiteTally)>::new();
    let sites = soon(|| run.sites.try_lock().ok()).map(|it| it.clone()).unwrap_or_default();
    let mut names = vec![""; sites.len()];
    for ((name, location), (id, class)) in sites {
        names[id.0 as usize] = name;
        let mut site = SiteTally::default();
        threads
            .iter()
            .filter_map(|it| it.sites.get(id.0 as usize))
            .for_each(|it| add(&mut site, it));
        if site.tally.calls > 0 {
            total.add(site.tally);
            file += if class == Class::File { site.tally.ticks - site.tally.waiting } else { 0 };
            add(&mut functions.entry(name).or_insert((class, SiteTally::default())).1, &site);
            let cause = |&(rank, ticks)| Cause { rank, seconds: run.seconds(ticks) };
            let (cost, waited_for) =
                (cost(site.tally), site.waited_for.iter().map(cause).collect());
            part.profile.sites.push(Site { function: name.into(), location, cost, waited_for });
        }
    }
    for (name, (class, SiteTally { tally, sizes, .. })) in functions {
        let size = |(at, [calls, ticks]): (usize, [u64; 2])| Size {
            up_to: (1 << at) / 2,
            calls,
            seconds: run.seconds(ticks),
        };
        let sizes = sizes.into_iter().enumerate().map(size).filter(|it| it.calls > 0).collect();
        part.profile.functions.push(Function {
            name: name.into(),
            class,
            cost: cost(tally),
            sizes,
        });
    }
    let mut regions = BTreeMap::<_, (u64, u64, Tally)>::new();
    for (thread, tables) in (0..).zip(&threads) {
        for (&rank, &ticks) in &tables.waited_for {
            *part.caused.entry(rank).or_default() += run.seconds(ticks);
        }
        for (name, region) in &tables.regions {
            let (entries, ticks, mpi) = regions.entry(name).or_default();
            (*entries, *ticks) = (*entries + region.entries, *ticks + region.ticks);
            mpi.add(region.mpi);
        }
        part.events.extend(tables.events.iter().map(|it| timeline::Event {
            name: names.get(it.site as usize).copied().unwrap_or_default().into(),
            rank,
            thread,
            began: run.epoch.as_nanos() as u64 + run.clock.delta_as_nanos(run.began, it.began),
            seconds: run.seconds(it.ticks),
            waiting: run.seconds(it.waiting),
            bytes: it.bytes,
        }));
    }
    let region = |(name, (entries, ticks, mpi)): (&String, _)| {
        let seconds = Spread::of(rank, run.seconds(ticks));
        Region { name: name.clone(), entries, seconds, mpi: cost(mpi) }
    };
    // A thread that only asks for its rank would dilute every share.
    let count = threads.iter().filter(|it| it.total.ticks > elapsed / 100).count().max(1);
    let own = Rank {
        rank,
        cpus: status_field("Cpus_allowed_list:"),
        threads: count as u32,
        seconds: run.seconds(total.ticks.max(elapsed * count as u64)),
        mpi: run.seconds(total.ticks),
        waiting: run.seconds(total.waiting),
        file: run.seconds(file),
        preempted: (preempted() - run.preempted).clamp(0.0, run.seconds(elapsed)),
        calls: total.calls,
        ..Rank::default()
    };
    part.profile = Profile {
        version: env!("CARGO_PKG_VERSION").into(),
        command: std::env::args_os().map(|it| it.to_string_lossy().into()).collect(),
        started: run.epoch.as_secs(),
        ranks: vec![own],
        regions: regions.into_iter().map(region).collect(),
        ..part.profile
    };
    part
}

/// A copy of a thread's tables, in which its current call ends now.
fn tables_of(run: &Run, log: &Log) -> Option<Tables> {
    let owned = soon(|| log.tables.enter())?;
    let (mut tables, began, now) =
        (Tables::clone(&owned), log.began.load(Relaxed), run.clock.raw());
    if began != 0 && run.paused_at.load(Relaxed) == 0 {
        let (site, ticks) = (log.site.load(Relaxed), now.saturating_sub(began));
        let idle = Some(log.idle_since.load(Relaxed)).filter(|it| *it != 0);
        let waiting = log.waiting.load(Relaxed) + idle.map_or(0, |it| now.saturating_sub(it));
        tables.add(run, Event { site, began, ticks, waiting: waiting.min(ticks), bytes: None });
    }
    Some(tables)
}

fn add(sum: &mut SiteTally, other: &SiteTally) {
    sum.tally.add(other.tally);
    sum.sizes.resize(sum.sizes.len().max(other.sizes.len()), [0; 2]);
    for (sum, other) in sum.sizes.iter_mut().zip(&other.sizes) {
        *sum = [sum[0] + other[0], sum[1] + other[1]];
    }
    sum.waited_for.extend(&other.waited_for);
}

fn soon<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            None if Instant::now() < deadline => std::thread::yield_now(),
            outcome => return outcome,
        }
    }
}

/// The seconds for which the first thread has been ready to run without a processor.
pub(super) fn preempted() -> f64 {
    let text = fs::read_to_string("/proc/self/schedstat").unwrap_or_default();
    text.split(' ').nth(1).and_then(|it| it.parse().ok()).unwrap_or(0.0) / 1e9
}

fn status_field(name: &str) -> String {
    let text = fs::read_to_string("/proc/self/status").unwrap_or_default();
    text.lines().find_map(|it| it.strip_prefix(name)).unwrap_or_default().trim().into()
}
