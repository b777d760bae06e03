//! The length from which a get is faster than fragments through the ring.
//!
//! It is measured, because it varies severalfold with the processor and with whether the two cores
//! share a cache. Unbound processes move, and a virtual machine's topology may be fictitious.

use std::{sync::LazyLock, time::Instant};

use crate::ring::MAX_PAYLOAD;

/// From this length on a get is always offered, since its buffers come to lie on huge pages.
pub const ALWAYS_GET: usize = 1 << 20;
/// A get's handshakes take about as long as so many of its system calls.
const CALLS_TO_START: u32 = 4;
/// Up to this many fragments are always preferred. They need no handshake, and whatever slows the
/// ring slows a get's handshakes and its pinning of pages too.
const MIN_FRAGMENTS: u32 = 8;

/// One fragment in this many is timed.
const SAMPLE_INTERVAL: u8 = 15;
/// Gets do not measure the ring, so the samples expire after this many calls of `age` without a new
/// one.
const STALE: u8 = 16;

#[derive(Default)]
pub struct GetThreshold {
    /// The nanoseconds that the latest timed fragments took, or zero.
    samples: [u32; 5],
    untimed: u8,
    releases: u8,
    /// What a fragment takes now, or zero if that is not known.
    nanoseconds: u32,
}

/// A get's costs in nanoseconds. Both are mostly the kernel's, and differ much between machines.
#[derive(Clone, Copy)]
struct GetCosts {
    start: u32,
    per_fragment: u32,
}

impl GetCosts {
    /// Times gets from this process itself, for some tens of microseconds.
    fn measure() -> Self {
        const FRAGMENTS: usize = 4;
        let (from, mut to) =
            (vec![1_u8; FRAGMENTS * MAX_PAYLOAD], vec![2_u8; FRAGMENTS * MAX_PAYLOAD]);
        let mut time = |iov_len| {
            let [local, remote] = [to.as_mut_ptr(), from.as_ptr().cast_mut()]
                .map(|it| libc::iovec { iov_base: it.cast(), iov_len });
            let (pid, began) = (std::process::id().cast_signed(), Instant::now());
            // SAFETY: both vectors are this long.
            unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) };
            began.elapsed().as_nanos().min(1 << 24) as u32
        };
        let [call, all] = [1, from.len()].map(|len| time(len).min(time(len)).min(time(len)));
        Self {
            start: CALLS_TO_START * call,
            per_fragment: all.saturating_sub(call) / FRAGMENTS as u32,
        }
    }

    fn min_get(self, fragment: u32) -> usize {
        let fragments = self.start.checked_div(fragment.saturating_sub(self.per_fragment));
        fragments.map_or(ALWAYS_GET, |it| {
            (it.max(MIN_FRAGMENTS) as usize * MAX_PAYLOAD + 1).min(ALWAYS_GET)
        })
    }
}

/// Whether a get of `len` bytes is faster, given [`GetThreshold::nanoseconds`].
pub fn is_get_faster(len: usize, fragment: u32) -> bool {
    static COSTS: LazyLock<GetCosts> = LazyLock::new(GetCosts::measure);
    len >= ALWAYS_GET
        || len > MIN_FRAGMENTS as usize * MAX_PAYLOAD && len >= COSTS.min_get(fragment)
}

impl GetThreshold {
    pub fn nanoseconds(&self) -> u32 {
        self.nanoseconds
    }

    /// Call it before a whole fragment is read. If it returns a time, call [`Self::end`]
    /// afterwards.
    #[inline(always)]
    pub fn begin(&mut self) -> Option<Instant> {
        self.untimed += 1;
        (self.untimed >= SAMPLE_INTERVAL).then(Instant::now)
    }

    #[cold]
    pub fn end(&mut self, began: Instant) {
        self.add_sample(began.elapsed().as_nanos().try_into().unwrap_or(u32::MAX));
    }

    /// Call it each time that ring space is released.
    pub fn age(&mut self) {
        self.releases += 1;
        if self.releases >= STALE {
            (self.samples, self.releases, self.nanoseconds) = Default::default();
        }
    }

    fn add_sample(&mut self, nanoseconds: u32) {
        (self.untimed, self.releases) = (0, 0);
        self.samples.rotate_left(1);
        self.samples[4] = nanoseconds;
        let mut sorted = self.samples;
        sorted.sort_unstable();
        // Page faults and interrupts only ever add time.
        self.nanoseconds = sorted[1];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(threshold: &mut GetThreshold, samples: &[u32]) -> usize {
        samples.iter().for_each(|&sample| threshold.add_sample(sample));
        GetCosts { start: 3400, per_fragment: 880 }.min_get(threshold.nanoseconds())
    }

    #[test]
    fn the_slower_the_ring_the_shorter_the_first_get() {
        let lengths =
            [700, 1100, 1200, 9000].map(|it| after(&mut GetThreshold::default(), &[it; 5]));
        assert_eq!(lengths, [ALWAYS_GET, (240 << 10) + 1, (160 << 10) + 1, (128 << 10) + 1]);
    }

    #[test]
    fn stray_samples_change_nothing() {
        assert_eq!(
            after(&mut GetThreshold::default(), &[9000, u32::MAX, 300, 90_000, 300]),
            ALWAYS_GET
        );
    }

    #[test]
    fn a_ring_that_was_slow_is_tried_again() {
        let mut threshold = GetThreshold::default();
        assert!(after(&mut threshold, &[3500; 5]) < ALWAYS_GET);
        (0..STALE).for_each(|_| threshold.age());
        assert_eq!(after(&mut threshold, &[3500; 3]), ALWAYS_GET);
        assert!(after(&mut threshold, &[3500]) < ALWAYS_GET);
    }
}
