//! The performance variables. Those of the queues have the names that tools know from MPICH.

use std::{sync::LazyLock, time::Duration};

use twill::raw::{Counter, MatchQueue, MatchQueues};

use super::categories::Category;
use crate::{abi::ABI, process};

#[derive(Clone, Copy)]
pub(super) enum Source {
    Length(MatchQueue),
    PerRank(MatchQueue),
    UnexpectedBytes,
    Counter(Counter),
}

pub(super) struct Variable {
    pub(super) name: String,
    pub(super) meaning: String,
    pub(super) source: Source,
}

pub(super) static VARIABLES: LazyLock<Vec<Variable>> = LazyLock::new(|| {
    use MatchQueue::{Posted, Unexpected};
    let queues = [
        ("posted_recvq_length", "Receives that wait for a message.", Source::Length(Posted)),
        (
            "unexpected_recvq_length",
            "Messages that wait for a receive.",
            Source::Length(Unexpected),
        ),
        (
            "posted_recvq_length_by_source",
            "Posted receives, for each source.",
            Source::PerRank(Posted),
        ),
        (
            "unexpected_recvq_length_by_source",
            "Unexpected messages, for each source.",
            Source::PerRank(Unexpected),
        ),
        (
            "unexpected_recvq_buffer_size",
            "Bytes kept for unexpected messages.",
            Source::UnexpectedBytes,
        ),
    ];
    let queues = queues.into_iter().map(|(name, meaning, source)| Variable {
        name: name.into(),
        meaning: meaning.into(),
        source,
    });
    let counters = Counter::all().map(|it| Variable {
        name: it.name(),
        meaning: it.meaning(),
        source: Source::Counter(it),
    });
    queues.chain(counters).collect()
});

impl Variable {
    pub(super) fn category(&self) -> Category {
        if let Source::Counter(_) = self.source { Category::Counters } else { Category::Queues }
    }

    pub(super) fn class(&self) -> i32 {
        match self.source {
            Source::Counter(it) if it.is_high_water_mark() => ABI.T_PVAR_CLASS_HIGHWATERMARK,
            Source::Counter(it) if it.is_bytes() => ABI.T_PVAR_CLASS_AGGREGATE,
            Source::Counter(_) => ABI.T_PVAR_CLASS_COUNTER,
            _ => ABI.T_PVAR_CLASS_LEVEL,
        }
    }

    /// Whether it cannot be started, stopped or written.
    pub(super) fn is_continuous(&self) -> bool {
        !matches!(self.source, Source::Counter(it) if !it.is_high_water_mark())
    }

    /// Whether it is an `unsigned`, and no `unsigned long long`.
    pub(super) fn is_narrow(&self) -> bool {
        matches!(self.source, Source::Length(_))
    }

    /// Has it counted from now on.
    pub(super) fn prepare(&self) {
        if let Source::Counter(_) = self.source {
            process::start_counting();
        }
    }

    /// The engine's value of a counter.
    pub(super) fn count(&self) -> u64 {
        match (self.source, process::started_engine()) {
            (Source::Counter(counter), Some(engine)) => counter.read(engine),
            _ => 0,
        }
    }

    /// It fails if a queue stays in use for `patience`.
    pub(super) fn read(
        &self,
        queues: Option<&MatchQueues>,
        patience: Duration,
        values: &mut [u64],
    ) -> Option<()> {
        values[0] = match (self.source, process::started_engine()) {
            (Source::PerRank(queue), _) => return queues?.by_source(queue, patience, values),
            (Source::Length(queue), Some(engine)) => engine.queue_length(queue, patience)? as u64,
            (Source::UnexpectedBytes, Some(engine)) => engine.unexpected_bytes(patience)? as u64,
            _ => self.count(),
        };
        Some(())
    }
}
