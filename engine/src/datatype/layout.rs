//! The normal form of a type map: runs of bytes, regular repeats, and lists for what is left.
//!
//! Adjacent runs merge and regular lists become repeats, so a type is as fast to copy however
//! it was constructed. Offsets wrap here, since the bounds have been checked for overflow before.

use std::sync::Arc;

use crate::{Result, fallible};

/// A shape, and where its first byte in packed order lies.
#[derive(Clone, Debug, Default)]
pub(super) struct Layout {
    pub offset: isize,
    pub shape: Shape,
}

/// Bytes placed relative to the first of them. Only a `Run` may be empty, and only at the top.
#[derive(Clone, Debug)]
pub(super) enum Shape {
    Run(usize),
    Repeat(Arc<Repeat>),
    List(Arc<List>),
}

#[derive(Debug)]
pub(super) struct Repeat {
    pub count: usize,
    pub stride: isize,
    pub item: Shape,
    size: usize,
}

#[derive(Debug, Default)]
pub(super) struct List {
    pub entries: Vec<Entry>,
    size: usize,
    /// Whether every entry is a run.
    pub is_flat: bool,
    /// Their length, if they are all runs of the same.
    pub run: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Entry {
    /// The packed bytes before this entry, by which an offset is found in logarithmic time.
    pub before: usize,
    pub offset: isize,
    pub shape: Shape,
}

impl Default for Shape {
    fn default() -> Self {
        Self::Run(0)
    }
}

impl Shape {
    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Run(len) => *len,
            Self::Repeat(repeat) => repeat.size,
            Self::List(list) => list.size,
        }
    }

    /// `count` copies, `stride` apart, or `None` if their size overflows.
    #[inline(always)]
    pub fn repeated(&self, count: usize, stride: isize) -> Option<Self> {
        let size = self.size().checked_mul(count).filter(|&size| size <= isize::MAX as usize)?;
        let (count, stride, item) = match self {
            _ if size == 0 => return Some(Self::Run(0)),
            _ if count == 1 => return Some(self.clone()),
            Self::Run(len) if *len as isize == stride => return Some(Self::Run(size)),
            Self::Repeat(inner)
                if inner.stride.checked_mul(inner.count as isize) == Some(stride) =>
            {
                (count * inner.count, inner.stride, inner.item.clone())
            }
            _ => (count, stride, self.clone()),
        };
        Some(Self::Repeat(Arc::new(Repeat { count, stride, item, size })))
    }

    /// Whether the two are plainly the same. It does not look into lists.
    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Run(a), Self::Run(b)) => a == b,
            (Self::Repeat(a), Self::Repeat(b)) => {
                (a.count, a.stride) == (b.count, b.stride) && a.item.is_same(&b.item)
            }
            (Self::List(a), Self::List(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}

impl List {
    /// Makes the next [`Self::push`] free of allocations.
    pub fn reserve_one(&mut self) -> Result<()> {
        fallible::reserve(&mut self.entries, 1)
    }

    /// Appends `shape` at `offset`, or returns `None` if the size overflows.
    pub fn push(&mut self, offset: isize, shape: Shape) -> Option<()> {
        let before = self.size;
        self.size = before.checked_add(shape.size()).filter(|&size| size <= isize::MAX as usize)?;
        match (self.entries.last_mut(), shape) {
            (_, Shape::Run(0)) => {}
            (Some(Entry { offset: start, shape: Shape::Run(len), .. }), Shape::Run(more))
                if start.wrapping_add_unsigned(*len) == offset =>
            {
                *len += more;
            }
            (_, shape) => self.entries.push(Entry { before, offset, shape }),
        }
        Some(())
    }

    pub fn finish(mut self) -> Option<Layout> {
        let Some(first) = self.entries.first() else { return Some(Layout::default()) };
        let offset = first.offset;
        let stride = self.entries.get(1).map_or(0, |second| second.offset.wrapping_sub(offset));
        let regular = self.entries.windows(2).all(|pair| {
            pair[1].offset.wrapping_sub(pair[0].offset) == stride
                && pair[1].shape.is_same(&first.shape)
        });
        if regular {
            let shape = first.shape.repeated(self.entries.len(), stride)?;
            return Some(Layout { offset, shape });
        }
        for entry in &mut self.entries {
            entry.offset = entry.offset.wrapping_sub(offset);
        }
        self.is_flat = self.entries.iter().all(|it| matches!(it.shape, Shape::Run(_)));
        let len = self.entries[0].shape.size();
        self.run =
            (self.is_flat && self.entries.iter().all(|it| it.shape.size() == len)).then_some(len);
        // `shrink_to_fit` would abort without memory, where the spare capacity can just stay.
        if self.entries.len() < self.entries.capacity()
            && let Ok(mut exact) = fallible::with_capacity(self.entries.len())
        {
            exact.append(&mut self.entries);
            self.entries = exact;
        }
        Some(Layout { offset, shape: Shape::List(Arc::new(self)) })
    }
}
