//! The state machine of one job.

mod fault_tolerance;
#[cfg(test)]
mod fuzz;
mod pmi;
mod reinit;
mod snapshot;
mod termination;
#[cfg(test)]
mod tests;
mod world;
mod world_start;

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    time::Instant,
};

use fault_tolerance::FaultTolerance;
pub(crate) use pmi::is_lookup;
use termination::Termination;
use twill_bootstrap::Names;
use twill_transport::{JobKey, WorldName, settings::Settings};
use world::{Phase, Rank, World};

use crate::{
    HostId, Input, Order, Plan, ProcessId, Program, Report,
    placement::{Cluster, Origin},
};

/// I/O that the coordinator's caller must perform.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Connect to the host of this name, and pass on its [`Report::Ready`] or call
    /// [`Coordinator::host_lost`].
    Connect(HostId, String),
    /// Deliver an order.
    Order(HostId, Order),
    /// Deliver an order to every host.
    Broadcast(Order),
    /// Print a message for the user.
    Print(String),
}

/// The state and the decisions of a launcher, without I/O.
///
/// Its caller calls [`Self::launch`] and then loops: it performs each [`Self::next_action`], passes
/// in each [`Self::report`], and calls [`Self::tick`] by [`Self::deadline`], until there is an
/// [`Self::outcome`].
pub struct Coordinator {
    cluster: Cluster,
    key: JobKey,
    /// The worlds that have not ended.
    worlds: BTreeMap<u32, World>,
    next_world: u32,
    /// The number and name of every world that it has had.
    world_names: Vec<(u32, WorldName)>,
    /// How often a rank has entered or left a long wait.
    wait_changes: u64,
    /// The standard input of the ranks that get any, by their host's name.
    input: Box<dyn Fn(&str) -> Input + Send>,
    /// The first world's rank 0, if it is the process that the coordinator runs in.
    own_process: Option<ProcessId>,
    names: Names,
    publishers: HashMap<String, ProcessId>,
    /// The status of the first failure.
    failure: Option<u8>,
    termination: Option<Termination>,
    /// Present in a fault-tolerant job.
    tolerance: Option<FaultTolerance>,
    /// The warnings printed about leftover processes, which are often the same for all ranks.
    leftovers: HashSet<String>,
    actions: VecDeque<Action>,
}

impl Coordinator {
    /// A job with no processes yet.
    pub fn new(plan: Plan, key: JobKey, settings: &Settings) -> Self {
        Self {
            tolerance: plan.fault_tolerant.then(FaultTolerance::default),
            cluster: Cluster::new(plan),
            key,
            worlds: BTreeMap::new(),
            next_world: 0,
            world_names: Vec::new(),
            wait_changes: 0,
            input: Box::new(|_| Input::Nothing),
            own_process: None,
            names: Names::new(settings),
            publishers: HashMap::new(),
            failure: None,
            termination: None,
            leftovers: HashSet::new(),
            actions: VecDeque::new(),
        }
    }

    /// Numbers its worlds from `first`, so that jobs which share hosts have distinct process ids.
    pub fn number_worlds_from(&mut self, first: u32) {
        self.next_world = first;
    }

    /// Starts the first world. The ranks of [`Plan::readers`] get the standard input that `input`
    /// returns for their host. If the plan [`Plan::needs_topology`], a program of no ranks gets as
    /// many as fit.
    pub fn launch(
        &mut self,
        programs: Vec<Program>,
        input: impl Fn(&str) -> Input + Send + 'static,
    ) -> Result<(), String> {
        self.input = Box::new(input);
        self.create_world(programs, Origin::Launched).map(drop)
    }

    /// Makes the process that the coordinator runs in the first world, on host 0.
    pub(crate) fn add_own_process(&mut self) -> ProcessId {
        let id = ProcessId { world: self.next_world, rank: 0 };
        let mut world = World::new(Vec::new(), Origin::Launched);
        world.set_ranks(vec![Rank::new(0, 0)]);
        world.phase = Phase::Running;
        self.worlds.insert(id.world, world);
        self.next_world += 1;
        *self.own_process.insert(id)
    }

    /// The next thing to do.
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The job's exit status, once nothing of it is left.
    pub fn outcome(&self) -> Option<u8> {
        let only_own_process =
            || self.own_process.is_some_and(|id| self.worlds.keys().eq([&id.world]));
        let over = self.worlds.is_empty() || self.termination.is_some() && only_own_process();
        let unrecovered_status =
            self.tolerance.as_ref().and_then(|tolerance| tolerance.unrecovered_status);
        over.then_some(self.failure.or(unrecovered_status).unwrap_or(0))
    }

    /// Handles a host's report.
    pub fn report(&mut self, host: HostId, report: Report, now: Instant) {
        match report {
            Report::Ready(machine) => {
                self.cluster.set_ready(host, machine);
                self.worlds.values_mut().for_each(|world| _ = world.awaited.remove(&host));
                self.start_worlds(now);
            }
            Report::NotStarted { id, status, reason } if self.is_on(id, host) => {
                let reason = format!("{}: {reason}", self.describe(id));
                self.fail(id.world, status, reason, now);
                self.close(id);
            }
            Report::Request(id, line) if self.is_on(id, host) => self.request(id, line, now),
            Report::Exited(id, exit) if self.is_on(id, host) => {
                self.exited(id, exit, now);
                self.try_reinit(id.world, now);
            }
            Report::Leftovers(id, text) if self.leftovers.insert(text.clone()) => {
                self.actions.push_back(Action::Print(format!("{} {text}", self.describe(id))));
            }
            Report::Closed(id) if self.is_on(id, host) => self.close(id),
            _ => {}
        }
    }

    /// The name by which the user knows a host.
    pub fn host_name(&self, host: HostId) -> &str {
        self.cluster.name(host)
    }

    /// Whether a process waits in a PMI barrier.
    pub fn is_in_barrier(&self, id: ProcessId) -> bool {
        self.rank(id).is_some_and(|rank| rank.fenced)
    }

    fn close(&mut self, id: ProcessId) {
        if self.worlds.get_mut(&id.world).is_some_and(|world| world.close(id.rank)) {
            self.worlds.remove(&id.world);
            if !self.worlds.is_empty() {
                self.actions.push_back(Action::Broadcast(Order::Invalidate(id.world)));
            }
        }
    }

    fn rank(&self, id: ProcessId) -> Option<&Rank> {
        self.worlds.get(&id.world)?.ranks.get(id.rank as usize)
    }

    fn is_on(&self, id: ProcessId, host: HostId) -> bool {
        self.rank(id).is_some_and(|rank| rank.host == host)
    }

    fn describe(&self, id: ProcessId) -> String {
        let host = self.rank(id).map_or("", |rank| self.cluster.name(rank.host));
        match id.world {
            0 => format!("rank {} on {host}", id.rank),
            world => format!("rank {} of spawned world {world} on {host}", id.rank),
        }
    }

    fn reply(&mut self, id: ProcessId, line: String) {
        if let Some(rank) = self.rank(id).filter(|rank| rank.is_living()) {
            self.actions.push_back(Action::Order(rank.host, Order::Reply(id, line)));
        }
    }
}
