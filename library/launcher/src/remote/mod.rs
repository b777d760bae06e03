//! Reaching other hosts.
//!
//! A [`RemoteShell`] or a [`SlurmJob`] gives the command that runs this program on a host. That
//! program writes a greeting and then [`frame`]s on its standard output. It is either an
//! [`agent()`], which runs processes for `twill run` or for an [`AgentPool`], or a subcommand that
//! [`reply`]s once to a [`Query`].
//!
//! `twill run` has its [`Access`] choose how each agent is started. Under Slurm one step starts them
//! all, and the same frames then go by TCP, as they do under PBS.

mod access;
mod agent;
mod callback;
pub(crate) mod children;
pub(crate) mod connection;
pub mod frame;
pub(crate) mod heartbeat;
pub(crate) mod link;
mod listener;
mod pool;
mod query;
mod shell;
mod slurm;
mod socket;
pub(crate) mod step;

pub(crate) use access::Route;
pub use access::{Access, Starter};
pub use agent::{
    AGENT_FLAG, CALLING_AGENT_FLAG, LISTENING_AGENT_FLAG, agent, calling_agent, listening_agent,
};
pub use connection::{Stderr, Tail};
pub use pool::{AgentPool, Event};
pub use query::{NoReply, Query, reply};
pub use shell::{Login, RemoteShell, own_executable, raise_descriptor_limit};
pub use slurm::{SlurmJob, is_secondary_task};
