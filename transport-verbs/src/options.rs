//! The transport's options, from the settings and the process's limits.

use std::time::Duration;

use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, CpuSet, capabilities, sched_getaffinity},
};
use twill_transport::{
    Kind,
    settings::{self, Settings},
};

use crate::Costs;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);

/// Everything that the choice of ports and the sizing of queues depend on, besides the devices.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// The devices or ports to use, in order. With none they are chosen.
    pub ports: Vec<(String, Option<u8>)>,
    /// The GID to send from. With none it is chosen.
    pub gid_index: Option<u8>,
    /// The service level.
    pub service_level: u8,
    /// The traffic class. With none it is chosen.
    pub traffic_class: Option<u8>,
    /// The partition. With none it is the first of which the port is a full member.
    pub partition: Option<u16>,
    /// The most reliable queue pairs, if not the default.
    pub connections: Option<usize>,
    /// Whether memory is watched, so that its registrations can be cached.
    pub registration_cache: bool,
    /// Whether bulk data is registered with relaxed ordering.
    pub relaxed_ordering: bool,
    /// What registering and copying cost. With none that is measured.
    pub costs: Option<Costs>,
    /// Whether TCP may take over a peer that does not answer.
    pub has_fallback: bool,
    /// This process's index among the ranks of its node.
    pub local_rank: u32,
    /// The number of those, which share the adapters.
    pub local_ranks: u32,
    /// The time within which a dead peer or link is reported.
    pub timeout: Duration,
    /// The silence that a peer must be allowed, even if that is longer than `timeout`.
    pub tolerated_silence: Duration,
    /// The bytes of payload that the shared receive queue should hold.
    pub receive_memory: u64,
    /// The bytes that this process may lock, if there is a limit.
    pub locked_memory: Option<u64>,
    /// The CPUs that this process runs on.
    pub cpus: Vec<usize>,
}

impl Options {
    /// Reads the settings, and this process's limits and binding. It is taken to be alone on its node.
    pub fn new(settings: &Settings) -> Self {
        let exempt =
            capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK));
        let bound = sched_getaffinity(None).unwrap_or_default();
        let (verbs_timeout, peer_timeout) = (
            settings.get(&settings::VERBS_TIMEOUT).map(|it| Duration::from_secs(it.into())),
            settings.get(&settings::PEER_TIMEOUT),
        );
        Self {
            ports: settings.get(&settings::VERBS_PORTS).unwrap_or_default(),
            gid_index: settings.get(&settings::VERBS_GID_INDEX),
            service_level: settings.value(&settings::VERBS_SERVICE_LEVEL),
            traffic_class: settings.get(&settings::VERBS_TRAFFIC_CLASS),
            partition: settings.get(&settings::VERBS_PARTITION),
            connections: settings.get(&settings::VERBS_CONNECTIONS).map(|it| it as usize),
            registration_cache: settings.value(&settings::VERBS_REGISTRATION_CACHE),
            relaxed_ordering: settings.value(&settings::VERBS_RELAXED_ORDERING),
            costs: None,
            has_fallback: settings
                .get(&settings::TRANSPORTS)
                .is_none_or(|it| it.contains(&Kind::Tcp)),
            local_rank: 0,
            local_ranks: 1,
            timeout: verbs_timeout
                .or(peer_timeout.map(|it| it.min(DEFAULT_TIMEOUT)))
                .unwrap_or(DEFAULT_TIMEOUT),
            tolerated_silence: peer_timeout.filter(|_| verbs_timeout.is_none()).unwrap_or_default(),
            receive_memory: settings.value(&settings::VERBS_RECEIVE_MEMORY),
            locked_memory: getrlimit(Resource::Memlock).current.filter(|_| !exempt),
            cpus: (0..CpuSet::MAX_CPU).filter(|cpu| bound.is_set(*cpu)).collect(),
        }
    }

    /// How often a quiet connection is probed.
    pub(crate) fn probe_interval(&self) -> Duration {
        self.timeout / 16
    }

    /// How long a datagram may go unacknowledged. The five probe intervals before a quiet peer is
    /// sent one still fit in `timeout`.
    pub(crate) fn silence_timeout(&self) -> Duration {
        (self.timeout * 5 / 8).max(self.tolerated_silence)
    }

    /// The exponent of the acknowledgement timeout, in units of 4,096 ns.
    ///
    /// It is at most a sixteenth of `timeout`: adapters may double it, and seven attempts and two
    /// probe intervals still fit. But the last attempt never comes before `tolerated_silence` ends.
    pub fn ack_timeout(&self) -> u8 {
        let most = (self.timeout.as_nanos() / 16 / 4096).max(2).ilog2();
        let least =
            self.tolerated_silence.as_nanos().div_ceil(6 * 4096).next_power_of_two().ilog2();
        most.max(least).min(31) as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peer_timeout_is_outlasted_unless_verbs_has_its_own() {
        let options = |vars: &[(&str, &str)]| {
            Options::new(&Settings::from_vars(vars.iter().copied()).unwrap())
        };
        for seconds in [5, 22, 300, 900] {
            let set = options(&[("TWILL_PEER_TIMEOUT", &seconds.to_string())]);
            let last_attempt = 6 * Duration::from_nanos(4096 << set.ack_timeout());
            assert!((seconds..2 * seconds).contains(&last_attempt.as_secs()), "{last_attempt:?}");
            assert_eq!(set.silence_timeout().as_secs(), seconds);
        }
        let own = ("TWILL_VERBS_TIMEOUT", "5");
        assert_eq!(options(&[own, ("TWILL_PEER_TIMEOUT", "300")]), options(&[own]));
    }
}
