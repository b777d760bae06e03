//! The connection from a parent to one agent, and the frames on it.

use std::{ffi::OsString, mem, os::fd::OwnedFd, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use rustix::{io::Errno, net::sockopt};
use serde::{Deserialize, Serialize};
use twill_transport::JobKey;

use super::{
    Stderr,
    callback::Callback,
    connection::{Connection, Shell},
    frame::{self, Channel, Greeting},
    socket::connect,
};
use crate::{
    Output, Poller, Ready,
    tree::{AgentId, Contact, Down, Endpoint, Up},
};

/// What is the same for all agents of a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    /// The launcher's variables, for ranks and for remote shells.
    pub environment: Vec<(OsString, OsString)>,
    /// The launcher's working directory, for remote shells.
    pub directory: OsString,
    pub is_terminal: bool,
    /// How long an agent of a fault-tolerant job may be silent.
    pub timeout: Option<Duration>,
    pub caches_lookups: bool,
    /// Whether a scheduler starts the agents. It sends them the job's signals, which they outlive
    /// so that the ranks can handle those.
    pub is_scheduled: bool,
}

impl Setup {
    pub fn output(&self) -> Output {
        if self.is_terminal { Output::RelayedToTerminal } else { Output::Relayed }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToChild {
    /// The first frame to a new agent.
    Setup {
        agent: AgentId,
        is_adoptable: bool,
        setup: Setup,
    },
    /// The first frame to a process that is to pass the rest on to the agent at this address.
    Adopt(String),
    /// Stops or resumes the reading of output, in the whole subtree.
    Throttle(bool),
    /// How long the agent may run without another. `None` is for a job that has not started, or is being stopped.
    Lease(Option<Duration>),
    /// The job is over.
    Exit,
    Tree(Down),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToParent {
    /// The first frame on a socket: the agent's token.
    Token([u8; 16]),
    /// The reply to [`ToChild::Adopt`] where the agent has ended.
    NoAgent,
    Heartbeat,
    Tree(Up),
}

/// The error of a link whose agent is known to have ended.
#[derive(Debug, thiserror::Error)]
#[error("the connection to it was lost: its agent has ended")]
pub struct HasEnded;

pub struct Link {
    state: State,
    /// The frames that wait until the other end is known to be the agent.
    held: Vec<u8>,
    /// The command of a [`State::Calling`], which runs as long as the agent.
    starter: Option<Shell>,
}

enum State {
    Shell(Connection),
    Calling(Callback),
    Connecting(OwnedFd, Endpoint),
    /// With the token that is still to come, since another program may have the agent's port.
    Socket(Channel, Option<JobKey>),
}

impl Link {
    pub fn open(contact: Contact, setup: &Setup) -> Result<Self> {
        let command = |words: Vec<OsString>| {
            let (program, arguments) = words.split_first().context("there is no remote shell")?;
            let mut command = Command::new(program);
            command.args(arguments).envs(setup.environment.iter().cloned());
            if Path::new(&setup.directory).is_dir() {
                command.current_dir(&setup.directory);
            }
            anyhow::Ok(command)
        };
        let (state, starter) = match contact {
            Contact::Command(words) => {
                let (greeting, stderr) = (Greeting::SameVersion, Stderr::Inherited);
                (State::Shell(Connection::open(command(words)?, greeting, stderr)?), None)
            }
            Contact::Callback(words) => {
                let (callback, starter) = Callback::start(command(words)?)?;
                (State::Calling(callback), Some(starter))
            }
            Contact::Socket(endpoint) => {
                let address = endpoint.address;
                let socket = connect(address).with_context(|| format!("cannot reach {address}"))?;
                (State::Connecting(socket, endpoint), None)
            }
        };
        Ok(Self { state, held: Vec::new(), starter })
    }

    /// What it goes through, for an error message.
    pub fn name(&self) -> &str {
        match &self.state {
            State::Shell(connection) => connection.name(),
            State::Calling(callback) => callback.name(),
            State::Connecting(..) | State::Socket(..) => "TCP",
        }
    }

    pub fn is_established(&self) -> bool {
        match &self.state {
            State::Shell(connection) => connection.is_established(),
            State::Calling(_) | State::Connecting(..) => false,
            State::Socket(_, token) => token.is_none(),
        }
    }

    pub fn enqueue(&mut self, message: &ToChild) {
        self.held.extend(frame::encode(message));
    }

    /// Writes what it can, and returns whether that was all that an agent is there to take.
    pub fn flush(&mut self) -> bool {
        let is_established = self.is_established();
        let queue = match &mut self.state {
            State::Shell(connection) => &mut connection.channel().queue,
            State::Socket(channel, None) => &mut channel.queue,
            _ => return true,
        };
        queue.push(&mem::take(&mut self.held));
        queue.backlog() == 0 || !is_established
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        match &self.state {
            State::Shell(connection) => connection.watch(poller),
            State::Calling(callback) => callback.watch(poller),
            State::Connecting(socket, _) => poller.writable(socket),
            State::Socket(channel, _) => channel.watch(poller),
        }
    }

    /// The frames that have arrived. An error means that the link is lost.
    pub fn advance(&mut self, ready: &Ready) -> Result<Vec<ToParent>> {
        let mut frames = Vec::new();
        match &mut self.state {
            State::Shell(connection) => frames = connection.advance(ready)?,
            State::Calling(callback) => {
                if let Some(socket) = callback.advance(ready)? {
                    let channel = Channel::on_socket(socket.into(), Greeting::SameVersion)?;
                    self.state = State::Socket(channel, None);
                }
            }
            State::Connecting(socket, endpoint) if ready.contains(&*socket) => {
                match sockopt::socket_error(&*socket)? {
                    Err(Errno::CONNREFUSED) => bail!(HasEnded),
                    other => other.with_context(|| format!("cannot reach {}", endpoint.address))?,
                }
                let mut channel = Channel::on_socket(socket.try_clone()?, Greeting::SameVersion)?;
                channel.queue.push(&endpoint.parent_token);
                self.state = State::Socket(channel, Some(JobKey(endpoint.agent_token)));
            }
            State::Connecting(..) => {}
            State::Socket(channel, token) => {
                frames = channel.advance(ready)?.context("the connection to it was lost")?;
                if let Some(token) = token.take_if(|_| !frames.is_empty()) {
                    let is_agent = matches!(frames[0], ToParent::Token(it) if JobKey(it) == token);
                    ensure!(is_agent, "another program has its agent's port");
                }
            }
        }
        ensure!(frames.first() != Some(&ToParent::NoAgent), HasEnded);
        Ok(frames)
    }

    /// Closes it. Returns the command that it ran, if that will then exit by itself.
    pub fn close(self) -> Option<Shell> {
        match self.state {
            State::Shell(connection) => connection.close(),
            State::Socket(..) => self.starter,
            State::Calling(_) | State::Connecting(..) => None,
        }
    }
}
