//! Remote memory access. Every access is checked against what its target has registered.

use twill_transport::{
    Access, Error, Operation, Region, RegisteredMemory, Registry, RemoteKey, Transfer,
};

use super::{Locality, Network, Pid, Shared, VirtualTransport};

pub(super) struct Registration {
    pub(super) owner: Pid,
    region: Region,
    access: Access,
}

/// Deregisters the region when dropped.
struct Guard(Shared, u64);

impl twill_transport::Registration for Guard {}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.lock().registered.remove(&self.1);
    }
}

impl Registry for VirtualTransport {
    unsafe fn register(&self, region: Region, access: Access) -> Result<RegisteredMemory, Error> {
        let mut network = self.network.lock();
        network.maybe_refuse(self.locality)?;
        let id = network.next_serial();
        network.registered.insert(id, Registration { owner: self.pid, region, access });
        // Addresses are offsets, so that no message depends on where the allocator put things.
        let key = RemoteKey { address: 0, rkeys: [id as u32, (id >> 32) as u32, 0, 0] };
        Ok(RegisteredMemory { key, guard: Some(Box::new(Guard(self.network.clone(), id))) })
    }
}

impl Network {
    pub(super) fn maybe_refuse(&mut self, locality: Locality) -> Result<(), Error> {
        match self.happens(self.fabric(locality).refusals) {
            true => Err(Error::Refused("a refusal was injected".into())),
            false => Ok(()),
        }
    }

    /// # Safety
    /// The transfer's local region is valid.
    pub(super) unsafe fn perform(&mut self, wire: usize, transfer: Transfer) -> Result<(), Error> {
        let Transfer { operation, local, remote } = transfer;
        let id = u64::from(remote.rkeys[1]) << 32 | u64::from(remote.rkeys[0]);
        let offset = remote.address as usize;
        let permits = |it: &&Registration| {
            it.owner == self.wires[wire].to
                && it.region.len.checked_sub(offset).is_some_and(|capacity| local.len <= capacity)
                && (operation == Operation::Get || it.access == Access::ReadWrite)
        };
        let Some(registered) = self.registered.get(&id).filter(permits) else {
            let len = local.len;
            let reason =
                format!("a {operation:?} of {len} bytes reached memory that is not registered");
            assert!(self.conditions.corruption.is_some(), "{reason}");
            let peer = self.hosts[self.wires[wire].to].identity.name;
            return Err(Error::Lost { kind: twill_transport::Kind::Verbs, peer, reason });
        };
        // SAFETY: the remote range is inside a live registration, the caller guarantees the local
        // one, and the network's lock makes the access atomic.
        unsafe {
            let there = registered.region.start.add(offset);
            let update = |new: &dyn Fn(u64) -> u64| {
                assert_eq!(local.len, size_of::<u64>(), "the length of an atomic");
                let old = there.cast::<u64>().read_unaligned();
                there.cast::<u64>().write_unaligned(new(old));
                local.start.cast::<u64>().write_unaligned(old);
            };
            match operation {
                Operation::Get => there.copy_to(local.start, local.len),
                Operation::Put => there.copy_from(local.start, local.len),
                Operation::FetchAdd(addend) => update(&|old| old.wrapping_add(addend)),
                Operation::CompareSwap { expected, desired } => {
                    update(&|old| if old == expected { desired } else { old });
                }
            }
        }
        let depth = self.count(wire, local.len);
        self.hosts[self.wires[wire].from].depth.merge(depth);
        Ok(())
    }
}
