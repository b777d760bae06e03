//! The shortest way for a blocking receive: from the transport straight into the caller's buffer.
//!
//! When a context has no other receive and no unexpected message, the next message that fits is the
//! match, so nothing needs to be posted. Any other arrival ends the attempt and takes the general path.
//! An eager message that has come already is likewise copied from where it waits.

use twill_matching::{ContextId, Handover, Pattern};
use twill_profile::record;
use twill_transport::{Flow, Header, ProcessName, Sink};

use super::{
    Context, Engine,
    arrival::Router,
    message::Arrival,
    wire::{self},
};
use crate::{
    Buffer,
    worker::{ActiveTransports, EndpointId, Status},
};

/// The polls, a few microseconds' worth, after which the receive is posted after all.
const MOST_POLLS: u32 = 1024;
/// A profile reads the clock once in so many.
const POLLS_PER_READING: u32 = 128;

struct DirectSink<'a> {
    router: Router<'a>,
    id: ContextId,
    pattern: Pattern,
    buffer: &'a Buffer,
    open: bool,
    received: Option<Status>,
}

impl Sink for DirectSink<'_> {
    fn deliver(&mut self, from: ProcessName, header: &Header, payload: &[u8]) -> Flow {
        let (engine, envelope) = (self.router.engine, wire::envelope(header));
        if std::mem::replace(&mut self.open, false)
            && ContextId::from_words(header.context) == self.id
            && self.pattern.accepts(envelope)
            && let Some(from) = engine.processes.own_address(from).map(Into::into)
            && let message = (Arrival { from, control: header.control, payload })
            && let status @ Some(_) = message.copy_eager(envelope, self.buffer)
        {
            self.received = status;
            if record::is_on() {
                record::waits::heard_from(EndpointId::peer(from).own_rank());
            }
            engine.refund(from, payload.len());
        } else {
            self.router.deliver(from, header, payload);
            engine.wake();
        }
        Flow::Pause
    }

    fn lost(&mut self, peer: ProcessName, error: twill_transport::Error) {
        self.open = false;
        self.router.lost(peer, error);
    }
}

impl Engine {
    /// Whether a message from this process to itself on `context` would be the next to match, with no
    /// receive ahead. It can then be copied straight to its place.
    pub(crate) fn is_next_to_match(&self, context: &Handover<Context>) -> bool {
        let endpoint = &self.processes.peer(self.me()).endpoint;
        let poll = |routes: &mut _, mut transports: ActiveTransports<'_>| {
            let has_delivered = transports.poll(&mut Router { engine: self, routes });
            if has_delivered {
                self.wake();
            }
            Some(has_delivered)
        };
        // An earlier message goes from the backlog through the transport to the context.
        endpoint.enter().is_some_and(|it| it.backlog.is_empty())
            && self.poll_directly(poll) == Some(false)
            && context.enter().is_some_and(|it| it.is_quiet() && it.is_healthy())
    }

    /// Receives into `buffer`, unless that takes more than copying a message that is here, or watching
    /// the transports for a moment.
    #[inline(always)]
    pub(crate) fn receive_directly(
        &self,
        context: &Handover<Context>,
        id: ContextId,
        pattern: Pattern,
        buffer: &Buffer,
    ) -> Option<Status> {
        let mut context = context.enter()?;
        if !context.is_quiet() {
            return context.receive_in_place(self, pattern, buffer);
        }
        buffer.region()?;
        self.poll_directly(
            #[inline(always)]
            move |routes, mut transports| {
                // The last thread that polled may have left a message for the context.
                context.has_empty_inbox().then(|| drop(context))?;
                let router = Router { engine: self, routes };
                let mut sink =
                    DirectSink { router, id, pattern, buffer, open: true, received: None };
                // Not `any`, which the compiler leaves out of line.
                for _ in 0..MOST_POLLS / POLLS_PER_READING {
                    for _ in 0..POLLS_PER_READING {
                        // On a core that others want, it takes only what has come already.
                        if transports.poll(&mut sink) || self.is_core_contended() {
                            return sink.received;
                        }
                    }
                    self.record_idle();
                }
                sink.received
            },
        )
    }
}
