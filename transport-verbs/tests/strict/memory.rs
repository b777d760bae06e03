//! What is registered, how often, and for how long.
//!
//! The strict device pins no pages. `hw-tests` shows on Soft-RoCE that the bytes are never stale.

use twill_transport::{Access, Error, Link};
use twill_transport_verbs::{
    Costs, Options,
    strict::{Adapter, Fabric},
};

use crate::process::{Process, get, options, pattern, region, register};

const LEN: usize = 3 << 20;

fn unwatched() -> Options {
    Options { registration_cache: false, ..options() }
}

fn connected(fabric: &Fabric, options: &Options) -> (Box<dyn Link>, Process, Process) {
    let [mut a, mut b] = [(); 2].map(|()| Process::with(fabric, Adapter::routed_roce, options));
    (a.busy_link(&mut b), a, b)
}

fn made(process: &Process) -> usize {
    process.host.counters().registrations_made
}

#[test]
fn memory_that_is_not_watched_is_registered_in_fragments_and_only_for_its_transfer() {
    let (fabric, mut there, mut here) = (Fabric::default(), pattern(LEN), vec![0; LEN]);
    let (mut link, a, b) = connected(&fabric, &unwatched());
    let held = |process: &Process| process.host.counters().registered_bytes;
    let (before, made_before) = ([held(&a), held(&b)], made(&a));
    let registration = register(&b, &mut there, Access::Read).unwrap();
    assert_eq!(held(&b), before[1] + LEN, "more or less than the buffer is registered");
    get(&mut *link, &mut here, registration.key);
    drop(registration);
    assert_eq!(([held(&a), held(&b)], made(&a) - made_before), (before, LEN / (256 << 10)));
    assert_eq!(a.host.counters().relaxed_registrations_made, LEN / (256 << 10));
}

#[test]
fn it_is_copied_instead_where_registering_costs_more() {
    let (fabric, mut there, mut here) = (Fabric::default(), pattern(LEN), vec![0; LEN]);
    let costly =
        Options { costs: Some(Costs { registered_byte: 1.0, ..Costs::MODEL }), ..unwatched() };
    let (mut link, a, b) = connected(&fabric, &costly);
    let before = made(&a);
    assert!(!link.favours_get(region(&mut here)));
    get(&mut *link, &mut here, register(&b, &mut there, Access::Read).unwrap().key);
    assert_eq!(made(&a), before);
}

#[test]
fn registrations_are_kept_exactly_while_their_memory_is_promised() {
    let (fabric, mut there, mut here) = (Fabric::default(), pattern(LEN), vec![0; LEN]);
    let (mut link, a, b) = connected(&fabric, &unwatched());
    let registration = register(&b, &mut there, Access::Read).unwrap();
    for _ in 0..2 {
        let (before, made_before) = (a.host.counters().registrations, made(&a));
        // SAFETY: the memory outlives the guard.
        let guard =
            unsafe { a.transport.registry().unwrap().cache_registrations(region(&mut here)) };
        (0..3).for_each(|_| get(&mut *link, &mut here, registration.key));
        drop(register(&a, &mut here[100..LEN / 2], Access::Read));
        assert_eq!(made(&a) - made_before, 1);
        drop(guard);
        assert_eq!(a.host.counters().registrations, before);
    }
}

#[test]
fn a_window_and_a_revoked_key_are_not_cached() {
    let (fabric, mut memory) = (Fabric::default(), pattern(LEN));
    let a = Process::new(&fabric, Adapter::routed_roce);
    // SAFETY: the memory outlives the guard.
    let _guard =
        unsafe { a.transport.registry().unwrap().cache_registrations(region(&mut memory)) };
    let before = a.host.counters().registrations;
    drop(register(&a, &mut memory, Access::ReadWrite));
    assert_eq!(a.host.counters().relaxed_registrations_made, 0);
    register(&a, &mut memory, Access::Read).unwrap().guard.unwrap().revoke();
    assert_eq!(a.host.counters().registrations, before);
}

#[test]
fn overlapping_slices_settle_and_a_sweep_pins_each_byte_a_bounded_number_of_times() {
    let (fabric, mut memory) = (Fabric::default(), vec![0; 16 << 20]);
    let a = Process::new(&fabric, Adapter::routed_roce);
    // SAFETY: the memory outlives the guard.
    let _guard =
        unsafe { a.transport.registry().unwrap().cache_registrations(region(&mut memory)) };
    let before = a.host.counters().registered_bytes;
    let mut made_by_slices = |seed| {
        let (mut rng, before) = (fastrand::Rng::with_seed(seed), made(&a));
        (0..2000).for_each(|_| {
            drop(register(&a, &mut memory[rng.usize(..15 << 20)..][..64 << 10], Access::Read))
        });
        made(&a) - before
    };
    made_by_slices(1);
    assert!(made_by_slices(2) < 100);
    assert!(a.host.counters().registered_bytes - before < 32 << 20);
}

#[test]
fn the_cache_is_bounded_and_gives_way_under_the_locked_memory_limit() {
    let (fabric, mut memory) = (Fabric::default(), vec![0; 16 << 20]);
    let many = |host| Adapter { registrations: 1 << 20, ..Adapter::routed_roce(host) };
    let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, many));
    // SAFETY: the memory outlives the guard.
    let _guard =
        unsafe { a.transport.registry().unwrap().cache_registrations(region(&mut memory)) };
    let before = a.host.counters().registrations;
    memory.chunks_mut(8 << 10).for_each(|chunk| drop(register(&a, chunk, Access::Read)));
    assert_eq!(a.host.counters().registrations - before, 1024);
    // A window and then a connection's buffers fit only in the cache's place.
    a.host.limit_locked_memory(10 << 20);
    let _window = register(&a, &mut memory[..2 << 20], Access::ReadWrite).unwrap();
    a.busy_link(&mut b);
}

#[test]
fn when_registrations_run_out_registering_is_refused_and_a_get_copies() {
    let (fabric, mut there, mut here) = (Fabric::default(), pattern(LEN), vec![0; LEN]);
    let mut spare = [0; 8];
    let few = |host| Adapter { registrations: 8, ..Adapter::routed_roce(host) };
    let [mut a, mut b] = [(); 2].map(|()| Process::new(&fabric, few));
    let (mut link, registration) =
        (a.busy_link(&mut b), register(&b, &mut there, Access::Read).unwrap());
    let held: Vec<_> =
        (0..8).map_while(|_| register(&a, &mut spare, Access::ReadWrite).ok()).collect();
    assert_eq!(held.len(), 4, "half of the device's registrations are left to others");
    assert!(matches!(register(&a, &mut spare, Access::Read), Err(Error::Refused(_))));
    get(&mut *link, &mut here, registration.key);
}

#[test]
fn a_get_larger_than_the_locked_memory_limit_goes_in_fragments() {
    let (fabric, mut there, mut here) = (Fabric::default(), pattern(2 * LEN), vec![0; 2 * LEN]);
    let limited = Options { locked_memory: Some(2 << 20), ..options() };
    let mut a = Process::with(&fabric, Adapter::routed_roce, &limited);
    let mut b = Process::new(&fabric, Adapter::routed_roce);
    a.host.limit_locked_memory(2 << 20);
    get(&mut *a.link(&mut b), &mut here, register(&b, &mut there, Access::Read).unwrap().key);
    assert!(matches!(register(&a, &mut here, Access::Read), Err(Error::Refused(_))));
}
