//! The JSON report.
//!
//! A file written by any release opens in every later one. So a new field has a default, no field
//! changes its name or meaning, and names of benchmarks and transports are plain text. A change
//! that older readers would misread raises [`SCHEMA`]. `tests/fixtures` keeps a file of each schema.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Busy;

/// The version of the format that this release writes.
pub const SCHEMA: u32 = 1;

const FORMAT: &str = "twill-bench";

/// One run of `twill bench`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    #[serde(flatten)]
    header: Header,
    /// Where and how it ran.
    pub environment: Environment,
    /// What it measured.
    pub benchmarks: Vec<Series>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Header {
    format: String,
    schema: u32,
}

/// What is needed to judge or repeat a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Environment {
    /// Twill's version.
    pub version: String,
    /// False for a debug build, whose times mean little.
    pub optimized: bool,
    /// Seconds since 1970, UTC.
    pub started: u64,
    /// Rank 0's `TWILL_*` variables.
    pub settings: BTreeMap<String, String>,
    /// The number of nodes. Two of them may have one name.
    pub nodes: u32,
    /// The job's processes, by rank.
    pub ranks: Vec<Process>,
}

/// Where one rank ran.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// Its node's name.
    pub host: String,
    /// The kernel's release and the architecture.
    pub kernel: String,
    /// The processor's model.
    pub processor: String,
    /// The CPUs that it may run on, such as `0-3,8`.
    pub cpus: String,
}

/// One benchmark at each size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Series {
    /// The benchmark's name.
    pub name: String,
    /// The transports between the ranks that took part.
    pub transports: Vec<String>,
    /// The threads of each rank that communicated.
    #[serde(default = "one")]
    pub threads: u32,
    /// The streams that ran at once and whose rates add up to the benchmark's. A row's times are
    /// those of one stream.
    #[serde(default = "one")]
    pub streams: u32,
    /// By size.
    pub rows: Vec<Row>,
    /// The nodes that were busy with other work meanwhile.
    #[serde(default)]
    pub busy: Vec<Busy>,
}

fn one() -> u32 {
    1
}

impl Series {
    /// The rate that a row sustained, which follows its mean.
    pub fn operations_per_second(&self, row: &Row) -> f64 {
        f64::from(self.streams) * 1e9 / row.mean_ns.max(0.01)
    }

    /// The bandwidth that a row sustained.
    pub fn bytes_per_second(&self, row: &Row) -> f64 {
        self.operations_per_second(row) * row.bytes as f64
    }
}

/// The time that one operation takes at one size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// The size of a message, or of each rank's vector.
    pub bytes: u64,
    /// The number of samples, from all ranks together.
    pub samples: u64,
    /// The number of consecutive operations that each sample is the mean of.
    pub operations_per_sample: u64,
    /// The fastest sample, in nanoseconds.
    pub min_ns: f64,
    /// The median.
    pub median_ns: f64,
    /// The 99th percentile, by nearest rank.
    pub p99_ns: f64,
    /// The mean, which is what sustained throughput follows.
    pub mean_ns: f64,
    /// For a collective, what ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub algorithm: Option<Algorithm>,
    /// For overlap, the median time in the start and the wait, with a computation of `median_ns`
    /// between them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exposed_ns: Option<f64>,
}

impl Row {
    /// How much of the operation the computation hid.
    pub fn overlap_percent(&self) -> Option<f64> {
        Some(((1.0 - self.exposed_ns? / self.median_ns.max(0.01)) * 100.0).clamp(0.0, 100.0))
    }
}

/// The algorithm that the engine chose for a collective.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Algorithm {
    /// Its name.
    pub name: String,
    /// Why it was chosen.
    pub reason: String,
}

/// Why a file is not a report that this release can read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// It is not JSON, or lacks a field.
    #[error("this is not a whole report from twill bench --json: {0}")]
    Damaged(#[from] serde_json::Error),
    /// It is another kind of file.
    #[error("this is a {0:?} file, not a report from twill bench --json")]
    OtherFormat(String),
    /// A later release wrote it.
    #[error("this report has schema {0}, and this release reads up to {SCHEMA}; upgrade Twill")]
    TooNew(u32),
}

impl Report {
    /// A report in this release's schema.
    pub fn new(environment: Environment, benchmarks: Vec<Series>) -> Self {
        Self { header: Header { format: FORMAT.into(), schema: SCHEMA }, environment, benchmarks }
    }

    /// Each node that was busy in any benchmark, at its busiest.
    pub fn busy(&self) -> Vec<Busy> {
        let mut all: Vec<_> = self.benchmarks.iter().flat_map(|it| it.busy.clone()).collect();
        all.sort_by(|a, b| a.host.cmp(&b.host).then(b.cpus.total_cmp(&a.cpus)));
        all.dedup_by(|a, b| a.host == b.host);
        all
    }

    /// Serializes the report.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every map has string keys") + "\n"
    }

    /// Reads what [`Self::to_json`] wrote in this or any earlier release.
    pub fn from_json(text: &str) -> Result<Self, ReadError> {
        let text = text.trim_start_matches('\u{feff}');
        match serde_json::from_str(text)? {
            Header { format, .. } if format != FORMAT => Err(ReadError::OtherFormat(format)),
            Header { schema, .. } if schema > SCHEMA => Err(ReadError::TooNew(schema)),
            _ => Ok(serde_json::from_str(text)?),
        }
    }
}
