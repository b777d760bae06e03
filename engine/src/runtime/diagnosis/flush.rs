//! Markers, which show that all that was sent before them on a link has arrived.

use twill_diagnosis::Markers;

use crate::{
    process::Address,
    protocol::wire::Verb,
    runtime::{Engine, Routes},
};

/// What a marker is for, which is its header's id.
const FLUSH: usize = 0;
const PROBE: usize = 1;
const CALL: usize = 2;
const ECHO: usize = 3;

/// What the poller counts.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// Messages, apart from markers and those that took the short path.
    pub(crate) others: u64,
    /// The last flush in which this process sent markers, and how many.
    sent: (u64, u64),
    /// The last flush of which it received markers, and how many.
    received: (u64, u64),
    echoes: usize,
}

impl Arrivals {
    pub(super) fn markers(&self) -> Markers {
        let (flush, sent) = self.sent;
        let received = if self.received.0 == flush { self.received.1 } else { 0 };
        Markers { flush, sent, received, arrivals: self.others }
    }
}

impl Routes {
    #[cold]
    pub(crate) fn take_marker(&mut self, engine: &Engine, from: Address, id: usize, flush: u64) {
        let Arrivals { others, received, echoes, .. } = &mut self.arrivals;
        match id {
            FLUSH if flush > received.0 => *received = (flush, 1),
            FLUSH => received.1 += u64::from(flush == received.0),
            CALL => engine.send_marker(from, ECHO, 0),
            ECHO => *echoes += 1,
            _ => {}
        }
        // These two wake no wait and cause no message.
        *others -= u64::from(matches!(id, FLUSH | PROBE));
    }
}

impl Engine {
    fn send_marker(&self, peer: Address, id: usize, flush: u64) {
        self.send_control(peer, Verb::Marker.control(id, [flush, 0]));
    }

    fn linked_peers(&self) -> Vec<Address> {
        let channels = self.processes.peers().map(|peer| self.await_turn(&peer.channel));
        channels.filter(|channel| channel.is_linked()).map(|channel| channel.peer()).collect()
    }

    /// Sends a marker down each link and counts arrivals from now on, once for each `number`.
    pub(super) fn flush(&self, number: u64) {
        let peers = self.linked_peers();
        let mut poller = self.await_turn(&self.poller);
        if number > poller.routes.arrivals.sent.0 {
            // So the next arrival cannot take the short path, which does not count.
            poller.routes.forget_recent();
            let arrivals = &mut poller.routes.arrivals;
            (arrivals.sent, arrivals.others) = ((number, peers.len() as u64), 0);
            drop(poller);
            peers.into_iter().for_each(|peer| self.send_marker(peer, FLUSH, number));
        }
    }

    /// Sends `peer` something that it ignores, so that the link fails if the peer has gone.
    pub(super) fn probe(&self, peer: Address) {
        if self.await_turn(&self.processes.peer(peer).channel).is_quiet() {
            self.send_marker(peer, PROBE, 0);
            // A link may take a message though it is closed, and say so only when it is asked.
            self.with_channel(peer, |engine, channel| channel.schedule(engine));
        }
    }

    /// Waits until all that this process has sent within its world has arrived, or a link fails.
    pub(super) async fn await_delivery(&self) {
        let peers: Vec<_> = self.linked_peers().into_iter().filter(|it| it.world == 0).collect();
        peers.iter().for_each(|&peer| self.send_marker(peer, CALL, 0));
        let expected = peers.len();
        self.watch(&self.poller, move |_, poller| {
            (poller.routes.arrivals.echoes >= expected || poller.routes.faults.any()).then_some(())
        })
        .await;
    }
}
