//! Starts a job's processes, serves them PMI-1, and reaches other hosts.
//!
//! A [`Coordinator`] holds all state of one job and makes every decision. It has no sockets and no
//! clock. Each machine has a [`Host`], which runs processes and decides nothing. [`Order`]s go one
//! way and [`Report`]s the other: by function call on the launcher's own machine, and through a
//! tree of [`remote`] agents elsewhere.
//!
//! [`run()`] is the event loop of `twill run`. [`start_embedded`] is that of a process which
//! spawns without a launcher that can.

mod coordinator;
mod embedded;
#[cfg(test)]
mod fuzz;
mod host;
mod message;
mod pipe;
mod placement;
mod plan;
mod poll;
pub mod remote;
mod run;
pub mod scheduler;
mod signals;
mod tree;

pub use coordinator::{Action, Coordinator};
pub use embedded::start_embedded;
pub use host::Host;
pub use message::{
    Exit, HostId, Inherits, Input, Order, Output, Position, ProcessId, Report, Stream,
};
pub use plan::{
    Binding, CpuList, CpuRange, Devices, HostOptions, Location, Mapping, Plan, Ranking, Ranks,
    Spread, Unit,
};
pub use poll::{Poller, Ready};
pub use run::{Job, OnBrokenPipe, OutputOptions, Pattern, run};
pub use signals::Signals;
pub use twill_bootstrap::{
    Launch, MAX_PROCESSES, Program, Slots,
    locality::{Cpu, Cpus, Device, Machine, Resource},
};
