//! The ways to derive a type (MPI 4.1 section 5.1.2).

use super::Datatype;
use super::array::{self, Distribution, Order};
use super::derived::Map;
use crate::Result;
use crate::error::fail;

/// A constructor of the MPI standard with its arguments, for [`Datatype::new`].
///
/// A block is `length` contiguous items. Strides and displacements count extents of `item`,
/// except in `Struct` and the variants whose names begin with `H`, where they count bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are the standard's arguments")]
#[non_exhaustive]
pub enum Constructor {
    /// The same type under a new identity.
    Dup { item: Datatype },
    /// Contiguous items.
    Contiguous { count: usize, item: Datatype },
    /// Equal blocks at equal distances.
    Vector { count: usize, length: usize, stride: isize, item: Datatype },
    /// `Vector` with its stride in bytes.
    Hvector { count: usize, length: usize, stride: isize, item: Datatype },
    /// Blocks of any lengths at any places.
    Indexed { lengths: Vec<usize>, displacements: Vec<isize>, item: Datatype },
    /// `Indexed` with its displacements in bytes.
    Hindexed { lengths: Vec<usize>, displacements: Vec<isize>, item: Datatype },
    /// Equal blocks at any places.
    IndexedBlock { length: usize, displacements: Vec<isize>, item: Datatype },
    /// `IndexedBlock` with its displacements in bytes.
    HindexedBlock { length: usize, displacements: Vec<isize>, item: Datatype },
    /// Blocks of different types. The extent is padded as C pads a struct.
    Struct { lengths: Vec<usize>, displacements: Vec<isize>, items: Vec<Datatype> },
    /// A rectangular part of an array of several dimensions.
    Subarray {
        sizes: Vec<usize>,
        subsizes: Vec<usize>,
        starts: Vec<usize>,
        order: Order,
        item: Datatype,
    },
    /// The part of process `rank` in an array distributed over a `grid` of `size` processes.
    Darray {
        size: usize,
        rank: usize,
        sizes: Vec<usize>,
        distributions: Vec<Distribution>,
        grid: Vec<usize>,
        order: Order,
        item: Datatype,
    },
    /// The same data with other bounds.
    Resized { lower_bound: isize, extent: isize, item: Datatype },
}

/// The types that a constructor is made from, borrowed as it is.
macro_rules! items {
    ($constructor:expr, $as_slice:path) => {
        match $constructor {
            Self::Struct { items, .. } => items,
            Self::Dup { item }
            | Self::Contiguous { item, .. }
            | Self::Vector { item, .. }
            | Self::Hvector { item, .. }
            | Self::Indexed { item, .. }
            | Self::Hindexed { item, .. }
            | Self::IndexedBlock { item, .. }
            | Self::HindexedBlock { item, .. }
            | Self::Subarray { item, .. }
            | Self::Darray { item, .. }
            | Self::Resized { item, .. } => $as_slice(item),
        }
    };
}

impl Constructor {
    /// The types that it is made from.
    pub fn items(&self) -> &[Datatype] {
        items!(self, std::slice::from_ref)
    }

    pub(super) fn items_mut(&mut self) -> &mut [Datatype] {
        items!(self, std::slice::from_mut)
    }

    pub(super) fn depth(&self) -> usize {
        let own = match self {
            Self::Subarray { sizes, .. } | Self::Darray { sizes, .. } => sizes.len(),
            _ => 1,
        };
        own + self.items().iter().map(|item| item.signature().depth).max().unwrap_or(0)
    }

    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::Indexed { lengths, displacements, .. }
            | Self::Hindexed { lengths, displacements, .. } => {
                same_lengths(&[lengths.len(), displacements.len()])
            }
            Self::Struct { lengths, displacements, items } => {
                same_lengths(&[lengths.len(), displacements.len(), items.len()])
            }
            Self::Subarray { sizes, subsizes, starts, .. } => {
                same_lengths(&[sizes.len(), subsizes.len(), starts.len()])?;
                array::check_subarray(sizes, subsizes, starts)
            }
            Self::Darray { size, rank, sizes, distributions, grid, .. } => {
                same_lengths(&[sizes.len(), distributions.len(), grid.len()])?;
                array::check_darray(*size, *rank, sizes, distributions, grid)
            }
            _ => Ok(()),
        }
    }

    /// The type map of checked arguments, or `None` on overflow.
    pub(super) fn map(&self) -> Result<Option<Map>> {
        let unit = match self {
            Self::Vector { item, .. }
            | Self::Indexed { item, .. }
            | Self::IndexedBlock { item, .. } => item.extent(),
            _ => 1,
        };
        let block = |item: &Datatype, length: usize, at: isize| {
            item.map().array(length)?.shifted(at.checked_mul(unit)?)
        };
        Ok(match self {
            Self::Dup { item } => Some(Map::clone(item.map())),
            Self::Contiguous { count, item } => item.map().array(*count),
            Self::Vector { count, length, stride, item }
            | Self::Hvector { count, length, stride, item } => item
                .map()
                .array(*length)
                .and_then(|it| it.repeated(*count, stride.checked_mul(unit)?)),
            Self::Indexed { lengths, displacements, item }
            | Self::Hindexed { lengths, displacements, item } => {
                Map::joined(lengths.iter().zip(displacements).map(|(&n, &at)| block(item, n, at)))?
            }
            Self::IndexedBlock { length, displacements, item }
            | Self::HindexedBlock { length, displacements, item } => {
                let Some(block) = item.map().array(*length) else { return Ok(None) };
                let placed = |at: &isize| block.clone().shifted(at.checked_mul(unit)?);
                Map::joined(displacements.iter().map(placed))?
            }
            Self::Struct { lengths, displacements, items } => {
                let blocks = items.iter().zip(lengths).zip(displacements);
                let map = Map::joined(blocks.map(|((item, &n), &at)| block(item, n, at)))?;
                map.and_then(|it| Some(Map { bounds: it.bounds.padded(self.alignment())?, ..it }))
            }
            Self::Subarray { sizes, subsizes, starts, order, item } => {
                let select = |row: &Map, at: usize| array::rows(row, starts[at], subsizes[at]);
                array::nest(item.map(), sizes, *order, select)
            }
            Self::Darray { rank, sizes, distributions, grid, order, item, .. } => {
                array::nest(item.map(), sizes, *order, |row, axis| {
                    distributions[axis].rows_of(*rank, &grid[axis..], row, sizes[axis])
                })
            }
            Self::Resized { lower_bound, extent, item } => {
                Map::clone(item.map()).resized(*lower_bound, *extent)
            }
        })
    }

    /// The strictest alignment among the parts that hold data.
    pub(super) fn alignment(&self) -> usize {
        self.parts(1).map(|(item, _)| item.signature().alignment).max().unwrap_or(1)
    }

    /// The types that hold data, in packed order, each with how often it comes in a row.
    /// `size` is the size of the whole.
    pub(super) fn parts(&self, size: usize) -> impl Iterator<Item = (&Datatype, usize)> {
        let with_data = self.items().iter().enumerate().filter(|(_, item)| item.size() != 0);
        with_data.filter_map(move |(index, item)| match self {
            Self::Struct { lengths, .. } => (lengths[index] != 0).then(|| (item, lengths[index])),
            _ => Some((item, size / item.size())),
        })
    }
}

fn same_lengths(lengths: &[usize]) -> Result<()> {
    if lengths.iter().any(|&len| len != lengths[0]) {
        fail!(Arg, "a type's argument lists must be equally long, but have lengths {lengths:?}");
    }
    Ok(())
}
