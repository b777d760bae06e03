//! Brings together the two directions between this process and each peer.

use std::{collections::BTreeMap, sync::Arc};

use twill_transport::ProcessName;

use crate::{
    local::Local, reply::ReplySlot, ring::Ring, segment::Segment, trays::Trays, wire::Address,
};

/// What the link to a peer shares with the ring from it.
#[derive(Clone)]
pub struct Pair {
    pub reply_slot: ReplySlot,
    /// Both sides must agree on who holds each. So there are none between worlds, which may part
    /// and meet again.
    pub trays: Option<Arc<Trays<Segment<Ring>>>>,
}

/// By the peer's name and the id of its address.
#[derive(Default)]
pub struct Pairs(BTreeMap<(ProcessName, [u8; 16]), Pair>);

impl Pairs {
    pub fn with(&mut self, local: &Local, peer: ProcessName, address: &Address) -> Pair {
        let (world, id) = (local.identity.name.world(), local.address.id);
        self.0.retain(|(name, _), pair| name.world() == world || pair.reply_slot.is_in_use());
        let has_trays = peer.world() == world && address.id != id;
        let pair = self.0.entry((peer, address.id)).or_insert_with(|| Pair {
            reply_slot: ReplySlot::new(),
            trays: has_trays.then(|| Arc::new(Trays::new(id > address.id))),
        });
        pair.clone()
    }

    /// The pair stays, with no trays for good, since the peer may remember the old ones.
    pub fn forget(&mut self, peer: ProcessName) {
        let pairs = self.0.range_mut((peer, [0; 16])..=(peer, [u8::MAX; 16]));
        pairs.for_each(|(_, pair)| pair.trays = None);
    }
}
