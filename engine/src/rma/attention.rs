//! Whether short passive accesses on this node go as messages, or through the kernel.
//!
//! A target that is in MPI answers a message several times sooner than a system call ends. One that
//! computes answers when its progress thread takes over. So messages are tried now and then, and after
//! a slow answer the system calls are used for several times as long as that took.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    time::Duration,
};

/// The longest such access. The round trip is lost in the copies of a longer one.
const LONGEST: usize = 4 << 10;
/// A target that takes longer was not in MPI.
const SLOW: Duration = Duration::from_micros(30);
/// The system calls before the first message, and for each microsecond of a slow answer.
const FIRST_CALLS: u32 = 512;
const CALLS_PER_MICROSECOND: u128 = 2;

/// Threads may lose each other's updates, which only shifts a choice.
pub(super) struct Attention {
    calls_left: AtomicU32,
    has_sent: AtomicBool,
}

impl Default for Attention {
    fn default() -> Self {
        Self { calls_left: FIRST_CALLS.into(), has_sent: false.into() }
    }
}

impl Attention {
    /// Counts an access of `len` bytes, and returns whether it is to be a message.
    pub(super) fn chooses_message(&self, len: usize) -> bool {
        match self.calls_left.load(Relaxed).checked_sub(1) {
            _ if len > LONGEST => return false,
            Some(left) => self.calls_left.store(left, Relaxed),
            None => self.has_sent.store(true, Relaxed),
        }
        self.calls_left.load(Relaxed) == 0 && self.has_sent.load(Relaxed)
    }

    /// Whether a message was chosen since the last call, so that the next wait is to be timed.
    pub(super) fn take_sent(&self) -> bool {
        self.has_sent.load(Relaxed) && self.has_sent.swap(false, Relaxed)
    }

    pub(super) fn record_wait(&self, took: Duration) {
        if took > SLOW {
            let calls = took.as_micros() * CALLS_PER_MICROSECOND;
            self.calls_left.store(calls.try_into().unwrap_or(u32::MAX), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn messages(accesses: usize, answer: Duration) -> usize {
        let attention = Attention::default();
        let access = |_: &usize| {
            attention.chooses_message(8);
            attention.take_sent().then(|| attention.record_wait(answer)).is_some()
        };
        (0..accesses).filter(access).count()
    }

    #[test]
    fn a_target_in_mpi_gets_messages_and_one_that_computes_hardly_any() {
        assert_eq!(messages(100_000, Duration::from_micros(1)), 100_000 - FIRST_CALLS as usize);
        assert_eq!(messages(100_000, Duration::from_millis(3)), 17);
    }
}
