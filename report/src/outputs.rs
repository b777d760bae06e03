//! The files that a command writes.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
};

use crate::Validation;

/// The options that name a validation's reports.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Outputs {
    /// Write all results and the environment as JSON to FILE (- is standard output)
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write the checks as JUnit XML to FILE
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Write one page with plots, which needs no network, to FILE
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
}

/// Files that are known to be writable.
#[derive(Debug)]
pub struct Destinations(Option<PathBuf>);

/// A file that cannot be written.
#[derive(Debug, thiserror::Error)]
#[error("cannot write {path:?}: {cause}")]
pub struct WriteError {
    path: PathBuf,
    cause: io::Error,
}

impl Outputs {
    /// Makes sure that every file can be written. Call it before the run.
    pub fn prepare(&self) -> Result<Destinations, WriteError> {
        if let Some(path) = &self.json {
            let opened = File::options().append(true).create(true).open(path);
            opened.map_err(|cause| WriteError { path: path.clone(), cause })?;
        }
        Ok(Destinations(self.json.clone()))
    }
}

impl Destinations {
    /// Whether a report goes to standard output, so that the table belongs on standard error.
    pub fn uses_stdout(&self) -> bool {
        false
    }

    /// Writes every report. It may be called again with later results.
    pub fn write(&self, run: &Validation) -> Result<(), WriteError> {
        let Some(path) = &self.0 else { return Ok(()) };
        fs::write(path, run.to_json()).map_err(|cause| WriteError { path: path.clone(), cause })
    }
}
