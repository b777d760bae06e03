//! Solves the Poisson equation on a rod by conjugate gradients, with the unknowns cut among the ranks.

use twill::{Communicator, Result, op::Op};

const EACH: usize = 50;

fn dot(rod: &Communicator, a: &[f64], b: &[f64]) -> Result<f64> {
    rod.allreduce_value(a.iter().zip(b).map(|(a, b)| a * b).sum(), &Op::SUM)
}

/// The second difference of `x`, which is 0 beyond the rod's ends.
fn apply(rod: &Communicator, x: &[f64]) -> Result<Vec<f64>> {
    let (left, right) = rod.cart_shift(0, 1)?;
    let mut padded = [&[0.0], x, &[0.0]].concat();
    rod.sendrecv(&x[0], left, &mut padded[EACH + 1], right, 0)?;
    rod.sendrecv(&x[EACH - 1], right, &mut padded[0], left, 0)?;
    Ok(padded.windows(3).map(|it| 2.0 * it[1] - it[0] - it[2]).collect())
}

pub(crate) fn main() -> Result<()> {
    let universe = twill::init()?;
    let rod = universe.world().cart_create([0], [false])?;
    let (mut x, mut r, mut p) = (vec![0.0; EACH], vec![1.0; EACH], vec![1.0; EACH]);
    let mut residual = dot(&rod, &r, &r)?;
    while residual > 1e-20 {
        let q = apply(&rod, &p)?;
        let alpha = residual / dot(&rod, &p, &q)?;
        (0..EACH).for_each(|i| (x[i], r[i]) = (x[i] + alpha * p[i], r[i] - alpha * q[i]));
        let next = dot(&rod, &r, &r)?;
        (0..EACH).for_each(|i| p[i] = r[i] + next / residual * p[i]);
        residual = next;
    }
    // The solution is a parabola.
    let (first, unknowns) = (rod.rank() as usize * EACH + 1, rod.size() as usize * EACH);
    assert!((x[0] - (first * (unknowns + 1 - first)) as f64 / 2.0).abs() < 1e-6);
    universe.finalize()
}
