//! MPI's functions and constants, described once, and the files that are made from them.
//!
//! `functions.txt` and `constants.txt` explain their own formats. They are compiled in, so a
//! malformed row is a panic in the build that quotes the row.

mod constants;
mod fortran;
mod functions;
mod header;
mod linker;
mod profile;
mod rust;

pub use constants::{Constant, constants};
pub use fortran::{
    common_blocks, fortran_aliases, fortran_entry_source, fortran_files, fortran_variables,
};
pub use functions::{Function, Parameter, functions};
pub use header::header;
pub use linker::{Abi, export, linker_script, unsupported_extensions};
pub use rust::{abi_source, entry_source};

/// The kinds of object that a C program holds by handle.
const HANDLES: [&str; 11] = [
    "Comm",
    "Datatype",
    "Errhandler",
    "File",
    "Group",
    "Info",
    "Message",
    "Op",
    "Request",
    "Session",
    "Win",
];

/// The rows of a table, each with the `[section]` that it is in.
fn rows(table: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    let mut section = "";
    table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).filter_map(
        move |line| {
            let Some(name) = line.strip_prefix('[') else { return Some((section, line)) };
            section = name.trim_end_matches(']');
            None
        },
    )
}

/// A name or type as C spells it. The tables leave out `MPI_`, but not `MPIX_`.
fn c_name(name: &str) -> String {
    let bare = !name.starts_with(char::is_lowercase) && !name.starts_with("MPIX_");
    format!("{}{name}", if bare { "MPI_" } else { "" })
}
