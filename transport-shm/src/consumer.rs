//! The reading end of a ring.

use std::{ops::Deref, slice};

use twill_transport::{
    Header,
    cache::{self, LINE},
};

use crate::{
    ring::{BATCH, DATA, Frame, INLINE, MAX_PAYLOAD, Position, Ring},
    sync::{Edge, light_barrier},
};

/// How much of a payload is fetched while the header is being matched.
const FETCH_AHEAD: usize = 4096;

/// A ring has one consumer.
pub struct Consumer<R> {
    ring: R,
    next: Position,
    /// What the producer has been told.
    published: Position,
}

impl<R: Deref<Target = Ring>> Consumer<R> {
    pub fn new(ring: R) -> Self {
        Self { ring, next: Position::default(), published: Position::default() }
    }

    #[inline(always)]
    pub fn ring(&self) -> &Ring {
        &self.ring
    }

    /// The number of messages taken, modulo 2^32.
    pub fn taken(&self) -> u32 {
        self.next.slots
    }

    /// The mark of the next message, if that has arrived.
    #[inline(always)]
    pub fn peek(&self) -> Option<Frame> {
        let frame = Frame(self.ring.slot(self.next.slots).frame.load(Edge::SeeMark.acquire()));
        frame.marks(self.next.slots).then_some(frame)
    }

    /// Consumes the message that [`Self::peek`] found. Gives `None` if its length is impossible.
    #[inline(always)]
    pub fn take<T>(&mut self, frame: Frame, read: impl FnOnce(&Header, &[u8]) -> T) -> Option<T> {
        let ring = &*self.ring;
        let slot = ring.slot(self.next.slots);
        let len = frame.len();
        let payload = if len <= INLINE {
            slot.inline.get().cast::<u8>()
        } else if len <= MAX_PAYLOAD && (frame.restarts() || self.next.fits(len, DATA)) {
            let (start, end) = self.next.place(len, frame.restarts());
            self.next.data = end;
            ring.data_witness(start).read();
            let payload = ring.data_at(start);
            for offset in (0..len.min(FETCH_AHEAD)).step_by(LINE) {
                cache::prefetch(payload.wrapping_add(offset));
            }
            payload
        } else {
            return None;
        };
        self.next.slots = self.next.slots.wrapping_add(1);
        slot.witness.read();
        // SAFETY: the mark hands over the slot and the payload until `give_room`, and the payload
        // is inside the slot or the data area for any length that comes this far.
        let (context, [source, tag, control], payload) = unsafe {
            (*slot.context.get(), *slot.words.get(), slice::from_raw_parts(payload, len))
        };
        Some(read(&Header { context, source, tag: tag as i32, control, frame: 0 }, payload))
    }

    /// Gives room back if a batch is due. If so, the caller wakes the producer in case it sleeps.
    #[inline(always)]
    #[must_use]
    pub fn give_room(&mut self) -> bool {
        let owed = self.next.since(self.published);
        let due = owed.slots >= BATCH.slots || owed.data >= BATCH.data;
        if due {
            self.publish();
        }
        due
    }

    /// Inlined, it makes `give_room` load all of `next` at once, which stalls on the store to half.
    #[inline(never)]
    fn publish(&mut self) {
        self.published = self.next;
        self.ring.consumed.0.store(self.next.bits(), Edge::GiveRoom.release());
        light_barrier();
    }
}
