//! What one machine has, and what Twill will use there.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One machine, as one user's process sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    /// Its name.
    pub host: String,
    /// Why it could not be inspected. Then only its name is known.
    pub unreachable: Option<String>,
    /// Twill's version there.
    pub version: String,
    /// The distribution.
    pub system: String,
    /// The kernel's release and the architecture.
    pub kernel: String,
    /// The processor's model.
    pub processor: String,
    /// The CPUs that the process may run on, such as `0-3,8`.
    pub cpus: String,
    /// The CPUs of each NUMA node.
    pub numa_nodes: BTreeMap<u32, String>,
    /// Its memory.
    pub memory_bytes: u64,
    /// The bytes that the process may lock, if there is a limit.
    pub locked_memory: Option<u64>,
    /// Whether cross-memory attach (`process_vm_readv`) works, if it could be tested.
    pub cross_memory_attach: Option<bool>,
    /// The launcher that started the process, if one did.
    pub launched_by: Option<String>,
    /// The launchers and remote shells on the search path.
    pub launchers: Vec<String>,
    /// The `TWILL_*` variables.
    pub settings: BTreeMap<String, String>,
    /// The network interfaces with their addresses, such as `eth0 10.0.0.1/24`.
    pub interfaces: Vec<String>,
    /// What will carry messages within the node, if anything.
    pub within_node: Option<String>,
    /// What will carry messages to other nodes, if anything.
    pub between_nodes: Option<String>,
    /// Its RDMA devices.
    pub devices: Vec<Device>,
    /// What the verbs transport works with, if it opens.
    pub tuning: Option<Tuning>,
    /// What is wrong.
    pub problems: Vec<Problem>,
}

/// The verbs transport's thresholds, the costs that they follow from, and its limits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tuning {
    /// The length from which a message whose registration is cached is read, if any is.
    pub get_bytes: Option<u64>,
    /// The same for a buffer that must be registered each time.
    pub uncached_get_bytes: Option<u64>,
    /// The length from which the uncached buffer of a get or put is registered in fragments, if any.
    pub pipelined_bytes: Option<u64>,
    /// The length of those fragments.
    pub fragment_bytes: u64,
    /// The rate of the preferred ports together, in megabits a second.
    pub megabits: u32,
    /// The time to register and deregister one page.
    pub registration_ns: f64,
    /// What each further byte adds to that.
    pub registered_byte_ns: f64,
    /// The time to copy a byte.
    pub copied_byte_ns: f64,
    /// Why registrations are not cached, unless they are.
    pub uncached_because: Option<String>,
    /// The pool of reliable queue pairs of a rank that is alone on the node.
    pub queue_pairs: u32,
    /// The node's physical cores.
    pub cores: u32,
    /// The pool of each rank when every core has one.
    pub queue_pairs_per_core: u32,
}

/// An RDMA adapter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    /// The kernel's name for it, such as `mlx5_0`.
    pub name: String,
    /// Its model and board.
    pub model: String,
    /// The kernel's driver.
    pub driver: String,
    /// The firmware's version.
    pub firmware: String,
    /// Its globally unique id.
    pub guid: String,
    /// Its slot, unless it is a software device.
    pub pcie: Option<Pcie>,
    /// The NUMA node that it is attached to, if the kernel knows.
    pub numa_node: Option<u32>,
    /// The CPUs near it.
    pub local_cpus: String,
    /// The most queue pairs of all processes together (`max_qp`), if it could be opened.
    pub max_queue_pairs: Option<u32>,
    /// Whether it has reliable connections, if it could be opened.
    pub has_connections: Option<bool>,
    /// Whether it has shared receive queues, if it could be opened.
    pub has_shared_receives: Option<bool>,
    /// Its ports.
    pub ports: Vec<Port>,
}

/// An adapter's place on the PCI Express bus.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pcie {
    /// Such as `0000:3b:00.0`.
    pub address: String,
    /// The link as it was trained, if the kernel knows.
    pub current: Option<PcieLink>,
    /// The adapter's maximum.
    pub capable: Option<PcieLink>,
    /// The slot's maximum.
    pub slot: Option<PcieLink>,
}

/// The speed and width of a PCI Express link.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PcieLink {
    /// GT/s per lane.
    pub gigatransfers: f64,
    /// The number of lanes.
    pub lanes: u32,
}

/// A port of an adapter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Such as `ACTIVE` or `DOWN`.
    pub state: String,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: String,
    /// The data rate in megabits a second, or 0 if it is not known.
    pub megabits: u32,
    /// The MTU in use.
    pub mtu: u32,
    /// The largest MTU that the adapter could use.
    pub max_mtu: u32,
    /// Its InfiniBand LID.
    pub lid: u16,
    /// Its network interface, if it has one.
    pub interface: Option<String>,
    /// The non-empty entries of its GID table.
    pub gids: Vec<Gid>,
    /// The GID index that Twill would use, if the port is usable.
    pub gid_index: Option<u8>,
    /// Why that index was selected.
    pub gid_reason: String,
    /// Whether Twill will use the port.
    pub used: bool,
    /// Whether it is used only where the faster or nearer ports do not reach.
    pub standby: bool,
    /// The partition key that Twill would use, if the port is usable.
    pub partition_key: Option<u16>,
    /// The traffic class that Twill would use, if the port is usable.
    pub traffic_class: Option<u8>,
    /// The links that carry its traffic at once, if it is a bond.
    pub bond_members: Option<u8>,
}

/// An entry of a GID table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gid {
    /// Its index.
    pub index: u8,
    /// The address.
    pub address: String,
    /// Its protocol, such as `RoCE v2`.
    pub kind: String,
}

/// Something that is wrong, and how to fix it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    /// How much it matters.
    pub severity: Severity,
    /// What was found.
    pub found: String,
    /// What to do.
    pub remedy: String,
}

/// How much a problem matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Jobs will fail, or cannot use the hardware that is there.
    Error,
    /// Jobs will run, but may be slower than the hardware allows.
    Warning,
}

impl Node {
    /// A machine that could not be inspected.
    pub fn unreachable(host: &str, why: &str) -> Self {
        Self { host: host.into(), unreachable: Some(why.into()), ..Self::default() }
    }
}
