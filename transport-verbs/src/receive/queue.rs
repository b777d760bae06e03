//! A rail's receive buffers, and the messages that its connections put in them.

use std::{io, slice, sync::Arc};

use twill_transport::{Flow, Header, Region, Sink};

use super::incoming::{IncomingSet, State};
use crate::{
    budget::Share,
    connection::SendBuffers,
    device::{
        AccessFlags, Buffers, CompletionQueue, QueuePair, ReceiveQueue, Sge, SharedReceiveQueue,
        WorkCompletion,
    },
    resources::Resources,
    sizes::{BUFFER, HEADER, MAX_PAYLOAD, OWN_RECEIVES},
};

/// The most messages of one poll.
const BATCH: usize = 16;
/// From this many spent buffers, they are posted even though messages are waiting.
const MOST_SPENT: usize = 4 * SharedReceiveQueue::BATCH;

/// What the connections on a rail share. It is made for the first of them.
#[derive(Clone)]
pub struct RailQueues {
    pub completions: CompletionQueue,
    pub receives: ReceiveQueue,
    pub send_buffers: Arc<SendBuffers>,
    /// The most connections that it has buffers for.
    pub most_connections: usize,
}

pub struct Queue {
    /// First, so that their queue pairs go before the buffers do.
    pub connections: IncomingSet,
    pub rail: usize,
    completions: CompletionQueue,
    pub buffers: ReceiveBuffers,
    /// A message that has come before the frame that opens its connection was handled.
    held: Option<WorkCompletion>,
    position: Position,
}

pub struct ReceiveBuffers {
    shared: Option<(SharedReceiveQueue, Option<Share>)>,
    /// A buffer's index is the id of its receive.
    buffers: Buffers,
    first_region: Region,
    key: u32,
    /// Those that are not posted.
    spent: Vec<u32>,
    /// Of those on the shared queue, the number for which no peer holds a credit.
    uncredited: u64,
    /// The most that one connection may have credit for.
    pub most_credits: u64,
}

/// A position in the stream of completions.
#[derive(Clone, Copy, Default)]
pub struct Position {
    taken: u64,
    times_empty: u64,
}

/// What a poll did.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Polled {
    Nothing,
    Something,
    Paused,
}

impl Queue {
    pub fn new(resources: &Resources, index: usize) -> io::Result<(Box<Self>, RailQueues)> {
        let rail = &resources.rails[index];
        let device = rail.domain.device().attributes();
        let limit = if device.shared_receives > 0 { device.shared_receives } else { u32::MAX };
        let count = resources.sizes.receive_buffers.min(limit).min(device.completions);
        let own = OWN_RECEIVES.min(device.queue_depth).min(count);
        // SAFETY: only the receiving side polls, posts receives, and drops the queue pairs.
        let (completions, shared) = unsafe {
            let shared = (device.shared_receives > 0).then(|| {
                let (domain, share) = resources.single_threaded_domain(index);
                SharedReceiveQueue::new(&domain, count).map(|queue| (queue, share))
            });
            (
                CompletionQueue::single_threaded(&resources.channels[index], count, true)?,
                shared.transpose()?,
            )
        };
        let queues = RailQueues {
            completions: completions.clone(),
            receives: shared
                .as_ref()
                .map_or(ReceiveQueue::Own(own), |it| ReceiveQueue::Shared(it.0.clone())),
            send_buffers: SendBuffers::new(
                &rail.domain,
                resources.sizes.send_buffers.min(count as usize),
            )?,
            most_connections: if shared.is_some() { usize::MAX } else { (count / own) as usize },
        };
        let buffers = Buffers::new(&rail.domain, count as usize, BUFFER, AccessFlags::LOCAL_WRITE)?;
        let mut buffers = ReceiveBuffers {
            most_credits: if shared.is_some() { u64::MAX } else { own.into() },
            shared,
            first_region: buffers.region(0, 0),
            key: buffers.segment(0, 0).key,
            buffers,
            spent: (0..count).collect(),
            uncredited: 0,
        };
        buffers.refill()?;
        let (connections, held, position) = (IncomingSet::new(), None, Position::default());
        Ok((
            Box::new(Self { connections, rail: index, completions, buffers, held, position }),
            queues,
        ))
    }

    pub fn arm(&self) -> io::Result<()> {
        self.completions.arm()
    }

    /// Delivers a batch of messages.
    pub fn poll(&mut self, sink: &mut dyn Sink, resources: &Resources) -> Polled {
        for taken in 0..BATCH {
            match self.poll_one(sink, resources) {
                Polled::Something => {}
                Polled::Nothing if taken > 0 => break,
                end => return end,
            }
        }
        Polled::Something
    }

    #[inline(always)]
    pub fn poll_one(&mut self, sink: &mut dyn Sink, resources: &Resources) -> Polled {
        if self.held.is_some() {
            return self.retry_held(sink, resources);
        }
        match self.completions.next() {
            Ok(Some(completion)) => self.deliver(completion, sink, resources),
            empty => {
                self.position.times_empty += 1;
                if empty.is_err() || self.buffers.is_worth_refilling() {
                    self.refill(resources, empty.err());
                }
                Polled::Nothing
            }
        }
    }

    #[cold]
    fn retry_held(&mut self, sink: &mut dyn Sink, resources: &Resources) -> Polled {
        self.held
            .take()
            .map_or(Polled::Nothing, |completion| self.deliver(completion, sink, resources))
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        completion: WorkCompletion,
        sink: &mut dyn Sink,
        resources: &Resources,
    ) -> Polled {
        let incoming = self
            .connections
            .get(completion.queue_pair)
            .filter(|it| matches!(it.state, State::Open));
        let (Ok(len @ HEADER..=BUFFER), Some(incoming)) = (completion.outcome(), incoming) else {
            return self.handle_unusual(completion, resources);
        };
        incoming.received += 1;
        let (peer, needs_credit) = (incoming.peer, incoming.received >= incoming.next_grant_at);
        let start = self.buffers.start_of(completion.id as u32);
        // Only `refill` posts it again, after the delivery.
        self.recycle(completion.id);
        let due = (needs_credit || self.buffers.needs_refilling())
            .then_some((completion.queue_pair, needs_credit));
        // SAFETY: the buffer is aligned and `len` long, and is not posted while borrowed.
        let flow = unsafe {
            sink.deliver(
                peer,
                &*start.cast::<Header>(),
                slice::from_raw_parts(start.add(HEADER), len - HEADER),
            )
        };
        if let Some((number, needs_credit)) = due {
            self.connections.want_credit(number, needs_credit);
            self.refill(resources, None);
        }
        if flow == Flow::Pause { Polled::Paused } else { Polled::Something }
    }

    #[inline(always)]
    fn recycle(&mut self, id: u64) {
        self.position.taken += 1;
        self.buffers.spent.push(id as u32);
    }

    /// Handles any completion but a valid message on an open connection.
    #[cold]
    fn handle_unusual(&mut self, completion: WorkCompletion, resources: &Resources) -> Polled {
        let incoming = self.connections.get(completion.queue_pair);
        if completion.outcome().is_ok()
            && incoming.as_ref().is_some_and(|it| matches!(it.state, State::Unopened))
        {
            self.held = Some(completion);
            return Polled::Nothing;
        }
        if let Some(incoming) = incoming {
            incoming.discard(completion, resources);
        }
        self.recycle(completion.id);
        Polled::Something
    }

    /// Posts the spent buffers, and grants the credit that is wanted.
    #[inline(never)]
    pub fn refill(&mut self, resources: &Resources, error: Option<io::Error>) {
        match error.map_or_else(|| self.buffers.refill(), Err) {
            Ok(()) => self.connections.grant(&mut self.buffers, resources),
            Err(error) => {
                self.connections.fail_all(resources, &format!("the receive queue failed: {error}"))
            }
        }
    }

    /// Destroys the connections whose completions have all been handled.
    pub fn release(&mut self, resources: &Resources) {
        let (now, count) = (self.position, self.buffers.buffers.count());
        self.connections.release(&mut self.buffers, |ending| {
            ending.position.is_some_and(|at| now.is_past(at, count))
        });
        self.refill(resources, None);
    }

    pub fn position(&self) -> Position {
        self.position
    }

    /// Whether every completion that the queue held at `position` has been handled.
    pub fn has_reached(&self, position: Position) -> bool {
        self.position.is_past(position, self.buffers.buffers.count())
    }
}

impl Position {
    fn is_past(self, earlier: Self, capacity: usize) -> bool {
        self.times_empty > earlier.times_empty || self.taken > earlier.taken + capacity as u64
    }
}

impl ReceiveBuffers {
    #[inline(always)]
    fn is_worth_refilling(&self) -> bool {
        self.spent.len() >= SharedReceiveQueue::BATCH && self.shared.is_some()
    }

    #[inline(always)]
    fn needs_refilling(&self) -> bool {
        self.spent.len() >= MOST_SPENT && self.shared.is_some()
    }

    fn receive(&self, index: u32) -> (u64, Sge) {
        let (address, len) = (self.start_of(index) as u64, (HEADER + MAX_PAYLOAD) as u32);
        (index.into(), Sge { address, len, key: self.key })
    }

    /// A completion's id is one that was posted, so it needs no check.
    #[inline(always)]
    fn start_of(&self, index: u32) -> *mut u8 {
        self.first_region.start.wrapping_add(index as usize * BUFFER)
    }

    fn refill(&mut self) -> io::Result<()> {
        let Some((queue, _)) = &self.shared else { return Ok(()) };
        // SAFETY: nothing borrows them, and their registration ends before their pages do.
        let posted = unsafe { queue.post(self.spent.iter().map(|index| self.receive(*index))) };
        self.uncredited += self.spent.len() as u64;
        self.spent.clear();
        posted
    }

    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// Takes up to `wanted` credits for a connection, fewer as they grow scarce. Without a shared queue
    /// that posts them on its `pair`, and adds them to its `own`.
    pub fn take_credits(
        &mut self,
        wanted: u64,
        pair: &QueuePair,
        own: &mut impl Extend<u32>,
    ) -> u64 {
        if self.is_shared() {
            let taken = wanted.min(self.uncredited.div_ceil(4));
            self.uncredited -= taken;
            return taken;
        }
        let mut taken = 0;
        while taken < wanted
            && let Some(&index) = self.spent.last()
        {
            let (id, segment) = self.receive(index);
            // SAFETY: as in `refill`.
            if unsafe { pair.post_receive(id, &[segment]) }.is_err() {
                break;
            }
            own.extend(self.spent.pop());
            taken += 1;
        }
        taken
    }

    /// Takes back `count` unused credits, which are the buffers `own` if there is no shared queue.
    pub fn return_credits(&mut self, count: u64, own: impl IntoIterator<Item = u32>) {
        self.uncredited += count;
        self.spent.extend(own);
    }
}
