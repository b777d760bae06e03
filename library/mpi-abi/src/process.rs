//! The process's one engine, which the world model and all sessions share.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicI32, Ordering::Relaxed},
    },
    thread::{self, ThreadId},
};

use twill::raw::{Engine, Threads, visible_lines};

use crate::{
    abi::ABI,
    error::{Error, Result, error, fail},
    lock,
    objects::MpiRequest,
    other_library,
};

static PROCESS: OnceLock<Process> = OnceLock::new();
static USERS: Mutex<Users> = Mutex::new(Users { open: 0, lasts_until_exit: None });
static HAS_THREADS: AtomicBool = AtomicBool::new(false);
static CHECKS: AtomicBool = AtomicBool::new(false);
static COUNTS: AtomicBool = AtomicBool::new(false);
static CLOSED: AtomicBool = AtomicBool::new(false);
static TOOL_HAS_THREADS: AtomicBool = AtomicBool::new(false);

pub struct Process {
    pub engine: Arc<Engine>,
    /// The highest thread level that was requested.
    level: AtomicI32,
    /// The thread that started the engine.
    starter: ThreadId,
}

struct Users {
    /// The sessions, and the world model between `MPI_Init` and `MPI_Finalize`.
    open: usize,
    /// The process's id, once it has had a session. Another session may follow at any time, and
    /// a launcher cannot be joined twice.
    lasts_until_exit: Option<u32>,
}

/// The thread levels, lowest first, with their names.
pub fn thread_levels() -> [(i32, &'static str); 4] {
    [
        (ABI.THREAD_SINGLE, "MPI_THREAD_SINGLE"),
        (ABI.THREAD_FUNNELED, "MPI_THREAD_FUNNELED"),
        (ABI.THREAD_SERIALIZED, "MPI_THREAD_SERIALIZED"),
        (ABI.THREAD_MULTIPLE, "MPI_THREAD_MULTIPLE"),
    ]
}

/// The lowest thread level that is at least `required`, or else the highest.
pub fn level_for(required: i32) -> i32 {
    let mut levels = thread_levels().map(|(level, _)| level).into_iter();
    levels.find(|&level| level >= required).unwrap_or(ABI.THREAD_MULTIPLE)
}

impl Process {
    pub fn world_size(&self) -> u32 {
        self.engine.job().size
    }

    pub fn thread_level_name(&self) -> &'static str {
        let level = self.level.load(Relaxed);
        thread_levels().iter().find(|(other, _)| *other == level).map_or("", |(_, name)| name)
    }

    /// Enables threads for the first session of a process whose `MPI_Init` requested a lower level.
    ///
    /// # Safety
    /// As for [`open`].
    unsafe fn allow_threads(&self) -> Result {
        if self.level.load(Relaxed) < ABI.THREAD_SERIALIZED
            && thread::current().id() != self.starter
        {
            fail!(
                ERR_OTHER,
                "MPI was initialized with {} by another thread, which may be inside MPI now; \
                 begin the first session on that thread, or initialize with MPI_THREAD_MULTIPLE",
                self.thread_level_name()
            );
        }
        // SAFETY: no other thread may be in a call: this is the main thread, or the program
        // serializes its calls.
        unsafe { self.engine.allow_concurrent_threads() };
        HAS_THREADS.store(true, Relaxed);
        Ok(())
    }
}

/// Whether threads may be inside MPI at the same time.
#[inline(always)]
pub fn has_threads() -> bool {
    HAS_THREADS.load(Relaxed)
}

/// Whether `TWILL_CHECK` is on.
#[inline(always)]
pub fn checks() -> bool {
    CHECKS.load(Relaxed)
}

#[inline(always)]
pub fn running() -> Result<&'static Process> {
    PROCESS.get().filter(|_| !CLOSED.load(Relaxed)).ok_or_else(not_running)
}

#[cold]
#[inline(never)]
fn not_running() -> Error {
    let when = if CLOSED.load(Relaxed) { "after MPI_Finalize" } else { "before MPI_Init" };
    error!(ERR_OTHER, "it was called {when}")
}

/// The engine once it has started, and still after it has left the job.
pub fn started_engine() -> Option<&'static Arc<Engine>> {
    PROCESS.get().map(|process| &process.engine)
}

/// Has the engine keep its counters, from now or from its start.
pub fn start_counting() {
    let _users = lock(&USERS);
    COUNTS.store(true, Relaxed);
    started_engine().inspect(|it| it.start_counting());
}

/// Runs `prepare` if the engine has not started, and keeps it from starting meanwhile.
pub fn before_start<R>(prepare: impl FnOnce() -> R) -> Option<R> {
    let _users = lock(&USERS);
    PROCESS.get().is_none().then(prepare)
}

/// Lets a tool's threads enter the engine beside the program's, and returns whether they may.
///
/// # Safety
/// As for [`open`].
pub unsafe fn allow_tool_threads() -> bool {
    let _users = lock(&USERS);
    let allowed = match PROCESS.get() {
        // SAFETY: the caller's terms.
        Some(process) if !has_threads() => unsafe { process.allow_threads() }.is_ok(),
        _ => true,
    };
    TOOL_HAS_THREADS.fetch_or(allowed, Relaxed);
    allowed
}

/// Adds a user at a thread level, and starts the engine for the first.
///
/// # Safety
/// The program keeps to the highest level that it has asked for.
pub unsafe fn open(level: i32, is_session: bool) -> Result<&'static Process> {
    let mut users = lock(&USERS);
    if CLOSED.load(Relaxed) {
        fail!(ERR_OTHER, "MPI_Finalize has left the job; begin the first session before it");
    }
    // A thread level binds only its own session, so another may begin on any thread at any time.
    let needs_threads =
        is_session || level == ABI.THREAD_MULTIPLE || TOOL_HAS_THREADS.load(Relaxed);
    if PROCESS.get().is_none() {
        let threads = if needs_threads { Threads::Concurrent } else { Threads::OneAtATime };
        // SAFETY: the program keeps to its thread level.
        let engine = unsafe { Engine::from_environment(threads) }?;
        if engine.job().identity.name.rank() == 0 {
            other_library::describe().inspect(|it| eprintln!("twill: {}", visible_lines(it)));
        }
        install(engine, level, needs_threads);
    }
    let process = running()?;
    if needs_threads && !has_threads() {
        // SAFETY: the caller's terms.
        unsafe { process.allow_threads() }?;
    }
    process.level.fetch_max(level, Relaxed);
    if is_session && users.lasts_until_exit.replace(std::process::id()).is_none() {
        // SAFETY: the library is never unloaded.
        unsafe { libc::atexit(leave_at_exit) };
    }
    users.open += 1;
    Ok(process)
}

fn install(engine: Arc<Engine>, level: i32, has_threads: bool) {
    if COUNTS.load(Relaxed) {
        engine.start_counting();
    }
    std::sync::LazyLock::force(&crate::calls::environment::TIME_ORIGIN);
    engine.name_calls_with(crate::caller::find);
    CHECKS.store(engine.is_checked(), Relaxed);
    HAS_THREADS.store(has_threads, Relaxed);
    PROCESS.get_or_init(|| Process {
        engine,
        level: level.into(),
        starter: thread::current().id(),
    });
}

/// Takes a Rust program's `engine`, which runs at `level`, in place of one of its own.
pub fn adopt(engine: &Arc<Engine>, level: i32) -> Result {
    let mut users = lock(&USERS);
    if PROCESS.get().is_some() {
        fail!(ERR_OTHER, "a C library has started MPI already; start it from Rust first");
    }
    // The program finalizes it, so no process may do that here.
    users.lasts_until_exit = Some(0);
    install(Arc::clone(engine), level, level == ABI.THREAD_MULTIPLE);
    Ok(())
}

/// Removes a user.
///
/// # Safety
/// No other thread is in a call that only this user allows.
pub unsafe fn close() -> Result {
    let mut users = lock(&USERS);
    users.open -= 1;
    // SAFETY: the caller's terms, and without sessions there is no other user.
    if users.lasts_until_exit.is_none() { unsafe { leave() } } else { Ok(()) }
}

/// # Safety
/// No other thread is in a call.
unsafe fn leave() -> Result {
    let engine = &running()?.engine;
    if checks() {
        // SAFETY: the caller's terms.
        unsafe { MpiRequest::record_leaks(engine) };
    }
    let left = engine.block_on(engine.finalize());
    CLOSED.store(true, Relaxed);
    Ok(left?)
}

/// A forked child must not finalize for its parent, and a process that exits with a session open
/// has failed, so it does not wait for the others.
extern "C" fn leave_at_exit() {
    let Ok(users) = USERS.try_lock() else { return };
    if users.open == 0
        && users.lasts_until_exit == Some(std::process::id())
        // SAFETY: no user is left that would allow a call.
        && let Err(error) = unsafe { leave() }
    {
        eprintln!("twill: cannot leave the job: {}", visible_lines(&error.0.message));
    }
}

/// Ends the job.
pub fn abort(code: i32, reason: &str) -> ! {
    // SAFETY: null flushes every stream. The launcher may kill this process before it exits.
    unsafe { libc::fflush(std::ptr::null_mut()) };
    // Only the low byte is an exit status, and a failure must not turn into a success.
    let status = if code != 0 && code % 256 == 0 { 1 } else { code };
    // It is the likely cause, and may have been loaded after `MPI_Init`.
    let reason = &other_library::describe().map_or(reason.into(), |it| format!("{reason}; {it}"));
    match running() {
        Ok(process) => process.engine.abort(status, reason),
        Err(_) => die(status, reason),
    }
}

/// Ends this process alone, in a job that goes on without it.
pub fn die(status: i32, reason: &str) -> ! {
    eprintln!("twill: {}", visible_lines(reason));
    std::process::exit(status)
}
