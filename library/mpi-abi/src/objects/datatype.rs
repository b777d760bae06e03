//! Datatypes, and the buffers that they describe.

use std::sync::{
    LazyLock, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use twill::{
    Buffer,
    datatype::Datatype,
    raw::{Metadata, thread_id},
};

use super::{
    HasMetadata, Object,
    counted::{Counted, Reference},
    predefined_types,
};
use crate::{
    abi::ABI,
    argument::{Address, Width},
    error::{Result, fail},
    handle::{Handle, Kind, Table},
    process, thread,
};

static DERIVED: Table<Counted<Type>> = Table::new();
static PREDEFINED: LazyLock<Vec<Type>> = LazyLock::new(|| {
    let named = |(handle, name, datatype): (Handle, _, Datatype)| {
        // A data representation's callback is asked about each by its handle.
        let labelled = datatype.primitive().map(|it| Datatype::labelled(it, handle.0));
        Type::new(handle, name, labelled.unwrap_or(datatype), Origin::Named)
    };
    predefined_types::all().into_iter().map(named).collect()
});
/// The predefined types in use, by the low byte of their handles, which few of them share.
static BY_LOW_BYTE: [OnceLock<&Type>; 256] = [const { OnceLock::new() }; 256];

/// This many threads can use one derived type and share no reference count.
const REPLICAS: usize = 64;

/// An `MPI_Datatype`.
pub struct Type {
    pub handle: Handle,
    /// The size of a predefined type that has no gaps, and otherwise 0.
    plain_size: u32,
    pub raw: Datatype,
    /// The id of the thread that made it.
    creator: usize,
    /// What other threads use for `raw`, by their numbers.
    replicas: OnceLock<Box<[OnceLock<Datatype>; REPLICAS]>>,
    pub origin: Origin,
    committed: AtomicBool,
    default_name: &'static str,
    metadata: Metadata,
}

/// How a type was created.
pub enum Origin {
    Named,
    /// Predefined, and chosen by Fortran's precision and range.
    Fortran {
        combiner: i32,
        arguments: Vec<i32>,
    },
    Derived {
        width: Width,
        items: Vec<RetainedType>,
    },
}

/// A type whose handle stays valid, even if the program frees it.
pub struct RetainedType {
    pub handle: Handle,
    _reference: Option<Reference<Type>>,
}

impl Object for Type {
    const NOUN: &str = "datatype";

    fn null() -> Handle {
        ABI.DATATYPE_NULL
    }

    fn class() -> i32 {
        ABI.ERR_TYPE
    }

    #[inline(always)]
    unsafe fn find(handle: Handle) -> Option<&'static Self> {
        Self::cached(handle).or_else(|| Self::search(handle))
    }
}

impl Type {
    /// Finds nearly every predefined type that has been found before.
    #[inline(always)]
    pub fn cached(handle: Handle) -> Option<&'static Self> {
        BY_LOW_BYTE[usize::from(handle.0 as u8)].get().copied().filter(|it| it.handle == handle)
    }

    fn new(handle: Handle, default_name: &'static str, datatype: Datatype, origin: Origin) -> Self {
        let predefined = !matches!(origin, Origin::Derived { .. });
        let plain = predefined && datatype.is_contiguous();
        Self {
            handle,
            plain_size: if plain { datatype.size() as u32 } else { 0 },
            raw: datatype,
            creator: thread_id(),
            replicas: OnceLock::new(),
            origin,
            committed: predefined.into(),
            default_name,
            metadata: Metadata::default(),
        }
    }

    #[inline(never)]
    unsafe fn search(handle: Handle) -> Option<&'static Self> {
        DERIVED.get(handle).map(|derived| &**derived).or_else(|| {
            let found = PREDEFINED.iter().find(|predefined| predefined.handle == handle)?;
            BY_LOW_BYTE[usize::from(handle.0 as u8)].get_or_init(|| found);
            Some(found)
        })
    }

    pub fn create(datatype: Datatype, origin: Origin) -> Result<Handle> {
        Counted::insert(&DERIVED, Kind::Datatype, |handle| Self::new(handle, "", datatype, origin))
    }

    /// The engine's type for this thread's messages, each of which holds a reference to it.
    #[inline(always)]
    pub fn local(&self) -> &Datatype {
        let is_derived = self.raw.primitive().is_none();
        match is_derived && process::has_threads() && self.creator != thread_id() {
            true => self.replica(),
            false => &self.raw,
        }
    }

    #[inline(never)]
    fn replica(&self) -> &Datatype {
        let replicas = self.replicas.get_or_init(|| Box::new([const { OnceLock::new() }; _]));
        // SAFETY: the reference ends here.
        let number = unsafe { thread::current() }.number;
        replicas[number % REPLICAS].get_or_init(|| self.raw.replica())
    }

    pub fn commit(&self) {
        self.committed.store(true, Relaxed);
    }

    pub fn is_committed(&self) -> bool {
        self.committed.load(Relaxed)
    }

    pub fn keep(&self) -> RetainedType {
        // SAFETY: this very type is borrowed, so it is not being freed.
        let derived = unsafe { DERIVED.get(self.handle) };
        RetainedType { handle: self.handle, _reference: derived.map(Counted::reference) }
    }

    /// A handle for the program, which it frees if the type is derived.
    pub unsafe fn export(handle: Handle) -> Handle {
        DERIVED.get(handle).map_or(handle, Counted::export)
    }

    /// Frees one of the program's handles. The attributes go with the last.
    pub unsafe fn free(handle: Handle, name: &'static str) -> Result {
        let it = Self::get(handle, name)?;
        let (Origin::Derived { .. }, Some(counted)) = (&it.origin, DERIVED.get(handle)) else {
            fail!(ERR_TYPE, "{} is predefined, and cannot be freed", it.raw);
        };
        if counted.held() == 1 {
            it.metadata.attributes.clear(handle.widened())?;
        }
        counted.release().map(drop).ok_or_else(|| Self::missing(handle, name))
    }

    /// The memory of `count` items at `base`. The program keeps it valid for as long as the
    /// standard says: until the operation on it is complete.
    #[inline(always)]
    pub unsafe fn buffer(&self, base: Address, count: usize) -> Result<Buffer> {
        match self.plain_buffer(base, count) {
            Some(buffer) => Ok(buffer),
            None => self.any_buffer(base, count),
        }
    }

    /// [`Self::buffer`], if the type is predefined and has no gaps, and nothing is wrong.
    #[inline(always)]
    pub unsafe fn plain_buffer(&self, base: Address, count: usize) -> Option<Buffer> {
        let len = count.wrapping_mul(self.plain_size as usize);
        if self.plain_size == 0 || count >= 1 << 56 {
            return None;
        }
        if !is_memory(base.value()) {
            return Self::no_buffer(count);
        }
        // SAFETY: the caller's terms.
        Some(unsafe { Buffer::contiguous(base.start, len) })
    }

    #[cold]
    #[inline(always)]
    fn no_buffer(count: usize) -> Option<Buffer> {
        (count == 0).then_some(Buffer::EMPTY)
    }

    #[inline(never)]
    unsafe fn any_buffer(&self, base: Address, count: usize) -> Result<Buffer> {
        // SAFETY: the caller's terms.
        Ok(unsafe { self.checked(self.local(), base, count)?.buffer(base.start, count) }?)
    }

    /// [`Self::buffer`] for a persistent request, which any thread may start.
    pub unsafe fn persistent_buffer(&self, base: Address, count: usize) -> Result<Buffer> {
        if !process::has_threads() {
            return self.buffer(base, count);
        }
        Ok(self.at(base, count)?.replica().buffer(base.start, count)?)
    }

    /// The engine's type, once it is known to be valid for `count` items at `base`.
    pub fn at(&self, base: Address, count: usize) -> Result<&Datatype> {
        self.checked(&self.raw, base, count)
    }

    #[inline(always)]
    fn checked<'a>(
        &self,
        datatype: &'a Datatype,
        base: Address,
        count: usize,
    ) -> Result<&'a Datatype> {
        let Address { start, name } = base;
        if !self.is_committed() {
            fail!(ERR_TYPE, "the type of {name} is not committed; call MPI_Type_commit first");
        }
        let first = base.value().wrapping_add_signed(datatype.true_lower_bound());
        if datatype.packed_size(count)? > 0 && !is_memory(first) {
            match base.is(ABI.IN_PLACE) {
                true => fail!(ERR_BUFFER, "{name} cannot be MPI_IN_PLACE here"),
                false => fail!(ERR_BUFFER, "{name} is {start:p}, where {count} items cannot be"),
            }
        }
        Ok(datatype)
    }
}

/// Null and the constants that stand for buffers are all near zero, where nothing is mapped.
#[inline(always)]
fn is_memory(address: usize) -> bool {
    address.wrapping_add(16) >= 4096
}

impl HasMetadata for Type {
    const KIND: Kind = Kind::Datatype;
    const NULL_NAME: &str = "MPI_DATATYPE_NULL";

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn default_name(&self) -> &str {
        self.default_name
    }
}
