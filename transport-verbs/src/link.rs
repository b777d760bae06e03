//! The [`Link`] to one peer, which chooses between datagrams and the peer's connection.

mod transfers;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Instant,
};

use transfers::Transfers;
use twill_transport::{
    Activity, Error, Header, Limits, Link, ProcessName, Region, Sent, ShortMessage, Transfer,
    TransferId,
};

use crate::{
    connection::{Connection, Mode},
    datagram::Locked,
    resources::Resources,
    sizes::MAX_PAYLOAD,
    stream::{Flags, Status},
    thresholds::LEAST_GET,
};

/// A peer is busy once it is sent this many messages in one probe interval. Each 4 KiB counts as one more.
const BUSY: u8 = 32;
/// A message this long asks for a connection at once, while the pool is at most half used.
const WORTH_CONNECTING: usize = 128 << 10;

/// It is this small because there is one for every peer, however idle.
pub struct VerbsLink {
    connection: Option<Arc<Connection>>,
    resources: Arc<Resources>,
    peer: ProcessName,
    /// From the first transfer until the link is idle and has no connection.
    transfers: Option<Box<Transfers>>,
    /// The last message was not taken.
    is_refused: bool,
}

impl VerbsLink {
    pub fn new(resources: Arc<Resources>, peer: ProcessName) -> Self {
        Self { connection: None, resources, peer, transfers: None, is_refused: false }
    }

    #[inline(never)]
    fn send_long(&mut self, header: &Header, payload: &[u8]) -> Sent {
        self.send_with(header, payload.len(), &mut |space| space.copy_from_slice(payload))
    }

    fn try_send(&mut self, header: &Header, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Sent {
        loop {
            let mut has_closed = false;
            if let Some(connection) = &self.connection {
                // It fails while the control thread has the lock. That thread then wakes the engine.
                let Some(mut sender) = connection.sender.try_lock() else { return Sent::Full };
                if sender.mode != Mode::Messages {
                    sender.open(connection, &self.resources);
                }
                let mode = sender.mode;
                match mode {
                    Mode::Messages
                        if sender.send(connection, &self.resources, header, len, fill) =>
                    {
                        return Sent::Done;
                    }
                    Mode::Transfers => {}
                    Mode::Closed => {
                        self.transfers.iter_mut().for_each(|it| it.detach(&mut sender));
                        has_closed = true;
                    }
                    _ => return Sent::Full,
                }
            }
            self.connection.take_if(|_| has_closed);
            let mut datagrams = self.resources.datagrams.lock();
            // An earlier link to this peer may have moved its messages there.
            if self.connection.is_none()
                && let Some(connection) = datagrams.connections.get(&self.peer)
            {
                self.connection = Some(connection.clone());
                continue;
            }
            let has_room = |datagrams: &Locked<'_>| datagrams.streams.has_room(self.peer);
            if !(has_room(&datagrams) || datagrams.poll() && has_room(&datagrams)) {
                return Sent::Full;
            }
            datagrams.send(self.peer, header, len, fill);
            if self.connection.is_none() {
                add_load(&mut datagrams, self.peer, len);
            }
            return if datagrams.streams.is_all_sent(self.peer) {
                Sent::Done
            } else {
                Sent::Buffered
            };
        }
    }

    /// Advances the connection and its transfers. Returns whether anything moved, and whether the
    /// streams need no look.
    fn advance_connection(&mut self) -> (bool, bool) {
        let Some(connection) = &self.connection else { return (false, false) };
        let Some(mut sender) = connection.sender.try_lock() else { return (false, true) };
        let resources = &*self.resources;
        sender.arm_for_sleep(resources);
        let mut moved = sender.poll_completions(resources);
        if connection.is_probe_due.load(Relaxed) {
            connection.is_probe_due.store(false, Relaxed);
            sender.probe(resources);
        }
        if let Some(transfers) = &mut self.transfers {
            moved |= transfers.advance(&mut sender, resources, self.peer, true);
            if sender.mode == Mode::Closed {
                transfers.detach(&mut sender);
            }
        }
        let mode = sender.mode;
        drop(sender);
        self.connection.take_if(|_| mode == Mode::Closed);
        (moved || mode == Mode::Closed, mode == Mode::Messages)
    }

    /// Gets the transfers a connection, or else refuses them. Returns whether it did either.
    fn seek_connection(&mut self) -> bool {
        let (None, Some(transfers)) =
            (&self.connection, self.transfers.as_mut().filter(|it| it.needs_connection()))
        else {
            return false;
        };
        let mut datagrams = self.resources.datagrams.lock();
        self.connection = datagrams.connections.get(&self.peer).cloned();
        let status = datagrams.streams.status(self.peer);
        if self.connection.is_none()
            && (status.is_alive() || status == Status::Silent)
            && !datagrams.want_connection(self.peer)
        {
            transfers.refuse_all("there is no connection with the peer");
            return true;
        }
        self.connection.is_some()
    }
}

/// Counts a message to a peer that has no connection, and asks for one if the peer is busy.
fn add_load(datagrams: &mut Locked<'_>, name: ProcessName, len: usize) {
    let tick = datagrams.streams.ticks();
    let Some(peer) = datagrams.streams.peer(name) else { return };
    if std::mem::replace(&mut peer.load_at, tick) != tick {
        peer.load = 0;
        peer.flags.set(Flags::WAS_DENIED, false);
    }
    peer.load += 1 + (len >> 12) as u8;
    if peer.load >= BUSY {
        peer.load = 0;
        datagrams.want_connection(name);
    }
}

impl Link for VerbsLink {
    fn limits(&self) -> Limits {
        // No length always favours a get: that also takes a connection, and memory that stays registered.
        Limits { max_payload: MAX_PAYLOAD, eager: MAX_PAYLOAD, min_get: usize::MAX }
    }

    fn favours_get(&self, buffer: Region) -> bool {
        let (registrations, queue_pairs) =
            (&self.resources.registrations, &self.resources.queue_pairs);
        let is_connected = || {
            let mut datagrams = self.resources.datagrams.lock();
            let has_room = 2 * queue_pairs.left() >= queue_pairs.total().max(1);
            datagrams.connections.contains_key(&self.peer)
                || buffer.len >= WORTH_CONNECTING && has_room && datagrams.may_connect(self.peer)
        };
        buffer.len >= LEAST_GET
            && (self.connection.is_some() || is_connected())
            && buffer.len >= registrations.thresholds().get
            && (buffer.len >= registrations.thresholds().uncached_get
                || registrations.is_cacheable(buffer))
    }

    fn send(&mut self, header: &Header, payload: &[u8]) -> Sent {
        // The commonest case of `send_with`, in a third of its instructions.
        if payload.len() <= ShortMessage::LONGEST
            && let Some(connection) = &self.connection
            && let Some(mut sender) = connection.sender.try_lock()
            && let Some(queue) = sender.queues.first_mut()
            && queue.posted < queue.inline_until
        {
            self.is_refused = false;
            if let Err(error) = queue.send_unsignalled(header, payload) {
                sender.fail_to_post(&self.resources, error);
            }
            return Sent::Done;
        }
        self.send_long(header, payload)
    }

    fn send_with(&mut self, header: &Header, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Sent {
        let sent = self.try_send(header, len, fill);
        self.is_refused = sent == Sent::Full;
        sent
    }

    fn send_chain(&mut self, messages: &mut dyn Iterator<Item = (&Header, &[u8])>) -> usize {
        let Some(connection) = &self.connection else { return 0 };
        let sender = connection.sender.try_lock().filter(|sender| sender.mode == Mode::Messages);
        let taken =
            sender.map_or(0, |mut sender| sender.send_chain(connection, &self.resources, messages));
        self.is_refused &= taken == 0;
        taken
    }

    unsafe fn start(&mut self, transfer: Transfer, id: TransferId) -> Result<(), Error> {
        let transfers = self.transfers.get_or_insert_default();
        // SAFETY: the caller's promise.
        unsafe { transfers.add(transfer, id, &self.resources, self.peer) }?;
        self.seek_connection();
        if let (Some(connection), Some(transfers)) = (&self.connection, &mut self.transfers)
            && let Some(mut sender) = connection.sender.try_lock()
        {
            transfers.advance(&mut sender, &self.resources, self.peer, false);
        }
        Ok(())
    }

    fn advance(
        &mut self,
        completed: &mut dyn FnMut(TransferId, Result<(), Error>),
    ) -> Result<Activity, Error> {
        let mut moved = self.seek_connection();
        let (advanced, is_settled) = self.advance_connection();
        moved |= advanced;
        let (mut is_buffering, mut error) = (false, None);
        if !is_settled {
            let mut datagrams = self.resources.datagrams.lock();
            moved |= datagrams.poll();
            // A disconnect waits for this, and afterwards no other transport would take over.
            let is_foreign = self.peer.world() != self.resources.identity.name.world();
            is_buffering = !datagrams.streams.is_all_sent(self.peer)
                || is_foreign && datagrams.streams.is_awaited(self.peer);
            // The adapter may use the transfers' memory until the connection has closed.
            error = datagrams
                .error(self.peer)
                .filter(|_| self.connection.is_none())
                .zip(Some(datagrams.streams.status(self.peer)));
        }
        if let Some(transfers) = &mut self.transfers {
            if let Some((_, Status::Silent)) = error {
                transfers.refuse_all("the peer does not answer");
            }
            moved |= transfers.report(completed);
        }
        let has_transfers = self.transfers.as_ref().is_some_and(|it| !it.is_empty());
        self.transfers.take_if(|it| self.connection.is_none() && it.is_unused());
        match error {
            // A peer may leave once it has everything, so that alone is no fault.
            Some((_, Status::Left)) if !has_transfers && !self.is_refused => {}
            Some((error, _)) => return Err(error),
            None => {}
        }
        Ok(Activity { moved, unfinished: has_transfers || is_buffering })
    }
}

impl Drop for VerbsLink {
    /// The control thread sees to the remaining messages. This waits only for the requests of
    /// transfers, since the adapter is using the caller's memory for them.
    fn drop(&mut self) {
        if self.transfers.as_ref().is_some_and(|it| it.has_atomics()) {
            self.resources.datagrams.lock().set_flags(self.peer, Flags::HAS_ATOMICS, false);
        }
        let (Some(connection), Some(_)) = (&self.connection, &self.transfers) else { return };
        let deadline = Instant::now() + self.resources.options.timeout;
        loop {
            if let Some(mut sender) = connection.sender.try_lock() {
                sender.poll_completions(&self.resources);
                if sender.queues.iter().all(|queue| !queue.has_transfers()) {
                    sender.has_atomics = false;
                    return sender.finished.clear();
                }
                sender.probe(&self.resources);
                if Instant::now() > deadline {
                    sender.fail(&self.resources, 0, false, "a transfer did not complete");
                }
            }
            thread::yield_now();
        }
    }
}
