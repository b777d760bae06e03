//! A lock-free array that grows, and whose entries never move.

use once_cell::race::OnceBox;

/// Bucket `b` holds the 2^b entries from index 2^b - 1, and is made when one of them is.
pub(super) struct Sparse<T>([OnceBox<Box<[OnceBox<T>]>>; 33]);

impl<T> Default for Sparse<T> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| OnceBox::new()))
    }
}

impl<T> Sparse<T> {
    fn locate(index: u32) -> (usize, usize) {
        let bucket = (u64::from(index) + 1).ilog2();
        (bucket as usize, index as usize + 1 - (1 << bucket))
    }

    pub(super) fn get(&self, index: u32) -> Option<&T> {
        let (bucket, offset) = Self::locate(index);
        self.0[bucket].get()?[offset].get()
    }

    pub(super) fn slot(&self, index: u32) -> &OnceBox<T> {
        let (bucket, offset) = Self::locate(index);
        let empty = || Box::new((0..1usize << bucket).map(|_| OnceBox::new()).collect());
        &self.0[bucket].get_or_init(empty)[offset]
    }

    /// The indices of the entries that exist.
    pub(super) fn indices(&self) -> impl Iterator<Item = u32> {
        let buckets = self.0.iter().zip(0..).filter_map(|(all, at)| Some((all.get()?, at)));
        let entries = buckets.flat_map(|(all, at)| all.iter().zip((1u64 << at) - 1..));
        entries.filter_map(|(entry, index)| entry.get().map(|_| index as u32))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(OnceBox::get).flat_map(|all| all.iter().filter_map(OnceBox::get))
    }
}
