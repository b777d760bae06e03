//! Nonblocking messages of two types are waited for together, and a persistent one is used again.

use twill::{Mode, wait_all};

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let (rank, size) = (world.rank(), world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (mut count, mut weights, mut step) = (0, [0.0; 2], [0]);
    world.scope(|scope| {
        let mut first = world.irecv(scope, &mut count, previous, 0)?;
        let mut second = world.irecv(scope, &mut weights, previous, 1)?;
        world.isend(scope, &rank, next, 0)?;
        world.isend(scope, &[0.25, 0.75], next, 1)?;
        wait_all(&mut [first.untyped(), second.untyped()])?;

        let mut send = world.send_init(scope, &mut step, next, 2, Mode::Standard)?;
        for number in 0..3 {
            send.data().expect("it is inactive")[0] = number;
            send.start()?;
            assert_eq!(world.recv_value::<i32>(previous, 2)?.0, number);
            send.wait()?;
        }
        Ok(())
    })?;
    assert_eq!((count, weights), (previous, [0.25, 0.75]));
    universe.finalize()
}
