//! A VCI's datagram traffic, and where the frames that it brings go.
//!
//! Links, the receiving side and the control thread share it under one lock, which none holds for
//! longer than a batch of datagrams. Whoever polls takes the datagrams. The control thread does so
//! only when one is solicited, or when the engine is asleep or away, so it is not woken while the
//! program polls.

mod adapter;
mod queue_pair;
mod resolver;

use std::{
    collections::VecDeque,
    io,
    ops::{Deref, DerefMut},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use adapter::AdapterWire;
use rustc_hash::FxHashMap;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use twill_transport::{Error, Header, Identity, JobKey, Kind, ProcessName, descriptors};

use crate::{
    Options,
    connection::Connection,
    control::{Command, Commands},
    device::CompletionChannel,
    lock,
    rail::Rail,
    receive::Event,
    sizes::Sizes,
    stream::{Flags, Frame, Micros, Status, Streams, Timeouts},
    wire::{Address, Control, FrameType, QueuePairAddress},
};

/// The most datagrams of a rail that one poll takes.
const BATCH: usize = 32;
/// What an event in the inbox counts as, besides its payload.
const EVENT_BYTES: usize = 128;
/// How soon the control thread looks again at datagrams that wait for a slot.
const FLUSH_PAUSE: Micros = 500;

pub struct Datagrams {
    state: Mutex<State>,
    /// Whether the inbox has anything. Written under the lock.
    has_events: AtomicBool,
    /// For the control thread: one for each rail, and its timer.
    channels: Vec<CompletionChannel>,
    timer: OwnedFd,
    epoch: Instant,
    commands: Commands,
}

pub struct State {
    pub streams: Streams<AdapterWire>,
    /// Those that a link may use.
    pub connections: FxHashMap<ProcessName, Arc<Connection>>,
    /// Why each peer that is not alive is not.
    errors: FxHashMap<ProcessName, Error>,
    /// For the receiving side, in order.
    inbox: VecDeque<Event>,
    inbox_bytes: usize,
    inbox_limit: usize,
    /// Whether the receiving side has polled since the control thread last armed the queues.
    pub was_polled: bool,
    /// When the timer fires.
    timer: Micros,
    received: Vec<u8>,
}

/// The lock. Releasing it sets the timer for whatever was sent meanwhile.
pub struct Locked<'a> {
    state: MutexGuard<'a, State>,
    owner: &'a Datagrams,
}

impl Datagrams {
    pub fn new(
        rails: &Arc<[Rail]>,
        identity: Identity,
        sizes: &Sizes,
        options: &Options,
        commands: Commands,
    ) -> io::Result<Self> {
        let channels = rails.iter().map(|rail| CompletionChannel::new(rail.domain.device()));
        let channels = channels.collect::<io::Result<Vec<_>>>()?;
        let wire = AdapterWire::new(rails, &channels, sizes.datagram_buffers, commands.clone())?;
        let ports = rails.iter().zip(&wire.queues);
        let address = Address {
            instance: bytemuck::cast::<_, [u64; 2]>(JobKey::random()?.0)[0],
            ports: ports
                .map(|(rail, queue)| QueuePairAddress {
                    port: rail.address,
                    number: queue.number(),
                })
                .collect(),
        };
        let [silence, brief] =
            [options.silence_timeout(), options.timeout / 8].map(|it| it.as_micros() as Micros);
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self {
            state: Mutex::new(State {
                streams: Streams::new(wire, identity, address, Timeouts { silence, brief }),
                connections: FxHashMap::default(),
                errors: FxHashMap::default(),
                inbox: VecDeque::new(),
                inbox_bytes: 0,
                inbox_limit: sizes.inbox_bytes,
                was_polled: false,
                timer: Micros::MAX,
                received: Vec::new(),
            }),
            has_events: false.into(),
            channels,
            timer: descriptors::open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags))?,
            epoch: Instant::now(),
            commands,
        })
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked { state: lock(&self.state), owner: self }
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        self.has_events.load(Relaxed)
    }

    /// Readable when the control thread has something to do here.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.channels.iter().map(AsFd::as_fd).chain([self.timer.as_fd()])
    }

    /// Resets the descriptors of the queues, and returns whether one had an event.
    pub fn drain_channels(&self) -> bool {
        self.channels.iter().map(CompletionChannel::drain).sum::<usize>() > 0
    }
}

impl Locked<'_> {
    pub fn now(&self) -> Micros {
        self.owner.epoch.elapsed().as_micros() as Micros
    }

    pub fn send(
        &mut self,
        to: ProcessName,
        header: &Header,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) {
        let now = self.now();
        self.streams.send(to, header, len, fill, now);
    }

    pub fn send_control(&mut self, to: ProcessName, control: Control, payload: &[u8]) {
        let now = self.now();
        self.streams.send_control(to, control, payload, now);
    }

    /// Takes a batch of datagrams, and returns whether anything happened.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let mut moved = false;
        for rail in 0..self.streams.wire.queues.len() {
            let State { streams, received, .. } = &mut *self.state;
            if streams.wire.queues[rail].receive(received) {
                self.take_batch(rail);
                moved = true;
            }
        }
        self.streams.wire.flush();
        // One at a time, so that their datagrams come no faster than this polls.
        moved | (self.inbox_bytes < self.inbox_limit / 2 && self.streams.invite())
    }

    #[inline(never)]
    fn take_batch(&mut self, rail: usize) {
        let (now, commands, mut ended) = (self.now(), &self.owner.commands, Vec::new());
        let State { streams, connections, inbox, inbox_bytes, inbox_limit, received, .. } =
            &mut *self.state;
        for taken in 1.. {
            streams.receive(rail, received, inbox_bytes < inbox_limit, now, |peer, frame| {
                use FrameType::*;
                let (control, payload) = match frame {
                    Frame::Message(header, payload) => {
                        *inbox_bytes += EVENT_BYTES + payload.len();
                        return inbox.push_back(Event::Message(peer, header, payload.into()));
                    }
                    Frame::Damaged => {
                        return ended.push((peer, Status::Failed, "it sent a damaged frame"));
                    }
                    Frame::Restart => return inbox.push_back(Event::Restart(peer)),
                    Frame::Control(control, payload) => (control, payload),
                };
                if matches!(control.kind, Open | Returned | CreditRequest) || control.kind.closes()
                {
                    inbox.push_back(Event::Control(peer, control));
                }
                match control.kind {
                    Open | Returned | CreditRequest => {}
                    Shutdown => ended.push((peer, Status::Left, "the peer has shut down")),
                    Grant
                        if connections.get(&peer).is_some_and(|it| it.id == control.connection) =>
                    {
                        connections[&peer].granted.fetch_max(control.value, Relaxed);
                    }
                    _ => commands.push(Command::Frame(peer, control, payload.into())),
                }
            });
            if taken == BATCH || !streams.wire.queues[rail].receive(received) {
                break;
            }
        }
        streams.acknowledge_all();
        for (peer, status, reason) in ended {
            self.end(peer, status, reason.into());
        }
    }

    /// Ends all traffic with a peer, and has its link and the receiving side report that.
    pub fn end(&mut self, peer: ProcessName, status: Status, reason: String) {
        let before = self.streams.status(peer);
        if !before.is_alive() {
            return;
        }
        tracing::debug!(%peer, ?status, reason, "traffic with the peer ends");
        let error = match status {
            Status::Silent => Error::Unreachable { kind: Kind::Verbs, peer, reason },
            _ => Error::Lost { kind: Kind::Verbs, peer, reason },
        };
        if before == Status::InUse && status != Status::Left {
            self.push(Event::Lost(peer, error.clone()));
        }
        self.stop(peer, status, error);
        if before == Status::Unused {
            self.forget(peer);
        }
    }

    /// As [`Self::end`], and only the link reports it.
    pub fn stop(&mut self, peer: ProcessName, status: Status, error: Error) {
        self.errors.entry(peer).or_insert(error);
        self.streams.end(peer, status);
        self.owner.commands.push(Command::Drop(peer));
    }

    pub fn forget(&mut self, peer: ProcessName) {
        let was_reported = matches!(self.streams.status(peer), Status::Silent | Status::Failed);
        self.streams.forget(peer);
        if self.errors.remove(&peer).is_some() && was_reported {
            self.inbox.retain(|event| !matches!(event, Event::Lost(lost, _) if *lost == peer));
        }
    }

    /// Why `peer` takes no more, unless it does.
    pub fn error(&mut self, peer: ProcessName) -> Option<Error> {
        if self.streams.status(peer).is_alive() {
            self.errors.remove(&peer);
            return None;
        }
        let forgotten =
            || Error::Lost { kind: Kind::Verbs, peer, reason: "it was forgotten".into() };
        Some(self.errors.get(&peer).cloned().unwrap_or_else(forgotten))
    }

    pub fn set_flags(&mut self, peer: ProcessName, flags: u16, on: bool) {
        if let Some(peer) = self.streams.peer(peer) {
            peer.flags.set(flags, on);
        }
    }

    /// Asks the control thread for a connection, unless that was denied a moment ago. Returns
    /// whether one may come.
    pub fn want_connection(&mut self, name: ProcessName) -> bool {
        if !self.may_connect(name) {
            return false;
        }
        if self.streams.peer(name).is_some_and(|peer| !peer.flags.has(Flags::WANTS_CONNECTION)) {
            self.set_flags(name, Flags::WANTS_CONNECTION, true);
            self.owner.commands.push(Command::Connect(name));
        }
        true
    }

    pub fn may_connect(&mut self, name: ProcessName) -> bool {
        let tick = self.streams.ticks();
        let is_welcome = self.streams.peer(name).is_some_and(|peer| {
            peer.status.is_alive() && !(peer.flags.has(Flags::WAS_DENIED) && peer.load_at == tick)
        });
        is_welcome && self.streams.node(name).is_some_and(|(node, local)| node.may_connect(local))
    }

    /// Answers [`Self::want_connection`] with no.
    pub fn deny_connection(&mut self, name: ProcessName) {
        let tick = self.streams.ticks();
        if let Some(peer) = self.streams.peer(name) {
            peer.flags.set(Flags::WANTS_CONNECTION, false);
            peer.flags.set(Flags::WAS_DENIED, true);
            (peer.load, peer.load_at) = (0, tick);
        }
    }

    pub fn push(&mut self, event: Event) {
        self.inbox.push_back(event);
    }

    pub fn pop(&mut self) -> Option<Event> {
        let event = self.inbox.pop_front();
        match &event {
            Some(Event::Message(_, _, payload)) => self.inbox_bytes -= EVENT_BYTES + payload.len(),
            None if self.inbox.capacity() > 1024 => self.inbox.shrink_to(64),
            _ => {}
        }
        event
    }

    /// Requests an event for the next datagram, or else for the next solicited one. Poll after this.
    pub fn arm(&mut self, for_any: bool) {
        self.streams.wire.queues.iter_mut().for_each(|queue| queue.arm(for_any));
    }

    /// Whether the timer has fired. If so it is reset.
    pub fn take_timer(&mut self) -> bool {
        let has_fired = rustix::io::read(&self.owner.timer, &mut [0; 8]).is_ok();
        self.timer = if has_fired { Micros::MAX } else { self.timer };
        has_fired
    }

    #[cold]
    fn set_timer(&mut self, deadline: Micros) {
        self.timer = deadline;
        // Zero would disarm it.
        let left = Duration::from_micros(deadline.saturating_sub(self.now()).max(1));
        let it_value =
            Timespec { tv_sec: left.as_secs() as i64, tv_nsec: left.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        _ = time::timerfd_settime(&self.owner.timer, TimerfdTimerFlags::empty(), &once);
    }

    /// Has the timer fire soon if datagrams wait for a slot.
    pub fn flush_soon(&mut self) {
        let soon = self.now() + FLUSH_PAUSE;
        if !self.streams.wire.flush() && soon < self.timer {
            self.set_timer(soon);
        }
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.streams.deadline < self.timer {
            self.set_timer(self.streams.deadline);
        }
        self.owner.has_events.store(!self.inbox.is_empty(), Relaxed);
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}
