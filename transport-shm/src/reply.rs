//! Gets ready for an answer as soon as a caller has the message that it waited for.
//!
//! A send waits for its slot's line, which the polling peer holds. Asking for that line early
//! overlaps the wait with the return from the receive and the start of the send.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicPtr, Ordering::Relaxed},
    },
};

use twill_transport::{
    ProcessName,
    cache::{Apart, prefetch_for_write},
};

use crate::ring::Slot;

/// The slot that the link to one peer will use next. It is never read through, so it may dangle.
#[derive(Clone)]
pub struct ReplySlot(Arc<Apart<AtomicPtr<Slot>>>);

impl ReplySlot {
    #[inline(always)]
    pub fn set(&self, slot: *const Slot) {
        self.0.0.store(slot.cast_mut(), Relaxed);
    }

    /// For when there is no link. A prefetch of an unmapped address would walk the page tables.
    pub fn clear(&self) {
        self.set(Arc::as_ptr(&self.0).cast());
    }

    #[inline(always)]
    pub fn prepare(&self) {
        prefetch_for_write(self.0.0.load(Relaxed));
    }
}

/// Brings together the two directions between this process and each peer.
#[derive(Default)]
pub struct ReplySlots(BTreeMap<ProcessName, Weak<Apart<AtomicPtr<Slot>>>>);

impl ReplySlots {
    pub fn of(&mut self, peer: ProcessName) -> ReplySlot {
        self.0.get(&peer).and_then(Weak::upgrade).map(ReplySlot).unwrap_or_else(|| {
            let slot = ReplySlot(Arc::default());
            slot.clear();
            self.0.retain(|_, slot| slot.strong_count() > 0);
            self.0.insert(peer, Arc::downgrade(&slot.0));
            slot
        })
    }
}
