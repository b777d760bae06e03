//! What a strict adapter is made of.

use std::net::Ipv6Addr;

use crate::device::{Gid, GidEntry, GidKind, LinkLayer, Mtu, PortState};

/// An adapter and its limits, each of which is enforced.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// Its name.
    pub name: String,
    /// What stands for its directory in sysfs.
    pub directory: String,
    /// Its ports, from number 1.
    pub ports: Vec<PortSpec>,
    /// The deepest send or receive queue.
    pub queue_depth: u32,
    /// The most queue pairs of all its processes.
    pub queue_pairs: usize,
    /// The deepest shared receive queue, or 0 if it has none.
    pub shared_receives: u32,
    /// The largest completion queue.
    pub completions: u32,
    /// The most inline bytes. Asking for more fails.
    pub inline: u32,
    /// The most registrations.
    pub registrations: usize,
    /// The most reads and atomics in flight, or 0 if it has no reliable connections.
    pub reads_in_flight: u8,
    /// Whether it has atomics.
    pub atomics: bool,
    /// Whether its host's library is one from before Linux copied pinned pages on `fork`.
    pub needs_fork_init: bool,
}

/// A port of an [`Adapter`].
#[derive(Clone, Debug)]
pub struct PortSpec {
    /// Its state.
    pub state: PortState,
    /// Its link layer.
    pub link_layer: LinkLayer,
    /// Ports reach each other only if they are on the same network.
    pub network: u8,
    /// Its LID.
    pub lid: u16,
    /// Its active MTU. The largest is always 4,096.
    pub mtu: Mtu,
    /// The longest message.
    pub max_message: u32,
    /// Whether it needs a global route header on InfiniBand.
    pub needs_global_route: bool,
    /// The filled slots of its GID table.
    pub gids: Vec<GidEntry>,
    /// Its table of partition keys.
    pub partition_keys: Vec<u16>,
}

impl Adapter {
    /// A two-port InfiniBand adapter with tiny queues and few registrations, for the host with
    /// this number. It is a limited member of the default partition, and its ports are on two
    /// planes with one subnet prefix. Hosts differ in their limits, and in whether they need a global route.
    pub fn small_infiniband(host: u16) -> Self {
        let odd = host % 2 == 1;
        let port = |network: u8| PortSpec {
            state: PortState::Active,
            link_layer: LinkLayer::InfiniBand,
            network,
            lid: 2 * host + u16::from(network),
            mtu: Mtu::at_most(if odd { 256 } else { 2048 }),
            max_message: 200_000,
            needs_global_route: host.is_multiple_of(3),
            partition_keys: vec![0x7fff, 0, 0x8012],
            gids: vec![entry(
                0,
                GidKind::InfiniBand,
                [0xfe80, 0, 0, 0, 2, 0, network.into(), host],
            )],
        };
        Self {
            name: "ib0".into(),
            directory: "/nonexistent".into(),
            ports: vec![port(0), port(1)],
            queue_depth: 4,
            queue_pairs: 64,
            needs_fork_init: true,
            shared_receives: 16,
            completions: 32,
            inline: if odd { 100 } else { 0 },
            registrations: 24,
            reads_in_flight: if odd { 1 } else { 4 },
            atomics: true,
        }
    }

    /// A one-port RoCE adapter of ordinary size, for the host with this number. Each host is on an
    /// IP subnet of its own, and the best GID is in a different slot of a sparse table.
    pub fn routed_roce(host: u16) -> Self {
        let link_local = [0xfe80, 0, 0, 0, 0, 0, 1, host];
        let ipv4 = [0, 0, 0, 0, 0, 0xffff, 0x0a00 + (host >> 8), host << 8 | 1];
        let port = PortSpec {
            state: PortState::Active,
            link_layer: LinkLayer::Ethernet,
            network: 0,
            lid: 0,
            mtu: Mtu::at_most(1024),
            max_message: 1 << 30,
            needs_global_route: true,
            partition_keys: vec![0xffff],
            gids: vec![
                entry(1, GidKind::RoceV1, link_local),
                entry(2, GidKind::RoceV2, link_local),
                entry(5, GidKind::RoceV2, [0xfd00, 0, 0, host, 0, 0, 0, 1]),
                entry(8, GidKind::RoceV1, ipv4),
                entry(11 + (host % 5) as u8, GidKind::RoceV2, ipv4),
            ],
        };
        Self {
            name: "roce0".into(),
            directory: "/nonexistent".into(),
            ports: vec![port],
            queue_depth: 1024,
            queue_pairs: 1 << 17,
            needs_fork_init: false,
            shared_receives: 512,
            completions: 4096,
            inline: 256,
            registrations: 1000,
            reads_in_flight: 16,
            atomics: true,
        }
    }
}

fn entry(index: u8, kind: GidKind, address: [u16; 8]) -> GidEntry {
    GidEntry { index, kind, gid: Gid(Ipv6Addr::from(address).octets()) }
}
