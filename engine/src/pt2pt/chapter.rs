//! How a chapter of MPI plugs into the engine.

use std::any::{Any, TypeId};

use serde::{Deserialize, Serialize};
use twill_matching::{ContextId, Envelope};
use twill_transport::Header;

use super::{Context, Engine, Inventory, Pt2pt, Routes, Unexpected};
use crate::{
    group::{Address, Group},
    worker::Hooks,
};

/// A part of the engine that has state and messages of its own.
///
/// State that any thread may use is the value itself, which [`Engine::chapter`] finds. State that must
/// stay in step with arrivals goes in [`Routes::chapters`]. Handlers run inside progress, so they must
/// not block.
#[expect(unused_variables)]
pub(crate) trait Chapter: Hooks<Pt2pt> + Any + Send + Sync {
    /// Handles one packet whose header came from [`Engine::active_header`].
    fn active_message(
        &self,
        engine: &Engine,
        routes: &mut Routes,
        from: Address,
        header: &Header,
        payload: &[u8],
    ) {
        engine.reject(from, format_args!("an active message that has no handler"));
    }

    /// Handles a message from [`Engine::send_to_handler`], which [`decode`](super::decode) reads.
    fn control_message(&self, engine: &Engine, from: Address, body: &[u8]) {
        engine.reject(from, format_args!("a control message that has no handler"));
    }

    /// More processes are [gone](super::Gone).
    fn peers_gone(&self, engine: &Engine, routes: &mut Routes) {}

    /// Whether it waits for `peer` of another world, though no communicator may have that.
    fn needs_peer(&self, routes: &mut Routes, peer: Address) -> bool {
        false
    }

    /// Whether it still has to exchange messages about the context `id`, or with `None`, about any.
    /// Disconnecting and finalizing wait for that.
    fn is_unfinished(&self, routes: &mut Routes, id: Option<ContextId>) -> bool {
        false
    }

    /// All `members` have left a communicator together.
    fn disconnected(&self, routes: &mut Routes, members: &Group) {}

    /// A context from [`Routes::forget_when_retired`] can never be active again.
    fn forget_context(&self, routes: &mut Routes, id: ContextId) {}

    /// Nothing refers to the world with this index any more.
    fn forget_world(&self, routes: &mut Routes, world: u32) {}

    /// A message will never be received. Its context is given if that still exists.
    fn message_dropped(
        &self,
        engine: &Engine,
        context: Option<&Context>,
        envelope: Envelope,
        message: &Unexpected,
    ) {
    }

    /// Whether a process outside the job may yet connect, so that no deadlock can be proved.
    fn is_listening(&self) -> bool {
        false
    }

    /// Whether a thread of its own is at work, and may yet end a wait.
    fn is_busy(&self) -> bool {
        false
    }

    /// Adds what it holds to `inventory`.
    fn count(&self, routes: &mut Routes, inventory: &mut Inventory) {}

    /// The engine is closing its transports.
    fn close(&self) {}
}

/// A chapter's place in the table. Every process lists the same chapters in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ChapterId(pub(super) u8);

/// The table of handlers.
pub(super) struct Chapters(Vec<(TypeId, Box<dyn Chapter>)>);

impl Chapters {
    pub(super) fn new(chapters: Vec<Box<dyn Chapter>>) -> Self {
        Self(chapters.into_iter().map(|it| ((&*it as &dyn Any).type_id(), it)).collect())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &dyn Chapter> {
        self.0.iter().map(|(_, chapter)| &**chapter)
    }

    /// `None` for an id that came in a damaged message.
    pub(super) fn get(&self, ChapterId(id): ChapterId) -> Option<&dyn Chapter> {
        self.0.get(usize::from(id)).map(|(_, chapter)| &**chapter)
    }

    #[inline]
    pub(super) fn id<C: Chapter>(&self) -> ChapterId {
        let found = self.0.iter().position(|(id, _)| *id == TypeId::of::<C>());
        ChapterId(found.expect("every chapter is registered") as u8)
    }
}

impl Engine {
    #[inline]
    pub(crate) fn chapter<C: Chapter>(&self) -> &C {
        let chapters = &self.protocols.chapters;
        let found = chapters.get(chapters.id::<C>()).map(|it| it as &dyn Any);
        found.and_then(|it| it.downcast_ref()).expect("it was found by its type")
    }

    pub(crate) fn chapters(&self) -> impl Iterator<Item = &dyn Chapter> {
        self.protocols.chapters.iter()
    }

    /// Waits until no chapter [is unfinished](Chapter::is_unfinished) with `id`.
    pub(crate) async fn await_chapters(&self, id: Option<ContextId>) {
        self.query_routes_until(move |engine, routes| {
            (!engine.chapters().any(|it| it.is_unfinished(routes, id))).then_some(())
        })
        .await;
    }
}
