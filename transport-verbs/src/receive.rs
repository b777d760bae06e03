//! The receiving side, which is the [`Transport`] that the engine holds.
//!
//! A peer's messages come in its stream of datagrams, or on its connection. Frames in the stream mark
//! each change. A message on a connection waits for the frame that opens that, and the frame that closes
//! it waits for the messages that it counts.

mod incoming;
mod queue;

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, SeqCst},
    },
    time::{Duration, Instant},
};

pub use incoming::Incoming;
use incoming::{Ending, RECALL_WHEN_EXHAUSTED, State};
use queue::{Polled, Position};
pub use queue::{Queue, RailQueues};
use rustc_hash::FxHashMap;
use rustix::event::epoll;
use twill_transport::{
    Atomics, Capabilities, Error, Flow, Handoff, Header, Identity, Kind, Link, PeerAddress,
    ProcessName, Registry, Sink, Transport, WakeSource, descriptors,
};

use crate::{
    Options,
    connection::SendQueue,
    control::{Command, ControlThread},
    link::VerbsLink,
    registry::VerbsRegistry,
    resources::Resources,
    stream::Status,
    wire::{Address, Control, FrameType, PortAddress},
};

/// While only connections have traffic, one poll in this many looks for datagrams.
const QUIET_POLLS: u32 = 8;
/// The polls after a datagram for which each does.
const ATTENTIVE_POLLS: u32 = 1024;
/// The most events of one poll.
const BATCH: usize = 32;

/// What the receiving side has to handle, in order.
pub enum Event {
    Message(ProcessName, Header, Box<[u8]>),
    Control(ProcessName, Control),
    /// The peer's later messages are from a new stream.
    Restart(ProcessName),
    /// The first connection on a rail is about to be made.
    Queue(Box<Queue>),
    /// A connection has been made on the rail with this index.
    Connected(usize, Box<Incoming>),
    /// Both sides have closed a connection, or given it up if it `was_aborted`.
    Ended {
        peer: ProcessName,
        id: u64,
        queues: Vec<SendQueue>,
        was_aborted: bool,
    },
    /// Queue pairs that were never used, which only this side may destroy.
    Discard(Vec<SendQueue>),
    Lost(ProcessName, Error),
}

/// Aligned, like the state of a connection, so that two VCIs write no cache line in common.
#[repr(align(128))]
pub struct Endpoint {
    /// First, so that it disconnects while the queue pairs still exist.
    control: ControlThread,
    /// Those of the rails that have had a connection.
    queues: Vec<Queue>,
    resources: Arc<Resources>,
    /// The polls until the next look for datagrams, and those that have found none.
    countdown: u32,
    quiet_polls: u32,
    /// A frame that closes a connection whose messages have not all been delivered, and since when.
    blocked: Option<(ProcessName, Control, Instant)>,
    /// For each peer, how many of its next messages have already come on a connection that failed.
    repeats: FxHashMap<ProcessName, u64>,
    /// Peers to report lost once the queues have reached the positions, so after their messages.
    losses: Vec<(Vec<Position>, ProcessName, Error)>,
    /// The connections that wait to be destroyed.
    has_endings: bool,
    /// Readable when a completion channel or [`Resources::wake`] is.
    wakeups: OwnedFd,
    sleeps: u64,
}

impl Endpoint {
    /// A further VCI uses the control thread of its `sibling`.
    pub fn new(resources: Arc<Resources>, sibling: Option<&Self>) -> Result<Self, Error> {
        let open = || -> io::Result<Self> {
            let wakeups = descriptors::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
            for source in resources.channels.iter().map(AsFd::as_fd).chain([resources.wake.as_fd()])
            {
                epoll::add(&wakeups, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            }
            Ok(Self {
                control: ControlThread::start(&resources, sibling.map(|it| &it.control))?,
                queues: Vec::new(),
                resources: resources.clone(),
                countdown: 1,
                quiet_polls: 0,
                blocked: None,
                repeats: FxHashMap::default(),
                losses: Vec::new(),
                has_endings: false,
                wakeups,
                sleeps: 0,
            })
        };
        open().map_err(|error| resources.cannot_make("its queues", &error))
    }

    /// The rest of a poll whose look at the `first` queue did not end it.
    #[inline(never)]
    fn poll_further(&mut self, sink: &mut dyn Sink, first: Polled) -> bool {
        let mut moved = first != Polled::Nothing;
        let looks_for_datagrams = self.countdown == 0 || self.resources.datagrams.has_events();
        self.countdown = self.countdown.max(1);
        for queue in &mut self.queues[usize::from(!moved)..] {
            match queue.poll(sink, &self.resources) {
                Polled::Nothing => {}
                Polled::Something => moved = true,
                Polled::Paused => return true,
            }
        }
        moved | (looks_for_datagrams && self.poll_datagrams(sink))
    }

    /// Takes datagrams, and handles a batch of events. Returns whether anything happened.
    #[inline(never)]
    fn poll_datagrams(&mut self, sink: &mut dyn Sink) -> bool {
        let mut datagrams = self.resources.datagrams.lock();
        datagrams.was_polled = true;
        let mut moved = datagrams.poll();
        drop(datagrams);
        if let Some((peer, control, since)) = self.blocked.take() {
            moved |= self.close(peer, control, since);
        }
        for _ in 0..BATCH {
            let is_due = self.blocked.is_none() && self.resources.datagrams.has_events();
            let Some(event) = is_due.then(|| self.resources.datagrams.lock().pop()).flatten()
            else {
                break;
            };
            moved = true;
            if self.handle(event, sink) == Flow::Pause {
                break;
            }
        }
        self.quiet_polls = if moved { 0 } else { self.quiet_polls.saturating_add(1) };
        self.countdown = if self.quiet_polls < ATTENTIVE_POLLS { 1 } else { QUIET_POLLS };
        moved
    }

    fn handle(&mut self, event: Event, sink: &mut dyn Sink) -> Flow {
        match event {
            Event::Message(peer, header, payload) => match self.repeats.get_mut(&peer) {
                None => return sink.deliver(peer, &header, &payload),
                Some(1) => drop(self.repeats.remove(&peer)),
                Some(repeats) => *repeats -= 1,
            },
            Event::Control(peer, control) if control.kind.closes() => {
                _ = self.close(peer, control, Instant::now())
            }
            Event::Control(peer, Control { kind, connection: id, value }) => {
                for queue in &mut self.queues {
                    let Some(incoming) = queue.connections.find(peer, id) else { continue };
                    match kind {
                        FrameType::Open if matches!(incoming.state, State::Unopened) => {
                            incoming.state = State::Open
                        }
                        FrameType::Returned => {
                            queue.connections.take_returned(peer, id, value, &mut queue.buffers)
                        }
                        FrameType::CreditRequest => queue.connections.request_credit(peer, id),
                        _ => {}
                    }
                    queue.refill(&self.resources, None);
                }
            }
            Event::Restart(peer) => drop(self.repeats.remove(&peer)),
            Event::Queue(queue) => self.queues.push(*queue),
            Event::Connected(rail, incoming) => {
                if let Some(queue) = self.queues.iter_mut().find(|queue| queue.rail == rail) {
                    queue.connections.add(*incoming);
                    queue.refill(&self.resources, None);
                }
            }
            Event::Ended { peer, id, queues, was_aborted } => {
                let pause = if was_aborted {
                    self.resources.options.probe_interval()
                } else {
                    Duration::ZERO
                };
                if let Some(incoming) = self.find(peer, id) {
                    incoming.ending = Some(Ending {
                        _queues: queues,
                        not_before: Instant::now() + pause,
                        position: None,
                    });
                    // No frame will open it now, and a message that waits for one would hold up the rest.
                    if let State::Unopened = incoming.state {
                        incoming.state = State::Closed;
                    }
                    self.has_endings = true;
                }
            }
            Event::Discard(queues) => drop(queues),
            Event::Lost(peer, error) => {
                self.losses.push((self.queues.iter().map(Queue::position).collect(), peer, error))
            }
        }
        Flow::Continue
    }

    fn find(&mut self, peer: ProcessName, id: u64) -> Option<&mut Incoming> {
        self.queues.iter_mut().find_map(|queue| queue.connections.find(peer, id))
    }

    /// Handles a frame that closes a connection, or else blocks the events behind it. Returns which.
    fn close(&mut self, peer: ProcessName, control: Control, since: Instant) -> bool {
        let Some(incoming) =
            self.find(peer, control.connection).filter(|it| !matches!(it.state, State::Closed))
        else {
            return true;
        };
        let Some(repeats) = incoming.received.checked_sub(control.value) else {
            self.blocked = Some((peer, control, since));
            return false;
        };
        incoming.state = State::Closed;
        self.repeats.extend((repeats > 0).then_some((peer, repeats)));
        true
    }

    /// The messages that a blocked frame counts were acknowledged before it was sent. If the queues are
    /// empty without them, the adapter has lost them.
    fn give_up_on_blocked(&mut self, sink: &mut dyn Sink, now: Instant) -> bool {
        let Some((peer, control, _)) =
            self.blocked.filter(|it| now - it.2 > self.resources.options.probe_interval())
        else {
            return false;
        };
        if self.queues.iter_mut().any(|queue| queue.poll(sink, &self.resources) != Polled::Nothing)
        {
            return true;
        }
        let received = self.find(peer, control.connection).map_or(u64::MAX, |it| it.received);
        if received < control.value {
            let reason =
                "messages that this node's adapter acknowledged did not reach memory".into();
            self.resources.datagrams.lock().end(peer, Status::Failed, reason);
            // Its later messages must not follow the gap.
            self.repeats.insert(peer, u64::MAX);
        }
        self.close(peer, Control { value: control.value.min(received), ..control }, now);
        self.blocked = None;
        true
    }

    fn release_connections(&mut self, now: Instant) {
        self.has_endings = false;
        for queue in &mut self.queues {
            let position = queue.position();
            for ending in queue.connections.iter_mut().filter_map(|it| it.ending.as_mut()) {
                ending.position =
                    ending.position.or((now >= ending.not_before).then_some(position));
                self.has_endings = true;
            }
            queue.release(&self.resources);
        }
    }
}

impl Transport for Endpoint {
    fn kind(&self) -> Kind {
        Kind::Verbs
    }

    fn capabilities(&self) -> Capabilities {
        let rails = &self.resources.rails;
        let atomics = match (
            rails[0].address.has(PortAddress::HAS_ATOMICS),
            rails[0].domain.device().attributes().global_atomics,
        ) {
            (false, _) => Atomics::None,
            (true, false) => Atomics::Adapter,
            (true, true) => Atomics::Processor,
        };
        let remote_access = rails.iter().any(|rail| rail.address.has(PortAddress::HAS_CONNECTIONS));
        Capabilities { remote_access, atomics, crosses_nodes: true, ..Default::default() }
    }

    fn address(&self) -> Vec<u8> {
        self.resources.datagrams.lock().streams.address().encode(&self.resources.identity)
    }

    fn connect(&mut self, contact: &PeerAddress<'_>) -> Result<Box<dyn Link>, Error> {
        let (peer, rails) = (contact.identity.name, &self.resources.rails);
        let unreachable = |reason: String| Error::Unreachable { kind: Kind::Verbs, peer, reason };
        let address = Address::read(&contact.identity, contact.address)
            .map_err(|why| unreachable(why.into()))?;
        if !rails.iter().any(|rail| address.ports.iter().any(|it| rail.address.may_reach(&it.port)))
        {
            return Err(unreachable(format!(
                "{} is at {} and the peer at {}; set TWILL_VERBS_PORTS, TWILL_VERBS_GID_INDEX and \
                 TWILL_VERBS_PARTITION so that both are on one fabric",
                rails[0].name, rails[0].address, address.ports[0].port
            )));
        }
        let mut datagrams = self.resources.datagrams.lock();
        datagrams.streams.add(contact.identity, &address);
        // Waiting for each peer in turn could take hours.
        if self.resources.options.has_fallback && datagrams.streams.seems_unreachable(peer) {
            let cause = "an earlier peer did not answer";
            return Err(unreachable(rails[0].describe_failure(&address.ports[0].port, cause)));
        }
        Ok(Box::new(VerbsLink::new(self.resources.clone(), peer)))
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let Some(first) = self.queues.first_mut() else { return self.poll_datagrams(sink) };
        let polled = first.poll_one(sink, &self.resources);
        if polled == Polled::Paused {
            return true;
        }
        self.countdown -= 1;
        let is_all = polled == Polled::Nothing && self.queues.len() == 1 && self.countdown > 0;
        (!is_all || self.resources.datagrams.has_events()) && self.poll_further(sink, polled)
    }

    fn progress_slow(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = self.poll_datagrams(sink);
        if !self.queues.is_empty() {
            let now = Instant::now();
            moved |= self.give_up_on_blocked(sink, now);
            for queue in self.queues.iter_mut().filter(|queue| queue.buffers.is_shared()) {
                queue.connections.recall(now, &self.resources);
            }
            if self.has_endings {
                moved |= self.poll(sink);
                self.release_connections(now);
            }
        }
        if !self.losses.is_empty() {
            moved |= self.poll(sink);
            let is_due = |loss: &mut (Vec<Position>, _, _)| {
                self.queues.iter().zip(&loss.0).all(|(queue, at)| queue.has_reached(*at))
            };
            for (_, peer, error) in self.losses.extract_if(.., is_due) {
                sink.lost(peer, error);
                moved = true;
            }
        }
        moved
    }

    fn arm(&mut self) -> WakeSource {
        // Discard old notifications first. The engine's last pass finds the work that they announced.
        self.resources.wake.clear();
        self.resources.channels.iter().for_each(|channel| _ = channel.drain());
        self.sleeps += 1;
        self.resources.sleep.store(self.sleeps, SeqCst);
        // The control thread takes what comes by datagram, and passes the wake-up on.
        self.resources.datagrams.lock().arm(true);
        for queue in &mut self.queues {
            queue.arm().unwrap_or_else(|error| queue.refill(&self.resources, Some(error)));
        }
        let is_credit_wanted = self.queues.iter().any(|queue| queue.connections.is_credit_wanted());
        let is_due = is_credit_wanted
            || self.has_endings
            || self.blocked.is_some()
            || !self.losses.is_empty();
        WakeSource {
            descriptor: Some(self.wakeups.as_raw_fd()),
            limit: is_due.then_some(RECALL_WHEN_EXHAUSTED),
        }
    }

    fn disarm(&mut self) {
        self.resources.sleep.store(0, Relaxed);
    }

    fn forget(&mut self, peer: ProcessName) {
        self.resources.datagrams.lock().forget(peer);
        self.resources.commands.push(Command::Forget(peer));
        self.losses.retain(|(_, lost, _)| *lost != peer);
        self.repeats.retain(|name, count| *name != peer || *count <= u32::MAX.into());
    }

    fn hand_off(&mut self, peer: ProcessName) -> Option<Handoff> {
        let mut datagrams = self.resources.datagrams.lock();
        datagrams.streams.can_hand_off(peer).then(|| {
            let reason = "the peer has had no answer from this process".into();
            datagrams.stop(
                peer,
                Status::Silent,
                Error::Unreachable { kind: Kind::Verbs, peer, reason },
            );
            datagrams.streams.hand_off(peer)
        })
    }

    /// It has its own protection domains, in which nothing is registered, and makes no connection.
    fn open_separate(&self, identity: Identity) -> Result<Box<dyn Transport>, Error> {
        let ports = self
            .resources
            .rails
            .iter()
            .map(|rail| (rail.domain.device().name().into(), Some(rail.port.number)));
        let options = Options {
            ports: ports.collect(),
            receive_memory: 256 << 10,
            connections: Some(0),
            has_fallback: false,
            ..self.resources.options.clone()
        };
        crate::open_with(&self.resources.library, identity, &options)
    }

    fn open_vci(&self) -> Result<Box<dyn Transport>, Error> {
        Ok(Box::new(Self::new(self.resources.for_vci()?, Some(self))?))
    }

    fn registry(&self) -> Option<Arc<dyn Registry>> {
        self.capabilities()
            .remote_access
            .then(|| Arc::new(VerbsRegistry(self.resources.registrations.clone())) as _)
    }
}
