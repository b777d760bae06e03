//! Cache hints, and copies too short to be worth a call.

use std::arch::asm;

/// The size of a cache line.
pub const LINE: usize = 64;

/// Keeps a value clear of its neighbours, also where lines are fetched in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Apart<T>(pub T);

/// Starts to take the line at `address` from other cores, so that a later store need not wait.
#[inline(always)]
pub fn prefetch_for_write<T>(address: *const T) {
    // SAFETY: a prefetch never faults and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Starts to fetch the line at `address`.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: as in `prefetch_for_write`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Copies between slices of one length, which is at most 32 bytes.
#[inline(always)]
pub fn copy_short(to: &mut [u8], from: &[u8]) {
    /// Covers any length from `N` to `2 * N` with two moves that may overlap.
    #[inline(always)]
    fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        if let (Some(&head), Some(&tail)) = (from.first_chunk::<N>(), from.last_chunk::<N>()) {
            let len = from.len();
            to[..N].copy_from_slice(&head);
            to[len - N..len].copy_from_slice(&tail);
        }
    }

    debug_assert!(from.len() <= 32);
    match from.len() {
        8..=16 => both_ends::<8>(to, from),
        0 => {}
        1 => to[0] = from[0],
        2..4 => both_ends::<2>(to, from),
        4..8 => both_ends::<4>(to, from),
        _ => both_ends::<16>(to, from),
    }
}
