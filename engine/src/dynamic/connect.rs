//! Ports: opening them, and connecting and accepting through them.

use std::{sync::Arc, time::Duration};

use twill_transport::Kind;

use super::{lobby::Meeting, port::Port};
use crate::{
    Error, ErrorClass, Info, Result,
    comm::{Comm, Conference},
    error::fail,
    post::{self, Correspondent, Subject, Tree},
    process::{Address, Card},
    runtime::{Engine, lock, until},
};

/// How long a connect waits to be accepted, unless its hint says otherwise.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(180);

/// The other group's leader, and what keeps the link to it until the communicator does.
type Contact<'a> = (Correspondent, Meeting<'a>);

fn port_error(reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorClass::Port, reason)
}

fn closed() -> Error {
    port_error("the port is closed; ask its owner for the name of an open one")
}

impl Engine {
    /// Opens a port, and gives its name. Whoever has the name can connect to this job.
    pub async fn open_port(&self) -> String {
        let card = self.outward_card().await;
        let mut lobby = self.lobby.state();
        let number = lobby.next_number();
        lobby.ports.insert(number, Default::default());
        Port::new(number, &card).to_string()
    }

    /// Closes a port that this process opened. Those who wait at it get an error.
    pub async fn close_port(&self, name: &str) -> Result<()> {
        self.close_numbered(self.own_port(name)?).await
    }

    pub(super) async fn close_numbered(&self, number: u64) -> Result<()> {
        let callers = self.lobby.state().ports.remove(&number).ok_or_else(closed)?;
        // Another thread may be accepting at it.
        self.rouse();
        for caller in callers {
            self.turn_away(caller).await;
        }
        self.forget_parted();
        Ok(())
    }

    fn own_port(&self, name: &str) -> Result<u64> {
        let Port { number, owner } = Port::parse(name)?;
        if owner.identity != self.job().identity {
            fail!(Port, "the port belongs to {}, which alone can use it so", owner.identity.name);
        }
        Ok(number)
    }

    /// Puts a caller in the queue of a port, or turns it away.
    pub(crate) fn hear_knock(&self, peer: Address, port: u64, body: &[u8]) {
        let caller = post::open(body).and_then(|(number, card): (u64, Vec<u8>)| {
            let card = Card::decode(&card)?;
            let subject = Subject::Call { caller: card.identity.name.bits(), number };
            Ok(Correspondent { peer: self.admit(card)?, subject })
        });
        // Without a card that can be used there is no way to answer, and the caller times out.
        let Some(caller) = caller.ok().filter(|caller| caller.peer == peer) else { return };
        let mut lobby = self.lobby.state();
        if let Some(callers) = lobby.ports.get_mut(&port) {
            return callers.push_back(caller);
        }
        drop(lobby);
        let engine = self.shared();
        self.spawn_detached(async move { engine.turn_away(caller).await });
    }

    async fn turn_away(&self, caller: Correspondent) {
        let _meeting = self.begin_meeting(Some(caller.peer));
        // A caller that has gone needs no answer.
        let _ = caller.write::<()>(self, &Err(closed())).await;
    }

    /// Waits for a caller that is still there, and welcomes it, for as long as there is `hope`.
    async fn answer(&self, name: &str, hope: impl Fn() -> Result<()>) -> Result<Contact<'_>> {
        let (port, card) = (self.own_port(name)?, self.outward_card().await.encode());
        loop {
            let next = || match self.lobby.state().ports.get_mut(&port) {
                Some(callers) => callers.pop_front().map(Ok),
                None => Some(Err(closed())),
            };
            let caller = until(|| next().or_else(|| hope().err().map(Err))).await?;
            let meeting = self.begin_meeting(Some(caller.peer));
            drop(caller.write(self, &Ok(card.clone())));
            if let Some(Ok(())) = self.read_from_stranger(&caller, |_| false).await {
                return Ok((caller, meeting));
            }
        }
    }

    /// Knocks at a port, and waits to be welcomed.
    async fn call(
        &self,
        name: &str,
        timeout: Option<Duration>,
        tree: &Tree<'_>,
    ) -> Result<Contact<'_>> {
        tree.check()?;
        let Port { number: port, owner: sketch } = Port::parse(name)?;
        let peer = self.address_for(sketch.identity)?;
        self.start_afresh(peer);
        let meeting = self.begin_meeting(Some(peer));
        if peer.world != 0 {
            lock(&self.processes.peer(peer).card).get_or_insert_with(|| Arc::new(sketch));
        }
        let (card, number) = (self.outward_card().await, self.lobby.state().next_number());
        let subject = Subject::Call { caller: card.identity.name.bits(), number };
        let (owner, door) = (Correspondent { peer, subject }, Subject::Knock { port });
        let knock = Correspondent { peer, subject: door }.write(self, &Ok((number, card.encode())));

        let gives_up = |waited| timeout.is_some_and(|it| waited >= it) || tree.check().is_err();
        let welcome = match self.read_from_stranger::<Vec<u8>>(&owner, gives_up).await {
            Some(Ok(card)) => self.take_welcome(peer, &card).await,
            Some(Err(error)) if error.class() == ErrorClass::Port => return Err(error),
            Some(Err(error)) => {
                fail!(Port, "the port's owner has ended or is out of reach: {error}")
            }
            None => tree.check().and(Err(port_error(format_args!(
                "nobody accepted at the port within {:?}; the hint \"timeout\" gives the seconds \
                 to wait",
                timeout.unwrap_or_default()
            )))),
        };
        if welcome.is_ok() || knock.is_complete() {
            // The owner goes on only if this says so. If it is lost, the next step tells.
            let _ = owner.write(self, &welcome).await;
        }
        welcome.map(|()| (owner, meeting))
    }

    /// Takes the owner's whole card, and leaves a link that only a short port name made necessary.
    async fn take_welcome(&self, peer: Address, card: &[u8]) -> Result<()> {
        let (before, card) = (self.card_of(peer).await?, Card::decode(card)?);
        let used = self.transport_to(peer).await?;
        let is_new = |kind| card.contact(kind).is_some() && before.contact(kind).is_none();
        let can_do_better = [Kind::Shm, Kind::Verbs].into_iter().any(|it| it < used && is_new(it));
        self.admit(card)?;
        if can_do_better && !self.lobby.state().comms.values().any(|it| it.contains(peer)) {
            let channel = &self.processes.peer(peer).channel;
            self.watch(channel, |_, it| it.is_quiet().then(|| it.hang_up())).await;
        }
        Ok(())
    }
}

/// Ends a meeting to which the leader has brought a `contact`, or an error for all.
async fn conclude(tree: Tree<'_>, contact: Option<Result<Contact<'_>>>) -> Result<Comm> {
    let (counterpart, _meeting) = match contact {
        Some(Ok((counterpart, meeting))) => (Some(Ok(counterpart)), Some(meeting)),
        Some(Err(error)) => (Some(Err(error)), None),
        None => (None, None),
    };
    Conference { tree, counterpart }.join().await
}

/// Only the leader's `port` counts, and the `caller` that it expects, if it knows.
pub(super) async fn accept(
    tree: Tree<'_>,
    port: Result<&str>,
    caller: Option<Address>,
) -> Result<Comm> {
    let engine = tree.engine;
    let hope = || {
        if caller.is_some_and(|caller| engine.processes.is_dead(caller)) {
            fail!(ProcFailed, "rank 0 of the spawned world died before it had met its parents");
        }
        tree.check()
    };
    let contact =
        if tree.leads() { Some(async { engine.answer(port?, hope).await }.await) } else { None };
    conclude(tree, contact).await
}

/// Only the leader's `port` and `timeout` count.
pub(super) async fn connect(
    tree: Tree<'_>,
    port: &str,
    timeout: Result<Option<Duration>>,
) -> Result<Comm> {
    let engine = tree.engine;
    let contact = if tree.leads() {
        Some(async { engine.call(port, timeout?, &tree).await }.await)
    } else {
        None
    };
    conclude(tree, contact).await
}

fn timeout_in(hints: &Info) -> Result<Option<Duration>> {
    let Some(text) = hints.get("timeout") else { return Ok(Some(DEFAULT_TIMEOUT)) };
    match text.trim().parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok()) {
        Some(timeout) => Ok(Some(timeout).filter(|it| !it.is_zero())),
        None => fail!(InfoValue, "timeout is \"{text:.40}\"; give seconds, or 0 for no limit"),
    }
}

impl Comm {
    /// Waits for a group to connect to `port`, which the member with rank `root` has opened and
    /// alone has to give.
    pub async fn accept(&self, port: &str, root: u32) -> Result<Self> {
        accept(self.delegation(root)?, Ok(port), None).await
    }

    /// Connects to the group that accepts at `port`. Only the port and the hints of the member
    /// with rank `root` count. The hint `timeout` gives the seconds to wait for that group.
    pub async fn connect(&self, port: &str, hints: &Info, root: u32) -> Result<Self> {
        connect(self.delegation(root)?, port, timeout_in(hints)).await
    }
}

#[cfg(test)]
mod tests {
    use twill_transport::{Identity, JobKey, ProcessName, WorldName};

    use super::*;
    use crate::runtime::Threads;

    #[test]
    fn a_job_that_has_drawn_the_name_of_a_known_world_is_refused() {
        // SAFETY: only this thread uses it.
        let engine = unsafe { Engine::from_environment(Threads::OneAtATime) }.unwrap();
        let own = engine.job().identity.name;
        let other = ProcessName::new(WorldName::from_bits(own.world().bits() + 1), 0);
        engine.address_for(Identity { name: other, key: JobKey([1; 16]) }).unwrap();
        for name in [own, other] {
            let twin = Card::sketch(Identity { name, key: JobKey([2; 16]) }, Vec::new());
            let (port, alone) = (Port::new(1, &twin).to_string(), Comm::alone(&engine));
            let error = engine.block_on(alone.connect(&port, &Info::new(), 0)).err().unwrap();
            assert_eq!(error.class(), ErrorClass::Port);
            assert!(error.to_string().contains("two different jobs"), "{error}");
        }
    }
}
