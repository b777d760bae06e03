//! One small job: the launcher's coordinator for its processes, and one finding for each step from
//! their messages. No I/O, and no clock.

use std::{
    collections::VecDeque,
    mem,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Context;
use twill_benches::Usage;
use twill_bootstrap::pmi::wire::Line;
use twill_launcher::{
    Action, Binding, Coordinator, Exit, Input, Launch, Machine, Order, Plan, ProcessId, Program,
    Report, Slots, Stream,
    remote::{
        Tail,
        frame::{Decoder, Greeting},
    },
};
use twill_report::Outcome;
use twill_transport::{JobKey, settings::Settings};

use crate::{
    WORKER_FLAG,
    message::{Assignment, Finding, JobSettings, Message, Step},
};

/// Steps for one rank on each of these nodes, which are distinct or all the same.
#[derive(Clone)]
pub struct Task {
    pub nodes: Vec<usize>,
    pub steps: Vec<Step>,
}

pub struct Job {
    pub task: Task,
    /// What each rank of a timed job reported at its end, with its node.
    pub usages: Vec<(usize, Usage)>,
    /// The number of its world, which is unique in a run.
    id: u32,
    coordinator: Coordinator,
    ranks: Vec<Rank>,
    /// Of the steps that every rank has ended.
    findings: Vec<Finding>,
    step_began: Instant,
    last_received: Instant,
    /// What ended the job early. It becomes the finding of the step that the job was in.
    early_end: Option<Finding>,
    /// Whether the workers have been signalled, or the run interrupted. An exit is then no fault.
    expects_exits: bool,
}

struct Rank {
    host: String,
    decoder: Decoder,
    stderr: Tail,
    findings: VecDeque<Finding>,
}

impl Job {
    /// A job whose workers run `program`. `hosts` has the name of every node of the run.
    pub fn new(
        id: u32,
        task: Task,
        hosts: &[String],
        method: JobSettings,
        program: &Path,
        now: Instant,
    ) -> Self {
        let first_hosts = task.nodes.iter().take(2).map(|&node| hosts[node].clone()).collect();
        let assignment = Assignment { first_hosts, method, steps: task.steps.clone() };
        let assignment = serde_json::to_string(&assignment).expect("it has no map");
        let launch = Launch {
            program: program.into(),
            arguments: vec![WORKER_FLAG.into(), assignment.into()],
            directory: ".".into(),
            ..Launch::default()
        };
        // Hosts go by index, since the coordinator would merge two names for this machine.
        let slots = task.nodes.iter().map(|node| Slots { host: node.to_string(), count: 1 });
        let plan = Plan { hosts: slots.collect(), binding: Binding::None, ..Plan::default() };
        let key = JobKey::random().expect("the kernel gives random bytes");
        let mut coordinator = Coordinator::new(plan, key, &Settings::default());
        coordinator.number_worlds_from(id);
        let program = Program { launch, count: task.nodes.len() as u32, hosts: Vec::new() };
        coordinator.launch(vec![program], |_| Input::Nothing).expect("the job is small enough");
        let rank = |&node: &usize| Rank {
            host: hosts[node].clone(),
            decoder: Decoder::new(Greeting::SameVersion),
            stderr: Tail::default(),
            findings: VecDeque::new(),
        };
        Self {
            ranks: task.nodes.iter().map(rank).collect(),
            task,
            usages: Vec::new(),
            id,
            coordinator,
            findings: Vec::new(),
            step_began: now,
            last_received: now,
            early_end: None,
            expects_exits: false,
        }
    }

    /// The next order to send, and its node.
    pub fn next_order(&mut self, now: Instant) -> Option<(usize, Order)> {
        loop {
            match self.coordinator.next_action()? {
                // The agents are already running. Each counts as a node of its own.
                Action::Connect(host, kernel) => {
                    let machine = Machine { kernel, ..Machine::default() };
                    self.coordinator.report(host, Report::Ready(machine), now);
                }
                Action::Order(host, order) => {
                    self.expects_exits |= matches!(order, Order::Signal(..));
                    return Some((self.task.nodes[host], order));
                }
                // The findings report failures.
                Action::Print(_) => {}
                // Its agents cache nothing, and it is not fault tolerant.
                Action::Broadcast(_) => {}
            }
        }
    }

    /// The coordinator's id for `node`, which is the first rank on it.
    fn host_id(&self, node: usize) -> Option<usize> {
        self.task.nodes.iter().position(|&other| other == node)
    }

    /// Handles a report from `node` about one of this job's processes.
    pub fn report(&mut self, node: usize, report: Report, now: Instant) {
        let rank = report.process().map(|id| id.rank as usize);
        let rank = rank.filter(|&rank| self.task.nodes.get(rank) == Some(&node));
        let Some((rank, host)) = rank.zip(self.host_id(node)) else { return };
        match &report {
            Report::Output(_, Stream::Out, bytes) => {
                if let Err(error) = self.receive(rank, bytes, now) {
                    self.rank_ended(rank, Some(&format!("{error:#}")), now);
                }
            }
            Report::Output(_, Stream::Err, bytes) => self.ranks[rank].stderr.push(bytes),
            Report::Request(_, line) => {
                let line = Line(line.clone());
                // That of `MPI_Abort`.
                self.ranks[rank].stderr.push(&line.bytes("reason").unwrap_or_default());
                if line.command() != "twill_waiting" {
                    self.last_received = now;
                }
            }
            Report::NotStarted { reason, .. } => self.rank_ended(rank, Some(reason), now),
            Report::Exited(_, exit) => {
                let is_fault = *exit != Exit::Status(0) && !self.expects_exits;
                let why =
                    is_fault.then(|| format!("its process {exit}{}", self.ranks[rank].stderr));
                self.rank_ended(rank, why.as_deref(), now);
            }
            _ => {}
        }
        self.coordinator.report(host, report, now);
    }

    fn receive(&mut self, rank: usize, bytes: &[u8], now: Instant) -> anyhow::Result<()> {
        for json in self.ranks[rank].decoder.feed::<String>(bytes)? {
            self.last_received = now;
            match serde_json::from_str(&json).context("a message is damaged")? {
                Message::Heartbeat => {}
                Message::StepEnded(finding) => self.step_ended(rank, finding, now),
                Message::Used(usage) => self.usages.push((self.task.nodes[rank], usage)),
            }
        }
        Ok(())
    }

    fn step_ended(&mut self, rank: usize, mut finding: Finding, now: Instant) {
        let Rank { host, .. } = &self.ranks[rank];
        if finding.outcome == Outcome::Fail && self.ranks.len() > 1 {
            finding.detail = format!("on {host}: {}", finding.detail);
        }
        // A worker can blame only its own node.
        finding.blamed.iter_mut().for_each(|node| *node = self.task.nodes[rank]);
        if finding.fatal {
            return self.end_early(finding, now);
        }
        self.ranks[rank].findings.push_back(finding);
        if self.ranks.iter().all(|rank| !rank.findings.is_empty()) && !self.has_all_findings() {
            let mut parts = self.ranks.iter_mut().filter_map(|rank| rank.findings.pop_front());
            let mut whole = parts.next().unwrap_or_default();
            parts.for_each(|part| whole.merge(part));
            whole.seconds = (now - mem::replace(&mut self.step_began, now)).as_secs_f64();
            self.findings.push(whole);
        }
    }

    /// Handles the loss of `node`, for the reason `why` unless an interrupt may have caused it.
    pub fn node_lost(&mut self, node: usize, why: Option<&str>, now: Instant) {
        let Some(host) = self.host_id(node) else { return };
        for rank in host..self.ranks.len() {
            if self.task.nodes[rank] == node {
                self.rank_ended(rank, why, now);
            }
        }
        self.coordinator.host_lost(host, why.unwrap_or_default(), now);
    }

    /// Blames the node of a rank that has ended before its last step. Without a `why`, only if
    /// nothing else has ended the job.
    fn rank_ended(&mut self, rank: usize, why: Option<&str>, now: Instant) {
        let Rank { host, findings, .. } = &self.ranks[rank];
        let has_finished = self.findings.len() + findings.len() >= self.task.steps.len();
        let why = why.or(self.early_end.is_none().then_some("its process ended early"));
        if let Some(why) = why.filter(|_| !has_finished) {
            self.end_early(
                Finding::fatal(format!("{host}: {why}"), vec![self.task.nodes[rank]]),
                now,
            );
        }
    }

    /// Terminates the workers. The first cause is kept, unless only a later one blames a node.
    fn end_early(&mut self, mut cause: Finding, now: Instant) {
        cause.seconds = (now - self.step_began).as_secs_f64();
        let explains = |known: &Finding| known.blamed.is_empty() && !cause.blamed.is_empty();
        if self.early_end.as_ref().is_none_or(explains) {
            self.early_end = Some(cause);
        }
        self.coordinator.end(1, None, now);
    }

    /// Runs the coordinator's timers, and ends the job if it has sent nothing for `limit`.
    pub fn tick(&mut self, now: Instant, limit: Duration) {
        self.coordinator.tick(now);
        if self.has_ended_early() || self.is_over() || now < self.last_received + limit {
            return;
        }
        // Ranks in a barrier wait for the others, so those are at fault.
        let id = |rank: usize| ProcessId { world: self.id, rank: rank as u32 };
        let absent =
            (0..self.ranks.len()).filter(|&rank| !self.coordinator.is_in_barrier(id(rank)));
        let absent: Vec<_> = absent.collect();
        let is_known = absent.len() < self.ranks.len() || self.ranks.len() == 1;
        let blamed = absent.iter().map(|&rank| self.task.nodes[rank]).filter(|_| is_known);
        let who = match absent[..] {
            [only] => &self.ranks[only].host,
            _ => "it",
        };
        let detail = format!("{who} reported no progress in {limit:.0?}");
        self.end_early(Finding::fatal(detail, blamed.collect()), now);
    }

    /// Restarts the timeout, after this process was stopped.
    pub fn reset_timeout(&mut self, now: Instant) {
        self.last_received = now;
    }

    pub fn interrupt(&mut self, now: Instant) {
        self.expects_exits = true;
        self.end_early(Finding::skipped(INTERRUPTED), now);
    }

    pub fn has_ended_early(&self) -> bool {
        self.early_end.is_some()
    }

    fn has_all_findings(&self) -> bool {
        self.findings.len() == self.task.steps.len()
    }

    /// Whether no worker is left.
    pub fn is_over(&self) -> bool {
        self.coordinator.outcome().is_some()
    }

    /// The steps that need no more waiting for.
    pub fn steps_done(&self) -> usize {
        if self.is_over() { self.task.steps.len() } else { self.findings.len() }
    }

    /// One finding for each step.
    pub fn findings(mut self) -> Vec<Finding> {
        let rest = match &self.early_end {
            Some(cause) if !cause.fatal => cause.clone(),
            _ => Finding::skipped(CUT_SHORT),
        };
        // What one rank found wrong counts, even if another never ended that step.
        let parts = self.ranks.iter_mut().filter_map(|rank| rank.findings.pop_front());
        for part in parts.filter(|part| part.outcome == Outcome::Fail) {
            self.early_end.iter_mut().for_each(|cause| cause.merge(part.clone()));
        }
        self.findings.extend(self.early_end);
        self.findings.resize(self.task.steps.len(), rest);
        self.findings
    }
}

pub const INTERRUPTED: &str = "the run was interrupted";
pub const CUT_SHORT: &str = "an earlier check could not be finished";

#[cfg(test)]
mod tests {
    use twill_launcher::remote::frame;

    use super::*;
    use crate::Fabric;

    const LIMIT: Duration = Duration::from_secs(30);

    /// Has `rank`, which is on the node after its number, send the report that `make` returns.
    fn report(job: &mut Job, rank: u32, make: impl FnOnce(ProcessId) -> Report, now: Instant) {
        job.report(rank as usize + 1, make(ProcessId { world: 7, rank }), now);
    }

    fn end_step(job: &mut Job, rank: u32, finding: Finding, now: Instant) {
        let frame = frame::encode(&serde_json::to_string(&Message::StepEnded(finding)).unwrap());
        report(job, rank, |id| Report::Output(id, Stream::Out, frame), now);
    }

    fn exit(job: &mut Job, rank: u32, exit: Exit, now: Instant) {
        report(job, rank, |id| Report::Exited(id, exit), now);
        report(job, rank, Report::Closed, now);
    }

    /// Three steps on nodes 1 and 2, of which the first has passed.
    fn job() -> (Job, Instant) {
        let task = Task { nodes: vec![1, 2], steps: vec![Step::VerbsLatency; 3] };
        let method = JobSettings { fabric: Fabric::Verbs, time: LIMIT, timeout: LIMIT };
        let (hosts, now) = (["a", "b", "c"].map(String::from), Instant::now());
        let mut job = Job::new(7, task, &hosts, method, "worker".as_ref(), now);
        assert!(std::iter::from_fn(|| job.next_order(now)).map(|it| it.0).eq([1, 2]));
        for (rank, value) in [(1, 3.0), (0, 4.0)] {
            report(&mut job, rank, |id| Report::Output(id, Stream::Out, frame::greeting()), now);
            end_step(&mut job, rank, Finding::measured(Some(value)), now);
        }
        (job, now)
    }

    #[test]
    fn a_rank_that_the_other_waits_for_is_blamed_and_earlier_results_stay() {
        let (mut job, now) = job();
        report(&mut job, 0, |id| Report::Request(id, "cmd=barrier_in".into()), now);
        job.tick(now + LIMIT / 2, LIMIT);
        assert!(!job.has_ended_early());
        job.tick(now + LIMIT, LIMIT);
        let [first, second, third] = &job.findings()[..] else { panic!() };
        assert_eq!((first.outcome, first.value), (Outcome::Pass, Some(7.0)));
        assert_eq!(
            (&second.detail[..], &second.blamed[..]),
            ("c reported no progress in 30s", &[2][..])
        );
        assert_eq!(*third, Finding::skipped(CUT_SHORT));
    }

    #[test]
    fn a_crash_replaces_the_error_that_it_caused_in_the_peer_and_a_terminated_rank_is_not_blamed() {
        let (mut job, now) = job();
        end_step(&mut job, 1, Finding::fatal("connection lost", vec![]), now);
        report(&mut job, 0, |id| Report::Output(id, Stream::Err, b"bad\nstate\n".into()), now);
        exit(&mut job, 0, Exit::Signal(libc::SIGKILL), now);
        job.tick(now + LIMIT, LIMIT);
        assert!(matches!(job.next_order(now), Some((2, Order::Signal(_, libc::SIGTERM)))));
        exit(&mut job, 1, Exit::Signal(libc::SIGTERM), now);
        assert!(job.is_over());
        let detail = "b: its process was killed by signal 9 (SIGKILL): bad state";
        assert_eq!(job.findings()[1], Finding::fatal(detail, vec![1]));
    }

    #[test]
    fn terminating_a_job_that_timed_out_blames_no_node() {
        let (mut job, now) = job();
        (1..=2).for_each(|times| job.tick(now + LIMIT * times, LIMIT));
        while job.next_order(now).is_some() {}
        (0..2).for_each(|rank| exit(&mut job, rank, Exit::Signal(libc::SIGTERM), now));
        let Finding { fatal, blamed, .. } = &job.findings()[1];
        assert!(*fatal && blamed.is_empty());
    }

    #[test]
    fn an_interruption_skips_the_rest_but_keeps_a_mismatch() {
        let (mut job, now) = job();
        end_step(&mut job, 0, Finding::failed("wrong byte"), now);
        job.interrupt(now);
        let findings = job.findings();
        assert_eq!(
            findings[1..],
            [Finding::failed("on b: wrong byte"), Finding::skipped(INTERRUPTED)]
        );
    }
}
