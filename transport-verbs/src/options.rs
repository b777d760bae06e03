//! What the user and the process's surroundings ask of the transport.

use std::time::Duration;

use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, CpuSet, capabilities, sched_getaffinity},
};
use twill_transport::settings::{self, Settings};

/// Everything that the choice of ports and the sizing of queues depend on, besides the devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// The devices or ports to use, in order. With none they are chosen.
    pub ports: Vec<(String, Option<u8>)>,
    /// The GID to send from. With none it is chosen.
    pub gid_index: Option<u8>,
    /// The service level.
    pub service_level: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// The time within which a dead peer or link is reported.
    pub timeout: Duration,
    /// The bytes of payload that the shared receive queue should hold.
    pub receive_memory: u64,
    /// The bytes that this process may lock, if there is a limit.
    pub locked_memory: Option<u64>,
    /// The CPUs that this process runs on.
    pub cpus: Vec<usize>,
}

impl Options {
    /// Reads the settings, and this process's limits and binding.
    pub fn new(settings: &Settings) -> Self {
        let exempt =
            capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK));
        let bound = sched_getaffinity(None).unwrap_or_default();
        Self {
            ports: settings.get(&settings::VERBS_PORTS).unwrap_or_default(),
            gid_index: settings.get(&settings::VERBS_GID_INDEX),
            service_level: settings.get(&settings::VERBS_SERVICE_LEVEL).unwrap_or(0),
            traffic_class: settings.get(&settings::VERBS_TRAFFIC_CLASS).unwrap_or(0),
            timeout: Duration::from_secs(
                settings.get(&settings::VERBS_TIMEOUT).unwrap_or(20).into(),
            ),
            receive_memory: settings.get(&settings::VERBS_RECEIVE_MEMORY).unwrap_or(16 << 20),
            locked_memory: getrlimit(Resource::Memlock).current.filter(|_| !exempt),
            cpus: (0..CpuSet::MAX_CPU).filter(|cpu| bound.is_set(*cpu)).collect(),
        }
    }

    /// How often a quiet connection is probed.
    pub(crate) fn probe_interval(&self) -> Duration {
        self.timeout / 16
    }

    /// The exponent of the acknowledgement timeout, which is at most a sixteenth of `timeout`.
    ///
    /// Adapters may double it, so seven attempts and two probe intervals still fit.
    pub fn ack_timeout(&self) -> u8 {
        (self.timeout.as_nanos() / 16 / 4096).max(2).ilog2().min(31) as u8
    }
}
