//! The receiving sides of a rail's connections, and the credit that each sender holds.
//!
//! A credit is a posted receive, so a sender with credit never gets a receiver-not-ready (RNR) NAK.
//! It is granted more when it is down to half of its last grant. Grants double while they are used,
//! and shrink as receives grow scarce. Then unused credit is recalled.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;
use twill_transport::ProcessName;

use super::queue::{Position, ReceiveBuffers};
use crate::{
    connection::SendQueue,
    control::Command,
    device::{QueuePair, WorkCompletion},
    resources::Resources,
    sys,
    wire::FrameType,
};

const FIRST_GRANT: u64 = 32;
const MAX_GRANT: u64 = 512;
/// How long credit may lie unused while others wait for some, and while it is merely scarce.
pub const RECALL_WHEN_EXHAUSTED: Duration = Duration::from_millis(10);
const RECALL_WHEN_SCARCE: Duration = Duration::from_millis(200);

pub struct Incoming {
    number: u32,
    pub state: State,
    pub peer: ProcessName,
    /// The messages that were delivered, and the count at which the sender gets more credit.
    pub received: u64,
    pub next_grant_at: u64,
    pub id: u64,
    pair: Arc<QueuePair>,
    /// The sender holds `granted - received - discarded - returned` credits, some perhaps as messages
    /// on their way.
    granted: u64,
    discarded: u64,
    returned: u64,
    last_grant: u64,
    /// The buffers on its own receive queue, after some that have been used.
    own: VecDeque<u32>,
    /// `received + granted` at the last round of recalls.
    at_recall: u64,
    /// Set once both sides have closed it.
    pub ending: Option<Ending>,
}

#[derive(Clone, Copy)]
pub enum State {
    /// The sender's messages still go by datagram.
    Unopened,
    Open,
    /// Any further message comes again by datagram.
    Closed,
}

pub struct Ending {
    pub _queues: Vec<SendQueue>,
    /// A queue pair in the error state may be flushing a receive, whose buffer would be lost if it
    /// were destroyed now.
    pub not_before: Instant,
    /// Set then. All its completions lie before this.
    pub position: Option<Position>,
}

impl Incoming {
    pub fn new(peer: ProcessName, id: u64, pair: Arc<QueuePair>) -> Self {
        Self {
            number: pair.number(),
            state: State::Unopened,
            peer,
            received: 0,
            next_grant_at: 0,
            id,
            pair,
            granted: 0,
            discarded: 0,
            returned: 0,
            last_grant: 0,
            own: VecDeque::new(),
            at_recall: u64::MAX,
            ending: None,
        }
    }

    fn held(&self) -> u64 {
        self.granted.saturating_sub(self.received + self.discarded + self.returned)
    }

    fn takes_credit(&self) -> bool {
        !matches!(self.state, State::Closed) && self.ending.is_none()
    }

    fn forget_used_buffers(&mut self) {
        self.own.drain(..self.own.len().saturating_sub(self.held() as usize));
    }

    /// Notes a receive that has failed, is too short for a header, or has come after the close.
    pub fn discard(&mut self, completion: WorkCompletion, resources: &Resources) {
        self.discarded += 1;
        let cause = match completion.outcome() {
            _ if matches!(self.state, State::Closed) => return,
            Ok(len) => format!("it sent a message of {len} bytes"),
            // Whatever has put the queue pair in the error state is reported by itself.
            Err(error) if error.status == sys::IBV_WC_WR_FLUSH_ERR => return,
            Err(error) => error.to_string(),
        };
        resources.commands.push(Command::Fail(self.peer, self.id, cause));
    }
}

pub struct IncomingSet {
    list: Vec<Incoming>,
    /// The index of the one that had the last message, and of each by the number of its queue pair.
    last: usize,
    indices: FxHashMap<u32, usize>,
    /// Those that wait for credit, in order.
    wanting: VecDeque<u32>,
    /// A grant was cut short since the last round of recalls.
    is_scarce: bool,
    last_recalls: Instant,
}

impl IncomingSet {
    pub fn new() -> Self {
        let (list, indices, wanting) = Default::default();
        Self { list, last: 0, indices, wanting, is_scarce: false, last_recalls: Instant::now() }
    }

    #[inline(always)]
    pub fn get(&mut self, number: u32) -> Option<&mut Incoming> {
        if self.list.get(self.last).is_some_and(|it| it.number == number) {
            return self.list.get_mut(self.last);
        }
        self.last = *self.indices.get(&number)?;
        self.list.get_mut(self.last)
    }

    pub fn find(&mut self, peer: ProcessName, id: u64) -> Option<&mut Incoming> {
        self.list.iter_mut().find(|it| (it.peer, it.id) == (peer, id))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Incoming> {
        self.list.iter_mut()
    }

    pub fn add(&mut self, incoming: Incoming) {
        let number = incoming.number;
        self.indices.insert(number, self.list.len());
        self.list.push(incoming);
        self.want_credit(number, true);
    }

    pub fn want_credit(&mut self, number: u32, wants: bool) {
        if let Some(incoming) = self.get(number).filter(|it| wants && it.next_grant_at != u64::MAX)
        {
            incoming.next_grant_at = u64::MAX;
            self.wanting.push_back(number);
        }
    }

    pub fn request_credit(&mut self, peer: ProcessName, id: u64) {
        self.find(peer, id).map(|it| it.number).inspect(|number| self.want_credit(*number, true));
    }

    pub fn is_credit_wanted(&self) -> bool {
        !self.wanting.is_empty()
    }

    /// Grants credit to those that want it, while there is any.
    pub fn grant(&mut self, buffers: &mut ReceiveBuffers, resources: &Resources) {
        while let Some(&number) = self.wanting.front() {
            if let Some(incoming) = self.get(number).filter(|it| it.takes_credit()) {
                incoming.forget_used_buffers();
                let held = incoming.held();
                let wanted = (2 * incoming.last_grant)
                    .clamp(FIRST_GRANT, MAX_GRANT)
                    .min(buffers.most_credits - held);
                let grant = buffers.take_credits(wanted, &incoming.pair, &mut incoming.own);
                if grant == 0 && wanted > 0 {
                    return;
                }
                (incoming.granted, incoming.last_grant) = (incoming.granted + grant, grant);
                incoming.next_grant_at = incoming.received + (held + grant).div_ceil(2);
                let control = FrameType::Grant.about(incoming.id, incoming.granted);
                resources.datagrams.lock().send_control(incoming.peer, control, &[]);
                self.is_scarce |= grant < wanted.min(FIRST_GRANT);
            }
            self.wanting.pop_front();
        }
    }

    /// Notes that a sender has returned `total` credits since it connected.
    pub fn take_returned(
        &mut self,
        peer: ProcessName,
        id: u64,
        total: u64,
        buffers: &mut ReceiveBuffers,
    ) {
        let Some(incoming) = self.find(peer, id).filter(|_| buffers.is_shared()) else { return };
        let more = total.saturating_sub(incoming.returned).min(incoming.held());
        (incoming.returned, incoming.last_grant) = (incoming.returned + more, 0);
        if incoming.next_grant_at != u64::MAX {
            // It may have had a grant since, too small to reach the old mark.
            incoming.next_grant_at = incoming.received + incoming.held().div_ceil(2);
        }
        buffers.return_credits(more, []);
    }

    /// Recalls the credit of idle senders if others need it.
    pub fn recall(&mut self, now: Instant, resources: &Resources) {
        let wait = if self.is_credit_wanted() { RECALL_WHEN_EXHAUSTED } else { RECALL_WHEN_SCARCE };
        if !(self.is_scarce || self.is_credit_wanted()) || now - self.last_recalls < wait {
            return;
        }
        (self.last_recalls, self.is_scarce) = (now, false);
        for incoming in &mut self.list {
            let activity = incoming.received + incoming.granted;
            let is_idle = std::mem::replace(&mut incoming.at_recall, activity) == activity;
            if is_idle && incoming.takes_credit() && incoming.held() > 0 {
                let mut datagrams = resources.datagrams.lock();
                if !datagrams.streams.is_awaited(incoming.peer) {
                    datagrams.send_control(
                        incoming.peer,
                        FrameType::Recall.about(incoming.id, 0),
                        &[],
                    );
                }
            }
        }
    }

    /// Destroys the connections that are due, and takes their credit back.
    pub fn release(&mut self, buffers: &mut ReceiveBuffers, is_due: impl Fn(&Ending) -> bool) {
        let before = self.list.len();
        for mut incoming in self.list.extract_if(.., |it| it.ending.as_ref().is_some_and(&is_due)) {
            incoming.forget_used_buffers();
            let (held, own) = (incoming.held(), std::mem::take(&mut incoming.own));
            self.wanting.retain(|number| *number != incoming.number);
            drop(incoming);
            buffers.return_credits(held, own);
        }
        if self.list.len() < before {
            self.indices =
                self.list.iter().enumerate().map(|(index, it)| (it.number, index)).collect();
        }
    }

    #[cold]
    pub fn fail_all(&mut self, resources: &Resources, cause: &str) {
        for incoming in self.list.iter().filter(|it| it.takes_credit()) {
            resources.commands.push(Command::Fail(incoming.peer, incoming.id, cause.into()));
        }
    }
}
