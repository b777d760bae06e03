//! Making communicators.

use twill::{
    Info,
    raw::{Bridge, Comm},
};

use super::groups::rank_of;
use crate::{
    abi::ABI,
    argument::HandleCell,
    fault::{Result, fail},
    handle::{Handle, Kind},
    lock,
    objects::{Communicator, Handler, HasAttributes, Members, Object, Pending},
    process,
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
    comm.create(new, |raw| raw.split(colour.try_into().ok(), key))
}

pub fn comm_split_type(
    comm: &Communicator,
    kind: i32,
    key: i32,
    info: Info,
    new: HandleCell,
) -> Result {
    let raw = comm.raw()?;
    let guided = [ABI.COMM_TYPE_HW_GUIDED, ABI.COMM_TYPE_RESOURCE_GUIDED].contains(&kind);
    if let Some(name) = info.get("mpi_pset_name").filter(|_| kind == ABI.COMM_TYPE_RESOURCE_GUIDED)
    {
        // Every process set has this process, so its first member stands for it.
        let first = raw.engine().process_set(name).ok().and_then(|set| set.address(0));
        return comm.create(new, |raw| raw.split(first.map(|first| first.rank), key));
    }
    let by_node = match kind {
        _ if kind == ABI.COMM_TYPE_SHARED => true,
        _ if kind == ABI.UNDEFINED => false,
        _ if guided => info.get("mpi_hw_resource_type") == Some("mpi_shared_memory"),
        // It must give less than the whole.
        _ if kind == ABI.COMM_TYPE_HW_UNGUIDED => {
            raw.layout().is_some_and(|layout| layout.nodes() > 1)
        }
        _ => fail!(ERR_ARG, "split_type is {kind}, which is no MPI_COMM_TYPE_ constant"),
    };
    comm.create(new, |raw| raw.split_by_node(by_node.then_some(key)))
}

pub fn comm_create(comm: &Communicator, group: &Members, new: HandleCell) -> Result {
    comm.create(new, |raw| raw.create(&group.raw))
}

pub fn comm_create_group(
    comm: &Communicator,
    group: &Members,
    tag: i32,
    new: HandleCell,
) -> Result {
    comm.create(new, |raw| raw.create_group(&group.raw, tag))
}

/// A creation with no parent, whose errors go to the handler that the new communicator would get.
fn from_nothing(
    info: Info,
    handler: Handler,
    new: HandleCell,
    make: impl FnOnce() -> Result<(Option<Comm>, Handle)>,
) -> Result {
    let handler = handler.suiting(Kind::Comm)?;
    let (raw, session) = make().map_err(|fault| fault.to(handler.clone(), Communicator::null()))?;
    let Some(raw) = raw else { return new.set(Communicator::null()) };
    let comm = Communicator::reserve(handler, session)?;
    *lock(&comm.hints) = info;
    new.set(comm.fill(raw))
}

pub fn comm_create_from_group(
    group: Handle,
    tag: String,
    info: Info,
    handler: Handler,
    new: HandleCell,
) -> Result {
    from_nothing(info, handler, new, || {
        let (engine, group) = (&process::running()?.engine, Members::get(group, "group")?);
        Ok((engine.block_on(Comm::from_group(engine, &group.raw, &tag))?, group.session))
    })
}

pub fn intercomm_create_from_groups(
    group: Handle,
    leader: i32,
    remote: Handle,
    remote_leader: i32,
    tag: String,
    info: Info,
    handler: Handler,
    new: HandleCell,
) -> Result {
    from_nothing(info, handler, new, || {
        let (engine, group) = (&process::running()?.engine, Members::get(group, "local_group")?);
        let remote = &Members::get(remote, "remote_group")?.raw;
        // A leader of an empty group may be anything, and a negative one is out of every range.
        let (local, remote) = ((&group.raw, leader as u32), (remote, remote_leader as u32));
        Ok((engine.block_on(Comm::from_groups(engine, local, remote, &tag))?, group.session))
    })
}

pub fn intercomm_create(
    comm: &Communicator,
    leader: i32,
    peer: Handle,
    remote_leader: i32,
    tag: i32,
    new: HandleCell,
) -> Result {
    let leader = rank_of(leader)?;
    let bridge = || {
        let comm = Communicator::get(peer, "peer_comm")?.raw()?;
        Ok(Bridge { comm, remote_leader: rank_of(remote_leader)?, tag })
    };
    comm.create_from_root(leader, new, bridge, |raw, bridge| raw.create_inter(leader, bridge))
}

pub fn intercomm_merge(comm: &Communicator, high: bool, new: HandleCell) -> Result {
    comm.create(new, |raw| raw.merge(high))
}
