//! The tree of agents, as two state machines with no I/O: the launcher's [`Root`], and each agent's
//! [`Relay`].
//!
//! The root knows the whole tree and decides every change to it. It sends [`Command`]s to an agent
//! along a route, and the agent sends [`Event`]s back. Lookups go one hop at a time, and every agent
//! caches their values.
//!
//! In a fault-tolerant job, each end keeps its numbered messages until the other acknowledges them.
//! When an agent is lost, its parent adopts its children, and all below send again what may have
//! been lost with it.

mod cache;
mod relay;
mod root;
#[cfg(test)]
mod tests;

use std::{ffi::OsString, net::SocketAddr};

pub use relay::{Relay, RelayAction};
pub use root::{Root, RootAction};
use serde::{Deserialize, Serialize};

use crate::{Order, Report};

/// One attempt to start an agent. A host that is connected to again gets a new one.
pub type AgentId = usize;

/// How a parent reaches an agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contact {
    /// It runs this command, whose standard input and output are the agent's.
    Command(Vec<OsString>),
    /// It runs this command, and the agent connects back.
    Callback(Vec<OsString>),
    /// The agent is running already, and listens.
    Socket(Endpoint),
}

/// Where an agent listens, and the secrets with which it and its parent authenticate each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub parent_token: [u8; 16],
    pub agent_token: [u8; 16],
}

/// What a new link is for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// To start an agent. An adoptable one outlives the link until its lease runs out.
    Start { is_adoptable: bool },
    /// To adopt the agent that gave this address.
    Adopt(String),
}

/// What the root or a relay does to the links to its children.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LinkAction {
    Open(AgentId, Contact, Purpose),
    /// Closes a link, and leaves the agent running.
    Release(AgentId),
    Send(AgentId, Down),
    SendToAll(Down),
}

/// What has happened to the link to a child.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkEvent {
    /// It has missed several heartbeats.
    Late,
    /// It is closed, with the reason for the user.
    Lost(Loss, String),
}

/// What the loss of a link shows about an adoptable agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    /// It has ended.
    Ended,
    /// Nothing. It was there, and the link broke.
    Broken,
    /// Nothing. The link never reached it.
    Unreached,
}

/// From the root to one agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    Order(Order),
    Open(AgentId, Contact, Purpose),
    Release(AgentId),
    /// The path to the root has changed, so what is not acknowledged must be sent again.
    Resend,
}

/// From one agent to the root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// Its first, with the address for [`Purpose::Adopt`] if it is adoptable.
    Started(Option<String>),
    /// It has a new parent.
    Adopted,
    Report(Report),
    Link(AgentId, LinkEvent),
}

/// A PMI request whose reply is the same for all ranks of a world.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lookup {
    pub world: u32,
    pub request: String,
}

/// The reply to a [`Lookup`]. A refusal is not cached.
pub type Value = Result<String, String>;

/// A message from a parent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Down {
    Commands {
        /// The agents that it has still to reach, the nearest last.
        route: Vec<AgentId>,
        /// Above that of every earlier message of the root's. It is 0 with no commands.
        number: u64,
        /// The number of the last [`Up::Events`] that the root has from this agent.
        ack: u64,
        commands: Vec<Command>,
    },
    /// An order for every agent, with its number.
    Broadcast(u64, Order),
    Value(Lookup, Value),
}

/// A message from a child.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Up {
    Events {
        agent: AgentId,
        /// Counts the agent's messages from 1. It is 0 with no events.
        number: u64,
        /// The number of the last message that the agent has from the root.
        ack: u64,
        events: Vec<Event>,
    },
    Lookup(Lookup),
}

/// Roughly how many bytes a message holds before another begins, far below the largest frame.
const BATCH_BYTES: usize = 256 << 10;

/// Splits `items` into the contents of messages.
fn batches<T: Serialize>(items: Vec<T>) -> Vec<Vec<T>> {
    let (mut batches, mut bytes) = (Vec::<Vec<T>>::new(), BATCH_BYTES);
    for item in items {
        if bytes >= BATCH_BYTES {
            batches.push(Vec::new());
            bytes = 0;
        }
        let size = postcard::serialize_with_flavor(&item, postcard::ser_flavors::Size::default());
        bytes += size.unwrap_or(0);
        batches.last_mut().expect("one was just added").push(item);
    }
    batches
}
