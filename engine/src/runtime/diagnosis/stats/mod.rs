//! What `TWILL_STATS` counts, and the table that a world's rank 0 prints when it finalizes.

mod meter;

use std::{
    fmt::Write,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use serde::{Deserialize, Serialize};
use twill_transport::{Kind, Link};

use crate::{
    collective::{self, Algorithm},
    post::{Subject, Tree},
    runtime::Engine,
};

#[derive(Clone, Copy)]
enum Protocol {
    Eager,
    Synchronous,
    Pushed,
    Rendezvous,
    OneSided,
    Control,
    Get,
    Put,
    Atomic,
}

/// By [`Protocol`].
const PROTOCOLS: [&str; 9] = [
    "eager",
    "synchronous",
    "pushed",
    "rendezvous",
    "one-sided",
    "control",
    "remote get",
    "remote put",
    "remote atomic",
];

/// A kind of queue whose greatest length is kept.
#[derive(Clone, Copy)]
pub(crate) enum Queue {
    Posted,
    Unexpected,
    Pending,
    Backlog,
    OpenSends,
}

/// By [`Queue`].
const QUEUES: [&str; 5] = [
    "posted receives",
    "unexpected messages",
    "pending messages",
    "backlog to a peer",
    "open sends to a peer",
];

/// One process's counts.
#[derive(Default)]
pub(crate) struct Stats {
    /// Messages and bytes.
    traffic: [[[AtomicU64; 2]; PROTOCOLS.len()]; Kind::ALL.len()],
    longest: [AtomicU64; QUEUES.len()],
    runs: [[AtomicU64; Algorithm::ALL.len()]; collective::Kind::ALL.len()],
}

/// The same as plain numbers, in the order of the arrays.
#[derive(Serialize, Deserialize)]
struct Tally {
    traffic: Vec<u64>,
    longest: Vec<u64>,
    runs: Vec<u64>,
}

impl Stats {
    /// `link`, counting.
    pub(crate) fn meter(self: &Arc<Self>, kind: Kind, link: Box<dyn Link>) -> Box<dyn Link> {
        Box::new(meter::Meter { link, kind, stats: Arc::clone(self) })
    }

    fn count(&self, kind: Kind, protocol: Protocol, len: usize) {
        let [messages, bytes] = &self.traffic[kind as usize][protocol as usize];
        messages.fetch_add(1, Relaxed);
        bytes.fetch_add(len as u64, Relaxed);
    }

    #[cold]
    pub(crate) fn note_length(&self, queue: Queue, len: usize) {
        self.longest[queue as usize].fetch_max(len as u64, Relaxed);
    }

    #[cold]
    pub(crate) fn note_run(&self, kind: collective::Kind, algorithm: Algorithm) {
        self.runs[kind as usize][algorithm as usize].fetch_add(1, Relaxed);
    }

    fn tally(&self) -> Tally {
        let read = |counts: &[AtomicU64]| counts.iter().map(|it| it.load(Relaxed)).collect();
        Tally {
            traffic: read(self.traffic.as_flattened().as_flattened()),
            longest: read(&self.longest),
            runs: read(self.runs.as_flattened()),
        }
    }
}

impl Engine {
    /// Notes the length of a queue, if statistics are kept.
    #[inline(always)]
    pub(crate) fn note_length(&self, queue: Queue, len: impl FnOnce() -> usize) {
        if let Some(stats) = &self.diagnosis.stats {
            stats.note_length(queue, len());
        }
    }

    /// Every rank of the world calls it.
    pub(super) async fn report_stats(&self) {
        let Some(stats) = &self.diagnosis.stats else { return };
        let subject = Subject::Groups { tag: "statistics".into(), groups: Vec::new() };
        let tree = Tree { engine: self, group: &self.world_group(), leader: 0, subject };
        let all = tree.gather(Ok(vec![stats.tally()])).await;
        match &all {
            Some(Ok(all)) => eprint!("{}", table(all)),
            Some(Err(error)) => eprintln!("twill: no statistics: {error}"),
            None => {}
        }
        // A rank that was lost has been reported above.
        let _ = tree.broadcast(all.map(|_| Ok(()))).await;
    }
}

/// `all` is by rank.
fn table(all: &[Tally]) -> String {
    let column = |part: fn(&Tally) -> &Vec<u64>, at: usize| {
        all.iter().map(move |tally| part(tally).get(at).copied().unwrap_or(0))
    };
    let sum = |part, at| column(part, at).map(u128::from).sum::<u128>();
    let mut text = format!("twill: statistics of a world of {}\n", all.len());
    let mut row = |name: &str, cells: [&dyn std::fmt::Display; 2]| {
        let _ =
            writeln!(text, "{}", format!("{name:<32}{:>14}{:>20}", cells[0], cells[1]).trim_end());
    };

    row("sent, by transport and protocol", [&"messages", &"bytes"]);
    let pairs = Kind::ALL.iter().flat_map(|kind| PROTOCOLS.map(|it| format!("  {kind:<7}{it}")));
    for (at, name) in pairs.enumerate() {
        if let [messages @ (1..), bytes] = [0, 1].map(|part| sum(|it| &it.traffic, 2 * at + part)) {
            row(&name, [&messages, &bytes]);
        }
    }
    row("longest queue", [&"entries", &"at rank"]);
    for (at, name) in QUEUES.iter().enumerate() {
        let lengths = column(|it| &it.longest, at).enumerate();
        match lengths.rev().max_by_key(|(_, len)| *len) {
            Some((rank, len @ 1..)) => row(&format!("  {name}"), [&len, &rank]),
            _ => row(&format!("  {name}"), [&0, &""]),
        }
    }
    row("collective and algorithm", [&"runs", &""]);
    let name = |kind| Algorithm::ALL.iter().map(move |it| format!("  {kind:<16}{it}"));
    for (at, name) in collective::Kind::ALL.iter().flat_map(name).enumerate() {
        if let runs @ 1.. = sum(|it| &it.runs, at) {
            row(&name, [&runs, &""]);
        }
    }
    text
}
