//! A VCI's connections, from their being wanted until both sides have closed them.

use std::{
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, SeqCst},
    },
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;
use twill_transport::{ProcessName, log::warn_once_a_node};

use super::Command;
use crate::{
    connection::{Connection, Failure, SendQueue, Sender},
    receive::{Event, RailQueues},
    resources::Resources,
    select::MAX_PORTS,
    stream::{Local, Node, Paths, Status},
    wire::{Control, FrameType},
};

/// The probe intervals after which an unused connection is given back, and after which it is when the
/// pool is empty.
const IDLE_TICKS: u64 = 8;
const IDLE_TICKS_WHEN_SCARCE: u64 = 1;
/// The failures in a row after which a peer is given up, although its datagrams arrive.
const MOST_FAILURES: u32 = 4;
/// The probe intervals that a connection must last to end such a series.
const TICKS_TO_TRUST: u64 = 16;
/// How soon to try again what needs a link's lock, or waits for this node's adapter.
const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

pub struct Connections {
    pub(super) resources: Arc<Resources>,
    pub(super) entries: FxHashMap<ProcessName, Entry>,
    /// The peers that a link wants a connection to, each with the end of the wait for its paths' answers.
    pub(super) wanted: Vec<(ProcessName, Option<Instant>)>,
    pub(super) rails: [Option<RailQueues>; MAX_PORTS],
    pub(super) last_id: u64,
    pub(super) is_shutting_down: bool,
    failures: FxHashMap<ProcessName, PathFailure>,
    /// When [`Self::advance`] has something to try again, and the pause before that.
    retry: Option<(Instant, Duration)>,
}

pub struct Entry {
    pub id: u64,
    pub stage: Stage,
    /// The path and the number of each of its queue pairs.
    pub paths: Paths,
    pub numbers: Vec<u32>,
    /// This side asked for it, and got all the lanes that it asked for. It may ask for a better one.
    pub may_upgrade: bool,
    /// [`Sender::uses`] at the last tick, and the ticks for which that has not changed.
    uses: u64,
    idle_ticks: u64,
    /// The ticks since it was made, and their number when it was last offered back.
    age: u64,
    offered_at: u64,
    /// Set once this side is to close, with whether it gives up on what is in flight.
    closing: Option<bool>,
    /// A failure that has yet to be passed to the sender, with its lane and whether the path is at fault.
    failure: Option<(usize, bool, String)>,
    is_recalled: bool,
    /// The peer has closed its side, or never will.
    has_peer_closed: bool,
    /// This side found its path dead.
    has_failed: bool,
}

pub enum Stage {
    Requested(Vec<SendQueue>),
    /// It receives. It sends once the requester is ready.
    Accepted(Arc<Connection>),
    Open(Arc<Connection>),
    /// This side has closed, and the peer may still use the queue pairs, unless this side aborted.
    Closed(Vec<SendQueue>, bool),
}

struct PathFailure {
    reason: String,
    rail: usize,
    count: u32,
    at: Instant,
}

impl Entry {
    pub fn new(
        id: u64,
        queues: Vec<SendQueue>,
        stage: impl FnOnce(Vec<SendQueue>) -> Stage,
    ) -> Self {
        Self {
            id,
            paths: queues.iter().map(|queue| queue.path).collect(),
            numbers: queues.iter().map(|queue| queue.pair.number()).collect(),
            stage: stage(queues),
            uses: 0,
            idle_ticks: 0,
            age: 0,
            offered_at: 0,
            closing: None,
            failure: None,
            is_recalled: false,
            has_peer_closed: false,
            has_failed: false,
            may_upgrade: false,
        }
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    pub fn close(&mut self, aborts: bool) {
        self.closing = Some(aborts || self.closing == Some(true));
    }

    fn fail(&mut self, lane: usize, is_path: bool, cause: &str) {
        self.failure.get_or_insert((lane, is_path, cause.into()));
        self.close(true);
    }

    /// Runs `work` if the connection has been made, and no link is using it.
    fn try_with<R>(
        &self,
        resources: &Resources,
        work: impl FnOnce(&mut Sender, &Connection) -> R,
    ) -> Option<R> {
        let (Stage::Accepted(connection) | Stage::Open(connection)) = &self.stage else {
            return None;
        };
        connection.sender.try_with(|sender| work(sender, connection), || resources.wake.notify())
    }

    /// Runs `then` under the link's lock if it has not been used for `ticks`, and may be given back.
    fn if_idle(&self, resources: &Resources, ticks: u64, then: fn(&mut Sender)) -> bool {
        let check = |sender: &mut Sender, _: &_| {
            ((ticks == 0 || sender.uses() == self.uses) && !sender.has_atomics)
                .then(|| then(sender))
        };
        self.closing.is_none()
            && self.idle_ticks >= ticks
            && self.try_with(resources, check).flatten().is_some()
    }

    /// Asks the peer to close it if neither side has used it for `ticks`. Only the peer knows its own use,
    /// and one that is stopped keeps its connection. Returns whether it asked.
    fn offer(&mut self, resources: &Resources, peer: ProcessName, ticks: u64) -> bool {
        let offers = self.idle_ticks >= ticks
            && !resources.datagrams.lock().streams.is_awaited(peer)
            && self.if_idle(resources, ticks, |sender| sender.is_offered = true);
        if offers {
            self.offered_at = self.age;
            resources.datagrams.lock().send_control(
                peer,
                FrameType::Idle.about(self.id, ticks),
                &[],
            );
        }
        offers
    }
}

impl Connections {
    pub fn new(resources: Arc<Resources>) -> Self {
        let last_id = resources.datagrams.lock().streams.address().instance;
        let (entries, wanted, rails, failures) = Default::default();
        Self {
            resources,
            entries,
            wanted,
            rails,
            last_id,
            is_shutting_down: false,
            failures,
            retry: None,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.wanted.iter().filter_map(|it| it.1).chain(self.retry.map(|it| it.0)).min()
    }

    /// Why the last connection with `peer` failed, if the peer has not answered since.
    pub fn last_failure(&self, peer: ProcessName) -> Option<&str> {
        self.failures.get(&peer).filter(|_| self.entries.contains_key(&peer)).map(|it| &*it.reason)
    }

    pub fn shut_down(&mut self, aborts: bool) {
        self.is_shutting_down = true;
        self.wanted.clear();
        self.entries.values_mut().for_each(|entry| entry.close(aborts));
        self.retry.get_or_insert((Instant::now(), FIRST_PAUSE));
    }

    /// Whether this side has closed each. The last frame then follows all their messages.
    pub fn have_all_closed(&self) -> bool {
        self.entries
            .values()
            .all(|entry| matches!(entry.stage, Stage::Closed(..) | Stage::Requested(_)))
    }

    fn entry(&mut self, peer: ProcessName, id: u64) -> Option<&mut Entry> {
        self.entries.get_mut(&peer).filter(|entry| entry.id == id)
    }

    pub fn execute(&mut self, command: Command) {
        match command {
            Command::Connect(peer) => self.wanted.push((peer, None)),
            Command::Frame(peer, control, payload) => self.handle_frame(peer, control, &payload),
            Command::Close(peer, id) => _ = self.entry(peer, id).map(|entry| entry.close(true)),
            Command::Fail(peer, id, cause) => {
                _ = self.entry(peer, id).map(|entry| entry.fail(0, false, &cause))
            }
            Command::Drop(peer) => {
                self.wanted.retain(|it| it.0 != peer);
                if let Some(entry) = self.entries.get_mut(&peer) {
                    entry.close(true);
                    entry.has_peer_closed = true;
                }
            }
            Command::Forget(peer) => {
                self.failures.remove(&peer);
                self.entries.entry(peer).and_modify(|entry| entry.close(false));
            }
            _ => {}
        }
        self.retry = Some((Instant::now(), FIRST_PAUSE));
    }

    fn handle_frame(&mut self, peer: ProcessName, control: Control, payload: &[u8]) {
        if control.kind == FrameType::Connect {
            return self.accept(peer, control.connection, payload);
        }
        let resources = &*self.resources;
        let Some(entry) =
            self.entries.get_mut(&peer).filter(|entry| entry.id == control.connection)
        else {
            return;
        };
        match control.kind {
            FrameType::Accept | FrameType::Reject => self.finish_request(peer, control, payload),
            FrameType::Ready => self.publish(peer),
            // It came right behind the word that the connection is ready.
            FrameType::Grant => {
                if let Stage::Open(connection) = &entry.stage {
                    connection.granted.fetch_max(control.value, Relaxed);
                }
            }
            FrameType::Recall => entry.is_recalled = true,
            FrameType::Idle if entry.if_idle(resources, control.value, Sender::drain) => {
                entry.close(false)
            }
            FrameType::Close | FrameType::Abort | FrameType::Fatal => {
                entry.close(control.kind != FrameType::Close);
                entry.has_peer_closed = true;
                // The peer does not say which path failed. Those that work will answer again.
                if let (FrameType::Abort, Some((node, _))) =
                    (control.kind, resources.datagrams.lock().streams.node(peer))
                {
                    entry.paths.iter().skip(1).for_each(|path| node.doubt(*path));
                }
                if control.kind == FrameType::Fatal {
                    entry.fail(0, false, "the peer has found a fault on the connection");
                }
            }
            _ => {}
        }
    }

    pub fn fail_queue_pair(&mut self, rail: usize, number: u32, cause: &str) {
        for entry in self.entries.values_mut() {
            let mut lanes = entry.paths.iter().zip(&entry.numbers);
            if let Some(lane) = lanes.position(|(path, it)| (path.here(), *it) == (rail, number)) {
                entry.fail(lane, false, cause);
            }
        }
        self.retry = Some((Instant::now(), FIRST_PAUSE));
    }

    /// Gives up the connections that use `rail`, and their peers too unless there is another.
    pub fn leave_rail(&mut self, rail: usize, cause: &str, has_another: bool) {
        for entry in self.entries.values_mut() {
            if let Some(lane) = entry.paths.iter().position(|path| path.here() == rail) {
                entry.fail(lane, has_another, cause);
            }
        }
        self.retry = Some((Instant::now(), FIRST_PAUSE));
    }

    /// Probes the connections, offers idle ones back, and replaces those for which better paths have answered.
    pub fn tick(&mut self) {
        let resources = &*self.resources;
        for (&peer, entry) in &mut self.entries {
            let mut datagrams = resources.datagrams.lock();
            let (is_known, is_awaited) =
                (datagrams.streams.peer(peer).is_some(), datagrams.streams.is_awaited(peer));
            drop(datagrams);
            if !is_known {
                entry.close(true);
                entry.has_peer_closed = true;
            }
            let (Stage::Open(connection), None) = (&entry.stage, entry.closing) else { continue };
            entry.age += 1;
            let is_declined = !is_awaited && entry.age > entry.offered_at + 1;
            let uses = entry.try_with(resources, |sender, _| {
                sender.is_offered &= !is_declined;
                sender.poll_completions(resources);
                sender.probe(resources);
                sender.uses()
            });
            connection.is_probe_due.store(uses.is_none(), Relaxed);
            entry.idle_ticks = if uses == Some(entry.uses) { entry.idle_ticks + 1 } else { 0 };
            entry.uses = uses.unwrap_or(entry.uses);
            if entry.age == TICKS_TO_TRUST {
                self.failures.remove(&peer);
            }
            let mut datagrams = resources.datagrams.lock();
            let now = datagrams.now();
            datagrams.streams.probe_lanes(peer, false, now);
            let is_outdone = |(node, local): (&mut Node, &Local)| {
                node.total_rate(local, &node.lanes(local)) > node.total_rate(local, &entry.paths)
            };
            let upgrades = entry.may_upgrade
                && entry.idle_ticks == 0
                && datagrams.streams.node(peer).is_some_and(is_outdone);
            drop(datagrams);
            // While one side only receives, it asks seldom.
            if upgrades || entry.idle_ticks.is_multiple_of(IDLE_TICKS) {
                entry.offer(resources, peer, if upgrades { 0 } else { IDLE_TICKS });
            }
        }
        self.failures
            .retain(|_, failure| failure.at.elapsed() < 4 * self.resources.options.timeout);
        self.retry = Some((Instant::now(), FIRST_PAUSE));
    }

    /// Makes room in the pool for a later request.
    pub(super) fn relieve(&mut self) {
        let mut entries: Vec<_> = self.entries.iter_mut().collect();
        // Those that are busy the other way must not always be the ones asked.
        fastrand::shuffle(&mut entries);
        let offers = entries
            .into_iter()
            .map(|(peer, entry)| entry.offer(&self.resources, *peer, IDLE_TICKS_WHEN_SCARCE));
        offers.filter(|offered| *offered).nth(3);
    }

    /// Does what is due. Returns whether the engine may have something new to do.
    pub fn advance(&mut self, now: Instant) -> bool {
        let mut is_news = false;
        if let Some((_, pause)) = self.retry.take_if(|it| now >= it.0) {
            let is_pending = |entry: &Entry| entry.closing.is_some() || entry.is_recalled;
            let pending: Vec<_> =
                self.entries.iter().filter(|it| is_pending(it.1)).map(|it| *it.0).collect();
            is_news = !pending.is_empty();
            let must_retry = pending.into_iter().fold(false, |any, peer| any | !self.settle(peer));
            let (has_reclaimed, lacks_buffers) = self.reclaim_buffers();
            is_news |= has_reclaimed;
            self.retry =
                (must_retry || lacks_buffers).then(|| (now + pause, LONGEST_PAUSE.min(2 * pause)));
        }
        is_news | self.request_wanted(now)
    }

    /// Returns recalled credit, and closes and removes the entry of `peer` as far as it can. Returns
    /// false if that has to be tried again.
    pub(super) fn settle(&mut self, peer: ProcessName) -> bool {
        let resources = self.resources.clone();
        let Some(entry) = self.entries.get_mut(&peer) else { return true };
        let Some(aborts) = entry.closing else {
            entry.is_recalled = entry
                .try_with(&resources, |sender, it| sender.return_credits(it, &resources))
                .is_none()
                && matches!(entry.stage, Stage::Open(_));
            return !entry.is_recalled;
        };
        if let Stage::Accepted(_) | Stage::Open(_) = entry.stage {
            let closed = entry.try_with(&resources, |sender, _| {
                entry.failure.iter().for_each(|(lane, is_path, cause)| {
                    sender.fail(&resources, *lane, *is_path, cause)
                });
                sender.close(&resources, aborts).map(|closed| (closed, sender.failure.take()))
            });
            let Some(((queues, kind), failure)) = closed.flatten() else { return false };
            tracing::debug!(%peer, ?kind, "connection closed");
            entry.stage = Stage::Closed(queues, kind != FrameType::Close);
            if let Some(Failure { reason, path: Some(path) }) =
                failure.filter(|_| !entry.has_peer_closed)
            {
                // One that this side gave up for its port's sake says nothing of the peer.
                let count = self.failures.get(&peer).map_or(0, |it| it.count)
                    + u32::from(entry.failure.is_none());
                if count >= MOST_FAILURES {
                    resources.datagrams.lock().end(peer, Status::Failed, reason.clone());
                }
                self.failures.insert(
                    peer,
                    PathFailure { reason, rail: path.here(), count, at: Instant::now() },
                );
                entry.has_failed = true;
            }
        }
        if let Stage::Closed(queues, was_aborted @ false) = &mut entry.stage
            && entry.closing == Some(true)
        {
            queues.iter_mut().for_each(|queue| queue.abort(&mut Vec::new()));
            *was_aborted = true;
        }
        if entry.has_peer_closed
            && let Some(Entry { id, stage, has_failed, .. }) = self.entries.remove(&peer)
        {
            let (queues, was_aborted) = match stage {
                Stage::Closed(queues, was_aborted) => (queues, was_aborted),
                Stage::Requested(queues) => (queues, false),
                _ => unreachable!("it was closed above"),
            };
            let mut datagrams = resources.datagrams.lock();
            datagrams.push(Event::Ended { peer, id, queues, was_aborted });
            if let Some(failure) = self
                .failures
                .get(&peer)
                .filter(|_| has_failed && datagrams.streams.status(peer).is_alive())
            {
                let warning = format_args!(
                    "a connection with {peer} failed {}; its traffic goes on",
                    failure.reason
                );
                warn_once_a_node(
                    resources.identity.name.world(),
                    &resources.rails[failure.rail].name,
                    warning,
                );
            }
        }
        true
    }

    /// Reclaims send buffers for links that have none. Returns whether any pool has some again, and
    /// whether any still has none.
    fn reclaim_buffers(&self) -> (bool, bool) {
        let pools = self.rails.iter().flatten().map(|rail| &rail.send_buffers);
        let awaited: Vec<_> = pools.filter(|pool| pool.is_awaited.load(SeqCst)).collect();
        for entry in self.entries.values().filter(|_| !awaited.is_empty()) {
            entry.try_with(&self.resources, |sender, _| sender.poll_completions(&self.resources));
        }
        let refilled = awaited
            .iter()
            .filter(|pool| !pool.is_empty())
            .map(|pool| pool.is_awaited.store(false, SeqCst))
            .count();
        (refilled > 0, refilled < awaited.len())
    }
}
