//! Whether this process has arranged for a signal whose handler could end a wait.
//!
//! A signal with no handler can only kill. One from outside the job cannot be predicted, and is
//! ignored, like a debugger that has not attached yet.

use std::{fs, mem, ptr, sync::OnceLock};

use libc::c_int;
use rustix::process::{Resource, WaitId, WaitIdOptions, getrlimit, waitid};

/// Runtimes always handle these, for faults or Ctrl-C, so a handler does not imply a pending
/// signal.
const ALWAYS_HANDLED: [c_int; 8] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGABRT,
    libc::SIGINT,
];
/// `fcntl` command, the same on every architecture that Twill runs on.
const F_GETSIG: c_int = 11;

/// Whether a timer, a limit, a child, a wrapper or a descriptor may yet run one of this process's handlers.
pub fn is_handler_due() -> bool {
    let has_any_handler =
        || (1..=libc::SIGRTMAX()).any(|it| !ALWAYS_HANDLED.contains(&it) && is_handled(it));
    has_interval_timer()
        || is_handled(libc::SIGXCPU) && getrlimit(Resource::Cpu).current.is_some()
        || has_posix_timer().unwrap_or_else(has_any_handler)
        || has_any_handler() && (has_child() || has_wrapper() || has_signalling_descriptor())
}

/// The address of a handler of Twill's own that only ends the process, and so counts as none.
pub static FATAL_HANDLER: OnceLock<usize> = OnceLock::new();

fn is_handled(signal: c_int) -> bool {
    let handler = handler_of(signal);
    ![libc::SIG_DFL, libc::SIG_IGN].contains(&handler) && FATAL_HANDLER.get() != Some(&handler)
}

/// The address of the handler of `signal`, or `SIG_DFL` or `SIG_IGN`. A handler may call it.
pub fn handler_of(signal: c_int) -> usize {
    // SAFETY: zeros are a valid action, and with no new one the call only stores the old one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action);
        action.sa_sigaction
    }
}

/// From `alarm` or `setitimer`. Those of CPU time count too, since a wait uses a little.
fn has_interval_timer() -> bool {
    let is_armed = |which: c_int| {
        // SAFETY: zeros are a valid timer, and the call stores one.
        let left = unsafe {
            let mut timer: libc::itimerval = mem::zeroed();
            libc::syscall(libc::SYS_getitimer, which, &raw mut timer);
            timer.it_value
        };
        (left.tv_sec, left.tv_usec) != (0, 0)
    };
    let timers = [
        (libc::ITIMER_REAL, libc::SIGALRM),
        (libc::ITIMER_VIRTUAL, libc::SIGVTALRM),
        (libc::ITIMER_PROF, libc::SIGPROF),
    ];
    timers.into_iter().any(|(which, signal)| is_armed(which) && is_handled(signal))
}

/// From `timer_create`, if the kernel lists those. One that starts a thread has a helper thread,
/// which counts as a thread outside MPI.
fn has_posix_timer() -> Option<bool> {
    let is_due = |timer: &str| {
        let field = |name| timer.lines().find_map(|line| line.strip_prefix(name));
        let id: c_int = timer.lines().next()?.parse().ok()?;
        let signal = field("signal: ")?.split('/').next()?.parse().ok()?;
        // SAFETY: zeros are a valid timer, and the call stores one or fails.
        let left = unsafe {
            let mut timer: libc::itimerspec = mem::zeroed();
            libc::syscall(libc::SYS_timer_gettime, id, &raw mut timer);
            timer.it_value
        };
        let is_armed = (left.tv_sec, left.tv_nsec) != (0, 0);
        Some(is_armed && !field("notify: ")?.starts_with("none") && is_handled(signal))
    };
    let timers = fs::read_to_string("/proc/self/timers").ok()?;
    // Each begins with "ID: ", in which "ClockID: " ends too.
    Some(format!("\n{timers}").split("\nID: ").skip(1).any(|timer| is_due(timer) != Some(false)))
}

/// A child sends `SIGCHLD` when it ends, and may send any other signal before.
fn has_child() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    waitid(WaitId::All, options).is_ok()
}

/// A wrapper may send a signal when its own timer is up, as `timeout` does. `twill run` makes what
/// it starts the leader of a process group.
fn has_wrapper() -> bool {
    // SAFETY: the call has no arguments and cannot fail.
    let group = unsafe { libc::getpgrp() };
    group as u32 != std::process::id()
}

/// One with `O_ASYNC`. That of `twill run` sends `SIGKILL`, which has no handler.
fn has_signalling_descriptor() -> bool {
    let signals = |descriptor: c_int| {
        // SAFETY: these only read numbers, and fail if the descriptor has been closed.
        let [flags, signal] =
            [libc::F_GETFL, F_GETSIG].map(|it| unsafe { libc::fcntl(descriptor, it) });
        let signal = if signal == 0 { libc::SIGIO } else { signal };
        flags >= 0 && flags & libc::O_ASYNC != 0 && is_handled(signal)
    };
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).any(signals)
}
