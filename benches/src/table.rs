//! Results as text for a terminal.

use twill::collective::Kind;

use crate::{Access, Benchmark, Environment, Metric, Nonblocking, Row, Series};

/// What one operation of a benchmark is, and whose figures a series shows.
pub fn meaning(benchmark: Benchmark, series: &Series, ranks: usize) -> String {
    let operation = match benchmark {
        Benchmark::Pingpong | Benchmark::ThreadLatency => "half a round trip",
        Benchmark::Bandwidth | Benchmark::Rate | Benchmark::MultiRate | Benchmark::ThreadRate => {
            "one message of a stream"
        }
        Benchmark::Bidirectional => "one message of two opposite streams",
        Benchmark::AccessLatency(Access::Put) => "a put and a flush",
        Benchmark::AccessLatency(Access::Get) => "a get and a flush",
        Benchmark::AccessBandwidth(Access::Put) => "one put of a stream",
        Benchmark::AccessBandwidth(Access::Get) => "one get of a stream",
        Benchmark::AtomicLatency => "a fetch-and-add and a flush",
        Benchmark::Overlap(Nonblocking::Send) => "a nonblocking send",
        Benchmark::Overlap(Nonblocking::Receive) => "a nonblocking receive",
        Benchmark::Overlap(Nonblocking::Allreduce) => "a nonblocking sum of doubles",
        Benchmark::Collective(Kind::Barrier) => "one barrier",
        Benchmark::Collective(Kind::Allreduce | Kind::Reduce) => "one sum of doubles",
        Benchmark::Collective(_) => "one call",
    };
    let mut whose = count(ranks / 2, "pair");
    if benchmark.has_threads() {
        whose += &format!(" with {} a rank", count(series.threads as usize, "thread"));
    }
    if benchmark.is_total() {
        format!("{operation}, with the total rate of {whose}")
    } else if benchmark.has_threads() {
        format!("{operation}, for each thread of {whose}")
    } else if benchmark.is_pairwise() && ranks >= 4 {
        format!("{operation}, for each of {whose}")
    } else {
        operation.into()
    }
}

/// The lines above a benchmark's rows.
pub fn heading(benchmark: Benchmark, series: &Series, environment: &Environment) -> String {
    let (ranks, nodes) = (environment.ranks.len(), environment.nodes as usize);
    let last: &[_] = match (benchmark, benchmark.metric()) {
        (Benchmark::Collective(Kind::Barrier), _) => &["barriers/s"],
        (Benchmark::AtomicLatency, _) => &["operations/s"],
        (Benchmark::MultiRate, _) => &["messages/s", "MB/s"],
        (_, Metric::Rate) => &["messages/s"],
        (_, Metric::Overlap) => &["exposed µs", "overlap %"],
        (_, Metric::Time | Metric::Bandwidth) => &["MB/s"],
    };
    let columns = columns("size", [&["min µs", "median µs", "p99 µs"], last].concat());
    format!(
        "{benchmark} over {}: {} on {}; {}\n{columns}{}",
        series.transports.join(", "),
        count(ranks, "rank"),
        count(nodes, "node"),
        meaning(benchmark, series, ranks),
        if matches!(benchmark, Benchmark::Collective(_)) { "  algorithm" } else { "" },
    )
}

/// One line. Its rate follows the mean, so it is what the whole run sustained.
pub fn line(benchmark: Benchmark, series: &Series, row: &Row) -> String {
    let micro = |ns: f64| format!("{:.3}", ns / 1e3);
    let rate = format!("{:.0}", series.operations_per_second(row));
    let megabytes = format!("{:.2}", series.bytes_per_second(row) / 1e6);
    let last = match (benchmark, row.exposed_ns.zip(row.overlap_percent())) {
        (_, Some((exposed, overlap))) => vec![micro(exposed), format!("{overlap:.0}")],
        (Benchmark::MultiRate, _) => vec![rate, megabytes],
        _ if benchmark.counts_operations() => vec![rate],
        _ => vec![megabytes],
    };
    let times = [row.min_ns, row.median_ns, row.p99_ns].map(micro);
    let algorithm = row.algorithm.as_ref().map(|it| format!("  {} ({})", it.name, it.reason));
    columns(&size(row.bytes), times.into_iter().chain(last)) + &algorithm.unwrap_or_default()
}

fn columns(size: &str, cells: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    cells.into_iter().fold(format!("{size:>9}"), |line, cell| format!("{line} {cell:>12}"))
}

/// Such as `1 node` or `3 nodes`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A size, in the largest unit that is exact.
pub fn size(bytes: u64) -> String {
    let mut units = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    let exact = units.find(|(shift, _)| bytes != 0 && bytes.trailing_zeros() >= *shift);
    let (shift, unit) = exact.unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}
