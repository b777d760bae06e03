//! The measurements behind `twill bench`, on Twill's safe API.
//!
//! Every rank of a job calls [`run`] with the same [`Plan`]. Rank 0 gets the [`Report`].
//! [`sample`] takes one measurement, and leaves each rank with its own samples.

mod collective;
mod fan_in;
mod load;
mod machine;
mod one_sided;
mod overlap;
mod pair;
mod pattern;
mod plan;
mod report;
mod runner;
mod sample;
mod sampling;
pub mod table;
mod threads;
mod workload;

pub use load::{Busy, Load, Meter, Usage};
pub use plan::{Access, Benchmark, Metric, Nonblocking, Plan, Sizes};
pub use report::{Algorithm, Environment, Process, ReadError, Report, Row, SCHEMA, Series};
pub use runner::{Progress, run};
pub use sample::{Samples, Traffic, sample};

/// Why a run stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Communication failed.
    #[error(transparent)]
    Engine(#[from] twill::Error),
    /// The plan does not suit the job or the machine.
    #[error("{0}")]
    Unsupported(String),
    /// A rank received other data than was sent.
    #[error("wrong data: {0}")]
    Corrupt(String),
}
