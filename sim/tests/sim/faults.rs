//! A quick set of the programs that `twill-sim kill` runs, and single cases.

use std::{cell::Cell, time::Duration};

use twill::{Buffer, ErrorClass, raw::Mode};
use twill_sim::{InFlight, Mishap, Ordeal, Simulation, Toll, receive, seeds};

#[test]
fn survivors_of_deaths_at_any_step_go_on_and_agree() {
    let mut toll = Toll::default();
    for seed in seeds(0..200) {
        toll += Ordeal { seed, ranks: None }.run().unwrap_or_else(|failure| panic!("{failure}"));
    }
    for step in ["creation", "collective", "agree", "shrink", "intercommunicator", "spawn"] {
        assert!(toll.deaths.contains_key(step), "nobody died in {step}: {toll:?}");
    }
}

#[test]
fn a_revoke_gets_past_dead_members_and_those_that_have_freed_the_communicator() {
    for seed in seeds(0..30) {
        Simulation::new(seed).ranks(8).fault_tolerant().run(async |rank| {
            let comm = rank.world().dup().await?;
            rank.settle().await;
            match comm.rank() {
                0 => comm.revoke(),
                // These are all that rank 0 tells at first.
                1 | 2 | 4 => rank.die().await,
                7 => {
                    let error = receive(&comm, 0, 0, 0)?.data().await.unwrap_err();
                    assert_eq!(error.class(), ErrorClass::Revoked);
                }
                _ => {}
            }
            Ok(())
        });
    }
}

#[test]
fn a_broken_connection_between_the_living_costs_one_of_them() {
    for seed in seeds(0..30) {
        let run = Simulation::new(seed).ranks(5).fault_tolerant().run(async |rank| {
            rank.world().barrier().await?;
            rank.settle().await;
            if rank.world().rank() == 3 {
                rank.suffer(Mishap::Cut, 0);
            }
            while rank.world().barrier().await.is_ok() {}
            Ok(rank.world().shrink().await?.size())
        });
        assert_eq!((run.results, run.casualties.len()), (vec![4; 4], 1), "seed {seed}");
    }
}

#[test]
fn a_sender_that_waits_for_its_answer_needs_no_later_call_of_the_receiver() {
    for (seed, len) in seeds(0..40).flat_map(|seed| [(seed, 0), (seed, 200_000)]) {
        let sent = Cell::new(false);
        Simulation::new(seed).ranks(2).most_turns(100_000).run(async |rank| {
            let world = rank.world();
            if world.rank() == 0 {
                let start = |buffer: Buffer| world.isend(buffer, 1, 0, Mode::Synchronous);
                // SAFETY: only the request uses the buffer.
                unsafe { InFlight::start(vec![0; len], start) }?.data().await?;
                sent.set(true);
            } else {
                receive(world, len, 0, 0)?.data().await?;
                while !sent.get() {
                    rank.compute(Duration::from_millis(1)).await;
                }
            }
            Ok(())
        });
    }
}
