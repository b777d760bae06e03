//! The memory that algorithms work on: the caller's buffers in packed form, and scratch space.
//!
//! A [`Span`] carries no lifetime, since messages in flight refer to it. As with a [`Buffer`], every
//! way to make one is unsafe, and the contract of [`Span::new`] covers all that is then done with it.

use std::{
    cell::RefCell,
    ops::{Deref, Range},
    slice::{from_raw_parts, from_raw_parts_mut},
    sync::Arc,
};

use twill_transport::{Region, cache, copy_short};

use super::subteam::Subteam;
use crate::{Buffer, Result, Scatter, fallible, op::Reduction};

/// Contiguous bytes, which may be [absent](Self::absent).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: the contract of `new` holds on any thread.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    pub const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0 };

    /// # Safety
    /// The bytes stay valid for as long as any span, buffer or transfer that comes from this one is
    /// used. None of those writes a byte while anything else uses it, and two that are combined are
    /// the same or apart.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// The memory of `buffer`, if it is in one piece.
    ///
    /// # Safety
    /// As for [`Self::new`].
    #[inline(always)]
    pub unsafe fn of(buffer: &Buffer) -> Option<Self> {
        buffer.region().map(|region| Self { start: region.start, len: region.len })
    }

    /// Has a length but no memory, so that a call that has failed can go through its steps.
    /// Whatever is done with it does nothing.
    pub fn absent(len: usize) -> Self {
        Self { start: std::ptr::null_mut(), len }
    }

    #[inline(always)]
    pub fn is_absent(self) -> bool {
        self.start.is_null()
    }

    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        let offset = if self.is_absent() { 0 } else { range.start };
        Self { start: self.start.wrapping_add(offset), len: range.end - range.start }
    }

    /// The `len` bytes from `start` on. Shared segments use it, to save the test in [`Self::part`].
    ///
    /// # Safety
    /// The span is not absent.
    #[inline(always)]
    pub unsafe fn at(self, start: usize, len: usize) -> Self {
        assert!(start <= self.len && len <= self.len - start);
        Self { start: self.start.wrapping_add(start), len }
    }

    /// Block `index`, where all have `len` bytes.
    #[inline(always)]
    pub fn block(self, index: usize, len: usize) -> Self {
        self.part(index * len..(index + 1) * len)
    }

    #[inline(always)]
    pub fn buffer(self) -> Buffer {
        if self.is_absent() {
            return discarding(self.len);
        }
        // SAFETY: the contract of `new`.
        unsafe { Buffer::contiguous(self.start, self.len) }
    }

    #[inline(always)]
    pub fn copy_from(self, source: Self) {
        assert_eq!(self.len, source.len);
        if self != source && !self.is_absent() && !source.is_absent() {
            // SAFETY: the contract of `new`.
            unsafe { self.start.copy_from(source.start, self.len) };
        }
    }

    /// As [`Self::copy_from`], with no call for a few bytes.
    ///
    /// # Safety
    /// Neither span is absent, and they do not overlap.
    #[inline(always)]
    pub unsafe fn fill_from(self, source: Self) {
        assert_eq!(self.len, source.len);
        // SAFETY: both are valid for that length, and apart.
        let (to, from) = unsafe {
            (from_raw_parts_mut(self.start, self.len), from_raw_parts(source.start, self.len))
        };
        if self.len <= 32 { copy_short(to, from) } else { to.copy_from_slice(from) }
    }

    /// Starts to take these cache lines from other cores, so that a later store need not wait.
    #[inline(always)]
    pub fn prefetch_for_write(self) {
        for offset in (0..self.len).step_by(cache::LINE) {
            cache::prefetch_for_write(self.start.wrapping_add(offset));
        }
    }

    pub fn set(self, bytes: &[u8]) {
        self.copy_from(Self { start: bytes.as_ptr().cast_mut(), len: bytes.len() });
    }

    pub fn get(self, bytes: &mut [u8]) {
        Self { start: bytes.as_mut_ptr(), len: bytes.len() }.copy_from(self);
    }

    /// Fills the span with the bytes of `source` from `offset` on.
    #[inline(always)]
    pub fn load(self, source: &Buffer, offset: usize) {
        match source.region() {
            Some(region) => self.copy_from(Self::within(region, offset, self.len)),
            None if self.is_absent() => {}
            // SAFETY: the contract of `new`.
            None => source.read(offset, unsafe { from_raw_parts_mut(self.start, self.len) }),
        }
    }

    /// Stores the span in `target` from `offset` on.
    #[inline(always)]
    pub fn store(self, target: &Buffer, offset: usize) {
        match target.region() {
            Some(region) => Self::within(region, offset, self.len).copy_from(self),
            None if self.is_absent() => {}
            // SAFETY: the contract of `new`.
            None => target.write(offset, unsafe { from_raw_parts(self.start, self.len) }),
        }
    }

    /// Part of a buffer's memory, for one copy.
    #[inline(always)]
    fn within(Region { start, len }: Region, offset: usize, bytes: usize) -> Self {
        Self { start, len }.part(offset..offset + bytes)
    }

    /// Sets the span, which may be one of the operands, to `left op right`.
    #[inline(always)]
    pub fn combine(self, reduction: &Reduction, left: Self, right: Self) -> Result<()> {
        assert!(left.len == self.len && right.len == self.len && reduction.divides(self.len));
        if self.is_absent() || left.is_absent() || right.is_absent() {
            return Ok(());
        }
        // SAFETY: the lengths were checked, and the contract of `new` covers the rest.
        unsafe { reduction.try_combine(self.start, left.start, right.start, self.len) }
    }
}

/// Holds no bytes: it reads as zeros, and drops what is written.
struct Discard;

impl Scatter for Discard {
    unsafe fn pack(&self, _: *const u8, _: usize, out: &mut [u8]) {
        out.fill(0);
    }

    unsafe fn unpack(&self, _: *mut u8, _: usize, _: &[u8]) {}
}

#[cold]
fn discarding(len: usize) -> Buffer {
    // SAFETY: it touches no memory.
    unsafe { Buffer::scattered(std::ptr::null(), len, Arc::new(Discard)) }
}

/// Each thread keeps a few scratch areas, so that a repeated collective does not allocate.
const KEPT_AREAS: usize = 4;
const LARGEST_KEPT: usize = 8 << 20;
/// It also keeps one large area, which `malloc` would map anew each time, and an adapter register. But
/// only from the second that is needed within this many areas, and for as long as that goes on.
const LARGE_INTERVAL: u32 = 64;
const LARGEST_REPEATED: usize = 256 << 20;

struct Spare {
    small: Vec<Vec<u128>>,
    large: Option<Vec<u128>>,
    /// The areas that have been given back since the last large one.
    since_large: u32,
}

thread_local! {
    static SPARE: RefCell<Spare> =
        const { RefCell::new(Spare { small: Vec::new(), large: None, since_large: u32::MAX }) };
}

/// A span with its own memory, or one that borrows the caller's.
pub(super) struct Scratch {
    span: Span,
    memory: Option<Vec<u128>>,
}

impl Scratch {
    /// With no memory for it, the call fails and the span is absent.
    ///
    /// # Safety
    /// As for [`Span::new`]. The bytes are valid until this is dropped.
    #[inline(always)]
    pub unsafe fn new(team: Subteam<'_>, len: usize) -> Self {
        if len == 0 { Self::borrowing(Span::EMPTY) } else { Self::owning(team, len) }
    }

    fn owning(team: Subteam<'_>, len: usize) -> Self {
        let words = len.div_ceil(size_of::<u128>());
        let take = |spare: &mut Spare| {
            if len > LARGEST_KEPT { spare.large.take() } else { spare.small.pop() }
        };
        let spare = SPARE.try_with(|spare| take(&mut spare.borrow_mut())).ok().flatten();
        match spare
            .filter(|memory| memory.len() >= words)
            .map_or_else(|| fallible::zeroed(words), Ok)
        {
            Ok(mut memory) => {
                Self { span: Span { start: memory.as_mut_ptr().cast(), len }, memory: Some(memory) }
            }
            Err(error) => {
                team.call.fail(error);
                Self::borrowing(Span::absent(len))
            }
        }
    }

    #[inline(always)]
    pub fn borrowing(span: Span) -> Self {
        Self { span, memory: None }
    }

    /// The bytes of `buffer`, which are copied only if they lie scattered.
    ///
    /// # Safety
    /// As for [`Self::new`].
    #[inline(always)]
    pub unsafe fn reading(team: Subteam<'_>, buffer: &Buffer) -> Self {
        // SAFETY: the caller's promise.
        let packed = unsafe { Self::writing(team, buffer) };
        if packed.memory.is_some() {
            packed.load(buffer, 0);
        }
        packed
    }

    /// A place for the bytes of `buffer`, to be followed by [`Self::write_back`].
    ///
    /// # Safety
    /// As for [`Self::new`].
    #[inline(always)]
    pub unsafe fn writing(team: Subteam<'_>, buffer: &Buffer) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Span::of(buffer).map_or_else(|| Self::new(team, buffer.len()), Self::borrowing) }
    }

    #[inline(always)]
    pub fn write_back(&self, buffer: &Buffer) {
        if self.memory.is_some() {
            self.store(buffer, 0);
        }
    }

    fn recycle(memory: Vec<u128>) {
        let _ = SPARE.try_with(|spare| {
            let (spare, len) = (&mut *spare.borrow_mut(), size_of_val(&memory[..]));
            if len > LARGEST_KEPT {
                let is_repeated = std::mem::take(&mut spare.since_large) < LARGE_INTERVAL;
                spare.large = (is_repeated && len <= LARGEST_REPEATED).then_some(memory);
                return;
            }
            spare.since_large = spare.since_large.saturating_add(1);
            if spare.since_large == LARGE_INTERVAL {
                spare.large = None;
            }
            if spare.small.len() < KEPT_AREAS {
                spare.small.push(memory);
            }
        });
    }
}

impl Deref for Scratch {
    type Target = Span;

    #[inline(always)]
    fn deref(&self) -> &Span {
        &self.span
    }
}

impl Drop for Scratch {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take() {
            Self::recycle(memory);
        }
    }
}

/// A scattered buffer's bytes from some offset on.
struct Tail(Buffer, usize);

impl Scatter for Tail {
    unsafe fn pack(&self, _: *const u8, offset: usize, out: &mut [u8]) {
        self.0.read(self.1 + offset, out);
    }

    unsafe fn unpack(&self, _: *mut u8, offset: usize, data: &[u8]) {
        self.0.write(self.1 + offset, data);
    }
}

/// The bytes of `buffer` in `range`, which is cut off at the buffer's end.
#[inline]
pub(crate) fn part(buffer: &Buffer, range: Range<usize>) -> Buffer {
    let start = range.start.min(buffer.len());
    let len = range.end.min(buffer.len()) - start;
    // SAFETY: the bytes are among those of `buffer`, and are used under its contract.
    unsafe {
        match buffer.region() {
            Some(region) => Buffer::contiguous(region.start.add(start), len),
            None => Buffer::scattered(std::ptr::null(), len, Arc::new(Tail(buffer.clone(), start))),
        }
    }
}

/// `whole` in consecutive parts of `lengths`.
pub(crate) fn cut(whole: &Buffer, lengths: impl Iterator<Item = usize>) -> Vec<Buffer> {
    let mut at = 0;
    let next = |len| {
        at += len;
        part(whole, at - len..at)
    };
    lengths.map(next).collect()
}

/// Copies as many bytes as both buffers have.
pub(crate) fn copy(target: &Buffer, source: &Buffer) {
    const PIECE: usize = 4 << 10;
    let len = source.len().min(target.len());
    match (target.region(), source.region()) {
        (Some(target), _) => Span::within(target, 0, len).load(source, 0),
        (None, Some(source)) => Span::within(source, 0, len).store(target, 0),
        (None, None) => {
            let mut piece = [0; PIECE];
            for range in pieces(len, PIECE) {
                source.read(range.start, &mut piece[..range.len()]);
                target.write(range.start, &piece[..range.len()]);
            }
        }
    }
}

/// `0..len` in ranges of `step`, of which the last may be shorter. There is always one, so that
/// a rank with no data takes a step with those that have some.
#[inline(always)]
pub(super) fn pieces(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let from = move |start: usize| start..len.min(start + step);
    std::iter::successors(Some(from(0)), move |last| (last.end < len).then(|| from(last.end)))
}

/// A buffer for each rank.
#[derive(Clone, Copy)]
pub(super) enum Blocks<'a> {
    /// One after another, each of this length until the buffer ends.
    Even(&'a Buffer, usize),
    Listed(&'a [Buffer]),
}

impl<'a> Blocks<'a> {
    /// `whole` in `count` blocks, cut between units.
    #[inline]
    pub fn shares(whole: &'a Buffer, count: usize, unit: usize) -> Self {
        Self::Even(whole, (whole.len() / unit).div_ceil(count) * unit)
    }

    #[inline]
    pub fn get(self, rank: usize) -> Buffer {
        match self {
            Self::Even(whole, each) => part(whole, rank * each..(rank + 1) * each),
            Self::Listed(list) => list[rank].clone(),
        }
    }

    #[inline]
    pub fn len(self, rank: usize) -> usize {
        match self {
            Self::Even(whole, each) => whole.len().saturating_sub(rank * each).min(each),
            Self::Listed(list) => list[rank].len(),
        }
    }

    /// The lengths, unless the total and the number of ranks imply them.
    pub fn listed_lengths(self) -> Option<impl Iterator<Item = usize>> {
        match self {
            Self::Even(..) => None,
            Self::Listed(list) => Some(list.iter().map(Buffer::len)),
        }
    }

    pub fn total(self) -> usize {
        match self {
            Self::Even(whole, _) => whole.len(),
            Self::Listed(list) => list.iter().map(Buffer::len).sum(),
        }
    }

    /// The buffer that holds the block of `rank`, and where in it the block starts.
    #[inline(always)]
    pub fn locate(self, rank: usize) -> (&'a Buffer, usize) {
        match self {
            Self::Even(whole, each) => (whole, whole.len().min(rank * each)),
            Self::Listed(list) => (&list[rank], 0),
        }
    }

    /// Copies the blocks of `ranks`, in that order, between their places and `packed`.
    pub fn copy_packed(
        self,
        direction: Direction,
        ranks: impl Iterator<Item = usize>,
        packed: Span,
    ) {
        ranks.fold(0, |at, rank| {
            let (buffer, offset) = self.locate(rank);
            let piece = packed.part(at..at + self.len(rank));
            match direction {
                Direction::Out => piece.load(buffer, offset),
                Direction::In => piece.store(buffer, offset),
            }
            at + piece.len()
        });
    }
}

/// Whether data comes into the memory at hand or goes out of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    In,
    Out,
}

impl Direction {
    pub fn reversed(self) -> Self {
        if self == Self::In { Self::Out } else { Self::In }
    }
}
