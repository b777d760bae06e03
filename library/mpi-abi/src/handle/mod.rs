//! Handles, and the tables that turn them into objects.
//!
//! The handle of an object that the program made reads, from the top: a set bit, 4 bits of kind,
//! 4 of generation and 23 of index. No predefined handle of either ABI looks like that. A slot
//! remembers its whole handle, so one comparison refuses a handle that is of another kind, was
//! freed or never was one.

mod slots;

use std::{
    fmt,
    sync::{PoisonError, RwLock},
};

pub use slots::{FreeList, Slots};

use crate::error::Result;

const INDEX_BITS: u32 = 23;
const CAPACITY: usize = 1 << INDEX_BITS;
const GENERATION: u32 = 0xf << INDEX_BITS;

/// A handle of either ABI, as a C function receives it.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub u32);

impl Handle {
    /// No handle of any kind.
    pub const NONE: Self = Self(u32::MAX);

    /// The handle as it is passed to C: an `int` is the low half of the same register.
    pub fn widened(self) -> usize {
        self.0 as usize
    }

    /// The handle of the first object at `index`.
    fn first_at(kind: Kind, index: usize) -> Self {
        Self(1 << 31 | (kind as u32) << (INDEX_BITS + 4) | index as u32)
    }

    /// Whether it has the form of a handle of `kind`, live or not.
    pub fn is_of(self, kind: Kind) -> bool {
        self.0 & !GENERATION == Self::first_at(kind, self.index()).0
    }

    #[inline(always)]
    fn index(self) -> usize {
        self.0 as usize % CAPACITY
    }

    /// The handle of the next object in the same slot.
    #[inline(always)]
    fn successor(self) -> Self {
        Self(self.0 & !GENERATION | self.0.wrapping_add(1 << INDEX_BITS) & GENERATION)
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The kinds of object. There is no kind 1, which would collide with MPICH's pair types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "a kind is reserved for each of MPI's handles")]
pub enum Kind {
    Comm = 2,
    Datatype,
    Errhandler,
    File,
    Group,
    Info,
    Keyval,
    Message,
    Op,
    Request,
    Session,
    Win,
}

/// The objects of one kind.
pub struct Table<T> {
    slots: Slots<Option<T>>,
    /// Keeps [`Self::remove`] apart from [`Self::visit`], and from another removal.
    removal: RwLock<()>,
}

impl<T: Send + Sync> Table<T> {
    pub const fn new() -> Self {
        Self { slots: Slots::new(), removal: RwLock::new(()) }
    }

    /// The object that a handle from the program names. It takes no lock.
    ///
    /// # Safety
    /// The object is not removed during this call, nor while the result is in use.
    #[inline(always)]
    pub unsafe fn get(&self, handle: Handle) -> Option<&T> {
        // SAFETY: the caller's terms.
        unsafe { self.slots.get(handle) }?.as_ref()
    }

    /// Inspects the object of a handle that Twill has kept, which any thread may be freeing.
    /// `inspect` must not use this table, and so may run no callback of the program.
    pub fn visit<R>(&self, handle: Handle, inspect: impl FnOnce(&T) -> R) -> Option<R> {
        let _no_removal = self.removal.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the lock keeps the object in place, and the reference cannot outlive `inspect`.
        unsafe { self.get(handle) }.map(inspect)
    }

    /// Stores the object that `make` makes from its handle.
    pub fn insert(&self, kind: Kind, make: impl FnOnce(Handle) -> T) -> Result<Handle> {
        let fill = |handle, place: &mut _| *place = Some(make(handle));
        // SAFETY: the list is this call's own.
        unsafe { self.slots.occupy(&FreeList::new(0), kind, fill) }
    }

    /// Takes an object out.
    ///
    /// # Safety
    /// No reference that [`Self::get`] gave for it is in use.
    pub unsafe fn remove(&self, handle: Handle) -> Option<T> {
        let _alone = self.removal.write().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's terms, and the lock keeps visits and other removals out.
        unsafe { self.slots.take(&FreeList::new(0), handle)? }
    }
}
