//! C callbacks that call Fortran's, which take everything by reference and return through `ierror`.
//! Reductions and error handlers need none, since C passes pointers to those too.

use std::{ffi::c_void, mem::transmute, ptr::null_mut};

use super::sentinel;
use crate::{abi::ABI, handle::Handle};

type Pointer = *mut c_void;

/// The procedures of a generalized request.
struct Generalized {
    query: unsafe extern "C" fn(state: Pointer, status: Pointer, ierror: &mut i32),
    free: unsafe extern "C" fn(state: Pointer, ierror: &mut i32),
    cancel: unsafe extern "C" fn(state: Pointer, complete: &mut i32, ierror: &mut i32),
    /// The program's own variable: programs expect to see what a callback stores there.
    state: Pointer,
}

/// Calls a procedure, and returns its `ierror`. Some leave that unset when they succeed.
fn code_of(call: impl FnOnce(&mut i32)) -> i32 {
    let mut ierror = ABI.SUCCESS;
    call(&mut ierror);
    ierror
}

unsafe extern "C" fn query(it: &Generalized, status: Pointer) -> i32 {
    code_of(|ierror| (it.query)(it.state, status, ierror))
}

unsafe extern "C" fn free(it: Box<Generalized>) -> i32 {
    code_of(|ierror| (it.free)(it.state, ierror))
}

unsafe extern "C" fn cancel(it: &Generalized, mut complete: i32) -> i32 {
    code_of(|ierror| (it.cancel)(it.state, &mut complete, ierror))
}

/// A C function that takes three callbacks, their state, and one more pointer before or after them.
type Registration = unsafe extern "C-unwind" fn(Pointer, Pointer, Pointer, Pointer, Pointer) -> i32;

#[allow(clippy::missing_transmute_annotations, reason = "the fields have the types")]
pub unsafe fn grequest_start(
    start: Registration,
    query_fn: Pointer,
    free_fn: Pointer,
    cancel_fn: Pointer,
    state: Pointer,
    request: Pointer,
) -> i32 {
    let it = Box::into_raw(Box::new(Generalized {
        query: transmute(query_fn),
        free: transmute(free_fn),
        cancel: transmute(cancel_fn),
        state,
    }));
    let code = start(query as Pointer, free as Pointer, cancel as Pointer, it.cast(), request);
    if code != ABI.SUCCESS {
        drop(Box::from_raw(it));
    }
    code
}

type Conversion =
    unsafe extern "C" fn(Pointer, &mut Handle, &mut i64, Pointer, &mut i64, &mut i64, &mut i32);

/// The procedures of a data representation.
struct Representation {
    /// For reading, and for writing.
    conversions: [Conversion; 2],
    extent: unsafe extern "C" fn(&mut Handle, extent: Pointer, state: &mut i64, ierror: &mut i32),
    state: i64,
}

/// A default integer is the low half of `count`, in C's register as in Fortran's variable.
unsafe extern "C" fn convert<const WHICH: usize>(
    user: Pointer,
    mut datatype: Handle,
    mut count: i64,
    file: Pointer,
    mut position: i64,
    it: &Representation,
) -> i32 {
    let (convert, mut state) = (it.conversions[WHICH], it.state);
    code_of(|ierror| {
        convert(user, &mut datatype, &mut count, file, &mut position, &mut state, ierror)
    })
}

unsafe extern "C" fn extent(mut datatype: Handle, extent: Pointer, it: &Representation) -> i32 {
    code_of(|ierror| (it.extent)(&mut datatype, extent, &mut { it.state }, ierror))
}

#[allow(clippy::missing_transmute_annotations, reason = "the fields have the types")]
pub unsafe fn register_datarep(
    register: Registration,
    name: Pointer,
    read_fn: Pointer,
    write_fn: Pointer,
    extent_fn: Pointer,
    state: Pointer,
) -> i32 {
    // A representation is never removed.
    let it = Box::into_raw(Box::new(Representation {
        conversions: [transmute(read_fn), transmute(write_fn)],
        extent: transmute(extent_fn),
        state: state.cast::<i64>().read_unaligned(),
    }));
    let in_c = |given, ours| if sentinel::is_no_conversion(given) { null_mut() } else { ours };
    let (read, write) =
        (in_c(read_fn, convert::<0> as Pointer), in_c(write_fn, convert::<1> as Pointer));
    register(name, read, write, extent as Pointer, it.cast())
}
