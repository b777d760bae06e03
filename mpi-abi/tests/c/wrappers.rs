//! The compiler wrappers, and the launcher's choice of library.

use std::{fs, path::Path, process::Command};

use crate::install::{PREFIX, Program, launcher, mpich_compiler, scratch, source, succeeds};

#[test]
fn a_moved_install_builds_programs_that_need_no_variable_or_launcher() {
    let folder = scratch();
    let moved = folder.path().join("a prefix, with $igns");
    succeeds(Command::new("cp").arg("-al").args([&*PREFIX, &moved]));
    let shown = succeeds(
        Command::new(moved.join("bin/mpicc"))
            .args(["-show", "-o", "alone"])
            .arg(source("environment")),
    );
    assert!(!shown.contains(PREFIX.to_str().unwrap()), "{shown}");
    succeeds(Command::new("sh").args(["-c", &shown]).current_dir(&folder));
    succeeds(
        Command::new("timeout")
            .args(["120", "./alone"])
            .current_dir(&folder)
            .env_remove("LD_LIBRARY_PATH"),
    );
}

#[test]
fn the_wrappers_show_their_flags() {
    let prefix = PREFIX.canonicalize().unwrap().display().to_string();
    let show = |wrapper: &str, flags: &[&str]| {
        succeeds(Command::new(PREFIX.join("bin").join(wrapper)).args(flags)).replace('"', "")
    };
    assert_eq!(show("mpicc", &["-showme:compile"]), format!("-I{prefix}/include\n"));
    assert_eq!(
        show("mpicxx", &["-show", "-c", "a.cc"]),
        format!("c++ -I{prefix}/include -c a.cc\n")
    );
    let link = show("mpicc", &["--showme:link"]);
    assert!(
        link.starts_with(&format!("-L{prefix}/lib ")) && link.ends_with(" -lmpi_abi\n"),
        "{link}"
    );
}

#[test]
fn the_header_is_strict_c89() {
    let flags = ["-std=c89", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"];
    succeeds(Command::new("cc").args(flags).arg(PREFIX.join("include/mpi.h")));
}

/// A program whose RPATH leads to a library called `soname`, which ends any process that loads it.
fn linked_to_another(soname: &str) -> Program {
    Program::build_with("environment", |folder: &Path| {
        let (library, text) = (folder.join(soname), folder.join("other.c"));
        let ends =
            "void _exit(int); __attribute__((constructor)) static void f(void) { _exit(77); }";
        fs::write(&text, ends).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", &format!("-Wl,-soname,{soname}"), "-o"]);
        succeeds(compiler.args([&library, &text]));

        let mut compiler = mpich_compiler(folder, &PREFIX.join("lib/mpich/libmpi.so"));
        compiler.arg("-Wl,--disable-new-dtags,-rpath,$ORIGIN").arg(library);
        compiler
    })
}

#[test]
fn a_program_whose_rpath_leads_to_another_mpich_gets_twill_also_under_a_script() {
    for soname in ["libmpi.so.12", "libmpich.so.12"] {
        let program = linked_to_another(soname);
        let mut alone = Command::new(&program.path);
        let alone = alone.env("LD_LIBRARY_PATH", PREFIX.join("lib/mpich")).output().unwrap();
        assert_eq!(alone.status.code(), Some(77), "the other library must win without Twill");
        succeeds(&mut program.on("2"));
        succeeds(launcher("2").args(["sh", "-c", "\"$0\""]).arg(&program.path));
    }
}

#[test]
fn a_program_for_open_mpi_is_told_to_be_rebuilt() {
    let output = linked_to_another("libmpi.so.40").on("2").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(126), "{message}");
    assert!(message.contains("Open MPI") && message.contains("rebuild"), "{message}");
}
