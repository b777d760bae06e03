//! Sends and receives.

use twill::{
    Buffer,
    raw::{Mode, Outcome},
};

use crate::{
    argument::{Address, AnyTag, Destination, HandleCell, Source, StatusOut},
    fault::Result,
    objects::{Communicator, Pending, Type},
};

pub fn send(
    mode: Mode,
    data: Address,
    count: usize,
    of: &Type,
    to: Destination,
    tag: i32,
    comm: &Communicator,
) -> Result {
    Ok(comm.raw()?.send(of.buffer(data, count)?, to.0, tag, mode)?)
}

pub fn recv(
    room: Address,
    count: usize,
    of: &Type,
    from: Source,
    tag: AnyTag,
    comm: &Communicator,
    status: StatusOut,
) -> Result {
    status.report(&comm.raw()?.recv(of.buffer(room, count)?, from.0, tag.0))
}

pub fn isend(
    mode: Mode,
    data: Address,
    count: usize,
    of: &Type,
    to: Destination,
    tag: i32,
    comm: &Communicator,
    request: HandleCell,
) -> Result {
    let started = comm.raw()?.isend(of.buffer(data, count)?, to.0, tag, mode)?;
    request.set(Pending::quiet(comm.handle, started)?)
}

pub fn irecv(
    room: Address,
    count: usize,
    of: &Type,
    from: Source,
    tag: AnyTag,
    comm: &Communicator,
    request: HandleCell,
) -> Result {
    let started = comm.raw()?.irecv(of.buffer(room, count)?, from.0, tag.0)?;
    request.set(Pending::plain(comm.handle, started)?)
}

pub fn send_init(
    mode: Mode,
    data: Address,
    count: usize,
    of: &Type,
    to: Destination,
    tag: i32,
    comm: &Communicator,
    request: HandleCell,
) -> Result {
    // SAFETY: the standard binds the buffer to the request until that is freed.
    let operation = unsafe { comm.raw()?.send_init(of.buffer(data, count)?, to.0, tag, mode) }?;
    request.set(Pending::repeated(comm.handle, operation)?)
}

pub fn recv_init(
    room: Address,
    count: usize,
    of: &Type,
    from: Source,
    tag: AnyTag,
    comm: &Communicator,
    request: HandleCell,
) -> Result {
    // SAFETY: the standard binds the buffer to the request until that is freed.
    let operation = unsafe { comm.raw()?.recv_init(of.buffer(room, count)?, from.0, tag.0) }?;
    request.set(Pending::repeated(comm.handle, operation)?)
}

/// The last argument of an exchange, which says whether it blocks.
pub trait Ending {
    /// `copy` holds the outgoing data of an exchange that replaces it.
    fn exchange(self, comm: &Communicator, outgoing: Half, incoming: Half, copy: Vec<u8>)
    -> Result;
}

/// A buffer with its rank and tag.
type Half = (Buffer, u32, i32);

impl Ending for StatusOut {
    #[inline(always)]
    fn exchange(
        self,
        comm: &Communicator,
        outgoing: Half,
        incoming: Half,
        _copy: Vec<u8>,
    ) -> Result {
        self.report(&comm.raw()?.sendrecv(outgoing, incoming))
    }
}

impl Ending for HandleCell {
    fn exchange(
        self,
        comm: &Communicator,
        outgoing: Half,
        incoming: Half,
        copy: Vec<u8>,
    ) -> Result {
        let raw = comm.raw()?.clone();
        let started = comm.raw()?.engine().spawn(async move {
            let outcome: Outcome = raw.exchange(outgoing, incoming).await;
            drop(copy);
            outcome
        });
        self.set(Pending::plain(comm.handle, started)?)
    }
}

pub fn sendrecv<E: Ending>(
    data: Address,
    send_count: usize,
    send_type: &Type,
    to: Destination,
    send_tag: i32,
    room: Address,
    count: usize,
    of: &Type,
    from: Source,
    tag: AnyTag,
    comm: &Communicator,
    ending: E,
) -> Result {
    let outgoing = (send_type.buffer(data, send_count)?, to.0, send_tag);
    ending.exchange(comm, outgoing, (of.buffer(room, count)?, from.0, tag.0), Vec::new())
}

pub fn sendrecv_replace<E: Ending>(
    room: Address,
    count: usize,
    of: &Type,
    to: Destination,
    send_tag: i32,
    from: Source,
    tag: AnyTag,
    comm: &Communicator,
    ending: E,
) -> Result {
    let buffer = of.buffer(room, count)?;
    let mut copy = vec![0; buffer.len()];
    // SAFETY: the terms of `from_c`, and the exchange keeps the copy until it ends.
    let data = unsafe {
        of.datatype.pack(room.start, count, &mut copy)?;
        Buffer::contiguous(copy.as_ptr(), copy.len())
    };
    ending.exchange(comm, (data, to.0, send_tag), (buffer, from.0, tag.0), copy)
}
