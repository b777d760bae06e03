//! Which host each process goes to.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap, HashMap},
};

use super::{Cluster, Origin, Process, sum, topology::parts};
use crate::{HostId, MAX_PROCESSES, Mapping, Program};

/// More is almost certainly a typing error, and would overload the machine.
const MAX_PER_HOST: u32 = 4096;

impl Cluster {
    /// The hosts that the processes of `programs` may go to.
    pub fn candidates(&mut self, programs: &[Program]) -> BTreeSet<HostId> {
        let mut slots: Vec<_> =
            programs.iter().flat_map(|it| self.register_all(&it.hosts)).collect();
        if programs.iter().any(|program| program.hosts.is_empty()) {
            slots.extend(&self.slots);
        }
        slots.into_iter().map(|(host, _)| host).collect()
    }

    /// Fills the hosts' slots, wrapping around if need be. `running` has the host of each process
    /// that holds a slot already.
    pub fn map(
        &mut self,
        programs: &[Program],
        origin: Origin,
        running: impl Iterator<Item = HostId>,
    ) -> Result<Vec<Process>, String> {
        let own_slots: Vec<_> = programs.iter().map(|it| self.register_all(&it.hosts)).collect();
        let listed: Option<Vec<HostId>> = match (origin, self.plan.mapping.clone()) {
            (Origin::Launched, Mapping::Listed(locations)) => {
                Some(locations.iter().map(|location| self.register(&location.host)).collect())
            }
            _ => None,
        };
        let mut loads = vec![0; self.hosts.len()];
        running.for_each(|host| loads[host] += 1);
        let mut total: u64 = loads.iter().copied().map(u64::from).sum();
        let (mut processes, is_launched) = (Vec::new(), origin == Origin::Launched);
        for (index, (program, own)) in programs.iter().zip(&own_slots).enumerate() {
            let mut slots = if own.is_empty() { self.slots.clone() } else { own.clone() };
            let mut count = u64::from(program.count);
            if is_launched && self.plan.needs_topology() {
                self.fit_to_cpus(&mut slots)?;
                count = if count == 0 { sum(&slots) } else { count };
            }
            total += count;
            if count == 0 || total > MAX_PROCESSES.into() {
                return Err(format!(
                    "cannot start {count} processes; a job has 1 to {MAX_PROCESSES}"
                ));
            }
            let hosts = match &listed {
                Some(listed) => {
                    let hosts = listed.get(processes.len()..total as usize).ok_or_else(|| {
                        format!(
                            "{total} ranks are asked for, and only {} have a place",
                            listed.len()
                        )
                    })?;
                    self.take_listed(hosts, &slots, !own.is_empty(), &mut loads)?;
                    hosts.to_vec()
                }
                None => self.fill(&slots, count as u32, &mut loads)?,
            };
            processes.extend(hosts.into_iter().map(|host| Process::new(host, index)));
        }
        match loads.iter().position(|&load| load > MAX_PER_HOST) {
            Some(host) => Err(self.overloaded(host, loads[host])),
            None if processes.is_empty() => Err("a world needs a program".into()),
            None => Ok(processes),
        }
    }

    /// Counts a program's processes on the `hosts` that are listed for them. `slots` limit the
    /// hosts that they name, and if they `are_own` there may be no other.
    fn take_listed(
        &self,
        hosts: &[HostId],
        slots: &[(HostId, u32)],
        are_own: bool,
        loads: &mut [u32],
    ) -> Result<(), String> {
        let slots: HashMap<_, _> = slots.iter().copied().collect();
        for &host in hosts {
            let count = slots.get(&host).copied();
            if are_own && count.is_none() {
                let reason = "the mapping lists it for a program whose -host does not; drop -host";
                return Err(self.on_host(host, reason.into()));
            }
            let limit = self.limit(host, count);
            if loads[host] >= limit {
                let reason = format!(
                    "it has room for {limit} of the ranks that are listed for it; \
                     add slots, or allow oversubscription"
                );
                return Err(self.on_host(host, reason));
            }
            loads[host] += 1;
        }
        Ok(())
    }

    /// The most processes that a host with so many `slots` takes.
    fn limit(&self, host: HostId, slots: Option<u32>) -> u32 {
        let slots = slots.filter(|_| self.plan.refuses_oversubscription);
        slots.into_iter().chain(self.hosts[host].options.max_slots).min().unwrap_or(u32::MAX)
    }

    fn overloaded(&self, host: HostId, load: u32) -> String {
        format!("that puts {load} ranks on {}; a host takes {MAX_PER_HOST}", self.name(host))
    }

    /// Sets each host's slots to the processes that its CPUs have room for.
    fn fit_to_cpus(&self, slots: &mut [(HostId, u32)]) -> Result<(), String> {
        for (host, count) in slots {
            let cpus = self.usable_cpus(*host)?;
            let number_of = |resource| parts(&cpus, resource).count() as u32;
            let is_fixed =
                self.plan.has_fixed_slots || matches!(self.plan.mapping, Mapping::PerResource(..));
            if let Mapping::PerResource(each, resource) = self.plan.mapping {
                *count = each.saturating_mul(number_of(resource).max(1));
            }
            let Some(unit) = self.plan.cpus_per_rank else { continue };
            let (least, has) = (if is_fixed { *count } else { 1 }, number_of(unit.resource));
            if has / unit.count >= least {
                *count = (*count).min(has / unit.count);
            } else if self.plan.refuses_oversubscription || has < unit.count {
                let (name, each) = (unit.resource.name(), unit.count);
                let reason = format!("it has {has} of {name} to use, not {least} times {each}");
                return Err(self.on_host(*host, reason));
            }
        }
        Ok(())
    }

    /// The hosts of `count` more processes.
    fn fill(
        &self,
        slots: &[(HostId, u32)],
        count: u32,
        loads: &mut [u32],
    ) -> Result<Vec<HostId>, String> {
        let limit = |(host, slots): (HostId, u32)| self.limit(host, Some(slots));
        // How many processes a host takes in one turn.
        let turn_size = |host| match self.plan.mapping {
            Mapping::Node => 1,
            Mapping::Across(unit) if self.plan.spans_hosts => {
                let cpus = self.usable_cpus(host).unwrap_or_default();
                (parts(&cpus, unit.resource).count() as u32 / unit.count).max(1)
            }
            _ => u32::MAX,
        };
        let turn_sizes: Vec<_> = slots.iter().map(|&(host, _)| turn_size(host)).collect();
        // The host with the least key is next: the pass over the list, the turn, and the position.
        let key = |index: usize, loads: &[u32]| {
            let (load, count) = (loads[slots[index].0], slots[index].1);
            let turn = load % count / turn_sizes[index];
            (load < limit(slots[index])).then_some(Reverse((load / count, turn, index)))
        };
        let mut open: BinaryHeap<_> = (0..slots.len()).filter_map(|it| key(it, loads)).collect();
        let mut runs: Vec<(HostId, u32)> = Vec::new();
        let mut left = count;
        while left > 0 {
            let Some(Reverse((.., index))) = open.pop() else {
                return Err(format!(
                    "{count} ranks are asked for, and the hosts have room for {}; \
                     add hosts or slots, or allow oversubscription",
                    count - left
                ));
            };
            let (host, size) = slots[index];
            let room = (size - loads[host] % size).min(limit(slots[index]) - loads[host]);
            let taken = left.min(room).min(turn_sizes[index]);
            (loads[host], left) = (loads[host] + taken, left - taken);
            if loads[host] > MAX_PER_HOST {
                return Err(self.overloaded(host, loads[host] + left / slots.len() as u32));
            }
            runs.push((host, taken));
            open.extend(key(index, loads));
        }
        Ok(runs.into_iter().flat_map(|(host, count)| (0..count).map(move |_| host)).collect())
    }
}
