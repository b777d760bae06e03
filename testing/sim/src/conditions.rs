//! How the simulated cluster behaves. Times are in nanoseconds.

use fastrand::Rng;
use twill_transport::{Atomics, Header, Kind, Limits};

/// The behaviour of the network and the processes in one run.
#[derive(Clone, Debug)]
pub struct Conditions {
    /// The transport between processes of one node.
    pub within_nodes: Fabric,
    /// The transport between nodes.
    pub between_nodes: Fabric,
    /// The kind that the transport between nodes reports. It does not affect its capabilities.
    pub kind_between_nodes: Kind,
    /// The atomics of the transport between nodes. With [`Atomics::Adapter`], one overwrites what
    /// a CPU stores in its word while it is in flight.
    pub atomics_between_nodes: Atomics,
    /// The chance that a process cannot share memory with another on its node.
    pub isolation: f32,
    /// The longest pause between two rounds of progress.
    pub pace: u64,
    /// The chance that a process stalls before a round of progress.
    pub stalls: f32,
    /// The longest stall.
    pub longest_stall: u64,
    /// The longest that the launcher takes to start a process or answer it.
    pub launcher_delay: u64,
    /// Credit per peer: `TWILL_UNEXPECTED_BUDGET` divided by the number of ranks, or `None` for the
    /// default.
    pub credit: Option<u64>,
    /// Corrupts messages in flight. Seeds never turn it on.
    pub corruption: Option<Corruption>,
    /// The chance that a transport cannot open a further VCI.
    pub vci_failures: f32,
    /// The chance that a poll of the first VCI delivers nothing yet, so that the others overtake it.
    pub first_vci_lag: f32,
    /// A second transport between nodes, of the kind TCP, which only carries messages.
    pub fallback: Option<Fabric>,
    /// Makes the first transport between nodes fall silent.
    pub outages: Option<Outages>,
    /// The chance that the first transport between nodes finds no route when it connects.
    pub no_route: f32,
}

/// How the first transport between nodes falls silent for a pair of processes: in one direction or
/// both, and from the start or later. It can then hand the peer off.
#[derive(Clone, Copy, Debug)]
pub struct Outages {
    /// The chance that it does for a pair.
    pub chance: f32,
    /// The longest that it works after the pair's first message.
    pub latest: u64,
    /// The longest that it takes to report a peer as unreachable.
    pub timeout: u64,
}

/// Message corruption. With it, an access to unregistered memory fails as it does on an adapter.
#[derive(Clone, Copy, Debug)]
pub struct Corruption {
    /// The chance that a message is corrupted.
    pub chance: f32,
    /// Changes its header or its payload.
    pub corrupt: fn(&mut Rng, &mut Header, &mut Vec<u8>),
}

/// The behaviour of one virtual transport.
#[derive(Clone, Debug)]
pub struct Fabric {
    /// The sizes at which the engine changes protocol.
    pub limits: Limits,
    /// The least time that a message takes.
    pub latency: u64,
    /// The most that a link, and then each message on it, adds to that.
    pub jitter: u64,
    /// The longest that a link takes to come up.
    pub connecting: u64,
    /// The number of undelivered messages that fill a link.
    pub queue: usize,
    /// The most messages that one poll delivers.
    pub batch: usize,
    /// The chance that a link buffers a message until it is advanced.
    pub buffering: f32,
    /// The chance that remote memory access is refused, at each point where it may be.
    pub refusals: f32,
}

impl Conditions {
    /// Equal delays, deep queues and no faults. Ranks run in lockstep, so counts of rounds are
    /// exact.
    pub fn ideal() -> Self {
        Self {
            within_nodes: Fabric::ideal(),
            between_nodes: Fabric::ideal(),
            kind_between_nodes: Kind::Verbs,
            atomics_between_nodes: Atomics::Adapter,
            isolation: 0.0,
            pace: 0,
            stalls: 0.0,
            longest_stall: 0,
            launcher_delay: 0,
            credit: None,
            corruption: None,
            vci_failures: 0.0,
            first_vci_lag: 0.0,
            fallback: None,
            outages: None,
            no_route: 0.0,
        }
    }

    pub(crate) fn random(rng: &mut Rng) -> Self {
        Self {
            within_nodes: Fabric::random(rng, 100),
            between_nodes: Fabric::random(rng, 1000),
            isolation: pick(rng, [0.0, 0.0, 0.0, 0.3]),
            pace: pick(rng, [0, 100, 3000]),
            stalls: pick(rng, [0.0, 0.01, 0.1]),
            longest_stall: pick(rng, [20_000, 2_000_000]),
            launcher_delay: pick(rng, [0, 1000, 100_000]),
            credit: pick(rng, [None, None, Some(0), Some(600), Some(5000)]),
            ..Self::ideal()
        }
    }

    pub(crate) fn add_outages(&mut self, rng: &mut Rng) {
        // A link after a handoff must carry a receipt, and whatever the one before it took.
        let least = self.between_nodes.limits.max_payload.max(250);
        let mut fallback = Fabric::random(rng, 1000);
        for Fabric { limits, .. } in [&mut fallback, &mut self.within_nodes] {
            limits.max_payload = limits.max_payload.max(least);
        }
        self.fallback = Some(fallback);
        self.outages = Some(Outages {
            chance: pick(rng, [0.5, 1.0]),
            latest: pick(rng, [10_000, 100_000, 1_000_000, 10_000_000]),
            timeout: pick(rng, [0, 10_000, 1_000_000]),
        });
        self.no_route = pick(rng, [0.0, 0.0, 0.2]);
    }
}

impl Fabric {
    fn ideal() -> Self {
        Self {
            limits: Limits { max_payload: 64 << 10, eager: 8 << 10, min_get: 8 << 10 },
            latency: 1000,
            jitter: 0,
            connecting: 0,
            queue: usize::MAX,
            batch: usize::MAX,
            buffering: 0.0,
            refusals: 0.0,
        }
    }

    fn random(rng: &mut Rng, latency: u64) -> Self {
        let max_payload = pick(rng, [64, 250, 4096, 64 << 10]);
        let eager = pick(rng, [0, 32, 200, 8 << 10, 8 << 10]).min(max_payload);
        Self {
            limits: Limits { max_payload, eager, min_get: pick(rng, [0, 1000, usize::MAX]) },
            latency,
            jitter: latency * pick(rng, [0, 2, 100]),
            connecting: latency * pick(rng, [0, 50]),
            queue: pick(rng, [1, 2, 8, 1000]),
            batch: pick(rng, [1, 4, 64]),
            buffering: pick(rng, [0.0, 0.0, 0.3, 1.0]),
            refusals: pick(rng, [0.0, 0.0, 0.2, 1.0]),
        }
    }
}

pub(crate) fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
