//! One measurement that stays within its time budget even on a slow link.

use std::time::{Duration, Instant};

use twill::{Communicator, op::Op};

use crate::{
    Benchmark, Error, Row,
    fan_in::FanIn,
    runner::time_and_verify,
    sampling,
    workload::{self, Role, Workload},
};

/// What the ranks do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// What this benchmark does.
    Of(Benchmark),
    /// Every other rank streams to rank 0. An operation is one message of any sender.
    ManyToOne,
}

/// The time of one operation in each sample, in nanoseconds. There is at least one.
#[derive(Clone, Debug, PartialEq)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    /// Their minimum, median, 99th percentile and mean.
    pub fn summarize(&self, bytes: usize) -> Row {
        sampling::summarize(bytes, 1, self.0.clone())
    }
}

/// Times `traffic` for about `time`. Every rank calls it, and those that time it get samples.
///
/// Unlike in [`run`](crate::run), a stream's window is cut down to what takes a tenth of the time.
/// After [`Error::Corrupt`] the ranks are still in step.
pub fn sample(
    world: &Communicator,
    traffic: Traffic,
    bytes: usize,
    time: Duration,
) -> Result<Option<Samples>, Error> {
    let (benchmark, takes_samples) = match traffic {
        Traffic::Of(benchmark) => (benchmark, Role::of(world, benchmark).takes_samples()),
        Traffic::ManyToOne => (Benchmark::Bandwidth, world.rank() == 0),
    };
    benchmark.check_ranks(world.size()).map_err(Error::Unsupported)?;
    let make = |window| -> Result<Box<dyn Workload>, Error> {
        match traffic {
            Traffic::Of(_) => {
                workload::new(world, benchmark, Role::of(world, benchmark), bytes, window)
            }
            Traffic::ManyToOne => Ok(Box::new(FanIn::new(world, bytes, window)?)),
        }
    };
    let window = match benchmark {
        Benchmark::Bandwidth | Benchmark::Rate => {
            let step = quickest_step(world, &mut *make(1)?)?;
            ((time.as_secs_f64() / 10.0 / step) as usize).clamp(1, workload::WINDOW)
        }
        _ => 1,
    };
    let mut workload = make(window)?;
    let (operations, samples) = time_and_verify(world, &mut *workload, time)?;
    workload.close()?;
    let each = samples.into_iter().map(|sample| sample / operations as f64);
    Ok(takes_samples.then(|| Samples(each.collect())))
}

/// The seconds that the slowest rank needs for a step, at best.
fn quickest_step(world: &Communicator, workload: &mut dyn Workload) -> Result<f64, Error> {
    let mut own = f64::INFINITY;
    for _ in 0..3 {
        let start = Instant::now();
        workload.run(1)?;
        own = own.min(start.elapsed().as_secs_f64());
    }
    let mut slowest = [0.0];
    world.allreduce(&[own], &mut slowest, &Op::MAX)?;
    Ok(slowest[0])
}
