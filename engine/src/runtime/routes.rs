//! Where arrivals go: the directory of contexts, and what must stay in step with it.

use std::{ptr::NonNull, sync::Arc};

use rustc_hash::FxHashMap;
use twill_matching::{ContextId, Directory, Handover, IdAllocation};
use twill_transport::WorldName;

use super::{Engine, diagnosis::Arrivals};
use crate::{
    Error,
    fault::Faults,
    process::{Address, Group},
    protocol::{Context, ContextCell, Early},
    window::Servers,
};

pub(crate) type SharedContext = Arc<ContextCell>;

#[derive(Default)]
pub(crate) struct Routes {
    pub(crate) contexts: Directory<SharedContext, Early>,
    /// The indices of the worlds that messages have come from, without the process table's lock.
    pub(crate) worlds: FxHashMap<WorldName, u32>,
    pub(crate) windows: Servers,
    pub(crate) faults: Faults,
    pub(crate) arrivals: Arrivals,
    /// The context of the last arrival. It is active in `contexts`, which keeps it alive.
    recent: Option<Recent>,
}

/// Not an `Arc`, whose count would cost an atomic operation at each change of context.
struct Recent(ContextId, NonNull<Handover<Context>>);

// SAFETY: it stands for a shared reference to a cell, which is `Sync`.
unsafe impl Send for Recent {}

/// The [`Sink`](twill_transport::Sink) that transports deliver to.
pub(crate) struct Router<'a> {
    pub(crate) engine: &'a Engine,
    pub(crate) routes: &'a mut Routes,
}

impl Routes {
    /// The context `id`, if the last arrival was for it too.
    #[inline(always)]
    pub(crate) fn recent(&self, id: ContextId) -> Option<&Handover<Context>> {
        let Recent(_, context) = self.recent.as_ref().filter(|recent| recent.0 == id)?;
        // SAFETY: the terms of `recent`.
        Some(unsafe { context.as_ref() })
    }

    /// The context `id`, if it is active, which then becomes the recent one.
    #[inline]
    pub(crate) fn find(&mut self, id: ContextId) -> Option<&Handover<Context>> {
        if self.recent(id).is_none() {
            self.recent = Some(Recent(id, NonNull::from(&***self.contexts.get(id)?)));
        }
        self.recent(id)
    }

    /// Makes the next arrival take the long path.
    pub(crate) fn forget_recent(&mut self) {
        self.recent = None;
    }

    /// The only way in which an active context leaves the directory.
    fn retire(&mut self, engine: &Engine, id: ContextId) {
        self.recent = None;
        let note_halt = |context: SharedContext| {
            if context.halt().is_some() {
                self.faults.forget_when_retired(id);
            }
        };
        engine.discard_all(self.contexts.retire(id, note_halt));
        self.forget_retired(engine);
    }

    fn activate(&mut self, engine: &Engine, id: ContextId, context: SharedContext) {
        self.contexts.activate(id, context, |context, (envelope, message)| {
            engine.with(context, move |engine, it| it.replay(engine, envelope, &message));
        });
        if self.faults.has_news()
            && let Some(context) = self.contexts.get(id)
        {
            self.faults.brief(engine, id, context);
        }
    }
}

/// A creation that learns its root from others. While it lives, an unknown id may be that root.
pub(crate) struct AllocationGuard<'a>(&'a Engine, IdAllocation);

impl Drop for AllocationGuard<'_> {
    fn drop(&mut self) {
        let Self(engine, allocation) = *self;
        engine.with_routes(move |engine, routes| {
            engine.discard_all(routes.contexts.end_allocation(allocation));
            routes.forget_retired(engine);
        });
    }
}

impl Engine {
    /// Must come before this process's first message of the creation, and the result must live
    /// until its context has been activated.
    pub(crate) fn begin_id_allocation(&self) -> AllocationGuard<'_> {
        AllocationGuard(self, self.id_allocations.begin())
    }

    #[inline]
    pub(crate) fn with_routes(&self, operation: impl FnOnce(&Self, &mut Routes) + Send + 'static) {
        self.with(&self.poller, |engine, poller| operation(engine, &mut poller.routes));
    }

    /// As [`Self::query`], on the routes.
    pub(crate) async fn query_routes<R: Send + 'static>(
        &self,
        operation: impl FnOnce(&Self, &mut Routes) -> R + Send + 'static,
    ) -> R {
        self.query(&self.poller, |engine, poller| operation(engine, &mut poller.routes)).await
    }

    /// As [`Self::watch`], on the routes.
    pub(crate) async fn watch_routes<R: Send + 'static>(
        &self,
        operation: impl Fn(&Self, &mut Routes) -> Option<R> + Clone + Send + Sync + 'static,
    ) -> R {
        self.watch(&self.poller, move |engine, poller| operation(engine, &mut poller.routes)).await
    }

    /// Makes the context `id`, on which `senders` can send, and replays its pending messages.
    /// `others` are the rest of an intercommunicator's members.
    pub(crate) fn activate(
        &self,
        id: ContextId,
        senders: Group,
        others: Option<Group>,
    ) -> SharedContext {
        let context = Arc::new(ContextCell::new(id, senders, others));
        let listed = Arc::clone(&context);
        self.with_routes(move |engine, routes| routes.activate(engine, id, listed));
        context
    }

    /// Ends the context `id`, or passes over a child id that this process has no use for.
    pub(crate) fn retire(&self, id: ContextId) {
        self.with_routes(move |engine, routes| routes.retire(engine, id));
    }

    #[inline]
    pub(crate) fn discard_all(&self, messages: Vec<Early>) {
        messages.iter().for_each(|message| self.discard_early(message));
    }

    #[cold]
    pub(crate) fn discard_early(&self, (envelope, message): &Early) {
        self.note_unreceived(None, *envelope, message);
        self.discard(message);
    }

    pub(crate) fn lose(&self, peer: Address, error: Error) {
        self.with_routes(move |engine, routes| routes.lose(engine, peer, error));
    }
}
