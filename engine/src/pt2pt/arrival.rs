//! Dispatches each packet from a transport to its context, the pending list, its endpoint or a handler.

use std::cell::Cell;

use twill_matching::{ContextId, Envelope, Handover};
use twill_profile::record;
use twill_transport::{Flow, Header, ProcessName, ShortMessage, Sink};

use super::{
    Context, Engine, Evidence, PacketType, Routes, Rts, Unexpected,
    chapter::ChapterId,
    counters::Queue,
    message::Arrival,
    multi_fragment,
    wire::{self, EAGER},
};
use crate::{group::Address, worker::EndpointId};

/// The [`Sink`] that transports deliver to.
pub(super) struct Router<'a> {
    pub(super) engine: &'a Engine,
    pub(super) routes: &'a mut Routes,
}

impl Sink for Router<'_> {
    #[inline(never)]
    fn deliver(&mut self, from: ProcessName, header: &Header, payload: &[u8]) -> Flow {
        self.hear(from);
        if header.control == EAGER
            && let Some((from, context)) = self.recent(from, header)
            && let Some(mut context) = context.enter()
            && let message = (Arrival { from, control: EAGER, payload })
            && let Some(flow) = context.match_oldest(wire::envelope(header), message)
        {
            drop(context);
            self.engine.refund(from, payload.len());
            return flow;
        }
        self.deliver_slow(from, header, payload)
    }

    /// Enters the context, and returns credit, once for all the eager messages at the front of `run`.
    fn deliver_run(&mut self, name: ProcessName, run: &[ShortMessage]) -> (usize, Flow) {
        let Some(first) = run.first() else { return (0, Flow::Continue) };
        let (mut taken, mut freed, mut flow) = (0, 0, Flow::Continue);
        self.hear(name);
        if let Some((from, context)) = self.recent(name, &first.header)
            && let Some(mut context) = context.enter()
            && context.is_healthy()
        {
            for short @ ShortMessage { header, .. } in run {
                if header.control != EAGER || header.context != first.header.context {
                    break;
                }
                let message = Arrival { from, control: EAGER, payload: short.payload() };
                let keep = || Unexpected::short(from, short);
                taken += 1;
                flow = context.match_arrival(
                    self.engine,
                    wire::envelope(header),
                    message,
                    keep,
                    &mut freed,
                );
                if flow == Flow::Pause {
                    break;
                }
            }
            self.engine.refund_credit(from, freed);
        }
        if taken > 0 {
            (taken, flow)
        } else {
            (1, self.deliver(name, &first.header, first.payload()))
        }
    }

    fn lost(&mut self, peer: ProcessName, error: twill_transport::Error) {
        let Some(peer) = self.address_of(peer) else { return };
        if let twill_transport::Error::Unreachable { kind, .. } = error {
            return self.engine.fall_back(EndpointId::new(peer, self.routes.vci), kind, error);
        }
        let error = self.routes.handed_off.explain(peer, error.into());
        self.engine.peer_ended(peer, Evidence::Unreachable(error));
    }
}

impl Router<'_> {
    /// The sender and the context of a packet, if finding those takes no lookup.
    #[inline(always)]
    fn recent(
        &self,
        from: ProcessName,
        header: &Header,
    ) -> Option<(EndpointId, &Handover<Context>)> {
        let from = EndpointId::new(self.engine.processes.own_address(from)?, self.routes.vci);
        Some((from, self.routes.recent(ContextId::from_words(header.context))?))
    }

    #[inline(never)]
    fn deliver_slow(&mut self, name: ProcessName, header: &Header, payload: &[u8]) -> Flow {
        let Some(from) = self.address_of(name) else { return Flow::Continue };
        // Operations with a failed peer have already failed, and a late message would contradict that.
        if self.routes.failures.any() && self.engine.processes.is_dead(from) {
            return Flow::Continue;
        }
        let endpoint = EndpointId::new(from, self.routes.vci);
        if self.routes.vci == 0 || from.world == 0 && self.is_for_this_vci(header) {
            return self.dispatch(endpoint, *header, payload);
        }
        if from.world == 0 {
            self.forward(endpoint, *header, payload.to_vec());
        }
        Flow::Continue
    }

    /// Whether a VCI that is not the first has all that the packet needs.
    fn is_for_this_vci(&self, header: &Header) -> bool {
        use PacketType::*;
        match PacketType::decode(header.control) {
            Some((Fragment | Fin | Cts | Credit | CreditRecall | CreditReturn | CancelAck, _)) => {
                true
            }
            Some((Handoff, _)) => true,
            Some((Eager | EagerSync | Rts | Cancel | Promote, _)) => {
                self.routes.contexts.get(ContextId::from_words(header.context)).is_some()
            }
            _ => false,
        }
    }

    /// Leaves a packet to the first VCI, which has the whole directory and the pending list.
    #[cold]
    fn forward(&mut self, from: EndpointId, header: Header, payload: Vec<u8>) {
        self.routes.forwarded += 1;
        let count = self.routes.forwarded;
        self.engine.with_routes(move |engine, routes| {
            Router { engine, routes }.dispatch(from, header, &payload);
            routes.list_on(engine, from.vci(), ContextId::from_words(header.context), count);
        });
    }

    #[inline(always)]
    fn dispatch(&mut self, endpoint: EndpointId, header: Header, payload: &[u8]) -> Flow {
        let (engine, from) = (self.engine, endpoint.peer());
        self.routes.slow_arrivals += 1;
        let message = Arrival { from: endpoint, control: header.control, payload };
        use PacketType::*;
        match PacketType::decode(header.control) {
            Some((Eager, 0) | (EagerSync, _)) => return self.route(&header, message),
            Some((Rts, _)) if payload.len() == size_of::<self::Rts>() => {
                let rts: self::Rts = bytemuck::pod_read_unaligned(payload);
                if let Some((_, used)) = rts.starvation() {
                    engine.add_demand(endpoint, rts.len(), used);
                }
                return self.route(&header, message);
            }
            Some((Fragment, _)) => {
                return engine.receive_fragment(endpoint, header.context, payload);
            }
            Some((Control, more)) => self.routes.receive_control(engine, from, payload, more != 0),
            Some((RmaReply, id)) => engine.take_reply(from, header.context[0], id, payload),
            Some((RmaRequest | Active, id)) => {
                match engine.protocols.chapters.get(ChapterId(id as u8)) {
                    Some(chapter) => {
                        chapter.active_message(engine, self.routes, from, &header, payload)
                    }
                    None => engine.reject(from, format_args!("an active message for handler {id}")),
                }
            }
            // It wakes no wait and causes no message, so it does not disturb the proof of a deadlock.
            Some((Probe, _)) => self.routes.slow_arrivals -= 1,
            Some((Cancel, id)) => self.cancel(endpoint, header, id),
            Some((Promote, id)) if header.tag as usize <= multi_fragment::LONGEST => {
                self.promote(endpoint, header, id)
            }
            Some((CreditReturn, _)) => engine.take_returned(endpoint, header.context[0] as usize),
            Some((Handoff, id)) => engine.receive_handoff(endpoint, id, header.context, payload),
            Some((reply @ (Fin | Cts | Credit | CreditRecall | CancelAck), id)) => {
                engine.with_endpoint(endpoint, move |engine, endpoint| {
                    endpoint.receive_reply(engine, reply, id, header.context);
                });
            }
            _ => engine.reject(from, format_args!("control word {:#x}", header.control)),
        }
        Flow::Continue
    }

    /// Tells the profile who may be ending a wait.
    #[inline(always)]
    fn hear(&self, from: ProcessName) {
        if record::is_on() {
            record::waits::heard_from(self.engine.processes.own_address(from).map(|it| it.rank));
        }
    }

    fn route(&mut self, header: &Header, message: Arrival<'_>) -> Flow {
        let (id, envelope) = (ContextId::from_words(header.context), wire::envelope(header));
        let engine = self.engine;
        if let Some(mut context) = self.routes.find(id).and_then(|it| it.enter()) {
            return context.arrive(engine, envelope, message);
        }
        self.defer(id, envelope, message.keep());
        Flow::Continue
    }

    /// Stores a message whose context is in use or does not exist.
    #[cold]
    fn defer(&mut self, id: ContextId, envelope: Envelope, message: Unexpected) {
        let (engine, contexts) = (self.engine, &mut self.routes.contexts);
        if let Some(context) = contexts.get(id) {
            return engine.with(context, move |engine, it| it.replay(engine, envelope, &message));
        }
        if let Some((envelope, message)) = contexts.defer(id, (envelope, message)) {
            engine.discard_unreceived(None, envelope, &message);
        }
        engine.record_length(Queue::Pending, || contexts.pending().count());
    }

    /// Cancels the send `id` of `sender`, unless it has matched: then its FIN or CTS is on the way.
    fn cancel(&mut self, sender: EndpointId, header: Header, id: usize) {
        let (context_id, contexts) =
            (ContextId::from_words(header.context), &mut self.routes.contexts);
        let identity = Unexpected::identity_of(sender, id);
        let chosen = move |message: &Unexpected| message.identity() == Some(identity);
        if let Some(context) = contexts.get(context_id) {
            self.engine.with(context, move |engine, context| {
                let found =
                    context.queues.remove_unexpected(identity, Unexpected::identity, chosen);
                found.inspect(|message| engine.confirm_cancel(message));
            });
        } else if let Some((_, message)) = contexts.remove_pending(context_id, |it| chosen(&it.1)) {
            self.engine.confirm_cancel(&message);
        }
    }

    /// Has the data of the starved send `id` sent now, unless that has matched.
    fn promote(&mut self, sender: EndpointId, header: Header, id: usize) {
        let (context_id, contexts) =
            (ContextId::from_words(header.context), &mut self.routes.contexts);
        let (identity, len) = (Unexpected::identity_of(sender, id), header.tag as usize);
        let answer = move |engine: &Engine, reply: Option<Header>| {
            engine.record_promotion(sender, len, reply.is_none());
            reply.into_iter().for_each(|reply| engine.send_packet(sender, reply));
        };
        if let Some(context) = contexts.get(context_id) {
            return self.engine.with(context, move |engine, context| {
                let reply = Cell::new(None);
                // The message keeps its place.
                context.queues.remove_unexpected(identity, Unexpected::identity, |message| {
                    reply.set(message.promote(len));
                    false
                });
                answer(engine, reply.get());
            });
        }
        let found = contexts.find_pending(context_id, |it| it.1.identity() == Some(identity));
        answer(self.engine, found.and_then(|(_, message)| message.promote(len)));
    }

    /// `None` for a rank that this process's own world does not have.
    fn address_of(&mut self, name: ProcessName) -> Option<Address> {
        let processes = &self.engine.processes;
        processes.own_address(name).or_else(|| {
            let known = self.routes.worlds.entry(name.world());
            let world = *known.or_insert_with(|| processes.world_index(name.world()));
            (world != 0).then_some(Address { world, rank: name.rank() })
        })
    }
}
