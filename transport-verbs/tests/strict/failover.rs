//! Several ports: which a pair uses, and what happens when one dies.

use std::fs;

use tempfile::TempDir;
use twill_transport::{Access, Link, Operation};
use twill_transport_verbs::{
    Options,
    strict::{Adapter, Fabric},
};

use crate::process::{
    Process, assert_mentions, error_of, finish, get, options, pattern, quick_ticks, register,
    send_tags, start, until,
};

/// Two equal ports, on the networks given.
fn on_networks(networks: [u8; 2]) -> impl Fn(u16) -> Adapter {
    move |host| {
        let mut adapter = Adapter::small_infiniband(host);
        adapter.ports.iter_mut().zip(networks).for_each(|(port, network)| port.network = network);
        Adapter {
            queue_depth: 64,
            shared_receives: 256,
            completions: 256,
            inline: 220,
            needs_fork_init: false,
            ..adapter
        }
    }
}

/// A fast port on the network given, and a slow one on network 7.
fn fast_and_slow(sysfs: &TempDir, network: u8) -> impl Fn(u16) -> Adapter {
    for (port, rate) in [(1, 25), (2, 200)] {
        let directory = sysfs.path().join(format!("ports/{port}"));
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("rate"), format!("{rate} Gb/sec\n")).unwrap();
    }
    let directory = sysfs.path().display().to_string();
    move |host| Adapter { directory: directory.clone(), ..on_networks([7, network])(host) }
}

fn ports_of_sends(process: &Process) -> Vec<u8> {
    process.host.counters().sends.into_keys().collect()
}

fn deliver_tags(link: &mut dyn Link, next: &mut i32, last: i32, [a, b]: [&mut Process; 2]) {
    until("the messages arrive", || {
        send_tags(link, next, last);
        _ = a.progress() | b.progress();
        b.inbox.tags.len() >= last as usize
    });
    assert_eq!(b.inbox.tags, Vec::from_iter(1..=last));
}

#[test]
fn ranks_whose_first_ports_are_on_different_planes_reach_each_other() {
    let fabric = Fabric::default();
    let mut a = Process::new(&fabric, on_networks([0, 1]));
    let mut b =
        Process::with(&fabric, on_networks([0, 1]), &Options { local_rank: 1, ..options() });
    let _links = [a.busy_link(&mut b), b.busy_link(&mut a)];
    assert_eq!(ports_of_sends(&a), ports_of_sends(&b));
}

#[test]
fn ranks_on_one_fabric_send_from_the_port_that_is_their_turn() {
    let fabric = Fabric::default();
    for local_rank in [0, 1] {
        let [mut a, mut b] = [(); 2].map(|()| {
            Process::with(&fabric, on_networks([0, 0]), &Options { local_rank, ..options() })
        });
        let _link = a.busy_link(&mut b);
        assert_eq!(ports_of_sends(&a), [1 + local_rank as u8]);
    }
}

#[test]
fn the_slow_port_serves_only_until_the_fast_one_answers() {
    let (fabric, sysfs) = (Fabric::default(), tempfile::tempdir().unwrap());
    let quick = quick_ticks(800);
    let [mut a, mut b] =
        [0, 1].map(|network| Process::with(&fabric, fast_and_slow(&sysfs, network), &quick));
    let (mut link, mut next) = (a.busy_link(&mut b), 1);
    assert_eq!(ports_of_sends(&a), [1]);
    b.host.recable(0, 2, 0);
    until("the fast port is used", || {
        let last = next + 19;
        deliver_tags(&mut *link, &mut next, last, [&mut a, &mut b]);
        ports_of_sends(&a) == [1, 2]
    });
}

#[test]
fn an_address_that_takes_long_to_fail_holds_up_no_other_path() {
    let fabric = Fabric::default();
    let two_rails = |network| {
        move |host| {
            let mut second = Adapter { name: "roce1".into(), ..Adapter::routed_roce(host + 100) };
            second.ports[0].network = network;
            vec![Adapter::routed_roce(host), second]
        }
    };
    let [mut a, mut b] =
        [1, 2].map(|network| Process::with_adapters(&fabric, two_rails(network), &options()));
    fabric.stall_unreachable_addresses(true);
    let mut link = a.busy_link(&mut b);
    b.receive(&mut *link, 100, 8);
    assert!(fabric.stalled_addresses() > 0);
    fabric.stall_unreachable_addresses(false);
}

#[test]
fn no_message_is_lost_repeated_or_reordered_when_a_port_dies() {
    type Death = fn(&Process, &Process);
    let deaths: [Death; 4] = [
        |a, _| a.host.take_port_down(0, 1),
        |_, b| b.host.take_port_down(0, 1),
        |a, _| a.host.recable(0, 1, 9),
        |_, b| b.host.recable(0, 1, 9),
    ];
    for (death, in_flight) in deaths
        .into_iter()
        .flat_map(|it| ["none", "sent", "arrived", "datagrams"].map(|state| (it, state)))
    {
        let fabric = Fabric::default();
        fabric.disturb_datagrams(5);
        let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, on_networks([0, 1])));
        let mut link = if in_flight == "datagrams" { a.link(&mut b) } else { a.busy_link(&mut b) };
        let mut next = 1;
        fabric.pause(in_flight == "sent");
        fabric.withhold_acknowledgements(in_flight == "arrived");
        send_tags(&mut *link, &mut next, 12);
        b.transport.poll(&mut b.inbox);
        death(&a, &b);
        fabric.withhold_acknowledgements(false);
        fabric.pause(false);
        deliver_tags(&mut *link, &mut next, 300, [&mut a, &mut b]);
        a.keep_busy(&mut *link, &mut b);
        assert!(
            ports_of_sends(&a).contains(&2) && a.inbox.lost.is_empty() && b.inbox.lost.is_empty()
        );
    }
}

#[test]
fn gets_and_puts_in_flight_move_to_the_other_port() {
    const LEN: usize = 1 << 20;
    let (fabric, mut source, mut got, mut put) =
        (Fabric::default(), pattern(LEN), vec![0; LEN], vec![0; LEN]);
    let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, on_networks([0, 1])));
    let keys = [register(&b, &mut source, Access::Read), register(&b, &mut put, Access::ReadWrite)]
        .map(Result::unwrap);
    let (mut link, mut local) = (a.busy_link(&mut b), pattern(LEN));
    get(&mut *link, &mut got, keys[0].key);
    got.fill(0);
    fabric.pause(true);
    start(&mut *link, Operation::Get, &mut got, keys[0].key);
    start(&mut *link, Operation::Put, &mut local, keys[1].key);
    b.host.recable(0, 1, 9);
    fabric.pause(false);
    finish(&mut *link).unwrap();
    assert!(got == source && put == source);
}

#[test]
fn an_atomic_in_flight_is_never_repeated() {
    let (fabric, sysfs, mut old, mut word) =
        (Fabric::default(), tempfile::tempdir().unwrap(), [0; 8], [0u64]);
    let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, fast_and_slow(&sysfs, 0)));
    let registration =
        register(&b, bytemuck::cast_slice_mut(&mut word), Access::ReadWrite).unwrap();
    let mut link = a.busy_link(&mut b);
    fabric.withhold_acknowledgements(true);
    start(&mut *link, Operation::FetchAdd(1), &mut old, registration.key);
    until("it is posted", || {
        link.advance(&mut |_, _| ()).is_ok() && a.host.counters().requests > a.sends()
    });
    a.host.take_port_down(0, 2);
    assert_mentions(&error_of(&mut *link), &["ib0:2", "an atomic in flight"]);
    drop(registration);
    assert_eq!(word, [1]);
}
