//! Finds a second MPI library in this process.
//!
//! The loader binds each `MPI_` name to one library, whichever ABI its caller was built for. So
//! some caller then passes handles that mean nothing here, or starts a world of its own.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::abi::ABI;

/// A sentence that names both libraries, if a part of the program is linked to another.
pub fn describe() -> Option<String> {
    let objects = loaded();
    let own = file_of(describe as *const c_void)?;
    // Whole names, since a profiler's may begin like them, as mpiP's `libmpiP.so` does.
    let is_mpi = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let stem = name.split('.').next().and_then(|stem| stem.strip_prefix("libmpi"));
        matches!(stem, Some("" | "_abi" | "ch" | "fort" | "chfort" | "cxx" | "chcxx"))
    };
    if !objects.iter().any(|path| is_mpi(path) && *path != own) {
        return None;
    }
    // The launcher's stubs load both of Twill's libraries, for whatever may ask for one later.
    let is_stub =
        |path: &Path| path.file_name().is_some_and(|it| it.as_bytes().starts_with(b"twill-"));
    let mut users = objects.iter().filter(|path| !is_mpi(path) && !is_stub(path));
    let (user, other) =
        users.find_map(|user| Some((user, library_of(user).filter(|it| *it != own)?)))?;
    let user = if user.as_os_str().is_empty() { Path::new("the program") } else { user };
    Some(format!(
        "two MPI libraries are in this process: Twill's {} ({} ABI), and {}, which {} is linked to. \
         Build every part of the program, and any profiler, for one of them",
        own.display(),
        if ABI.is_mpich() { "MPICH" } else { "standard" },
        other.display(),
        user.display(),
    ))
}

unsafe fn path(text: *const c_char) -> PathBuf {
    // SAFETY: the caller gives a C string.
    std::ffi::OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()).into()
}

/// The paths of the loaded objects. The program's is empty.
fn loaded() -> Vec<PathBuf> {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader passes an object with a name, and the list that it was given.
        unsafe { (*all.cast::<Vec<PathBuf>>()).push(path((*object).dlpi_name)) };
        0
    }
    let mut all = Vec::<PathBuf>::new();
    // SAFETY: `add` takes its state for such a list.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
    all
}

fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `dladdr` only compares the address, and on success gives the name of its file.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &raw mut info) != 0).then(|| path(info.dli_fname))
    }
}

/// The first MPI library among the dependencies of `object`.
fn library_of(object: &Path) -> Option<PathBuf> {
    let name = CString::new(object.as_os_str().as_bytes()).ok()?;
    // SAFETY: nothing is loaded, so no code runs, and the handle is closed only once.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return None;
        }
        // Profilers define the names without the P.
        let library = file_of(libc::dlsym(handle, c"PMPI_Init".as_ptr()));
        libc::dlclose(handle);
        library
    }
}
