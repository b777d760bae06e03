//! `cargo xtask install`. No installed file names the prefix, so the tree may be moved.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anyhow::{Context, Result};
use twill_mpi_table::{Abi, header, linker_script};

use crate::cargo::{self, Built};

const LIBRARIES: [(Abi, &str, &str); 2] =
    [(Abi::Standard, "lib", "libmpi_abi.so.1"), (Abi::Mpich, "lib/mpich", "libmpi.so.12")];

const LINKS: [(&str, &str); 11] = [
    ("bin/mpiexec", "twill"),
    ("bin/mpirun", "twill"),
    ("bin/mpicxx", "mpicc"),
    ("bin/mpic++", "mpicc"),
    ("lib/libmpi_abi.so", "libmpi_abi.so.1"),
    ("lib/mpich/libmpi.so", "libmpi.so.12"),
    // `twill run` puts only this folder on the library path, since lib may hold others' files.
    ("lib/mpich/libmpi_abi.so.1", "../libmpi_abi.so.1"),
    ("lib/mpich/libmpich.so.12", "libmpi.so.12"),
    ("lib/pkgconfig/mpi.pc", "twill.pc"),
    ("lib/pkgconfig/mpi-c.pc", "twill.pc"),
    ("lib/pkgconfig/mpi-cxx.pc", "twill.pc"),
];

const EXECUTABLE: u32 = 0o755;
const READABLE: u32 = 0o644;

/// What to install, and where.
#[derive(clap::Args)]
pub struct Options {
    /// Where bin, include and lib go.
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
    /// Builds without optimization: quick to compile and slow to run.
    #[arg(long)]
    debug: bool,
    /// Cargo features to turn on.
    #[arg(long, value_name = "LIST")]
    features: Vec<String>,
    /// Turns on the features that the tests do, so that their build serves.
    #[arg(long, hide = true)]
    as_tested: bool,
    /// Leaves hwloc out, which an optimized build otherwise uses where it is installed.
    #[arg(long)]
    no_hwloc: bool,
}

/// Whether the build can link with hwloc 2. Its crate asks for hwloc's own dependencies too, whose
/// development files a distribution need not install with it.
fn has_hwloc() -> bool {
    let mut probe = Command::new(env::var_os("PKG_CONFIG").unwrap_or("pkg-config".into()));
    let found = probe.args(["--static", "--libs", "hwloc >= 2.0, hwloc < 3"]).output();
    let (Ok(found), Ok(scratch)) = (found, tempfile::tempdir()) else { return false };
    let mut link = shared_library(&scratch.path().join("probe.so"));
    link.args(String::from_utf8_lossy(&found.stdout).split_whitespace());
    found.status.success() && link.output().is_ok_and(|linked| linked.status.success())
}

/// Builds and installs.
pub fn install(options: &Options) -> Result<()> {
    // Before the build, so that a wrong prefix is refused at once.
    let prefix = Prefix::new(&options.prefix)?;
    let mut features = options.features.clone();
    if !options.debug && !options.no_hwloc && has_hwloc() {
        eprintln!("Using hwloc, so every node needs its library; --no-hwloc leaves it out");
        features.push("hwloc".into());
    }
    let built = cargo::build(options.debug, options.as_tested, &features)?;

    let package = include_str!("../files/twill.pc").replace("@VERSION@", env!("CARGO_PKG_VERSION"));
    prefix.write("bin/twill", &fs::read(&built.program)?, EXECUTABLE)?;
    prefix.write("bin/mpicc", include_bytes!("../files/mpicc"), EXECUTABLE)?;
    prefix.write("include/mpi.h", header().as_bytes(), READABLE)?;
    prefix.write("include/mpi-ext.h", include_bytes!("../files/mpi-ext.h"), READABLE)?;
    prefix.write("lib/pkgconfig/twill.pc", package.as_bytes(), READABLE)?;
    thread::scope(|scope| {
        let (prefix, built) = (&prefix, &built);
        let links = LIBRARIES.map(|(abi, folder, soname)| {
            scope.spawn(move || {
                prefix.place(&format!("{folder}/{soname}"), |path| link(built, abi, soname, path))
            })
        });
        links.into_iter().try_for_each(|link| link.join().expect("linking does not panic"))
    })?;
    prefix.place("lib/mpich/twill-redirect.so", |library| {
        let source = crate::workspace().join("xtask/files/redirect.c");
        crate::run(shared_library(library).args(["-O2", "-fPIC"]).arg(source).arg("-ldl"))
    })?;
    for (path, target) in LINKS {
        prefix.place(path, |path| Ok(symlink(target, path)?))?;
    }
    eprintln!("Installed Twill in {}", prefix.0.display());
    Ok(())
}

fn shared_library(output: &Path) -> Command {
    let mut compiler = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    compiler.args(["-shared", "-o"]).arg(output);
    compiler
}

fn link(built: &Built, abi: Abi, soname: &str, library: &Path) -> Result<()> {
    let script = library.with_extension("ld");
    fs::write(&script, linker_script(abi))?;
    crate::run(
        shared_library(library)
            .args([&script, &built.archive])
            .arg(format!("-Wl,-soname,{soname}"))
            // The engine lasts as long as the process, so `dlclose` must not unmap its code.
            .arg("-Wl,--gc-sections,--no-undefined,--as-needed,--strip-debug,-z,nodelete,-z,relro,-z,now")
            .args(&built.link_flags)
            .args(["-pthread", "-ldl", "-lm", "-lrt", "-lutil"]),
    )
}

struct Prefix(PathBuf);

impl Prefix {
    fn new(root: &Path) -> Result<Self> {
        for folder in ["bin", "include", "lib/mpich", "lib/pkgconfig"].map(|name| root.join(name)) {
            fs::create_dir_all(&folder)
                .and_then(|()| tempfile::tempfile_in(&folder))
                .with_context(|| {
                    format!("cannot write in {}; choose another --prefix", folder.display())
                })?;
        }
        Ok(Self(root.canonicalize()?))
    }

    fn write(&self, path: &str, contents: &[u8], mode: u32) -> Result<()> {
        self.place(path, |path| {
            fs::write(path, contents)?;
            Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
        })
    }

    /// Makes a file aside and renames it into place, so that a job running the old one goes on.
    fn place(&self, path: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let path = self.0.join(path);
        let attempt = || {
            let aside = tempfile::tempdir_in(path.parent().unwrap_or(&self.0))?;
            let made = aside.path().join("new");
            make(&made)?;
            anyhow::Ok(fs::rename(made, &path)?)
        };
        attempt().with_context(|| format!("cannot install {}", path.display()))
    }
}
