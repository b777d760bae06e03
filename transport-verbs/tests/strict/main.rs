//! The transport on the strict test device.

mod conformance;
mod connections;
mod credits;
mod datagrams;
mod failover;
mod failures;
mod fuzz;
mod memory;
mod process;
mod rules;
mod selection;
mod transfers;
mod vcis;
