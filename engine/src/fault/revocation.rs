//! Taking a revoke to every living member, and forgetting it once all have heard.
//!
//! Whoever first hears of it tells the members 1, 2, 4 and so on places further round the ring. That
//! is for speed. What makes it certain is that each answers for its next living neighbour, and
//! tells the one after if that dies. The letter lists the members, so a process that has freed the
//! communicator, or never made it, passes it on all the same.
//!
//! A dissemination barrier follows on the same links, and nobody's call waits for it. At its end all
//! have heard, and no further letter is on its way here. A death during it keeps it from ending.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use twill_matching::{ContextId, ContextState};

use super::{Faults, Gone};
use crate::{
    Error, ErrorClass,
    post::{self, Correspondent, Subject},
    process::{Address, Group, Roster},
    protocol::{ContextCell, Halt},
    runtime::{Engine, Routes},
};

#[derive(Serialize, Deserialize)]
enum Note {
    Revoked {
        local: Option<[u64; 2]>,
        members: Roster,
    },
    /// The sender, and the 2^`round` − 1 members before it on the ring with `key`, have heard.
    Heard {
        key: u64,
        round: u32,
    },
    /// Only the collectives end, because one of them cannot.
    CollectivesHalted(String),
}

pub(super) struct Revocation {
    /// The context of an intercommunicator's local group, which goes with it.
    local: Option<ContextId>,
    /// Several only if members revoked at once and knew of different deaths.
    rings: SmallVec<[Ring; 1]>,
}

/// The members that a revoking process took to be alive.
struct Ring {
    key: u64,
    members: Group,
    /// The neighbour that was last told.
    neighbour: Option<Address>,
    /// A bit for each round of the barrier whose note has come.
    heard: u32,
    /// The rounds whose note has been sent.
    sent: u32,
}

fn write(engine: &Engine, peer: Address, id: ContextId, note: Note) {
    let subject = Subject::Revocation { context: id.to_words() };
    drop(Correspondent { peer, subject }.write(engine, &Ok(note)));
}

impl Ring {
    fn rounds(&self) -> u32 {
        self.members.size().next_power_of_two().ilog2()
    }

    fn all_have_heard(&self) -> bool {
        self.heard.trailing_ones() >= self.rounds()
    }

    fn after(&self, distance: u32) -> Option<Address> {
        self.members.address((self.members.rank()? + distance) % self.members.size())
    }

    /// The first living member that is at least `distance` places after this process.
    fn living_from(&self, gone: &Gone, distance: u32) -> Option<Address> {
        let later = (distance..self.members.size()).filter_map(|it| self.after(it));
        { later }.find(|&peer| !gone.contains(peer))
    }

    fn tell(&self, engine: &Engine, (id, local): (ContextId, Option<ContextId>), peer: Address) {
        let (local, members) = (local.map(ContextId::to_words), Roster::of(engine, &self.members));
        write(engine, peer, id, Note::Revoked { local, members });
    }

    /// Sends the barrier's notes that are due.
    fn advance(&mut self, engine: &Engine, id: ContextId, gone: &Gone) {
        let due = self.rounds().min(self.heard.trailing_ones() + 1);
        for round in std::mem::replace(&mut self.sent, due)..due {
            if let Some(peer) = self.after(1 << round).filter(|&peer| !gone.contains(peer)) {
                write(engine, peer, id, Note::Heard { key: self.key, round });
            }
        }
    }
}

impl Faults {
    pub(super) fn is_revoked(&self, id: ContextId) -> bool {
        // An intercommunicator's two ids are consecutive children of one parent, in one order.
        let sibling = || id.lineage().last().and_then(|(parent, number)| parent.child(number + 2));
        let covers = |inter| self.revocations.get(&inter).is_some_and(|it| it.local == Some(id));
        !self.revocations.is_empty()
            && (self.revocations.contains_key(&id) || sibling().is_some_and(covers))
    }

    /// The number of revokes that could be forgotten, since no death has stopped their barriers.
    pub(crate) fn revocations(&self) -> usize {
        let is_whole = |ring: &Ring| !ring.members.addresses().any(|it| self.gone.contains(it));
        let can_end = |ring: &Ring| ring.all_have_heard() || is_whole(ring);
        self.revocations.values().filter(|it| it.rings.iter().all(can_end)).count()
    }

    /// Tells a new neighbour of every revoke whose last neighbour is gone.
    pub(super) fn relay_past_the_gone(&mut self, engine: &Engine) {
        for (&id, Revocation { local, rings }) in &mut self.revocations {
            for ring in rings.iter_mut().filter(|ring| !ring.all_have_heard()) {
                if ring.neighbour.is_some_and(|peer| self.gone.contains(peer)) {
                    ring.neighbour = ring.living_from(&self.gone, 1);
                    ring.neighbour.inspect(|&peer| ring.tell(engine, (id, *local), peer));
                }
            }
        }
    }

    /// Has [`Routes::forget_retired`] look at `id`, which is not active or soon will not be.
    pub(crate) fn forget_when_retired(&mut self, id: ContextId) {
        self.inactive.insert(id);
    }
}

impl Routes {
    /// Revokes the context `id` of `members`, unless that has been done.
    pub(crate) fn revoke(
        &mut self,
        engine: &Engine,
        ids: (ContextId, Option<ContextId>),
        members: Group,
    ) {
        if !self.faults.revocations.contains_key(&ids.0) {
            let living = members.addresses().filter(|&peer| !self.faults.gone.contains(peer));
            self.spread_revocation(engine, ids, members.of(living));
        }
    }

    /// Takes in a revoke and passes it on among `members`, unless that has been done.
    fn spread_revocation(
        &mut self,
        engine: &Engine,
        (id, local): (ContextId, Option<ContextId>),
        members: Group,
    ) {
        let key = FxBuildHasher.hash_one(Roster::of(engine, &members));
        let Faults { revocations, gone, .. } = &mut self.faults;
        let fresh = || Revocation { local, rings: SmallVec::new() };
        let rings = &mut revocations.entry(id).or_insert_with(fresh).rings;
        if rings.iter().any(|ring| ring.key == key) {
            return;
        }
        let ids = || local.into_iter().chain([id]);
        ids().for_each(|id| engine.mailbox.halt(id, &Halt::revocation()));
        engine.halt(ids().filter_map(|id| Some(&**self.contexts.get(id)?)), &Halt::revocation());

        let mut ring = Ring { key, members, neighbour: None, heard: 0, sent: 0 };
        let distances = (0..ring.rounds()).map(|round| 1 << round);
        let mut peers: Vec<_> = distances.map_while(|it| ring.living_from(gone, it)).collect();
        peers.dedup();
        ring.neighbour = peers.first().copied();
        peers.into_iter().for_each(|peer| ring.tell(engine, (id, local), peer));
        ring.advance(engine, id, gone);
        rings.push(ring);
        ids().for_each(|id| self.faults.forget_when_retired(id));
    }

    fn hear_barrier(&mut self, engine: &Engine, id: ContextId, key: u64, round: u32) {
        let Faults { revocations, gone, .. } = &mut self.faults;
        let rings = revocations.get_mut(&id).into_iter().flat_map(|it| &mut it.rings);
        if let Some(ring) = { rings }.find(|ring| ring.key == key && round < ring.rounds()) {
            ring.heard |= 1 << round;
            ring.advance(engine, id, gone);
            self.faults.forget_when_retired(id);
        }
    }

    /// Drops what was kept for contexts that can never be active again.
    #[inline(always)]
    pub(crate) fn forget_retired(&mut self, engine: &Engine) {
        if !self.faults.inactive.is_empty() {
            self.forget_retired_among_inactive(engine);
        }
    }

    #[cold]
    fn forget_retired_among_inactive(&mut self, engine: &Engine) {
        let Faults { inactive, disconnecting, revocations, early_halts, .. } = &mut self.faults;
        inactive.retain(|&id| match self.contexts.state(id) {
            ContextState::Active => false,
            ContextState::NotYetCreated | ContextState::Reserved => true,
            ContextState::Retired if disconnecting.contains(&id) => true,
            ContextState::Retired => {
                engine.mailbox.forget(id);
                early_halts.remove(&id);
                if revocations.get(&id).is_some_and(|it| it.rings.iter().all(Ring::all_have_heard))
                {
                    revocations.remove(&id);
                }
                false
            }
        });
    }
}

/// Keeps the letters and the halt of a context that is being disconnected.
pub(crate) struct Disconnecting<'a>(&'a Engine, ContextId);

impl Drop for Disconnecting<'_> {
    fn drop(&mut self) {
        let Self(engine, id) = *self;
        engine.with_routes(move |engine, routes| {
            routes.faults.disconnecting.remove(&id);
            routes.forget_retired(engine);
        });
    }
}

impl Engine {
    /// Must come before the communicator with context `id` is freed.
    pub(crate) fn begin_disconnect(&self, id: ContextId) -> Disconnecting<'_> {
        self.with_routes(move |_, routes| _ = routes.faults.disconnecting.insert(id));
        Disconnecting(self, id)
    }

    /// Ends the collectives on `context` with `error`, here and at the other members. It spreads as
    /// a revoke does, but only through members that have the communicator, or once they make it.
    #[cold]
    pub(crate) fn halt_collectives(&self, context: &ContextCell, error: &Error) {
        if context.halt().is_some() {
            return;
        }
        self.halt([context], &Halt::Collectives(error.clone()));
        let (members, size) = (context.senders(), context.senders().size());
        let after = |round: u32| members.address((members.rank()? + (1u32 << round)) % size);
        for peer in (0..size.next_power_of_two().ilog2()).filter_map(after) {
            write(self, peer, context.id(), Note::CollectivesHalted(error.to_string()));
        }
    }

    #[cold]
    pub(crate) fn hear_revocation(&self, from: Address, id: ContextId, body: &[u8]) {
        let note = match post::open(body) {
            Ok(note) => note,
            Err(error) => return self.reject(from, format_args!("{error}")),
        };
        self.with_routes(move |engine, routes| {
            match note {
                Note::CollectivesHalted(reason) => {
                    let error = Error::new(ErrorClass::Other, reason);
                    if let Some(context) = routes.contexts.get(id) {
                        engine.halt_collectives(context, &error);
                    } else {
                        routes.faults.early_halts.entry(id).or_insert(error);
                        routes.faults.forget_when_retired(id);
                    }
                }
                Note::Heard { key, round } => routes.hear_barrier(engine, id, key, round),
                Note::Revoked { local, members } => {
                    // No member has a communicator before all know of each other.
                    let known = engine.job().size as usize + engine.processes.strangers().len();
                    let ids = (id, local.map(ContextId::from_words));
                    match members.to_group(engine, known) {
                        Ok(members) => routes.spread_revocation(engine, ids, members),
                        Err(error) => engine.reject(from, format_args!("{error}")),
                    }
                }
            }
            routes.forget_retired(engine);
        });
    }
}
