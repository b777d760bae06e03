//! Taking a revoke to every living member.
//!
//! Whoever first hears of it tells the members 1, 2, 4 and so on places further round the ring. That
//! is for speed. What makes it certain is that each answers for its next living neighbour, and
//! tells the one after if that dies. The letter lists the members, so a process that has freed the
//! communicator, or never made it, passes it on all the same.

use twill_matching::ContextId;

use super::{Faults, Gone};
use crate::{
    post::{self, Correspondent, Subject},
    process::{Address, Group, Roster},
    protocol::Halt,
    runtime::{Engine, Routes},
};

pub(super) struct Revocation {
    /// The context of an intercommunicator's local group, which goes with it.
    local: Option<ContextId>,
    members: Group,
    /// The neighbour that was last told.
    neighbour: Option<Address>,
}

impl Revocation {
    /// The first living member that is at least `distance` places after this process.
    fn living_from(&self, gone: &Gone, distance: u32) -> Option<Address> {
        let (me, size) = (self.members.rank()?, self.members.size());
        let later = (distance..size).filter_map(|it| self.members.address((me + it) % size));
        { later }.find(|&peer| !gone.contains(peer))
    }

    fn tell(&self, engine: &Engine, id: ContextId, peers: impl IntoIterator<Item = Address>) {
        let subject = Subject::Revocation { context: id.to_words() };
        let body = Ok((self.local.map(ContextId::to_words), Roster::of(engine, &self.members)));
        for peer in peers {
            drop(Correspondent { peer, subject: subject.clone() }.write(engine, &body));
        }
    }
}

impl Faults {
    pub(super) fn is_revoked(&self, id: ContextId) -> bool {
        // An intercommunicator's two ids are neighbouring children of one parent.
        let sibling = || id.lineage().last().and_then(|(parent, number)| parent.child(number + 1));
        let covers = |inter| self.revocations.get(&inter).is_some_and(|it| it.local == Some(id));
        !self.revocations.is_empty()
            && (self.revocations.contains_key(&id) || sibling().is_some_and(covers))
    }

    /// Tells a new neighbour of every revoke whose last neighbour is gone.
    pub(super) fn relay_past_the_gone(&mut self, engine: &Engine) {
        for (&id, revocation) in &mut self.revocations {
            if revocation.neighbour.is_some_and(|peer| self.gone.contains(peer)) {
                revocation.neighbour = revocation.living_from(&self.gone, 1);
                revocation.tell(engine, id, revocation.neighbour);
            }
        }
    }
}

impl Routes {
    /// Revokes the context `id` of `members`, unless that has been done.
    pub(crate) fn revoke(
        &mut self,
        engine: &Engine,
        (id, local): (ContextId, Option<ContextId>),
        members: Group,
    ) {
        if self.faults.revocations.contains_key(&id) {
            return;
        }
        let ids = || local.into_iter().chain([id]);
        ids().for_each(|id| engine.mailbox.halt(id, &Halt::revocation()));
        engine.halt(ids().filter_map(|id| Some(&**self.contexts.get(id)?)), &Halt::revocation());

        let mut revocation = Revocation { local, members, neighbour: None };
        let distances = (0..u32::BITS).map(|bit| 1 << bit);
        let mut peers: Vec<_> =
            distances.map_while(|it| revocation.living_from(&self.faults.gone, it)).collect();
        peers.dedup();
        revocation.neighbour = peers.first().copied();
        revocation.tell(engine, id, peers);
        self.faults.revocations.insert(id, revocation);
    }
}

impl Engine {
    #[cold]
    pub(crate) fn hear_revocation(&self, from: Address, id: ContextId, body: &[u8]) {
        let (local, roster): (Option<[u64; 2]>, Roster) = match post::open(body) {
            Ok(body) => body,
            Err(error) => return self.reject(from, format_args!("{error}")),
        };
        self.with_routes(move |engine, routes| {
            if routes.faults.revocations.contains_key(&id) {
                return;
            }
            // No member has a communicator before all know of each other.
            let known = engine.job().size as usize + engine.processes.strangers().len();
            match roster.to_group(engine, known) {
                Ok(members) => {
                    routes.revoke(engine, (id, local.map(ContextId::from_words)), members)
                }
                Err(error) => engine.reject(from, format_args!("{error}")),
            }
        });
    }
}
