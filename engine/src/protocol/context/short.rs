//! A context's short paths, for eager messages. Each may decline, and the general path then serves.

use twill_matching::{Envelope, Pattern};
use twill_transport::{Flow, ShortMessage};

use super::{Context, Life};
use crate::{
    Buffer,
    process::Address,
    protocol::{
        credit,
        message::{Arrival, Unexpected},
        wire::{self, Verb},
    },
    request::Status,
    runtime::Engine,
};

impl Context {
    /// Whether arrivals may take a short path. Those do not ask if the sender has died meanwhile.
    #[inline(always)]
    fn is_well(&self) -> bool {
        self.life == Life::Open && self.troubles.is_none()
    }

    /// The short path of a receive whose message is here: an eager one that fits `room`.
    #[inline(always)]
    pub(in crate::protocol) fn serve_kept(
        &mut self,
        engine: &Engine,
        pattern: Pattern,
        room: &Buffer,
    ) -> Option<Status> {
        let mut served = None;
        let envelope = self.queues.serve_unexpected(
            pattern,
            #[inline(always)]
            |message| {
                let Arrival { from, control, payload } = message.view();
                served = Some((from, payload.len()));
                control == Verb::Eager.with(0) && room.write_if_fits(payload)
            },
        )?;
        let (sender, len) = served?;
        engine.refund(sender, len);
        Some(Status::of(envelope, len))
    }

    /// The short path of [`Self::arrive`]: an eager message that fits the oldest receive. The
    /// caller refunds its credit.
    #[inline(always)]
    pub(in crate::protocol) fn arrive_in_order(
        &mut self,
        envelope: Envelope,
        payload: &[u8],
    ) -> Option<Flow> {
        if !self.is_well() {
            return None;
        }
        let receive = self.queues.take_oldest_posted(
            envelope,
            #[inline(always)]
            |it| it.buffer.write_if_fits(payload),
        )?;
        receive.completer.complete(Status::of(envelope, payload.len()));
        Some(if self.queues.posted_len() == 0 { Flow::Pause } else { Flow::Continue })
    }

    /// As [`Self::arrive`], for the eager messages to this context at the front of `run`, while all
    /// is well with it. Says how many it took.
    #[inline(always)]
    pub(in crate::protocol) fn arrive_together(
        &mut self,
        engine: &Engine,
        from: Address,
        run: &[ShortMessage],
    ) -> (usize, Flow) {
        let (mut taken, mut freed, mut flow) = (0, 0, Flow::Continue);
        if !self.is_well() {
            return (taken, flow);
        }
        for message @ ShortMessage { header, .. } in run {
            if header.control != Verb::Eager.with(0) || header.context != self.id.to_words() {
                break;
            }
            taken += 1;
            let (envelope, payload) = (wire::envelope(header), message.payload());
            let Some(receive) = self.queues.take_posted(envelope) else {
                self.queues.push_unexpected(envelope, Unexpected::short(from, message));
                continue;
            };
            if receive.buffer.write_if_fits(payload) {
                receive.completer.complete(Status::of(envelope, payload.len()));
                freed += credit::cost(payload.len());
            } else {
                let message = Arrival { from, control: header.control, payload };
                engine.pair_seldom(receive, envelope, message);
            }
            if self.queues.posted_len() == 0 {
                flow = Flow::Pause;
                break;
            }
        }
        if freed > 0 {
            engine.refund_credit(from, freed);
        }
        (taken, flow)
    }
}

#[cfg(test)]
mod tests {
    use twill_matching::ContextId;

    use super::*;
    use crate::{
        Error, ErrorClass,
        process::Group,
        protocol::message::Receive,
        request::{Origin, Request},
    };

    #[test]
    fn no_message_takes_the_short_path_once_its_sender_may_be_dead() {
        let me = Address { world: 0, rank: 0 };
        let mut context = Context::new(ContextId::from_words([1, 0]), Group::listed(me, &[me]));
        let envelope = Envelope { source: 0, tag: 0 };
        let [first, second] = [(); 2].map(|()| {
            let (request, completer) = Request::start(Origin::Other);
            let pattern = Pattern { source: Pattern::ANY_SOURCE, tag: 0 };
            context.queues.push_posted(pattern, Receive { buffer: Buffer::EMPTY, completer });
            request
        });
        assert!(context.arrive_in_order(envelope, &[]).is_some() && first.is_complete());
        let death = Error::new(ErrorClass::ProcFailed, "it has died");
        context.troubles.get_or_insert_default().failed.push((0, death));
        assert!(context.arrive_in_order(envelope, &[]).is_none() && !second.is_complete());
    }
}
