//! What a worker is to do, and what it reports.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use twill_benches::Usage;
use twill_report::{Node, Outcome};
use twill_transport::Kind;

/// By port and name.
pub type Counters = BTreeMap<String, BTreeMap<String, u64>>;

/// From a worker, as JSON in a frame on its standard output. Postcard cannot read a [`Node`],
/// whose fields are optional.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// A long step is making progress.
    Heartbeat,
    /// The next of its steps has ended.
    StepEnded(Finding),
    /// The CPU time of all its steps, of which some were timed.
    Used(Usage),
}

/// What every rank of a job does. It is a worker's argument, as JSON.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    /// The hosts of ranks 0 and 1. If they are the same, the job has no other rank.
    pub first_hosts: Vec<String>,
    pub method: JobSettings,
    pub steps: Vec<Step>,
}

/// What holds for every job of a run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct JobSettings {
    pub fabric: Fabric,
    /// About how long a measurement takes.
    pub time: Duration,
    /// How much longer a step may go without a message.
    pub timeout: Duration,
}

/// The one transport that jobs get, so that none silently falls back to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fabric {
    /// InfiniBand or RoCE.
    Verbs,
    /// TCP.
    Tcp,
    /// Shared memory, for one node.
    Shm,
}

impl Fabric {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::Verbs, Self::Tcp, Self::Shm];

    /// Its transport.
    pub fn kind(self) -> Kind {
        match self {
            Self::Verbs => Kind::Verbs,
            Self::Tcp => Kind::Tcp,
            Self::Shm => Kind::Shm,
        }
    }
}

/// What all ranks of a job do together. Steps that use verbs directly come before those that use
/// the engine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    Inventory,
    ReadCounters,
    Conformance {
        port: String,
        check: usize,
    },
    Datagrams,
    VerbsLatency,
    VerbsBandwidth {
        sender: u32,
        bytes: usize,
    },
    Latency {
        bytes: usize,
    },
    Bandwidth {
        sender: u32,
        bytes: usize,
    },
    /// One pass, and more until `time` is up.
    Integrity {
        seed: u64,
        largest: usize,
        time: Duration,
    },
    ManyToOne {
        bytes: usize,
    },
    Bisection {
        bytes: usize,
    },
    Allreduce {
        bytes: usize,
    },
}

impl Step {
    /// Whether its finding is a latency or a bandwidth.
    pub fn is_timed(&self) -> bool {
        !matches!(
            self,
            Self::Inventory
                | Self::ReadCounters
                | Self::Conformance { .. }
                | Self::Datagrams
                | Self::Integrity { .. }
        )
    }
}

/// How a step ended at one rank, or at all together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub outcome: Outcome,
    pub detail: String,
    /// Nanoseconds, bytes a second or bytes checked. Those of several ranks add up.
    pub value: Option<f64>,
    pub histogram: Vec<(f64, u64)>,
    pub inventory: Option<Box<Inventory>>,
    pub counters: Option<Counters>,
    /// Whether it was a failure after which the job cannot go on.
    pub fatal: bool,
    /// The nodes that are known to have caused a failure.
    pub blamed: Vec<usize>,
    pub seconds: f64,
}

/// What a node has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    pub node: Node,
    pub has_device: bool,
    /// Each RDMA port, and what keeps it from being used.
    pub ports: BTreeMap<String, Option<String>>,
    /// The ports that a job takes, or why it can take none.
    pub chosen: Result<Vec<String>, String>,
    /// The standbys that are slower than the best port, such as that of a management network.
    pub slow_standbys: Vec<String>,
}

impl Inventory {
    /// Whether `port` is usable, and more than a slow standby.
    pub fn relies_on(&self, port: &String) -> bool {
        self.ports.get(port) == Some(&None) && !self.slow_standbys.contains(port)
    }
}

impl Finding {
    pub fn passed(detail: impl Into<String>) -> Self {
        Self { outcome: Outcome::Pass, detail: detail.into(), ..Self::default() }
    }

    pub fn measured(value: Option<f64>) -> Self {
        Self { value, ..Self::passed("") }
    }

    pub fn skipped(detail: impl Into<String>) -> Self {
        Self { outcome: Outcome::Skipped, ..Self::passed(detail) }
    }

    pub fn failed(detail: impl Into<String>) -> Self {
        Self { outcome: Outcome::Fail, ..Self::passed(detail) }
    }

    pub fn fatal(detail: impl Into<String>, blamed: Vec<usize>) -> Self {
        Self { fatal: true, blamed, ..Self::failed(detail) }
    }

    /// Adds another rank's part. A failure outweighs a skip, and a skip a pass.
    pub fn merge(&mut self, other: Self) {
        let weight = |it: &Self| (it.outcome == Outcome::Fail, it.outcome == Outcome::Skipped);
        if weight(&other) > weight(self) {
            *self = other;
        } else if weight(&other) == weight(self) {
            self.value = self.value.into_iter().chain(other.value).reduce(|a, b| a + b);
            self.histogram.extend(other.histogram);
            self.fatal |= other.fatal;
            self.blamed.extend(other.blamed);
            if self.detail.is_empty() {
                self.detail = other.detail;
            } else if self.outcome == Outcome::Fail && self.detail.len() < 400 {
                self.detail = format!("{}; {}", self.detail, other.detail);
            }
        }
    }
}
