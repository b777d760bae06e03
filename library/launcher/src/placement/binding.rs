//! Which CPUs of its node each process gets.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{
    Cluster, Origin, Process, shares,
    topology::{parts, select, units, window},
};
use crate::{Binding, Cpu, Cpus, Device, Devices, HostId, Mapping, Resource, Unit};

/// The processes on one node.
#[derive(Default)]
struct Load {
    /// The indices of those to bind.
    new: Vec<usize>,
    /// How many of those that run are not bound.
    unbound: usize,
    /// The CPUs of the others.
    taken: HashSet<u32>,
}

impl Cluster {
    /// Binds the processes of a new world to the CPUs that `running` ones leave free.
    pub fn bind<'a>(
        &self,
        processes: &mut [Process],
        origin: Origin,
        running: impl Iterator<Item = (HostId, &'a [u32])>,
    ) -> Result<(), String> {
        // Two names for one machine share its CPUs, unless each has a mask of its own.
        let node = |host| (self.node(host), self.cpus(host).as_ptr());
        let (mut indices, mut loads) = (HashMap::new(), BTreeMap::<usize, Load>::new());
        for (index, process) in processes.iter().enumerate() {
            let first = *indices.entry(node(process.host)).or_insert(index);
            loads.entry(first).or_default().new.push(index);
        }
        for (host, cpus) in running {
            if let Some(load) = indices.get(&node(host)).and_then(|first| loads.get_mut(first)) {
                load.unbound += usize::from(cpus.is_empty());
                load.taken.extend(cpus);
            }
        }
        loads.values().try_for_each(|load| self.bind_node(processes, load, origin))
    }

    fn bind_node(
        &self,
        processes: &mut [Process],
        load: &Load,
        origin: Origin,
    ) -> Result<(), String> {
        let host = processes[load.new[0]].host;
        let usable = self.usable_cpus(host)?;
        let free: Vec<_> =
            usable.iter().filter(|it| !load.taken.contains(&it.id)).copied().collect();
        let has_room = load.new.len() + load.unbound <= free.len();
        let is_spawned = origin == Origin::Spawned;
        let binding = match self.hosts[host].options.binding.as_ref().unwrap_or(&self.plan.binding)
        {
            Binding::Auto | Binding::Near(..) | Binding::Lists(_) | Binding::ListsOnce(_)
                if is_spawned && !has_room =>
            {
                &Binding::None
            }
            Binding::Near(..) | Binding::Lists(_) | Binding::ListsOnce(_) if is_spawned => {
                &Binding::Auto
            }
            binding => binding,
        };
        let cpus = if has_room { &free } else { &usable };
        if cpus.is_empty() {
            return Ok(());
        }
        let domains = self.domains(cpus, binding, load.new.len());
        let mut members = vec![Vec::new(); domains.len()];
        let mut assigned: Vec<_> = self.assign(&domains, binding).take(load.new.len()).collect();
        if self.plan.spread.is_some_and(|spread| spread.is_bunched) {
            assigned.sort_unstable();
        }
        for (local, domain) in assigned.into_iter().enumerate() {
            members[domain].push(local);
        }
        for (domain, (within, members)) in (0..).zip(domains.iter().zip(members)) {
            let masks = match binding {
                Binding::Auto => self.shares(within, members.len()),
                Binding::To(unit) => {
                    let apart = self.plan.cpus_per_rank.map(|_| units_in_packages(within, *unit));
                    let apart = apart.filter(|units| units.len() >= members.len());
                    apart.unwrap_or_else(|| bound_units(cpus, within, *unit))
                }
                Binding::Consecutive(count) => {
                    let mut numbered = cpus.clone();
                    numbered.sort_unstable_by_key(|cpu| cpu.id);
                    units(&numbered, Unit { resource: Resource::Thread, count: *count })
                }
                Binding::Lists(lists) | Binding::ListsOnce(lists) => {
                    let used = lists.iter().take(load.new.len());
                    let masks = used.map(|list| select(self.cpus(host), list));
                    masks.collect::<Result<_, _>>().map_err(|why| self.on_host(host, why))?
                }
                Binding::Near(devices, count) => {
                    near(cpus, &self.hosts[host].devices, devices, *count)
                        .map_err(|why| self.on_host(host, why))?
                }
                Binding::None => Vec::new(),
            };
            for (turn, local) in members.into_iter().enumerate() {
                let index = load.new[local];
                let listed = match &self.plan.mapping {
                    Mapping::Listed(locations) if !is_spawned => locations[index].cpus.as_ref(),
                    _ => None,
                };
                let listed = listed.map(|list| select(self.cpus(host), list)).transpose();
                let listed = listed.map_err(|why| self.on_host(host, why))?;
                // Lists and the kernel's numbers take no account of domains.
                let own = match binding {
                    Binding::ListsOnce(_) => masks.get(local),
                    Binding::Lists(_) | Binding::Consecutive(_) | Binding::Near(..) => {
                        masks.get(local % masks.len().max(1))
                    }
                    _ => masks.get(turn % masks.len().max(1)),
                };
                let widest = if *binding == Binding::Auto { within } else { &usable };
                let is_confined = widest.len() < self.cpus(host).len();
                let fallback =
                    Some(if is_spawned { &usable } else { widest }).filter(|_| is_confined);
                let mask = listed.as_ref().or(own).or(fallback);
                processes[index].cpus = mask.into_iter().flatten().map(|cpu| cpu.id).collect();
                processes[index].domain = domain;
            }
        }
        Ok(())
    }

    /// The parts of a node that processes are mapped to.
    fn domains(&self, cpus: &[Cpu], binding: &Binding, ranks: usize) -> Vec<Vec<Cpu>> {
        let unit = match (&self.plan.mapping, binding) {
            (Mapping::Across(unit), _) => *unit,
            (Mapping::PerResource(_, resource), _) => (*resource).into(),
            // One such unit is filled, a process for each core, before the next.
            (_, Binding::To(unit)) if unit.resource < Resource::L1 => Resource::Core.into(),
            _ => Resource::Node.into(),
        };
        let unit = self.plan.spread.map_or(unit, |spread| spread.unit);
        let domains = units(cpus, unit);
        // A core would throttle the threads that a process is set to run, or those who share it.
        let is_too_small = *binding == Binding::Auto
            && unit.resource >= Resource::L1
            && (ranks > cpus.len()
                || domains.iter().any(|it| it.len() < self.plan.threads as usize));
        if is_too_small { units(cpus, Resource::Node.into()) } else { domains }
    }

    /// The domain of each process in turn. One that is full is left out until all are.
    fn assign(&self, domains: &[Vec<Cpu>], binding: &Binding) -> impl Iterator<Item = usize> {
        let order: Vec<usize> = if let Mapping::PerResource(each, _) = self.plan.mapping {
            (0..domains.len())
                .flat_map(|it| std::iter::repeat_n(it, each.min(4096) as usize))
                .collect()
        } else {
            let unit = if let Binding::To(unit) = binding { *unit } else { Resource::Core.into() };
            let unit = if unit.resource < Resource::L1 { Resource::Core.into() } else { unit };
            let room = |domain| (parts(domain, unit.resource).count() / unit.count as usize).max(1);
            let rooms: Vec<_> = domains.iter().map(|domain| room(domain)).collect();
            let turns = 0..rooms.iter().copied().max().unwrap_or(0);
            let rooms = &rooms;
            turns.flat_map(|turn| (0..rooms.len()).filter(move |&it| turn < rooms[it])).collect()
        };
        order.into_iter().cycle()
    }

    /// The masks of [`Binding::Auto`], or none where there are too few CPUs.
    fn shares(&self, cpus: &[Cpu], ranks: usize) -> Vec<Vec<Cpu>> {
        let threads = self.plan.threads.max(1) as usize;
        if ranks == 0 || ranks.saturating_mul(threads) > cpus.len() {
            return Vec::new();
        }
        let most = self.plan.largest_share.map_or(usize::MAX, |most| threads.max(most as usize));
        let mut shares = shares::divide(cpus, ranks);
        if shares.iter().any(|share| share.len() < threads) {
            shares = cpus.chunks(cpus.len() / ranks).collect();
        }
        shares.into_iter().map(|share| share.iter().take(most).copied().collect()).collect()
    }
}

/// The CPUs that are local to each `count` of the `wanted` devices.
fn near(
    cpus: &[Cpu],
    all: &[Device],
    wanted: &Devices,
    count: u32,
) -> Result<Vec<Vec<Cpu>>, String> {
    let is_wanted = |Device { name, address, .. }: &&Device| match wanted {
        Devices::Kind(starts) => starts.iter().any(|start| name.starts_with(start)),
        Devices::One(word) => name == word || word.contains(':') && address.ends_with(word),
    };
    let mut devices: Vec<_> = all.iter().filter(is_wanted).collect();
    devices.dedup_by_key(|device| &device.address);
    let mask = |devices: &[&Device]| {
        let lists: Vec<_> = devices.iter().filter_map(|device| Cpus::parse(&device.cpus)).collect();
        let local = cpus.iter().filter(|cpu| lists.iter().any(|list| list.contains(cpu.id)));
        let mask = Some(Vec::from_iter(local.copied())).filter(|mask| !mask.is_empty());
        mask.ok_or_else(|| format!("it may use no CPU that is local to {}", devices[0].name))
    };
    if devices.is_empty() {
        let names = Vec::from_iter(all.iter().map(|device| device.name.as_str())).join(", ");
        return Err(format!("it has no such device to bind near; it has [{names}]"));
    }
    devices.chunks(count as usize).map(mask).collect()
}

/// The units that span no two packages, which Open MPI's `PE=N` takes.
fn units_in_packages(cpus: &[Cpu], unit: Unit) -> Vec<Vec<Cpu>> {
    let of_package = |package| {
        let parts: Vec<_> = parts(package, unit.resource).collect();
        Vec::from_iter(parts.chunks_exact(unit.count as usize).map(<[_]>::concat))
    };
    parts(cpus, Resource::Package).flat_map(of_package).collect()
}

/// The units inside `domain`, or else the one of `node` that starts where it does.
fn bound_units(node: &[Cpu], domain: &[Cpu], unit: Unit) -> Vec<Vec<Cpu>> {
    if parts(domain, unit.resource).count() > unit.count as usize {
        return units(domain, unit);
    }
    let parts: Vec<_> = parts(node, unit.resource).collect();
    let first = parts.iter().position(|part| part.contains(&domain[0])).unwrap_or(0);
    vec![window(&parts, first, unit.count)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Machine, Plan, Program, Slots};

    /// Describes a CPU of some machine.
    type Layout = fn(u32) -> Cpu;

    /// Two packages whose CPUs alternate, each with one L3 cache over two NUMA domains.
    fn xeon(id: u32) -> Cpu {
        Cpu { package: id % 2, numa: id % 4, cache: id % 2, ..unknown(id) }
    }

    /// NUMA domains of six cores, numbered from 4.
    fn a64fx(id: u32) -> Cpu {
        Cpu { numa: 4 + id / 6, cache: id / 6, ..unknown(id) }
    }

    fn unknown(id: u32) -> Cpu {
        Cpu { id, core: id, l2: id, ..Cpu::default() }
    }

    /// With a host for each of `kernels`.
    fn cluster(
        layout: Layout,
        allowed: &str,
        kernels: &str,
        mapping: Mapping,
        binding: Binding,
    ) -> Cluster {
        let hosts = (0..kernels.len()).map(|index| Slots { host: format!("n{index}"), count: 1 });
        let mut cluster =
            Cluster::new(Plan { hosts: hosts.collect(), mapping, binding, ..Plan::default() });
        for (host, kernel) in kernels.chars().enumerate() {
            let cpus = Cpus::parse(allowed).unwrap().iter().map(layout).collect();
            cluster.set_ready(host, Machine { kernel: kernel.into(), cpus, devices: Vec::new() });
        }
        cluster
    }

    /// Beside a process on the first host for each mask of `running`.
    fn masks(cluster: &mut Cluster, count: u32, running: &[&[u32]]) -> Vec<String> {
        let program = Program { launch: Default::default(), count, hosts: Vec::new() };
        let origin = if running.is_empty() { Origin::Launched } else { Origin::Spawned };
        let mut processes = cluster.map(&[program], origin, running.iter().map(|_| 0)).unwrap();
        cluster.bind(&mut processes, origin, running.iter().map(|&cpus| (0, cpus))).unwrap();
        processes.into_iter().map(|it| Cpus::from_iter(it.cpus).to_string()).collect()
    }

    #[test]
    fn neighbours_are_those_of_the_topology_and_not_of_the_numbering() {
        let on_xeon = |binding, count| {
            masks(&mut cluster(xeon, "0-15", "k", Mapping::Slot, binding), count, &[])
        };
        assert_eq!(on_xeon(Binding::To(Resource::Core.into()), 5), ["0", "4", "8", "12", "2"]);
        assert_eq!(on_xeon(Binding::Auto, 4), ["0,4,8,12", "2,6,10,14", "1,5,9,13", "3,7,11,15"]);
    }

    #[test]
    fn a_domain_that_is_full_is_left_out_until_all_are() {
        let across = |allowed| {
            let mapping = Mapping::Across(Resource::Numa.into());
            masks(&mut cluster(a64fx, allowed, "k", mapping, Binding::Auto), 4, &[])
        };
        assert_eq!(across("5-8"), ["5", "6", "7", "8"]);
        assert_eq!(across("5-7"), ["5", "6", "7", "5"]);
    }

    #[test]
    fn a_rank_that_is_bound_to_a_numa_domain_gets_its_allowed_cpus() {
        let numa = Resource::Numa.into();
        let mut cluster = cluster(a64fx, "2-13", "k", Mapping::Across(numa), Binding::To(numa));
        assert_eq!(masks(&mut cluster, 4, &[]), ["2-5", "6-11", "12-13", "2-5"]);
        assert_eq!(cluster.describe_binding(0, &[6, 7]), "bound to CPUs 6-7 in NUMA domain 5");
    }

    #[test]
    fn a_spawned_world_gets_only_free_cpus() {
        let mut cluster = cluster(unknown, "4-6", "k", Mapping::Slot, Binding::Auto);
        assert_eq!(masks(&mut cluster, 2, &[&[4]]), ["5", "6"]);
        assert_eq!(masks(&mut cluster, 3, &[&[4]]), [""; 3]);
        assert_eq!(masks(&mut cluster, 1, &[&[4, 5, 6]]), [""]);
    }

    #[test]
    fn two_names_for_one_kernel_share_its_cpus() {
        for (kernels, expected) in [("kk", ["4", "6"]), ("kl", ["4,6", "4,6"])] {
            let mut cluster = cluster(unknown, "4,6", kernels, Mapping::Slot, Binding::Auto);
            assert_eq!(masks(&mut cluster, 2, &[]), expected);
        }
    }

    #[test]
    fn binding_on_request_shares_cpus_evenly() {
        let mut cluster =
            cluster(unknown, "4-6", "k", Mapping::Slot, Binding::To(Resource::Core.into()));
        assert_eq!(masks(&mut cluster, 4, &[]), ["4", "5", "6", "4"]);
    }
}
