//! Handles, and the tables that turn them into objects.
//!
//! The handle of an object that the program made reads, from the top: a set bit, 4 bits of kind,
//! 4 of generation and 23 of index. No predefined handle of either ABI looks like that. A slot
//! remembers its whole handle, so one comparison refuses a handle that is of another kind, was
//! freed or never was one.

use std::{
    cell::UnsafeCell,
    fmt,
    mem::MaybeUninit,
    ptr,
    sync::{
        Mutex,
        atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering::*},
    },
};

use crate::{
    fault::{Result, fail},
    lock,
};

const INDEX_BITS: u32 = 23;
const CAPACITY: usize = 1 << INDEX_BITS;
const GENERATION: u32 = 0xf << INDEX_BITS;
const CHUNK: usize = 512;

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

    fn index(self) -> usize {
        self.0 as usize % CAPACITY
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

struct Slot<T> {
    /// The handle of the value, or `VACANT`. The release that sets it publishes the value.
    handle: AtomicU32,
    /// While vacant: the handle that the next vacant slot will get, or 0.
    next: AtomicU32,
    value: UnsafeCell<MaybeUninit<T>>,
}

/// Differs from every handle that leads to the slot, because it has another index.
const fn vacant(handle: Handle) -> u32 {
    !handle.0
}

/// The objects of one kind. A lookup is two loads and takes no lock, and objects never move.
pub struct Table<T> {
    /// The handle to give out next, or 0, under a count of changes that defeats ABA.
    free: AtomicU64,
    chunks_in_use: Mutex<usize>,
    /// Each is null or `CHUNK` slots, and is never freed.
    chunks: [AtomicPtr<Slot<T>>; CAPACITY / CHUNK],
}

impl<T: Send> Table<T> {
    pub const fn new() -> Self {
        let chunks = [const { AtomicPtr::new(ptr::null_mut()) }; CAPACITY / CHUNK];
        Self { free: AtomicU64::new(0), chunks_in_use: Mutex::new(0), chunks }
    }

    /// The object that `handle` names. MPI forbids freeing an object while a call is using it,
    /// which is what lets this be a plain reference.
    #[inline]
    pub fn get(&self, handle: Handle) -> Option<&T> {
        // SAFETY: a slot that holds a handle holds a value.
        self.live(handle).map(|slot| unsafe { (*slot.value.get()).assume_init_ref() })
    }

    /// Every object. No other thread may be freeing one.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let slots =
            (0..CAPACITY as u32).map_while(|index| Some((index, self.slot(Handle(index))?)));
        let held = slots.map(|(index, slot)| (index, Handle(slot.handle.load(Acquire))));
        held.filter(|(index, handle)| handle.index() == *index as usize)
            .filter_map(|(_, handle)| self.get(handle))
    }

    /// Stores the object that `make` makes from its handle.
    pub fn insert(&self, kind: Kind, make: impl FnOnce(Handle) -> T) -> Result<Handle> {
        self.insert_among(true, kind, make)
    }

    /// Takes an object out.
    pub fn remove(&self, handle: Handle) -> Option<T> {
        self.remove_among(true, handle)
    }

    /// As [`Self::insert`], but with no atomic operation unless other `threads` may be here too.
    #[inline(always)]
    pub fn insert_among(
        &self,
        threads: bool,
        kind: Kind,
        make: impl FnOnce(Handle) -> T,
    ) -> Result<Handle> {
        loop {
            // Pairs with the release in `replace_free`.
            let free = self.free.load(Acquire);
            let handle = Handle(free as u32);
            let Some(slot) = self.slot(handle).filter(|_| handle.0 != 0) else {
                self.grow(kind)?;
                continue;
            };
            if self.replace_free(threads, free, slot.next.load(Relaxed)) {
                // SAFETY: taking the slot off the free list made it ours.
                unsafe { (*slot.value.get()).write(make(handle)) };
                slot.handle.store(handle.0, Release);
                return Ok(handle);
            }
        }
    }

    /// As [`Self::remove`], but with no atomic operation unless other `threads` may be here too.
    #[inline(always)]
    pub fn remove_among(&self, threads: bool, handle: Handle) -> Option<T> {
        let slot = self.live(handle)?;
        slot.handle.store(vacant(handle), Relaxed);
        // SAFETY: the slot held a value, and MPI lets only one thread free an object.
        let value = unsafe { (*slot.value.get()).assume_init_read() };
        let generation = handle.0.wrapping_add(1 << INDEX_BITS) & GENERATION;
        self.release(threads, handle.0 & !GENERATION | generation, slot);
        Some(value)
    }

    #[inline]
    fn slot(&self, handle: Handle) -> Option<&Slot<T>> {
        // Pairs with the release in `grow`.
        let chunk = self.chunks[handle.index() / CHUNK].load(Acquire);
        // SAFETY: the terms of `chunks`.
        (!chunk.is_null()).then(|| unsafe { &*chunk.add(handle.index() % CHUNK) })
    }

    #[inline]
    fn live(&self, handle: Handle) -> Option<&Slot<T>> {
        self.slot(handle).filter(|slot| slot.handle.load(Acquire) == handle.0)
    }

    /// Puts a chain of vacant slots, from the handle `first` to the slot `last`, on the free list.
    #[inline]
    fn release(&self, threads: bool, first: u32, last: &Slot<T>) {
        loop {
            let free = self.free.load(Relaxed);
            last.next.store(free as u32, Relaxed);
            if self.replace_free(threads, free, first) {
                return;
            }
        }
    }

    #[inline]
    fn replace_free(&self, threads: bool, old: u64, handle: u32) -> bool {
        if !threads {
            self.free.store(handle.into(), Relaxed);
            return true;
        }
        let new = (old | u64::from(u32::MAX)).wrapping_add(1) | u64::from(handle);
        self.free.compare_exchange_weak(old, new, AcqRel, Relaxed).is_ok()
    }

    #[cold]
    fn grow(&self, kind: Kind) -> Result<()> {
        let mut in_use = lock(&self.chunks_in_use);
        let Some(chunk) = self.chunks.get(*in_use) else {
            fail!(ERR_NO_MEM, "all {CAPACITY} {kind:?} handles are in use; free the unneeded ones");
        };
        let first = 1 << 31 | (kind as u32) << (INDEX_BITS + 4) | (*in_use * CHUNK) as u32;
        let slots = (first..first + CHUNK as u32).map(|handle| Slot {
            handle: vacant(Handle(handle)).into(),
            next: (handle + 1).into(),
            value: UnsafeCell::new(MaybeUninit::uninit()),
        });
        let slots = slots.collect::<Vec<_>>().leak();
        chunk.store(slots.as_mut_ptr(), Release);
        *in_use += 1;
        self.release(true, first, &slots[CHUNK - 1]);
        Ok(())
    }
}
