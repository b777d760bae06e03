//! A port under test, and paths from it to other ports.

use std::{fmt, time::Duration};

use bytemuck::{Pod, Zeroable};
use twill_transport_verbs::{
    Options,
    device::{Device, Gid, GlobalRoute, LinkLayer, Mtu, Path, Port, Route},
    select::{Chosen, Setup},
};

/// An active port, with the GID, partition, service level and traffic class that a job would use on it.
#[derive(Clone)]
pub struct TestPort {
    pub(crate) device: Device,
    pub(crate) port: Port,
    /// The timeout of every wait.
    pub(crate) timeout: Duration,
    pub(crate) setup: Setup,
    options: Options,
}

/// What another port needs to know of this one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Address {
    gid: Gid,
    pub max_message: u32,
    lid: u16,
    mtu: Mtu,
    needs_global_route: u8,
    reads_in_flight: u32,
}

impl TestPort {
    /// Takes a port of a library that is protected from `fork`. No single wait lasts longer than
    /// `timeout`.
    pub fn new(chosen: &Chosen<'_>, options: &Options, timeout: Duration) -> Self {
        let (device, options) = (chosen.candidate.device.clone(), options.clone());
        Self { device, port: chosen.candidate.port, timeout, setup: chosen.setup, options }
    }

    pub(crate) fn address(&self) -> Address {
        Address {
            gid: self.setup.entry.gid,
            max_message: self.port.max_message,
            lid: self.port.lid,
            mtu: self.port.mtu,
            needs_global_route: self.port.needs_global_route.into(),
            reads_in_flight: self.device.attributes().reads_in_flight.into(),
        }
    }

    pub(crate) fn route(&self, other: &Address) -> Route {
        let is_local = self.port.link_layer == LinkLayer::InfiniBand
            && !self.port.needs_global_route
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
            reads_in_flight: self.address().reads_in_flight.min(other.reads_in_flight).min(16)
                as u8,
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
