//! Making communicators.

use twill::Info;

use crate::{
    abi::ABI,
    argument::HandleCell,
    fault::{Result, fail},
    lock,
    objects::{Communicator, HasAttributes, Object, Pending},
};

/// Runs `finish` on a reserved communicator, and frees that if it fails.
fn or_free(new: &Communicator, finish: impl FnOnce() -> Result) -> Result {
    finish().or_else(|fault| new.free().and(Err(fault)))
}

pub fn comm_dup(comm: &Communicator, new: HandleCell) -> Result {
    comm_dup_with_info(comm, Info::new(), new)
}

pub fn comm_dup_with_info(comm: &Communicator, info: Info, new: HandleCell) -> Result {
    let raw = comm.raw()?;
    let duplicate = raw.engine().block_on(raw.dup())?;
    let copy = comm.reserve_child()?;
    copy.fill(duplicate);
    furnish(copy, comm, info, new)
}

fn furnish(copy: &Communicator, original: &Communicator, info: Info, new: HandleCell) -> Result {
    *lock(&copy.hints) = info;
    new.set(Communicator::null())?;
    or_free(copy, || original.attributes().copy_to(&original.handle, copy.attributes()))?;
    new.set(copy.handle)
}

pub fn comm_idup(comm: &Communicator, new: HandleCell, request: HandleCell) -> Result {
    comm_idup_with_info(comm, Info::new(), new, request)
}

pub fn comm_idup_with_info(
    comm: &Communicator,
    info: Info,
    new: HandleCell,
    request: HandleCell,
) -> Result {
    let (raw, copy) = (comm.raw()?.clone(), comm.reserve_child()?);
    let handle = copy.handle;
    let started = comm.raw()?.engine().spawn(async move {
        let duplicate = raw.dup().await?;
        Communicator::find(handle).map(|copy| copy.fill(duplicate));
        twill::Result::Ok(())
    });
    furnish(copy, comm, info, new)?;
    request.set(Pending::quiet(comm.handle, started)?)
}

pub fn comm_split(comm: &Communicator, colour: i32, key: i32, new: HandleCell) -> Result {
    if colour < 0 && colour != ABI.UNDEFINED {
        fail!(ERR_ARG, "color is {colour}; it must be MPI_UNDEFINED or not negative");
    }
    let raw = comm.raw()?;
    new.set(comm.child(raw.engine().block_on(raw.split(colour.try_into().ok(), key))?)?)
}
