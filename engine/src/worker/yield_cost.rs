//! Tells from a yield's time whether it ran another thread, also where system calls are slow.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

/// On most machines, a yield that takes more nanoseconds than this has switched.
const USUAL_LIMIT: u32 = 1500;
/// After this many longer ones in a row, the kernel's count of switches is compared.
const SERIES: u8 = 32;

/// A thread's latest yields that were all above the usual limit.
#[derive(Clone, Copy, Default)]
struct Series {
    len: u8,
    /// The kernel's count when half of them were over.
    switches: u64,
    shortest: u32,
}

thread_local!(static LONG_YIELDS: Cell<Series> = Cell::default());

#[derive(Default)]
pub(super) struct YieldCost {
    /// This machine's limit, or 0 until yields are found to exceed the usual one with no switch.
    limit: AtomicU32,
}

impl YieldCost {
    pub fn has_switched(&self, took: Duration, count_switches: impl FnOnce() -> u64) -> bool {
        let took = took.as_nanos().try_into().unwrap_or(u32::MAX);
        if let limit @ 1.. = self.limit.load(Relaxed) {
            return took > limit;
        }
        let mut series = LONG_YIELDS.replace(Series::default());
        // A seeded schedule must not depend on the kernel's count.
        if took <= USUAL_LIMIT || cfg!(shuttle) {
            return took > USUAL_LIMIT;
        }
        series.shortest = if series.len == 0 { took } else { series.shortest.min(took) };
        series.len += 1;
        if series.len == SERIES / 2 {
            series.switches = count_switches();
        } else if series.len == SERIES {
            if count_switches() == series.switches {
                // A switch there and back takes two yields, and more.
                self.limit.store(series.shortest.saturating_mul(2), Relaxed);
            }
            return true;
        }
        LONG_YIELDS.set(series);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether yields of 2 and 5 µs count as switches, after many of `micros` with `switches` each.
    fn judged(micros: &[u64], switches: u64) -> [bool; 2] {
        let cost = YieldCost::default();
        for (count, &took) in (0..1000).zip(micros.iter().cycle()) {
            cost.has_switched(Duration::from_micros(took), || count * switches);
        }
        [2, 5].map(|took| cost.has_switched(Duration::from_micros(took), || u64::MAX))
    }

    #[test]
    fn only_yields_that_are_all_slow_with_no_switch_raise_the_limit() {
        assert_eq!(judged(&[2, 3, 90], 0), [false, true]);
        assert_eq!(judged(&[2, 3, 90], 1), [true, true]);
        assert_eq!(judged(&[1, 50, 50], 0), [true, true]);
    }
}
