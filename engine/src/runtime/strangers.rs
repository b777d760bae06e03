//! What the runtime does for processes of other worlds: it reaches, admits and forgets them.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use twill_transport::{Identity, Kind, Transport};

use super::{
    Engine, lock,
    poller::{Fabric, Poller},
};
use crate::{
    Result,
    error::fail,
    process::{Address, Card, Peer},
    protocol::Channel,
};

/// Opens a transport that the job did not need for itself, if the node has it.
pub(super) type LateTransport = Box<dyn FnOnce() -> Option<Box<dyn Transport>> + Send>;

/// Tells how long a wait has lasted. While one exists, no sleep is longer than [`Self::TICK`].
pub(crate) struct Stopwatch<'a> {
    engine: &'a Engine,
    start: Duration,
}

impl Stopwatch<'_> {
    pub(super) const TICK: Duration = Duration::from_millis(20);

    pub(crate) fn elapsed(&self) -> Duration {
        self.engine.clock.now().saturating_sub(self.start)
    }
}

impl Drop for Stopwatch<'_> {
    fn drop(&mut self) {
        self.engine.sleep.stopwatches.fetch_sub(1, Relaxed);
    }
}

impl Engine {
    pub(crate) fn stopwatch(&self) -> Stopwatch<'_> {
        self.sleep.stopwatches.fetch_add(1, Relaxed);
        self.rouse();
        Stopwatch { engine: self, start: self.clock.now() }
    }

    /// This process's card for another world, which may be on any node.
    pub(crate) async fn outward_card(&self) -> Card {
        self.query(&self.poller, |engine, poller| {
            for transport in poller.late_transports.drain(..).filter_map(|open| open()) {
                poller.fabrics.push(Fabric::new(transport));
                poller.fabrics.sort_by_key(|fabric| fabric.transport.kind());
                // A thread that sleeps does not watch it yet.
                engine.rouse();
            }
            poller.card(engine.window)
        })
        .await
    }

    /// Opens another end, as `identity`, of this process's transport of that `kind`.
    pub(crate) async fn open_separate(
        &self,
        kind: Kind,
        identity: Identity,
    ) -> Result<Box<dyn Transport>> {
        self.query(&self.poller, move |engine, poller| {
            poller.endpoints = Some(engine.lobby.endpoints.clone());
            match poller.fabrics.iter().find(|fabric| fabric.transport.kind() == kind) {
                Some(fabric) => Ok(fabric.transport.open_separate(identity)?),
                None => fail!(Other, "the engine has been finalized"),
            }
        })
        .await
    }

    /// The address of the process with `identity`, unless its world's name is another world's too.
    fn address_for(&self, identity: Identity) -> Result<Address> {
        let Identity { name, key } = identity;
        let address =
            Address { world: self.processes.world_index(name.world()), rank: name.rank() };
        let fits = match address.world {
            0 => key == self.job().identity.key && name.rank() < self.job().size,
            _ => key == self.processes.key_of_world(name.world(), key),
        };
        if !fits {
            let world = name.world();
            fail!(
                Port,
                "two different jobs have drawn the world name {world}; restart one of them"
            );
        }
        Ok(address)
    }

    /// Files the card that a process has sent, and gives its address.
    pub(crate) fn admit(&self, card: Card) -> Result<Address> {
        let address = self.address_for(card.identity)?;
        self.start_afresh(address);
        self.processes.peer(address).has_parted.store(false, Relaxed);
        *lock(&self.processes.peer(address).card) = Some(Arc::new(card));
        // A connection may be waiting for it.
        self.rouse();
        Ok(address)
    }

    /// Gives a process that is being met a new chance. A link that it closed on parting may have
    /// looked like its death.
    fn start_afresh(&self, peer: Address) {
        let may_live = peer.world != 0 && !self.processes.is_dead(peer);
        if may_live && !self.lobby.has_use_for(peer) && self.mailbox.pardon(peer) {
            self.with_routes(move |_, routes| routes.faults.pardon(peer));
            self.with_channel(peer, |_, channel| channel.pardon());
        }
    }

    /// Has the transports release what they hold for the processes that have been parted from.
    pub(crate) fn forget_parted(&self) {
        self.with(&self.poller, |engine, poller| {
            for peer in engine.lobby.take_forgettable() {
                engine.with_channel(peer, |_, channel| channel.hang_up());
                let name = engine.processes.name_of(peer);
                poller.fabrics.iter_mut().for_each(|fabric| fabric.transport.forget(name));
                engine.processes.peer(peer).has_parted.store(true, Relaxed);
                engine.processes.request_sweep();
            }
        });
    }

    /// Whether the processes of `world` will send nothing before they are met again.
    fn is_silent(&self, world: u32, has_sent: bool) -> bool {
        let peers = || self.processes.used_in(world).map(|peer| self.processes.peer(peer));
        let was_met = |peer: &Peer| lock(&peer.card).is_some();
        let has_left = |peer: &Peer| peer.has_parted.load(Relaxed) || peer.is_dead.load(Relaxed);
        // One that sends without having been met has a communicator whose creation failed here.
        peers().all(|peer| has_left(peer) || !has_sent && !was_met(peer))
            && (!has_sent || peers().any(was_met))
    }
}

impl Poller {
    /// Drops all that is kept for the worlds that no group, meeting or link refers to any more.
    ///
    /// The caller has only just taken the poller, so nothing with an address waits in its inbox.
    pub(super) fn forget_unused_worlds(&mut self, engine: &Engine) {
        let processes = &engine.processes;
        for (name, world) in processes.unleased_worlds() {
            let is_idle = |peer| {
                let channel = processes.peer(peer).channel.enter(engine.sharing());
                channel.is_some_and(|it| !it.is_linked() && it.is_quiet())
            };
            let has_sent = self.routes.worlds.contains_key(&name);
            let are_silent = || engine.is_silent(world, has_sent);
            let is_unused = are_silent() && processes.used_in(world).all(is_idle);
            if !is_unused || !processes.remove(name, || !engine.lobby.is_meeting() && are_silent())
            {
                continue;
            }
            for peer in processes.used_in(world) {
                let name = processes.name_of(peer);
                self.fabrics.iter_mut().for_each(|fabric| fabric.transport.forget(name));
                engine.with_channel(peer, move |_, channel| *channel = Channel::new(peer));
            }
            engine.mailbox.forget_world(world);
            engine.lobby.forget_world(world);
            self.routes.faults.forget_world(world);
            self.routes.worlds.remove(&name);
            processes.reset(world);
        }
    }
}
