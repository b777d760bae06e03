//! Random programs whose processes die at any step, and whose survivors must go on and agree.
//!
//! A program is a few rounds. In each, the members do some work, agree on whether it worked, and
//! shrink if it did not. They all draw the work from the same generator, and each draws its own
//! faults. A result that comes without an error must be right.

mod creation;
mod log;
mod member;
mod work;

use std::{cell::RefCell, collections::BTreeMap, ops::AddAssign};

use fastrand::Rng;
use log::Log;
use member::Member;

use crate::{Failure, Rank, Simulation, conditions::pick};

const SPAWNED: &str = "replacement";

/// One such program.
#[derive(Clone, Copy, Debug, Default)]
pub struct FailureScenario {
    /// The seed of the program, the faults, the layout, the conditions and the schedule.
    pub seed: u64,
    /// The number of ranks that are launched, or `None` for the seed to choose.
    pub ranks: Option<u32>,
}

/// Totals over some programs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FailureStats {
    /// How many processes died in each kind of step.
    pub deaths: BTreeMap<&'static str, u64>,
    /// The programs in which some died and others survived.
    pub survived: u64,
    /// The results of agreements and shrinks that were compared with another survivor's.
    pub comparisons: u64,
}

impl AddAssign for FailureStats {
    fn add_assign(&mut self, other: Self) {
        other.deaths.into_iter().for_each(|(step, n)| *self.deaths.entry(step).or_default() += n);
        self.survived += other.survived;
        self.comparisons += other.comparisons;
    }
}

/// The parameters and log that all processes of a program share.
struct Config {
    rounds: u64,
    /// The chance of a fault for each process in each step.
    fault_chance: f32,
    finalizes: bool,
    log: RefCell<Log>,
}

impl FailureScenario {
    /// Runs it.
    pub fn run(self) -> Result<FailureStats, Failure> {
        self.run_as(|simulation| simulation)
    }

    /// Runs it [with outages](Simulation::with_outages).
    pub fn run_with_outages(self) -> Result<FailureStats, Failure> {
        self.run_as(|simulation| simulation.with_outages())
    }

    fn run_as(self, adjust: fn(Simulation<'_>) -> Simulation<'_>) -> Result<FailureStats, Failure> {
        let mut rng = Rng::with_seed(!self.seed).fork();
        let most = pick(&mut rng, [4, 6, 6, 9, 14]);
        let (ranks, rounds) = (self.ranks.unwrap_or(rng.u32(3..=most)), rng.u64(1..=3));
        let fault_chance = pick(&mut rng, [0.4, 0.4, 0.8]) / (u64::from(ranks) * rounds) as f32;
        let config =
            Config { rounds, fault_chance, finalizes: rng.bool(), log: RefCell::default() };
        let run = adjust(Simulation::new(self.seed))
            .ranks(ranks)
            .fault_tolerant()
            .max_turns(2_000_000)
            .program(SPAWNED, async |rank: Rank| Member::new(&config, &rank).join().await)
            .try_run(async |rank| Member::new(&config, &rank).begin().await);
        let log = config.log.borrow();
        let stats = run.map_err(|it| it.reason).and_then(|run| log.check(&run.dead_processes));
        stats.map_err(|reason| Failure { seed: self.seed, reason: reason + &log.last_steps() })
    }
}
