//! What a receiver does while a sender is starved and the pool is empty.
//!
//! It reviews all accounts at intervals, and recalls loans that are idle or unfair. If the program
//! is inside MPI and yet receives nothing, it may be waiting for that sender, so the budget rises.
//! Only the program's threads make reviews, so one that computes keeps its budget.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use twill_matching::thread::as_guest;

use crate::{
    pt2pt::{Chapter, Engine, Pt2pt},
    worker::{Hooks, Peer, lock},
};

const INTERVAL: Duration = Duration::from_millis(50);
/// The budget rises after this many reviews in which nothing was received from anyone.
const PATIENCE: usize = 10;
/// Or after this many with nothing received from a starved sender, times the rise so far. Other
/// traffic may go on for ever, but it may also be another flood, whose turn is first.
const PATIENCE_BESIDE_TRAFFIC: usize = 40;

/// The chapter.
#[derive(Default)]
pub(crate) struct CreditReview {
    /// The reviews in a row that found every account quiet.
    quiet_reviews: Mutex<usize>,
    /// Once it is set, an idle sender may have closed its transports.
    pub(crate) is_finalizing: AtomicBool,
}

impl Chapter for CreditReview {}

impl Hooks<Pt2pt> for CreditReview {
    fn after_progress_slow(&self, engine: &Engine, now: Duration) {
        let review_due = &engine.protocols.budget.review_due;
        let due = review_due.load(Relaxed);
        if (1..=now.as_nanos() as u64).contains(&due)
            && review_due.compare_exchange(due, 0, Relaxed, Relaxed).is_ok()
            && as_guest(|| review(engine, &mut lock(&self.quiet_reviews)))
        {
            engine.request_review();
        }
    }
}

impl Engine {
    pub(super) fn request_review(&self) {
        let due = &self.protocols.budget.review_due;
        let next = || (self.now() + INTERVAL).as_nanos() as u64;
        if due.load(Relaxed) == 0 && due.compare_exchange(0, next(), Relaxed, Relaxed).is_ok() {
            // It limits sleeps until it expires, which also takes it out of the queue.
            std::mem::forget(self.timer(INTERVAL));
        }
    }
}

/// Returns whether another must follow. None does once nothing can change, so a deadlock can be proved.
fn review(engine: &Engine, quiet_reviews: &mut usize) -> bool {
    let budget = &engine.protocols.budget;
    let (mut starved, mut borrowers) = (Vec::new(), Vec::new());
    let (mut is_quiet, mut is_overdue, mut is_partial) = (true, false, false);
    let mut was_refused = false;
    for peer @ Peer { account: cell, .. } in engine.processes.peers() {
        let Some(mut account) = cell.enter() else {
            is_partial = true;
            continue;
        };
        if peer.is_dead.load(Relaxed) {
            // Its loan returns to the pool.
            *account = Default::default();
        }
        was_refused |= std::mem::take(&mut account.was_refused);
        account.record_activity();
        let is_active = account.quiet_reviews == 0;
        is_quiet &= !is_active;
        if account.is_starved() {
            is_overdue |=
                usize::from(account.quiet_reviews) >= PATIENCE_BESIDE_TRAFFIC * budget.rise();
            starved.push((account.borrowed(), cell));
        } else {
            // A sender that has long been idle is not overdue as soon as it starves.
            account.quiet_reviews = 0;
        }
        if account.borrowed() > 0 || account.is_starved() {
            borrowers.push((is_active || account.is_starved(), cell));
        }
    }
    *quiet_reviews = if is_quiet && !is_partial { *quiet_reviews + 1 } else { 0 };
    let has_stalled = *quiet_reviews >= PATIENCE;
    let can_rise = !starved.is_empty() && budget.can_rise(engine.job());
    if can_rise && (has_stalled || is_overdue) {
        budget.raise(engine.job());
        *quiet_reviews = 0;
    }

    starved.sort_by_key(|(borrowed, _)| *borrowed);
    let mut least_loan = None;
    for (_, cell) in starved {
        let Some(mut account) = cell.enter() else {
            is_partial = true;
            continue;
        };
        // A sender with few starved sends is likely to be blocked in one.
        let is_stalled = has_stalled
            || is_quiet && !account.is_flooding()
            || usize::from(account.quiet_reviews) >= PATIENCE_BESIDE_TRAFFIC;
        account.supply(engine, is_stalled);
        least_loan = least_loan.or(account.is_starved().then(|| account.borrowed()));
    }
    let Some(least_loan) = least_loan else {
        // A sender whose receives are posted is never starved for long, but pays a rendezvous each time.
        if was_refused && !engine.chapter::<CreditReview>().is_finalizing.load(Relaxed) {
            for (_, cell) in borrowers.into_iter().filter(|(is_busy, _)| !is_busy) {
                engine.with(cell, |engine, account| account.recall(engine, 0));
            }
        }
        budget.fair_share.store(usize::MAX, Relaxed);
        *quiet_reviews = 0;
        return is_partial;
    };

    let fair_share = budget.pool() / borrowers.iter().filter(|(is_busy, _)| *is_busy).count();
    budget.fair_share.store(fair_share, Relaxed);
    for (is_busy, cell) in borrowers.into_iter().filter(|it| !it.0 || least_loan < fair_share) {
        let keep = if is_busy { fair_share } else { 0 };
        engine.with(cell, move |engine, account| account.recall(engine, keep));
    }
    can_rise || is_partial || !has_stalled
}
