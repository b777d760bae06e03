//! Memory that the members on a node share, and a private mapping where they cannot.

use std::ptr;

use rustix::mm::{self, MapFlags, ProtFlags};
use twill_transport::{Mapping, Region, SegmentKey};

use super::Comm;
use crate::{Result, collective::Resources};

impl Comm {
    /// Maps `len` zeros in all `ranks`, which are those of this node, or in none of them. Every member
    /// takes part.
    pub(crate) async fn map_shared(
        &self,
        ranks: &[u32],
        len: usize,
    ) -> Result<Option<Box<dyn Mapping>>> {
        if self.layout().is_some_and(|it| it.most_on_a_node() == 1) {
            return Ok(None);
        }
        let segments = self.engine().chapter::<Resources>().segments.as_deref();
        let segments = segments.filter(|_| ranks.len() > 1 && len > 0);
        let creator = ranks[0];
        let created = segments.filter(|_| creator == self.rank()).and_then(|it| it.create(len));
        let (mut mapping, key) = created.unzip();
        let keys = self.allgather_values(key.unwrap_or_default().0).await?;
        let key = SegmentKey(keys[creator as usize]);
        if creator != self.rank()
            && key != SegmentKey::default()
            && let Some(segments) = segments
        {
            mapping = segments.join(key, len).await;
        }
        let joined = self.allgather_values(u8::from(mapping.is_some())).await?;
        mapping.iter_mut().for_each(|mapping| mapping.close_to_attach());
        Ok(mapping.filter(|_| ranks.iter().all(|&rank| joined[rank as usize] != 0)))
    }
}

/// Zeroed pages that only this process maps.
pub(crate) struct Private(Region);

impl Private {
    pub(crate) fn map(len: usize) -> Option<Box<dyn Mapping>> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
        Some(Box::new(Self(Region { start: start.ok()?.cast(), len })))
    }
}

// SAFETY: only dropping it unmaps it.
unsafe impl Mapping for Private {
    fn region(&self) -> Region {
        self.0
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, which nothing uses any more.
        let _ = unsafe { mm::munmap(self.0.start.cast(), self.0.len) };
    }
}
