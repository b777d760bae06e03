//! How a long wait learns what it waits for, at no cost to those who start operations.
//!
//! It polls once while listening, and whatever is found unfinished says what it is.

use std::{
    cell::RefCell,
    pin::Pin,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use twill_diagnosis::Collective;
use twill_matching::{ContextId, Pattern};

use crate::process::Address;

/// A wait for more things than this is described by the first.
const MOST: usize = 16;

/// Something unfinished.
#[derive(Clone)]
pub(crate) enum Mention {
    Receive(ContextId, Pattern),
    Probe(ContextId, Pattern),
    /// With the address of its request's slot.
    Send(usize),
    Collective(ContextId, Collective),
    Letter(Address),
    /// With its number, and the name of its call.
    Agreement(ContextId, u64, &'static str),
    Finalize,
    FailedScope(String),
}

/// The threads that are listening. It spares the others a look at their thread's storage.
static LISTENERS: AtomicUsize = AtomicUsize::new(0);

thread_local!(static HEARD: RefCell<Option<Vec<Mention>>> = const { RefCell::new(None) });

/// Says what is unfinished, if this thread is listening.
#[inline(always)]
pub(crate) fn mention<M: Into<Option<Mention>>>(what: impl FnOnce() -> M) {
    #[cold]
    #[inline(never)]
    fn record<M: Into<Option<Mention>>>(what: impl FnOnce() -> M) {
        let _ = HEARD.try_with(|heard| {
            if let Some(heard) = heard.borrow_mut().as_mut() {
                // What is not a single transfer stands for many, and always has room.
                let is_transfer =
                    |it: &Mention| matches!(it, Mention::Receive(..) | Mention::Send(..));
                let most = |it: &Mention| if is_transfer(it) { MOST } else { 4 * MOST };
                let len = heard.len();
                heard.extend(what().into().filter(|it| len < most(it)));
            }
        });
    }

    if LISTENERS.load(Relaxed) != 0 {
        record(what);
    }
}

/// `future`, which mentions `what` whenever it is not ready.
#[inline(always)]
pub(crate) fn mentioning<F: Future>(
    mut future: Pin<&mut F>,
    what: impl Fn() -> Mention + Copy,
) -> impl Future<Output = F::Output> {
    std::future::poll_fn(move |context| {
        let poll = future.as_mut().poll(context);
        if poll.is_pending() {
            mention(what);
        }
        poll
    })
}

/// Runs `body`, and gives what it mentions.
pub(super) fn listen<T>(body: impl FnOnce() -> T) -> (T, Vec<Mention>) {
    // A thread that is ending may have lost its storage, and then hears nothing.
    let swap = |list| HEARD.try_with(|heard| heard.replace(list)).ok().flatten();
    let outer = swap(Some(Vec::new()));
    LISTENERS.fetch_add(1, Relaxed);
    let value = body();
    LISTENERS.fetch_sub(1, Relaxed);
    (value, swap(outer).unwrap_or_default())
}
