//! A node's properties, as names and values.

use std::{fmt, net::IpAddr};

use twill_transport_verbs::device::PartitionKey;

use crate::{
    Device, Node, PcieLink, Port, Tuning,
    show::{
        count,
        table::{Table, row},
        units::{Unit, size},
    },
};

/// Names and values. A value that is not known is empty, and is not shown.
type Facts = Vec<(&'static str, String)>;

impl Node {
    /// The ports that Twill will use, without the standbys.
    pub fn used_ports(&self) -> impl Iterator<Item = (&Device, &Port)> {
        self.opened_ports().filter(|(_, port)| !port.standby)
    }

    /// The same with the standbys.
    pub(crate) fn opened_ports(&self) -> impl Iterator<Item = (&Device, &Port)> {
        let ports = self.devices.iter().flat_map(|it| it.ports.iter().map(move |port| (it, port)));
        ports.filter(|(_, port)| port.used)
    }

    pub(crate) fn has_connections(&self) -> bool {
        self.opened_ports().any(|(device, _)| device.has_connections != Some(false))
    }

    /// The properties that identical nodes share, so no address or id.
    pub(crate) fn facts(&self) -> Vec<(String, String)> {
        let mut facts = Vec::new();
        let mut add = |prefix: String, more: Facts| {
            let known = more.into_iter().filter(|(_, value)| !value.is_empty());
            facts.extend(known.map(|(name, value)| (format!("{prefix}{name}"), value)));
        };
        add(String::new(), self.own_facts());
        for device in &self.devices {
            add(format!("{} ", device.name), device.facts());
            for port in &device.ports {
                add(format!("{}:{} ", device.name, port.number), port.facts());
            }
        }
        facts.extend(self.settings.clone());
        facts
    }

    /// All its properties.
    pub(crate) fn tables(&self) -> Vec<Table> {
        if self.unreachable.is_some() {
            return Vec::new();
        }
        let table = |title: &str, facts: Facts| {
            let known = facts.into_iter().filter(|(_, value)| !value.is_empty());
            Table::list(title, known.map(|(name, value)| row![name, value]))
        };
        let mut own = self.own_facts();
        own.extend(listed("interfaces", self.interfaces.iter().cloned()));
        own.extend(listed("settings", self.settings.iter().map(|it| format!("{}={}", it.0, it.1))));
        let mut tables = vec![
            table(&format!("Node {}", self.host), own),
            tuning_table(std::slice::from_ref(self)),
        ];
        for device in &self.devices {
            let address = device.pcie.as_ref().map(|pcie| pcie.address.clone()).unwrap_or_default();
            let ids = vec![("PCI address", address), ("GUID", device.guid.clone())];
            tables.push(table(&format!("Device {}", device.name), [device.facts(), ids].concat()));
            for port in &device.ports {
                let title = format!("Port {}:{}", device.name, port.number);
                tables.push(table(&title, [port.facts(), port.addresses()].concat()));
            }
        }
        tables
    }

    fn own_facts(&self) -> Facts {
        let or = |value: &Option<String>, other: &str| value.clone().unwrap_or(other.into());
        let or_none =
            |list: Vec<String>| if list.is_empty() { "none".into() } else { list.join(", ") };
        let numa = self.numa_nodes.iter().map(|(node, cpus)| format!("{node}: CPUs {cpus}"));
        let used =
            self.used_ports().map(|(device, port)| format!("{}:{}", device.name, port.number));
        let attach = self.cross_memory_attach.map(|works| if works { "works" } else { "refused" });
        // Rounded, since identical nodes differ in how much memory their firmware reserves.
        let memory = (self.memory_bytes as f64 / f64::from(1 << 30)).round();
        let cache = self.tuning.as_ref().map(|tuning| match &tuning.uncached_because {
            Some(why) => format!("off: {why}"),
            None => "on".into(),
        });
        let pool = self.tuning.as_ref().map(|it| match self.has_connections() {
            true => format!(
                "{} for one rank, and {} each for {}",
                it.queue_pairs,
                it.queue_pairs_per_core,
                count(it.cores as usize, "rank")
            ),
            false => "none".into(),
        });
        vec![
            ("Twill", self.version.clone()),
            ("system", self.system.clone()),
            ("kernel", self.kernel.clone()),
            ("processor", self.processor.clone()),
            ("allowed CPUs", self.cpus.clone()),
            ("NUMA nodes", numa.collect::<Vec<_>>().join("; ")),
            ("memory", if memory > 0.0 { format!("{memory} GiB") } else { String::new() }),
            ("locked-memory limit", self.locked_memory.map_or("unlimited".into(), size)),
            ("cross-memory attach", attach.unwrap_or("not tried").into()),
            ("launched by", or(&self.launched_by, "no launcher; twill run needs none")),
            ("launchers found", or_none(self.launchers.clone())),
            ("RDMA devices", or_none(self.devices.iter().map(|it| it.name.clone()).collect())),
            ("within the node", or(&self.within_node, "no transport")),
            ("between nodes", or(&self.between_nodes, "no transport")),
            ("ports in use", used.collect::<Vec<_>>().join(", ")),
            ("registration cache", cache.unwrap_or_default()),
            ("pool of queue pairs", pool.unwrap_or_default()),
        ]
    }
}

/// The thresholds and costs, each as its range over the nodes. Even identical nodes differ in them.
pub(crate) fn tuning_facts(nodes: &[Node]) -> Facts {
    let range = |of: fn(&Tuning) -> f64, show: fn(f64) -> String| {
        let values = nodes.iter().filter_map(|node| node.tuning.as_ref()).map(of);
        let ends = [values.clone().reduce(f64::min)?, values.reduce(f64::max)?];
        let [least, most] = ends.map(show);
        Some(if least == most { least } else { format!("{least} to {most}") })
    };
    fn bytes(threshold: Option<u64>) -> f64 {
        threshold.map_or(f64::INFINITY, |bytes| bytes as f64)
    }
    let length = |it: f64| if it.is_finite() { size(it as u64) } else { "never".into() };
    let per_byte = |it: f64| format!("{it:.3} ns/B");
    let facts = [
        ("read if cached, from", range(|it| bytes(it.get_bytes), length)),
        ("read if not cached, from", range(|it| bytes(it.uncached_get_bytes), length)),
        ("register in fragments, from", range(|it| bytes(it.pipelined_bytes), length)),
        ("fragment", range(|it| it.fragment_bytes as f64, length)),
        (
            "rate of the ports",
            range(|it| it.megabits.into(), |it| Unit::Bits.round(it * 125_000.0)),
        ),
        ("registering a page", range(|it| it.registration_ns, |it| Unit::Time.show(it))),
        ("registering more", range(|it| it.registered_byte_ns, per_byte)),
        ("copying", range(|it| it.copied_byte_ns, per_byte)),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

pub(crate) fn tuning_table(nodes: &[Node]) -> Table {
    let rows = tuning_facts(nodes).into_iter().map(|(name, value)| row![name, value]);
    Table::list("Thresholds, and the costs that they follow from", rows)
}

fn shown(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Rows of which only the first has the name.
fn listed(name: &'static str, values: impl Iterator<Item = String>) -> Facts {
    [name].into_iter().chain(std::iter::repeat("")).zip(values).collect()
}

impl Device {
    fn facts(&self) -> Facts {
        let link = |link: Option<PcieLink>| link.map_or("unknown".into(), |link| link.to_string());
        let pcie = self.pcie.as_ref().map_or("none".into(), |pcie| {
            format!("{}; the adapter can do {}", link(pcie.current), link(pcie.capable))
        });
        let numa = self.numa_node.map(|node| format!("{node}, near CPUs {}", self.local_cpus));
        let lacks = |has: Option<bool>, effect| shown((has == Some(false)).then_some(effect));
        vec![
            ("model", self.model.clone()),
            ("driver", self.driver.clone()),
            ("firmware", self.firmware.clone()),
            ("PCIe", pcie),
            ("NUMA node", numa.unwrap_or("unknown".into())),
            ("queue pairs", shown(self.max_queue_pairs)),
            ("reliable connections", lacks(self.has_connections, "none; all goes by datagram")),
            ("shared receive queue", lacks(self.has_shared_receives, "none")),
        ]
    }
}

impl Port {
    pub(crate) fn rate(&self) -> String {
        match self.megabits {
            0 => "unknown".into(),
            megabits => Unit::Bits.round(f64::from(megabits) * 125_000.0),
        }
    }

    /// The selected GID's type and IP version, on which two ports must agree.
    pub(crate) fn address_kind(&self) -> Option<String> {
        let gid = self.gids.iter().find(|gid| Some(gid.index) == self.gid_index)?;
        Some(match gid.address.parse() {
            _ if self.link_layer == "InfiniBand" => gid.kind.clone(),
            Ok(IpAddr::V4(_)) => format!("{} over IPv4", gid.kind),
            _ => format!("{} over IPv6", gid.kind),
        })
    }

    fn facts(&self) -> Facts {
        let mtu = (self.mtu > 0).then(|| format!("{} of at most {}", self.mtu, self.max_mtu));
        let gid = self.gid_index.zip(self.address_kind());
        vec![
            ("state", self.state.clone()),
            ("link layer", self.link_layer.clone()),
            ("rate", self.rate()),
            ("MTU", mtu.unwrap_or_default()),
            ("interface", self.interface.clone().unwrap_or_default()),
            ("GID", gid.map(|(index, kind)| format!("{index}, {kind}")).unwrap_or_default()),
            ("partition key", shown(self.partition_key.map(PartitionKey))),
            ("traffic class", shown(self.traffic_class)),
            ("bond members", shown(self.bond_members)),
            ("standby", shown(self.standby.then_some("yes; used where the others do not reach"))),
        ]
    }

    fn addresses(&self) -> Facts {
        let gids = self.gids.iter().map(|gid| {
            let mark = if Some(gid.index) == self.gid_index { '*' } else { ' ' };
            format!("{:>3}{mark} {:<10}  {}", gid.index, gid.kind, gid.address)
        });
        let mut facts = vec![("chosen because", self.gid_reason.clone())];
        facts.extend(listed("GID table", gids));
        facts.extend((self.lid != 0).then(|| ("LID", self.lid.to_string())));
        facts
    }
}

impl PcieLink {
    /// Its data rate after line encoding, before packet overhead.
    pub(crate) fn megabits(self) -> f64 {
        let code = if self.gigatransfers <= 5.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
        self.gigatransfers * 1000.0 * code * f64::from(self.lanes)
    }
}

impl fmt::Display for PcieLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} GT/s x{}", self.gigatransfers, self.lanes)
    }
}
