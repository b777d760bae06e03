//! One run of `twill validate`. Nodes are named by their index in [`Validation::nodes`], because
//! two of them may have one name.

use serde::{Deserialize, Serialize};
use twill_benches::Busy;

use crate::{
    Node, ReadError,
    stored::{self, number},
};

pub(crate) const FORMAT: &str = "twill-validate";

/// Everything that one run found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Validation {
    /// The result of the whole run, as [`Self::conclude`] set it.
    pub verdict: Verdict,
    /// Whether it was stopped before its end.
    #[serde(default)]
    pub interrupted: bool,
    /// What kept it from running, if anything did.
    #[serde(default)]
    pub obstacle: Option<String>,
    /// When and how it ran.
    pub run: Run,
    /// The thresholds that were applied.
    #[serde(default)]
    pub limits: Limits,
    /// Every node that was asked for, whether or not it answered.
    pub nodes: Vec<Node>,
    /// In the order in which they ran.
    pub checks: Vec<Check>,
    /// The figures of each pair of nodes.
    #[serde(default)]
    pub pairs: Vec<Pair>,
    /// Latency and bandwidth by size.
    #[serde(default)]
    pub curves: Vec<Curve>,
    /// Latency histograms.
    #[serde(default)]
    pub distributions: Vec<Distribution>,
    /// Single figures, such as those measured on raw verbs, and the bisection bandwidth.
    #[serde(default)]
    pub figures: Vec<Figure>,
    /// The ports' counters.
    #[serde(default)]
    pub counters: Vec<Counter>,
    /// The nodes that were busy with other work while they were timed.
    #[serde(default)]
    pub busy: Vec<Busy>,
}

/// The result of a whole run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It ran to its end, a check passed, and none failed.
    Pass,
    /// A check failed.
    Fail,
    /// Nothing failed, but the run was incomplete or no check passed.
    #[default]
    CouldNotRun,
}

/// When and how a run was made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    /// Twill's version.
    pub version: String,
    /// False for a debug build, whose times mean little.
    pub optimized: bool,
    /// Seconds since 1970, UTC.
    pub started: u64,
    /// How long it took.
    #[serde(deserialize_with = "number")]
    pub seconds: f64,
    /// The command line.
    pub command: Vec<String>,
    /// The seed of the data patterns.
    pub seed: u64,
    /// The size of the messages that the pairs' bandwidth was taken with.
    pub message_bytes: u64,
}

/// The user's thresholds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// The minimum bandwidth of a pair.
    pub min_bytes_per_second: Option<f64>,
    /// The maximum latency of a pair.
    pub max_latency_ns: Option<f64>,
    /// The file of an earlier run.
    pub baseline: Option<String>,
}

/// One thing that was checked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Check {
    /// Its group, such as `verbs` or `integrity`.
    pub group: String,
    /// Its name, which is the same in every run and on every node.
    pub name: String,
    /// The nodes that it ran on. Empty means all.
    #[serde(default)]
    pub nodes: Vec<usize>,
    /// How it ended.
    pub outcome: Outcome,
    /// Why it failed or was skipped. For a pass, what was seen, if anything.
    #[serde(default)]
    pub detail: String,
    /// The nodes that a failure points at.
    #[serde(default)]
    pub blamed: Vec<usize>,
    /// How long it took.
    #[serde(default, deserialize_with = "number")]
    pub seconds: f64,
}

/// How a check ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It ran, and found no fault.
    Pass,
    /// It found a fault, or did not end.
    Fail,
    /// It did not run, which is never a pass.
    #[default]
    Skipped,
}

/// The figures from one node to another. Where the reverse direction has no entry, this stands for
/// both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    /// The sender.
    pub from: usize,
    /// The receiver.
    pub to: usize,
    /// What carried the messages, such as `verbs`.
    #[serde(default)]
    pub transport: String,
    /// The median of half a round trip, unless it could not be measured.
    pub latency_ns: Option<f64>,
    /// The bandwidth, unless it could not be measured.
    pub bytes_per_second: Option<f64>,
}

/// What a value is, and so its unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Quantity {
    /// A time in nanoseconds.
    #[serde(rename = "ns")]
    Latency,
    /// Bytes a second.
    #[serde(rename = "bytes_per_second")]
    Bandwidth,
    /// Operations a second.
    #[serde(rename = "per_second")]
    Rate,
}

/// A quantity by size. Curves of one quantity share a plot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Curve {
    /// What was measured, such as `ping-pong`.
    pub name: String,
    /// Between which nodes. Empty means all.
    #[serde(default)]
    pub nodes: Vec<usize>,
    /// What the values are.
    #[serde(rename = "unit")]
    pub quantity: Quantity,
    /// By size.
    pub points: Vec<Point>,
}

/// A value at one size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    /// The size of a message.
    pub bytes: u64,
    /// In the curve's unit.
    #[serde(deserialize_with = "number")]
    pub value: f64,
}

/// The latency histogram at one size.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Distribution {
    /// What was measured.
    pub name: String,
    /// Between which nodes. Empty means all.
    #[serde(default)]
    pub nodes: Vec<usize>,
    /// The size of a message.
    pub bytes: u64,
    /// In rising order, a time in nanoseconds and the number of samples that are within 2% of it.
    pub histogram: Vec<(f64, u64)>,
}

/// One measured value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figure {
    /// Its group, such as `verbs`.
    pub group: String,
    /// What was measured, such as `RDMA read bandwidth`.
    pub name: String,
    /// On or between which nodes. Empty means all.
    #[serde(default)]
    pub nodes: Vec<usize>,
    /// The size of a message.
    pub bytes: u64,
    /// What the value is.
    #[serde(rename = "unit")]
    pub quantity: Quantity,
    /// In that unit.
    #[serde(deserialize_with = "number")]
    pub value: f64,
}

/// One counter of one port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter {
    /// Its node.
    pub node: usize,
    /// Its port, such as `mlx5_0:1`.
    pub port: String,
    /// The kernel's name for it.
    pub name: String,
    /// Its value before the run.
    pub before: u64,
    /// Its value after the run, unless the node no longer answered.
    pub after: Option<u64>,
}

impl Validation {
    /// Sets the verdict from the checks, and from whether the run reached its end.
    pub fn conclude(&mut self) {
        let whole = !self.interrupted && self.obstacle.is_none();
        self.verdict = match (self.count(Outcome::Fail), self.count(Outcome::Pass)) {
            (1.., _) => Verdict::Fail,
            (0, 1..) if whole => Verdict::Pass,
            _ => Verdict::CouldNotRun,
        };
    }

    /// The number of checks with `outcome`.
    pub fn count(&self, outcome: Outcome) -> usize {
        self.checks.iter().filter(|check| check.outcome == outcome).count()
    }

    /// Serializes it.
    pub fn to_json(&self) -> String {
        stored::write(FORMAT, self)
    }

    /// Reads what [`Self::to_json`] wrote in this or any earlier release.
    pub fn from_json(text: &str) -> Result<Self, ReadError> {
        stored::read(FORMAT, text)
    }
}

impl Distribution {
    /// The ratio of each bin's time to that of the one before.
    const STEP: f64 = 1.04;

    /// Counts more samples, in nanoseconds.
    pub fn add(&mut self, samples: impl IntoIterator<Item = f64>) {
        for sample in samples.into_iter().filter(|sample| sample.is_finite()) {
            let bin = Self::STEP.powf(sample.max(1.0).log(Self::STEP).round());
            self.merge(&[((bin * 100.0).round() / 100.0, 1)]);
        }
    }

    /// Adds the samples of another distribution's `histogram`.
    pub fn merge(&mut self, histogram: &[(f64, u64)]) {
        for &(bin, count) in histogram {
            match self.histogram.binary_search_by(|(ns, _)| ns.total_cmp(&bin)) {
                Ok(index) => self.histogram[index].1 += count,
                Err(index) => self.histogram.insert(index, (bin, count)),
            }
        }
    }

    /// The number of samples.
    pub fn samples(&self) -> u64 {
        self.histogram.iter().fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }

    /// The time that `percent` of the samples do not exceed, by nearest rank.
    pub fn percentile(&self, percent: f64) -> Option<f64> {
        let mut left = (self.samples() as f64 * percent / 100.0).ceil().max(1.0);
        self.histogram.iter().find_map(|&(ns, count)| {
            left -= count as f64;
            (left <= 0.0).then_some(ns)
        })
    }
}
