//! Tests that run the engine in the simulator.

mod accumulates;
mod capabilities;
mod collectives;
mod credit;
mod faults;
mod fuzz;
mod handoff;
#[cfg(target_env = "gnu")]
mod idle_peers;
mod random_programs;
mod simulator;
