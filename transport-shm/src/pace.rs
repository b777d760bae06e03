//! How fast long messages come out of a ring, and so from which length a get is faster.
//!
//! It is measured, because it varies severalfold with the processor and with whether the two cores
//! share a cache. Unbound processes move, and a virtual machine's topology is made up.

use std::time::Instant;

use crate::ring::MAX_PAYLOAD;

/// From this length on a get is always used.
pub const ALWAYS_GET: usize = 1 << 20;
/// The nanoseconds that a get takes longer to start than pieces do, and then for each piece's worth
/// of bytes. That is mostly the kernel's work on small pages.
const GET_START: u32 = 3400;
const GET_PIECE: u32 = 880;
/// So many pieces are always preferred. They need no handshake, and whatever slows the ring slows a
/// get's handshakes and its pinning of pages too.
const FEWEST_PIECES: u32 = 8;

/// One piece in so many is timed.
const SAMPLED: u8 = 15;
/// Gets tell nothing of the ring, so it is tried again after this many reminders without a piece.
const STALE: u8 = 16;

#[derive(Default)]
pub struct Pace {
    /// The nanoseconds that the latest timed pieces took, or zero.
    samples: [u32; 5],
    untimed: u8,
    reminders: u8,
    /// The most pieces that are faster than a get, or zero if that is not known.
    pieces: u32,
}

/// The shortest message for which a get is faster, given [`Pace::pieces`].
pub fn min_get(pieces: u32) -> usize {
    match pieces {
        0 => ALWAYS_GET,
        _ => (pieces as usize).saturating_mul(MAX_PAYLOAD).saturating_add(1).min(ALWAYS_GET),
    }
}

impl Pace {
    pub fn pieces(&self) -> u32 {
        self.pieces
    }

    /// Call it before a whole piece is read. If it gives a time, call [`Self::end`] afterwards.
    #[inline(always)]
    pub fn begin(&mut self) -> Option<Instant> {
        self.untimed += 1;
        (self.untimed >= SAMPLED).then(Instant::now)
    }

    #[cold]
    pub fn end(&mut self, began: Instant) {
        self.note(began.elapsed().as_nanos().try_into().unwrap_or(u32::MAX));
    }

    /// Is called each time that room is given back.
    pub fn remind(&mut self) {
        self.reminders += 1;
        if self.reminders >= STALE {
            (self.samples, self.reminders, self.pieces) = Default::default();
        }
    }

    fn note(&mut self, nanoseconds: u32) {
        (self.untimed, self.reminders) = (0, 0);
        self.samples.rotate_left(1);
        self.samples[4] = nanoseconds;
        let mut sorted = self.samples;
        sorted.sort_unstable();
        // Page faults and interrupts only ever add time.
        let dearer = sorted[1].saturating_sub(GET_PIECE);
        self.pieces = GET_START.checked_div(dearer).map_or(0, |pieces| pieces.max(FEWEST_PIECES));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(pace: &mut Pace, samples: &[u32]) -> usize {
        samples.iter().for_each(|&sample| pace.note(sample));
        min_get(pace.pieces())
    }

    #[test]
    fn the_slower_the_ring_the_shorter_the_first_get() {
        let lengths = [700, 1100, 1200, 9000].map(|it| after(&mut Pace::default(), &[it; 5]));
        assert_eq!(lengths, [ALWAYS_GET, (240 << 10) + 1, (160 << 10) + 1, (128 << 10) + 1]);
    }

    #[test]
    fn stray_samples_change_nothing() {
        assert_eq!(after(&mut Pace::default(), &[9000, u32::MAX, 300, 90_000, 300]), ALWAYS_GET);
    }

    #[test]
    fn a_ring_that_was_slow_is_tried_again() {
        let mut pace = Pace::default();
        assert!(after(&mut pace, &[3500; 5]) < ALWAYS_GET);
        (0..STALE).for_each(|_| pace.remind());
        assert_eq!(after(&mut pace, &[3500; 3]), ALWAYS_GET);
        assert!(after(&mut pace, &[3500]) < ALWAYS_GET);
    }
}
