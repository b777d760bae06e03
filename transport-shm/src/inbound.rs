//! The receiving side of one peer's link.

use twill_transport::{Flow, ProcessName, Sink};

use crate::{
    bell::{Bell, TONES},
    connection::{Connection, Heard},
    consumer::Consumer,
    help::Helper,
    local::{Local, Token},
    outbound::Ending,
    pairs::Pair,
    reply::ReplySlot,
    ring::{Frame, Ring, SLOTS},
    segment::Segment,
    wire::{DIED, Signal},
};

/// The most messages that one poll takes from one ring.
const BURST: usize = 64;

pub const DAMAGED: &str =
    "the ring is damaged: it holds a message of impossible length, place or kind";

/// Why the reading of a ring stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Done,
    Paused,
    Damaged,
}

pub struct Inbound {
    consumer: Consumer<Segment<Ring>>,
    pub peer: ProcessName,
    reply_slot: ReplySlot,
    helper: Helper,
    /// The peer's.
    bell: Segment<Bell>,
    pub connection: Connection,
    pub token: Token,
    welcomed: bool,
    /// The count of messages when [`Self::has_idled`] was last asked.
    taken_before: Option<u32>,
}

impl Inbound {
    /// # Safety
    /// As for [`Consumer::new`].
    pub unsafe fn new(
        peer: ProcessName,
        token: Token,
        connection: Connection,
        (ring, bell): (Segment<Ring>, Segment<Bell>),
        helper: Helper,
        Pair { reply_slot, trays }: Pair,
    ) -> Self {
        // SAFETY: the caller's terms are the same.
        let consumer = unsafe { Consumer::new(ring, trays) };
        Self {
            consumer,
            peer,
            reply_slot,
            helper,
            bell,
            connection,
            token,
            welcomed: false,
            taken_before: None,
        }
    }

    /// Sends the peer this process's bell and heap, unless it has them. Until that works, the peer pokes.
    pub fn welcome(&mut self, local: &Local) {
        self.welcomed = self.welcomed
            || self
                .connection
                .send(&[Signal::Welcome as u8], &Vec::from_iter(local.files()))
                .is_ok();
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.consumer.peek().is_some() || self.helper.has_work()
    }

    /// Delivers a burst of messages and copies a chunk for the peer. Gives `None` if idle.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut dyn Sink) -> Option<Stop> {
        let Some(frame) = self.consumer.peek() else {
            return self.helper.has_work().then(|| self.help());
        };
        // The first goes alone, since looking past it costs a cache miss.
        // SAFETY: the frame has just been peeked.
        let flow = unsafe { self.take(frame, sink) };
        Some(self.stop_for(flow).unwrap_or_else(|| self.take_burst(sink)))
    }

    #[inline(always)]
    fn stop_for(&self, flow: Option<Flow>) -> Option<Stop> {
        match flow {
            Some(Flow::Continue) => None,
            Some(Flow::Pause) => {
                self.reply_slot.prepare();
                Some(Stop::Paused)
            }
            None => Some(Stop::Damaged),
        }
    }

    #[inline(never)]
    fn take_burst(&mut self, sink: &mut dyn Sink) -> Stop {
        let mut left = BURST - 1;
        while left > 0
            && let Some(frame) = self.consumer.peek()
        {
            let (taken, flow) = match frame.marks_short(self.consumer.taken()) {
                true => self.take_run(left, sink),
                // SAFETY: the frame has just been peeked.
                false => (1, unsafe { self.take(frame, sink) }),
            };
            if let Some(stop) = self.stop_for(flow) {
                return stop;
            }
            left = left.saturating_sub(taken.max(1));
        }
        if self.helper.has_work() { self.help() } else { Stop::Done }
    }

    #[inline(always)]
    fn take_run(&mut self, most: usize, sink: &mut dyn Sink) -> (usize, Option<Flow>) {
        let (taken, flow) = self.consumer.take_run(most, |run| sink.deliver_run(self.peer, run));
        self.give_room();
        (taken, Some(flow))
    }

    /// Delivers all that the ring holds, and says whether it was sound.
    pub fn drain(&mut self, sink: &mut dyn Sink) -> bool {
        for _ in 0..SLOTS {
            let Some(frame) = self.consumer.peek() else { break };
            // SAFETY: the frame has just been peeked.
            if unsafe { self.take(frame, sink) }.is_none() {
                return false;
            }
        }
        true
    }

    /// # Safety
    /// As for [`Consumer::take`].
    #[inline(always)]
    unsafe fn take(&mut self, frame: Frame, sink: &mut dyn Sink) -> Option<Flow> {
        // SAFETY: the caller's terms are the same, and a request for help is from the peer's ring.
        let flow = unsafe {
            self.consumer.take(frame, |header, payload| {
                if frame.asks_for_help() {
                    self.helper.accept(header.context, payload).map(|()| Flow::Continue)
                } else {
                    Some(sink.deliver(self.peer, header, payload))
                }
            })
        }?;
        self.give_room();
        flow
    }

    #[inline(always)]
    fn give_room(&mut self) {
        if self.consumer.give_room() {
            self.wake_peer();
        }
    }

    #[inline(never)]
    fn help(&mut self) -> Stop {
        self.helper.work(&self.consumer.ring().claims);
        self.wake_peer();
        Stop::Done
    }

    #[inline(never)]
    fn wake_peer(&self) {
        if self.bell.must_wake() {
            self.connection.signal(Signal::Poke);
        }
    }

    /// Reads the peer's signals, and says whether they end the connection.
    pub fn listen(&self) -> Option<Ending> {
        loop {
            match self.connection.listen() {
                Heard::Nothing => return None,
                Heard::Signal(Signal::Goodbye) => return Some(Ending::Orderly),
                Heard::Signal(_) => {}
                Heard::End => return Some(Ending::Failed(DIED)),
            }
        }
    }

    /// Whether nothing has arrived since this was last asked.
    pub fn has_idled(&mut self) -> bool {
        let taken = self.consumer.taken();
        self.taken_before.replace(taken) == Some(taken)
    }

    pub fn park(&self) {
        self.consumer.ring().parking.0.park(tone(self.token));
    }

    pub fn unpark(&mut self) {
        self.taken_before = None;
        if !self.was_unparked() {
            self.consumer.ring().parking.0.end();
        }
    }

    /// Whether the peer has ended the parking.
    pub fn was_unparked(&self) -> bool {
        self.consumer.ring().parking.0.has_ended()
    }
}

/// The tone that announces the ring `token`.
pub fn tone(token: Token) -> usize {
    token as usize % TONES
}
