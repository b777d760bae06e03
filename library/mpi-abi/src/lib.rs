//! Twill as an MPI library for C and Fortran: argument checks and conversions, on top of the engine.
//!
//! One compiled body of code serves both ABIs. Every handle fits in 32 bits, so it arrives in the
//! same register whether C calls it a pointer or an `int`. All else that differs is data, in
//! `abi::ABI`, which the linker chooses.
//!
//! To add a function, give its row in `table/functions.txt` a target, and write that function in
//! the chapter's file under `calls`. The types of its parameters choose the checks that are made
//! before it runs: see `argument`. A new kind of handle is a file under `objects`.
//!
//! # The terms of a call
//!
//! A C library cannot check these, so an entry point assumes them. Every
//! `unsafe fn` in `argument`, `calls`, `fortran`, `mpich` and `objects` has them, beside any
//! that it states itself:
//!
//! - A pointer is null, one of MPI's constants, or valid for as many items, and for as long, as the
//!   standard says. A callback has the standard's type.
//! - No object is freed while a call that was given its handle is using it.
//! - The program keeps to its thread level.

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("the two ABIs share entry points only on 64-bit little-endian machines");

mod abi;
#[allow(unsafe_op_in_unsafe_fn, reason = "the terms of a call apply to their whole bodies")]
mod argument;
mod attribute;
mod caller;
#[allow(unsafe_op_in_unsafe_fn, reason = "the terms of a call apply to their whole bodies")]
mod calls;
mod entry;
mod error;
#[allow(unsafe_op_in_unsafe_fn, reason = "the terms of a call apply to their whole bodies")]
mod fortran;
mod handle;
mod hints;
mod host;
#[allow(unsafe_op_in_unsafe_fn, reason = "the terms of a call apply to their whole bodies")]
mod mpich;
#[allow(unsafe_op_in_unsafe_fn, reason = "the terms of a call apply to their whole bodies")]
mod objects;
mod other_library;
mod process;
mod profiling;
mod thread;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use host::CLibraries;

/// Locks `mutex`, also after a panic that was turned into an error.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
