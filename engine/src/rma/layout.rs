//! The wire form of a target datatype: strided blocks of bytes, in packed order.

use std::ptr;

use bytemuck::{Pod, Zeroable};

use super::memory::Memory;
use crate::{
    Result, Scatter,
    datatype::{Datatype, displaced},
    fallible,
};

/// `count` runs of `len` bytes, `stride` apart.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Block {
    offset: isize,
    len: usize,
    stride: isize,
    count: usize,
}

/// The blocks of `count` items of `datatype`.
pub(super) fn describe(datatype: &Datatype, count: usize) -> Result<Vec<Block>> {
    let (mut blocks, mut grown) = (Vec::<Block>::new(), Ok(()));
    datatype.for_each_run(count, |offset, len| match blocks.last_mut() {
        _ if grown.is_err() => {}
        Some(last) if last.len == len && last.count == 1 => {
            (last.stride, last.count) = (offset.wrapping_sub(last.offset), 2);
        }
        Some(last) if last.len == len && last.run(last.count) == offset => last.count += 1,
        _ => grown = fallible::push(&mut blocks, Block { offset, len, stride: 0, count: 1 }),
    })?;
    grown.map(|()| blocks)
}

impl Block {
    fn run(&self, index: usize) -> isize {
        self.offset.wrapping_add(self.stride.wrapping_mul(index as isize))
    }

    /// Whether every run, placed from `base`, is in `memory`. The gaps need not be.
    pub(super) fn is_within(&self, memory: &Memory, base: isize) -> bool {
        let span = || {
            let reach =
                self.stride.checked_mul(isize::try_from(self.count).ok()?.checked_sub(1)?)?;
            let low = base.checked_add(self.offset)?.checked_add(reach.min(0))?;
            Some((low, reach.unsigned_abs().checked_add(self.len)?))
        };
        let inside = |index| memory.contains(base.wrapping_add(self.run(index)), self.len);
        span().is_some_and(|(low, len)| memory.contains(low, len) || (0..self.count).all(inside))
    }
}

/// Blocks, each with the number of packed bytes up to its end.
pub(super) struct TargetLayout(Vec<(Block, usize)>);

impl TargetLayout {
    /// Parses blocks that a peer sent. Returns `None` if they are malformed.
    pub(super) fn parse(bytes: &[u8]) -> Result<Option<Self>> {
        let chunks = bytes.chunks_exact(size_of::<Block>());
        let (mut blocks, mut end) = (fallible::with_capacity(chunks.len())?, 0usize);
        let parsed = chunks.map(bytemuck::pod_read_unaligned).try_for_each(|block: Block| {
            end = end.checked_add(block.len.checked_mul(block.count).filter(|&len| len > 0)?)?;
            blocks.push((block, end));
            Some(())
        });
        Ok(parsed.map(|()| Self(blocks)))
    }

    pub(super) fn len(&self) -> usize {
        self.0.last().map_or(0, |(_, end)| *end)
    }

    /// Whether a block's runs overlap, so that it may be far longer than the memory it covers.
    pub(super) fn overlaps(&self) -> bool {
        self.0.iter().any(|(it, _)| it.count > 1 && it.stride.unsigned_abs() < it.len)
    }

    /// Whether the length of every run is a multiple of `unit`.
    pub(super) fn has_runs_of(&self, unit: usize) -> bool {
        self.0.iter().all(|(block, _)| block.len.is_multiple_of(unit))
    }

    pub(super) fn is_within(&self, memory: &Memory, base: isize) -> bool {
        self.0.iter().all(|(block, _)| block.is_within(memory, base))
    }

    /// Visits the runs of `len` packed bytes from `skip` on: their offset in memory, their offset
    /// among those bytes, and their length.
    pub(super) fn walk(&self, skip: usize, len: usize, mut visit: impl FnMut(isize, usize, usize)) {
        let mut blocks = self.0[self.0.partition_point(|(_, end)| *end <= skip)..].iter();
        let mut done = 0;
        while done < len
            && let Some((block, end)) = blocks.next()
        {
            let inside = skip + done - (end - block.len * block.count);
            let (mut index, mut within) = (inside / block.len, inside % block.len);
            while done < len && index < block.count {
                let part = (block.len - within).min(len - done);
                visit(block.run(index).wrapping_add_unsigned(within), done, part);
                (index, within, done) = (index + 1, 0, done + part);
            }
        }
    }
}

impl Scatter for TargetLayout {
    unsafe fn pack(&self, base: *const u8, offset: usize, out: &mut [u8]) {
        self.walk(offset, out.len(), |from, to, len| {
            // SAFETY: the caller's terms.
            unsafe { ptr::copy(displaced(base, from), out[to..][..len].as_mut_ptr(), len) };
        });
    }

    unsafe fn unpack(&self, base: *mut u8, offset: usize, data: &[u8]) {
        self.walk(offset, data.len(), |to, from, len| {
            // SAFETY: the caller's terms.
            unsafe { ptr::copy(data[from..][..len].as_ptr(), displaced(base, to), len) };
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(blocks: &[Block]) -> Option<TargetLayout> {
        TargetLayout::parse(bytemuck::cast_slice(blocks)).unwrap()
    }

    #[test]
    fn any_range_of_packed_bytes_is_found() {
        let layout = parse(&[
            Block { offset: 20, len: 3, stride: -5, count: 3 },
            Block { offset: 1, len: 2, stride: 0, count: 1 },
        ])
        .unwrap();
        let memory: Vec<u8> = (0..32).collect();
        let packed = [20, 21, 22, 15, 16, 17, 10, 11, 12, 1, 2];
        for (start, end) in (0..=11).flat_map(|end| (0..=end).map(move |start| (start, end))) {
            let mut out = vec![0; end - start];
            // SAFETY: the blocks lie in `memory`.
            unsafe { layout.pack(memory.as_ptr(), start, &mut out) };
            assert_eq!(out, packed[start..end]);
        }
    }

    #[test]
    fn overlapping_runs_are_detected() {
        let overlaps =
            |stride| parse(&[Block { offset: 0, len: 8, stride, count: 9 }]).unwrap().overlaps();
        assert_eq!([0, 7, -7, 8, -8].map(overlaps), [true, true, true, false, false]);
    }

    #[test]
    fn blocks_that_are_empty_or_overflow_are_rejected() {
        assert!(parse(&[Block { offset: 0, len: 0, stride: 1, count: 4 }]).is_none());
        assert!(parse(&[Block { offset: 0, len: 1 << 40, stride: 1, count: 1 << 40 }]).is_none());
    }
}
