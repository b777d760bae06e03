//! One peer that sends to this process.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use twill_transport::ProcessName;

use super::queue::Mark;
use crate::{device::QueuePair, node::Node, wire::PortAddress};

/// The far end of a peer's link.
pub struct Caller {
    pub peer: ProcessName,
    pub received: u64,
    /// One for each rail. The first takes the messages, and its number names the caller.
    pub(super) pairs: Vec<QueuePair>,
    pub(super) port: PortAddress,
    pub(super) link: u64,
    /// It holds `granted - received - returned` credits, some perhaps as messages on their way.
    pub(super) granted: u64,
    pub(super) returned: u64,
    pub(super) last_grant: i64,
    pub(super) asking: bool,
    pub(super) replies: u32,
    /// `received` at the last round of probes, and `received + granted` at the last of recalls.
    pub(super) at_probe: u64,
    pub(super) at_recall: u64,
    /// Its failure is no news to the engine.
    pub(super) forgotten: bool,
    pub(super) state: State,
}

#[derive(Clone, Copy)]
pub enum State {
    Open,
    /// It has sent this many messages, and sends no more.
    Closed(u64),
    /// Its queue pair may be flushing a receive, which would be lost if it were destroyed now.
    Failed(Instant),
    /// It has finished flushing by this mark.
    Flushed(Mark),
}

impl Caller {
    /// The depth of its send queue.
    pub const REPLIES: u32 = 4;

    /// Takes a first grant from `node`, unless receives are scarce.
    pub fn new(
        node: &Node,
        peer: ProcessName,
        link: u64,
        port: PortAddress,
        pairs: Vec<QueuePair>,
    ) -> Self {
        let reserve = i64::from(node.sizes.receive_buffers / 4);
        let grant =
            lend(node, |unlent| if unlent > reserve { (unlent / 64 + 1).min(16) } else { 0 });
        Self {
            peer,
            received: 0,
            pairs,
            port,
            link,
            granted: grant as u64,
            returned: 0,
            last_grant: grant,
            asking: false,
            replies: 0,
            at_probe: 0,
            at_recall: u64::MAX,
            forgotten: false,
            state: State::Open,
        }
    }

    pub fn held(&self) -> i64 {
        self.granted as i64 - self.received as i64 - self.returned as i64
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Closed(total) if self.received >= total)
    }
}

/// Takes as many unlent receives as `amount` says, given how many there are.
pub fn lend(node: &Node, amount: impl Fn(i64) -> i64) -> i64 {
    let amount = |unlent: i64| amount(unlent).min(unlent).max(0);
    let before = node.unlent.fetch_update(Relaxed, Relaxed, |unlent| Some(unlent - amount(unlent)));
    before.map_or(0, amount)
}
