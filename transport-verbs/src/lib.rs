//! Twill's InfiniBand and RoCE transport.
//!
//! [`open`] gives a process its end of the fabric. [`select`] says which ports and GIDs that takes
//! and why, and [`device`] is the safe layer over libibverbs beneath both.
//!
//! Each link is a reliable connection that carries messages one way and grants of credit the
//! other. A credit stands for one buffer posted on the receiver's shared queue. Connections are
//! made, probed and closed by a thread that otherwise sleeps, so a process that computes for hours
//! still answers, and silence means death.

mod control;
pub mod device;
mod link;
mod node;
mod options;
mod rail;
mod receive;
mod registry;
pub mod select;
mod sizes;
#[cfg(feature = "strict")]
pub mod strict;
pub mod sys;
mod turn;
mod wire;

pub use options::Options;
pub use sizes::{LIMIT_REMEDY, MIN_LOCKED_MEMORY};
use twill_transport::{Error, Identity, Kind, Transport, settings::Settings};

/// Opens this node's RDMA ports for the process `identity`.
///
/// It fails with [`Error::Absent`] on a node that has no RDMA device, and with [`Error::Unusable`]
/// on one whose devices cannot be used as they are set up.
pub fn open(identity: Identity, settings: &Settings) -> Result<Box<dyn Transport>, Error> {
    open_with(&select::library()?, identity, &Options::new(settings))
}

/// As [`open`], with the library and the options given.
pub fn open_with(
    library: &device::Library,
    identity: Identity,
    options: &Options,
) -> Result<Box<dyn Transport>, Error> {
    let node = node::Node::open(library, identity, options)?;
    Ok(Box::new(receive::Endpoint::new(node)?))
}

fn unusable(reason: String) -> Error {
    Error::Unusable { kind: Kind::Verbs, reason }
}
