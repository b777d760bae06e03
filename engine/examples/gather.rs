//! Blocks of different lengths go to rank 0: into a new vector, and then to chosen places.

use twill::Displaced;

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    let mine = vec![rank; rank + 1];
    if let Some(all) = world.gather_vec(&mine, 0)? {
        assert_eq!(all.len(), size * (size + 1) / 2);
    }

    // Each block begins a row of a square.
    let counts: Vec<_> = (1..=size).collect();
    let displacements: Vec<_> = (0..size).map(|row| row * size).collect();
    let mut square = vec![0; size * size];
    world.allgatherv(
        &mine,
        &mut square,
        &Displaced { counts: &counts, displacements: &displacements },
    )?;
    assert_eq!(square[(size - 1) * size..], vec![size - 1; size]);
    universe.finalize()
}
