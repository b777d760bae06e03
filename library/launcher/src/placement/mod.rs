//! Carries out a [`Plan`]: [`Cluster::map`], [`Cluster::bind`] and [`Cluster::rank`], in that order.

mod binding;
mod mapping;
mod ranking;
mod shares;
mod topology;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use crate::{Cpu, Cpus, Device, HostId, HostOptions, Machine, Plan, Slots};

/// How a world came to be. Lists, counts for each resource and ranking apply to the launched one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Launched,
    Spawned,
}

/// A process that is being placed.
pub struct Process {
    pub host: HostId,
    pub program: usize,
    /// The CPUs that it is bound to. With none, it is not bound.
    pub cpus: Vec<u32>,
    /// The index of the part of its node that it is mapped to.
    domain: u32,
}

impl Process {
    pub fn new(host: HostId, program: usize) -> Self {
        Self { host, program, cpus: Vec::new(), domain: 0 }
    }
}

/// The hosts that a job knows.
pub struct Cluster {
    pub plan: Plan,
    hosts: Vec<HostState>,
    ids: HashMap<String, HostId>,
    /// The job's own list. Others join `hosts` when a program names them.
    slots: Vec<(HostId, u32)>,
    total_slots: u64,
    /// One copy of each kind of host's CPUs.
    topologies: HashSet<Arc<[Cpu]>>,
}

struct HostState {
    name: String,
    options: HostOptions,
    is_connected: bool,
    /// Once it is ready, its kernel and its CPUs in the order of the topology.
    machine: Option<(String, Arc<[Cpu]>)>,
    devices: Vec<Device>,
}

impl Cluster {
    pub fn new(mut plan: Plan) -> Self {
        let listed = std::mem::take(&mut plan.hosts);
        let options = std::mem::take(&mut plan.host_options).into_iter();
        plan.host_options =
            options.map(|(host, options)| (plan.name_of(&host).to_lowercase(), options)).collect();
        let (hosts, ids, slots, total_slots, topologies) = Default::default();
        let mut cluster = Self { plan, hosts, ids, slots, total_slots, topologies };
        cluster.slots = cluster.register_all(&listed);
        cluster.total_slots = sum(&cluster.slots);
        cluster
    }

    pub fn name(&self, host: HostId) -> &str {
        &self.hosts[host].name
    }

    pub fn total_slots(&self) -> u64 {
        self.total_slots
    }

    /// The node of a host that is ready.
    pub fn node(&self, host: HostId) -> Option<&str> {
        self.hosts[host].machine.as_ref().map(|(kernel, _)| kernel.as_str())
    }

    /// Returns whether the caller must connect to the host, which is so once.
    pub fn needs_connection(&mut self, host: HostId) -> bool {
        !std::mem::replace(&mut self.hosts[host].is_connected, true)
    }

    pub fn set_ready(&mut self, host: HostId, Machine { kernel, mut cpus, devices }: Machine) {
        topology::sort(&mut cpus);
        let cpus = self.topologies.get(&cpus[..]).cloned().unwrap_or_else(|| cpus.into());
        self.topologies.insert(cpus.clone());
        self.hosts[host].devices = devices;
        self.hosts[host].machine = Some((kernel, cpus));
    }

    pub fn set_lost(&mut self, host: HostId) {
        (self.hosts[host].is_connected, self.hosts[host].machine) = (false, None);
    }

    /// Maps no more ranks to a host, unless a program names it or there is no other.
    pub fn exclude(&mut self, host: HostId) {
        if self.slots.len() > 1 {
            self.slots.retain(|&(other, _)| other != host);
            self.total_slots = sum(&self.slots);
        }
    }

    /// Where a process that is bound to `mask` may run, for the user.
    pub fn describe_binding(&self, host: HostId, mask: &[u32]) -> String {
        let prefix = if mask.is_empty() { "not bound, on" } else { "bound to" };
        let cpus = self.cpus(host).iter().filter(|cpu| mask.is_empty() || mask.contains(&cpu.id));
        let list = |noun, number: fn(&Cpu) -> u32| {
            let numbers: Cpus = cpus.clone().map(number).collect();
            format!("{noun}{} {numbers}", if numbers.iter().count() == 1 { "" } else { "s" })
        };
        format!("{prefix} {} in {}", list("CPU", |it| it.id), list("NUMA domain", |it| it.numa))
    }

    /// The CPUs of a host's affinity mask.
    fn cpus(&self, host: HostId) -> &[Cpu] {
        self.hosts[host].machine.as_ref().map_or(&[], |(_, cpus)| cpus)
    }

    /// Those of them that the plan allows.
    fn usable_cpus(&self, host: HostId) -> Result<Vec<Cpu>, String> {
        let all = self.cpus(host);
        let mut cpus = match &self.plan.cpu_set {
            Some(list) => topology::select(all, list).map_err(|why| self.on_host(host, why))?,
            None => all.to_vec(),
        };
        cpus.retain(|cpu| !self.plan.excluded_cpus.contains(cpu.id));
        match cpus.is_empty() && !all.is_empty() {
            true => Err(self.on_host(host, "all its CPUs are excluded".into())),
            false => Ok(cpus),
        }
    }

    fn on_host(&self, host: HostId, reason: String) -> String {
        format!("host {}: {reason}", self.name(host))
    }

    fn register(&mut self, name: &str) -> HostId {
        let name = self.plan.name_of(name);
        let lower = name.to_lowercase();
        let known_as = if Slots::is_local(name) { String::new() } else { lower.clone() };
        *self.ids.entry(known_as).or_insert_with(|| {
            let options = self.plan.host_options.get(&lower).cloned().unwrap_or_default();
            let name = name.into();
            self.hosts.push(HostState {
                name,
                options,
                is_connected: false,
                machine: None,
                devices: Vec::new(),
            });
            self.hosts.len() - 1
        })
    }

    fn register_all(&mut self, list: &[Slots]) -> Vec<(HostId, u32)> {
        let (mut slots, mut indices) = (Vec::<(HostId, u32)>::new(), HashMap::new());
        for Slots { host, count } in list {
            let host = self.register(host);
            let index = *indices.entry(host).or_insert_with(|| {
                slots.push((host, 0));
                slots.len() - 1
            });
            slots[index].1 = slots[index].1.saturating_add(*count.max(&1));
        }
        slots
    }
}

fn sum(slots: &[(HostId, u32)]) -> u64 {
    slots.iter().map(|&(_, count)| u64::from(count)).sum()
}
