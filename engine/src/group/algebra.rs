//! Making groups from groups, and comparing them (MPI 4.1 section 7.3). Nothing here sends a
//! message.

use rustc_hash::FxHashSet;

use super::{Address, Group};
use crate::{Result, error::fail};

/// How alike two groups, or two communicators, are. The most alike is the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    /// Groups with the same members in the same order, or one and the same communicator.
    Identical,
    /// Two communicators whose groups are identical.
    Congruent,
    /// The same members in another order.
    Similar,
    /// Other members.
    Unequal,
}

/// The ranks `first`, `first + stride` and so on, as far as `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankRange {
    /// The first rank.
    pub first: i32,
    /// The bound, which need not be one of the ranks.
    pub last: i32,
    /// The distance between ranks. It may be negative, but not 0.
    pub stride: i32,
}

impl Group {
    /// The members with `ranks`, in that order.
    #[doc(alias = "MPI_Group_incl")]
    pub fn include(&self, ranks: &[u32]) -> Result<Self> {
        let mut seen = FxHashSet::default();
        for &rank in ranks {
            if !seen.insert(self.member(rank)?) {
                fail!(Rank, "rank {rank} is given twice; the ranks must be distinct");
            }
        }
        Ok(self.of(ranks.iter().filter_map(|&rank| self.address(rank))))
    }

    /// The members other than those with `ranks`.
    #[doc(alias = "MPI_Group_excl")]
    pub fn exclude(&self, ranks: &[u32]) -> Result<Self> {
        Ok(self.difference(&self.include(ranks)?))
    }

    /// The members in `ranges`, in that order.
    #[doc(alias = "MPI_Group_range_incl")]
    pub fn include_ranges(&self, ranges: &[RankRange]) -> Result<Self> {
        if let ([range], Some((_, step))) = (ranges, self.stride())
            && let count @ 2.. = self.count(*range)?
            && let Some(first) = self.address(range.first as u32)
        {
            let group = Self::strided(self.me(), first, step * range.stride, count);
            return Ok(group.referring_to(self.world_refs()));
        }
        let mut ranks = Vec::new();
        for &range in ranges {
            let steps = 0..self.count(range)? as i32;
            ranks.extend(steps.map(|steps| (range.first + steps * range.stride) as u32));
            if ranks.len() > self.size() as usize {
                // A rank has been repeated, which is reported below.
                break;
            }
        }
        self.include(&ranks)
    }

    /// The members outside `ranges`.
    #[doc(alias = "MPI_Group_range_excl")]
    pub fn exclude_ranges(&self, ranges: &[RankRange]) -> Result<Self> {
        Ok(self.difference(&self.include_ranges(ranges)?))
    }

    /// This group's members, then those that only `other` has.
    #[doc(alias = "MPI_Group_union")]
    pub fn union(&self, other: &Self) -> Self {
        let members = self.addresses().chain(other.addresses().filter(|&it| !self.contains(it)));
        Self::listed(self.me(), &Vec::from_iter(members))
            .referring_to(self.world_refs().iter().chain(other.world_refs()))
    }

    /// The members that `other` has too, in this group's order.
    #[doc(alias = "MPI_Group_intersection")]
    pub fn intersection(&self, other: &Self) -> Self {
        self.of(self.addresses().filter(|&it| other.contains(it)))
    }

    /// The members that `other` does not have.
    #[doc(alias = "MPI_Group_difference")]
    pub fn difference(&self, other: &Self) -> Self {
        self.of(self.addresses().filter(|&it| !other.contains(it)))
    }

    /// The rank in `other` of the member with `rank` here, if it has one.
    #[doc(alias = "MPI_Group_translate_ranks")]
    pub fn translate(&self, rank: u32, other: &Self) -> Result<Option<u32>> {
        Ok(other.rank_of(self.member(rank)?))
    }

    /// How alike the two groups are. It is never [`Likeness::Congruent`].
    #[doc(alias = "MPI_Group_compare")]
    pub fn compare(&self, other: &Self) -> Likeness {
        if self.size() != other.size() {
            Likeness::Unequal
        } else if self.stride().is_some() && self.stride() == other.stride()
            || self.addresses().eq(other.addresses())
        {
            Likeness::Identical
        } else if self.is_within(other) {
            Likeness::Similar
        } else {
            Likeness::Unequal
        }
    }

    /// Whether the process at `address` is a member.
    pub fn contains(&self, address: Address) -> bool {
        self.rank_of(address).is_some()
    }

    pub(crate) fn is_within(&self, other: &Self) -> bool {
        self.addresses().all(|address| other.contains(address))
    }

    /// As [`Self::address`], for a rank that a user gave.
    pub(crate) fn member(&self, rank: u32) -> Result<Address> {
        match self.address(rank) {
            Some(address) => Ok(address),
            None => fail!(Rank, "there is no rank {} in a group of {}", rank as i32, self.size()),
        }
    }

    /// A group of some of its `members`.
    pub(crate) fn of(&self, members: impl Iterator<Item = Address>) -> Self {
        Self::listed(self.me(), &members.collect::<smallvec::SmallVec<[_; 16]>>())
            .referring_to(self.world_refs())
    }

    /// The number of ranks in `range`, all of which exist.
    fn count(&self, range: RankRange) -> Result<u32> {
        let [first, last, stride] = [range.first, range.last, range.stride].map(i64::from);
        if stride == 0 || (last - first) * stride.signum() < 0 {
            fail!(Arg, "a stride of {stride} does not lead from rank {first} to rank {last}");
        }
        let steps = (last - first) / stride;
        self.member(first as u32)?;
        self.member((first + steps * stride) as u32)?;
        Ok(steps as u32 + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorClass;

    fn world(size: u32) -> Group {
        Group::strided(Address::own(3), Address::own(0), 1, size)
    }

    fn ranks(group: &Group) -> Vec<u32> {
        group.addresses().map(|address| address.rank).collect()
    }

    fn range(first: i32, last: i32, stride: i32) -> RankRange {
        RankRange { first, last, stride }
    }

    #[test]
    fn set_operations_keep_the_order_of_the_first_group() {
        let [a, b] = [&[5, 3, 0, 1][..], &[1, 2, 5]].map(|it| world(6).include(it).unwrap());
        assert_eq!(ranks(&a.union(&b)), [5, 3, 0, 1, 2]);
        assert_eq!(ranks(&a.intersection(&b)), [5, 1]);
        assert_eq!(ranks(&a.difference(&b)), [3, 0]);
        assert_eq!(ranks(&a.exclude(&[2, 0]).unwrap()), [3, 1]);
        assert_eq!((a.rank(), b.rank()), (Some(1), None));
        assert_eq!((a.translate(0, &b), a.translate(1, &b)), (Ok(Some(2)), Ok(None)));
    }

    #[test]
    fn ranges_run_both_ways_and_may_end_between_ranks() {
        let ranges = [range(8, 3, -2), range(1, 1, 9), range(3, 10, 4)];
        assert_eq!(ranks(&world(9).include_ranges(&ranges).unwrap()), [8, 6, 4, 1, 3, 7]);
        assert_eq!(ranks(&world(9).exclude_ranges(&ranges).unwrap()), [0, 2, 5]);
    }

    #[test]
    fn a_stride_of_a_stride_is_a_stride() {
        let odds = world(1 << 24).include_ranges(&[range(1, (1 << 24) - 1, 2)]).unwrap();
        let some = odds.include_ranges(&[range(1_000_000, 0, -3)]).unwrap();
        assert_eq!((some.stride(), some.size()), (Some((Address::own(2_000_001), -6)), 333_334));
        assert_eq!(some.rank(), Some(333_333));
    }

    #[test]
    fn groups_compare_by_members_and_order() {
        let of = |ranks: &[u32]| world(6).include(ranks).unwrap();
        assert_eq!(of(&[0, 1, 2]).compare(&world(3)), Likeness::Identical);
        assert_eq!(of(&[]).compare(&world(0)), Likeness::Identical);
        assert_eq!(of(&[0, 2, 1]).compare(&world(3)), Likeness::Similar);
        assert_eq!(of(&[0, 2, 4]).compare(&world(3)), Likeness::Unequal);
    }

    #[test]
    fn wrong_ranks_and_ranges_are_refused() {
        let class = |result: Result<Group>| result.err().map(|error| error.class());
        for ranks in [&[4][..], &[1, 1], &[u32::MAX]] {
            assert_eq!(class(world(4).include(ranks)), Some(ErrorClass::Rank));
        }
        for (ranges, expected) in [
            (&[range(0, 3, 0)][..], ErrorClass::Arg),
            (&[range(3, 0, 1)], ErrorClass::Arg),
            (&[range(0, i32::MAX, 1)], ErrorClass::Rank),
            (&[range(i32::MIN, 2, 1)], ErrorClass::Rank),
            (&[range(0, 3, 1), range(2, 2, 1)], ErrorClass::Rank),
        ] {
            assert_eq!(class(world(4).include_ranges(ranges)), Some(expected));
        }
    }
}
