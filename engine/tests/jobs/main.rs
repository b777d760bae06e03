//! The Rust API in real jobs of several processes.

mod collectives;
mod creation;
mod descriptors;
mod dynamic;
mod endings;
mod examples;
mod faults;
mod files;
mod harness;
mod killing;
mod listening;
mod locality;
mod namespaces;
mod parking;
mod partitioned;
mod point_to_point;
mod progress;
mod reclaiming;
mod resources;
mod threads;
mod topologies;
mod typed;
mod vcis;
mod windows;
