//! The profile as it is stored. `docs/profiling.md` describes it for users.
//!
//! Times are in seconds. Ranks are those of the profile's world. Only [`Profile::ranks`] and
//! [`Profile::hosts`] grow with the job. Names come from the program, so they are untrusted text.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The `format` in a profile's header.
pub const FORMAT: &str = "twill-profile";
/// The `schema` that this release writes.
pub const SCHEMA: u32 = 1;

/// What one world of processes did between initializing and finalizing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// The release of Twill that measured it.
    pub version: String,
    /// The lowest rank's program and arguments.
    pub command: Vec<String>,
    /// When the first rank began, in seconds since 1970.
    pub started: u64,
    /// The number of ranks in the world.
    pub size: u32,
    /// Why the job did not finalize, if it did not.
    pub interrupted: Option<String>,
    /// The `TWILL_*` variables that were set for the lowest rank.
    pub settings: BTreeMap<String, String>,
    /// The hosts' names.
    pub hosts: Vec<String>,
    /// In order. An interrupted job may lack some.
    pub ranks: Vec<Rank>,
    /// The most time first.
    pub functions: Vec<Function>,
    /// The most time first. Only the first 500 are kept.
    pub sites: Vec<Site>,
    /// What the program marked with `MPI_Pcontrol`, the most time first.
    pub regions: Vec<Region>,
    /// Who sent to whom.
    pub peers: Peers,
    /// The engine's counters that are not zero.
    pub counters: Vec<Counter>,
}

/// One process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rank {
    /// Its rank.
    pub rank: u32,
    /// An index into [`Profile::hosts`].
    pub host: u32,
    /// The processors that it may run on, as in `0-3,8`.
    pub cpus: String,
    /// How many of its threads were in MPI.
    pub threads: u32,
    /// How long it was profiled, times `threads`.
    pub seconds: f64,
    /// The part of `seconds` in MPI calls.
    pub mpi: f64,
    /// The part of `mpi` in which it waited for another rank.
    pub waiting: f64,
    /// The part of `mpi` in file calls, without their waiting.
    pub file: f64,
    /// How long other ranks waited because of this one, summed over them.
    pub caused: f64,
    /// How long it was ready to run and had no processor.
    pub preempted: f64,
    /// Its MPI calls.
    pub calls: u64,
    /// The bytes that it sent through transports.
    pub sent: u64,
    /// How many ranks it sent to.
    pub peers: u32,
}

/// A time over the ranks that have it at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    /// How many ranks those are.
    pub ranks: u32,
    /// The sum over them.
    pub total: f64,
    /// The least.
    pub min: f64,
    /// A rank that has the least.
    pub min_rank: u32,
    /// The most.
    pub max: f64,
    /// A rank that has the most.
    pub max_rank: u32,
}

/// What some calls cost, summed over the ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    /// The number of calls.
    pub calls: u64,
    /// The bytes that they were given to send, write or read, or that they received.
    pub bytes: u64,
    /// The time in them.
    pub seconds: Spread,
    /// The part of that time in which they waited for another rank. The rest is moving.
    pub waiting: f64,
}

/// The chapter of MPI that a function belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    /// Sends, receives and probes.
    PointToPoint,
    /// Waits and tests, for a request of any kind.
    Completion,
    /// Collective operations.
    Collective,
    /// One-sided accesses and their synchronization.
    OneSided,
    /// File I/O.
    File,
    /// Anything else, such as making a communicator.
    #[default]
    #[serde(other)]
    Other,
}

/// All calls of one function.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Function {
    /// Its name in C, or its method's in Rust.
    pub name: String,
    /// Its chapter.
    pub class: Class,
    /// What its calls cost.
    #[serde(flatten)]
    pub cost: Cost,
    /// Its calls by their bytes, the smallest first. It is empty if the function has no buffer.
    pub sizes: Vec<Size>,
}

/// The calls with more than half of `up_to` bytes, and at most that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    /// Zero or a power of two.
    pub up_to: u64,
    /// The number of calls.
    pub calls: u64,
    /// The time in them.
    pub seconds: f64,
}

/// The calls of one function from one place in the program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Site {
    /// The [`Function::name`].
    pub function: String,
    /// Where the call is.
    #[serde(flatten)]
    pub location: Location,
    /// What its calls cost.
    #[serde(flatten)]
    pub cost: Cost,
    /// The ranks that caused most of the waiting, the worst first. At most 8 are kept.
    pub waited_for: Vec<Cause>,
}

/// A place in a program, as far as it is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Location {
    /// The path of the program or library.
    pub object: Option<String>,
    /// The address of the call in that file.
    pub address: Option<u64>,
    /// The function that makes the call.
    pub caller: Option<String>,
    /// The source file.
    pub file: Option<String>,
    /// The line in it.
    pub line: Option<u32>,
}

/// A rank that others waited for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    /// The rank.
    pub rank: u32,
    /// How long, summed over those that waited.
    pub seconds: f64,
}

/// A part of the run that the program marked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Region {
    /// The program's name or number for it.
    pub name: String,
    /// How often it was entered, summed over the ranks.
    pub entries: u64,
    /// The time in it.
    pub seconds: Spread,
    /// The MPI calls in it.
    pub mpi: Cost,
}

/// The messages between ranks, those of collectives included.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peers {
    /// How many consecutive ranks share a row or column, so that there are at most 128 of each.
    pub bin: u32,
    /// The cells that are not empty, once for each transport.
    pub cells: Vec<Cell>,
    /// The transports that were used.
    pub transports: Vec<Transport>,
}

/// What one bin of ranks sent to another by one transport.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    /// The first rank of the senders' bin.
    pub from: u32,
    /// The first rank of the receivers' bin.
    pub to: u32,
    /// The [`Transport::name`].
    pub transport: String,
    /// The number of messages.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// The use of one transport.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Transport {
    /// Its name in `TWILL_TRANSPORTS`.
    pub name: String,
    /// The ordered pairs of ranks that sent by it.
    pub pairs: u64,
    /// The number of messages.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
    /// The sender and receiver of the pair with the most bytes.
    pub busiest: [u32; 2],
}

/// One of the engine's counters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counter {
    /// Its name, as for MPI_T.
    pub name: String,
    /// The sum over the ranks.
    pub total: u64,
    /// The most at one rank.
    pub max: u64,
    /// A rank that has the most.
    pub max_rank: u32,
}

impl Profile {
    /// The ranks' times, summed. Every share is a share of this.
    pub fn seconds(&self) -> f64 {
        self.ranks.iter().map(|it| it.seconds).sum()
    }

    /// How long the job ran.
    pub fn elapsed(&self) -> f64 {
        self.ranks.iter().map(|it| it.seconds / f64::from(it.threads.max(1))).fold(0.0, f64::max)
    }

    /// What part of the job's time `seconds` is.
    pub fn share(&self, seconds: f64) -> f64 {
        Some(self.seconds()).filter(|all| *all > 0.0).map_or(0.0, |all| seconds / all)
    }

    /// The counter of this name, unless it is zero.
    pub fn counter(&self, name: &str) -> Option<&Counter> {
        self.counters.iter().find(|it| it.name == name)
    }
}

impl Peers {
    /// The [`Self::bin`] of a world of `size`.
    pub fn bin_for(size: u32) -> u32 {
        size.div_ceil(128).max(1)
    }
}

impl Spread {
    /// The time of one rank.
    pub fn of(rank: u32, seconds: f64) -> Self {
        let (total, min, max) = (seconds, seconds, seconds);
        Self { ranks: 1, total, min, min_rank: rank, max, max_rank: rank }
    }

    /// The mean over the ranks that have it.
    pub fn mean(&self) -> f64 {
        self.total / f64::from(self.ranks.max(1))
    }

    /// Adds the times of other ranks.
    pub fn merge(&mut self, other: &Self) {
        if other.ranks == 0 {
            return;
        }
        if self.ranks == 0 || other.min < self.min {
            (self.min, self.min_rank) = (other.min, other.min_rank);
        }
        if self.ranks == 0 || other.max > self.max {
            (self.max, self.max_rank) = (other.max, other.max_rank);
        }
        self.ranks += other.ranks;
        self.total += other.total;
    }
}

impl Cost {
    /// Adds the calls of other ranks.
    pub fn merge(&mut self, other: &Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.seconds.merge(&other.seconds);
        self.waiting += other.waiting;
    }

    /// The time that was not waiting: copying, the wire, the disk and Twill's own work.
    pub fn moving(&self) -> f64 {
        (self.seconds.total - self.waiting).max(0.0)
    }
}

/// The best that is known, as in `solver.c:88`, `solve (solver+0x2458)` or `solver+0x2458`.
impl std::fmt::Display for Location {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let base = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
        let address = self.object.as_deref().zip(self.address);
        let address = address.map(|(object, address)| format!("{}+{address:#x}", base(object)));
        out.pad(&match (self.file.as_deref().zip(self.line), &self.caller, address) {
            (Some((file, line)), ..) => format!("{}:{line}", base(file)),
            (None, Some(caller), Some(address)) => format!("{caller} ({address})"),
            (None, _, Some(address)) => address,
            (None, _, None) => "an unknown place".into(),
        })
    }
}
