//! How much of a node's CPU time went to other work than the job's.
//!
//! It is the time that the kernel counts as busy or stolen, less that of the job's ranks, of their
//! ancestors, which include the launcher, and of interrupts and kernel threads, which carry TCP and
//! Soft-RoCE.

use std::{
    collections::HashMap,
    fs,
    iter::successors,
    time::{Duration, Instant},
};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// A node is busy from this many CPUs of other work. A process that shares a rank's CPU gets half.
const BUSY_CPUS: f64 = 0.3;
/// The kernel samples a node's time at its ticks and counts a process's exactly, so the two differ:
/// by up to this fraction of a rank's time, and by a tick at each end.
const SAMPLING_ERROR: f64 = 0.05;
const LONGEST_TICK: f64 = 0.01;
/// `PF_KTHREAD`, in the flags of `/proc/PID/stat`.
const KERNEL_THREAD: u64 = 0x0020_0000;

/// A node that other work kept busy during measurements.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Busy {
    /// The node's name.
    pub host: String,
    /// The mean number of CPUs that the other work took.
    pub cpus: f64,
}

/// Measures CPU time from its start to [`Self::stop`].
pub struct Meter {
    own: f64,
    node: Option<NodeReading>,
}

struct NodeReading {
    at: Instant,
    ticks: u64,
    /// By process id, the ticks of this process's ancestors and of kernel threads.
    helpers: HashMap<u32, u64>,
}

/// What one rank's [`Meter`] found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The same for the ranks of one node.
    pub boot_id: String,
    /// The CPU seconds of this process.
    own: f64,
    node: Option<NodeUsage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct NodeUsage {
    seconds: f64,
    /// The CPU seconds of the ranks and of other work.
    cpu: f64,
}

/// The other work on a node. The loads of successive intervals add up.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    seconds: f64,
    /// The CPU seconds of other work, and how far they may be off.
    other: f64,
    error: f64,
}

impl Meter {
    /// Measures this process alone.
    pub fn start() -> Self {
        Self { own: own_seconds(), node: None }
    }

    /// Measures the node too, from now on. One of a node's ranks is enough, if it does so within the
    /// intervals of the others.
    pub fn with_node(self) -> Self {
        let helpers = helper_ticks();
        let reading = |ticks| NodeReading { at: Instant::now(), ticks, helpers };
        Self { node: node_ticks().map(reading), ..self }
    }

    /// Ends the measurement of the node, and that of this process once `wait` has returned.
    pub fn stop<E>(self, wait: impl FnOnce() -> Result<(), E>) -> Result<Usage, E> {
        let node = self.node.and_then(|before| {
            let (all, seconds) = (node_ticks()?, before.at.elapsed().as_secs_f64());
            let rise = |(id, ticks): (u32, u64)| {
                ticks.saturating_sub(before.helpers.get(&id).copied().unwrap_or(0))
            };
            let helpers: u64 = helper_ticks().into_iter().map(rise).sum();
            let ticks = all.saturating_sub(before.ticks + helpers);
            let cpu = ticks as f64 / rustix::param::clock_ticks_per_second() as f64;
            Some(NodeUsage { seconds, cpu })
        });
        wait()?;
        let boot_id = format!("{:x}", twill_transport::boot_id().unwrap_or(0));
        Ok(Usage { boot_id, own: own_seconds() - self.own, node })
    }
}

impl Load {
    /// The load of each node, by boot id, given the usage of all ranks that ran at one time.
    pub fn by_node<'a>(ranks: impl IntoIterator<Item = &'a Usage>) -> HashMap<&'a str, Self> {
        let mut nodes = HashMap::<_, Vec<_>>::new();
        ranks.into_iter().for_each(|rank| nodes.entry(&*rank.boot_id).or_default().push(rank));
        nodes.into_iter().map(|(node, ranks)| (node, Self::of(&ranks))).collect()
    }

    fn of(ranks: &[&Usage]) -> Self {
        // The shortest interval has the least of the ranks' starts and exits, which they do not count.
        let nodes = ranks.iter().filter_map(|rank| rank.node);
        let Some(NodeUsage { seconds, cpu }) = nodes.min_by(|a, b| a.seconds.total_cmp(&b.seconds))
        else {
            return Self::default();
        };
        let own: f64 = ranks.iter().map(|rank| rank.own).sum();
        let error = SAMPLING_ERROR * own + LONGEST_TICK * (ranks.len() + 2) as f64;
        Self { seconds, other: (cpu - own).max(0.0), error }
    }

    /// Adds a later interval.
    pub fn add(&mut self, later: Self) {
        self.seconds += later.seconds;
        self.other += later.other;
        self.error += later.error;
    }

    /// What to report of `host`, if it was busy beyond doubt.
    pub fn busy(&self, host: &str) -> Option<Busy> {
        let cpus = (self.other / self.seconds * 100.0).round() / 100.0;
        (self.other - self.error > BUSY_CPUS * self.seconds)
            .then(|| Busy { host: host.into(), cpus })
    }
}

impl Busy {
    /// One sentence on all of `nodes`, which names the busiest.
    pub fn warning(nodes: &[Self]) -> Option<String> {
        const MOST_NAMED: usize = 4;
        let mut nodes: Vec<_> = nodes.iter().collect();
        nodes.sort_by(|a, b| b.cpus.total_cmp(&a.cpus));
        let named = nodes.iter().take(MOST_NAMED);
        let named: Vec<_> = named.map(|it| format!("{} ({:.1} CPUs)", it.host, it.cpus)).collect();
        let rest = match nodes.len().checked_sub(1)? + 1 - named.len() {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        let (named, verb) = (named.join(", "), if nodes.len() == 1 { "was" } else { "were" });
        Some(format!(
            "{named}{rest} {verb} busy with other work, which spoils the timings; repeat the run \
             on idle nodes."
        ))
    }
}

fn own_seconds() -> f64 {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default().as_secs_f64()
}

/// The ticks of all CPUs in user mode, in the kernel outside interrupts, and taken by a hypervisor.
fn node_ticks() -> Option<u64> {
    let text = fs::read_to_string("/proc/stat").ok()?;
    let fields: Vec<_> = text.lines().next()?.split_whitespace().collect();
    [1, 2, 3, 8].into_iter().map(|column| fields.get(column)?.parse::<u64>().ok()).sum()
}

fn helper_ticks() -> HashMap<u32, u64> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    let read = |id| Some((id, ProcessStat::parse(&fs::read(format!("/proc/{id}/stat")).ok()?)?));
    let all: HashMap<_, _> = ids.filter_map(read).collect();
    let entry = |id: u32| all.get_key_value(&id);
    let parent = entry(std::os::unix::process::parent_id());
    let ancestors = successors(parent, |(_, it)| entry(it.parent)).take(all.len());
    let kernel_threads = all.iter().filter(|(_, it)| it.is_kernel_thread);
    ancestors.chain(kernel_threads).map(|(id, it)| (*id, it.ticks)).collect()
}

#[derive(Debug, PartialEq)]
struct ProcessStat {
    parent: u32,
    is_kernel_thread: bool,
    ticks: u64,
}

impl ProcessStat {
    fn parse(line: &[u8]) -> Option<Self> {
        // The name, in brackets, may hold any byte. proc(5) numbers the fields after it from 3.
        let rest = str::from_utf8(line.rsplit(|&byte| byte == b')').next()?).ok()?;
        let field = |number: usize| rest.split_whitespace().nth(number - 3)?.parse::<u64>().ok();
        Some(Self {
            parent: field(4)? as u32,
            is_kernel_thread: field(9)? & KERNEL_THREAD != 0,
            ticks: field(14)? + field(15)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The CPUs of other work on a node whose `ranks` spin for `seconds`, in which it counts `cpu`.
    fn busy(ranks: usize, seconds: f64, cpu: f64) -> Option<f64> {
        let rank = |boot_id: &str, node| Usage { boot_id: boot_id.into(), own: seconds, node };
        let mut all = vec![rank("a", None); ranks - 1];
        all.extend([rank("a", Some(NodeUsage { seconds, cpu })), rank("b", None)]);
        let loads = Load::by_node(&all);
        assert_eq!(loads["b"].busy("b"), None);
        loads["a"].busy("a").map(|busy| busy.cpus)
    }

    #[test]
    fn neither_the_ranks_nor_the_error_of_sampling_make_a_node_busy() {
        assert_eq!(busy(2, 2.0, 4.1), None);
        assert_eq!(busy(128, 2.0, 256.0 * 1.03), None);
        assert_eq!(busy(2, 0.001, 0.03), None);
    }

    #[test]
    fn one_other_process_makes_a_node_busy() {
        assert_eq!(busy(2, 2.0, 6.0), Some(1.0));
        assert_eq!(busy(2, 2.0, 5.0), Some(0.5));
    }

    #[test]
    fn a_name_with_brackets_and_spaces_does_not_shift_the_fields() {
        let stat = ProcessStat::parse(b"7 (a) 1 \xff) I 2 0 0 0 -1 69238880 0 0 0 0 3 40 5 6 20");
        assert_eq!(stat, Some(ProcessStat { parent: 2, is_kernel_thread: true, ticks: 43 }));
    }

    #[test]
    fn the_warning_names_the_busiest_nodes_and_counts_the_rest() {
        let nodes: Vec<_> =
            (1..=6).map(|n| Busy { host: format!("n{n}"), cpus: n.into() }).collect();
        assert_eq!(Busy::warning(&[]), None);
        assert!(Busy::warning(&nodes[..1]).unwrap().starts_with("n1 (1.0 CPUs) was busy"));
        assert!(Busy::warning(&nodes).unwrap().contains("n3 (3.0 CPUs) and 2 more were busy"));
    }
}
