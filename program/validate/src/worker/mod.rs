//! One rank of one job. It runs its steps in order, and reports a finding for each.

mod adapters;
mod binding;
mod integrity;
#[cfg(test)]
mod tests;

use std::{
    cell::{Cell, OnceCell, RefCell},
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    path::Path,
    time::Instant,
};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use twill::{Communicator, Universe, collective::Kind};
use twill_benches::{Benchmark, Meter, Samples, Traffic};
use twill_bootstrap::Bootstrap;
use twill_hw_tests::{
    CheckError,
    conformance::CHECKS,
    counters,
    reach::{self, PortPair},
    speed::{self, Exchange},
};
use twill_launcher::remote::frame;
use twill_report::Distribution;
use twill_transport::{Identity, settings::Settings};

use self::adapters::Adapters;
use crate::message::{Assignment, Fabric, Finding, Message, Step};

/// The first argument of a program that is to call [`worker_main`] with its second.
pub const WORKER_FLAG: &str = "--validate-worker";

struct Worker {
    assignment: Assignment,
    identity: Identity,
    settings: Settings,
    /// Takes its messages.
    output: File,
    /// Until the engine takes it over.
    bootstrap: RefCell<Option<Box<dyn Bootstrap>>>,
    /// Each is made by the first step that needs them.
    universe: OnceCell<Universe>,
    adapters: OnceCell<Adapters>,
    port_pair: OnceCell<PortPair>,
}

/// Why a step did not pass.
struct StepError(Box<Finding>);

impl StepError {
    /// A failure that is this node's alone.
    fn own(error: impl ToString) -> Self {
        Self(Box::new(Finding::fatal(error.to_string(), vec![0])))
    }
}

impl From<CheckError> for StepError {
    fn from(error: CheckError) -> Self {
        Self(Box::new(match error {
            CheckError::Failed(why) => Finding::fatal(why, Vec::new()),
            CheckError::Corrupt(why) => Finding::failed(why),
            CheckError::Skipped(why) => Finding::skipped(why),
        }))
    }
}

impl From<twill::Error> for StepError {
    fn from(error: twill::Error) -> Self {
        CheckError::Failed(error.to_string()).into()
    }
}

impl From<twill_benches::Error> for StepError {
    fn from(error: twill_benches::Error) -> Self {
        match error {
            twill_benches::Error::Corrupt(_) => CheckError::Corrupt(error.to_string()).into(),
            twill_benches::Error::Unsupported(why) => Self::own(why),
            twill_benches::Error::Engine(error) => error.into(),
        }
    }
}

/// Runs one rank of a job that [`run`](crate::run) has started.
pub fn worker_main(assignment: &str) -> Result<()> {
    // Whatever a driver prints must not end up among the frames.
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(io::stderr())?;
    let bootstrap = twill_bootstrap::join(twill_launcher::start_embedded)?;
    run_steps(assignment, bootstrap, output.into(), OnceCell::new())
}

fn run_steps(
    assignment: &str,
    bootstrap: Box<dyn Bootstrap>,
    mut output: File,
    adapters: OnceCell<Adapters>,
) -> Result<()> {
    output.write_all(&frame::greeting())?;
    let worker = Worker {
        assignment: serde_json::from_str(assignment).context("the assignment is damaged")?,
        identity: bootstrap.job().identity,
        settings: Settings::from_env()?,
        output,
        bootstrap: RefCell::new(Some(bootstrap)),
        universe: OnceCell::new(),
        adapters,
        port_pair: OnceCell::new(),
    };
    let is_timed = worker.assignment.steps.iter().any(Step::is_timed);
    let meter = is_timed.then(|| Meter::start().with_node());
    for step in &worker.assignment.steps {
        let finding = worker.run(step).unwrap_or_else(|error| *error.0);
        let is_fatal = finding.fatal;
        worker.send(&Message::StepEnded(finding))?;
        if is_fatal {
            // Exiting would cause errors in the other ranks. Wait for a signal or a hang-up.
            poll(&mut [PollFd::new(&worker.output, PollFlags::empty())], None)?;
            return Ok(());
        }
    }
    if let Some(meter) = meter {
        worker.send(&Message::Used(meter.stop(|| anyhow::Ok(()))?))?;
    }
    worker.bootstrap.into_inner().map_or(Ok(()), |mut bootstrap| bootstrap.finish())?;
    Ok(worker.universe.into_inner().map_or(Ok(()), Universe::finalize)?)
}

impl Worker {
    fn send(&self, message: &Message) -> Result<()> {
        Ok((&self.output).write_all(&frame::encode(&serde_json::to_string(message)?))?)
    }

    /// Waits for the other rank of a pair, and returns its `data`.
    fn exchange(&self, data: &[u8]) -> Result<Vec<u8>> {
        let mut bootstrap = self.bootstrap.borrow_mut();
        let store =
            bootstrap.as_mut().and_then(|it| it.store()).context("the engine has started")?;
        if data.is_empty() {
            store.fence()?;
            return Ok(Vec::new());
        }
        // Twill's server lets a key be put again, and shows the new value from the next fence on.
        let (rank, key) = (self.identity.name.rank(), |rank| format!("twill-validate-{rank}"));
        store.put(&key(rank), data)?;
        store.fence()?;
        Ok(store.get(rank ^ 1, &key(rank ^ 1))?)
    }

    fn run(&self, step: &Step) -> Result<Finding, StepError> {
        let (rank, method) = (self.identity.name.rank(), self.assignment.method);
        let exchange = |data: &[u8]| {
            self.exchange(data).map_err(|error| CheckError::Failed(error.to_string()))
        };
        let ports = || self.port_pair(&exchange);
        let sample = |world: &Communicator, traffic, bytes| {
            twill_benches::sample(world, traffic, bytes, method.time)
        };
        let stream = Traffic::Of(Benchmark::Bandwidth);
        Ok(match *step {
            Step::ReadCounters => {
                let counters = Some(counters::read(Path::new("/sys/class/infiniband")));
                Finding { counters, ..Finding::passed("") }
            }
            Step::Inventory => {
                let inventory = Some(Box::new(adapters::inventory(&self.settings)));
                Finding { inventory, ..Finding::passed("") }
            }
            Step::Conformance { ref port, check } => {
                let test_port =
                    self.adapters()?.named(port, method.timeout / 6).map_err(StepError::own)?;
                let check = CHECKS.get(check).ok_or_else(|| StepError::own("no such check"))?;
                let finding = check.run(&test_port).map_err(StepError::from);
                // The next check starts afresh.
                Finding { fatal: false, ..finding.map_or_else(|it| *it.0, Finding::passed) }
            }
            Step::Datagrams => Finding::passed(ports()?.check_datagrams(&exchange)?),
            Step::VerbsLatency => {
                let trips = speed::round_trips(&ports()?.here, rank == 0, method.time, &exchange)?;
                let halves = trips.iter().map(|trip| trip / 2.0).collect();
                latency((rank == 0).then_some(Samples(halves)))
            }
            Step::VerbsBandwidth { sender, bytes } => {
                let (port, leads) = (&ports()?.here, rank == sender);
                Finding::measured(speed::write_bandwidth(
                    port,
                    leads,
                    bytes,
                    method.time,
                    &exchange,
                )?)
            }
            Step::Latency { bytes } => {
                latency(sample(&self.world()?, Traffic::Of(Benchmark::Pingpong), bytes)?)
            }
            Step::Bandwidth { sender, bytes } => {
                let led = self.world()?.split(Some(0), (rank != sender).into())?;
                rate(sample(&led.expect("every rank has a colour"), stream, bytes)?, bytes)
            }
            Step::Integrity { seed, largest, time } => {
                let (last, hosts) = (Cell::new(Instant::now()), &self.assignment.first_hosts);
                let heartbeat = || {
                    if last.get().elapsed() >= method.timeout / 8 {
                        last.set(Instant::now());
                        _ = self.send(&Message::Heartbeat);
                    }
                };
                integrity::run(&self.world()?, hosts, seed, largest, time, &heartbeat)?
            }
            Step::ManyToOne { bytes } => {
                rate(sample(&self.world()?, Traffic::ManyToOne, bytes)?, bytes)
            }
            Step::Bisection { bytes } => rate(sample(&self.world()?, stream, bytes)?, bytes),
            Step::Allreduce { bytes } => {
                let sums = Traffic::Of(Benchmark::Collective(Kind::Allreduce));
                latency(sample(&self.world()?, sums, bytes)?.filter(|_| rank == 0))
            }
        })
    }

    fn adapters(&self) -> Result<&Adapters, StepError> {
        if let Some(adapters) = self.adapters.get() {
            return Ok(adapters);
        }
        let adapters = Adapters::open(&self.settings).map_err(StepError::own)?;
        adapters.bind_to_numa_node();
        binding::bind(self.identity.name.rank(), &self.assignment.first_hosts);
        Ok(self.adapters.get_or_init(|| adapters))
    }

    /// The ports by which the two ranks of a pair reach each other.
    fn port_pair(&self, exchange: Exchange<'_>) -> Result<&PortPair, StepError> {
        if let Some(pair) = self.port_pair.get() {
            return Ok(pair);
        }
        // Shorter than the job's timeout, so that the worker's more specific error is the one
        // reported.
        let timeout = self.assignment.method.timeout * 2 / 3;
        let ports = self.adapters()?.chosen(timeout).map_err(StepError::own)?;
        let pair = reach::find(&ports, self.identity.name.rank() == 0, exchange)?;
        Ok(self.port_pair.get_or_init(|| pair))
    }

    fn world(&self) -> Result<Communicator<'_>, StepError> {
        if let Some(universe) = self.universe.get() {
            return Ok(universe.world());
        }
        let (identity, settings) = (self.identity, &self.settings);
        if self.assignment.method.fabric != Fabric::Verbs {
            binding::bind(self.identity.name.rank(), &self.assignment.first_hosts);
        }
        let transport = match self.assignment.method.fabric {
            Fabric::Verbs => self.adapters()?.transport(identity),
            Fabric::Tcp => twill_transport_tcp::open(identity, settings),
            Fabric::Shm => {
                // A node's workers are the children of its agent.
                let agent = std::os::unix::process::parent_id();
                twill_transport_shm::admit_descendants_of(agent, settings);
                twill_transport_shm::open(identity, settings)
            }
        };
        let transports = vec![transport.map_err(StepError::own)?];
        let bootstrap = self.bootstrap.take().expect("a failure here ends the steps");
        let universe = twill::init_with(bootstrap, transports, settings.clone())?;
        Ok(self.universe.get_or_init(|| universe).world())
    }
}

/// The median, and how the samples are spread.
fn latency(samples: Option<Samples>) -> Finding {
    let median = samples.as_ref().map(|samples| samples.summarize(0).median_ns);
    let mut spread = Distribution::default();
    spread.add(samples.into_iter().flat_map(|samples| samples.0));
    Finding { histogram: spread.histogram, ..Finding::measured(median) }
}

/// What the whole measurement sustained.
fn rate(samples: Option<Samples>, bytes: usize) -> Finding {
    let mean = samples.map(|samples| samples.summarize(bytes).mean_ns.max(0.01));
    Finding::measured(mean.map(|nanoseconds| bytes as f64 * 1e9 / nanoseconds))
}
