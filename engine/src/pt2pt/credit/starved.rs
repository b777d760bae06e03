//! The sender's starved sends, and their promotion once credit comes.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use twill_transport::{Header, Sent};

use super::promotion_cost;
use crate::pt2pt::{
    Engine, PacketType,
    endpoint::{Connection, Endpoint, Queued, State},
};

#[derive(Default)]
pub(crate) struct Starved {
    /// Made for the first.
    waiting: Option<Box<Waiting>>,
    /// All the credit that has come.
    received: u64,
}

#[derive(Default)]
struct Waiting {
    /// The ids of the open sends that lack only credit, by their numbers, and so oldest first.
    sends: BTreeMap<u64, usize>,
    numbers: FxHashMap<usize, u64>,
    /// Credit that came while there were any. No later send takes it, so the receiver can tell
    /// whether it has sent enough.
    reserved: usize,
}

impl Starved {
    pub(crate) fn insert(&mut self, id: usize, number: u64) {
        let waiting = self.waiting.get_or_insert_default();
        waiting.sends.insert(number, id);
        waiting.numbers.insert(id, number);
    }

    pub(crate) fn shrink(&mut self) {
        self.waiting.take_if(|it| it.sends.is_empty());
    }

    pub(crate) fn contains(&self, id: usize) -> bool {
        self.waiting.as_ref().is_some_and(|it| it.numbers.contains_key(&id))
    }

    pub(crate) fn reserved(&self) -> usize {
        self.waiting.as_ref().map_or(0, |it| it.reserved)
    }

    /// The credit that has come and is not reserved, which a starved send reports.
    pub(crate) fn used(&self) -> u64 {
        self.received.saturating_sub(self.reserved() as u64)
    }
}

impl Connection {
    /// The open send `id` needs no credit any more.
    #[inline]
    pub(in crate::pt2pt) fn end_starvation(&mut self, id: usize) {
        let Some(Waiting { sends, numbers, reserved }) = self.starved.waiting.as_deref_mut() else {
            return;
        };
        numbers.remove(&id).and_then(|number| sends.remove(&number));
        if sends.is_empty() {
            self.credit = self.credit.saturating_add(std::mem::take(reserved));
        }
    }
}

impl Endpoint {
    pub(in crate::pt2pt) fn receive_credit(&mut self, engine: &Engine, amount: usize) {
        let State::Up(Connection { credit, starved, .. }) = &mut self.state else { return };
        starved.received = starved.received.saturating_add(amount as u64);
        let Some(waiting) = starved.waiting.as_mut().filter(|it| !it.sends.is_empty()) else {
            return *credit = credit.saturating_add(amount);
        };
        waiting.reserved = waiting.reserved.saturating_add(amount);
        self.promote(engine);
    }

    /// Gives back up to `amount` of the credit that it holds.
    pub(in crate::pt2pt) fn return_credit(&mut self, engine: &Engine, amount: usize) {
        if let State::Up(Connection { credit, starved, .. }) = &mut self.state
            && let amount @ 1.. = amount.min(credit.saturating_add(starved.reserved()))
        {
            // What is reserved is too little for the oldest starved send, or that would have taken it.
            let reserved = amount.min(starved.reserved());
            starved.waiting.iter_mut().for_each(|it| it.reserved -= reserved);
            *credit -= amount - reserved;
            let header = PacketType::CreditReturn.control(0, [amount as u64, 0]);
            self.submit(engine, Queued::Control(header));
        }
    }

    /// Promotes starved sends while there is credit. That goes ahead of the backlog, whose sends
    /// would starve meanwhile.
    pub(in crate::pt2pt) fn promote(&mut self, engine: &Engine) {
        if let Some(left) = self.transmit_promotions(engine)
            && !matches!(self.backlog.front(), Some(Queued::Promotions))
        {
            self.backlog.push_front(left);
            // A thread that armed the transports before the link filled up must arm again.
            engine.wake();
        }
    }

    /// Returns what is left if the link is full.
    pub(in crate::pt2pt) fn transmit_promotions(&mut self, engine: &Engine) -> Option<Queued> {
        loop {
            let State::Up(connection) = &mut self.state else { return None };
            let waiting = connection.starved.waiting.as_mut()?;
            let id = *waiting.sends.first_key_value()?.1;
            let (header, len) = self.in_flight.open_sends[id].header_and_len();
            let (cost, reserved) = (promotion_cost(len), waiting.reserved);
            let credit = connection.credit.checked_sub(cost.saturating_sub(reserved))?;
            let header =
                Header { control: PacketType::Promote.with(id), tag: len as i32, ..header };
            let sent = connection.link.send(&header, &[]);
            if sent != Sent::Full {
                (connection.credit, waiting.reserved) = (credit, reserved.saturating_sub(cost));
                connection.end_starvation(id);
            }
            if !self.after_send(engine, sent) {
                return Some(Queued::Promotions);
            }
        }
    }
}
