//! Twill's InfiniBand and RoCE transport.
//!
//! [`open`] opens a process's endpoint. [`select`] chooses its ports and GIDs, with reasons, and
//! [`device`] is the safe layer over libibverbs beneath both.
//!
//! First and rare messages go by datagram, in a reliable stream of Twill's own. A busy peer gets a
//! reliable connection (RC) from a bounded pool. A control thread acknowledges, retransmits and
//! connects while the program computes, so a peer that does not answer has failed or is stopped.
//! The crate's README has an index of the files.

mod budget;
mod connection;
mod control;
mod datagram;
pub mod device;
mod link;
mod options;
mod rail;
mod receive;
mod registry;
mod resources;
pub mod select;
mod sizes;
mod stream;
#[cfg(feature = "strict")]
pub mod strict;
pub mod sys;
mod thresholds;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use options::Options;
pub use sizes::{LIMIT_REMEDY, MIN_LOCKED_MEMORY};
pub use thresholds::{Costs, Thresholds};
use twill_transport::{Error, Identity, Kind, Transport};

/// Opens this node's RDMA ports for the process `identity`.
///
/// It fails with [`Error::Absent`] on a node that has no RDMA device, and with [`Error::Unusable`]
/// on one whose devices cannot be used as they are set up.
pub fn open(identity: Identity, options: &Options) -> Result<Box<dyn Transport>, Error> {
    open_with(&select::library()?, identity, options)
}

/// As [`open`], with the library given.
pub fn open_with(
    library: &device::Library,
    identity: Identity,
    options: &Options,
) -> Result<Box<dyn Transport>, Error> {
    let resources = resources::Resources::open(library, identity, options)?;
    Ok(Box::new(receive::Endpoint::new(resources, None)?))
}

/// What a process that opened the transport here would work with.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// The lengths at which the protocol changes, and the costs that were measured for them.
    pub thresholds: Thresholds,
    /// Why registrations of ordinary memory are not cached, unless they are.
    pub uncached_because: Option<String>,
    /// The most reliable queue pairs.
    pub queue_pairs: usize,
}

/// Opens the ports as [`open_with`] does, and measures.
pub fn tuning(
    library: &device::Library,
    identity: Identity,
    options: &Options,
) -> Result<Tuning, Error> {
    let resources = resources::Resources::open(library, identity, options)?;
    Ok(Tuning {
        thresholds: *resources.registrations.thresholds(),
        uncached_because: resources.registrations.watcher().err().map(str::to_owned),
        queue_pairs: resources.queue_pairs.total(),
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn unusable(reason: String) -> Error {
    Error::Unusable { kind: Kind::Verbs, reason }
}
