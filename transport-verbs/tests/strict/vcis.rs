//! What further VCIs cost, and how they fail.

use twill_transport::PeerAddress;
use twill_transport_verbs::{
    Options,
    strict::{Adapter, Fabric},
};

use crate::process::{Inbox, Process, burst, options, until};

#[test]
fn a_vci_has_one_queue_pair_and_a_small_pool_until_a_peer_is_busy() {
    let fabric = Fabric::default();
    let process = Process::new(&fabric, Adapter::routed_roce);
    let before = process.host.counters();
    let vcis: Vec<_> = (0..63).map(|_| process.transport.open_vci().unwrap()).collect();
    let after = process.host.counters();
    assert_eq!(after.queue_pairs - before.queue_pairs, 63);
    assert_eq!(after.registered_bytes - before.registered_bytes, 63 * (85 << 10));
    drop(vcis);
    assert_eq!(process.host.counters().registered_bytes, before.registered_bytes);
}

#[test]
fn vcis_take_at_most_an_eighth_of_the_locked_memory_limit() {
    let (fabric, limited) =
        (Fabric::default(), Options { locked_memory: Some(8 << 20), ..options() });
    let mut a = Process::with(&fabric, Adapter::routed_roce, &limited);
    a.host.limit_locked_memory(8 << 20);
    let vcis: Vec<_> = (0..63).map_while(|_| a.transport.open_vci().ok()).collect();
    assert_eq!(vcis.len(), 3);
    let error = a.transport.open_vci().err().unwrap().to_string();
    assert!(error.contains("ulimit -l"), "{error}");
    Process::new(&fabric, Adapter::routed_roce).busy_link(&mut a);
}

#[test]
fn a_failed_adapter_is_reported_on_a_further_vci() {
    let (fabric, mut inbox) = (Fabric::default(), Inbox::default());
    let [a, b] = [(); 2].map(|()| Process::new(&fabric, Adapter::routed_roce));
    let [mut from, mut to] = [&a, &b].map(|it| it.transport.open_vci().unwrap());
    let address = PeerAddress { identity: b.identity, address: &to.address() };
    let mut link = from.connect(&address).unwrap();
    until("a message goes on a connection", || {
        burst(&mut *link, 1, 8);
        _ = to.poll(&mut inbox) | from.poll(&mut inbox);
        a.sends() > 0
    });
    b.host.fail_adapter(0);
    until("the peer is reported lost", || {
        _ = to.poll(&mut inbox) | to.progress_slow(&mut inbox);
        !inbox.lost.is_empty()
    });
}
