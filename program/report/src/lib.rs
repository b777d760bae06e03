//! Node and fabric reports and profiles, as JSON, tables, HTML, CSV and JUnit XML.
//!
//! A [`Node`] describes one machine, a [`Diagnosis`] one run of `twill doctor`, and a [`Validation`]
//! one of `twill validate`. [`Stored`] is any report, a [`Comparison`] compares several, and
//! [`Destinations`] are the files to write.
//!
//! A file written by any release opens in every later one. So a new field has a default, no field
//! changes its name or meaning, and sets of names that may grow are plain text. A change that older
//! readers would misread raises [`SCHEMA`]. `tests/fixtures` keeps a file of each schema.

mod bench;
mod compare;
mod describe;
mod doctor;
mod inspect;
mod junit;
mod node;
mod outputs;
mod page;
mod profile;
mod render;
mod show;
mod spreadsheet;
mod stored;
mod summary;
mod validation;

pub use compare::{CompareError, Comparison};
pub use doctor::Diagnosis;
pub use inspect::Sources;
pub use node::{Device, Gid, Node, Pcie, PcieLink, Port, Problem, Severity, Tuning};
pub use outputs::{Destinations, Format, WriteError};
pub use render::Stored;
pub use show::{min_median_max, units::Unit, visible};
pub use stored::{ReadError, SCHEMA};
pub use validation::{
    Check, Counter, Curve, Distribution, Figure, Limits, Outcome, Pair, Point, Quantity, Run,
    Validation, Verdict,
};
