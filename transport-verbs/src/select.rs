//! The choice of ports, GIDs, partition keys and traffic classes, with its reasons.

use std::{cmp::Reverse, fmt, fs};

use tracing::debug;
use twill_transport::{Error, Kind};

use crate::{
    Options,
    device::{Device, Gid, GidEntry, GidKind, Library, LinkLayer, PartitionKey, Port, PortState},
    unusable,
};

/// The most ports that one process uses. A [`RemoteKey`](twill_transport::RemoteKey) has a key for
/// each.
pub const MAX_PORTS: usize = 4;

/// DSCP 26 with ECN, the only class that most sites make lossless.
const LOSSLESS_CLASS: u8 = 106;

/// Every port of a node, and whether it is usable.
#[derive(Clone)]
pub struct Survey {
    /// The ports of the devices that could be opened, in the order of their names.
    pub ports: Vec<Candidate>,
    /// What is wrong with the devices and ports that could not be queried.
    pub problems: Vec<String>,
    wanted: Vec<(String, Option<u8>)>,
    local_rank: usize,
}

/// One port. It displays as `mlx5_0:1`.
#[derive(Clone)]
pub struct Candidate {
    /// Its device.
    pub device: Device,
    /// Its attributes.
    pub port: Port,
    /// The filled slots of its GID table.
    pub gids: Vec<GidEntry>,
    /// Whether this process runs on the device's NUMA node, if that is known.
    pub near: Option<bool>,
    /// How to use it. Or else what was found, what is needed and the remedy.
    pub verdict: Result<Setup, String>,
}

/// How a port is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setup {
    /// The GID to send from.
    pub entry: GidEntry,
    /// Why that one.
    pub reason: Preference,
    /// The partition key.
    pub partition: PartitionKey,
    /// Its slot.
    pub partition_index: u16,
    /// The traffic class of packets that have a global route header.
    pub traffic_class: u8,
    /// The links that carry its traffic at once, which is 1 unless it is a bond.
    pub bond_members: u8,
}

/// A port that a process opens.
#[derive(Clone, Copy)]
pub struct Chosen<'a> {
    /// The port.
    pub candidate: &'a Candidate,
    /// How it is used.
    pub setup: Setup,
    /// It is slower or further away than the best, and serves only where those do not reach.
    pub is_standby: bool,
}

/// The reasons for choosing a GID, the strongest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Preference {
    /// `TWILL_VERBS_GID_INDEX` names it.
    Set,
    /// It is an InfiniBand port's first.
    InfiniBand,
    /// RoCE v2 with a routable IPv4 address.
    RoutableIpv4,
    /// RoCE v2 with a routable IPv6 address.
    RoutableIpv6,
    /// RoCE v2 with a link-local address.
    LinkLocal,
    /// RoCE v1.
    RoceV1,
}

impl Preference {
    fn of(entry: &GidEntry) -> Self {
        let ip = entry.gid.ip();
        match (entry.kind, ip.to_ipv4_mapped()) {
            (GidKind::InfiniBand, _) => Self::InfiniBand,
            (GidKind::RoceV1, _) => Self::RoceV1,
            (_, Some(ip)) if !ip.is_link_local() => Self::RoutableIpv4,
            (_, None) if !ip.is_unicast_link_local() => Self::RoutableIpv6,
            _ => Self::LinkLocal,
        }
    }
}

impl fmt::Display for Preference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Set => "TWILL_VERBS_GID_INDEX names it",
            Self::InfiniBand => "it is the port's own GID, and InfiniBand routes by LID",
            Self::RoutableIpv4 => "RoCE v2 over IPv4 crosses routers",
            Self::RoutableIpv6 => "RoCE v2 over IPv6 crosses routers, and there is no IPv4 address",
            Self::LinkLocal => "the port has only link-local addresses, which cross no router",
            Self::RoceV1 => "the port has only RoCE v1, which crosses no router",
        })
    }
}

/// Whether the addresses and keys of two ports let them talk. Only a datagram shows that they do.
pub fn may_reach(here: (GidKind, Gid, PartitionKey), there: (GidKind, Gid, PartitionKey)) -> bool {
    let ((kind, gid, key), (other_kind, other_gid, other_key)) = (here, there);
    let is_ipv4 = |gid: Gid| gid.ip().to_ipv4_mapped().is_some();
    kind == other_kind
        && key.matches(other_key)
        && match kind {
            GidKind::InfiniBand => gid.0[..8] == other_gid.0[..8],
            GidKind::RoceV2 => is_ipv4(gid) == is_ipv4(other_gid),
            GidKind::RoceV1 => true,
        }
}

/// Loads the system's library. Its absence is only a fault on a node that has a device.
pub fn library() -> Result<Library, Error> {
    Library::load().map_err(|why| nothing_found(why, "install libibverbs (rdma-core)"))
}

fn nothing_found(why: String, remedy: &str) -> Error {
    match fs::read_dir("/sys/class/infiniband").ok().and_then(|mut found| found.next()?.ok()) {
        None => Error::Absent { kind: Kind::Verbs, reason: why },
        Some(device) => {
            unusable(format!("this node has {}, but {why}; {remedy}", device.file_name().display()))
        }
    }
}

impl Survey {
    /// Queries every port. It fails only if there is no device.
    pub fn take(library: &Library, options: &Options) -> Result<Self, Error> {
        let mut devices = library.devices().unwrap_or_default();
        if devices.is_empty() {
            let remedy = "install its provider (ibverbs-providers), load ib_uverbs, and give a \
                          container /dev/infiniband";
            return Err(nothing_found("libibverbs finds no RDMA device".into(), remedy));
        }
        devices.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
        let (mut ports, mut problems) = (Vec::new(), Vec::new());
        for (name, device) in devices {
            let device = match device {
                Ok(device) => device,
                Err(error) => {
                    problems.push(format!(
                        "{name} cannot be opened: {error}; this user needs to read and write \
                         /dev/infiniband/uverbs*, and a sufficient `ulimit -l`"
                    ));
                    continue;
                }
            };
            for number in 1..=device.attributes().ports {
                match device.port(number) {
                    Ok(port) => ports.push(Candidate::new(device.clone(), port, options)),
                    Err(error) => {
                        problems.push(format!("{name}:{number} cannot be queried: {error}"))
                    }
                }
            }
        }
        Ok(Self {
            ports,
            problems,
            wanted: options.ports.clone(),
            local_rank: options.local_rank as usize,
        })
    }

    /// The ports to open, the preferred one first. Each pair of processes finds out which reach each other.
    ///
    /// Unless they are set, the faster come first, then InfiniBand and routable addresses, then those
    /// near this process. The ranks of a node take turns among those that tie for the best.
    pub fn choose(&self) -> Result<Vec<Chosen<'_>>, Error> {
        let pool = if self.wanted.is_empty() { self.ports.iter().collect() } else { self.named()? };
        let usable = pool.iter().filter_map(|&candidate| {
            Some(Chosen { candidate, setup: *candidate.verdict.as_ref().ok()?, is_standby: false })
        });
        let mut chosen: Vec<_> = usable.collect();
        if chosen.is_empty() {
            let faults = pool.iter().filter_map(|port| port.verdict.clone().err());
            return Err(unusable(
                faults.chain(self.problems.clone()).collect::<Vec<_>>().join(". "),
            ));
        }
        if self.wanted.is_empty() {
            let quality = |it: &Chosen<'_>| {
                (Reverse(it.candidate.megabits()), Preference::of(&it.setup.entry))
            };
            let rank = |it: &Chosen<'_>| (quality(it), it.candidate.near == Some(false));
            chosen.sort_by_key(quality);
            let common = chosen[0].candidate;
            chosen.sort_by_key(rank);
            let ties = chosen.partition_point(|it| rank(it) == rank(&chosen[0]));
            chosen[..ties].rotate_left(turn(self.local_rank, ties));
            chosen[ties..].iter_mut().for_each(|it| it.is_standby = true);
            // Every rank keeps its node's first port, so that any two have a plane in common.
            if let Some(place @ MAX_PORTS..) =
                chosen.iter().position(|it| std::ptr::eq(it.candidate, common))
            {
                chosen.swap(MAX_PORTS - 1, place);
            }
            chosen.truncate(MAX_PORTS);
        } else if chosen.len() > MAX_PORTS {
            let count = chosen.len();
            return Err(unusable(format!(
                "TWILL_VERBS_PORTS names {count} ports; name at most {MAX_PORTS}"
            )));
        }
        Ok(chosen)
    }

    /// Logs each port as chosen or passed over, with the reason.
    pub(crate) fn log_choice(&self, chosen: &[Chosen<'_>]) {
        self.problems.iter().for_each(|problem| debug!("{problem}"));
        for port in &self.ports {
            let (near, megabits) = (port.near, port.megabits());
            match &port.verdict {
                Err(reason) => debug!(%port, reason, "port unusable"),
                Ok(Setup { entry, reason, partition, traffic_class, .. }) => {
                    let outcome = match chosen.iter().find(|it| std::ptr::eq(it.candidate, port)) {
                        Some(Chosen { is_standby: false, .. }) => "port chosen",
                        Some(_) => "port chosen as a standby",
                        None if self.wanted.is_empty() => {
                            "port passed over: others rank higher or come first"
                        }
                        None => "port passed over: not in TWILL_VERBS_PORTS",
                    };
                    debug!(%port, near, megabits, gid = %entry.gid, gid_index = entry.index, gid_reason = %reason, %partition, traffic_class, "{outcome}");
                }
            }
        }
    }

    /// The ports that the setting names. One that is named by its number must be usable.
    fn named(&self) -> Result<Vec<&Candidate>, Error> {
        let mut named: Vec<&Candidate> = Vec::new();
        for (name, number) in &self.wanted {
            let on_device = self.ports.iter().filter(|port| port.device.name() == name);
            let matches: Vec<_> =
                on_device.filter(|port| number.is_none_or(|n| n == port.port.number)).collect();
            match (&matches[..], number) {
                ([], _) => {
                    let number = number.map(|number| format!(":{number}")).unwrap_or_default();
                    let known =
                        self.ports.iter().map(Candidate::to_string).chain(self.problems.clone());
                    return Err(unusable(format!(
                        "TWILL_VERBS_PORTS names {name}{number}, which this node lacks; it has {}",
                        known.collect::<Vec<_>>().join(", ")
                    )));
                }
                ([Candidate { verdict: Err(why), .. }], Some(_)) => {
                    return Err(unusable(why.clone()));
                }
                _ => {}
            }
            for port in matches {
                if !named.iter().any(|earlier| std::ptr::eq(*earlier, port)) {
                    named.push(port);
                }
            }
        }
        Ok(named)
    }
}

impl Candidate {
    fn new(device: Device, port: Port, options: &Options) -> Self {
        let (gids, near) = (device.gids(&port), device.is_near(&options.cpus));
        let set_up = || {
            check_port(&device, &port)?;
            let (entry, reason) = choose_gid(&gids, options.gid_index)?;
            let (partition_index, partition) = choose_partition(&device, &port, options.partition)?;
            let usual = (entry.kind == GidKind::RoceV2)
                .then(|| device.configured_traffic_class(&port).unwrap_or(LOSSLESS_CLASS));
            let traffic_class = options.traffic_class.or(usual).unwrap_or(0);
            let bond_members = device.bond_members(&port, &entry);
            Ok(Setup { entry, reason, partition, partition_index, traffic_class, bond_members })
        };
        let verdict: Result<_, String> = set_up();
        let verdict = verdict.map_err(|why| format!("{}:{} {why}", device.name(), port.number));
        Self { device, port, gids, near, verdict }
    }

    /// Its rate in megabits a second, with all members of a bond.
    pub fn megabits(&self) -> u32 {
        self.port.megabits * self.verdict.as_ref().map_or(1, |setup| setup.bond_members.into())
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.device.name(), self.port.number))
    }
}

fn check_port(device: &Device, port: &Port) -> Result<(), String> {
    if !device.attributes().datagrams {
        return Err("is not InfiniBand or RoCE, and has no datagrams; \
                    use another device, or TWILL_TRANSPORTS=shm,tcp"
            .into());
    }
    let remedy = match (port.state, port.link_layer) {
        (PortState::Active, _) => return Ok(()),
        (_, LinkLayer::Ethernet) => "check the cable, and bring its interface up (`ip link set`)",
        (PortState::Down, _) => "check the cable and the switch port",
        _ => "start a subnet manager, such as opensm",
    };
    Err(format!("is {} and must be ACTIVE; {remedy}", port.state))
}

/// Which of `count` equal ports the rank with this index on its node prefers. The sum of its digits is
/// even for consecutive ranks, and also for those that round-robin placement puts on one socket.
fn turn(local_rank: usize, count: usize) -> usize {
    let prefixes =
        std::iter::successors(Some(local_rank), |it| (count > 1 && *it > 0).then(|| it / count));
    prefixes.sum::<usize>() % count
}

/// Two limited members cannot talk, and slot 0 often holds such a key.
fn choose_partition(
    device: &Device,
    port: &Port,
    wanted: Option<u16>,
) -> Result<(u16, PartitionKey), String> {
    let keys = || {
        device.partition_keys(port).filter(|(_, key)| wanted.is_none_or(|it| it == key.partition()))
    };
    match (keys().find(|(_, key)| key.is_full()).or_else(|| keys().next()), wanted) {
        (Some(found), _) => Ok(found),
        // An adapter with no partitions has no table either.
        (None, None) => Ok((0, PartitionKey(0xffff))),
        (None, Some(wanted)) => {
            let held: Vec<_> =
                device.partition_keys(port).map(|(_, key)| key.to_string()).collect();
            Err(format!(
                "is not in partition {wanted:#06x}, which TWILL_VERBS_PARTITION names; unset it, or set one of {}",
                held.join(", ")
            ))
        }
    }
}

fn choose_gid(gids: &[GidEntry], index: Option<u8>) -> Result<(GidEntry, Preference), String> {
    let Some(best) = gids.iter().min_by_key(|entry| (Preference::of(entry), entry.index)) else {
        return Err(
            "has 0 GIDs and needs 1; give its interface an IP address (`ip address add`)".into()
        );
    };
    let Some(index) = index else {
        return Ok((*best, Preference::of(best)));
    };
    let entry = gids.iter().find(|entry| entry.index == index).ok_or_else(|| {
        let filled =
            gids.iter().map(|entry| format!("{} ({}, {})", entry.index, entry.gid, entry.kind));
        let filled = filled.collect::<Vec<_>>().join(", ");
        format!("has no GID at TWILL_VERBS_GID_INDEX={index}; unset it, or set one of {filled}")
    })?;
    Ok((*entry, Preference::Set))
}
