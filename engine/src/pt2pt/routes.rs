//! Where arrivals go: the directory of contexts, and what must stay in step with it.

use std::{
    collections::BTreeSet,
    ptr::NonNull,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rustc_hash::FxHashMap;
use twill_matching::{ContextId, ContextState, Directory, Handover, IdAllocation};
use twill_transport::WorldName;

use super::{
    Context, ContextCell, Engine, failure::Failures, handoff::HandedOff, message::Pending,
};
use crate::{
    extensions::OwnedExtensions,
    group::Group,
    worker::{VciPoller, VciSet},
};

pub(crate) type SharedContext = Arc<ContextCell>;

#[derive(Default)]
pub(crate) struct Routes {
    /// On any but the first VCI, `contexts` has only those that have had arrivals there.
    pub(super) vci: u8,
    /// Counts the packets that such a VCI has left to the first.
    pub(super) forwarded: u64,
    pub(crate) contexts: Directory<SharedContext, Pending>,
    pub(crate) failures: Failures,
    pub(super) handed_off: HandedOff,
    /// Each chapter's own state.
    pub(crate) chapters: OwnedExtensions,
    /// Counts the arrivals that were not eager messages for the recent context.
    pub(crate) slow_arrivals: u64,
    /// The indices of the worlds that messages have come from, without the process table's lock.
    pub(super) worlds: FxHashMap<WorldName, u32>,
    /// Contexts that are not active, for which a halt, control messages or a chapter's state is kept.
    inactive: BTreeSet<ContextId>,
    /// Contexts whose disconnect still exchanges control messages, though they may be retired.
    disconnecting: BTreeSet<ContextId>,
    /// The context of the last arrival. It is active in `contexts`, which keeps it alive.
    recent: Option<Recent>,
}

/// Not an `Arc`, whose count would cost an atomic operation at each change of context.
struct Recent(ContextId, NonNull<Handover<Context>>);

// SAFETY: it stands for a shared reference to a cell, which is `Sync`.
unsafe impl Send for Recent {}

impl Routes {
    pub(super) fn new(vci: u8) -> Self {
        Self { vci, ..Self::default() }
    }

    /// Lets `vci` deliver to the context `id` by itself, if that is active and the packet with this
    /// count is still the last that it `forwarded`, so that none is overtaken.
    pub(super) fn list_on(&self, engine: &Engine, vci: u8, id: ContextId, forwarded: u64) {
        let Some(context) = self.contexts.get(id).cloned() else { return };
        context.placement.listed_on.fetch_or(VciSet::of(vci).0, Relaxed);
        engine.with_vci(vci, move |_, VciPoller { routes, .. }| {
            if routes.forwarded == forwarded && routes.contexts.get(id).is_none() {
                routes.contexts.activate(id, context, |_, _| {});
            }
        });
    }

    /// The context `id`, if the last arrival was for it too.
    #[inline(always)]
    pub(super) fn recent(&self, id: ContextId) -> Option<&Handover<Context>> {
        let Recent(_, context) = self.recent.as_ref().filter(|recent| recent.0 == id)?;
        // SAFETY: the terms of `recent`.
        Some(unsafe { context.as_ref() })
    }

    /// The context `id`, if it is active, which then becomes the recent one.
    #[inline]
    pub(super) fn find(&mut self, id: ContextId) -> Option<&Handover<Context>> {
        if self.recent(id).is_none() {
            self.recent = Some(Recent(id, NonNull::from(&***self.contexts.get(id)?)));
        }
        self.recent(id)
    }

    /// Makes the next arrival take the slow path.
    pub(crate) fn forget_recent(&mut self) {
        self.recent = None;
    }

    /// The only way in which an active context leaves the directory.
    fn retire(&mut self, engine: &Engine, id: ContextId) {
        self.recent = None;
        let note_halt = |context: SharedContext| {
            if self.vci != 0 {
                return;
            }
            self.inactive.extend(context.halt().map(|_| id));
            for vci in VciSet(context.placement.listed_on.load(Relaxed)) {
                engine.with_vci(vci, move |engine, it| it.routes.retire(engine, id));
            }
        };
        engine.discard_all(self.contexts.retire(id, note_halt));
        self.forget_retired(engine);
    }

    fn activate(&mut self, engine: &Engine, id: ContextId, context: SharedContext) {
        self.contexts.activate(id, context, |context, (envelope, message)| {
            engine.with(context, move |engine, it| it.replay(engine, envelope, &message));
        });
        if (self.failures.any() || !self.inactive.is_empty())
            && let Some(context) = self.contexts.get(id)
        {
            engine.apply_early_halt(context);
            self.failures.apply_to(engine, context);
        }
    }

    /// Has [`Self::forget_retired`] look at `id`, which is not active or soon will not be.
    pub(crate) fn forget_when_retired(&mut self, id: ContextId) {
        self.inactive.insert(id);
    }

    /// Drops what was kept for contexts that can never be active again.
    #[inline(always)]
    pub(crate) fn forget_retired(&mut self, engine: &Engine) {
        if !self.inactive.is_empty() {
            self.forget_retired_among_inactive(engine);
        }
    }

    #[cold]
    fn forget_retired_among_inactive(&mut self, engine: &Engine) {
        let mut retired = Vec::new();
        self.inactive.retain(|&id| match self.contexts.state(id) {
            ContextState::Active => false,
            ContextState::Retired if !self.disconnecting.contains(&id) => {
                retired.push(id);
                false
            }
            _ => true,
        });
        for id in retired {
            engine.protocols.control.forget(id);
            engine.chapters().for_each(|it| it.forget_context(self, id));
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
        AllocationGuard(self, self.protocols.id_allocations.begin())
    }

    /// Keeps the control messages and the halt of the context `id` while the result lives. It must
    /// come before the communicator is freed.
    pub(crate) fn begin_disconnect(&self, id: ContextId) -> impl Drop + Send {
        self.with_routes(move |_, routes| _ = routes.disconnecting.insert(id));
        scopeguard::guard(self, move |engine| {
            engine.with_routes(move |engine, routes| {
                routes.disconnecting.remove(&id);
                routes.forget_retired(engine);
            });
        })
    }

    /// Makes the context `id`, on which `senders` can send, and replays its pending messages.
    /// `others` are the rest of an intercommunicator's members.
    pub(crate) fn activate(
        &self,
        id: ContextId,
        senders: Group,
        others: Option<Group>,
    ) -> SharedContext {
        let context = Arc::new(ContextCell::new(self, id, senders, others));
        let listed = Arc::clone(&context);
        self.with_routes(move |engine, routes| routes.activate(engine, id, listed));
        context
    }

    /// Ends the context `id`, or skips a child id that this process has no use for.
    pub(crate) fn retire(&self, id: ContextId) {
        self.with_routes(move |engine, routes| routes.retire(engine, id));
    }

    #[inline]
    fn discard_all(&self, messages: Vec<Pending>) {
        for (envelope, message) in &messages {
            self.discard_unreceived(None, *envelope, message);
        }
    }
}
