//! Configures a run, and holds its result.

use std::{cell::RefCell, collections::BTreeMap, fmt, ops::Range, time::Duration};

use fastrand::Rng;
use twill::Result;
use twill_transport::ProcessName;

use crate::{
    Conditions, Layout, Rank, Traffic,
    network::Shared,
    scheduler::{Program, Programs, Scheduler, Threading},
};

/// The variable that makes [`seeds`] yield one seed.
const REPLAY: &str = "SIM_SEED";

/// The seeds that a test should run: `usual`, or the one in the variable `SIM_SEED`.
pub fn seeds(usual: Range<u64>) -> impl Iterator<Item = u64> {
    let chosen = std::env::var(REPLAY).ok().map(|text| {
        text.parse::<u64>().unwrap_or_else(|_| panic!("{REPLAY}={text:?} is not a whole number"))
    });
    chosen.into_iter().chain(usual.filter(move |_| chosen.is_none()))
}

/// One run, before it starts. Whatever is not set comes from the seed.
#[must_use]
pub struct Simulation<'a> {
    seed: u64,
    rng: Rng,
    ranks: u32,
    layout: Option<Layout>,
    conditions: Conditions,
    settings: Vec<(String, String)>,
    programs: Programs<'a>,
    other_jobs: Vec<(u32, Box<dyn Program + 'a>)>,
    max_turns: u64,
    fault_tolerant: bool,
    threading: Threading,
}

/// A successful run.
#[derive(Debug)]
pub struct Run<T> {
    /// What each rank's program returned, by rank. One that died before its end is left out.
    pub results: Vec<T>,
    /// The processes that died, of any world.
    pub dead_processes: Vec<ProcessName>,
    /// The traffic since the start, or since the last [`Rank::quiesce`].
    pub traffic: Traffic,
    /// The messages delivered in the whole run.
    pub deliveries: u64,
    /// The virtual time that it took.
    pub elapsed: Duration,
    /// A digest of every delivery and its time, which a replay reproduces.
    pub fingerprint: u64,
    /// What the engines have warned of.
    pub warnings: Vec<String>,
}

/// A failed run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The seed that reproduces it.
    pub seed: u64,
    /// What happened.
    pub reason: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {0} failed (replay it with {REPLAY}={0}): {1}", self.seed, self.reason)
    }
}

impl std::error::Error for Failure {}

impl<'a> Simulation<'a> {
    /// A job of 2 to 8 ranks.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed).fork();
        Self {
            seed,
            ranks: rng.u32(2..=8),
            conditions: Conditions::random(&mut rng),
            rng,
            layout: None,
            settings: Vec::new(),
            programs: BTreeMap::new(),
            other_jobs: Vec::new(),
            max_turns: 20_000_000,
            fault_tolerant: false,
            threading: Threading::None,
        }
    }

    /// Sets the number of ranks.
    pub fn ranks(self, ranks: u32) -> Self {
        assert!(ranks > 0, "a job needs at least one rank");
        Self { ranks, ..self }
    }

    /// Sets where ranks are placed.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout: Some(layout), ..self }
    }

    /// Uses [`Conditions::ideal`], for counting messages and rounds.
    pub fn ideal(self) -> Self {
        Self { conditions: Conditions::ideal(), ..self }
    }

    /// Changes some of the conditions.
    pub fn conditions(mut self, change: impl FnOnce(&mut Conditions)) -> Self {
        change(&mut self.conditions);
        self
    }

    /// Adds a second transport between nodes, and [`Outages`](crate::Outages) of the first.
    pub fn with_outages(mut self) -> Self {
        self.conditions.add_outages(&mut self.rng);
        self
    }

    /// Sets a `TWILL_*` variable in every process.
    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    /// Makes the jobs survive the deaths that [`Rank::inject_fault`] causes.
    pub fn fault_tolerant(self) -> Self {
        Self { fault_tolerant: true, ..self }
    }

    /// Runs each program beside a thread that polls or waits, and lets it call [`Rank::threads`].
    /// A failure then aborts the process, after its seed is printed.
    #[cfg(shuttle)]
    pub fn with_threads(self) -> Self {
        Self { threading: Threading::AnySecondThread, ..self }
    }

    /// As [`Self::with_threads`], at any thread `level`, and the other thread is always the engine's
    /// progress thread.
    #[cfg(shuttle)]
    pub fn with_progress_thread(self, level: twill::raw::Threads) -> Self {
        Self { threading: Threading::ProgressThread(level), ..self }
    }

    /// Sets the rounds of progress, over all ranks, after which the run counts as endless.
    pub fn max_turns(self, max_turns: u64) -> Self {
        Self { max_turns, ..self }
    }

    /// Installs a program that ranks can spawn by `name`.
    pub fn program(mut self, name: &str, program: impl AsyncFn(Rank) -> Result<()> + 'a) -> Self {
        self.programs.insert(name.into(), Box::new(program));
        self
    }

    /// Starts another job beside the main one. They share nodes and published names.
    pub fn job(mut self, ranks: u32, program: impl AsyncFn(Rank) -> Result<()> + 'a) -> Self {
        self.other_jobs.push((ranks, Box::new(program)));
        self
    }

    /// Runs `program` on every rank.
    ///
    /// # Panics
    /// If the run fails, with its seed.
    #[track_caller]
    pub fn run<T>(self, program: impl AsyncFn(Rank) -> Result<T>) -> Run<T> {
        match self.try_run(program) {
            Ok(run) => run,
            Err(failure) => panic!("{failure}"),
        }
    }

    /// As [`Self::run`], but returns a failure.
    pub fn try_run<T>(self, program: impl AsyncFn(Rank) -> Result<T>) -> Result<Run<T>, Failure> {
        let _guard = crate::panic_hook::SeedOnPanic::new(self.seed);
        #[cfg(shuttle)]
        return twill_preempt::schedule::explore(self.seed, || self.execute(program));
        #[cfg(not(shuttle))]
        self.execute(program)
    }

    fn execute<T>(mut self, program: impl AsyncFn(Rank) -> Result<T>) -> Result<Run<T>, Failure> {
        let results = RefCell::new(BTreeMap::new());
        let main = async |rank: Rank| {
            let number = rank.world().rank();
            let result = program(rank).await?;
            results.borrow_mut().insert(number, result);
            Ok(())
        };
        let layout = self.layout.unwrap_or_else(|| Layout::random(&mut self.rng, self.ranks));
        let network = Shared::new(self.rng, self.conditions);
        network.lock().launcher.fault_tolerant = self.fault_tolerant;
        let scheduler = Scheduler::new(
            self.seed,
            network.clone(),
            layout,
            self.settings,
            &self.programs,
            self.threading,
        );
        let others = self.other_jobs.iter().map(|(ranks, program)| (*ranks, &**program));
        let jobs = [(self.ranks, &main as &dyn Program)].into_iter().chain(others);
        scheduler
            .run(jobs, self.max_turns)
            .map_err(|reason| Failure { seed: self.seed, reason })?;
        let mut network = network.lock();
        Ok(Run {
            results: results.take().into_values().collect(),
            dead_processes: network.dead_processes(),
            traffic: network.take_traffic(),
            deliveries: network.deliveries,
            elapsed: Duration::from_nanos(network.now),
            fingerprint: network.fingerprint,
            warnings: std::mem::take(&mut network.warnings),
        })
    }
}
