//! Disconnecting from other worlds, in `MPI_Comm_disconnect` or in finalizing.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::{DynamicProcesses, Exchange, ports};
use crate::{
    Result,
    collective::Order,
    comm::Comm,
    group::Address,
    pt2pt::{ControlPeer, Engine, Evidence, Nothing, Tree},
    worker::{Request, until},
};

/// How often a wait for a process that may have ended cleanly probes it.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);

/// One member's view of every other, in two bits for each rank.
#[derive(serde::Serialize, serde::Deserialize)]
struct PeerUse(Vec<u8>);

impl PeerUse {
    /// It has no other use for that rank.
    const UNNEEDED: u8 = 1;
    /// It has a link to that rank.
    const LINKED: u8 = 2;

    fn set(&mut self, rank: usize, bits: u8) {
        self.0.resize(self.0.len().max(rank / 4 + 1), 0);
        self.0[rank / 4] |= bits << (rank % 4 * 2);
    }

    fn has(&self, rank: usize, bit: u8) -> bool {
        self.0.get(rank / 4).is_some_and(|byte| byte >> (rank % 4 * 2) & bit != 0)
    }
}

impl Comm {
    /// Waits until every member has called this and its messages have ended, and frees the
    /// communicator. Members of different worlds that share no other one release their links.
    pub async fn disconnect(self) -> Result<()> {
        let (engine, group, context) = (self.engine().clone(), self.all_members(), self.id());
        let topic = self.tree(0, self.take_numbers(Order::Blocking, 1)).topic;
        engine.await_chapters(Some(context)).await;
        for comm in self.local().into_iter().chain([&self]) {
            engine.protocols.world_use.unregister(comm.id());
        }
        let _disconnecting = engine.begin_disconnect(context);
        self.free_and_drain().await;

        let tree = Tree { engine: &engine, group: &group, leader: 0, topic };
        if !group.has_other_worlds() {
            return tree.share::<Nothing>(Ok(Vec::new())).await.map(drop);
        }
        let all = tree.share(Ok(vec![peer_use(&tree).await])).await?;
        let members = group.clone();
        engine.with_routes(move |engine, routes| {
            engine.chapters().for_each(|it| it.disconnected(routes, &members));
        });
        let me = group.rank().unwrap_or_default() as usize;
        let topic = Exchange::Disconnect.topic(&engine, context.to_words());
        let mut closing = Vec::new();
        for ((rank, peer), theirs) in group.addresses().enumerate().zip(&all) {
            let mine = |bit| all.get(me).is_some_and(|mine| mine.has(rank, bit));
            if mine(PeerUse::UNNEEDED) && theirs.has(me, PeerUse::UNNEEDED) {
                engine.processes.peer(peer).is_disconnecting.store(true, Relaxed);
                let other = ControlPeer { peer, topic: topic.clone() };
                let written = mine(PeerUse::LINKED).then(|| other.write(&engine, &Ok(())));
                closing.push((other, written, theirs.has(me, PeerUse::LINKED)));
            }
        }
        for (other, written, will_write) in closing {
            // All that was to be sent has been, so losing the peer now loses nothing.
            if let Some(written) = written {
                let _ = written.await;
            }
            if will_write {
                let _ = other.read::<()>(&engine).await;
            }
            let endpoint = &engine.processes.peer(other.peer).endpoint;
            // A link that has not heard of its last message would take it along, and the peer would
            // wait for ever. Only advancing it shows that, or has another transport resend it.
            engine.with(endpoint, |engine, it| {
                if it.is_linked() {
                    it.schedule(engine);
                }
            });
            flush(&engine, other.peer).await;
            engine.query(endpoint, |engine, endpoint| engine.close_if_unused(endpoint)).await;
            // The next link starts with the floor of credit.
            engine.processes.peer(other.peer).account.run(|it| *it = Default::default());
            engine.protocols.world_use.mark_disconnected(other.peer);
        }
        engine.forget_disconnected();
        Ok(())
    }
}

/// This process's use of each member, once its traffic with the unneeded ones has ended.
async fn peer_use(tree: &Tree<'_>) -> PeerUse {
    let (engine, mut peer_use) = (tree.engine, PeerUse(Vec::new()));
    for (rank, peer) in tree.group.addresses().enumerate() {
        if peer.world != 0 && !engine.protocols.world_use.needs(peer) {
            let linked = flush(engine, peer).await || tree.neighbours().any(|it| it == peer);
            peer_use.set(rank, PeerUse::UNNEEDED | if linked { PeerUse::LINKED } else { 0 });
        }
    }
    peer_use
}

/// Waits until nothing is in flight with `peer`, and returns whether there is a link to it.
async fn flush(engine: &Engine, peer: Address) -> bool {
    let endpoint = &engine.processes.peer(peer).endpoint;
    engine.query_until(endpoint, |_, it| it.is_quiet().then(|| it.is_linked())).await
}

/// Waits for a message from a process that may end cleanly instead of sending it, which no
/// transport reports until something is sent there.
async fn read_while_probing(engine: &Engine, other: &ControlPeer) -> Result<()> {
    let (mut timer, mut probe) = (engine.timer(PROBE_INTERVAL), Request::succeeded());
    until(|| {
        let message = other.try_read(engine);
        if message.is_none() && timer.has_expired() {
            timer = engine.timer(PROBE_INTERVAL);
            if probe.is_complete() {
                probe = engine.probe_process(other.peer);
                // A link may take a message though it is closed, and report that only when it is
                // advanced.
                engine.with_endpoint(other.peer, |engine, endpoint| endpoint.schedule(engine));
            }
        }
        message
    })
    .await
}

/// Closes the ports, and ends the traffic with every connected process of another world.
///
/// Each is notified and must acknowledge, because it would otherwise take this process for dead as soon
/// as it had credit to return, perhaps with this process's last messages still unread.
pub(crate) async fn leave_other_worlds(engine: &Engine) {
    let open: Vec<_> = ports(engine).open_ports().collect();
    for port in open {
        let _ = engine.close_port_endpoint(port);
    }
    // It keeps the addresses below.
    let (mut connected, _wireup) = (Vec::new(), engine.begin_wireup(None));
    for peer in engine.processes.foreign_peers() {
        if flush(engine, peer).await {
            drop(engine.send_to_handler::<DynamicProcesses>(peer, ()));
            connected
                .push(ControlPeer { peer, topic: Exchange::FinalizeAck.topic(engine, [0; 2]) });
        }
    }
    for other in connected {
        // An error means that it has gone first.
        let _ = read_while_probing(engine, &other).await;
        // If it is finalizing too, this process's own acknowledgement must be sent.
        flush(engine, other.peer).await;
    }
}

/// Acknowledges a process that is finalizing, and sends it nothing after that.
pub(super) fn acknowledge_finalize(engine: &Engine, peer: Address) {
    let (shared, world_ref) = (engine.shared(), engine.processes.world_ref_of(peer));
    engine.spawn_detached(async move {
        let topic = Exchange::FinalizeAck.topic(&shared, [0; 2]);
        let _ = ControlPeer { peer, topic }.write(&shared, &Ok(())).await;
        shared.with_routes(move |engine, routes| {
            routes.peer_ended(engine, peer, Evidence::Finalized);
            drop(world_ref);
        });
    });
}
