//! Pairs whose first transport between nodes falls silent go on by the second.

use std::time::Duration;

use fastrand::Rng;
use twill::{
    Buffer, ErrorClass, Result, TransportKind,
    datatype::Datatype,
    op::Predefined,
    raw::{ANY_TAG, Access, Lock, Source, Target, Window},
};
use twill_sim::{
    Conditions, FailureScenario, Layout, Outages, Rank, Scenario, Simulation, receive, seeds, send,
};
use twill_transport::Atomics;

/// Every pair loses at least one direction, within a microsecond of its first message.
const AT_ONCE: Outages = Outages { chance: 1.0, latest: 1000, timeout: 100_000 };

/// One rank on each node.
fn with_outages<'a>(seed: u64, ranks: u32) -> Simulation<'a> {
    Simulation::new(seed).ranks(ranks).layout(Layout::Blocks(1)).with_outages()
}

/// Whether something was seen `count` times where some of many seeds must show it.
fn was_seen(count: usize) -> bool {
    let is_replay = seeds(0..0).next().is_some();
    count > 0 || is_replay
}

fn message(from: u32, number: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(u64::from(from) << 32 | number as u64).fill(&mut bytes);
    bytes
}

/// Exchanges messages with the other of two ranks.
async fn ping_pong(rank: &Rank, rounds: usize) -> Result<()> {
    let (world, other) = (rank.world(), 1 - rank.world().rank());
    for _ in 0..rounds {
        let sending = send(world, vec![1], other, 0)?;
        let received = receive(world, 1, other, 0)?.data().await;
        sending.data().await.and(received)?;
    }
    Ok(())
}

#[test]
fn messages_of_every_protocol_arrive_once_and_in_order() {
    const COUNT: usize = 12;
    let mut warnings = 0;
    for seed in seeds(0..60) {
        let run = with_outages(seed, 3).run(async |rank| {
            let (world, me, mut shared) = (rank.world(), rank.world().rank(), rank.random(0));
            let lengths = [(); COUNT].map(|()| [0, 8, 200, 900, 3000, 9000][shared.usize(..6)]);
            let others = || (0..3).filter(move |&it| it != me);
            let mut sends = Vec::new();
            for (number, &len) in lengths.iter().enumerate() {
                for to in others() {
                    sends.push(send(world, message(me, number, len), to, number as i32)?);
                }
                rank.compute(Duration::from_micros(2)).await;
            }
            for (number, &len) in lengths.iter().enumerate() {
                for from in others() {
                    let (outcome, bytes) = receive(world, len, from, ANY_TAG)?.finish().await;
                    assert_eq!(outcome.to_result()?.tag, number as i32);
                    assert!(bytes == message(from, number, len), "message {number} from {from}");
                }
            }
            for sending in sends {
                sending.data().await?;
            }
            Ok(())
        });
        warnings += run.warnings.len();
    }
    assert!(was_seen(warnings), "no pair was handed off");
}

#[test]
fn random_programs_agree_with_their_model() {
    for seed in seeds(0..30) {
        let scenario = Scenario { seed, ranks: Some(2 + seed as u32 % 4), operations: Some(20) };
        scenario.run_with_outages().unwrap_or_else(|failure| panic!("{failure}"));
    }
}

#[test]
fn nothing_is_resent_to_a_peer_that_has_ended_its_disconnect() {
    let scenario = Scenario { seed: 1008, ranks: Some(2), operations: Some(20) };
    scenario.run_with_outages().unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn survivors_of_deaths_agree() {
    for seed in seeds(0..20) {
        let scenario = FailureScenario { seed, ranks: Some(3 + seed as u32 % 3) };
        scenario.run_with_outages().unwrap_or_else(|failure| panic!("{failure}"));
    }
}

#[test]
fn a_further_vci_is_handed_off_by_itself() {
    /// Enough to move the context.
    const COUNT: usize = 300;
    for seed in seeds(0..8) {
        with_outages(seed, 2).conditions(|it| it.outages = Some(AT_ONCE)).run(async |rank| {
            let world = rank.world();
            // SAFETY: no other thread uses the engine yet.
            unsafe { rank.engine().allow_concurrent_threads() };
            // With an odd seed, rank 1 has no link on that VCI.
            let sends = |rank| rank == 0 || seed % 2 == 0;
            let (me, other) = (world.rank(), 1 - world.rank());
            let start = |number| send(world, message(me, number, number % 40), other, 0);
            let start_all =
                || (0..COUNT).filter(|_| sends(me)).map(start).collect::<Result<Vec<_>>>();
            let sending = std::thread::scope(|scope| scope.spawn(start_all).join().unwrap())?;
            for number in (0..COUNT).filter(|_| sends(other)) {
                let bytes = receive(world, 40, other, 0)?.data().await?;
                assert_eq!(bytes, message(other, number, number % 40));
            }
            for it in sending {
                it.data().await?;
            }
            rank.quiesce().await;
            assert!(rank.engine().inventory().credits.iter().any(|it| it.vci != 0));
            Ok(())
        });
    }
}

#[test]
fn puts_gets_and_accumulates_take_effect_once() {
    const RANKS: u32 = 3;
    const WORDS: usize = 150;
    const ROUNDS: u64 = 4;
    for seed in seeds(0..40) {
        // A link that has done an atomic is not handed off.
        let simulation =
            with_outages(seed, RANKS).conditions(|it| it.atomics_between_nodes = Atomics::None);
        simulation.run(async |rank| {
            let (me, datatype) = (rank.world().rank(), &Datatype::of::<u64>());
            // A counter, and a block for each origin.
            let mut memory = [0u64; 1 + WORDS * RANKS as usize];
            let source =
                Source::Lent { base: memory.as_mut_ptr().cast(), size: size_of_val(&memory) };
            // SAFETY: the memory is read only after the window is freed.
            let window = unsafe { Window::create(rank.world(), source, 8) }.await?;
            // SAFETY: a flush or an unlock ends each access before its words are touched again.
            let lend = |it: &mut [u64]| unsafe {
                Buffer::contiguous(it.as_mut_ptr().cast(), 8 * it.len())
            };
            for (round, rank) in (1..=ROUNDS).flat_map(|it| (0..RANKS).map(move |to| (it, to))) {
                let (mut put, mut got, mut one) = ([round; WORDS], [0; WORDS], [1]);
                let displacement = (1 + me as usize * WORDS) as _;
                let block = Target { rank, displacement, count: WORDS, datatype };
                let add =
                    Access::Accumulate { data: lend(&mut one), op: Predefined::Sum, old: None };
                window.lock(rank, Lock::Shared, false).await?;
                window.access(Access::Put(lend(&mut put)), block).await?;
                window.access(add, Target { displacement: 0, count: 1, ..block }).await?;
                window.flush(Some(rank)).await?;
                window.access(Access::Get(lend(&mut got)), block).await?;
                window.unlock(rank).await?;
                assert_eq!(got, put);
            }
            window.free().await?;
            assert_eq!(memory[0], ROUNDS * u64::from(RANKS));
            assert!(memory[1..].iter().all(|&it| it == ROUNDS));
            Ok(())
        });
    }
}

#[test]
fn a_sender_that_is_finalizing_resends_and_warns() {
    let mut warnings = Vec::new();
    for seed in seeds(0..20) {
        let simulation =
            with_outages(seed, 2).conditions(|it| (it.outages, it.no_route) = (Some(AT_ONCE), 0.0));
        let run = simulation.run(async |rank| {
            match rank.world().rank() {
                0 => drop(send(rank.world(), vec![7], 1, 0)?.data().await?),
                _ => {
                    // As if it were stopped, for much longer than the timeout.
                    rank.compute(Duration::from_millis(20)).await;
                    assert_eq!(receive(rank.world(), 1, 0, 0)?.data().await?, [7]);
                }
            }
            rank.engine().finalize().await
        });
        warnings.extend(run.warnings);
    }
    assert!(was_seen(warnings.len()));
    for warning in warnings {
        assert!(warning.starts_with("verbs cannot reach"), "{warning}");
        assert!(warning.contains("it does not answer; using tcp instead"), "{warning}");
    }
}

#[test]
fn a_pair_ends_up_on_the_second_transport_in_both_directions() {
    for seed in seeds(0..20) {
        let run =
            with_outages(seed, 2).conditions(|it| it.outages = Some(AT_ONCE)).run(async |rank| {
                ping_pong(&rank, 5).await?;
                rank.quiesce().await;
                let other = rank.world().group().address(1 - rank.world().rank()).unwrap();
                rank.engine().transport_to(other).await
            });
        assert_eq!(run.results, [TransportKind::Tcp; 2]);
    }
}

#[test]
fn a_transport_that_has_no_route_is_passed_over_with_one_warning_and_still_receives() {
    for seed in seeds(0..40) {
        let simulation = with_outages(seed, 2).conditions(|it| {
            (it.outages, it.no_route) = (Some(AT_ONCE), 0.5);
        });
        assert!(simulation.run(async |rank| ping_pong(&rank, 5).await).warnings.len() <= 2);
    }
    let simulation = with_outages(0, 4).conditions(|it| it.no_route = 1.0);
    let warnings = simulation.run(async |rank| rank.world().barrier().await).warnings;
    assert_eq!(warnings.len(), 4);
    assert!(warnings[0].contains("there is no route; using tcp instead"), "{warnings:?}");
}

#[test]
fn with_no_second_transport_the_peer_fails_with_the_first_cause() {
    let change = |it: &mut Conditions| (it.outages, it.fallback) = (Some(AT_ONCE), None);
    let failure =
        with_outages(1, 2).conditions(change).try_run(async |rank| ping_pong(&rank, 5).await);
    let reason = failure.unwrap_err().reason;
    assert!(reason.contains("ProcFailed") && reason.contains("it does not answer"), "{reason}");
}

#[test]
fn a_dead_peer_fails_with_no_warning() {
    for seed in seeds(0..20) {
        let simulation = with_outages(seed, 2).fault_tolerant().conditions(|it| it.no_route = 0.0);
        let run = simulation.conditions(|it| it.outages = Some(AT_ONCE)).run(async |rank| {
            if rank.world().rank() == 1 {
                return rank.die().await;
            }
            Ok(ping_pong(&rank, 1).await.unwrap_err().class())
        });
        assert_eq!((run.results, run.warnings), (vec![ErrorClass::ProcFailed], vec![]));
    }
}

#[test]
fn both_sides_fail_if_one_cannot_hand_off() {
    let mut refusals = 0;
    for seed in seeds(0..20) {
        let simulation = with_outages(seed, 2).ideal().with_outages().conditions(|it| {
            it.outages = Some(Outages { latest: 100_000, ..AT_ONCE });
        });
        let errors = std::cell::RefCell::new(Vec::new());
        // What a failure leaves over does not matter here.
        let run = simulation.try_run(async |rank| {
            let source = Source::Allocated { size: 8, alignment: 8 };
            // SAFETY: no memory is lent.
            let window = unsafe { Window::create(rank.world(), source, 8) }.await?;
            let traffic = async {
                if rank.world().rank() == 0 {
                    window.lock(1, Lock::Exclusive, false).await?;
                    window.unlock(1).await?;
                }
                ping_pong(&rank, 150).await
            };
            let error = traffic.await.err();
            errors.borrow_mut().extend(error.map(|it| it.to_string()));
            Ok(())
        });
        let is_refusal =
            |it: &&String| it.contains("cannot continue on another transport; before that, verbs");
        refusals += errors.borrow().iter().filter(is_refusal).count();
        // A rank that fails by itself, and is told nothing, leaves the other waiting for a message.
        let has_refused = errors.borrow().iter().any(|it| it.contains("no other transport"));
        assert!(!has_refused || errors.borrow().len() == 2, "seed {seed}: {run:?}");
    }
    assert!(was_seen(refusals));
}
