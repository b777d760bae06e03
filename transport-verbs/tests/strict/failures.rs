//! Dead peers and links are reported, and busy or departed peers are not.

use std::{
    hash::Hasher,
    thread,
    time::{Duration, Instant},
};

use twill_transport::{Error, Operation, PeerAddress, Region, RemoteKey, Transfer, TransferId};
use twill_transport_verbs::{
    Options,
    strict::{Adapter, Fabric},
};

use crate::process::{Process, assert_mentions, burst, error_of, options, until};

const TIMEOUT: Duration = Duration::from_secs(2);

fn pair(fabric: &Fabric, adapter: fn(u16) -> Adapter) -> [Process; 2] {
    [(); 2].map(|()| Process::with(fabric, adapter, &Options { timeout: TIMEOUT, ..options() }))
}

#[test]
fn a_sleeping_receiver_learns_of_a_dead_sender_after_all_its_messages() {
    let fabric = Fabric::default();
    let [mut a, mut b] = pair(&fabric, Adapter::routed_roce);
    let mut link = a.busy_link(&mut b);
    let sent = b.inbox.total() + burst(&mut *link, 50, 8);
    a.host.crash();
    let (peer, error, arrived) = b.sleep_until_loss();
    assert_eq!((peer, arrived), (a.identity.name, sent));
    assert_mentions(&error, &["rank 1", "roce0:1", "10.0.1.1", "RETRY_EXC_ERR"]);
    until("its queue pair is released", || !b.progress() && b.host.counters().queue_pairs == 1);
    assert_eq!(b.inbox.lost, []);
}

#[test]
fn a_sleeping_sender_learns_of_a_dead_receiver_without_calling_its_link() {
    let fabric = Fabric::default();
    let [mut a, mut b] = pair(&fabric, Adapter::small_infiniband);
    let mut link = a.busy_link(&mut b);
    b.host.crash();
    assert_eq!(a.sleep_until_loss().0, b.identity.name);
    assert_mentions(&error_of(&mut *link), &["rank 2", "ib0:", "LID"]);
}

#[test]
fn a_link_that_waits_for_credit_from_a_dead_peer_fails() {
    let fabric = Fabric::default();
    let [mut a, mut b] = pair(&fabric, Adapter::routed_roce);
    let mut link = a.busy_link(&mut b);
    while burst(&mut *link, 100, 8) > 0 {}
    b.host.crash();
    assert_mentions(&error_of(&mut *link), &["rank 2", "RETRY_EXC_ERR"]);
}

#[test]
fn a_port_that_goes_down_is_named_with_its_state() {
    let fabric = Fabric::default();
    let [mut a, mut b] = pair(&fabric, Adapter::routed_roce);
    let mut link = a.busy_link(&mut b);
    a.host.take_port_down(0, 1);
    assert_mentions(&error_of(&mut *link), &["rank 2", "port roce0:1 (now DOWN)"]);
}

#[test]
fn a_failed_device_ends_its_connections() {
    let fabric = Fabric::default();
    let [mut a, mut b] = pair(&fabric, Adapter::routed_roce);
    let _link = a.busy_link(&mut b);
    b.host.fail_adapter(0);
    assert_mentions(&b.sleep_until_loss().1, &["rank 1", "the device failed"]);
}

#[test]
fn a_peer_that_died_before_the_first_message_fails_the_link() {
    let fabric = Fabric::default();
    let [mut a, b] = pair(&fabric, Adapter::routed_roce);
    b.host.crash();
    assert_mentions(
        &error_of(&mut *a.connect(&b).unwrap()),
        &["rank 2", "roce0:1", "no answer in 1.25s"],
    );
}

#[test]
fn a_peer_that_computes_for_longer_than_the_timeout_is_not_given_up() {
    let fabric = Fabric::default();
    let [mut a, mut b] = pair(&fabric, Adapter::routed_roce);
    let (mut link, mut sent, start) = (a.connect(&b).unwrap(), 0, Instant::now());
    while start.elapsed() < TIMEOUT * 3 / 2 {
        sent += burst(&mut *link, 10, 8);
        link.advance(&mut |_, _| ()).unwrap();
        a.progress();
        thread::sleep(Duration::from_millis(10));
    }
    until("the early messages arrive", || !b.progress() && b.inbox.total() == sent);
    b.receive(&mut *link, 100, 8);
    assert!(a.inbox.lost.is_empty() && b.inbox.lost.is_empty());
}

#[test]
fn a_peer_that_shut_down_is_an_error_only_for_further_messages() {
    let fabric = Fabric::default();
    let [mut a, mut b] = pair(&fabric, Adapter::routed_roce);
    let (mut link, back) = (a.busy_link(&mut b), b.busy_link(&mut a));
    drop((back, b));
    until("both queue pairs are released", || !a.progress() && a.host.counters().queue_pairs == 1);
    assert!(link.advance(&mut |_, _| ()).is_ok());
    assert_mentions(&error_of(&mut *link), &["the peer has shut down"]);
    assert_eq!(a.inbox.lost, []);
}

#[test]
fn a_grant_that_finds_its_peer_closed_is_no_loss() {
    let fabric = Fabric::default();
    let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, Adapter::routed_roce));
    let mut link = a.busy_link(&mut b);
    // These use up the credit, so more is granted.
    let sent = b.inbox.total() + burst(&mut *link, 1000, 8);
    drop((link, a));
    while b.transport.poll(&mut b.inbox) {}
    b.progress();
    assert_eq!((b.inbox.total(), &b.inbox.lost[..]), (sent, &[][..]));
}

#[test]
fn messages_in_flight_when_their_process_shuts_down_still_arrive() {
    let fabric = Fabric::default();
    let unprobed = Options { timeout: Duration::from_secs(3600), ..options() };
    let [mut a, mut b] = [(); 2].map(|()| Process::with(&fabric, Adapter::routed_roce, &unprobed));
    let mut link = a.busy_link(&mut b);
    let (due, signalled) = (b.inbox.total() + 1, a.host.counters().signalled);
    fabric.pause(true);
    until("the link takes a message", || burst(&mut *link, 1, 8) == 1);
    let (host, leaving) = (a.host.clone(), thread::spawn(move || drop((link, a))));
    until("the link is being flushed", || host.counters().signalled > signalled);
    fabric.pause(false);
    until("it arrives", || !b.progress() && b.inbox.total() == due);
    leaving.join().unwrap();
}

#[test]
fn a_get_of_memory_that_is_not_registered_fails_the_link_on_both_sides() {
    let fabric = Fabric::default();
    let mut word = [0u8; 8];
    let [mut a, mut b] = pair(&fabric, Adapter::routed_roce);
    let mut link = a.busy_link(&mut b);
    let local = Region { start: word.as_mut_ptr(), len: 8 };
    let transfer = Transfer { operation: Operation::Get, local, remote: RemoteKey::default() };
    // SAFETY: the word outlives the link.
    unsafe { link.start(transfer, TransferId(0)) }.unwrap();
    assert_mentions(&error_of(&mut *link), &["REM_ACCESS_ERR"]);
    assert_eq!(b.sleep_until_loss().0, a.identity.name);
}

#[test]
fn a_peer_that_does_not_know_the_job_key_gets_no_answer() {
    let fabric = Fabric::default();
    let [mut a, mut b] = pair(&fabric, Adapter::routed_roce);
    let mut guess = b.identity;
    guess.key.0[3] ^= 1;
    // An address that passes the active side's own check for the guessed key, so that datagrams go
    // out.
    let mut address = b.transport.address();
    let mut hasher = siphasher::sip::SipHasher13::new_with_key(&guess.key.0);
    hasher.write(&[&address[..8], &guess.name.bits().to_ne_bytes()].concat());
    address[8..12].copy_from_slice(&(hasher.finish() as u32).to_ne_bytes());
    let mut link =
        a.transport.connect(&PeerAddress { identity: guess, address: &address }).unwrap();
    assert_mentions(&error_of(&mut *link), &["no answer"]);
    assert!(!b.progress());
    assert_eq!((b.queue_pairs(), b.datagrams()), (1, 0));
}

#[test]
fn a_peer_on_another_kind_of_fabric_is_left_to_the_next_transport() {
    let fabric = Fabric::default();
    let mut a = Process::new(&fabric, Adapter::routed_roce);
    let b = Process::new(&fabric, Adapter::small_infiniband);
    let Err(Error::Unreachable { reason, .. }) = a.connect(&b) else { panic!("it is reachable") };
    assert_mentions(&reason, &["RoCE v2", "InfiniBand", "TWILL_VERBS_PORTS"]);
}

#[test]
fn a_dead_peer_that_has_no_connection_is_reported_to_both_a_sender_and_a_receiver() {
    for crashes_sender in [false, true] {
        let fabric = Fabric::default();
        let [mut a, mut b] = pair(&fabric, Adapter::routed_roce);
        let _link = a.link(&mut b);
        let (dead, survivor) = if crashes_sender { (&a, &mut b) } else { (&b, &mut a) };
        dead.host.crash();
        let (peer, error, _) = survivor.sleep_until_loss();
        assert_eq!(peer, dead.identity.name);
        assert_mentions(&error, &["roce0:1", "no answer"]);
    }
}

#[test]
fn a_peer_that_answers_no_datagram_is_kept_while_its_adapter_answers() {
    let fabric = Fabric::default();
    let [mut a, mut b] = pair(&fabric, Adapter::routed_roce);
    let (mut link, start) = (a.busy_link(&mut b), Instant::now());
    // As when both are stopped in a debugger: grants and offers to close get no acknowledgement.
    fabric
        .tamper(|sending| sending.data.truncate(if sending.is_datagram { 0 } else { usize::MAX }));
    while start.elapsed() < TIMEOUT * 3 / 2 {
        a.progress();
        b.progress();
        thread::sleep(Duration::from_millis(10));
    }
    fabric.tamper(|_| ());
    b.receive(&mut *link, 1000, 8);
    assert!(a.inbox.lost.is_empty() && b.inbox.lost.is_empty());
}
