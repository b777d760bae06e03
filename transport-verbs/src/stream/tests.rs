//! The streams on a simulated network with a virtual clock. `--nocapture` prints the figures.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    collections::{BTreeMap, VecDeque},
};

use bytemuck::{Zeroable, bytes_of};
use twill_transport::WorldName;

use super::*;
use crate::{
    device::{Mtu, PartitionKey},
    link::VerbsLink,
    wire::PortAddress,
};

const LATENCY: Micros = 2;
const RANKS_ON_A_NODE: u32 = 128;

/// Each datagram with the rank that it is for, which is the number of its queue pair.
#[derive(Default)]
struct Outbox(Vec<(u32, Vec<u8>)>);

impl Wire for Outbox {
    fn send(&mut self, datagram: Datagram<'_>) {
        self.0.push((datagram.to.number, [bytes_of(&datagram.header), datagram.data].concat()));
    }
}

fn identity(rank: u32) -> Identity {
    Identity { name: ProcessName::new(WorldName::from_bits(1), rank), key: JobKey([3; 16]) }
}

fn address(rank: u32) -> Address {
    let (lid, mtu) = ((1 + rank / RANKS_ON_A_NODE) as u16, Mtu::at_most(4096));
    let port = PortAddress { lid, mtu, partition: PartitionKey(0xffff), ..Zeroable::zeroed() };
    Address {
        instance: 1000 + u64::from(rank),
        ports: Ports::from_slice(&[QueuePairAddress { port, number: rank }]),
    }
}

fn process(rank: u32) -> Streams<Outbox> {
    let timeouts = Timeouts { silence: 12_500_000, brief: 2_500_000 };
    Streams::new(Outbox::default(), identity(rank), address(rank), timeouts)
}

fn send(from: &mut Streams<Outbox>, to: u32, tag: i32, len: usize, now: Micros) {
    if from.status(identity(to).name) != Status::InUse {
        from.add(identity(to), &address(to));
    }
    let header = Header { tag, ..Header::default() };
    from.send(identity(to).name, &header, len, &mut |space| space.fill(tag as u8), now);
}

/// Processes whose datagrams all go to or come from rank 0.
struct Network {
    processes: Vec<Streams<Outbox>>,
    in_flight: BTreeMap<(Micros, u64), (u32, Vec<u8>)>,
    /// Rank 0's receive queue of 1,024, from which it takes one datagram in a microsecond.
    queue: VecDeque<Vec<u8>>,
    /// The tags that rank 0 has had from each.
    tags: BTreeMap<u32, Vec<i32>>,
    has_room: bool,
    faulty_percent: u32,
    /// Those of all but rank 0.
    datagrams: u64,
    serial: u64,
    rng: fastrand::Rng,
    now: Micros,
}

impl Network {
    fn new(ranks: u32, seed: u64) -> Self {
        let (in_flight, queue, tags) = Default::default();
        let (processes, rng) = ((0..ranks).map(process).collect(), fastrand::Rng::with_seed(seed));
        Self {
            processes,
            in_flight,
            queue,
            tags,
            has_room: true,
            faulty_percent: 0,
            datagrams: 0,
            serial: 0,
            rng,
            now: 1,
        }
    }

    fn launch(&mut self, rank: usize) {
        for datagram in std::mem::take(&mut self.processes[rank].wire.0) {
            self.datagrams += u64::from(rank != 0);
            let mut happens = || self.rng.u32(..100) < self.faulty_percent;
            for _ in 0..usize::from(!happens()) + usize::from(happens()) {
                let delay = if self.rng.u32(..100) < self.faulty_percent {
                    self.rng.u64(..20_000)
                } else {
                    0
                };
                self.serial += 1;
                self.in_flight.insert((self.now + LATENCY + delay, self.serial), datagram.clone());
            }
        }
    }

    /// Runs until all is acknowledged, or until `end`.
    fn run(&mut self, end: Micros) {
        (0..self.processes.len()).for_each(|rank| self.launch(rank));
        let mut deadline = 0;
        while self.now < end {
            while let Some(entry) = self.in_flight.first_entry().filter(|it| it.key().0 <= self.now)
            {
                match entry.remove() {
                    (0, datagram) => {
                        self.queue.extend((self.queue.len() < 1024).then_some(datagram))
                    }
                    (rank, datagram) => {
                        self.processes[rank as usize].receive(
                            0,
                            &datagram,
                            true,
                            self.now,
                            |_, _| (),
                        );
                        deadline = self.processes[rank as usize].deadline.min(deadline);
                        self.launch(rank as usize);
                    }
                }
            }
            let (root, tags) = (&mut self.processes[0], &mut self.tags);
            let is_busy = match self.queue.pop_front() {
                Some(datagram) => {
                    root.receive(0, &datagram, self.has_room, self.now, |from, frame| {
                        let Frame::Message(header, payload) = frame else { panic!("no message") };
                        assert!(payload.iter().all(|byte| *byte == header.tag as u8));
                        tags.entry(from.rank()).or_default().push(header.tag);
                    });
                    root.acknowledge_all();
                    true
                }
                None => self.has_room && root.invite(),
            };
            self.launch(0);
            if self.now >= deadline {
                for rank in 1..self.processes.len() {
                    if self.processes[rank].deadline <= self.now {
                        assert_eq!(self.processes[rank].retransmit(self.now), []);
                        self.launch(rank);
                    }
                }
                // Timers have a resolution too.
                deadline = self
                    .processes
                    .iter()
                    .map(|it| it.deadline)
                    .fold(Micros::MAX, Micros::min)
                    .max(self.now + 500);
            }
            let arrival = self.in_flight.keys().next().map_or(Micros::MAX, |key| key.0);
            match if is_busy { self.now + 1 } else { arrival.min(deadline) } {
                Micros::MAX => return,
                next => self.now = next.min(end),
            }
        }
    }

    fn assert_all_arrived(&self, count: i32) {
        assert_eq!(self.tags.len(), self.processes.len() - 1);
        assert!(self.tags.values().all(|tags| tags.iter().copied().eq(0..count)));
    }
}

#[test]
fn a_first_message_takes_one_datagram_and_its_acknowledgement() {
    let mut network = Network::new(2, 0);
    send(&mut network.processes[1], 0, 0, 8, 1);
    network.run(Micros::MAX);
    network.assert_all_arrived(1);
    assert_eq!((network.datagrams, network.serial), (1, 2));
}

#[test]
fn messages_arrive_once_and_in_order_whatever_is_lost_repeated_or_overtaken() {
    for seed in 0..40 {
        let mut network = Network::new(3, seed);
        network.faulty_percent = [1, 5, 20, 40][seed as usize % 4];
        for rank in [1, 2] {
            // Its positions wrap around.
            network.processes[rank].add(identity(0), &address(0));
            network.processes[rank].peer(identity(0).name).unwrap().sent = u32::MAX - 20_000;
        }
        for tag in 0..100 {
            for rank in [1, 2] {
                let len = network.rng.choice([0, 8, 100, 4000, 8192]).unwrap();
                send(&mut network.processes[rank], 0, tag, len, network.now);
            }
            network.has_room = network.rng.u8(..10) > 0;
            let end = network.now + network.rng.u64(..5000);
            network.run(end);
        }
        network.has_room = true;
        network.run(Micros::MAX);
        network.assert_all_arrived(100);
    }
}

#[test]
fn an_incast_from_4096_senders_ends_with_no_storm_of_retries() {
    const SENDERS: u32 = 4096;
    for (len, least, computes_for) in [(8, 1, 0), (8192, 3, 0), (8192, 3, 10_000_000)] {
        let mut network = Network::new(SENDERS + 1, 0);
        network.processes[1..].iter_mut().for_each(|sender| send(sender, 0, 0, len, 1));
        network.has_room = false;
        network.run(computes_for);
        network.has_room = true;
        let waiting = std::mem::take(&mut network.datagrams) * u64::from(computes_for > 0);
        let before = if computes_for > 0 { 0 } else { u64::from(SENDERS * least) };
        network.run(Micros::MAX);
        network.assert_all_arrived(1);
        let each = |count: u64| count as f64 / f64::from(SENDERS);
        let sent = each(network.datagrams + before);
        println!(
            "{len} B: {sent:.2} datagrams for {least}, after {:.1} while it had no room",
            each(waiting)
        );
        // All but a queue's worth of the first burst is lost, so nearly twice the least is unavoidable.
        assert!(sent <= 2.5 * f64::from(least) && each(waiting) <= 12.0);
    }
}

#[test]
fn a_silent_peer_is_reported_once_and_a_suspension_does_not_count() {
    let mut sender = process(1);
    send(&mut sender, 0, 0, 8, 1);
    let woken = 3_600_000_000;
    assert_eq!(sender.retransmit(woken), []);
    let mut now = woken;
    while sender.retransmit(now).is_empty() {
        now = sender.deadline;
    }
    assert!((10_400_000..11_000_000).contains(&(now - woken)) && sender.wire.0.len() < 70);
}

thread_local!(static ALLOCATED: Cell<isize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + with_overhead(layout.size()));
        // SAFETY: the caller upholds `GlobalAlloc`'s contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        ALLOCATED.set(ALLOCATED.get() - with_overhead(layout.size()));
        // SAFETY: the caller upholds `GlobalAlloc`'s contract.
        unsafe { System.dealloc(start, layout) }
    }
}

/// As glibc's `malloc` rounds it.
fn with_overhead(size: usize) -> isize {
    (size + 8).next_multiple_of(16).max(32) as isize
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn an_idle_peer_costs_at_most_256_bytes_and_a_tick_probes_few() {
    for peers in [16, 1024, 100_000] {
        let (mut root, before) = (process(0), ALLOCATED.get());
        for rank in 1..=peers {
            let mut peer = process(rank);
            send(&mut root, rank, 0, 8, 1);
            send(&mut peer, 0, 0, 8, 1);
            for _ in 0..2 {
                for (from, to) in [(0, 1), (1, 0)] {
                    let pair = [&mut root, &mut peer];
                    for (_, datagram) in std::mem::take(&mut pair[from].wire.0) {
                        pair[to].receive(0, &datagram, true, 2, |_, _| ());
                        pair[to].acknowledge_all();
                    }
                }
            }
        }
        assert_eq!(root.awaited(), 0);
        let each =
            (ALLOCATED.get() - before) / peers as isize + with_overhead(size_of::<VerbsLink>());
        println!("{peers} peers: {each} bytes each");
        assert!(each <= 256 || peers == 16);
        (0..TICKS_TO_PROBE).for_each(|_| root.tick(3));
        assert_eq!(root.wire.0.len(), PROBES_PER_TICK.min(peers as usize));
    }
}

/// Passes the datagrams of `from` to `to`, and returns the number of messages that they complete.
fn pass(from: &mut Streams<Outbox>, to: &mut Streams<Outbox>, has_room: bool) -> usize {
    let mut messages = 0;
    for (_, datagram) in std::mem::take(&mut from.wire.0) {
        to.receive(0, &datagram, has_room, 2, |_, frame| {
            messages += usize::from(matches!(frame, Frame::Message(..)))
        });
    }
    to.acknowledge_all();
    messages
}

#[test]
fn a_forgotten_peer_that_lives_cannot_repeat_a_message() {
    let (mut root, mut peer) = (process(0), process(1));
    send(&mut peer, 0, 0, 8, 1);
    let first = peer.wire.0.clone();
    assert_eq!(pass(&mut peer, &mut root, true), 1);
    root.forget(identity(1).name);
    (0..4 * TICKS_TO_REMOVE).for_each(|_| root.tick(3));
    peer.wire.0 = first;
    assert_eq!(pass(&mut peer, &mut root, true), 0);
}

#[test]
fn what_has_come_after_gaps_is_bounded_for_all_peers_together() {
    let mut root = process(0);
    for rank in 1..=5000 {
        let mut peer = process(rank);
        send(&mut peer, 0, 0, 8192, 1);
        peer.wire.0.remove(1);
        send(&mut peer, 0, 1, 4000, 1);
        assert_eq!(pass(&mut peer, &mut root, true), 0);
    }
    let held: usize = root.reassembly.values().map(|it| it.early_bytes()).sum();
    assert!((15 << 20..17 << 20).contains(&held), "{held}");
}

#[test]
fn a_first_message_gets_its_whole_timeout_although_its_sender_shuts_down() {
    let mut sender = process(1);
    send(&mut sender, 0, 0, 8, 1);
    sender.begin_shutdown();
    assert!(!sender.advance_shutdown(true, 1));
    let mut now = 1;
    while sender.retransmit(now).is_empty() {
        now = sender.deadline;
    }
    assert!(now >= 12_500_000, "{now}");
}

#[test]
fn a_shutdown_reaches_every_receiver_without_room_at_once() {
    let mut root = process(0);
    let mut peers: Vec<_> = (1..=2 * MOST_TOLD_AT_ONCE as u32).map(process).collect();
    for (peer, rank) in peers.iter_mut().zip(1..) {
        send(&mut root, rank, 0, 8, 1);
        assert_eq!(pass(&mut root, peer, false), 0);
        pass(peer, &mut root, true);
    }
    root.begin_shutdown();
    root.advance_shutdown(true, 3);
    let mut messages = 0;
    for (rank, datagram) in std::mem::take(&mut root.wire.0) {
        let mut relay = process(0);
        relay.wire.0.push((rank, datagram));
        messages += pass(&mut relay, &mut peers[rank as usize - 1], false);
    }
    assert_eq!(messages, peers.len());
}
