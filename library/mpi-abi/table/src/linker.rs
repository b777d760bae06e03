//! Makes the scripts that link one compiled library once for each ABI.

use std::fmt::Write;

use crate::functions;

/// What MPICH's header names besides functions.
const MPICH_SYMBOLS: [&str; 8] = [
    "MPIR_Dup_fn",
    "MPI_F08_STATUSES_IGNORE",
    "MPI_F08_STATUS_IGNORE",
    "MPI_F_STATUSES_IGNORE",
    "MPI_F_STATUS_IGNORE",
    "MPI_T_PVAR_ALL_HANDLES",
    "MPI_UNWEIGHTED",
    "MPI_WEIGHTS_EMPTY",
];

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
    let (constants, symbols) = match abi {
        Abi::Standard => ("TWILL_STANDARD_ABI", &[][..]),
        Abi::Mpich => ("TWILL_MPICH_ABI", &MPICH_SYMBOLS[..]),
    };
    let mut script = format!("EXTERN({constants})\nHIDDEN(TWILL_ABI = {constants});\n");
    let mut exported = String::new();
    // The verbs transport defines the last three, to keep its registrations from going stale.
    for symbol in symbols.iter().chain(&["ioctl", "madvise", "shmat"]) {
        let _ = writeln!(script, "EXTERN({symbol})");
        let _ = writeln!(exported, "{symbol};");
    }
    for name in functions().iter().map(|function| function.c_name()) {
        let _ = writeln!(script, "EXTERN(P{name})\n{name} = P{name};");
        let _ = writeln!(exported, "{name}; P{name};");
    }
    format!("{script}VERSION {{ {{ global:\n{exported}local: *; }}; }}\n")
}
