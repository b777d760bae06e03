//! A link's state: its lanes, its credit, and how it ended.

mod messages;

use std::{
    fmt::Display,
    io, ptr,
    sync::{Arc, atomic::Ordering::Acquire},
};

use twill_transport::{Error, Kind, ProcessName};

use super::lane::{GRANT, Hold, Lane, Memory};
use crate::{
    control::Command,
    device::Completion,
    node::Node,
    sizes::MAX_INLINE,
    wire::{PortAddress, Socket},
};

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
