//! Ends a wait for processes of other worlds that have finalized.
//!
//! Their leaving is no failure, so it ends no receive by itself: a program may yet cancel that, or
//! get its message from somebody else. Only a wait that nothing else can end is an error.

use std::collections::BTreeSet;

use twill_matching::Pattern;

use super::Mention;
use crate::{
    process::Address,
    runtime::{Engine, SharedContext},
};

impl Engine {
    /// Looks after a long wait that has made these `mentions`, and no others.
    pub(super) fn look_after_strangers(&self, mentions: &[Mention]) {
        let Some(senders) = self.only_strangers(mentions) else { return };
        let state = |peer: Address| self.await_turn(&self.processes.peer(peer).channel).transport();
        let (mut gone, mut remaining) = (Vec::new(), None);
        for (context, peer) in senders {
            match state(peer) {
                Some(Err(error)) => gone.push((context, peer, error)),
                _ if *remaining.get_or_insert(peer) == peer => {}
                // Finding one of several gone would fail a wildcard that another may yet match.
                _ => return,
            }
        }
        match remaining {
            // A process tells only those to which it has a link that it leaves.
            Some(peer) => self.probe(peer),
            None => gone.into_iter().for_each(|(context, peer, error)| {
                self.with(&context, move |engine, it| it.part_from(engine, peer, error));
                self.rouse();
            }),
        }
    }

    /// The processes that could end the wait, each with its context, if all are of other worlds.
    fn only_strangers(&self, mentions: &[Mention]) -> Option<Vec<(SharedContext, Address)>> {
        let mut sources = BTreeSet::new();
        for mention in mentions {
            match mention {
                Mention::Receive(id, pattern) | Mention::Probe(id, pattern) => {
                    sources.insert((*id, pattern.source));
                }
                Mention::Collective(..) => {}
                _ => return None,
            }
        }
        let (me, mut all) = (self.world_group().me(), Vec::new());
        for (id, source) in sources {
            let context = self.await_turn(&self.poller).routes.contexts.get(id)?.clone();
            let group = self.await_turn(&context).senders().clone();
            let ranks = match source {
                Pattern::ANY_SOURCE => 0..group.size(),
                source => source..source + 1,
            };
            for peer in ranks.filter_map(|rank| group.address(rank)) {
                match peer.world {
                    0 if peer == me && !self.sharing().is_concurrent() => {}
                    0 => return None,
                    _ => all.push((context.clone(), peer)),
                }
            }
        }
        Some(all)
    }
}
