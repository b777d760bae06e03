//! What only the host's kernel can show. `hw-tests` has the rest, with a device that pins pages.

use std::ffi::c_void;

use super::*;

const LEN: usize = 64 << 10;

/// Whether a watch survives `change`, or `None` if this machine cannot make it.
fn survives(change: impl FnOnce(*mut c_void) -> bool) -> Option<bool> {
    let watcher = Watcher::get(&Eventfd::new().unwrap())
        .inspect_err(|why| println!("skipped: {why}"))
        .ok()?;
    // SAFETY: the kernel chooses the address.
    let start = unsafe {
        mm::mmap_anonymous(
            ptr::null_mut(),
            LEN,
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE,
        )
    }
    .unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    // Other tests' threads change mappings too.
    let watch = loop {
        assert!(Instant::now() < deadline);
        if let Some(watch) =
            watcher.watch(&(start.addr()..start.addr() + LEN), true).filter(Watch::is_current)
        {
            break watch;
        }
    };
    if !change(start) {
        println!("skipped: {}", io::Error::last_os_error());
        return None;
    }
    while !watcher.catch_up() {
        assert!(Instant::now() < deadline);
    }
    Some(!watch.is_stale())
}

#[test]
fn a_watch_ends_with_the_calls_that_give_no_event_and_not_with_others() {
    // SAFETY: each changes only the mapping that it is given, which nothing uses.
    unsafe {
        let guard = |at| libc::madvise(at, 4096, 102) == 0;
        let attach = |at: *mut c_void| {
            let id = libc::shmget(libc::IPC_PRIVATE, LEN, 0o600);
            let attached = libc::shmat(id, at, libc::SHM_REMAP);
            libc::shmctl(id, libc::IPC_RMID, ptr::null_mut());
            attached == at
        };
        assert_ne!(survives(|at| libc::madvise(at, LEN, libc::MADV_WILLNEED) == 0), Some(false));
        assert_ne!(survives(|at| libc::madvise(at, LEN, libc::MADV_FREE) == 0), Some(true));
        assert_ne!(survives(guard), Some(true));
        assert_ne!(survives(attach), Some(true));
    }
}
