//! The heat equation on a square that is cut among a grid of ranks, with a checkpoint. A second run goes
//! on from the first one's, on any number of ranks. It needs the feature `ndarray`.

use ndarray::{Array2, s};
use twill::{
    datatype::{Datatype, Order},
    io::{Mode, View},
    op::Op,
};

const SIDE: usize = 48;
const STEPS: usize = 50;

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let grid = universe.world().cart_create([0, 0], [false, false])?;
    let (dims, at) = (grid.cart_dims()?, grid.cart_coords(grid.rank())?);
    let edge = |axis: usize, next: u32| SIDE * (at[axis] + next) as usize / dims[axis] as usize;
    let starts = [0, 1].map(|axis| edge(axis, 0));
    let [rows, columns] = [0, 1].map(|axis| edge(axis, 1) - starts[axis]);

    // This rank's cells have a halo around them. The square's top edge is hot.
    let mut cells = Array2::<f64>::zeros((rows + 2, columns + 2));
    cells.row_mut(0).fill(100.0);
    let inside = s![1..=rows, 1..=columns];

    // Each rank sees its own part of the file. A new one has nothing to read.
    let file = grid.open("heat.checkpoint", Mode::READ_WRITE | Mode::CREATE)?;
    let part = Datatype::of::<f64>().subarray([SIDE; 2], [rows, columns], starts, Order::C)?;
    file.set_view(View::of::<f64>(0).through(part))?;
    file.read_all(0, &mut cells.slice_mut(inside))?;

    let ((up, down), (left, right)) = (grid.cart_shift(0, 1)?, grid.cart_shift(1, 1)?);
    for _ in 0..STEPS {
        let old = cells.clone();
        grid.sendrecv(&old.row(1), up, &mut cells.row_mut(rows + 1), down, 0)?;
        grid.sendrecv(&old.row(rows), down, &mut cells.row_mut(0), up, 0)?;
        grid.sendrecv(&old.column(1), left, &mut cells.column_mut(columns + 1), right, 0)?;
        grid.sendrecv(&old.column(columns), right, &mut cells.column_mut(0), left, 0)?;
        let around =
            |it: ndarray::ArrayView2<f64>| it[(0, 1)] + it[(2, 1)] + it[(1, 0)] + it[(1, 2)];
        let next = ndarray::Zip::from(cells.windows((3, 3))).map_collect(|it| around(it) / 4.0);
        cells.slice_mut(inside).assign(&next);
    }

    file.write_all(0, &cells.slice(inside))?;
    file.close()?;
    if let Some(heat) = grid.reduce_value(cells.slice(inside).sum(), &Op::SUM, 0)? {
        println!("the mean temperature is {:.6}", heat / (SIDE * SIDE) as f64);
    }
    universe.finalize()
}
