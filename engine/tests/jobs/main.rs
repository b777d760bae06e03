//! The Rust API in real jobs of several processes.

mod harness;
mod point_to_point;
