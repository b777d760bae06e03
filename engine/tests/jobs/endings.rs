//! Jobs that go wrong end with a message, never in a hang.

use crate::{faults::killed, harness::job};

#[test]
fn a_rank_that_leaves_without_finalizing_ends_the_job() {
    let ending = job(2).ending(|| {
        let universe = twill::init().unwrap();
        if universe.world().rank() == 0 {
            universe.world().recv::<u8>(&mut [], 1, 0).unwrap();
        }
    });
    let ending = ending.unwrap();
    assert!(!ending.status.success() && ending.output.contains("rank 1"), "{}", ending.output);
}

#[test]
fn a_killed_rank_is_blamed_and_not_the_peers_that_notice() {
    let ending = job(4).ending(|| {
        let universe = twill::init().unwrap();
        let world = universe.world();
        if world.rank() == 2 {
            for peer in [0, 1, 3] {
                world.ssend::<u8>(&[], peer, 0).unwrap();
            }
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
                .unwrap();
        }
        world.recv::<u8>(&mut [], 2, 0).unwrap();
        let error = world.recv::<u8>(&mut [], 2, 0).unwrap_err();
        universe.abort(1, &error.to_string());
    });
    let ending = ending.unwrap();
    assert_eq!(ending.status.code(), Some(128 + 9), "{}", ending.output);
    assert!(ending.output.contains(&killed(2)), "{}", ending.output);
}

#[test]
fn an_abort_gives_the_job_its_status_and_reason() {
    let ending = job(3).ending(|| {
        let universe = twill::init().unwrap();
        if universe.world().rank() == 1 {
            universe.abort(42, "the input has no header");
        }
        universe.finalize().unwrap();
    });
    let ending = ending.unwrap();
    assert_eq!(ending.status.code(), Some(42), "{}", ending.output);
    assert!(ending.output.contains("the input has no header"), "{}", ending.output);
}

#[test]
fn a_panic_beside_a_collective_in_flight_ends_the_job() {
    let ending = job(2).ending(|| {
        let universe = twill::init().unwrap();
        let world = universe.world();
        if world.rank() == 0 {
            let _ = world.scope(|scope| -> twill::Result<()> {
                world.nonblocking(scope).barrier()?;
                panic!("the input has no header")
            });
        }
        world.recv::<u8>(&mut [], 0, 0).unwrap();
    });
    let ending = ending.unwrap();
    assert!(!ending.status.success() && ending.output.contains("no header"), "{}", ending.output);
}
