//! Communicators.

use std::{
    ptr,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicI32, AtomicPtr, AtomicU32, Ordering::*},
    },
};

use twill::{
    Info,
    raw::{Attributes, Comm, MAX_TAG, Metadata},
};

use super::{Attachment, Handler, HasHandler, HasMetadata, Object, bad_handle};
use crate::{
    abi::ABI,
    argument::HandleCell,
    calls::{dynamic, error_codes, lifetime},
    error::{Error, Result, error, fail},
    handle::{Handle, Kind, Table},
    hints, lock, process,
};

static COMMUNICATORS: Table<Communicator> = Table::new();
static WORLD: Predefined = Predefined::new();
static SELF: Predefined = Predefined::new();

/// Where in the table a predefined communicator is, between `MPI_Init` and `MPI_Finalize`.
struct Predefined {
    object: AtomicPtr<Communicator>,
    slot: AtomicU32,
}

impl Predefined {
    const fn new() -> Self {
        Self { object: AtomicPtr::new(ptr::null_mut()), slot: AtomicU32::new(Handle::NONE.0) }
    }

    /// # Safety
    /// As for [`Object::find`].
    #[inline(always)]
    unsafe fn get(&self) -> Option<&'static Communicator> {
        // SAFETY: it is null before its object leaves the table. Pairs with the release in `set`.
        unsafe { self.object.load(Acquire).as_ref() }
    }

    unsafe fn set(&self, handle: Handle, raw: Comm) -> Result {
        let make = |_| Communicator::new(handle, Some(raw), Handler::Fatal, Handle::NONE);
        let slot = COMMUNICATORS.insert(Kind::Comm, make)?;
        let object = Communicator::get(slot, "comm")?;
        self.slot.store(slot.0, Relaxed);
        self.object.store(ptr::from_ref(object).cast_mut(), Release);
        Ok(())
    }

    unsafe fn clear(&self) -> Result {
        self.get().map(|object| object.buffer.detach()).transpose()?;
        self.object.store(ptr::null_mut(), Release);
        COMMUNICATORS.remove(Handle(self.slot.load(Relaxed)));
        Ok(())
    }
}

/// An `MPI_Comm`.
pub struct Communicator {
    pub handle: Handle,
    /// The session that it comes from, if any.
    pub session: Handle,
    /// Empty until a nonblocking creation is complete.
    raw: OnceLock<Comm>,
    /// For a nonblocking creation, the metadata that `raw` will share. `MPI_Comm_idup` copies
    /// attributes before that exists.
    reserved_metadata: Option<Arc<Metadata>>,
    pub buffer: Attachment,
    handler: Mutex<Handler>,
}

impl Object for Communicator {
    const NOUN: &str = "communicator";

    fn null() -> Handle {
        ABI.COMM_NULL
    }

    fn class() -> i32 {
        ABI.ERR_COMM
    }

    #[inline(always)]
    unsafe fn find(handle: Handle) -> Option<&'static Self> {
        match handle {
            _ if handle == ABI.COMM_WORLD => WORLD.get(),
            _ if handle == ABI.COMM_SELF => SELF.get(),
            _ => COMMUNICATORS.get(handle),
        }
    }

    #[cold]
    #[inline(never)]
    fn missing(handle: Handle, name: &str) -> Error {
        match lifetime::started() {
            Err(error) if [ABI.COMM_WORLD, ABI.COMM_SELF].contains(&handle) => error,
            _ => bad_handle(
                Self::class(),
                Self::NOUN,
                name,
                (handle != Self::null()).then_some(handle),
            ),
        }
    }
}

impl Communicator {
    fn new(handle: Handle, raw: Option<Comm>, handler: Handler, session: Handle) -> Self {
        Self {
            handle,
            session,
            reserved_metadata: raw.is_none().then(Arc::default),
            raw: raw.map_or_else(OnceLock::new, OnceLock::from),
            buffer: Attachment::new(),
            handler: Mutex::new(handler),
        }
    }

    pub unsafe fn create_predefined(world: Comm) -> Result {
        SELF.set(ABI.COMM_SELF, Comm::alone(world.engine()))?;
        WORLD.set(ABI.COMM_WORLD, world)
    }

    pub unsafe fn free_predefined() -> Result {
        SELF.clear().and(WORLD.clear())
    }

    /// Gives `raw` a handle. With `None` it reserves one, which is unusable until it is
    /// [filled](Self::fill).
    pub unsafe fn insert(
        raw: Option<Comm>,
        handler: Handler,
        session: Handle,
    ) -> Result<&'static Self> {
        let make = |handle| Self::new(handle, raw, handler, session);
        Self::get(COMMUNICATORS.insert(Kind::Comm, make)?, "newcomm")
    }

    /// The same, for a communicator that is created from this one.
    pub unsafe fn insert_child(&self, raw: Option<Comm>) -> Result<&'static Self> {
        let handler = lock(&self.handler).clone();
        Self::insert(raw, handler, self.session)
    }

    /// Inspects the communicator of a handle that Twill has kept, as [`Table::visit`] does.
    pub fn visit<R>(handle: Handle, inspect: impl FnOnce(&Self) -> R) -> Option<R> {
        let slot = match handle {
            _ if handle == ABI.COMM_WORLD => Handle(WORLD.slot.load(Relaxed)),
            _ if handle == ABI.COMM_SELF => Handle(SELF.slot.load(Relaxed)),
            _ => handle,
        };
        // Another communicator may have come to the slot of a predefined one.
        COMMUNICATORS.visit(slot, |comm| (comm.handle == handle).then(|| inspect(comm)))?
    }

    /// Completes the nonblocking creation that reserved this handle.
    pub fn fill(&self, raw: Comm) {
        let raw = raw.with_metadata(self.reserved_metadata.clone());
        self.raw.get_or_init(|| raw);
    }

    /// Its attributes, unless it has never had metadata.
    #[inline]
    pub fn existing_attributes(&self) -> Option<&Attributes> {
        let of_raw = || self.if_created()?.existing_metadata();
        self.reserved_metadata.as_deref().or_else(of_raw).map(|it| &it.attributes)
    }

    pub fn delete_attributes(&self) -> Result {
        Ok(self.existing_attributes().map_or(Ok(()), |it| it.clear(self.handle.widened()))?)
    }

    /// Sets those of the hints in `info` that a communicator takes.
    pub fn set_hints(&self, info: &Info) -> Result {
        if info.iter_bytes().len() > 0 {
            let mut accepted = hints::accepted(hints::COMMUNICATOR, info)?;
            if self.raw().is_ok_and(Comm::is_sharded) {
                accepted.set(hints::NO_ANY_TAG, "true")?;
            }
            self.metadata().update_hints(&accepted);
        }
        Ok(())
    }

    /// Runs a creation on this communicator. `new` is null for a process left out, or on failure.
    pub unsafe fn create<'a, F, C>(
        &'a self,
        new: HandleCell,
        make: impl FnOnce(&'a Comm) -> F,
    ) -> Result
    where
        F: Future<Output = twill::Result<C>>,
        C: Into<Option<Comm>>,
    {
        let raw = self.raw()?;
        new.set(Self::null())?;
        match raw.engine().block_on(make(raw))?.into() {
            Some(made) => new.set(self.insert_child(Some(made))?.handle),
            None => Ok(()),
        }
    }

    /// The `lists` for a collective. With no memory for them, the other members must not wait.
    pub fn or_halt<T>(&self, lists: Result<T>) -> Result<T> {
        if let (Err(error), Ok(raw)) = (&lists, self.raw())
            && error.0.code == ABI.ERR_NO_MEM
        {
            raw.halt_collectives(&twill::Error::new(twill::ErrorClass::NoMem, &error.0.message));
        }
        lists
    }

    /// The same, with `arguments` that only `root` has. If they are bad it goes on without them,
    /// so that the creation fails at every member and none is left waiting.
    pub unsafe fn create_from_root<'a, T, F: Future<Output = twill::Result<Comm>>>(
        &'a self,
        root: u32,
        new: HandleCell,
        arguments: impl FnOnce() -> Result<T>,
        make: impl FnOnce(&'a Comm, Option<T>) -> F,
    ) -> Result {
        match (self.raw()?.rank() == root).then(arguments).transpose() {
            Ok(arguments) => self.create(new, |raw| make(raw, arguments)),
            Err(error) => {
                let _ = self.create(new, |raw| make(raw, None));
                Err(error)
            }
        }
    }

    /// The engine's communicator.
    #[inline(always)]
    pub fn raw(&self) -> Result<&Comm> {
        #[cold]
        #[inline(never)]
        fn unfinished() -> Error {
            error!(ERR_COMM, "the communicator is still being made; wait for its request")
        }
        self.if_created().ok_or_else(unfinished)
    }

    #[inline(always)]
    pub fn if_created(&self) -> Option<&Comm> {
        self.raw.get()
    }

    /// Deletes the attributes and frees the handle. Operations in flight run on.
    pub unsafe fn free(handle: Handle, name: &'static str) -> Result {
        let comm = Self::get(handle, name)?;
        if [ABI.COMM_WORLD, ABI.COMM_SELF].contains(&handle) {
            fail!(ERR_COMM, "{} is predefined, and cannot be freed", comm.default_name());
        }
        comm.delete_attributes()?;
        comm.buffer.detach()?;
        dynamic::forget_if_parent(handle);
        COMMUNICATORS.remove(handle);
        Ok(())
    }
}

impl HasHandler for Communicator {
    const KIND: Kind = Kind::Comm;

    fn handler(&self) -> &Mutex<Handler> {
        &self.handler
    }
}

impl HasMetadata for Communicator {
    const KIND: Kind = Kind::Comm;
    const NULL_NAME: &str = "MPI_COMM_NULL";

    fn metadata(&self) -> &Metadata {
        let of_raw =
            || self.if_created().expect("only a reserved communicator is empty").metadata();
        self.reserved_metadata.as_deref().unwrap_or_else(of_raw)
    }

    fn default_name(&self) -> &str {
        match self.handle {
            handle if handle == ABI.COMM_WORLD => "MPI_COMM_WORLD",
            handle if handle == ABI.COMM_SELF => "MPI_COMM_SELF",
            handle if dynamic::is_parent(handle) => "MPI_COMM_PARENT",
            _ => "",
        }
    }

    fn set_name(&self, name: &[u8]) {
        match self.if_created() {
            Some(raw) => raw.set_name(name),
            None => self.metadata().set_name(name),
        }
    }

    /// The program gets the address of an `int`.
    fn predefined(&self, keyval: i32) -> Option<Option<usize>> {
        static CELLS: [AtomicI32; 7] = [const { AtomicI32::new(0) }; 7];
        let job = process::running().ok()?.engine.job();
        let values = [
            (ABI.TAG_UB, Some(MAX_TAG)),
            (ABI.HOST, Some(ABI.PROC_NULL)),
            (ABI.IO, Some(ABI.ANY_SOURCE)),
            (ABI.WTIME_IS_GLOBAL, Some(0)),
            (ABI.APPNUM, Some(job.program as i32)),
            (ABI.UNIVERSE_SIZE, job.universe_size.map(|size| size as i32)),
            (ABI.LASTUSEDCODE, Some(error_codes::last_class())),
        ];
        let ((_, value), cell) =
            values.into_iter().zip(&CELLS).find(|((key, _), _)| *key == keyval)?;
        Some(value.map(|value| {
            cell.store(value, Relaxed);
            cell.as_ptr().expose_provenance()
        }))
    }
}
