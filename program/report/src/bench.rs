//! A run of `twill bench` as tables and as CSV.

use twill_benches::{Benchmark, Busy, Metric, Report, Row, Series};

use crate::{
    show::{
        count, grouped, hosts,
        table::{Cell, Table, row},
        units::{Unit, date, size},
    },
    spreadsheet,
    summary::DEBUG_BUILD,
};

/// A figure of each row of a series.
pub type Figure = (Unit, fn(&Series, &Row) -> f64);

/// The benchmark, unless a later release added it.
fn benchmark(series: &Series) -> Option<Benchmark> {
    series.name.parse().ok()
}

pub fn is_overlap(series: &Series) -> bool {
    benchmark(series).is_some_and(|it| it.metric() == Metric::Overlap)
}

/// What a benchmark achieved in its time: its sustained throughput, or its overlap.
pub fn achieved(series: &Series) -> Figure {
    if is_overlap(series) {
        (Unit::Percent, |_, row| row.overlap_percent().unwrap_or(f64::NAN))
    } else if benchmark(series).is_some_and(Benchmark::counts_operations) {
        (Unit::Rate, Series::operations_per_second)
    } else {
        (Unit::Bandwidth, Series::bytes_per_second)
    }
}

/// The figure that a benchmark is run for, and its name.
pub fn headline(series: &Series) -> (&'static str, Figure) {
    match benchmark(series).map_or(Metric::Time, Benchmark::metric) {
        Metric::Time => ("median time", (Unit::Time, |_, row| row.median_ns)),
        Metric::Bandwidth | Metric::Rate => ("sustained", achieved(series)),
        Metric::Overlap => ("overlap", achieved(series)),
    }
}

/// What one operation is, and whose figures are shown.
pub fn meaning(report: &Report, series: &Series) -> Option<String> {
    Some(twill_benches::table::meaning(benchmark(series)?, series, report.environment.ranks.len()))
}

/// The sentences that qualify all figures.
pub fn remarks(report: &Report) -> impl Iterator<Item = String> {
    let debug_build = (!report.environment.optimized).then(|| DEBUG_BUILD.into());
    debug_build.into_iter().chain(Busy::warning(&report.busy()))
}

pub fn title(series: &Series) -> String {
    format!("{} over {}", series.name, series.transports.join(", "))
}

pub fn layout(report: &Report) -> String {
    let (ranks, nodes) = (report.environment.ranks.len(), report.environment.nodes as usize);
    format!("{} on {}", count(ranks, "rank"), count(nodes, "node"))
}

fn host_list(report: &Report) -> String {
    hosts::fold(report.environment.ranks.iter().map(|rank| &*rank.host))
}

pub fn table(title: &str, series: &Series) -> Table {
    let (unit, achieved) = achieved(series);
    let rows = series.rows.iter().map(|it| {
        let [min, median, p99] =
            [it.min_ns, it.median_ns, it.p99_ns].map(|ns| Cell::value(Unit::Time, ns));
        let algorithm = it.algorithm.as_ref().map(|it| format!("{} ({})", it.name, it.reason));
        let exposed = it.exposed_ns.map_or("".into(), |ns| Cell::value(Unit::Time, ns));
        let (bytes, last) = (Cell::number(size(it.bytes)), Cell::value(unit, achieved(series, it)));
        row![bytes, min, median, p99, exposed, last, algorithm.unwrap_or_default()]
    });
    let last = if is_overlap(series) { "overlap" } else { "sustained" };
    Table::new(title, &["size", "min", "median", "p99", "exposed", last, "algorithm"], rows)
}

/// Where and how it ran, as names and values.
pub fn facts(report: &Report) -> Vec<(String, String)> {
    let environment = &report.environment;
    let distinct = |values: Vec<&str>| {
        let values = grouped(values.into_iter().map(|value| (value, ())));
        values.into_iter().map(|(value, _)| value).collect::<Vec<_>>().join("; ")
    };
    let build = if environment.optimized { "" } else { ", a debug build whose times mean little" };
    let transports = report.benchmarks.iter().flat_map(|series| &series.transports);
    let facts = [
        ("Twill", format!("{}{build}", environment.version)),
        ("layout", layout(report)),
        ("hosts", host_list(report)),
        ("transports", distinct(transports.map(String::as_str).collect())),
        ("kernel", distinct(environment.ranks.iter().map(|rank| &*rank.kernel).collect())),
        ("processor", distinct(environment.ranks.iter().map(|rank| &*rank.processor).collect())),
    ];
    let facts = facts.into_iter().map(|(name, value)| (name.into(), value));
    let threaded = report.benchmarks.iter().find(|series| series.threads > 1);
    let threads = threaded.map(|series| ("threads of a rank".into(), series.threads.to_string()));
    let busy = busy_fact(&report.busy());
    facts.chain(threads).chain(busy).chain(environment.settings.clone()).collect()
}

/// The nodes that were busy with other work, as a name and a value.
pub fn busy_fact(nodes: &[Busy]) -> Option<(String, String)> {
    let hosts = hosts::fold(nodes.iter().map(|node| &*node.host));
    (!nodes.is_empty()).then(|| ("busy with other work".into(), hosts))
}

pub fn run_table(report: &Report) -> Table {
    let facts = facts(report).into_iter().map(|(name, value)| row![name, value]);
    let started = row!["started", date(report.environment.started)];
    Table::list("Run", [started].into_iter().chain(facts))
}

pub fn to_csv(report: &Report) -> String {
    let columns = "benchmark transports ranks nodes hosts bytes samples operations_per_sample \
                   min_ns median_ns p99_ns mean_ns bytes_per_second operations_per_second algorithm \
                   threads streams exposed_ns overlap_percent";
    let (environment, hosts) = (&report.environment, spreadsheet::text(&host_list(report)));
    let line = |series: &Series, row: &Row| {
        let mut cells =
            vec![spreadsheet::text(&series.name), spreadsheet::text(&series.transports.join(" "))];
        cells.extend([environment.ranks.len().to_string(), environment.nodes.to_string()]);
        cells.push(hosts.clone());
        cells.extend([row.bytes, row.samples, row.operations_per_sample].map(|it| it.to_string()));
        cells.extend([row.min_ns, row.median_ns, row.p99_ns, row.mean_ns].map(spreadsheet::number));
        let rates = [series.bytes_per_second(row), series.operations_per_second(row)];
        let hundredths = |value: f64| (value * 100.0).round() / 100.0;
        cells.extend(rates.map(hundredths).map(spreadsheet::number));
        cells.push(spreadsheet::text(
            row.algorithm.as_ref().map_or("", |algorithm| &algorithm.name),
        ));
        cells.extend([series.threads, series.streams].map(|it| it.to_string()));
        let overlap = [row.exposed_ns, row.overlap_percent().map(hundredths)];
        cells.extend(overlap.map(spreadsheet::number));
        cells
    };
    let rows = report.benchmarks.iter().flat_map(|it| it.rows.iter().map(move |row| (it, row)));
    let columns: Vec<_> = columns.split_whitespace().collect();
    spreadsheet::write(&columns, rows.map(|(series, row)| line(series, row)))
}
