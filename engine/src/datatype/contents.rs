//! A derived type's arguments, flattened as `MPI_Type_get_contents` returns them.

use super::{Constructor, Datatype, Distribution, Order};

/// Which constructor made a type. Each stands for the `MPI_COMBINER_` constant of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is a variant of `Constructor`")]
#[non_exhaustive]
pub enum Combiner {
    Dup,
    Contiguous,
    Vector,
    Hvector,
    Indexed,
    Hindexed,
    IndexedBlock,
    HindexedBlock,
    Struct,
    Subarray,
    Darray,
    Resized,
}

/// One argument of a constructor. A binding sorts them, in order, into its arrays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Always among the integers.
    Integer(usize),
    /// Among the integers, or the large counts if a large-count call made the type.
    Count(isize),
    /// Among the addresses, or the large counts if a large-count call made the type.
    Address(isize),
    /// Among the integers.
    Order(Order),
    /// Among the integers: the kind of distribution, without its argument.
    Distribution(Distribution),
    /// Among the integers: the argument of a distribution, or the default.
    DistributionArgument(Option<usize>),
}

impl Constructor {
    /// Which constructor this is.
    pub fn combiner(&self) -> Combiner {
        match self {
            Self::Dup { .. } => Combiner::Dup,
            Self::Contiguous { .. } => Combiner::Contiguous,
            Self::Vector { .. } => Combiner::Vector,
            Self::Hvector { .. } => Combiner::Hvector,
            Self::Indexed { .. } => Combiner::Indexed,
            Self::Hindexed { .. } => Combiner::Hindexed,
            Self::IndexedBlock { .. } => Combiner::IndexedBlock,
            Self::HindexedBlock { .. } => Combiner::HindexedBlock,
            Self::Struct { .. } => Combiner::Struct,
            Self::Subarray { .. } => Combiner::Subarray,
            Self::Darray { .. } => Combiner::Darray,
            Self::Resized { .. } => Combiner::Resized,
        }
    }

    /// The arguments other than [`Self::items`], in the standard's order.
    pub fn contents(&self) -> Vec<Contents> {
        use Contents::{Address, Count, Integer};
        let counts = |values: &[usize]| values.iter().map(|&n| Count(n as isize)).collect();
        let place = match self {
            Self::Vector { .. } | Self::Indexed { .. } | Self::IndexedBlock { .. } => Count,
            _ => Address,
        };
        let places = |values: &[isize]| values.iter().copied().map(place).collect();
        let groups: Vec<Vec<Contents>> = match self {
            Self::Dup { .. } => vec![],
            Self::Contiguous { count, .. } => vec![counts(&[*count])],
            Self::Vector { count, length, stride, .. }
            | Self::Hvector { count, length, stride, .. } => {
                vec![counts(&[*count, *length]), places(&[*stride])]
            }
            Self::Indexed { lengths, displacements, .. }
            | Self::Hindexed { lengths, displacements, .. }
            | Self::Struct { lengths, displacements, .. } => {
                vec![counts(&[lengths.len()]), counts(lengths), places(displacements)]
            }
            Self::IndexedBlock { length, displacements, .. }
            | Self::HindexedBlock { length, displacements, .. } => {
                vec![counts(&[displacements.len(), *length]), places(displacements)]
            }
            Self::Subarray { sizes, subsizes, starts, order, .. } => vec![
                vec![Integer(sizes.len())],
                counts(sizes),
                counts(subsizes),
                counts(starts),
                vec![Contents::Order(*order)],
            ],
            Self::Darray { size, rank, sizes, distributions, grid, order, .. } => vec![
                vec![Integer(*size), Integer(*rank), Integer(sizes.len())],
                counts(sizes),
                distributions.iter().copied().map(Contents::Distribution).collect(),
                distributions.iter().copied().map(argument).collect(),
                grid.iter().copied().map(Integer).collect(),
                vec![Contents::Order(*order)],
            ],
            Self::Resized { lower_bound, extent, .. } => vec![places(&[*lower_bound, *extent])],
        };
        groups.concat()
    }
}

fn argument(distribution: Distribution) -> Contents {
    Contents::DistributionArgument(match distribution {
        Distribution::Block(length) | Distribution::Cyclic(length) => length,
        Distribution::None => None,
    })
}

impl Datatype {
    /// Which constructor made the type, if it is derived.
    pub fn combiner(&self) -> Option<Combiner> {
        self.constructor().map(Constructor::combiner)
    }
}
