//! Seeded data in which every byte depends on its position.

use std::fmt;

/// The most bytes that a mismatch quotes.
const QUOTED: usize = 8;
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// An endless stream of bytes. No part of one is like another part, or like another stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern(pub u64);

impl Pattern {
    /// Another pattern for each `label`.
    pub fn child(self, label: u64) -> Self {
        // Without the addition, 0 would be its own child.
        Self(mix(mix(self.0.wrapping_add(GOLDEN_RATIO)) ^ label))
    }

    /// Its first `len` bytes.
    pub fn bytes(self, len: usize) -> Vec<u8> {
        let (mut words, mut state) = (vec![0u64; len.div_ceil(8)], self.0);
        for word in &mut words {
            state = state.wrapping_add(GOLDEN_RATIO);
            *word = mix(state).to_le();
        }
        bytemuck::cast_slice(&words)[..len].to_vec()
    }
}

/// The finalizer of SplitMix64.
#[inline(always)]
fn mix(mut word: u64) -> u64 {
    word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

/// Where two runs of bytes first differ.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mismatch {
    offset: usize,
    expected: Vec<u8>,
    found: Vec<u8>,
    bytes: usize,
    bits: u64,
}

impl Mismatch {
    /// Compares two runs of one length.
    pub fn find(expected: &[u8], found: &[u8]) -> Option<Self> {
        assert_eq!(expected.len(), found.len());
        if expected == found {
            return None;
        }
        let changes = || expected.iter().zip(found).map(|(expected, found)| expected ^ found);
        let offset = changes().position(|change| change != 0)?;
        let quote = |bytes: &[u8]| bytes[offset..].iter().take(QUOTED).copied().collect();
        Some(Self {
            offset,
            expected: quote(expected),
            found: quote(found),
            bytes: changes().filter(|&change| change != 0).count(),
            bits: changes().map(|change| u64::from(change.count_ones())).sum(),
        })
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = |bytes: &[u8]| bytes.iter().map(|it| format!(" {it:02x}")).collect::<String>();
        let (expected, found) = (hex(&self.expected), hex(&self.found));
        write!(f, "at offset {}, expected{expected} and found{found}", self.offset)?;
        match (self.bits, self.bytes) {
            (1, _) => write!(f, " (1 bit differs)"),
            (bits, 1) => write!(f, " ({bits} bits of 1 byte differ)"),
            (bits, bytes) => write!(f, " ({bits} bits of {bytes} bytes differ)"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_word_repeats_within_a_pattern_or_among_its_children() {
        let streams = [Pattern(0), Pattern(1), Pattern(0).child(0), Pattern(0).child(1)];
        let bytes = streams.map(|pattern| pattern.bytes(1 << 14)).concat();
        let words: std::collections::HashSet<_> = bytes.chunks(8).collect();
        assert_eq!(words.len(), bytes.len() / 8);
    }

    #[test]
    fn a_mismatch_gives_the_offset_and_both_bytes() {
        assert_eq!(Mismatch::find(&[1, 2], &[1, 2]), None);
        assert_eq!(
            Mismatch::find(&[1, 2, 0xff], &[1, 0x12, 0xff]).unwrap().to_string(),
            "at offset 1, expected 02 ff and found 12 ff (1 bit differs)"
        );
    }
}
