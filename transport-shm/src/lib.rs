//! Twill's transport between the processes of one node.
//!
//! A link is a ring in a sealed memfd, which its sender makes and hands over on a Unix socket. The
//! socket then wakes a sleeping end and reports a dead one. Large transfers go by cross-memory
//! attach or through a mapping of the peer's heap, with both processes copying. There are no
//! threads and no files.
//!
//! The crate's `README.md` describes the design and its limits.

mod attach;
mod bell;
mod claim;
mod commons;
mod connection;
mod consumer;
mod descriptors;
mod endpoint;
mod heap;
mod help;
mod huge_pages;
mod inbound;
mod inbox;
mod link;
mod listener;
mod local;
#[cfg(all(test, loom))]
mod models;
mod node;
mod outbound;
mod pace;
mod pairs;
mod passing;
mod producer;
mod reply;
mod ring;
mod segment;
mod sync;
mod transfers;
mod trays;
mod whereabouts;
mod wire;

pub use attach::admit_descendants_of;
use twill_transport::{Error, Identity, Kind, Transport, settings::Settings};

/// Opens this process's end of the shared-memory transport.
pub fn open(identity: Identity, settings: &Settings) -> Result<Box<dyn Transport>, Error> {
    match endpoint::Endpoint::open(identity, settings) {
        Ok(endpoint) => Ok(Box::new(endpoint)),
        Err(errno) => Err(unusable("opening", errno)),
    }
}

fn unusable(doing: &str, errno: rustix::io::Errno) -> Error {
    let reason = format!("{doing} failed: {}", descriptors::explain(errno));
    Error::Unusable { kind: Kind::Shm, reason }
}
