//! `cargo xtask dist`: an installation, packed with GNU tar. The same files give the same bytes.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    cargo, install, licences, manual,
    prefix::{DOCUMENTS, Prefix},
};

/// What to pack, and where.
#[derive(clap::Args)]
pub struct Options {
    /// Where the archive and its checksum go [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    build: cargo::Options,
}

/// Builds and packs, and prints the archive's path.
pub fn dist(Options { out, build }: &Options) -> Result<()> {
    let out = match out {
        Some(folder) => std::path::absolute(folder)?,
        None => cargo::target_folder()?.join("dist"),
    };
    // Before the build, so that a wrong folder or date is refused at once.
    let stage = fs::create_dir_all(&out)
        .and_then(|()| tempfile::tempdir_in(&out))
        .with_context(|| format!("cannot write in {}; choose another --out", out.display()))?;
    let time = timestamp()?;

    let name = name(build);
    let prefix = Prefix::new(&stage.path().join(&name))?;
    let built = cargo::build(build)?;
    install::install_into(&built, &prefix)?;
    licences::install_into(&built.third_party_crates, &prefix)?;
    copy_manual(prefix.root())?;

    let (archive, checksum) = (format!("{name}.tar.gz"), format!("{name}.tar.gz.sha256"));
    crate::run(
        Command::new("tar")
            .current_dir(&stage)
            .args(["--create", "--file", &archive, "--use-compress-program=gzip --no-name"])
            .args(["--format=gnu", "--sort=name", &format!("--mtime=@{time}")])
            .args(["--owner=0", "--group=0", "--numeric-owner", "--mode=u=rwX,go=rX,a-s", &name]),
    )?;
    let sum = File::create(stage.path().join(&checksum))?;
    crate::run(Command::new("sha256sum").current_dir(&stage).arg(&archive).stdout(sum))?;
    for file in [&archive, &checksum] {
        fs::rename(stage.path().join(file), out.join(file))?;
    }
    println!("{}", out.join(archive).display());
    Ok(())
}

/// The name encodes the build options, but no date or path.
fn name(build: &cargo::Options) -> String {
    let mut features: Vec<_> =
        build.features.iter().filter_map(|it| it.rsplit('/').next()).collect();
    features.sort_unstable();
    features.dedup();
    let mut words = vec!["twill", env!("CARGO_PKG_VERSION"), env::consts::ARCH, env::consts::OS];
    words.extend(features);
    words.extend(build.debug.then_some("debug").or(build.quick.then_some("quick")));
    words.join("-")
}

/// The time of every file: `SOURCE_DATE_EPOCH`, else the last commit's, else 1970.
fn timestamp() -> Result<u64> {
    if let Ok(given) = env::var("SOURCE_DATE_EPOCH") {
        let advice = || format!("SOURCE_DATE_EPOCH={given:?}: expected seconds since 1970");
        return given.parse().with_context(advice);
    }
    let mut git = Command::new("git");
    let log = git.current_dir(crate::workspace()).args(["log", "-1", "--format=%ct"]).output();
    Ok(log.ok().and_then(|log| str::from_utf8(&log.stdout).ok()?.trim().parse().ok()).unwrap_or(0))
}

fn copy_manual(root: &Path) -> Result<()> {
    crate::run(
        Command::new("cp")
            .current_dir(crate::workspace())
            .args(["--recursive", "--parents"])
            .args(manual::files(crate::workspace())?)
            .arg(root.join(DOCUMENTS)),
    )
}
