//! Collectives (MPI 4.1, chapter 6).
//!
//! A [`Collective`] is a value that describes one operation. A communicator runs it blocking,
//! nonblocking or persistent, and all three poll the same `async fn`. From the top down:
//!
//! - `run` runs one on a `team`, which is a context and a group.
//! - `operations` checks the arguments, and brings the data into packed form.
//! - `dispatch` looks the algorithm up in the table in `select`, by the group's `layout`.
//! - `flat`, `shared`, `levels` (hierarchical) and `inter` are the algorithms.
//! - `subteam` and `call` carry their messages and errors, under the tags of `tag`.
//! - `disagreement` ends a call in which ranks have chosen different algorithms.
//! - `arguments` describes a call, and `check` compares that between members.

mod arguments;
mod call;
mod check;
mod disagreement;
mod dispatch;
mod flat;
mod fold;
mod inter;
mod layout;
mod leak;
mod levels;
mod memory;
mod operations;
mod run;
mod select;
mod shared;
mod subteam;
mod tag;
mod team;

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize},
};

pub use check::Types;
pub use layout::Layout;
pub(crate) use leak::leak_if_unfinished;
pub(crate) use memory::{copy, cut, part};
pub use operations::{
    Allgather, Allgatherv, Allreduce, Alltoall, Alltoallv, Barrier, Bcast, Collective, Exchange,
    Exscan, Gather, Gatherv, Reduce, ReduceScatter, ReduceScatterBlock, Root, Scan, Scatter,
    Scatterv,
};
pub use run::ReservedTags;
pub use select::{Algorithm, Choice, Kind};
pub(crate) use tag::{Order, PERSISTENT_TAGS};
pub(crate) use team::Team;
use twill_transport::{SharedSegments, settings::Settings};

use crate::{
    Result,
    pt2pt::{Chapter, Pt2pt},
    worker::Hooks,
};

/// What an engine keeps for all its collectives.
pub(crate) struct Resources {
    tuning: select::Tuning,
    pub(crate) segments: Option<Arc<dyn SharedSegments>>,
    /// How many segments are mapped, for each [`Order`].
    leased: [Arc<AtomicUsize>; 2],
    /// How often each algorithm has run, if `TWILL_STATS` is on.
    pub(crate) runs: [[AtomicU64; Algorithm::ALL.len()]; Kind::ALL.len()],
}

impl Hooks<Pt2pt> for Resources {}

impl Chapter for Resources {}

impl Resources {
    pub(crate) fn new(
        settings: &Settings,
        segments: Option<Arc<dyn SharedSegments>>,
    ) -> Result<Self> {
        let tuning = select::Tuning::new(settings)?;
        Ok(Self { tuning, segments, leased: Default::default(), runs: Default::default() })
    }
}
