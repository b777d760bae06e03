//! The memory that the two sides of a link share.
//!
//! Every message takes one slot. A payload too long for its slot goes in a bounce buffer, or else
//! in the data area, after the last one or at the area's start. So payload bytes never overwrite a
//! slot's frame word.

use std::cell::UnsafeCell;

use crossbeam_utils::CachePadded;
use twill_transport::{ShortMessage, cache::LINE};

use crate::{
    chunks::ChunkCounter,
    doorbell::ParkFlag,
    sync::{AccessTracker, AtomicU32, AtomicU64},
};

/// The messages that a ring holds.
pub const SLOTS: u32 = if cfg!(loom) { 2 } else { 256 };
/// The size of the data area. Long copies are fastest if lines leave the consumer's private cache
/// before the producer wraps around to them again.
pub const DATA: u32 = if cfg!(loom) { 256 } else { 1 << 20 };
/// The part of the data area that a link uses until it has proved busy.
pub const SMALL_DATA: u32 = if cfg!(loom) { 128 } else { 128 << 10 };
/// The longest payload that fits in a slot.
pub const INLINE: usize = ShortMessage::LONGEST;
/// The longest payload.
pub const MAX_PAYLOAD: usize = if cfg!(loom) { 64 } else { 16 << 10 };
/// The bounce buffers in each ring. Those of two rings have one bit each in one word.
pub const BOUNCE_BUFFERS: usize = if cfg!(loom) { 1 } else { 32 };
/// The transfers that a link works on at once.
pub const CHUNK_COUNTERS: usize = if cfg!(loom) { 1 } else { 16 };
/// The consumer releases space once it has taken this much.
pub const BATCH: Position = Position { slots: SLOTS.div_ceil(4), data: SMALL_DATA / 4 };

// Positions wrap around, and an empty ring always has space for the longest payload and a skip.
const _: () = assert!(SLOTS.is_power_of_two() && DATA.is_power_of_two());
const _: () = assert!(cfg!(loom) || BATCH.data as usize + 2 * MAX_PAYLOAD <= SMALL_DATA as usize);
const _: () = assert!(MAX_PAYLOAD < Frame::BOUNCE as usize);
const _: () = assert!(cfg!(loom) || size_of::<Slot>() == size_of::<ShortMessage>());
// Two processes share this layout, so it must not change with the version of `crossbeam-utils`.
const _: () =
    assert!(size_of::<CachePadded<u64>>() == 128 && align_of::<CachePadded<u64>>() == 128);
const _: () = assert!(cfg!(loom) || size_of::<CachePadded<[u8; DATA as usize]>>() == DATA as usize);

/// All zeros is an empty ring. The first slots share a page with the words before them.
#[repr(C)]
pub struct Ring {
    /// The [`Position`] up to which the consumer is done. Only the consumer writes it.
    pub consumed: CachePadded<AtomicU64>,
    pub park_flag: CachePadded<ParkFlag>,
    /// The consumer's measurement of the nanoseconds that a fragment takes.
    pub threshold: CachePadded<AtomicU32>,
    pub counters: [ChunkCounter; CHUNK_COUNTERS],
    pub slots: [Slot; SLOTS as usize],
    pub data: CachePadded<UnsafeCell<[u8; DATA as usize]>>,
    pub data_trackers: [AccessTracker; DATA as usize / LINE],
    pub bounce: [BounceBuffer; BOUNCE_BUFFERS],
}

// SAFETY: the frame words and `consumed` give each slot, payload and bounce buffer to one side at a
// time.
unsafe impl Sync for Ring {}

impl Ring {
    #[inline(always)]
    pub fn slot(&self, count: u32) -> &Slot {
        &self.slots[(count % SLOTS) as usize]
    }

    /// The byte of the data area that the position `count` names.
    #[inline(always)]
    pub fn data_at(&self, count: u32) -> *mut u8 {
        self.data.get().cast::<u8>().wrapping_add((count % DATA) as usize)
    }

    #[inline(always)]
    pub fn data_tracker(&self, count: u32) -> &AccessTracker {
        &self.data_trackers[(count % DATA) as usize / LINE]
    }
}

/// One cache line, laid out as a [`ShortMessage`] whose header's last word is the frame word.
#[cfg_attr(loom, derive(Default))]
#[repr(C, align(64))]
pub struct Slot {
    pub context: UnsafeCell<[u64; 2]>,
    /// The source, the tag and the control word.
    pub words: UnsafeCell<[u32; 3]>,
    /// A [`Frame`], stored last.
    pub frame: AtomicU32,
    pub inline: UnsafeCell<[u8; INLINE]>,
    pub tracker: AccessTracker,
}

/// A buffer for one payload. A short payload touches only one of its pages.
#[cfg_attr(not(loom), repr(C, align(4096)))]
pub struct BounceBuffer {
    pub bytes: UnsafeCell<[u8; MAX_PAYLOAD]>,
    pub tracker: AccessTracker,
}

/// A slot's frame word: the lap in which it was written, three flags, and a length.
#[derive(Clone, Copy)]
pub struct Frame(pub u32);

impl Frame {
    /// The message is a cooperative copy request, and is not delivered.
    pub const COPY_REQUEST: u32 = 1 << 23;
    /// The payload is at the start of the data area.
    pub const RESTART: u32 = 1 << 22;
    /// The payload is in the bounce buffer whose number is the slot's first inline byte.
    pub const BOUNCE: u32 = 1 << 21;
    const LAP_SHIFT: u32 = 24;

    /// The frame word of message number `count`. The first lap is 1, since new memory holds zeros.
    #[inline(always)]
    pub fn new(count: u32, flags: u32, len: usize) -> Self {
        Self((count / SLOTS + 1) << Self::LAP_SHIFT | flags | len as u32)
    }

    #[inline(always)]
    pub fn is_for(self, count: u32) -> bool {
        (self.0 ^ Self::new(count, 0, 0).0) >> Self::LAP_SHIFT == 0
    }

    /// Whether it belongs to message number `count`, and that is a [`ShortMessage`].
    #[inline(always)]
    pub fn is_short_for(self, count: u32) -> bool {
        self.0.wrapping_sub(Self::new(count, 0, 0).0) <= INLINE as u32
    }

    #[inline(always)]
    pub fn is_copy_request(self) -> bool {
        self.0 & Self::COPY_REQUEST != 0
    }

    #[inline(always)]
    pub fn restarts(self) -> bool {
        self.0 & Self::RESTART != 0
    }

    #[inline(always)]
    pub fn has_bounce_buffer(self) -> bool {
        self.0 & Self::BOUNCE != 0
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        (self.0 % Self::BOUNCE) as usize
    }
}

/// How many slots and bytes of the data area have been used, modulo 2^32.
#[derive(Clone, Copy, Default)]
pub struct Position {
    pub slots: u32,
    pub data: u32,
}

impl Position {
    pub fn from_bits(bits: u64) -> Self {
        Self { slots: bits as u32, data: (bits >> 32) as u32 }
    }

    pub fn bits(self) -> u64 {
        u64::from(self.data) << 32 | u64::from(self.slots)
    }

    #[inline(always)]
    pub fn since(self, earlier: Self) -> Self {
        Self {
            slots: self.slots.wrapping_sub(earlier.slots),
            data: self.data.wrapping_sub(earlier.data),
        }
    }

    /// Whether a payload of `len` bytes fits next, within the area's first `width` bytes.
    #[inline(always)]
    pub fn fits(self, len: usize, width: u32) -> bool {
        (self.data % DATA) as usize + len <= width as usize
    }

    /// Where the next payload starts and ends, if it has `len` bytes. It takes whole lines.
    #[inline(always)]
    pub fn place(self, len: usize, restart: bool) -> (u32, u32) {
        let start = self.data.wrapping_add(if restart { DATA - self.data % DATA } else { 0 });
        (start, start.wrapping_add(len.next_multiple_of(LINE) as u32))
    }
}
