//! The untyped layer under the safe API, for language bindings and the simulator.
//!
//! Memory comes as a [`Buffer`](crate::Buffer), whose constructors carry the safety terms.
//! Operations of several steps are futures: [`Engine::block_on`] gives their blocking form and
//! [`Engine::spawn`] their nonblocking one. Once polled, such a future must be run to its end.

pub use twill_matching::ContextId;
pub use twill_transport::host_name;

pub use crate::{
    comm::{
        ANY_SOURCE, ANY_TAG, Bridge, Comm, Division, MAX_PARTITIONS, MAX_TAG, Message, Mode,
        NO_PROCESS, Partitioned, Persistent, SendBuffer,
    },
    dynamic::{MAX_PORT_NAME, Program},
    process::{Address, Group, Likeness, RankRange},
    request::{Completer, Outcome, Request, Status},
    runtime::{Account, Call, Census, Clock, Engine, Parts, Threads},
    session::PROCESS_SETS,
    window::{Access, Flavor, Lock, Part, Source, Target, Window},
};
