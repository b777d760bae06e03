//! Which parts of the heap are in use. Lengths are rounded up to a power of two, so that a freed
//! block is likely to fit again.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

/// The heap's greatest length. It bounds what a `fork` copies and what a view maps.
pub const CAPACITY: usize = 256 << 20;
/// Freed blocks keep their pages up to this length in all, which saves their next user the faults.
const RESERVE: usize = 32 << 20;

pub struct Blocks {
    /// The blocks that are lent or in reserve, by offset.
    taken: BTreeMap<usize, Block>,
    /// The latest to be freed is last.
    reserve: VecDeque<Range<usize>>,
}

struct Block {
    len: usize,
    /// How much of it the program has, or zero in reserve.
    lent: usize,
}

impl Blocks {
    pub const fn new() -> Self {
        Self { taken: BTreeMap::new(), reserve: VecDeque::new() }
    }

    /// Gives the offset of `lent` bytes. `map` makes the heap that long, and `release` gives up
    /// the pages of a range.
    pub fn lend(
        &mut self,
        lent: usize,
        map: impl FnOnce(usize) -> Option<()>,
        release: impl FnMut(Range<usize>),
    ) -> Option<usize> {
        let len = lent.next_power_of_two().max(rustix::param::page_size());
        let reused = self.reserve.iter().rposition(|range| range.len() == len);
        let offset = match reused.and_then(|index| self.reserve.remove(index)) {
            Some(range) => range.start,
            None => {
                let offset = self.gap(len).or_else(|| {
                    self.trim_reserve(0, release);
                    self.gap(len)
                })?;
                map(offset + len)?;
                offset
            }
        };
        self.taken.insert(offset, Block { len, lent });
        Some(offset)
    }

    pub fn take_back(&mut self, offset: usize, release: impl FnMut(Range<usize>)) {
        let Some(block) = self.taken.get_mut(&offset) else { return };
        block.lent = 0;
        let range = offset..offset + block.len;
        // One that cannot stay goes first, and so drives no other out.
        match block.len > RESERVE {
            true => self.reserve.push_front(range),
            false => self.reserve.push_back(range),
        }
        self.trim_reserve(RESERVE, release);
    }

    /// The bytes that the program has.
    pub fn lent(&self) -> impl Iterator<Item = Range<usize>> {
        let ranges = self.taken.iter().map(|(&offset, block)| offset..offset + block.lent);
        ranges.filter(|range| !range.is_empty())
    }

    fn gap(&self, len: usize) -> Option<usize> {
        let mut start = 0;
        for (&offset, block) in &self.taken {
            if offset - start >= len {
                break;
            }
            start = offset + block.len;
        }
        (start + len <= CAPACITY).then_some(start)
    }

    fn trim_reserve(&mut self, most: usize, mut release: impl FnMut(Range<usize>)) {
        let mut held: usize = self.reserve.iter().map(Range::len).sum();
        while held > most
            && let Some(range) = self.reserve.pop_front()
        {
            held -= range.len();
            self.taken.remove(&range.start);
            release(range);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn what_is_lent_is_mapped_and_is_neither_lent_again_nor_released() {
        let (mut blocks, mut rng) = (Blocks::new(), fastrand::Rng::with_seed(1));
        let (mut mine, mut mapped) = (Vec::<Range<usize>>::new(), 0);
        let is_apart = |mine: &[Range<usize>], range: &Range<usize>| {
            mine.iter().all(|it| it.end <= range.start || range.end <= it.start)
        };
        for _ in 0..20_000 {
            let freed =
                (rng.bool() && !mine.is_empty()).then(|| mine.swap_remove(rng.usize(..mine.len())));
            let release = |range| assert!(is_apart(&mine, &range));
            if let Some(range) = freed {
                blocks.take_back(range.start, release);
                continue;
            }
            let len = (rng.usize(..=64 << 20) >> rng.u32(..12)).max(1);
            let map = |end: usize| (end <= CAPACITY).then(|| mapped = end.max(mapped));
            if let Some(offset) = blocks.lend(len, map, release) {
                assert!(is_apart(&mine, &(offset..offset + len)) && offset + len <= mapped);
                mine.push(offset..offset + len);
            }
        }
        mine.sort_by_key(|range| range.start);
        assert!(blocks.lent().eq(mine.iter().cloned()));
        mine.iter().for_each(|range| blocks.take_back(range.start, drop));
        assert_eq!(blocks.lend(CAPACITY, |_| Some(()), drop), Some(0));
    }
}
