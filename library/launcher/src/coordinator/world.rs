//! One world's processes and key-value store.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap, HashSet},
};

use twill_bootstrap::{
    WorldIdentity,
    pmi::{KVS_PREFIX, MAPPING_KEY, WORLD_KEY, wire::encode},
};
use twill_transport::WorldName;

use crate::{HostId, ProcessId, Program, placement::Origin};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// Not all its hosts are ready.
    Waiting,
    Running,
    /// Its spawn was refused, and its processes are being killed.
    Cancelled,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// It has sent no `init`, and may never.
    Started,
    Initialized,
    Finalized,
    /// It has ended, but its children may still write.
    Exited,
    Closed,
}

pub struct Rank {
    pub host: HostId,
    pub program: usize,
    /// The CPUs that it is bound to. With none, it is not bound.
    pub cpus: Vec<u32>,
    pub state: State,
    pub fenced: bool,
    /// Its next program waits in `MPI_Init` for the other ranks to finalize.
    pub awaits_reinit: bool,
    /// It reports a thread in a long wait.
    pub waits: bool,
    /// It reports that its connection to a peer broke.
    pub lost_peer: bool,
    /// It is being killed because others cannot reach it.
    pub is_being_killed: bool,
}

impl Rank {
    pub fn new(host: HostId, program: usize) -> Self {
        Self {
            host,
            program,
            cpus: Vec::new(),
            state: State::Started,
            fenced: false,
            awaits_reinit: false,
            waits: false,
            lost_peer: false,
            is_being_killed: false,
        }
    }

    pub fn is_living(&self) -> bool {
        !matches!(self.state, State::Exited | State::Closed)
    }
}

pub struct World {
    pub programs: Vec<Program>,
    pub ranks: Vec<Rank>,
    pub phase: Phase,
    pub origin: Origin,
    /// The ranks of each host. Until they are mapped, it has every host that they may go to.
    pub hosts: BTreeMap<HostId, Vec<u32>>,
    /// The hosts that are not ready yet.
    pub awaited: HashSet<HostId>,
    /// Where [`Self::has_rank`] last found one.
    cursor: Cell<usize>,
    /// The number of ranks that are not closed.
    pub open: usize,
    /// The number of ranks in the current fence.
    pub fenced: usize,
    /// The number of ranks whose next program waits in `MPI_Init`.
    pub awaiting_reinit: usize,
    /// The first rank that ended outside a fence, after which none can complete.
    pub absent: Option<u32>,
    /// The number of failed ranks that it tolerates, for which no fence waits.
    pub dead: usize,
    pub has_finalized: bool,
    pub name: Option<WorldName>,
    /// The process that spawned it, until the spawn has been replied to.
    pub parent: Option<ProcessId>,
    pub kvs_name: String,
    pub values: HashMap<String, String>,
    /// Values that the next fence makes visible.
    pub staged: Vec<(String, String)>,
}

impl World {
    pub fn new(programs: Vec<Program>, origin: Origin) -> Self {
        Self {
            programs,
            open: 0,
            ranks: Vec::new(),
            phase: Phase::Waiting,
            origin,
            hosts: BTreeMap::new(),
            awaited: HashSet::new(),
            cursor: Cell::new(0),
            fenced: 0,
            awaiting_reinit: 0,
            absent: None,
            dead: 0,
            has_finalized: false,
            name: None,
            parent: None,
            kvs_name: String::new(),
            values: HashMap::new(),
            staged: Vec::new(),
        }
    }

    pub fn set_ranks(&mut self, ranks: Vec<Rank>) {
        self.hosts.clear();
        for (index, rank) in (0..).zip(&ranks) {
            self.hosts.entry(rank.host).or_default().push(index);
        }
        (self.open, self.ranks) = (ranks.len(), ranks);
    }

    pub fn set_identity(&mut self, identity: WorldIdentity) {
        self.kvs_name = format!("{KVS_PREFIX}{}", identity.world);
        self.name = Some(identity.world);
        self.values.insert(WORLD_KEY.into(), encode(&identity.to_bytes()));
    }

    /// Becomes a new world of the same ranks. Returns those that have already called `MPI_Init`.
    pub fn reinit(&mut self, identity: WorldIdentity) -> Vec<u32> {
        self.values.retain(|key, _| key == MAPPING_KEY);
        self.staged.clear();
        self.set_identity(identity);
        (self.fenced, self.awaiting_reinit, self.dead, self.has_finalized) = (0, 0, 0, false);
        let mut waiting = Vec::new();
        for (index, rank) in (0..).zip(&mut self.ranks) {
            if !rank.is_living() {
                // Even a fault-tolerant job needs every rank to start a world.
                self.absent.get_or_insert(index);
                continue;
            }
            let state = if rank.awaits_reinit { State::Initialized } else { State::Started };
            waiting.extend(rank.awaits_reinit.then_some(index));
            *rank = Rank {
                state,
                cpus: std::mem::take(&mut rank.cpus),
                ..Rank::new(rank.host, rank.program)
            };
        }
        waiting
    }

    pub fn living(&self) -> impl Iterator<Item = &Rank> {
        self.ranks.iter().filter(|rank| rank.is_living())
    }

    /// Whether `test` holds for a rank. The search goes on from the last match, so that asking
    /// again as each rank changes does not take the square of their number.
    pub fn has_rank(&self, test: impl Fn(&Rank) -> bool) -> bool {
        let mut indices = (self.cursor.get()..self.ranks.len()).chain(0..self.cursor.get());
        indices.find(|&index| test(&self.ranks[index])).inspect(|&it| self.cursor.set(it)).is_some()
    }

    /// Returns whether that was the last rank.
    pub fn close(&mut self, rank: u32) -> bool {
        if std::mem::replace(&mut self.ranks[rank as usize].state, State::Closed) != State::Closed {
            self.open -= 1;
        }
        self.open == 0
    }
}
