//! The point-to-point protocols, between matching and the transports (MPI 4.1, chapter 3).
//!
//! | file | concern |
//! |---|---|
//! | `wire` | the packet types |
//! | `send` | the start of a send, the choice of its protocol, and cancelling it |
//! | `receive` | the start of a receive |
//! | `endpoint` | one peer's link, backlog and transfers in flight; `connect` makes the link |
//! | `arrival`, `routes` | from a transport to a `context`, the pending list or a handler |
//! | `message` | a match, and the eager protocol's receiving half; also `direct_receive` |
//! | `multi_fragment` | eager messages of several fragments |
//! | `rendezvous` | RTS, then a get and FIN, or else CTS and fragments |
//! | `credit` | flow control of eager messages |
//! | `vci` | moving a context's sends to a VCI of its own |
//! | `handoff` | moving a peer to a later transport when its own falls silent |
//! | `idle` | freeing what an endpoint needs only while it is busy |
//! | `control` | unmatched messages of any length, with which communicators are made |
//! | `rma_operation` | accesses to a window, by RDMA or by active message |
//! | `failure`, `halt` | a peer's death, and a context that may no longer be used |
//! | `worlds` | processes of other worlds |
//! | `chapter` | how MPI's other chapters register |

mod allocation;
mod arrival;
mod chapter;
mod connect;
mod context;
mod control;
mod counters;
mod credit;
mod direct_receive;
mod duplex;
mod endpoint;
mod engine;
mod failure;
mod halt;
mod handoff;
mod idle;
mod inventory;
mod message;
mod multi_fragment;
mod receive;
mod rendezvous;
mod rma_operation;
mod routes;
mod send;
pub(crate) mod tags;
mod vci;
mod wire;
mod world_use;
mod worlds;

pub use allocation::Allocation;
pub(crate) use chapter::Chapter;
pub(crate) use connect::TransportRegistry;
pub(crate) use context::{Context, probe_key};
pub(crate) use control::{Content, ControlPeer, Nothing, Topic, Tree, WireGroup, decode};
pub(crate) use counters::{Counters, PROTOCOLS, QUEUES};
pub(crate) use credit::CreditReview;
pub use engine::{Engine, Pt2pt};
pub(crate) use failure::{Evidence, Failures, Gone};
pub(crate) use halt::{ContextCell, Halt};
pub(crate) use idle::IdlePeers;
pub use inventory::{Inventory, PeerCredit};
pub(crate) use message::{Receive, Unexpected};
pub(crate) use rma_operation::{RdmaAccess, RemoteKeys, RmaMessage, RmaOperation, RmaOutcome};
pub(crate) use routes::{Routes, SharedContext};
pub(crate) use send::SendFlags;
pub(crate) use vci::VirtualInterfaces;
pub(crate) use wire::{PacketType, Rts};
pub(crate) use world_use::Wireup;
