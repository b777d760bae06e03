//! The [`Intercommunicator`].

use std::ops::Deref;

use super::{Communicator, Funneled, Threading};
use crate::{
    Result,
    raw::{Bridge, Comm, Group},
};

/// Two groups with no process in common, and a private space of messages between them.
///
/// It has the methods of a [`Communicator`]. Its rank, size and layout are those of the local
/// group, while the ranks in sends and receives name the remote group's members.
pub struct Intercommunicator<'u, T: Threading = Funneled>(Communicator<'u, T>);

impl<T: Threading> Clone for Intercommunicator<'_, T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<'u, T: Threading> Deref for Intercommunicator<'u, T> {
    type Target = Communicator<'u, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<'u, T: Threading> Intercommunicator<'u, T> {
    pub(super) fn new(raw: Comm) -> Self {
        Self(Communicator::new(raw))
    }

    /// The members of the other side.
    #[doc(alias = "MPI_Comm_remote_group")]
    pub fn remote_group(&self) -> &Group {
        self.raw.targets()
    }

    /// The number of processes on the other side.
    #[doc(alias = "MPI_Comm_remote_size")]
    pub fn remote_size(&self) -> u32 {
        self.remote_group().size()
    }

    /// An intercommunicator between the same groups, whose messages never mix with this one's.
    pub fn dup(&self) -> Result<Self> {
        self.0.dup().map(Self)
    }

    /// An intercommunicator for each colour that both sides have.
    pub fn split(&self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        Ok(self.0.split(colour, key)?.map(Self))
    }

    /// An intercommunicator between the parts of their local groups that the two sides give.
    pub fn create(&self, group: &Group) -> Result<Option<Self>> {
        Ok(self.0.create(group)?.map(Self))
    }

    /// The communicator of both groups. The side that passes `high` comes second.
    #[doc(alias = "MPI_Intercomm_merge")]
    pub fn merge(&self, high: bool) -> Result<Communicator<'u, T>> {
        self.block_on(self.raw.merge(high)).map(Communicator::new)
    }

    /// As [`Communicator::disconnect`].
    pub fn disconnect(self) -> Result<()> {
        self.0.disconnect()
    }
}

impl<'u, T: Threading> Communicator<'u, T> {
    /// An intercommunicator to another group that makes the same call.
    ///
    /// The member with rank `leader` reaches the other group's leader as `remote_leader` on
    /// `bridge`. Creations that the two lead at the same time must differ in `tag`.
    #[doc(alias = "MPI_Intercomm_create")]
    pub fn create_inter(
        &self,
        leader: u32,
        bridge: Option<&Self>,
        remote_leader: u32,
        tag: i32,
    ) -> Result<Intercommunicator<'u, T>> {
        let bridge = bridge.map(|bridge| Bridge { comm: &bridge.raw, remote_leader, tag });
        self.block_on(self.raw.create_inter(leader, bridge)).map(Intercommunicator::new)
    }
}
