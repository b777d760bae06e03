//! The state of a job's ranks at one moment.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{JobId, ProcessId, RankStatus};

/// The state of a job's ranks at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// The job.
    pub job: JobId,
    /// The name of a program that it runs.
    pub program: String,
    /// Its worlds, in the order in which the report numbers them.
    pub worlds: Vec<World>,
    /// Its ranks, sorted.
    pub ranks: Vec<Rank>,
    /// Hosts on which more of its ranks may be.
    pub hosts: BTreeSet<String>,
}

/// The processes that were launched together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct World {
    /// Its name.
    pub name: u64,
    /// The number of its ranks, or 0 once it has ended.
    pub size: u32,
    /// How many worlds its job started before it, if the launcher has reported it.
    pub number: Option<u32>,
}

/// One process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rank {
    /// Its world and rank.
    pub who: ProcessId,
    /// Its host, if that is known.
    pub host: Option<String>,
    /// Its process id there, if that is known.
    pub pid: Option<u32>,
    /// Its state.
    pub state: State,
}

/// What is known of a process.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It answered.
    Answered(Box<RankStatus>),
    /// It was found, and did not answer.
    Silent(Unresponsive),
    /// It has not contacted its launcher.
    BeforeInit,
    /// It waits for the rest of its world to start.
    InInit,
    /// It has finalized, and still runs.
    Finalized,
    /// It has ended.
    Ended,
    /// It was not found.
    Unreached,
}

/// What can be seen of a rank from outside.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unresponsive {
    /// Its scheduler state.
    pub process: Process,
    /// The call in which it was waiting, if it was.
    pub call: Option<String>,
    /// The seconds since it last made progress, or if it was waiting, last woke.
    pub unseen_seconds: Option<f64>,
}

/// The scheduler state of a process's main thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Process {
    /// It computes.
    Running,
    /// It is blocked in a system call.
    Sleeping,
    /// It is blocked where no signal reaches it, as on a file system.
    Uninterruptible,
    /// A signal has stopped it.
    Stopped,
    /// A debugger has stopped it.
    Traced,
    /// It cannot be seen from here.
    Unknown,
}

impl Process {
    /// Whether a signal or a debugger has stopped it.
    pub fn is_stopped(self) -> bool {
        matches!(self, Self::Stopped | Self::Traced)
    }
}

impl Rank {
    /// Its status, if it answered.
    pub fn status(&self) -> Option<&RankStatus> {
        match &self.state {
            State::Answered(status) => Some(status),
            _ => None,
        }
    }

    fn precedence(&self) -> u8 {
        match self.state {
            State::Answered(_) => 3,
            State::Silent(_) => 2,
            State::Unreached => 0,
            _ => 1,
        }
    }
}

impl Snapshot {
    /// An empty snapshot.
    pub fn new(job: JobId) -> Self {
        let (program, hosts) = Default::default();
        Self { job, program, worlds: Vec::new(), ranks: Vec::new(), hosts }
    }

    /// Merges in another snapshot of the same job.
    pub fn merge(&mut self, other: Self) {
        self.append(other);
        self.ranks.sort_by_key(|rank| (rank.who, std::cmp::Reverse(rank.precedence())));
        self.ranks.dedup_by_key(|rank| rank.who);
    }

    /// The same without sorting, for a snapshot that gathers many and is then only merged into
    /// another.
    pub fn append(&mut self, other: Self) {
        if self.program.is_empty() {
            self.program = other.program;
        }
        other.worlds.into_iter().for_each(|world| self.add_world(world));
        self.hosts.extend(other.hosts);
        self.ranks.extend(other.ranks);
    }

    pub(crate) fn add_world(&mut self, world: World) {
        if self.worlds.iter().all(|known| known.name != world.name) {
            self.worlds.push(world);
        }
    }

    /// Whether every rank of every world has been found.
    pub fn is_complete(&self) -> bool {
        let found = self.ranks.iter().filter(|rank| rank.precedence() > 0).count();
        found > 0 && found >= self.worlds.iter().map(|world| world.size as usize).sum()
    }

    /// Lists the ranks that have not been found as [`State::Unreached`].
    pub fn add_unreached(&mut self) {
        let mut rest = Self::new(self.job);
        for &World { name: world, size, .. } in &self.worlds {
            let unreached = |who| Rank { who, host: None, pid: None, state: State::Unreached };
            rest.ranks.extend((0..size).map(|rank| unreached(ProcessId { world, rank })));
        }
        self.merge(rest);
    }

    /// The rank `who`, if it is of this job.
    pub fn rank(&self, who: ProcessId) -> Option<&Rank> {
        self.ranks.binary_search_by_key(&who, |rank| rank.who).ok().map(|at| &self.ranks[at])
    }

    /// The status of `who`, if it answered.
    pub fn status(&self, who: ProcessId) -> Option<&RankStatus> {
        self.rank(who)?.status()
    }

    /// The ranks that answered.
    pub fn statuses(&self) -> impl Iterator<Item = (ProcessId, &RankStatus)> {
        self.ranks.iter().filter_map(|rank| Some((rank.who, rank.status()?)))
    }
}
