//! Making a connection: request, acceptance, and word that the requester is ready.
//!
//! The frames go in the peers' reliable streams, so nothing here retransmits. If both sides request at
//! once, the request of the lower process name stands.

use std::{
    io,
    time::{Duration, Instant},
};

use twill_transport::ProcessName;

use super::connections::{Connections, Entry, Stage};
use crate::{
    connection::{Connection, SendQueue, Sender},
    receive::{Event, Incoming, Queue},
    sizes,
    stream::{Flags, Path},
    wire::{Control, FrameType, Lane, PortAddress, read_list},
};

impl Connections {
    /// Requests the connections that are wanted, as their paths become known. Returns whether any has its answer.
    pub(super) fn request_wanted(&mut self, now: Instant) -> bool {
        let mut has_answer = false;
        for (peer, until) in std::mem::take(&mut self.wanted) {
            let resources = self.resources.clone();
            let mut datagrams = resources.datagrams.lock();
            if !datagrams
                .streams
                .peer(peer)
                .is_some_and(|it| it.status.is_alive() && it.flags.has(Flags::WANTS_CONNECTION))
            {
                continue;
            }
            if self.entries.contains_key(&peer) {
                self.wanted.push((peer, None));
                continue;
            }
            let Some((node, local)) = datagrams.streams.node(peer) else { continue };
            let lanes: Vec<_> =
                node.lanes(local).iter().map(|path| (*path, node.ports[path.there()])).collect();
            let (has_answered, has_best) =
                (node.has_working_path(local), node.has_best_lanes(local));
            // The kernel would block on a path that has not answered.
            if resources.queue_pairs.left() > 0
                && (!has_answered || !has_best && until.is_none_or(|until| now < until))
            {
                let (micros, pause) =
                    (datagrams.now(), Duration::from_micros(datagrams.streams.timeout()));
                if until.is_none_or(|until| now >= until) {
                    datagrams.streams.probe_lanes(peer, until.is_none(), micros);
                    // Unlike those probes, this is sent until it is answered or the peer is given up.
                    if !has_answered && !datagrams.streams.is_awaited(peer) {
                        datagrams.send_control(peer, FrameType::Probe.about(0, 0), &[]);
                    }
                }
                self.wanted
                    .push((peer, Some(until.filter(|until| now < *until).unwrap_or(now + pause))));
                continue;
            }
            drop(datagrams);
            if peer == resources.identity.name {
                self.connect_to_self();
                has_answer = true;
                continue;
            }
            let queues = self.make_queues(peer, &lanes);
            let mut datagrams = resources.datagrams.lock();
            if queues.is_empty() {
                datagrams.deny_connection(peer);
                has_answer = true;
                continue;
            }
            self.last_id = self.last_id.wrapping_add(1);
            let ends: Vec<_> = queues.iter().map(|queue| queue.lane(&resources)).collect();
            datagrams.send_control(
                peer,
                FrameType::Connect.about(self.last_id, 0),
                bytemuck::cast_slice(&ends),
            );
            let may_upgrade = queues.len() == lanes.len();
            self.entries
                .entry(peer)
                .or_insert(Entry::new(self.last_id, queues, Stage::Requested))
                .may_upgrade = may_upgrade;
        }
        has_answer
    }

    /// One queue pair is both ends.
    fn connect_to_self(&mut self) {
        let (me, port) = (self.resources.identity.name, self.resources.rails[0].address);
        let queues = self.make_queues(me, &[(Path::new(0, 0), port)]);
        let ends: Vec<_> = queues.iter().map(|queue| queue.lane(&self.resources)).collect();
        self.last_id = self.last_id.wrapping_add(1);
        let queues = self.connect(me, self.last_id, queues, &ends);
        if queues.is_empty() {
            return self.resources.datagrams.lock().deny_connection(me);
        }
        self.establish(me, self.last_id, queues);
        self.publish(me);
    }

    /// Makes the queue pairs of as many of `lanes` as there is room for. A connection is only an
    /// optimisation, so there may be none.
    fn make_queues(&mut self, peer: ProcessName, lanes: &[(Path, PortAddress)]) -> Vec<SendQueue> {
        let mut queues = Vec::new();
        for (path, port) in lanes {
            match self.make_queue(*path, *port, queues.is_empty()) {
                Ok(queue) => queues.push(queue),
                Err(error) => {
                    tracing::debug!(%peer, reason = sizes::shortage(&error, &self.resources.options), "no queue pair");
                    self.relieve();
                    break;
                }
            }
        }
        queues
    }

    fn make_queue(
        &mut self,
        path: Path,
        port: PortAddress,
        is_first: bool,
    ) -> io::Result<SendQueue> {
        let (resources, rail) = (&*self.resources, path.here());
        let connections =
            self.entries.values().filter(|entry| entry.paths[0].here() == rail).count();
        let is_full = self.rails[rail]
            .as_ref()
            .is_some_and(|it| is_first && connections >= it.most_connections);
        if is_full || self.is_shutting_down || resources.queue_pairs.left() == 0 {
            return Err(io::Error::other("the pool of connections is used up"));
        }
        let shared = match &mut self.rails[rail] {
            Some(shared) => shared,
            none => {
                let (queue, shared) =
                    resources.registrations.making_room(|| Queue::new(resources, rail))?;
                resources.datagrams.lock().push(Event::Queue(queue));
                resources.registrations.use_rail(rail);
                none.insert(shared)
            }
        };
        resources
            .registrations
            .making_room(|| SendQueue::new(resources, shared, path, port, is_first))
    }

    /// Connects the first of `queues` to their `other` ends, and has the receiving side take the rest away.
    fn connect(
        &self,
        peer: ProcessName,
        id: u64,
        mut queues: Vec<SendQueue>,
        other: &[Lane],
    ) -> Vec<SendQueue> {
        let ends = queues.iter_mut().zip(other).enumerate();
        let results =
            ends.map(|(index, (queue, other))| queue.connect(&self.resources, other, id, index));
        let connected = results
            .take_while(|it| {
                it.as_ref()
                    .inspect_err(|error| tracing::debug!(%peer, %error, "not connected"))
                    .is_ok()
            })
            .count();
        self.discard(queues.split_off(connected));
        queues
    }

    fn discard(&self, queues: Vec<SendQueue>) {
        if !queues.is_empty() {
            self.resources.datagrams.lock().push(Event::Discard(queues));
        }
    }

    /// Answers a request.
    pub(super) fn accept(&mut self, peer: ProcessName, id: u64, payload: &[u8]) {
        let resources = self.resources.clone();
        let mut theirs = read_list::<Lane>(payload).unwrap_or_default();
        let is_down = resources.datagrams.lock().streams.local.is_down;
        let is_usable = |lane: &Lane| {
            let rail = resources.rails.get(usize::from(lane.other_rail));
            let is_here = rail.is_some_and(|it| {
                it.address.has(PortAddress::HAS_CONNECTIONS)
                    && it.address.may_reach(&lane.address.port)
            });
            is_here
                && !is_down[usize::from(lane.other_rail)]
                && usize::from(lane.rail) < crate::select::MAX_PORTS
        };
        theirs.truncate(theirs.iter().take_while(|lane| is_usable(lane)).count());
        // The peer has had this side's close, or it would not ask. That may just not have been handled.
        self.settle(peer);
        match self.entries.get(&peer).map(|entry| &entry.stage) {
            Some(Stage::Requested(_)) if resources.identity.name.bits() < peer.bits() => return,
            Some(Stage::Requested(_)) => {
                if let Some(Entry { stage: Stage::Requested(queues), .. }) =
                    self.entries.remove(&peer)
                {
                    self.discard(queues);
                    // In case the other request comes to nothing.
                    self.wanted.push((peer, None));
                }
            }
            Some(_) => theirs.clear(),
            None => {}
        }
        let lanes: Vec<_> = theirs
            .iter()
            .map(|it| (Path::new(it.other_rail.into(), it.rail.into()), it.address.port))
            .collect();
        let queues = self.make_queues(peer, &lanes);
        let queues = self.connect(peer, id, queues, &theirs);
        let mut datagrams = resources.datagrams.lock();
        if queues.is_empty() {
            datagrams.deny_connection(peer);
            return datagrams.send_control(peer, FrameType::Reject.about(id, 0), &[]);
        }
        let ends: Vec<_> = queues.iter().map(|queue| queue.lane(&resources)).collect();
        datagrams.send_control(peer, FrameType::Accept.about(id, 0), bytemuck::cast_slice(&ends));
        drop(datagrams);
        self.establish(peer, id, queues);
    }

    /// Handles the answer to a request.
    pub(super) fn finish_request(&mut self, peer: ProcessName, answer: Control, payload: &[u8]) {
        if !matches!(self.entries[&peer].stage, Stage::Requested(_)) {
            return;
        }
        let Some(request) = self.entries.remove(&peer) else { return };
        let (id, is_closing, may_upgrade) = (request.id, request.is_closing(), request.may_upgrade);
        let Stage::Requested(queues) = request.stage else { return };
        let theirs = read_list::<Lane>(payload)
            .filter(|_| answer.kind == FrameType::Accept)
            .unwrap_or_default();
        let asked = queues.len();
        let queues = self.connect(peer, id, queues, &theirs);
        if queues.is_empty() {
            let mut datagrams = self.resources.datagrams.lock();
            datagrams.deny_connection(peer);
            if answer.kind == FrameType::Accept {
                datagrams.send_control(peer, FrameType::Abort.about(id, 0), &[]);
            }
            return;
        }
        let (is_whole, may_upgrade) =
            (queues.len() == theirs.len(), may_upgrade && queues.len() == asked);
        let entry = self.establish(peer, id, queues);
        entry.may_upgrade = may_upgrade;
        if is_closing || !is_whole {
            entry.close(!is_whole);
            return self.resources.datagrams.lock().deny_connection(peer);
        }
        self.resources.datagrams.lock().send_control(peer, FrameType::Ready.about(id, 0), &[]);
        self.publish(peer);
    }

    fn establish(&mut self, peer: ProcessName, id: u64, queues: Vec<SendQueue>) -> &mut Entry {
        tracing::debug!(%peer, lanes = queues.len(), port = self.resources.rails[queues[0].path.here()].name, "connected");
        let entry =
            Entry::new(id, queues, |queues| Stage::Accepted(Connection::new(peer, id, queues)));
        self.entries.entry(peer).insert_entry(entry).into_mut()
    }

    /// Lets the peer's link use a connection whose other end is ready, and the receiving side grant credit.
    pub(super) fn publish(&mut self, peer: ProcessName) {
        let Some(entry) = self.entries.get_mut(&peer).filter(|entry| !entry.is_closing()) else {
            return;
        };
        let Stage::Accepted(connection) = &entry.stage else { return };
        let mut datagrams = self.resources.datagrams.lock();
        let has_atomics =
            datagrams.streams.peer(peer).is_some_and(|it| it.flags.has(Flags::HAS_ATOMICS));
        let prepare = |sender: &mut Sender| {
            sender.has_atomics = has_atomics;
            sender.queues[0].pair.clone()
        };
        // No link has it yet.
        let Some(pair) = connection.sender.try_with(prepare, || ()) else { return };
        datagrams.push(Event::Connected(
            entry.paths[0].here(),
            Box::new(Incoming::new(peer, entry.id, pair)),
        ));
        datagrams.connections.insert(peer, connection.clone());
        datagrams.set_flags(peer, Flags::WANTS_CONNECTION, false);
        datagrams.set_flags(peer, Flags::IS_CONNECTED, true);
        entry.stage = Stage::Open(connection.clone());
    }
}
