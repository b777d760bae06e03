//! How Twill's processes find each other: PMI and PMIx.
//!
//! A process learns its [`Job`] from whatever launched it, publishes one card that says how to
//! reach it, and looks up its peers' cards as it first needs them.

mod interface;

pub use interface::{Answer, Bootstrap, Command, Error, Job, NodeMap, Question};
