//! Results as text for a terminal.

use twill::collective::Kind;

use crate::{Benchmark, Environment, Row};

/// The lines above a benchmark's rows.
pub fn heading(benchmark: Benchmark, transports: &[String], environment: &Environment) -> String {
    let ranks = environment.ranks.len();
    let nodes = environment.nodes as usize;
    let (meaning, last) = match benchmark {
        Benchmark::Pingpong => ("half a round trip", "MB/s"),
        Benchmark::Bandwidth => ("one message of a stream", "MB/s"),
        Benchmark::Rate => ("one message of a stream", "messages/s"),
        Benchmark::Collective(Kind::Barrier) => ("one barrier", "barriers/s"),
        Benchmark::Collective(Kind::Allreduce | Kind::Reduce) => ("one sum of doubles", "MB/s"),
        Benchmark::Collective(_) => ("one call", "MB/s"),
    };
    let pairs = match ranks / 2 {
        pairs @ 2.. if benchmark.is_pairwise() => format!(", for each of {pairs} pairs"),
        _ => String::new(),
    };
    let [ranks, nodes] = [(ranks, "rank"), (nodes, "node")]
        .map(|(count, noun)| format!("{count} {noun}{}", if count == 1 { "" } else { "s" }));
    let columns = columns(["size", "min µs", "median µs", "p99 µs", last]);
    let algorithm = if benchmark.is_pairwise() { "" } else { "  algorithm" };
    let transports = transports.join(", ");
    format!(
        "{benchmark} over {transports}: {ranks} on {nodes}; {meaning}{pairs}\n{columns}{algorithm}"
    )
}

/// One line. Its rate follows the mean, so it is what the whole run sustained.
pub fn line(benchmark: Benchmark, row: &Row) -> String {
    let per_second = 1e9 / row.mean_ns.max(0.01);
    let rate = match benchmark {
        Benchmark::Rate | Benchmark::Collective(Kind::Barrier) => format!("{per_second:.0}"),
        _ => format!("{:.2}", per_second * row.bytes as f64 / 1e6),
    };
    let [min, median, p99] =
        [row.min_ns, row.median_ns, row.p99_ns].map(|ns| format!("{:.3}", ns / 1e3));
    let algorithm = row.algorithm.as_ref().map(|it| format!("  {} ({})", it.name, it.reason));
    columns([&size(row.bytes), &min, &median, &p99, &rate]) + &algorithm.unwrap_or_default()
}

fn columns(cells: [&str; 5]) -> String {
    let [size, min, median, p99, rate] = cells;
    format!("{size:>9} {min:>12} {median:>12} {p99:>12} {rate:>12}")
}

/// A size, in the largest unit that is exact.
pub fn size(bytes: u64) -> String {
    let mut units = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    let exact = units.find(|(shift, _)| bytes != 0 && bytes.trailing_zeros() >= *shift);
    let (shift, unit) = exact.unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}
