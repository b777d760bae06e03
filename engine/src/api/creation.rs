//! Making communicators from communicators and groups.

use std::{
    marker::PhantomData,
    sync::{Arc, OnceLock},
};

use super::{Communicator, Funneled, Threading, Universe};
use crate::{
    Result,
    raw::{Comm, Engine, Group, Likeness, Request},
};

/// A duplicate that is being made. Any number may be under way.
#[must_use]
pub struct Duplication<'u, T: Threading = Funneled> {
    engine: Arc<Engine>,
    request: Request,
    made: Arc<OnceLock<Comm>>,
    universe: PhantomData<&'u Universe<T>>,
}

impl<'u, T: Threading> Duplication<'u, T> {
    /// Makes progress, and returns whether [`Self::wait`] would return at once.
    pub fn test(&self) -> bool {
        self.engine.progress();
        self.request.is_complete()
    }

    /// Waits for the duplicate.
    pub fn wait(self) -> Result<Communicator<'u, T>> {
        self.engine.wait(&self.request).to_result()?;
        Ok(Communicator::new(self.made.get().expect("it has succeeded").clone()))
    }
}

impl<'u, T: Threading> Communicator<'u, T> {
    /// The members.
    #[doc(alias = "MPI_Comm_group")]
    pub fn group(&self) -> &Group {
        self.raw.group()
    }

    /// How alike two communicators are.
    #[doc(alias = "MPI_Comm_compare")]
    pub fn compare(&self, other: &Self) -> Likeness {
        self.raw.compare(&other.raw)
    }

    /// Starts what [`Self::dup`] does. The attributes are copied now.
    #[doc(alias = "MPI_Comm_idup")]
    pub fn idup(&self) -> Duplication<'u, T> {
        let (parent, metadata) = (self.raw.clone(), self.metadata_for_duplicate());
        let (engine, made) = (Arc::clone(self.raw.engine()), Arc::new(OnceLock::new()));
        let slot = Arc::clone(&made);
        let request = engine.spawn(async move {
            let duplicate = parent.idup().await?.with_metadata(metadata);
            slot.get_or_init(|| duplicate);
            Result::Ok(())
        });
        Duplication { engine, request, made, universe: PhantomData }
    }

    /// A communicator for each node, ranked by key and then by rank here.
    #[doc(alias = "MPI_Comm_split_type")]
    pub fn split_by_node(&self, key: i32) -> Result<Option<Self>> {
        self.make(self.raw.split_by_node(Some(key)))
    }

    /// A communicator over `group` for its members. Every member of this one calls it, and they
    /// may give different groups that have no process in common. It sends nothing.
    #[doc(alias = "MPI_Comm_create")]
    pub fn create(&self, group: &Group) -> Result<Option<Self>> {
        self.make(self.raw.create(group))
    }

    /// As [`Self::create`], but only the members of `group` call it. Calls for the same group that
    /// overlap in time must differ in `tag`.
    #[doc(alias = "MPI_Comm_create_group")]
    pub fn create_group(&self, group: &Group, tag: i32) -> Result<Option<Self>> {
        self.make(self.raw.create_group(group, tag))
    }

    pub(super) fn make(
        &self,
        creation: impl Future<Output = Result<Option<Comm>>>,
    ) -> Result<Option<Self>> {
        Ok(self.block_on(creation)?.map(Self::new))
    }
}
