//! The receiver's record of one sender's credit.

use std::sync::atomic::Ordering::Relaxed;

use super::{budget::Loan, cost, floor, promotion_cost};
use crate::{
    pt2pt::{Engine, PacketType},
    worker::EndpointId,
};

/// The least that a starved sender borrows, if the pool has it.
const LEAST_LOAN: usize = 64 << 10;
/// A share grows to this by use alone, so that a stream seldom starves or gets a credit packet.
const STREAM_SHARE: usize = 8 << 20;

/// The sender's *share* is its floor and its loan. That is always the sum of what it holds, what its
/// messages take here, what is `owed`, and what is in flight.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Account {
    /// What the sender has used and this process has freed, but not yet returned.
    owed: usize,
    /// Past this, `owed` is settled.
    threshold: usize,
    floor: usize,
    loan: Loan,
    /// The part of the loan that was recalled, which refunds pay first.
    debt: usize,
    /// What has been settled since the last review, less what was `owed` then.
    newly_settled: i64,
    /// All that has been sent.
    sent: u64,
    /// What promoting all the sender's starved sends would cost.
    wanted: usize,
    /// What has been sent that the sender will spend on those.
    covered: usize,
    /// The most that reviews found to be wanted, and the least since. Sends that come and go
    /// between the two bring the older ones no nearer to their receives.
    reviewed_wanted: (usize, usize),
    /// Set by the first call of [`Self::open`].
    sender: Option<EndpointId>,
    /// The reviews in a row that found nothing new.
    pub(super) quiet_reviews: u16,
    /// Whether the pool has left it starved since the last review, if only until a receive matched.
    pub(super) was_refused: bool,
}

impl Account {
    pub(crate) fn owed(&self) -> usize {
        self.owed
    }

    pub(crate) fn borrowed(&self) -> usize {
        self.loan.amount()
    }

    pub(super) fn is_starved(&self) -> bool {
        self.wanted > self.covered
    }

    fn share(&self) -> usize {
        self.floor + self.borrowed()
    }

    /// Whether more is starved than the share could promote. While such a flood is drained, half of the
    /// share is held back, since its envelopes take memory too.
    pub(super) fn is_flooding(&self) -> bool {
        self.is_starved() && self.wanted > self.share()
    }

    fn open(&mut self, engine: &Engine, sender: EndpointId) {
        (self.sender, self.floor) = (Some(sender), floor(sender, engine.protocols.budget.floor));
    }

    fn pay_debt(&mut self) {
        let paid = self.debt.min(self.owed);
        (self.debt, self.owed) = (self.debt - paid, self.owed - paid);
        self.newly_settled += paid as i64;
        self.loan.repay(paid);
    }

    fn set_threshold(&mut self) {
        self.threshold = (self.share() - self.debt) / 4;
    }

    /// Sends what is owed beyond `held_back`, with what has just been `lent`.
    fn send(&mut self, engine: &Engine, lent: usize, held_back: usize) {
        let owed = self.owed - held_back;
        self.owed = held_back;
        if let (Some(sender), amount @ 1..) = (self.sender, owed + lent) {
            self.newly_settled += owed as i64;
            self.sent += amount as u64;
            self.covered = (self.covered + amount).min(self.share());
            engine.send_packet(sender, PacketType::Credit.control(0, [amount as u64, 0]));
        }
        self.set_threshold();
    }

    #[cold]
    #[inline(never)]
    fn settle(&mut self, engine: &Engine, sender: EndpointId) {
        let budget = &engine.protocols.budget;
        self.open(engine, sender);
        self.pay_debt();
        self.set_threshold();
        let is_short = budget.fair_share.load(Relaxed) != usize::MAX;
        if is_short || self.is_flooding() {
            engine.request_review();
        }
        let held_back = if self.is_flooding() { self.share() / 2 } else { 0 };
        if self.owed > self.threshold + held_back {
            // Half of the pool is left for senders that starve. Another world's loans cannot be recalled.
            let share = self.share();
            let grows =
                share < STREAM_SHARE && !is_short && self.debt == 0 && sender.peer().world == 0;
            let more = |spare: usize| share.min(spare.saturating_sub(budget.pool() / 2) / 2);
            let lent = if grows { budget.lend(&mut self.loan, more) } else { 0 };
            self.send(engine, lent, held_back);
        }
    }

    /// Borrows for the starved sends, up to a loan of `most`. It doubles the share if the pool allows.
    /// A quarter of the pool is kept for first loans, and for senders that are `stalled`.
    fn borrow(&mut self, engine: &Engine, most: usize, stalled: bool) -> usize {
        let budget = &engine.protocols.budget;
        let kept = if stalled || self.borrowed() == 0 { 0 } else { budget.pool() / 4 };
        let lack = self.wanted.saturating_sub(self.covered);
        let (usual, allowed) = (self.share().max(LEAST_LOAN), most.saturating_sub(self.borrowed()));
        let choose = |spare: usize| {
            usual
                .min(if stalled { spare } else { spare / 2 })
                .max(lack)
                .min(allowed)
                .min(spare.saturating_sub(kept))
        };
        let lent = budget.lend(&mut self.loan, choose);
        if lent > 0 {
            self.debt = 0;
            tracing::trace!(sender = ?self.sender, share = self.share(), "a starved sender borrows");
        }
        lent
    }

    /// Begins a review.
    pub(super) fn record_activity(&mut self) {
        self.pay_debt();
        let (owed, wanted, (most, least)) = (self.owed as i64, self.wanted, self.reviewed_wanted);
        let is_active = std::mem::replace(&mut self.newly_settled, -owed) + owed > 0
            || !(least..=most).contains(&wanted);
        self.reviewed_wanted = match wanted > most || !self.is_starved() {
            true => (wanted, wanted),
            false => (most, least.min(wanted)),
        };
        self.quiet_reviews = if is_active { 0 } else { self.quiet_reviews.saturating_add(1) };
    }

    /// Sends a starved sender all that can be had.
    pub(super) fn supply(&mut self, engine: &Engine, stalled: bool) {
        if self.is_flooding() && self.quiet_reviews == 0 {
            return;
        }
        let lent = self.borrow(engine, usize::MAX, stalled);
        self.send(engine, lent, 0);
        if self.is_starved() {
            // Its next refund restarts the reviews.
            self.threshold = 0;
        }
    }

    /// Takes back the part of the loan above `keep`: what the sender holds now, and the rest from refunds.
    pub(super) fn recall(&mut self, engine: &Engine, keep: usize) {
        let excess = self.borrowed().saturating_sub(keep);
        // A packet would reconnect a process of another world that has left.
        if let Some(sender) = self.sender.filter(|it| excess > self.debt && it.peer().world == 0) {
            engine.send_packet(sender, PacketType::CreditRecall.control(0, [excess as u64, 0]));
        }
        self.debt = self.debt.max(excess);
        if self.debt > 0 {
            self.pay_debt();
            self.threshold = 0;
        }
    }
}

impl Engine {
    /// Refunds the credit of an eager message of `len` bytes that no longer takes memory here.
    #[inline(always)]
    pub(in crate::pt2pt) fn refund(&self, sender: EndpointId, len: usize) {
        self.refund_credit(sender, cost(len));
    }

    /// The same, for messages that cost `credit` together.
    #[inline(always)]
    pub(in crate::pt2pt) fn refund_credit(&self, sender: EndpointId, credit: usize) {
        self.with(&self.processes.peer(sender).account, move |engine, account| {
            account.owed += credit;
            if account.owed > account.threshold {
                account.settle(engine, sender);
            }
        });
    }

    /// Takes the `credit` that `sender` has given back after a recall.
    pub(in crate::pt2pt) fn take_returned(&self, sender: EndpointId, credit: usize) {
        self.with(&self.processes.peer(sender).account, move |engine, account| {
            account.open(engine, sender);
            account.owed += credit.min(account.share());
            account.covered = account.covered.saturating_sub(credit);
            account.settle(engine, sender);
            if account.is_starved() {
                engine.request_review();
            }
        });
    }

    /// A starved send of `len` bytes has come. Its sender has spent, or is free to spend, `used` of all
    /// the credit that it was sent.
    pub(in crate::pt2pt) fn add_demand(&self, sender: EndpointId, len: usize, used: u64) {
        self.with(&self.processes.peer(sender).account, move |engine, account| {
            let budget = &engine.protocols.budget;
            account.open(engine, sender);
            account.wanted += promotion_cost(len);
            account.covered = (account.sent.saturating_sub(used) as usize).min(account.share());
            // What is owed waits for its threshold, or a flood would go on one message at a time.
            if account.is_starved()
                && let lent @ 1.. = account.borrow(engine, budget.fair_share.load(Relaxed), false)
            {
                account.send(engine, lent, 0);
            }
            if account.is_starved() && budget.size() > 0 {
                account.was_refused = true;
                engine.request_review();
            }
        });
    }

    /// A starved send of `len` bytes was matched or dropped before its promotion.
    pub(in crate::pt2pt) fn remove_demand(&self, sender: EndpointId, len: usize) {
        self.with(&self.processes.peer(sender).account, move |engine, account| {
            account.wanted = account.wanted.saturating_sub(promotion_cost(len));
            if account.owed > account.threshold {
                account.settle(engine, sender);
            }
        });
    }

    /// The sender has paid for promoting a send of `len` bytes, perhaps too late.
    pub(in crate::pt2pt) fn record_promotion(&self, sender: EndpointId, len: usize, is_late: bool) {
        let cost = promotion_cost(len);
        self.with(&self.processes.peer(sender).account, move |engine, account| {
            account.covered = account.covered.saturating_sub(cost);
            if is_late {
                account.owed += cost;
                account.settle(engine, sender);
            } else {
                account.wanted = account.wanted.saturating_sub(cost);
            }
            if account.is_starved() {
                engine.request_review();
            }
        });
    }
}
