//! One nonblocking or persistent operation of a scope.

use std::{marker::PhantomData, ptr::NonNull};

use sealed::State;

use super::{
    buffers::Check,
    scope::{Entry, Operations},
};
use crate::{
    Result,
    error::fail,
    raw::{self, Persistent, Status},
};

/// A nonblocking or persistent operation on elements of type `E`.
///
/// It is active until a wait or test has reported its end. Dropping or forgetting it is safe, and
/// leaves the waiting to its [`Scope`](super::Scope).
pub struct Request<'scope, E> {
    pub(super) operations: &'scope Operations<'scope>,
    key: usize,
    active: bool,
    /// The buffer, if it was lent mutably.
    pub(super) data: Option<NonNull<[E]>>,
    borrows: PhantomData<&'scope mut [E]>,
}

impl<'scope, E> Request<'scope, E> {
    /// For an operation that was lent nothing mutably.
    pub(super) const NO_DATA: (Option<NonNull<[E]>>, Check) =
        (Some(NonNull::slice_from_raw_parts(NonNull::dangling(), 0)), Check::NONE);

    /// # Safety
    /// `data` is borrowed mutably for `'scope`, and only `operation` uses it.
    #[inline]
    pub(super) unsafe fn started(
        operations: &'scope Operations<'scope>,
        operation: raw::Request,
        (data, check): (Option<NonNull<[E]>>, Check),
    ) -> Self {
        Self::new(operations, Entry { active: Some(operation), persistent: None, check }, data)
    }

    /// # Safety
    /// As for [`Self::started`].
    pub(super) unsafe fn persistent(
        operations: &'scope Operations<'scope>,
        operation: Persistent,
        (data, check): (Option<NonNull<[E]>>, Check),
    ) -> Self {
        Self::new(operations, Entry { active: None, persistent: Some(operation), check }, data)
    }

    #[inline(always)]
    fn new(
        operations: &'scope Operations<'scope>,
        entry: Entry,
        data: Option<NonNull<[E]>>,
    ) -> Self {
        let (active, key) = (entry.active.is_some(), operations.entries.borrow_mut().insert(entry));
        Self { operations, key, active, data, borrows: PhantomData }
    }

    /// Starts a persistent operation that is not active.
    #[doc(alias("MPI_Start", "MPI_Startall"))]
    #[track_caller]
    pub fn start(&mut self) -> Result<()> {
        profiled!(Completion, "start");
        let entry = &mut self.operations.entries.borrow_mut()[self.key];
        match &mut entry.persistent {
            Some(operation) if !self.active => entry.active = Some(operation.start()?),
            Some(_) => {
                fail!(Request, "the request is still active; wait for it before starting it again")
            }
            None => fail!(Request, "only a persistent request can be started"),
        }
        self.active = true;
        Ok(())
    }

    /// Waits for the operation to end. An inactive request gives an empty status at once.
    ///
    /// After [`ProcFailedPending`](crate::ErrorClass::ProcFailedPending) it is still active.
    #[inline]
    #[doc(alias = "MPI_Wait")]
    #[track_caller]
    pub fn wait(&mut self) -> Result<Status> {
        profiled!(Completion, "wait");
        self.active = false;
        let operation = self.operations.entries.borrow_mut()[self.key].active.take();
        let Some(operation) = operation else { return Ok(Status::EMPTY) };
        match self.operations.engine.wait_for_requests(|| operation.outcome_or_stall()) {
            Ok(outcome) => {
                self.operations.entries.borrow()[self.key].check.after(outcome.to_result())
            }
            Err(stall) => {
                self.operations.entries.borrow_mut()[self.key].active = Some(operation);
                self.active = true;
                Err(stall)
            }
        }
    }

    /// Makes progress, and gives what [`Self::wait`] would if that would not have to wait.
    #[doc(alias = "MPI_Test")]
    #[track_caller]
    pub fn test(&mut self) -> Result<Option<Status>> {
        profiled!(Completion, "test");
        if self.is_pending() {
            self.operations.engine.progress();
        }
        (!self.is_pending()).then(|| self.wait()).transpose()
    }

    /// Tries to cancel a send or receive. It must still be waited for, and its status shows whether it was.
    #[doc(alias = "MPI_Cancel")]
    pub fn cancel(&self) {
        if let Some(operation) = &self.operations.entries.borrow()[self.key].active {
            self.operations.engine.cancel(operation);
        }
    }

    /// Whether it was started, and its end has not been reported.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.active
    }

    /// The buffer that was lent mutably, while the request is inactive, if its elements are contiguous.
    pub fn data(&mut self) -> Option<&mut [E]> {
        if self.active {
            return None;
        }
        // SAFETY: the request holds the borrow, and no operation is using the buffer.
        Some(unsafe { self.data?.as_mut() })
    }

    /// The request without its element type, so that [`wait_all`](super::wait_all) and its kin can take
    /// several types at once.
    pub fn untyped(&mut self) -> &mut (dyn AnyRequest + 'scope) {
        self
    }
}

/// A [`Request`] of any element type.
pub trait AnyRequest: sealed::State {}

impl<R: sealed::State + ?Sized> AnyRequest for R {}

pub(super) mod sealed {
    use crate::{Result, Status, raw::Engine};

    pub trait State {
        fn engine(&self) -> &Engine;
        fn is_started(&self) -> bool;
        fn is_pending(&self) -> bool;
        fn has_failed(&self) -> bool;
        fn finish(&mut self) -> Result<Status>;
    }

    impl<R: State + ?Sized> State for &mut R {
        fn engine(&self) -> &Engine {
            R::engine(self)
        }

        fn is_started(&self) -> bool {
            R::is_started(self)
        }

        fn is_pending(&self) -> bool {
            R::is_pending(self)
        }

        fn has_failed(&self) -> bool {
            R::has_failed(self)
        }

        fn finish(&mut self) -> Result<Status> {
            R::finish(self)
        }
    }
}

impl<E> State for Request<'_, E> {
    fn engine(&self) -> &raw::Engine {
        self.operations.engine
    }

    fn is_started(&self) -> bool {
        self.active
    }

    #[inline]
    fn is_pending(&self) -> bool {
        let entries = self.operations.entries.borrow();
        entries[self.key].active.as_ref().is_some_and(|it| !it.is_complete() && !it.is_stalled())
    }

    fn has_failed(&self) -> bool {
        let entries = self.operations.entries.borrow();
        let Entry { active, check, .. } = &entries[self.key];
        active.as_ref().is_some_and(|it| it.has_failed() || check.fails() && it.is_complete())
    }

    fn finish(&mut self) -> Result<Status> {
        self.wait()
    }
}

impl<E> Drop for Request<'_, E> {
    #[inline]
    fn drop(&mut self) {
        if !self.active {
            self.operations.entries.borrow_mut().try_remove(self.key);
        }
    }
}
