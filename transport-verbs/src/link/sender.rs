//! A link's state: its lanes, its credit, and how it ended.

use std::{
    fmt::Display,
    io, ptr, slice,
    sync::{
        Arc,
        atomic::Ordering::{Acquire, SeqCst},
    },
};

use bytemuck::bytes_of;
use twill_transport::{Error, Header, Kind, ProcessName};

use super::lane::{GRANT, Hold, Lane, Memory};
use crate::{
    control::Command,
    device::{Completion, Segment, Verb},
    node::Node,
    sizes::{HEADER, MAX_INLINE},
    wire::{ASKS, PortAddress, Socket},
};

/// The most send buffers that one link's messages hold.
const MAX_BUFFERS: usize = 32;

pub struct Sender {
    pub(super) node: Arc<Node>,
    /// The first carries the messages. There are none once the link has ended.
    pub(super) lanes: Vec<Lane>,
    /// The pieces that have ended, as their transfers and lengths.
    pub(super) finished: Vec<(usize, usize)>,
    peer: ProcessName,
    port: PortAddress,
    number: u64,
    /// The messages that may still be sent. It is 0 if there are no lanes.
    credits: u32,
    /// A message asks for more when it leaves no more credits than this.
    low_water: u32,
    /// An ask has not been answered yet.
    asked: bool,
    sent: u64,
    returned: u64,
    /// The longest inline message, with its header.
    inline: usize,
    buffers: usize,
    /// The sleep for which the completion queues were last armed.
    armed_for: u64,
    ending: Option<Ending>,
}

/// Why a link carries no more. Each has the error for whoever tries.
#[derive(Clone)]
pub enum Ending {
    Failed(Error),
    /// One end shut down in good order.
    Departed(Error),
}

impl Sender {
    pub fn new(
        node: Arc<Node>,
        peer: ProcessName,
        port: PortAddress,
        number: u64,
    ) -> io::Result<Self> {
        let mut lanes = vec![Lane::new(0, &node.rails[0], port)?];
        let others = node.rails.iter().enumerate().skip(1);
        lanes.extend(others.map_while(|(index, rail)| Lane::new(index, rail, port).ok()));
        Ok(Self {
            inline: lanes[0].pair.inline().min(MAX_INLINE),
            node,
            lanes,
            finished: Vec::new(),
            peer,
            port,
            number,
            credits: 0,
            low_water: 0,
            asked: false,
            sent: 0,
            returned: 0,
            buffers: 0,
            armed_for: 0,
            ending: None,
        })
    }

    pub fn sockets(&self) -> impl Iterator<Item = Socket> {
        self.lanes.iter().map(|lane| self.node.rails[lane.rail].socket(&lane.pair))
    }

    /// Joins each lane to the peer's. Those after the first are used only once a probe gets
    /// through, since a node's ports need not all be on one network.
    pub fn connect(&mut self, theirs: &[Socket], credits: u32) {
        self.lanes.truncate(theirs.len().max(1));
        for index in (0..self.lanes.len()).rev() {
            let Some(socket) = theirs.get(index) else {
                return self.fail(0, "the peer offered no queue pair");
            };
            let lane = &mut self.lanes[index];
            lane.peer = socket.port;
            let joined = lane.pair.connect(&self.node.rails[index].path(socket, self.number));
            if let Err(error) = joined.and_then(|()| if index > 0 { lane.probe() } else { Ok(()) })
            {
                self.fail(index, format_args!("the queue pair cannot be connected: {error}"));
            }
        }
        if self.ending.is_none() {
            self.take_grant(credits);
        }
    }

    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.credits > 0
            && self.lanes[0].has_slot()
            && (HEADER + len <= self.inline || self.buffers < MAX_BUFFERS)
    }

    /// Sends a message for which there is room, and says whether there was a buffer for it too.
    #[inline]
    pub fn send(&mut self, header: &Header, payload: &[u8]) -> bool {
        if HEADER + payload.len() > self.inline {
            let copy = &mut |space: &mut [u8]| space.copy_from_slice(payload);
            return self.send_buffered(header, payload.len(), copy);
        }
        let header = self.spend_credit(header);
        let segments = [Segment::inline(bytes_of(&header)), Segment::inline(payload)];
        // SAFETY: both segments are borrowed.
        let posted =
            unsafe { self.lanes[0].send_inline(&segments[..1 + usize::from(!payload.is_empty())]) };
        if !matches!(posted, Ok(false)) {
            return self.follow_up(posted.map(drop));
        }
        true
    }

    pub fn send_with(
        &mut self,
        header: &Header,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> bool {
        if HEADER + len > self.inline {
            return self.send_buffered(header, len, fill);
        }
        let payload = &mut [0; MAX_INLINE - HEADER][..len];
        fill(payload);
        self.send(header, payload)
    }

    fn send_buffered(
        &mut self,
        header: &Header,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> bool {
        let Some(buffer) = self.take_buffer() else { return false };
        let region = self.node.send_buffers.region(buffer, HEADER + len);
        // SAFETY: this link owns the buffer, and has not posted it yet.
        let (front, payload) =
            unsafe { slice::from_raw_parts_mut(region.start, region.len) }.split_at_mut(HEADER);
        fill(payload);
        front.copy_from_slice(bytes_of(&self.spend_credit(header)));
        self.buffers += 1;
        let segment = self.node.send_buffers.segment(buffer, region.len);
        // SAFETY: the hold keeps the buffer.
        let posted = unsafe { self.lanes[0].post(Verb::Send, segment, Hold::Message(buffer)) };
        self.follow_up(posted)
    }

    /// Polls after a signalled send, when the message is already on its way. A message that could
    /// not be posted counts as taken, and is lost with its link.
    #[inline(never)]
    fn follow_up(&mut self, posted: io::Result<()>) -> bool {
        match posted {
            Ok(()) => _ = self.reap(),
            Err(error) => self.fail(0, format_args!("a send cannot be posted: {error}")),
        }
        true
    }

    #[inline]
    fn spend_credit(&mut self, header: &Header) -> Header {
        self.credits -= 1;
        self.sent += 1;
        let asks = self.credits <= self.low_water && !self.asked;
        self.asked |= asks;
        Header { frame: if asks { ASKS } else { 0 }, ..*header }
    }

    fn take_grant(&mut self, credits: u32) {
        self.credits = self.credits.saturating_add(credits);
        (self.low_water, self.asked) = (credits / 2, false);
    }

    /// The last credit always asks for more, so this is for a link that was given none at the
    /// start, or gave its own back.
    pub fn ask_if_penniless(&mut self) {
        if self.credits == 0 && !self.asked && self.ending.is_none() {
            self.asked = true;
            self.node.commands.push(Command::Ask(self.number));
        }
    }

    /// Gives up the credits in hand, and says how many were ever given up.
    pub fn return_credits(&mut self) -> u64 {
        self.reap();
        self.returned += u64::from(std::mem::take(&mut self.credits));
        self.returned
    }

    pub(super) fn take_buffer(&mut self) -> Option<usize> {
        let buffer = self.node.free_buffers.pop();
        if buffer.is_some() {
            return buffer;
        }
        self.arm_for_sleep();
        self.reap();
        let buffer = self.ending.is_none().then(|| self.node.free_buffers.pop())?;
        // Links that the engine has stopped calling hold the rest.
        if buffer.is_none() && self.buffers == 0 && !self.node.starved.swap(true, SeqCst) {
            self.node.commands.push(Command::Sweep);
        }
        buffer
    }

    /// Has the next completion wake the engine, if it is going to sleep. Reap after this.
    pub fn arm_for_sleep(&mut self) {
        // Pairs with the release in `Transport::arm`, after which no earlier notification is taken.
        let sleep = self.node.sleep.load(Acquire);
        if sleep != 0 && sleep != self.armed_for {
            self.armed_for = sleep;
            self.on_each_lane("notification", |lane| lane.completions.arm());
        }
    }

    /// Checks that the peer is still there. A later [`Self::reap`] has the answer.
    pub fn probe(&mut self) {
        self.on_each_lane("a probe", Lane::probe);
    }

    fn on_each_lane(&mut self, what: &str, act: fn(&mut Lane) -> io::Result<()>) {
        for index in (0..self.lanes.len()).rev() {
            if let Some(Err(error)) = self.lanes.get_mut(index).map(act) {
                self.fail(index, format_args!("{what} failed: {error}"));
            }
        }
    }

    /// Takes the waiting completions, and says whether there were any.
    pub fn reap(&mut self) -> bool {
        let (mut batch, mut moved) = ([Completion::default(); 4], false);
        for index in (0..self.lanes.len()).rev() {
            while let Some(lane) = self.lanes.get(index) {
                let polled = lane.completions.poll(&mut batch);
                moved |= !matches!(polled, Ok(0));
                let mut settle = |count| {
                    batch[..count].iter().try_for_each(|done| self.settle(index, done))?;
                    Ok(count)
                };
                match polled.and_then(&mut settle) {
                    Ok(count) if count == batch.len() => continue,
                    Ok(_) => {}
                    Err(error) => self.fail(index, error),
                }
                break;
            }
        }
        moved
    }

    fn settle(&mut self, index: usize, completion: &Completion) -> io::Result<()> {
        let arrival = completion.outcome().map_err(io::Error::other)?;
        if completion.id() == GRANT {
            self.take_grant(arrival.immediate.unwrap_or(0));
            return self.lanes[index].expect_grant();
        }
        let Some(hold) = self.lanes[index].complete(completion.id()) else { return Ok(()) };
        if let Hold::Piece(piece) = &hold {
            if let Memory::CopiedIn(buffer) = piece.memory {
                let from = self.node.send_buffers.region(buffer, piece.local.len);
                // SAFETY: the adapter is done with the buffer, and the transfer has not ended.
                unsafe { ptr::copy_nonoverlapping(from.start, piece.local.start, from.len) };
            }
            self.finished.push((piece.transfer, piece.local.len));
        }
        self.release(hold);
        Ok(())
    }

    fn release(&mut self, hold: Hold) {
        let buffer = match hold {
            Hold::Message(buffer) => {
                self.buffers -= 1;
                buffer
            }
            Hold::Piece(piece) => match piece.memory {
                Memory::Pinned(pin) => return drop(pin),
                Memory::CopiedIn(buffer) | Memory::CopiedOut(buffer) => buffer,
            },
        };
        // The queue has room for every buffer.
        _ = self.node.free_buffers.push(buffer);
    }

    pub fn has_pieces(&self) -> bool {
        self.lanes.iter().any(|lane| lane.pieces > 0)
    }

    /// The number of messages sent, once the peer's adapter has acknowledged them all.
    pub fn flush(&mut self) -> Option<u64> {
        self.reap();
        if self.lanes.first().is_none_or(Lane::is_acknowledged) {
            return Some(self.sent);
        }
        self.probe();
        None
    }

    pub fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref()
    }

    /// Gives up the lane at `index`, and with it the link, unless it is a spare that never worked.
    #[cold]
    pub fn fail(&mut self, index: usize, cause: impl Display) {
        let Some(lane) = self.lanes.get(index) else { return };
        if index > 0 && !lane.proven {
            self.lanes.remove(index);
            return;
        }
        let error = self.lost(self.node.rails[lane.rail].blame(&lane.peer, cause));
        self.end(Ending::Failed(error.clone()));
        self.node.commands.push(Command::Failed(self.number, error));
    }

    /// Ends the link because one end has shut down.
    pub fn depart(&mut self, cause: &str) {
        self.reap();
        self.end(Ending::Departed(self.lost(self.node.rails[0].blame(&self.port, cause))));
    }

    fn lost(&self, reason: String) -> Error {
        Error::Lost { kind: Kind::Verbs, peer: self.peer, reason }
    }

    fn end(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
        self.credits = 0;
        self.destroy_lanes();
    }

    fn destroy_lanes(&mut self) {
        for hold in std::mem::take(&mut self.lanes).into_iter().flat_map(Lane::destroy) {
            self.release(hold);
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.destroy_lanes();
    }
}
