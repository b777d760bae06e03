//! The limit on open descriptors, which a rank with hundreds of neighbours outgrows.

use rustix::{
    io::{Errno, Result},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

/// Runs `call`, and raises the soft limit for as long as that is what stops it.
pub fn with_room<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match call() {
            // The same limit caps the descriptors that a user has on their way through sockets.
            Err(Errno::MFILE | Errno::TOOMANYREFS) if double_soft_limit() => {}
            result => return result,
        }
    }
}

fn double_soft_limit() -> bool {
    let Rlimit { current: Some(soft), maximum } = getrlimit(Resource::Nofile) else { return false };
    let raised = soft.saturating_mul(2).max(64).min(maximum.unwrap_or(u64::MAX));
    raised > soft && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok()
}

/// Words for `errno`, with the remedy where there is one.
pub fn explain(errno: Errno) -> String {
    match (errno, getrlimit(Resource::Nofile).current) {
        (Errno::MFILE, Some(limit)) => format!(
            "all {limit} file descriptors are in use, and each peer on the node takes two; \
             raise the hard limit (ulimit -Hn)"
        ),
        _ => errno.to_string(),
    }
}
