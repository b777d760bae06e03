//! The twill program, as a library so that tests elsewhere can build a launcher of their own.

mod bench;
mod doctor;
mod hosts;
mod manual;
mod report;
pub mod run;
mod stuck;
mod units;
mod validate;

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser};
use twill_launcher::remote::{
    AGENT_FLAG, CALLING_AGENT_FLAG, LISTENING_AGENT_FLAG, agent, calling_agent, listening_agent,
};
use twill_validate::{WORKER_FLAG, worker_main};

/// The names under which this program is only `twill run`.
const LAUNCHER_NAMES: [&str; 2] = ["mpiexec", "mpirun"];

/// Run, measure and debug MPI and other message-passing programs
#[derive(Parser)]
#[command(name = "twill", version)]
enum Command {
    Run,
    /// Show what a running job waits for, and why
    Stuck(stuck::Options),
    /// Measure latency, bandwidth, message rate and collectives
    Bench(Box<bench::Options>),
    /// Show what a node has, what Twill will use there, and what is wrong
    Doctor(doctor::Options),
    /// Show a stored report, or set several side by side
    Report(report::Options),
    /// Check that the fabric works, and point at the node or link that does not
    Validate(Box<validate::Options>),
    /// Print a script that completes commands in a shell
    Completions(manual::Completions),
    /// Write the manual pages
    Manpages(manual::Pages),
}

fn definition() -> clap::Command {
    Command::command().mut_subcommand("run", |run| run::usage::describe(run, "twill run"))
}

fn parse() -> Command {
    Command::from_arg_matches(&definition().get_matches()).unwrap_or_else(|error| error.exit())
}

fn status(outcome: anyhow::Result<()>) -> ExitCode {
    ExitCode::from(u8::from(outcome.inspect_err(print_error).is_err()))
}

/// Prints an error, which may quote a file or a peer.
fn print_error(error: &anyhow::Error) {
    eprintln!("twill: {}", twill_diagnosis::visible_lines(&format!("{error:#}")));
}

/// Writes a command's result. A closed pipe, as after `head`, is not an error.
fn print(mut stream: impl Write, text: &[u8]) -> io::Result<()> {
    match stream.write_all(text) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// Runs the command on this process's command line.
pub fn main() -> ExitCode {
    let words: Vec<OsString> = env::args_os().collect();
    let name = words.first().and_then(|name| Path::new(name).file_stem()).unwrap_or_default();
    // clap cannot express the launcher's syntax, so `run` parses its own arguments.
    match words.get(1).and_then(|word| word.to_str()) {
        Some(AGENT_FLAG) => status(agent().context("remote agent")),
        Some(LISTENING_AGENT_FLAG) => status(listening_agent().context("remote agent")),
        Some(CALLING_AGENT_FLAG) if words.len() == 3 => {
            status(calling_agent(words[2].as_ref()).context("remote agent"))
        }
        Some(WORKER_FLAG) if words.len() == 3 => status(worker_main(&words[2].to_string_lossy())),
        _ if LAUNCHER_NAMES.iter().any(|it| name == *it) => run::main(&words[1..]),
        Some("run") => run::main(&words[2..]),
        _ => match parse() {
            Command::Run => run::main(&[]),
            Command::Stuck(options) => status(stuck::main(&options)),
            Command::Bench(options) => bench::main(&options),
            Command::Doctor(options) => doctor::main(&options),
            Command::Report(options) => report::main(&options),
            Command::Validate(options) => validate::main(&options),
            Command::Completions(options) => status(manual::print_completions(&options)),
            Command::Manpages(options) => status(manual::write_pages(&options)),
        },
    }
}
