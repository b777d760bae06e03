//! Copies any range of packed bytes to or from its places in memory.

use std::ops::Range;
use std::ptr::{self, with_exposed_provenance_mut};

use super::Datatype;
use super::derived::Map;
use super::layout::Shape;
use crate::Scatter;

/// What happens to each run of bytes, in packed order.
trait Visitor {
    fn run(&mut self, address: usize, len: usize);

    #[inline(always)]
    fn runs(&mut self, mut address: usize, len: usize, stride: isize, count: usize) {
        for _ in 0..count {
            self.run(address, len);
            address = address.wrapping_add_signed(stride);
        }
    }
}

impl<F: FnMut(isize, usize)> Visitor for F {
    fn run(&mut self, address: usize, len: usize) {
        self(address as isize, len);
    }
}

/// `count` runs of `len` bytes, `stride` apart. Neither `count` nor `len` is zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Runs {
    pub offset: usize,
    pub len: usize,
    pub stride: isize,
    pub count: usize,
}

impl Runs {
    /// Copies the runs, whose offsets count from `base`, to `packed` if `PACK` and otherwise from it.
    ///
    /// # Safety
    /// Both sides are valid for that, and do not overlap.
    #[inline]
    pub(crate) unsafe fn copy<const PACK: bool>(self, base: *mut u8, packed: *mut u8) {
        let first = base.expose_provenance().wrapping_add(self.offset);
        Copier::<PACK>(packed).runs(first, self.len, self.stride, self.count);
    }
}

struct ByRuns<F>(F);

impl<F: FnMut(Runs)> Visitor for ByRuns<F> {
    fn run(&mut self, address: usize, len: usize) {
        self.runs(address, len, len as isize, 1);
    }

    fn runs(&mut self, offset: usize, len: usize, stride: isize, count: usize) {
        self.0(Runs { offset, len, stride, count });
    }
}

impl Datatype {
    /// Visits the places of the `packed` bytes of an array at the offset `base`. Offsets wrap.
    pub(crate) fn for_each_runs(&self, base: usize, packed: Range<usize>, visit: impl FnMut(Runs)) {
        self.map().walk(base, packed.start, packed.len(), &mut ByRuns(visit));
    }
}

/// Copies between memory and the packed bytes at the pointer, which it advances.
struct Copier<const PACK: bool>(*mut u8);

impl<const PACK: bool> Copier<PACK> {
    /// Copies runs of `N` bytes, unrolled by four.
    #[inline(always)]
    fn exact<const N: usize>(&mut self, mut at: usize, stride: isize, count: usize) {
        let mut packed = self.0;
        let mut step = |at: &mut usize| {
            Self::copy(*at, packed, N);
            (*at, packed) = (at.wrapping_add_signed(stride), packed.wrapping_add(N));
        };
        (0..count / 4).for_each(|_| (0..4).for_each(|_| step(&mut at)));
        (0..count % 4).for_each(|_| step(&mut at));
        self.0 = packed;
    }

    /// Copies runs whose length is from `N` to twice that, as two moves that may overlap.
    #[inline(always)]
    fn short<const N: usize>(&mut self, mut at: usize, len: usize, stride: isize, count: usize) {
        let mut packed = self.0;
        for _ in 0..count {
            Self::copy(at, packed, N);
            Self::copy(at + (len - N), packed.wrapping_add(len - N), N);
            packed = packed.wrapping_add(len);
            at = at.wrapping_add_signed(stride);
        }
        self.0 = packed;
    }

    #[inline(always)]
    fn copy(address: usize, packed: *mut u8, len: usize) {
        let memory = with_exposed_provenance_mut(address);
        let (from, to) = if PACK { (memory, packed) } else { (packed, memory) };
        // SAFETY: whatever makes a copier is unsafe, and its contract covers every run.
        unsafe { ptr::copy_nonoverlapping(from, to, len) };
    }
}

impl<const PACK: bool> Visitor for Copier<PACK> {
    #[inline(always)]
    fn run(&mut self, address: usize, len: usize) {
        self.runs(address, len, 0, 1);
    }

    #[inline(always)]
    fn runs(&mut self, mut address: usize, len: usize, stride: isize, count: usize) {
        match len {
            1 => self.exact::<1>(address, stride, count),
            4 => self.exact::<4>(address, stride, count),
            8 => self.exact::<8>(address, stride, count),
            16 => self.exact::<16>(address, stride, count),
            2..4 => self.short::<2>(address, len, stride, count),
            5..8 => self.short::<4>(address, len, stride, count),
            9..16 => self.short::<8>(address, len, stride, count),
            17..32 => self.short::<16>(address, len, stride, count),
            32..=64 => self.short::<32>(address, len, stride, count),
            _ => {
                for _ in 0..count {
                    Self::copy(address, self.0, len);
                    self.0 = self.0.wrapping_add(len);
                    address = address.wrapping_add_signed(stride);
                }
            }
        }
    }
}

/// Visits `len` packed bytes of the shape at `at`, after skipping `skip`. `len` is not zero.
#[inline(always)]
fn walk(shape: &Shape, at: usize, skip: usize, len: usize, visitor: &mut impl Visitor) {
    match shape {
        Shape::Run(_) => visitor.run(at.wrapping_add(skip), len),
        Shape::Repeat(repeat) => walk_repeat(&repeat.item, repeat.stride, at, skip, len, visitor),
        Shape::List(list) => walk_list(&list.entries, at, skip, len, visitor),
    }
}

fn walk_list(
    entries: &[super::layout::Entry],
    at: usize,
    mut skip: usize,
    mut len: usize,
    visitor: &mut impl Visitor,
) {
    let first = if skip == 0 { 0 } else { entries.partition_point(|e| e.before <= skip) - 1 };
    skip -= entries[first].before;
    for entry in &entries[first..] {
        let part = len.min(entry.shape.size() - skip);
        walk(&entry.shape, at.wrapping_add_signed(entry.offset), skip, part, visitor);
        (skip, len) = (0, len - part);
        if len == 0 {
            break;
        }
    }
}

fn walk_repeat(
    item: &Shape,
    stride: isize,
    mut at: usize,
    mut skip: usize,
    mut len: usize,
    visitor: &mut impl Visitor,
) {
    let size = item.size();
    let advanced = |at: usize, items: usize| at.wrapping_add(items.wrapping_mul(stride as usize));
    if skip != 0 {
        (at, skip) = (advanced(at, skip / size), skip % size);
    }
    while len != 0 {
        if skip == 0 && len >= size && matches!(item, Shape::Run(_)) {
            let whole = len / size;
            visitor.runs(at, size, stride, whole);
            (at, len) = (advanced(at, whole), len - whole * size);
        } else {
            let part = len.min(size - skip);
            walk(item, at, skip, part, visitor);
            (at, skip, len) = (advanced(at, 1), 0, len - part);
        }
    }
}

impl Map {
    /// Walks an array of items at `base`.
    fn walk(&self, base: usize, skip: usize, len: usize, visitor: &mut impl Visitor) {
        let at = base.wrapping_add_signed(self.layout.offset);
        match len {
            0 => {}
            _ if self.is_contiguous(2) => visitor.run(at.wrapping_add(skip), len),
            _ => walk_repeat(&self.layout.shape, self.extent(), at, skip, len, visitor),
        }
    }

    pub fn for_each_run(&self, len: usize, mut visit: impl FnMut(isize, usize)) {
        self.walk(0, 0, len, &mut visit);
    }
}

impl Scatter for Map {
    fn first_offset(&self) -> Option<isize> {
        Some(self.layout.offset)
    }

    unsafe fn pack(&self, base: *const u8, offset: usize, out: &mut [u8]) {
        let mut copier = Copier::<true>(out.as_mut_ptr());
        self.walk(base.expose_provenance(), offset, out.len(), &mut copier);
    }

    unsafe fn unpack(&self, base: *mut u8, offset: usize, data: &[u8]) {
        let mut copier = Copier::<false>(data.as_ptr().cast_mut());
        self.walk(base.expose_provenance(), offset, data.len(), &mut copier);
    }
}
