//! Credits: no sender finds the receiver not ready, and none waits for ever.

use twill_transport::Header;
use twill_transport_verbs::{
    Options,
    strict::{Adapter, Fabric},
};

use crate::process::{Process, burst, options, until};

/// `count` processes with ordinary links, and a receiver that has only 16 buffers.
fn crowd(fabric: &Fabric, count: usize) -> (Process, Vec<Process>) {
    let small = |host| Adapter { shared_receives: 16, ..Adapter::routed_roce(host) };
    (Process::new(fabric, small), (0..count).map(|_| Process::new(fabric, small)).collect())
}

#[test]
fn a_flood_from_more_peers_than_buffers_never_finds_the_receiver_not_ready() {
    const EACH: usize = 100;
    let fabric = Fabric::default();
    fabric.disturb_datagrams(10);
    let (mut root, mut senders) = crowd(&fabric, 40);
    let mut links: Vec<_> = senders.iter_mut().map(|it| (it.busy_link(&mut root), EACH)).collect();
    let (before, registered) = (root.inbox.total(), root.host.counters().registered_bytes);
    until("the flood has arrived", || {
        links.iter_mut().for_each(|(link, left)| *left -= burst(&mut **link, *left, 8));
        root.progress();
        root.inbox.total() == before + senders.len() * EACH
    });
    assert!(senders.iter().chain([&root]).all(|process| process.host.counters().rnr_naks == 0));
    assert!(senders.iter().all(|sender| sender.sends() > EACH as u64));
    assert!(registered < 2 << 20, "receive memory grew with the peers");
}

#[test]
fn credit_is_recalled_from_peers_that_have_stopped_calling_their_links() {
    let fabric = Fabric::default();
    let (mut root, mut senders) = crowd(&fabric, 24);
    let mut links: Vec<_> = senders.iter_mut().map(|sender| sender.busy_link(&mut root)).collect();
    // Each in turn needs credit that the others, who do nothing meanwhile, hold between them.
    links.iter_mut().for_each(|link| root.receive(&mut **link, 20, 8));
    assert!(senders.iter().all(|sender| sender.host.counters().rnr_naks == 0));
}

#[test]
fn a_stream_costs_few_extra_sends_and_few_completions() {
    const COUNT: u64 = 4000;
    let fabric = Fabric::default();
    let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, Adapter::routed_roce));
    let mut link = a.busy_link(&mut b);
    let (before, datagrams) = (a.host.counters(), a.datagrams() + b.datagrams());
    b.receive(&mut *link, COUNT as usize, 8);
    let after = a.host.counters();
    assert_eq!((a.sends() - before.sends[&1], b.sends()), (COUNT, 0));
    let datagrams = a.datagrams() + b.datagrams() - datagrams;
    assert!(datagrams <= COUNT / 40, "{datagrams} datagrams for grants");
    assert!(after.signalled <= COUNT / 16, "{} signalled sends", after.signalled);
}

#[test]
fn messages_that_are_ready_together_take_one_doorbell_and_no_other_waits() {
    let fabric = Fabric::default();
    let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, Adapter::routed_roce));
    let mut link = a.busy_link(&mut b);
    let (before, header) = (a.host.counters(), Header::default());
    assert_eq!(link.send_chain(&mut std::iter::repeat_n((&header, &[1; 8][..]), 10)), 10);
    assert_eq!(burst(&mut *link, 1, 8), 1);
    assert_eq!(
        (a.sends() - before.sends[&1], a.host.counters().doorbells - before.doorbells),
        (11, 2)
    );
}

#[test]
fn send_buffers_are_collected_from_links_that_are_not_called() {
    let fabric = Fabric::default();
    let small = Options { receive_memory: 256 << 10, ..options() };
    let mut a = Process::with(&fabric, Adapter::routed_roce, &small);
    let [mut b, mut c] = [(); 2].map(|()| Process::new(&fabric, Adapter::routed_roce));
    let (mut to_b, mut to_c) = (a.busy_link(&mut b), a.busy_link(&mut c));
    b.receive(&mut *to_b, 100, 8);
    fabric.pause(true);
    let mut held = 0;
    until("one link holds all eight buffers", || {
        held += burst(&mut *to_b, 8 - held, 1000);
        held == 8
    });
    assert_eq!(burst(&mut *to_c, 1, 1000), 0);
    fabric.pause(false);
    c.receive(&mut *to_c, 10, 1000);
}
