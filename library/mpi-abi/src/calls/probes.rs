//! Probes, and receiving what a matched probe took (MPI 4.1 section 3.8).

use twill::{
    datatype::Datatype,
    raw::{Message, NO_PROCESS, Request, Status},
};

use crate::{
    argument::{Address, AnyTag, DeferredCount, DeferredType, HandleCell, Out, Source, StatusOut},
    error::Result,
    handle::Handle,
    objects::{Communicator, MpiMessage, MpiRequest},
    process,
};

pub fn probe(from: Source, tag: AnyTag, comm: &Communicator, status: StatusOut) -> Result {
    let raw = comm.raw()?;
    status.set(&raw.engine().block_on_probe(raw.probe(from.0, tag.0))?);
    Ok(())
}

#[inline(always)]
pub fn iprobe(
    from: Source,
    tag: AnyTag,
    comm: &Communicator,
    flag: Out,
    status: StatusOut,
) -> Result {
    flag.set(comm.raw()?.iprobe(from.0, tag.0)?.inspect(|found| status.set(found)).is_some())
}

fn export(found: Message, comm: &Communicator, message: HandleCell, status: StatusOut) -> Result {
    status.set(&found.status());
    message.set(MpiMessage::create(comm.handle, found)?)
}

pub fn mprobe(
    from: Source,
    tag: AnyTag,
    comm: &Communicator,
    message: HandleCell,
    status: StatusOut,
) -> Result {
    let raw = comm.raw()?;
    export(raw.engine().block_on_probe(raw.mprobe(from.0, tag.0))?, comm, message, status)
}

pub fn improbe(
    from: Source,
    tag: AnyTag,
    comm: &Communicator,
    flag: Out,
    message: HandleCell,
    status: StatusOut,
) -> Result {
    let found = comm.raw()?.improbe(from.0, tag.0)?;
    flag.set(found.is_some())?;
    found.map_or(Ok(()), |found| export(found, comm, message, status))
}

unsafe fn start(
    recvbuf: Address,
    count: DeferredCount,
    datatype: DeferredType,
    message: HandleCell,
) -> Result<(Handle, Request, Datatype)> {
    let checked = count.check().and_then(|count| {
        Ok((datatype.buffer(recvbuf, count)?, datatype.resolve(count)?.raw.clone()))
    });
    let (buffer, datatype) =
        checked.map_err(|error| error.on(MpiMessage::owner_of(message.get())))?;
    Ok(match MpiMessage::take(message)? {
        Some(MpiMessage { owner, message }) => (owner, message.irecv(buffer), datatype),
        None => (
            Handle::NONE,
            Request::ready(Status { source: NO_PROCESS, ..Status::EMPTY }.into()),
            datatype,
        ),
    })
}

pub unsafe fn mrecv(
    recvbuf: Address,
    count: DeferredCount,
    datatype: DeferredType,
    message: HandleCell,
    status: StatusOut,
) -> Result {
    let engine = &process::running()?.engine;
    let (owner, request, datatype) = start(recvbuf, count, datatype, message)?;
    status.report_received(engine.wait(&request), &datatype).map_err(|error| error.on(owner))
}

pub unsafe fn imrecv(
    recvbuf: Address,
    count: DeferredCount,
    datatype: DeferredType,
    message: HandleCell,
    request: HandleCell,
) -> Result {
    let (owner, started, datatype) = start(recvbuf, count, datatype, message)?;
    request.set(MpiRequest::receive(owner, started, &datatype)?)
}
