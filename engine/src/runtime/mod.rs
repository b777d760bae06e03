//! The engine as a value: what it is made of, and how it makes progress and waits.

mod agenda;
mod census;
mod connect;
mod diagnosis;
mod engine;
mod environment;
mod loopback;
mod poller;
mod progress;
mod reply;
mod routes;
mod sleep;
mod strangers;
mod task;
mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use census::{Account, Census};
pub use diagnosis::Call;
pub(crate) use diagnosis::{Mention, Queue, mention, mentioning};
pub use engine::{Clock, Engine, Parts, Threads};
pub(crate) use reply::{Replier, channel as reply_channel};
pub(crate) use routes::{Router, Routes, SharedContext};
pub(crate) use strangers::Stopwatch;
pub(crate) use task::{until, yield_now};

/// Locks `mutex`. What Twill guards stays whole if a thread panics, so poison means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
