//! Sending control messages. They have any length, use the control context and need no credit.

use twill_matching::ContextId;
use twill_transport::Sent;

use super::{Content, ControlPeer, encode};
use crate::{
    Error, Result,
    pt2pt::{
        Engine, PacketType,
        endpoint::{Endpoint, Queued, State},
    },
    worker::{Completer, Request},
};

/// An outgoing control message. It goes in fragments, with no other control message between them.
pub(in crate::pt2pt) struct ControlMessage {
    bytes: Vec<u8>,
    offset: usize,
    completer: Completer,
}

impl ControlMessage {
    pub(in crate::pt2pt) fn fail(self, error: &Error) {
        self.completer.complete(error.clone());
    }
}

impl ControlPeer {
    /// Starts sending `content`. The request completes when it needs this process no longer.
    pub(crate) fn write<T: Content>(&self, engine: &Engine, content: &Result<T>) -> Request {
        let ((request, completer), bytes) = (Request::pending(), encode(&self.topic, content));
        let message =
            Queued::ControlMessage(Box::new(ControlMessage { bytes, offset: 0, completer }));
        engine.with_endpoint(self.peer, |engine, endpoint| endpoint.submit(engine, message));
        request
    }
}

impl Endpoint {
    /// Returns what is left of `message` if the link is full.
    pub(in crate::pt2pt) fn transmit_control(
        &mut self,
        engine: &Engine,
        mut message: Box<ControlMessage>,
    ) -> Option<Queued> {
        while let State::Up(connection) = &mut self.state {
            let rest = &message.bytes[message.offset..];
            let fragment = &rest[..rest.len().min(connection.max_payload())];
            let more = fragment.len() < rest.len();
            let header = PacketType::Control.control(more.into(), ContextId::CONTROL.to_words());
            let sent = connection.link.send(&header, fragment);
            if sent == Sent::Full {
                break;
            }
            if !more {
                // Earlier fragments may still be in the link, whatever it returns for this one.
                let sent = if message.offset > 0 { Sent::Buffered } else { sent };
                self.finish_send(engine, sent, message.completer);
                return None;
            }
            message.offset += fragment.len();
        }
        Some(Queued::ControlMessage(message))
    }
}
