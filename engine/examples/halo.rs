//! Heat spreads along a rod that is cut among the ranks, which swap their end cells at each step.

use twill::NO_PROCESS;

const CELLS: usize = 16;
const STEPS: usize = 1000;

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let left = world.rank().checked_sub(1).unwrap_or(NO_PROCESS);
    let right = Some(world.rank() + 1).filter(|&rank| rank < world.size()).unwrap_or(NO_PROCESS);

    // The rod's left end is held at 100 degrees and its right end at 0.
    let (mut before, mut after) = ([100.0], [0.0]);
    let mut cells = [0.0f64; CELLS];
    for _ in 0..STEPS {
        world.scope(|scope| {
            world.irecv(scope, &mut before, left, 0)?;
            world.irecv(scope, &mut after, right, 0)?;
            world.isend(scope, &cells[..1], left, 0)?;
            world.isend(scope, &cells[CELLS - 1..], right, 0)?;
            Ok(())
        })?;
        let padded = [&before[..], &cells, &after].concat();
        cells = std::array::from_fn(|i| (padded[i] + 2.0 * padded[i + 1] + padded[i + 2]) / 4.0);
    }
    println!("rank {}: {:.2} to {:.2} degrees", world.rank(), cells[0], cells[CELLS - 1]);
    universe.finalize()
}
