//! Running a bounded number of futures at once.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
};

use futures_util::Stream;

/// Starts `work` on each of `items` in order, as soon as one of `lanes` is free, and gives it that lane's
/// number. Every poll reaches every future, as those of the engine's requests need.
pub(super) async fn pipeline<T, F: Future<Output = ()>>(
    lanes: usize,
    items: impl Stream<Item = T>,
    mut work: impl FnMut(usize, T) -> F,
) {
    let (mut items, mut has_ended) = (pin!(items), false);
    let mut running: Vec<Option<Pin<Box<F>>>> = (0..lanes).map(|_| None).collect();
    poll_fn(|context| {
        loop {
            let (mut has_freed, mut is_starved) = (false, false);
            for (lane, future) in running.iter_mut().enumerate() {
                if future.is_none() && !has_ended && !is_starved {
                    match items.as_mut().poll_next(context) {
                        Poll::Ready(Some(item)) => *future = Some(Box::pin(work(lane, item))),
                        Poll::Ready(None) => has_ended = true,
                        Poll::Pending => is_starved = true,
                    }
                }
                if future.as_mut().is_some_and(|it| it.as_mut().poll(context).is_ready()) {
                    (*future, has_freed) = (None, true);
                }
            }
            if !has_freed {
                let is_done = has_ended && running.iter().all(Option::is_none);
                return if is_done { Poll::Ready(()) } else { Poll::Pending };
            }
        }
    })
    .await
}
