//! A ring: the buffers of a shared segment in which ranks publish, step after step.
//!
//! Ranks go through numbered *steps* together. In each, every rank publishes a header, with or
//! without data, which any other may read. Publishing a step shows that the rank has finished with
//! all earlier ones, which frees their headers and chunks for reuse.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed},
};

use twill_transport::cache::LINE;

use crate::collective::memory::Span;

/// Data this short is in its header's cache line.
pub const INLINE: usize = 48;
/// Lines may be fetched in pairs, so headers lie two apart.
const HEADER_STRIDE: usize = 2 * LINE;
pub const PAGE: usize = 4096;

/// How each rank's area is divided: a page of headers, and then chunks.
#[derive(Clone, Copy)]
pub struct Geometry {
    /// How many steps in all, and how many with data, fit at once. Both are powers of two.
    headers: usize,
    chunks: usize,
    /// The most data that a rank publishes in one step.
    chunk: usize,
    /// Whether two ranks swap their areas at every step.
    swaps: bool,
}

impl Geometry {
    /// Lets a rank run ahead of the slowest. Long copies are fastest if a chunk has left its
    /// readers' private caches before it is written again.
    pub const RING: Self = Self { headers: 32, chunks: 16, chunk: 64 << 10, swaps: false };

    /// For two ranks that both read in every step. Each writes where it has just read, so a cache
    /// line crosses between the cores once for each use, where in a ring it has to come back first.
    pub const BOUNCE: Self = Self { headers: 1, chunks: 1, chunk: 64 << 10, swaps: true };

    pub const fn area(self) -> usize {
        PAGE + self.chunks * self.chunk
    }
}

const _: () = assert!(
    (Geometry::RING.chunk as u64) < Flag::WHOLE && Geometry::RING.headers * HEADER_STRIDE <= PAGE
);

/// What comes before inline data.
#[repr(C)]
pub struct Header {
    pub flag: AtomicU64,
    /// A digest of the writer's call and lengths. The release of the flag publishes it.
    pub signature: AtomicU64,
}

const _: () = assert!(size_of::<Header>() + INLINE <= LINE);

/// A header's step, and how much of its data is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Flag(pub u64);

impl Flag {
    const STEP_SHIFT: u32 = 19;
    /// The rank has had an error, so its data is invalid.
    const FAILED: u64 = 1 << 18;
    /// No more data will come in this step.
    const WHOLE: u64 = 1 << 17;
    /// As the bytes to wait for: all that will come.
    pub const ALL: usize = Self::WHOLE as usize;

    #[inline(always)]
    pub fn new(step: u64, bytes: usize, whole: bool, failed: bool) -> Self {
        let flags = if whole { Self::WHOLE } else { 0 } | if failed { Self::FAILED } else { 0 };
        Self(step << Self::STEP_SHIFT | flags | bytes as u64)
    }

    /// The flag in `word`, if it is of a later step than `step`, or has as many `bytes`. Steps may
    /// wrap.
    #[inline(always)]
    pub fn reached(word: &AtomicU64, step: u64, bytes: usize) -> Option<Self> {
        // Pairs with the release in `Cursor::store_flag`.
        let flag = word.load(Acquire);
        (flag.wrapping_sub(Self::new(step, bytes, false, false).0) as i64 >= 0)
            .then_some(Self(flag))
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

/// A number that only the collective whose turn it is uses. The turn orders the accesses.
#[derive(Default)]
pub struct TurnCell(AtomicU64);

impl TurnCell {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }
}

pub struct Ring {
    areas: Span,
    geometry: Geometry,
    /// The length of one area.
    area: usize,
    /// This rank's latest step. The first is 1.
    step: TurnCell,
    /// A step that every rank is known to have published.
    pub common_step: TurnCell,
    /// The latest step in which each of this rank's chunks held data.
    chunk_steps: [TurnCell; Geometry::RING.chunks],
}

impl Ring {
    /// `areas` has one area for each rank.
    pub fn new(areas: Span, geometry: Geometry) -> Self {
        assert!(!areas.is_absent());
        let (step, common_step, chunk_steps) = Default::default();
        Self { areas, geometry, area: geometry.area(), step, common_step, chunk_steps }
    }

    /// The most data that a rank publishes in one step.
    #[inline(always)]
    pub fn chunk(&self) -> usize {
        self.geometry.chunk
    }

    #[inline(always)]
    pub fn swaps(&self) -> bool {
        self.geometry.swaps
    }

    /// Numbers the next step, which has `len` bytes. If its buffers may still be in use, also
    /// returns the step that all must publish first.
    #[inline(always)]
    pub fn next_step(&self, len: usize) -> (u64, Option<u64>) {
        let step = self.step.get() + 1;
        self.step.set(step);
        if self.swaps() {
            return (step, None);
        }
        let mut overwritten = step.saturating_sub(self.geometry.headers as u64);
        if len > INLINE {
            let chunk_step = &self.chunk_steps[step as usize % self.chunk_steps.len()];
            overwritten = overwritten.max(chunk_step.get());
            chunk_step.set(step);
        }
        let in_use = overwritten != 0 && self.common_step.get() <= overwritten;
        (step, in_use.then_some(overwritten + 1))
    }

    /// Where in `areas` the header and the chunk of `rank` begin in `step`.
    #[inline(always)]
    fn offsets(&self, rank: usize, step: u64) -> (usize, usize) {
        let (Geometry { headers, chunks, chunk, swaps }, step) = (self.geometry, step as usize);
        let area = (rank ^ (step & usize::from(swaps))) * self.area;
        (area + (step & (headers - 1)) * HEADER_STRIDE, area + PAGE + (step & (chunks - 1)) * chunk)
    }

    #[inline(always)]
    pub fn header(&self, rank: usize, step: u64) -> &Header {
        // SAFETY: the areas are there, and the words are aligned, live as long as the segment, and
        // are only used as atomics.
        unsafe { &*self.areas.at(self.offsets(rank, step).0, size_of::<Header>()).start().cast() }
    }

    /// Where `rank` puts `len` bytes in `step`.
    #[inline(always)]
    pub fn data(&self, rank: usize, step: u64, len: usize) -> Span {
        debug_assert!(len <= self.geometry.chunk);
        let (header, chunk) = self.offsets(rank, step);
        // SAFETY: `new` has checked that the areas are there.
        unsafe { self.areas.at(if len <= INLINE { header + LINE - INLINE } else { chunk }, len) }
    }
}
