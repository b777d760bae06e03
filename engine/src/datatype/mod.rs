//! Datatypes: which bytes of memory make up a message, and what they mean.
//!
//! A [`Datatype`] is a [`Primitive`], or is derived from other datatypes by a [`Constructor`].
//! It needs no commit. The *packed* form of data is its bytes in order with no gaps, and is what
//! is sent and what reductions work on.

mod array;
mod bounds;
mod constructor;
mod contents;
mod derived;
mod element;
mod external32;
mod filetype;
mod layout;
mod long_double;
#[cfg(test)]
mod model;
mod primitive;
mod signature;
#[cfg(test)]
mod tests;
mod walk;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use array::{Distribution, Order};
pub use constructor::Constructor;
pub use contents::{Combiner, Contents};
pub use derived::MAX_DEPTH;
pub(crate) use filetype::Ascent;
pub(crate) use long_double::LongDouble;
pub use primitive::{Element, Primitive};
pub(crate) use walk::Runs;

use crate::error::fail;
use crate::{Buffer, Error, ErrorClass, Result};
use derived::{Derived, Map};

/// A predefined or derived type. Cloning is cheap, and free for a predefined type.
#[derive(Clone)]
pub struct Datatype(Kind);

#[derive(Clone)]
enum Kind {
    Predefined { primitive: Primitive, label: u32 },
    Derived(Arc<Derived>),
}

impl Datatype {
    /// Uninterpreted bytes.
    pub const BYTE: Self = Self::predefined(Primitive::Byte);

    /// The predefined type of `primitive`.
    #[inline]
    pub const fn predefined(primitive: Primitive) -> Self {
        Self::labelled(primitive, 0)
    }

    /// A predefined type that remembers `label`, which distinguishes two names of one primitive.
    #[inline]
    pub const fn labelled(primitive: Primitive, label: u32) -> Self {
        Self(Kind::Predefined { primitive, label })
    }

    /// The type of `T`.
    #[inline]
    pub const fn of<T: Element>() -> Self {
        Self::predefined(T::PRIMITIVE)
    }

    /// Derives a type.
    #[doc(alias(
        "MPI_Type_contiguous",
        "MPI_Type_create_hvector",
        "MPI_Type_create_hindexed",
        "MPI_Type_create_indexed_block",
        "MPI_Type_create_resized",
        "MPI_Type_commit"
    ))]
    pub fn new(constructor: Constructor) -> Result<Self> {
        Ok(Self(Kind::Derived(Arc::new(Derived::new(constructor)?))))
    }

    /// A type with the same layout and signature, whose clones and buffers share no reference count
    /// with this one's. It takes constant time.
    #[doc(hidden)]
    pub fn replica(&self) -> Self {
        match &self.0 {
            Kind::Predefined { .. } => self.clone(),
            Kind::Derived(derived) => Self(Kind::Derived(Arc::new(derived.replica()))),
        }
    }

    /// The label given to [`Self::labelled`] or [`Self::set_label`], or 0.
    #[inline]
    pub fn label(&self) -> usize {
        match &self.0 {
            Kind::Predefined { label, .. } => *label as usize,
            Kind::Derived(derived) => derived.label.load(Relaxed),
        }
    }

    /// Labels a derived type and all its clones, so that a binding can find its own handle again.
    /// A predefined type keeps the label that it has.
    pub fn set_label(&self, label: usize) {
        if let Kind::Derived(derived) = &self.0 {
            derived.label.store(label, Relaxed);
        }
    }

    /// The primitive, if this is a predefined type.
    #[inline]
    pub fn primitive(&self) -> Option<Primitive> {
        match self.0 {
            Kind::Predefined { primitive, .. } => Some(primitive),
            Kind::Derived(_) => None,
        }
    }

    /// The one primitive that all the data consists of, if there is one.
    #[inline]
    pub fn uniform_primitive(&self) -> Option<Primitive> {
        match &self.0 {
            Kind::Predefined { primitive, .. } => Some(*primitive),
            Kind::Derived(derived) => derived.signature.uniform,
        }
    }

    /// How the type was made, if it is derived.
    pub fn constructor(&self) -> Option<&Constructor> {
        match &self.0 {
            Kind::Predefined { .. } => None,
            Kind::Derived(derived) => Some(&derived.constructor),
        }
    }

    /// The bytes of data in one item.
    #[inline]
    #[doc(alias = "MPI_Type_size")]
    pub fn size(&self) -> usize {
        match &self.0 {
            Kind::Predefined { primitive, .. } => primitive.size(),
            Kind::Derived(derived) => derived.map.size(),
        }
    }

    /// The distance between the items of an array.
    #[inline]
    #[doc(alias = "MPI_Type_get_extent")]
    pub fn extent(&self) -> isize {
        match &self.0 {
            Kind::Predefined { primitive, .. } => primitive.extent() as isize,
            Kind::Derived(derived) => derived.map.extent(),
        }
    }

    /// Where an item's extent begins, from its base address.
    pub fn lower_bound(&self) -> isize {
        self.map().bounds.outer().low
    }

    /// Where an item's first byte of data lies, from its base address.
    pub fn true_lower_bound(&self) -> isize {
        self.map().bounds.data().low
    }

    /// The distance from an item's first byte of data to just past its last.
    pub fn true_extent(&self) -> isize {
        self.map().bounds.data().len()
    }

    /// Whether any number of items are contiguous, in packed order.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        match &self.0 {
            Kind::Predefined { primitive, .. } => primitive.size() == primitive.extent(),
            Kind::Derived(derived) => derived.map.is_contiguous(2),
        }
    }

    /// The bytes of data in `count` items.
    #[inline]
    pub fn packed_size(&self, count: usize) -> Result<usize> {
        match count.checked_mul(self.size()) {
            Some(len) if len <= isize::MAX as usize => Ok(len),
            _ => Err(self.count_overflow(count)),
        }
    }

    /// The lowest offset and the length of the memory that the data of `count` items covers.
    pub fn span(&self, count: usize) -> Result<(isize, usize)> {
        let bounds = self.map().bounds.repeated(count, self.extent());
        let data = bounds.ok_or_else(|| self.count_overflow(count))?.data();
        Ok((data.low, data.len() as usize))
    }

    /// The memory of `count` items at `base`, which is null for a type of absolute addresses.
    ///
    /// # Safety
    /// As for [`Buffer::contiguous`], for every byte that the items cover.
    #[inline]
    pub unsafe fn buffer(&self, base: *const u8, count: usize) -> Result<Buffer> {
        let len = self.packed_size(count)?;
        let start = match &self.0 {
            Kind::Predefined { .. } if self.is_contiguous() => base,
            Kind::Derived(derived) if derived.map.is_contiguous(count) => {
                displaced(base, derived.map.layout.offset)
            }
            // SAFETY: the caller's promise.
            _ => return unsafe { self.scattered(base, count, len) },
        };
        // SAFETY: the caller's promise, and the items lie in these bytes.
        Ok(unsafe { Buffer::contiguous(start, len) })
    }

    unsafe fn scattered(&self, base: *const u8, count: usize, len: usize) -> Result<Buffer> {
        if len == 0 {
            return Ok(Buffer::EMPTY);
        }
        // One item's span was checked when its type was made.
        if count > 1 {
            self.span(count)?;
        }
        // SAFETY: the contract of `buffer`.
        Ok(unsafe { Buffer::scattered(base, len, self.map().clone()) })
    }

    /// Packs `count` items at `base` into the start of `out`, and returns the bytes written.
    ///
    /// # Safety
    /// The items are readable, and do not overlap `out`.
    #[doc(alias = "MPI_Pack")]
    pub unsafe fn pack(&self, base: *const u8, count: usize, out: &mut [u8]) -> Result<usize> {
        // SAFETY: the caller's promise.
        let buffer = unsafe { self.buffer(base, count)? };
        check_capacity(buffer.len(), out.len())?;
        buffer.read(0, &mut out[..buffer.len()]);
        Ok(buffer.len())
    }

    /// Unpacks `count` items from the start of `data` to `base`, and returns the bytes read.
    ///
    /// # Safety
    /// The items are writable, and do not overlap `data`.
    #[doc(alias = "MPI_Unpack")]
    pub unsafe fn unpack(&self, data: &[u8], base: *mut u8, count: usize) -> Result<usize> {
        // SAFETY: the caller's promise.
        let buffer = unsafe { self.buffer(base, count)? };
        check_capacity(buffer.len(), data.len())?;
        buffer.write(0, &data[..buffer.len()]);
        Ok(buffer.len())
    }

    /// Visits the contiguous runs of `count` items in packed order, each as its offset and length.
    pub fn for_each_run(&self, count: usize, visit: impl FnMut(isize, usize)) -> Result<()> {
        let len = self.packed_size(count)?;
        self.span(count)?;
        self.map().for_each_run(len, visit);
        Ok(())
    }

    fn map(&self) -> &Arc<Map> {
        match &self.0 {
            Kind::Predefined { primitive, .. } => Map::of(*primitive),
            Kind::Derived(derived) => &derived.map,
        }
    }

    #[cold]
    fn count_overflow(&self, count: usize) -> Error {
        Error::new(ErrorClass::Count, format!("{count} items of {self} exceed the address space"))
    }
}

/// `base` moved by `offset`. It goes through an integer, since `base` may be null or belong to
/// another allocation than the result.
#[inline]
pub(crate) fn displaced(base: *const u8, offset: isize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(base.expose_provenance().wrapping_add_signed(offset))
}

fn check_capacity(needed: usize, capacity: usize) -> Result<()> {
    if needed > capacity {
        fail!(Truncate, "the data takes {needed} bytes packed, but the buffer has {capacity} left");
    }
    Ok(())
}

impl From<Primitive> for Datatype {
    fn from(primitive: Primitive) -> Self {
        Self::predefined(primitive)
    }
}

/// Two datatypes are equal if one is a clone of the other.
impl PartialEq for Datatype {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Kind::Derived(one), Kind::Derived(other)) => Arc::ptr_eq(one, other),
            _ => self.primitive() == other.primitive() && self.label() == other.label(),
        }
    }
}

impl Eq for Datatype {}

impl fmt::Display for Datatype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.primitive(), self.uniform_primitive()) {
            (Some(primitive), _) => primitive.fmt(f),
            (None, Some(part)) => write!(f, "a derived type of {part} ({} bytes)", self.size()),
            (None, None) => write!(f, "a derived type of mixed parts ({} bytes)", self.size()),
        }
    }
}

impl fmt::Debug for Datatype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.constructor() {
            Some(constructor) => constructor.fmt(f),
            None => write!(f, "{self}"),
        }
    }
}
