//! Installs Twill and runs its test beds.

mod cargo;
mod install;

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use clap::Parser;

/// Installs Twill and runs its test beds.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Builds Twill and installs its programs, header and libraries.
    Install(install::Options),
    /// Rewrites the list of unimplemented functions that ends docs/mpi.md.
    Docs,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Install(options) => install::install(&options),
        Task::Docs => rewrite_list(),
    }
}

fn rewrite_list() -> Result<()> {
    let path = workspace().join("docs/mpi.md");
    let page = fs::read_to_string(&path).context("cannot read docs/mpi.md")?;
    let list = twill_mpi_table::unimplemented_list();
    let heading = list.lines().next().unwrap_or_default();
    let (before, _) = page.split_once(heading).context("docs/mpi.md has lost its list")?;
    fs::write(path, format!("{before}{list}")).context("cannot write docs/mpi.md")
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(())
}
