//! The interface between Twill's engine and its transports.
//!
//! A [`Transport`] is one process's receiving side of one kind of fabric. A [`Link`] is its
//! sending side towards one peer. Both are used by one thread at a time, but different threads may
//! use a transport and each of its links at the same moment. No call on either blocks.
//!
//! A transport carries a [`Header`] and a payload, reliably and in order on each link. It knows
//! nothing of tags or communicators.

pub mod cache;
mod capabilities;
#[cfg(feature = "conformance")]
pub mod conformance;
mod copy;
pub mod descriptors;
mod error;
mod header;
mod kernel;
mod link;
pub mod log;
mod loopback;
mod memory;
mod name;
mod receive;
mod segments;
pub mod settings;
pub mod threads;
pub mod valgrind;

pub use capabilities::{Atomics, Capabilities};
pub use copy::copy_short;
pub use error::Error;
pub use header::{Header, ShortMessage};
pub use kernel::{boot_id, host_name, kernel_name, kernel_version};
pub use link::{Activity, Limits, Link, Sent};
pub use loopback::Loopback;
pub use memory::{
    Access, Operation, REGISTRATION_MISSES, Region, RegisteredMemory, Registration, Registry,
    RemoteKey, Transfer, TransferId,
};
pub use name::{Identity, JobKey, Kind, PeerAddress, ProcessName, WorldName};
pub use receive::{Flow, Handoff, Messages, Sink, Transport, WakeSource};
pub use segments::{Attaching, Mapping, SegmentKey, SharedSegments};

/// Marks the branch that calls it as unlikely.
#[cold]
#[inline(always)]
pub fn cold_path() {}
