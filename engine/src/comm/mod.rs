//! Communicators, and the operations on them.

mod buffered;
mod collective;
mod create;
mod hardware;
mod inter;
mod leader_exchange;
mod mapping;
mod metadata;
mod partitioned;
mod persistent;
mod point_to_point;
mod probe;
mod shards;

use std::{
    any::Any,
    ops::Deref,
    sync::{Arc, OnceLock, atomic::AtomicU64},
};

pub use buffered::SendBuffer;
pub use hardware::Division;
pub use inter::Bridge;
pub(crate) use leader_exchange::LeaderExchange;
pub(crate) use mapping::Private;
pub use metadata::Metadata;
use once_cell::race::OnceBox;
pub use partitioned::{MAX_PARTITIONS, Partitioned};
pub use persistent::Persistent;
pub use point_to_point::{ANY_SOURCE, ANY_TAG, MAX_TAG, Mode, NO_PROCESS};
pub use probe::Message;
use twill_matching::ContextId;

use crate::{
    Result,
    collective::Team,
    extensions::Extensions,
    group::Group,
    pt2pt::{Context, Engine, Halt, SharedContext},
};

/// A communicator. Cloning shares it, and dropping the last clone frees it, which lets its
/// operations in flight run to their end.
#[derive(Clone)]
pub struct Comm(Arc<Shared>);

struct Shared {
    team: Team,
    /// For an intercommunicator, the intracommunicator over `group`.
    local: Option<Comm>,
    /// The creations so far, by [`Order`](crate::collective::Order). Members call them in the same
    /// order, so these agree without a message.
    children: [AtomicU64; 2],
    extensions: Extensions,
    shards: OnceBox<shards::Shards>,
    metadata: OnceLock<Arc<Metadata>>,
    topology: OnceBox<Arc<dyn Any + Send + Sync>>,
}

impl Comm {
    /// The communicator of the processes that were launched together. An engine gives it once.
    pub fn world(engine: &Arc<Engine>) -> Result<Self> {
        Ok(Self::intra(engine, engine.take_world_context()?, engine.world_group()))
    }

    /// A new communicator of this process alone.
    pub fn alone(engine: &Arc<Engine>) -> Self {
        // Its first message may reach the poller before its activation does.
        let _allocation = engine.begin_id_allocation();
        Self::intra(engine, engine.allocate_context_id(), engine.self_group())
    }

    /// Activates the context `id` as an intracommunicator over `group`, which has this process.
    pub(crate) fn intra(engine: &Arc<Engine>, id: ContextId, group: Group) -> Self {
        Self::activate(engine, id, group.clone(), group, None, None)
    }

    fn activate(
        engine: &Arc<Engine>,
        id: ContextId,
        group: Group,
        targets: Group,
        local: Option<Self>,
        others: Option<Group>,
    ) -> Self {
        if targets.has_other_worlds() {
            engine.protocols.world_use.register(id, &targets);
            if engine.is_fault_tolerant() {
                engine.connect_to_other_jobs(&targets);
            }
        }
        let context = engine.activate(id, targets.clone(), others);
        let local_team = local.as_ref().map(|local| Arc::clone(&local.0) as _);
        let shared = Arc::new(Shared {
            team: Team::new(engine, (id, context), (group, targets), local_team),
            local,
            children: Default::default(),
            extensions: Extensions::default(),
            shards: OnceBox::new(),
            metadata: OnceLock::new(),
            topology: OnceBox::new(),
        });
        let owner = Arc::downgrade(&shared);
        engine.with(&shared.context, move |_, context| context.owner = Some(owner));
        Self(shared)
    }

    /// The communicator of `context`, unless it has been freed.
    pub(crate) fn of(context: &Context) -> Option<Self> {
        context.owner.as_ref()?.upgrade()?.downcast().ok().map(Self)
    }

    /// How many collectives this process has begun on it.
    pub(crate) fn collectives_begun(&self) -> u32 {
        self.0.collectives_begun()
    }

    /// Frees it, and waits for the receives that are still posted on it.
    pub(crate) async fn free_and_drain(self) {
        let (engine, context) = (Arc::clone(self.engine()), Arc::clone(&self.0.context));
        drop(self);
        for context in context.with_shards() {
            engine.query_until(context, |_, it| (it.queues.posted_len() == 0).then_some(())).await;
        }
    }

    /// The engine that it belongs to.
    #[inline(always)]
    pub fn engine(&self) -> &Arc<Engine> {
        &self.0.engine
    }

    /// Its context id, which no other communicator of this process ever has.
    #[inline(always)]
    pub fn id(&self) -> ContextId {
        self.0.id
    }

    /// This process's rank.
    #[inline(always)]
    pub fn rank(&self) -> u32 {
        self.0.rank
    }

    /// The size of the local group.
    #[inline(always)]
    pub fn size(&self) -> u32 {
        self.0.group.size()
    }

    /// The local group.
    #[inline]
    pub fn group(&self) -> &Group {
        &self.0.group
    }

    /// The remote group of an intercommunicator.
    #[inline]
    pub fn remote_group(&self) -> Option<&Group> {
        self.0.local.as_ref().map(|_| &self.0.targets)
    }

    /// The processes that the ranks in sends and receives name.
    #[inline(always)]
    pub fn targets(&self) -> &Group {
        &self.0.targets
    }

    /// The intracommunicator over an intercommunicator's local group.
    #[inline]
    pub fn local(&self) -> Option<&Self> {
        self.0.local.as_ref()
    }

    /// Whether this process has received a revoke. It makes no progress.
    pub fn is_revoked(&self) -> bool {
        self.check_unrevoked().is_err()
    }

    pub(crate) fn check_unrevoked(&self) -> Result<()> {
        match self.0.context.halt() {
            Some(Halt::Everything(error)) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    pub(crate) fn context(&self) -> &SharedContext {
        &self.0.context
    }

    /// The state that chapters keep for it.
    pub(crate) fn extensions(&self) -> &Extensions {
        &self.0.extensions
    }

    /// Its topology, which is set before anybody else has the communicator.
    pub(crate) fn topology_slot(&self) -> &OnceBox<Arc<dyn Any + Send + Sync>> {
        &self.0.topology
    }
}

impl Deref for Shared {
    type Target = Team;

    #[inline(always)]
    fn deref(&self) -> &Team {
        &self.team
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.targets.has_other_worlds() {
            self.engine.protocols.world_use.unregister(self.id);
        }
        self.engine.with(&self.context, |engine, context| context.close(engine));
    }
}
