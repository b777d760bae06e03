//! Makes a program that was built for another MPI library load Twill's, or says why it cannot.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::File,
    path::{Path, PathBuf},
    process::Command,
};

use elf::{ElfStream, abi, endian::AnyEndian};

/// The loader's audit module, among the installed libraries.
const REDIRECTOR: &str = "twill-redirect.so";
const SERVED: [&str; 3] = ["libmpi_abi.so.1", "libmpi.so.12", "libmpich.so.12"];
const OPEN_MPI: [&str; 3] = ["libmpi.so.1", "libmpi.so.20", "libmpi.so.40"];

/// Sets the loader's variables in `command`, which runs `program` and has all its variables.
pub fn use_twill(program: &Path, command: &mut Command) -> Result<(), String> {
    let Some(folder) = installed_libraries() else { return Ok(()) };
    let Links { needed, has_rpath } = Links::of(program).unwrap_or_default();
    let needs = |names: &[&str]| needed.iter().find(|name| names.contains(&name.as_str()));
    if let Some(library) = needs(&OPEN_MPI) {
        return Err(format!(
            "{program:?} is linked to Open MPI ({library}), whose ABI Twill does not have; \
             rebuild it with Twill's mpicc"
        ));
    }
    prepend(command, "LD_LIBRARY_PATH", &folder);
    // The path loses to an RPATH, and a script or interpreter may load anything.
    if has_rpath || needs(&SERVED).is_none() {
        prepend(command, "LD_AUDIT", &folder.join(REDIRECTOR));
    }
    Ok(())
}

/// The folder of libraries that was installed with this launcher, if it was installed.
fn installed_libraries() -> Option<PathBuf> {
    let folder = env::current_exe().ok()?.parent()?.parent()?.join("lib/mpich");
    folder.join(REDIRECTOR).exists().then_some(folder)
}

fn prepend(command: &mut Command, name: &str, first: &Path) {
    let rest = command.get_envs().find(|(other, _)| *other == name).and_then(|(_, value)| value);
    let mut value = OsString::from(first);
    match rest.filter(|rest| !rest.is_empty()) {
        Some(rest) if env::split_paths(rest).next().is_some_and(|head| head == first) => return,
        Some(rest) => value.extend([OsStr::new(":"), rest]),
        None => {}
    }
    command.env(name, value);
}

/// What a program asks of the dynamic loader.
#[derive(Default)]
struct Links {
    needed: Vec<String>,
    has_rpath: bool,
}

impl Links {
    fn of(program: &Path) -> Option<Self> {
        let mut file = ElfStream::<AnyEndian, _>::open_stream(File::open(program).ok()?).ok()?;
        let entries: Vec<_> = file.dynamic().ok()??.iter().collect();
        let (_, strings) = file.dynamic_symbol_table().ok()??;
        let tagged = |tag| entries.iter().filter(move |entry| entry.d_tag == tag);
        let names = tagged(abi::DT_NEEDED).filter_map(|e| strings.get(e.d_val() as usize).ok());
        Some(Self {
            needed: names.map(str::to_owned).collect(),
            has_rpath: tagged(abi::DT_RPATH).next().is_some(),
        })
    }
}
