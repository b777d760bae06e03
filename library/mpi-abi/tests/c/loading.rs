//! The launcher's choice of library, and that it disturbs no other library or tool.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::install::{PREFIX, Program, launcher, mpich_compiler, scratch, source, succeeds};

pub const SCRIPT: [&str; 3] = ["sh", "-c", r#""$0" "$@"; exit"#];
/// Ends any process that loads it.
pub const FOREIGN: &str =
    "void _exit(int); __attribute__((constructor)) static void f(void) { _exit(77); }";

pub fn library(folder: &Path, soname: &str, text: &str, needs: &[&Path]) -> PathBuf {
    let (library, source) = (folder.join(soname), folder.join(format!("{soname}.c")));
    fs::write(&source, text).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", &format!("-Wl,-rpath,$ORIGIN,-soname,{soname}"), "-o"]);
    succeeds(compiler.args([&library, &source]).args(needs));
    library
}

/// `pair.c`, with an RPATH that leads to another MPI library called `soname`.
pub fn linked_to_another(soname: &str, flags: &[&str]) -> Program {
    Program::build_with("pair", |folder| {
        let mut compiler = mpich_compiler(folder, &PREFIX.join("lib/mpich/libmpi.so"));
        compiler.arg("-Wl,--disable-new-dtags,-rpath,$ORIGIN").args(flags);
        compiler.arg(library(folder, soname, FOREIGN, &[]));
        compiler
    })
}

pub fn built_by_mpicc(flags: &[&str]) -> Program {
    Program::build_with("pair", |_| {
        let mut compiler = Command::new(PREFIX.join("bin/mpicc"));
        compiler.args(flags);
        compiler
    })
}

/// Runs `program` under `tool` as two ranks, directly and behind a script.
pub fn runs(tool: &[&str], program: &Program) {
    for wrapper in [&[][..], &SCRIPT] {
        succeeds(launcher("2").args(wrapper).args(tool).arg(&program.path));
    }
}

fn is_refused_as_open_mpi(command: &mut Command) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(126), "{message}");
    assert!(message.contains("Open MPI") && message.contains("rebuild"), "{message}");
}

#[test]
fn a_program_whose_rpath_leads_to_another_mpich_gets_twill_also_under_a_script() {
    for soname in ["libmpi.so.12", "libmpich.so.12", "libmpifort.so.12", "libmpichfort.so.12"] {
        let program = linked_to_another(soname, &[]);
        let mut alone = Command::new(&program.path);
        let alone = alone.env("LD_LIBRARY_PATH", PREFIX.join("lib/mpich")).output().unwrap();
        assert_eq!(alone.status.code(), Some(77), "the other library must win without Twill");
        runs(&[], &program);
    }
}

#[test]
fn a_prefix_with_a_space_does_the_same() {
    let (folder, program) = (scratch(), linked_to_another("libmpi.so.12", &[]));
    let moved = folder.path().join("a prefix");
    succeeds(Command::new("cp").arg("-al").args([&*PREFIX, &moved]));
    for wrapper in [&[][..], &SCRIPT] {
        let mut command = Command::new("timeout");
        command.arg("120").arg(moved.join("bin/mpiexec")).args(["-n", "2"]);
        succeeds(command.args(wrapper).arg(&program.path));
    }
}

#[test]
fn the_audit_module_does_it_for_another_launcher() {
    let program = linked_to_another("libmpi.so.12", &[]);
    let audit = format!("LD_AUDIT={}", PREFIX.join("lib/mpich/twill-redirect.so").display());
    runs(&["env", "-u", "LD_PRELOAD", &audit], &program);
}

#[test]
fn an_interpreter_gets_twill_for_its_modules_and_keeps_its_own_runpath() {
    let module = linked_to_another("libmpich.so.12", &["-shared", "-fPIC"]);
    let interpreter = Program::build_with("loading", |folder| {
        library(folder, "libnear.so", "", &[]);
        let mut compiler = Command::new("cc");
        compiler.args(["-Wl,--no-as-needed,--enable-new-dtags,-rpath,$ORIGIN", "-ldl"]);
        compiler
    });
    // As mpi4py's wheel does, it first opens the other library by its path.
    let other = module.path.with_file_name("libmpich.so.12");
    succeeds(interpreter.on("2").arg("libnear.so").args([&other, &module.path]));
}

#[test]
fn a_profiling_library_comes_before_twill() {
    let folder = scratch();
    let text = "void _exit(int); int MPI_Finalize(void) { _exit(42); }";
    let tool = library(folder.path(), "libtool.so", text, &[]);
    let program = Program::build_with("pair", |folder| {
        let other = library(folder, "libmpi.so.12", FOREIGN, &[]);
        let mut compiler = mpich_compiler(folder, &tool);
        compiler.arg("-Wl,--disable-new-dtags,-rpath,$ORIGIN,-rpath").arg(tool.parent().unwrap());
        compiler.arg(PREFIX.join("lib/mpich/libmpi.so")).arg(other);
        compiler
    });
    for wrapper in [&[][..], &SCRIPT] {
        let output = launcher("2").args(wrapper).arg(&program.path).output().unwrap();
        assert_eq!(output.status.code(), Some(42), "{output:?}");
    }
}

#[test]
fn a_library_may_have_much_initial_exec_tls() {
    let folder = scratch();
    let text = r#"__thread char big[1 << 20] __attribute__((tls_model("initial-exec")));
        char *get(void) { return big; }"#;
    let big = library(folder.path(), "libbig.so", text, &[]);
    let rpath = format!("-Wl,--no-as-needed,-rpath,{}", folder.path().display());
    let flags = [&*rpath, big.to_str().unwrap()];
    runs(&[], &built_by_mpicc(&flags));
    runs(&[], &linked_to_another("libmpi.so.12", &flags));
}

#[test]
fn a_program_for_open_mpi_is_told_to_be_rebuilt_also_under_a_script() {
    let program = linked_to_another("libmpi.so.40", &[]);
    is_refused_as_open_mpi(&mut program.on("2"));
    is_refused_as_open_mpi(launcher("2").args(SCRIPT).arg(&program.path));
}

#[test]
fn an_interpreter_may_load_open_mpi_but_not_start_it() {
    let (folder, interpreter) = (
        scratch(),
        Program::build_with("loading", |_| {
            let mut compiler = Command::new("cc");
            compiler.args(["-Wl,--no-as-needed", "-ldl"]);
            compiler
        }),
    );
    let start = "int opal_init_util(int *count, char ***words) { return 0; }";
    let opal = library(folder.path(), "libopen-pal.so.40", start, &[]);
    let run = "int opal_init_util(int *, char ***); int run(void) { return opal_init_util(0, 0); }";
    let open_mpi = library(folder.path(), "libmpi.so.40", run, &[&opal]);
    is_refused_as_open_mpi(interpreter.on("2").arg(&open_mpi));
    succeeds(launcher("2").args(["-x", "TWILL_SINGLETON=on"]).args([&interpreter.path, &open_mpi]));
    succeeds(interpreter.on("2").arg(library(folder.path(), "libmpi.so.40", "", &[])));
}

#[test]
#[ignore = "needs Valgrind; .ci/steps/44-users-tools installs it"]
fn valgrind_runs_a_rank() {
    // The request is refused outside Valgrind, so the rank is known to have stayed under it.
    let folder = scratch();
    let text = "#include <valgrind/valgrind.h>\nvoid _exit(int);
        __attribute__((constructor)) static void f(void) { if (!RUNNING_ON_VALGRIND) _exit(78); }";
    let probe = library(folder.path(), "libprobe.so", text, &[]);
    let rpath = format!("-Wl,--no-as-needed,-rpath,{}", folder.path().display());
    let flags = [&*rpath, probe.to_str().unwrap()];
    for program in [built_by_mpicc(&flags), linked_to_another("libmpi.so.12", &flags)] {
        runs(&["valgrind", "-q", "--error-exitcode=9"], &program);
    }
}

#[test]
#[ignore = "needs the compiler's sanitizer libraries; .ci/steps/44-users-tools installs them"]
fn sanitizers_run_a_rank() {
    // Older ThreadSanitizers cannot place their memory among a newer kernel's random addresses.
    for (flag, tool) in [("-fsanitize=address", &[][..]), ("-fsanitize=thread", &["setarch", "-R"])]
    {
        runs(tool, &built_by_mpicc(&[flag]));
        runs(tool, &linked_to_another("libmpi.so.12", &[flag]));
    }
    runs(&["env", "ASAN_OPTIONS=verbosity=0"], &built_by_mpicc(&["-fsanitize=address"]));
}

#[test]
#[ignore = "needs Lmod; .ci/steps/44-users-tools installs it"]
fn lmod_offers_the_installation_through_a_link_and_takes_it_away() {
    let (folder, version) = (scratch(), env!("CARGO_PKG_VERSION"));
    let tree = folder.path().join("site/twill");
    fs::create_dir_all(&tree).unwrap();
    let file = PREFIX.join("share/modulefiles/twill").join(version);
    std::os::unix::fs::symlink(file, tree.join(version)).unwrap();
    let script = r#"PATH=/usr/bin:/bin; source /usr/share/lmod/lmod/init/bash; before=$PATH
        module use "$PWD/site" && module load twill && mpicc "$0" -o program &&
        timeout 120 mpiexec -n 2 ./program none . && command -v mpiexec && module unload twill &&
        [[ $PATH == "$before" && -z $MPI_HOME ]]"#;
    let mut bash = Command::new("bash");
    bash.args(["-c", script]).arg(source("slow")).current_dir(&folder).env("HOME", folder.path());
    let output = bash.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let launcher = PREFIX.canonicalize().unwrap().join("bin/mpiexec");
    assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), launcher.to_str().unwrap());
}
