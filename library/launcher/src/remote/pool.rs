//! An agent on each of many hosts, shared by any number of jobs. Losing one affects no other.

use std::{
    mem,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{
    Stderr,
    connection::{Connection, Shell},
    frame::Greeting,
    link::{Setup, ToChild, ToParent},
    raise_descriptor_limit,
};
use crate::{
    HostId, Order, Poller, Ready, Report,
    tree::{self, Down, Up},
};

/// How long the remote shells may take to exit at the end.
const CLOSE_TIME: Duration = Duration::from_secs(2);
/// An idle agent is pinged after this fraction of its timeout.
const PING_DIVISOR: u32 = 8;

/// The connections to the agents. Dropping it ends them, and their processes.
pub struct AgentPool {
    agents: Vec<Agent>,
    timeout: Duration,
    /// Those of lost hosts. They are killed last, to give their agents time to see the end of input.
    closed: Vec<Shell>,
}

/// What [`AgentPool::advance`] found.
pub enum Event {
    /// A host sent this.
    Report(HostId, Report),
    /// A host was lost. [`AgentPool::failure`] has the reason.
    Lost(HostId),
}

struct Agent {
    /// Or why it is lost.
    connection: Result<Connection, String>,
    /// The number of the last message sent.
    sent: u64,
    has_started: bool,
    last_received: Instant,
    outstanding_pings: u32,
}

impl AgentPool {
    /// Runs one command for each host, which must start an [`agent`](super::agent()). A host is
    /// lost once it has sent nothing for `timeout`, or for twice that during its login.
    pub fn start(commands: Vec<Command>, timeout: Duration) -> Self {
        raise_descriptor_limit();
        let start = |command| Agent {
            connection: Connection::open(command, Greeting::SameVersion, Stderr::Captured)
                .map(set_up)
                .map_err(|error| format!("{error:#}")),
            sent: 0,
            has_started: false,
            last_received: Instant::now(),
            outstanding_pings: 0,
        };
        Self { agents: commands.into_iter().map(start).collect(), timeout, closed: Vec::new() }
    }

    /// Whether the host's agent has ever been ready.
    pub fn has_started(&self, host: HostId) -> bool {
        self.agents[host].has_started
    }

    /// Why the host is lost, if it is.
    pub fn failure(&self, host: HostId) -> Option<&str> {
        self.agents[host].connection.as_ref().err().map(String::as_str)
    }

    /// Sends an order, unless the host is lost.
    pub fn send(&mut self, host: HostId, order: &Order) {
        self.agents[host].send(order.clone());
    }

    /// Pings every host.
    pub fn ping_all(&mut self) {
        self.agents.iter_mut().for_each(Agent::ping);
    }

    /// Whether every host has replied to its pings, or is lost.
    pub fn has_all_pongs(&self) -> bool {
        self.agents.iter().all(|it| it.outstanding_pings == 0 || it.connection.is_err())
    }

    /// Restarts the timeouts, after this process was stopped.
    pub fn reset_timeouts(&mut self, now: Instant) {
        self.agents.iter_mut().for_each(|agent| agent.last_received = now);
    }

    /// Has `poller` wake when [`Self::advance`] has something to do.
    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        for agent in &self.agents {
            if let Ok(connection) = &agent.connection {
                connection.watch(poller);
                poller.wake_at(Some(agent.deadline(self.timeout)));
            }
        }
    }

    /// Sends and receives what it can, and applies the timeouts.
    pub fn advance(&mut self, ready: &Ready, now: Instant) -> Vec<Event> {
        let mut events = Vec::new();
        for host in 0..self.agents.len() {
            match self.agents[host].advance(ready, now, self.timeout) {
                Ok(reports) => events.extend(reports.into_iter().map(|it| Event::Report(host, it))),
                Err(error) => {
                    self.disconnect(host, format!("{error:#}"));
                    events.push(Event::Lost(host));
                }
            }
        }
        events
    }

    /// Closes a host's connection, which ends its agent and its processes. It is then lost.
    pub fn disconnect(&mut self, host: HostId, reason: String) {
        let connection = &mut self.agents[host].connection;
        if connection.is_ok() {
            self.closed
                .extend(mem::replace(connection, Err(reason)).ok().and_then(Connection::close));
        }
    }
}

/// Makes the agent a leaf that caches nothing, since no job could tell it what to drop.
fn set_up(mut connection: Connection) -> Connection {
    connection.send(&ToChild::Setup { agent: 0, is_adoptable: false, setup: Setup::default() });
    connection
}

fn reports_in(message: ToParent) -> impl Iterator<Item = Report> {
    let events = match message {
        ToParent::Tree(Up::Events { events, .. }) => events,
        _ => Vec::new(),
    };
    events.into_iter().filter_map(|event| match event {
        tree::Event::Report(report) => Some(report),
        _ => None,
    })
}

impl Agent {
    fn send(&mut self, order: Order) {
        self.sent += 1;
        let commands = vec![tree::Command::Order(order)];
        let message = Down::Commands { route: Vec::new(), number: self.sent, ack: 0, commands };
        self.connection.iter_mut().for_each(|it| it.send(&ToChild::Tree(message.clone())));
    }

    fn ping(&mut self) {
        self.outstanding_pings += 1;
        self.send(Order::Ping);
    }

    fn limit(&self, timeout: Duration) -> Duration {
        if self.has_started { timeout } else { 2 * timeout }
    }

    /// When it is next pinged, or with a ping outstanding, lost.
    fn deadline(&self, timeout: Duration) -> Instant {
        let divisor = if self.outstanding_pings == 0 { PING_DIVISOR } else { 1 };
        self.last_received + self.limit(timeout) / divisor
    }

    fn advance(&mut self, ready: &Ready, now: Instant, timeout: Duration) -> Result<Vec<Report>> {
        let (limit, is_due) = (self.limit(timeout), self.deadline(timeout) <= now);
        let Ok(connection) = &mut self.connection else { return Ok(Vec::new()) };
        let reports: Vec<_> = connection.advance(ready)?.into_iter().flat_map(reports_in).collect();
        if !reports.is_empty() {
            (self.has_started, self.last_received) = (true, now);
            let pongs = reports.iter().filter(|report| **report == Report::Pong).count();
            self.outstanding_pings = self.outstanding_pings.saturating_sub(pongs as u32);
        } else if is_due && self.outstanding_pings > 0 {
            return Err(connection.error(format_args!("it has not answered for {limit:.0?}")));
        } else if is_due {
            self.ping();
        }
        Ok(reports)
    }
}

impl Drop for AgentPool {
    fn drop(&mut self) {
        // The shells of lost hosts would not exit by themselves.
        self.closed.clear();
        let connections = self.agents.drain(..).filter_map(|agent| agent.connection.ok());
        Shell::wait_for_all(connections.filter_map(Connection::close).collect(), CLOSE_TIME);
    }
}
