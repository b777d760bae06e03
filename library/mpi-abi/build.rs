//! Makes the constants and entry points from the tables.

use std::{env, fs, io, path::PathBuf};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("abi.rs"), twill_mpi_table::abi_source())?;
    fs::write(out.join("fortran.rs"), twill_mpi_table::fortran_entry_source())?;
    fs::write(out.join("entry.rs"), twill_mpi_table::entry_source())
}
