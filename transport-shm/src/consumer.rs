//! The consumer side of a ring.

use std::{ops::Deref, slice, sync::Arc};

use twill_transport::{
    Header, ShortMessage,
    cache::{self, LINE},
};

use crate::{
    bounce::BouncePool,
    get_threshold::GetThreshold,
    ring::{BATCH, DATA, Frame, INLINE, MAX_PAYLOAD, Position, Ring, SLOTS, Slot},
    sync::{Edge, Ordering::Relaxed},
};

/// How much of a payload is fetched while the header is being matched.
const FETCH_AHEAD: usize = 4096;

/// A ring has one consumer.
pub struct Consumer<R> {
    ring: R,
    next: Position,
    /// The position last published to the producer.
    published: Position,
    bounce: Option<Arc<BouncePool<R>>>,
    threshold: GetThreshold,
}

impl<R: Deref<Target = Ring> + Clone> Consumer<R> {
    /// # Safety
    /// The ring gets no other consumer, and `bounce` are those of its producer.
    pub unsafe fn new(ring: R, bounce: Option<Arc<BouncePool<R>>>) -> Self {
        let (next, published, threshold) = Default::default();
        Self { ring, next, published, bounce, threshold }
    }

    #[inline(always)]
    pub fn ring(&self) -> &Ring {
        &self.ring
    }

    /// The number of messages taken, modulo 2^32.
    pub fn taken(&self) -> u32 {
        self.next.slots
    }

    /// The frame word of the next message, if that has arrived.
    #[inline(always)]
    pub fn peek(&self) -> Option<Frame> {
        let frame = Frame(self.ring.slot(self.next.slots).frame.load(Edge::AcquireFrame.acquire()));
        frame.is_for(self.next.slots).then_some(frame)
    }

    /// Consumes the message that [`Self::peek`] found. Returns `None` if its length or bounce
    /// buffer number is invalid.
    ///
    /// # Safety
    /// `frame` is what [`Self::peek`] has returned since the last message was taken.
    #[inline(always)]
    pub unsafe fn take<T>(
        &mut self,
        frame: Frame,
        read: impl FnOnce(&Header, &[u8]) -> T,
    ) -> Option<T> {
        if frame.len() > INLINE {
            // SAFETY: the caller's terms are the same.
            return unsafe { self.take_long(frame, read) };
        }
        let slot = self.ring.slot(self.next.slots);
        self.next.slots = self.next.slots.wrapping_add(1);
        // SAFETY: the frame word hands over the slot until `release_space`.
        let (header, inline) = unsafe { (header_in(slot), &*slot.inline.get()) };
        Some(read(&header, &inline[..frame.len()]))
    }

    /// # Safety
    /// As for [`Self::take`].
    #[inline(never)]
    unsafe fn take_long<T>(
        &mut self,
        frame: Frame,
        read: impl FnOnce(&Header, &[u8]) -> T,
    ) -> Option<T> {
        let (ring, len) = (&*self.ring, Some(frame.len()).filter(|&len| len <= MAX_PAYLOAD)?);
        let slot = ring.slot(self.next.slots);
        let following = ring.slot(self.next.slots.wrapping_add(1));
        let read = |payload: *const u8| {
            let lines = (0..len.min(FETCH_AHEAD)).step_by(LINE).map(|at| payload.wrapping_add(at));
            match frame.has_bounce_buffer() {
                // This process is the next to write there.
                true => lines.for_each(cache::prefetch_for_write),
                false => lines.for_each(cache::prefetch),
            }
            cache::prefetch(following);
            // SAFETY: the frame word hands over the slot and the payload, which is `len` bytes of a
            // bounce buffer or of the data area.
            unsafe { read(&header_in(slot), slice::from_raw_parts(payload, len)) }
        };
        let began = if len == MAX_PAYLOAD { self.threshold.begin() } else { None };
        let value = if frame.has_bounce_buffer() {
            // SAFETY: the frame word hands over the slot.
            let number = unsafe { (*slot.inline.get())[0] };
            self.bounce.as_ref()?.receive(&self.ring, number, |buffer| {
                buffer.tracker.read();
                read(buffer.bytes.get().cast())
            })?
        } else if frame.restarts() || self.next.fits(len, DATA) {
            let (start, end) = self.next.place(len, frame.restarts());
            self.next.data = end;
            ring.data_tracker(start).read();
            read(ring.data_at(start))
        } else {
            return None;
        };
        self.next.slots = self.next.slots.wrapping_add(1);
        if let Some(began) = began {
            self.threshold.end(began);
            self.publish_threshold();
        }
        Some(value)
    }

    /// Passes `read` up to `most` consecutive short messages, and consumes as many as it returns.
    #[inline(always)]
    pub fn take_run<T>(
        &mut self,
        most: usize,
        read: impl FnOnce(&[ShortMessage]) -> (usize, T),
    ) -> (usize, T) {
        let first = self.next.slots;
        let lap = &self.ring.slots[(first % SLOTS) as usize..];
        let frames =
            lap.iter().take(most).map(|slot| slot.frame.load(Edge::AcquireFrame.acquire()));
        let len = frames.take_while(|&frame| Frame(frame).is_short_for(first)).count();
        // SAFETY: the frame words hand over these slots until `release_space`, and the layouts are
        // the same.
        let (taken, value) = read(unsafe { slice::from_raw_parts(lap.as_ptr().cast(), len) });
        self.next.slots = first.wrapping_add(taken.min(len) as u32);
        (taken, value)
    }

    /// Releases consumed space if a batch is due. If so, the caller wakes the producer in case it
    /// sleeps, and checks for that again after a fence before it sleeps itself.
    #[inline(always)]
    #[must_use]
    pub fn release_space(&mut self) -> bool {
        let owed = self.next.since(self.published);
        let due = owed.slots >= BATCH.slots || owed.data >= BATCH.data;
        if due {
            self.publish();
        }
        due
    }

    /// Inlined, it makes `release_space` load all of `next` at once, which stalls on the store to
    /// half.
    #[inline(never)]
    fn publish(&mut self) {
        self.threshold.age();
        self.publish_threshold();
        self.published = self.next;
        self.ring.consumed.store(self.next.bits(), Edge::ReleaseSpace.release());
    }

    fn publish_threshold(&self) {
        let (shared, nanoseconds) = (&self.ring.threshold, self.threshold.nanoseconds());
        // A store would take the line from the producer.
        if shared.load(Relaxed) != nanoseconds {
            shared.store(nanoseconds, Relaxed);
        }
    }
}

/// # Safety
/// The slot's frame word has handed it over.
#[inline(always)]
unsafe fn header_in(slot: &Slot) -> Header {
    slot.tracker.read();
    // SAFETY: the caller's terms.
    let (context, [source, tag, control]) = unsafe { (*slot.context.get(), *slot.words.get()) };
    Header { context, source, tag: tag as i32, control, frame: 0 }
}
