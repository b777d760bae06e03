//! An agent's part in the tree.

use std::{collections::VecDeque, mem};

use twill_bootstrap::pmi::wire::Line;

use super::{
    AgentId, Command, Down, Event, LinkAction, Lookup, Up, batches,
    cache::{Cache, Found},
};
use crate::{Order, ProcessId, Report, coordinator::is_lookup};

/// I/O that a relay's caller must perform.
#[derive(Debug)]
pub enum RelayAction {
    SendUp(Up),
    Link(LinkAction),
    /// Gives the agent's own host an order.
    Execute(Order),
}

/// Its caller passes in what arrives from the parent, the children and its own host. It then calls
/// [`Self::flush`], and performs each [`Self::next_action`].
pub struct Relay {
    me: AgentId,
    cache: Option<Cache>,
    /// The events of this round.
    events: Vec<Event>,
    sent: u64,
    /// In a fault-tolerant job, the messages that the root has not acknowledged.
    unacknowledged: Option<VecDeque<(u64, Vec<Event>)>>,
    /// The number of the root's last message, and the last that this has acknowledged.
    received: u64,
    acknowledged: u64,
    actions: VecDeque<RelayAction>,
}

impl Relay {
    pub fn new(me: AgentId, caches: bool, is_fault_tolerant: bool) -> Self {
        Self {
            me,
            cache: caches.then(Cache::default),
            events: Vec::new(),
            sent: 0,
            unacknowledged: is_fault_tolerant.then(VecDeque::new),
            received: 0,
            acknowledged: 0,
            actions: VecDeque::new(),
        }
    }

    pub fn next_action(&mut self) -> Option<RelayAction> {
        self.actions.pop_front()
    }

    pub fn receive_from_parent(&mut self, message: Down) {
        match message {
            Down::Commands { mut route, number, ack, commands } => match route.pop() {
                Some(child) => self
                    .link(LinkAction::Send(child, Down::Commands { route, number, ack, commands })),
                None => {
                    if let Some(kept) = &mut self.unacknowledged {
                        kept.drain(..kept.partition_point(|(number, _)| *number <= ack));
                    }
                    self.execute(number, commands);
                }
            },
            Down::Broadcast(number, order) => {
                self.link(LinkAction::SendToAll(Down::Broadcast(number, order.clone())));
                self.execute(number, vec![Command::Order(order)]);
            }
            Down::Value(lookup, value) => {
                let Some(cache) = &mut self.cache else { return };
                let waiters = cache.insert(&lookup, &value);
                for child in waiters.children {
                    self.link(LinkAction::Send(child, Down::Value(lookup.clone(), value.clone())));
                }
                waiters.ranks.into_iter().for_each(|id| self.reply_to(id));
            }
        }
    }

    pub fn receive_from_child(&mut self, child: AgentId, message: Up) {
        let (Up::Lookup(lookup), Some(cache)) = (&message, &mut self.cache) else {
            return self.actions.push_back(RelayAction::SendUp(message));
        };
        match cache.look_up_for_child(child, lookup) {
            Found::Here(reply) => {
                self.link(LinkAction::Send(child, Down::Value(lookup.clone(), Ok(reply))))
            }
            Found::Pending => {}
            Found::Missing => self.actions.push_back(RelayAction::SendUp(message)),
        }
    }

    /// Passes on a report of the agent's own host, unless it is a lookup.
    pub fn report(&mut self, report: Report) {
        match (&mut self.cache, &report) {
            (Some(cache), Report::Request(id, request)) => {
                let line = Line(request.clone());
                if is_lookup(&line) {
                    let lookup = Lookup { world: id.world, request: line.0 };
                    if let Found::Missing = cache.look_up_for_rank(*id, &lookup) {
                        self.actions.push_back(RelayAction::SendUp(Up::Lookup(lookup)));
                    }
                    return self.reply_to(*id);
                }
                if line.command() == "init" {
                    cache.forget_rank(*id);
                }
            }
            (Some(cache), Report::Closed(id)) => cache.forget_rank(*id),
            _ => {}
        }
        self.push(Event::Report(report));
    }

    pub fn push(&mut self, event: Event) {
        self.events.push(event);
    }

    /// Sends the events that have gathered.
    pub fn flush(&mut self) {
        for events in batches(mem::take(&mut self.events)) {
            self.sent += 1;
            self.unacknowledged.iter_mut().for_each(|it| it.push_back((self.sent, events.clone())));
            self.send(self.sent, events);
        }
    }

    /// Acknowledges what no event has since, so that the root can drop it.
    pub fn acknowledge(&mut self) {
        if self.acknowledged < self.received {
            self.send(0, Vec::new());
        }
    }

    fn send(&mut self, number: u64, events: Vec<Event>) {
        self.acknowledged = self.received;
        let message = Up::Events { agent: self.me, number, ack: self.received, events };
        self.actions.push_back(RelayAction::SendUp(message));
    }

    /// The root sends again, before anything newer, all that a change of route may have lost. So a
    /// message can be a duplicate, but cannot follow a gap.
    fn execute(&mut self, number: u64, commands: Vec<Command>) {
        if number <= self.received {
            return;
        }
        self.received = number;
        for command in commands {
            match command {
                Command::Order(Order::Invalidate(world)) => {
                    self.cache.iter_mut().for_each(|cache| cache.invalidate(world))
                }
                Command::Order(order) => self.actions.push_back(RelayAction::Execute(order)),
                Command::Open(agent, contact, purpose) => {
                    self.link(LinkAction::Open(agent, contact, purpose))
                }
                Command::Release(agent) => self.link(LinkAction::Release(agent)),
                Command::Resend => self.resend(),
            }
        }
    }

    fn resend(&mut self) {
        for (number, events) in self.unacknowledged.clone().into_iter().flatten() {
            self.send(number, events);
        }
        let lookups = self.cache.iter().flat_map(Cache::pending).cloned();
        self.actions.extend(lookups.map(|lookup| RelayAction::SendUp(Up::Lookup(lookup))));
    }

    fn reply_to(&mut self, id: ProcessId) {
        while let Some(reply) = self.cache.as_mut().and_then(|cache| cache.next_reply(id)) {
            self.actions.push_back(RelayAction::Execute(Order::Reply(id, reply)));
        }
    }

    fn link(&mut self, action: LinkAction) {
        self.actions.push_back(RelayAction::Link(action));
    }
}
