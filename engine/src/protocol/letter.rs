//! Letters on the wire: messages of any length on the control context, which need no credit.

use twill_matching::ContextId;
use twill_transport::Sent;

use super::{
    channel::{Channel, Queued, State},
    wire::Verb,
};
use crate::{
    Error,
    process::Address,
    request::{Completer, Origin, Request},
    runtime::Engine,
};

/// A letter on its way out. It goes in parts, and no other letter comes between them.
pub(super) struct Letter {
    bytes: Vec<u8>,
    offset: usize,
    completer: Completer,
}

impl Letter {
    pub(super) fn fail(self, error: &Error) {
        self.completer.complete(error.clone());
    }
}

impl Engine {
    /// Starts sending `bytes`. The request completes when they need this process no longer.
    pub(crate) fn send_letter(&self, peer: Address, bytes: Vec<u8>) -> Request {
        let (request, completer) = Request::start(Origin::Other);
        let letter = Queued::Letter(Box::new(Letter { bytes, offset: 0, completer }));
        self.with_channel(peer, |engine, channel| channel.submit(engine, letter));
        request
    }
}

impl Channel {
    /// Gives back what is left of `letter` if the link has no room.
    pub(super) fn transmit_letter(
        &mut self,
        engine: &Engine,
        mut letter: Box<Letter>,
    ) -> Option<Queued> {
        while let State::Up(connection) = &mut self.state {
            let rest = &letter.bytes[letter.offset..];
            let part = &rest[..rest.len().min(connection.limits.max_payload)];
            let more = part.len() < rest.len();
            let header = Verb::Letter.control(more.into(), ContextId::CONTROL.to_words());
            let sent = connection.link.send(&header, part);
            if sent == Sent::Full {
                break;
            }
            if !more {
                // Earlier parts may still be in the link, whatever it says of this one.
                let sent = if letter.offset > 0 { Sent::Buffered } else { sent };
                self.finish_send(engine, sent, letter.completer);
                return None;
            }
            letter.offset += part.len();
        }
        Some(Queued::Letter(letter))
    }
}
