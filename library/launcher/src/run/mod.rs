//! The event loop of `twill run`, which connects the coordinator, its hosts and the user.

mod console;
mod hosts;
mod input;
mod output;
mod pattern;
mod watchdog;

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use console::Console;
use hosts::{Hosts, News};
use input::InputRelay;
pub use output::OutputOptions;
use output::Outputs;
pub use pattern::Pattern;
use rustix::process::{Signal, getpid, kill_process};
use twill_transport::{JobKey, settings::Settings};
use watchdog::Watchdog;

use crate::{
    Action, Coordinator, HostId, Input, Order, Plan, Poller, ProcessId, Program, Ready, Report,
    Signals,
    remote::{Access, heartbeat::TIME_SLICE},
    signals::restore_sigchld,
};

/// How long an interrupted job's last output waits for its reader.
const LAST_OUTPUT: Duration = Duration::from_secs(1);
/// How long the order to stop may take to leave, before the launcher stops all the same.
const STOP_TIME: Duration = Duration::from_secs(5);

/// A job to [`run`].
pub struct Job {
    /// Its hosts and policies.
    pub plan: Plan,
    /// The programs of its first world, in rank order. There is at least one.
    pub programs: Vec<Program>,
    /// How other hosts are reached.
    pub access: Access,
    /// What becomes of its output.
    pub output: OutputOptions,
    /// The settings that hold for the whole job.
    pub settings: Settings,
    /// Its time limit.
    pub timeout: Option<Duration>,
}

/// What happens to a job when the reader of its output has closed the pipe.
#[derive(Clone, Copy, PartialEq)]
pub enum OnBrokenPipe {
    /// It ends as if by `SIGPIPE`.
    EndJob,
    /// It continues, and its output is dropped.
    Continue,
}

struct Launcher {
    coordinator: Coordinator,
    hosts: Hosts,
    console: Console,
    outputs: Outputs,
    /// The processes of each host that may have unfinished lines.
    writers: BTreeMap<HostId, BTreeSet<ProcessId>>,
    /// Whether [`Self::act`] has run out of time.
    is_behind: bool,
    input: InputRelay,
    watchdog: Watchdog,
    signals: Signals,
    on_broken_pipe: OnBrokenPipe,
    /// Set from Ctrl-Z until the launcher has stopped itself.
    stop_by: Option<Instant>,
    interrupted: bool,
}

/// Runs a job to its end, and returns its exit status. It takes over the process's signals and
/// standard streams.
pub fn run(job: Job, on_broken_pipe: OnBrokenPipe) -> Result<u8> {
    restore_sigchld();
    let key = JobKey::random().context("cannot draw a random job key")?;
    let watchdog = Watchdog::new(&job, twill_diagnosis::JobId::of(key));
    let one_rank = matches!(&job.programs[..], [only] if only.count == 1);
    let hosts = Hosts::new(&job, io::stdout().is_terminal());
    let can_inherit = job.plan.readers.is_single() && !io::stdin().is_terminal();
    let mut coordinator = Coordinator::new(job.plan, key, &job.settings);
    let input = move |host: &str| match can_inherit && job.access.is_local(host) {
        true => Input::Inherited,
        false => Input::Relayed,
    };
    coordinator.launch(job.programs, input).map_err(|reason| anyhow!(reason))?;
    let mut launcher = Launcher {
        coordinator,
        hosts,
        console: Console::new(one_rank),
        outputs: Outputs::new(job.output),
        writers: BTreeMap::new(),
        is_behind: false,
        input: InputRelay::default(),
        watchdog,
        signals: Signals::install().context("cannot install signal handlers")?,
        on_broken_pipe,
        stop_by: None,
        interrupted: false,
    };
    let status = launcher.serve().context("cannot wait for the ranks");
    launcher.hosts.close();
    status
}

impl Launcher {
    fn serve(&mut self) -> io::Result<u8> {
        let mut give_up = None;
        loop {
            self.act();
            self.write();
            let (is_flushed, now) = (self.hosts.flush(self.is_behind), Instant::now());
            if self.stop_by.take_if(|due| is_flushed || *due <= now).is_some() {
                // A process may always signal itself.
                let _ = kill_process(getpid(), Signal::STOP);
                self.hosts.set_stopped(false, Instant::now());
                continue;
            }
            if let Some(status) = self.coordinator.outcome().filter(|_| !self.is_behind) {
                while let Some((_, writers)) = self.writers.pop_first() {
                    writers.into_iter().for_each(|id| self.release(id));
                }
                give_up = give_up.or(self.interrupted.then_some(now + LAST_OUTPUT));
                if self.console.is_empty() || give_up.is_some_and(|time| time <= now) {
                    return Ok(status);
                }
            }
            let mut poller = Poller::default();
            poller.wake_at(give_up);
            self.watch(&mut poller);
            let ready = poller.wait()?;
            self.advance(&ready, Instant::now());
        }
    }

    fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        self.signals.watch(poller);
        poller.wake_at(self.coordinator.deadline());
        poller.wake_at(self.stop_by);
        poller.wake_at(self.is_behind.then(Instant::now));
        self.console.watch(poller);
        self.input.watch(poller);
        self.watchdog.watch(poller);
        self.hosts.watch(poller);
    }

    fn advance(&mut self, ready: &Ready, now: Instant) {
        self.hosts.advance(ready, now);
        self.act();
        // A rank that is yet to start would miss the input.
        if !self.is_behind
            && let Some((hosts, bytes)) = self.input.advance(ready)
        {
            hosts.into_iter().for_each(|id| self.hosts.order(id, Order::Input(bytes.clone())));
        }
        for signal in self.signals.pending() {
            self.forward(signal, now);
        }
        let hosts = self.hosts.running();
        if let Some(order) = self.watchdog.advance(ready, &mut self.coordinator, hosts, now) {
            self.hosts.broadcast(order);
        }
        self.coordinator.tick(now);
    }

    /// Passes messages between the coordinator and the hosts, until neither has any or the time
    /// slice is over. Files and processes are slow to make, and agents need their leases meanwhile.
    fn act(&mut self) {
        let end = Instant::now() + TIME_SLICE;
        loop {
            let now = Instant::now();
            self.is_behind = end <= now;
            if self.is_behind {
                return;
            }
            if let Some(action) = self.coordinator.next_action() {
                self.perform(action);
                continue;
            }
            match self.hosts.next(&self.coordinator, now) {
                Some(News::Report(host, report)) => self.handle(host, report, now),
                Some(News::Lost(host, reason)) => {
                    let writers = self.writers.remove(&host);
                    writers.into_iter().flatten().for_each(|id| self.release(id));
                    self.input.remove(host);
                    self.watchdog.forget(host);
                    self.coordinator.host_lost(host, &reason, now);
                }
                Some(News::Note(message)) => self.console.print(&message),
                None => return,
            }
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Connect(host, name) => self.hosts.connect(host, &name),
            Action::Order(host, order) => {
                if let Order::Start { id, position, input, .. } = order {
                    if input == Input::Relayed {
                        self.input.wanted_by(host);
                    }
                    let host = (host, self.coordinator.host_name(host));
                    let started = self.outputs.start(id, position.size, host);
                    self.check_output(started);
                }
                self.hosts.order(host, order);
            }
            Action::Broadcast(order) => self.hosts.broadcast(order),
            Action::Print(message) => self.console.print(&message),
        }
    }

    fn handle(&mut self, host: HostId, report: Report, now: Instant) {
        match report {
            Report::Output(id, stream, bytes) => {
                self.writers.entry(host).or_default().insert(id);
                let host = (host, self.coordinator.host_name(host));
                let printed = self.outputs.write(id, host, stream, bytes);
                if let Some(Some((stream, bytes))) = self.check_output(printed) {
                    self.console.output(id, stream, &bytes);
                }
                return;
            }
            Report::Snapshot(round, answer) => return self.watchdog.receive(host, round, &answer),
            Report::InputTaken => return self.input.wanted_by(host),
            Report::InputClosed => return self.input.remove(host),
            Report::Exited(id, _) | Report::Closed(id) => {
                self.writers.entry(host).or_default().remove(&id);
                self.release(id);
            }
            _ => {}
        }
        self.coordinator.report(host, report, now);
    }

    /// Writes a process's unfinished lines.
    fn release(&mut self, id: ProcessId) {
        self.console.release(id);
        let released = self.outputs.release(id);
        self.check_output(released);
    }

    /// Ends the job if a file has not taken its output.
    fn check_output<T>(&mut self, result: Result<T>) -> Option<T> {
        result
            .map_err(|error| self.coordinator.end(1, Some(format!("{error:#}")), Instant::now()))
            .ok()
    }

    fn forward(&mut self, signal: i32, now: Instant) {
        match signal {
            libc::SIGUSR1 | libc::SIGUSR2 | libc::SIGCONT => self.coordinator.signal(signal),
            libc::SIGTSTP => {
                self.coordinator.signal(libc::SIGSTOP);
                self.hosts.set_stopped(true, now);
                self.stop_by = Some(now + STOP_TIME);
            }
            _ => {
                self.interrupted = true;
                self.coordinator.interrupt(signal, now);
            }
        }
    }

    /// Writes the job's output, and throttles the ranks while the reader or the launcher lags.
    fn write(&mut self) {
        let now = Instant::now();
        if let Err(error) = self.console.advance(now) {
            match error.kind() {
                io::ErrorKind::BrokenPipe if self.on_broken_pipe == OnBrokenPipe::Continue => {}
                // As in any pipeline, a closed reader ends the writer without a message.
                io::ErrorKind::BrokenPipe => {
                    self.coordinator.end(128 + libc::SIGPIPE as u8, None, now)
                }
                _ => self.coordinator.end(
                    1,
                    Some(format!("cannot write the job's output: {error}")),
                    now,
                ),
            }
            self.act();
        }
        self.hosts.throttle(self.console.is_full() || self.is_behind);
    }
}
