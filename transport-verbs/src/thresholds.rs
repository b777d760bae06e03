//! The lengths at which the protocol changes, from the ports' rate and this node's measured costs.

use std::{fmt, hint::black_box, io, time::Instant};

use twill_transport::Region;

use crate::{
    device::{AccessFlags, ProtectionDomain},
    sizes::MAX_PAYLOAD,
};

/// Modelled, in nanoseconds: what a rendezvous adds to a message, and what sending a fragment takes.
const RENDEZVOUS: f64 = 4000.0;
const PER_FRAGMENT: f64 = 200.0;

/// No shorter message is read by its receiver, so none has the costs measured.
pub const LEAST_GET: usize = 16 << 10;
/// From here a get frees both processors for long enough, even where the link is the limit.
const MOST_GET: usize = 64 << 10;

/// What moving data costs a processor, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Costs {
    /// Registering and deregistering one page.
    pub registration: f64,
    /// Each further byte of that.
    pub registered_byte: f64,
    /// Copying a byte.
    pub copied_byte: f64,
}

impl Costs {
    /// UCX's model of a registration, and a copy at 10 GB/s.
    pub const MODEL: Self =
        Self { registration: 16_000.0, registered_byte: 0.06, copied_byte: 0.1 };

    /// Takes the best of three for each.
    pub(crate) fn measure(domain: &ProtectionDomain) -> io::Result<Self> {
        const LEN: usize = 256 << 10;
        let mut memory = Vec::new();
        memory.try_reserve_exact(4 * LEN)?;
        memory.resize(4 * LEN, 1u8);
        let (first, rest) = memory.split_at_mut(LEN);
        let [mut page, mut whole, mut copy] = [f64::MAX; 3];
        let since = |began: Instant| began.elapsed().as_nanos() as f64;
        for source in rest.chunks(LEN) {
            for (best, len) in [(&mut page, 1), (&mut whole, LEN)] {
                let (region, began) = (Region { start: first.as_mut_ptr(), len }, Instant::now());
                // SAFETY: it is dropped at once.
                unsafe { domain.register(region, AccessFlags::LOCAL_WRITE) }?;
                *best = best.min(since(began));
            }
            let began = Instant::now();
            black_box(&mut *first).copy_from_slice(source);
            copy = copy.min(since(began));
        }
        let registered_byte = (whole - page).max(0.0) / LEN as f64;
        Ok(Self { registration: page, registered_byte, copied_byte: copy / LEN as f64 })
    }
}

/// Lengths in bytes, and what they follow from. `usize::MAX` is never.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Thresholds {
    /// From here the receiver reads a message whose registration is cached. A shorter one is copied.
    pub get: usize,
    /// The same for a buffer that must be registered each time, before the transfer can begin.
    pub uncached_get: usize,
    /// From here the local buffer of a get or put, if it is not cached, is registered in fragments
    /// while earlier ones move. A shorter one is copied.
    pub pipelined: usize,
    /// The length of those fragments.
    pub fragment: usize,
    /// The costs on this node.
    pub costs: Costs,
    /// The rate of the preferred ports together, or 100 Gb/s if they do not tell.
    pub megabits: u32,
}

impl Thresholds {
    /// Each is where the modelled times of two ways are equal, rounded up to a power of two.
    pub fn new(costs: Costs, megabits: u32) -> Self {
        let Costs { registration, registered_byte, copied_byte } = costs;
        let megabits = if megabits == 0 { 100_000 } else { megabits };
        let wire = 8000.0 / f64::from(megabits);
        let copying = wire.max(copied_byte + PER_FRAGMENT / MAX_PAYLOAD as f64);
        let break_even = |fixed: f64, per_byte: f64| {
            match copying - per_byte {
                gain if gain > 0.0 => ((fixed / gain) as usize).checked_next_power_of_two(),
                _ => None,
            }
            .unwrap_or(usize::MAX)
        };
        // Copying, too, takes a while to fill its pipeline.
        let rendezvous = RENDEZVOUS - 2.0 * copied_byte * MAX_PAYLOAD as f64;
        let get = break_even(rendezvous, wire).clamp(LEAST_GET, MOST_GET);
        // The fixed cost is about a third of a fragment's.
        let fragment = (registration / registered_byte.max(wire)) as usize;
        let fragment = fragment.clamp(MOST_GET, 1 << 20).next_power_of_two();
        let per_fragment = registration + registered_byte * fragment as f64;
        Self {
            get,
            uncached_get: break_even(rendezvous + registration, wire + registered_byte).max(get),
            pipelined: break_even(per_fragment, wire.max(per_fragment / fragment as f64)).max(get),
            fragment,
            costs,
            megabits,
        }
    }
}

impl fmt::Display for Costs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (fixed, per_byte) = (self.registration / 1000.0, self.registered_byte);
        write!(
            f,
            "registering {fixed:.1} us + {per_byte:.3} ns/B, copying {:.3} ns/B",
            self.copied_byte
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_kib(costs: Costs, gigabits: u32) -> [Option<usize>; 3] {
        let Thresholds { get, uncached_get, pipelined, .. } =
            Thresholds::new(costs, gigabits * 1000);
        [get, uncached_get, pipelined].map(|it| (it != usize::MAX).then_some(it >> 10))
    }

    #[test]
    fn a_faster_link_or_a_cheaper_registration_favours_gets() {
        assert_eq!(in_kib(Costs::MODEL, 25), [Some(64), None, None]);
        assert_eq!(in_kib(Costs::MODEL, 200), [Some(32), Some(1024), Some(2048)]);
        let huge_pages = Costs { registered_byte: 0.001, ..Costs::MODEL };
        assert_eq!(in_kib(huge_pages, 200), [Some(32), Some(256), Some(256)]);
    }
}
