//! Builds what is installed, and finds where Cargo put it.

use std::{
    env,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The products of a build.
pub struct Built {
    /// The `twill` program.
    pub program: PathBuf,
    /// The MPI library, not yet linked for an ABI.
    pub archive: PathBuf,
    /// The linker's flags for the system libraries that build scripts asked for.
    pub link_flags: Vec<String>,
}

/// Builds the program and the library.
pub fn build(debug: bool, as_tested: bool, features: &[String]) -> Result<Built> {
    // Features are unified over what is selected, and selecting a test adds its dependencies' too.
    let selection: &[&str] = match as_tested {
        true => &["--workspace", "--lib", "--bin", "twill", "--test", "c"],
        false => &["--package", "twill-cli", "--package", "twill-mpi-abi"],
    };
    let output = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
        .current_dir(crate::workspace())
        .arg("build")
        .args(selection)
        .args(["--profile", if debug { "dev" } else { "release" }])
        .args(features.iter().flat_map(|feature| ["--features", feature]))
        .arg("--message-format=json-render-diagnostics")
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");

    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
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
    Ok(Built {
        program: product("twill")?,
        archive: product("libtwill_mpi_abi.a")?,
        link_flags: folders.chain(libraries).collect(),
    })
}
