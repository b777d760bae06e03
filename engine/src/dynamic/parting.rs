//! Parting from other worlds, by disconnecting or by finalizing.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use crate::{
    Error, ErrorClass, Result,
    comm::Comm,
    post::{Content, Correspondent, Nothing, Subject, Tree},
    process::Address,
    protocol::Channel,
    request::Request,
    runtime::{Engine, until},
};

/// How often a wait for a process that may have ended in good order checks on it.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);

/// One member's view of every other, in two bits for each rank.
#[derive(serde::Serialize, serde::Deserialize)]
struct Ties(Vec<u8>);

impl Ties {
    /// It has no other use for that rank.
    const SPARE: u8 = 1;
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
        let (engine, group, context) = (self.engine().clone(), self.everybody(), self.id());
        let subject = self.tree(0, self.take_numbers(1)).subject;
        engine.await_release(Some(context)).await;
        for comm in self.local().into_iter().chain([&self]) {
            engine.lobby.unregister(comm.id());
        }
        let _disconnecting = engine.begin_disconnect(context);
        self.free_and_drain().await;

        let tree = Tree { engine: &engine, group: &group, leader: 0, subject };
        if !group.has_other_worlds() {
            return tree.share::<Nothing>(Ok(Vec::new())).await.map(drop);
        }
        let all = tree.share(Ok(vec![ties(&tree).await])).await?;
        let members = group.clone();
        engine.with_routes(move |_, routes| routes.faults.part_from(&members));
        let me = group.rank().unwrap_or_default() as usize;
        let subject = Subject::Parting { context: context.to_words() };
        let mut partings = Vec::new();
        for ((rank, peer), theirs) in group.addresses().enumerate().zip(&all) {
            let mine = |bit| all.get(me).is_some_and(|mine| mine.has(rank, bit));
            if mine(Ties::SPARE) && theirs.has(me, Ties::SPARE) {
                let other = Correspondent { peer, subject: subject.clone() };
                let written = mine(Ties::LINKED).then(|| other.write(&engine, &Ok(())));
                partings.push((other, written, theirs.has(me, Ties::LINKED)));
            }
        }
        for (other, written, will_write) in partings {
            // All that was to be sent has been, so losing the peer now loses nothing.
            if let Some(written) = written {
                let _ = written.await;
            }
            if will_write {
                let _ = other.read::<()>(&engine).await;
            }
            let channel = &engine.processes.peer(other.peer).channel;
            engine.query(channel, |engine, channel| engine.hang_up_if_unused(channel)).await;
            // The next link starts with a whole window.
            engine.processes.peer(other.peer).owed.store(0, Relaxed);
            engine.lobby.state().parted.push(other.peer);
        }
        engine.forget_parted();
        Ok(())
    }
}

/// This process's ties to the members, once its traffic with those it can spare has ended.
async fn ties(tree: &Tree<'_>) -> Ties {
    let (engine, mut ties) = (tree.engine, Ties(Vec::new()));
    for (rank, peer) in tree.group.addresses().enumerate() {
        if peer.world != 0 && !engine.lobby.has_use_for(peer) {
            let linked = engine.settle(peer).await || tree.neighbours().any(|it| it == peer);
            ties.set(rank, Ties::SPARE | if linked { Ties::LINKED } else { 0 });
        }
    }
    ties
}

impl Engine {
    /// Waits until nothing is in flight with `peer`, and says whether there is a link to it.
    async fn settle(&self, peer: Address) -> bool {
        let channel = &self.processes.peer(peer).channel;
        self.watch(channel, |_, it| it.is_quiet().then(|| it.is_linked())).await
    }

    /// Drops the link to a process of another world, unless something still needs it.
    pub(super) fn hang_up_if_unused(&self, channel: &mut Channel) {
        let lobby = self.lobby.state();
        if channel.peer().world != 0 && !lobby.has_use_for(channel.peer()) {
            channel.hang_up();
        }
    }

    /// The next letter from a process that may end in good order instead of writing it, which no
    /// transport reports until something is sent there.
    async fn read_from_stranger<T: Content>(&self, stranger: &Correspondent) -> Result<T> {
        let (watch, mut probed) = (self.stopwatch(), Duration::ZERO);
        let mut probe: Option<Request> = None;
        until(|| {
            if let Some(letter) = stranger.try_read(self) {
                return Some(letter);
            }
            let (waited, last) = (watch.elapsed(), probe.as_ref());
            if waited - probed >= PROBE_INTERVAL && last.is_none_or(|it| it.is_complete()) {
                (probe, probed) = (Some(self.probe_process(stranger.peer)), waited);
                // A link may take a message though it is closed, and say so only when it is asked.
                self.with_channel(stranger.peer, |engine, channel| channel.schedule(engine));
            }
            None
        })
        .await
    }

    /// Closes the ports, and ends the traffic with every connected process of another world.
    ///
    /// Each is told and must answer, because it would otherwise take this process for dead as soon
    /// as it had credit to return, perhaps with this process's last messages still unread.
    pub(crate) async fn leave_other_worlds(&self) {
        let ports: Vec<_> = self.lobby.endpoints().open_ports().collect();
        for port in ports {
            let _ = self.close_port_endpoint(port);
        }
        // It keeps the addresses below.
        let (mut connected, _meeting) = (Vec::new(), self.begin_meeting(None));
        for peer in self.processes.strangers() {
            if self.settle(peer).await {
                drop(Correspondent { peer, subject: Subject::Leaving }.write(self, &Ok(())));
                connected.push(Correspondent { peer, subject: Subject::Farewell });
            }
        }
        for other in connected {
            // An error means that it has gone first.
            let _ = self.read_from_stranger::<()>(&other).await;
            // If it is finalizing too, this process's own farewell has to leave.
            self.settle(other.peer).await;
        }
    }

    /// Answers a process that is finalizing, and sends it nothing after that.
    pub(crate) fn bid_farewell(&self, peer: Address) {
        let (engine, lease) = (self.shared(), self.processes.lease_of(peer));
        self.spawn_detached(async move {
            let _lease = lease;
            let farewell = Correspondent { peer, subject: Subject::Farewell };
            let _ = farewell.write(&engine, &Ok(())).await;
            let name = engine.processes.name_of(peer);
            let gone = Error::new(ErrorClass::ProcFailed, format_args!("{name} has finalized"));
            engine.mailbox.lose(peer, &gone);
            engine.with_channel(peer, move |_, channel| channel.fail(&gone));
            engine.with_routes(move |engine, routes| routes.faults.dismiss(engine, peer));
        });
    }
}
