//! `twill doctor PROGRAM`: whether a binary will run on Twill.

use std::{
    collections::BTreeSet,
    env,
    fmt::Write,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};

use super::loader::Loaded;

/// The binding that a symbol belongs to, if it is MPI's. A Fortran name ends in an underscore,
/// so that it is not taken for one of a multiple-precision library.
fn binding(symbol: &str) -> Option<&'static str> {
    let name = symbol.trim_start_matches(['_', 'p', 'P']);
    let is_upper = !name.contains(char::is_lowercase);
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    if starts(&["ZN3MPI", "ZNK3MPI", "ZTVN3MPI"]) {
        Some("C++")
    } else if starts(&["MPIR_F08_"]) || starts(&["mpi"]) && name.contains("_f08") {
        Some("mpi_f08")
    } else if starts(&["mpi_", "mpix_"]) && (name.ends_with('_') || name.contains("_MOD_")) {
        Some("mpif.h or use mpi")
    } else if starts(&["MPI_", "MPIX_", "MPIR_", "MPII_", "ompi_"]) && !is_upper {
        Some("C")
    } else {
        None
    }
}

/// The libraries of this installation.
struct Installation {
    /// `lib/mpich`.
    folder: PathBuf,
    /// The functions that it has only so that a program can be loaded.
    unsupported: String,
}

impl Installation {
    fn find() -> Result<Self> {
        let prefix = env::current_exe()?.ancestors().nth(2).unwrap_or(Path::new("/")).to_owned();
        let unsupported = fs::read_to_string(prefix.join("share/twill/unsupported.txt")).context(
            "this twill was installed without Twill's C library, which `cargo xtask install` and \
             the archive have",
        )?;
        Ok(Self { folder: prefix.join("lib/mpich"), unsupported })
    }

    /// The library that makes the loader take Twill for `soname`, if Twill serves that.
    fn stub(&self, soname: &str) -> Option<String> {
        Some(format!("twill-{soname}")).filter(|stub| self.folder.join(stub).exists())
    }

    /// The ABI of the library at `path`, if that is one of these.
    fn abi_of(&self, path: &Path) -> Option<&'static str> {
        let is =
            |name: &str| self.folder.join(name).canonicalize().ok() == path.canonicalize().ok();
        let abis = [("libmpi.so.12", "MPICH"), ("libmpi_abi.so.1", "standard")];
        abis.into_iter().find(|(name, _)| is(name)).map(|(_, abi)| abi)
    }
}

pub fn inspect(named: &Path) -> Result<ExitCode> {
    let path = locate(named)?;
    let twill = Installation::find()?;
    let alone = Loaded::trace(&path, &twill.folder, &[])?;
    let served: Vec<_> = alone.sonames().filter(|soname| twill.stub(soname).is_some()).collect();
    let stubs: Vec<_> = served.iter().filter_map(|soname| twill.stub(soname)).collect();
    let loaded = Loaded::trace(&path, &twill.folder, &stubs)?;

    let abis: BTreeSet<_> =
        served.iter().filter_map(|it| twill.abi_of(&twill.folder.join(it))).collect();
    // MPICH's C++ library imports much that the program does not use.
    let is_program = |file: &Path| !file_name(file).starts_with("libmpi");
    let imports =
        loaded.imports.iter().filter(|it| is_program(&it.user) && binding(&it.symbol).is_some());
    let imports: BTreeSet<_> = imports.map(|import| &*import.symbol).collect();
    let bindings: BTreeSet<_> = imports.iter().filter_map(|symbol| binding(symbol)).collect();

    let mut problems = problems(&twill, &loaded, !abis.is_empty());
    if abis.len() > 1 {
        problems.push(format!("its parts are built for two ABIs: {}", served.join(" and ")));
    }
    if abis.is_empty() && problems.is_empty() {
        bail!("{path:?} {}", without_library(&path)?);
    }

    let mut text = String::new();
    let mut row = |label: &str, value: String| {
        if !value.is_empty() {
            let _ = writeln!(text, "{label:12}{value}");
        }
    };
    row("program", path.display().to_string());
    row("ABI", list(abis.iter().copied()));
    row("Twill gives", served.join(", "));
    row("bindings", list(bindings.into_iter()));
    let unsupported = list(twill.unsupported.lines().filter(|name| imports.contains(name)));
    if !unsupported.is_empty() {
        row("warning", format!("these extensions of MPICH fail if it calls them: {unsupported}"));
    }
    problems.iter().for_each(|problem| row("error", problem.clone()));
    let verdict = if problems.is_empty() { "will run" } else { "will not run" };
    let text = format!("{text}\nIt {verdict} on Twill.");
    crate::print(io::stdout(), format!("{}\n", twill_diagnosis::visible_lines(&text)).as_bytes())?;
    Ok(if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// What the loader lacks, and any other MPI library that it finds.
fn problems(twill: &Installation, loaded: &Loaded, gets_twill: bool) -> Vec<String> {
    let mut problems = loaded.errors.clone();
    for (soname, file) in &loaded.libraries {
        let Some(file) = file else {
            problems.push(format!("{soname} is not found on this machine"));
            continue;
        };
        if is_mpi_library(soname) && twill.abi_of(file).is_none() {
            let what =
                if soname.starts_with("libmpi.so.") { "Open MPI" } else { "a bundled MPI library" };
            problems.push(format!(
                "it loads {what}, {}; rebuild it with Twill's mpicc",
                file.display()
            ));
        }
    }
    let missing = loaded
        .imports
        .iter()
        .filter(|it| gets_twill && it.is_missing && binding(&it.symbol).is_some());
    for user in missing.clone().map(|import| &import.user).collect::<BTreeSet<_>>() {
        let symbols = missing.clone().filter(|it| it.user == *user).map(|it| &*it.symbol);
        problems.push(format!("Twill lacks what {} imports: {}", file_name(user), list(symbols)));
    }
    problems
}

/// The ELF file that `named` is, here or on `PATH`.
fn locate(named: &Path) -> Result<PathBuf> {
    let search =
        env::var_os("PATH").filter(|_| named.components().count() == 1).unwrap_or_default();
    let mut places =
        [named.to_owned()].into_iter().chain(env::split_paths(&search).map(|it| it.join(named)));
    let path =
        places.find(|path| path.is_file()).with_context(|| format!("{named:?} is no file"))?;
    let mut start = Vec::new();
    File::open(&path)
        .and_then(|file| file.take(4).read_to_end(&mut start))
        .with_context(|| format!("cannot read {path:?}"))?;
    if start.starts_with(b"#!") {
        bail!("{path:?} is a script; name the program or the extension module that it runs");
    }
    ensure!(start == b"\x7fELF", "{path:?} is not a program or a shared library");
    Ok(path.canonicalize()?)
}

/// Whether `soname` is that of some MPI's C library, perhaps as a wheel has renamed it.
fn is_mpi_library(soname: &str) -> bool {
    ["libmpi.so", "libmpi-", "libmpich-", "libmpi_abi"]
        .iter()
        .any(|start| soname.starts_with(start))
}

/// What can be said of a file that needs no MPI library.
fn without_library(path: &Path) -> Result<&'static str> {
    let bytes = fs::read(path)?;
    Ok(match bytes.windows(8).any(|text| text == b"MPI_Init") {
        true => {
            "needs no MPI library but names MPI_Init: it gets Twill if it opens one as it runs, and not if it has one linked in"
        }
        false => "is linked to no MPI library; of an interpreter, name the extension module",
    })
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn list<'a>(items: impl Iterator<Item = &'a str>) -> String {
    items.collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(", ")
}
