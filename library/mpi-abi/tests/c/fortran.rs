//! The programs in `tests/fortran`, as compilers and build systems make them with Twill and with MPICH.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::install::{PREFIX, launcher, scratch, source, succeeds};

fn fortran(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fortran").join(name)
}

fn wrapper(name: &str, flags: &[&str]) -> Command {
    let mut wrapper = Command::new(PREFIX.join("bin").join(name));
    wrapper.args(flags);
    wrapper
}

/// Builds a program for each binding and one in two languages, and runs them on Twill.
fn every_binding_works(fortran_compiler: impl Fn() -> Command, mut c_compiler: Command) {
    let folder = scratch();
    succeeds(c_compiler.arg("-c").arg(fortran("languages.c")).current_dir(&folder));
    for name in ["header.f", "module.f90", "f08.f90", "files.f90", "languages.f90"] {
        let mut compiler = fortran_compiler();
        compiler.args(["-O2", "-o", "program"]).args([fortran(name), fortran("check.f90")]);
        succeeds(
            compiler.args((name == "languages.f90").then_some("languages.o")).current_dir(&folder),
        );
        succeeds(launcher("3").arg(folder.path().join("program")));
    }
}

/// A folder with `f08.f90`, `check.f90` and a build system's `files`.
fn project(files: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = scratch();
    for name in ["f08.f90", "check.f90"] {
        fs::copy(fortran(name), folder.path().join(name)).unwrap();
    }
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

/// Runs a user's `script` in `folder`, and then the program `f08` that it has built there.
fn builds(folder: &Path, script: &str) {
    let path = format!("{}:{}", PREFIX.join("bin").display(), env::var("PATH").unwrap());
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(folder).env("PATH", path);
    succeeds(shell.env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig")));
    let needed = succeeds(Command::new("readelf").arg("-d").arg(folder.join("f08")));
    assert!(
        needed.contains("libmpi_abi.so.1") && needed.matches("[libmpi").count() == 1,
        "{needed}"
    );
    succeeds(launcher("2").arg(folder.join("f08")));
}

#[test]
fn the_wrapper_names_a_compiler_that_it_cannot_run() {
    let output = wrapper("mpifort", &["-fc=no-such-compiler", "a.f90"]).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && message.contains("cannot run no-such-compiler"),
        "{message}"
    );
}

#[test]
#[ignore = "needs gfortran; .ci/steps/46-fortran installs it"]
fn gfortran_builds_every_binding() {
    every_binding_works(|| wrapper("mpifort", &["-fc=gfortran"]), wrapper("mpicc", &[]));
}

#[test]
#[ignore = "needs gfortran and Debian's MPICH; .ci/steps/46-fortran installs them"]
fn programs_of_mpichs_fortran_and_cxx_bindings_run() {
    every_binding_works(|| Command::new("mpifort.mpich"), Command::new("mpicc.mpich"));
    let folder = scratch();
    let program = folder.path().join("cxx");
    let text = source("cxx_bindings").with_extension("cc");
    succeeds(Command::new("mpicxx.mpich").arg(text).arg("-o").arg(&program));
    succeeds(launcher("2").arg(program));
}

#[test]
#[ignore = "needs gfortran; .ci/steps/46-fortran installs it"]
fn an_install_that_cannot_be_written_keeps_its_modules_in_the_users_cache() {
    let folder = project(&[]);
    let copy = folder.path().join("a prefix");
    succeeds(Command::new("cp").arg("-al").args([&*PREFIX, &copy]));
    // Root may write anywhere, but not below a file.
    fs::remove_dir_all(copy.join("lib/twill")).ok();
    fs::write(copy.join("lib/twill"), "").unwrap();
    builds(
        folder.path(),
        r#"export XDG_CACHE_HOME=$PWD/cache
        "a prefix/bin/mpif90" -c check.f90 & "a prefix/bin/mpif90" -c f08.f90 && wait $!
        "a prefix/bin/mpif90" f08.o check.o -o f08
        test -e cache/twill/fortran/default/mpi_f08.mod && ! ls -d cache/twill/fortran/new.*"#,
    );
}

#[test]
#[ignore = "needs gfortran, CMake and pkg-config; .ci/steps/46-fortran installs them"]
fn cmake_and_pkg_config_find_the_bindings() {
    let lists = "cmake_minimum_required(VERSION 3.12)\nproject(f08 Fortran)\nfind_package(MPI REQUIRED)
        if(NOT (MPI_Fortran_HAVE_F77_HEADER AND MPI_Fortran_HAVE_F90_MODULE AND MPI_Fortran_HAVE_F08_MODULE))
          message(FATAL_ERROR \"a binding is missing\")\nendif()
        add_executable(f08 f08.f90 check.f90)\ntarget_link_libraries(f08 MPI::MPI_Fortran)\n";
    builds(project(&[("CMakeLists.txt", lists)]).path(), "cmake . && make");
    let script = "mpifort -showme:moddir && gfortran f08.f90 check.f90 $(pkg-config --cflags --libs mpi-fort) -o f08";
    builds(project(&[]).path(), script);
}

#[test]
#[ignore = "needs flang; .ci/steps/47-fortran-long installs it"]
fn other_tools_flang_builds_every_binding() {
    every_binding_works(|| wrapper("mpifort", &["-fc=flang-new-19"]), wrapper("mpicc", &[]));
}

#[test]
#[ignore = "needs Meson and Autoconf; .ci/steps/47-fortran-long installs them"]
fn other_tools_meson_and_autoconf_find_the_bindings() {
    let build = "project('f08', 'fortran')
        executable('f08', 'f08.f90', 'check.f90', dependencies: dependency('mpi', language: 'fortran'))";
    builds(
        project(&[("meson.build", build)]).path(),
        "meson setup build && ninja -C build && cp build/f08 .",
    );
    let configure = "AC_INIT([f08], [1])\nAC_PROG_FC([mpifort])\nAC_LANG([Fortran])\nAC_FC_SRCEXT([f90])
        AC_SEARCH_LIBS([MPI_Init], [], [], [AC_MSG_ERROR([no MPI])])\nAC_CONFIG_FILES([Makefile])\nAC_OUTPUT";
    let files =
        [("configure.ac", configure), ("Makefile.in", "f08:\n\t@FC@ f08.f90 check.f90 -o f08\n")];
    builds(project(&files).path(), "autoconf && ./configure && make");
}
