//! The executor of operations that have several steps. Each is a future that owns its buffers.
//!
//! A task that waits for a request, a timer or a channel is parked until its waker is called, and
//! costs a round of progress nothing. One that waits for something with no waker, such as a word in
//! shared memory, is polled in every round. Polling does not keep a thread from sleeping, but a
//! wake does.

use std::{
    cell::Cell,
    pin::{Pin, pin},
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool,
            Ordering::{AcqRel, Relaxed, SeqCst},
        },
    },
    task::{Context, Poll, Wake, Waker},
};

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;
use futures_util::FutureExt;
use rustc_hash::FxHashMap;
use slab::Slab;
use twill_matching::{Handover, thread};

use super::{Completer, Outcome, Protocols, Request, VciSet, Worker, lock, sleep::Sleep};

type BoxedFuture = Pin<Box<dyn Future<Output = ()> + Send>>;

pub(super) struct Tasks {
    table: Handover<Table>,
    ready: Arc<ReadyQueue>,
    /// A future has advanced through shared memory, which no transport reports. Threads mostly use
    /// different ones.
    stepped: [CachePadded<AtomicBool>; 16],
    /// The tasks to wake when their request is cancelled, by the address of its slot.
    cancel_wakers: Mutex<FxHashMap<usize, Waker>>,
}

#[derive(Default)]
struct Table {
    tasks: Slab<Task>,
    /// By key. They outlive their tasks, so that spawning need not allocate one.
    wakers: Vec<(Arc<TaskWaker>, Waker)>,
    /// The keys of the tasks that are not parked, oldest first.
    polled: Vec<usize>,
}

struct Task {
    future: BoxedFuture,
    /// Whether it is absent from [`Table::polled`].
    is_parked: bool,
}

struct ReadyQueue {
    /// The tasks that were woken. A stale key causes only a spurious poll.
    keys: SegQueue<usize>,
    /// Whether `keys` or [`Table::polled`] may have an entry, so that an idle round costs one load.
    has_work: AtomicBool,
    sleep: Arc<Sleep>,
}

struct TaskWaker {
    key: usize,
    /// Whether `key` is in the ready queue, so that the queue does not grow with repeated wakes.
    is_queued: AtomicBool,
    ready: Arc<ReadyQueue>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // Pairs with the swap in `Table::resume`, whose poll then sees what this thread did.
        if self.is_queued.swap(true, AcqRel) {
            return;
        }
        self.ready.keys.push(self.key);
        // Pairs with the store in `Worker::run_tasks`: that sees the key, or this store comes later.
        self.ready.has_work.store(true, SeqCst);
        self.ready.sleep.wake_from_any_thread();
    }
}

impl TaskWaker {
    /// Whether anything but [`Table::wakers`] holds it.
    fn is_registered(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 2
    }
}

thread_local! {
    /// Whether the task that this thread is polling has called [`poll_again`].
    static POLL_AGAIN: Cell<bool> = const { Cell::new(false) };
}

impl Tasks {
    pub(super) fn new(sleep: Arc<Sleep>) -> Self {
        let ready = ReadyQueue { keys: SegQueue::new(), has_work: AtomicBool::new(false), sleep };
        let table = Handover::new(Table::default());
        Self {
            table,
            ready: Arc::new(ready),
            stepped: Default::default(),
            cancel_wakers: Mutex::default(),
        }
    }

    #[inline(always)]
    fn stepped(&self) -> &AtomicBool {
        &self.stepped[thread::bucket(thread::id(), self.stepped.len().ilog2())]
    }

    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.ready.has_work.load(Relaxed)
    }
}

impl Table {
    fn add(&mut self, future: BoxedFuture, ready: &Arc<ReadyQueue>) {
        let key = self.tasks.insert(Task { future, is_parked: false });
        let new = || {
            let waker = Arc::new(TaskWaker {
                key,
                is_queued: AtomicBool::new(false),
                ready: Arc::clone(ready),
            });
            (Arc::clone(&waker), Waker::from(waker))
        };
        match self.wakers.get_mut(key) {
            None => self.wakers.push(new()),
            // An earlier task's clone would be mistaken for this task's registration.
            Some(stale) if stale.0.is_registered() => *stale = new(),
            Some(_) => {}
        }
        self.polled.push(key);
        ready.has_work.store(true, Relaxed);
    }

    /// Polls the task `key`, and returns whether to poll it in the next round. Sets `ended` if it ends.
    fn poll(&mut self, key: usize, ended: &mut bool) -> bool {
        let (task, (handle, waker)) = (&mut self.tasks[key], &self.wakers[key]);
        let outer = POLL_AGAIN.replace(false);
        let is_ready = poll_once(task.future.as_mut(), waker);
        // A future that has left its waker nowhere could never be woken.
        task.is_parked = !POLL_AGAIN.replace(outer) && handle.is_registered();
        if is_ready {
            self.tasks.remove(key);
            *ended = true;
            return false;
        }
        !task.is_parked
    }

    /// Handles a key from the ready queue: polls its task if that is parked.
    fn resume(&mut self, key: usize, ended: &mut bool) {
        self.wakers.get(key).map(|(waker, _)| waker.is_queued.swap(false, AcqRel));
        if self.tasks.get(key).is_some_and(|task| task.is_parked) && self.poll(key, ended) {
            self.polled.push(key);
        }
    }
}

/// Runs `body`, and aborts the process if it panics, after the panic's message.
#[inline(always)]
pub(super) fn without_unwinding<T>(body: impl FnOnce() -> T) -> T {
    let on_panic = scopeguard::guard((), |()| std::process::abort());
    let value = body();
    scopeguard::ScopeGuard::into_inner(on_panic);
    value
}

fn poll_once(future: Pin<&mut (dyn Future<Output = ()> + Send)>, waker: &Waker) -> bool {
    without_unwinding(|| future.poll(&mut Context::from_waker(waker)).is_ready())
}

#[inline(always)]
fn poll_blocking<F: Future>(future: Pin<&mut F>) -> Option<F::Output> {
    match future.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

impl<P: Protocols> Worker<P> {
    /// Runs an operation to its end, making progress meanwhile. It allocates nothing.
    #[inline]
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.vcis.attend(|| VciSet::FIRST);
        let mut future = pin!(future);
        self.wait_for(|| poll_blocking(future.as_mut()))
    }

    /// As [`Self::block_on`], for a probe, with the gain of [`Self::wait_for_requests`].
    #[inline]
    pub fn block_on_probe<F: Future>(&self, probe: F) -> F::Output {
        let mut probe = pin!(probe);
        self.wait_for_requests(|| poll_blocking(probe.as_mut()))
    }

    /// Starts an operation and leaves it to progress. Its first step runs before this returns,
    /// so collectives and creations are sequenced in the order of the calls.
    ///
    /// Progress polls it when its waker is called, or in every round while it has registered none.
    /// That may be on the progress thread, at any thread level.
    pub fn spawn<F>(&self, future: F) -> Request
    where
        F: Future<Output: Into<Outcome>> + Send + 'static,
    {
        let (request, completer) = Request::pending();
        // An async block would hold the future twice.
        self.spawn_detached(future.map(move |outcome| completer.complete(outcome)));
        request
    }

    /// Completes a request from [`Request::pending`]. Unlike any other call, it may be made from
    /// any thread at any thread level.
    pub fn complete(&self, completer: Completer, outcome: Outcome) {
        completer.complete(outcome);
        self.sleep.wake_from_any_thread();
    }

    pub(crate) fn spawn_detached(&self, future: impl Future<Output = ()> + Send + 'static) {
        // Many end in their first step, so a task gets its waker only at its second poll.
        let mut future: BoxedFuture = Box::pin(future);
        if !poll_once(future.as_mut(), Waker::noop()) {
            self.with(&self.tasks.table, |worker, table| table.add(future, &worker.tasks.ready));
            self.sleep.wake_for_task();
        }
    }

    /// Polls the tasks that are woken or not parked, and returns whether anything happened.
    #[inline(never)]
    pub(super) fn run_tasks(&self) -> bool {
        let Some(mut table) = self.enter_or_stay_awake(&self.tasks.table) else { return false };
        let (ready, mut happened) = (&self.tasks.ready, false);
        let mut polled = std::mem::take(&mut table.polled);
        polled.retain(|&key| table.poll(key, &mut happened));
        table.polled = polled;
        // Tasks that wake each other in turn all run in one round, but one that wakes itself cannot
        // prolong it for ever.
        for _ in (0..=table.tasks.len()).take_while(|_| !ready.keys.is_empty()) {
            happened = true;
            ready.keys.pop().inspect(|&key| table.resume(key, &mut happened));
        }
        if table.polled.is_empty() {
            // Pairs with the store in `TaskWaker::wake`.
            ready.has_work.store(false, SeqCst);
            if !ready.keys.is_empty() {
                ready.has_work.store(true, Relaxed);
                happened = true;
            }
        }
        happened | self.take_step()
    }

    /// Has a cancel of the request of `owner` call `waker`, until this is called with `None`.
    pub(crate) fn wake_on_cancel(&self, owner: &Completer, waker: Option<&Waker>) {
        let mut wakers = lock(&self.tasks.cancel_wakers);
        match waker {
            Some(waker) => wakers.insert(owner.address(), waker.clone()),
            None => wakers.remove(&owner.address()),
        };
    }

    /// Wakes the task that registered with [`Self::wake_on_cancel`] for the slot at `address`.
    pub(crate) fn wake_cancelled(&self, address: usize) {
        let waker = lock(&self.tasks.cancel_wakers).remove(&address);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Makes the next round poll the parked tasks too, so that they report what they wait for.
    pub(crate) fn unpark_tasks(&self) {
        // This thread owns the table already if a task is making progress.
        self.with(&self.tasks.table, |worker, Table { tasks, polled, .. }| {
            for (key, task) in tasks.iter_mut().filter(|(_, task)| task.is_parked) {
                task.is_parked = false;
                polled.push(key);
                worker.tasks.ready.has_work.store(true, Relaxed);
            }
        });
    }

    /// How many tasks there are, and how many of them are not parked.
    pub(crate) fn task_counts(&self) -> (usize, usize) {
        let table = self.acquire(&self.tasks.table);
        (table.tasks.len(), table.polled.len())
    }

    /// Frees the capacity that a burst of tasks has left, if none is left of them.
    pub(super) fn shrink_tasks(&self) {
        if let Some(mut table) = self.tasks.table.enter().filter(|it| it.tasks.is_empty()) {
            *table = Table::default();
        }
    }

    /// Drops every task. Nothing may still use the buffers that they own.
    pub(crate) fn clear_tasks(&self) {
        self.with(&self.tasks.table, |_, table| *table = Table::default());
    }

    /// Records that a future has advanced through shared memory, which counts as progress.
    #[inline(always)]
    pub(crate) fn record_step(&self) {
        self.tasks.stepped().store(true, Relaxed);
    }

    /// Whether a step was noted since the last call.
    #[inline(always)]
    pub(crate) fn take_step(&self) -> bool {
        let stepped = self.tasks.stepped().load(Relaxed);
        if stepped {
            self.tasks.stepped().store(false, Relaxed);
        }
        stepped
    }
}

/// Whether the future will be polled again in any case: in a blocking call, or in a first step.
#[inline(always)]
pub(crate) fn needs_no_wake(waker: &Waker) -> bool {
    waker.will_wake(Waker::noop())
}

/// Has the task of `waker` polled in the next round of progress, without keeping a thread awake.
#[inline(always)]
pub(crate) fn poll_again(waker: &Waker) {
    if !needs_no_wake(waker) {
        POLL_AGAIN.set(true);
    }
}

/// Lets one round of progress pass. The engine may sleep in it, unless something has happened.
pub(crate) fn yield_now() -> impl Future<Output = ()> {
    let mut yielded = false;
    until(move || std::mem::replace(&mut yielded, true).then_some(()))
}

/// Calls `check` in every round of progress until it gives something. Whatever changes its result
/// must be progress, or must call [`Worker::wake`].
pub(crate) fn until<T>(mut check: impl FnMut() -> Option<T>) -> impl Future<Output = T> {
    std::future::poll_fn(move |context| match check() {
        Some(found) => Poll::Ready(found),
        None => {
            poll_again(context.waker());
            Poll::Pending
        }
    })
}

#[cfg(test)]
mod tests;
