//! Fast paths of sends, receives and one-sided accesses, for a predefined type and valid handles.
//!
//! Each takes C's arguments as they come, under the terms of `FromC::from_c`. Its `None` means that
//! nothing was done, and the call is then made in full. So none builds an error for an argument.

use std::ffi::c_void;

use twill::{Buffer, op::Predefined, raw::Comm};

use crate::{
    argument::{Address, AnyTag, CHandle, CStatus, FromC, HandleCell, Source, StatusOut},
    error::Result,
    handle::Handle,
    objects::{Communicator, MpiRequest, Object, Operation, Type, Win},
};

#[inline(always)]
unsafe fn plain_buffer(start: *mut c_void, count: i64, datatype: Handle) -> Option<Buffer> {
    let (start, count) = (Address { start: start.cast(), name: "" }, count.try_into().ok()?);
    Type::cached(datatype)?.plain_buffer(start, count)
}

#[inline(always)]
unsafe fn operands(
    start: *mut c_void,
    count: i64,
    datatype: Handle,
    comm: Handle,
) -> Option<(Buffer, &'static Comm)> {
    Some((plain_buffer(start, count, datatype)?, Communicator::find(comm)?.if_created()?))
}

#[inline(always)]
pub unsafe fn send(
    sendbuf: *mut c_void,
    count: impl Into<i64>,
    datatype: Handle,
    to: i32,
    tag: i32,
    comm: Handle,
) -> Option<Result> {
    let (sendbuf, raw) = operands(sendbuf, count.into(), datatype, comm)?;
    // A negative rank becomes one that no communicator has.
    Some(raw.finish_send(raw.try_isend(sendbuf, to as u32, tag)?).map_err(Into::into))
}

#[inline(always)]
pub unsafe fn isend(
    sendbuf: *mut c_void,
    count: impl Into<i64>,
    datatype: Handle,
    to: i32,
    tag: i32,
    comm: Handle,
    request: *mut CHandle,
) -> Option<Result> {
    let (sendbuf, raw) = operands(sendbuf, count.into(), datatype, comm)?;
    // SAFETY: the caller's terms.
    let request = unsafe { HandleCell::unless_null(request) }?;
    let started = raw.try_isend(sendbuf, to as u32, tag)?;
    Some(MpiRequest::without_status(comm, started).and_then(|handle| request.set(handle)))
}

#[inline(always)]
pub unsafe fn recv(
    recvbuf: *mut c_void,
    count: impl Into<i64>,
    datatype: Handle,
    from: i32,
    tag: i32,
    comm: Handle,
    status: *mut CStatus,
) -> Option<Result> {
    let (recvbuf, raw) = operands(recvbuf, count.into(), datatype, comm)?;
    let (from, tag) = (Source::new(from)?, AnyTag::new(tag)?);
    // SAFETY: the caller's terms.
    Some(unsafe { StatusOut::new(status) }.report(&raw.recv(recvbuf, from.0, tag.0)))
}

#[inline(always)]
pub unsafe fn irecv(
    recvbuf: *mut c_void,
    count: impl Into<i64>,
    datatype: Handle,
    from: i32,
    tag: i32,
    comm: Handle,
    request: *mut CHandle,
) -> Option<Result> {
    let (recvbuf, raw) = operands(recvbuf, count.into(), datatype, comm)?;
    let (from, tag) = (Source::new(from)?, AnyTag::new(tag)?);
    // SAFETY: the caller's terms.
    let request = unsafe { HandleCell::unless_null(request) }?;
    let handle = MpiRequest::try_start(
        comm,
        #[inline(always)]
        |place| raw.try_irecv(recvbuf, from.0, tag.0, place),
    )?;
    Some(request.set(handle))
}

/// Defines a put or get between plain arrays, of which the target is mapped here.
macro_rules! access {
    ($($name:ident |$origin:ident, $target:ident| $from:ident -> $to:ident;)*) => {$(
        #[inline(always)]
        pub unsafe fn $name<C: Into<i64>>(
            start: *mut c_void, count: C, datatype: Handle,
            rank: i32, displacement: i64, target_count: C, target_datatype: Handle, win: Handle,
        ) -> Option<Result> {
            let count = count.into();
            (count > 0 && count == target_count.into() && datatype == target_datatype).then_some(())?;
            let len = plain_buffer(start, count, datatype)?.len();
            let window = &Win::find(win)?.raw;
            let $target = window.mapped_target(rank as u32, displacement.try_into().ok()?, len)?;
            let $origin = start.cast::<u8>();
            // SAFETY: the caller's terms hold for one side, and the other is in the window.
            unsafe { $from.copy_to($to, len) };
            Some(Ok(()))
        }
    )*};
}

access! {
    put |origin, target| origin -> target;
    get |origin, target| target -> origin;
}

#[inline(always)]
pub unsafe fn fetch_and_op(
    origin: *mut c_void,
    result: *mut c_void,
    datatype: Handle,
    rank: i32,
    displacement: i64,
    op: Handle,
    win: Handle,
) -> Option<Result> {
    let (data, old) = (plain_buffer(origin, 1, datatype)?, plain_buffer(result, 1, datatype)?);
    let Ok(Operation::Predefined(op)) = Operation::from_c(op, "op") else { return None };
    (op != Predefined::NoOp && origin.addr().abs_diff(result.addr()) >= data.len()).then_some(())?;
    let (reduction, window) =
        (op.on_primitives(&Type::cached(datatype)?.raw)?, &Win::find(win)?.raw);
    window
        .try_fetch_and_op(&reduction, &data, &old, rank as u32, displacement.try_into().ok()?)
        .map(Ok)
}

#[inline(always)]
pub unsafe fn win_flush(rank: i32, win: Handle) -> Option<Result> {
    Win::find(win)?.raw.try_flush(rank as u32).then_some(Ok(()))
}

pub use win_flush as win_flush_local;
