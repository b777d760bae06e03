//! A type as the layout of a file (MPI 4.1 sections 14.3 and 14.5.1).

use super::{Constructor, Datatype, layout::Shape};
use crate::{Result, fallible};

/// How the runs of a type lie, taken in packed order. The variants go from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Ascent {
    /// Each begins at or after the end of the one before.
    Strict,
    /// Each begins at or after the start of the one before.
    Overlapping,
    Backwards,
}

/// A shape's order, with the start and the end of its last run.
#[derive(Clone, Copy)]
struct Course {
    ascent: Ascent,
    last: (isize, isize),
}

impl Course {
    fn of(shape: &Shape) -> Self {
        match shape {
            Shape::Run(len) => Self { ascent: Ascent::Strict, last: (0, *len as isize) },
            Shape::Repeat(repeat) => {
                let item = Self::of(&repeat.item);
                let ascent = item.then(repeat.stride, item).ascent;
                let last = repeat.stride.wrapping_mul(repeat.count as isize - 1);
                Self { ascent, last: item.then(last, item).last }
            }
            Shape::List(list) => {
                let start = Self { ascent: Ascent::Strict, last: (0, 0) };
                let entries = list.entries.iter();
                entries.fold(start, |so_far, it| so_far.then(it.offset, Self::of(&it.shape)))
            }
        }
    }

    /// This, followed by `next` at `offset`.
    fn then(self, offset: isize, next: Self) -> Self {
        let step = match self.last {
            (_, end) if offset >= end => Ascent::Strict,
            (start, _) if offset >= start => Ascent::Overlapping,
            _ => Ascent::Backwards,
        };
        let last = (offset.wrapping_add(next.last.0), offset.wrapping_add(next.last.1));
        Self { ascent: self.ascent.max(step).max(next.ascent), last }
    }
}

impl Datatype {
    /// How the runs of one item lie, and those of an array. It does not expand repeats.
    pub(crate) fn ascent(&self) -> (Ascent, Ascent) {
        let item = Course::of(&self.map().layout.shape);
        (item.ascent, item.then(self.extent(), item).ascent)
    }

    /// The same constructors over bytes, with `size` of them for each predefined type. So
    /// displacements in items scale, and those in bytes stay.
    pub(crate) fn with_sizes(&self, size: &dyn Fn(&Self) -> Result<usize>) -> Result<Self> {
        let Some(mut constructor) = self.constructor().cloned() else {
            return Self::new(Constructor::Contiguous { count: size(self)?, item: Self::BYTE });
        };
        let resized = constructor.items().iter().map(|item| item.with_sizes(size));
        let resized: Vec<_> = fallible::try_collect(resized)?;
        constructor.items_mut().clone_from_slice(&resized);
        Self::new(constructor)
    }

    /// The packed bytes and the number of the predefined items that lie whole within the first `len`
    /// bytes of an array of `stored`, which [`Self::with_sizes`] has made of this type.
    pub(crate) fn within(&self, stored: &Self, len: usize) -> (usize, usize) {
        let Some(items) = len.checked_div(stored.size()) else { return (0, 0) };
        let Some((own, theirs)) = self.constructor().zip(stored.constructor()) else {
            return (items * self.size(), items);
        };
        let (mut rest, mut bytes, mut count) = (len % stored.size(), items * self.size(), 0);
        for ((item, repeats), (stored, _)) in
            own.parts(self.size()).zip(theirs.parts(stored.size()))
        {
            let whole = repeats * stored.size();
            let part = item.within(stored, rest.min(whole));
            (rest, bytes) = (rest.saturating_sub(whole), bytes + part.0);
            count += part.1 + items * repeats * item.predefined_items();
        }
        (bytes, count)
    }

    fn predefined_items(&self) -> usize {
        let Some(constructor) = self.constructor() else { return 1 };
        constructor.parts(self.size()).map(|(item, count)| count * item.predefined_items()).sum()
    }
}
