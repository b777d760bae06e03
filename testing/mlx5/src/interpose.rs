//! The C library's functions through which libibverbs reaches the kernel.
//!
//! Each has the contract of the function that it replaces. `open` and `ioctl` are variadic, and
//! Linux passes their third argument as it would a fixed one.

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};
use std::sync::OnceLock;

use rustix::io::Errno;

const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

/// Calls the definition that this library hides.
macro_rules! next {
    ($name:literal, $($argument:ident: $type:ty),* => $result:ty) => {{
        static NEXT: OnceLock<usize> = OnceLock::new();
        // SAFETY: the name is terminated.
        let next = NEXT.get_or_init(|| unsafe { libc::dlsym(libc::RTLD_NEXT, $name.as_ptr()) } as usize);
        // SAFETY: the C library defines it with this signature, and our caller keeps its contract.
        unsafe { std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> $result>(*next)($($argument),*) }
    }};
}

fn fail(error: Errno) -> c_int {
    // SAFETY: the address of this thread's `errno` is always valid.
    unsafe { *libc::__errno_location() = error.raw_os_error() };
    -1
}

/// libibverbs insists on a character device, and `/dev/zero` is one that anybody may open.
unsafe fn redirect(path: *const c_char) -> *const c_char {
    // SAFETY: a path that is not null is terminated.
    let ours = !path.is_null() && unsafe { CStr::from_ptr(path) } == c"/dev/infiniband/uverbs0";
    if ours { c"/dev/zero".as_ptr() } else { path }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the caller passes a path.
    let path = unsafe { redirect(path) };
    next!(c"open", path: *const c_char, flags: c_int, mode: c_uint => c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the caller passes a path.
    let path = unsafe { redirect(path) };
    next!(c"access", path: *const c_char, mode: c_int => c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the caller passes a path.
    let path = unsafe { redirect(path) };
    // SAFETY: this is `stat` by another name, which needs no symbol version.
    unsafe { libc::fstatat(libc::AT_FDCWD, path, status, 0) }
}

/// What `stat` is called in programs built for glibc before 2.33.
#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat(_: c_int, path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { stat(path, status) }
}

/// Without RDMA netlink, libibverbs looks for devices under `SYSFS_PATH`.
#[unsafe(no_mangle)]
unsafe extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    if (domain, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA) {
        return fail(Errno::PROTONOSUPPORT);
    }
    next!(c"socket", domain: c_int, kind: c_int, protocol: c_int => c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    if request as u32 != RDMA_VERBS_IOCTL {
        return next!(c"ioctl", fd: c_int, request: c_ulong, argument: *mut c_void => c_int);
    }
    // SAFETY: libibverbs makes this request, with a `struct ib_uverbs_ioctl_hdr`.
    unsafe { crate::ioctl::answer(fd, argument as usize) }.map_or_else(fail, |()| 0)
}
