//! The hosts of a job: those that the launcher serves itself, and the tree of agents.

use std::{
    collections::{BTreeMap, VecDeque},
    env, mem,
    time::Instant,
};

use anyhow::Result;
use twill_bootstrap::pmi::wire::Line;
use twill_transport::settings::LAUNCH_FANOUT;

use crate::{
    Coordinator, Host, HostId, Job, Order, Output, Poller, Ready, Report,
    remote::{
        Access, Route, Starter,
        children::{Arrival, Children, Lease},
        heartbeat,
        link::Setup,
        raise_descriptor_limit,
        step::Step,
    },
    tree::{Root, RootAction},
};

/// What the launcher learns from its hosts.
pub enum News {
    Report(HostId, Report),
    Lost(HostId, String),
    /// A message for the user.
    Note(String),
}

/// Leases begin only once the first ranks are on their way, since placing a million takes seconds.
#[derive(PartialEq)]
enum Phase {
    Connecting,
    Starting,
    Running,
}

pub struct Hosts {
    access: Access,
    output: Output,
    is_fault_tolerant: bool,
    local: BTreeMap<HostId, Host>,
    root: Root,
    children: Children,
    /// The nodes for the next Slurm step.
    nodes: Vec<(String, HostId)>,
    steps: Vec<Step>,
    phase: Phase,
    is_throttled: bool,
    has_started_directly: bool,
    news: VecDeque<News>,
}

impl Hosts {
    pub fn new(job: &Job, is_terminal: bool) -> Self {
        raise_descriptor_limit();
        let timeout = job.plan.fault_tolerant.then(|| heartbeat::host_timeout(&job.settings));
        let own_hosts = job.programs.iter().flat_map(|program| &program.hosts);
        let setup = Setup {
            environment: job.access.environment(job.plan.hosts.iter().chain(own_hosts)),
            directory: env::current_dir().unwrap_or_default().into(),
            is_terminal,
            timeout,
            caches_lookups: true,
            is_scheduled: matches!(job.access.starter, Starter::Scheduler(_)),
        };
        let fanout = job.settings.value(&LAUNCH_FANOUT);
        Self {
            access: job.access.clone(),
            output: setup.output(),
            is_fault_tolerant: timeout.is_some(),
            local: BTreeMap::new(),
            root: Root::new(fanout as usize, timeout),
            children: Children::new(setup, Lease::Suspended),
            nodes: Vec::new(),
            steps: Vec::new(),
            phase: Phase::Connecting,
            is_throttled: false,
            has_started_directly: false,
            news: VecDeque::new(),
        }
    }

    /// The hosts that take orders.
    pub fn running(&self) -> impl Iterator<Item = HostId> {
        self.local.keys().copied().chain(self.root.hosts())
    }

    pub fn connect(&mut self, id: HostId, name: &str) {
        match self.access.route(name, self.is_fault_tolerant) {
            Ok(Route::Local) => {
                let mut host = Host::dedicated(self.output);
                host.execute(Order::Throttle(self.is_throttled));
                self.local.insert(id, host);
                self.news.push_back(News::Report(id, Report::ready()));
            }
            Ok(Route::Command(contact, is_direct)) => self.root.add(id, Some(contact), is_direct),
            Ok(Route::Step(node)) => {
                // On this machine, the agent may listen on loopback.
                self.root.add(id, None, self.access.is_this_machine(name));
                self.nodes.push((node, id));
            }
            Err(error) => self.news.push_back(News::Lost(id, format!("{error:#}"))),
        }
    }

    pub fn order(&mut self, id: HostId, order: Order) {
        if self.phase == Phase::Connecting && matches!(order, Order::Start { .. }) {
            self.phase = Phase::Starting;
        }
        match self.local.get_mut(&id) {
            Some(host) => host.execute(order),
            None => self.root.order(id, order),
        }
    }

    pub fn broadcast(&mut self, order: Order) {
        self.local.values_mut().for_each(|host| host.execute(order.clone()));
        self.root.broadcast(order);
    }

    pub fn throttle(&mut self, is_throttled: bool) {
        self.is_throttled = is_throttled;
        self.local.values_mut().for_each(|host| host.execute(Order::Throttle(is_throttled)));
        self.children.throttle(is_throttled);
    }

    /// Has the agents do without leases while the launcher is stopped.
    pub fn set_stopped(&mut self, is_stopped: bool, now: Instant) {
        self.children.reset_timeouts(now);
        self.children.set_lease(
            if is_stopped || self.phase == Phase::Connecting {
                Lease::Suspended
            } else {
                Lease::Unlimited
            },
            now,
        );
    }

    /// The next thing that the launcher must handle. With none, all orders are on their way.
    pub fn next(&mut self, coordinator: &Coordinator, now: Instant) -> Option<News> {
        if !self.nodes.is_empty() {
            let nodes = mem::take(&mut self.nodes);
            match self.start_step(&nodes) {
                Ok(step) => self.steps.push(step),
                Err(error) => nodes.into_iter().for_each(|(_, host)| {
                    self.root.set_contact(host, Err(format!("{error:#}")), now)
                }),
            }
        }
        while self.news.is_empty() {
            let action = self.root.next_action().or_else(|| {
                self.root.flush();
                self.root.next_action()
            });
            match action? {
                RootAction::Link(action) => self.children.perform(action, now),
                RootAction::Report(host, report) => return Some(News::Report(host, report)),
                RootAction::Lost(host, reason) => return Some(News::Lost(host, reason)),
                RootAction::LookUp(child, lookup) => {
                    let value = coordinator.look_up(lookup.world, &Line(lookup.request.clone()));
                    self.root.answer(child, lookup, value);
                }
                RootAction::StartsDirectly(..)
                    if mem::replace(&mut self.has_started_directly, true) => {}
                RootAction::StartsDirectly(parent, host, reason) => {
                    let [parent, host] = [parent, host].map(|id| coordinator.host_name(id));
                    return Some(News::Note(format!(
                        "{parent} cannot reach {host}, so such hosts are tried from here: {reason}"
                    )));
                }
            }
        }
        self.news.pop_front()
    }

    fn start_step(&self, nodes: &[(String, HostId)]) -> Result<Step> {
        Step::start(
            self.access.shell.words(),
            &self.access.program()?,
            nodes,
            self.is_fault_tolerant,
        )
    }

    /// Writes what it can, and returns whether that was all. More is to come if the caller
    /// `is_behind`.
    pub fn flush(&mut self, is_behind: bool) -> bool {
        if self.phase == Phase::Starting && !is_behind {
            self.phase = Phase::Running;
            self.set_stopped(false, Instant::now());
        }
        self.children.flush() && !is_behind
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        self.local.values().for_each(|host| host.watch(poller));
        self.steps.iter().for_each(|step| step.watch(poller));
        self.children.watch(poller);
        poller.wake_at(self.root.deadline());
    }

    pub fn advance(&mut self, ready: &Ready, now: Instant) {
        for (&id, host) in &mut self.local {
            self.news.extend(host.advance(ready).into_iter().map(|it| News::Report(id, it)));
        }
        for (host, contact) in self.steps.iter_mut().flat_map(|step| step.advance(ready, now)) {
            self.root.set_contact(host, contact, now);
        }
        for (child, arrival) in self.children.advance(ready, now) {
            match arrival {
                Arrival::Message(message) => self.root.receive(child, message, now),
                Arrival::Link(event) => self.root.handle_link(None, child, event, now),
            }
        }
        self.root.tick(now);
    }

    pub fn close(self) {
        drop(self.local);
        self.children.close(true);
        self.steps.into_iter().for_each(Step::close);
    }
}
