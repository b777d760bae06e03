//! The calls of each rank over time, in the Chrome trace format that Perfetto opens.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The events of a whole job, which a browser still opens quickly.
const MOST_EVENTS: usize = 400_000;

/// One call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Event {
    pub(crate) name: String,
    pub(crate) rank: u32,
    pub(crate) thread: u32,
    /// In nanoseconds since 1970, by its host's clock.
    pub(crate) began: u64,
    pub(crate) seconds: f64,
    pub(crate) waiting: f64,
    pub(crate) bytes: Option<u64>,
}

/// How many calls each thread in a world of `size` keeps.
pub fn most_events(size: u32) -> usize {
    (MOST_EVENTS / size.max(1) as usize).clamp(16, 100_000)
}

#[derive(Serialize)]
#[serde(untagged)]
enum Record<'a> {
    Process { ph: &'a str, name: &'a str, pid: u32, args: Name },
    Call { ph: &'a str, name: &'a str, pid: u32, tid: u32, ts: f64, dur: f64, args: Details },
}

#[derive(Serialize)]
struct Name {
    name: String,
}

#[derive(Serialize)]
struct Details {
    waiting_us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u64>,
}

pub(crate) fn to_json(events: &[Event]) -> String {
    let start = events.iter().map(|it| it.began).min().unwrap_or(0);
    let ranks: BTreeSet<_> = events.iter().map(|it| it.rank).collect();
    // Perfetto keeps the ids 0 for the kernel, and wants a thread's id to be unique.
    let names = ranks.iter().map(|rank| {
        let args = Name { name: format!("rank {rank}") };
        Record::Process { ph: "M", name: "process_name", pid: rank + 1, args }
    });
    let threads = events.iter().map(|it| it.thread + 1).max().unwrap_or(1);
    let microseconds = |seconds: f64| (seconds * 1e9).floor() / 1e3;
    let calls = events.iter().map(|it| Record::Call {
        ph: "X",
        name: &it.name,
        pid: it.rank + 1,
        tid: it.rank * threads + it.thread + 1,
        ts: (it.began - start) as f64 / 1e3,
        dur: microseconds(it.seconds),
        args: Details { waiting_us: microseconds(it.waiting), bytes: it.bytes },
    });
    crate::json(&BTreeMap::from([("traceEvents", names.chain(calls).collect::<Vec<_>>())]))
}
