//! The twill program, as a library so that tests elsewhere can build a launcher of their own.

mod bench;
mod doctor;
pub mod hosts;
mod report;
pub mod run;
mod stuck;
mod validate;

use std::{env, ffi::OsString, path::Path, process::ExitCode};

use clap::Parser;

/// Runs and measures message-passing programs.
#[derive(Parser)]
#[command(name = "twill", version)]
enum Command {
    /// Start a job (also under the names mpiexec and mpirun)
    Run,
    /// Ask a running job what it waits for, and why
    Stuck(stuck::Options),
    /// Measure latency, bandwidth, message rate and collectives
    Bench(Box<bench::Options>),
    /// Show what a node has, what Twill will use there, and what is wrong
    Doctor(doctor::Options),
    /// Show a stored report, or set several side by side
    Report(report::Options),
    /// Check that the fabric works, and point at the node or link that does not
    Validate(Box<validate::Options>),
}

/// Does what this process's command line says.
pub fn main() -> ExitCode {
    let words: Vec<OsString> = env::args_os().collect();
    let name = words.first().and_then(|name| Path::new(name).file_stem()).unwrap_or_default();
    // The launcher's syntax is older than clap's, so it reads its own words.
    match words.get(1).and_then(|word| word.to_str()) {
        Some(run::AGENT_FLAG) => run::agent(),
        _ if name == "mpiexec" || name == "mpirun" => run::main(&words[1..]),
        Some("run") => run::main(&words[2..]),
        _ => match Command::parse() {
            Command::Run => run::main(&[]),
            Command::Stuck(options) => stuck::main(&options),
            Command::Bench(options) => bench::main(&options),
            Command::Doctor(options) => doctor::main(&options),
            Command::Report(options) => report::main(&options),
            Command::Validate(options) => validate::main(&options),
        },
    }
}
