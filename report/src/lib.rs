//! What Twill finds out about nodes and fabrics, as stored data, tables and pages.
//!
//! A [`Node`] describes one machine, and a [`Validation`] one run of `twill validate`. [`Outputs`]
//! are the options that name the files to write.
//!
//! A file written by any release opens in every later one. So a new field has a default, no field
//! changes its name or meaning, and sets of names that may grow are plain text. A change that older
//! readers would misread raises [`SCHEMA`]. `tests/fixtures` keeps a file of each schema.

mod node;
mod outputs;
mod stored;
mod validation;

pub use node::{Device, Gid, Node, Pcie, PcieLink, Port, Problem, Severity};
pub use outputs::{Destinations, Outputs, WriteError};
pub use stored::{ReadError, SCHEMA};
pub use validation::{
    Check, Counter, Curve, Distribution, Figure, Limits, Outcome, Pair, Point, Quantity, Run,
    Validation, Verdict,
};
