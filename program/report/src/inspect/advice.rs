//! Configuration problems that no transport reports, with their remedies.

use twill_bootstrap::locality::Cpus;
use twill_transport::Kind;
use twill_transport_verbs::{MIN_LOCKED_MEMORY, device::PartitionKey};

use super::{Sources, entries, read};
use crate::{
    Device, Node, Pcie, Port, Problem, Severity, Tuning,
    show::units::{Unit, size},
};

/// Under this limit, the receive queue shrinks or large windows cannot be registered.
const AMPLE_LOCKED_MEMORY: u64 = 1 << 30;

/// With fewer, not even the six neighbours of a three-dimensional stencil have one each.
const FEW_CONNECTIONS: u32 = 6;

pub fn problems(node: &Node, sources: &Sources, allowed: &[Kind]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for device in &node.devices {
        problems.extend(device.pcie.as_ref().and_then(|pcie| narrow_bus(device, pcie)));
        if device.ports.iter().any(|port| port.used && !port.standby) {
            problems.extend(placement(node, device, sources));
        }
    }
    problems.extend(node.used_ports().flat_map(|(device, port)| small_mtu(device, port)));
    problems.extend(node.opened_ports().flat_map(|(device, port)| limited_member(device, port)));
    problems.extend(few_connections(node));
    problems.extend(locked_memory(node));
    problems.extend(attach(node, sources));
    problems.extend(transports(node, allowed));
    problems.extend(without_driver(sources));
    problems.extend(without_pmi(sources));
    problems
}

fn warning(found: String, remedy: impl Into<String>) -> Problem {
    Problem { severity: Severity::Warning, found, remedy: remedy.into() }
}

/// For a device that the kernel has and libibverbs does not show.
pub fn unusable_device(device: &str, sources: &Sources) -> Problem {
    let has_node = !entries(sources.root.join("dev/infiniband")).is_empty();
    let (why, remedy) = match &sources.library {
        Err(why) => (why.as_str(), "install libibverbs and its providers (rdma-core)"),
        Ok(_) if has_node => ("libibverbs has no provider for it", "install ibverbs-providers"),
        Ok(_) => (
            "/dev/infiniband is empty",
            "load the module ib_uverbs; in a container, pass /dev/infiniband in",
        ),
    };
    Problem {
        severity: Severity::Error,
        ..warning(format!("there is {device}, but {why}"), remedy)
    }
}

fn narrow_bus(device: &Device, pcie: &Pcie) -> Option<Problem> {
    let (name, current) = (&device.name, pcie.current?);
    if let Some(capable) = pcie.capable.filter(|it| it.megabits() > current.megabits()) {
        let found = format!("{name} runs at PCIe {current}, and can do {capable}");
        let falls_short = |slot: &crate::PcieLink| {
            current.lanes >= slot.lanes.min(capable.lanes)
                && current.gigatransfers >= slot.gigatransfers.min(capable.gigatransfers)
        };
        return Some(match pcie.slot.filter(falls_short) {
            Some(slot) => {
                warning(found, format!("its slot gives only {slot}; move it to a better one"))
            }
            None => warning(found, "reseat it, and check the riser and the slot's BIOS settings"),
        });
    }
    let active = device.ports.iter().filter(|port| port.state == "ACTIVE");
    let wire: f64 = active.map(|port| f64::from(port.megabits)).sum();
    let [bus, ports] = [current.megabits(), wire].map(|it| Unit::Bits.round(it * 125_000.0));
    (wire > current.megabits()).then(|| {
        let found =
            format!("{name} has {ports} of active ports, and its PCIe {current} carries {bus}");
        warning(
            found,
            "expect no more than the bus carries, or spread the ports over more adapters",
        )
    })
}

fn placement(node: &Node, device: &Device, sources: &Sources) -> Option<Problem> {
    let (name, near) = (&device.name, &device.local_cpus);
    if node.numa_nodes.len() < 2 || device.pcie.is_none() {
        return None;
    }
    let Some(home) = device.numa_node else {
        let found = format!("the kernel does not know the NUMA node of {name}");
        return Some(warning(
            found,
            "update the BIOS, or write it to the device's numa_node in sysfs",
        ));
    };
    let local = Cpus::parse(near).filter(|cpus| cpus.iter().next().is_some())?;
    (!sources.cpus.iter().any(|&cpu| local.contains(cpu as u32))).then(|| {
        let found =
            format!("{name} is on NUMA node {home}, far from the allowed CPUs {}", node.cpus);
        warning(found, format!("run on CPUs {near}, or name a nearer port in TWILL_VERBS_PORTS"))
    })
}

fn small_mtu(device: &Device, port: &Port) -> Option<Problem> {
    let Port { number, mtu, max_mtu, .. } = port;
    let interface = port.interface.as_deref().unwrap_or("INTERFACE");
    let remedy = match &*port.link_layer {
        "Ethernet" => {
            format!("`ip link set {interface} mtu 4200` or more, on all nodes and switches")
        }
        _ => "raise it in the subnet manager and the switches".into(),
    };
    let found = format!("{}:{number} has an MTU of {mtu}, and can do {max_mtu}", device.name);
    (mtu < max_mtu).then(|| warning(found, remedy))
}

fn limited_member(device: &Device, port: &Port) -> Option<Problem> {
    let key = port.partition_key.map(PartitionKey).filter(|key| !key.is_full())?;
    let found = format!(
        "{}:{} has the partition key {key}, so it reaches only full members",
        device.name, port.number
    );
    let remedy = "make it a full member in the subnet manager (partitions.conf for opensm), and \
                  let TWILL_VERBS_PARTITION name no other partition";
    Some(warning(found, remedy))
}

fn few_connections(node: &Node) -> Option<Problem> {
    let Tuning { queue_pairs, cores, queue_pairs_per_core: each, .. } = *node.tuning.as_ref()?;
    let limits = node.opened_ports().filter_map(|(it, _)| Some((it.max_queue_pairs?, &it.name)));
    let (most, name) = limits.min()?;
    let found = format!(
        "{name} has {most} queue pairs (max_qp), which leaves {each} to each of {cores} ranks, so \
         other busy peers get slower datagrams"
    );
    let remedy = "raise the driver's or firmware's limit (log_num_qp, or a virtual function's \
                  share), or run fewer ranks with more threads";
    // A pool that does not shrink with more ranks is bounded by something else.
    (node.has_connections() && each < FEW_CONNECTIONS.min(queue_pairs))
        .then(|| warning(found, remedy))
}

/// For a node on which the user has not switched the registration cache off.
pub fn uncached(tuning: &Tuning) -> Option<Problem> {
    let why = tuning.uncached_because.as_ref()?;
    let remedy = match why.starts_with("userfaultfd") {
        true => "use Linux 5.15 or later, and allow userfaultfd in a container's seccomp profile",
        false => "use Linux 5.15 or later, and unset RDMAV_FORK_SAFE and IBV_FORK_SAFE",
    };
    let found = format!("registrations are not cached ({why}), so large messages are slower");
    Some(warning(found, remedy))
}

/// The transport reports a limit that is too low to open with, if it gets that far.
fn locked_memory(node: &Node) -> Option<Problem> {
    let limit = node.locked_memory.filter(|limit| *limit < AMPLE_LOCKED_MEMORY)?;
    let is_reported = node.problems.iter().any(|it| it.found.contains("locked-memory limit"));
    let effect = match limit < MIN_LOCKED_MEMORY {
        true => "too little for verbs",
        false => "which bounds the peers, windows and transfers of a rank",
    };
    (!node.devices.is_empty() && !is_reported).then(|| {
        let found = format!("the locked-memory limit is {}, {effect}", size(limit));
        warning(found, twill_transport_verbs::LIMIT_REMEDY)
    })
}

fn attach(node: &Node, sources: &Sources) -> Option<Problem> {
    let remedy = match &*read(sources.root.join("proc/sys/kernel/yama/ptrace_scope")) {
        "2" => "`sysctl kernel.yama.ptrace_scope=1`",
        "3" => "set kernel.yama.ptrace_scope to 1 in /etc/sysctl.d, and reboot",
        _ => "allow process_vm_readv and process_vm_writev (in Docker, --cap-add SYS_PTRACE)",
    };
    let found = "cross-memory attach is refused, so large messages in the node are copied twice";
    (node.cross_memory_attach == Some(false)).then(|| warning(found.into(), remedy))
}

fn transports(node: &Node, allowed: &[Kind]) -> Option<Problem> {
    let (severity, found) = if node.within_node.is_none() {
        (Severity::Error, "no transport that TWILL_TRANSPORTS allows can be used")
    } else if node.between_nodes.is_none() && !allowed.contains(&Kind::Tcp) {
        let severity =
            if allowed.contains(&Kind::Verbs) { Severity::Error } else { Severity::Warning };
        (severity, "no transport that TWILL_TRANSPORTS allows reaches other nodes")
    } else if !node.devices.is_empty() && !allowed.contains(&Kind::Verbs) {
        (Severity::Warning, "TWILL_TRANSPORTS leaves out verbs, so the RDMA devices are not used")
    } else {
        return None;
    };
    Some(Problem { severity, ..warning(found.into(), "unset TWILL_TRANSPORTS") })
}

/// InfiniBand controllers, and Mellanox's Ethernet ones, that have no RDMA device.
fn without_driver(sources: &Sources) -> Vec<Problem> {
    let bus = sources.root.join("sys/bus/pci/devices");
    let idle = entries(&bus).into_iter().filter(|address| {
        let [class, vendor, driver] =
            ["class", "vendor", "driver"].map(|it| bus.join(address).join(it));
        let class = read(class);
        let is_rdma = ["0x0207", "0x0c06"].iter().any(|it| class.starts_with(it))
            || class.starts_with("0x0200") && read(vendor) == "0x15b3";
        let is_passed_through = driver.read_link().is_ok_and(|driver| driver.ends_with("vfio-pci"));
        is_rdma && !is_passed_through && !bus.join(address).join("infiniband").exists()
    });
    let found = |address| format!("the adapter at PCI {address} has no RDMA device");
    idle.map(|address| warning(found(address), "load its RDMA driver, such as mlx5_ib")).collect()
}

fn without_pmi(sources: &Sources) -> Option<Problem> {
    let tasks: u32 = sources.variables.get("SLURM_STEP_NUM_TASKS")?.parse().ok()?;
    let has_pmi = ["PMI_FD", "PMIX_RANK"].iter().any(|name| sources.variables.contains_key(*name));
    let found = format!("srun started {tasks} tasks without PMI, so MPI_Init would fail");
    (tasks > 1 && !has_pmi).then(|| warning(found, "use srun --mpi=pmi2 or --mpi=pmix"))
}
