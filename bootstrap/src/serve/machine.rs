//! What a launcher needs to know of a node.

use std::{collections::HashMap, fs};

use serde::{Deserialize, Serialize};

/// A running kernel, and the part of it that a host may use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    /// The same for two hosts exactly when they are one node, whatever they are called.
    pub kernel: String,
    /// The CPUs of the host's affinity mask, with one of every physical core before any second.
    pub cpus: Vec<u32>,
}

impl Machine {
    pub(super) fn here() -> Self {
        let allowed = core_affinity::get_core_ids().unwrap_or_default();
        let core = |cpu| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            fs::read_to_string(path).unwrap_or_default()
        };
        let cpus = cores_first(allowed.iter().map(|cpu| cpu.id as u32), core);
        Self { kernel: Self::kernel(), cpus }
    }

    pub(crate) fn kernel() -> String {
        fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| Self::name())
    }

    /// This machine's host name.
    pub fn name() -> String {
        rustix::system::uname().nodename().to_string_lossy().into_owned()
    }
}

fn cores_first(cpus: impl Iterator<Item = u32>, core: impl Fn(u32) -> String) -> Vec<u32> {
    let mut seen = HashMap::new();
    let with_turn = |cpu| (*seen.entry(core(cpu)).and_modify(|turn| *turn += 1).or_insert(0), cpu);
    let mut cpus: Vec<(u32, u32)> = cpus.map(with_turn).collect();
    cpus.sort_unstable();
    cpus.into_iter().map(|(_, cpu)| cpu).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn distinct_cores_come_before_their_second_threads() {
        let order = super::cores_first(1..6, |cpu| (cpu / 2).to_string());
        assert_eq!(order, [1, 2, 4, 3, 5]);
    }
}
