//! The launcher's queries of its ranks: for `twill stuck`, at the time limit, and to prove a
//! deadlock once all are in a long wait.

use std::{
    collections::BTreeSet,
    mem,
    time::{Duration, Instant},
};

use twill_diagnosis::{
    Connection, Detail, Listener, ProcessInfo, Query, Snapshot,
    proof::{self, Verdict},
    report,
};
use twill_transport::settings::END_DEADLOCK;

use crate::{Coordinator, HostId, Job, Order, Poller, Ready};

/// The status of a job that ran out of time or was deadlocked, as `timeout` gives it.
const STUCK: u8 = 124;
/// How long a host may take to reply to a query.
const HOST_TIMEOUT: Duration = Duration::from_secs(10);
/// From the last rank's wait becoming long to the first attempt at a proof. It doubles with each
/// that fails.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// How often, and how far apart, markers are looked for before the attempt is given up.
const CONFIRMATIONS: u32 = 20;
const CONFIRMATION_PAUSE: Duration = Duration::from_millis(50);

pub struct Watchdog {
    listener: Option<Listener>,
    /// The `twill stuck` clients that wait for the next round.
    clients: Vec<Connection>,
    /// The time limit, and when it runs out.
    limit: Option<(Duration, Instant)>,
    detects_deadlock: bool,
    attempt: Option<Attempt>,
    round: Option<Round>,
    rounds: u64,
}

/// The attempts at a proof for one value of [`Coordinator::all_waiting_epoch`].
struct Attempt {
    epoch: u64,
    step: Step,
    due: Instant,
    pause: Duration,
}

enum Step {
    /// A flush would disturb another job that this one is connected to, so a plain query comes
    /// first.
    Look,
    Flush,
    Confirm {
        flush: Box<Snapshot>,
        tries: u32,
    },
}

/// One query of every host.
struct Round {
    purpose: Purpose,
    snapshot: Snapshot,
    awaited: BTreeSet<HostId>,
    deadline: Instant,
}

enum Purpose {
    Clients(Vec<Connection>),
    Timeout(Duration),
    Proof,
}

impl Watchdog {
    /// If the listener cannot be opened the job still runs, and `twill stuck` queries the ranks
    /// itself.
    pub fn new(job: &Job, id: twill_diagnosis::JobId) -> Self {
        let info = ProcessInfo::new(job.programs[0].launch.program.as_ref());
        Self {
            listener: Listener::open(id, None, &info).ok(),
            clients: Vec::new(),
            limit: job.timeout.map(|limit| (limit, Instant::now() + limit)),
            detects_deadlock: job.settings.value(&END_DEADLOCK),
            attempt: None,
            round: None,
            rounds: 0,
        }
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        self.listener.iter().for_each(|listener| poller.readable(listener));
        match &self.round {
            Some(round) => poller.wake_at(Some(round.deadline)),
            None => {
                poller.wake_at(self.limit.map(|(_, due)| due));
                poller.wake_at(self.attempt.as_ref().map(|attempt| attempt.due));
            }
        }
    }

    /// Handles a host's reply. A damaged one leaves its ranks marked as unreachable.
    pub fn receive(&mut self, host: HostId, round: u64, answer: &[u8]) {
        if let Some(current) = self.round.as_mut().filter(|_| round == self.rounds) {
            current.awaited.remove(&host);
            postcard::from_bytes(answer).into_iter().for_each(|it| current.snapshot.append(it));
        }
    }

    /// Stops waiting for a host that is lost.
    pub fn forget(&mut self, host: HostId) {
        self.round.iter_mut().for_each(|round| _ = round.awaited.remove(&host));
    }

    /// Does what is due, and returns an order for all `hosts` if a round begins.
    pub fn advance(
        &mut self,
        ready: &Ready,
        coordinator: &mut Coordinator,
        hosts: impl Iterator<Item = HostId>,
        now: Instant,
    ) -> Option<Order> {
        if let Some(listener) = self.listener.as_ref().filter(|listener| ready.contains(listener)) {
            match listener.accept() {
                Ok(client) => {
                    self.clients.extend(client.filter(|it| it.receive::<Query>().is_ok()))
                }
                Err(_) => self.listener = None,
            }
        }
        self.update_attempt(coordinator, now);
        if let Some(round) = self.round.take_if(|it| it.awaited.is_empty() || it.deadline <= now) {
            self.conclude(round, coordinator, now);
        }
        if self.round.is_some() {
            return None;
        }
        let number = self.rounds + 1;
        let (purpose, query) = if let Some((limit, _)) = self.limit.take_if(|it| it.1 <= now) {
            (Purpose::Timeout(limit), Query::Status)
        } else if !self.clients.is_empty() {
            (Purpose::Clients(mem::take(&mut self.clients)), Query::Status)
        } else {
            match self.attempt.as_ref().filter(|attempt| attempt.due <= now)?.step {
                Step::Flush => (Purpose::Proof, Query::Flush(number)),
                Step::Look | Step::Confirm { .. } => (Purpose::Proof, Query::Status),
            }
        };
        let snapshot = Snapshot::new(coordinator.job_id());
        let awaited: BTreeSet<_> = hosts.collect();
        let deadline = if awaited.is_empty() { now } else { now + HOST_TIMEOUT };
        (self.round, self.rounds) = (Some(Round { purpose, snapshot, awaited, deadline }), number);
        Some(Order::QueryRanks(number, coordinator.job_id(), query))
    }

    /// Keeps an attempt going while all ranks wait, and restarts it on any change.
    fn update_attempt(&mut self, coordinator: &Coordinator, now: Instant) {
        if coordinator.is_terminating() {
            (self.limit, self.detects_deadlock) = (None, false);
        }
        let epoch = coordinator.all_waiting_epoch().filter(|_| self.detects_deadlock);
        if epoch != self.attempt.as_ref().map(|attempt| attempt.epoch) {
            let (step, due, pause) = (Step::Look, now + FIRST_PAUSE, FIRST_PAUSE);
            self.attempt = epoch.map(|epoch| Attempt { epoch, step, due, pause });
            self.round.take_if(|round| matches!(round.purpose, Purpose::Proof));
        }
    }

    fn conclude(&mut self, round: Round, coordinator: &mut Coordinator, now: Instant) {
        // The coordinator's snapshot is taken last, so that it has any process spawned meanwhile.
        let mut snapshot = coordinator.snapshot();
        snapshot.merge(round.snapshot);
        let cause = match round.purpose {
            Purpose::Clients(clients) => {
                // A client that has disconnected needs no reply.
                return clients.iter().for_each(|client| _ = client.send(&snapshot));
            }
            Purpose::Timeout(limit) => format!("the time limit of {} s is up", limit.as_secs_f64()),
            Purpose::Proof
                if self.attempt.as_mut().is_some_and(|it| it.completes_proof(&snapshot, now)) =>
            {
                "deadlock: every thread of every rank waits, and nothing is in flight".into()
            }
            Purpose::Proof => return,
        };
        if coordinator.outcome().is_none() {
            let report = report(&snapshot, Detail::Summary);
            coordinator.end(STUCK, Some(format!("{cause}\n{}", report.trim_end())), now);
        }
    }
}

impl Attempt {
    /// Handles the replies of its step, and returns whether they complete the proof.
    fn completes_proof(&mut self, snapshot: &Snapshot, now: Instant) -> bool {
        let next = match mem::replace(&mut self.step, Step::Look) {
            Step::Look => proof::is_quiescent(snapshot).then_some((Step::Flush, now)),
            Step::Flush => proof::is_quiescent(snapshot)
                .then(|| (Step::Confirm { flush: Box::new(snapshot.clone()), tries: 1 }, now)),
            Step::Confirm { flush, tries } => match proof::judge(&flush, snapshot) {
                Verdict::Deadlock => return true,
                Verdict::NotYet if tries < CONFIRMATIONS => {
                    Some((Step::Confirm { flush, tries: tries + 1 }, now + CONFIRMATION_PAUSE))
                }
                Verdict::NotYet | Verdict::Unproven => None,
            },
        };
        (self.step, self.due) = next.unwrap_or_else(|| {
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
            (Step::Look, now + self.pause)
        });
        false
    }
}
