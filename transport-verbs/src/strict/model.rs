//! The state of a strict fabric. Every object has a number that is never used again.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    os::fd::OwnedFd,
};

use rustix::event::{EventfdFlags, eventfd};

use super::{Adapter, Defect, PortSpec};
use crate::sys::{self, Blank};

/// A host's index, and that of one of its adapters.
pub type Place = (usize, usize);

/// What a call gives back: a value or an error number.
pub type Outcome<T> = Result<T, i32>;

#[derive(Default)]
pub struct State {
    pub hosts: Vec<HostState>,
    pub violations: Vec<String>,
    pub paused: bool,
    pub defect: Option<Defect>,
    pub faulty_datagram_percent: u64,
    /// A datagram that the next one overtakes, with its receiver.
    pub overtaken: Option<(u32, Slot)>,
    pub delays_writes: bool,
    pub withholds_acknowledgements: bool,
    /// Whether making an address handle waits while its address cannot be reached, and how many have.
    pub stalls_addresses: bool,
    pub stalled_addresses: usize,
    pub tamper: Option<super::Tamper>,
    pub datagrams: u64,
    pub owners: BTreeMap<u32, Owner>,
    pub contexts: BTreeMap<u32, Events<sys::ibv_async_event>>,
    /// By descriptor, with the object's number.
    pub channels: BTreeMap<i32, (u32, Events<u32>)>,
    pub regions: BTreeMap<u32, MemoryRegion>,
    pub completion_queues: BTreeMap<u32, CompletionQueue>,
    pub shared_queues: BTreeMap<u32, ReceiveQueue>,
    pub pairs: BTreeMap<u32, QueuePair>,
    pub routes: BTreeMap<u32, sys::ibv_ah_attr>,
    last_number: u32,
}

// SAFETY: its pointers name objects of this device and registered memory, not a thread's own data.
unsafe impl Send for State {}

#[derive(Default)]
pub struct HostState {
    pub adapters: Vec<Adapter>,
    pub crashed: bool,
    pub locked_limit: Option<usize>,
    pub counters: Counters,
}

/// What one host holds, and what it has done.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Its live registrations.
    pub registrations: usize,
    /// The registrations that it ever made.
    pub registrations_made: usize,
    /// The bytes of its live registrations.
    pub registered_bytes: usize,
    /// Its live queue pairs.
    pub queue_pairs: usize,
    /// Those of its registrations that were with relaxed ordering.
    pub relaxed_registrations_made: usize,
    /// Its datagrams, by the number of its port.
    pub datagrams: BTreeMap<u8, u64>,
    /// The sends that it completed on reliable connections, by the number of its port.
    pub sends: BTreeMap<u8, u64>,
    /// The requests that it posted on them.
    pub requests: u64,
    /// Those that were inline.
    pub inline: u64,
    /// The calls that posted them.
    pub doorbells: u64,
    /// The requests that it signalled on them.
    pub signalled: u64,
    /// The times that one of its sends found no receive posted.
    pub rnr_naks: u64,
    /// The bytes that it read, by the number of its port.
    pub read_bytes: BTreeMap<u8, usize>,
    /// The service level and traffic class of each route that it made.
    pub classes: Vec<(u8, u8)>,
}

/// What is common to all objects.
pub struct Owner {
    pub place: Place,
    /// The objects that must outlive it.
    pub parents: Vec<u32>,
    pub locked: usize,
    /// Its events that were taken and not acknowledged.
    pub unacknowledged: u32,
}

/// A queue whose descriptor is readable while it is not empty.
pub struct Events<T> {
    pub descriptor: OwnedFd,
    items: VecDeque<T>,
}

impl<T> Events<T> {
    pub fn new() -> Outcome<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE);
        Ok(Self {
            descriptor: descriptor.map_err(|errno| errno.raw_os_error())?,
            items: VecDeque::new(),
        })
    }

    pub fn push(&mut self, item: T) {
        self.items.push_back(item);
        _ = rustix::io::write(&self.descriptor, &1u64.to_ne_bytes());
    }

    pub fn pop(&mut self) -> Option<T> {
        self.items.pop_front().inspect(|_| _ = rustix::io::read(&self.descriptor, &mut [0; 8]))
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        for _ in 0..self.items.len() {
            self.pop().filter(&keep).into_iter().for_each(|item| self.push(item));
        }
    }

    pub fn would_block(&self) -> io::Result<bool> {
        Ok(!rustix::fs::fcntl_getfl(&self.descriptor)?.contains(rustix::fs::OFlags::NONBLOCK))
    }
}

pub struct MemoryRegion {
    pub domain: u32,
    pub start: u64,
    pub len: u64,
    pub access: u32,
}

pub struct CompletionQueue {
    pub raw: *mut sys::ibv_cq,
    pub channel: i32,
    pub capacity: usize,
    /// Whether it is armed, and if so whether only for solicited messages.
    pub armed: Option<bool>,
    /// Each with the number of requests on its send queue that polling it frees.
    pub entries: VecDeque<(sys::ibv_wc, u64)>,
}

#[derive(Default)]
pub struct ReceiveQueue {
    pub domain: u32,
    pub depth: usize,
    pub posted: VecDeque<(u64, Vec<sys::ibv_sge>)>,
}

pub struct QueuePair {
    pub raw: *mut sys::ibv_qp,
    pub place: Place,
    pub domain: u32,
    pub reliable: bool,
    pub sizes: sys::ibv_qp_cap,
    pub set: sys::ibv_qp_attr,
    pub send_completions: u32,
    pub receive_completions: u32,
    pub shared: Option<u32>,
    pub receives: ReceiveQueue,
    /// The requests that have a slot. They are numbered from `freed`, and run up to `done`.
    pub slots: VecDeque<Slot>,
    pub freed: u64,
    pub done: u64,
    /// The writes that it has acknowledged and that memory does not have yet.
    pub unseen_writes: Vec<(u64, Vec<u8>)>,
}

#[derive(Clone)]
pub struct Slot {
    pub request: sys::ibv_send_wr,
    pub segments: Vec<sys::ibv_sge>,
    /// What a send or write found in its segments when it was posted.
    pub data: Vec<u8>,
    /// A datagram's address handle.
    pub route: u32,
}

impl Slot {
    pub fn is_inline(&self) -> bool {
        self.request.send_flags & sys::IBV_SEND_INLINE != 0
    }
}

impl State {
    pub fn adapter(&self, (host, adapter): Place) -> &Adapter {
        &self.hosts[host].adapters[adapter]
    }

    pub fn port(&self, place: Place, number: u8) -> Option<&PortSpec> {
        self.adapter(place).ports.get(usize::from(number).checked_sub(1)?)
    }

    pub fn counters(&mut self, place: Place) -> &mut Counters {
        &mut self.hosts[place.0].counters
    }

    pub fn pair(&mut self, number: u32) -> &mut QueuePair {
        self.pairs.get_mut(&number).expect("a live queue pair")
    }

    /// Records a violation unless `rule` is `kept`.
    pub fn require(&mut self, kept: bool, rule: &str) -> Outcome<()> {
        if !kept && !self.violations.iter().any(|known| known == rule) {
            self.violations.push(rule.into());
        }
        if kept { Ok(()) } else { Err(libc::EINVAL) }
    }

    /// Numbers a new object that locks `locked` bytes.
    pub fn create(&mut self, place: Place, parents: &[u32], locked: usize) -> Outcome<u32> {
        let others = self.owners.values().filter(|owner| owner.place.0 == place.0);
        let total = others.map(|owner| owner.locked).sum::<usize>() + locked;
        if locked > 0 && self.hosts[place.0].locked_limit.is_some_and(|limit| total > limit) {
            return Err(libc::ENOMEM);
        }
        self.last_number += 1;
        self.owners.insert(
            self.last_number,
            Owner { place, parents: parents.into(), locked, unacknowledged: 0 },
        );
        Ok(self.last_number)
    }

    pub fn destroy(&mut self, number: u32) {
        let childless = !self.owners.values().any(|owner| owner.parents.contains(&number));
        _ = self.require(childless, "an object outlives those made from it");
        let acknowledged =
            self.owners.remove(&number).is_some_and(|owner| owner.unacknowledged == 0);
        _ = self
            .require(acknowledged, "every event is acknowledged before its object is destroyed");
    }

    /// Queues an event for every context on an adapter.
    pub fn broadcast(&mut self, place: Place, event: sys::ibv_async_event) {
        let here =
            self.contexts.iter_mut().filter(|(number, _)| self.owners[number].place == place);
        here.for_each(|(_, events)| events.push(event));
    }

    /// Whether `key` gives `domain` this access to the whole range.
    pub fn allows(&self, domain: u32, key: u32, start: u64, len: u64, access: u32) -> bool {
        self.regions.get(&key).is_some_and(|region| {
            region.domain == domain
                && region.access & access == access
                && start >= region.start
                && start.checked_add(len).is_some_and(|end| end <= region.start + region.len)
        })
    }

    pub fn allows_all(&self, domain: u32, segments: &[sys::ibv_sge], access: u32) -> bool {
        let allowed = |part: &sys::ibv_sge| {
            self.allows(domain, part.lkey, part.addr, part.length.into(), access)
        };
        segments.iter().all(allowed)
    }

    pub fn complete(&mut self, queue: u32, entry: sys::ibv_wc, frees: u64) {
        self.complete_as(queue, entry, frees, entry.status != sys::IBV_WC_SUCCESS);
    }

    pub fn complete_as(
        &mut self,
        queue: u32,
        mut entry: sys::ibv_wc,
        frees: u64,
        is_solicited: bool,
    ) {
        if entry.status != sys::IBV_WC_SUCCESS {
            // These are not valid in a failure, so they are made to mislead.
            (entry.opcode, entry.byte_len, entry.wc_flags) = (!entry.opcode, u32::MAX, u32::MAX);
        }
        let (number, notifies) = (queue, !self.has_defect(Defect::NeverNotifies));
        let queue = self.completion_queues.get_mut(&number).expect("a live completion queue");
        let fits = queue.entries.len() < queue.capacity;
        queue.entries.push_back((entry, frees));
        if queue.armed.take_if(|only_solicited| is_solicited || !*only_solicited).is_some()
            && notifies
        {
            self.channels.get_mut(&queue.channel).expect("a live channel").1.push(number);
        }
        if !fits && !self.has_defect(Defect::HidesOverrun) {
            let event_type = sys::IBV_EVENT_CQ_ERR;
            let event = sys::ibv_async_event { event_type, ..Blank::blank() };
            self.broadcast(self.owners[&number].place, event);
        }
        _ = self.require(fits, "a completion queue never overruns");
    }
}
