//! Who gets a connection, and that order holds when one is made or given back.

use std::time::Duration;

use twill_transport::{Access, Error, Operation};
use twill_transport_verbs::{
    Options,
    strict::{Adapter, Fabric},
};

use crate::process::{Process, finish, options, quick_ticks, register, send_tags, start, until};

#[test]
fn two_peers_that_are_busy_at_once_share_one_connection() {
    for faulty_percent in [0, 0, 0, 10] {
        let fabric = Fabric::default();
        fabric.disturb_datagrams(faulty_percent);
        let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, Adapter::routed_roce));
        let mut links = [(a.connect(&b).unwrap(), 1), (b.connect(&a).unwrap(), 1)];
        until("both use a connection", || {
            links.iter_mut().for_each(|(link, next)| send_tags(&mut **link, next, *next + 39));
            _ = a.progress() | b.progress();
            a.sends() > 100 && b.sends() > 100
        });
        for (process, (_, next)) in [&mut b, &mut a].into_iter().zip(&links) {
            until("all arrive", || {
                !process.progress() && process.inbox.total() == *next as usize - 1
            });
            assert_eq!(process.inbox.tags, Vec::from_iter(1..*next));
            assert_eq!(process.queue_pairs(), 2);
        }
    }
}

#[test]
fn an_idle_connection_is_given_back_and_order_holds_across_every_change() {
    for adapter in
        [Adapter::routed_roce, |host| Adapter { shared_receives: 0, ..Adapter::routed_roce(host) }]
    {
        let fabric = Fabric::default();
        fabric.disturb_datagrams(5);
        let quick = quick_ticks(400);
        let [mut a, mut b] = [(); 2].map(|()| Process::with(&fabric, adapter, &quick));
        let (mut link, mut next) = (a.connect(&b).unwrap(), 1);
        for _ in 0..3 {
            let before = a.sends();
            until("the pair is busy", || {
                let last = next + 9;
                send_tags(&mut *link, &mut next, last);
                b.progress();
                a.sends() > before + 5
            });
            // The receiver is away meanwhile, so the last messages are still in its completion queue.
            let last = next + 2;
            send_tags(&mut *link, &mut next, last);
            let (before, datagrams) = (a.sends(), a.datagrams());
            until("the connection is offered back", || a.datagrams() > datagrams + 2);
            until("it has gone", || {
                !(a.progress() | b.progress()) && a.queue_pairs() + b.queue_pairs() == 2
            });
            let last = next + 2;
            send_tags(&mut *link, &mut next, last);
            assert_eq!(a.sends(), before);
        }
        until("all arrive", || !b.progress() && b.inbox.total() == next as usize - 1);
        assert_eq!(b.inbox.tags, Vec::from_iter(1..next));
    }
}

#[test]
fn ranks_share_a_small_adapter_and_every_peer_is_served() {
    const RANKS: u32 = 4;
    let fabric = Fabric::default();
    let host = fabric.host(|host| vec![Adapter { queue_pairs: 16, ..Adapter::routed_roce(host) }]);
    let shared = Options { local_ranks: RANKS, receive_memory: 256 << 10, ..options() };
    let mut ranks: Vec<_> =
        (0..RANKS).map(|rank| Process::on(host.clone(), 100 + rank, &shared)).collect();
    let mut peers: Vec<_> =
        (0..6).map(|_| Process::with(&fabric, Adapter::routed_roce, &shared)).collect();
    for rank in &mut ranks {
        for (index, peer) in peers.iter_mut().enumerate() {
            let mut link =
                if index < 2 { rank.busy_link(peer) } else { rank.connect(peer).unwrap() };
            peer.receive(&mut *link, 200, 8);
        }
    }
    assert_eq!(host.counters().queue_pairs, (RANKS + 16 / 2) as usize);
}

#[test]
fn a_full_pool_refuses_transfers_until_an_idle_connection_makes_room() {
    let (fabric, mut here, mut there) = (Fabric::default(), [0; 8], [1; 8]);
    let one = Options { connections: Some(1), timeout: Duration::from_secs(3), ..options() };
    let [mut a, mut b, mut c] =
        [(); 3].map(|()| Process::with(&fabric, Adapter::routed_roce, &one));
    let (_idle, mut link) = (a.busy_link(&mut b), c.link(&mut b));
    let (registration, mut refusals) = (register(&b, &mut there, Access::Read).unwrap(), 0);
    until("the get is done", || {
        start(&mut *link, Operation::Get, &mut here, registration.key);
        let outcome = finish(&mut *link);
        refusals += usize::from(matches!(outcome, Err(Error::Refused(_))));
        _ = b.progress() | c.progress();
        outcome.is_ok()
    });
    assert!(refusals > 0 && here == there && b.queue_pairs() == 2);
}

#[test]
fn a_connection_that_has_had_an_atomic_is_not_given_back() {
    let (fabric, mut old, mut word) = (Fabric::default(), [0; 8], [0u64]);
    let quick = quick_ticks(160);
    let [mut a, mut b, mut c] =
        [(); 3].map(|()| Process::with(&fabric, Adapter::routed_roce, &quick));
    let registration =
        register(&b, bytemuck::cast_slice_mut(&mut word), Access::ReadWrite).unwrap();
    let mut link = a.link(&mut b);
    start(&mut *link, Operation::FetchAdd(1), &mut old, registration.key);
    finish(&mut *link).unwrap();
    let _later = c.busy_link(&mut b);
    until("a later connection has gone", || {
        !(a.progress() | b.progress() | c.progress()) && c.queue_pairs() == 1
    });
    assert_eq!(a.queue_pairs(), 2);
}

#[test]
fn a_peer_that_has_no_locked_memory_for_a_connection_is_served_by_datagram() {
    let fabric = Fabric::default();
    let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, Adapter::routed_roce));
    b.host.limit_locked_memory(0);
    b.receive(&mut *a.connect(&b).unwrap(), 2000, 100);
    a.receive(&mut *b.connect(&a).unwrap(), 2000, 100);
    assert_eq!(a.sends() + b.sends(), 0);
}

#[test]
fn a_first_atomic_that_meets_an_offer_to_close_is_done_once() {
    let (fabric, mut old, mut word) = (Fabric::default(), [0; 8], [0u64]);
    let quick = quick_ticks(160);
    for round in 1..=5 {
        let [mut a, mut b] = [(); 2].map(|()| Process::with(&fabric, Adapter::routed_roce, &quick));
        let registration =
            register(&b, bytemuck::cast_slice_mut(&mut word), Access::ReadWrite).unwrap();
        let mut link = a.busy_link(&mut b);
        let datagrams = a.datagrams();
        until("the connection is offered back", || a.datagrams() > datagrams);
        start(&mut *link, Operation::FetchAdd(1), &mut old, registration.key);
        let mut outcome = None;
        until("it ends", || {
            _ = a.progress() | b.progress();
            !link.advance(&mut |_, end| outcome = Some(end)).unwrap().unfinished
        });
        drop(registration);
        assert!(outcome.unwrap().is_ok() && word == [round]);
    }
}
