//! Lets a process leave its part when it exits without finalizing, or is told to end.

use std::{
    ffi::c_int,
    io::{self, Read},
    os::fd::IntoRawFd,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicI32, Ordering::SeqCst},
    },
};

use twill_diagnosis::{FATAL_HANDLER, handler_of};

pub(crate) const SIGNALLED: &str = "a signal ended it";

const SIGNALS: [c_int; 2] = [libc::SIGTERM, libc::SIGINT];
const HOLD_MILLISECONDS: c_int = 200;

type Action = Box<dyn FnOnce(&str) + Send>;

/// It stays locked while the action runs, so nobody ends the process in the middle of that.
static ACTION: Mutex<Option<Action>> = Mutex::new(None);
/// The process that has the action, as opposed to a child of it, and the pipe to its thread.
static OWNER: OnceLock<(u32, c_int)> = OnceLock::new();
/// The signal that is to end the process once the action has run, or 0.
static SIGNAL: AtomicI32 = AtomicI32::new(0);

/// Has `action` called with the reason if the process ends before [`cancel`]. A signal that the
/// program handles or ignores is left to it.
pub fn on_interruption(action: impl FnOnce(&str) + Send + 'static) -> io::Result<()> {
    replace(Some(Box::new(action)));
    if OWNER.get().is_some() {
        return Ok(());
    }
    let (mut reader, writer) = io::pipe()?;
    // The action allocates, which a signal handler must not.
    let serve = move || {
        if reader.read_exact(&mut [0]).is_ok() {
            interrupt(SIGNALLED);
        }
    };
    twill_transport::threads::spawn("twill-profile", serve)?;
    OWNER.get_or_init(|| (std::process::id(), writer.into_raw_fd()));
    let handler = *FATAL_HANDLER.get_or_init(|| at_signal as extern "C" fn(c_int) as usize);
    // SAFETY: both handlers live for good, since the library is never unloaded.
    unsafe {
        libc::atexit(at_exit);
        for signal in SIGNALS.into_iter().filter(|&it| handler_of(it) == libc::SIG_DFL) {
            libc::signal(signal, handler);
        }
    }
    Ok(())
}

/// Drops the action.
pub fn cancel() {
    replace(None);
}

fn replace(action: Option<Action>) {
    ACTION.lock().into_iter().zip([action]).for_each(|(mut it, new)| *it = new);
}

/// Calls the action, unless that was done or cancelled. After a signal the program may still get as
/// far as an exit or an abort, but that signal is the reason, and ends the process.
pub fn interrupt(reason: &str) {
    if !is_owner() {
        return;
    }
    // SAFETY: zeros are a valid set.
    let [mut all, mut before] = unsafe { std::mem::zeroed() };
    // A handler of the program's may abort too, and would wait for this very thread.
    // SAFETY: both sets are locals.
    unsafe {
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
    }
    if let Ok(mut action) = ACTION.lock()
        && let Some(action) = action.take()
    {
        action(if SIGNAL.load(SeqCst) == 0 { reason } else { SIGNALLED });
    }
    if let signal @ 1.. = SIGNAL.load(SeqCst) {
        end_by(signal);
    }
    // SAFETY: as above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
}

fn is_owner() -> bool {
    OWNER.get().is_some_and(|it| it.0 == std::process::id())
}

extern "C" fn at_exit() {
    interrupt("a rank exited");
}

extern "C" fn at_signal(signal: c_int) {
    // A handler that the program has installed since may call the one that it replaced.
    if FATAL_HANDLER.get() != Some(&handler_of(signal)) {
        return;
    }
    SIGNAL.store(signal, SeqCst);
    // SAFETY: it writes one byte of a constant, to a pipe that is never closed.
    let tell = |it: &(u32, c_int)| unsafe { libc::write(it.1, [0_u8].as_ptr().cast(), 1) };
    if !is_owner() || OWNER.get().map(tell) != Some(1) {
        return end_by(signal);
    }
    // This thread would have ended here. It goes on only in case that it holds what the action needs.
    // SAFETY: it watches no descriptor.
    unsafe { libc::poll(std::ptr::null_mut(), 0, HOLD_MILLISECONDS) };
}

fn end_by(signal: c_int) {
    // SAFETY: neither call touches memory, and both may be made in a handler.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::kill(libc::getpid(), signal);
    }
}
