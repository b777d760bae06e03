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
    /// A request that is no send or receive.
    Other,
}

impl Mention {
    /// The length of a brief list up to which this is still added. What is not a single request
    /// stands for many, and has more room.
    fn room(&self) -> usize {
        match self {
            Self::Other => 0,
            Self::Receive(..) | Self::Send(..) => MOST,
            _ => 4 * MOST,
        }
    }
}

/// How much a listener keeps.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Recall {
    /// Enough for a report.
    Brief,
    /// Everything, for deciding whether a wait can end.
    Whole,
}

type Heard = (Vec<Mention>, Recall);

/// The threads that are listening. It spares the others a look at their thread's storage.
static LISTENERS: AtomicUsize = AtomicUsize::new(0);

thread_local!(static HEARD: RefCell<Option<Heard>> = const { RefCell::new(None) });

/// Says what is unfinished, if this thread is listening.
#[inline(always)]
pub(crate) fn mention<M: Into<Option<Mention>>>(what: impl FnOnce() -> M) {
    #[cold]
    #[inline(never)]
    fn record<M: Into<Option<Mention>>>(what: impl FnOnce() -> M) {
        let _ = HEARD.try_with(|heard| {
            if let Some((heard, recall)) = heard.borrow_mut().as_mut() {
                let mention = what().into().unwrap_or(Mention::Other);
                if *recall == Recall::Whole || heard.len() < mention.room() {
                    heard.push(mention);
                }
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
pub(super) fn listen<T>(recall: Recall, body: impl FnOnce() -> T) -> (T, Vec<Mention>) {
    // A thread that is ending may have lost its storage, and then hears nothing.
    let swap = |list| HEARD.try_with(|heard| heard.replace(list)).ok().flatten();
    let outer = swap(Some((Vec::new(), recall)));
    LISTENERS.fetch_add(1, Relaxed);
    let value = body();
    LISTENERS.fetch_sub(1, Relaxed);
    (value, swap(outer).map(|(heard, _)| heard).unwrap_or_default())
}
