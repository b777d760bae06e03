//! Moves buffers that are transferred repeatedly to huge pages.
//!
//! Cross-memory attach spends as long on pinning small pages as on copying them. A move costs as
//! much as a few dozen copies, so an extent is only moved once it has had that traffic.

use std::sync::Mutex;

use twill_transport::{
    Region,
    settings::{SHM_HUGE_PAGES, Settings},
};

use crate::{heap, node};

const HUGE_PAGE: usize = 2 << 20;
/// The traffic after which an extent is moved.
const COLLAPSE_AFTER: usize = 32 * HUGE_PAGE;
/// How many extents are tracked. Buffers larger than all of them together are never moved.
const TRACKED: usize = 256;
/// From `linux/mman.h`, since Linux 6.1.
const MADV_COLLAPSE: libc::c_int = 25;

#[derive(Clone, Copy, Default)]
struct Extent {
    number: usize,
    traffic: usize,
}

impl Extent {
    /// Counts traffic, and returns whether a move is due. That is so again each time the traffic
    /// has doubled, since a move can fail and the memory may have been mapped anew.
    fn count(&mut self, number: usize, bytes: usize) -> bool {
        let before = if self.number == number { self.traffic } else { 0 };
        *self = Self { number, traffic: before.saturating_add(bytes) };
        (self.traffic / COLLAPSE_AFTER).leading_zeros() < (before / COLLAPSE_AFTER).leading_zeros()
    }
}

pub struct HugePages(Option<Mutex<Vec<Extent>>>);

impl HugePages {
    /// Does nothing unless transparent huge pages are in `madvise` mode.
    pub fn new(settings: &Settings) -> Self {
        let wanted = settings.value(&SHM_HUGE_PAGES)
            && rustix::param::page_size() == 4096
            && node::read("/sys/kernel/mm/transparent_hugepage/enabled")
                .is_some_and(|modes| modes.contains("[madvise]"));
        Self(wanted.then(Mutex::default))
    }

    /// Each VCI counts its own traffic, so that threads share no lock.
    pub fn for_vci(&self) -> Self {
        Self(self.0.is_some().then(Mutex::default))
    }

    /// Notes that `region` is about to be transferred. The heap is left alone, since peers map it.
    pub fn record_use(&self, region: Region) {
        if heap::offset_of(region).is_some() {
            return;
        }
        let Some(Ok(mut extents)) = self.0.as_ref().map(Mutex::try_lock) else { return };
        extents.resize(TRACKED, Extent::default());
        let (mut at, mut left) = (region.start.addr(), region.len.min(TRACKED * HUGE_PAGE));
        while left > 0 {
            let (number, bytes) = (at / HUGE_PAGE, left.min(HUGE_PAGE - at % HUGE_PAGE));
            if extents[number % TRACKED].count(number, bytes) {
                let start = region.start.with_addr(number * HUGE_PAGE);
                // SAFETY: this changes no byte, address or permission, and may fail freely.
                let result = unsafe { libc::madvise(start.cast(), HUGE_PAGE, MADV_COLLAPSE) };
                tracing::debug!(?start, succeeded = result == 0, "collapsing into a huge page");
            }
            (at, left) = (at.wrapping_add(bytes), left - bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_is_due_after_much_traffic_and_then_ever_more_rarely() {
        let mut extent = Extent::default();
        let due: Vec<_> = (1..=200).filter(|_| extent.count(7, HUGE_PAGE)).collect();
        assert_eq!(due, [32, 64, 128]);
    }

    #[test]
    fn extents_that_share_an_entry_do_not_add_up() {
        let mut extent = Extent::default();
        assert!(!(0..200).any(|turn| extent.count(turn % 2, HUGE_PAGE)));
    }
}
