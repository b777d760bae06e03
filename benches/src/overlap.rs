//! How much of a nonblocking operation is hidden behind computation.
//!
//! A step starts the operation, computes without calling MPI, and waits. Its *exposed* time is that
//! of the start and the wait. The ranks synchronize before each step, outside that time.

use std::time::{Duration, Instant};

use twill::{Communicator, op::Op};

use crate::{
    Error, Nonblocking,
    pattern::{self, POISON, sum, term},
    sampling::Schedule,
    workload::{DATA_TAG, DONE_TAG, Role, Workload, filled},
};

pub struct Overlap<'a> {
    world: &'a Communicator<'a>,
    operation: Operation,
    computation: Duration,
}

enum Operation {
    Send { to: u32, data: Vec<u8> },
    Receive { from: u32, buffer: Vec<u8> },
    Allreduce { terms: Vec<f64>, sums: Vec<f64> },
    Nothing,
}

impl<'a> Overlap<'a> {
    /// Of a pair, only the leader computes.
    pub fn new(
        world: &'a Communicator<'a>,
        role: Role,
        nonblocking: Nonblocking,
        bytes: usize,
        computation: Duration,
    ) -> Result<Self, Error> {
        let (rank, doubles) = (world.rank(), bytes / size_of::<f64>());
        let operation = match (role, nonblocking) {
            (Role::Idle, _) => Operation::Nothing,
            (Role::Member, _) => Operation::Allreduce {
                terms: filled(doubles, |index| term(rank, index))?,
                sums: filled(doubles, |_| f64::NAN)?,
            },
            (Role::Leader(to), Nonblocking::Send) | (Role::Follower(to), Nonblocking::Receive) => {
                Operation::Send { to, data: filled(bytes, |offset| pattern::byte(rank, offset))? }
            }
            (Role::Leader(from) | Role::Follower(from), _) => {
                Operation::Receive { from, buffer: filled(bytes, |_| POISON)? }
            }
        };
        let computation = if role.takes_samples() { computation } else { Duration::ZERO };
        Ok(Self { world, operation, computation })
    }

    /// Returns the exposed time.
    fn step(&mut self) -> twill::Result<Duration> {
        let Self { world, ref mut operation, computation } = *self;
        match *operation {
            Operation::Send { to: partner, .. } | Operation::Receive { from: partner, .. } => {
                world.sendrecv::<u8>(&[], partner, &mut [], partner, DONE_TAG).map(drop)?;
            }
            Operation::Allreduce { .. } => world.barrier()?,
            Operation::Nothing => return Ok(Duration::ZERO),
        }
        let start = Instant::now();
        let computed = world.scope(|scope| {
            match operation {
                Operation::Send { to, data } => _ = world.isend(scope, data, *to, DATA_TAG)?,
                Operation::Receive { from, buffer } => {
                    _ = world.irecv(scope, buffer, *from, DATA_TAG)?;
                }
                Operation::Allreduce { terms, sums } => {
                    _ = world.nonblocking(scope).allreduce(terms, sums, &Op::SUM)?;
                }
                Operation::Nothing => {}
            }
            Ok(compute(computation))
        })?;
        Ok(start.elapsed() - computed)
    }
}

/// Keeps the CPU for at least `time`, and returns for how long.
fn compute(time: Duration) -> Duration {
    let start = Instant::now();
    std::iter::repeat_with(|| start.elapsed()).find(|elapsed| *elapsed >= time).unwrap_or(time)
}

impl Workload for Overlap<'_> {
    fn run(&mut self, steps: u64) -> Result<(), Error> {
        Ok((0..steps).try_for_each(|_| self.step().map(drop))?)
    }

    fn time(&mut self, schedule: Schedule) -> Result<Vec<f64>, Error> {
        let mut sample = || {
            let exposed = (0..schedule.steps_per_sample).map(|_| self.step());
            Ok(exposed.sum::<twill::Result<Duration>>()?.as_nanos() as f64)
        };
        (0..schedule.samples).map(|_| sample()).collect()
    }

    fn poison(&mut self) -> Result<(), Error> {
        match &mut self.operation {
            Operation::Receive { buffer, .. } => buffer.fill(POISON),
            Operation::Allreduce { sums, .. } => sums.fill(f64::NAN),
            Operation::Send { .. } | Operation::Nothing => {}
        }
        Ok(())
    }

    fn verify(&mut self) -> Result<(), Error> {
        match &self.operation {
            Operation::Receive { from, buffer } => {
                pattern::verify(buffer, |offset| pattern::byte(*from, offset))
            }
            Operation::Allreduce { sums, .. } => {
                pattern::verify(sums, |index| sum(self.world.size(), index))
            }
            Operation::Send { .. } | Operation::Nothing => Ok(()),
        }
    }
}
