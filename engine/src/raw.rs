//! The untyped layer under the safe API, for language bindings and the simulator.
//!
//! Memory comes as a [`Buffer`](crate::Buffer), whose constructors carry the safety terms.
//! Operations of several steps are futures: [`Engine::block_on`] gives their blocking form and
//! [`Engine::spawn`] their nonblocking one. Once polled, such a future must be run to its end.
//!
//! What is hidden from this reference serves Twill's own programs, and may change in any release.
//! So may a method whose signature has a type that this crate does not export.

#[doc(hidden)]
pub use twill_diagnosis::visible_lines;
#[doc(hidden)]
pub use twill_matching::{
    ContextId, Handover, Owner,
    thread::{bucket, id as thread_id},
};
#[doc(hidden)]
pub use twill_transport::{cold_path, host_name, settings};

#[doc(hidden)]
pub use crate::{
    attribute::{AttributeKey, Attributes, Cached, CallbackError},
    comm::Metadata,
    diagnosis::{Call, Counter, MatchQueue, MatchQueues},
    fallible,
    pt2pt::{Inventory, PeerCredit},
    worker::{Clock, Parts},
};
pub use crate::{
    comm::{
        ANY_SOURCE, ANY_TAG, Bridge, Comm, Division, MAX_PARTITIONS, MAX_TAG, Message, Mode,
        NO_PROCESS, Partitioned, Persistent, SendBuffer,
    },
    dpm::{MAX_PORT_NAME, Program},
    group::{Address, Group, Likeness, RankRange},
    init::PROCESS_SETS,
    io::exports::{Direction, File, Transfer},
    pt2pt::{Allocation, Engine, Pt2pt},
    rma::{Access, Flavor, Lock, Part, Source, Target, Window},
    worker::{Completer, FailureWatch, Outcome, Request, Status, Threads, Worker},
};
