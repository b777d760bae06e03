//! Remote memory access. Every access is checked against what its target has registered.

use std::collections::BTreeMap;

use twill_transport::{
    Access, Error, Operation, Region, RegisteredMemory, Registry, RemoteKey, Transfer,
};

use super::{Locality, Network, Pid, Shared, VirtualTransport};

pub(super) struct Registration {
    pub(super) owner: Pid,
    region: Region,
    access: Access,
    /// By offset, the words as an adapter last loaded or stored them, if its atomics are not atomic
    /// with a CPU's. They work on these.
    adapter_words: BTreeMap<usize, u64>,
}

impl Registration {
    /// The offset of `len` bytes at `address`, if they are inside.
    fn offset_of(&self, address: u64, len: usize) -> Option<usize> {
        let offset = address.checked_sub(first_address(self.region))? as usize;
        (len <= self.region.len.checked_sub(offset)?).then_some(offset)
    }
}

/// An address shows only its alignment, so that no message depends on where the allocator put things.
fn first_address(region: Region) -> u64 {
    (region.start.addr() % size_of::<u64>()) as u64
}

fn id_of(key: RemoteKey) -> u64 {
    u64::from(key.rkeys[1]) << 32 | u64::from(key.rkeys[0])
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
        let adapter_words = BTreeMap::new();
        network
            .registered
            .insert(id, Registration { owner: self.pid, region, access, adapter_words });
        let key = RemoteKey {
            address: first_address(region),
            rkeys: [id as u32, (id >> 32) as u32, 0, 0],
        };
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

    /// The first half of an atomic that is not atomic with a CPU's.
    pub(super) fn load_into_adapter(&mut self, remote: RemoteKey) {
        if let Some(registered) = self.registered.get_mut(&id_of(remote))
            && let Some(offset) = registered.offset_of(remote.address, size_of::<u64>())
        {
            // SAFETY: the word is inside a live registration.
            let word =
                unsafe { registered.region.start.add(offset).cast::<u64>().read_unaligned() };
            registered.adapter_words.insert(offset, word);
        }
    }

    /// # Safety
    /// The transfer's local region is valid.
    pub(super) unsafe fn perform(&mut self, wire: usize, transfer: Transfer) -> Result<(), Error> {
        let Transfer { operation, local, remote } = transfer;
        let is_atomic = !matches!(operation, Operation::Get | Operation::Put);
        let permits = |it: &&mut Registration| {
            it.owner == self.wires[wire].to
                && (!is_atomic || remote.address.is_multiple_of(size_of::<u64>() as u64))
                && (operation == Operation::Get || it.access == Access::ReadWrite)
        };
        let registered = self.registered.get_mut(&id_of(remote)).filter(permits);
        let found = registered.and_then(|it| Some((it.offset_of(remote.address, local.len)?, it)));
        let Some((offset, registered)) = found else {
            let len = local.len;
            let reason = format!(
                "a {operation:?} of {len} bytes reached memory that is not registered, or not aligned"
            );
            assert!(self.conditions.corruption.is_some(), "{reason}");
            let peer = self.hosts[self.wires[wire].to].identity.name;
            return Err(Error::Lost { kind: twill_transport::Kind::Verbs, peer, reason });
        };
        // SAFETY: the remote range is inside a live registration, the caller guarantees the local
        // one, and the network's lock makes the access atomic.
        unsafe {
            let there = registered.region.start.add(offset);
            let mut update = |new: &dyn Fn(u64) -> u64| {
                assert_eq!(local.len, size_of::<u64>(), "the length of an atomic");
                let old = match registered.adapter_words.get_mut(&offset) {
                    Some(word) => std::mem::replace(word, new(*word)),
                    None => there.cast::<u64>().read_unaligned(),
                };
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
