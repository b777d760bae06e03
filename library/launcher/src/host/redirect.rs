//! Makes a program that was built for another MPI library load Twill's, or reports why it cannot.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::File,
    iter,
    path::{Path, PathBuf},
    process::Command,
    sync::Once,
};

use elf::{ElfStream, abi, endian::AnyEndian};

/// Every installation has this file beside its libraries.
const REDIRECTOR: &str = "twill-redirect.so";
/// See `tools/xtask/files/preload.c`.
const PRELOAD: &str = "twill-preload.so";
/// What Twill's wrappers link to.
const OWN: &str = "libmpi_abi.so.1";
/// See `tools/xtask/files/served.h`.
const SERVED: [&str; 6] = [
    OWN,
    "libmpi_abi.so.0",
    "libmpi.so.12",
    "libmpich.so.12",
    "libmpifort.so.12",
    "libmpichfort.so.12",
];
const OPEN_MPI: [&str; 3] = ["libmpi.so.1", "libmpi.so.20", "libmpi.so.40"];

/// Sets the loader's variables in `command`, which runs `program` and has all its variables.
pub fn use_twill(program: &Path, command: &mut Command) -> Result<(), String> {
    let Links { needed, has_rpath, folders } = Links::of(program).unwrap_or_default();
    let needs = |names: &[&str]| needed.iter().find(|name| names.contains(&name.as_str()));
    if let Some(library) = needs(&OPEN_MPI) {
        return Err(format!(
            "{program:?} is linked to Open MPI ({library}), whose ABI Twill does not have; \
             rebuild it with Twill's mpicc"
        ));
    }
    let Some(folder) = installed_libraries() else {
        let finds_other_library = || is_twill_program() && !leads_to_twill(&folders, command);
        if let Some(library) = needs(&SERVED).filter(|_| finds_other_library()) {
            warn_of_other_library(program, library);
        }
        return Ok(());
    };
    prepend(command, "LD_LIBRARY_PATH", &folder);
    // The path loses to an RPATH, also to that of a library which needs MPICH's Fortran library.
    // A script or interpreter may load anything.
    if has_rpath || needs(&[OWN]).is_none() {
        let stubs = needed.iter().filter(|name| SERVED.contains(&name.as_str()));
        let files = iter::once(PRELOAD.into()).chain(stubs.map(|name| format!("twill-{name}")));
        files.for_each(|file: String| preload(command, &folder, &file));
        // See `__asan_default_options` there, which a program's own definition overrides.
        prepend(command, "ASAN_OPTIONS", "verify_asan_link_order=0".as_ref());
    }
    Ok(())
}

/// The folder of libraries that was installed with this launcher, if it was installed.
fn installed_libraries() -> Option<PathBuf> {
    let folder = env::current_exe().ok()?.parent()?.parent()?.join("lib/mpich");
    folder.join(REDIRECTOR).exists().then_some(folder)
}

/// An embedded launcher gets here too, and its application is not part of an installation.
fn is_twill_program() -> bool {
    env::current_exe().is_ok_and(|path| path.ends_with("twill"))
}

/// Whether the program's own `folders`, or its library path, hold some installation's libraries.
fn leads_to_twill(folders: &[PathBuf], command: &Command) -> bool {
    let path = env::split_paths(variable(command, "LD_LIBRARY_PATH").unwrap_or_default());
    let is_installation =
        |it: PathBuf| [it.join("mpich"), it].iter().any(|it| it.join(REDIRECTOR).exists());
    path.chain(folders.iter().cloned()).any(is_installation)
}

/// The job may well run, on MPICH, and its user would take that for Twill.
fn warn_of_other_library(program: &Path, library: &str) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        eprintln!(
            "twill: {program:?} needs {library}, and gets the system's or none: this twill was \
             installed without Twill's C library, which `cargo xtask install` and the archive have"
        )
    });
}

fn variable<'a>(command: &'a Command, name: &str) -> Option<&'a OsStr> {
    command.get_envs().find(|(other, _)| *other == name).and_then(|(_, value)| value)
}

fn prepend(command: &mut Command, name: &str, first: &Path) {
    let rest = variable(command, name);
    let mut value = OsString::from(first);
    match rest.filter(|rest| !rest.is_empty()) {
        Some(rest) if env::split_paths(rest).next().is_some_and(|head| head == first) => return,
        Some(rest) => value.extend([OsStr::new(":"), rest]),
        None => {}
    }
    command.env(name, value);
}

/// Adds a library behind those that the user preloads.
fn preload(command: &mut Command, folder: &Path, file: &str) {
    // A space ends a name there, and `folder` is on the library path.
    let has_space = folder.as_os_str().as_encoded_bytes().contains(&b' ');
    let library = if has_space { file.into() } else { folder.join(file) };
    let mut value = variable(command, "LD_PRELOAD").unwrap_or_default().to_owned();
    if env::split_paths(&value).all(|other| other != library) {
        value.extend([OsStr::new(if value.is_empty() { "" } else { ":" }), library.as_os_str()]);
        command.env("LD_PRELOAD", value);
    }
}

/// The entries of a program's dynamic section.
#[derive(Default)]
struct Links {
    needed: Vec<String>,
    has_rpath: bool,
    /// Its RPATH and RUNPATH.
    folders: Vec<PathBuf>,
}

impl Links {
    fn of(program: &Path) -> Option<Self> {
        let mut file = ElfStream::<AnyEndian, _>::open_stream(File::open(program).ok()?).ok()?;
        let entries: Vec<_> = file.dynamic().ok()??.iter().collect();
        let (_, strings) = file.dynamic_symbol_table().ok()??;
        let tagged = |tag| entries.iter().filter(move |entry| entry.d_tag == tag);
        let texts = |tag| tagged(tag).filter_map(|entry| strings.get(entry.d_val() as usize).ok());
        let origin = program.parent()?.to_string_lossy();
        let paths = texts(abi::DT_RPATH).chain(texts(abi::DT_RUNPATH));
        let expand = |it: &str| it.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin).into();
        Some(Self {
            needed: texts(abi::DT_NEEDED).map(str::to_owned).collect(),
            folders: paths.flat_map(|path| path.split(':')).map(expand).collect(),
            has_rpath: tagged(abi::DT_RPATH).next().is_some(),
        })
    }
}
