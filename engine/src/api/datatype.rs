//! Short forms of the usual constructors of datatypes.

use crate::{
    Result,
    datatype::{Constructor, Datatype, Order},
};

/// Each makes a type of this one. [`Self::new`] has every constructor.
impl Datatype {
    /// `count` blocks of `length` items, which begin `stride` items apart.
    #[doc(alias = "MPI_Type_vector")]
    pub fn vector(self, count: usize, length: usize, stride: isize) -> Result<Self> {
        Self::new(Constructor::Vector { count, length, stride, item: self })
    }

    /// Blocks of `lengths` items, which begin at `displacements`.
    #[doc(alias = "MPI_Type_indexed")]
    pub fn indexed(self, lengths: &[usize], displacements: &[isize]) -> Result<Self> {
        let (lengths, displacements) = (lengths.into(), displacements.into());
        Self::new(Constructor::Indexed { lengths, displacements, item: self })
    }

    /// The part of an array of `sizes` that has `subsizes` and begins at `starts`.
    #[doc(alias = "MPI_Type_create_subarray")]
    pub fn subarray<const N: usize>(
        self,
        sizes: [usize; N],
        subsizes: [usize; N],
        starts: [usize; N],
        order: Order,
    ) -> Result<Self> {
        let (sizes, subsizes, starts) = (sizes.into(), subsizes.into(), starts.into());
        Self::new(Constructor::Subarray { sizes, subsizes, starts, order, item: self })
    }
}
