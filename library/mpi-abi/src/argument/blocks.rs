//! The buffers of collectives, whose counts and types are significant only at some ranks.

use twill::{Buffer, raw::fallible};

use super::{Address, FromC, Handles, Numbers};
use crate::{
    abi::ABI,
    error::{Result, fail},
    handle::Handle,
    objects::{Object, Type},
};

/// An argument that is checked only if it is used.
#[derive(Clone, Copy)]
pub struct Deferred<Raw>(Raw, &'static str);

pub type DeferredCount = Deferred<i64>;
pub type DeferredType = Deferred<Handle>;

impl<Raw: Into<Stored>, Stored> FromC<Raw> for Deferred<Stored> {
    #[inline(always)]
    unsafe fn from_c(raw: Raw, name: &'static str) -> Result<Self> {
        Ok(Self(raw.into(), name))
    }
}

impl<Raw> Deferred<Raw> {
    #[inline(always)]
    pub unsafe fn check<T: FromC<Raw>>(self) -> Result<T> {
        T::from_c(self.0, self.1)
    }
}

impl DeferredType {
    /// The type of `count` items. A transfer of none may name `MPI_DATATYPE_NULL`.
    #[inline(always)]
    pub unsafe fn resolve<'a>(self, count: usize) -> Result<&'a Type> {
        Type::get(if count == 0 && self.0 == Type::null() { ABI.BYTE } else { self.0 }, self.1)
    }

    /// As [`Type::buffer`].
    #[inline(always)]
    pub unsafe fn buffer(self, base: Address, count: usize) -> Result<Buffer> {
        self.resolve(count)?.buffer(base, count)
    }
}

impl Address {
    /// What `buffers` gives, or `None` if this is `MPI_IN_PLACE`.
    #[inline(always)]
    pub fn unless_in_place<T>(self, buffers: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        if self.is(ABI.IN_PLACE) { Ok(None) } else { buffers().map(Some) }
    }

    /// `blocks` blocks of `count` items each, side by side.
    #[inline(always)]
    pub unsafe fn equal_blocks(
        self,
        blocks: usize,
        count: DeferredCount,
        datatype: DeferredType,
    ) -> Result<Buffer> {
        datatype.buffer(self, count.check::<usize>()?.saturating_mul(blocks))
    }

    /// `blocks` blocks of one type, with displacements in its extents.
    pub unsafe fn vector_blocks(
        self,
        blocks: usize,
        counts: Numbers,
        displs: Numbers,
        datatype: DeferredType,
    ) -> Result<Vec<Buffer>> {
        let datatype = datatype.resolve(counts.greatest_count(blocks)?)?;
        let (counts, places) = (counts.values(blocks)?, displs.values(blocks)?);
        let pairs = counts.zip(places).map(|(count, place)| (count as usize, place as isize));
        let block = |(count, place): (usize, isize)| match place.checked_mul(datatype.raw.extent())
        {
            Some(bytes) => self.displaced(bytes, count, datatype),
            None => fail!(ERR_ARG, "a displacement of {place} items in {} overflows", self.name),
        };
        fallible::try_collect(pairs.map(block))
    }

    /// `blocks` blocks of any types, with displacements in bytes. An empty block needs no type.
    pub unsafe fn typed_blocks(
        self,
        blocks: usize,
        counts: Numbers,
        displs: Numbers,
        types: Handles,
    ) -> Result<Vec<Buffer>> {
        let pairs = counts.counts(blocks)?.into_iter().zip(displs.signed(blocks)?);
        let blocks =
            pairs.zip(types.cells(blocks)?).map(|((count, place), datatype)| match count {
                0 => Ok(Buffer::EMPTY),
                _ => self.displaced(place, count, datatype.object()?),
            });
        fallible::try_collect(blocks)
    }

    unsafe fn displaced(self, bytes: isize, count: usize, datatype: &Type) -> Result<Buffer> {
        // With `MPI_BOTTOM` the displacement is the address. Any other constant is an error.
        if !self.start.is_null() {
            datatype.at(self, count)?;
        }
        let start = std::ptr::with_exposed_provenance_mut(self.value().wrapping_add_signed(bytes));
        datatype.buffer(Self { start, ..self }, count)
    }
}
