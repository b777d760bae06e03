//! The receiving side of one peer's link.

use std::os::fd::{AsFd, BorrowedFd};

use twill_transport::{Flow, ProcessName, Sink};

use crate::{
    bell::{Bell, TONES},
    connection::{Connection, Heard},
    consumer::Consumer,
    help::Helper,
    local::Token,
    outbound::Ending,
    reply::ReplySlot,
    ring::{Frame, Ring, SLOTS},
    segment::Segment,
    wire::{DIED, Signal},
};

/// The most messages that one poll takes from one ring.
const BURST: u32 = 64;
/// An answer to a longer message comes too late to gain from [`ReplySlot::prepare`].
const QUICK_TO_ANSWER: usize = 128;

pub const DAMAGED: &str = "the ring is damaged: it holds a message of impossible length or kind";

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
    pub fn new(
        peer: ProcessName,
        token: Token,
        connection: Connection,
        (ring, bell): (Segment<Ring>, Segment<Bell>),
        helper: Helper,
        reply_slot: ReplySlot,
    ) -> Self {
        let consumer = Consumer::new(ring);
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

    /// Sends the peer this process's bell, unless it has it. Until that works, the peer pokes.
    pub fn welcome(&mut self, bell_file: BorrowedFd<'_>) {
        self.welcomed = self.welcomed
            || self.connection.send(&[Signal::Welcome as u8], &[bell_file.as_fd()]).is_ok();
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.consumer.peek().is_some() || self.helper.has_work()
    }

    /// Delivers a burst of messages and copies a chunk for the peer. Gives `None` if idle.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut dyn Sink) -> Option<Stop> {
        let Some(mut frame) = self.consumer.peek() else {
            return self.helper.has_work().then(|| self.help());
        };
        for left in (0..BURST).rev() {
            match self.take(frame, sink) {
                Some(Flow::Continue) => {}
                Some(Flow::Pause) => {
                    if frame.len() <= QUICK_TO_ANSWER {
                        self.reply_slot.prepare();
                    }
                    return Some(Stop::Paused);
                }
                None => return Some(Stop::Damaged),
            }
            match self.consumer.peek() {
                Some(next) if left > 0 => frame = next,
                _ => break,
            }
        }
        Some(if self.helper.has_work() { self.help() } else { Stop::Done })
    }

    /// Delivers all that the ring holds, and says whether it was sound.
    pub fn drain(&mut self, sink: &mut dyn Sink) -> bool {
        for _ in 0..SLOTS {
            let Some(frame) = self.consumer.peek() else { break };
            if self.take(frame, sink).is_none() {
                return false;
            }
        }
        true
    }

    #[inline(always)]
    fn take(&mut self, frame: Frame, sink: &mut dyn Sink) -> Option<Flow> {
        let flow = self.consumer.take(frame, |header, payload| {
            if frame.asks_for_help() {
                self.helper.accept(header.context, payload).map(|()| Flow::Continue)
            } else {
                Some(sink.deliver(self.peer, header, payload))
            }
        })?;
        if self.consumer.give_room() {
            self.wake_peer();
        }
        flow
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
