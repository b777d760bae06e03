//! What the functions of the table do, one module for each of its chapters.
//!
//! Every `unsafe fn` here has [the terms of a call](crate), for the MPI functions that it serves.

#![allow(clippy::too_many_arguments, reason = "the standard chooses the arguments")]

pub mod attributes;
pub mod buffered;
pub mod collectives;
pub mod communicators;
pub mod completion;
pub mod conversions;
pub mod creation;
pub mod dynamic;
pub mod environment;
pub mod error_codes;
pub mod error_handlers;
pub mod fast_paths;
pub mod fault_tolerance;
pub mod file_access;
pub mod file_representations;
pub mod files;
pub mod groups;
pub mod infos;
pub mod lifetime;
pub mod names;
pub mod neighbourhoods;
pub mod one_sided;
pub mod packing;
pub mod partitioned;
pub mod point_to_point;
pub mod probes;
pub mod reductions;
pub mod requests;
pub mod sessions;
pub mod statuses;
pub mod tools;
pub mod topologies;
pub mod type_constructors;
pub mod type_queries;
pub mod windows;
