//! Asks the dynamic loader what it would do with a file, which runs none of the file's code.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};

/// A symbol that one object takes from another.
pub struct Import {
    pub user: PathBuf,
    pub symbol: String,
    pub is_missing: bool,
}

pub struct Loaded {
    /// Each soname that is needed, with its file if it was found.
    pub libraries: Vec<(String, Option<PathBuf>)>,
    pub imports: Vec<Import>,
    /// What else stops it, such as a C library that is too old.
    pub errors: Vec<String>,
}

impl Loaded {
    /// Loads `file` as the launcher would: with `folder` first on the library path, and with the
    /// `stubs` in it preloaded.
    pub fn trace(file: &Path, folder: &Path, stubs: &[String]) -> Result<Self> {
        let rest = env::var_os("LD_LIBRARY_PATH");
        let folders = [folder.to_owned()].into_iter().chain(rest.iter().flat_map(env::split_paths));
        // An extension module may rely on its interpreter's RPATH, which leads to the environment's lib.
        let packages = file.ancestors().find(|it| it.ends_with("site-packages"));
        let folders =
            folders.chain(packages.and_then(|it| it.ancestors().nth(2)).map(Path::to_owned));
        let users = env::var("LD_PRELOAD").ok();
        let preloaded: Vec<_> = users.iter().chain(stubs).map(String::as_str).collect();
        let loader = own_loader()?;
        let output = Command::new(&loader)
            .arg(file)
            .envs([("LD_TRACE_LOADED_OBJECTS", "1"), ("LD_WARN", "1"), ("LD_BIND_NOW", "1")])
            .envs([("LD_DEBUG", "bindings"), ("LC_ALL", "C"), ("LD_PRELOAD", &preloaded.join(":"))])
            .env("LD_LIBRARY_PATH", env::join_paths(folders)?)
            .env_remove("LD_DEBUG_OUTPUT")
            .stdin(Stdio::null())
            .output()
            .with_context(|| format!("cannot run {}", loader.display()))?;
        let text =
            String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        Ok(Self {
            libraries: text.lines().filter_map(library).collect(),
            imports: text.lines().filter_map(import).collect(),
            errors: text.lines().filter_map(error).collect(),
        })
    }

    pub fn sonames(&self) -> impl Iterator<Item = &str> {
        self.libraries.iter().map(|(soname, _)| &**soname)
    }
}

/// The loader that started this program.
fn own_loader() -> Result<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").context("cannot read /proc/self/maps")?;
    let mut files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_loader =
        |file: &&Path| file.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"ld-"));
    Ok(files.find(is_loader).context("cannot find the dynamic loader")?.into())
}

/// Reads `SONAME => FILE (ADDRESS)` or `SONAME => not found`.
fn library(line: &str) -> Option<(String, Option<PathBuf>)> {
    let (soname, found) = line.strip_prefix('\t')?.split_once(" => ")?;
    Some((soname.into(), found.rsplit_once(" (").map(|(file, _)| file.into())))
}

/// Reads `PROGRAM: REASON`, where the reason is of a kind that ends the program.
fn error(line: &str) -> Option<String> {
    let is_fatal = line.contains("' not found (required by")
        && !line.contains("weak version")
        && !line.contains("lookup error")
        || line.contains("error while loading shared libraries");
    Some(line.split_once(": ").filter(|_| is_fatal)?.1.into())
}

/// Reads `undefined symbol: SYMBOL (USER)`, or ``binding file USER [0] to FILE [0]: normal symbol `SYMBOL'``.
fn import(line: &str) -> Option<Import> {
    if let Some((symbol, user)) =
        line.strip_prefix("undefined symbol: ").and_then(|it| it.split_once("\t("))
    {
        let (user, symbol) = (user.strip_suffix(')')?.into(), symbol.split(',').next()?.into());
        return Some(Import { user, symbol, is_missing: true });
    }
    let (user, rest) = line.split_once("binding file ")?.1.split_once(" [0] to ")?;
    let symbol = rest.split_once('`')?.1.split_once('\'')?.0;
    Some(Import { user: user.into(), symbol: symbol.into(), is_missing: false })
}
