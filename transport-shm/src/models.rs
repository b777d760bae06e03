//! `loom` models of the code that two processes run on shared memory.
//!
//! Each model must pass as it is, and must fail when any ordering that it rests on is weakened.

use std::{array, cell::UnsafeCell, sync::Arc};

use loom::thread;
use twill_transport::{Header, cache::Apart};

use crate::{
    bell::Bell,
    claim::{Chunks, Claim},
    consumer::Consumer,
    producer::Producer,
    ring::{DATA, INLINE, MAX_PAYLOAD, Ring, SLOTS, Tray},
    sync::{Edge, WEAKENED, Witness, heavy_barrier},
    trays::Trays,
};

const TONE: usize = 5;

type Ends = (Producer<Arc<Ring>>, Consumer<Arc<Ring>>);

fn ring() -> Arc<Ring> {
    let tray = |_| Tray { bytes: UnsafeCell::new([0; MAX_PAYLOAD]), witness: Witness::default() };
    Arc::new(Ring {
        consumed: Apart::default(),
        parking: Apart::default(),
        pace: Apart::default(),
        claims: Default::default(),
        slots: Default::default(),
        data: Apart(UnsafeCell::new([0; DATA as usize])),
        data_witnesses: array::from_fn(|_| Witness::default()),
        trays: array::from_fn(tray),
    })
}

fn ends() -> Ends {
    let ring = ring();
    // SAFETY: the ring is new.
    unsafe { (Producer::new(ring.clone(), None), Consumer::new(ring, None)) }
}

/// What each of two processes has: a producer towards the other, and a consumer from it.
fn ends_with_trays() -> [Ends; 2] {
    let rings = [ring(), ring()];
    [0, 1].map(|side| {
        let trays = Some(Arc::new(Trays::new(side == 1)));
        // SAFETY: each ring gets one of each, and the two sides' trays are opposite.
        unsafe {
            let producer = Producer::new(rings[side].clone(), trays.as_ref());
            (producer, Consumer::new(rings[1 - side].clone(), trays))
        }
    })
}

fn try_send(producer: &mut Producer<Arc<Ring>>, number: u32, len: usize) -> bool {
    assert!(producer.gain_room());
    let header = Header { source: number, ..Header::default() };
    producer.push(&header, 0, len, |room| room.fill(number as u8))
}

fn try_receive(consumer: &mut Consumer<Arc<Ring>>, number: u32, len: usize) -> bool {
    let check = |header: &Header, payload: &[u8]| {
        assert_eq!((header.source, payload), (number, &vec![number as u8; len][..]));
    };
    // SAFETY: the frame has just been peeked.
    consumer.peek().map(|frame| unsafe { consumer.take(frame, check) }.unwrap()).is_some()
}

fn messages_cross_a_ring_that_wraps(len: usize) {
    let (mut producer, mut consumer) = ends();
    let sender = thread::spawn(move || {
        for number in 0..=SLOTS {
            while !try_send(&mut producer, number, len) {
                thread::yield_now();
            }
        }
    });
    for number in 0..=SLOTS {
        while !try_receive(&mut consumer, number, len) {
            thread::yield_now();
        }
        let _ = consumer.give_room();
    }
    sender.join().unwrap();
}

fn a_tray_is_filled_by_another_thread_than_emptied_it() {
    let [(mut question, mut asker), (mut answer, mut answerer)] = ends_with_trays();
    assert!(try_send(&mut question, 7, MAX_PAYLOAD));
    let poller = thread::spawn(move || assert!(try_receive(&mut answerer, 7, MAX_PAYLOAD)));
    // Or else the model never lets the poller go first.
    thread::yield_now();
    assert!((0..2).all(|number| try_send(&mut answer, number, MAX_PAYLOAD)));
    assert!((0..2).all(|number| try_receive(&mut asker, number, MAX_PAYLOAD)));
    poller.join().unwrap();
}

/// Sends as a link does, and says whether it would poke the receiver.
fn send_and_announce(mut producer: Producer<Arc<Ring>>, bell: &Bell) -> bool {
    assert!(try_send(&mut producer, 0, 0));
    let parking = &producer.ring().parking.0;
    parking.needs_bell() && parking.end().is_some_and(|tone| bell.ring(tone))
}

fn a_message_to_a_ring_being_parked_is_noticed() {
    let (producer, consumer) = ends();
    let bell = Arc::new(Bell::default());
    let sender = thread::spawn({
        let bell = bell.clone();
        move || send_and_announce(producer, &bell)
    });
    let parking = &consumer.ring().parking.0;
    let announced = || bell.answer().any(|tone| tone == TONE) && parking.has_ended();
    parking.park(TONE);
    assert!(heavy_barrier());
    let noticed = consumer.peek().is_some() || announced();
    sender.join().unwrap();
    assert!(noticed || announced());
}

fn a_message_wakes_a_receiver_that_falls_asleep() {
    let (producer, consumer) = ends();
    let bell = Arc::new(Bell::default());
    let sender = thread::spawn({
        let bell = bell.clone();
        move || send_and_announce(producer, &bell)
    });
    bell.fall_asleep();
    consumer.ring().parking.0.park(TONE);
    assert!(heavy_barrier());
    let stays_awake = consumer.peek().is_some() || bell.has_rung();
    assert!(sender.join().unwrap() || stays_awake);
}

fn room_wakes_a_sender_that_falls_asleep() {
    let (mut producer, mut consumer) = ends();
    assert!((0..SLOTS).all(|number| try_send(&mut producer, number, 0)));
    let bell = Arc::new(Bell::default());
    let receiver = thread::spawn({
        let bell = bell.clone();
        move || try_receive(&mut consumer, 0, 0) && consumer.give_room() && bell.must_wake()
    });
    bell.fall_asleep();
    assert!(heavy_barrier());
    let stays_awake = try_send(&mut producer, SLOTS, 0);
    assert!(receiver.join().unwrap() || stays_awake);
}

fn the_last_chunk_wakes_an_owner_that_falls_asleep() {
    let shared = Arc::new((Claim::default(), Bell::default()));
    shared.0.open(1, 1);
    assert!(shared.0.begin_help(1));
    let helper = thread::spawn({
        let shared = shared.clone();
        move || !shared.0.end_help(true) && shared.1.must_wake()
    });
    shared.1.fall_asleep();
    assert!(heavy_barrier());
    let stays_awake = shared.0.is_settled();
    assert!(helper.join().unwrap() || stays_awake);
}

/// A transfer of two chunks, and how often each was copied.
#[derive(Default)]
struct Job {
    claim: Claim,
    chunks: [(Witness, std::sync::atomic::AtomicU32); 2],
}

impl Job {
    const LEN: usize = 64 << 10;

    fn copy(&self, chunks: &mut Chunks) {
        let (witness, copies) = &self.chunks[chunks.next().unwrap().start * 2 / Self::LEN];
        witness.write();
        copies.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    }

    fn with_helper(serial: u32, succeeds: bool) -> (Arc<Self>, thread::JoinHandle<()>) {
        let job = Arc::new(Self::default());
        job.claim.open(1, 2);
        let shared = job.clone();
        let helper = thread::spawn(move || {
            let mut chunks = Chunks::new(Self::LEN, false);
            while shared.claim.begin_help(serial) {
                assert_eq!(serial, 1, "a stale request was honoured");
                if succeeds {
                    shared.copy(&mut chunks);
                }
                if !shared.claim.end_help(succeeds) {
                    break;
                }
            }
        });
        (job, helper)
    }
}

fn each_chunk_is_copied_once(serial: u32, helper_succeeds: bool) {
    let (job, helper) = Job::with_helper(serial, helper_succeeds);
    let mut chunks = Chunks::new(Job::LEN, true);
    while !job.claim.is_settled() {
        if job.claim.take() { job.copy(&mut chunks) } else { thread::yield_now() }
    }
    for (witness, copies) in &job.chunks {
        witness.read();
        assert_eq!(copies.load(std::sync::atomic::Ordering::Relaxed), 1);
    }
    helper.join().unwrap();
}

fn an_abandoned_transfer_is_left_alone() {
    let (job, helper) = Job::with_helper(1, true);
    job.claim.close();
    while !job.claim.is_settled() {
        thread::yield_now();
    }
    job.chunks.iter().for_each(|(witness, _)| witness.write());
    helper.join().unwrap();
}

macro_rules! models {
    ($($name:ident: $model:expr, rests on [$($test:ident: $edge:ident),*];)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn holds() {
                WEAKENED.set(None);
                loom::model($model);
            }

            $(
                #[test]
                #[should_panic]
                fn $test() {
                    WEAKENED.set(Some(Edge::$edge));
                    loom::model($model);
                }
            )*
        }
    )*};
}

models! {
    short_messages: || messages_cross_a_ring_that_wraps(INLINE), rests on [
        needs_the_mark_released: SetMark, needs_the_mark_acquired: SeeMark,
        needs_room_released: GiveRoom, needs_room_acquired: SeeRoom
    ];
    long_messages: || messages_cross_a_ring_that_wraps(MAX_PAYLOAD), rests on [
        needs_the_mark_released: SetMark, needs_room_released: GiveRoom
    ];
    trays: a_tray_is_filled_by_another_thread_than_emptied_it, rests on [
        needs_the_tray_released: KeepTray, needs_the_tray_acquired: SeeTray
    ];
    parking: a_message_to_a_ring_being_parked_is_noticed, rests on [
        needs_the_light_barrier: LightBarrier, needs_the_heavy_barrier: HeavyBarrier,
        needs_the_bell_released: RingBell, needs_the_bell_acquired: HearBell
    ];
    sleeping_receiver: a_message_wakes_a_receiver_that_falls_asleep, rests on [
        needs_the_light_barrier: LightBarrier, needs_the_heavy_barrier: HeavyBarrier
    ];
    sleeping_sender: room_wakes_a_sender_that_falls_asleep, rests on [
        needs_the_light_barrier: LightBarrier, needs_the_heavy_barrier: HeavyBarrier
    ];
    sleeping_owner: the_last_chunk_wakes_an_owner_that_falls_asleep, rests on [
        needs_the_light_barrier: LightBarrier, needs_the_heavy_barrier: HeavyBarrier
    ];
    helped_transfer: || each_chunk_is_copied_once(1, true), rests on [
        needs_the_chunk_released: EndChunk, needs_the_chunk_acquired: SeeChunk
    ];
    failing_helper: || each_chunk_is_copied_once(1, false), rests on [];
    stale_helper: || each_chunk_is_copied_once(0, true), rests on [];
    abandoned_transfer: an_abandoned_transfer_is_left_alone, rests on [
        needs_the_chunk_released: EndChunk
    ];
}
