//! Builds what is installed, and finds where Cargo put it.

use std::{
    collections::BTreeSet,
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::Value;

/// The products of a build.
pub struct Built {
    /// The `twill` program.
    pub program: PathBuf,
    /// The MPI library, not yet linked for an ABI.
    pub archive: PathBuf,
    /// The linker's flags for the system libraries that build scripts asked for.
    pub link_flags: Vec<String>,
    /// The source folders of the crates from registries that took part.
    pub third_party_crates: BTreeSet<PathBuf>,
}

/// How to build.
#[derive(clap::Args)]
#[group(id = "build")]
pub struct Options {
    /// Builds without optimization: quick to compile and slow to run.
    #[arg(long)]
    pub debug: bool,
    /// Optimizes only the message path, and incrementally: quick to compile again after a change.
    #[arg(long, conflicts_with = "debug")]
    pub quick: bool,
    /// Cargo features to turn on, such as hwloc.
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub features: Vec<String>,
    /// Turns on the features that the tests do, so that their build is reused.
    #[arg(long, hide = true)]
    as_tested: bool,
}

impl Options {
    /// Cargo's profile.
    pub fn profile(&self) -> &'static str {
        match self {
            Self { debug: true, .. } => "dev",
            Self { quick: true, .. } => "quick",
            _ => "release",
        }
    }
}

fn cargo(subcommand: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(crate::workspace()).arg(subcommand);
    cargo
}

/// The folder that Cargo builds in.
pub fn target_folder() -> Result<PathBuf> {
    let metadata = crate::output(cargo("metadata").args(["--no-deps", "--format-version=1"]))?;
    let metadata: Value = serde_json::from_slice(&metadata)?;
    Ok(metadata["target_directory"].as_str().context("cargo named no target folder")?.into())
}

/// Builds the program and the library.
pub fn build(options: &Options) -> Result<Built> {
    // Features are unified over what is selected, and selecting a test adds its dependencies' too.
    let selection: &[&str] = match options.as_tested {
        true => &["--workspace", "--lib", "--bin", "twill", "--test", "c"],
        false => &["--package", "twill-cli", "--package", "twill-mpi-archive"],
    };
    let output = crate::output(
        cargo("build")
            .args(selection)
            .args(["--profile", options.profile()])
            .args(["--config", "profile.quick.incremental=true"])
            .args(options.features.iter().flat_map(|feature| ["--features", feature]))
            .arg("--message-format=json-render-diagnostics"),
    )?;

    let messages = serde_json::Deserializer::from_slice(&output).into_iter();
    let messages: Vec<Value> = messages.collect::<Result<_, _>>()?;
    let all = |field: &'static str| {
        messages.iter().filter_map(move |m| m[field].as_array()).flatten().filter_map(Value::as_str)
    };
    let product = |name: &str| {
        let path = all("filenames").map(PathBuf::from).find(|path| path.ends_with(name));
        path.with_context(|| format!("cargo did not build {name}"))
    };
    let without_kind = |text: &str| text.split_once('=').map_or(text, |(_, rest)| rest).to_owned();
    let folders = all("linked_paths").map(|path| format!("-L{}", without_kind(path)));
    let libraries = all("linked_libs").filter(|library| !library.starts_with("static"));
    let libraries = libraries.map(|library| format!("-l{}", without_kind(library)));
    let is_third_party =
        |m: &&Value| m["package_id"].as_str().is_some_and(|id| !id.starts_with("path+"));
    let manifests =
        messages.iter().filter(is_third_party).filter_map(|m| m["manifest_path"].as_str());
    Ok(Built {
        program: product("twill")?,
        archive: product("libtwill_mpi_archive.a")?,
        link_flags: folders.chain(libraries).collect(),
        third_party_crates: manifests
            .filter_map(|it| Some(Path::new(it).parent()?.into()))
            .collect(),
    })
}
