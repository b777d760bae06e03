//! Parts of arrays with several dimensions (MPI 4.1 sections 5.1.3 and 5.1.4).

use super::derived::Map;
use crate::Result;
use crate::error::fail;

/// Which index of an array varies fastest in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The last.
    C,
    /// The first.
    Fortran,
}

/// How one dimension of an array is distributed over processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    /// One block each, of this length or else the least that covers the dimension.
    Block(Option<usize>),
    /// Blocks of this length, or else of one item, in turn.
    Cyclic(Option<usize>),
    /// Not distributed.
    None,
}

impl Distribution {
    fn block_length(self, size: usize, processes: usize) -> usize {
        match self {
            Self::Block(length) => length.unwrap_or(size.div_ceil(processes)),
            Self::Cyclic(length) => length.unwrap_or(1),
            Self::None => size,
        }
    }

    /// Of `size` rows, those of `rank`. `grid` begins at this axis, and is in C order whatever the
    /// array's order.
    pub(super) fn rows_of(
        self,
        rank: usize,
        grid: &[usize],
        row: &Map,
        size: usize,
    ) -> Option<Map> {
        let processes = grid[0];
        let coordinate = rank / grid[1..].iter().product::<usize>() % processes;
        let length = self.block_length(size, processes).min(size);
        let (whole, rest) = (size / length, size % length);
        let first = || rows(row, coordinate * length, length);
        let blocks = match whole.saturating_sub(coordinate).div_ceil(processes) {
            0 => Some(Map::default()),
            1 => first(),
            count => first()?.repeated(count, distance(row, processes * length)?),
        };
        let rest = if whole % processes == coordinate { rest } else { 0 };
        Map::joined([blocks, rows(row, whole * length, rest)])
            .expect("two parts need little memory")
    }
}

fn check_sizes(sizes: &[usize]) -> Result<()> {
    if sizes.is_empty() || sizes.contains(&0) {
        fail!(Arg, "an array needs at least one dimension and none empty, but has sizes {sizes:?}");
    }
    Ok(())
}

pub(super) fn check_subarray(sizes: &[usize], subsizes: &[usize], starts: &[usize]) -> Result<()> {
    check_sizes(sizes)?;
    for (axis, ((&size, &len), &start)) in sizes.iter().zip(subsizes).zip(starts).enumerate() {
        if len > size || start > size - len {
            fail!(Arg, "{len} items from {start} do not fit in dimension {axis}, of size {size}");
        }
    }
    Ok(())
}

pub(super) fn check_darray(
    size: usize,
    rank: usize,
    sizes: &[usize],
    distributions: &[Distribution],
    grid: &[usize],
) -> Result<()> {
    check_sizes(sizes)?;
    if rank >= size {
        fail!(Rank, "rank {rank} is not among the array's {size} processes");
    }
    if grid.iter().try_fold(1usize, |product, &len| product.checked_mul(len)) != Some(size) {
        fail!(Arg, "the process grid {grid:?} does not hold exactly {size} processes");
    }
    for (axis, ((&size, &how), &ranks)) in sizes.iter().zip(distributions).zip(grid).enumerate() {
        let length = how.block_length(size, ranks);
        let too_short =
            matches!(how, Distribution::Block(_)) && length.saturating_mul(ranks) < size;
        if length == 0 || too_short {
            fail!(Arg, "{ranks} blocks of {length} do not cover dimension {axis}, of size {size}");
        }
    }
    Ok(())
}

/// Builds from the fastest dimension outwards. `select` picks along an axis from rows of a type.
#[inline(always)]
pub(super) fn nest(
    item: &Map,
    sizes: &[usize],
    order: Order,
    select: impl Fn(&Map, usize) -> Option<Map>,
) -> Option<Map> {
    (0..sizes.len()).try_fold(item.clone(), |row, step| {
        let axis = if order == Order::C { sizes.len() - 1 - step } else { step };
        select(&row, axis)?.resized(0, distance(&row, sizes[axis])?)
    })
}

fn distance(row: &Map, count: usize) -> Option<isize> {
    row.extent().checked_mul(count.try_into().ok()?)
}

#[inline(always)]
pub(super) fn rows(row: &Map, start: usize, count: usize) -> Option<Map> {
    row.array(count)?.shifted(distance(row, start)?)
}
