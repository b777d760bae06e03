//! The agent: a [`Host`] that takes its orders from a parent, and relays for its children.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Read, Write},
    net::Shutdown,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    thread,
    time::Instant,
};

use anyhow::{Result, bail, ensure};
use twill_bootstrap::pmi::listener::connect;

use super::{
    callback,
    children::{Arrival, Children, Lease},
    frame::{self, Channel, Greeting},
    heartbeat::{Heartbeat, TIME_SLICE},
    link::{Setup, ToChild, ToParent},
    listener::Listener,
    step,
};
use crate::{
    Host, Order, Poller, Ready, Report, Signals,
    signals::restore_sigchld,
    tree::{AgentId, Event, Relay, RelayAction},
};

/// The only argument of a program that is to call [`agent`].
pub const AGENT_FLAG: &str = "--remote-agent";
/// The only argument of a program that is to call [`listening_agent`].
pub const LISTENING_AGENT_FLAG: &str = "--listening-agent";
/// Precedes the only other argument of a program that is to call [`calling_agent`].
pub const CALLING_AGENT_FLAG: &str = "--calling-agent";
/// How many unsent bytes stop the reading of the ranks' output.
const MAX_BACKLOG: usize = 256 << 10;

/// Runs an agent whose parent is on standard input and output, until the job is over.
pub fn agent() -> Result<()> {
    serve_parent(
        io::stdin().as_fd().try_clone_to_owned()?,
        io::stdout().as_fd().try_clone_to_owned()?,
    )
}

/// Runs an agent that connects to the parent that `file` names.
pub fn calling_agent(file: &Path) -> Result<()> {
    // Before the setup, since a process that only passes on a link gets none.
    let _signals = Signals::install()?;
    let socket = callback::connect(file)?;
    serve_parent(socket.try_clone()?.into(), socket.into())
}

/// Runs an agent that announces on standard output where it listens for its parent. Until one has
/// come, it ends with its standard input.
pub fn listening_agent() -> Result<()> {
    // Slurm sends a job's signals to all its processes. The ranks decide what follows from them.
    let _signals = Signals::install()?;
    let (mut listener, endpoint) = Listener::network()?;
    step::announce(&endpoint)?;
    let stdin = io::stdin();
    loop {
        let mut poller = Poller::default();
        poller.readable(&stdin);
        listener.watch(&mut poller);
        let ready = poller.wait()?;
        if ready.contains(&stdin) {
            return Ok(());
        }
        if let Some(socket) = listener.accept(&ready)
            && let Some(ToChild::Setup { agent, is_adoptable, setup }) = frame::read_one(&socket)?
        {
            let parent = Channel::on_socket(socket, Greeting::None)?;
            return Agent::new(agent, setup, parent, is_adoptable.then_some(listener)).run();
        }
    }
}

fn serve_parent(source: OwnedFd, sink: OwnedFd) -> Result<()> {
    let mut sink = File::from(sink);
    sink.write_all(&frame::greeting())?;
    match frame::read_one(&source)? {
        None => Ok(()),
        Some(ToChild::Adopt(address)) => pass_on(&address, source.into(), sink),
        Some(ToChild::Setup { agent, is_adoptable, setup }) => {
            let _signals = setup.is_scheduled.then(Signals::install).transpose()?;
            let listener = is_adoptable.then(Listener::local).transpose()?;
            let parent = Channel::new(source, sink.into(), Greeting::None)?;
            Agent::new(agent, setup, parent, listener).run()
        }
        Some(_) => bail!("its parent did not set it up"),
    }
}

/// Joins a parent to the agent at `address`, until either closes its end.
fn pass_on(address: &str, from_parent: File, mut to_parent: File) -> Result<()> {
    let Ok(agent) = connect(address) else {
        return Ok(to_parent.write_all(&frame::encode(&ToParent::NoAgent))?);
    };
    let to_agent = agent.try_clone()?;
    thread::spawn(move || {
        copy(from_parent, &to_agent);
        _ = to_agent.shutdown(Shutdown::Both);
    });
    copy(agent, to_parent);
    Ok(())
}

/// Not `io::copy`, whose `splice` keeps a pipe locked against its other end while it waits.
fn copy(mut source: impl Read, mut sink: impl Write) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = source.read(&mut buffer)
        && sink.write_all(&buffer[..count]).is_ok()
    {}
}

struct Agent {
    /// An adoptable agent may have none for a while.
    parent: Option<Channel>,
    /// Present if it is adoptable.
    listener: Option<Listener>,
    /// Present in a fault-tolerant job.
    heartbeat: Option<Heartbeat>,
    parent_is_full: bool,
    relay: Relay,
    host: Host,
    /// Those that the host has had no time for yet.
    orders: VecDeque<Order>,
    children: Children,
}

/// Why an agent ends.
#[derive(PartialEq)]
enum End {
    JobIsOver,
    ParentIsLost,
}

fn new_relay(id: AgentId, setup: &Setup, listener: Option<&Listener>) -> Relay {
    let mut relay = Relay::new(id, setup.caches_lookups, setup.timeout.is_some());
    relay.push(Event::Started(listener.map(Listener::address)));
    relay.report(Report::ready());
    relay
}

impl Agent {
    fn new(id: AgentId, setup: Setup, parent: Channel, listener: Option<Listener>) -> Self {
        restore_sigchld();
        if listener.is_some() {
            // A remote shell that execs the agent would pass on its death with the parent.
            _ = rustix::process::set_parent_process_death_signal(None);
        }
        let mut host = Host::dedicated(setup.output());
        host.execute(Order::Prepare(setup.environment.clone(), setup.output()));
        let relay = new_relay(id, &setup, listener.as_ref());
        let heartbeat = setup.timeout.map(|timeout| Heartbeat::new(timeout, Instant::now()));
        let children = Children::new(setup, Lease::Suspended);
        Self {
            parent: Some(parent),
            listener,
            heartbeat,
            parent_is_full: false,
            relay,
            host,
            orders: VecDeque::new(),
            children,
        }
    }

    fn run(mut self) -> Result<()> {
        let end = self.serve();
        // The ranks end first, since the launcher may announce that they have.
        drop(self.host);
        self.children.close(matches!(end, Ok(End::JobIsOver)));
        end.map(drop)
    }

    fn serve(&mut self) -> Result<End> {
        let (mut frames, mut now) = (Vec::new(), Instant::now());
        loop {
            for frame in frames {
                if frame == ToChild::Exit {
                    return Ok(End::JobIsOver);
                }
                self.handle(frame, now);
            }
            let has_expired = self.heartbeat.as_ref().is_some_and(|it| it.has_expired(now));
            ensure!(!has_expired, "the launcher is silent, so the ranks here are killed");
            if self.parent.is_none() && self.listener.is_none() {
                return Ok(End::ParentIsLost);
            }
            self.act(now);
            let ready = self.wait()?;
            now = Instant::now();
            self.host.advance(&ready).into_iter().for_each(|report| self.relay.report(report));
            for (child, arrival) in self.children.advance(&ready, now) {
                match arrival {
                    Arrival::Message(message) => self.relay.receive_from_child(child, message),
                    Arrival::Link(event) => self.relay.push(Event::Link(child, event)),
                }
            }
            frames = self.receive(&ready, now)?;
        }
    }

    fn handle(&mut self, frame: ToChild, now: Instant) {
        match frame {
            ToChild::Tree(message) => self.relay.receive_from_parent(message),
            ToChild::Throttle(is_full) => self.parent_is_full = is_full,
            ToChild::Lease(length) => {
                let expiry = length.map(|length| now + length);
                self.heartbeat.iter_mut().for_each(|heartbeat| heartbeat.expiry = expiry);
                self.children.set_lease(expiry.map_or(Lease::Suspended, Lease::Until), now);
            }
            // Its first parent was lost before the root heard of it.
            ToChild::Setup { agent, setup, .. } => {
                self.relay = new_relay(agent, &setup, self.listener.as_ref())
            }
            ToChild::Adopt(_) | ToChild::Exit => {}
        }
    }

    fn act(&mut self, now: Instant) {
        self.relay.flush();
        if self.heartbeat.as_mut().is_some_and(|heartbeat| heartbeat.take_due(now)) {
            self.relay.acknowledge();
            self.parent.iter_mut().for_each(|parent| parent.enqueue(&ToParent::Heartbeat));
        }
        while let Some(action) = self.relay.next_action() {
            match (action, &mut self.parent) {
                (RelayAction::SendUp(message), Some(parent)) => {
                    parent.enqueue(&ToParent::Tree(message))
                }
                // The next parent asks for it again.
                (RelayAction::SendUp(_), None) => {}
                (RelayAction::Link(action), _) => self.children.perform(action, now),
                (RelayAction::Execute(order), _) => self.orders.push_back(order),
            }
        }
        self.parent.iter_mut().for_each(|parent| parent.queue.flush());
        let is_full = self.parent.as_ref().is_none_or(|it| it.queue.backlog() > MAX_BACKLOG);
        self.children.throttle(is_full || self.parent_is_full);
        self.host.execute(Order::Throttle(is_full || self.parent_is_full));
        // The children get their orders before this host takes the time to start its ranks.
        self.children.flush();
        let end = Instant::now() + TIME_SLICE;
        while let Some(order) = self.orders.pop_front() {
            self.host.execute(order);
            if end <= Instant::now() {
                break;
            }
        }
    }

    fn wait(&self) -> io::Result<Ready> {
        let mut poller = Poller::default();
        poller.wake_at((!self.orders.is_empty()).then(Instant::now));
        self.parent.iter().for_each(|parent| parent.watch(&mut poller));
        self.listener.iter().for_each(|listener| listener.watch(&mut poller));
        self.heartbeat.iter().for_each(|heartbeat| heartbeat.watch(&mut poller));
        self.host.watch(&mut poller);
        self.children.watch(&mut poller);
        poller.wait()
    }

    /// The parent's new frames. It notices a parent that is lost, and one that replaces it.
    fn receive(&mut self, ready: &Ready, now: Instant) -> Result<Vec<ToChild>> {
        let frames =
            self.parent.as_mut().map(|parent| parent.advance(ready)).transpose()?.flatten();
        if frames.is_none() || self.parent.as_ref().is_some_and(|it| it.queue.is_broken()) {
            self.parent = None;
            self.heartbeat.iter_mut().for_each(|heartbeat| heartbeat.lose_parent(now));
        }
        if let Some(socket) = self.listener.as_mut().and_then(|listener| listener.accept(ready)) {
            self.parent = Some(Channel::on_socket(socket, Greeting::None)?);
            self.relay.push(Event::Adopted);
        }
        Ok(frames.unwrap_or_default())
    }
}
