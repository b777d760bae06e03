//! Reductions of a number, a flag, a complex number, a value with its place, and a vector.

use twill::{Complex, Located, op::Op};

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let (rank, size) = (world.rank(), world.size());
    assert_eq!(world.allreduce_value(1, &Op::SUM)?, size);
    assert!(world.allreduce_value(rank == 0, &Op::LOR)?);
    assert_eq!(world.allreduce_value(Complex::new(0.0, 1.0), &Op::SUM)?.im, f64::from(size));
    let largest =
        world.allreduce_value(Located { value: f64::from(rank), index: rank }, &Op::MAXLOC)?;
    assert_eq!(largest.index, size - 1);

    // A closure combines any type, in rank order.
    let range = world.allreduce_value([rank, rank], &|a: [u32; 2], b: [u32; 2]| [a[0], b[1]])?;
    assert_eq!(range, [0, size - 1]);

    let mut histogram = [1, 0, rank];
    world.allreduce_in_place(&mut histogram, &Op::MAX)?;
    assert_eq!(histogram, [1, 0, size - 1]);
    universe.finalize()
}
