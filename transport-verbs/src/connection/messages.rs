//! Sending messages on a connection, and the credits and buffers that they take.

use std::{
    io, slice,
    sync::atomic::Ordering::{Relaxed, SeqCst},
};

use bytemuck::bytes_of;
use twill_transport::Header;

use super::{Connection, InFlight, Mode, Request, SendBuffer, Sender};
use crate::{
    control::Command,
    device::{Opcode, QueuePair},
    resources::Resources,
    sizes::HEADER,
    wire::FrameType,
};

impl Sender {
    fn credits(&self, connection: &Connection) -> u64 {
        let used = self.queues.first().map_or(u64::MAX, |queue| queue.messages() + self.returned);
        connection.granted.load(Relaxed).saturating_sub(used)
    }

    /// Moves messages onto the connection as far as that can be done now. They go by datagram only if
    /// the mode is then [`Mode::Transfers`] or [`Mode::Closed`].
    pub fn open(&mut self, connection: &Connection, resources: &Resources) {
        let has_credit = self.mode == Mode::Transfers && self.credits(connection) > 0;
        if has_credit || matches!(self.mode, Mode::Opening(_)) {
            let mut datagrams = resources.datagrams.lock();
            if has_credit {
                datagrams.send_control(self.peer, FrameType::Open.about(self.id, 0), &[]);
                self.mode =
                    Mode::Opening(datagrams.streams.peer(self.peer).map_or(0, |peer| peer.sent));
            }
            datagrams.poll();
            if matches!(self.mode, Mode::Opening(end) if datagrams.streams.has_acknowledged(self.peer, end))
            {
                tracing::debug!(peer = %self.peer, "messages move to the connection");
                self.mode = Mode::Messages;
            }
        } else if self.mode == Mode::Transfers {
            self.request_credit(resources);
        }
    }

    /// The messages that can be posted now. If there are none, it looks for credit and slots first.
    fn room(&mut self, connection: &Connection, resources: &Resources) -> u64 {
        if self.credits(connection) == 0 {
            self.request_credit(resources);
            resources.datagrams.lock().poll();
        }
        if self.queues[0].free_slots() == 0 {
            self.arm_for_sleep(resources);
            self.poll_completions(resources);
        }
        if self.mode == Mode::Messages {
            self.credits(connection).min(self.queues[0].free_slots())
        } else {
            0
        }
    }

    /// The receiver grants more unasked, except after a recall.
    fn request_credit(&mut self, resources: &Resources) {
        if std::mem::take(&mut self.has_returned) {
            resources.datagrams.lock().send_control(
                self.peer,
                FrameType::CreditRequest.about(self.id, 0),
                &[],
            );
        }
    }

    /// Sends a message in [`Mode::Messages`], and returns whether it was taken.
    pub fn send(
        &mut self,
        connection: &Connection,
        resources: &Resources,
        header: &Header,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> bool {
        if self.room(connection, resources) == 0 {
            return false;
        }
        if len as isize <= self.queues[0].inline_payload {
            let posted = self.queues[0].send_inline(header, len, fill);
            self.follow_up(connection, resources, posted);
            return true;
        }
        let Some(buffer) = self.take_buffer(resources, 0) else { return false };
        let (region, segment) = (buffer.region(HEADER + len), buffer.segment(HEADER + len));
        // SAFETY: this link owns the buffer, and has not posted it yet.
        let (front, payload) =
            unsafe { slice::from_raw_parts_mut(region.start, region.len) }.split_at_mut(HEADER);
        fill(payload);
        front.copy_from_slice(bytes_of(&Header { frame: len as u32, ..*header }));
        let (queue, request) =
            (&mut self.queues[0], Request { opcode: Opcode::Send, segment, inline: false });
        // SAFETY: the entry keeps the buffer.
        let posted = unsafe { queue.add(request, InFlight::Message(buffer)) }
            .and_then(|()| queue.ring_doorbell());
        self.follow_up(connection, resources, posted.map(|()| true));
        true
    }

    /// Sends the first of `messages` that fit inline in [`Mode::Messages`], and returns how many.
    pub fn send_chain(
        &mut self,
        connection: &Connection,
        resources: &Resources,
        messages: &mut dyn Iterator<Item = (&Header, &[u8])>,
    ) -> usize {
        let most = self.room(connection, resources).min(QueuePair::CHAIN as u64) as usize;
        let queue = &mut self.queues[0];
        let (before, longest) = (queue.posted, queue.inline_payload);
        let posted = queue
            .send_inline_chain(messages.take(most).take_while(|it| it.1.len() as isize <= longest));
        let taken = (queue.posted - before) as usize;
        self.follow_up(connection, resources, posted.map(|()| taken > 0));
        taken
    }

    /// Polls after a signalled send, when the message is already on its way. A message that could not
    /// be posted goes again with all that are not acknowledged.
    fn follow_up(
        &mut self,
        connection: &Connection,
        resources: &Resources,
        signalled: io::Result<bool>,
    ) {
        match signalled {
            Ok(signalled) => _ = signalled && self.poll_completions(resources),
            Err(error) => self.fail_to_post(resources, error),
        }
        if self.mode == Mode::Messages {
            let credits = self.credits(connection);
            self.queues[0].allow_inline(credits);
        }
    }

    #[cold]
    #[inline(never)]
    pub fn fail_to_post(&mut self, resources: &Resources, error: io::Error) {
        self.fail(resources, 0, true, format_args!("a send cannot be posted: {error}"));
    }

    /// Returns all unused credits to the peer.
    pub fn return_credits(&mut self, connection: &Connection, resources: &Resources) {
        if let (true, credits @ 1..) = (self.is_open(), self.credits(connection)) {
            (self.returned, self.has_returned, self.queues[0].inline_until) =
                (self.returned + credits, true, 0);
            resources.datagrams.lock().send_control(
                self.peer,
                FrameType::Returned.about(self.id, self.returned),
                &[],
            );
        }
    }

    pub fn take_buffer(&mut self, resources: &Resources, lane: usize) -> Option<SendBuffer> {
        let take = |sender: &Self| {
            let queue = &sender.queues[lane];
            (sender.is_open() && queue.may_hold_buffer()).then(|| queue.buffers.take())?
        };
        take(self).or_else(|| {
            self.arm_for_sleep(resources);
            self.poll_completions(resources);
            let (buffer, queue) = (take(self), &self.queues[lane]);
            // Links that the engine has stopped calling hold the rest.
            if buffer.is_none()
                && queue.held_buffers() == 0
                && !queue.buffers.is_awaited.swap(true, SeqCst)
            {
                resources.commands.push(Command::ReclaimBuffers);
            }
            buffer
        })
    }
}
