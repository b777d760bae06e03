//! What to measure.

use std::{fmt, str::FromStr, time::Duration};

use twill::collective::Kind;
use twill_transport::settings;

/// The benchmarks. Those between pairs put each rank of the lower half with one of the upper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Benchmark {
    /// Half a round trip.
    Pingpong,
    /// Windows of messages in one direction, shown as bytes a second.
    Bandwidth,
    /// The same with short messages, shown as messages a second.
    Rate,
    /// Windows of messages in both directions at once.
    Bidirectional,
    /// As [`Self::Rate`], with the total of all pairs.
    MultiRate,
    /// One access to a window, and a flush.
    AccessLatency(Access),
    /// As many accesses as a stream's window has messages, and a flush.
    AccessBandwidth(Access),
    /// A fetch-and-add of 8 bytes, and a flush.
    AtomicLatency,
    /// How much of an operation is hidden behind a computation that lasts as long.
    Overlap(Nonblocking),
    /// As [`Self::Pingpong`], by several threads of each rank.
    ThreadLatency,
    /// As [`Self::MultiRate`], by several threads of each rank.
    ThreadRate,
    /// A collective of all ranks, on doubles.
    Collective(Kind),
}

/// A one-sided transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// To the target.
    Put,
    /// From the target.
    Get,
}

/// An operation whose overlap is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nonblocking {
    /// A send, to a rank that only waits.
    Send,
    /// A receive, from a rank that only waits.
    Receive,
    /// A sum of doubles, during which all ranks compute.
    Allreduce,
}

/// The figure that a benchmark is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    /// The time of one operation.
    Time,
    /// Bytes a second.
    Bandwidth,
    /// Messages a second.
    Rate,
    /// The share of an operation that is hidden.
    Overlap,
}

/// The benchmarks other than the collectives, by the names that users type and reports store.
const NAMES: [(&str, Benchmark); 15] = [
    ("pingpong", Benchmark::Pingpong),
    ("bandwidth", Benchmark::Bandwidth),
    ("bidirectional", Benchmark::Bidirectional),
    ("rate", Benchmark::Rate),
    ("multi_rate", Benchmark::MultiRate),
    ("put_latency", Benchmark::AccessLatency(Access::Put)),
    ("get_latency", Benchmark::AccessLatency(Access::Get)),
    ("atomic_latency", Benchmark::AtomicLatency),
    ("put_bandwidth", Benchmark::AccessBandwidth(Access::Put)),
    ("get_bandwidth", Benchmark::AccessBandwidth(Access::Get)),
    ("send_overlap", Benchmark::Overlap(Nonblocking::Send)),
    ("receive_overlap", Benchmark::Overlap(Nonblocking::Receive)),
    ("allreduce_overlap", Benchmark::Overlap(Nonblocking::Allreduce)),
    ("thread_latency", Benchmark::ThreadLatency),
    ("thread_rate", Benchmark::ThreadRate),
];

impl Benchmark {
    /// Every benchmark.
    pub fn all() -> impl Iterator<Item = Self> {
        NAMES
            .into_iter()
            .map(|(_, benchmark)| benchmark)
            .chain(Kind::ALL.iter().copied().map(Self::Collective))
    }

    /// The name that users type and reports store.
    pub fn name(self) -> &'static str {
        match self {
            Self::Collective(kind) => kind.name(),
            _ => NAMES.iter().find(|it| it.1 == self).expect("every other one is listed").0,
        }
    }

    /// Whether ranks work in pairs, and not all together.
    pub fn is_pairwise(self) -> bool {
        !matches!(self, Self::Collective(_) | Self::Overlap(Nonblocking::Allreduce))
    }

    /// Whether several threads of a rank communicate.
    pub fn has_threads(self) -> bool {
        matches!(self, Self::ThreadLatency | Self::ThreadRate)
    }

    /// Whether its rates are those of all pairs and threads together.
    pub fn is_total(self) -> bool {
        matches!(self, Self::MultiRate | Self::ThreadRate)
    }

    /// The figure that it is run for.
    pub fn metric(self) -> Metric {
        match self {
            Self::Bandwidth | Self::Bidirectional | Self::AccessBandwidth(_) => Metric::Bandwidth,
            Self::Rate | Self::MultiRate | Self::ThreadRate => Metric::Rate,
            Self::Overlap(_) => Metric::Overlap,
            Self::Pingpong
            | Self::ThreadLatency
            | Self::AccessLatency(_)
            | Self::AtomicLatency
            | Self::Collective(_) => Metric::Time,
        }
    }

    /// Whether its throughput is given in operations, and not in bytes.
    pub fn counts_operations(self) -> bool {
        self.metric() == Metric::Rate
            || matches!(self, Self::AtomicLatency | Self::Collective(Kind::Barrier))
    }

    /// Returns why the benchmark cannot run on this many ranks.
    pub fn check_ranks(self, ranks: u32) -> Result<(), String> {
        if self.is_pairwise() && ranks < 2 {
            return Err(format!("{self} needs at least 2 ranks, and this job has {ranks}"));
        }
        Ok(())
    }

    /// The sizes to run, given the user's choice.
    pub fn sizes(self, chosen: Option<&Sizes>) -> Vec<usize> {
        let mut sizes = match (self, chosen) {
            (Self::Collective(Kind::Barrier), _) => vec![0],
            (Self::AtomicLatency, _) => vec![size_of::<u64>()],
            (_, Some(Sizes(chosen))) => chosen.clone(),
            (_, None) if self.metric() == Metric::Rate => doubling(1, 4 << 10).collect(),
            (Self::Overlap(_), None) => doubling(1 << 10, 4 << 20).collect(),
            // A rank holds a block of this size for every other.
            (
                Self::Collective(
                    Kind::Gather
                    | Kind::Scatter
                    | Kind::Allgather
                    | Kind::Alltoall
                    | Kind::ReduceScatter,
                ),
                None,
            ) => doubling(1, 256 << 10).collect(),
            (_, None) => doubling(1, 4 << 20).collect(),
        };
        if !self.is_pairwise() {
            sizes.iter_mut().for_each(|size| *size = size.next_multiple_of(size_of::<f64>()));
            sizes.dedup();
        }
        sizes
    }
}

impl fmt::Display for Benchmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Benchmark {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let names = || Self::all().map(Self::name).collect::<Vec<_>>().join(", ");
        let found = Self::all().find(|known| known.name() == name);
        found.ok_or_else(|| format!("the benchmarks are {}", names()))
    }
}

/// Sizes in bytes, ascending, read from a list such as `0,100,1K-4M`. A range doubles.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes(Vec<usize>);

impl Sizes {
    /// The largest size. A rank holds two buffers of it, or in some collectives two for every rank.
    pub const MAX: u64 = 8 << 30;
}

impl FromStr for Sizes {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut sizes = Vec::new();
        for item in list.split(',') {
            let size = |text: &str| match settings::size(text.trim(), 0, Self::MAX) {
                Ok(bytes) => Ok(bytes as usize),
                Err(reason) => Err(format!("{:?}: {reason}", item.trim())),
            };
            let ends = item.split_once("..").or(item.split_once(['-', ':']));
            let (first, last) = ends.unwrap_or((item, item));
            let (first, last) = (size(first)?, size(last)?);
            if first > last {
                return Err(format!(
                    "{:?} runs backwards; put the smaller size first",
                    item.trim()
                ));
            }
            sizes.extend(doubling(first, last));
        }
        sizes.sort_unstable();
        sizes.dedup();
        Ok(Self(sizes))
    }
}

/// From `first` to `last`, both included.
fn doubling(first: usize, last: usize) -> impl Iterator<Item = usize> {
    let next = move |&size: &usize| (size < last).then(|| (2 * size).clamp(1, last));
    std::iter::successors(Some(first), next)
}

/// One run. Every rank must have the same.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The benchmarks, in order.
    pub benchmarks: Vec<Benchmark>,
    /// `None` gives each benchmark its usual sizes.
    pub sizes: Option<Sizes>,
    /// About how long to take samples of each size.
    pub time_per_size: Duration,
    /// The threads of a rank, in the benchmarks that have them. `None` is one for each CPU of the
    /// rank with the fewest, from 2 to 8.
    pub threads: Option<u32>,
}

impl Plan {
    /// A first look at a machine: each kind of traffic, at a short, a medium and a long size.
    pub fn first_look(time_per_size: Duration) -> Self {
        // Threads would change the binding and the thread level of all the others.
        let mut benchmarks: Vec<_> = NAMES.iter().map(|it| it.1).collect();
        benchmarks.retain(|it| !it.has_threads() && *it != Benchmark::Rate);
        benchmarks.extend([Kind::Barrier, Kind::Bcast, Kind::Allreduce].map(Benchmark::Collective));
        let sizes = Some(Sizes(vec![8, 4 << 10, 1 << 20]));
        Self { benchmarks, sizes, time_per_size, threads: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let read = |list: &str| list.parse::<Sizes>().unwrap().0;
        assert_eq!(read("1K, 8 ,0,1KiB"), [0, 8, 1024]);
        assert_eq!(read("0-5,1K..4K,100:200"), [0, 1, 2, 4, 5, 100, 200, 1024, 2048, 4096]);
    }

    #[test]
    fn bad_sizes_are_quoted() {
        for item in ["", "-1", "4K-1K", "1.5M", "9G", "eight"] {
            let error = format!("8,{item}").parse::<Sizes>().unwrap_err();
            assert!(error.contains(&format!("{item:?}")), "{error}");
        }
    }

    #[test]
    fn allreduce_rounds_up_to_whole_doubles() {
        assert_eq!(
            Benchmark::Collective(Kind::Allreduce).sizes(Some(&"1-16,20".parse().unwrap())),
            [8, 16, 24]
        );
    }
}
