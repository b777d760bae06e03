//! The aggregators' buffers. Those of a node are in one mapping, which all its members share.

use twill_transport::{Mapping, Region};

use super::Plan;
use crate::{
    Result,
    comm::{Comm, Private},
    error::fail,
    io::{agreement::Agreement, bytes::Image},
};

pub(in crate::io) struct Buffers {
    pub(super) plan: Plan,
    /// The members that share the mapping, in order. It is this one alone if there is no shared memory.
    sharers: Vec<u32>,
    /// The aggregators among them, in order.
    owners: Vec<u32>,
    mapping: Option<Box<dyn Mapping>>,
}

impl Buffers {
    /// Every member takes part.
    pub(super) async fn new(comm: &Comm, plan: Plan, agreement: &Agreement<'_>) -> Result<Self> {
        let owners_among = |ranks: &[u32]| {
            let mut owners = plan.aggregators.clone();
            owners.retain(|it| ranks.binary_search(it).is_ok());
            owners.sort_unstable();
            (plan.buffer_size().saturating_mul(owners.len()), owners)
        };
        let mut sharers = comm.team().layout().ranks_on_my_node();
        sharers.sort_unstable();
        let (mut len, mut owners) = owners_among(&sharers);
        let mut mapping = comm.map_shared(&sharers, len).await?;
        if mapping.is_none() {
            sharers = vec![comm.rank()];
            (len, owners) = owners_among(&sharers);
            mapping = Private::map(len);
        }
        tracing::debug!(?plan, sharers = sharers.len(), "set up the aggregators' buffers");
        let is_mapped = || match mapping {
            None if len > 0 => fail!(NoMem, "cannot allocate {len} bytes; lower cb_buffer_size"),
            _ => Ok(()),
        };
        agreement.check(is_mapped()).await?;
        Ok(Self { plan, sharers, owners, mapping })
    }

    /// Whether this member and `rank` can use each other's buffers.
    pub(super) fn is_shared_with(&self, rank: u32) -> bool {
        self.sharers.binary_search(&rank).is_ok()
    }

    /// The slot that holds `window`, if its aggregator has such a slot and that is mapped here.
    ///
    /// # Safety
    /// The result is not used after `self` is dropped.
    pub(super) unsafe fn image(&self, window: usize, slot: usize) -> Option<Image> {
        let Plan { window: len, slots, .. } = self.plan;
        let owner = self.owners.binary_search(&self.plan.aggregator_of(window)).ok()?;
        let mapped = self.mapping.as_ref().filter(|_| slot < slots)?.region();
        let region = Region { start: mapped.start.wrapping_add((owner * slots + slot) * len), len };
        // SAFETY: the mapping has these slots, and the caller keeps it.
        Some(unsafe { Image::new(self.plan.span(window).start, region) })
    }
}
