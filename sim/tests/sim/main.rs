//! Tests that run the engine in the simulator.

mod collectives;
mod simulator;
