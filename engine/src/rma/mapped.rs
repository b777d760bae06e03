//! Accesses by loads and stores, to memory that this process maps.

use super::{
    Access,
    control::{Control, poll_until},
    words::Words,
};
use crate::{Buffer, op::Reduction, pt2pt::Engine};

/// The widest element that can be compared and swapped.
pub(super) const MAX_SWAP_LEN: usize = 16;

/// Roughly the most bytes that are accumulated under one hold of the accumulate lock.
const CHUNK: usize = 32 << 10;

/// Copies `len` packed bytes from `offset` on.
#[inline]
pub(super) fn copy(from: &Buffer, to: &Buffer, offset: usize, len: usize) {
    assert!(offset + len <= from.len().min(to.len()));
    // SAFETY: both buffers hold the range, and their constructors' terms allow this access.
    unsafe {
        match (from.region(), to.region()) {
            (Some(from), Some(to)) => from.start.add(offset).copy_to(to.start.add(offset), len),
            (None, Some(to)) => {
                from.read(offset, std::slice::from_raw_parts_mut(to.start.add(offset), len));
            }
            _ => with_packed(from, offset, len, |at, data| to.write(at, data)),
        }
    }
}

/// Visits `len` packed bytes from `offset` on, with their offsets, in chunks of [`CHUNK`] or more.
#[inline]
fn with_packed(from: &Buffer, offset: usize, len: usize, mut visit: impl FnMut(usize, &[u8])) {
    if let Some(bytes) = from.bytes() {
        return visit(offset, &bytes[offset..][..len]);
    }
    let mut buffer = vec![0; len.min(CHUNK)];
    for done in (0..len).step_by(CHUNK) {
        let chunk = &mut buffer[..CHUNK.min(len - done)];
        from.read(offset + done, chunk);
        visit(offset + done, chunk);
    }
}

/// Reads `target` into `old`, and replaces it if it is `expected`.
pub(super) fn swap(
    target: &Buffer,
    words: Option<&Words>,
    desired: &[u8],
    expected: &[u8],
    old: &mut [u8],
) {
    if let Some(words) = words {
        return words.swap(desired, expected, old);
    }
    target.read(0, old);
    if old == expected {
        target.write(0, desired);
    }
}

/// Performs the first `len` bytes of an accumulate or compare-and-swap, each element atomically.
/// `words` are the same bytes as `target`, if those need atomic instructions.
pub(super) async fn atomically(
    engine: &Engine,
    control: Control,
    access: &Access,
    reduction: Option<&Reduction>,
    target: &Buffer,
    words: Option<&Words>,
    len: usize,
) {
    let step = match reduction {
        Some(reduction) if len > CHUNK => CHUNK - CHUNK % reduction.unit(),
        _ => CHUNK,
    };
    let mut done = 0;
    while done < len {
        let part = step.min(len - done);
        let _guard = poll_until(engine, || control.try_lock_accumulate(engine)).await;
        match (access, reduction, words) {
            (Access::Accumulate { data, old, .. }, Some(reduction), Some(words)) => {
                let fetch = |at, value: &[u8]| old.iter().for_each(|old| old.write(at, value));
                if data.is_empty() {
                    words.read(done, part, fetch);
                } else {
                    with_packed(data, done, part, |at, data| {
                        words.accumulate(reduction, data, at, fetch)
                    });
                }
            }
            (Access::Accumulate { data, old, .. }, Some(reduction), None) => {
                if let Some(old) = old {
                    copy(target, old, done, part);
                }
                if !data.is_empty() {
                    with_packed(data, done, part, |at, data| {
                        reduction.accumulate(data, target, at)
                    });
                }
            }
            (Access::CompareSwap { desired, expected, old }, ..) => {
                let (operands, mut found) = (operands(desired, expected), [0; MAX_SWAP_LEN]);
                swap(target, words, &operands[..len], &operands[len..2 * len], &mut found[..len]);
                old.write(0, &found[..len]);
            }
            _ => unreachable!("only accumulates and swaps are atomic"),
        }
        done += part;
    }
}

/// The bytes of `desired`, and right after them those of `expected`.
pub(super) fn operands(desired: &Buffer, expected: &Buffer) -> [u8; 2 * MAX_SWAP_LEN] {
    let mut both = [0; 2 * MAX_SWAP_LEN];
    let (front, back) = both.split_at_mut(desired.len());
    desired.read(0, front);
    expected.read(0, &mut back[..expected.len()]);
    both
}
