//! Counts the primes below a million, and keeps counting when ranks die.
//!
//! `cargo build --example survive && twill run --fault-tolerant -n 4 target/debug/examples/survive`
//!
//! The last rank kills itself part of the way through. Kill any others that you like.

use rustix::process::{Signal, getpid, kill_process};
use twill::{Communicator, Result, op::Op};

const STEPS: u32 = 50;
const STEP: u32 = 20_000;

fn is_prime(number: u32) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

/// The primes in one step, whose numbers are dealt out among the members.
fn count(comm: &Communicator, step: u32) -> Result<u64> {
    let mine = (step * STEP + comm.rank()..(step + 1) * STEP).step_by(comm.size() as usize);
    comm.allreduce_value(mine.filter(|&number| is_prime(number)).count() as u64, &Op::SUM)
}

pub(crate) fn main() -> Result<()> {
    let universe = twill::init()?;
    let mut comm = universe.world();
    let is_doomed = comm.size() > 1 && comm.rank() == comm.size() - 1;
    let (mut step, mut primes) = (0, 0);
    while step < STEPS {
        if is_doomed && step == STEPS / 3 {
            kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
        }
        // A collective may fail at some members only, so all agree on whether the step counts.
        let counted = count(&comm, step);
        if comm.agree(counted.is_ok().into()).flag == 1 {
            (step, primes) = (step + 1, primes + counted?);
            continue;
        }
        comm = comm.shrink()?;
        if comm.rank() == 0 {
            println!("step {step} starts again on {} ranks", comm.size());
        }
    }
    if comm.rank() == 0 {
        println!("there are {primes} primes below {}", STEPS * STEP);
    }
    drop(comm);
    universe.finalize()
}
