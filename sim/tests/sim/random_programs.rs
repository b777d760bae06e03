//! A quick set of the programs that `twill-sim soak` runs without end.

use twill_sim::{Layout, Scenario, Simulation, creation_costs, receive, seeds, send};

#[test]
fn random_programs_deliver_in_order_agree_and_leave_nothing_over() {
    for seed in seeds(0..100) {
        Scenario { seed, ..Scenario::default() }
            .run()
            .unwrap_or_else(|failure| panic!("{failure}"));
    }
}

#[test]
fn a_random_program_replays_exactly() {
    for seed in 0..5 {
        let scenario = Scenario { seed, ranks: Some(6), operations: Some(30) };
        let [first, again] = [(); 2].map(|()| scenario.run().unwrap());
        assert_eq!((first.fingerprint, first.elapsed), (again.fingerprint, again.elapsed));
        assert!(first.results.iter().sum::<u64>() > 0, "seed {seed} checked no receive");
    }
}

#[test]
fn a_disconnect_notices_that_a_link_has_fallen_quiet() {
    for seed in [26, 79, 98, 189] {
        Scenario { seed, ..Scenario::default() }.run().unwrap_or_else(|it| panic!("{it}"));
    }
}

#[test]
fn four_thousand_ranks_use_a_duplicate_that_their_neighbours_may_not_have_yet() {
    const RANKS: u32 = 4096;
    Simulation::new(1).ranks(RANKS).layout(Layout::Blocks(64)).run(async |rank| {
        let comm = rank.world().dup().await?;
        let (me, before) = (comm.rank(), (comm.rank() + RANKS - 1) % RANKS);
        let sending = send(&comm, me.to_le_bytes().into(), (me + 1) % RANKS, 0)?;
        assert_eq!(receive(&comm, 4, before, 0)?.data().await?, before.to_le_bytes());
        sending.data().await.map(drop)
    });
}

#[test]
fn a_duplicate_sends_nothing_and_other_creations_take_logarithmic_rounds() {
    let [few, many] = [8, 64].map(|ranks| creation_costs(ranks, Layout::Blocks(1)).unwrap());
    for ((kind, few), (_, many)) in few.into_iter().zip(many) {
        let silent = kind.starts_with("dup") || kind == "create";
        assert_eq!(many.total.messages == 0, silent, "{kind}");
        assert!(many.total.rounds <= 3 * few.total.rounds, "{kind}: {few:?}, then {many:?}");
    }
}
