//! The hosts of a job, and its policies for placing ranks.
//!
//! The terms are Open MPI's. *Mapping* gives each process a host and a part of it, *binding* gives
//! it CPUs there, and *ranking* numbers the processes.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    ops::RangeInclusive,
};

use crate::{Cpus, Inherits, Resource, Slots, scheduler::Allocation};

/// What holds for all the worlds of a job.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The hosts that ranks are mapped to.
    pub hosts: Vec<Slots>,
    /// What holds for single hosts, by their names in lower case.
    pub host_options: HashMap<String, HostOptions>,
    /// The allocation whose scheduler starts the agents, and so has the one name for each host.
    pub allocation: Option<Allocation>,
    /// Whether the slots are a number of processes for each node, which too few CPUs do not reduce.
    pub has_fixed_slots: bool,
    /// Where consecutive processes go.
    pub mapping: Mapping,
    /// Whether [`Mapping::Across`] goes round the units of all hosts, instead of one host's.
    pub spans_hosts: bool,
    /// Where a host's processes go, if the mapping only chooses hosts.
    pub spread: Option<Spread>,
    /// Whether more processes than slots are an error.
    pub refuses_oversubscription: bool,
    /// The CPUs that a process uses up, where that limits how many a host takes.
    pub cpus_per_rank: Option<Unit>,
    /// Which CPUs each process gets.
    pub binding: Binding,
    /// How many threads each process is set to run, or 0. [`Binding::Auto`] gives it no fewer CPUs.
    pub threads: u32,
    /// The most CPUs that [`Binding::Auto`] gives a process.
    pub largest_share: Option<u32>,
    /// The only CPUs of each host that are used.
    pub cpu_set: Option<CpuList>,
    /// The CPUs of each host that are not used, by the kernel's numbers.
    pub excluded_cpus: Cpus,
    /// How the processes of each program are numbered.
    pub ranking: Ranking,
    /// The ranks of the first world that get standard input.
    pub readers: Ranks,
    /// The programs of the first world that do not get all the launcher's variables on other hosts.
    pub inherits: BTreeMap<usize, Inherits>,
    /// Whether each rank's CPUs are printed as it starts.
    pub show_bindings: bool,
    /// Whether the job ends once its ranks are placed.
    pub is_dry_run: bool,
    /// Whether the job goes on when a rank dies.
    pub fault_tolerant: bool,
}

impl Plan {
    /// Whether the number of processes that a host takes depends on its CPUs.
    pub fn needs_topology(&self) -> bool {
        match self.mapping {
            Mapping::Listed(_) => false,
            Mapping::PerResource(..) => true,
            _ => self.spans_hosts || self.cpus_per_rank.is_some(),
        }
    }

    /// The scheduler's name for `host`, if it has one.
    pub fn name_of<'a>(&'a self, host: &'a str) -> &'a str {
        self.allocation.as_ref().and_then(|allocation| allocation.name_of(host)).unwrap_or(host)
    }
}

/// What a host file says about a host, besides its slots and its login.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostOptions {
    /// The most processes that it takes.
    pub max_slots: Option<u32>,
    /// Its own binding.
    pub binding: Option<Binding>,
}

/// A number of neighbouring instances of a resource, such as two cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unit {
    /// The resource.
    pub resource: Resource,
    /// How many of it, at least 1.
    pub count: u32,
}

impl From<Resource> for Unit {
    fn from(resource: Resource) -> Self {
        Self { resource, count: 1 }
    }
}

/// Where consecutive processes go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Mapping {
    /// To one host until its slots are full.
    #[default]
    Slot,
    /// To the hosts round-robin.
    Node,
    /// To a host's units round-robin, until its slots are full.
    Across(Unit),
    /// This many to each instance of a resource, whatever the slots.
    PerResource(u32, Resource),
    /// Each to its own entry.
    Listed(Vec<Location>),
}

/// Processes spread evenly over the units of a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spread {
    /// The unit.
    pub unit: Unit,
    /// Whether a unit gets consecutive processes, instead of one in each turn.
    pub is_bunched: bool,
}

/// The place of one rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// The name of its host.
    pub host: String,
    /// Its CPUs, unless the job's binding chooses them.
    pub cpus: Option<CpuList>,
}

/// Which CPUs each process gets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Binding {
    /// An equal share of what it is mapped to, where there are enough CPUs.
    #[default]
    Auto,
    /// The next unit of what it is mapped to, or the one around that. Units are shared if need be.
    To(Unit),
    /// The next so many, in the order of the kernel's numbers.
    Consecutive(u32),
    /// The next of these lists, in a cycle.
    Lists(Vec<CpuList>),
    /// The same, but processes past the last list are not bound.
    ListsOnce(Vec<CpuList>),
    /// Those that are local to the next so many of some devices, in a cycle.
    Near(Devices, u32),
    /// All.
    None,
}

/// Some of a host's devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Devices {
    /// Those whose names start with any of these.
    Kind(Vec<String>),
    /// The one that has this name, or whose PCI address ends with this.
    One(String),
}

/// The order in which processes get their ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ranking {
    /// As they were mapped.
    #[default]
    AsMapped,
    /// Host by host.
    Slot,
    /// The hosts round-robin.
    Node,
    /// Host by host, and there by position.
    Fill,
    /// Round-robin over what they were mapped to, on all hosts.
    Span,
    /// Host by host, and there round-robin over a resource.
    Across(Resource),
}

/// CPUs of a host, as a user names them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuList(pub Vec<CpuRange>);

/// Part of a [`CpuList`]. Indices count what the host may use, from 0, in the order of the topology.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CpuRange {
    /// CPUs by the kernel's numbers.
    Numbers(Cpus),
    /// Instances of a resource by their indices.
    Indices(Resource, Cpus),
    /// The same, counted within the package that has this index.
    InPackage(u32, Resource, Cpus),
}

impl fmt::Display for CpuRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Numbers(numbers) => write!(f, "CPU {numbers}"),
            Self::Indices(resource, indices) => write!(f, "{} {indices}", resource.name()),
            Self::InPackage(package, resource, indices) => {
                write!(f, "{} {indices} of Package {package}", resource.name())
            }
        }
    }
}

/// A set of ranks. The default is rank 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ranks(pub Vec<RangeInclusive<u32>>);

impl Default for Ranks {
    fn default() -> Self {
        Self(vec![0..=0])
    }
}

impl Ranks {
    /// Whether `rank` is one of them.
    pub fn contains(&self, rank: u32) -> bool {
        self.0.iter().any(|range| range.contains(&rank))
    }

    /// Whether there is just one.
    pub fn is_single(&self) -> bool {
        matches!(&self.0[..], [only] if only.start() == only.end())
    }
}
