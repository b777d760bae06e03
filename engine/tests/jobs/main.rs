//! The Rust API in real jobs of several processes.

mod creation;
mod dynamic;
mod collectives;
mod endings;
mod harness;
mod point_to_point;
mod resources;
mod threads;
