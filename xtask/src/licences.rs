//! The licences that go with a binary: Twill's, and those of the crates that are linked into it.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::prefix::{DOCUMENTS, Prefix, READABLE};

const PREFACE: &str = "\
Twill was built with Rust's standard library and with these crates, some of which only served the
build. The folder third-party has the licence files of each.

rust: MIT OR Apache-2.0
";

pub fn lay_out(foreign_crates: &BTreeSet<PathBuf>, prefix: &Prefix) -> Result<()> {
    prefix.copy_into(DOCUMENTS, &licence_files(crate::workspace())?)?;
    prefix.copy_into(&format!("{DOCUMENTS}/third-party/rust"), &standard_library_files()?)?;
    let mut list = String::from(PREFACE);
    for source in foreign_crates {
        let name = source.file_name().unwrap_or_default().display();
        let (licence, mut files) = (declared_licence(source)?, licence_files(source)?);
        if files.is_empty() {
            ensure!(offers_apache(&licence), "{name} comes without the text of {licence}");
            files.push(apache_text());
        }
        prefix.copy_into(&format!("{DOCUMENTS}/third-party/{name}"), &files)?;
        list += &format!("{name}: {licence}\n");
    }
    prefix.write(&format!("{DOCUMENTS}/THIRD-PARTY"), list.as_bytes(), READABLE)
}

fn licence_files(source: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        let starts = ["LICEN", "UNLICEN", "COPY", "NOTICE"];
        if entry.path().is_file() && starts.iter().any(|it| name.starts_with(it)) {
            files.push(entry.path());
        }
    }
    Ok(files)
}

/// rustup's toolchains come with the library's notices. A distribution's may keep them elsewhere.
fn standard_library_files() -> Result<Vec<PathBuf>> {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    let root = String::from_utf8(crate::output(rustc.args(["--print", "sysroot"]))?)?;
    let notices = Path::new(root.trim_end()).join("share/doc/rust/COPYRIGHT-library.html");
    Ok([apache_text(), notices].into_iter().filter(|file| file.exists()).collect())
}

/// This licence names no holder, so Twill's copy serves for any crate.
fn apache_text() -> PathBuf {
    crate::workspace().join("LICENSE-APACHE")
}

fn offers_apache(licence: &str) -> bool {
    !licence.contains(" AND ")
        && licence.replace('/', " OR ").split(" OR ").any(|it| it == "Apache-2.0")
}

/// Cargo rewrites a manifest as it publishes it, so the field always has this form.
fn declared_licence(source: &Path) -> Result<String> {
    let manifest = fs::read_to_string(source.join("Cargo.toml"))?;
    let field = manifest.lines().find_map(|line| line.strip_prefix("license = "));
    let field = field.with_context(|| format!("{} declares no licence", source.display()))?;
    Ok(field.trim_matches('"').into())
}
