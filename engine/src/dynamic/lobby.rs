//! What a process keeps about other worlds: its open ports, and whom it still has a use for.

use std::sync::{Arc, Mutex, MutexGuard};

use rustc_hash::FxHashMap;
use twill_matching::ContextId;

use super::endpoint::Endpoints;
use crate::{
    process::{Address, Group},
    runtime::{Engine, lock},
};

#[derive(Default)]
pub(crate) struct Lobby {
    state: Mutex<State>,
    pub(crate) endpoints: Arc<Mutex<Endpoints>>,
}

#[derive(Default)]
pub(super) struct State {
    /// The targets of each communicator that reaches another world.
    pub(super) comms: FxHashMap<ContextId, Group>,
    /// The leaders with which a meeting is under way.
    visitors: Vec<Address>,
    /// The creations under way, each of which may bring in a process that has been parted from.
    meetings: usize,
    /// Those that have been parted from, but that the transports have yet to forget.
    pub(super) parted: Vec<Address>,
    /// Whether the world has met its parents.
    pub(super) met_parents: bool,
}

impl State {
    pub(super) fn has_use_for(&self, peer: Address) -> bool {
        self.visitors.contains(&peer) || self.comms.values().any(|group| group.contains(peer))
    }

    /// The processes that the transports can safely forget.
    ///
    /// Forgetting closes every connection from a process, also one that it has just made in order
    /// to meet again. It can have made one only while a creation is under way.
    pub(super) fn take_forgettable(&mut self) -> Vec<Address> {
        if self.meetings > 0 {
            return Vec::new();
        }
        let parted = std::mem::take(&mut self.parted);
        parted.into_iter().filter(|&peer| !self.has_use_for(peer)).collect()
    }
}

impl Lobby {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// No cell is entered while they are locked, so progress may lock them.
    pub(crate) fn endpoints(&self) -> MutexGuard<'_, Endpoints> {
        lock(&self.endpoints)
    }

    #[cold]
    pub(crate) fn register(&self, id: ContextId, targets: &Group) {
        let mut state = self.state();
        state.parted.retain(|&peer| !targets.contains(peer));
        state.comms.insert(id, targets.clone());
    }

    #[cold]
    pub(crate) fn unregister(&self, id: ContextId) {
        self.state().comms.remove(&id);
    }

    /// Whether a communicator or a meeting has `peer`.
    pub(crate) fn has_use_for(&self, peer: Address) -> bool {
        self.state().has_use_for(peer)
    }

    /// Whether a communicator reaches another world.
    pub(crate) fn has_strangers(&self) -> bool {
        !self.state().comms.is_empty()
    }

    pub(crate) fn has_open_ports(&self) -> bool {
        self.endpoints().open_ports().next().is_some()
    }

    /// Whether a creation is under way, which may use the address of any process.
    pub(crate) fn is_meeting(&self) -> bool {
        self.state().meetings > 0
    }

    pub(crate) fn forget_world(&self, world: u32) {
        self.state().parted.retain(|peer| peer.world != world);
    }

    /// The processes that wait to be forgotten, if that is safe now.
    pub(crate) fn take_forgettable(&self) -> Vec<Address> {
        self.state().take_forgettable()
    }
}

/// While one exists, no process is forgotten, and the link to its visitor stays.
pub(crate) struct Meeting<'a> {
    engine: &'a Engine,
    visitor: Option<Address>,
}

impl Engine {
    /// Must come before this process's first message of a creation that may mix worlds.
    pub(crate) fn begin_meeting(&self, visitor: Option<Address>) -> Meeting<'_> {
        let mut state = self.lobby.state();
        state.meetings += 1;
        state.visitors.extend(visitor);
        Meeting { engine: self, visitor }
    }
}

impl Drop for Meeting<'_> {
    fn drop(&mut self) {
        let mut state = self.engine.lobby.state();
        state.meetings -= 1;
        if let Some(at) = state.visitors.iter().position(|&it| Some(it) == self.visitor) {
            state.visitors.swap_remove(at);
        }
        let overdue = !state.parted.is_empty();
        drop(state);
        if let Some(visitor) = self.visitor {
            self.engine.with_channel(visitor, |engine, it| engine.hang_up_if_unused(it));
        }
        if overdue {
            self.engine.forget_parted();
        }
        self.engine.processes.request_sweep();
    }
}
