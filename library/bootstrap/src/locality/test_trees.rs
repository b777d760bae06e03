//! Synthetic sysfs trees, shaped and numbered like real machines but with fewer cores.

use std::fs;

use tempfile::TempDir;

use super::{Cpus, Sysfs};

/// Gives the CPUs that share a part the same number.
type Rule = fn(u32) -> u32;

pub(crate) struct Tree(TempDir);

impl Tree {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Two packages of two NUMA domains, each with two L3 caches of four cores. CPUs 32 to 63 are
    /// second threads. Each package's second domain has an adapter.
    pub fn epyc() -> Self {
        let core: Rule = |cpu| cpu % 32;
        let caches = [core, core, |cpu| cpu % 32 / 4];
        let tree = Self::new(64, [|cpu| cpu % 32 / 16, |cpu| cpu % 32 / 8, core], &caches);
        tree.write("class/infiniband/mlx5_0/device/local_cpulist", "24-31,56-63");
        tree.write("class/infiniband/mlx5_1/device/local_cpulist", "8-15,40-47");
        tree
    }

    /// Two packages whose CPUs alternate, each with one L3 cache over two NUMA domains.
    pub fn xeon() -> Self {
        let (package, core): (Rule, Rule) = (|cpu| cpu % 2, |cpu| cpu);
        Self::new(16, [package, |cpu| cpu % 4, core], &[core, core, package])
    }

    /// Four NUMA domains, numbered from 4, that each share an L2 cache. There is no L3.
    pub fn a64fx() -> Self {
        let (group, core): (Rule, Rule) = (|cpu| 4 + cpu / 6, |cpu| cpu);
        Self::new(24, [|_| 0, group, core], &[core, group])
    }

    /// Two GPUs, an adapter with its interface, and an interface that is no device.
    pub fn with_devices() -> Self {
        let tree = Self::empty();
        for (link, address, cpus) in [
            ("bus/pci/drivers/nvidia/0000:af:00.0", "0000:af:00.0", "4-7"),
            ("bus/pci/drivers/amdgpu/0000:1a:00.0", "0000:1a:00.0", "0-3"),
            ("class/infiniband/mlx5_0/device", "0000:3b:00.0", "4-7"),
            ("class/net/ib0/device", "0000:3b:00.0", "4-7"),
        ] {
            tree.write(&format!("devices/{address}/local_cpulist"), cpus);
            let link = tree.0.path().join(link);
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            std::os::unix::fs::symlink(tree.0.path().join("devices").join(address), link).unwrap();
        }
        tree.write("class/net/lo/mtu", "65536");
        tree
    }

    pub fn sysfs(&self) -> Sysfs {
        Sysfs(self.0.path().into())
    }

    fn new(count: u32, [package, numa, core]: [Rule; 3], caches: &[Rule]) -> Self {
        let tree = Self::empty();
        for cpu in 0..count {
            let with = |rule: Rule| {
                (0..count).filter(|&other| rule(other) == rule(cpu)).collect::<Cpus>().to_string()
            };
            let write = |file: &str, text: &str| {
                tree.write(&format!("devices/system/cpu/cpu{cpu}/{file}"), text)
            };
            write("topology/core_siblings_list", &with(package));
            write("topology/thread_siblings_list", &with(core));
            write(&format!("node{}", numa(cpu)), "");
            tree.write(&format!("devices/system/node/node{}/cpulist", numa(cpu)), &with(numa));
            let data = (1..).zip(caches).map(|(level, &rule)| (level, "Unified", with(rule)));
            let all = [(1, "Instruction", cpu.to_string())].into_iter().chain(data);
            for (index, (level, kind, list)) in all.enumerate() {
                write(&format!("cache/index{index}/level"), &level.to_string());
                write(&format!("cache/index{index}/type"), kind);
                write(&format!("cache/index{index}/shared_cpu_list"), &list);
            }
        }
        tree
    }

    fn write(&self, file: &str, text: &str) {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
}
