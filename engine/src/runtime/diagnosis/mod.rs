//! How a process explains what it waits for. `docs/debugging.md` describes what users see.
//!
//! No thread or signal serves this, and a wait does nothing for it until it has become long. It
//! then keeps a `vigil`, in which whatever it finds unfinished leaves a `mention`. Questions come
//! to the `reception`, and are answered with a `statement`.

mod departed;
mod flush;
mod hosts;
mod leftovers;
mod mention;
mod reception;
mod statement;
mod stats;
mod vigil;

use std::sync::{
    Mutex, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

pub(crate) use flush::Arrivals;
pub(super) use hosts::Hosts;
pub(crate) use mention::{Mention, mention, mentioning};
pub(super) use reception::Repose;
pub(crate) use stats::Queue;
pub use twill_diagnosis::Call;
use twill_transport::settings::{CHECK, STATS, Settings};
pub(super) use vigil::Vigil;

use super::Engine;
use crate::Result;

/// What an engine keeps in order to explain itself.
pub(crate) struct Diagnosis {
    /// Whether `TWILL_CHECK` is on.
    pub(crate) checks: bool,
    /// Present if `TWILL_STATS` is on.
    pub(crate) stats: Option<std::sync::Arc<stats::Stats>>,
    /// Whether either is.
    pub(crate) observes: bool,
    reception: reception::Reception,
    waiters: Mutex<vigil::Waiters>,
    leftovers: Mutex<leftovers::Leftovers>,
    /// Set by the C library.
    find_call: OnceLock<fn() -> Option<Call>>,
    /// Whether the last fence has been asked for.
    fenced: AtomicBool,
}

impl Diagnosis {
    pub(super) fn new(settings: &Settings) -> Self {
        let [checks, counts] = [CHECK, STATS].map(|switch| settings.get(&switch) == Some(true));
        Self {
            checks,
            stats: counts.then(Default::default),
            observes: checks || counts,
            reception: Default::default(),
            waiters: Default::default(),
            leftovers: Default::default(),
            find_call: OnceLock::new(),
            fenced: AtomicBool::new(false),
        }
    }

    /// The call of the C library that this thread is in.
    fn call(&self) -> Option<Call> {
        self.find_call.get()?()
    }
}

impl Engine {
    /// Makes reports speak MPI's language. `find_call` names the call that its thread is in.
    pub fn name_calls_with(&self, find_call: fn() -> Option<Call>) {
        self.diagnosis.find_call.get_or_init(|| find_call);
    }

    /// Whether `TWILL_CHECK` is on.
    #[inline(always)]
    pub fn is_checked(&self) -> bool {
        self.diagnosis.checks
    }

    /// Runs the `fence` of finalizing, between the reports that the settings ask for.
    pub(super) async fn conclude<T>(&self, fence: impl Future<Output = Result<T>>) -> Result<T> {
        let conclusion = std::pin::pin!(async {
            self.report_stats().await;
            if self.is_checked() {
                self.await_delivery().await;
            }
            self.diagnosis.fenced.store(true, Relaxed);
            fence.await
        });
        let ended = mentioning(conclusion, || Mention::Finalize).await;
        self.report_leftovers();
        ended
    }
}
