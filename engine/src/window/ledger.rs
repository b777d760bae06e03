//! Counts the errands in flight, and waits for them.

use std::sync::{
    Arc, Mutex,
    atomic::{
        AtomicBool, AtomicU64,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        fence,
    },
};

use super::{
    Window,
    command::{Command, Order},
};
use crate::{
    Buffer, Error, Result,
    protocol::errand::{Ending, Errand},
    request::{Completer, Request},
    runtime::{lock, until},
};

/// An operation waits while this many of its window's are unfinished, which bounds their memory.
const MOST_OPEN: u64 = 4096;

pub(super) struct Ledger {
    /// By rank.
    accounts: Box<[Account]>,
    total: Account,
    /// The first failure that no call has reported.
    failure: Mutex<Option<Error>>,
    has_failure: AtomicBool,
}

#[derive(Default)]
struct Account {
    /// The errands whose buffers are still lent.
    open: AtomicU64,
    /// How many have been [posted](Ending::Posted), and how many of those are known to be done.
    posted: AtomicU64,
    confirmed: AtomicU64,
}

impl Account {
    #[inline]
    fn is_settled(&self) -> bool {
        // Pairs with the release in `Ledger::open`.
        self.open.load(Acquire) == 0
    }

    /// The count that a flush would confirm, if it is news.
    #[inline]
    fn unconfirmed(&self) -> Option<u64> {
        Some(self.posted.load(Acquire)).filter(|&posted| posted > self.confirmed.load(Acquire))
    }
}

impl Ledger {
    pub(super) fn new(size: usize) -> Self {
        let accounts = std::iter::repeat_with(Account::default).take(size).collect();
        let (total, failure, has_failure) = Default::default();
        Self { accounts, total, failure, has_failure }
    }

    fn both(&self, rank: u32) -> [&Account; 2] {
        [&self.accounts[rank as usize], &self.total]
    }

    /// Enters an errand to `rank`, and gives what to do at its end. A failure goes to `completer`
    /// if there is one, and otherwise to the next flush.
    pub(super) fn open(
        self: &Arc<Self>,
        rank: u32,
        completer: Option<Completer>,
    ) -> Box<dyn FnOnce(Result<Ending>) + Send> {
        for account in self.both(rank) {
            account.open.fetch_add(1, Relaxed);
        }
        let ledger = Arc::clone(self);
        Box::new(move |ending| {
            if let (Err(error), None) = (&ending, &completer) {
                lock(&ledger.failure).get_or_insert_with(|| error.clone());
                ledger.has_failure.store(true, Release);
            }
            for account in ledger.both(rank) {
                if matches!(ending, Ok(Ending::Posted)) {
                    account.posted.fetch_add(1, Release);
                }
                account.open.fetch_sub(1, Release);
            }
            completer.into_iter().for_each(|it| it.complete(ending.clone().map(drop)));
        })
    }

    pub(super) async fn make_room(&self) {
        until(|| (self.total.open.load(Relaxed) < MOST_OPEN).then_some(())).await;
    }

    #[inline]
    fn take_failure(&self) -> Result<()> {
        if !self.has_failure.load(Acquire) {
            return Ok(());
        }
        let mut failure = lock(&self.failure);
        self.has_failure.store(false, Relaxed);
        failure.take().map_or(Ok(()), Err)
    }

    /// The account of one rank, or of all.
    #[inline]
    fn account(&self, rank: Option<u32>) -> &Account {
        rank.map_or(&self.total, |rank| &self.accounts[rank as usize])
    }
}

impl Window {
    /// Sends `rank` a command that has no data. The request completes with the reply.
    pub(super) fn ask(&self, rank: u32, command: Command) -> Request {
        let (request, completer) = Request::pending();
        let parcel = Some(self.parcel(command, &[], &[], Buffer::EMPTY, Some(Buffer::EMPTY)));
        let then = Box::new(|ending: Result<_>| completer.complete(ending.map(drop)));
        let peer = self.members[rank as usize].address;
        self.engine().send_errand(peer, Errand { direct: None, parcel, then });
        request
    }

    /// Waits until no buffer is lent, whatever the epoch.
    pub(crate) async fn settle(&self) {
        until(|| self.ledger.total.is_settled().then_some(())).await;
    }

    /// Waits until the buffers of the operations on `rank`, or on all ranks, are free.
    #[inline]
    pub(super) async fn complete_here(&self, rank: Option<u32>) -> Result<()> {
        let account = self.ledger.account(rank);
        until(|| account.is_settled().then_some(())).await;
        self.ledger.take_failure()
    }

    /// Waits until the operations on `rank`, or on all ranks, have had their effect.
    #[inline]
    pub(super) async fn complete(&self, rank: Option<u32>) -> Result<()> {
        let mut result = self.complete_here(rank).await;
        let account = self.ledger.account(rank);
        if let Some(posted) = account.unconfirmed() {
            let ranks = rank.map_or(0..self.comm.size(), |rank| rank..rank + 1);
            result = result.and(Box::pin(self.confirm(ranks)).await);
            account.confirmed.fetch_max(posted, Release);
        }
        fence(SeqCst);
        result
    }

    pub(super) async fn complete_all(&self) -> Result<()> {
        self.complete(None).await
    }

    /// Whether [`Self::complete`] has nothing to wait for.
    #[inline]
    pub(super) fn is_complete(&self, rank: Option<u32>) -> bool {
        let account = self.ledger.account(rank);
        account.is_settled() && account.unconfirmed().is_none()
    }

    async fn confirm(&self, ranks: std::ops::Range<u32>) -> Result<()> {
        let ask = |rank| {
            let account = self.ledger.account(Some(rank));
            Some((account, account.unconfirmed()?, self.ask(rank, Command::new(Order::Flush))))
        };
        let mut result = Ok(());
        for (account, posted, reply) in ranks.filter_map(ask).collect::<Vec<_>>() {
            result = result.and(reply.await.map(drop));
            account.confirmed.fetch_max(posted, Release);
        }
        result
    }
}
