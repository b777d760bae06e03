//! Going on after a process has died.
//!
//! A process has *failed* here once its connection broke or the launcher announced its death, and
//! it is *gone* once that is certain. Operations end at the first; agreement rests on the second.
//!
//! - `deaths` takes in failures, and sweeps the communicators.
//! - `revocation` takes a revoke to every living member, and finds out when to forget it.
//! - `agreement` is the protocol under agree and shrink, over the `tree` of the living, and
//!   `assembly` carries its notes.

mod agreement;
mod assembly;
mod deaths;
mod revocation;
mod tree;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use agreement::{Tally, Verdict};
use rustc_hash::FxHashSet;
use twill_matching::ContextId;

use crate::{Error, process::Address};

/// What an agreement gives every member that survives it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Consensus {
    /// The bitwise AND of the members' flags. On an intercommunicator, of the remote group's.
    pub flag: u32,
    /// Set if a member has died whose failure not all had acknowledged. The flag holds either way.
    pub failure: Option<Error>,
}

/// What a process knows of failures. It belongs to the poller.
#[derive(Default)]
pub(crate) struct Faults {
    /// In the order in which this process learnt of them.
    failed: Vec<(Address, Error)>,
    gone: Gone,
    revocations: BTreeMap<ContextId, revocation::Revocation>,
    /// Why the collectives were halted, for contexts that have yet to become active.
    early_halts: BTreeMap<ContextId, Error>,
    /// Contexts that are not active, for which a revoke, a halt or letters may be kept.
    inactive: BTreeSet<ContextId>,
    /// Contexts whose disconnect still exchanges letters, though they may be retired.
    disconnecting: BTreeSet<ContextId>,
    assemblies: assembly::Assemblies,
}

/// The processes that will never send again, because they have died or finalized.
#[derive(Default)]
struct Gone {
    processes: FxHashSet<Address>,
    worlds: FxHashSet<u32>,
}

impl Gone {
    fn contains(&self, peer: Address) -> bool {
        self.processes.contains(&peer) || self.worlds.contains(&peer.world)
    }
}
