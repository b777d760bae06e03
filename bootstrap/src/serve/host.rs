//! The processes of one job on one machine.

use std::{
    collections::BTreeMap,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    time::{Duration, Instant},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{
    Exit, Input, Launch, Order, Outbox, Output, Poller, ProcessId, Report, Stream,
    canvasser::Canvasser,
    process::{Process, Surroundings},
    read_some,
};
use crate::pmi::wire::Lines;

/// How long the children of a process that has ended may go on writing, as `tee` would.
const LINGER: Duration = Duration::from_secs(1);
/// How often processes are checked where the kernel cannot announce their end.
const REAP_INTERVAL: Duration = Duration::from_millis(10);
/// Enough reads to empty the largest pipe, and few enough to leave an endless writer.
const LAST_READS: usize = 32;

/// Carries out [`Order`]s, and makes [`Report`]s. Dropping it kills its processes.
pub struct Host {
    surroundings: Surroundings,
    residents: BTreeMap<ProcessId, Resident>,
    input: Option<Outbox>,
    /// What to do once `input` is written.
    after_input: Option<AfterInput>,
    throttled: bool,
    canvassers: Vec<Canvasser>,
    reports: Vec<Report>,
}

enum AfterInput {
    AskForMore,
    Close,
}

struct Resident {
    /// `None` for the process that the host itself runs in.
    process: Option<Process>,
    pmi: Option<(Outbox, Lines)>,
    outputs: Vec<(Stream, OwnedFd)>,
    /// Once it has ended: when its children's time is up.
    lingers_until: Option<Instant>,
}

impl Host {
    /// A host with no processes yet.
    pub fn new(output: Output) -> Self {
        Self {
            surroundings: Surroundings { environment: Vec::new(), output, open_files: None },
            residents: BTreeMap::new(),
            input: None,
            after_input: None,
            throttled: false,
            canvassers: Vec::new(),
            reports: Vec::new(),
        }
    }

    /// A host that has its process to itself, and so may raise its limit on open files.
    pub fn dedicated(output: Output) -> Self {
        let mut host = Self::new(output);
        let limit = getrlimit(Resource::Nofile);
        let raised = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        host.surroundings.open_files = raised.ok().map(|()| limit);
        host
    }

    /// Serves the process that the host runs in, until `pmi` closes.
    pub(crate) fn adopt(&mut self, id: ProcessId, pmi: UnixStream) -> io::Result<()> {
        self.residents.insert(id, Resident::new(None, pmi, Vec::new())?);
        Ok(())
    }

    /// Carries out one order.
    pub fn obey(&mut self, order: Order) {
        match order {
            Order::Prepare(environment, output) => {
                self.surroundings.environment = environment;
                self.surroundings.output = output;
            }
            Order::Start { id, launch, cpus, input } => {
                if let Err((status, reason)) = self.start(id, &launch, &cpus, input) {
                    self.reports.push(Report::NotStarted { id, status, reason });
                }
            }
            Order::Reply(id, line) => {
                if let Some((socket, _)) =
                    self.residents.get_mut(&id).and_then(|it| it.pmi.as_mut())
                {
                    socket.push(format!("{line}\n").as_bytes());
                }
            }
            Order::Signal(id, signal) => {
                if let Some(process) =
                    self.residents.get_mut(&id).and_then(|it| it.process.as_mut())
                {
                    process.signal(signal);
                }
            }
            Order::Canvass(round, job, question) => match Canvasser::start(round, job, question) {
                Ok(canvasser) => self.canvassers.push(canvasser),
                Err(_) => self.reports.push(Report::Canvassed(round, Vec::new())),
            },
            Order::Input(bytes) => {
                let end = bytes.is_empty();
                self.input.iter_mut().for_each(|input| input.push(&bytes));
                self.after_input =
                    Some(if end { AfterInput::Close } else { AfterInput::AskForMore });
                self.advance_input();
            }
            Order::Throttle(throttled) => self.throttled = throttled,
            // That concerns the connection to a host, not its processes.
            Order::Lease(_) => {}
        }
    }

    /// Has `poller` wake when [`Self::advance`] has something to do.
    pub fn watch(&self, poller: &mut Poller) {
        poller.wake_at((!self.reports.is_empty()).then(Instant::now));
        self.input.iter().for_each(|input| input.watch(poller));
        self.canvassers.iter().for_each(|canvasser| canvasser.watch(poller));
        for resident in self.residents.values() {
            resident.watch(poller, self.throttled);
        }
    }

    /// What has happened, given what `poller` found.
    pub fn advance(&mut self, poller: &Poller) -> Vec<Report> {
        self.advance_input();
        let (reports, throttled) = (&mut self.reports, self.throttled);
        // Ends come first: what the survivors of a crash go on to say is not the first failure.
        self.residents
            .iter_mut()
            .for_each(|(&id, resident)| resident.check_end(id, poller, reports));
        self.residents.retain(|&id, resident| resident.advance(id, poller, throttled, reports));
        let ended = self.canvassers.extract_if(.., |canvasser| canvasser.has_ended(poller));
        reports.extend(ended.map(Canvasser::finish));
        std::mem::take(reports)
    }

    fn start(
        &mut self,
        id: ProcessId,
        launch: &Launch,
        cpus: &[u32],
        input: Input,
    ) -> Result<(), (u8, String)> {
        let failed = |error: io::Error| (1, format!("cannot serve {:?}: {error}", launch.program));
        let (process, wires) = Process::start(launch, cpus, input, &self.surroundings)?;
        if let Some(input) = wires.input {
            self.input = Some(Outbox::new(input).map_err(failed)?);
            self.reports.push(Report::InputTaken);
        }
        let resident = Resident::new(Some(process), wires.pmi, wires.outputs).map_err(failed)?;
        self.residents.insert(id, resident);
        Ok(())
    }

    fn advance_input(&mut self) {
        let Some(input) = &mut self.input else { return };
        input.flush();
        match self.after_input.take_if(|_| input.backlog() == 0) {
            Some(AfterInput::AskForMore) if !input.is_broken() => {
                self.reports.push(Report::InputTaken)
            }
            Some(_) => self.input = None,
            None => {}
        }
    }
}

impl Resident {
    fn new(
        process: Option<Process>,
        pmi: UnixStream,
        outputs: Vec<(Stream, OwnedFd)>,
    ) -> io::Result<Self> {
        let pmi = Some((Outbox::new(pmi)?, Lines::default()));
        Ok(Self { process, pmi, outputs, lingers_until: None })
    }

    fn watch(&self, poller: &mut Poller, throttled: bool) {
        if let Some((socket, _)) = &self.pmi {
            poller.readable(socket);
            socket.watch(poller);
        }
        if !throttled {
            self.outputs.iter().for_each(|(_, output)| poller.readable(output));
            poller.wake_at(self.lingers_until);
        }
        match self.process.as_ref().filter(|_| self.lingers_until.is_none()) {
            Some(Process { pidfd: Some(pidfd), .. }) => poller.readable(pidfd),
            Some(_) => poller.wake_at(Some(Instant::now() + REAP_INTERVAL)),
            None => {}
        }
    }

    fn check_end(&mut self, id: ProcessId, poller: &Poller, reports: &mut Vec<Report>) {
        let Some(process) = self.process.as_mut().filter(|_| self.lingers_until.is_none()) else {
            return;
        };
        let due = process.pidfd.as_ref().is_none_or(|pidfd| poller.is_ready(pidfd));
        let Some(exit) = due.then(|| process.try_reap()).flatten() else { return };
        // Its last words come before the news of its end.
        for _ in 0..LAST_READS {
            let said = reports.len();
            self.read_outputs(id, |_| true, reports);
            self.read_requests(id, reports);
            if reports.len() == said {
                break;
            }
        }
        reports.push(Report::Exited(id, exit));
        self.pmi = None;
        self.lingers_until = Some(Instant::now() + LINGER);
    }

    /// Returns whether there may be more to say of it.
    fn advance(
        &mut self,
        id: ProcessId,
        poller: &Poller,
        throttled: bool,
        reports: &mut Vec<Report>,
    ) -> bool {
        self.read_outputs(id, |output| poller.is_ready(output), reports);
        if let Some((socket, _)) = self.pmi.as_mut().filter(|(socket, _)| poller.is_ready(socket)) {
            socket.flush();
            self.read_requests(id, reports);
        }
        if throttled && let Some(deadline) = &mut self.lingers_until {
            *deadline = Instant::now() + LINGER;
        }
        let over = match self.lingers_until {
            Some(deadline) => self.outputs.is_empty() || deadline <= Instant::now(),
            None => self.process.is_none() && self.pmi.is_none(),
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

    fn read_requests(&mut self, id: ProcessId, reports: &mut Vec<Report>) {
        let Some((socket, lines)) = &mut self.pmi else { return };
        match read_some(&*socket).and_then(|bytes| lines.feed(&bytes).ok()) {
            Some(lines) => {
                reports.extend(lines.into_iter().map(|line| Report::Request(id, line.0)))
            }
            None => self.pmi = None,
        }
    }
}
