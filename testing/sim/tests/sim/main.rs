//! Tests that run the engine in the simulator.

mod accumulates;
mod capabilities;
mod collectives;
mod credit;
mod faults;
mod fuzz;
mod handoff;
mod random_programs;
mod simulator;
