//! The symbols, constants and prototypes, against the tables and against MPICH's headers.

use std::{collections::BTreeSet, env, fmt::Write, fs, path::PathBuf, process::Command};

use twill_mpi_table::{Abi, constants, fortran_aliases, fortran_variables, functions};

use crate::install::{PREFIX, Program, scratch, succeeds};

#[test]
fn each_library_exports_all_of_mpi_the_three_interposed_calls_and_nothing_else() {
    for (abi, library) in
        [(Abi::Standard, "lib/libmpi_abi.so.1"), (Abi::Mpich, "lib/mpich/libmpich.so.12")]
    {
        let listing =
            succeeds(Command::new("nm").args(["-D", "--defined-only"]).arg(PREFIX.join(library)));
        let mut symbols: BTreeSet<_> =
            listing.lines().filter_map(|line| line.rsplit(' ').next()).collect();
        for name in functions().iter().map(|function| function.c_name()) {
            assert!(symbols.remove(&*name) && symbols.remove(&*format!("P{name}")), "{name}");
        }
        for (name, _) in fortran_aliases(abi) {
            assert!(symbols.remove(&*name), "{name}");
        }
        assert!(fortran_variables(abi).exported.iter().all(|name| symbols.remove(&**name)));
        assert!(["ioctl", "madvise", "shmat"].iter().all(|name| symbols.remove(name)));
        assert!(
            symbols.iter().all(|symbol| symbol.starts_with("MPI") || symbol.starts_with("PMPIX_")),
            "{symbols:?}"
        );
    }
}

fn mpich_headers() -> PathBuf {
    env::var_os("MPICH_INCLUDE").expect("MPICH_INCLUDE names the folder of MPICH 5's mpi.h").into()
}

#[test]
#[ignore = "needs MPICH's headers; .ci/steps/41-mpich-abi installs them"]
fn every_constant_layout_and_prototype_is_as_in_mpichs_headers() {
    for (abi, flag) in [(Abi::Standard, "-DMPI_ABI"), (Abi::Mpich, "-UMPI_ABI")] {
        let mut text = "#include <assert.h>\n#include <stddef.h>\n#include <mpi.h>\n".to_owned();
        // A declaration that differs from the header's does not compile.
        for function in functions().iter().filter(|function| !function.c_name().contains("2")) {
            let _ = writeln!(text, "{}", function.prototype(""));
        }
        text += "int main(void) {\n";
        for constant in constants() {
            let name = constant.c_name();
            let value = if abi == Abi::Mpich { constant.mpich } else { Some(constant.standard) };
            // The standard ABI leaves the classes of fault tolerance open.
            if let Some(value) = value.filter(|_| abi == Abi::Mpich || !name.starts_with("MPIX_")) {
                let _ = writeln!(text, "assert(({name}) == (__typeof__({name})){value});");
            }
        }
        let handle = if abi == Abi::Mpich { 4 } else { 8 };
        for kind in "Comm Datatype Errhandler Group Info Message Op Request Session Win".split(' ')
        {
            let _ = writeln!(text, "assert(sizeof(MPI_{kind}) == {handle});");
        }
        for field in ["SOURCE", "TAG", "ERROR"] {
            let _ =
                writeln!(text, "assert(offsetof(MPI_Status, MPI_{field}) == 4 * MPI_F_{field});");
        }
        text += "assert(sizeof(MPI_Status) == 4 * MPI_F_STATUS_SIZE);
            assert(sizeof(MPI_Aint) == 8 && sizeof(MPI_Count) == 8 && sizeof(MPI_Offset) == 8); }";

        let folder = scratch();
        let (source, program) = (folder.path().join("same.c"), folder.path().join("same"));
        fs::write(&source, text).unwrap();
        let mut compiler = Command::new("cc");
        succeeds(
            compiler
                .args([flag, "-w", "-I"])
                .arg(mpich_headers())
                .arg(source)
                .arg("-o")
                .arg(&program),
        );
        succeeds(&mut Command::new(program));
    }
}

#[test]
#[ignore = "needs MPICH's headers; .ci/steps/41-mpich-abi installs them"]
fn programs_that_were_built_with_mpich_run_on_twill() {
    let libraries = mpich_headers().join("../lib");
    for name in ["environment", "point_to_point", "errors", "datatypes"] {
        let program = Program::build_with(name, |_| {
            let mut compiler = Command::new("cc");
            compiler.arg("-I").arg(mpich_headers()).arg("-Wl,--no-as-needed,--disable-new-dtags");
            compiler.args(["-Wl,--allow-shlib-undefined", "-Xlinker", "-rpath", "-Xlinker"]);
            compiler.arg(&libraries).arg(libraries.join("libmpi.so.12"));
            compiler
        });
        succeeds(&mut program.on(if name == "errors" { "1" } else { "2" }));
    }
}
