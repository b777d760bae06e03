//! Pushed messages: too long for one eager message, but sent in pieces at once, under credit.
//!
//! That saves the round trip of a rendezvous. The envelope is matched like any other, while the
//! pieces go to the sender's channel, which keeps those that come before the match.

use std::collections::hash_map::Entry;

use twill_transport::Flow;

use super::{channel::Channel, message::Receive};
use crate::{Error, ErrorClass, process::Address, request::Outcome, runtime::Engine};

/// The longest pushed message. Beyond it the round trip is lost in the copying, and a message that
/// is not expected would cost a long second copy.
pub(super) const LONGEST: usize = 128 << 10;

/// Sets a pushed message's number apart from a fetch's id, in a piece's header.
pub(super) const NUMBERS: u64 = 1 << 63;

/// A pushed message that has not been both matched and received whole.
pub(super) enum Inflow {
    /// The bytes that have come before the match.
    Unmatched(Vec<u8>),
    Matched {
        target: Target,
        received: usize,
    },
    /// Its receive has failed with the channel, though pieces may still come.
    Abandoned,
}

/// Where a matched message goes.
pub(super) struct Target {
    pub(super) len: usize,
    /// The receive and how it ends, or nothing if the message is dropped.
    pub(super) receive: Option<(Receive, Outcome)>,
}

impl Target {
    fn write(&self, offset: usize, piece: &[u8]) {
        if let Some((Receive { buffer, .. }, _)) = &self.receive
            && let Some(room) = buffer.len().checked_sub(offset)
        {
            buffer.write(offset, &piece[..piece.len().min(room)]);
        }
    }

    fn finish(self, engine: &Engine, sender: Address) {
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

impl Channel {
    /// Gives the pushed message `number` to its `target`.
    pub(super) fn claim(&mut self, engine: &Engine, number: u64, target: Target) {
        let early = match self.inflows.remove(&number) {
            None => Vec::new(),
            Some(Inflow::Unmatched(early)) if early.len() <= target.len => early,
            Some(other) => {
                self.inflows.insert(number, other);
                engine.reject(self.peer, format_args!("a push that contradicts itself"));
                return target.fail(&Error::new(ErrorClass::Intern, "the message was damaged"));
            }
        };
        target.write(0, &early);
        if early.len() == target.len {
            target.finish(engine, self.peer);
        } else if let Some(Err(error)) = self.transport() {
            self.inflows.insert(number, Inflow::Abandoned);
            target.fail(&error);
        } else {
            self.inflows.insert(number, Inflow::Matched { target, received: early.len() });
        }
    }

    pub(super) fn take_pushed_piece(
        &mut self,
        engine: &Engine,
        number: u64,
        offset: usize,
        piece: &[u8],
    ) -> Flow {
        let mut inflow = match self.inflows.entry(number) {
            Entry::Occupied(inflow) => inflow,
            Entry::Vacant(vacant) => vacant.insert_entry(Inflow::Unmatched(Vec::new())),
        };
        match inflow.get_mut() {
            Inflow::Unmatched(early)
                if early.len() == offset && offset + piece.len() <= LONGEST =>
            {
                // Doubling could take twice the credit that the message paid.
                early.reserve_exact(piece.len());
                early.extend_from_slice(piece);
            }
            Inflow::Matched { target, received }
                if *received == offset && offset + piece.len() <= target.len =>
            {
                target.write(offset, piece);
                *received += piece.len();
                if *received == target.len
                    && let Inflow::Matched { target, .. } = inflow.remove()
                {
                    target.finish(engine, self.peer);
                    return Flow::Pause;
                }
            }
            Inflow::Abandoned => {}
            _ => engine.reject(self.peer, format_args!("a pushed piece that is out of place")),
        }
        Flow::Continue
    }

    /// Fails the receives whose pieces will never come. What came whole can still be received.
    pub(super) fn fail_inflows(&mut self, error: &Error) {
        for inflow in self.inflows.values_mut().filter(|it| matches!(it, Inflow::Matched { .. })) {
            if let Inflow::Matched { target, .. } = std::mem::replace(inflow, Inflow::Abandoned) {
                target.fail(error);
            }
        }
    }
}
