//! Whether a peer's core shares a cache with this one.
//!
//! It is measured, because unbound processes move and a virtual machine's topology is made up.

use std::time::{Duration, Instant};

/// A line comes faster than this from a core on the same cache, and slower from another die.
const FAR: Duration = Duration::from_nanos(85);
/// The score moves by one for each sample, so a stray sample changes no verdict.
const MAX_SCORE: u8 = 5;

#[derive(Default)]
pub struct Distance {
    last_word: u64,
    /// The last load found nothing new.
    waiting: bool,
    score: u8,
}

impl Distance {
    /// Runs `load` on a word that only the peer writes. If the word has changed, it came from the
    /// peer's cache, and the time that this took is a sample.
    #[inline(always)]
    pub fn time(&mut self, load: impl FnOnce() -> u64) -> u64 {
        // Reading the clock would only slow down a sender that spins on a full ring.
        // The first reading brings the clock's own memory into the cache.
        let clock = (!self.waiting).then(|| [Instant::now(), Instant::now(), Instant::now()]);
        let word = load();
        self.waiting = std::mem::replace(&mut self.last_word, word) == word;
        if let (Some([_, before, start]), false) = (clock, self.waiting) {
            self.note(start.elapsed().saturating_sub(start - before));
        }
        word
    }

    fn note(&mut self, latency: Duration) {
        let score = if latency >= FAR { self.score + 1 } else { self.score.saturating_sub(1) };
        self.score = score.min(MAX_SCORE);
    }

    pub fn is_far(&self) -> bool {
        self.score > MAX_SCORE / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verdict_follows_a_move_but_not_a_stray_sample() {
        let mut distance = Distance::default();
        let samples = [20, 900, 20, 120, 120, 120, 120, 120, 0, 120, 20, 20, 20];
        let verdicts = samples.map(|nanoseconds| {
            distance.note(Duration::from_nanos(nanoseconds));
            u8::from(distance.is_far())
        });
        assert_eq!(verdicts, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 0]);
    }
}
