//! The links from the launcher or an agent to its children: their logins, leases and flow control.

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::{
    connection::Shell,
    heartbeat,
    link::{HasEnded, Link, Setup, ToChild, ToParent},
};
use crate::{
    Poller, Ready,
    tree::{AgentId, Contact, LinkAction, LinkEvent, Loss, Purpose, Up},
};

/// How long a login may take, a typed password included.
pub const LOGIN_TIME: Duration = Duration::from_secs(60);
/// How long the remote shells may take to exit at the end.
pub const CLOSE_TIME: Duration = Duration::from_secs(3);

pub struct Children {
    setup: Setup,
    children: BTreeMap<AgentId, Child>,
    /// The links that could not be opened.
    failures: Vec<(AgentId, Arrival)>,
    /// Killing the shell of a child that has another parent could end that child.
    released: Vec<Shell>,
    is_throttled: bool,
    lease: Lease,
}

/// The lease of the process that has the children.
#[derive(Clone, Copy, PartialEq)]
pub enum Lease {
    /// It is the launcher.
    Unlimited,
    Until(Instant),
    /// The job has not started, or is stopped.
    Suspended,
}

pub enum Arrival {
    Message(Up),
    Link(LinkEvent),
}

struct Child {
    link: Link,
    /// Until the agent has answered. An adoption has the time of a silent host instead.
    login_deadline: Option<Instant>,
    last_received: Instant,
    last_granted: Instant,
    has_answered: bool,
    is_late: bool,
}

impl Children {
    pub fn new(setup: Setup, lease: Lease) -> Self {
        let (children, failures, released, is_throttled) = Default::default();
        Self { setup, children, failures, released, is_throttled, lease }
    }

    pub fn perform(&mut self, action: LinkAction, now: Instant) {
        match action {
            LinkAction::Open(id, contact, purpose) => {
                if let Err(error) = self.open(id, contact, purpose, now) {
                    self.failures.push((id, lost(&error, false)));
                }
            }
            LinkAction::Release(id) => {
                self.released.extend(self.children.remove(&id).and_then(|it| it.link.close()))
            }
            LinkAction::Send(id, message) => {
                if let Some(child) = self.children.get_mut(&id) {
                    child.link.enqueue(&ToChild::Tree(message));
                }
            }
            LinkAction::SendToAll(message) => self.send_to_all(&ToChild::Tree(message)),
        }
    }

    fn open(
        &mut self,
        id: AgentId,
        contact: Contact,
        purpose: Purpose,
        now: Instant,
    ) -> Result<()> {
        let mut link = Link::open(contact, &self.setup)?;
        let login_deadline = matches!(purpose, Purpose::Start { .. }).then_some(now + LOGIN_TIME);
        link.enqueue(&match purpose {
            Purpose::Start { is_adoptable } => {
                ToChild::Setup { agent: id, is_adoptable, setup: self.setup.clone() }
            }
            Purpose::Adopt(address) => ToChild::Adopt(address),
        });
        link.enqueue(&ToChild::Throttle(self.is_throttled));
        let child = Child {
            link,
            login_deadline,
            last_received: now,
            last_granted: now,
            has_answered: false,
            is_late: false,
        };
        self.children.insert(id, child);
        Ok(())
    }

    pub fn throttle(&mut self, is_throttled: bool) {
        if mem::replace(&mut self.is_throttled, is_throttled) != is_throttled {
            self.send_to_all(&ToChild::Throttle(is_throttled));
        }
    }

    /// Passes a new lease on at once, so that those further down end no sooner.
    pub fn set_lease(&mut self, lease: Lease, now: Instant) {
        self.lease = lease;
        let Some(timeout) = self.setup.timeout else { return };
        let children = self.children.values_mut().filter(|child| child.link.is_established());
        children.for_each(|child| child.grant(lease, timeout, now));
    }

    /// Restarts the timeouts, after this process was stopped.
    pub fn reset_timeouts(&mut self, now: Instant) {
        self.children.values_mut().for_each(|child| child.last_received = now);
    }

    /// Writes what it can, and returns whether that was all.
    pub fn flush(&mut self) -> bool {
        self.children.values_mut().map(|child| child.link.flush()).filter(|&all| !all).count() == 0
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        poller.wake_at((!self.failures.is_empty()).then(Instant::now));
        for child in self.children.values() {
            child.link.watch(poller);
            let silence =
                |timeout| if child.is_late { timeout } else { heartbeat::lateness(timeout) };
            let due = self.setup.timeout.map(|timeout| child.last_received + silence(timeout));
            poller.wake_at(child.login_deadline.or(due));
        }
    }

    pub fn advance(&mut self, ready: &Ready, now: Instant) -> Vec<(AgentId, Arrival)> {
        let mut arrivals = mem::take(&mut self.failures);
        let (timeout, lease) = (self.setup.timeout, self.lease);
        self.children.retain(|&id, child| {
            let mut add = |arrival| arrivals.push((id, arrival));
            child
                .advance(ready, timeout, lease, now, &mut add)
                .map_err(|it| add(lost(&it, child.has_answered)))
                .is_ok()
        });
        arrivals
    }

    /// Closes the links, which ends the agents. Adoptable ones end only if the job `is_over`.
    pub fn close(mut self, is_over: bool) {
        if is_over {
            self.send_to_all(&ToChild::Exit);
            self.flush();
        }
        let shells: Vec<_> = self.children.into_values().filter_map(|it| it.link.close()).collect();
        if is_over || self.setup.timeout.is_none() {
            Shell::wait_for_all(shells, CLOSE_TIME);
        } else {
            mem::forget((shells, self.released));
        }
    }

    fn send_to_all(&mut self, message: &ToChild) {
        self.children.values_mut().for_each(|child| child.link.enqueue(message));
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it has been silent for {0:?} (TWILL_HOST_TIMEOUT)")]
struct Silent(Duration);

fn lost(error: &anyhow::Error, has_answered: bool) -> Arrival {
    let loss = match has_answered {
        _ if error.is::<HasEnded>() || error.is::<Silent>() => Loss::Ended,
        true => Loss::Broken,
        false => Loss::Unreached,
    };
    Arrival::Link(LinkEvent::Lost(loss, format!("{error:#}")))
}

impl Child {
    fn advance(
        &mut self,
        ready: &Ready,
        timeout: Option<Duration>,
        lease: Lease,
        now: Instant,
        add: &mut impl FnMut(Arrival),
    ) -> Result<()> {
        let frames = self.link.advance(ready)?;
        if let Some(deadline) = self.login_deadline {
            if !self.link.is_established() {
                ensure!(now < deadline, "no answer by {} in {LOGIN_TIME:?}", self.link.name());
                return Ok(());
            }
            (self.login_deadline, self.last_received) = (None, now);
        }
        if let Some(timeout) = timeout {
            if !frames.is_empty() {
                (self.last_received, self.has_answered, self.is_late) = (now, true, false);
                // Any frame counts as a heartbeat, since output may delay those for long.
                let is_due = self.last_granted + heartbeat::interval(timeout) <= now;
                if is_due || frames.contains(&ToParent::Heartbeat) {
                    self.grant(lease, timeout, now);
                }
            }
            ensure!(now < self.last_received + timeout, Silent(timeout));
            let is_late = self.last_received + heartbeat::lateness(timeout) <= now;
            if is_late && !mem::replace(&mut self.is_late, true) {
                add(Arrival::Link(LinkEvent::Late));
            }
        }
        for frame in frames {
            if let ToParent::Tree(message) = frame {
                add(Arrival::Message(message));
            }
        }
        Ok(())
    }

    fn grant(&mut self, own: Lease, timeout: Duration, now: Instant) {
        let end = self.last_received + heartbeat::lease(timeout);
        let end = match own {
            Lease::Unlimited => Some(end),
            Lease::Until(own) => Some(end.min(own)),
            Lease::Suspended => None,
        };
        self.link.enqueue(&ToChild::Lease(end.map(|end| end.saturating_duration_since(now))));
        self.last_granted = now;
    }
}
