//! The node's properties other than its adapters.

use std::{collections::BTreeSet, env, os::unix::fs::PermissionsExt};

use if_addrs::IfAddr;
use twill_bootstrap::locality::Cpus;
use twill_transport::{host_name, kernel_name};

use super::{Sources, entries, read};
use crate::Node;

const LAUNCHERS: [&str; 5] = ["srun", "mpiexec", "mpirun", "prterun", "ssh"];

pub fn describe(sources: &Sources) -> Node {
    let file = |path: &str| read(sources.root.join(path));
    let memory = field(&file("proc/meminfo"), ':', &["MemTotal"]);
    let kibibytes = memory.trim_end_matches(" kB").parse::<u64>().unwrap_or(0);
    let numa =
        entries(sources.root.join("sys/devices/system/node")).into_iter().filter_map(|name| {
            let number = name.strip_prefix("node")?.parse().ok()?;
            Some((number, file(&format!("sys/devices/system/node/{name}/cpulist"))))
        });
    let mut settings = sources.variables.clone();
    settings.retain(|name, _| name.starts_with("TWILL_"));
    Node {
        host: host_name(),
        version: env!("CARGO_PKG_VERSION").into(),
        system: field(&file("etc/os-release"), '=', &["PRETTY_NAME"]).trim_matches('"').into(),
        kernel: kernel_name(),
        // Arm gives only a part number.
        processor: field(&file("proc/cpuinfo"), ':', &["model name", "CPU part"]),
        cpus: sources.cpus.iter().map(|&cpu| cpu as u32).collect::<Cpus>().to_string(),
        numa_nodes: numa.collect(),
        memory_bytes: kibibytes.saturating_mul(1024),
        locked_memory: sources.locked_memory,
        cross_memory_attach: sources.cross_memory_attach,
        launched_by: launched_by(sources),
        launchers: LAUNCHERS.iter().filter_map(|name| find(name, sources)).collect(),
        settings,
        interfaces: interfaces(),
        ..Node::default()
    }
}

/// The physical cores, allowed or not. If sysfs does not tell, the allowed CPUs.
pub fn cores(sources: &Sources) -> u32 {
    let cpus = sources.root.join("sys/devices/system/cpu");
    let siblings = |name: &String| read(cpus.join(name).join("topology/thread_siblings_list"));
    let cores: BTreeSet<_> =
        entries(&cpus).iter().map(siblings).filter(|it| !it.is_empty()).collect();
    (if cores.is_empty() { sources.cpus.len() } else { cores.len() }) as u32
}

/// The value in the first line that has one of `names` before `mark`.
fn field(text: &str, mark: char, names: &[&str]) -> String {
    let mut fields = text.lines().filter_map(|line| line.split_once(mark));
    fields.find(|(name, _)| names.contains(&name.trim())).map_or("", |it| it.1.trim()).into()
}

/// In the order in which a rank looks for its launcher.
fn launched_by(sources: &Sources) -> Option<String> {
    let first = |choices: &[(&str, &'static str)]| {
        choices.iter().find(|(name, _)| sources.variables.contains_key(*name)).map(|it| it.1)
    };
    let interface = first(&[("PMI_FD", "PMI"), ("PMIX_RANK", "PMIx")]);
    let scheduler = first(&[("SLURM_JOB_ID", "Slurm"), ("PBS_JOBID", "PBS"), ("LSB_JOBID", "LSF")]);
    Some(match (scheduler, interface) {
        (None, None) => return None,
        (None, Some(interface)) => format!("a launcher with {interface}"),
        (Some(scheduler), Some(interface)) => format!("{scheduler} with {interface}"),
        (Some(scheduler), None) => format!("{scheduler}, with neither PMI nor PMIx"),
    })
}

fn find(program: &str, sources: &Sources) -> Option<String> {
    let mut paths = env::split_paths(sources.variables.get("PATH")?).map(|it| it.join(program));
    let runs =
        |found: std::fs::Metadata| found.is_file() && found.permissions().mode() & 0o111 != 0;
    paths.find(|path| path.metadata().is_ok_and(runs)).map(|path| path.to_string_lossy().into())
}

fn interfaces() -> Vec<String> {
    let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let useful = all.filter(|it| it.is_oper_up() && !it.is_loopback());
    let described = useful.map(|it| match &it.addr {
        IfAddr::V4(address) => format!("{} {}/{}", it.name, address.ip, address.prefixlen),
        IfAddr::V6(address) => format!("{} {}/{}", it.name, address.ip, address.prefixlen),
    });
    described.collect()
}
