//! The parts of a list of CPUs that is in the order of the topology.

use crate::{Cpu, CpuList, CpuRange, Cpus, Resource, Unit};

/// Puts the CPUs of each package, NUMA domain, cache and core side by side.
pub fn sort(cpus: &mut [Cpu]) {
    cpus.sort_unstable_by_key(|cpu| (cpu.package, cpu.numa, cpu.cache, cpu.l2, cpu.core, cpu.id));
}

/// Equal for the CPUs of one instance of `resource`.
pub fn instance(cpu: &Cpu, resource: Resource) -> u32 {
    match resource {
        Resource::Package => cpu.package,
        Resource::Numa => cpu.numa,
        Resource::L3 => cpu.cache,
        Resource::L2 => cpu.l2,
        Resource::L1 | Resource::Core => cpu.core,
        Resource::Thread => cpu.id,
        _ => 0,
    }
}

/// The CPUs of each instance of `resource`.
pub fn parts(cpus: &[Cpu], resource: Resource) -> impl Iterator<Item = &[Cpu]> {
    cpus.chunk_by(move |a, b| instance(a, resource) == instance(b, resource))
}

/// `count` of `parts` from the index `first`, which go on at the start if they run out.
pub fn window(parts: &[&[Cpu]], first: usize, count: u32) -> Vec<Cpu> {
    let indices = first..first + parts.len().min(count as usize);
    indices.flat_map(|index| parts[index % parts.len()]).copied().collect()
}

/// Consecutive windows of `unit`, until the next would be the first again.
pub fn units(cpus: &[Cpu], Unit { resource, count }: Unit) -> Vec<Vec<Cpu>> {
    let parts: Vec<_> = parts(cpus, resource).collect();
    let step = parts.len().min(count as usize);
    let firsts = (0..).map(|index| index * step);
    let firsts = firsts.take_while(|&first| first == 0 || first % parts.len() != 0);
    firsts.map(|first| window(&parts, first, count)).collect()
}

/// The CPUs that `list` names. All must be among `cpus`.
pub fn select(cpus: &[Cpu], list: &CpuList) -> Result<Vec<Cpu>, String> {
    let by_index = |cpus, resource, indices: &Cpus| {
        let parts: Vec<_> = parts(cpus, resource).collect();
        indices.iter().map(|index| parts.get(index as usize).copied()).collect::<Option<Vec<_>>>()
    };
    let mut selected = Vec::new();
    for range in &list.0 {
        let found = match range {
            CpuRange::Numbers(numbers) => {
                numbers.iter().map(|id| cpus.chunks(1).find(|it| it[0].id == id)).collect()
            }
            CpuRange::Indices(resource, indices) => by_index(cpus, *resource, indices),
            CpuRange::InPackage(package, resource, indices) => parts(cpus, Resource::Package)
                .nth(*package as usize)
                .and_then(|package| by_index(package, *resource, indices)),
        };
        let found = found.ok_or_else(|| {
            let ids: Cpus = cpus.iter().map(|cpu| cpu.id).collect();
            let [packages, cores] =
                [Resource::Package, Resource::Core].map(|it| parts(cpus, it).count());
            format!(
                "it has no {range} to use; it has CPUs {ids}, in {cores} cores and {packages} packages"
            )
        })?;
        selected.extend(found.concat());
    }
    sort(&mut selected);
    selected.dedup();
    Ok(selected)
}
