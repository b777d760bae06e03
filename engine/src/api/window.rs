//! Typed one-sided communication (MPI 4.1, chapter 12).

use std::marker::PhantomData;

use super::{AsBuffer, AsBufferMut, Communicator, Funneled, Threading, Universe, lend, lend_mut};
pub use crate::raw::Lock;
use crate::{
    Buffer, Result,
    datatype::{Datatype, Element},
    error::fail,
    op::{Op, Predefined},
    raw::{self, Access, Source, Target},
};

/// An array of `E` at each member, which the others access without involving its owner.
///
/// Since others may write it at any time, its owner too reaches it only in an [`Epoch`]. End it
/// with [`Self::free`]: dropping it leaves its memory in place until the process ends.
///
/// ```
/// # fn main() -> twill::Result<()> {
/// use twill::{Lock, op::Op};
///
/// let universe = twill::init()?;
/// let world = universe.world();
/// let mut counter = world.window::<u64>(1)?;
/// let ticket = counter.locked(0, Lock::Shared, |epoch| epoch.fetch_and_op(1, 0, 0, &Op::SUM))?;
/// assert!(ticket < world.size().into());
/// counter.free()?;
/// # universe.finalize() }
/// ```
pub struct Window<'u, E, T: Threading = Funneled> {
    raw: raw::Window,
    marker: PhantomData<(&'u Universe<T>, E)>,
}

/// The accesses of one epoch. Each is complete when the epoch ends, and borrows its buffer that long.
pub struct Epoch<'env, E> {
    raw: &'env raw::Window,
    /// Invariant, so that no shorter borrow passes for `'env`, and bound to its thread.
    marker: PhantomData<*mut &'env E>,
}

impl<'u, T: Threading> Communicator<'u, T> {
    /// Creates a window in which this member has `len` zeros. Every member calls it.
    #[doc(alias("MPI_Win_allocate", "MPI_Win_create"))]
    pub fn window<E: Element>(&self, len: usize) -> Result<Window<'u, E, T>> {
        let size = len.saturating_mul(size_of::<E>());
        let source = Source::Allocated { size, alignment: align_of::<E>() };
        // SAFETY: no memory is lent.
        let raw =
            self.block_on(unsafe { raw::Window::create(&self.raw, source, size_of::<E>()) })?;
        Ok(Window { raw, marker: PhantomData })
    }
}

impl<E: Element, T: Threading> Window<'_, E, T> {
    /// Runs `body` between two fences. Every member calls it.
    #[doc(alias = "MPI_Win_fence")]
    pub fn fenced<'env, R>(
        &'env mut self,
        body: impl FnOnce(&Epoch<'env, E>) -> Result<R>,
    ) -> Result<R> {
        let raw = &self.raw;
        Epoch::run(raw, raw.fence(true), body, raw.fence(false))
    }

    /// Runs `body`, which may access `rank`, while it holds that member's lock.
    #[doc(alias("MPI_Win_lock", "MPI_Win_unlock"))]
    pub fn locked<'env, R>(
        &'env mut self,
        rank: u32,
        lock: Lock,
        body: impl FnOnce(&Epoch<'env, E>) -> Result<R>,
    ) -> Result<R> {
        let raw = &self.raw;
        Epoch::run(raw, raw.lock(rank, lock, false), body, raw.unlock(rank))
    }

    /// Runs `body`, which may access any member, under shared locks.
    #[doc(alias("MPI_Win_lock_all", "MPI_Win_unlock_all"))]
    pub fn all_locked<'env, R>(
        &'env mut self,
        body: impl FnOnce(&Epoch<'env, E>) -> Result<R>,
    ) -> Result<R> {
        let raw = &self.raw;
        Epoch::run(raw, raw.lock_all(false), body, raw.unlock_all())
    }

    /// Waits until every member has called this, and releases the memory.
    #[doc(alias = "MPI_Win_free")]
    pub fn free(self) -> Result<()> {
        self.raw.engine().clone().block_on(self.raw.free())
    }
}

impl<E> Drop for Epoch<'_, E> {
    /// Even a panic must not end a borrow that an access still uses.
    fn drop(&mut self) {
        self.raw.engine().block_on(self.raw.wait_for_buffers());
    }
}

impl<'env, E: Element> Epoch<'env, E> {
    fn run<R>(
        raw: &'env raw::Window,
        open: impl Future<Output = Result<()>>,
        body: impl FnOnce(&Self) -> Result<R>,
        close: impl Future<Output = Result<()>>,
    ) -> Result<R> {
        raw.engine().block_on(open)?;
        let result = body(&Self { raw, marker: PhantomData });
        let closed = raw.engine().block_on(close);
        result.and_then(|value| closed.map(|()| value))
    }

    /// Stores `data` from element `index` of `rank` on.
    #[doc(alias = "MPI_Put")]
    #[track_caller]
    pub fn put(
        &self,
        data: &'env (impl AsBuffer<E> + ?Sized),
        rank: u32,
        index: usize,
    ) -> Result<()> {
        profiled!(OneSided, "put", data);
        // SAFETY: the borrow outlives the epoch.
        let data = unsafe { lend(data) }?;
        self.start(data.len(), Access::Put(data), rank, index)
    }

    /// Fills `buffer` from element `index` of `rank` on.
    #[doc(alias = "MPI_Get")]
    #[track_caller]
    pub fn get(
        &self,
        buffer: &'env mut (impl AsBufferMut<E> + ?Sized),
        rank: u32,
        index: usize,
    ) -> Result<()> {
        // SAFETY: the borrow outlives the epoch.
        let buffer = unsafe { lend_mut(buffer) }?.buffer;
        profiled!(OneSided, "get"; Some(buffer.len()));
        self.start(buffer.len(), Access::Get(buffer), rank, index)
    }

    /// Combines `data` with the elements from `index` of `rank` on, each atomically.
    #[doc(alias = "MPI_Accumulate")]
    #[track_caller]
    pub fn accumulate(
        &self,
        data: &'env (impl AsBuffer<E> + ?Sized),
        rank: u32,
        index: usize,
        op: &Op,
    ) -> Result<()> {
        profiled!(OneSided, "accumulate", data);
        // SAFETY: the borrow outlives the epoch.
        let data = unsafe { lend(data) }?;
        self.start(data.len(), accumulation(data, op, None)?, rank, index)
    }

    /// Combines `value` with one element atomically, and returns the element's previous value.
    #[doc(alias = "MPI_Fetch_and_op")]
    #[track_caller]
    pub fn fetch_and_op(&self, value: E, rank: u32, index: usize, op: &Op) -> Result<E> {
        profiled!(OneSided, "fetch_and_op");
        let operand = [value];
        // SAFETY: the access is complete on return.
        let data = unsafe { lend(&operand) }?;
        self.fetch(rank, index, |old| accumulation(data, op, Some(old)))
    }

    /// Replaces one element atomically if it has the bits of `expected`, and returns its previous
    /// value.
    #[doc(alias = "MPI_Compare_and_swap")]
    #[track_caller]
    pub fn compare_and_swap(&self, expected: E, desired: E, rank: u32, index: usize) -> Result<E> {
        profiled!(OneSided, "compare_and_swap");
        let operands = [[expected], [desired]];
        // SAFETY: the access is complete on return.
        let [expected, desired] = operands.each_ref().map(|it| unsafe { lend(it) });
        self.fetch(rank, index, |old| {
            Ok(Access::CompareSwap { desired: desired?, expected: expected?, old })
        })
    }

    /// Waits until a locked epoch's accesses so far are complete at their targets.
    #[doc(alias("MPI_Win_flush", "MPI_Win_flush_all"))]
    #[track_caller]
    pub fn flush(&self) -> Result<()> {
        profiled!(OneSided, "flush");
        self.raw.engine().block_on(self.raw.flush(None))
    }

    /// Runs `body` and then flushes. Its accesses borrow their buffers only that long, so a locked
    /// epoch can read what it got and use a buffer again.
    pub fn flushed<'a, R>(&'a self, body: impl FnOnce(&Epoch<'a, E>) -> Result<R>) -> Result<R> {
        Epoch::run(self.raw, async { Ok(()) }, body, self.raw.flush(None))
    }

    fn start(&self, bytes: usize, access: Access, rank: u32, index: usize) -> Result<()> {
        let (datatype, count) = (Datatype::of::<E>(), bytes / size_of::<E>());
        self.raw.engine().block_on(self.raw.access(access, target(rank, index, count, &datatype)))
    }

    fn fetch(
        &self,
        rank: u32,
        index: usize,
        access: impl FnOnce(Buffer) -> Result<Access>,
    ) -> Result<E> {
        let (mut old, datatype) = ([E::zeroed()], Datatype::of::<E>());
        // SAFETY: the access is complete before `old` is used again.
        let access = access(unsafe { lend_mut(&mut old) }?.buffer)?;
        let request = self.raw.request(access, target(rank, index, 1, &datatype));
        self.raw.engine().block_on(async { request.await?.await })?;
        Ok(old[0])
    }
}

fn target(rank: u32, index: usize, count: usize, datatype: &Datatype) -> Target<'_> {
    Target { rank, displacement: index.try_into().unwrap_or(isize::MAX), count, datatype }
}

fn accumulation(data: Buffer, op: &Op, old: Option<Buffer>) -> Result<Access> {
    match op.as_predefined() {
        Some(op @ Predefined::NoOp) => Ok(Access::Accumulate { data: Buffer::EMPTY, op, old }),
        Some(op) => Ok(Access::Accumulate { data, op, old }),
        None => fail!(Op, "an accumulate takes only predefined operations"),
    }
}
