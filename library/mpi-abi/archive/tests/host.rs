//! A Rust program and a C library on one engine.

use std::{ffi::c_int, fs, process::Command};

use libloading::Library;
use twill::{Communicator, ErrorClass, Result};
use twill_mpi_abi::CLibraries;

fn solver() -> Library {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (library, source) = (folder.path().join("solver.so"), "tests/solver.c");
    fs::write(folder.path().join("mpi.h"), twill_mpi_table::header()).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", source, "-I"]).arg(folder.path());
    assert!(compiler.arg("-o").arg(&library).status().unwrap().success());
    // SAFETY: it has no initializer.
    unsafe { Library::new(library) }.unwrap()
}

#[twill::test(ranks = 3)]
fn a_communicator_goes_to_a_c_library_and_another_comes_back(world: &Communicator) -> Result<()> {
    let (library, c, comm) = (solver(), CLibraries::start(world)?, world.dup()?);
    assert_eq!(CLibraries::start(world).unwrap_err().class(), ErrorClass::Other);
    comm.send(&(world.rank() + 1), (world.rank() + 1) % 3, 7)?;
    let (handle, mut made) = (c.handle(&comm)?, 0);
    // SAFETY: the functions have these types, and the handles are in use only here.
    unsafe {
        let solve = library.get::<extern "C" fn(usize, *mut usize) -> c_int>(b"solve").unwrap();
        assert_eq!(solve(handle, &mut made), 6);
        let reversed = c.communicator(made)?;
        c.free(made)?;
        assert_eq!(c.communicator(made).unwrap_err().class(), ErrorClass::Comm);
        assert_eq!(reversed.allgather_vec(&world.rank())?, [2, 1, 0]);
        c.finish()?;
        assert_eq!(library.get::<extern "C" fn() -> c_int>(b"deletions").unwrap()(), 1);
    }
    world.barrier()
}
