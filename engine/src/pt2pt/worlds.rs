//! Processes of other worlds: adding their endpoint addresses, and forgetting them.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use twill_transport::Identity;

use super::{Engine, Pt2pt, endpoint::Endpoint};
use crate::{
    Result,
    error::fail,
    group::Address,
    worker::{EndpointAddress, Peer, VciPoller, lock},
};

impl Engine {
    /// The address of the process with `identity`, unless its world's name is another world's too.
    fn address_for(&self, identity: Identity) -> Result<Address> {
        let (key, world, rank) = (identity.key, identity.name.world(), identity.name.rank());
        let address = Address { world: self.processes.world_index(world), rank };
        let fits = match address.world {
            0 => key == self.job().identity.key && rank < self.job().size,
            _ => key == self.processes.key_of_world(world, key),
        };
        if !fits {
            fail!(
                Port,
                "two different jobs have drawn the world name {world}; restart one of them"
            );
        }
        Ok(address)
    }

    /// Stores the endpoint address that a process has sent, and returns its address.
    pub(crate) fn add_endpoint_address(&self, sent: EndpointAddress) -> Result<Address> {
        let address = self.address_for(sent.identity)?;
        self.clear_failure(address);
        self.processes.peer(address).is_disconnected.store(false, Relaxed);
        self.processes.peer(address).is_disconnecting.store(false, Relaxed);
        *lock(&self.processes.peer(address).endpoint_address) = Some(Arc::new(sent));
        // A connection may be waiting for it.
        self.wake();
        Ok(address)
    }

    /// Clears the failure of a process that is reconnecting. A link that it closed in a disconnect
    /// may have looked like its death.
    fn clear_failure(&self, peer: Address) {
        let Pt2pt { world_use, control, .. } = &self.protocols;
        let may_live = peer.world != 0 && !self.processes.is_dead(peer);
        if may_live && !world_use.needs(peer) && control.reset_failure(peer) {
            self.with_routes(move |_, routes| {
                routes.failures.forget(|it| it == peer);
                routes.handed_off.close(peer);
            });
            self.with_endpoint(peer, |_, endpoint| endpoint.reset_failure());
        }
    }

    /// Has the transports release what they hold for the processes that were disconnected.
    pub(crate) fn forget_disconnected(&self) {
        self.with(&self.poller, |engine, poller| {
            for peer in engine.protocols.world_use.take_forgettable() {
                engine.with_endpoint(peer, |_, endpoint| endpoint.close_link());
                let name = engine.processes.name_of(peer);
                poller.transports.iter_mut().for_each(|open| open.transport.forget(name));
                poller.routes.handed_off.forget(peer);
                engine.processes.peer(peer).is_disconnected.store(true, Relaxed);
                engine.processes.request_sweep();
            }
        });
    }

    /// Runs [`forget_unused`] now, unless the poller is in use.
    pub(crate) fn forget_unused_worlds(&self) {
        if let Some(mut poller) = self.poller.enter() {
            forget_unused(self, &mut poller);
        }
    }

    /// Whether the processes of `world` will send nothing before they reconnect.
    fn is_silent(&self, world: u32, has_sent: bool) -> bool {
        let peers = || self.processes.used_in(world).map(|peer| self.processes.peer(peer));
        let has_address = |peer: &Peer<Pt2pt>| lock(&peer.endpoint_address).is_some();
        let has_left =
            |peer: &Peer<Pt2pt>| peer.is_disconnected.load(Relaxed) || peer.is_dead.load(Relaxed);
        // One that sends without a wireup has a communicator whose creation failed here.
        peers().all(|peer| has_left(peer) || !has_sent && !has_address(peer))
            && (!has_sent || peers().any(has_address))
    }
}

/// Drops all that is kept for the worlds that no group, wireup or link refers to any more.
///
/// The caller has only just taken the poller, so nothing with an address waits in its inbox.
pub(super) fn forget_unused(
    engine: &Engine,
    VciPoller { routes, transports }: &mut VciPoller<Pt2pt>,
) {
    let (processes, Pt2pt { world_use, control, .. }) = (&engine.processes, &engine.protocols);
    for (name, world) in processes.unreferenced_worlds() {
        let is_idle = |peer| {
            let endpoint = processes.peer(peer).endpoint.enter();
            endpoint.is_some_and(|it| !it.is_linked() && it.is_quiet())
        };
        let has_sent = routes.worlds.contains_key(&name);
        let are_silent = || engine.is_silent(world, has_sent);
        let is_unused = are_silent() && processes.used_in(world).all(is_idle);
        if !is_unused || !processes.remove(name, || !world_use.has_wireup() && are_silent()) {
            continue;
        }
        for peer in processes.used_in(world) {
            let name = processes.name_of(peer);
            transports.iter_mut().for_each(|open| open.transport.forget(name));
            routes.handed_off.forget(peer);
            engine.with_endpoint(peer, move |_, endpoint| *endpoint = Endpoint::new(peer.into()));
        }
        control.forget_world(world);
        world_use.forget_world(world);
        routes.failures.forget_world(world);
        engine.chapters().for_each(|it| it.forget_world(routes, world));
        routes.worlds.remove(&name);
        processes.reset(world);
    }
}
