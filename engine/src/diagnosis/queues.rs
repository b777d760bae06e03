//! The lengths of the matching queues, for a tool. They are read when it asks, so messages pay nothing.
//!
//! A tool may read from a callback or a signal handler, whose thread may own the very cell that it
//! needs. So a reading gives `None` once it has waited for a cell for `patience`.

use std::{sync::Arc, time::Duration};

use twill_matching::{ContextId, Handover, Owner};

use crate::{
    comm::Comm,
    pt2pt::{Context, Engine, SharedContext},
};

/// One of a context's two queues. Collectives use them too.
#[derive(Clone, Copy, Debug)]
pub enum MatchQueue {
    /// Receives that wait for a message.
    Posted,
    /// Messages that wait for a receive.
    Unexpected,
}

impl Engine {
    /// The entries of `queue`, summed over the communicators.
    #[doc(hidden)]
    pub fn queue_length(&self, queue: MatchQueue, patience: Duration) -> Option<usize> {
        self.sum_over_contexts(patience, |Context { queues, .. }| match queue {
            MatchQueue::Posted => queues.posted_len(),
            MatchQueue::Unexpected => queues.unexpected_len(),
        })
    }

    /// The data that is kept for unexpected messages.
    #[doc(hidden)]
    pub fn unexpected_bytes(&self, patience: Duration) -> Option<usize> {
        self.sum_over_contexts(patience, |context| {
            context.queues.unexpected().map(|(_, message)| message.data_len()).sum()
        })
    }

    fn sum_over_contexts(
        &self,
        patience: Duration,
        measure: impl Fn(&Context) -> usize,
    ) -> Option<usize> {
        let poller = self.acquire_within(patience, &self.poller)?;
        let active = poller.routes.contexts.active().filter(|it| it.id() != ContextId::CONTROL);
        active.map(|cell| Some(measure(&*self.acquire_within(patience, cell)?))).sum()
    }

    fn acquire_within<'a, T>(
        &self,
        patience: Duration,
        cell: &'a Handover<T>,
    ) -> Option<Owner<'a, T>> {
        let mut deadline = None;
        loop {
            let owner = cell.enter();
            if owner.is_some() || *deadline.get_or_insert(self.now() + patience) <= self.now() {
                return owner;
            }
            std::thread::yield_now();
        }
    }
}

/// The queues of one communicator. They outlast it, and do not keep it from being freed.
pub struct MatchQueues {
    engine: Arc<Engine>,
    context: SharedContext,
}

impl MatchQueues {
    /// Those of `comm`.
    pub fn of(comm: &Comm) -> Self {
        Self { engine: Arc::clone(comm.engine()), context: Arc::clone(comm.context()) }
    }

    /// Sets `lengths` to the entries of `queue` for each source. A wildcard has no source.
    pub fn by_source(
        &self,
        queue: MatchQueue,
        patience: Duration,
        lengths: &mut [u64],
    ) -> Option<()> {
        lengths.fill(0);
        let mut count = |source: u32| {
            if let Some(length) = lengths.get_mut(source as usize) {
                *length += 1;
            }
        };
        for cell in self.context.with_shards() {
            let queues = &self.engine.acquire_within(patience, cell)?.queues;
            match queue {
                MatchQueue::Posted => queues.posted().for_each(|it| count(it.0.source)),
                MatchQueue::Unexpected => queues.unexpected().for_each(|it| count(it.0.source)),
            }
        }
        Some(())
    }
}
