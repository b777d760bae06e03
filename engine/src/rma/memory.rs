//! This process's memory in a window: its registration, and `MPI_Win_attach`.

use std::{collections::BTreeMap, sync::Mutex};

use bytemuck::Zeroable;
use twill_transport::{Access, Atomics, Mapping, Region};

use super::{
    Window,
    control::{Control, DIRECTORY_ENTRIES, DirectoryEntry},
};
use crate::{
    Result,
    error::fail,
    pt2pt::{RemoteKeys, TransportRegistry},
    worker::lock,
};

/// Keeps memory registered.
pub(super) type Guards = Vec<Box<dyn Send + Sync>>;

/// Registers memory with the transports by which members may access it.
pub(super) struct Registrar {
    pub(super) registries: Vec<TransportRegistry>,
    /// If not, every member maps the control blocks, and no key has to cross nodes.
    pub(super) has_remote_members: bool,
}

impl Registrar {
    /// A transport that refuses gets no key, and its peers send active messages.
    ///
    /// # Safety
    /// The region keeps its pages until `guards` are dropped.
    pub(super) unsafe fn register(&self, region: Region, guards: &mut Guards) -> RemoteKeys {
        let mut keys = RemoteKeys::default();
        let registries = self.registries.iter().filter(|_| region.len > 0);
        for &TransportRegistry { kind, capabilities, ref registry } in registries {
            // SAFETY: the caller's promise.
            guards.extend(unsafe { registry.cache_registrations(region) });
            let is_needed =
                !capabilities.self_only && (self.has_remote_members || !capabilities.crosses_nodes);
            if !is_needed || !keys.has_slot(capabilities) {
                continue;
            }
            // SAFETY: the caller's promise.
            match unsafe { registry.register(region, Access::ReadWrite) } {
                Ok(registered) => {
                    keys.set(kind, capabilities, registered.key);
                    guards.extend(registered.guard.map(|it| it as _));
                }
                Err(error) => {
                    tracing::debug!(%kind, region.len, %error, "not registered; using messages");
                }
            }
        }
        keys
    }
}

pub(super) struct Memory {
    /// Dropped before the mapping.
    pub(super) _guards: Guards,
    /// For a dynamic window it is empty and at null, so that an offset is an address.
    pub(super) region: Region,
    pub(super) control: Control,
    /// That of the control block's keys, which is what the other members go by.
    pub(super) atomics: Atomics,
    pub(super) attached: Option<Mutex<Attached>>,
    pub(super) registrar: Registrar,
    /// Holds the control blocks and allocated memory of this process and of those that it maps.
    pub(super) mapping: Box<dyn Mapping>,
}

/// The regions of a dynamic window.
pub(super) struct Attached {
    by_start: BTreeMap<usize, Attachment>,
    free_entries: Vec<usize>,
}

struct Attachment {
    len: usize,
    entry: Option<usize>,
    _guards: Guards,
}

impl Attached {
    pub(super) fn new() -> Self {
        Self { by_start: BTreeMap::new(), free_entries: (0..DIRECTORY_ENTRIES).rev().collect() }
    }
}

impl Memory {
    /// Whether the `len` bytes from `offset` on are all in the window.
    pub(super) fn contains(&self, mut offset: isize, len: usize) -> bool {
        let Some(end) = offset.checked_add_unsigned(len).filter(|_| offset >= 0) else {
            return false;
        };
        let Some(attached) = &self.attached else { return end as usize <= self.region.len };
        let attached = lock(attached);
        // A range may span adjacent regions.
        while offset < end {
            match attached.by_start.range(..=offset as usize).next_back() {
                Some((start, it)) if start + it.len > offset as usize => {
                    offset = (start + it.len) as isize;
                }
                _ => return false,
            }
        }
        true
    }
}

impl Window {
    fn attached(&self) -> Result<&Mutex<Attached>> {
        match &self.memory.attached {
            Some(attached) => Ok(attached),
            None => fail!(RmaFlavor, "the window is {:?}, and not dynamic", self.flavor),
        }
    }

    /// Adds `len` bytes at `base` to a dynamic window. Their displacement is their address.
    ///
    /// # Safety
    /// They can be read and written, and keep their pages, until they are detached while no member
    /// is accessing them, or until [`Self::free`] has succeeded.
    pub unsafe fn attach(&self, base: *mut u8, len: usize) -> Result<()> {
        let (attached, start) = (self.attached()?, base.expose_provenance());
        if start.checked_add(len).is_none_or(|end| end > isize::MAX as usize) {
            fail!(RmaAttach, "{len} bytes at {base:p} reach past the address space");
        }
        let mut guards = Guards::new();
        // SAFETY: the caller's promise.
        let keys =
            unsafe { self.memory.registrar.register(Region { start: base, len }, &mut guards) };
        let mut attached = lock(attached);
        if let Some((&other, it)) = attached.by_start.range(..start + len.max(1)).next_back()
            && (other == start || other + it.len > start)
        {
            let size = it.len;
            fail!(
                RmaAttach,
                "{len} bytes at {base:p} overlap the {size} bytes attached at {other:#x}"
            );
        }
        let entry = attached.free_entries.pop();
        if let Some(index) = entry {
            self.memory.control.set_entry(index, DirectoryEntry::new(start, len, keys));
        } else {
            tracing::debug!(len, "the directory of attached memory is full; using messages");
        }
        attached.by_start.insert(start, Attachment { len, entry, _guards: guards });
        Ok(())
    }

    /// Removes the memory that was attached at `base` from a dynamic window.
    pub fn detach(&self, base: *const u8) -> Result<()> {
        let mut attached = lock(self.attached()?);
        let Some(attachment) = attached.by_start.remove(&base.addr()) else {
            fail!(RmaRange, "nothing is attached at {base:p}; give the address that was attached");
        };
        if let Some(index) = attachment.entry {
            self.memory.control.set_entry(index, DirectoryEntry::zeroed());
            attached.free_entries.push(index);
        }
        // Deregistering is slow, and progress may be waiting to look an address up.
        drop(attached);
        Ok(())
    }
}
