//! Operations that own their buffers, and so can be awaited on any executor.

use std::{
    marker::PhantomData,
    pin::Pin,
    ptr::NonNull,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use twill_transport::settings::PROGRESS_THREAD;

use super::{
    AsBuffer, AsBufferMut, Communicator, Data, Funneled, Threading, Universe, buffers::Check, lend,
    lend_mut,
};
use crate::{
    Result, Status,
    collective::{Barrier, leak_if_unfinished},
    raw::{self, Comm, Engine},
};

/// A future is polled again at once for this long, since waking the progress thread takes as much.
const POLLING: Duration = Duration::from_micros(200);

/// Only a thread of the program runs its reductions, and frees credit for a peer that has none. So a
/// future that has slept is polled after as long again, within these bounds.
const SHORTEST_SLEEP: Duration = Duration::from_millis(5);
const LONGEST_SLEEP: Duration = Duration::from_millis(200);

/// A communicator's operations as futures. See [`Communicator::futures`].
pub struct Futures<'c, 'u, T: Threading = Funneled> {
    pub(super) comm: &'c Comm,
    universe: PhantomData<&'u Universe<T>>,
}

impl<'u, T: Threading> Communicator<'u, T> {
    /// Sends, receives and collectives that start at once, and are awaited on any executor.
    ///
    /// Each takes its buffers by value, and gives back the one that it has filled or sent.
    ///
    /// ```
    /// # fn main() -> twill::Result<()> {
    /// # let universe = twill::init()?;
    /// # let alone = universe.alone();
    /// let received = alone.futures().recv(vec![0; 3], 0, 7);
    /// let sent = alone.futures().send([1, 2, 3], 0, 7);
    /// let (data, _status) = pollster::block_on(async { sent.await.and(received.await) })?;
    /// assert_eq!(data, [1, 2, 3]);
    /// # drop(alone); universe.finalize() }
    /// ```
    ///
    /// A future may be forgotten, so it cannot borrow:
    ///
    /// ```compile_fail,E0521
    /// fn receive(world: &twill::Communicator, buffer: &mut [u8]) {
    ///     std::mem::forget(world.futures().recv(buffer, 0, 0));
    /// }
    /// ```
    ///
    /// It moves to another thread only after [`init_multiple`](crate::init_multiple):
    ///
    /// ```compile_fail,E0277
    /// fn receive(world: &twill::Communicator) -> impl Send {
    ///     world.futures().recv([0u8], 0, 0)
    /// }
    /// ```
    pub fn futures(&self) -> Futures<'_, 'u, T> {
        Futures { comm: &self.raw, universe: PhantomData }
    }
}

/// A buffer that stays in its place while its owner moves.
pub(super) struct Owned<B>(NonNull<B>);

// SAFETY: it is a box.
unsafe impl<B: Send> Send for Owned<B> {}

impl<B> Owned<B> {
    pub fn new(buffer: B) -> Self {
        Self(NonNull::from(Box::leak(Box::new(buffer))))
    }

    /// # Safety
    /// Nothing else uses the buffer while the result, or what is lent from it, is in use.
    pub unsafe fn get<'a>(&mut self) -> &'a mut B {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_mut() }
    }

    pub fn into_inner(self) -> B {
        // SAFETY: it came from a box, which is not dropped again.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for Owned<B> {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// An operation in flight, which gives an `R`.
///
/// Dropping it cancels a send or receive that has not been matched, and never blocks. Anything else runs
/// to its end, so the message of a receive that is dropped may be lost. Its buffers are then dropped inside
/// Twill, on any thread, and must neither panic nor communicate as that happens.
#[must_use = "dropping it cancels the operation"]
pub struct Pending<'u, R: 'static, T: Threading = Funneled> {
    engine: Arc<Engine>,
    /// Absent once the future has given its result.
    active: Option<Active<R>>,
    /// When it was first found unfinished.
    since: Option<Duration>,
    /// When a timer will call which waker.
    alarm: Option<(Duration, Waker)>,
    /// Whether only a thread of the program can advance it.
    needs_polling: bool,
    universe: PhantomData<&'u Universe<T>>,
}

struct Active<R> {
    request: raw::Request,
    check: Check,
    /// It owns the buffers.
    finish: Box<dyn FnOnce(Status) -> R + Send>,
}

/// A request, what to check after it, and whether it calls a function of the program.
pub(super) type Started = Result<(raw::Request, Check, bool)>;

impl<'u, T: Threading> Futures<'_, 'u, T> {
    /// Sends `data`, and gives it back.
    pub fn send<E: Data, B: AsBuffer<E> + Send + 'static>(
        &self,
        data: B,
        to: u32,
        tag: i32,
    ) -> Pending<'u, B, T> {
        let mut data = Owned::new(data);
        // SAFETY: the future keeps the buffer until the send is complete.
        let request =
            unsafe { lend(data.get()) }.and_then(|it| self.comm.isend_waking(it, to, tag));
        self.pending(request.map(|it| (it, Check::NONE, false)), move |_| data.into_inner())
    }

    /// Receives into `buffer`, and gives it back.
    pub fn recv<E: Data, B: AsBufferMut<E> + Send + 'static>(
        &self,
        buffer: B,
        source: u32,
        tag: i32,
    ) -> Pending<'u, (B, Status), T> {
        let mut buffer = Owned::new(buffer);
        // SAFETY: the future keeps the buffer until the receive is complete.
        let started = unsafe { lend_mut(buffer.get()) }.and_then(|lent| {
            Ok((self.comm.irecv_with(lent.buffer, source, tag, true)?, lent.check, false))
        });
        self.pending(started, move |status| (buffer.into_inner(), status))
    }

    /// Ends once every member has entered.
    pub fn barrier(&self) -> Pending<'u, (), T> {
        self.pending(self.comm.start(Barrier).map(|it| (it, Check::NONE, false)), drop)
    }

    pub(super) fn pending<R: 'static>(
        &self,
        started: Started,
        finish: impl FnOnce(Status) -> R + Send + 'static,
    ) -> Pending<'u, R, T> {
        let (request, check, has_callback) =
            started.unwrap_or_else(|error| (raw::Request::ready(error.into()), Check::NONE, false));
        let engine = Arc::clone(self.comm.engine());
        Pending {
            needs_polling: has_callback || !engine.settings().value(&PROGRESS_THREAD),
            engine,
            active: Some(Active { request, check, finish: Box::new(finish) }),
            since: None,
            alarm: None,
            universe: PhantomData,
        }
    }
}

impl<R: 'static, T: Threading> Unpin for Pending<'_, R, T> {}

impl<R: 'static, T: Threading> Future for Pending<'_, R, T> {
    type Output = Result<R>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        let Self { engine, active, since, alarm, needs_polling, .. } = &mut *self;
        let request = &active.as_ref().expect("a future is not polled after its end").request;
        if !request.is_complete() {
            // Progress calls other futures' wakers, and cannot be unwound.
            let _on_panic = scopeguard::guard_on_unwind((), |()| std::process::abort());
            engine.progress();
        }
        if !request.is_complete() {
            let now = engine.now();
            let waited = now - *since.get_or_insert(now);
            if *needs_polling || waited < POLLING {
                context.waker().wake_by_ref();
            } else {
                request.register(context.waker());
                if alarm
                    .as_ref()
                    .is_none_or(|(at, it)| *at <= now || !it.will_wake(context.waker()))
                {
                    let delay = waited.clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
                    let (waker, owner) = (
                        alarm.insert((now + delay, context.waker().clone())).1.clone(),
                        Arc::clone(engine),
                    );
                    engine.spawn_detached(async move {
                        owner.timer(delay).await;
                        waker.wake();
                    });
                }
                engine.prompt_progress_thread();
            }
        }
        // A stall wakes only a future that has registered, so it is checked afterwards.
        let result = match request.outcome_or_stall() {
            None => return Poll::Pending,
            Some(Err(stall)) => return Poll::Ready(Err(stall)),
            Some(Ok(outcome)) => outcome.to_result(),
        };
        let Active { check, finish, .. } = active.take().expect("it was there just now");
        Poll::Ready(check.after(result).map(finish))
    }
}

impl<R: 'static, T: Threading> Drop for Pending<'_, R, T> {
    fn drop(&mut self) {
        if let Some(Active { request, finish, .. }) =
            self.active.take_if(|it| !it.request.is_complete())
        {
            self.engine.cancel(&request);
            self.engine.spawn_detached(leak_if_unfinished(async move {
                let _ = request.await;
                drop(finish);
            }));
        }
    }
}
