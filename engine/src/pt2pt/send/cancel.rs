//! Cancelling sends: for `MPI_Cancel` (MPI 4.1 section 3.8.4), and on a context that was halted.

use rustc_hash::FxHashSet;
use twill_matching::ContextId;
use twill_transport::Header;

use super::Send;
use crate::{
    Error,
    pt2pt::{
        Engine, Halt, PacketType,
        endpoint::{Endpoint, Queued, State},
    },
    worker::{EndpointId, Outcome, Slot},
};

impl Engine {
    /// Cancels the send of `slot`, which is marked for cancellation. If it has been transmitted,
    /// this sends the receiver a cancel request.
    pub(crate) fn cancel_send(&self, id: EndpointId, slot: &Slot) {
        let cell = &self.processes.peer(id).endpoint;
        if let Some(mut endpoint) = cell.enter() {
            endpoint.cancel_at(self, slot.position(), slot.address());
            return;
        }
        let (position, address) = (slot.position(), slot.address());
        self.hand_over(cell, move |engine, endpoint| {
            // The endpoint's owner may have moved the send since its position was read.
            if !endpoint.cancel_at(engine, position, address) {
                endpoint.cancel_all(engine, |send| send.completer.is_unwanted(), None);
            }
        });
    }
}

impl Endpoint {
    /// Returns whether the send whose slot has `address` was at `position`.
    fn cancel_at(&mut self, engine: &Engine, position: u32, address: usize) -> bool {
        if let State::Bypassed = self.state {
            engine.with_endpoint(self.peer, |engine, first| {
                first.cancel_all(engine, |send| send.completer.is_unwanted(), None);
            });
            return true;
        }
        let chosen = |it: &Send| it.completer.address() == address && it.completer.is_unwanted();
        let first = self.queued.wrapping_sub(self.backlog.len() as u32);
        let found = self.cancel_queued(position.wrapping_sub(first) as usize, chosen, None)
            || self.cancel_open(engine, position as usize, chosen, None);
        self.close_gaps();
        found
    }

    /// Removes the entries of cancelled sends once they may be half of the backlog, which amortises
    /// the cost, and renumbers the other sends.
    fn close_gaps(&mut self) {
        if self.cancelled as usize <= self.backlog.len() / 2 {
            return;
        }
        self.backlog.retain(|item| !matches!(item, Queued::Cancelled));
        (self.queued, self.cancelled) = (self.backlog.len() as u32, 0);
        for (position, item) in (0..).zip(&self.backlog) {
            if let Queued::Send(send) = item {
                send.completer.set_position(position);
            }
        }
    }

    /// Fails the sends on `contexts` that `halt` covers. A transmitted one still needs its reply,
    /// since the receiver may be reading its buffer.
    pub(in crate::pt2pt) fn halt(
        &mut self,
        engine: &Engine,
        contexts: &FxHashSet<ContextId>,
        halt: &Halt,
    ) {
        let covered = |Send { header, .. }: &Send| {
            contexts.contains(&ContextId::from_words(header.context)) && halt.covers(header.tag)
        };
        self.cancel_all(engine, covered, Some(halt.error()));
    }

    fn cancel_all(
        &mut self,
        engine: &Engine,
        chosen: impl Fn(&Send) -> bool + Copy,
        error: Option<&Error>,
    ) {
        for at in 0..self.backlog.len() {
            self.cancel_queued(at, chosen, error);
        }
        self.close_gaps();
        for id in self.in_flight.open_sends.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.cancel_open(engine, id, chosen, error);
        }
    }

    /// Ends backlog entry `at` if it is a send that is `chosen`, and returns whether it did.
    fn cancel_queued(
        &mut self,
        at: usize,
        chosen: impl Fn(&Send) -> bool,
        error: Option<&Error>,
    ) -> bool {
        let is_chosen = |item: &&mut Queued| matches!(item, Queued::Send(send) if chosen(send));
        let item = self.backlog.get_mut(at).filter(is_chosen);
        let Some(Queued::Send(send)) = item.map(|it| std::mem::replace(it, Queued::Cancelled))
        else {
            return false;
        };
        self.cancelled += 1;
        send.end(error.cloned().map_or(Outcome::CANCELLED, Outcome::from));
        true
    }

    /// Submits a cancel request for the open send `id` if it is `chosen`, and returns whether it is.
    fn cancel_open(
        &mut self,
        engine: &Engine,
        id: usize,
        chosen: impl Fn(&Send) -> bool,
        error: Option<&Error>,
    ) -> bool {
        let send = self.in_flight.existing().and_then(|it| it.open_sends.get_mut(id));
        let Some(send) = send.filter(|send| chosen(send)) else {
            return false;
        };
        if !std::mem::replace(&mut send.is_cancelling, true) {
            send.halted = error.cloned();
            self.submit(engine, Queued::Cancel(id));
        }
        true
    }

    /// Returns the request if the link is full.
    pub(in crate::pt2pt) fn transmit_cancel(
        &mut self,
        engine: &Engine,
        id: usize,
    ) -> Option<Queued> {
        // The id may have passed to another send while the request waited.
        let send = self.in_flight.open_sends.get(id).filter(|send| send.is_cancelling)?;
        let State::Up(connection) = &mut self.state else { return None };
        let sent = connection
            .link
            .send(&Header { control: PacketType::Cancel.with(id), ..send.header }, &[]);
        (!self.after_send(engine, sent)).then_some(Queued::Cancel(id))
    }
}
