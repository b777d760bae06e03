//! One queue pair of a connection, and the accounting of its send queue.

use std::{collections::VecDeque, io, ptr, slice, sync::Arc};

use bytemuck::{Zeroable, pod_read_unaligned};
use smallvec::SmallVec;
use twill_transport::{Header, Region, ShortMessage, copy_short};

use super::{SendBuffer, SendBuffers};
use crate::{
    budget::Share,
    device::{
        AccessFlags, CompletionQueue, Opcode, QueuePair, QueuePairConfig, QueuePairType,
        ReceiveQueue, RemoteAddress, SendRequest, Sge,
    },
    receive::RailQueues,
    registry::Registration,
    resources::Resources,
    sizes::{self, HEADER, MAX_INLINE, MAX_SEND_QUEUE},
    stream::Path,
    wire::{Lane, PortAddress, payload_len},
};

/// The bytes of transfers in flight on a queue pair, which are also the bytes pinned for them.
const MAX_BYTES_IN_FLIGHT: usize = 4 << 20;
/// The most send buffers that one queue pair holds.
const MAX_BUFFERS: usize = 32;

/// One thread at a time uses it, as `&mut self` ensures. Only the receiving side drops it, since that
/// removes completions from the rail's queue.
pub struct SendQueue {
    /// Before `in_flight`, so that the adapter stops using their memory first.
    pub pair: Arc<QueuePair>,
    /// Up to this id, a message of up to [`ShortMessage::LONGEST`] bytes needs no check and no signal.
    pub inline_until: u64,
    /// The longest payload that fits inline. There may be none.
    pub inline_payload: isize,
    /// The ids of the last request that was posted, that was signalled, and that is known to have
    /// completed. Those in between the first and the last have a slot of the send queue each.
    pub posted: u64,
    signalled: u64,
    completed: u64,
    depth: u64,
    /// The inline messages, by id. Lanes but the first leave its pages untouched.
    ring: Box<[Slot; MAX_SEND_QUEUE]>,
    /// Every other request that has not completed, by id.
    in_flight: VecDeque<(u64, InFlight)>,
    /// The last of them, which wait for [`Self::ring_doorbell`].
    chain: SmallVec<[(Request, bool); 1]>,
    /// The requests so far that were probes, and that belonged to transfers.
    probes: u64,
    transfer_requests: u64,
    /// Of `in_flight`: the requests of transfers, their bytes, and the send buffers.
    pub fragments: u64,
    pub fragment_bytes: usize,
    held_buffers: usize,
    completions: CompletionQueue,
    pub buffers: Arc<SendBuffers>,
    pub path: Path,
    /// The other end.
    pub port: PortAddress,
    pub max_message: usize,
    _shares: (Share, Option<Share>),
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
struct Slot {
    header: Header,
    payload: [u8; 256 - HEADER],
}

/// A request other than an inline message.
#[derive(Clone, Copy)]
pub struct Request {
    pub opcode: Opcode<'static>,
    pub segment: Sge,
    pub inline: bool,
}

// SAFETY: no opcode that is stored names an address handle.
unsafe impl Send for Request {}

pub enum InFlight {
    /// A message in a send buffer.
    Message(SendBuffer),
    /// This many bytes of the transfer with this index.
    Fragment(usize, usize, Memory),
    /// A read that makes this many earlier puts visible.
    Flush(usize),
    Probe,
}

pub enum Memory {
    Inline,
    /// The adapter uses the program's memory.
    Registered(#[expect(dead_code, reason = "it is only kept")] Arc<Registration>),
    /// It reads this send buffer.
    CopiedOut(#[expect(dead_code, reason = "it is only kept")] SendBuffer),
    /// It writes this send buffer, which is then copied to the program's memory.
    CopiedIn(SendBuffer, Region),
    /// The same, for an atomic.
    Fetched(SendBuffer, Region),
}

pub enum Finished {
    /// This many bytes of the transfer with this index.
    Fragment(usize, usize),
    /// This many of the oldest puts.
    Puts(usize),
}

impl SendQueue {
    /// Only the first lane of a connection has messages.
    pub fn new(
        resources: &Resources,
        shared: &RailQueues,
        path: Path,
        port: PortAddress,
        is_first: bool,
    ) -> io::Result<Self> {
        let share = resources.queue_pairs.take(1).ok_or(io::ErrorKind::QuotaExceeded)?;
        let rail = &resources.rails[path.here()];
        let depth = sizes::send_queue_depth(rail.domain.device().attributes());
        // A failure completes every request, signalled or not.
        // SAFETY: only this value has the queue, and the only one that drops it has this value too.
        let completions = unsafe {
            CompletionQueue::single_threaded(&resources.channels[path.here()], depth, false)
        }?;
        let (receive_completions, receives) = match is_first {
            true => (shared.completions.clone(), shared.receives.clone()),
            false => (completions.clone(), ReceiveQueue::Own(1)),
        };
        // The receiving side posts on a queue pair's own receive queue.
        let (domain, thread_domain) = match !is_first || matches!(receives, ReceiveQueue::Shared(_))
        {
            // SAFETY: only this value posts on it.
            true => unsafe { resources.single_threaded_domain(path.here()) },
            false => (rail.domain.clone(), None),
        };
        let config = QueuePairConfig {
            service: QueuePairType::Reliable(AccessFlags::all(rail.domain.device())),
            port: rail.port.number,
            partition: rail.partition,
            send_completions: completions.clone(),
            receive_completions,
            sends: depth,
            receives,
            segments: 1,
            inline: 0,
        };
        let pair = match is_first {
            true => rail.queue_pair_with_inline(&domain, config)?,
            false => QueuePair::in_reset(&domain, config)?,
        };
        Ok(Self {
            inline_until: 0,
            inline_payload: pair.inline().min(MAX_INLINE) as isize - HEADER as isize,
            pair: Arc::new(pair),
            posted: 0,
            signalled: 0,
            completed: 0,
            depth: depth.into(),
            ring: bytemuck::zeroed_box(),
            in_flight: VecDeque::with_capacity(depth as usize),
            chain: SmallVec::new(),
            probes: 0,
            transfer_requests: 0,
            fragments: 0,
            fragment_bytes: 0,
            held_buffers: 0,
            completions,
            buffers: shared.send_buffers.clone(),
            path,
            port,
            max_message: rail.port.max_message as usize,
            _shares: (share, thread_domain),
        })
    }

    pub fn lane(&self, resources: &Resources) -> Lane {
        resources.rails[self.path.here()].lane(&self.pair, self.path.here(), self.path.there())
    }

    /// Connects the lane with this `index` to its `other` end.
    pub fn connect(
        &mut self,
        resources: &Resources,
        other: &Lane,
        connection: u64,
        index: usize,
    ) -> io::Result<()> {
        self.max_message = self.max_message.min(other.max_message as usize).max(sizes::BUFFER);
        self.pair.initialise()?;
        self.pair.connect(&resources.rails[self.path.here()].path(other, connection, index))
    }

    pub fn messages(&self) -> u64 {
        self.posted - self.probes - self.transfer_requests
    }

    pub fn uses(&self) -> u64 {
        self.posted - self.probes
    }

    pub fn free_slots(&self) -> u64 {
        self.depth - (self.posted - self.completed)
    }

    pub fn is_acknowledged(&self) -> bool {
        self.completed == self.posted
    }

    /// Transfers leave half of the slots to messages.
    pub fn takes_fragment(&self) -> bool {
        self.free_slots() > 0
            && self.fragments < self.depth.div_ceil(2)
            && self.fragment_bytes < MAX_BYTES_IN_FLIGHT
    }

    pub fn has_transfers(&self) -> bool {
        self.in_flight
            .iter()
            .any(|(_, entry)| matches!(entry, InFlight::Fragment(..) | InFlight::Flush(_)))
    }

    pub fn has_atomic(&self) -> bool {
        self.in_flight
            .iter()
            .any(|(_, entry)| matches!(entry, InFlight::Fragment(.., Memory::Fetched(..))))
    }

    pub fn held_buffers(&self) -> usize {
        self.held_buffers
    }

    pub fn may_hold_buffer(&self) -> bool {
        self.held_buffers < MAX_BUFFERS
    }

    /// Lets as many messages take the short way as `credits` and the slots allow, short of the next
    /// one that is signalled.
    pub fn allow_inline(&mut self, credits: u64) {
        let unsignalled = (self.signalled + self.signal_interval() - 1).max(self.posted);
        let fit = if self.inline_payload >= ShortMessage::LONGEST as isize { credits } else { 0 };
        self.inline_until = unsignalled.min(self.posted + fit.min(self.free_slots()));
    }

    /// Every quarter of the queue is signalled, so that a full queue always has a completion coming.
    fn signal_interval(&self) -> u64 {
        self.depth.div_ceil(4)
    }

    fn signals(&mut self, id: u64, must: bool) -> bool {
        let signals = must || id - self.signalled >= self.signal_interval();
        self.signalled = if signals { id } else { self.signalled };
        signals
    }

    /// Takes the next id for an inline message, and returns that and the message's bytes.
    #[inline(always)]
    fn stage_inline(
        &mut self,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> (u64, Sge) {
        self.posted += 1;
        let slot = &mut self.ring[self.posted as usize % MAX_SEND_QUEUE];
        let id = self.posted;
        slot.header = *header;
        fill(&mut slot.payload[..len]);
        slot.header.frame = len as u32;
        (id, Sge { address: ptr::from_mut(slot) as u64, len: (HEADER + len) as u32, key: 0 })
    }

    /// Sends a message that [`Self::inline_until`] allows.
    #[inline(always)]
    pub fn send_unsignalled(&mut self, header: &Header, payload: &[u8]) -> io::Result<()> {
        let (id, segment) =
            self.stage_inline(header, payload.len(), |space| copy_short(space, payload));
        // SAFETY: the segment is in the ring.
        unsafe { self.pair.send_inline(id, segment) }
    }

    /// Sends a message that fits inline, and returns whether it was signalled. There is a slot.
    pub fn send_inline(
        &mut self,
        header: &Header,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> io::Result<bool> {
        let (id, segment) = self.stage_inline(header, len, fill);
        let signalled = self.signals(id, false);
        let request =
            SendRequest { id, opcode: Opcode::Send, segments: &[segment], signalled, inline: true };
        // SAFETY: the segment is in the ring.
        unsafe { self.pair.post(request) }.map(|()| signalled)
    }

    /// Sends messages that fit inline with one doorbell. There are slots for them.
    pub fn send_inline_chain<'a, 'b>(
        &mut self,
        messages: impl Iterator<Item = (&'a Header, &'b [u8])>,
    ) -> io::Result<()> {
        let staged = messages.map(|(header, payload)| {
            let (id, segment) =
                self.stage_inline(header, payload.len(), |space| space.copy_from_slice(payload));
            (id, [segment], self.signals(id, false))
        });
        let staged: SmallVec<[_; QueuePair::CHAIN]> = staged.collect();
        let requests = staged.iter().map(|&(id, ref segments, signalled)| SendRequest {
            id,
            opcode: Opcode::Send,
            segments,
            signalled,
            inline: true,
        });
        // SAFETY: the segments are in the ring.
        if staged.is_empty() { Ok(()) } else { unsafe { self.pair.post_chain(requests) } }
    }

    /// Adds a request to the chain, and keeps `entry` until it completes. There is a slot.
    ///
    /// # Safety
    /// `entry` keeps the segment valid, or it is inline and readable until [`Self::ring_doorbell`]. That
    /// is called before any other request is posted.
    pub unsafe fn add(&mut self, request: Request, entry: InFlight) -> io::Result<()> {
        self.posted += 1;
        self.count(&entry, 1);
        match entry {
            InFlight::Fragment(..) | InFlight::Flush(_) => self.transfer_requests += 1,
            InFlight::Probe => self.probes += 1,
            InFlight::Message(_) => {}
        }
        // A flush follows an inline put, which holds no memory.
        let signalled = self.signals(self.posted, !request.inline);
        self.chain.push((request, signalled));
        self.in_flight.push_back((self.posted, entry));
        if self.chain.len() == QueuePair::CHAIN { self.ring_doorbell() } else { Ok(()) }
    }

    /// Posts the chain.
    pub fn ring_doorbell(&mut self) -> io::Result<()> {
        if self.chain.is_empty() {
            return Ok(());
        }
        let ids = self.posted + 1 - self.chain.len() as u64..;
        let requests = self.chain.iter().zip(ids).map(|((request, signalled), id)| SendRequest {
            id,
            opcode: request.opcode,
            segments: &slice::from_ref(&request.segment)[..usize::from(request.segment.len > 0)],
            signalled: *signalled,
            inline: request.inline,
        });
        // SAFETY: the promise made to `add`.
        let posted = unsafe { self.pair.post_chain(requests) };
        self.chain.clear();
        posted
    }

    fn count(&mut self, entry: &InFlight, sign: isize) {
        if let InFlight::Fragment(_, len, _) = entry {
            self.fragments = self.fragments.wrapping_add_signed(sign as i64);
            self.fragment_bytes = self.fragment_bytes.wrapping_add_signed(sign * *len as isize);
        }
        if let InFlight::Message(_)
        | InFlight::Fragment(
            ..,
            Memory::CopiedIn(..) | Memory::Fetched(..) | Memory::CopiedOut(_),
        ) = entry
        {
            self.held_buffers = self.held_buffers.wrapping_add_signed(sign);
        }
    }

    /// Posts an empty RDMA write, so that the peer's adapter acknowledges all earlier requests
    /// without involving its process.
    pub fn probe(&mut self) -> io::Result<()> {
        if self.signalled > self.completed || self.free_slots() == 0 {
            return Ok(());
        }
        let request = Request {
            opcode: Opcode::Write(RemoteAddress::default()),
            segment: Sge::default(),
            inline: false,
        };
        // SAFETY: it names no memory.
        unsafe { self.add(request, InFlight::Probe) }.and_then(|()| self.ring_doorbell())
    }

    pub fn arm(&self) -> io::Result<()> {
        self.completions.arm()
    }

    /// Takes the waiting completions up to a failure, and returns whether there were any.
    pub fn poll(&mut self, finished: &mut Vec<Finished>) -> io::Result<bool> {
        let before = self.completed;
        while self.posted > self.completed
            && let Some(completion) = self.completions.next()?
        {
            completion.outcome().map_err(io::Error::other)?;
            self.completed = completion.id;
            while self.in_flight.front().is_some_and(|(id, _)| *id <= completion.id)
                && let Some((_, entry)) = self.in_flight.pop_front()
            {
                self.count(&entry, -1);
                if let InFlight::Fragment(
                    ..,
                    Memory::CopiedIn(buffer, to) | Memory::Fetched(buffer, to),
                ) = &entry
                {
                    // SAFETY: the adapter is done with the buffer, and the transfer has not completed.
                    unsafe {
                        ptr::copy_nonoverlapping(buffer.region(to.len).start, to.start, to.len)
                    };
                }
                finished.extend(match entry {
                    InFlight::Fragment(transfer, len, _) => Some(Finished::Fragment(transfer, len)),
                    InFlight::Flush(puts) => Some(Finished::Puts(puts)),
                    _ => None,
                });
            }
        }
        Ok(self.completed > before)
    }

    /// Stops the adapter, and takes what it had completed by then.
    pub fn abort(&mut self, finished: &mut Vec<Finished>) {
        _ = self.pair.modify_to_error();
        _ = self.poll(finished);
        // The flushed requests name registrations that are dropped with this, and the receiving side
        // may keep the queue pair for longer.
        while let Ok(Some(_)) = self.completions.next() {}
    }

    /// The number of messages that are known to have arrived, and the rest.
    pub fn unacknowledged_messages(&self) -> (u64, Vec<(Header, &[u8])>) {
        let mut others = self.in_flight.iter().peekable();
        let rest = (self.completed + 1..=self.posted).filter_map(|id| {
            match others.next_if(|it| it.0 == id) {
                // SAFETY: the buffer holds a message, which the adapter only reads.
                Some((_, InFlight::Message(buffer))) => unsafe {
                    let start = buffer.region(HEADER).start;
                    let header: Header = pod_read_unaligned(slice::from_raw_parts(start, HEADER));
                    Some((header, slice::from_raw_parts(start.add(HEADER), payload_len(&header))))
                },
                Some(_) => None,
                None => {
                    let Slot { header, payload } = &self.ring[id as usize % self.ring.len()];
                    Some((*header, &payload[..payload_len(header)]))
                }
            }
        });
        let rest: Vec<_> = rest.collect();
        (self.messages() - rest.len() as u64, rest)
    }

    /// Gives the send buffers back once the adapter has stopped. Registrations stay until this is dropped.
    pub fn release_buffers(&mut self) {
        self.in_flight
            .retain(|(_, entry)| matches!(entry, InFlight::Fragment(.., Memory::Registered(_))));
    }
}
