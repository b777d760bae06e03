//! Passive target synchronization: `MPI_Win_lock`, `MPI_Win_lock_all` and the flushes.

use std::sync::atomic::{
    AtomicBool, AtomicU8, AtomicUsize,
    Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst},
    fence,
};

use super::{
    Lock, Member, Window,
    wire::{Opcode, RequestHeader},
};
use crate::{Result, comm::NO_PROCESS, error::fail, worker::until};

/// How a lock was taken, and so must be released.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LockMethod {
    /// The program asserts that no lock conflicts (`MPI_MODE_NOCHECK`).
    Unchecked,
    Processor,
    Adapter,
    Message,
}

/// The state of this process's access epoch at one member.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum EpochState {
    Closed,
    Started,
    Locking,
    Locked(LockMethod, Lock),
}

#[derive(Default)]
pub(super) struct AtomicEpochState(AtomicU8);

impl AtomicEpochState {
    const CLOSED: u8 = 0;
    const STARTED: u8 = 1;
    const LOCKING: u8 = 2;
    const LOCKED: u8 = 8;

    #[inline]
    fn get(&self) -> EpochState {
        match self.0.load(Acquire) {
            Self::CLOSED => EpochState::Closed,
            Self::STARTED => EpochState::Started,
            Self::LOCKING => EpochState::Locking,
            bits => {
                use LockMethod::*;
                let lock = if bits & 4 == 0 { Lock::Shared } else { Lock::Exclusive };
                EpochState::Locked(
                    [Unchecked, Processor, Adapter, Message][bits as usize & 3],
                    lock,
                )
            }
        }
    }

    pub(super) fn set(&self, epoch: EpochState) {
        let bits = match epoch {
            EpochState::Closed => Self::CLOSED,
            EpochState::Started => Self::STARTED,
            EpochState::Locking => Self::LOCKING,
            EpochState::Locked(method, lock) => Self::LOCKED | (lock as u8) << 2 | method as u8,
        };
        self.0.store(bits, Release);
    }

    /// Whether this process has acquired the exclusive lock. `MPI_MODE_NOCHECK` acquires nothing,
    /// and programs give it in several processes at once.
    #[inline]
    pub(super) fn holds_exclusive_lock(&self) -> bool {
        matches!(self.get(), EpochState::Locked(it, Lock::Exclusive) if it != LockMethod::Unchecked)
    }

    /// Makes this thread the one that takes the lock, unless another is taking it or has done so.
    fn begin_locking(&self) -> bool {
        self.0.compare_exchange(Self::CLOSED, Self::LOCKING, AcqRel, Acquire).is_ok()
    }
}

#[derive(Default)]
pub(super) struct Passive {
    /// The number of members that are locked individually.
    locked: AtomicUsize,
    all_locked: AtomicBool,
    all_unchecked: AtomicBool,
}

impl Passive {
    #[inline]
    fn is_open(&self) -> bool {
        self.all_locked.load(Relaxed) || self.locked.load(Relaxed) > 0
    }

    pub(super) fn check_unlocked(&self) -> Result<()> {
        if self.is_open() {
            fail!(RmaSync, "this process has locked the window; unlock it first");
        }
        Ok(())
    }
}

impl Window {
    /// Checks that an epoch allows an access to `rank`, and returns whether that epoch is passive.
    #[inline]
    pub(super) async fn check_epoch(&self, rank: u32) -> Result<bool> {
        match self.open_epoch(rank) {
            Some(is_passive) => Ok(is_passive),
            None if self.passive.all_locked.load(Relaxed) => {
                Box::pin(self.lock_deferred(rank)).await.map(|()| true)
            }
            None => {
                fail!(RmaSync, "no epoch allows access to rank {rank}; fence, start or lock first")
            }
        }
    }

    /// As [`Self::check_epoch`], if an epoch is open and has its lock.
    #[inline(always)]
    pub(super) fn open_epoch(&self, rank: u32) -> Option<bool> {
        match self.members[rank as usize].epoch.get() {
            EpochState::Locked(..) => Some(true),
            EpochState::Started => Some(false),
            _ if self.passive.all_unchecked.load(Relaxed) => Some(true),
            _ if self.passive.all_locked.load(Relaxed) || self.passive.is_open() => None,
            _ => self.active.try_fenced_access().then_some(false),
        }
    }

    /// Fails if this process holds its own lock. A window may not be locked and exposed at once.
    pub(super) fn check_own_lock_not_held(&self) -> Result<()> {
        let epoch = self.members[self.comm.rank() as usize].epoch.get();
        if matches!(epoch, EpochState::Locked(LockMethod::Processor, _)) {
            fail!(RmaSync, "this process has locked its own window; unlock it before posting");
        }
        Ok(())
    }

    /// Takes the lock that [`Self::lock_all`] deferred to the first access.
    async fn lock_deferred(&self, rank: u32) -> Result<()> {
        let epoch = &self.members[rank as usize].epoch;
        while !matches!(epoch.get(), EpochState::Locked(..)) {
            if epoch.begin_locking() {
                let result = self.acquire(rank, Lock::Shared, false).await;
                self.engine().wake();
                return result;
            }
            until(|| (epoch.get() != EpochState::Locking).then_some(())).await;
        }
        Ok(())
    }

    async fn acquire(&self, rank: u32, lock: Lock, unchecked: bool) -> Result<()> {
        let (engine, context) = (self.engine(), self.comm.context());
        let member = &self.members[rank as usize];
        let method = match member.control {
            _ if unchecked => Ok(LockMethod::Unchecked),
            Some(it) => it.lock(engine, context, lock).await.map(|()| LockMethod::Processor),
            None => Box::pin(self.acquire_remote(rank, lock)).await,
        };
        let locked = method.map(|method| EpochState::Locked(method, lock));
        member.epoch.set(*locked.as_ref().unwrap_or(&EpochState::Closed));
        locked.map(drop)
    }

    async fn acquire_remote(&self, rank: u32, lock: Lock) -> Result<LockMethod> {
        if self.members[rank as usize].lock_by_rdma(&self.comm, lock).await? {
            return Ok(LockMethod::Adapter);
        }
        tracing::trace!(rank, ?lock, "no RDMA atomics; locking by message");
        self.send_request(rank, RequestHeader::new(Opcode::Lock).with_lock(lock)).await?;
        Ok(LockMethod::Message)
    }

    async fn release(&self, rank: u32) -> Result<()> {
        let member = &self.members[rank as usize];
        let EpochState::Locked(method, lock) = member.epoch.get() else { return Ok(()) };
        member.epoch.set(EpochState::Closed);
        match method {
            LockMethod::Unchecked => {}
            LockMethod::Processor => member.control.iter().for_each(|control| control.unlock(lock)),
            LockMethod::Adapter => Box::pin(member.unlock_by_rdma(self.engine(), lock)).await?,
            LockMethod::Message => {
                self.send_request(rank, RequestHeader::new(Opcode::Unlock).with_lock(lock)).await?;
            }
        }
        Ok(())
    }

    /// Waits for the lock of `rank`, unless it is `unchecked`, and allows accesses to that member.
    pub async fn lock(&self, rank: u32, lock: Lock, unchecked: bool) -> Result<()> {
        if rank == NO_PROCESS {
            return Ok(());
        }
        let member = self.member(rank)?;
        self.active.check_not_started()?;
        self.active.check_no_fenced_access()?;
        if rank == self.comm.rank() && !unchecked {
            self.active.check_not_posted()?;
        }
        if self.passive.all_locked.load(Relaxed) || !member.epoch.begin_locking() {
            fail!(RmaSync, "this process has locked rank {rank} already; unlock it first");
        }
        self.acquire(rank, lock, unchecked).await?;
        self.active.close_fence();
        self.passive.locked.fetch_add(1, SeqCst);
        Ok(())
    }

    /// Completes the accesses to `rank`, and releases its lock.
    pub async fn unlock(&self, rank: u32) -> Result<()> {
        if rank == NO_PROCESS {
            return Ok(());
        }
        let is_locked = matches!(self.member(rank)?.epoch.get(), EpochState::Locked(..));
        if !is_locked || self.passive.all_locked.load(Relaxed) {
            fail!(RmaSync, "this process has not locked rank {rank} individually");
        }
        let result = self.complete(Some(rank)).await.and(self.release(rank).await);
        self.passive.locked.fetch_sub(1, Relaxed);
        self.progress_if_idle();
        result
    }

    /// Takes a shared lock on every member. One on another node is locked when first accessed.
    pub async fn lock_all(&self, unchecked: bool) -> Result<()> {
        self.check_no_access_epoch()?;
        self.active.check_no_fenced_access()?;
        if !unchecked {
            self.active.check_not_posted()?;
        }
        for rank in (0..self.comm.size()).take_while(|_| !unchecked) {
            if self.members[rank as usize].control.is_some()
                && let Err(error) = self.acquire(rank, Lock::Shared, false).await
            {
                for taken in 0..rank {
                    self.release(taken).await?;
                }
                return Err(error);
            }
        }
        self.active.close_fence();
        self.passive.all_unchecked.store(unchecked, Relaxed);
        self.passive.all_locked.store(true, SeqCst);
        Ok(())
    }

    /// Ends the epoch that [`Self::lock_all`] began.
    pub async fn unlock_all(&self) -> Result<()> {
        if !self.passive.all_locked.swap(false, Relaxed) {
            fail!(RmaSync, "this process has not locked all ranks of the window");
        }
        let mut result = self.complete(None).await;
        if !self.passive.all_unchecked.swap(false, Relaxed) {
            for rank in 0..self.comm.size() {
                result = result.and(self.release(rank).await);
            }
        }
        self.progress_if_idle();
        result
    }

    /// Waits until the accesses to `rank`, or to all, are complete at the target.
    #[inline]
    pub async fn flush(&self, rank: Option<u32>) -> Result<()> {
        if self.prepare_flush(rank)? { self.complete(rank).await } else { Ok(()) }
    }

    /// A flush of either kind, if it is valid and has nothing to wait for. Returns whether it was.
    #[inline(always)]
    pub fn try_flush(&self, rank: u32) -> bool {
        let is_locked = |it| self.is_locked(it);
        let is_done =
            self.members.get(rank as usize).is_some_and(is_locked) && self.has_succeeded(rank);
        if is_done {
            self.sync();
        }
        is_done
    }

    /// Waits until the buffers of the accesses to `rank`, or to all, may be reused.
    #[inline]
    pub async fn flush_local(&self, rank: Option<u32>) -> Result<()> {
        if self.prepare_flush(rank)? { self.complete_locally(rank).await } else { Ok(()) }
    }

    /// Whether this process has locked `member`, alone or with all others.
    #[inline(always)]
    fn is_locked(&self, member: &Member) -> bool {
        matches!(member.epoch.get(), EpochState::Locked(..))
            || self.passive.all_locked.load(Relaxed)
    }

    /// Checks a flush, and returns whether it has a target.
    #[inline]
    fn prepare_flush(&self, rank: Option<u32>) -> Result<bool> {
        let is_locked = match rank {
            Some(NO_PROCESS) => return Ok(false),
            Some(rank) => self.is_locked(self.member(rank)?),
            None => self.passive.is_open() || self.passive.all_locked.load(Relaxed),
        };
        if !is_locked {
            fail!(RmaSync, "a flush needs a lock on its target; lock the window first");
        }
        if self.is_complete(rank) {
            self.progress_if_idle();
        }
        Ok(true)
    }

    /// Orders this process's loads and stores with the accesses of others.
    #[inline]
    pub fn sync(&self) {
        self.progress_if_idle();
        fence(SeqCst);
    }
}
