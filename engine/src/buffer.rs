//! User memory as the protocols see it: a run of bytes, which may lie scattered.

use std::sync::Arc;

use twill_transport::Region;

/// Where the bytes of a message lie, when they do not lie side by side.
pub trait Scatter: Send + Sync {
    /// Copies the message's bytes from `offset` on into `out`, filling it.
    ///
    /// # Safety
    /// Those bytes, placed from `base`, are readable.
    unsafe fn pack(&self, base: *const u8, offset: usize, out: &mut [u8]);

    /// Stores `data` as the message's bytes from `offset` on.
    ///
    /// # Safety
    /// Those bytes, placed from `base`, are writable.
    unsafe fn unpack(&self, base: *mut u8, offset: usize, data: &[u8]);
}

/// The memory of one send or receive.
#[derive(Clone)]
pub struct Buffer {
    base: *mut u8,
    len: usize,
    scatter: Option<Arc<dyn Scatter>>,
}

// SAFETY: whoever makes a buffer lends its memory to the engine, on whichever thread progresses.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// No bytes.
    pub const EMPTY: Self = Self { base: std::ptr::dangling_mut(), len: 0, scatter: None };

    /// The `len` bytes at `start`.
    ///
    /// # Safety
    /// Until each operation given the buffer is complete, the bytes stay valid. Nothing else
    /// writes them, nor reads them if the operation receives.
    #[inline]
    pub unsafe fn contiguous(start: *const u8, len: usize) -> Self {
        // C passes null for nothing, which a slice may not hold.
        let base = if len == 0 { std::ptr::dangling_mut() } else { start.cast_mut() };
        Self { base, len, scatter: None }
    }

    /// The `len` bytes that `scatter` places from `base`.
    ///
    /// # Safety
    /// As for [`Self::contiguous`].
    pub unsafe fn scattered(base: *const u8, len: usize, scatter: Arc<dyn Scatter>) -> Self {
        Self { base: base.cast_mut(), len, scatter: Some(scatter) }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The memory, if it is in one piece.
    #[inline]
    pub(crate) fn region(&self) -> Option<Region> {
        self.scatter.is_none().then_some(Region { start: self.base, len: self.len })
    }

    /// The bytes, if they are in one piece.
    #[inline]
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: the constructor's terms.
        self.scatter.is_none().then(|| unsafe { std::slice::from_raw_parts(self.base, self.len) })
    }

    /// Fills `out` with the bytes from `offset` on.
    #[inline]
    pub(crate) fn read(&self, offset: usize, out: &mut [u8]) {
        assert!(offset <= self.len && out.len() <= self.len - offset);
        // SAFETY: the range is inside the buffer, which the constructor's terms keep valid.
        unsafe {
            match &self.scatter {
                None => self.base.add(offset).copy_to_nonoverlapping(out.as_mut_ptr(), out.len()),
                Some(scatter) => scatter.pack(self.base, offset, out),
            }
        }
    }

    /// A copy of the bytes.
    pub(crate) fn to_vec(&self) -> Vec<u8> {
        let mut copy = vec![0; self.len];
        self.read(0, &mut copy);
        copy
    }

    /// Stores `data` from `offset` on. The buffer must have been given for receiving.
    #[inline]
    pub(crate) fn write(&self, offset: usize, data: &[u8]) {
        assert!(offset <= self.len && data.len() <= self.len - offset);
        // SAFETY: the range is inside the buffer, which the constructor's terms keep valid.
        unsafe {
            match &self.scatter {
                None => self.base.add(offset).copy_from_nonoverlapping(data.as_ptr(), data.len()),
                Some(scatter) => scatter.unpack(self.base, offset, data),
            }
        }
    }
}
