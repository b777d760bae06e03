//! What each benchmark does between two readings of the clock.

use std::time::Duration;

use twill::Communicator;

use crate::{
    Algorithm, Benchmark, Error, collective::Collective, one_sided, overlap::Overlap, pair,
    sampling::Schedule,
};

pub const DATA_TAG: i32 = 1;
pub const DONE_TAG: i32 = 2;

/// A stream's window holds at most this many messages, and if they are long, this many bytes.
pub const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 16 << 20;

/// The messages in a window of at most `longest`.
pub fn window(bytes: usize, longest: usize) -> usize {
    (WINDOW_BYTES / bytes.max(1)).clamp(1, longest)
}

/// One rank's part in one benchmark at one size.
pub trait Workload {
    fn run(&mut self, steps: u64) -> Result<(), Error>;

    /// The nanoseconds that each sample of `schedule` took.
    fn time(&mut self, schedule: Schedule) -> Result<Vec<f64>, Error> {
        schedule.take(|steps| self.run(steps))
    }

    fn operations_per_step(&self) -> u64 {
        1
    }

    /// The threads that each take the samples of a schedule.
    fn concurrency(&self) -> u32 {
        1
    }

    /// What the engine runs, if this is a collective.
    fn algorithm(&self) -> Option<Algorithm> {
        None
    }

    /// Overwrites what has been received, so that [`Self::verify`] sees only later steps' work.
    fn poison(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn verify(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// Frees what the ranks made together. Every rank calls it.
    fn close(self: Box<Self>) -> Result<(), Error> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Sends first, to this rank.
    Leader(u32),
    Follower(u32),
    /// The unpaired rank, when the number of ranks is odd.
    Idle,
    /// Of a collective.
    Member,
}

impl Role {
    /// Halves are paired, so that on two nodes every pair crosses the network.
    pub fn of(world: &Communicator, benchmark: Benchmark) -> Self {
        let (rank, pairs) = (world.rank(), world.size() / 2);
        let distance = world.size() - pairs;
        match rank {
            _ if !benchmark.is_pairwise() => Self::Member,
            _ if rank < pairs => Self::Leader(rank + distance),
            _ if rank >= distance => Self::Follower(rank - distance),
            _ => Self::Idle,
        }
    }

    pub fn takes_samples(self) -> bool {
        matches!(self, Self::Leader(_) | Self::Member)
    }
}

pub fn new<'a>(
    world: &'a Communicator<'a>,
    benchmark: Benchmark,
    role: Role,
    bytes: usize,
    longest_window: usize,
) -> Result<Box<dyn Workload + 'a>, Error> {
    let window = window(bytes, longest_window);
    Ok(match (benchmark, role) {
        (Benchmark::Collective(kind), _) => Box::new(Collective::new(world, kind, bytes)?),
        (Benchmark::AccessLatency(access), _) => {
            Box::new(one_sided::transfers(world, role, access, 1, bytes)?)
        }
        (Benchmark::AccessBandwidth(access), _) => {
            Box::new(one_sided::transfers(world, role, access, window, bytes)?)
        }
        (Benchmark::AtomicLatency, _) => Box::new(one_sided::fetch_add(world, role)?),
        (Benchmark::Overlap(operation), _) => {
            Box::new(Overlap::new(world, role, operation, bytes, Duration::ZERO)?)
        }
        (_, Role::Idle | Role::Member) => Box::new(Idle),
        (_, Role::Leader(partner) | Role::Follower(partner)) => {
            pair::new(world, benchmark, role == Role::Leader(partner), partner, window, bytes)?
        }
    })
}

pub fn filled<T>(len: usize, value: impl Fn(usize) -> T) -> Result<Vec<T>, Error> {
    let (mut buffer, bytes) = (Vec::new(), len * size_of::<T>());
    let short =
        |_| Error::Unsupported(format!("no memory for {bytes} bytes; choose smaller sizes"));
    buffer.try_reserve_exact(len).map_err(short)?;
    buffer.extend((0..len).map(value));
    Ok(buffer)
}

pub struct Idle;

impl Workload for Idle {
    fn run(&mut self, _: u64) -> Result<(), Error> {
        Ok(())
    }
}
