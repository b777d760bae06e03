//! The simulated cluster that all processes share: its clock, its events and its fabrics.

mod extra_endpoint;
mod faults;
mod link;
mod memory;
mod outages;
mod segments;
mod traffic;
mod transport;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use fastrand::Rng;
pub use faults::Fault;
use traffic::Depth;
pub use traffic::{Count, Traffic};
pub(crate) use transport::VirtualTransport;
use twill_transport::{Header, Identity, ProcessName};

use crate::{Conditions, Fabric, launcher::Launcher};

/// A process's number in the simulation, whatever its world.
pub(crate) type Pid = usize;

/// Which of a process's transports.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Locality {
    Node,
    Cluster,
    /// Between nodes too, after [`Self::Cluster`].
    Fallback,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Event {
    /// Something happens that ends the process's sleep.
    Wake(Pid),
    /// The process runs.
    Turn(Pid),
    /// The launcher kills the accused, if the accuser still lives.
    KillUnreachable { accuser: Pid, accused: Pid },
}

/// A time, and a serial number that orders what happens at the same time.
type Moment = (u64, u64);

pub(crate) struct Network {
    pub(crate) now: u64,
    pub(crate) rng: Rng,
    pub(crate) conditions: Conditions,
    pub(crate) launcher: Launcher,
    pub(crate) deliveries: u64,
    /// A digest of every delivery and its time.
    pub(crate) fingerprint: u64,
    /// Counts the readings of the clock in this turn, which detects a blocking call.
    pub(crate) clock_readings: u32,
    pub(crate) warnings: Vec<String>,
    serial: u64,
    events: BinaryHeap<Reverse<(Moment, Event)>>,
    hosts: Vec<Host>,
    wires: Vec<Wire>,
    /// The pairs whose connection was broken.
    broken_links: BTreeSet<BTreeSet<Pid>>,
    outages: outages::State,
    registered: BTreeMap<u64, memory::Registration>,
    segments: segments::Segments,
    traffic: Traffic,
}

/// The network's side of a process.
struct Host {
    identity: Identity,
    node: u32,
    /// By [`Locality`].
    inboxes: [BTreeMap<Moment, Packet>; 3],
    depth: Depth,
    /// The wires that lead here and have not been cut.
    incoming: Vec<usize>,
    /// The extra endpoints that it has opened, for `accept` and `connect`.
    extra_endpoints: Vec<Identity>,
    exited: bool,
    /// Something has happened that ends a sleep, since its transports were last armed.
    woken: bool,
    /// It has exited, without finalizing.
    dead: bool,
    #[cfg(shuttle)]
    computed: u64,
}

/// The network's side of a link.
struct Wire {
    from: Pid,
    to: Pid,
    locality: Locality,
    /// The names of the sender and the receiver, if they are extra endpoints.
    endpoints: Option<[ProcessName; 2]>,
    /// The receiver's [`VirtualTransport::vci`], and the sender's.
    vci: u64,
    sender_vci: u64,
    undelivered: usize,
    /// Whether the sender found it full, and so must be woken when it has space.
    awaited: bool,
    /// Whether the receiver has closed it.
    cut: bool,
}

impl Wire {
    fn sender(&self, hosts: &[Host]) -> ProcessName {
        self.endpoints.map_or(hosts[self.from].identity.name, |[sender, _]| sender)
    }

    /// The extra endpoint that it leads to.
    fn endpoint(&self) -> Option<ProcessName> {
        self.endpoints.map(|[_, receiver]| receiver)
    }
}

struct Packet {
    wire: usize,
    header: Header,
    payload: Vec<u8>,
    depth: Depth,
    /// Set if this is no message, but a report that the given peer is lost.
    lost: Option<Pid>,
}

/// A handle on the network. Transports must be `Send`, though a simulation has one thread.
#[derive(Clone)]
pub(crate) struct Shared(Arc<Mutex<Network>>);

impl Shared {
    pub(crate) fn new(rng: Rng, conditions: Conditions) -> Self {
        Self(Arc::new(Mutex::new(Network {
            now: 0,
            rng,
            conditions,
            launcher: Launcher::default(),
            deliveries: 0,
            fingerprint: 0,
            clock_readings: 0,
            warnings: Vec::new(),
            serial: 0,
            events: BinaryHeap::new(),
            hosts: Vec::new(),
            wires: Vec::new(),
            broken_links: BTreeSet::new(),
            outages: outages::State::default(),
            registered: BTreeMap::new(),
            segments: Vec::new(),
            traffic: Traffic::default(),
        })))
    }

    /// The engine may call back into the network, so no guard is held over a call into it.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Network> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Network {
    pub(crate) fn add_host(&mut self, identity: Identity, node: u32) -> Pid {
        let (inboxes, depth, incoming) = Default::default();
        self.hosts.push(Host {
            identity,
            node,
            inboxes,
            depth,
            incoming,
            extra_endpoints: Vec::new(),
            exited: false,
            woken: false,
            dead: false,
            #[cfg(shuttle)]
            computed: 0,
        });
        self.hosts.len() - 1
    }

    pub(crate) fn node_of(&self, pid: Pid) -> u32 {
        self.hosts[pid].node
    }

    /// Every process, with its name and key.
    pub(crate) fn identities(&self) -> impl Iterator<Item = (Pid, Identity)> {
        self.hosts.iter().map(|host| host.identity).enumerate()
    }

    fn pid_of(&self, name: ProcessName) -> Option<Pid> {
        self.hosts.iter().position(|host| host.identity.name == name)
    }

    /// Returns the previous value.
    pub(crate) fn set_woken(&mut self, pid: Pid, woken: bool) -> bool {
        std::mem::replace(&mut self.hosts[pid].woken, woken)
    }

    /// The nanoseconds that the program of `pid` has spent in [`Rank::compute`](crate::Rank::compute).
    #[cfg(shuttle)]
    pub(crate) fn computed(&mut self, pid: Pid) -> &mut u64 {
        &mut self.hosts[pid].computed
    }

    pub(crate) fn has_exited(&self, pid: Pid) -> bool {
        self.hosts[pid].exited
    }

    /// Ends `pid` cleanly. What it has sent still arrives.
    pub(crate) fn exit(&mut self, pid: Pid) {
        self.hosts[pid].exited = true;
        self.cut(pid, |_, _| true);
    }

    /// Closes the wires to `pid` that satisfy `filter`, given their sender, and drops their packets.
    fn cut(&mut self, pid: Pid, filter: impl Fn(ProcessName, &Wire) -> bool) {
        for index in std::mem::take(&mut self.hosts[pid].incoming) {
            let wire = &mut self.wires[index];
            wire.cut = filter(wire.sender(&self.hosts), wire);
            match *wire {
                Wire { cut: false, .. } => self.hosts[pid].incoming.push(index),
                Wire { awaited: true, from, .. } => _ = self.schedule(self.now, Event::Wake(from)),
                _ => {}
            }
        }
        for inbox in &mut self.hosts[pid].inboxes {
            inbox.retain(|_, packet| !self.wires[packet.wire].cut || packet.lost.is_some());
        }
    }

    pub(crate) fn schedule(&mut self, time: u64, event: Event) -> Moment {
        let moment = (time, self.next_serial());
        self.events.push(Reverse((moment, event)));
        moment
    }

    /// Moves the clock to the next event.
    pub(crate) fn next_event(&mut self) -> Option<Event> {
        let Reverse(((time, _), event)) = self.events.pop()?;
        (self.now, self.clock_readings) = (time, 0);
        Some(event)
    }

    /// A time from now to `longest` later.
    pub(crate) fn within(&mut self, longest: u64) -> u64 {
        self.now + self.rng.u64(..=longest)
    }

    pub(crate) fn happens(&mut self, chance: f32) -> bool {
        self.rng.f32() < chance
    }

    /// The traffic since this was last called.
    pub(crate) fn take_traffic(&mut self) -> Traffic {
        self.hosts.iter_mut().for_each(|host| host.depth = Depth::default());
        std::mem::take(&mut self.traffic)
    }

    /// The number of regions that `pid` has registered.
    pub(crate) fn registrations(&self, pid: Pid) -> usize {
        self.registered.values().filter(|registered| registered.owner == pid).count()
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn fabric(&self, locality: Locality) -> &Fabric {
        match locality {
            Locality::Node => &self.conditions.within_nodes,
            Locality::Cluster => &self.conditions.between_nodes,
            Locality::Fallback => self.conditions.fallback.as_ref().expect("it was opened"),
        }
    }

    fn crosses_nodes(&self, wire: usize) -> bool {
        let Wire { from, to, .. } = self.wires[wire];
        self.hosts[from].node != self.hosts[to].node
    }
}
