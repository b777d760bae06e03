//! Fields of commands and queue entries, by their offsets.

use bytemuck::Pod;

pub trait Fields {
    /// A field beyond the end is zero, as the kernel takes it from an older library.
    fn at<T: Pod>(&self, offset: usize) -> T;

    /// A field beyond the end is left out, as the kernel does for an older library.
    fn set<T: Pod>(&mut self, offset: usize, value: T);

    fn be16(&self, offset: usize) -> u16 {
        u16::from_be(self.at(offset))
    }

    fn be32(&self, offset: usize) -> u32 {
        u32::from_be(self.at(offset))
    }

    fn be64(&self, offset: usize) -> u64 {
        u64::from_be(self.at(offset))
    }
}

impl Fields for [u8] {
    fn at<T: Pod>(&self, offset: usize) -> T {
        self.get(offset..offset + size_of::<T>()).map_or(T::zeroed(), bytemuck::pod_read_unaligned)
    }

    fn set<T: Pod>(&mut self, offset: usize, value: T) {
        if let Some(field) = self.get_mut(offset..offset + size_of::<T>()) {
            field.copy_from_slice(bytemuck::bytes_of(&value));
        }
    }
}
