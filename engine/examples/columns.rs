//! Each rank passes the last column of its matrix to the next, as that one's first, with no packing.

use twill::SelectionMut;

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let (rank, size) = (world.rank(), world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let mut matrix = vec![rank; 4 * 3];
    let [mut first, last] =
        SelectionMut::subarrays(&mut matrix, [4, 3], [[0..4, 0..1], [0..4, 2..3]])?;
    world.sendrecv(&last, next, &mut first, previous, 0)?;
    assert_eq!(matrix[9..], [previous, rank, rank]);
    universe.finalize()
}
