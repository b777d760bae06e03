//! The C library inside a Rust program, on that program's engine.

use std::{fmt, marker::PhantomData};

use twill::{ErrorClass, Threading};

use crate::{
    abi::ABI,
    calls::lifetime,
    error::Error,
    handle::Handle,
    objects::{Communicator, Handler, Object},
};

/// MPI for the C and Fortran libraries that a Rust program calls, such as PETSc or HDF5.
///
/// The program's build script calls `twill_mpi_table::export`. The program then defines every MPI function
/// itself, whichever MPI library of that ABI the others were linked to.
pub struct CLibraries<'u, T: Threading>(PhantomData<twill::Communicator<'u, T>>);

impl<'u, T: Threading> CLibraries<'u, T> {
    /// Does what `MPI_Init_thread` would, once in a process. `world` becomes `MPI_COMM_WORLD`, and its
    /// universe's thread level is the libraries'.
    pub fn start(world: &twill::Communicator<'u, T>) -> twill::Result<Self> {
        let level = if T::ALLOWS_THREADS { ABI.THREAD_MULTIPLE } else { ABI.THREAD_FUNNELED };
        // SAFETY: calling a library is unsafe, and that has the terms of a call.
        unsafe { lifetime::start_on(world.as_raw(), level) }.map_err(convert)?;
        Ok(Self(PhantomData))
    }

    /// A new `MPI_Comm` for the same communicator. Cast it with `as` to the type of the library's binding.
    pub fn handle(&self, comm: &twill::Communicator<'u, T>) -> twill::Result<usize> {
        // SAFETY: nothing else has the new handle.
        let made = unsafe {
            Communicator::insert(Some(comm.as_raw().clone()), Handler::Fatal, Handle::NONE)
        };
        Ok(made.map_err(convert)?.handle.widened())
    }

    /// The communicator of an `MPI_Comm`. It stays valid when the handle is freed.
    ///
    /// # Safety
    /// No other thread frees `handle` meanwhile.
    pub unsafe fn communicator(&self, handle: usize) -> twill::Result<twill::Communicator<'u, T>> {
        // SAFETY: the caller's promise.
        let found = unsafe { Communicator::get(Handle(handle as u32), "handle") };
        let raw = found.and_then(|it| it.raw().cloned()).map_err(convert)?;
        // SAFETY: every handle is of the one engine, which is that of `start`.
        Ok(unsafe { twill::Communicator::from_raw(raw) })
    }

    /// As `MPI_Comm_free`.
    ///
    /// # Safety
    /// No library still uses `handle`.
    pub unsafe fn free(&self, handle: usize) -> twill::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { Communicator::free(Handle(handle as u32), "handle") }.map_err(convert)
    }

    /// Does what `MPI_Finalize` would for the libraries, whose callbacks run. The universe goes on.
    ///
    /// # Safety
    /// No library is in a call of MPI, or has a request that is still active.
    pub unsafe fn finish(self) -> twill::Result<()> {
        // SAFETY: the caller's promise.
        lifetime::started().map_or(Ok(()), |_| unsafe { lifetime::finalize() }).map_err(convert)
    }
}

impl<T: Threading> fmt::Debug for CLibraries<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CLibraries")
    }
}

fn convert(error: Error) -> twill::Error {
    let classes = [(ABI.ERR_COMM, ErrorClass::Comm), (ABI.ERR_NO_MEM, ErrorClass::NoMem)];
    let class = classes.into_iter().find(|it| it.0 == error.0.code);
    twill::Error::new(class.map_or(ErrorClass::Other, |it| it.1), error.0.message)
}
