//! Which processes share a node, and a domain in it.

use twill_bootstrap::locality::Locality;

use super::{EndpointAddress, Protocols, Worker, lock};
use crate::{
    Result,
    group::{Address, Group},
};

impl<P: Protocols> Worker<P> {
    /// The node of the member of a communicator's `group` at `address`. Members get equal numbers
    /// for the same processes.
    ///
    /// Within one world the launcher's node numbers are used. They mean nothing to another world,
    /// so in a group that mixes worlds a node is a running kernel.
    #[inline]
    pub(crate) fn node_of(&self, group: &Group, address: Address) -> u64 {
        if group.has_other_worlds() {
            return self.kernel_of(address);
        }
        self.job().nodes.node_of(address.rank).into()
    }

    /// The cache or NUMA domain of that member, if it is on this process's node. All members there
    /// get the same number.
    pub(crate) fn domain_of(&self, group: &Group, address: Address) -> u32 {
        if group.has_other_worlds() && address != group.me() {
            return self.read_endpoint_address(address, |it| it.domain);
        }
        self.domains.domain_of(address.rank)
    }

    /// The hardware that the calling thread is confined to now.
    pub fn locality(&self) -> Locality {
        Locality::find(self.job().identity.name.rank(), self.settings())
    }

    #[cold]
    fn kernel_of(&self, address: Address) -> u64 {
        if address == self.me() {
            return self.kernel;
        }
        self.read_endpoint_address(address, |it| it.kernel)
    }

    /// Whether the process that published `address` runs on another kernel.
    pub(crate) fn is_on_another_node(&self, address: &EndpointAddress) -> bool {
        address.kernel != self.kernel
    }

    /// Whether [`Self::node_of`] can place `address` in a group that mixes worlds.
    pub(crate) fn has_endpoint_address(&self, address: Address) -> bool {
        address == self.me() || lock(&self.processes.peer(address).endpoint_address).is_some()
    }

    fn read_endpoint_address<T>(
        &self,
        address: Address,
        read: impl FnOnce(&EndpointAddress) -> T,
    ) -> T {
        let endpoint_address = lock(&self.processes.peer(address).endpoint_address);
        read(
            endpoint_address
                .as_ref()
                .expect("a creation that mixes worlds learns every member's endpoint address"),
        )
    }

    /// Fetches what [`Self::node_of`] needs for a group that is no part of a known communicator's.
    pub(crate) async fn locate(&self, group: &Group) -> Result<()> {
        if group.has_other_worlds() {
            for address in group.addresses() {
                self.endpoint_address_of(address).await?;
            }
        }
        Ok(())
    }

    /// The members of a communicator's `group` that share this process's node.
    pub(crate) fn node_local_members(&self, group: &Group) -> Group {
        let here = self.node_of(group, group.me());
        group.of(group.addresses().filter(|&address| self.node_of(group, address) == here))
    }
}
