//! The start and end of the world model (MPI 4.1 section 11.2).

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, ThreadId},
};

use twill::raw::Comm;

use super::{buffered, dynamic};
use crate::{
    abi::ABI,
    argument::{Address, Out},
    error::{Result, fail},
    handle::Handle,
    objects::{Communicator, Object},
    process,
};

/// The thread that called `MPI_Init`, and the level that it got.
static STARTED: OnceLock<(ThreadId, i32)> = OnceLock::new();
static FINALIZED: AtomicBool = AtomicBool::new(false);

/// Fails unless the call comes between `MPI_Init` and `MPI_Finalize`.
pub fn started() -> Result<(ThreadId, i32)> {
    match STARTED.get() {
        None => fail!(ERR_OTHER, "it was called before MPI_Init"),
        Some(_) if FINALIZED.load(SeqCst) => fail!(ERR_OTHER, "it was called after MPI_Finalize"),
        Some(started) => Ok(*started),
    }
}

fn check_not_started() -> Result {
    if STARTED.get().is_some() {
        fail!(ERR_OTHER, "MPI has been initialized before, and can be only once");
    }
    Ok(())
}

/// Starts on the engine of a Rust program, which keeps it.
pub unsafe fn start_on(world: &Comm, level: i32) -> Result {
    check_not_started()?;
    process::adopt(world.engine(), level)?;
    process::open(level, false)?;
    Communicator::create_predefined(world.clone())?;
    STARTED.get_or_init(|| (thread::current().id(), level));
    Ok(())
}

unsafe fn start(level: i32) -> Result {
    check_not_started()?;
    Communicator::create_predefined(Comm::world(&process::open(level, false)?.engine)?)?;
    STARTED.get_or_init(|| (thread::current().id(), level));
    match dynamic::parent() {
        // A parent or a sibling has died, and that must not end the job.
        Err(error) if process::running()?.engine.is_fault_tolerant() => process::die(
            1,
            &format!("MPI_Init: cannot connect to the parents: {}", error.0.message),
        ),
        connected => connected.map(drop),
    }
}

pub unsafe fn init(_argc: Address, _argv: Address) -> Result {
    start(ABI.THREAD_SINGLE)
}

pub unsafe fn init_thread(_argc: Address, _argv: Address, required: i32, provided: Out) -> Result {
    let level = process::level_for(required);
    start(level)?;
    provided.set(level)
}

pub unsafe fn finalize() -> Result {
    // Libraries clean up in these callbacks, so all of MPI must still work (MPI 4.1 section 11.2.4).
    for handle in [ABI.COMM_SELF, ABI.COMM_WORLD] {
        Communicator::get(handle, "comm")?.delete_attributes()?;
    }
    buffered::PROCESS.detach()?;
    // Under the check, messages that nobody receives stay where they can be named.
    let world = Communicator::get(ABI.COMM_WORLD, "comm")?.raw()?;
    let _world = process::checks().then(|| world.clone());
    Communicator::free_predefined()?;
    FINALIZED.store(true, SeqCst);
    process::close()
}

pub fn initialized(flag: Out) -> Result {
    flag.set(STARTED.get().is_some())
}

pub fn finalized(flag: Out) -> Result {
    flag.set(FINALIZED.load(SeqCst))
}

pub fn query_thread(provided: Out) -> Result {
    provided.set(started()?.1)
}

pub fn is_thread_main(flag: Out) -> Result {
    flag.set(started()?.0 == thread::current().id())
}

pub fn abort(comm: Handle, code: i32) -> Result {
    if comm == ABI.COMM_SELF && process::running().is_ok_and(|it| it.engine.is_fault_tolerant()) {
        process::die(code, &format!("MPI_Abort was called on MPI_COMM_SELF with code {code}"))
    }
    process::abort(code, &format!("MPI_Abort was called with code {code}"))
}
