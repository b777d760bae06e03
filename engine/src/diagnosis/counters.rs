//! The engine's counters by name, for the profile and for MPI_T.

use std::sync::atomic::Ordering::Relaxed;

use twill_transport::Kind;

use crate::{
    collective::{self, Algorithm, Resources},
    pt2pt::{Engine, PROTOCOLS, QUEUES},
};

/// Something that is counted from [`Engine::start_counting`] on.
#[derive(Clone, Copy)]
pub struct Counter(What);

#[derive(Clone, Copy)]
enum What {
    Traffic { kind: Kind, protocol: usize, is_bytes: bool },
    Longest(usize),
    Runs(collective::Kind, Algorithm),
    SendsWithoutCredit,
    RegistrationMisses,
}

impl Counter {
    /// Each of them.
    pub fn all() -> impl Iterator<Item = Self> {
        let traffic = Kind::ALL.into_iter().flat_map(|kind| {
            let both = move |protocol| {
                [false, true].map(|is_bytes| What::Traffic { kind, protocol, is_bytes })
            };
            (0..PROTOCOLS.len()).flat_map(both)
        });
        let runs = collective::Kind::ALL.iter().flat_map(|&kind| {
            Algorithm::ALL.iter().map(move |&algorithm| What::Runs(kind, algorithm))
        });
        let others = [What::SendsWithoutCredit, What::RegistrationMisses];
        traffic.chain((0..QUEUES.len()).map(What::Longest)).chain(others).chain(runs).map(Self)
    }

    /// Its name, in lower case with underscores.
    pub fn name(self) -> String {
        let name = match self.0 {
            What::Traffic { kind, protocol, is_bytes } => {
                format!(
                    "{kind} {} {}",
                    PROTOCOLS[protocol],
                    if is_bytes { "bytes" } else { "messages" }
                )
            }
            What::Longest(queue) => format!("most {}", QUEUES[queue]),
            What::Runs(kind, algorithm) => format!("{kind} {algorithm} runs"),
            What::SendsWithoutCredit => "sends without credit".into(),
            What::RegistrationMisses => "registration misses".into(),
        };
        name.replace([' ', '-'], "_")
    }

    /// One sentence.
    pub fn meaning(self) -> String {
        match self.0 {
            What::Traffic { kind, protocol, is_bytes } => {
                let what = if is_bytes { "Bytes" } else { "Messages" };
                format!("{what} sent by {kind} with the {} protocol.", PROTOCOLS[protocol])
            }
            What::Longest(queue) => format!("The most {} that one queue has held.", QUEUES[queue]),
            What::Runs(kind, algorithm) => format!("Runs of the algorithm {algorithm} for {kind}."),
            What::SendsWithoutCredit => "Short sends that had to wait for their receiver.".into(),
            What::RegistrationMisses => {
                "Registrations of a buffer that no cached one covered.".into()
            }
        }
    }

    /// Whether it is a greatest length, and no sum.
    pub fn is_high_water_mark(self) -> bool {
        matches!(self.0, What::Longest(_))
    }

    /// Whether it sums bytes, and counts no events.
    pub fn is_bytes(self) -> bool {
        matches!(self.0, What::Traffic { is_bytes: true, .. })
    }

    /// Its value. This takes no lock and allocates nothing, so a signal handler may call it.
    pub fn read(self, engine: &Engine) -> u64 {
        let Some(counters) = engine.protocols.counters.get() else { return 0 };
        match self.0 {
            What::Traffic { kind, protocol, is_bytes } => {
                counters.sent(kind, protocol)[usize::from(is_bytes)]
            }
            What::Longest(queue) => counters.longest[queue].load(Relaxed),
            What::Runs(kind, algorithm) => {
                engine.chapter::<Resources>().runs[kind as usize][algorithm as usize].load(Relaxed)
            }
            What::SendsWithoutCredit => counters.sends_without_credit.load(Relaxed),
            What::RegistrationMisses => twill_transport::REGISTRATION_MISSES.load(Relaxed),
        }
    }
}
