//! Random programs of creation, traffic, collectives and freeing.
//!
//! A seed yields a [`Plan`]: one list of steps for the whole job, written against a serial model of
//! every communicator. A step waits only for steps up to itself, so the program is legal and must
//! end. Each process executes its part at its own pace, and checks what it sees against the model.

mod execute;
mod plan;

use execute::{Executor, SPAWNED, SharedState};
use fastrand::Rng;
use plan::Plan;

use crate::{Failure, Rank, Run, Simulation};

/// One random program. Whatever is `None` comes from the seed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scenario {
    /// The seed of the program, the layout, the conditions and the schedule.
    pub seed: u64,
    /// The number of ranks that are launched.
    pub ranks: Option<u32>,
    /// The number of creations, bursts of messages, collectives and frees.
    pub operations: Option<u32>,
}

impl Scenario {
    /// Runs it. Each rank's result is the number of receives that it checked.
    pub fn run(self) -> Result<Run<u64>, Failure> {
        self.run_as(|simulation| simulation)
    }

    /// Runs it [with outages](Simulation::with_outages).
    pub fn run_with_outages(self) -> Result<Run<u64>, Failure> {
        self.run_as(|simulation| simulation.with_outages())
    }

    /// Runs it [with threads](Simulation::with_threads).
    #[cfg(shuttle)]
    pub fn run_with_threads(self) -> Result<Run<u64>, Failure> {
        self.run_as(|simulation| simulation.with_threads())
    }

    /// Runs it at MPI's single level, [beside the progress thread](Simulation::with_progress_thread).
    #[cfg(shuttle)]
    pub fn run_with_progress_thread(self) -> Result<Run<u64>, Failure> {
        self.run_as(|simulation| simulation.with_progress_thread(twill::raw::Threads::OneAtATime))
    }

    fn run_as(self, adjust: fn(Simulation<'_>) -> Simulation<'_>) -> Result<Run<u64>, Failure> {
        let (plan, shared) = (self.plan(), SharedState::default());
        let execute = async |rank: Rank, world, step| {
            Executor::new(&plan, &shared, &rank, world).execute(step).await
        };
        let spawned = async |rank: Rank| {
            let [world, step] = [0, 1].map(|at| rank.arguments()[at].parse().expect("a number"));
            execute(rank, world, step).await.map(drop)
        };
        let mut simulation = adjust(Simulation::new(self.seed))
            .ranks(plan.jobs[0])
            .layout(plan.layout.clone())
            .max_turns(plan.max_turns())
            .program(SPAWNED, spawned);
        if let Some(&ranks) = plan.jobs.get(1) {
            simulation = simulation.job(ranks, async |rank| execute(rank, 1, 0).await.map(drop));
        }
        simulation.try_run(async |rank| execute(rank, 0, 0).await)
    }

    /// The program, a step on each line.
    pub fn listing(self) -> String {
        self.plan().steps.iter().enumerate().map(|(at, step)| format!("{at}: {step:?}\n")).collect()
    }

    fn plan(self) -> Plan {
        let mut rng = Rng::with_seed(!self.seed).fork();
        let most = crate::conditions::pick(&mut rng, [3, 5, 9, 9, 17, 33]);
        let (ranks, operations) = (rng.u32(1..=most), rng.u32(5..60));
        Plan::new(rng, self.ranks.unwrap_or(ranks), self.operations.unwrap_or(operations))
    }
}
