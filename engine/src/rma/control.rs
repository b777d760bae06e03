//! A member's control block: its locks, and the directory of its attached memory.

use std::{
    hash::Hasher,
    mem::offset_of,
    ptr::NonNull,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
    },
    time::Duration,
};

use bytemuck::{Pod, Zeroable};
use twill_transport::ProcessName;

use super::lock::{self, Atomics, Lock, Side, State, WORDS, Waiter, Word};
use crate::{
    Error, Result,
    pt2pt::{ContextCell, Engine, Pt2pt, RemoteKeys},
    worker::{Stopwatch, until, yield_now},
};

#[repr(C)]
struct Block {
    lock: [AtomicU64; WORDS],
    /// Whether its owner wants [short accesses as messages](super::attention).
    is_attentive: AtomicU64,
    _padding: [u64; 15 - WORDS],
    /// While an accumulate runs, one more than the name of the process that runs it.
    accumulate_lock: AtomicU64,
    _tail_padding: [u64; 15],
}

/// The offsets that RDMA uses.
pub(super) const LOCK_WORDS: usize = offset_of!(Block, lock);
pub(super) const DIRECTORY: usize = size_of::<Block>();
/// Memory that is attached when the directory is full is reached by messages.
pub(super) const DIRECTORY_ENTRIES: usize = 48;

/// One attached region. Other processes may read it while it changes, so it has a checksum.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct DirectoryEntry {
    start: u64,
    len: u64,
    keys: RemoteKeys,
    checksum: u64,
}

const ENTRY_WORDS: usize = size_of::<DirectoryEntry>() / 8;

impl DirectoryEntry {
    pub(super) fn new(start: usize, len: usize, keys: RemoteKeys) -> Self {
        let entry = Self { start: start as u64, len: len as u64, keys, checksum: 0 };
        Self { checksum: entry.sum(), ..entry }
    }

    fn sum(&self) -> u64 {
        let mut hasher = rustc_hash::FxHasher::default();
        hasher.write(&bytemuck::bytes_of(self)[..offset_of!(Self, checksum)]);
        hasher.finish()
    }

    /// The keys of the `len` bytes at `address`, if they are all in this region.
    pub(super) fn keys_for(&self, address: usize, len: usize) -> Option<RemoteKeys> {
        let offset = address.checked_sub(self.start as usize)?;
        let inside = offset.checked_add(len)? <= self.len as usize;
        (inside && self.checksum == self.sum()).then(|| self.keys.at(offset))
    }
}

/// A control block in memory that this process maps.
#[derive(Clone, Copy)]
pub(super) struct Control {
    block: NonNull<Block>,
    entries: usize,
}

// SAFETY: it points only to atomics.
unsafe impl Send for Control {}
// SAFETY: as for `Send`.
unsafe impl Sync for Control {}

/// Holds a member's accumulate lock. It is never held across a wait.
pub(super) struct AccumulateGuard<'a>(&'a AtomicU64);

impl Drop for AccumulateGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        // Pairs with the acquire in `Control::try_lock_accumulate`.
        self.0.store(0, Release);
    }
}

impl Control {
    /// The bytes of a block with a directory of `entries`.
    pub(super) const fn len(entries: usize) -> usize {
        DIRECTORY + entries * size_of::<DirectoryEntry>()
    }

    /// # Safety
    /// `start` is aligned to 8, and [`Self::len`] bytes there stay mapped while any copy is used.
    pub(super) unsafe fn new(start: *mut u8, entries: usize) -> Self {
        Self { block: NonNull::new(start.cast()).expect("a mapping is not at null"), entries }
    }

    #[inline]
    fn block(&self) -> &Block {
        // SAFETY: the terms of `new`.
        unsafe { self.block.as_ref() }
    }

    fn directory(&self) -> &[[AtomicU64; ENTRY_WORDS]] {
        // SAFETY: the terms of `new`.
        unsafe { std::slice::from_raw_parts(self.block.as_ptr().add(1).cast(), self.entries) }
    }

    #[inline]
    fn word(&self, side: Side, word: Word) -> &AtomicU64 {
        &self.block().lock[side.index_of(word)]
    }

    /// Takes the lock if it is available and no writer is waiting.
    #[inline]
    fn try_lock(&self, lock: Lock) -> bool {
        let state = State(self.block().lock.each_ref().map(|word| word.load(Relaxed)));
        let claim = |word| lock.is_compatible(word).then(|| word + lock.weight());
        if !state.allows(lock)
            || state.has_waiting_writer()
            || self
                .word(Side::Processor, Word::Holders)
                .fetch_update(SeqCst, Relaxed, claim)
                .is_err()
        {
            return false;
        }
        let is_held = lock.is_compatible(self.word(Side::Adapter, Word::Holders).load(SeqCst));
        if !is_held {
            self.unlock(lock);
        }
        is_held
    }

    /// Waits for the lock. Fails if a member of the window with `context` fails, since that member
    /// may hold it.
    pub(super) async fn lock(
        self,
        engine: &Engine,
        context: &ContextCell,
        lock: Lock,
    ) -> Result<()> {
        if self.try_lock(lock) {
            return Ok(());
        }
        Box::pin(lock::wait_for(lock, &self, Polling::new(engine, context))).await
    }

    pub(super) fn unlock(&self, lock: Lock) {
        self.word(Side::Processor, Word::Holders).fetch_sub(lock.weight(), SeqCst);
    }

    #[inline]
    pub(super) fn try_lock_accumulate(&self, engine: &Engine) -> Option<AccumulateGuard<'_>> {
        let (word, me) =
            (&self.block().accumulate_lock, engine.job().identity.name.bits().wrapping_add(1));
        let holder = word.load(Relaxed);
        let is_free = holder == 0 || engine.processes.has_died(ProcessName::from_bits(holder - 1));
        (is_free && word.compare_exchange(holder, me, Acquire, Relaxed).is_ok())
            .then(|| AccumulateGuard(word))
    }

    pub(super) fn is_attentive(&self) -> bool {
        self.block().is_attentive.load(Relaxed) != 0
    }

    /// For its owner, on the thread that is working on the window. Without a progress thread a message
    /// might never be answered, and on that thread each takes time from a computation.
    pub(super) fn update_attention(&self, engine: &Engine) {
        let is_attentive = engine.has_progress_thread() && !engine.is_progress_thread();
        if is_attentive != self.is_attentive() {
            self.block().is_attentive.store(is_attentive.into(), Relaxed);
        }
    }

    pub(super) fn set_entry(&self, index: usize, entry: DirectoryEntry) {
        let words: [u64; ENTRY_WORDS] = bytemuck::cast(entry);
        self.directory()[index].iter().zip(words).for_each(|(at, word)| at.store(word, Release));
    }

    /// As [`DirectoryEntry::keys_for`], over the whole directory.
    pub(super) fn keys_for(&self, address: usize, len: usize) -> Option<RemoteKeys> {
        self.directory().iter().find_map(|words| {
            let entry: DirectoryEntry =
                bytemuck::cast(words.each_ref().map(|word| word.load(Acquire)));
            entry.keys_for(address, len)
        })
    }
}

impl Atomics for Control {
    fn side(&self) -> Side {
        Side::Processor
    }

    async fn read(&self) -> Result<State> {
        Ok(State(self.block().lock.each_ref().map(|word| word.load(SeqCst))))
    }

    async fn add(&self, word: Word, amount: u64) -> Result<u64> {
        Ok(self.word(Side::Processor, word).fetch_add(amount, SeqCst))
    }

    async fn claim_exclusive(&self) -> Result<bool> {
        let holders = self.word(Side::Processor, Word::Holders);
        Ok(holders.compare_exchange(0, Lock::Exclusive.weight(), SeqCst, SeqCst).is_ok())
    }
}

/// How long a process polls a control block before it may sleep.
const SPIN_TIME: Duration = Duration::from_millis(200);

/// A wait for a window lock, which polls as [`poll_until`] does.
pub(super) struct Polling<'a> {
    engine: &'a Engine,
    context: &'a ContextCell,
    stopwatch: Stopwatch<'a, Pt2pt>,
    /// Extended whenever the queue moves, or each handover in a long queue would wait for a tick.
    spin_until: Duration,
}

impl<'a> Polling<'a> {
    pub(super) fn new(engine: &'a Engine, context: &'a ContextCell) -> Self {
        Self { engine, context, stopwatch: engine.stopwatch(), spin_until: SPIN_TIME }
    }
}

impl Waiter for Polling<'_> {
    fn elapsed(&mut self) -> Duration {
        self.stopwatch.elapsed()
    }

    fn failure(&self) -> Option<Error> {
        self.context.halt().map(|halt| halt.error().clone())
    }

    fn record_progress(&mut self) {
        self.spin_until = self.elapsed() + SPIN_TIME;
    }

    async fn pause(&mut self) {
        // `elapsed` also re-arms the timer that limits the next sleep.
        if self.elapsed() < self.spin_until {
            self.engine.wake();
        }
        yield_now().await;
    }
}

/// Waits for a change in shared memory, which causes no wake. Polls for [`SPIN_TIME`], and then
/// once for each tick of a stopwatch.
pub(super) async fn poll_until<T>(engine: &Engine, mut check: impl FnMut() -> Option<T>) -> T {
    if let Some(found) = check() {
        return found;
    }
    let mut stopwatch = engine.stopwatch();
    until(|| {
        let found = check();
        if found.is_none() && stopwatch.elapsed() < SPIN_TIME {
            engine.wake();
        }
        found
    })
    .await
}
