//! The event loop that runs batches of jobs on the launcher's agents. Every wait has a deadline.

use std::{
    collections::BTreeMap,
    mem,
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::process::{Signal, getpid, kill_process};
use twill_benches::{Busy, Load};
use twill_launcher::{
    Poller, Signals,
    remote::{AgentPool, Event, own_executable},
};

use crate::{
    job::{Job, Task},
    message::{Counters, Finding, JobSettings, Step},
};

/// How often the jobs' deadlines are checked.
const TICK: Duration = Duration::from_millis(100);
/// How long the nodes have to respond after Ctrl-C.
const INTERRUPT_GRACE: Duration = Duration::from_secs(2);

/// How far a run has come.
#[derive(Clone, Default)]
pub struct Progress {
    /// The name of the current phase.
    pub phase: String,
    /// The steps of that phase which have ended or were skipped.
    pub done: usize,
    /// All its steps.
    pub total: usize,
}

pub struct Runner {
    pub hosts: Vec<String>,
    /// The other work on each node, during all its timed jobs.
    loads: Vec<Load>,
    agents: AgentPool,
    program: PathBuf,
    /// The current batch, by id.
    jobs: BTreeMap<u32, Job>,
    next_job: u32,
    /// The nodes that were lost after an interrupt, perhaps to the same signal.
    lost_after_interrupt: Vec<usize>,
    signals: Signals,
    /// After Ctrl-C, when to stop waiting.
    give_up: Option<Instant>,
    progress: Progress,
    show: Box<dyn Fn(&Progress)>,
}

impl Runner {
    /// Runs each host's command. It takes over the process's signals.
    pub fn start(
        hosts: Vec<(String, Command)>,
        timeout: Duration,
        show: Box<dyn Fn(&Progress)>,
    ) -> Result<Self> {
        let (hosts, commands): (Vec<_>, _) = hosts.into_iter().unzip();
        Ok(Self {
            loads: vec![Load::default(); hosts.len()],
            hosts,
            program: own_executable()?,
            signals: Signals::install().context("cannot install signal handlers")?,
            agents: AgentPool::start(commands, timeout),
            jobs: BTreeMap::new(),
            next_job: 0,
            lost_after_interrupt: Vec::new(),
            give_up: None,
            progress: Progress::default(),
            show,
        })
    }

    pub fn begin_phase(&mut self, phase: String, steps: usize) {
        self.progress = Progress { phase, done: 0, total: steps };
    }

    /// Counts steps that will not be run.
    pub fn skip_steps(&mut self, steps: usize) {
        self.progress.done += steps;
    }

    pub fn has_answered(&self, node: usize) -> bool {
        self.agents.has_started(node)
    }

    pub fn is_interrupted(&self) -> bool {
        self.give_up.is_some()
    }

    /// Why a node is lost, if it is.
    pub fn loss(&self, node: usize) -> Option<&str> {
        self.agents.failure(node).filter(|_| !self.lost_after_interrupt.contains(&node))
    }

    /// Waits until every node has answered a ping, or is lost.
    pub fn ping_all(&mut self) {
        self.agents.ping_all();
        self.wait(|runner, _| runner.agents.has_all_pongs());
    }

    /// Runs tasks at the same time, and returns a finding for each step of each.
    pub fn run(&mut self, tasks: Vec<Task>, method: JobSettings) -> Vec<Vec<Finding>> {
        if tasks.is_empty() {
            return Vec::new();
        }
        self.launch(tasks, method);
        let before = self.progress.done;
        self.wait(|runner, now| {
            runner.progress.done =
                before + runner.jobs.values().map(Job::steps_done).sum::<usize>();
            runner.advance_jobs(now, method)
        });
        // A peer often notices a lost node before its timeout does, and the node is to be blamed.
        self.ping_all();
        self.add_loads();
        mem::take(&mut self.jobs).into_values().map(Job::findings).collect()
    }

    /// Adds the other work during the current batch. Hosts may be names of one node, so the ranks of
    /// all its jobs count.
    fn add_loads(&mut self) {
        let usages = || self.jobs.values().flat_map(|job| &job.usages);
        let loads = Load::by_node(usages().map(|(_, usage)| usage));
        let nodes: BTreeMap<_, _> = usages().map(|(node, it)| (*node, &*it.boot_id)).collect();
        nodes.into_iter().for_each(|(node, boot_id)| self.loads[node].add(loads[boot_id]));
    }

    /// The nodes that were busy with other work while they were timed.
    pub fn busy_nodes(&self) -> Vec<Busy> {
        self.loads.iter().zip(&self.hosts).filter_map(|(load, host)| load.busy(host)).collect()
    }

    /// Each node's port counters, if it has answered. An interrupt does not cancel this, but the
    /// result is `None` if the grace period runs out.
    pub fn read_counters(&mut self, method: JobSettings) -> Option<Vec<Option<Counters>>> {
        let nodes = (0..self.hosts.len()).filter(|&node| self.agents.failure(node).is_none());
        let task = |node| Task { nodes: vec![node], steps: vec![Step::ReadCounters] };
        self.launch(nodes.map(task).collect(), method);
        let is_complete = self.wait(|runner, now| runner.advance_jobs(now, method));
        let mut counters = vec![None; self.hosts.len()];
        for job in mem::take(&mut self.jobs).into_values() {
            let (node, finding) = (job.task.nodes[0], job.findings().remove(0));
            if finding.fatal && !self.is_interrupted() {
                // Otherwise a driver that hangs would cost every round the whole timeout.
                self.agents
                    .disconnect(node, format!("reading counters failed: {}", finding.detail));
            }
            counters[node] = finding.counters;
        }
        is_complete.then_some(counters)
    }

    fn launch(&mut self, tasks: Vec<Task>, method: JobSettings) {
        for task in tasks {
            let (id, now) = (self.next_job, Instant::now());
            self.jobs.insert(id, Job::new(id, task, &self.hosts, method, &self.program, now));
            self.next_job += 1;
        }
    }

    /// Applies the jobs' deadlines and sends their orders. Returns whether all are over.
    fn advance_jobs(&mut self, now: Instant, method: JobSettings) -> bool {
        for job in self.jobs.values_mut() {
            job.tick(now, method.timeout + 2 * method.time);
            while let Some((node, order)) = job.next_order(now) {
                self.agents.send(node, &order);
            }
        }
        self.jobs.values().all(Job::is_over)
    }

    /// Handles events until `is_done`. Returns false if an interrupt's grace period ran out first.
    fn wait(&mut self, mut is_done: impl FnMut(&mut Self, Instant) -> bool) -> bool {
        while !is_done(self, Instant::now()) {
            if self.give_up.is_some_and(|time| time <= Instant::now()) {
                return false;
            }
            (self.show)(&self.progress);
            let mut poller = Poller::default();
            self.signals.watch(&mut poller);
            self.agents.watch(&mut poller);
            poller.wake_at(Some(Instant::now() + TICK));
            let ready = poller.wait().expect("poll fails only for lack of memory");
            self.handle_signals();
            let now = Instant::now();
            self.agents.advance(&ready, now).into_iter().for_each(|event| self.handle(event, now));
        }
        true
    }

    fn handle_signals(&mut self) {
        for signal in self.signals.pending() {
            if signal == libc::SIGTSTP {
                _ = kill_process(getpid(), Signal::STOP);
            }
            let now = Instant::now();
            match signal {
                libc::SIGTSTP | libc::SIGCONT => {
                    self.agents.reset_timeouts(now);
                    self.jobs.values_mut().for_each(|job| job.reset_timeout(now));
                }
                libc::SIGUSR1 | libc::SIGUSR2 => {}
                _ => {
                    self.give_up = Some(self.give_up.map_or(now + INTERRUPT_GRACE, |_| now));
                    let is_check = |job: &&mut Job| job.task.steps != [Step::ReadCounters];
                    self.jobs.values_mut().filter(is_check).for_each(|job| job.interrupt(now));
                }
            }
        }
    }

    fn handle(&mut self, event: Event, now: Instant) {
        let is_interrupted = self.is_interrupted();
        match event {
            Event::Report(node, report) => {
                let Some(job) = report.process().and_then(|id| self.jobs.get_mut(&id.world)) else {
                    return;
                };
                job.report(node, report, now);
            }
            Event::Lost(node) => {
                self.lost_after_interrupt.extend(is_interrupted.then_some(node));
                let why = self.agents.failure(node).filter(|_| !is_interrupted);
                self.jobs.values_mut().for_each(|job| job.node_lost(node, why, now));
            }
        }
    }
}
