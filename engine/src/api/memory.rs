//! Buffers that are allocated for communication.

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
    slice,
};

use bytemuck::Pod;

use super::{Threading, Universe};
use crate::{Result, error::fail, raw::Allocation};

/// A slice from [`Universe::allocate`].
pub struct Memory<E: Pod> {
    allocation: Allocation,
    len: usize,
    elements: PhantomData<E>,
}

impl<T: Threading> Universe<T> {
    /// `len` zeros, in memory that is faster than a vector's for long messages. It is MPI's
    /// `MPI_Alloc_mem`: other ranks on the node map it, and RDMA keeps it registered.
    #[doc(alias = "MPI_Alloc_mem")]
    pub fn allocate<E: Pod>(&self, len: usize) -> Result<Memory<E>> {
        let Some(size) = len.checked_mul(size_of::<E>()) else {
            fail!(NoMem, "cannot allocate {len} elements of {} bytes", size_of::<E>());
        };
        let allocation = Allocation::new(Some(self.engine()), size, align_of::<E>())?;
        // SAFETY: it has `size` bytes.
        unsafe { allocation.start().write_bytes(0, size) };
        Ok(Memory { allocation, len, elements: PhantomData })
    }
}

impl<E: Pod> Deref for Memory<E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        // SAFETY: the allocation is aligned for `len` elements, and was initialised.
        unsafe { slice::from_raw_parts(self.allocation.start().cast(), self.len) }
    }
}

impl<E: Pod> DerefMut for Memory<E> {
    fn deref_mut(&mut self) -> &mut [E] {
        // SAFETY: as for `deref`, and `self` is the only way to it.
        unsafe { slice::from_raw_parts_mut(self.allocation.start().cast(), self.len) }
    }
}
