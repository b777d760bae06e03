//! A struct with padding, a `bool` and an enum goes from rank 0 to all.

use twill::Data;

#[derive(Clone, Copy, Debug, PartialEq, Data)]
enum Charge {
    Negative = -1,
    Positive = 1,
}

#[derive(Clone, Copy, Data)]
struct Particle {
    is_alive: bool,
    position: [f64; 3],
    charge: Charge,
}

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let mut particles = Vec::new();
    if world.rank() == 0 {
        particles.push(Particle {
            is_alive: true,
            position: [0.5, 1.0, 2.0],
            charge: Charge::Negative,
        });
    }
    world.bcast_vec(&mut particles, 0)?;
    assert_eq!(particles[0].charge, Charge::Negative);
    universe.finalize()
}
