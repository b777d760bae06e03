//! Some of an array's elements, borrowed: the safe form of a derived datatype.

use std::{marker::PhantomData, ops::Range, ptr::NonNull, sync::Arc};

use crate::{
    Result,
    datatype::{Constructor, Datatype, Element},
    error::fail,
};

/// Where some elements lie, in the order in which they are sent.
pub(in crate::api) struct Places<E> {
    pub first: NonNull<E>,
    pub len: usize,
    /// Absent if they are contiguous.
    pattern: Option<Arc<Pattern>>,
}

enum Pattern {
    /// For each axis, slowest first, its length and its stride in elements.
    Axes(Vec<(usize, isize)>),
    /// One item of this type, which consists of `E`.
    Typed(Datatype),
}

impl<E> Clone for Places<E> {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self { pattern: self.pattern.clone(), ..*self }
    }
}

impl<E> Places<E> {
    #[inline(always)]
    fn contiguous(slice: NonNull<[E]>) -> Self {
        Self { first: slice.cast(), len: slice.len(), pattern: None }
    }

    /// The product of the axes' lengths must not overflow.
    pub(super) fn along(first: NonNull<E>, mut axes: Vec<(usize, isize)>) -> Self {
        axes.retain(|&(len, _)| len != 1);
        let len = axes.iter().map(|it| it.0).fold(1, usize::saturating_mul);
        let next = |stride: usize, &(len, own): &(usize, isize)| {
            (own == stride as isize).then(|| stride * len)
        };
        let is_contiguous = len == 0 || axes.iter().rev().try_fold(1, next).is_some();
        Self { first, len, pattern: (!is_contiguous).then(|| Arc::new(Pattern::Axes(axes))) }
    }

    fn subarray(array: NonNull<[E]>, sizes: &[usize], ranges: &[Range<usize>]) -> Result<Self> {
        if sizes.iter().try_fold(1usize, |all, &size| all.checked_mul(size)) != Some(array.len()) {
            fail!(Count, "an array of the sizes {sizes:?} does not have {} elements", array.len());
        }
        if ranges
            .iter()
            .zip(sizes)
            .any(|(range, &size)| range.start > range.end || range.end > size)
        {
            fail!(Arg, "the ranges {ranges:?} do not lie in an array of the sizes {sizes:?}");
        }
        if ranges.iter().any(Range::is_empty) {
            return Ok(Self { len: 0, ..Self::contiguous(array) });
        }
        let (mut stride, mut offset) = (array.len(), 0);
        let axes = ranges.iter().zip(sizes).map(|(range, size)| {
            stride /= size;
            offset += range.start * stride;
            (range.len(), stride as isize)
        });
        let axes = axes.collect();
        // SAFETY: every index lies in its axis, so the offset lies in the array.
        Ok(Self::along(unsafe { array.cast().add(offset) }, axes))
    }

    fn strided(array: NonNull<[E]>, count: usize, length: usize, stride: usize) -> Result<Self> {
        let end = count
            .checked_sub(1)
            .map_or(Some(0), |steps| steps.checked_mul(stride)?.checked_add(length));
        if stride < length || end.is_none_or(|end| end > array.len()) {
            let len = array.len();
            fail!(
                Arg,
                "{count} blocks of {length}, {stride} apart, overlap or exceed {len} elements"
            );
        }
        Ok(Self::along(array.cast(), vec![(count, stride as isize), (length, 1)]))
    }

    fn typed(array: NonNull<[E]>, datatype: &Datatype) -> Result<Self>
    where
        E: Element,
    {
        let ((start, len), bytes) = (datatype.span(1)?, array.len() * size_of::<E>());
        if datatype.size() > 0 && datatype.uniform_primitive() != Some(E::PRIMITIVE) {
            fail!(Type, "{datatype} does not consist of {}", E::PRIMITIVE);
        }
        if start < 0 || start as usize + len > bytes {
            fail!(Arg, "{datatype} covers {len} bytes from {start} on, but the array has {bytes}");
        }
        let pattern = Some(Arc::new(Pattern::Typed(datatype.clone())));
        Ok(Self { first: array.cast(), len: datatype.size() / size_of::<E>(), pattern })
    }

    #[inline(always)]
    pub fn slice(&self) -> Option<NonNull<[E]>> {
        self.pattern.is_none().then(|| NonNull::slice_from_raw_parts(self.first, self.len))
    }

    /// A type and a count that describe them at [`Self::first`], if `item` describes one.
    pub fn datatype(&self, item: Datatype) -> Result<(Datatype, usize)> {
        let repeat = |item, &(count, stride): &(usize, isize)| {
            let stride = stride.wrapping_mul(size_of::<E>() as isize);
            Datatype::new(Constructor::Hvector { count, length: 1, stride, item })
        };
        Ok(match self.pattern.as_deref() {
            None => (item, self.len),
            Some(Pattern::Axes(axes)) => (axes.iter().rev().try_fold(item, repeat)?, 1),
            Some(Pattern::Typed(datatype)) => (datatype.clone(), 1),
        })
    }

    /// The place of the element with this index, which is below [`Self::len`].
    #[inline(always)]
    pub(super) fn element(&self, mut index: usize) -> *mut E {
        let offset = match self.pattern.as_deref() {
            None => index as isize,
            Some(Pattern::Axes(axes)) => axes.iter().rev().fold(0, |offset, &(len, stride)| {
                let own = index % len;
                index /= len;
                offset + own as isize * stride
            }),
            Some(Pattern::Typed(_)) => {
                unreachable!("an `Element` is plain, and is moved by its datatype")
            }
        };
        self.first.as_ptr().wrapping_offset(offset)
    }
}

/// Some elements of an array, such as a column or a face, to send without packing them.
///
/// ```
/// # fn main() -> twill::Result<()> {
/// use twill::{Selection, SelectionMut};
///
/// # let universe = twill::init()?;
/// # let alone = universe.alone();
/// let (matrix, mut corner) = ([1, 2, 3, 4, 5, 6], [0; 4]);
/// let column = Selection::subarray(&matrix, [2, 3], [0..2, 1..2])?;
/// alone.sendrecv(&column, 0, &mut SelectionMut::strided(&mut corner, 2, 1, 3)?, 0, 0)?;
/// assert_eq!(corner, [2, 0, 0, 5]);
/// # drop(alone); universe.finalize() }
/// ```
///
/// It borrows the array, and cannot be received into:
///
/// ```compile_fail,E0277
/// fn receive(world: &twill::Communicator, column: &mut twill::Selection<f64>) {
///     world.recv(column, 0, 0);
/// }
/// ```
pub struct Selection<'a, E>(pub(in crate::api) Places<E>, PhantomData<&'a [E]>);

/// A [`Selection`] that can be received into. It borrows its array mutably:
///
/// ```compile_fail,E0499
/// let mut matrix = [0.0; 4];
/// let row = twill::SelectionMut::strided(&mut matrix, 1, 2, 2);
/// let column = twill::SelectionMut::strided(&mut matrix, 2, 1, 2);
/// drop((row, column));
/// ```
pub struct SelectionMut<'a, E>(pub(in crate::api) Places<E>, PhantomData<&'a mut [E]>);

/// Defines what the two kinds of selection have in common.
macro_rules! selections {
    ($($name:ident, $sends:ident $(, $mut:tt)?;)*) => {$(
        impl<'a, E> $name<'a, E> {
            /// The elements of a row-major array of `sizes` whose indices lie in `ranges`.
            #[doc(alias = "MPI_Type_create_subarray")]
            pub fn subarray<const N: usize>(
                array: &'a $($mut)? [E],
                sizes: [usize; N],
                ranges: [Range<usize>; N],
            ) -> Result<Self> {
                Ok(Self(Places::subarray(array.into(), &sizes, &ranges)?, PhantomData))
            }

            /// From the start of `array`, `count` blocks of `length` elements that begin `stride` apart.
            #[doc(alias = "MPI_Type_vector")]
            pub fn strided(array: &'a $($mut)? [E], count: usize, length: usize, stride: usize) -> Result<Self> {
                Ok(Self(Places::strided(array.into(), count, length, stride)?, PhantomData))
            }

            /// What one item of any `datatype` picks. That must consist of `E`, and lie within `array`.
            #[doc(alias("MPI_Type_indexed", "MPI_Type_create_darray"))]
            pub fn with_datatype(array: &'a $($mut)? [E], datatype: &Datatype) -> Result<Self>
            where
                E: Element,
            {
                Ok(Self(Places::typed(array.into(), datatype)?, PhantomData))
            }

            /// The number of elements.
            pub fn len(&self) -> usize {
                self.0.len
            }

            /// Whether there are none.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// # Safety
            /// The elements are borrowed for `'a`, as a reference to a slice of them would be.
            #[inline(always)]
            pub(super) unsafe fn new(places: Places<E>) -> Self {
                Self(places, PhantomData)
            }
        }

        impl<'a, E> From<&'a $($mut)? [E]> for $name<'a, E> {
            #[inline(always)]
            fn from(all: &'a $($mut)? [E]) -> Self {
                Self(Places::contiguous(all.into()), PhantomData)
            }
        }

        // SAFETY: it stands for a reference to a slice.
        unsafe impl<E: $sends> Send for $name<'_, E> {}
        // SAFETY: as for `Send`.
        unsafe impl<E: Sync> Sync for $name<'_, E> {}
    )*};
}

selections! {
    Selection, Sync;
    SelectionMut, Send, mut;
}

impl<'a, E> SelectionMut<'a, E> {
    /// Several [subarrays](Self::subarray) of one array at once, such as its edges and its halo. It fails
    /// if any two overlap.
    pub fn subarrays<const N: usize, const K: usize>(
        array: &'a mut [E],
        sizes: [usize; N],
        parts: [[Range<usize>; N]; K],
    ) -> Result<[Self; K]> {
        for (index, one) in parts.iter().enumerate() {
            let meet =
                |(a, b): (&Range<usize>, &Range<usize>)| a.start.max(b.start) < a.end.min(b.end);
            if let Some(other) = parts[..index].iter().find(|it| one.iter().zip(*it).all(meet)) {
                fail!(Arg, "the subarrays {other:?} and {one:?} overlap");
            }
        }
        let array = NonNull::from(array);
        let parts = parts.map(|ranges| Places::subarray(array, &sizes, &ranges));
        parts.iter().try_for_each(|it| it.as_ref().map(drop).map_err(Clone::clone))?;
        Ok(parts.map(|it| Self(it.expect("none has failed"), PhantomData)))
    }
}
