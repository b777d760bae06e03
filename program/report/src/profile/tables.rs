//! A profile's tables, for both the terminal and the page. A share is of all ranks' time.

use std::{cmp::Reverse, collections::BTreeMap};

use twill_profile::{Class, Cost, Profile, Rank, Site, Spread};

use super::{PARTS, bin_name, clip, host, layout, parts, percent, time};
use crate::show::{
    hosts,
    table::{Cell, Table, row},
    units::{Unit, date, size},
};

/// The rows of a table that picks the largest of very many.
const LARGEST: usize = 8;
/// A rank is listed as late from this share of the job's time.
const LATE: f64 = 0.001;
const COST_COLUMNS: [&str; 7] = ["time", "waiting", "calls", "bytes", "rank min", "mean", "max"];

fn seconds(seconds: f64) -> Cell {
    Cell::number(time(seconds))
}

fn share(part: f64, whole: f64) -> Cell {
    Cell::number(percent(part, whole))
}

fn count(count: u64) -> Cell {
    Cell::value(Unit::Count, count as f64)
}

fn bytes(bytes: u64) -> Cell {
    if bytes == 0 { Cell::number("") } else { Cell::value(Unit::Volume, bytes as f64) }
}

fn spread_cells(it: &Spread) -> [Cell; 3] {
    [it.min, it.mean(), it.max].map(seconds)
}

fn cost_cells(cost: &Cost, whole: f64) -> Vec<Cell> {
    let shares = [cost.seconds.total, cost.waiting].map(|part| share(part, whole));
    [&shares[..], &[count(cost.calls), bytes(cost.bytes)], &spread_cells(&cost.seconds)].concat()
}

pub fn functions(profile: &Profile) -> Table {
    let whole = profile.seconds();
    let rows = profile.functions.iter().map(|it| {
        let slowest = Cell::number(it.cost.seconds.max_rank);
        let each = seconds(it.cost.seconds.total / it.cost.calls as f64);
        [row![clip(&it.name)], cost_cells(&it.cost, whole), row![slowest, each]].concat()
    });
    let columns = [&["function"][..], &COST_COLUMNS, &["at rank", "per call"]].concat();
    Table::new("Functions", &columns, rows)
}

/// As in `MPI_Send at solver.c:88`.
pub fn site_name(site: &Site) -> String {
    clip(&format!("{} at {}", site.function, site.location))
}

pub fn sites(profile: &Profile) -> Table {
    let whole = profile.seconds();
    let rows = profile.sites.iter().map(|it| {
        let late = it.waited_for.iter().take(3);
        let late =
            late.map(|late| format!("{} ({})", late.rank, percent(late.seconds, it.cost.waiting)));
        let late = late.collect::<Vec<_>>().join(", ");
        [row![site_name(it)], cost_cells(&it.cost, whole), row![late]].concat()
    });
    Table::new("Call sites", &[&["call"][..], &COST_COLUMNS, &["waited for rank"]].concat(), rows)
}

pub fn regions(profile: &Profile) -> Table {
    let whole = profile.seconds();
    let rows = profile.regions.iter().map(|it| {
        let shares = [it.seconds.total, it.mpi.seconds.total, it.mpi.waiting];
        let counts = [count(it.entries), count(it.mpi.calls), bytes(it.mpi.bytes)];
        let shares = shares.map(|part| share(part, whole));
        [&row![clip(&it.name)][..], &shares, &counts, &spread_cells(&it.seconds)].concat()
    });
    let columns = ["region", "time", "in MPI", "waiting", "entries", "calls", "bytes"];
    Table::new("Regions", &[&columns[..], &COST_COLUMNS[4..]].concat(), rows)
}

/// The bandwidth is that of all ranks together, in the time of the slowest.
pub fn files(profile: &Profile) -> Table {
    let whole = profile.seconds();
    let rows = profile.functions.iter().filter(|it| it.class == Class::File).map(|it| {
        let Cost { calls, bytes: all, seconds, .. } = it.cost;
        let each = bytes(all.checked_div(calls).unwrap_or(0));
        let rate = Cell::value(Unit::Bandwidth, (all > 0).then(|| all as f64 / seconds.max));
        [&row![clip(&it.name)][..], &cost_cells(&it.cost, whole)[..4], &[each, rate]].concat()
    });
    let columns = [&["function"][..], &COST_COLUMNS[..4], &["per call", "bandwidth"]].concat();
    Table::new("File I/O", &columns, rows)
}

/// The least, the median and the most of each figure of a rank.
pub fn spread(profile: &Profile) -> Table {
    let line = |name: &str, unit: Unit, value: &dyn Fn(&Rank) -> f64| {
        let scale = if unit == Unit::Time { 1e9 } else { 1.0 };
        let mut all: Vec<_> = profile.ranks.iter().map(|it| (scale * value(it), it.rank)).collect();
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (least, most) = (*all.first()?, *all.last().filter(|most| most.0 > 0.0)?);
        let median = all[(all.len() - 1) / 2].0.midpoint(all[all.len() / 2].0);
        let [min, median, max] = [least.0, median, most.0].map(|it| Cell::value(unit, it));
        let [low, high] = [least, most].map(|it| match least.0 < most.0 {
            true => Cell::number(it.1),
            false => Cell::number(""),
        });
        Some(row![name, min, low, median, max, high])
    };
    let times = (0..).zip(PARTS).map(|(at, name)| line(name, Unit::Time, &|it| parts(it)[at]));
    let rest = [
        line("without a processor", Unit::Time, &|it| it.preempted),
        line("calls", Unit::Count, &|it| it.calls as f64),
        line("sent", Unit::Volume, &|it| it.sent as f64),
        line("peers", Unit::Count, &|it| it.peers.into()),
    ];
    let columns = ["", "min", "at rank", "median", "max", "at rank"];
    Table::new("Over the ranks", &columns, times.chain(rest).flatten())
}

pub fn late_ranks(profile: &Profile) -> Table {
    let whole = profile.seconds();
    let mut late: Vec<_> = profile.ranks.iter().filter(|it| it.caused > LATE * whole).collect();
    late.sort_by(|a, b| b.caused.total_cmp(&a.caused));
    let rows = late.into_iter().take(LARGEST).map(|it| {
        let (host, caused) = (clip(host(profile, it)), share(it.caused, whole));
        row![Cell::number(it.rank), host, clip(&it.cpus), caused, seconds(parts(it)[0])]
    });
    let columns = ["rank", "host", "CPUs", "others' waiting", PARTS[0]];
    Table::new("Ranks that others wait for", &columns, rows)
}

pub fn ranks(profile: &Profile) -> Table {
    let rows = profile.ranks.iter().map(|it| {
        let start = row![Cell::number(it.rank), clip(host(profile, it)), clip(&it.cpus)];
        let end = [seconds(it.caused), count(it.calls), bytes(it.sent), count(it.peers.into())];
        [&start[..], &parts(it).map(seconds), &end].concat()
    });
    let columns =
        [&["rank", "host", "CPUs"][..], &PARTS, &["others' waiting", "calls", "sent", "peers"]];
    Table::new("Each rank", &columns.concat(), rows)
}

pub fn sizes(profile: &Profile) -> Table {
    let whole = profile.seconds();
    let mut by_size = BTreeMap::<_, Vec<_>>::new();
    for function in &profile.functions {
        function
            .sizes
            .iter()
            .for_each(|it| by_size.entry(it.up_to).or_default().push((function, it)));
    }
    let rows = by_size.into_iter().map(|(up_to, all)| {
        let calls = all.iter().fold(0_u64, |sum, it| sum.saturating_add(it.1.calls));
        let time = share(all.iter().map(|it| it.1.seconds).sum(), whole);
        let longest = all.iter().max_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds));
        let longest = longest.map(|it| clip(&it.0.name)).unwrap_or_default();
        row![Cell::number(size(up_to)), count(calls), time, longest]
    });
    Table::new("Sizes", &["up to", "calls", "time", "most time in"], rows)
}

pub fn transports(profile: &Profile) -> Table {
    let rows = profile.peers.transports.iter().map(|it| {
        let busiest = format!("{} to {}", it.busiest[0], it.busiest[1]);
        row![clip(&it.name), count(it.pairs), count(it.messages), bytes(it.bytes), busiest]
    });
    Table::new("Transports", &["transport", "pairs", "messages", "bytes", "busiest pair"], rows)
}

pub fn busiest_pairs(profile: &Profile) -> Table {
    let mut cells: Vec<_> = profile.peers.cells.iter().collect();
    cells.sort_by_key(|it| Reverse((it.bytes, it.messages)));
    let rows = cells.into_iter().take(LARGEST).map(|it| {
        let [from, to] = [it.from, it.to].map(|first| bin_name(profile, first));
        row![from, to, clip(&it.transport), count(it.messages), bytes(it.bytes)]
    });
    Table::new("The most traffic", &["from", "to", "by", "messages", "bytes"], rows)
}

pub fn counters(profile: &Profile) -> Table {
    let rows = (profile.counters.iter())
        .map(|it| row![clip(&it.name), count(it.total), count(it.max), Cell::number(it.max_rank)]);
    Table::new("Counters", &["counter", "total", "rank max", "at rank"], rows)
}

/// Where and how it ran, as names and values.
pub fn facts(profile: &Profile) -> Vec<(String, String)> {
    let facts = [
        ("command", profile.command.join(" ")),
        ("Twill", profile.version.clone()),
        ("layout", layout(profile)),
        ("hosts", hosts::fold(profile.hosts.iter().map(String::as_str))),
    ];
    let interrupted = profile.interrupted.clone().map(|reason| ("did not finalize", reason));
    let facts = facts.into_iter().chain(interrupted).map(|(name, value)| (name.into(), value));
    facts.chain(profile.settings.clone()).collect()
}

pub fn run(profile: &Profile) -> Table {
    let facts = facts(profile).into_iter().map(|(name, value)| row![name, value]);
    Table::list("Run", [row!["started", date(profile.started)]].into_iter().chain(facts))
}
