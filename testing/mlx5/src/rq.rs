//! Receive queues: a queue pair's ring, or the linked list of a shared one.

use crate::events::{Event, Source};
use crate::fields::Fields;
use crate::memory::{Segment, Span};

/// Ends a scatter list that does not fill its WQE.
const INVALID_LKEY: u32 = 0x100;

pub struct Rq {
    ring: Span,
    record: Span,
    stride: usize,
    pub pd: u32,
    consumed: u16,
    pub shared: Option<Shared>,
}

pub struct Shared {
    pub head: u16,
    pub limit: u32,
    pub events: Source,
}

pub struct Receive {
    pub index: u16,
    pub pd: u32,
    pub list: Vec<Segment>,
}

impl Rq {
    pub fn new(ring: Span, record: Span, stride: usize, pd: u32, shared: Option<Shared>) -> Self {
        Self { ring, record, stride, pd, consumed: 0, shared }
    }

    pub fn reset(&mut self) {
        self.consumed = 0;
    }

    /// The most work requests, and segments in each, of a shared queue.
    pub fn capacity(&self) -> [u32; 2] {
        [self.ring.length / self.stride - 1, self.stride / 16 - 1].map(|most| most as u32)
    }

    pub fn posted(&self) -> u16 {
        (self.record.counter(0) as u16).wrapping_sub(self.consumed)
    }

    pub fn take(&mut self) -> Option<Receive> {
        let left = self.posted().checked_sub(1)?;
        let index = self.shared.as_ref().map_or(self.consumed, |shared| shared.head);
        let wqe =
            self.ring.part(usize::from(index) * self.stride % self.ring.length, self.stride).read();
        self.consumed = self.consumed.wrapping_add(1);
        if let Some(shared) = &mut self.shared {
            shared.head = wqe.be16(2);
            if u32::from(left) < shared.limit {
                shared.limit = 0;
                shared.events.raise(Event::SrqLimitReached);
            }
        }
        let segments = wqe.chunks(16).skip(self.shared.is_some().into()).map(Segment::parse);
        let list = segments.take_while(|segment| segment.key != INVALID_LKEY).collect();
        Some(Receive { index, pd: self.pd, list })
    }
}
