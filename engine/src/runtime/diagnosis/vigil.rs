//! A wait that has become long, and the list of those that have.

use std::time::Duration;

use super::{
    Call, Mention,
    mention::{Recall, listen},
};
use crate::runtime::{Engine, lock};

/// When a wait counts as long. It is also how often one looks after processes of other worlds.
const LONG: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Waiters {
    pub list: Vec<Waiter>,
    last_number: u64,
}

#[derive(Clone)]
pub(super) struct Waiter {
    pub number: u64,
    pub began: Duration,
    pub call: Option<Call>,
    /// What its last look found unfinished.
    pub mentions: Vec<Mention>,
    /// The watch during which it is asleep.
    pub asleep_in: Option<u64>,
}

/// One wait, from its first yield to its end.
pub(crate) struct Vigil<'a> {
    engine: &'a Engine,
    began: Option<Duration>,
    /// Its number among the waiters, once it is long.
    number: Option<u64>,
    /// When it next has something to do.
    due: Duration,
}

impl<'a> Vigil<'a> {
    pub(crate) fn new(engine: &'a Engine) -> Self {
        Self { engine, began: None, number: None, due: Duration::MAX }
    }

    /// Calls `done`, given the time.
    pub(crate) fn look_at(&mut self, now: Duration, done: &mut dyn FnMut() -> bool) -> bool {
        if self.began.is_none() {
            (self.began, self.due) = (Some(now), now + LONG);
        }
        if now < self.due { self.look(done) } else { self.look_closely(now, done) }
    }

    /// Calls `done`.
    pub(crate) fn look(&self, done: &mut dyn FnMut() -> bool) -> bool {
        if self.number.is_none() {
            return done();
        }
        let (done, mentions) = listen(Recall::Brief, done);
        self.update(|waiter| waiter.mentions = mentions);
        done
    }

    #[cold]
    fn look_closely(&mut self, now: Duration, done: &mut dyn FnMut() -> bool) -> bool {
        self.due = Duration::MAX;
        if self.engine.lobby.has_strangers() {
            let (is_done, mentions) = listen(Recall::Whole, &mut *done);
            if is_done {
                return true;
            }
            self.engine.look_after_strangers(&mentions);
            self.due = now + LONG;
        }
        let (is_done, mentions) = listen(Recall::Brief, done);
        if is_done {
            return true;
        }
        if self.number.is_none() {
            self.enlist(self.began.unwrap_or(now), mentions);
        }
        false
    }

    fn enlist(&mut self, began: Duration, mentions: Vec<Mention>) {
        let engine = self.engine;
        for mention in &mentions {
            if let Mention::FailedScope(error) = mention {
                let rank = engine.job().identity.name.rank();
                let error = twill_diagnosis::visible_lines(error);
                eprintln!(
                    "twill: rank {rank}: a scope waits for its collectives after failing with: {error}"
                );
            }
        }
        let call = engine.diagnosis.call();
        let mut waiters = lock(&engine.diagnosis.waiters);
        waiters.last_number += 1;
        let number = *self.number.insert(waiters.last_number);
        waiters.list.push(Waiter { number, began, call, mentions, asleep_in: None });
        engine.announce(&waiters.list);
    }

    /// The longest that its next sleep may last.
    pub(crate) fn longest_sleep(&self) -> Option<Duration> {
        (self.due != Duration::MAX).then(|| self.due.saturating_sub(self.engine.now()))
    }

    /// Runs `sleep`, in which the thread does nothing until `watch` ends.
    pub(crate) fn asleep_in(&self, watch: u64, sleep: impl FnOnce()) {
        self.update(|waiter| waiter.asleep_in = Some(watch));
        sleep();
        self.update(|waiter| waiter.asleep_in = None);
    }

    fn update(&self, change: impl FnOnce(&mut Waiter)) {
        if let Some(number) = self.number {
            let list = &mut lock(&self.engine.diagnosis.waiters).list;
            list.iter_mut().find(|waiter| waiter.number == number).map(change);
        }
    }
}

impl Drop for Vigil<'_> {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            let list = &mut lock(&self.engine.diagnosis.waiters).list;
            list.retain(|waiter| waiter.number != number);
            self.engine.announce(list);
        }
    }
}
