//! Makes the scripts that link one compiled library once for each ABI.

use std::{env, fmt::Write, fs, io, path::Path};

use crate::{fortran_aliases, fortran_variables, functions, rows};

/// The names in one section of `mpich.txt`.
fn mpichs(section: &'static str) -> impl Iterator<Item = &'static str> {
    let rows = rows(include_str!("../mpich.txt")).filter(move |row| row.0 == section);
    rows.flat_map(|(_, row)| row.split(' '))
}

/// The functions of MPICH's own that exist only so that a library which imports them can be loaded.
pub fn unsupported_extensions() -> impl Iterator<Item = &'static str> {
    mpichs("unsupported")
}

/// A binary interface of MPI.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Abi {
    /// That of MPI 5.0.
    Standard,
    /// That of MPICH, Intel MPI, MVAPICH and Cray MPI.
    Mpich,
}

/// Chooses the constants of `abi`, makes each `MPI_` name an alias of its `PMPI_` one, and hides
/// every other symbol.
pub fn linker_script(abi: Abi) -> String {
    let mut functions: Vec<_> = functions().iter().map(|function| function.c_name()).collect();
    // The verbs transport defines these, to keep its registrations from going stale.
    let mut symbols = vec!["ioctl", "madvise", "shmat"];
    let constants = match abi {
        Abi::Standard => "TWILL_STANDARD_ABI",
        Abi::Mpich => {
            symbols.extend(mpichs("symbols"));
            functions.extend(mpichs("functions").chain(unsupported_extensions()).map(String::from));
            "TWILL_MPICH_ABI"
        }
    };
    let mut aliases: Vec<_> =
        symbols.into_iter().map(|it| (it.to_owned(), it.to_owned())).collect();
    for name in functions {
        let target = format!("P{name}");
        aliases.extend([(name, target.clone()), (target.clone(), target)]);
    }
    let mut script = format!("EXTERN({constants})\nHIDDEN(TWILL_ABI = {constants});\n");
    let mut exported = fortran_variables(abi).exported;
    exported.extend(aliases.iter().cloned().chain(fortran_aliases(abi)).map(|(name, _)| name));
    // The one compiled library refers to some names that only the MPICH ABI exports.
    for (name, target) in aliases.into_iter().chain(fortran_aliases(Abi::Mpich)) {
        let _ = writeln!(script, "EXTERN({target})");
        if name != target {
            let _ = writeln!(script, "{name} = {target};");
        }
    }
    format!("{script}VERSION {{ {{ global:\n{};\nlocal: *; }}; }}\n", exported.join(";\n"))
}

/// For the build script of a Rust program that depends on `twill-mpi-abi`. The program then exports all of
/// MPI in `abi`, so that the libraries which it loads use its own engine.
pub fn export(abi: Abi) -> io::Result<()> {
    let folder =
        env::var_os("OUT_DIR").ok_or_else(|| io::Error::other("this is no build script"))?;
    for (name, text) in [("mpi.ld", linker_script(abi)), ("mpi.s", fortran_variables(abi).assembly)]
    {
        let path = Path::new(&folder).join(name);
        fs::write(&path, text)?;
        println!("cargo::rustc-link-arg={}", path.display());
    }
    println!("cargo::rustc-link-arg=-Wl,--export-dynamic");
    Ok(())
}
