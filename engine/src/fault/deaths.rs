//! Taking in a failure: what it ends, and how it becomes certain.

use std::sync::atomic::Ordering::Relaxed;

use twill_bootstrap::Notice;
use twill_matching::ContextId;

use super::Faults;
use crate::{
    Error, ErrorClass,
    process::{Address, Group},
    protocol::{ContextCell, Halt},
    runtime::{Engine, Routes, lock},
};

impl Faults {
    #[inline(always)]
    pub(crate) fn any(&self) -> bool {
        !self.failed.is_empty()
    }

    /// Whether a new context may need [`Self::brief`].
    pub(crate) fn has_news(&self) -> bool {
        self.any() || !self.revocations.is_empty() || !self.early_halts.is_empty()
    }

    /// The failed members of `group`, in the order in which this process learnt of them.
    pub(crate) fn failed_in(&self, group: &Group) -> Vec<Address> {
        self.failed.iter().map(|(peer, _)| *peer).filter(|&peer| group.contains(peer)).collect()
    }

    /// Whether a member of `group` has failed, but may yet be alive.
    pub(super) fn suspects_any(&self, group: &Group) -> bool {
        self.failed_in(group).into_iter().any(|peer| !self.gone.contains(peer))
    }

    /// Undoes [`Routes::lose`] for a process that no context has.
    pub(crate) fn pardon(&mut self, peer: Address) {
        self.failed.retain(|(known, _)| *known != peer);
        self.gone.processes.remove(&peer);
    }

    /// Drops what is known of a world that nothing refers to any more.
    pub(crate) fn forget_world(&mut self, world: u32) {
        self.failed.retain(|(peer, _)| peer.world != world);
        self.gone.processes.retain(|peer| peer.world != world);
        self.gone.worlds.remove(&world);
        self.assemblies.forget_world(world);
    }

    /// Takes in that `peer` will never send again.
    pub(crate) fn dismiss(&mut self, engine: &Engine, peer: Address) {
        if self.gone.processes.insert(peer) {
            self.regroup(engine);
        }
    }

    fn regroup(&mut self, engine: &Engine) {
        for (peer, error) in self.failed.iter().filter(|it| self.gone.contains(it.0)).cloned() {
            engine.with_channel(peer, move |_, channel| channel.fail(&error));
        }
        self.reconvene(engine);
        self.relay_past_the_gone(engine);
        engine.rouse();
    }

    /// Tells a context that has just become active what it has missed.
    pub(crate) fn brief(&mut self, engine: &Engine, id: ContextId, context: &ContextCell) {
        if self.is_revoked(id) {
            engine.halt([context], &Halt::revocation());
        }
        if let Some(error) = self.early_halts.remove(&id) {
            engine.halt_collectives(context, &error);
        }
        for (peer, error) in self.failed.iter().filter(|(peer, _)| context.has_member(*peer)) {
            tell(engine, [context], *peer, error);
            if !self.gone.contains(*peer) {
                engine.accuse(*peer);
            }
        }
    }
}

/// Tells `contexts` that their member `peer` has failed.
fn tell<'a>(
    engine: &Engine,
    contexts: impl IntoIterator<Item = &'a ContextCell> + Clone,
    peer: Address,
    error: &Error,
) {
    if engine.is_fault_tolerant() {
        engine.halt(contexts.clone(), &Halt::Collectives(error.clone()));
    }
    for context in contexts {
        let error = error.clone();
        engine.with(context, move |engine, context| context.lose(engine, peer, &error));
    }
}

impl Routes {
    /// Fails everything that waits for `peer`, now and later. Reserved contexts are passed over,
    /// and hear of it when they become active.
    pub(crate) fn lose(&mut self, engine: &Engine, peer: Address, error: Error) {
        if self.faults.failed.iter().any(|(known, _)| *known == peer) {
            return;
        }
        self.faults.failed.push((peer, error.clone()));
        engine.mailbox.lose(peer, &error);
        let contexts = self.contexts.active().map(|it| &**it).filter(|it| it.has_member(peer));
        tell(engine, contexts.collect::<Vec<_>>(), peer, &error);
        // A link that was closed on parting may look like a death.
        let is_needed =
            peer.world == 0 || engine.lobby.has_use_for(peer) || self.faults.agrees_with(peer);
        if engine.is_fault_tolerant() && is_needed && !self.faults.gone.contains(peer) {
            engine.with_channel(peer, move |_, channel| channel.suspect(&error));
            engine.accuse(peer);
        } else {
            engine.with_channel(peer, move |_, channel| channel.fail(&error));
        }
        if !engine.is_fault_tolerant() {
            engine.with_bootstrap(|launcher| launcher.report_loss());
            self.faults.dismiss(engine, peer);
        }
        engine.rouse();
    }

    /// Takes in that `peer` is certainly dead. Nothing from it counts after this.
    fn bury(&mut self, engine: &Engine, peer: Address, cause: &str) {
        if peer == engine.world_group().me() {
            return;
        }
        engine.processes.peer(peer).is_dead.store(true, Relaxed);
        let is_news = self.faults.gone.processes.insert(peer);
        self.lose(engine, peer, Error::new(ErrorClass::ProcFailed, cause));
        engine.mailbox.empty(peer);
        if is_news {
            self.faults.regroup(engine);
        }
    }

    /// Takes in the deaths that an agreement has brought to light.
    pub(super) fn bury_all(&mut self, engine: &Engine, dead: &[Address]) {
        for &peer in dead {
            self.bury(engine, peer, &format!("{} has died", engine.processes.name_of(peer)));
        }
    }

    pub(crate) fn take_notice(&mut self, engine: &Engine, notice: Notice) {
        match notice {
            Notice::Died(name, cause) => {
                let world = engine.processes.world_index(name.world());
                if world != 0 || name.rank() < engine.job().size {
                    self.bury(engine, Address { world, rank: name.rank() }, &cause);
                }
            }
            Notice::Finalized(name) => {
                if let world @ 1.. = engine.processes.world_index(name) {
                    self.faults.gone.worlds.insert(world);
                    self.faults.regroup(engine);
                }
            }
        }
    }
}

impl Engine {
    /// Has the launcher settle whether `peer` or this process is to live.
    pub(super) fn accuse(&self, peer: Address) {
        let name = self.processes.name_of(peer);
        self.with_bootstrap(move |launcher| launcher.accuse(name));
    }

    /// Links up with the `members` that are of another job. The launcher knows nothing of those, so
    /// only a connection can tell of their death.
    #[cold]
    pub(crate) fn keep_in_touch(&self, members: &Group) {
        let key = self.job().identity.key;
        for peer in members.addresses().filter(|peer| peer.world != 0) {
            let card = lock(&self.processes.peer(peer).card).clone();
            if card.is_some_and(|card| card.identity.key != key) {
                drop(self.probe_process(peer));
            }
        }
    }
}
