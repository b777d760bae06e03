//! Buffered sends and their buffers.

use twill::{
    Buffer,
    raw::{Comm, NO_PROCESS, Request},
};

use crate::{
    argument::{Address, Destination, HandleCell, Out},
    fault::{Result, fail},
    handle::Handle,
    objects::{Attachment, Communicator, Object, Pending, Session, Type},
    process,
};

/// The buffer of `MPI_Buffer_attach`.
pub static PROCESS: Attachment = Attachment::new();

/// Sends through the communicator's buffer, or else its session's, or else the process's.
fn send(comm: Handle, raw: &Comm, buffer: Buffer, to: u32, tag: i32) -> Result<Request> {
    let comm = Communicator::find(comm);
    let session = comm.and_then(|comm| Session::find(comm.session));
    let places =
        [comm.map(|comm| &comm.buffer), session.map(|session| &session.buffer), Some(&PROCESS)];
    match places.into_iter().flatten().find_map(Attachment::allowance) {
        Some(allowance) => raw.bsend(&allowance, buffer, to, tag)?,
        None if to == NO_PROCESS => {}
        None => fail!(ERR_BUFFER, "no buffer is attached; call MPI_Buffer_attach first"),
    }
    Ok(Request::succeeded())
}

pub fn bsend(
    data: Address,
    count: usize,
    of: &Type,
    to: Destination,
    tag: i32,
    comm: &Communicator,
) -> Result {
    send(comm.handle, comm.raw()?, of.buffer(data, count)?, to.0, tag).map(drop)
}

pub fn ibsend(
    data: Address,
    count: usize,
    of: &Type,
    to: Destination,
    tag: i32,
    comm: &Communicator,
    request: HandleCell,
) -> Result {
    bsend(data, count, of, to, tag, comm)?;
    request.set(Pending::quiet(comm.handle, Request::succeeded())?)
}

pub fn bsend_init(
    data: Address,
    count: usize,
    of: &Type,
    to: Destination,
    tag: i32,
    comm: &Communicator,
    request: HandleCell,
) -> Result {
    let (handle, raw, buffer) = (comm.handle, comm.raw()?.clone(), of.buffer(data, count)?);
    request.set(Pending::persistent(handle, move || send(handle, &raw, buffer.clone(), to.0, tag))?)
}

/// Something with a place for a buffer.
pub trait HasBuffer: Object {
    fn buffer(&self) -> &Attachment;
}

impl HasBuffer for Communicator {
    fn buffer(&self) -> &Attachment {
        &self.buffer
    }
}

impl HasBuffer for Session {
    fn buffer(&self) -> &Attachment {
        &self.buffer
    }
}

pub fn attach(place: &Attachment, buffer: Address, size: i64) -> Result {
    place.attach(buffer, size)
}

pub fn detach(place: &Attachment, address: Address, size: Out) -> Result {
    address.required()?;
    let attached = place.detach()?;
    address.set_pointer(attached.as_ref().map_or(0, |attached| attached.address))?;
    size.set_or_undefined(Some(attached.map_or(0, |attached| attached.size)))
}

fn start_flush(place: &Attachment) -> Result<Request> {
    let Some(allowance) = place.allowance() else { return Ok(Request::succeeded()) };
    Ok(process::running()?.engine.spawn(async move {
        allowance.flush().await;
        twill::Result::Ok(())
    }))
}

pub fn flush(place: &Attachment) -> Result {
    process::running()?.engine.wait(&start_flush(place)?);
    Ok(())
}

pub fn iflush(place: &Attachment, request: HandleCell) -> Result {
    request.set(Pending::quiet(Handle::NONE, start_flush(place)?)?)
}

pub fn attach_to<T: HasBuffer>(owner: &T, buffer: Address, size: i64) -> Result {
    attach(owner.buffer(), buffer, size)
}

pub fn detach_from<T: HasBuffer>(owner: &T, address: Address, size: Out) -> Result {
    detach(owner.buffer(), address, size)
}

pub fn flush_of<T: HasBuffer>(owner: &T) -> Result {
    flush(owner.buffer())
}

pub fn iflush_of<T: HasBuffer>(owner: &T, request: HandleCell) -> Result {
    iflush(owner.buffer(), request)
}
