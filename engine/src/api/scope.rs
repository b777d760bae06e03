//! Scopes: what keeps a forgotten request from outliving its buffer.

use std::{cell::RefCell, fmt::Debug, marker::PhantomData};

use slab::Slab;

use super::{Communicator, Threading, buffers::Check};
use crate::{
    Error, Result,
    error::fail,
    raw::{self, Comm, Engine, FailureWatch, Persistent},
    worker::{WaitReason, report_wait_reason},
};

/// The status with which a Rust program exits after a panic.
const PANIC_STATUS: i32 = 101;

/// Holds nonblocking operations, and does not end before they have. See [`Communicator::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    pub(super) operations: Operations<'env>,
    /// Invariant in both lifetimes, as the scopes of the standard library's threads are.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// The operations of a scope. A [`Request`](super::Request) is only a key to it.
pub(super) struct Operations<'a> {
    pub(super) engine: &'a Engine,
    pub(super) entries: RefCell<Slab<Entry>>,
}

pub(super) struct Entry {
    pub(super) active: Option<raw::Request>,
    pub(super) persistent: Option<Persistent>,
    pub(super) check: Check,
}

impl<T: Threading> Communicator<'_, T> {
    /// Runs `body`, which may start nonblocking operations, on this communicator or any other.
    ///
    /// Whatever `body` leaves in flight, dropped or forgotten, is waited for before this returns.
    /// If `body` fails or panics, its sends and receives are cancelled first. A collective cannot
    /// be cancelled: after a failure it is still waited for, with the error printed if that takes
    /// long, and after a panic it ends the job.
    ///
    /// ```
    /// # fn main() -> twill::Result<()> {
    /// let universe = twill::init()?;
    /// let world = universe.world();
    /// let (left, right) = ((world.rank() + world.size() - 1) % world.size(), (world.rank() + 1) % world.size());
    /// let (mine, mut theirs) = ([world.rank()], [0]);
    /// world.scope(|scope| {
    ///     world.irecv(scope, &mut theirs, left, 0)?;
    ///     world.isend(scope, &mine, right, 0)?;
    ///     Ok(())
    /// })?;
    /// assert_eq!(theirs, [left]);
    /// # universe.finalize() }
    /// ```
    ///
    /// A buffer that would be gone before the scope is refused:
    ///
    /// ```compile_fail,E0597
    /// # fn main() -> twill::Result<()> {
    /// # let universe = twill::init()?;
    /// # let world = universe.world();
    /// world.scope(|scope| {
    ///     let mut buffer = [0u8; 8];
    ///     std::mem::forget(world.irecv(scope, &mut buffer, 0, 0)?);
    ///     Ok(())
    /// })
    /// # }
    /// ```
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        self.run_scope(body, Error::to_string)
    }

    /// As [`Self::scope`], for a body that fails with the program's own error type.
    ///
    /// ```
    /// # fn main() -> anyhow::Result<()> {
    /// # let universe = twill::init()?;
    /// # let world = universe.world();
    /// let mut text = *b"12";
    /// let number = world.try_scope(|scope| {
    ///     let mut request = world.nonblocking(scope).bcast(&mut text, 0)?;
    ///     request.wait()?;
    ///     anyhow::Ok(str::from_utf8(request.data().unwrap())?.parse::<u32>()?)
    /// })?;
    /// assert_eq!(number, 12);
    /// # drop(world); Ok(universe.finalize()?) }
    /// ```
    pub fn try_scope<'env, R, X: From<Error> + Debug>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R, X>,
    ) -> Result<R, X> {
        self.run_scope(body, |error| format!("{error:?}"))
    }

    #[inline(always)]
    fn run_scope<'env, R, X: From<Error>>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R, X>,
        describe: fn(&X) -> String,
    ) -> Result<R, X> {
        let operations = Operations { engine: self.raw.engine(), entries: RefCell::default() };
        let scope = Scope { operations, lifetimes: PhantomData };
        let mut on_failure = CancelOnDrop(&scope.operations, None);
        let result =
            body(&scope).and_then(|value| Ok(scope.operations.wait_for_all().map(|()| value)?));
        result.inspect_err(|error| on_failure.1 = Some(describe(error)))
    }
}

impl Operations<'_> {
    /// A scope waits through one engine, so it cannot hold another's operations.
    #[inline]
    pub(super) fn check_engine(&self, comm: &Comm) -> Result<()> {
        if !std::ptr::eq(self.engine, &**comm.engine()) {
            fail!(Comm, "the scope belongs to another universe than the communicator");
        }
        Ok(())
    }

    /// Stops as soon as any operation has failed, leaving the rest in flight.
    fn wait_for_all(&self) -> Result<()> {
        let (entries, mut watch) = (self.entries.borrow(), FailureWatch::default());
        let active = || entries.iter().filter_map(|(_, entry)| entry.active.as_ref());
        for request in active() {
            let failure = || active().find(|it| it.has_failed())?.outcome_or_stall();
            let ended =
                || request.outcome_or_stall().or_else(|| watch.has_new_failure().then(failure)?);
            self.engine.wait_for_requests(ended)?.to_result()?;
        }
        entries.iter().try_for_each(|(_, entry)| entry.check.after(Ok(())))?;
        drop(entries);
        self.entries.borrow_mut().clear();
        Ok(())
    }
}

/// Cancels what is still in flight, and waits until no buffer is in use.
struct CancelOnDrop<'a>(&'a Operations<'a>, Option<String>);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        let Operations { engine, entries } = self.0;
        let entries = entries.take();
        let active = || entries.iter().filter_map(|(_, entry)| entry.active.as_ref());
        let is_uncancellable = |it: &raw::Request| !it.is_complete() && !it.can_be_cancelled();
        if std::thread::panicking() && active().any(is_uncancellable) {
            // Its other members may be waiting for something that this thread will now never do.
            engine
                .abort(PANIC_STATUS, "a thread panicked while a collective was using its buffers");
        }
        active().for_each(|request| engine.cancel(request));
        for request in active() {
            engine.wait_for_requests(|| {
                if let Some(error) = self.1.as_ref().filter(|_| is_uncancellable(request)) {
                    report_wait_reason(|| WaitReason::FailedScope(error.clone()));
                }
                request.outcome()
            });
        }
    }
}
