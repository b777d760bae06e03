//! Ports and their addresses.

use std::{fmt, fs, io, net::Ipv6Addr, path::PathBuf};

use bytemuck::{Pod, Zeroable};

use super::{Device, check};
use crate::sys::{self, Blank};

/// A port as it was when queried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// Its number on its device, from 1.
    pub number: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// What is on the wire.
    pub link_layer: LinkLayer,
    /// Its address in an InfiniBand subnet.
    pub lid: u16,
    /// The MTU in use.
    pub mtu: Mtu,
    /// The largest MTU that the adapter could use.
    pub max_mtu: Mtu,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// The data rate in megabits a second, or 0 if it is not known.
    pub megabits: u32,
    /// Whether every packet needs a global route header, even on InfiniBand.
    pub needs_global_route: bool,
    /// The number of slots in its GID table, most of which are empty.
    pub gid_slots: u32,
    /// The number of slots in its table of partition keys.
    pub partition_slots: u16,
}

/// A partition, and whether a port is a full member of it or a limited one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct PartitionKey(pub u16);

impl PartitionKey {
    /// The key without its bit of membership. No partition has the number 0.
    pub fn partition(self) -> u16 {
        self.0 & 0x7fff
    }

    /// Whether it is a full member's.
    pub fn is_full(self) -> bool {
        self.0 != self.partition()
    }

    /// Whether ports with these keys take each other's packets. Two limited members do not.
    pub fn matches(self, other: Self) -> bool {
        self.partition() == other.partition() && (self.is_full() || other.is_full())
    }
}

impl fmt::Display for PartitionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#06x} ({} member)", self.0, if self.is_full() { "full" } else { "limited" })
    }
}

/// A port's logical state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, which no subnet manager has set up.
    Init,
    /// The subnet manager is setting it up.
    Armed,
    /// It carries traffic.
    Active,
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// A port's link layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    /// Peers are reached by LID.
    InfiniBand,
    /// RoCE: peers are reached by GID.
    Ethernet,
}

/// A packet's largest payload: a power of two from 256 to 4,096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Mtu(u8);

impl Mtu {
    /// The largest MTU of at most `bytes`, or the smallest of all.
    pub fn at_most(bytes: usize) -> Self {
        Self((bytes.clamp(256, 4096).ilog2() - 7) as u8)
    }

    /// The size in bytes.
    pub fn bytes(self) -> usize {
        128 << self.code()
    }

    pub(crate) fn code(self) -> sys::ibv_mtu {
        u32::from(self.0).clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096)
    }
}

/// A port's global address. On RoCE it is an IP address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The same bits as an IPv6 address.
    pub fn ip(self) -> Ipv6Addr {
        self.0.into()
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().to_canonical().fmt(f)
    }
}

/// The protocol that a GID is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet frames, which no router forwards.
    RoceV1,
    /// UDP.
    RoceV2,
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// A filled slot of a GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// The slot. A route cannot name one past 255, so those are left out.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// Its protocol.
    pub kind: GidKind,
}

impl Device {
    /// Queries the port with this number (ibv_query_port(3)).
    pub fn port(&self, number: u8) -> io::Result<Port> {
        let mut found = sys::ibv_port_attr::blank();
        // SAFETY: the context is open, and the function fills the leading part of the structure.
        check(unsafe { (self.api().ibv_query_port)(self.raw(), number, (&raw mut found).cast()) })?;
        // The sysfs file has speeds that the structure's byte has no code for: "400 Gb/sec (4X
        // NDR)".
        let rate = self.port_file(number, "rate").unwrap_or_default();
        let gigabits = rate.split(' ').next().and_then(|word| word.parse::<f64>().ok());
        Ok(Port {
            number,
            state: match found.state {
                sys::IBV_PORT_ACTIVE | sys::IBV_PORT_ACTIVE_DEFER => PortState::Active,
                sys::IBV_PORT_ARMED => PortState::Armed,
                sys::IBV_PORT_INIT => PortState::Init,
                _ => PortState::Down,
            },
            link_layer: match found.link_layer.into() {
                sys::IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::InfiniBand,
            },
            lid: found.lid,
            mtu: Mtu(found.active_mtu as u8),
            max_mtu: Mtu(found.max_mtu as u8),
            max_message: found.max_msg_sz,
            megabits: (gigabits.unwrap_or(0.0) * 1000.0) as u32,
            needs_global_route: u32::from(found.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0,
            gid_slots: found.gid_tbl_len.max(0) as u32,
            partition_slots: found.pkey_tbl_len,
        })
    }

    /// The filled slots of a port's table of partition keys, in order. Each costs a read of sysfs.
    pub fn partition_keys(&self, port: &Port) -> impl Iterator<Item = (u16, PartitionKey)> {
        (0..port.partition_slots).filter_map(move |index| {
            let (query, mut key) = (self.api().ibv_query_pkey, 0);
            // SAFETY: the context is open.
            check(unsafe { query(self.raw(), port.number, index.into(), &mut key) }).ok()?;
            Some((index, PartitionKey(u16::from_be(key)))).filter(|it| it.1.partition() != 0)
        })
    }

    /// The traffic class that the administrator has set for a port, where the driver has that.
    pub fn configured_traffic_class(&self, port: &Port) -> Option<u8> {
        let path = self.directory().join(format!("tc/{}/traffic_class", port.number));
        fs::read_to_string(path).ok()?.lines().next()?.strip_prefix("Global tclass=")?.parse().ok()
    }

    /// The number of links that carry the traffic of a GID at once. It is 1 unless its interface is a bond.
    pub fn bond_members(&self, port: &Port, gid: &GidEntry) -> u8 {
        let read = |path: PathBuf| fs::read_to_string(path).unwrap_or_default();
        let name = self.port_file(port.number, &format!("gid_attrs/ndevs/{}", gid.index));
        let Some(name) = name else { return 1 };
        // From `/sys/class/infiniband/DEVICE`, which is a link, to `/sys/class/net`.
        let class = self.directory().ancestors().nth(2).unwrap_or(self.directory());
        let interface = class.join("net").join(name.trim());
        // A VLAN has its bond below it.
        let below = fs::read_dir(&interface).into_iter().flatten().flatten();
        let below = below.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"lower_"));
        let mut interfaces = [interface].into_iter().chain(below.map(|it| it.path()));
        let Some(bond) =
            interfaces.find_map(|it| Some(it.join("bonding")).filter(|it| it.exists()))
        else {
            return 1;
        };
        let members = match read(bond.join("mode")).split(' ').next() {
            Some("802.3ad") => read(bond.join("ad_num_ports")).trim().parse().unwrap_or(1),
            Some("balance-xor") => read(bond.join("slaves")).split_whitespace().count(),
            _ => 1,
        };
        members.clamp(1, 4) as u8
    }

    /// The filled slots of a port's GID table, in order.
    pub fn gids(&self, port: &Port) -> Vec<GidEntry> {
        let mut entries = self.gids_at_once(port).unwrap_or_else(|| self.gids_one_by_one(port));
        // An InfiniBand table pads with the subnet's prefix and no GUID.
        entries.retain(|entry| entry.gid.0[8..] != [0; 8]);
        entries.sort_by_key(|entry| entry.index);
        entries
    }

    fn gids_at_once(&self, port: &Port) -> Option<Vec<GidEntry>> {
        let query = self.api()._ibv_query_gid_table?;
        let capacity = port.gid_slots as usize * usize::from(self.attributes().ports);
        let mut table = vec![sys::ibv_gid_entry::blank(); capacity];
        let size = size_of::<sys::ibv_gid_entry>();
        // SAFETY: the context is open, and the table has `capacity` entries of this size.
        let count = unsafe { query(self.raw(), table.as_mut_ptr(), capacity, 0, size) };
        table.truncate(count.try_into().ok()?);
        let entry = |raw: &sys::ibv_gid_entry| {
            let kind = match raw.gid_type {
                sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                _ => GidKind::InfiniBand,
            };
            Some(GidEntry { index: raw.gid_index.try_into().ok()?, gid: raw.gid.into(), kind })
        };
        Some(
            table
                .iter()
                .filter(|raw| raw.port_num == port.number.into())
                .filter_map(entry)
                .collect(),
        )
    }

    /// For libibverbs before rdma-core 32.
    fn gids_one_by_one(&self, port: &Port) -> Vec<GidEntry> {
        let entry = |index: u8| {
            let mut raw = sys::ibv_gid::blank();
            let query = self.api().ibv_query_gid;
            // SAFETY: the context is open.
            check(unsafe { query(self.raw(), port.number, index.into(), &mut raw) }).ok()?;
            let named = || self.port_file(port.number, &format!("gid_attrs/types/{index}"));
            let kind = match port.link_layer {
                LinkLayer::InfiniBand => GidKind::InfiniBand,
                _ if named().is_some_and(|name| name.contains("v2")) => GidKind::RoceV2,
                _ => GidKind::RoceV1,
            };
            Some(GidEntry { index, gid: raw.into(), kind })
        };
        (0..=u8::MAX).take(port.gid_slots as usize).filter_map(entry).collect()
    }

    fn port_file(&self, port: u8, name: &str) -> Option<String> {
        fs::read_to_string(self.directory().join(format!("ports/{port}/{name}"))).ok()
    }
}

impl From<sys::ibv_gid> for Gid {
    fn from(gid: sys::ibv_gid) -> Self {
        // SAFETY: every view of the union is 16 plain bytes.
        Self(unsafe { gid.raw })
    }
}
