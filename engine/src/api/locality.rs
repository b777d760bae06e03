//! The hardware under a process and a communicator.

pub use twill_bootstrap::locality::{Cpus, Locality, Resource};

use super::{Communicator, Threading, Universe};
use crate::{Result, raw::Division};

impl<T: Threading> Universe<T> {
    /// The hardware that the calling thread is confined to now.
    #[doc(alias = "MPI_Get_hw_resource_info")]
    pub fn locality(&self) -> Locality {
        self.engine().locality()
    }
}

impl<T: Threading> Communicator<'_, T> {
    /// A communicator for each instance of `resource`, ranked by key and then by rank here. A
    /// member that spans several instances gets none.
    #[doc(alias = "MPI_Comm_split_type")]
    pub fn split_by_resource(&self, resource: Resource, key: i32) -> Result<Option<Self>> {
        let made = self.block_on(self.raw.divide(Some(Division::By(resource)), key))?;
        Ok(made.map(|(comm, _)| Self::new(comm)))
    }

    /// The same for the next level of hardware down, which it names: the largest resource that the
    /// members do not all share. Repeating it walks the hierarchy.
    pub fn split_by_next_level(&self, key: i32) -> Result<Option<(Self, Resource)>> {
        let made = self.block_on(self.raw.divide(Some(Division::Coarsest), key))?;
        Ok(made.and_then(|(comm, resource)| Some((Self::new(comm), resource?))))
    }
}
