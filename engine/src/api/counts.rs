//! How the buffer of a collective is divided among ranks.

use std::sync::Arc;

use super::Data;
use crate::{
    Buffer, Result,
    collective::{cut, part},
    error::fail,
    raw::Comm,
};

/// The blocks of a `v` collective: a list of counts, for blocks that follow each other and fill their
/// buffer, or [`Displaced`].
pub trait Counts {
    /// Each block's elements, and where each begins unless they follow each other.
    fn blocks(&self) -> (&[usize], Option<&[usize]>);
}

/// Blocks that may lie anywhere in their buffer. Those that are received into must not overlap.
#[derive(Clone, Copy, Debug)]
pub struct Displaced<'a> {
    /// The elements of each.
    pub counts: &'a [usize],
    /// The index of each one's first element.
    pub displacements: &'a [usize],
}

impl Counts for Displaced<'_> {
    fn blocks(&self) -> (&[usize], Option<&[usize]>) {
        (self.counts, Some(self.displacements))
    }
}

impl Counts for [usize] {
    fn blocks(&self) -> (&[usize], Option<&[usize]>) {
        (self, None)
    }
}

/// Implements it for types that lead to another that has it.
macro_rules! forward {
    ($([$($generics:tt)*] $type:ty, |$it:ident| $inner:expr;)*) => {$(
        impl<$($generics)*> Counts for $type {
            fn blocks(&self) -> (&[usize], Option<&[usize]>) {
                let $it = self;
                $inner.blocks()
            }
        }
    )*};
}

forward! {
    [const N: usize] [usize; N], |it| it[..];
    [] Vec<usize>, |it| it[..];
    [C: Counts + ?Sized] &C, |it| **it;
    [C: Counts + ?Sized] &mut C, |it| **it;
    [C: Counts + ?Sized] Box<C>, |it| **it;
    [C: Counts + ?Sized] Arc<C>, |it| **it;
}

/// `whole`, if it has the same whole number of elements for each peer in `comm`.
#[inline]
pub(super) fn even<E: Data>(whole: Buffer, comm: &Comm) -> Result<Buffer> {
    among::<E>(whole, comm.targets().size() as usize)
}

/// `whole`, if it has the same whole number of elements for so many `ranks`.
#[inline]
pub(super) fn among<E: Data>(whole: Buffer, ranks: usize) -> Result<Buffer> {
    let elements = whole.len() / E::SIZE.max(1);
    if !elements.is_multiple_of(ranks) {
        fail!(Count, "{elements} elements do not divide into {ranks} equal blocks");
    }
    Ok(whole)
}

/// The blocks of `whole`, to send.
pub(super) fn blocks<E: Data>(
    whole: &Buffer,
    counts: &(impl Counts + ?Sized),
) -> Result<Vec<Buffer>> {
    divide(whole, E::SIZE, counts.blocks(), true)
}

/// The blocks of `whole`, to receive into.
pub(super) fn places<E: Data>(
    whole: &Buffer,
    counts: &(impl Counts + ?Sized),
) -> Result<Vec<Buffer>> {
    divide(whole, E::SIZE, counts.blocks(), false)
}

fn divide(
    whole: &Buffer,
    size: usize,
    (counts, displacements): (&[usize], Option<&[usize]>),
    may_overlap: bool,
) -> Result<Vec<Buffer>> {
    let held = whole.len() / size.max(1);
    let Some(displacements) = displacements else {
        let total = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
        if total.checked_mul(size) != Some(whole.len()) {
            fail!(Count, "the counts add up to {total} elements, but their buffer has {held}");
        }
        return Ok(cut(whole, counts.iter().map(|count| count * size)));
    };
    if counts.len() != displacements.len() {
        fail!(Count, "there are {} counts and {} displacements", counts.len(), displacements.len());
    }
    let ranges = displacements.iter().zip(counts).map(|(&at, &count)| at..at.saturating_add(count));
    let mut sorted: Vec<_> = ranges.clone().filter(|it| !it.is_empty()).collect();
    if let Some(range) = sorted.iter().find(|it| it.end.saturating_mul(size) > whole.len()) {
        fail!(Count, "the block {range:?} exceeds its buffer, which has {held} elements");
    }
    sorted.sort_unstable_by_key(|it| it.start);
    if let Some([one, other]) = sorted.windows(2).find(|it| !may_overlap && it[0].end > it[1].start)
    {
        fail!(Buffer, "the blocks {one:?} and {other:?} overlap, and both are received into");
    }
    Ok(ranges
        .map(|it| part(whole, it.start.saturating_mul(size)..it.end.saturating_mul(size)))
        .collect())
}
