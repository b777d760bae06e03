//! The threads that Twill starts in a program's process.

use std::{
    ffi::{c_char, c_int},
    io,
    mem::MaybeUninit,
    thread::{Builder, JoinHandle},
};

/// The names of Twill's threads. Each acts only for a call or a peer of the process, so none keeps
/// a deadlock from being proved.
pub const NAMES: [&str; 8] = [
    "twill-io",
    "twill-profile",
    "twill-progress",
    "twill-resolve",
    "twill-spawn",
    "twill-test",
    "twill-unmaps",
    "twill-verbs",
];

/// Starts a thread that takes none of the program's signals, but for its own faults.
pub fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    debug_assert!(NAMES.contains(&name), "{name} would count as a thread of the program");
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read. A new thread inherits the mask.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        for fault in
            [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS]
        {
            libc::sigdelset(all.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let thread = Builder::new().name(name.into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        thread
    }
}

/// Keeps this thread from preempting another when it wakes (`SCHED_BATCH` in sched(7)). It then runs on a
/// processor that is idle or is yielded, or at the end of a time slice. A real-time policy stays.
pub fn stop_preempting() {
    // SAFETY: the parameters are all zero, as the policy needs. A refusal changes nothing.
    unsafe {
        if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        }
    }
}

/// Runs `body` unseen by ThreadSanitizer, if the program has that. It sees Twill's calls of `memcpy`,
/// but not the atomics that order them.
pub fn unsanitized(body: impl FnOnce()) {
    let annotate = |names: [&std::ffi::CStr; 2]| {
        for name in names {
            // SAFETY: the symbol is null, or the sanitizer's function that takes a file and a line.
            unsafe {
                let found = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
                let found: Option<unsafe extern "C" fn(*const c_char, c_int)> =
                    std::mem::transmute(found);
                found.inspect(|annotation| annotation(c"".as_ptr(), 0));
            }
        }
    };
    annotate([c"AnnotateIgnoreReadsBegin", c"AnnotateIgnoreWritesBegin"]);
    body();
    annotate([c"AnnotateIgnoreReadsEnd", c"AnnotateIgnoreWritesEnd"]);
}

/// How often this thread has lost its processor to another while it could have run.
pub fn involuntary_switches() -> u64 {
    // SAFETY: all zeros is a valid `rusage`, and the call writes only that.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw as u64
    }
}
