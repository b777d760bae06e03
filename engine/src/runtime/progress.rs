//! One round of progress. Nothing in it blocks.

use std::time::Duration;

use super::{
    Engine,
    agenda::{Agenda, Item},
};
use crate::process::Address;

/// How long a busy process may go without accepting connections.
pub(super) const BUSY_TENDING: Duration = Duration::from_millis(2);

impl Item for Address {
    fn agenda(engine: &Engine) -> &Agenda<Self> {
        &engine.busy_channels
    }
}

impl Engine {
    /// Makes one round of progress without waiting or yielding, and says whether anything
    /// happened.
    pub fn advance(&self) -> bool {
        self.round() | self.tend_every(Duration::ZERO)
    }

    /// One round, for a caller that had no need to wait.
    #[cold]
    pub(crate) fn progress_once(&self) {
        self.round();
    }

    #[inline(always)]
    pub(super) fn round(&self) -> bool {
        let mut happened = match self.poller.enter(self.sharing()) {
            Some(mut poller) => {
                poller.polls = poller.polls.wrapping_add(1);
                let happened = poller.poll(self);
                happened | (poller.polls == 0 && self.tend_if_due(&mut poller, BUSY_TENDING))
            }
            None => {
                self.sleep.stay_awake();
                false
            }
        };
        if self.busy_channels.is_occupied() | self.tasks.is_occupied() {
            happened |= self.work_agendas();
        }
        if happened {
            self.rouse();
        }
        happened
    }

    #[inline(never)]
    fn work_agendas(&self) -> bool {
        let mut happened = false;
        if self.busy_channels.is_occupied() {
            self.busy_channels.work(self, |peer| {
                let Some(mut channel) = self.processes.peer(*peer).channel.enter(self.sharing())
                else {
                    self.sleep.stay_awake();
                    return true;
                };
                let (moved, again) = channel.advance(self);
                happened |= moved;
                again
            });
        }
        if self.tasks.is_occupied() {
            self.tasks.work(self, |task| {
                let ended = task.step();
                happened |= ended;
                !ended
            });
            happened |= self.take_step();
        }
        happened
    }

    /// Tends the transports if that was last done `interval` ago.
    pub(super) fn tend_every(&self, interval: Duration) -> bool {
        let Some(mut poller) = self.poller.enter(self.sharing()) else {
            self.sleep.stay_awake();
            return false;
        };
        let happened = self.tend_if_due(&mut poller, interval);
        if happened {
            self.rouse();
        }
        happened
    }

    #[cold]
    fn tend_if_due(&self, poller: &mut super::poller::Poller, interval: Duration) -> bool {
        let now = self.clock.now();
        now.saturating_sub(poller.last_tended) >= interval && poller.tend(self, now)
    }
}
