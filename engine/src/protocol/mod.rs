//! The point-to-point protocols, between matching above and the transports below.
//!
//! If the sender has credit, a small message goes eagerly and a middling one is pushed in pieces. Any
//! other send offers its envelope, and the receiver, once it has matched that, gets the data from the
//! sender's memory or asks for it in pieces. [`wire::Verb`] lists the messages.

mod arrival;
mod channel;
mod context;
mod credit;
pub(crate) mod errand;
mod fetch;
mod halt;
mod intercept;
mod letter;
mod message;
mod push;
mod send;
pub(crate) mod wire;

pub(crate) use channel::{Channel, Connection};
pub(crate) use context::Context;
pub(crate) use halt::{ContextCell, Halt};
pub(crate) use message::{Early, Receive, Unexpected};
