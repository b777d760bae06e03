//! The memory that algorithms work on: the caller's buffers in packed form, and scratch space.
//!
//! A [`Span`] carries no lifetime, since messages in flight refer to it. The algorithms keep one
//! rule in its place: they await every transfer before its memory goes out of scope, errors or not.

use std::{
    cell::RefCell,
    ops::{Deref, Range},
    slice::{from_raw_parts, from_raw_parts_mut},
    sync::Arc,
};

use twill_transport::{cache, copy_short};

use crate::{Buffer, Scatter, op::Reduction};

/// Bytes that lie side by side.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: the memory belongs to one collective, which one thread polls at a time.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    pub const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0 };

    /// # Safety
    /// The bytes stay valid for as long as the span or a copy of it is used.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// The memory of `buffer`, if it is in one piece.
    #[inline(always)]
    pub fn of(buffer: &Buffer) -> Option<Self> {
        buffer.region().map(|region| Self { start: region.start, len: region.len })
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
        Self { start: self.start.wrapping_add(range.start), len: range.end - range.start }
    }

    /// The `len` bytes from `start` on.
    #[inline(always)]
    pub fn at(self, start: usize, len: usize) -> Self {
        self.part(start..start + len)
    }

    /// Block `index`, where all have `len` bytes.
    #[inline(always)]
    pub fn block(self, index: usize, len: usize) -> Self {
        self.part(index * len..(index + 1) * len)
    }

    #[inline(always)]
    pub fn buffer(self) -> Buffer {
        // SAFETY: the module's rule.
        unsafe { Buffer::contiguous(self.start, self.len) }
    }

    #[inline(always)]
    pub fn copy_from(self, source: Self) {
        assert_eq!(self.len, source.len);
        if self != source {
            // SAFETY: both are valid for that length.
            unsafe { self.start.copy_from(source.start, self.len) };
        }
    }

    /// As [`Self::copy_from`] for spans that do not overlap, with no call for a few bytes.
    #[inline(always)]
    pub fn fill_from(self, source: Self) {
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
        // SAFETY: the span is valid, and this collective alone writes it.
        source.read(offset, unsafe { from_raw_parts_mut(self.start, self.len) });
    }

    /// Stores the span in `target` from `offset` on.
    #[inline(always)]
    pub fn store(self, target: &Buffer, offset: usize) {
        // SAFETY: the span is valid, and nothing writes it meanwhile.
        target.write(offset, unsafe { from_raw_parts(self.start, self.len) });
    }

    /// Sets the span, which may be one of the operands, to `left op right`.
    #[inline(always)]
    pub fn combine(self, reduction: &Reduction, left: Self, right: Self) {
        assert!(left.len == self.len && right.len == self.len);
        // SAFETY: the lengths agree, and algorithms cut their data only between units.
        unsafe { reduction.combine(self.start, left.start, right.start, self.len) };
    }
}

/// Each thread keeps a few scratch areas, so that a repeated collective does not allocate.
const KEPT_AREAS: usize = 4;
const LARGEST_KEPT: usize = 8 << 20;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u128>>> = const { RefCell::new(Vec::new()) };
}

/// A span with its own memory, or one that stands in the caller's.
pub(super) struct Scratch {
    span: Span,
    memory: Option<Vec<u128>>,
}

impl Scratch {
    #[inline(always)]
    pub fn new(len: usize) -> Self {
        if len == 0 { Self::borrowing(Span::EMPTY) } else { Self::owning(len) }
    }

    fn owning(len: usize) -> Self {
        let words = len.div_ceil(size_of::<u128>());
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
        let mut memory =
            spare.filter(|memory| memory.len() >= words).unwrap_or_else(|| vec![0; words]);
        Self { span: Span { start: memory.as_mut_ptr().cast(), len }, memory: Some(memory) }
    }

    #[inline(always)]
    pub fn borrowing(span: Span) -> Self {
        Self { span, memory: None }
    }

    /// The bytes of `buffer`, which are copied only if they lie scattered.
    #[inline(always)]
    pub fn reading(buffer: &Buffer) -> Self {
        let packed = Self::writing(buffer);
        if packed.memory.is_some() {
            packed.load(buffer, 0);
        }
        packed
    }

    /// A place for the bytes of `buffer`, to be followed by [`Self::write_back`].
    #[inline(always)]
    pub fn writing(buffer: &Buffer) -> Self {
        Span::of(buffer).map_or_else(|| Self::new(buffer.len()), Self::borrowing)
    }

    #[inline(always)]
    pub fn write_back(&self, buffer: &Buffer) {
        if self.memory.is_some() {
            self.store(buffer, 0);
        }
    }

    fn recycle(memory: Vec<u128>) {
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < KEPT_AREAS && size_of_val(&memory[..]) <= LARGEST_KEPT {
                spare.push(memory);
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
pub(super) fn part(buffer: &Buffer, range: Range<usize>) -> Buffer {
    let (start, end) = (range.start.min(buffer.len()), range.end.min(buffer.len()));
    // SAFETY: the bytes are among those of `buffer`, and are lent on its terms.
    unsafe {
        match buffer.region() {
            Some(region) => Buffer::contiguous(region.start.add(start), end - start),
            None => Buffer::scattered(
                std::ptr::null(),
                end - start,
                Arc::new(Tail(buffer.clone(), start)),
            ),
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
pub(super) fn copy(target: &Buffer, source: &Buffer) {
    const PIECE: usize = 16 << 10;
    let len = source.len().min(target.len());
    match (target.region(), source.region()) {
        (Some(_), Some(_)) => {
            Scratch::writing(target).part(0..len).copy_from(Scratch::reading(source).part(0..len));
        }
        (Some(_), None) => Scratch::writing(target).part(0..len).load(source, 0),
        (None, Some(_)) => Scratch::reading(source).part(0..len).store(target, 0),
        (None, None) => {
            let scratch = Scratch::new(len.min(PIECE));
            for range in pieces(len, PIECE) {
                scratch.part(0..range.len()).load(source, range.start);
                scratch.part(0..range.len()).store(target, range.start);
            }
        }
    }
}

/// `0..len` in ranges of `step`, of which the last may be shorter.
#[inline(always)]
pub(super) fn pieces(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let from = move |start: usize| (start < len).then(|| start..len.min(start + step));
    std::iter::successors(from(0), move |last| from(last.end))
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
    pub fn shuttle(self, way: Way, ranks: impl Iterator<Item = usize>, packed: Span) {
        ranks.fold(0, |at, rank| {
            let (buffer, offset) = self.locate(rank);
            let piece = packed.part(at..at + self.len(rank));
            match way {
                Way::Out => piece.load(buffer, offset),
                Way::In => piece.store(buffer, offset),
            }
            at + piece.len()
        });
    }
}

/// Whether data comes into the memory at hand or goes out of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    In,
    Out,
}

impl Way {
    pub fn reversed(self) -> Self {
        if self == Self::In { Self::Out } else { Self::In }
    }
}
