//! Twill's checks that need a verbs device. `twill validate` runs them.
//!
//! Each uses raw verbs on one [`TestPort`], with its own queue pairs and buffers. The checks in
//! [`conformance`] connect the port to itself, [`reach`] finds a path to another node, and [`speed`]
//! measures it.

pub mod conformance;
pub mod counters;
mod endpoint;
mod fixture;
pub mod pattern;
mod port;
pub mod reach;
pub mod speed;

use std::{fmt, io};

pub use port::TestPort;

/// Why a check did not pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckError {
    /// What was done, what should have followed, and what did.
    Failed(String),
    /// A transfer completed successfully, but left these wrong bytes.
    Corrupt(String),
    /// What the device lacks.
    Skipped(String),
}

/// The result of a check, or of a step of one.
pub type Result<T = ()> = std::result::Result<T, CheckError>;

impl fmt::Display for CheckError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Failed(reason) | Self::Corrupt(reason) | Self::Skipped(reason)) = self;
        f.write_str(reason)
    }
}

impl std::error::Error for CheckError {}

/// Fails the check unless the condition holds.
macro_rules! require {
    ($holds:expr, $($reason:tt)+) => {
        if !$holds {
            return Err($crate::CheckError::Failed(format!($($reason)+)));
        }
    };
}
use require;

/// Adds what was being done to a failure's message.
trait During<T> {
    fn during(self, what: impl fmt::Display) -> Result<T>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, what: impl fmt::Display) -> Result<T> {
        self.map_err(|error| CheckError::Failed(format!("{what}: {error}")))
    }
}

impl<T> During<T> for Result<T> {
    fn during(self, what: impl fmt::Display) -> Result<T> {
        self.map_err(|error| match error {
            CheckError::Failed(reason) => CheckError::Failed(format!("{what}: {reason}")),
            CheckError::Corrupt(reason) => CheckError::Corrupt(format!("{what}: {reason}")),
            skipped => skipped,
        })
    }
}
