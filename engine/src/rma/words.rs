//! Accumulates by the CPU's atomic instructions, for a member whose adapter may update the same
//! words without the accumulate lock ([`Atomics::Processor`](twill_transport::Atomics::Processor)).

use std::{
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use super::layout::TargetLayout;
use crate::{
    datatype::Primitive,
    op::{Predefined, Reduction},
};

/// The bytes that an adapter's atomic works on, and their alignment.
pub(super) const WORD: usize = size_of::<u64>();

/// Whether an adapter may be given elements of `primitive`.
pub(super) fn is_word(primitive: Primitive) -> bool {
    matches!(primitive, Primitive::I64 | Primitive::U64 | Primitive::Long | Primitive::ULong)
}

/// The target of an accumulate or a swap, as a sequence of words. The accumulate lock is still held
/// for each use, since it protects unaligned words and the accesses of other types.
pub(super) struct Words {
    base: usize,
    /// `None` if the words are contiguous. Otherwise no run splits one.
    layout: Option<Arc<TargetLayout>>,
}

impl Words {
    /// Whether an access to `len` bytes must be done on words. A single word is whatever its type,
    /// which costs little, and serves a program that resets a counter as `MPI_BYTE`.
    pub(super) fn are_needed(reduction: Option<&Reduction>, len: usize) -> bool {
        len == WORD || reduction.and_then(Reduction::predefined).is_some_and(|it| is_word(it.1))
    }

    /// `None` if `layout` splits a word, which no type of 8-byte integers does.
    ///
    /// # Safety
    /// The packed bytes that the methods are given, placed from `base`, are window memory.
    pub(super) unsafe fn new(base: *mut u8, layout: Option<Arc<TargetLayout>>) -> Option<Self> {
        let is_whole = layout.as_ref().is_none_or(|it| it.has_runs_of(WORD));
        is_whole.then(|| Self { base: base.expose_provenance(), layout })
    }

    /// Calls `update` on each word of `len` packed bytes from `offset` on, with its packed offset.
    #[inline]
    fn for_each(&self, offset: usize, len: usize, mut update: impl FnMut(usize, &AtomicU64)) {
        let mut run = |start: isize, done: usize, len: usize| {
            for at in (0..len / WORD).map(|index| index * WORD) {
                let address = self.base.wrapping_add_signed(start) + at;
                let word = ptr::with_exposed_provenance_mut::<u64>(address);
                // SAFETY: the terms of `new`. No adapter is given an unaligned word, so the
                // accumulate lock keeps every other update away from it.
                unsafe {
                    if word.is_aligned() {
                        update(offset + done + at, AtomicU64::from_ptr(word));
                    } else {
                        let copy = AtomicU64::new(word.read_unaligned());
                        let before = copy.load(SeqCst);
                        update(offset + done + at, &copy);
                        let after = copy.load(SeqCst);
                        if after != before {
                            word.write_unaligned(after);
                        }
                    }
                }
            }
        };
        match &self.layout {
            Some(layout) => layout.walk(offset, len, run),
            None => run(offset as isize, 0, len),
        }
    }

    /// Passes each word of `len` packed bytes from `offset` on to `old`, with its packed offset.
    pub(super) fn read(&self, offset: usize, len: usize, mut old: impl FnMut(usize, &[u8])) {
        self.for_each(offset, len, |at, word| old(at, &word.load(SeqCst).to_ne_bytes()));
    }

    /// As [`Reduction::accumulate`], and passes the previous values to `old` as [`Self::read`] does.
    pub(super) fn accumulate(
        &self,
        reduction: &Reduction,
        data: &[u8],
        offset: usize,
        mut old: impl FnMut(usize, &[u8]),
    ) {
        let adds = matches!(reduction.predefined(), Some((Predefined::Sum, it)) if is_word(it));
        self.for_each(offset, data.len(), |at, word| {
            let operand = &data[at - offset..][..WORD];
            let combine = |value: u64| {
                let mut bytes = value.to_ne_bytes();
                reduction.apply(operand, &mut bytes);
                Some(u64::from_ne_bytes(bytes)).filter(|&new| new != value)
            };
            let (Ok(before) | Err(before)) = match adds {
                true => Ok(word.fetch_add(bytemuck::pod_read_unaligned(operand), SeqCst)),
                false => word.fetch_update(SeqCst, SeqCst, combine),
            };
            old(at, &before.to_ne_bytes());
        });
    }

    /// Reads the first word into `old`, and replaces it if it is `expected`.
    pub(super) fn swap(&self, desired: &[u8], expected: &[u8], old: &mut [u8]) {
        let [desired, expected] = [desired, expected].map(bytemuck::pod_read_unaligned);
        self.for_each(0, WORD, |_, word| {
            let (Ok(found) | Err(found)) = word.compare_exchange(expected, desired, SeqCst, SeqCst);
            old.copy_from_slice(&found.to_ne_bytes());
        });
    }
}
