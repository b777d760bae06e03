//! How a fault-tolerant job detects an unresponsive host, such as one that has lost power.
//!
//! An agent sends heartbeats to its parent, which answers each with a lease. An agent whose lease
//! runs out kills its ranks well before its parent times out, so ranks that are announced as failed
//! are dead. No agent grants a lease that outlasts its own, so that holds for all below it too.

use std::time::{Duration, Instant};

use twill_transport::settings::{self, Settings};

use crate::Poller;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const BEATS_PER_TIMEOUT: u32 = 10;
/// How many may go unacknowledged before an agent kills its ranks.
const MAX_UNACKNOWLEDGED: u32 = 7;
/// How many may be missing before an agent's children get another parent. They have until their
/// leases run out to connect to it.
const LATE_BEATS: u32 = 3;

/// How long an event loop works before it sees to heartbeats and leases again.
pub const TIME_SLICE: Duration = Duration::from_millis(50);

/// How long a host may be silent. One that pauses for the peer timeout stays within it.
pub fn host_timeout(settings: &Settings) -> Duration {
    let for_pause = |pause: Duration| pause * BEATS_PER_TIMEOUT / (MAX_UNACKNOWLEDGED - 1);
    let own = settings.get(&settings::HOST_TIMEOUT).map(|it| Duration::from_secs(it.into()));
    own.or(settings.get(&settings::PEER_TIMEOUT).map(for_pause)).unwrap_or(DEFAULT_TIMEOUT)
}

/// The time between heartbeats.
pub fn interval(timeout: Duration) -> Duration {
    timeout / BEATS_PER_TIMEOUT
}

/// How long an agent may run after its parent last heard from it.
pub fn lease(timeout: Duration) -> Duration {
    interval(timeout) * MAX_UNACKNOWLEDGED
}

/// The silence after which an agent is late.
pub fn lateness(timeout: Duration) -> Duration {
    interval(timeout) * LATE_BEATS
}

/// The agent's side.
pub struct Heartbeat {
    timeout: Duration,
    next: Instant,
    /// When the lease runs out. It has no end before the job starts, or while it is stopped.
    pub expiry: Option<Instant>,
}

impl Heartbeat {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self { timeout, next: now, expiry: None }
    }

    /// Gives the lease an end if it has none, since no parent is left to do that.
    pub fn lose_parent(&mut self, now: Instant) {
        self.expiry.get_or_insert(now + lease(self.timeout));
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        poller.wake_at(Some(self.next));
        poller.wake_at(self.expiry);
    }

    /// Whether a heartbeat is due, which the caller then sends.
    pub fn take_due(&mut self, now: Instant) -> bool {
        let due = Some(&mut self.next).filter(|due| **due <= now);
        due.map(|due| *due = now + interval(self.timeout)).is_some()
    }

    pub fn has_expired(&self, now: Instant) -> bool {
        self.expiry.is_some_and(|expiry| expiry <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_survives_a_pause_of_the_peer_timeout_unless_the_host_timeout_is_set() {
        let settings = Settings::default().with(&settings::PEER_TIMEOUT, "300");
        let (timeout, start) = (host_timeout(&settings), Instant::now());
        let mut heartbeat = Heartbeat::new(timeout, start);
        heartbeat.expiry = Some(start + lease(timeout));
        // The pause may begin just before the next heartbeat.
        assert!(!heartbeat.has_expired(start + interval(timeout) + Duration::from_secs(299)));
        assert_eq!(host_timeout(&settings.with(&settings::HOST_TIMEOUT, "3")).as_secs(), 3);
    }
}
