//! Takes each message from a transport to its context, the pending list or its channel.

use twill_matching::{ContextId, Handover, Sharing};
use twill_transport::{Flow, Header, ProcessName, ShortMessage, Sink};

use super::{
    Context,
    message::{Arrival, Unexpected},
    wire::{self, Offer, Verb},
};
use crate::{
    Error, ErrorClass,
    process::Address,
    runtime::{Engine, Queue, Router, Routes},
};

impl Sink for Router<'_> {
    #[inline(never)]
    fn deliver(&mut self, from: ProcessName, header: &Header, payload: &[u8]) -> Flow {
        if header.control == Verb::Eager.with(0)
            && let Some(sender) = self.engine.processes.own_address(from)
            && let Some(context) = self.routes.recent(ContextId::from_words(header.context))
        {
            // Two copies, so that neither has to remember which kind of entry it made.
            let sharing = self.engine.sharing();
            let flow = match sharing.is_concurrent() {
                true => arrive_in_order(context, Sharing::CONCURRENT, header, payload),
                false => arrive_in_order(context, sharing, header, payload),
            };
            if let Some(flow) = flow {
                self.engine.refund(sender, payload.len());
                return flow;
            }
        }
        self.deliver_otherwise(from, header, payload)
    }

    fn deliver_run(&mut self, from: ProcessName, run: &[ShortMessage]) -> (usize, Flow) {
        let Some(first) = run.first() else { return (0, Flow::Continue) };
        if let Some(sender) = self.engine.processes.own_address(from)
            && let Some(context) = self.routes.recent(ContextId::from_words(first.header.context))
            && let Some(mut context) = context.enter(self.engine.sharing())
            && let outcome @ (1.., _) = context.arrive_together(self.engine, sender, run)
        {
            return outcome;
        }
        (1, self.deliver(from, &first.header, first.payload()))
    }

    fn lost(&mut self, peer: ProcessName, error: twill_transport::Error) {
        if let Some(peer) = self.address_of(peer) {
            // It queues behind the peer's last letters.
            self.engine.lose(peer, error.into());
        }
    }
}

#[inline(always)]
fn arrive_in_order(
    context: &Handover<Context>,
    sharing: Sharing,
    header: &Header,
    payload: &[u8],
) -> Option<Flow> {
    context.enter(sharing)?.arrive_in_order(wire::envelope(header), payload)
}

impl Router<'_> {
    fn route(&mut self, header: &Header, message: Arrival<'_>) -> Flow {
        let (id, envelope) = (ContextId::from_words(header.context), wire::envelope(header));
        if self.engine.diagnosis.stats.is_some() {
            return self.route_and_measure(id, header, message);
        }
        if let Some(context) = self.routes.find(id)
            && let Some(mut context) = context.enter(self.engine.sharing())
        {
            return context.arrive(self.engine, envelope, message);
        }
        self.hold(header, message);
        Flow::Continue
    }

    /// Makes no context the recent one, so that every arrival comes this way.
    #[cold]
    fn route_and_measure(&mut self, id: ContextId, header: &Header, message: Arrival<'_>) -> Flow {
        let engine = self.engine;
        if let Some(mut context) =
            self.routes.contexts.get(id).and_then(|it| it.enter(engine.sharing()))
        {
            engine.note_length(Queue::Posted, || context.queues.posted_len());
            return context.arrive(engine, wire::envelope(header), message);
        }
        self.hold(header, message);
        engine.note_length(Queue::Pending, || self.routes.contexts.pending().count());
        Flow::Continue
    }

    /// Copies a message whose context is in use or does not exist.
    #[cold]
    fn hold(&mut self, header: &Header, message: Arrival<'_>) {
        let (id, envelope) = (ContextId::from_words(header.context), wire::envelope(header));
        let (engine, contexts, message) = (self.engine, &mut self.routes.contexts, message.keep());
        if let Some(context) = contexts.get(id) {
            return engine.with(context, move |engine, it| it.replay(engine, envelope, &message));
        }
        contexts.defer(id, (envelope, message)).inspect(|dead| engine.discard_early(dead));
    }

    #[inline(never)]
    fn deliver_otherwise(&mut self, name: ProcessName, header: &Header, payload: &[u8]) -> Flow {
        let Some(from) = self.address_of(name) else { return Flow::Continue };
        let (engine, header) = (self.engine, *header);
        // What waited for the dead has failed already, and a late message would overturn that.
        if self.routes.faults.any() && engine.processes.is_dead(from) {
            return Flow::Continue;
        }
        self.routes.arrivals.others += 1;
        let message = Arrival { from, control: header.control, payload };
        match Verb::decode(header.control) {
            Some((Verb::Eager, 0) | (Verb::Synchronous, _)) => return self.route(&header, message),
            Some((Verb::Offer, _)) if payload.len() == size_of::<Offer>() => {
                return self.route(&header, message);
            }
            Some((Verb::Piece, _)) => return engine.take_piece(from, header.context, payload),
            Some((Verb::Letter, more)) => self.routes.take_letter(engine, from, payload, more != 0),
            Some((Verb::Errand, _)) => self.routes.windows.take(engine, from, &header, payload),
            Some((Verb::Reply, id)) => engine.take_reply(from, header.context[0], id, payload),
            Some((Verb::Marker, id)) => {
                self.routes.take_marker(engine, from, id, header.context[0])
            }
            Some((Verb::Withdraw, id)) => self.routes.withdraw(engine, from, header, id),
            Some((verb @ (Verb::Taken | Verb::Accept | Verb::Credit | Verb::Withdrawn), id)) => {
                engine.with_channel(from, move |engine, channel| {
                    channel.answer(engine, verb, id, header.context);
                });
            }
            _ => engine.reject(from, format_args!("control word {:#x}", header.control)),
        }
        Flow::Continue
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

impl Routes {
    /// Cancels the send `id` of `sender`, unless it has matched: then its answer is on the way.
    fn withdraw(&mut self, engine: &Engine, sender: Address, header: Header, id: usize) {
        let context_id = ContextId::from_words(header.context);
        let chosen = move |message: &Unexpected| message.is_open_send(sender, id);
        let identity = Unexpected::identity_of(sender, id);
        if let Some(context) = self.contexts.get(context_id) {
            engine.with(context, move |engine, context| {
                let found =
                    context.queues.remove_unexpected(identity, Unexpected::identity, chosen);
                found.inspect(|message| engine.confirm_withdrawal(message));
            });
        } else if let Some((_, message)) = self.contexts.withdraw(context_id, |it| chosen(&it.1)) {
            engine.confirm_withdrawal(&message);
        }
    }
}

impl Engine {
    /// Cuts off a peer that sent what no Twill process sends.
    #[cold]
    pub(crate) fn reject(&self, peer: Address, what: std::fmt::Arguments<'_>) {
        let name = self.processes.name_of(peer);
        self.lose(
            peer,
            Error::new(ErrorClass::Intern, format!("{name} sent a damaged message: {what}")),
        );
    }
}
