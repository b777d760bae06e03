//! The producer side of a ring.

use std::{ops::Deref, ptr, slice, sync::Arc};

use twill_transport::{
    Header,
    cache::{self, LINE},
};

use crate::{
    bounce::{BouncePool, FreeList},
    ring::{DATA, Frame, INLINE, MAX_PAYLOAD, Position, Ring, SLOTS, SMALL_DATA, Slot},
    sync::{Edge, Ordering::Relaxed},
};

/// How many slots ahead lines are taken from the consumer's cache.
const SLOTS_AHEAD: u32 = 4;
/// How many bytes of the data area are taken ahead, at most.
const DATA_AHEAD: u32 = 1024;

/// A ring has one producer.
pub struct Producer<R> {
    ring: R,
    next: Position,
    /// How far `next` may go, from the last read of the consumer's position.
    limit: Position,
    /// How much of the data area is in use.
    width: u32,
    bounce: Option<FreeList<R>>,
}

impl<R: Deref<Target = Ring> + Clone> Producer<R> {
    /// A producer that sees no free space until [`Self::refresh_space`].
    ///
    /// # Safety
    /// The ring is unused and gets no other producer, and `bounce` are those of its consumer.
    pub unsafe fn new(ring: R, bounce: Option<&Arc<BouncePool<R>>>) -> Self {
        let (next, limit) = Default::default();
        Self {
            bounce: bounce.and_then(|it| it.free_list(&ring)),
            ring,
            next,
            limit,
            width: SMALL_DATA,
        }
    }

    #[inline(always)]
    pub fn ring(&self) -> &Ring {
        &self.ring
    }

    #[inline(always)]
    pub fn next_slot(&self) -> &Slot {
        self.ring.slot(self.next.slots)
    }

    /// Updates the free space from the consumer's position. Returns false if that position is
    /// impossible.
    #[must_use]
    pub fn refresh_space(&mut self) -> bool {
        let consumed = Position::from_bits(self.ring.consumed.load(Edge::AcquireSpace.acquire()));
        let used = self.next.since(consumed);
        let intact = used.slots <= SLOTS && used.data <= DATA;
        if intact {
            self.limit.slots = consumed.slots.wrapping_add(SLOTS);
            self.limit.data = consumed.data.wrapping_add(DATA);
        }
        intact
    }

    /// How often it has wrapped around the data area, modulo some thousands.
    pub fn data_laps(&self) -> u32 {
        self.next.data / DATA
    }

    /// Uses all of the data area from now on.
    pub fn use_whole_data_area(&mut self) {
        self.width = DATA;
    }

    /// Uses all of its bounce buffers from now on.
    pub fn add_bounce_buffers(&mut self) {
        self.bounce.iter_mut().for_each(FreeList::add_remaining);
    }

    /// The consumer's [time for a fragment](crate::get_threshold::GetThreshold::nanoseconds).
    pub fn threshold(&self) -> u32 {
        self.ring.threshold.load(Relaxed)
    }

    /// Makes the ring look full.
    pub fn stop(&mut self) {
        self.limit = self.next;
    }

    /// Writes a message if it fits in the known free space, and returns whether it did.
    #[inline(always)]
    pub fn push(
        &mut self,
        header: &Header,
        flags: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        if self.next.slots == self.limit.slots {
            return false;
        }
        if len <= INLINE {
            // SAFETY: the slot is below the limit, so the consumer is done with it.
            let inline = unsafe { &mut *self.ring.slot(self.next.slots).inline.get() };
            fill(&mut inline[..len]);
            self.publish(header, flags, len);
            return true;
        }
        assert!(len <= MAX_PAYLOAD, "a payload of {len} bytes is over the link's limit");
        if let Some((number, buffer)) = self.bounce.as_mut().and_then(FreeList::take) {
            let slot = self.ring.slot(self.next.slots);
            // The polling peer holds this line, and the copy overlaps the wait for it.
            cache::prefetch_for_write(slot);
            buffer.tracker.write();
            // SAFETY: this process held the bounce buffer, and the slot is below the limit.
            unsafe {
                fill(&mut (&mut *buffer.bytes.get())[..len]);
                (*slot.inline.get())[0] = number;
            }
            self.publish(header, flags | Frame::BOUNCE, len);
            return true;
        }
        let restart = !self.next.fits(len, self.width);
        let (start, end) = self.next.place(len, restart);
        if end.wrapping_sub(self.next.data) > self.limit.since(self.next).data {
            return false;
        }
        self.ring.data_tracker(start).write();
        // SAFETY: the payload fits in the area, and is below the limit.
        fill(unsafe { slice::from_raw_parts_mut(self.ring.data_at(start), len) });
        self.next.data = end;
        self.publish(header, if restart { flags | Frame::RESTART } else { flags }, len);
        self.prepare_data(len as u32);
        true
    }

    #[inline(always)]
    fn publish(&mut self, header: &Header, flags: u32, len: usize) {
        let ring = &*self.ring;
        let count = self.next.slots;
        let slot = ring.slot(count);
        slot.tracker.write();
        // The caller has just stored these fields one by one. A wider load could not be served from
        // the store buffer, and would wait behind the last message's cache miss.
        // SAFETY: the reads are of references, and the slot is ours as in `push`.
        unsafe {
            let [first, second] = &header.context;
            *slot.context.get() = [ptr::read_volatile(first), ptr::read_volatile(second)];
            *slot.words.get() = [
                ptr::read_volatile(&header.source),
                ptr::read_volatile(&header.tag) as u32,
                ptr::read_volatile(&header.control),
            ];
        }
        slot.frame.store(Frame::new(count, flags, len).0, Edge::ReleaseFrame.release());
        self.next.slots = count.wrapping_add(1);
        cache::prefetch_for_write(ring.slot(count.wrapping_add(SLOTS_AHEAD)));
    }

    /// Prefetches the lines for another payload of the same length, while this one is in flight.
    #[inline(always)]
    fn prepare_data(&self, len: u32) {
        let ahead = len.min(DATA_AHEAD).min(self.limit.since(self.next).data);
        for offset in (0..ahead).step_by(LINE) {
            cache::prefetch_for_write(self.ring.data_at(self.next.data.wrapping_add(offset)));
        }
    }
}
