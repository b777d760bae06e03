//! Tests that run the engine in the simulator.

mod accumulates;
mod capabilities;
mod collectives;
mod credit;
mod faults;
mod fuzz;
mod random_programs;
mod simulator;
