//! A port in use.

use std::{fmt::Display, io, sync::OnceLock};

use crate::{
    Options,
    device::{
        GidKind, GlobalRoute, LinkLayer, Path, Port, PortState, ProtectionDomain, QueuePair,
        QueuePairConfig, Route,
    },
    select::Chosen,
    sizes::{BUFFER, MAX_INLINE},
    wire::{Lane, PortAddress, QueuePairAddress},
};

/// One of a process's ports.
pub struct Rail {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub domain: ProtectionDomain,
    pub port: Port,
    pub address: PortAddress,
    /// The slot of its partition key.
    pub partition: u16,
    /// The port's first asynchronous event since it was opened, to explain a failure.
    pub first_event: OnceLock<&'static str>,
    gid_index: u8,
    service_level: u8,
    traffic_class: u8,
    ack_timeout: u8,
}

impl Rail {
    pub fn open(chosen: &Chosen<'_>, allows_atomics: bool, options: &Options) -> io::Result<Self> {
        let Chosen { candidate, setup, is_standby } = chosen;
        let (port, attributes) = (candidate.port, candidate.device.attributes());
        let has_connections = attributes.reads_in_flight > 0
            && port.max_message as usize >= BUFFER
            && options.connections != Some(0);
        let flags = [
            // An adapter with no subnet manager, such as EFA, has no LID.
            (PortAddress::NEEDS_GLOBAL_ROUTE, port.needs_global_route || port.lid == 0),
            (PortAddress::STANDBY, *is_standby),
            (PortAddress::HAS_CONNECTIONS, has_connections),
            (PortAddress::HAS_ATOMICS, has_connections && attributes.atomics && allows_atomics),
        ];
        let flags = flags.into_iter().filter(|flag| flag.1).fold(0, |all, flag| all | flag.0);
        Ok(Self {
            name: candidate.to_string(),
            domain: ProtectionDomain::new(&candidate.device)?,
            port,
            address: PortAddress {
                gid: setup.entry.gid,
                lid: port.lid,
                rate: (candidate.megabits() / 100).min(u16::MAX.into()) as u16,
                partition: setup.partition,
                mtu: port.mtu,
                flags: flags | setup.entry.kind as u8 | (setup.bond_members - 1) << 6,
            },
            partition: setup.partition_index,
            first_event: OnceLock::new(),
            gid_index: setup.entry.index,
            service_level: options.service_level,
            traffic_class: setup.traffic_class,
            ack_timeout: options.ack_timeout(),
        })
    }

    /// Makes a queue pair in `domain`, in the reset state, with as much inline data as is useful and allowed.
    pub fn queue_pair_with_inline(
        &self,
        domain: &ProtectionDomain,
        config: QueuePairConfig,
    ) -> io::Result<QueuePair> {
        let make = |inline: usize| {
            QueuePair::in_reset(domain, QueuePairConfig { inline: inline as u32, ..config.clone() })
        };
        // ibv_query_device(3) has no limit for inline data, so try smaller sizes in turn.
        make(MAX_INLINE).or_else(|_| make(96)).or_else(|_| make(0))
    }

    /// This rail's end of a lane.
    pub fn lane(&self, pair: &QueuePair, rail: usize, other_rail: usize) -> Lane {
        Lane {
            address: QueuePairAddress { port: self.address, number: pair.number() },
            max_message: self.port.max_message,
            reads_in_flight: self.reads_in_flight().into(),
            rail: rail as u8,
            other_rail: other_rail as u8,
        }
    }

    fn reads_in_flight(&self) -> u8 {
        self.domain.device().attributes().reads_in_flight.min(16)
    }

    pub fn route(&self, other: &PortAddress, flow_label: u32) -> Route {
        let global = self.port.link_layer == LinkLayer::Ethernet
            || [&self.address, other].iter().any(|port| port.has(PortAddress::NEEDS_GLOBAL_ROUTE));
        Route {
            port: self.port.number,
            lid: other.lid,
            service_level: self.service_level,
            global: global.then_some(GlobalRoute {
                destination: other.gid,
                source_index: self.gid_index,
                traffic_class: self.traffic_class,
                flow_label,
            }),
        }
    }

    /// The path of a connection's queue pair with this `index`.
    pub fn path(&self, other: &Lane, connection: u64, index: usize) -> Path {
        // A bond picks its member by a hash of the UDP ports, in which consecutive labels differ.
        let label = ((connection as u32 & 0x7ff | 0x800) << 2) + index as u32;
        let label = if self.address.kind() == GidKind::RoceV2 { label } else { 0 };
        Path {
            route: self.route(&other.address.port, label),
            mtu: self.port.mtu.min(other.address.port.mtu),
            remote: other.address.number,
            initial_psn: connection as u32 & 0xff_ffff,
            reads_in_flight: other.reads_in_flight.min(self.reads_in_flight().into()) as u8,
            ack_timeout: self.ack_timeout,
            retries: 6,
            // Credits prevent receiver-not-ready NAKs. If one occurs the receive is only late, so
            // retry for ever.
            rnr_retries: 7,
        }
    }

    pub fn is_active(&self) -> bool {
        self.domain
            .device()
            .port(self.port.number)
            .is_ok_and(|port| port.state == PortState::Active)
    }

    /// Adds both ports to the `cause` of a failure, and what is known about this one.
    pub fn describe_failure(&self, other: &PortAddress, cause: impl Display) -> String {
        let state = self.domain.device().port(self.port.number).map(|port| port.state);
        let note = match (state, self.first_event.get()) {
            (Ok(PortState::Active), None) => String::new(),
            (Ok(PortState::Active), Some(first_event)) => {
                format!(" ({first_event} during the job)")
            }
            (Ok(state), _) => format!(" (now {state})"),
            (Err(error), _) => format!(" (which cannot be queried: {error})"),
        };
        format!("from port {}{note} to {other}: {cause}", self.name)
    }

    /// It asks the device, whose event may not have been handled yet.
    pub fn is_down(&self) -> bool {
        self.domain.device().port(self.port.number).is_ok_and(|it| it.state != PortState::Active)
    }
}
