//! A node's identity and CPUs, as a launcher needs them for mapping and binding.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{Cpus, Hardware, Resource, Sysfs};

/// A running kernel, and the part of it that a host may use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    /// The same for two hosts exactly when they are one node, whatever they are called.
    pub kernel: String,
    /// The CPUs of the host's affinity mask. One of every physical core comes before any second,
    /// and those that share a package, NUMA domain or cache lie side by side.
    pub cpus: Vec<Cpu>,
    /// Its network interfaces, RDMA adapters and GPUs, in the order of their PCI addresses.
    pub devices: Vec<Device>,
}

/// A PCI device that processes may be bound near.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Device {
    /// Such as `0000:3b:00.0`.
    pub address: String,
    /// The kernel's name for an interface or adapter. GPUs are `gpu0`, `gpu1` and so on.
    pub name: String,
    /// The CPUs that it is local to, as a list such as `0-3,8`.
    pub cpus: String,
}

/// A CPU, with the numbers of the parts that contain it. They are 0 where sysfs lacks them.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Cpu {
    /// How many usable threads of its core come before it.
    pub thread_index: u32,
    /// The lowest CPU of its package.
    pub package: u32,
    /// Its NUMA domain.
    pub numa: u32,
    /// The lowest CPU of its last-level cache.
    pub cache: u32,
    /// The lowest CPU of its second-level cache, or else of its core.
    pub l2: u32,
    /// The lowest CPU of its core, or else itself.
    pub core: u32,
    /// The kernel's number for it.
    pub id: u32,
}

impl Machine {
    /// This node, limited to the calling thread's affinity mask. It reads sysfs even where hwloc is
    /// built in, since loading hwloc takes longer than starting the job.
    pub fn here() -> Self {
        let sysfs = Sysfs::real();
        Self {
            kernel: Self::kernel(),
            cpus: describe(&sysfs, &Cpus::allowed()),
            devices: sysfs.devices(),
        }
    }

    pub(crate) fn kernel() -> String {
        twill_transport::boot_id()
            .map_or_else(twill_transport::host_name, |id| format!("{id:032x}"))
    }
}

fn describe(hardware: &dyn Hardware, allowed: &Cpus) -> Vec<Cpu> {
    let mut known = HashMap::new();
    // Each part is read once, for the first of its CPUs.
    let mut number = |kinds: &'static [Resource], cpu| {
        if !known.contains_key(&(kinds, cpu)) {
            let part = kinds.iter().find_map(|&kind| hardware.part(kind, cpu))?;
            known.extend(part.cpus.iter().map(|cpu| ((kinds, cpu), part.number)));
        }
        known.get(&(kinds, cpu)).copied()
    };
    let mut threads_seen = HashMap::new();
    let describe = |id| {
        let core = number(&[Resource::Core], id).unwrap_or(id);
        Cpu {
            thread_index: *threads_seen
                .entry(core)
                .and_modify(|thread_index| *thread_index += 1)
                .or_insert(0),
            package: number(&[Resource::Package], id).unwrap_or(0),
            numa: number(&[Resource::Numa], id).unwrap_or(0),
            cache: number(&Resource::CACHES, id).unwrap_or(0),
            l2: number(&[Resource::L2], id).unwrap_or(core),
            core,
            id,
        }
    };
    let mut cpus: Vec<Cpu> = allowed.iter().map(describe).collect();
    cpus.sort_unstable();
    cpus
}

#[cfg(test)]
mod tests {
    use super::{super::test_trees::Tree, *};

    fn cpus(tree: Tree, allowed: &str) -> Vec<Cpu> {
        describe(&tree.sysfs(), &Cpus::parse(allowed).unwrap())
    }

    #[test]
    fn neighbouring_cores_of_the_mask_come_before_second_threads() {
        let ids = |tree, allowed| Vec::from_iter(cpus(tree, allowed).iter().map(|cpu| cpu.id));
        assert_eq!(ids(Tree::xeon(), "0-15")[..5], [0, 4, 8, 12, 2]);
        assert_eq!(ids(Tree::epyc(), "2-3,34,40"), [2, 3, 40, 34]);
        assert_eq!(ids(Tree::empty(), "1,5"), [1, 5]);
    }

    #[test]
    fn devices_come_in_the_order_of_the_bus_and_virtual_ones_are_left_out() {
        let devices = Tree::with_devices().sysfs().devices();
        let devices = devices.iter().map(|it| format!("{} {} {}", it.address, it.name, it.cpus));
        let expected = [
            "0000:1a:00.0 gpu0 0-3",
            "0000:3b:00.0 ib0 4-7",
            "0000:3b:00.0 mlx5_0 4-7",
            "0000:af:00.0 gpu1 4-7",
        ];
        assert_eq!(Vec::from_iter(devices), expected);
    }

    #[test]
    fn a_cpu_has_the_numbers_of_its_package_numa_domain_and_last_level_cache() {
        let parts = |tree, cpu| cpus(tree, cpu).pop().map(|it| (it.package, it.numa, it.cache));
        assert_eq!(parts(Tree::epyc(), "61"), Some((16, 3, 28)));
        assert_eq!(parts(Tree::a64fx(), "7"), Some((0, 5, 6)));
    }
}
