//! The program's memory as the adapter sees it, and the registrations that guard it.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::fields::Fields;

pub const LOCAL_READ: u32 = 0;
pub const LOCAL_WRITE: u32 = 1;
pub const REMOTE_WRITE: u32 = 2;
pub const REMOTE_READ: u32 = 4;
pub const REMOTE_ATOMIC: u32 = 8;

/// Memory that the program has given to the kernel or the adapter.
#[derive(Clone, Copy)]
pub struct Span {
    address: usize,
    pub length: usize,
}

impl Span {
    /// # Safety
    ///
    /// The range stays mapped while the span is used, and is writable if it is written.
    pub unsafe fn new(address: usize, length: usize) -> Self {
        Self { address, length }
    }

    pub fn part(self, offset: usize, length: usize) -> Self {
        assert!(offset + length <= self.length);
        Self { address: self.address + offset, length }
    }

    pub fn read(self) -> Vec<u8> {
        let mut bytes = vec![0; self.length];
        // SAFETY: the span is mapped, and the vector is new and as long.
        unsafe { ptr::copy(self.address as *const u8, bytes.as_mut_ptr(), self.length) };
        bytes
    }

    pub fn write(self, offset: usize, bytes: &[u8]) {
        let target = self.part(offset, bytes.len());
        // SAFETY: the target is within the span.
        unsafe { ptr::copy(bytes.as_ptr(), target.address as *mut u8, bytes.len()) };
    }

    fn aligned<T>(&self, offset: usize) -> *mut T {
        let pointer = self.part(offset, size_of::<T>()).address as *mut T;
        assert!(pointer.is_aligned());
        pointer
    }

    /// Stores one byte after everything that was written before.
    pub fn publish(&self, offset: usize, byte: u8) {
        // SAFETY: it is within the span.
        unsafe { AtomicU8::from_ptr(self.aligned(offset)) }.store(byte, SeqCst);
    }

    /// A word of a doorbell record, which is big-endian.
    pub fn word(&self, index: usize) -> &AtomicU32 {
        // SAFETY: it is aligned and within the span.
        unsafe { AtomicU32::from_ptr(self.aligned(4 * index)) }
    }

    pub fn counter(&self, index: usize) -> u32 {
        u32::from_be(self.word(index).load(SeqCst))
    }

    pub fn atomic(&self) -> &AtomicU64 {
        // SAFETY: it is aligned and within the span.
        unsafe { AtomicU64::from_ptr(self.aligned(0)) }
    }
}

/// A range under a key: a WQE's data segment, or the target of a request.
#[derive(Clone, Copy)]
pub struct Segment {
    pub key: u32,
    pub address: u64,
    pub length: usize,
}

impl Segment {
    /// From `struct mlx5_wqe_data_seg`, in which a length of 0 means 2 GiB.
    pub fn parse(bytes: &[u8]) -> Self {
        let length = if bytes.be32(0) == 0 { 1 << 31 } else { bytes.be32(0) as usize };
        Self { key: bytes.be32(4), address: bytes.be64(8), length }
    }
}

pub struct Region {
    pub pd: u32,
    pub access: u32,
    /// The address by which work requests name its first byte.
    pub iova: u64,
    pub span: Span,
}

/// Registrations by key. The lkey and the rkey are the same.
#[derive(Default)]
pub struct Regions(pub BTreeMap<u32, Region>);

impl Regions {
    pub fn resolve(&self, pd: u32, segment: Segment, access: u32) -> Option<Span> {
        let region = self.0.get(&segment.key)?;
        let offset = segment.address.checked_sub(region.iova)? as usize;
        let inside = offset.checked_add(segment.length)? <= region.span.length;
        let allowed = region.pd == pd && region.access & access == access;
        (inside && allowed).then(|| region.span.part(offset, segment.length))
    }

    /// Writes `data` from byte `skip` of a list that is long enough. Fails on a bad key or range.
    pub fn scatter(
        &self,
        pd: u32,
        list: &[Segment],
        mut skip: usize,
        mut data: &[u8],
    ) -> Option<()> {
        for segment in list {
            let skipped = skip.min(segment.length);
            let (now, later) = data.split_at(data.len().min(segment.length - skipped));
            if !now.is_empty() {
                let used = Segment { length: skipped + now.len(), ..*segment };
                self.resolve(pd, used, LOCAL_WRITE)?.write(skipped, now);
            }
            (skip, data) = (skip - skipped, later);
        }
        Some(())
    }
}
