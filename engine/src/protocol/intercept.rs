//! The shortest way for a blocking receive: from the transport straight into the caller's buffer.
//!
//! When a context has no other receive and no unexpected message, the next message that fits is the
//! match, so nothing needs to be posted. Any other arrival ends the attempt and goes its usual way.
//! An eager message that has come already is likewise copied from where it waits.

use twill_matching::{ContextId, Handover, Pattern};
use twill_transport::{Flow, Header, ProcessName, Sink};

use super::{
    Context,
    wire::{self, Verb},
};
use crate::{
    Buffer,
    request::Status,
    runtime::{Engine, Router},
};

/// The polls, a few microseconds' worth, after which the receive is posted after all.
const PATIENCE: u32 = 1024;

struct Interceptor<'a> {
    router: Router<'a>,
    id: ContextId,
    pattern: Pattern,
    room: &'a Buffer,
    open: bool,
    caught: Option<Status>,
}

impl Sink for Interceptor<'_> {
    fn deliver(&mut self, from: ProcessName, header: &Header, payload: &[u8]) -> Flow {
        let (engine, envelope) = (self.router.engine, wire::envelope(header));
        if std::mem::replace(&mut self.open, false)
            && header.control == Verb::Eager.with(0)
            && ContextId::from_words(header.context) == self.id
            && self.pattern.accepts(envelope)
            && let Some(sender) = engine.processes.own_address(from)
            && self.room.write_if_fits(payload)
        {
            self.caught = Some(Status::of(envelope, payload.len()));
            engine.refund(sender, payload.len());
        } else {
            self.router.deliver(from, header, payload);
        }
        Flow::Pause
    }

    fn lost(&mut self, peer: ProcessName, error: twill_transport::Error) {
        self.open = false;
        self.router.lost(peer, error);
    }
}

impl Engine {
    /// Receives into `room`, unless that takes more than copying a message that is here, or watching
    /// the transports for a moment.
    #[inline(always)]
    pub(crate) fn intercept(
        &self,
        context: &Handover<Context>,
        id: ContextId,
        pattern: Pattern,
        room: &Buffer,
    ) -> Option<Status> {
        let sharing = self.sharing();
        // Other threads' receives could come between, and their operations would wait for this one.
        if sharing.is_concurrent() {
            return None;
        }
        let mut context = context.enter(sharing)?;
        if !context.is_quiet() {
            return context.serve_kept(self, pattern, room);
        }
        drop(context);
        room.region()?;
        self.listen(sharing, |router, mut transports| {
            let mut sink = Interceptor { router, id, pattern, room, open: true, caught: None };
            (0..PATIENCE).any(|_| transports.poll(&mut sink));
            sink.caught
        })
    }
}
