//! The three functions of the C library that Twill defines. Each passes its call on.
//!
//! A page can be registered with only one userfaultfd, and the kernel tells the holder nothing when it
//! refuses another. So `ioctl` repeats a call that was refused because of Twill. `madvise` and `shmat`
//! each have one use that takes pages with no event.

use std::{
    ffi::{c_int, c_ulong, c_void},
    fs, io,
    mem::transmute,
    sync::atomic::{
        AtomicBool, AtomicPtr,
        Ordering::{Relaxed, SeqCst},
    },
};

use super::{HAS_SILENT_CHANGE, Watcher, userfaultfd};

type Ioctl = unsafe extern "C" fn(c_int, c_ulong, ...) -> c_int;

static HAS_SEEN_USERFAULTFD: AtomicBool = AtomicBool::new(false);

/// Whether the program has a userfaultfd whose calls do not come here, as when it has loaded Twill
/// with `dlopen`.
pub fn is_bypassed() -> bool {
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let mut targets = descriptors.filter_map(|it| fs::read_link(it.path()).ok());
    !HAS_SEEN_USERFAULTFD.load(Relaxed)
        && targets.any(|it| it.as_os_str() == "anon_inode:[userfaultfd]")
}

/// # Safety
/// As for ioctl(2), whose one variadic argument Linux passes like a fixed one.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // Not a `OnceLock`: this may run in a signal handler.
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    if NEXT.load(Relaxed).is_null() {
        // SAFETY: the name is a C string.
        NEXT.store(unsafe { libc::dlsym(libc::RTLD_NEXT, c"ioctl".as_ptr()) }, Relaxed);
    }
    // SAFETY: the symbol is the C library's function, which a static program lacks. The arguments
    // are the caller's.
    let pass_on = || unsafe {
        match transmute::<*mut c_void, Option<Ioctl>>(NEXT.load(Relaxed)) {
            Some(next) => next(descriptor, request, argument),
            None => libc::syscall(libc::SYS_ioctl, descriptor, request, argument) as c_int,
        }
    };
    let result = pass_on();
    // The kernel ignores the upper half, which a caller's `int` may have filled.
    match c_ulong::from(request as u32) {
        userfaultfd::API => HAS_SEEN_USERFAULTFD.store(true, Relaxed),
        userfaultfd::REGISTER
            if result == -1 && io::Error::last_os_error().raw_os_error() == Some(libc::EBUSY) =>
        {
            // SAFETY: the kernel has read the structure, which begins with an address and a length.
            let [start, len] = unsafe { argument.cast::<[usize; 2]>().read_unaligned() };
            let (result, error) = Watcher::without(start..start + len, || {
                (pass_on(), io::Error::last_os_error().raw_os_error().unwrap_or(0))
            });
            // SAFETY: it is this thread's own variable.
            unsafe { *libc::__errno_location() = error };
            return result;
        }
        _ => {}
    }
    result
}

/// Not through the next definition: allocators call it, and looking for that may allocate.
///
/// # Safety
/// As for madvise(2).
#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int {
    const MADV_GUARD_INSTALL: c_int = 102;
    // SAFETY: the arguments are the caller's.
    let result = unsafe { libc::syscall(libc::SYS_madvise, start, len, advice) };
    if advice == MADV_GUARD_INSTALL {
        HAS_SILENT_CHANGE.store(true, SeqCst);
    }
    result as c_int
}

/// # Safety
/// As for shmat(2).
#[unsafe(no_mangle)]
unsafe extern "C" fn shmat(id: c_int, at: *const c_void, flags: c_int) -> *mut c_void {
    // SAFETY: the arguments are the caller's.
    let start = unsafe { libc::syscall(libc::SYS_shmat, id, at, flags) };
    if flags & libc::SHM_REMAP != 0 {
        HAS_SILENT_CHANGE.store(true, SeqCst);
    }
    std::ptr::with_exposed_provenance_mut(start as usize)
}
