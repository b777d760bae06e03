//! The unreliable datagram (UD) queue pair of one rail.

use std::{collections::VecDeque, io, slice, sync::Arc};

use crate::{
    device::{
        AccessFlags, AddressHandle, Buffers, CompletionChannel, CompletionQueue, Opcode, QueuePair,
        QueuePairConfig, QueuePairType, ReceiveQueue, SendRequest,
    },
    rail::Rail,
    wire::QUEUE_KEY,
};

/// Every received datagram starts with 40 bytes for a global route header (ibv_post_recv(3)).
const ROUTE_HEADER: usize = 40;
/// Retransmission makes up for what does not fit here either.
const MAX_BACKLOG: usize = 4096;

/// Where a datagram goes, besides its port.
#[derive(Clone, Copy)]
pub struct Destination {
    pub number: u32,
    pub is_solicited: bool,
}

/// One thread at a time uses it, as `&mut self` ensures.
pub struct DatagramQueuePair {
    /// Before what its requests name, so that it is dropped first.
    pair: QueuePair,
    sends: CompletionQueue,
    receives: CompletionQueue,
    /// The first `receive_depth` are for receives, whose ids are their indices. The rest are a ring
    /// for sends.
    buffers: Buffers,
    buffer_len: usize,
    receive_depth: usize,
    /// What each send in the ring has named.
    routes: Box<[Option<Arc<AddressHandle>>]>,
    /// The ids of the last send that was posted, that was signalled, and that is known to have
    /// completed.
    posted: u64,
    signalled: u64,
    completed: u64,
    /// Set for the last datagrams, which must have left before the queue pair is destroyed.
    pub signals_all: bool,
    backlog: VecDeque<(Arc<AddressHandle>, Destination, Vec<u8>)>,
}

impl DatagramQueuePair {
    pub fn new(rail: &Rail, channel: &CompletionChannel, receives: u32) -> io::Result<Self> {
        let attributes = rail.domain.device().attributes();
        let receive_depth = receives.min(attributes.queue_depth).min(attributes.completions);
        let send_depth = (receives / 4).clamp(4, 128).min(attributes.queue_depth);
        // SAFETY: only this value has the queues and their queue pair.
        let (sends, receives) = unsafe {
            let queue = |depth| CompletionQueue::single_threaded(channel, depth, false);
            (queue(send_depth)?, queue(receive_depth)?)
        };
        let pair = rail.queue_pair_with_inline(
            &rail.domain,
            QueuePairConfig {
                service: QueuePairType::Datagram(QUEUE_KEY),
                port: rail.port.number,
                partition: rail.partition,
                send_completions: sends.clone(),
                receive_completions: receives.clone(),
                sends: send_depth,
                receives: ReceiveQueue::Own(receive_depth),
                segments: 1,
                inline: 0,
            },
        )?;
        pair.initialise()?;
        let buffer_len = (ROUTE_HEADER + rail.port.mtu.bytes()).next_multiple_of(64);
        let count = (receive_depth + send_depth) as usize;
        let queue = Self {
            pair,
            sends,
            receives,
            buffers: Buffers::new(&rail.domain, count, buffer_len, AccessFlags::LOCAL_WRITE)?,
            buffer_len,
            receive_depth: receive_depth as usize,
            routes: vec![None; send_depth as usize].into(),
            posted: 0,
            signalled: 0,
            signals_all: false,
            completed: 0,
            backlog: VecDeque::new(),
        };
        (0..queue.receive_depth).try_for_each(|index| queue.post_receive(index))?;
        Ok(queue)
    }

    pub fn number(&self) -> u32 {
        self.pair.number()
    }

    /// Requests an event for the next datagram, or else for the next solicited one.
    pub fn arm(&mut self, for_any: bool) {
        _ = if for_any { self.receives.arm() } else { self.receives.arm_for_solicited() };
    }

    /// Sends `parts` as one datagram, now or once there is a slot.
    pub fn send(&mut self, route: &Arc<AddressHandle>, to: Destination, parts: [&[u8]; 2]) {
        // After one failed send an adapter flushes the rest, so a retransmission checks for that.
        if to.is_solicited {
            self.poll_sends();
        }
        if self.flush() && self.has_slot() {
            self.post(route, to, parts);
        } else if self.backlog.len() < MAX_BACKLOG {
            self.backlog.push_back((route.clone(), to, parts.concat()));
        }
    }

    /// Posts what waits for a slot, and returns whether that was all.
    pub fn flush(&mut self) -> bool {
        while !self.backlog.is_empty() && self.has_slot() {
            if let Some((route, to, bytes)) = self.backlog.pop_front() {
                self.post(&route, to, [&bytes, &[]]);
            }
        }
        self.backlog.is_empty()
    }

    fn has_slot(&mut self) -> bool {
        let depth = self.routes.len() as u64;
        if self.posted - self.completed >= depth / 2 {
            self.poll_sends();
        }
        self.posted - self.completed < depth
    }

    fn poll_sends(&mut self) {
        while let Ok(Some(completion)) = self.sends.next() {
            match completion.outcome() {
                Ok(_) => self.completed = completion.id,
                Err(error) => return self.restart(&error),
            }
        }
    }

    /// Whether the adapter has finished with every datagram. It can tell only of signalled ones.
    pub fn has_sent_all(&mut self) -> bool {
        self.poll_sends();
        self.flush() && self.completed >= self.signalled
    }

    fn post(&mut self, route: &Arc<AddressHandle>, to: Destination, [header, data]: [&[u8]; 2]) {
        let (id, len) = (self.posted + 1, header.len() + data.len());
        let slot = (id % self.routes.len() as u64) as usize;
        let index = self.receive_depth + slot;
        let (region, segments) =
            (self.buffers.region(index, len), &[self.buffers.segment(index, len)]);
        // SAFETY: the slot's last send has completed.
        let (front, back) =
            unsafe { slice::from_raw_parts_mut(region.start, len) }.split_at_mut(header.len());
        front.copy_from_slice(header);
        back.copy_from_slice(data);
        let opcode = Opcode::SendDatagram {
            route,
            number: to.number,
            key: QUEUE_KEY,
            solicited: to.is_solicited,
        };
        let signalled = self.signals_all || id - self.signalled >= self.routes.len() as u64 / 4;
        self.signalled = if signalled { id } else { self.signalled };
        let inline = len <= self.pair.inline();
        // SAFETY: the slot keeps the buffer and the address handle until a later completion.
        match unsafe { self.pair.post(SendRequest { id, opcode, segments, signalled, inline }) } {
            Ok(()) => (self.posted, self.routes[slot]) = (id, Some(route.clone())),
            Err(error) => self.restart(&error),
        }
    }

    /// Copies the next datagram, and returns whether there was a completion.
    #[inline]
    pub fn receive(&mut self, into: &mut Vec<u8>) -> bool {
        let Ok(Some(completion)) = self.receives.next() else { return false };
        into.clear();
        match completion.outcome() {
            Ok(len) => {
                let region = self.buffers.region(completion.id as usize, len.min(self.buffer_len));
                // SAFETY: the adapter is done with the buffer.
                let bytes = unsafe { slice::from_raw_parts(region.start, region.len) };
                into.extend_from_slice(bytes.get(ROUTE_HEADER..).unwrap_or_default());
                _ = self.post_receive(completion.id as usize);
            }
            Err(error) => self.restart(&error),
        }
        true
    }

    /// A send on a dead link, or an oversized datagram from another program, stops the whole queue pair.
    #[cold]
    fn restart(&mut self, error: &dyn std::error::Error) {
        tracing::debug!(%error, "resetting the datagram queue pair");
        if self.pair.reset().is_ok() {
            for queue in [&self.sends, &self.receives] {
                while let Ok(Some(_)) = queue.next() {}
            }
            (self.completed, self.signalled) = (self.posted, self.posted);
            _ = (0..self.receive_depth).try_for_each(|index| self.post_receive(index));
        }
    }

    fn post_receive(&self, index: usize) -> io::Result<()> {
        // SAFETY: the buffer is left alone until this request completes.
        unsafe {
            self.pair.post_receive(index as u64, &[self.buffers.segment(index, self.buffer_len)])
        }
    }
}
