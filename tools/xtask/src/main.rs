//! Installs Twill and packs it for other machines.

mod cargo;
mod dist;
mod install;
mod licences;
mod manual;
mod prefix;

use std::{
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;

/// Installs Twill and packs it for other machines.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Builds Twill and installs its programs, header, libraries, manual pages and completions.
    Install(install::Options),
    /// Builds the same as an archive that works wherever it is unpacked.
    Dist(dist::Options),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Install(options) => install::install(options),
        Task::Dist(options) => dist::dist(&options),
    }
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("xtask is in the workspace")
}

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(())
}

/// Runs a command that must succeed, and returns its output.
fn output(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed ({})", output.status);
    Ok(output.stdout)
}
