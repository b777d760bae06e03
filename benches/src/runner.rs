//! Runs a plan on a job, and gathers the samples at rank 0.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use bytemuck::Pod;
use serde::{Serialize, de::DeserializeOwned};
use twill::{Communicator, Multiple, op::Op};

use crate::{
    Benchmark, Busy, Environment, Error, Load, Meter, Plan, Process, Report, Row, Series, Usage,
    overlap::Overlap,
    sampling::{self, Schedule},
    threads::{self, ThreadPool},
    workload::{self, Role, Workload},
};

/// Distinct from the workloads' tags.
const RESULT_TAG: i32 = 100;

const MIN_TRIALS: u32 = 4;

/// Progress events at rank 0. They come between measurements, never during one.
pub enum Progress<'a> {
    /// A benchmark begins. Its series has no rows yet.
    Began(Benchmark, &'a Series, &'a Environment),
    /// One size has been measured, and its data verified on every rank.
    Measured(Benchmark, &'a Series, &'a Row),
}

/// Runs `plan` on all of `world`. Only rank 0 gets a report. Benchmarks with threads need the same
/// communicator as `threaded`.
///
/// An error on one rank leaves the others waiting, so the caller should then abort the job.
pub fn run(
    world: &Communicator,
    threaded: Option<&Communicator<Multiple>>,
    plan: &Plan,
    mut on_progress: impl FnMut(Progress<'_>),
) -> Result<Option<Report>, Error> {
    let mut fit = plan.benchmarks.iter().map(|benchmark| benchmark.check_ranks(world.size()));
    fit.try_for_each(|outcome| outcome.map_err(Error::Unsupported))?;

    let environment = gather_environment(world)?;
    let mut benchmarks = Vec::new();
    for &benchmark in &plan.benchmarks {
        let mut series = describe(world, benchmark, plan)?;
        if let Some(environment) = &environment {
            on_progress(Progress::Began(benchmark, &series, environment));
        }
        let (meter, threads) = (start_meter(world)?, series.threads);
        let mut measure_sizes = |pool: Option<&ThreadPool>| {
            for bytes in benchmark.sizes(plan.sizes.as_ref()) {
                let row = measure(world, benchmark, pool, bytes, plan.time_per_size);
                if let Some(row) = row.map_err(|error| locate(error, benchmark, bytes))? {
                    on_progress(Progress::Measured(benchmark, &series, &row));
                    series.rows.push(row);
                }
            }
            Ok(())
        };
        if benchmark.has_threads() {
            let lacking = || Error::Unsupported(format!("{benchmark} needs init_multiple"));
            let threaded = threaded.ok_or_else(lacking)?;
            threads::with_pool(threaded, benchmark, threads, |pool| measure_sizes(Some(pool)))?;
        } else {
            measure_sizes(None)?;
        }
        let usages = gather_values(world, &meter.stop(|| world.barrier())?)?;
        if let Some(environment) = &environment {
            let mut loads = Load::by_node(&usages);
            let ranks = usages.iter().zip(&environment.ranks);
            let busy = |(usage, rank): (&Usage, &Process)| -> Option<Busy> {
                loads.remove(&*usage.boot_id)?.busy(&rank.host)
            };
            series.busy = ranks.filter_map(busy).collect();
        }
        benchmarks.push(series);
    }
    Ok(environment.map(|environment| Report::new(environment, benchmarks)))
}

/// A series with no rows.
fn describe(world: &Communicator, benchmark: Benchmark, plan: &Plan) -> Result<Series, Error> {
    let threads = match plan.threads {
        _ if !benchmark.has_threads() => 1,
        Some(chosen) => chosen,
        None => {
            let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
            world.allreduce_value(cpus, &Op::MIN)?.clamp(2, 8)
        }
    };
    Ok(Series {
        name: benchmark.name().into(),
        transports: gather_transports(world, benchmark)?,
        threads,
        streams: if benchmark.is_total() { world.size() / 2 * threads } else { 1 },
        rows: Vec::new(),
        busy: Vec::new(),
    })
}

/// The first rank of each node measures the node, once all ranks measure themselves.
fn start_meter(world: &Communicator) -> Result<Meter, Error> {
    let is_first = world.layout().ranks_on_my_node().iter().all(|&rank| rank >= world.rank());
    let meter = Meter::start();
    world.barrier()?;
    Ok(if is_first { meter.with_node() } else { meter })
}

fn locate(error: Error, benchmark: Benchmark, bytes: usize) -> Error {
    match error {
        Error::Corrupt(detail) => Error::Corrupt(format!("{benchmark} of {bytes} bytes: {detail}")),
        other => other,
    }
}

fn measure(
    world: &Communicator,
    benchmark: Benchmark,
    pool: Option<&ThreadPool>,
    bytes: usize,
    time: Duration,
) -> Result<Option<Row>, Error> {
    let role = Role::of(world, benchmark);
    let row_of = |mut workload: Box<dyn Workload + '_>| {
        let (operations, samples) = time_and_verify(world, &mut *workload, time)?;
        let algorithm = workload.algorithm();
        workload.close()?;
        let samples = gather(world, if role.takes_samples() { &samples } else { &[] })?;
        let row = || Row { algorithm, ..sampling::summarize(bytes, operations, samples.concat()) };
        Ok::<_, Error>((world.rank() == 0).then(row))
    };
    let row = row_of(match pool {
        Some(pool) => Box::new(pool.workload(bytes)?),
        None => workload::new(world, benchmark, role, bytes, workload::WINDOW)?,
    })?;
    let Benchmark::Overlap(operation) = benchmark else { return Ok(row) };
    let mut alone = [row.as_ref().map_or(0.0, |row| row.median_ns)];
    world.bcast(&mut alone, 0)?;
    let computation = Duration::from_nanos(alone[0] as u64);
    let overlapped = row_of(Box::new(Overlap::new(world, role, operation, bytes, computation)?))?;
    Ok(row.map(|row| Row { exposed_ns: overlapped.map(|it| it.median_ns), ..row }))
}

/// Returns the operations in a sample, and the nanoseconds that each of this rank's samples took.
pub(crate) fn time_and_verify(
    world: &Communicator,
    workload: &mut dyn Workload,
    time: Duration,
) -> Result<(u64, Vec<f64>), Error> {
    let schedule = calibrate(world, workload, time)?;
    workload.poison()?;
    world.barrier()?;
    let samples = workload.time(schedule)?;
    // Checking data would slow the ranks that share a core or a cache and are still being timed.
    world.barrier()?;
    workload.verify()?;
    Ok((schedule.steps_per_sample * workload.operations_per_step(), samples))
}

/// Warms up, and finds a schedule that every rank agrees on.
fn calibrate(
    world: &Communicator,
    workload: &mut dyn Workload,
    time: Duration,
) -> Result<Schedule, Error> {
    // The first step pays for connections and page faults.
    workload.run(1)?;
    let (clock, mut steps) = (sampling::clock_cost(), 1);
    // The quickest trial counts, so that one interruption does not distort the schedule.
    let (mut step, mut trials) = (f64::INFINITY, 0);
    loop {
        world.barrier()?;
        let start = Instant::now();
        workload.run(steps)?;
        let mut slowest = [0.0; 2];
        world.allreduce(&[start.elapsed().as_secs_f64(), clock], &mut slowest, &Op::MAX)?;
        let [seconds, clock] = slowest;
        (step, trials) = (step.min(seconds / steps as f64), trials + 1);
        if step * (steps as f64) < time.as_secs_f64() / 20.0 {
            steps *= 2;
        } else if trials >= MIN_TRIALS {
            return Ok(Schedule::new(step, clock, time, world.size() * workload.concurrency()));
        }
    }
}

/// At rank 0, each rank's values. Elsewhere, nothing.
fn gather<T: Pod>(world: &Communicator, values: &[T]) -> Result<Vec<Vec<T>>, Error> {
    if world.rank() != 0 {
        world.send(values, 0, RESULT_TAG)?;
        return Ok(Vec::new());
    }
    let others = (1..world.size()).map(|rank| Ok(world.recv_vec(rank, RESULT_TAG)?.0));
    [Ok(values.to_vec())].into_iter().chain(others).collect()
}

/// At rank 0, each rank's value. Elsewhere, nothing.
fn gather_values<T>(world: &Communicator, value: &T) -> Result<Vec<T>, Error>
where
    T: Serialize + DeserializeOwned,
{
    let own = serde_json::to_vec(value).expect("it is only text and numbers");
    let values = gather(world, &own)?.into_iter().map(|text| serde_json::from_slice(&text));
    values.collect::<Result<_, _>>().map_err(|error| Error::Corrupt(error.to_string()))
}

fn gather_environment(world: &Communicator) -> Result<Option<Environment>, Error> {
    let ranks = gather_values(world, &Process::current())?;
    let nodes = world.layout().nodes();
    Ok((world.rank() == 0).then(|| Environment::current(ranks, nodes)))
}

/// At rank 0, the transports between partners. In a collective, a rank's partner is the next rank,
/// which covers both the inside of nodes and the way between them.
fn gather_transports(world: &Communicator, benchmark: Benchmark) -> Result<Vec<String>, Error> {
    let (rank, size) = (world.rank(), world.size());
    let partners = match Role::of(world, benchmark) {
        Role::Leader(partner) => vec![partner],
        Role::Follower(_) | Role::Idle => vec![],
        // Rank 0 connects to every rank anyway, and so finds a local one under round-robin
        // placement.
        Role::Member if rank == 0 && size > 1 => (1..size).collect(),
        Role::Member => vec![(rank + 1) % size],
    };
    let mut names = BTreeSet::new();
    for partner in partners {
        names.insert(format!("{}\n", world.transport_to(partner)?));
    }
    let all = gather(world, names.into_iter().collect::<String>().as_bytes())?.concat();
    let names: BTreeSet<_> = String::from_utf8_lossy(&all).lines().map(String::from).collect();
    Ok(names.into_iter().collect())
}
