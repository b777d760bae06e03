//! Tests that run the engine in the simulator.

mod collectives;
mod fuzz;
mod faults;
mod random_programs;
mod simulator;
