//! Hang diagnosis: rank status queries, findings and deadlock detection.
//!
//! Each rank has a [`Listener`], on which it answers a [`Query`] with a [`RankStatus`].
//! [`query_node`] queries the ranks of one node, and reads `/proc` for those that do not answer.
//! The nodes' results merge into a [`Snapshot`], the input of the [`findings`], the [`report`] and
//! the deadlock [`proof`]. Those three do no I/O.

mod escape;
mod findings;
mod listener;
mod names;
pub mod proof;
mod query;
mod report;
mod signals;
mod snapshot;
mod status;

pub use escape::{visible, visible_json, visible_lines};
pub use findings::{Finding, FindingKind, findings};
pub use listener::{Connection, JobId, Listener, ListenerName, ProcessInfo};
pub use query::{LocalProcess, local_processes, query_launcher, query_node};
pub use report::{Detail, report};
pub use signals::{FATAL_HANDLER, handler_of, is_handler_due};
pub use snapshot::{Process, Rank, Snapshot, State, Unresponsive, World};
pub use status::{
    ActiveReason, Agreement, Awaited, Call, Collective, Comm, Markers, Members, Message, ProcessId,
    Query, RankStatus, Route, Sample, Send, SendBlocker, Wait,
};
