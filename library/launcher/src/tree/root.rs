//! The launcher's part in the tree: its shape, its routes, and its repair.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    iter, mem,
    rc::Rc,
    time::{Duration, Instant},
};

use super::{
    AgentId, Command, Contact, Down, Event, LinkAction, LinkEvent, Lookup, Loss, Purpose, Up,
    Value, batches,
};
use crate::{HostId, Order, Report};

/// What a root's caller must do.
#[derive(Debug)]
pub enum RootAction {
    Link(LinkAction),
    Report(HostId, Report),
    /// The host's agent and processes have ended, or it never started.
    Lost(HostId, String),
    /// Gives this child the value, by [`Root::answer`], before the coordinator does anything else.
    LookUp(AgentId, Lookup),
    /// The first host's agent could not start one on the second, so the root tries itself.
    StartsDirectly(HostId, HostId, String),
}

/// Its caller passes in the coordinator's orders and what arrives from the children. It then calls
/// [`Self::flush`], and performs each [`Self::next_action`]. It calls [`Self::tick`] by
/// [`Self::deadline`].
pub struct Root {
    fanout: usize,
    /// In a fault-tolerant job, the time after which an agent that has no parent has ended.
    timeout: Option<Duration>,
    agents: Vec<Agent>,
    /// The agent of each host that is not lost.
    by_host: HashMap<HostId, AgentId>,
    /// The parents that take more children, oldest first, with how many. `None` is the root.
    vacancies: VecDeque<(Option<AgentId>, usize)>,
    /// This round's commands for each agent. With none, it is due an acknowledgement.
    outbox: BTreeMap<AgentId, Vec<Command>>,
    sent: u64,
    /// The agents in [`State::Expiring`], by when they have ended.
    expiring: VecDeque<(Instant, AgentId, String)>,
    actions: VecDeque<RootAction>,
}

struct Agent {
    host: HostId,
    contact: Option<Contact>,
    parent: Option<AgentId>,
    children: Vec<AgentId>,
    state: State,
    /// For [`Purpose::Adopt`].
    address: Option<String>,
    /// The number of its last message.
    received: u64,
    unacknowledged: VecDeque<(u64, Rc<Vec<Command>>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Its parent is not running yet, or its contact is not known.
    Planned,
    Starting,
    Running,
    BeingAdopted,
    /// It cannot be reached, but may still hold a lease.
    Expiring,
    Lost,
}

impl Agent {
    fn new(host: HostId, contact: Option<Contact>, parent: Option<AgentId>) -> Self {
        let (children, address, received, unacknowledged) = Default::default();
        Self {
            host,
            contact,
            parent,
            children,
            state: State::Planned,
            address,
            received,
            unacknowledged,
        }
    }

    fn takes_commands(&self) -> bool {
        matches!(self.state, State::Running | State::BeingAdopted)
    }
}

impl Root {
    pub fn new(fanout: usize, timeout: Option<Duration>) -> Self {
        let (agents, by_host, outbox, sent, expiring, actions) = Default::default();
        let vacancies = [(None, fanout)].into();
        Self { fanout, timeout, agents, by_host, vacancies, outbox, sent, expiring, actions }
    }

    pub fn next_action(&mut self) -> Option<RootAction> {
        self.actions.pop_front()
    }

    /// Adds a host at the next place, level by level. One that `is_direct` is a leaf of the root.
    pub fn add(&mut self, host: HostId, contact: Option<Contact>, is_direct: bool) {
        let id = self.agents.len();
        let mut parent = None;
        if !is_direct {
            parent = self.take_vacancy();
            self.vacancies.push_back((Some(id), self.fanout));
        }
        self.agents.push(Agent::new(host, contact, None));
        self.by_host.insert(host, id);
        self.set_parent(id, parent);
        self.start(id);
    }

    fn take_vacancy(&mut self) -> Option<AgentId> {
        while let Some((parent, left)) = self.vacancies.front_mut() {
            let is_lost =
                |id: AgentId| matches!(self.agents[id].state, State::Expiring | State::Lost);
            if *left > 0 && !parent.is_some_and(is_lost) {
                *left -= 1;
                return *parent;
            }
            self.vacancies.pop_front();
        }
        None
    }

    /// Gives the contact of a host that was added without one, or the reason why it has none.
    pub fn set_contact(&mut self, host: HostId, contact: Result<Contact, String>, now: Instant) {
        let Some(&id) = self.by_host.get(&host) else { return };
        match contact {
            Ok(contact) => {
                self.agents[id].contact = Some(contact);
                self.start(id);
            }
            Err(reason) => self.lose(id, reason, true, now),
        }
    }

    /// The hosts that take orders.
    pub fn hosts(&self) -> impl Iterator<Item = HostId> {
        self.agents.iter().filter(|agent| agent.takes_commands()).map(|agent| agent.host)
    }

    /// Sends an order with the next flush, unless the host is lost.
    pub fn order(&mut self, host: HostId, order: Order) {
        if let Some(&id) = self.by_host.get(&host) {
            self.outbox.entry(id).or_default().push(Command::Order(order));
        }
    }

    pub fn broadcast(&mut self, order: Order) {
        self.flush();
        self.sent += 1;
        if self.timeout.is_some() {
            let commands = Rc::new(vec![Command::Order(order.clone())]);
            for agent in self.agents.iter_mut().filter(|agent| agent.takes_commands()) {
                agent.unacknowledged.push_back((self.sent, commands.clone()));
            }
        }
        self.link(LinkAction::SendToAll(Down::Broadcast(self.sent, order)));
    }

    pub fn answer(&mut self, child: AgentId, lookup: Lookup, value: Value) {
        self.link(LinkAction::Send(child, Down::Value(lookup, value)));
    }

    /// Sends each agent one message with the orders that have gathered for it.
    pub fn flush(&mut self) {
        for (id, commands) in mem::take(&mut self.outbox) {
            self.send(id, commands);
        }
    }

    pub fn receive(&mut self, child: AgentId, message: Up, now: Instant) {
        let (id, number, ack, events) = match message {
            Up::Lookup(lookup) => return self.actions.push_back(RootAction::LookUp(child, lookup)),
            Up::Events { agent, number, ack, events } => (agent, number, ack, events),
        };
        let is_heard = |it: &&mut Agent| it.takes_commands() || it.state == State::Starting;
        let Some(agent) = self.agents.get_mut(id).filter(is_heard) else { return };
        let kept = &mut agent.unacknowledged;
        kept.drain(..kept.partition_point(|(number, _)| *number <= ack));
        // Any other is a duplicate, or follows a gap that the agent has been told to fill.
        if number != agent.received + 1 {
            return;
        }
        agent.received = number;
        let host = agent.host;
        if self.timeout.is_some() {
            self.outbox.entry(id).or_default();
        }
        for event in events {
            match event {
                Event::Started(address) => {
                    (self.agents[id].state, self.agents[id].address) = (State::Running, address);
                    self.agents[id].children.clone().into_iter().for_each(|it| self.start(it));
                }
                Event::Adopted => self.agents[id].state = State::Running,
                Event::Report(report) => self.actions.push_back(RootAction::Report(host, report)),
                Event::Link(child, event) => self.handle_link(Some(id), child, event, now),
            }
        }
    }

    /// Handles what `parent`, or with `None` the root itself, has seen of its link to `id`.
    pub fn handle_link(
        &mut self,
        parent: Option<AgentId>,
        id: AgentId,
        event: LinkEvent,
        now: Instant,
    ) {
        let Some(agent) = self.agents.get(id).filter(|agent| agent.parent == parent) else {
            return;
        };
        match (agent.state, event) {
            (State::Planned | State::Expiring | State::Lost, _) => {}
            (_, LinkEvent::Late) => self.move_children(id, now),
            (State::Starting, LinkEvent::Lost(_, reason)) => match parent {
                // Hosts need not be able to log in to each other.
                Some(parent) => {
                    let action =
                        RootAction::StartsDirectly(self.agents[parent].host, agent.host, reason);
                    self.actions.push_back(action);
                    self.restart(id, None);
                }
                None => self.lose(id, reason, true, now),
            },
            // A broken link does not end an adoptable agent. A new one shows whether it has ended.
            (_, LinkEvent::Lost(Loss::Broken, _)) if agent.address.is_some() => {
                self.move_children(id, now);
                self.adopt(id, parent);
            }
            (_, LinkEvent::Lost(loss, reason)) => {
                self.lose(id, reason, loss == Loss::Ended || agent.address.is_none(), now)
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.expiring.front().map(|(due, ..)| *due)
    }

    pub fn tick(&mut self, now: Instant) {
        while self.deadline().is_some_and(|due| due <= now)
            && let Some((_, id, reason)) = self.expiring.pop_front()
        {
            self.lose(id, reason, true, now);
        }
    }

    fn start(&mut self, id: AgentId) {
        let Agent { parent, state, ref contact, .. } = self.agents[id];
        let has_parent = parent.is_none_or(|parent| self.agents[parent].takes_commands());
        if let Some(contact) = contact.clone().filter(|_| has_parent && state == State::Planned) {
            self.agents[id].state = State::Starting;
            let is_adoptable = self.timeout.is_some() && parent.is_some();
            self.open(id, contact, Purpose::Start { is_adoptable });
        }
    }

    /// Starts another agent in place of one that has no ranks yet. Whatever the first still sends
    /// is then not taken for the second's.
    fn restart(&mut self, old: AgentId, parent: Option<AgentId>) {
        let (id, host) = (self.agents.len(), self.agents[old].host);
        self.agents.push(Agent::new(host, self.agents[old].contact.clone(), None));
        self.by_host.insert(host, id);
        self.agents[old].state = State::Lost;
        self.set_parent(old, None);
        self.set_parent(id, parent);
        for child in mem::take(&mut self.agents[old].children) {
            self.set_parent(child, Some(id));
        }
        self.start(id);
    }

    fn lose(&mut self, id: AgentId, reason: String, has_ended: bool, now: Instant) {
        let agent = &mut self.agents[id];
        agent.unacknowledged.clear();
        if let Some(timeout) = self.timeout.filter(|_| !has_ended) {
            agent.state = State::Expiring;
            self.expiring.push_back((now + timeout, id, reason));
        } else {
            agent.state = State::Lost;
            self.by_host.remove(&agent.host);
            self.actions.push_back(RootAction::Lost(agent.host, reason));
        }
        self.move_children(id, now);
        self.set_parent(id, None);
    }

    /// Gives the children of `old` to its parent.
    fn move_children(&mut self, old: AgentId, now: Instant) {
        let parent = self.agents[old].parent;
        for id in self.agents[old].children.clone() {
            let state = self.agents[id].state;
            if state != State::Planned {
                self.send(old, vec![Command::Release(id)]);
            }
            match state {
                State::Planned => {
                    self.set_parent(id, parent);
                    self.start(id);
                }
                State::Starting => self.restart(id, parent),
                _ if self.agents[id].address.is_some() => self.adopt(id, parent),
                _ => {
                    self.lose(id, "the host that it was reached through is lost".into(), true, now)
                }
            }
        }
    }

    fn adopt(&mut self, id: AgentId, parent: Option<AgentId>) {
        let Agent { contact: Some(contact), address: Some(address), .. } = &self.agents[id] else {
            return;
        };
        let (contact, purpose) = (contact.clone(), Purpose::Adopt(address.clone()));
        self.agents[id].state = State::BeingAdopted;
        self.set_parent(id, parent);
        self.open(id, contact, purpose);
        // Parents come first, since their commands may open the links to their children.
        let mut below = VecDeque::from([id]);
        while let Some(id) = below.pop_front() {
            below.extend(&self.agents[id].children);
            for (number, commands) in self.agents[id].unacknowledged.clone() {
                self.transmit(id, number, commands.to_vec());
            }
            match self.agents[id].state {
                // Its first message may be lost, and only it has the address to adopt it by.
                State::Starting => self.send_numbered(id, vec![Command::Resend]),
                _ => self.send(id, vec![Command::Resend]),
            }
        }
    }

    fn set_parent(&mut self, id: AgentId, parent: Option<AgentId>) {
        if let Some(old) = mem::replace(&mut self.agents[id].parent, parent) {
            self.agents[old].children.retain(|&child| child != id);
        }
        parent.into_iter().for_each(|parent| self.agents[parent].children.push(id));
    }

    fn open(&mut self, id: AgentId, contact: Contact, purpose: Purpose) {
        match self.agents[id].parent {
            Some(parent) => self.send(parent, vec![Command::Open(id, contact, purpose)]),
            None => self.link(LinkAction::Open(id, contact, purpose)),
        }
    }

    fn send(&mut self, id: AgentId, commands: Vec<Command>) {
        match self.agents[id].takes_commands() {
            true if commands.is_empty() => self.transmit(id, 0, commands),
            true => batches(commands).into_iter().for_each(|it| self.send_numbered(id, it)),
            false => {}
        }
    }

    fn send_numbered(&mut self, id: AgentId, commands: Vec<Command>) {
        self.sent += 1;
        if self.timeout.is_some() {
            self.agents[id].unacknowledged.push_back((self.sent, Rc::new(commands.clone())));
        }
        self.transmit(id, self.sent, commands);
    }

    fn transmit(&mut self, id: AgentId, number: u64, commands: Vec<Command>) {
        let mut route: Vec<_> = iter::successors(Some(id), |&it| self.agents[it].parent).collect();
        let (child, ack) = (route.pop().unwrap_or(id), self.agents[id].received);
        self.link(LinkAction::Send(child, Down::Commands { route, number, ack, commands }));
    }

    fn link(&mut self, action: LinkAction) {
        self.actions.push_back(RootAction::Link(action));
    }
}
