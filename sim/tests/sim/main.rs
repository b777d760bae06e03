//! Tests that run the engine in the simulator.

mod collectives;
mod random_programs;
mod simulator;
