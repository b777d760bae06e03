//! Payload buffers that change hands: whoever empties a tray keeps it, for a payload of its own.
//!
//! Its lines are then in the writer's cache already, so they cross between the cores once for each
//! message. A line of the data area crosses twice, since the writer has to take it back first.
//! Trays are never returned, so one-way traffic soon runs out of them and uses the data area.

use std::{
    ops::Deref,
    sync::{Arc, OnceLock},
};

use twill_transport::cache::Apart;

use crate::{
    ring::{Ring, TRAYS, Tray},
    sync::{AtomicU64, Edge, Ordering::Relaxed},
};

/// The trays that a process starts with, until its link has proved busy.
const NARROW_TRAYS: usize = 4;

/// One process's view of the trays that it shares with one peer.
///
/// Each of the two brings the trays of its first ring, and they are numbered alternately. Both take
/// the lowest number that they hold, so that few are ever touched.
pub struct Trays<R> {
    /// 0 or 1: the index of this process's own ring.
    side: usize,
    /// They stay mapped whichever direction ends first.
    rings: [OnceLock<R>; 2],
    /// A tray's bit flips each time that it is emptied here. Only the polling thread writes it.
    emptied: Apart<AtomicU64>,
}

impl<R: Deref<Target = Ring> + Clone> Trays<R> {
    /// The peer must give the opposite `is_second`.
    pub fn new(is_second: bool) -> Self {
        Self { side: is_second.into(), rings: Default::default(), emptied: Apart::default() }
    }

    /// The right to fill trays, which only the first link to the peer gets.
    pub fn stack(self: &Arc<Self>, ring: &R) -> Option<Stack<R>> {
        self.rings[self.side].set(ring.clone()).ok()?;
        let flips = self.brought(0..NARROW_TRAYS.min(TRAYS));
        Some(Stack { trays: self.clone(), flips, is_wide: false })
    }

    /// Lets `read` see a tray that a message in `ring` names, and keeps the tray. Gives `None` if
    /// there is no such tray.
    #[inline(always)]
    pub fn empty<T>(&self, ring: &R, number: u8, read: impl FnOnce(&Tray) -> T) -> Option<T> {
        self.rings[1 - self.side].get_or_init(|| ring.clone());
        let value = read(self.tray(number.into())?);
        let emptied = self.emptied.0.load(Relaxed) ^ 1 << number;
        self.emptied.0.store(emptied, Edge::KeepTray.release());
        Some(value)
    }

    #[inline(always)]
    fn tray(&self, number: usize) -> Option<&Tray> {
        self.rings[number % 2].get()?.trays.get(number / 2)
    }

    fn brought(&self, indices: impl Iterator<Item = usize>) -> u64 {
        indices.map(|index| 1 << (2 * index + self.side)).sum()
    }
}

/// The empty trays that this process holds.
pub struct Stack<R> {
    trays: Arc<Trays<R>>,
    /// A tray is held while its bit here differs from that in `emptied`. So neither direction
    /// writes the other's word.
    flips: u64,
    is_wide: bool,
}

impl<R: Deref<Target = Ring> + Clone> Stack<R> {
    /// Takes a tray, which must then be sent.
    #[inline(always)]
    pub fn take(&mut self) -> Option<(u8, &Tray)> {
        let held = self.trays.emptied.0.load(Edge::SeeTray.acquire()) ^ self.flips;
        let number = held.trailing_zeros();
        let tray = self.trays.tray(number as usize)?;
        self.flips ^= 1 << number;
        Some((number as u8, tray))
    }

    /// Adds the rest of this process's trays.
    pub fn add_the_rest(&mut self) {
        // A second flip would claim the trays that the peer holds.
        if !std::mem::replace(&mut self.is_wide, true) {
            self.flips ^= self.trays.brought(NARROW_TRAYS..TRAYS);
        }
    }
}
