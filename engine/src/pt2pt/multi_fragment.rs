//! Multi-fragment eager messages: too long for one packet, but sent without waiting for a CTS,
//! under credit.
//!
//! That saves the round trip of a rendezvous. The envelope is matched like any other, while the
//! fragments go to the sender's endpoint, which keeps those that come before the match.

use std::collections::hash_map::Entry;

use twill_transport::Flow;

use super::{
    Engine,
    endpoint::{Endpoint, InFlight},
    message::Receive,
};
use crate::{
    Error, ErrorClass,
    worker::{EndpointId, Outcome},
};

/// The longest such message. Beyond it the round trip is lost in the copying, and a message that
/// is not expected would cost a long second copy.
pub(super) const LONGEST: usize = 128 << 10;

/// Distinguishes such a message's number from a rendezvous receive's id, in a fragment's header.
pub(super) const NUMBERS: u64 = 1 << 63;

/// A multi-fragment message that has not been both matched and received whole.
pub(super) enum Reassembly {
    /// The bytes that have come before the match.
    Unmatched(Vec<u8>),
    Matched {
        target: Target,
        received: usize,
    },
    /// Its receive has failed with the endpoint, though fragments may still come.
    Abandoned,
}

/// Where a matched message goes.
pub(super) struct Target {
    pub(super) len: usize,
    /// The receive and how it ends, or nothing if the message is dropped.
    pub(super) receive: Option<(Receive, Outcome)>,
}

impl Target {
    fn write(&self, offset: usize, fragment: &[u8]) {
        if let Some((Receive { buffer, .. }, _)) = &self.receive
            && let Some(space) = buffer.len().checked_sub(offset)
        {
            buffer.write(offset, &fragment[..fragment.len().min(space)]);
        }
    }

    fn finish(self, engine: &Engine, sender: EndpointId) {
        if let Some((receive, outcome)) = self.receive {
            receive.completer.complete(outcome);
        }
        engine.refund(sender, self.len);
    }

    fn fail(self, error: &Error) {
        if let Some((receive, _)) = self.receive {
            receive.completer.complete(error.clone());
        }
    }
}

impl Endpoint {
    /// Gives the multi-fragment message `number` to its `target`.
    pub(super) fn claim(&mut self, engine: &Engine, number: u64, target: Target) {
        self.mark_used(engine);
        let early = match self.in_flight.reassemblies.remove(&number) {
            None => Vec::new(),
            Some(Reassembly::Unmatched(early)) if early.len() <= target.len => early,
            Some(other) => {
                self.in_flight.reassemblies.insert(number, other);
                engine.reject(self.peer, format_args!("fragments that do not fit their envelope"));
                return target.fail(&Error::new(ErrorClass::Intern, "the message was damaged"));
            }
        };
        target.write(0, &early);
        if early.len() == target.len {
            target.finish(engine, self.id());
        } else if let Some(Err(error)) = self.transport() {
            self.in_flight.reassemblies.insert(number, Reassembly::Abandoned);
            target.fail(&error);
        } else {
            self.in_flight
                .reassemblies
                .insert(number, Reassembly::Matched { target, received: early.len() });
        }
    }

    pub(super) fn receive_eager_fragment(
        &mut self,
        engine: &Engine,
        number: u64,
        offset: usize,
        fragment: &[u8],
    ) -> Flow {
        self.mark_used(engine);
        let mut reassembly = match self.in_flight.reassemblies.entry(number) {
            Entry::Occupied(reassembly) => reassembly,
            Entry::Vacant(vacant) => vacant.insert_entry(Reassembly::Unmatched(Vec::new())),
        };
        match reassembly.get_mut() {
            Reassembly::Unmatched(early)
                if early.len() == offset && offset + fragment.len() <= LONGEST =>
            {
                // Doubling could take twice the credit that the message paid.
                early.reserve_exact(fragment.len());
                early.extend_from_slice(fragment);
            }
            Reassembly::Matched { target, received }
                if *received == offset && offset + fragment.len() <= target.len =>
            {
                target.write(offset, fragment);
                *received += fragment.len();
                if *received == target.len
                    && let Reassembly::Matched { target, .. } = reassembly.remove()
                {
                    target.finish(engine, self.id());
                    return Flow::Pause;
                }
            }
            Reassembly::Abandoned => {}
            _ => engine
                .reject(self.peer, format_args!("an eager fragment with a wrong offset or length")),
        }
        Flow::Continue
    }
}

impl InFlight {
    /// Fails the receives whose fragments will never come. What came whole can still be received.
    pub(super) fn fail_reassemblies(&mut self, error: &Error) {
        for reassembly in
            self.reassemblies.values_mut().filter(|it| matches!(it, Reassembly::Matched { .. }))
        {
            if let Reassembly::Matched { target, .. } =
                std::mem::replace(reassembly, Reassembly::Abandoned)
            {
                target.fail(error);
            }
        }
    }
}
