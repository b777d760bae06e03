//! Whether this process sends and receives long messages at the same time.
//!
//! A get through the kernel is slower than a plain copy, and wins only because an idle sender does
//! half of it. Where every process has its own message to receive, fragments are faster.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

/// Counts as one rendezvous in flight, until it is dropped.
pub(super) type Rendezvous = Arc<()>;

#[derive(Default)]
pub(super) struct Duplex {
    sends: Rendezvous,
    receives: Rendezvous,
    /// Whether a send began during the last receive, as the next then probably will.
    has_overlapped: AtomicBool,
}

impl Duplex {
    pub(super) fn begin_send(&self) -> Rendezvous {
        if Arc::strong_count(&self.receives) > 1 {
            self.has_overlapped.store(true, Relaxed);
        }
        Arc::clone(&self.sends)
    }

    /// Also returns whether this process is likely to send during it.
    pub(super) fn begin_receive(&self) -> (Rendezvous, bool) {
        let is_duplex =
            self.has_overlapped.swap(false, Relaxed) || Arc::strong_count(&self.sends) > 1;
        (Arc::clone(&self.receives), is_duplex)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exchange_in_either_order_is_duplex_and_a_ping_pong_is_not() {
        let duplex = Duplex::default();
        let send_first = || (duplex.begin_send(), duplex.begin_receive()).1.1;
        let receive_first = || (duplex.begin_receive(), duplex.begin_send()).0.1;
        let in_turn = || {
            drop(duplex.begin_send());
            duplex.begin_receive().1
        };
        let seen =
            [in_turn(), send_first(), receive_first(), receive_first(), in_turn(), in_turn()];
        assert_eq!(seen, [false, true, false, true, true, false]);
    }
}
