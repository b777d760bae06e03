//! A port under test, and paths from it to other ports.

use std::{fmt, time::Duration};

use bytemuck::{Pod, Zeroable};
use twill_transport_verbs::{
    Options,
    device::{Device, Gid, GidKind, GlobalRoute, LinkLayer, Mtu, PartitionKey, Path, Port, Route},
    select::{self, Chosen, Setup},
};

/// An active port, with the GID, partition, service level and traffic class that a job would use on it.
#[derive(Clone)]
pub struct TestPort {
    pub(crate) device: Device,
    pub(crate) port: Port,
    /// The timeout of every wait.
    pub(crate) timeout: Duration,
    pub(crate) setup: Setup,
    pub(crate) is_standby: bool,
    megabits: u32,
    options: Options,
}

/// What another port needs to know of this one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Address {
    pub gid: Gid,
    pub max_message: u32,
    pub megabits: u32,
    lid: u16,
    partition: PartitionKey,
    pub mtu: Mtu,
    needs_global_route: u8,
    reads_in_flight: u8,
    kind: u8,
}

impl Address {
    pub fn kind(&self) -> GidKind {
        let mut routed = [GidKind::RoceV1, GidKind::RoceV2].into_iter();
        routed.find(|kind| *kind as u8 == self.kind).unwrap_or(GidKind::InfiniBand)
    }

    pub fn may_reach(&self, other: &Self) -> bool {
        let [here, there] = [self, other].map(|it| (it.kind(), it.gid, it.partition));
        select::may_reach(here, there)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} with key {}", self.kind(), self.gid, self.partition)
    }
}

impl TestPort {
    /// Takes a port of a library that is protected from `fork`. No single wait lasts longer than
    /// `timeout`.
    pub fn new(chosen: &Chosen<'_>, options: &Options, timeout: Duration) -> Self {
        let Chosen { candidate, setup, is_standby } = *chosen;
        let (device, options) = (candidate.device.clone(), options.clone());
        let (port, megabits) = (candidate.port, candidate.megabits());
        Self { device, port, timeout, setup, is_standby, megabits, options }
    }

    /// Why a job would make no reliable connection here, if it would not.
    pub(crate) fn lacks_connections(&self) -> Option<&'static str> {
        match (self.device.attributes().reads_in_flight, self.options.connections) {
            (0, _) => Some("the adapter has no reliable connections"),
            (_, Some(0)) => Some("TWILL_VERBS_CONNECTIONS allows no reliable connections"),
            _ => None,
        }
    }

    pub(crate) fn address(&self) -> Address {
        Address {
            gid: self.setup.entry.gid,
            max_message: self.port.max_message,
            lid: self.port.lid,
            mtu: self.port.mtu,
            // An adapter with no subnet manager, such as EFA, has no LID.
            needs_global_route: (self.port.needs_global_route || self.port.lid == 0).into(),
            reads_in_flight: self.device.attributes().reads_in_flight,
            megabits: self.megabits,
            partition: self.setup.partition,
            kind: self.setup.entry.kind as u8,
        }
    }

    pub(crate) fn route(&self, other: &Address) -> Route {
        let is_local = self.port.link_layer == LinkLayer::InfiniBand
            && self.address().needs_global_route == 0
            && other.needs_global_route == 0;
        let (service_level, Setup { entry, traffic_class, .. }) =
            (self.options.service_level, self.setup);
        let global = GlobalRoute {
            destination: other.gid,
            source_index: entry.index,
            traffic_class,
            flow_label: 0,
        };
        let global = (!is_local).then_some(global);
        Route { port: self.port.number, lid: other.lid, service_level, global }
    }

    /// The path to queue pair `remote` of the `other` port.
    pub(crate) fn path(&self, other: &Address, remote: u32) -> Path {
        Path {
            route: self.route(other),
            mtu: self.port.mtu.min(other.mtu),
            remote,
            initial_psn: 0x12_3456,
            reads_in_flight: self.address().reads_in_flight.min(other.reads_in_flight).min(16),
            ack_timeout: self.options.ack_timeout(),
            retries: 6,
            rnr_retries: 7,
        }
    }

    /// Adds the usual cause to a failure to pin memory or make a queue.
    pub(crate) fn with_memlock_hint(&self, what: &str) -> String {
        match self.options.locked_memory {
            Some(limit) => format!("{what}, with `ulimit -l` at {} KiB", limit >> 10),
            None => what.into(),
        }
    }
}

impl fmt::Display for TestPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device.name(), self.port.number)
    }
}
