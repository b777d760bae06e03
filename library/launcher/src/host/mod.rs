//! The processes of one job on one machine.

mod input;
mod leftovers;
mod process;
mod rank_query;
mod redirect;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    time::{Duration, Instant},
};

use input::Inputs;
use leftovers::{Groups, Leftovers};
use process::{Defaults, Process};
use rank_query::RankQuery;
use twill_bootstrap::pmi::{
    listener::{Listener, Tokens},
    wire::Lines,
};

use crate::{
    Exit, Inherits, Input, Launch, Order, Output, Poller, Position, ProcessId, Ready, Report,
    Stream,
    pipe::{WriteQueue, read_some},
    remote::raise_descriptor_limit,
};

/// How often processes are polled for exit where there is no pidfd.
const REAP_INTERVAL: Duration = Duration::from_millis(10);
/// Enough reads to empty the largest pipe, but bounded in case a child keeps writing.
const LAST_READS: usize = 32;

/// Executes [`Order`]s, and produces [`Report`]s. Dropping it kills its processes.
pub struct Host {
    defaults: Defaults,
    ranks: BTreeMap<ProcessId, LocalRank>,
    /// Without one, ranks can still join through the descriptor that they inherit.
    listener: Option<Listener>,
    inputs: Inputs,
    throttled: bool,
    queries: Vec<RankQuery>,
    reports: Vec<Report>,
}

struct LocalRank {
    /// `None` for the process that the host itself runs in.
    process: Option<Process>,
    tokens: Option<Tokens>,
    /// The inherited connection, and those that its programs have made.
    pmi: Vec<Connection>,
    outputs: Vec<(Stream, OwnedFd)>,
    /// Whether it has been sent a terminating signal.
    is_terminating: bool,
    /// Whether it gets failure notices.
    is_subscribed: bool,
    /// Present once it has ended.
    leftovers: Option<Leftovers>,
}

struct Connection {
    socket: WriteQueue,
    lines: Lines,
    /// Whether the latest program of its rank uses this connection, which then gets the replies.
    is_current: bool,
}

impl Connection {
    fn new(socket: UnixStream, is_current: bool) -> io::Result<Self> {
        Ok(Self { socket: WriteQueue::new(socket)?, lines: Lines::default(), is_current })
    }
}

impl Host {
    /// A host with no processes yet.
    pub fn new(output: Output) -> Self {
        Self {
            defaults: Defaults { environment: Vec::new(), output, open_files: None },
            ranks: BTreeMap::new(),
            listener: Listener::bind().ok(),
            inputs: Inputs::default(),
            throttled: false,
            queries: Vec::new(),
            reports: Vec::new(),
        }
    }

    /// A host that has its process to itself, and so may raise its limit on open files.
    pub fn dedicated(output: Output) -> Self {
        let mut host = Self::new(output);
        host.defaults.open_files = raise_descriptor_limit();
        host
    }

    /// Serves the process that the host runs in, until `pmi` closes.
    pub(crate) fn add_own_process(&mut self, id: ProcessId, pmi: UnixStream) -> io::Result<()> {
        self.ranks.insert(id, LocalRank::new(None, None, pmi, Vec::new())?);
        Ok(())
    }

    /// Executes one order.
    pub fn execute(&mut self, order: Order) {
        match order {
            Order::Prepare(environment, output) => {
                self.defaults.environment = environment;
                self.defaults.output = output;
            }
            Order::Start { id, mut launch, position, inherits, cpus, input } => {
                launch.environment.extend(rank_variables(id.rank, position));
                if let Err((status, reason)) = self.start(id, &launch, &cpus, input, &inherits) {
                    self.reports.push(Report::NotStarted { id, status, reason });
                }
            }
            Order::Reply(id, line) => {
                self.ranks.get_mut(&id).into_iter().for_each(|it| it.send(&line));
            }
            Order::Subscribe(id) => {
                self.ranks.get_mut(&id).into_iter().for_each(|it| it.is_subscribed = true);
            }
            Order::Unsubscribe(world) => {
                let ranks = self.ranks.iter_mut().filter(|(id, _)| id.world == world);
                ranks.for_each(|(_, rank)| rank.is_subscribed = false);
            }
            Order::Notice(line) => {
                self.ranks.values_mut().filter(|it| it.is_subscribed).for_each(|it| it.send(&line));
            }
            Order::Signal(id, signal) => {
                self.ranks.get_mut(&id).into_iter().for_each(|it| it.signal(signal));
            }
            Order::QueryRanks(round, job, query) => match RankQuery::start(round, job, query) {
                Ok(query) => self.queries.push(query),
                Err(_) => self.reports.push(Report::Snapshot(round, Vec::new())),
            },
            Order::Input(bytes) => {
                self.inputs.write(&bytes);
                self.reports.extend(self.inputs.advance());
            }
            Order::Throttle(throttled) => self.throttled = throttled,
            Order::Ping => self.reports.push(Report::Pong),
            // The cache is the agent's.
            Order::Invalidate(_) => {}
        }
    }

    /// Has `poller` wake when [`Self::advance`] has something to do.
    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        poller.wake_at((!self.reports.is_empty()).then(Instant::now));
        self.listener.iter().for_each(|listener| poller.readable(listener));
        self.inputs.watch(poller);
        self.queries.iter().for_each(|query| query.watch(poller));
        for rank in self.ranks.values() {
            rank.watch(poller, self.throttled);
        }
    }

    /// Handles the events in `ready`, and returns the new reports.
    pub fn advance(&mut self, ready: &Ready) -> Vec<Report> {
        self.reports.extend(self.inputs.advance());
        self.accept(ready);
        let (reports, throttled) = (&mut self.reports, self.throttled);
        // Exits come first, so that errors which a crash causes in its peers do not count as the
        // first failure.
        self.ranks.iter_mut().for_each(|(&id, rank)| rank.check_end(id, ready, reports));
        let groups = Groups::default();
        self.ranks.retain(|&id, rank| rank.advance(id, ready, throttled, &groups, reports));
        let ended = self.queries.extract_if(.., |query| query.has_ended(ready));
        reports.extend(ended.map(RankQuery::finish));
        std::mem::take(reports)
    }

    fn start(
        &mut self,
        id: ProcessId,
        launch: &Launch,
        cpus: &[u32],
        input: Input,
        inherits: &Inherits,
    ) -> Result<(), (u8, String)> {
        let failed = |error: io::Error| (1, format!("cannot serve {:?}: {error}", launch.program));
        let tokens = Tokens::random().map_err(failed)?;
        let address = self.listener.as_ref().map(|listener| listener.address(&tokens));
        let (process, descriptors) =
            Process::start(launch, cpus, input, inherits, address, &self.defaults)?;
        if let Some(input) = descriptors.input {
            self.inputs.add(input).map_err(failed)?;
        }
        let rank =
            LocalRank::new(Some(process), Some(tokens), descriptors.pmi, descriptors.outputs)
                .map_err(failed)?;
        self.ranks.insert(id, rank);
        Ok(())
    }

    /// Takes new connections from the programs of running ranks. Any other is closed.
    fn accept(&mut self, ready: &Ready) {
        let Some(listener) = self.listener.as_ref().filter(|it| ready.contains(it)) else {
            return;
        };
        for request in listener.requests() {
            let mut ranks = self.ranks.values_mut().filter(|it| it.leftovers.is_none());
            let sender = ranks.find(|it| it.tokens.as_ref().is_some_and(|it| request.has(it)));
            if let Some(LocalRank { tokens: Some(tokens), pmi, .. }) = sender {
                pmi.extend(request.accept(tokens).and_then(|it| Connection::new(it, false)));
            }
        }
    }
}

/// The variables of PMI, and those of other launchers by which wrapper scripts choose a GPU or a
/// file. `OMPI_COMM_WORLD_SIZE` is not among them, since libraries take it for Open MPI.
fn rank_variables(rank: u32, position: Position) -> [(OsString, OsString); 8] {
    let Position { size, local_rank, local_size, is_spawned } = position;
    let variables = [
        ("PMI_RANK", rank),
        ("PMI_SIZE", size),
        ("PMI_SPAWNED", is_spawned.into()),
        ("MPI_LOCALRANKID", local_rank),
        ("MPI_LOCALNRANKS", local_size),
        ("OMPI_COMM_WORLD_RANK", rank),
        ("OMPI_COMM_WORLD_LOCAL_RANK", local_rank),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", local_size),
    ];
    variables.map(|(name, number)| (name.into(), number.to_string().into()))
}

impl LocalRank {
    fn new(
        process: Option<Process>,
        tokens: Option<Tokens>,
        pmi: UnixStream,
        outputs: Vec<(Stream, OwnedFd)>,
    ) -> io::Result<Self> {
        // A process that spawns by itself holds these beside its program's descriptors.
        twill_transport::descriptors::announce(&pmi);
        let pmi = vec![Connection::new(pmi, true)?];
        Ok(Self {
            process,
            tokens,
            pmi,
            outputs,
            is_terminating: false,
            is_subscribed: false,
            leftovers: None,
        })
    }

    fn send(&mut self, line: &str) {
        for connection in self.pmi.iter_mut().filter(|it| it.is_current) {
            connection.socket.push(format!("{line}\n").as_bytes());
        }
    }

    fn signal(&mut self, signal: i32) {
        let ends = matches!(
            signal,
            libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGQUIT | libc::SIGKILL
        );
        self.is_terminating |= ends;
        match (&mut self.leftovers, &mut self.process) {
            // Their remaining output may explain the failure.
            (Some(leftovers), _) if ends => leftovers.shorten_grace(Instant::now()),
            (Some(_), _) if matches!(signal, libc::SIGUSR1 | libc::SIGUSR2) => {}
            (_, Some(process)) => process.signal(signal),
            (_, None) => {}
        }
    }

    fn watch<'a>(&'a self, poller: &mut Poller<'a>, throttled: bool) {
        for Connection { socket, .. } in &self.pmi {
            poller.readable(socket);
            socket.watch(poller);
        }
        if !throttled {
            self.outputs.iter().for_each(|(_, output)| poller.readable(output));
        }
        poller.wake_at(self.leftovers.as_ref().map(Leftovers::next_check));
        match self.process.as_ref().filter(|_| self.leftovers.is_none()) {
            Some(Process { pidfd: Some(pidfd), .. }) => poller.readable(pidfd),
            Some(_) => poller.wake_at(Some(Instant::now() + REAP_INTERVAL)),
            None => {}
        }
    }

    fn check_end(&mut self, id: ProcessId, ready: &Ready, reports: &mut Vec<Report>) {
        let Some(process) = self.process.as_mut().filter(|_| self.leftovers.is_none()) else {
            return;
        };
        let due = process.pidfd.as_ref().is_none_or(|pidfd| ready.contains(pidfd));
        let Some(exit) = due.then(|| process.try_reap()).flatten() else { return };
        // Its remaining output and requests are reported before its exit.
        for _ in 0..LAST_READS {
            let before = reports.len();
            self.read_outputs(id, |_| true, reports);
            self.read_requests(id, |_| true, reports);
            if reports.len() == before {
                break;
            }
        }
        reports.push(Report::Exited(id, exit));
        self.pmi.clear();
        let now = Instant::now();
        let leftovers = self.leftovers.insert(Leftovers::new(now));
        if self.is_terminating || matches!(exit, Exit::Signal(_)) {
            leftovers.shorten_grace(now);
        }
    }

    /// Returns whether more reports about it may follow.
    fn advance(
        &mut self,
        id: ProcessId,
        ready: &Ready,
        throttled: bool,
        groups: &Groups,
        reports: &mut Vec<Report>,
    ) -> bool {
        self.read_outputs(id, |output| ready.contains(output), reports);
        self.read_requests(id, |socket| ready.contains(socket), reports);
        let over = match (&mut self.leftovers, &self.process) {
            (Some(leftovers), Some(process)) => {
                let (now, has_open_output) = (Instant::now(), !self.outputs.is_empty());
                if throttled && has_open_output {
                    leftovers.extend(now);
                }
                let warn = |text| reports.push(Report::Leftovers(id, text));
                leftovers.are_done(process, has_open_output, groups, now, warn)
            }
            (_, process) => process.is_none() && self.pmi.is_empty(),
        };
        if over {
            reports.extend(self.process.is_none().then_some(Report::Exited(id, Exit::Status(0))));
            reports.push(Report::Closed(id));
        }
        !over
    }

    fn read_outputs(
        &mut self,
        id: ProcessId,
        due: impl Fn(&OwnedFd) -> bool,
        reports: &mut Vec<Report>,
    ) {
        self.outputs.retain(|(stream, output)| {
            let Some(bytes) = (if due(output) { read_some(output) } else { return true }) else {
                return false;
            };
            reports.extend((!bytes.is_empty()).then_some(Report::Output(id, *stream, bytes)));
            true
        });
    }

    fn read_requests(
        &mut self,
        id: ProcessId,
        due: impl Fn(&WriteQueue) -> bool,
        reports: &mut Vec<Report>,
    ) {
        let mut at = 0;
        while let Some(Connection { socket, lines, .. }) = self.pmi.get_mut(at) {
            let read = match due(socket) {
                true => {
                    socket.flush();
                    read_some(&*socket).and_then(|bytes| lines.feed(&bytes).ok())
                }
                false => Some(Vec::new()),
            };
            let Some(lines) = read else {
                self.pmi.remove(at);
                continue;
            };
            if lines.iter().any(|line| line.command() == "init") {
                (0..).zip(&mut self.pmi).for_each(|(other, it)| it.is_current = other == at);
            }
            reports.extend(lines.into_iter().map(|line| Report::Request(id, line.0)));
            at += 1;
        }
    }
}
