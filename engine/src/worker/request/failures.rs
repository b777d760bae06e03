//! Lets a wait for one request notice that another has failed, without looking at them all in
//! every round.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Release},
};

statics! {
    /// How often a request of this process has failed or stalled.
    static FAILURES: AtomicU64 = AtomicU64::new(0);
}

/// Follows a request's failure, once that can be seen in the request.
#[cold]
#[inline(never)]
pub(super) fn count() {
    FAILURES.fetch_add(1, Release);
    crate::worker::notify_all_followers();
}

/// Indicates when it is worth checking requests for whether they [have
/// failed](super::Request::has_failed).
#[derive(Default)]
pub struct FailureWatch(u64);

impl FailureWatch {
    /// Whether any request has failed since the last call, or for the first call, ever.
    #[inline(always)]
    pub fn has_new_failure(&mut self) -> bool {
        // Pairs with the release in `count`.
        let failures = FAILURES.load(Acquire);
        std::mem::replace(&mut self.0, failures) != failures
    }
}
