//! The receiver's half of a rendezvous.

use twill_transport::{Flow, Header, Operation, Region, Transfer, TransferId};

use super::{
    Engine,
    duplex::Rendezvous,
    endpoint::{Endpoint, PendingFin, Queued, State},
    message::Receive,
    multi_fragment,
    wire::{PacketType, Rts},
};
use crate::{
    Error,
    worker::{EndpointId, Outcome},
};

/// A receive that has matched an RTS, and waits for the data.
pub(super) struct RendezvousReceive {
    receive: Receive,
    /// How the receive ends if the data comes. Its status has the number of bytes wanted.
    outcome: Outcome,
    /// The sender's id.
    send: usize,
    rts: Rts,
    /// The bytes that have arrived in fragments, once a CTS was sent.
    received: Option<usize>,
    _counted: Rendezvous,
    is_duplex: bool,
}

impl RendezvousReceive {
    pub(super) fn new(
        engine: &Engine,
        receive: Receive,
        outcome: Outcome,
        send: usize,
        rts: Rts,
    ) -> Self {
        let (_counted, is_duplex) = engine.protocols.duplex.begin_receive();
        // Fragments need the sender, which may compute. And ranks that take turns on a core save
        // switches with a get.
        let is_duplex = is_duplex && engine.has_progress_thread() && !engine.is_core_contended();
        Self { receive, outcome, send, rts, received: None, _counted, is_duplex }
    }

    pub(super) fn fail(self, error: &Error) {
        self.receive.completer.complete(error.clone());
    }

    fn finish(self) {
        self.receive.completer.complete(self.outcome);
    }

    fn wanted(&self) -> usize {
        self.outcome.status.bytes
    }

    fn clear_to_send(&mut self, id: usize) -> Header {
        self.received = Some(0);
        PacketType::Cts.control(self.send, [id as u64, self.wanted() as u64])
    }
}

impl Endpoint {
    pub(super) fn start_rendezvous(&mut self, engine: &Engine, receive: RendezvousReceive) {
        if receive.wanted() == 0 {
            return self.finish_get(engine, receive);
        }
        self.mark_used(engine);
        let id = self.in_flight.rendezvous.insert(receive);
        self.submit(engine, Queued::Rendezvous(id));
    }

    /// Starts a get, or else sends a CTS. Returns what is left to send.
    pub(super) fn begin_rendezvous(&mut self, engine: &Engine, id: usize) -> Option<Queued> {
        let State::Up(connection) = &mut self.state else { return Some(Queued::Rendezvous(id)) };
        let receive = &mut self.in_flight.rendezvous[id];
        if let Some(remote) = receive.rts.key_for(connection.kind)
            && let Some(buffer) = receive.receive.buffer.region()
            && !(receive.is_duplex && connection.link.gets_through_kernel(remote))
        {
            let local = Region { len: receive.wanted(), ..buffer };
            let transfer = Transfer { operation: Operation::Get, local, remote };
            // SAFETY: the buffer is lent until the receive completes, which it does only after the
            // get has ended or the link was dropped.
            if unsafe { connection.link.start(transfer, TransferId(id as u64)) }.is_ok() {
                self.schedule(engine);
                return None;
            }
        }
        let cts = receive.clear_to_send(id);
        let sent = connection.link.send(&cts, &[]);
        if let Some(buffer) = receive.receive.buffer.region() {
            Region { len: receive.wanted(), ..buffer }.populate_if_fresh();
        }
        (!self.after_send(engine, sent)).then_some(Queued::Control(cts))
    }

    pub(super) fn end_get(
        &mut self,
        engine: &Engine,
        transfer: TransferId,
        result: Result<(), twill_transport::Error>,
    ) {
        let id = transfer.0 as usize;
        match result {
            Ok(()) => {
                let receive = self.in_flight.rendezvous.remove(id);
                self.finish_get(engine, receive);
            }
            Err(twill_transport::Error::Refused(_)) => {
                let cts = self.in_flight.rendezvous[id].clear_to_send(id);
                self.submit(engine, Queued::Control(cts));
            }
            Err(error) => self.in_flight.rendezvous.remove(id).fail(&error.into()),
        }
    }

    fn finish_get(&mut self, engine: &Engine, receive: RendezvousReceive) {
        let RendezvousReceive { receive: Receive { completer, .. }, outcome, send, .. } = receive;
        self.send_fin(
            engine,
            PendingFin { header: PacketType::Fin.control(send, [0; 2]), completer, outcome },
        );
    }

    /// Pauses after a message's last fragment, so that the program can post its next receive before
    /// the next message's fragments are taken, which would otherwise be copied twice.
    fn receive_fragment(
        &mut self,
        engine: &Engine,
        [id, offset]: [u64; 2],
        fragment: &[u8],
    ) -> Flow {
        if id & multi_fragment::NUMBERS != 0 {
            return self.receive_eager_fragment(engine, id, offset as usize, fragment);
        }
        let (id, offset) = (id as usize, offset as usize);
        let expected = |it: &&mut RendezvousReceive| {
            it.received == Some(offset) && fragment.len() <= it.wanted() - offset
        };
        let Some(receive) = self.in_flight.rendezvous.get_mut(id).filter(expected) else {
            engine.reject(self.peer, format_args!("a fragment that no receive expects"));
            return Flow::Continue;
        };
        receive.receive.buffer.write(offset, fragment);
        receive.received = Some(offset + fragment.len());
        if receive.received == Some(receive.wanted()) {
            self.in_flight.rendezvous.remove(id).finish();
            return Flow::Pause;
        }
        Flow::Continue
    }
}

impl Engine {
    pub(super) fn receive_fragment(
        &self,
        from: EndpointId,
        words: [u64; 2],
        fragment: &[u8],
    ) -> Flow {
        let endpoint = &self.processes.peer(from).endpoint;
        match endpoint.enter() {
            Some(mut endpoint) => endpoint.receive_fragment(self, words, fragment),
            None => {
                let fragment = fragment.to_vec();
                self.hand_over(endpoint, move |engine, it| {
                    _ = it.receive_fragment(engine, words, &fragment)
                });
                Flow::Continue
            }
        }
    }
}
