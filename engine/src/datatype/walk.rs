//! Copies any range of packed bytes to or from its places in memory.

use std::ops::Range;
use std::ptr::{self, with_exposed_provenance_mut};

use super::Datatype;
use super::derived::Map;
use super::layout::{Entry, List, Shape};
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

    /// Runs of `len` bytes at the offsets of `entries`.
    #[inline(always)]
    fn scattered(&mut self, address: usize, len: usize, entries: &[Entry]) {
        entries.iter().for_each(|it| self.run(address.wrapping_add_signed(it.offset), len));
    }

    /// `count` records of `size` packed bytes, `stride` apart, whose `fields` are runs.
    #[inline(always)]
    fn records(
        &mut self,
        mut address: usize,
        fields: &[Entry],
        _size: usize,
        stride: isize,
        count: usize,
    ) {
        for _ in 0..count {
            fields
                .iter()
                .for_each(|it| self.run(address.wrapping_add_signed(it.offset), it.shape.size()));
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
    /// Copies `len` bytes between each of `places` and the packed bytes, which are `step` apart. The
    /// length is looked at once, so that each copy is one or two moves.
    #[inline(always)]
    fn each(packed: *mut u8, step: usize, len: usize, places: impl Iterator<Item = usize>) {
        match len {
            1 => Self::exact::<1>(packed, step, places),
            4 => Self::exact::<4>(packed, step, places),
            8 => Self::exact::<8>(packed, step, places),
            16 => Self::exact::<16>(packed, step, places),
            2..4 => Self::short::<2>(packed, step, len, places),
            5..8 => Self::short::<4>(packed, step, len, places),
            9..16 => Self::short::<8>(packed, step, len, places),
            17..32 => Self::short::<16>(packed, step, len, places),
            32..=64 => Self::short::<32>(packed, step, len, places),
            _ => places
                .enumerate()
                .for_each(|(n, at)| Self::copy(at, packed.wrapping_add(n * step), len)),
        }
    }

    #[inline(always)]
    fn exact<const N: usize>(packed: *mut u8, step: usize, places: impl Iterator<Item = usize>) {
        places.enumerate().for_each(|(n, at)| Self::copy(at, packed.wrapping_add(n * step), N));
    }

    /// For a length from `N` to twice that: two moves that may overlap.
    #[inline(always)]
    fn short<const N: usize>(
        mut packed: *mut u8,
        step: usize,
        len: usize,
        places: impl Iterator<Item = usize>,
    ) {
        for at in places {
            Self::copy(at, packed, N);
            Self::copy(at + (len - N), packed.wrapping_add(len - N), N);
            packed = packed.wrapping_add(step);
        }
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
    fn runs(&mut self, address: usize, len: usize, stride: isize, count: usize) {
        Self::each(self.0, len, len, strided(address, stride, count));
        self.0 = self.0.wrapping_add(len * count);
    }

    #[inline(never)]
    fn scattered(&mut self, address: usize, len: usize, entries: &[Entry]) {
        Self::each(
            self.0,
            len,
            len,
            entries.iter().map(|it| address.wrapping_add_signed(it.offset)),
        );
        self.0 = self.0.wrapping_add(len * entries.len());
    }

    /// Goes field by field through as many records as stay in the nearest cache.
    #[inline(never)]
    fn records(
        &mut self,
        address: usize,
        fields: &[Entry],
        size: usize,
        stride: isize,
        count: usize,
    ) {
        const BATCH: usize = 32;
        for first in (0..count).step_by(BATCH) {
            let (at, count) = (advanced(address, stride, first), BATCH.min(count - first));
            for Entry { before, offset, shape } in fields {
                let places = strided(at.wrapping_add_signed(*offset), stride, count);
                Self::each(self.0.wrapping_add(*before), size, shape.size(), places);
            }
            self.0 = self.0.wrapping_add(size * count);
        }
    }
}

#[inline(always)]
fn advanced(at: usize, stride: isize, items: usize) -> usize {
    at.wrapping_add(items.wrapping_mul(stride as usize))
}

#[inline(always)]
fn strided(at: usize, stride: isize, count: usize) -> impl Iterator<Item = usize> {
    (0..count).map(move |item| advanced(at, stride, item))
}

/// Visits `len` packed bytes of the shape at `at`, after skipping `skip`. `len` is not zero.
#[inline(always)]
fn walk(shape: &Shape, at: usize, skip: usize, len: usize, visitor: &mut impl Visitor) {
    match shape {
        Shape::Run(_) => visitor.run(at.wrapping_add(skip), len),
        Shape::Repeat(repeat) => walk_repeat(&repeat.item, repeat.stride, at, skip, len, visitor),
        Shape::List(list) => walk_list(list, at, skip, len, visitor),
    }
}

fn walk_list(
    List { entries, run, .. }: &List,
    at: usize,
    mut skip: usize,
    mut len: usize,
    visitor: &mut impl Visitor,
) {
    let first = if skip == 0 { 0 } else { entries.partition_point(|e| e.before <= skip) - 1 };
    skip -= entries[first].before;
    let mut rest = &entries[first..];
    while len != 0 {
        if let Some(run) = run.filter(|&run| skip == 0 && len >= run) {
            let whole;
            (whole, rest) = rest.split_at(len / run);
            visitor.scattered(at, run, whole);
            len %= run;
        } else {
            let part = len.min(rest[0].shape.size() - skip);
            walk(&rest[0].shape, at.wrapping_add_signed(rest[0].offset), skip, part, visitor);
            (skip, len, rest) = (0, len - part, &rest[1..]);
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
    let advanced = |at, items| advanced(at, stride, items);
    if skip != 0 {
        (at, skip) = (advanced(at, skip / size), skip % size);
    }
    while len != 0 {
        if skip == 0 && len >= size && matches!(item, Shape::Run(_)) {
            let whole = len / size;
            visitor.runs(at, size, stride, whole);
            (at, len) = (advanced(at, whole), len - whole * size);
        } else if let Shape::List(list) = item
            && list.is_flat
            && skip == 0
            && len / size >= list.entries.len().min(8)
        {
            let whole = len / size;
            visitor.records(at, &list.entries, size, stride, whole);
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
