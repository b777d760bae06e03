//! A board: the memory that the ranks of one node share for their collectives.
//!
//! Ranks go through numbered *steps* together. In each, every rank posts a note, with or without
//! data, which any other may read. Posting a step says that the rank has done with all earlier
//! ones, and that is how the few slots for notes and data come free again.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use twill_transport::Mapping;

use super::pool::Lease;
use crate::collective::memory::Span;

/// The most data that a rank posts in one step.
pub const CHUNK: usize = 64 << 10;
/// How many steps with data, and how many in all, a rank may be ahead of the slowest. Long copies
/// are fastest if a chunk has left its readers' private caches before it is written again.
pub const CHUNKS: usize = 16;
pub const NOTES: usize = 32;

/// Data this short travels in its note's cache line.
pub const INLINE: usize = 48;
/// Lines may be fetched in pairs, so notes lie two apart.
const NOTE: usize = 128;
const PAGE: usize = 4096;
const AREA: usize = NOTES * NOTE + CHUNKS * CHUNK;

/// What a note says: its step, and how far its data is written.
#[derive(Clone, Copy)]
pub struct Mark(pub u64);

impl Mark {
    const STEP_SHIFT: u32 = 19;
    /// The rank has met an error, so its data is worthless.
    const FAILED: u64 = 1 << 18;
    /// No more data will come in this step.
    const WHOLE: u64 = 1 << 17;

    #[inline(always)]
    pub fn new(step: u64, bytes: usize, whole: bool, failed: bool) -> Self {
        let flags = if whole { Self::WHOLE } else { 0 } | if failed { Self::FAILED } else { 0 };
        Self(step << Self::STEP_SHIFT | flags | bytes as u64)
    }

    /// Whether it is of a later step than `other`, or of the same and as far on. Steps may wrap.
    #[inline(always)]
    pub fn has_reached(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0) as i64 >= 0
    }

    #[inline(always)]
    pub fn has_failed(self) -> bool {
        self.0 & Self::FAILED != 0
    }

    /// The length of the data, once all of it is there.
    #[inline(always)]
    pub fn whole_len(self) -> Option<usize> {
        (self.0 & Self::WHOLE != 0).then_some((self.0 % Self::WHOLE) as usize)
    }
}

const _: () = assert!((CHUNK as u64) < Mark::WHOLE && AREA.is_multiple_of(PAGE));

/// A number that only the collective whose turn it is uses. The turn orders the accesses.
#[derive(Default)]
pub struct Local(AtomicU64);

impl Local {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }
}

pub struct Board {
    /// A count of sleepers and a word for each rank, and then an area for each rank.
    memory: Span,
    areas: Span,
    /// Whether posting needs a fence, because some sleeper cannot interrupt the others for one.
    pub fenced: bool,
    /// This rank's latest step. The first is 1.
    pub step: Local,
    /// A step that every rank is known to have posted.
    pub common_step: Local,
    /// The latest step in which each of this rank's chunks held data.
    pub chunk_steps: [Local; CHUNKS],
    /// How often this rank has asked for a wake-up.
    pub sleeps: Local,
    _mapping: Box<dyn Mapping>,
    _lease: Lease,
}

impl Board {
    /// The bytes that a board for `ranks` takes.
    pub fn len(ranks: usize) -> usize {
        ((1 + ranks) * size_of::<AtomicU64>()).next_multiple_of(PAGE) + ranks * AREA
    }

    pub fn new(mapping: Box<dyn Mapping>, lease: Lease, ranks: usize, fenced: bool) -> Self {
        let region = mapping.region();
        assert!(region.len >= Self::len(ranks) && region.start.cast::<u128>().is_aligned());
        // SAFETY: the board keeps the mapping, and no collective outlives its communicator's board.
        let memory = unsafe { Span::new(region.start, Self::len(ranks)) };
        Self {
            memory,
            areas: memory.part(memory.len() - ranks * AREA..memory.len()),
            fenced,
            step: Local::default(),
            common_step: Local::default(),
            chunk_steps: Default::default(),
            sleeps: Local::default(),
            _mapping: mapping,
            _lease: lease,
        }
    }

    #[inline(always)]
    fn note(&self, rank: usize, step: u64) -> Span {
        self.areas.block(rank, AREA).block(step as usize % NOTES, NOTE)
    }

    #[inline(always)]
    pub fn mark(&self, rank: usize, step: u64) -> &AtomicU64 {
        // SAFETY: the word is aligned, lives as long as the board, and is only used as an atomic.
        unsafe { AtomicU64::from_ptr(self.note(rank, step).start().cast()) }
    }

    /// Where `rank` puts `len` bytes in `step`.
    #[inline(always)]
    pub fn data(&self, rank: usize, step: u64, len: usize) -> Span {
        let room = if len <= INLINE {
            self.note(rank, step).part(64 - INLINE..64)
        } else {
            self.areas
                .block(rank, AREA)
                .part(NOTES * NOTE..AREA)
                .block(step as usize % CHUNKS, CHUNK)
        };
        room.part(0..len)
    }

    /// The number of ranks that may be asleep.
    #[inline(always)]
    pub fn sleepers(&self) -> &AtomicU64 {
        self.word(0)
    }

    /// The wake-up that `rank` asks for, or 0.
    pub fn wish(&self, rank: usize) -> &AtomicU64 {
        self.word(1 + rank)
    }

    #[inline(always)]
    fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: as in `mark`.
        unsafe { AtomicU64::from_ptr(self.memory.block(index, size_of::<u64>()).start().cast()) }
    }
}
