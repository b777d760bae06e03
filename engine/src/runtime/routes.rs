//! Where arrivals go: the directory of contexts, and what must stay in step with it.

use std::{ptr::NonNull, sync::Arc};

use rustc_hash::FxHashMap;
use twill_matching::{ContextId, Directory, Handover};
use twill_transport::WorldName;

use super::Engine;
use crate::{
    Error,
    process::{Address, Group},
    protocol::{Context, Early},
    window::Servers,
};

pub(crate) type SharedContext = Arc<Handover<Context>>;

#[derive(Default)]
pub(crate) struct Routes {
    pub(crate) contexts: Directory<SharedContext, Early>,
    /// The indices of the worlds that messages have come from, without the process table's lock.
    pub(crate) worlds: FxHashMap<WorldName, u32>,
    pub(crate) windows: Servers,
    failed: Vec<(Address, Error)>,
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
            self.recent = Some(Recent(id, NonNull::from(&**self.contexts.get(id)?)));
        }
        self.recent(id)
    }

    /// The only way in which an active context leaves the directory.
    fn retire(&mut self, id: ContextId) -> Vec<Early> {
        self.recent = None;
        self.contexts.retire(id)
    }

    /// Fails everything that waits for `peer`, now and later.
    pub(crate) fn lose(&mut self, engine: &Engine, peer: Address, error: Error) {
        if self.failed.iter().any(|(known, _)| *known == peer) {
            return;
        }
        self.failed.push((peer, error.clone()));
        engine.with(&engine.poller, |_, poller| poller.bootstrap.report_loss());
        engine.mailbox.lose(peer, &error);
        self.contexts.active().for_each(|context| tell(engine, context, peer, &error));
        engine.with_channel(peer, move |_, channel| channel.fail(&error));
        engine.rouse();
    }

    /// Undoes [`Self::lose`] for a process that no context has.
    pub(super) fn pardon(&mut self, peer: Address) {
        self.failed.retain(|(known, _)| *known != peer);
    }

    fn activate(&mut self, engine: &Engine, id: ContextId, context: SharedContext) {
        self.contexts.activate(id, context, |context, (envelope, message)| {
            engine.with(context, move |engine, it| it.replay(engine, envelope, &message));
        });
        if !self.failed.is_empty()
            && let Some(context) = self.contexts.get(id)
        {
            self.failed.iter().for_each(|(peer, error)| tell(engine, context, *peer, error));
        }
    }
}

fn tell(engine: &Engine, context: &SharedContext, peer: Address, error: &Error) {
    let error = error.clone();
    engine.with(context, move |engine, context| context.lose(engine, peer, &error));
}

impl Engine {
    #[inline]
    pub(crate) fn with_routes(&self, operation: impl FnOnce(&Self, &mut Routes) + Send + 'static) {
        self.with(&self.poller, |engine, poller| operation(engine, &mut poller.routes));
    }

    /// Makes the context `id`, on which `senders` can send, and replays its pending messages.
    pub(crate) fn activate(&self, id: ContextId, senders: Group) -> SharedContext {
        let context = Arc::new(Handover::new(Context::new(id, senders)));
        let listed = Arc::clone(&context);
        self.with_routes(move |engine, routes| routes.activate(engine, id, listed));
        context
    }

    /// Ends the context `id`, or passes over a child id that this process has no use for.
    pub(crate) fn retire(&self, id: ContextId) {
        self.with_routes(move |engine, routes| engine.discard_all(routes.retire(id)));
    }

    pub(crate) fn discard_all(&self, messages: Vec<Early>) {
        messages.iter().for_each(|(_, message)| self.discard(message));
    }

    pub(crate) fn lose(&self, peer: Address, error: Error) {
        self.with_routes(move |engine, routes| routes.lose(engine, peer, error));
    }
}
