//! Programs made of parts that were built elsewhere, and what `twill doctor` says of them.

use std::{path::Path, process::Command};

use twill_mpi_table::Abi;

use crate::{
    install::{PREFIX, Program, launcher, mpich_compiler, scratch, succeeds},
    loading::{FOREIGN, built_by_mpicc, library, linked_to_another, runs},
};

/// Flags that link a program to the library at `path`.
fn linking(path: &Path) -> [String; 2] {
    let folder = path.parent().unwrap().display();
    [
        format!("-Wl,--no-as-needed,--allow-shlib-undefined,-rpath,{folder}"),
        path.display().to_string(),
    ]
}

/// The status and the words of the doctor.
fn doctor(path: &Path) -> (Option<i32>, String) {
    let output = Command::new(PREFIX.join("bin/twill")).arg("doctor").arg(path).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_library_whose_rpath_leads_to_mpichs_fortran_library_gets_twill() {
    let folder = scratch();
    let other = library(folder.path(), "libmpifort.so.12", FOREIGN, &[]);
    let flags = ["-Wl,--no-as-needed,--disable-new-dtags".as_ref(), &*other];
    let solver = library(folder.path(), "libsolver.so", "", &flags);
    for tags in ["-Wl,--enable-new-dtags", "-Wl,--disable-new-dtags"] {
        let program = Program::build_with("pair", |folder| {
            let mut compiler = mpich_compiler(folder, &PREFIX.join("lib/mpich/libmpi.so"));
            compiler.arg(tags).args(linking(&solver));
            compiler
        });
        runs(&[], &program);
    }
}

#[test]
fn the_first_soname_of_the_standard_abi_gets_twill() {
    let folder = scratch();
    let [search, other] = linking(&library(folder.path(), "libmpi_abi.so.0", FOREIGN, &[]));
    runs(&[], &built_by_mpicc(&["-Wl,--disable-new-dtags", &search, &other]));
}

#[test]
fn a_module_with_common_blocks_of_its_own_has_its_sentinels_recognized() {
    let folder = scratch();
    let text = "int mpipriv1_[7]; void mpi_init_(), mpi_allreduce_(), mpi_finalize_();
        int run(void) {
            int one = 1, total = 1, integer = 0x4c00041b, sum = 0x58000003, world = 0x44000000, error;
            mpi_init_(&error);
            mpi_allreduce_(mpipriv1_ + 1, &total, &one, &integer, &sum, &world, &error);
            mpi_finalize_(&error);
            return total != 2;
        }";
    let other = library(folder.path(), "libmpifort.so.12", FOREIGN, &[]);
    let module =
        library(folder.path(), "module.so", text, &["-Wl,--no-as-needed".as_ref(), &other]);
    let interpreter = Program::build_with("loading", |_| {
        let mut compiler = Command::new("cc");
        compiler.args(["-Wl,--no-as-needed", "-ldl"]);
        compiler
    });
    succeeds(interpreter.on("2").arg(module));
}

#[test]
fn a_profiler_for_the_other_abi_is_named_with_both_libraries() {
    let (folder, program) = (scratch(), Program::build("pair", Abi::Standard));
    let mpich = PREFIX.join("lib/mpich/libmpi.so.12");
    let text = "int PMPI_Barrier(int), PMPI_Finalize(void);
        int MPI_Finalize(void) { return PMPI_Barrier(0x44000000) || PMPI_Finalize(); }";
    let tool = library(folder.path(), "libmpiP.so", text, &["-Wl,--no-as-needed".as_ref(), &mpich]);
    let preload = format!("LD_PRELOAD={}", tool.display());
    let output = launcher("2").args(["env", &preload]).arg(&program.path).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    let line = message.lines().find(|line| line.contains("MPI_Barrier")).expect(&message);
    for name in ["two MPI libraries", "libmpi_abi.so.1", "libmpi.so.12", "libmpiP.so"] {
        assert!(line.contains(name), "{message}");
    }
    // Behind a script the launcher's stubs may load both libraries, of which the program uses one.
    let output = launcher("2").arg("env").arg(&program.path).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn the_doctor_names_the_abi_of_a_program_that_will_run() {
    let mpich = linked_to_another("libmpifort.so.12", &[]);
    for (program, abi) in [(built_by_mpicc(&[]), "standard"), (mpich, "MPICH")] {
        let (status, words) = doctor(&program.path);
        assert!(status == Some(0) && words.contains(abi) && words.contains("will run"), "{words}");
    }
}

#[test]
fn the_doctor_says_what_stops_a_program() {
    let folder = scratch();
    let is_refused = |path: &Path, reason: &str| {
        let (status, words) = doctor(path);
        assert!(
            status == Some(1) && words.contains(reason) && words.contains("will not run"),
            "{words}"
        );
    };
    is_refused(&linked_to_another("libmpi.so.40", &[]).path, "Open MPI");

    let all = "-Wl,--no-as-needed".as_ref();
    let [mpich, standard] =
        ["libmpi.so.12", "libmpi_abi.so.1"].map(|it| PREFIX.join("lib/mpich").join(it));
    is_refused(&library(folder.path(), "both.so", "", &[all, &mpich, &standard]), "two ABIs");
    let text = "int MPIX_Unheard_of(void), PyLong_FromLong(long); int f(void) { return MPIX_Unheard_of() + PyLong_FromLong(0); }";
    is_refused(
        &library(folder.path(), "module.so", text, &[all, &mpich]),
        "imports: MPIX_Unheard_of\n",
    );
    let gone = library(folder.path(), "libgone.so", "", &[]);
    let user = library(folder.path(), "user.so", "", &[all, &mpich, &gone]);
    std::fs::remove_file(gone).unwrap();
    is_refused(&user, "libgone.so is not found");

    for (path, reason) in [("bin/mpicc", "is a script"), ("include/mpi.h", "not a program")] {
        let (status, words) = doctor(&PREFIX.join(path));
        assert!(status == Some(2) && words.contains(reason), "{words}");
    }
}
