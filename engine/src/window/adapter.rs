//! The window lock of a member on another node, taken with the adapter's atomics.

use twill_transport::{Kind, Operation, Region};

use super::{
    Lock, Member,
    control::{ADAPTER_WORD, LOCK_WORDS},
};
use crate::{
    Result,
    comm::Comm,
    process::Address,
    protocol::errand::{Direct, Ending, Errand, Keys},
    request::{Outcome, Request},
    runtime::{Engine, yield_now},
};

/// Runs `operation` on `words` words of a peer's memory, and gives what they held, or `None` if
/// the link refuses.
pub(super) async fn fetch(
    engine: &Engine,
    peer: Address,
    operation: Operation,
    remote: Keys,
    words: usize,
) -> Result<Option<Vec<u64>>> {
    let mut room = vec![0u64; words];
    let local = Region { start: room.as_mut_ptr().cast(), len: words * size_of::<u64>() };
    let (request, completer) = Request::pending();
    let then = Box::new(move |ending| match ending {
        Ok(Ending::Refused) => completer.complete(Outcome::CANCELLED),
        ending => completer.complete(ending.map(drop)),
    });
    let direct = Some(Direct { operation, local, remote });
    engine.send_errand(peer, Errand { direct, parcel: None, then });
    Ok((!request.await?.cancelled).then_some(room))
}

impl Member {
    /// Says whether the lock is held. It is not if the link has no atomics.
    pub(super) async fn lock_by_adapter(&self, comm: &Comm, lock: Lock) -> Result<bool> {
        let engine = comm.engine();
        if self.control_keys.get(Kind::Verbs).is_none() {
            return Ok(false);
        }
        let claim = match lock {
            Lock::Shared => Operation::FetchAdd(lock.weight()),
            Lock::Exclusive => Operation::CompareSwap { expected: 0, desired: lock.weight() },
        };
        loop {
            let Some(before) = self.on_adapter_word(engine, claim).await? else { return Ok(false) };
            if lock.suits(before) && self.words_suit(engine, lock, 1).await? {
                return Ok(true);
            }
            if lock.suits(before) || lock == Lock::Shared {
                self.unlock_by_adapter(engine, lock).await?;
            }
            // Waiting with reads leaves the words to those who can get the lock.
            while !self.words_suit(engine, lock, 2).await? {
                // A member that has failed may hold it.
                comm.check_whole()?;
                pause(engine).await;
            }
        }
    }

    pub(super) async fn unlock_by_adapter(&self, engine: &Engine, lock: Lock) -> Result<()> {
        // No message can do this, and a link that took the claim refuses only for a while.
        let release = Operation::FetchAdd(lock.weight().wrapping_neg());
        while self.on_adapter_word(engine, release).await?.is_none() {
            pause(engine).await;
        }
        Ok(())
    }

    async fn on_adapter_word(&self, engine: &Engine, atomic: Operation) -> Result<Option<u64>> {
        let word = self.control_keys.at(ADAPTER_WORD);
        Ok(fetch(engine, self.address, atomic, word, 1).await?.map(|words| words[0]))
    }

    /// Whether `lock` goes with the first `count` lock words.
    async fn words_suit(&self, engine: &Engine, lock: Lock, count: usize) -> Result<bool> {
        let first = self.control_keys.at(LOCK_WORDS);
        let words = fetch(engine, self.address, Operation::Get, first, count).await?;
        Ok(words.is_some_and(|words| words.into_iter().all(|word| lock.suits(word))))
    }
}

async fn pause(engine: &Engine) {
    engine.rouse();
    yield_now().await;
}
