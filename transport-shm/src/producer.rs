//! The writing end of a ring.

use std::{ops::Deref, ptr, slice, sync::Arc};

use twill_transport::{
    Header,
    cache::{self, LINE},
};

use crate::{
    ring::{DATA, Frame, INLINE, MAX_PAYLOAD, NARROW, Position, Ring, SLOTS, Slot},
    sync::{Edge, Ordering::Relaxed},
    trays::{Stack, Trays},
};

/// How many slots ahead lines are taken from the consumer's cache.
const SLOTS_AHEAD: u32 = 4;
/// How many bytes of the data area are taken ahead, at most.
const DATA_AHEAD: u32 = 1024;

/// A ring has one producer.
pub struct Producer<R> {
    ring: R,
    next: Position,
    /// How far `next` may go, by the last look at the consumer's position.
    limit: Position,
    /// How much of the data area is in use.
    width: u32,
    trays: Option<Stack<R>>,
}

impl<R: Deref<Target = Ring> + Clone> Producer<R> {
    /// A producer that knows of no room until [`Self::gain_room`].
    ///
    /// # Safety
    /// The ring is unused and gets no other producer, and `trays` are those of its consumer.
    pub unsafe fn new(ring: R, trays: Option<&Arc<Trays<R>>>) -> Self {
        let (next, limit) = Default::default();
        Self { trays: trays.and_then(|it| it.stack(&ring)), ring, next, limit, width: NARROW }
    }

    #[inline(always)]
    pub fn ring(&self) -> &Ring {
        &self.ring
    }

    #[inline(always)]
    pub fn next_slot(&self) -> &Slot {
        self.ring.slot(self.next.slots)
    }

    /// Learns of room from the consumer's position, and says whether that makes sense.
    #[must_use]
    pub fn gain_room(&mut self) -> bool {
        let consumed = Position::from_bits(self.ring.consumed.0.load(Edge::SeeRoom.acquire()));
        let used = self.next.since(consumed);
        let sound = used.slots <= SLOTS && used.data <= DATA;
        if sound {
            self.limit.slots = consumed.slots.wrapping_add(SLOTS);
            self.limit.data = consumed.data.wrapping_add(DATA);
        }
        sound
    }

    /// How often it has come round to the start of the data area, modulo some thousands.
    pub fn data_laps(&self) -> u32 {
        self.next.data / DATA
    }

    /// Uses all of the data area from now on.
    pub fn widen(&mut self) {
        self.width = DATA;
    }

    /// Uses all of its trays from now on.
    pub fn add_trays(&mut self) {
        self.trays.iter_mut().for_each(Stack::add_the_rest);
    }

    /// What the consumer's `Pace` has found.
    pub fn pace(&self) -> u32 {
        self.ring.pace.0.load(Relaxed)
    }

    /// Forgets the room that it knew of.
    pub fn stop(&mut self) {
        self.limit = self.next;
    }

    /// Writes a message if room for it is known, and says whether it did.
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
        if let Some((number, tray)) = self.trays.as_mut().and_then(Stack::take) {
            let slot = self.ring.slot(self.next.slots);
            // The polling peer holds this line, and the copy hides the wait for it.
            cache::prefetch_for_write(slot);
            tray.witness.write();
            // SAFETY: this process held the tray, and the slot is below the limit.
            unsafe {
                fill(&mut (&mut *tray.bytes.get())[..len]);
                (*slot.inline.get())[0] = number;
            }
            self.publish(header, flags | Frame::TRAY, len);
            return true;
        }
        let restart = !self.next.fits(len, self.width);
        let (start, end) = self.next.place(len, restart);
        if end.wrapping_sub(self.next.data) > self.limit.since(self.next).data {
            return false;
        }
        self.ring.data_witness(start).write();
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
        slot.witness.write();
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
        slot.frame.store(Frame::new(count, flags, len).0, Edge::SetMark.release());
        self.next.slots = count.wrapping_add(1);
        cache::prefetch_for_write(ring.slot(count.wrapping_add(SLOTS_AHEAD)));
    }

    /// Takes the lines for another payload like the last, while that one is on its way.
    #[inline(always)]
    fn prepare_data(&self, len: u32) {
        let ahead = len.min(DATA_AHEAD).min(self.limit.since(self.next).data);
        for offset in (0..ahead).step_by(LINE) {
            cache::prefetch_for_write(self.ring.data_at(self.next.data.wrapping_add(offset)));
        }
    }
}
