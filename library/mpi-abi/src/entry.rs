//! The functions that C calls. Each converts its arguments, runs its target from [`calls`], and
//! hands any error or panic to an error handler.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
};

use crate::{
    calls::error_codes,
    error::{Details, Error, Result, error},
    handle::{Handle, Kind},
    objects::ErrorTarget,
};

#[allow(unsafe_op_in_unsafe_fn, reason = "each has the terms of a call")]
#[allow(
    non_snake_case,
    unused_variables,
    unused_unsafe,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod generated {
    use std::ffi::{c_char, c_void};

    use twill::raw::{Group, Mode};
    use twill_profile::Class;

    use super::{fast_path, guard, guard_inline, guard_with_handler, unsupported};
    use crate::{
        abi::ABI,
        argument::{CHandle, CStatus, Form, FromC, HandleCell, StatusOut, Width},
        calls::{self, buffered::PROCESS, completion::CompletionMode},
        handle::{Handle, Kind},
        objects::*,
        profiling::{self, Peers, Routine},
    };

    include!(concat!(env!("OUT_DIR"), "/entry.rs"));
}

#[inline(always)]
fn guard_inline<F: FnMut() -> Result + ?Sized>(name: &str, owner: Handle, call: &mut F) -> i32 {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => raise(name, owner, error),
        Err(panic) => raise(name, owner, from_panic(panic)),
    }
}

#[inline(always)]
fn fast_path(
    name: &str,
    owner: Handle,
    attempt: impl FnOnce() -> Option<Result>,
    general_path: impl FnOnce() -> i32,
) -> i32 {
    match catch_unwind(AssertUnwindSafe(attempt)) {
        Ok(Some(Ok(()))) => 0,
        // No tail call: a report finds the call's name by its frame.
        Ok(None) => std::hint::black_box(general_path()),
        Ok(Some(Err(error))) => raise(name, owner, error),
        Err(panic) => raise(name, owner, from_panic(panic)),
    }
}

/// Compiled once, for all the calls that are not latency-critical.
#[inline(never)]
pub fn guard(name: &str, owner: Handle, call: &mut dyn FnMut() -> Result) -> i32 {
    guard_inline(name, owner, call)
}

/// For a call that makes an object of `kind` from no other. All its errors go to the `handler` that
/// the object would get, unless that is itself invalid.
///
/// # Safety
/// The program does not free `handler` meanwhile.
unsafe fn guard_with_handler(
    name: &str,
    (handler, kind): (Handle, Kind),
    call: &mut dyn FnMut() -> Result,
) -> i32 {
    let mut error = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return 0,
        Ok(Err(error)) => error,
        Err(panic) => from_panic(panic),
    };
    // SAFETY: the caller's terms.
    error.0.target = unsafe { ErrorTarget::given(handler, kind) };
    raise(name, Handle::NONE, error)
}

#[inline(never)]
fn unsupported(name: &str) -> i32 {
    raise(
        name,
        Handle::NONE,
        error!(ERR_UNSUPPORTED_OPERATION, "Twill does not implement this function"),
    )
}

#[cold]
fn from_panic(panic: Box<dyn Any + Send>) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
    error!(ERR_INTERN, "{text}; this is a bug in Twill")
}

/// Runs outside `catch_unwind`, so that a handler written in C++ may throw.
#[cold]
#[inline(never)]
fn raise(name: &str, owner: Handle, error: Error) -> i32 {
    // The handler may never return.
    crate::profiling::leave();
    let Details { code, message, target } = *error.0;
    let message = format!("{name}: {message}");
    error_codes::remember(code, &message);
    target
        .or_else(|| ErrorTarget::of(owner))
        .unwrap_or_else(ErrorTarget::fallback)
        .invoke(code, &message)
}
