//! The ranks form a torus, learn their neighbours' ranks, and sum along each row.

use twill::op::Op;

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let torus = world.cart_create([0, 0], [true, true])?;
    let (up, down) = torus.cart_shift(0, 1)?;
    let mut around = [0; 4];
    torus.neighbour_allgather(&torus.rank(), &mut around)?;
    assert_eq!(around[..2], [up, down]);

    let row = torus.sub_grid(&[false, true])?;
    assert_eq!(row.allreduce_value(1, &Op::SUM)?, torus.cart_dims()?[1]);
    universe.finalize()
}
