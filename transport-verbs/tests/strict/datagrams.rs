//! What a first message costs, and who is not heard.

use std::sync::{Arc, Mutex};

use twill_transport::{Error, Header, Sent};
use twill_transport_verbs::{
    Options,
    strict::{Adapter, Fabric},
};

use crate::process::{Process, burst, options, send_tags, until};

fn one_port(host: u16) -> Adapter {
    let mut adapter = Adapter::small_infiniband(host);
    adapter.ports.truncate(1);
    Adapter { queue_depth: 256, completions: 256, ..adapter }
}

#[test]
fn a_first_message_is_the_first_packet_and_takes_no_queue_pair() {
    let fabric = Fabric::default();
    let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, one_port));
    let sent = Arc::new(Mutex::new(Vec::new()));
    let log = sent.clone();
    fabric.tamper(move |sending| log.lock().unwrap().push(sending.data.clone()));
    let mut link = a.connect(&b).unwrap();
    assert_eq!(link.send(&Header::default(), b"greeting"), Sent::Done);
    until("it arrives", || !b.progress() && b.inbox.total() == 1);
    let sent = sent.lock().unwrap().clone();
    assert!(sent[0].ends_with(b"greeting"));
    // A slow machine may send it again before the acknowledgement comes.
    assert!(sent.iter().all(|it| it.len() == 64 || it.ends_with(b"greeting")), "{sent:?}");
    assert_eq!([a.queue_pairs(), b.queue_pairs()], [1, 1]);
}

#[test]
fn a_datagram_of_an_earlier_process_is_dropped() {
    let fabric = Fabric::default();
    let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, one_port));
    let recorded = Arc::new(Mutex::new(Vec::new()));
    let record = recorded.clone();
    fabric.tamper(move |sending| record.lock().unwrap().push(sending.data.clone()));
    drop((a.link(&mut b), a, b));

    // The names and the job key are the same. Each of its datagrams comes in place of a new one.
    let hosts = [1, 2].map(|_| fabric.host(|host| vec![one_port(host)]));
    let (mut a, mut b) = (
        Process::on(hosts[0].clone(), 1, &options()),
        Process::on(hosts[1].clone(), 2, &options()),
    );
    let mut replays = std::mem::take(&mut *recorded.lock().unwrap());
    replays.extend([vec![], vec![0xff; 200]]);
    fabric.tamper(move |sending| replays.pop().into_iter().for_each(|old| *sending.data = old));
    let mut link = a.connect(&b).unwrap();
    send_tags(&mut *link, &mut 1, 3);
    until("the new messages arrive", || !b.progress() && b.inbox.tags.len() == 3);
    assert_eq!(b.inbox.total(), 3);
}

#[test]
fn a_receiver_that_does_not_poll_holds_a_bounded_amount_and_then_invites_the_sender() {
    let fabric = Fabric::default();
    let small = Options { receive_memory: 256 << 10, connections: Some(0), ..options() };
    let [mut a, mut b] = [(); 2].map(|()| Process::with(&fabric, one_port, &small));
    let (mut link, mut sent) = (a.connect(&b).unwrap(), 0);
    until("the receiver's memory is full", || {
        sent += burst(&mut *link, 10, 1000);
        sent > 250
    });
    (0..2000).for_each(|_| sent += burst(&mut *link, 10, 1000));
    assert!(sent < 350, "{sent} messages were taken");
    until("all arrive", || !b.progress() && b.inbox.total() == sent);
}

#[test]
fn a_pair_that_falls_silent_is_handed_off_with_just_what_did_not_arrive() {
    for loses_only_answers in [false, true] {
        let fabric = Fabric::default();
        let timeout = std::time::Duration::from_secs(1);
        let with_tcp = Options { has_fallback: true, timeout, ..options() };
        let [mut a, mut b] = [(); 2].map(|()| Process::with(&fabric, one_port, &with_tcp));
        let (mut link, mut next) = (a.connect(&b).unwrap(), 1);
        send_tags(&mut *link, &mut next, 4);
        until("the first arrive", || !b.progress() && b.inbox.total() == 4);
        fabric.tamper(move |it| {
            it.data.retain({
                let keeps = loses_only_answers && it.data.len() > 64;
                move |_| keeps
            })
        });
        send_tags(&mut *link, &mut next, 12);
        until("the link gives up", || {
            matches!(link.advance(&mut |_, _| ()), Err(Error::Unreachable { .. }))
        });

        let there = b.transport.hand_off(a.identity.name).unwrap();
        let here = a.transport.hand_off(b.identity.name).unwrap();
        while b.progress() {}
        assert_eq!(b.inbox.tags.len() > 4, loses_only_answers);
        b.inbox.tags.extend((here.undelivered)(there.receipt).iter().map(|(header, _)| header.tag));
        assert_eq!(b.inbox.tags, Vec::from_iter(1..=12));
        assert_eq!(burst(&mut *link, 1, 8), 0);
    }
}

#[test]
fn after_one_timeout_with_no_answer_ever_other_peers_go_to_tcp_at_once() {
    let fabric = Fabric::default();
    let with_tcp =
        Options { has_fallback: true, timeout: std::time::Duration::from_millis(200), ..options() };
    let [mut a, b, c] = [(); 3].map(|()| Process::with(&fabric, one_port, &with_tcp));
    a.host.recable(0, 1, 9);
    burst(&mut *a.connect(&b).unwrap(), 1, 8);
    a.sleep_until_loss();
    assert!(matches!(a.connect(&c), Err(Error::Unreachable { .. })));
}
