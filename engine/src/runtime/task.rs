//! Operations of several steps. Each is a future that owns its buffers and that progress polls.

use std::{
    pin::{Pin, pin},
    sync::atomic::Ordering::Relaxed,
    task::{Context, Poll, Waker},
};

use super::{
    Engine,
    agenda::{Agenda, Item},
};
use crate::request::{Outcome, Request};

pub(super) struct Task(Pin<Box<dyn Future<Output = ()> + Send>>);

impl Item for Task {
    fn agenda(engine: &Engine) -> &Agenda<Self> {
        &engine.tasks
    }
}

impl Task {
    pub(super) fn step(&mut self) -> bool {
        without_unwinding(|| poll_once(self.0.as_mut()).is_ready())
    }
}

/// Runs `body`, and aborts the process if it panics, after the panic's message.
#[inline(always)]
pub(super) fn without_unwinding<T>(body: impl FnOnce() -> T) -> T {
    struct Abort;

    impl Drop for Abort {
        fn drop(&mut self) {
            std::process::abort();
        }
    }

    let on_panic = Abort;
    let value = body();
    std::mem::forget(on_panic);
    value
}

#[inline(always)]
fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

impl Engine {
    /// Runs an operation to its end, making progress meanwhile. It allocates nothing.
    #[inline]
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let mut future = pin!(future);
        self.wait_for(|| match poll_once(future.as_mut()) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        })
    }

    /// Starts an operation and leaves it to progress. Its first step runs before this returns,
    /// so collectives and creations take their turns in the order of the calls.
    pub fn spawn<F>(&self, future: F) -> Request
    where
        F: Future<Output: Into<Outcome>> + Send + 'static,
    {
        let (request, completer) = Request::pending();
        self.spawn_detached(async move { completer.complete(future.await) });
        request
    }

    /// Notes that a future has moved on through shared memory, which counts as progress.
    #[inline(always)]
    pub(crate) fn note_step(&self) {
        self.stepped.store(true, Relaxed);
    }

    /// Whether a step was noted since the last call.
    #[inline(always)]
    pub(crate) fn take_step(&self) -> bool {
        let stepped = self.stepped.load(Relaxed);
        if stepped {
            self.stepped.store(false, Relaxed);
        }
        stepped
    }

    pub(crate) fn spawn_detached(&self, future: impl Future<Output = ()> + Send + 'static) {
        let mut task = Task(Box::pin(future));
        if !task.step() {
            self.tasks.add(self, task);
        }
    }
}

/// Lets one round of progress pass. The engine may sleep in it, unless something has happened.
pub(crate) fn yield_now() -> impl Future<Output = ()> {
    let mut yielded = false;
    until(move || std::mem::replace(&mut yielded, true).then_some(()))
}

/// Waits for `check` to give something. Whatever changes its answer must be progress, or must
/// call [`Engine::rouse`].
pub(crate) fn until<T>(mut check: impl FnMut() -> Option<T>) -> impl Future<Output = T> {
    std::future::poll_fn(move |_| check().map_or(Poll::Pending, Poll::Ready))
}
