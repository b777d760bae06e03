//! Gets a value back from an operation that may have been handed over.

use std::{sync::Arc, task::Poll};

use crossbeam_queue::ArrayQueue;
use twill_matching::Handover;

use super::Engine;

pub(crate) struct Replier<T>(Arc<ArrayQueue<T>>);

impl<T> Replier<T> {
    pub(crate) fn send(&self, value: T) {
        assert!(self.0.push(value).is_ok(), "a question has one answer");
    }
}

pub(crate) fn channel<T: Send>() -> (Replier<T>, impl Future<Output = T> + Send) {
    let slot = Arc::new(ArrayQueue::new(1));
    let replier = Replier(Arc::clone(&slot));
    (replier, std::future::poll_fn(move |_| slot.pop().map_or(Poll::Pending, Poll::Ready)))
}

impl Engine {
    /// As [`Self::with`], for an operation that has a result.
    pub(crate) async fn query<T: Send, R: Send + 'static>(
        &self,
        cell: &Handover<T>,
        operation: impl FnOnce(&Self, &mut T) -> R + Send + 'static,
    ) -> R {
        if let Some(mut owner) = cell.enter(self.sharing()) {
            return operation(self, &mut owner);
        }
        let (replier, result) = channel();
        self.with(cell, move |engine, value| replier.send(operation(engine, value)));
        result.await
    }

    /// Repeats a query until it gives something, once for each round of progress.
    pub(crate) async fn watch<T: Send, R: Send + 'static>(
        &self,
        cell: &Handover<T>,
        operation: impl Fn(&Self, &mut T) -> Option<R> + Clone + Send + Sync + 'static,
    ) -> R {
        loop {
            let fresh = cell.enter(self.sharing()).map(|mut owner| operation(self, &mut owner));
            match fresh {
                Some(Some(found)) => return found,
                Some(None) => super::yield_now().await,
                // An answer from another thread may be stale, so no sleep may follow a "none".
                None => match self.query(cell, operation.clone()).await {
                    Some(found) => return found,
                    None => continue,
                },
            }
        }
    }
}
