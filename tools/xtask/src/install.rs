//! `cargo xtask install`. No installed file names the prefix, so the tree may be moved.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anyhow::Result;
use twill_mpi_table::{
    Abi, common_blocks, fortran_files, fortran_variables, header, linker_script,
    unsupported_extensions,
};

use crate::{
    cargo::{self, Built},
    prefix::{EXECUTABLE, Prefix, READABLE},
};

const LIBRARIES: [(Abi, &str, &str); 2] =
    [(Abi::Standard, "lib", "libmpi_abi.so.1"), (Abi::Mpich, "lib/mpich", "libmpi.so.12")];

/// The sonames that Twill serves, with where each leads from `lib/mpich`. `twill run` puts only that
/// folder on the library path, since lib may hold others' files. `served.h` has the same names.
const SERVED: [(&str, Option<&str>); 6] = [
    ("libmpi.so.12", None),
    ("libmpich.so.12", Some("libmpi.so.12")),
    ("libmpifort.so.12", Some("libmpi.so.12")),
    ("libmpichfort.so.12", Some("libmpi.so.12")),
    ("libmpi_abi.so.0", Some("../libmpi_abi.so.1")),
    ("libmpi_abi.so.1", Some("../libmpi_abi.so.1")),
];

const LINKS: &[(&str, &str)] = &[
    ("bin/mpiexec", "twill"),
    ("bin/mpirun", "twill"),
    ("bin/mpicxx", "mpicc"),
    ("bin/mpic++", "mpicc"),
    ("bin/mpifort", "mpicc"),
    ("bin/mpif90", "mpicc"),
    ("bin/mpif77", "mpicc"),
    ("lib/libmpi_abi.so", "libmpi_abi.so.1"),
    ("lib/mpich/libmpi.so", "libmpi.so.12"),
    ("lib/pkgconfig/mpi.pc", "twill.pc"),
    ("lib/pkgconfig/mpi-c.pc", "twill.pc"),
    ("lib/pkgconfig/mpi-cxx.pc", "twill.pc"),
    ("lib/pkgconfig/mpi-fort.pc", "twill-fort.pc"),
    ("share/man/man1/mpifort.1", "mpicc.1"),
    ("share/man/man1/mpif90.1", "mpicc.1"),
    ("share/man/man1/mpif77.1", "mpicc.1"),
    ("share/man/man1/mpicxx.1", "mpicc.1"),
    ("share/man/man1/mpic++.1", "mpicc.1"),
];

/// What to install, and where.
#[derive(clap::Args)]
pub struct Options {
    /// Where bin, include, lib and share go.
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
    #[command(flatten)]
    build: cargo::Options,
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
pub fn install(Options { prefix, mut build, no_hwloc }: Options) -> Result<()> {
    // Before the build, so that a wrong prefix is refused at once.
    let prefix = Prefix::new(&prefix)?;
    if build.profile() == "release" && !no_hwloc && has_hwloc() {
        eprintln!("Using hwloc, so every node needs its library; --no-hwloc leaves it out");
        build.features.push("hwloc".into());
    }
    install_into(&cargo::build(&build)?, &prefix)?;
    compile_modules(&prefix);
    eprintln!("Installed Twill in {}", prefix.root().display());
    Ok(())
}

/// Has `mpifort` compile the modules for the default compiler, so that pkg-config finds them and
/// users share them. Without a Fortran compiler it fails, and that is no failure of the install.
fn compile_modules(prefix: &Prefix) {
    let compiled = Command::new(prefix.root().join("bin/mpifort")).arg("-showme:moddir").output();
    if let Some(failed) = compiled.ok().filter(|it| !it.status.success()) {
        eprint!(
            "Fortran's modules are compiled at their first use. {}",
            String::from_utf8_lossy(&failed.stderr)
        );
    }
}

/// Installs every file.
pub fn install_into(built: &Built, prefix: &Prefix) -> Result<()> {
    prefix.write("bin/twill", &fs::read(&built.program)?, EXECUTABLE)?;
    prefix.write("bin/mpicc", include_bytes!("../files/mpicc"), EXECUTABLE)?;
    prefix.write("include/mpi.h", header().as_bytes(), READABLE)?;
    prefix.write("include/mpi-ext.h", include_bytes!("../files/mpi-ext.h"), READABLE)?;
    prefix.write(
        "share/twill/fortran/modules.sh",
        include_bytes!("../files/modules.sh"),
        READABLE,
    )?;
    for (name, text) in fortran_files() {
        let folder = if name.ends_with(".h") { "include" } else { "share/twill/fortran" };
        prefix.write(&format!("{folder}/{name}"), text.as_bytes(), READABLE)?;
    }
    let version = env!("CARGO_PKG_VERSION");
    for (path, text) in [
        ("lib/pkgconfig/twill.pc", include_str!("../files/twill.pc")),
        ("lib/pkgconfig/twill-fort.pc", include_str!("../files/twill-fort.pc")),
        (&format!("share/modulefiles/twill/{version}"), include_str!("../files/modulefile")),
    ] {
        prefix.write(path, text.replace("@VERSION@", version).as_bytes(), READABLE)?;
    }
    // For `twill doctor`.
    let unsupported: String = unsupported_extensions().flat_map(|name| [name, "\n"]).collect();
    prefix.write("share/twill/unsupported.txt", unsupported.as_bytes(), READABLE)?;
    thread::scope(|scope| {
        let links = LIBRARIES.map(|(abi, folder, soname)| {
            scope.spawn(move || {
                prefix.place(&format!("{folder}/{soname}"), |path| link(built, abi, soname, path))
            })
        });
        links.into_iter().try_for_each(|link| link.join().expect("linking does not panic"))
    })?;
    install_redirection(prefix)?;
    for (path, target) in LINKS {
        prefix.place(path, |path| Ok(symlink(target, path)?))?;
    }
    install_help(&built.program, prefix)
}

/// The libraries that redirect prebuilt programs to Twill. `preload.c` explains the parts.
fn install_redirection(prefix: &Prefix) -> Result<()> {
    let compile = |library: &Path, source: &str, flags: &[&str]| {
        let source = crate::workspace().join("tools/xtask/files").join(source);
        crate::run(shared_library(library).args(["-O2", "-fPIC"]).arg(source).args(flags))
    };
    prefix.place("lib/mpich/twill-redirect.so", |it| compile(it, "redirect.c", &["-ldl"]))?;
    let folder = tempfile::tempdir()?;
    let blocks = folder.path().join("blocks.s");
    fs::write(&blocks, common_blocks().assembly)?;
    let flags = ["-fno-builtin", "-Wl,-z,initfirst", "-ldl", &blocks.to_string_lossy()];
    prefix.place("lib/mpich/twill-preload.so", |it| compile(it, "preload.c", &flags))?;
    let empty = |library: &Path, soname: &str| {
        let mut compiler = shared_library(library);
        compiler.args(["-nostdlib", &format!("-Wl,--no-as-needed,-soname,{soname}")]);
        compiler.args(["-x", "c", "/dev/null", "-x", "none"]);
        compiler
    };
    // A library needs another by that one's soname, so it is linked to a file that has the path as such.
    let target = folder.path().join("target.so");
    for (name, library) in SERVED {
        if let Some(library) = library {
            prefix.place(&format!("lib/mpich/{name}"), |path| Ok(symlink(library, path)?))?;
        }
        crate::run(&mut empty(&target, &format!("$ORIGIN/{name}")))?;
        let stub = |library: &Path| crate::run(empty(library, name).arg(&target));
        prefix.place(&format!("lib/mpich/twill-{name}"), stub)?;
    }
    Ok(())
}

/// Manual pages and completions, where `man` and the shells look for them.
fn install_help(program: &Path, prefix: &Prefix) -> Result<()> {
    let pages = tempfile::tempdir()?;
    crate::run(Command::new(program).arg("manpages").arg(pages.path()))?;
    let written = fs::read_dir(&pages)?.map(|page| Ok(page?.path()));
    prefix.copy_into("share/man/man1", &written.collect::<Result<Vec<_>>>()?)?;
    prefix.write("share/man/man1/mpicc.1", include_bytes!("../files/mpicc.1"), READABLE)?;
    for name in ["twill", "mpiexec", "mpirun"] {
        for (shell, path) in [
            ("bash", format!("share/bash-completion/completions/{name}")),
            ("fish", format!("share/fish/vendor_completions.d/{name}.fish")),
            ("zsh", format!("share/zsh/site-functions/_{name}")),
        ] {
            let script = crate::output(Command::new(program).args(["completions", shell, name]))?;
            prefix.write(&path, &script, READABLE)?;
        }
    }
    Ok(())
}

fn shared_library(output: &Path) -> Command {
    let mut compiler = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    compiler.args(["-shared", "-Wa,--noexecstack", "-o"]).arg(output);
    compiler
}

fn link(built: &Built, abi: Abi, soname: &str, library: &Path) -> Result<()> {
    let (script, variables) = (library.with_extension("ld"), library.with_extension("s"));
    fs::write(&variables, fortran_variables(abi).assembly)?;
    fs::write(&script, linker_script(abi))?;
    crate::run(
        shared_library(library)
            .args([&script, &variables, &built.archive])
            .arg(format!("-Wl,-soname,{soname}"))
            // The engine lasts as long as the process, so `dlclose` must not unmap its code.
            .arg("-Wl,--gc-sections,--no-undefined,--as-needed,--strip-debug,-z,nodelete,-z,relro,-z,now")
            .args(&built.link_flags)
            .args(["-pthread", "-ldl", "-lm", "-lrt", "-lutil"]),
    )
}
