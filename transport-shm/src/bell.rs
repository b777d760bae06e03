//! How a process learns of a message in a ring that it does not poll.
//!
//! The consumer parks a ring, runs the heavy barrier and looks at the ring once more. The producer
//! publishes a message, and looks at the parking. One of them sees what the other did, and a
//! producer that finds the ring parked rings the consumer's bell.

use crate::sync::{AtomicU32, AtomicU64, Edge, Ordering::Relaxed, light_barrier};

/// A bell tells this many groups of rings apart.
pub const TONES: usize = 63;
const ASLEEP: u64 = 1 << TONES;

/// A process's one word that all its peers can write: a bit for each tone, and [`ASLEEP`].
#[derive(Default)]
#[repr(C)]
pub struct Bell(AtomicU64);

impl Bell {
    /// Sounds `tone`, and says whether the caller must wake the owner.
    #[must_use]
    pub fn ring(&self, tone: usize) -> bool {
        self.0.fetch_or(1 << tone, Edge::RingBell.release());
        self.must_wake()
    }

    /// Says whether the owner sleeps. Only one caller is told so for each sleep.
    #[must_use]
    pub fn must_wake(&self) -> bool {
        self.0.load(Relaxed) & ASLEEP != 0 && self.0.fetch_and(!ASLEEP, Relaxed) & ASLEEP != 0
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.0.load(Relaxed) & !ASLEEP != 0
    }

    /// Silences the bell, and gives the tones that were sounded.
    pub fn answer(&self) -> impl Iterator<Item = usize> + use<> {
        let mut tones = self.0.fetch_and(ASLEEP, Edge::HearBell.acquire()) & !ASLEEP;
        std::iter::from_fn(move || {
            let tone = tones.trailing_zeros() as usize;
            tones &= tones.checked_sub(1)?;
            Some(tone)
        })
    }

    /// Asks to be woken. A heavy barrier and a last look for work must follow.
    pub fn fall_asleep(&self) {
        self.0.fetch_or(ASLEEP, Relaxed);
    }

    pub fn wake_up(&self) {
        self.0.fetch_and(!ASLEEP, Relaxed);
    }
}

/// Zero while a ring is polled, else one more than the tone that its producer must sound.
#[derive(Default)]
#[repr(C)]
pub struct Parking(AtomicU32);

impl Parking {
    /// For the consumer. A heavy barrier and a last look at the ring must follow.
    pub fn park(&self, tone: usize) {
        self.0.swap(tone as u32 + 1, Relaxed);
    }

    /// Ends the parking, and gives its tone unless the other end was first.
    pub fn end(&self) -> Option<usize> {
        Some(self.0.swap(0, Relaxed).checked_sub(1)? as usize % TONES)
    }

    /// For the consumer.
    pub fn has_ended(&self) -> bool {
        self.0.load(Relaxed) == 0
    }

    /// For the producer, after it has published a message.
    #[inline(always)]
    pub fn needs_bell(&self) -> bool {
        light_barrier();
        !self.has_ended()
    }
}
