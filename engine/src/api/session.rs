//! The [`Session`].

use super::{Communicator, Funneled, Intercommunicator, Threading, Universe};
use crate::{
    Result,
    raw::{Comm, Group, PROCESS_SETS},
};

/// A view of the job for a library, which makes its communicators from groups and so needs none
/// of its caller's. There may be any number, and they cost nothing.
pub struct Session<'u, T: Threading = Funneled>(&'u Universe<T>);

impl<T: Threading> Universe<T> {
    /// Starts a session.
    #[doc(alias = "MPI_Session_init")]
    pub fn session(&self) -> Session<'_, T> {
        Session(self)
    }
}

impl<'u, T: Threading> Session<'u, T> {
    /// The names of the process sets.
    #[doc(alias("MPI_Session_get_num_psets", "MPI_Session_get_nth_pset"))]
    pub fn process_sets(&self) -> &'static [&'static str] {
        PROCESS_SETS
    }

    /// The members of the process set called `name`.
    #[doc(alias = "MPI_Group_from_session_pset")]
    pub fn group(&self, name: &str) -> Result<Group> {
        self.0.engine().process_set(name)
    }

    /// A communicator over `group`, whose members all make this call. Calls for the same group
    /// that overlap in time must differ in `tag`. A process outside the group gets none.
    #[doc(alias = "MPI_Comm_create_from_group")]
    pub fn communicator(&self, group: &Group, tag: &str) -> Result<Option<Communicator<'u, T>>> {
        let engine = self.0.engine();
        Ok(engine.block_on(Comm::from_group(engine, group, tag))?.map(Communicator::new))
    }

    /// An intercommunicator between two groups, each with its leader's rank, unless one is empty.
    #[doc(alias = "MPI_Intercomm_create_from_groups")]
    pub fn intercommunicator(
        &self,
        local: (&Group, u32),
        remote: (&Group, u32),
        tag: &str,
    ) -> Result<Option<Intercommunicator<'u, T>>> {
        let engine = self.0.engine();
        let made = engine.block_on(Comm::from_groups(engine, local, remote, tag))?;
        Ok(made.map(Intercommunicator::new))
    }
}
