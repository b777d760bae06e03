//! Striping, puts and atomics.

use twill_transport::{Access, Error, Operation, RemoteKey, Transfer, TransferId};
use twill_transport_verbs::{
    device::PortState,
    strict::{Adapter, Fabric},
};

use crate::process::{Process, finish, get, pattern, region, register, start, until};

const LEN: usize = 3 << 20;

/// The bytes of one get that each of the reader's ports carried, once `lanes` queue pairs are connected.
fn stripes(lanes: usize, change_peer: fn(&mut Adapter)) -> Vec<usize> {
    let (fabric, mut there, mut here) = (Fabric::default(), pattern(LEN), vec![0; LEN]);
    let mut a = Process::new(&fabric, Adapter::small_infiniband);
    let mut b = Process::new(&fabric, |host| {
        let mut adapter = Adapter::small_infiniband(host);
        change_peer(&mut adapter);
        adapter
    });
    let mut link = a.busy_link(&mut b);
    // A port whose answer was late joins with the next connection.
    until("every port that works is used", || {
        a.keep_busy(&mut *link, &mut b);
        a.queue_pairs() == 2 + lanes
    });
    get(&mut *link, &mut here, register(&b, &mut there, Access::Read).unwrap().key);
    a.host.counters().read_bytes.into_values().collect()
}

#[test]
fn a_large_get_stripes_evenly_over_two_ports() {
    let bytes = stripes(2, |_| ());
    assert!(bytes.len() == 2 && bytes.iter().all(|share| *share > LEN * 2 / 5), "{bytes:?}");
}

#[test]
fn a_second_port_that_the_peer_lacks_or_that_does_not_reach_it_is_left_out() {
    assert_eq!(stripes(1, |peer| peer.ports[1].state = PortState::Down), [LEN]);
    assert_eq!(stripes(1, |peer| peer.ports[1].network = 9), [LEN]);
}

#[test]
fn a_put_completes_only_when_the_memory_has_it() {
    for len in [8, 4000, 1 << 20] {
        let (fabric, mut here, mut there) = (Fabric::default(), pattern(len), vec![0xff; len]);
        fabric.delay_writes();
        let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, Adapter::routed_roce));
        let (mut link, registration) =
            (a.link(&mut b), register(&b, &mut there, Access::ReadWrite).unwrap());
        start(&mut *link, Operation::Put, &mut here, registration.key);
        finish(&mut *link).unwrap();
        assert!(here == there);
    }
}

#[test]
fn short_puts_leave_at_once_inline_and_share_their_completions() {
    const PUTS: u64 = 60;
    let (fabric, mut here, mut there) = (Fabric::default(), [1; 8], [0; 8]);
    let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, Adapter::routed_roce));
    let (mut link, registration) =
        (a.busy_link(&mut b), register(&b, &mut there, Access::ReadWrite).unwrap());
    let before = a.host.counters();
    (0..PUTS).for_each(|_| start(&mut *link, Operation::Put, &mut here, registration.key));
    // The control thread may have had the lock for a few.
    assert!(a.host.counters().inline - before.inline > PUTS / 2);
    finish(&mut *link).unwrap();
    let after = a.host.counters();
    assert_eq!(after.inline - before.inline, PUTS);
    assert!(after.signalled - before.signalled <= PUTS / 10, "{after:?}");
}

#[test]
fn atomics_are_refused_when_either_adapter_lacks_them() {
    let (fabric, mut word) = (Fabric::default(), [0; 8]);
    let mut a = Process::new(&fabric, Adapter::routed_roce);
    let mut b =
        Process::new(&fabric, |host| Adapter { atomics: false, ..Adapter::routed_roce(host) });
    let (operation, local) = (Operation::FetchAdd(1), region(&mut word));
    for mut link in [a.link(&mut b), b.link(&mut a)] {
        // SAFETY: the word outlives the link.
        let started = unsafe {
            link.start(Transfer { operation, local, remote: RemoteKey::default() }, TransferId(0))
        };
        assert!(matches!(started, Err(Error::Refused(_))));
    }
}
