//! Rank 0 hands tasks to whichever rank is free. A task finds the longest Collatz sequence in a range.
//! It needs two ranks or more.

use twill::{ANY_SOURCE, Data};

const TASKS: u64 = 20;
const RANGE: u64 = 500;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Data)]
struct Longest {
    steps: u32,
    start: u64,
}

fn work(task: u64) -> Longest {
    let next = |&n: &u64| (n > 1).then(|| if n % 2 == 0 { n / 2 } else { 3 * n + 1 });
    let steps = |start| std::iter::successors(Some(start), next).count() as u32;
    let starts = task * RANGE..(task + 1) * RANGE;
    starts.map(|start| Longest { steps: steps(start), start }).max().unwrap_or_default()
}

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    if world.rank() == 0 {
        let mut best = work(0);
        // A result asks for the next task, and a number past the last ends the worker.
        for task in 1..TASKS + u64::from(world.size() - 1) {
            let (result, status) = world.recv_value(ANY_SOURCE, 0)?;
            best = best.max(result);
            world.send(&task, status.source, 0)?;
        }
        assert_eq!(best.start, 6171);
    } else {
        world.send(&Longest::default(), 0, 0)?;
        while let (task @ ..TASKS, _) = world.recv_value(0, 0)? {
            world.send(&work(task), 0, 0)?;
        }
    }
    universe.finalize()
}
