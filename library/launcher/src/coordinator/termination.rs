//! Terminating a job after a failure or a signal.

use std::time::{Duration, Instant};

use super::{
    Action, Coordinator,
    pmi::result_line,
    world::{Phase, State},
};
use crate::{Exit, HostId, Order, ProcessId};

/// From a failure to `SIGTERM`, so that other failing ranks can print their errors.
const TERM_DELAY: Duration = Duration::from_millis(200);
/// From that `SIGTERM` to `SIGKILL`.
const TERM_GRACE: Duration = Duration::from_secs(1);
/// From a signal that the user sent to `SIGKILL`. Programs save their state in it.
const INTERRUPT_GRACE: Duration = Duration::from_secs(10);
/// From `SIGKILL` to exiting without a process's status: its host is unreachable, or it is stuck in
/// the kernel.
const KILL_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Step {
    Terminate,
    Kill,
    GiveUp,
}

/// The job is being ended.
#[derive(Clone, Copy)]
pub struct Termination {
    /// What is due next, and when.
    next: Option<(Step, Instant)>,
    /// Whether the cause has been printed.
    is_reported: bool,
    /// Whether the first failure looks like the effect of another.
    provisional: bool,
}

impl Coordinator {
    /// When [`Self::tick`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        match self.termination {
            Some(termination) => Some(termination.next?.1),
            None => self.tolerance.as_ref()?.resolve_at,
        }
    }

    /// Runs the timers that are due.
    pub fn tick(&mut self, now: Instant) {
        let Some(termination) = &mut self.termination else { return self.kill_unreachable(now) };
        match termination.next.take_if(|&mut (_, due)| due <= now) {
            Some((Step::Terminate, _)) => {
                termination.next = Some((Step::Kill, now + TERM_GRACE));
                self.signal(libc::SIGTERM);
            }
            Some((Step::Kill, _)) => {
                termination.next = Some((Step::GiveUp, now + KILL_TIME));
                self.signal(libc::SIGKILL);
            }
            Some((Step::GiveUp, _)) => self.give_up(),
            None => {}
        }
    }

    /// Whether the job is being terminated, as opposed to finishing normally.
    pub fn is_terminating(&self) -> bool {
        self.termination.is_some()
    }

    /// Sends a signal to every process.
    pub fn signal(&mut self, signal: i32) {
        let numbers: Vec<u32> = self.worlds.keys().copied().collect();
        numbers.into_iter().for_each(|number| self.signal_world(number, signal));
    }

    /// Forwards a terminating signal. A second one kills the job.
    pub fn interrupt(&mut self, signal: i32, now: Instant) {
        if self.worlds.values().any(|world| world.phase == Phase::Waiting) {
            self.failure.get_or_insert(128 + signal as u8);
            self.worlds.retain(|_, world| world.phase != Phase::Waiting);
        }
        // Only leftover processes are waited for, and their output is about to be cut short.
        if !self.worlds.is_empty() && self.worlds.values().all(|it| it.living().next().is_none()) {
            self.failure.get_or_insert(128 + signal as u8);
        }
        match &mut self.termination {
            None => {
                let next = Some((Step::Kill, now + INTERRUPT_GRACE));
                self.termination =
                    Some(Termination { next, is_reported: false, provisional: false });
                self.signal(signal);
            }
            Some(Termination { next: Some((Step::GiveUp, due)), .. }) => *due = now,
            Some(termination) => termination.next = Some((Step::Kill, now)),
        }
    }

    /// Ends the job. The first failure decides its status, and only that one is reported.
    pub fn end(&mut self, status: u8, message: Option<String>, now: Instant) {
        self.failure.get_or_insert(status);
        let next = Some((Step::Terminate, now + TERM_DELAY));
        let termination = self.termination.get_or_insert(Termination {
            next,
            is_reported: false,
            provisional: false,
        });
        if !std::mem::replace(&mut termination.is_reported, true) {
            self.actions.extend(message.map(Action::Print));
        }
        self.worlds.retain(|_, world| world.phase != Phase::Waiting);
    }

    /// Handles a host that cannot be reached, or whose connection is lost.
    pub fn host_lost(&mut self, host: HostId, reason: &str, now: Instant) {
        self.cluster.set_lost(host);
        if self.tolerance.is_some() {
            self.cluster.exclude(host);
        }
        let (mut lost, mut unmapped) = (Vec::new(), Vec::new());
        for (&world, members) in &self.worlds {
            let Some(ranks) = members.hosts.get(&host) else { continue };
            unmapped.extend(ranks.is_empty().then_some(world));
            for &rank in ranks {
                let it = &members.ranks[rank as usize];
                lost.push((ProcessId { world, rank }, it.is_living(), it.state));
            }
        }
        for world in unmapped {
            self.fail(world, 1, format!("host {}: {reason}", self.cluster.name(host)), now);
        }
        for (id, living, state) in lost {
            if living && self.can_tolerate(id) {
                let cause = format!("{} was lost with its host: {reason}", self.describe(id));
                self.tolerate_failure(id, state, (1, cause), now);
            } else if living {
                self.fail(id.world, 1, format!("host {}: {reason}", self.cluster.name(host)), now);
            }
            self.close(id);
            self.try_reinit(id.world, now);
        }
    }

    pub(super) fn exited(&mut self, id: ProcessId, exit: Exit, now: Instant) {
        self.unpublish_names(id);
        let (who, can_tolerate) = (self.describe(id), self.can_tolerate(id));
        let Some(world) = self.worlds.get_mut(&id.world) else { return };
        let rank = &mut world.ranks[id.rank as usize];
        if !rank.is_living() {
            return;
        }
        let state = std::mem::replace(&mut rank.state, State::Exited);
        let is_tolerated =
            can_tolerate && (state != State::Finalized || matches!(exit, Exit::Signal(_)));
        if !is_tolerated {
            world.absent.get_or_insert(id.rank);
        }
        let (status, what) = match exit {
            Exit::Signal(signal) => ((signal as u8).wrapping_add(128), exit.to_string()),
            Exit::Status(0) if self.own_process == Some(id) => return,
            Exit::Status(0) if state == State::Initialized => {
                (1, "exited without calling MPI_Finalize".into())
            }
            Exit::Status(0) if world.parent.is_some() => {
                (1, "exited without calling MPI_Init".into())
            }
            Exit::Status(0) => return self.check_fence(id.world, now),
            // No rank depends on it any more, so the others may finish.
            Exit::Status(status) if state == State::Finalized && self.termination.is_none() => {
                if self.failure.is_none() {
                    self.failure = Some(status);
                    self.actions.push_back(Action::Print(format!("{who} {exit}")));
                }
                return self.check_fence(id.world, now);
            }
            Exit::Status(status) => (status, exit.to_string()),
        };
        match is_tolerated {
            true => self.tolerate_failure(id, state, (status, format!("{who} {what}")), now),
            false => self.process_failed(id, status, format!("{who} {what}"), now),
        }
    }

    /// Handles a failed process. Its peers may notice before its host does, so a failure that
    /// followed a lost connection is replaced as the cause by one that did not, until the launcher
    /// starts to signal processes itself.
    pub(super) fn process_failed(
        &mut self,
        id: ProcessId,
        status: u8,
        message: String,
        now: Instant,
    ) {
        let Some(world) = self.worlds.get(&id.world) else { return };
        let follows = world.ranks[id.rank as usize].lost_peer;
        let first = self.termination.is_none();
        if let Some(
            termination @ Termination {
                next: Some((Step::Terminate, _)), provisional: true, ..
            },
        ) = &mut self.termination
            && !follows
        {
            (termination.provisional, termination.is_reported, self.failure) = (false, false, None);
        }
        self.fail(id.world, status, message, now);
        if first && let Some(termination) = &mut self.termination {
            termination.provisional = follows;
        }
    }

    /// Ends a world whose fence can never complete.
    pub(super) fn check_fence(&mut self, world: u32, now: Instant) {
        let waiting = self.worlds.get(&world).filter(|world| world.fenced > 0);
        if let Some(rank) = waiting.and_then(|world| world.absent) {
            let who = self.describe(ProcessId { world, rank });
            let message =
                format!("{who} exited while other ranks wait for it in MPI_Init or MPI_Finalize");
            self.fail(world, 1, message, now);
        }
    }

    /// A failure in a world that is still being spawned refuses the spawn. Any other ends the job.
    pub(super) fn fail(&mut self, number: u32, status: u8, message: String, now: Instant) {
        let Some(world) = self.worlds.get_mut(&number) else { return };
        match (world.phase, world.parent.take()) {
            (Phase::Cancelled, _) => {}
            (_, None) => self.end(status, Some(message), now),
            (phase, Some(parent)) => {
                if phase == Phase::Waiting {
                    self.worlds.remove(&number);
                } else {
                    world.phase = Phase::Cancelled;
                    self.signal_world(number, libc::SIGKILL);
                }
                self.reply(parent, result_line("spawn_result", Err(message)));
            }
        }
    }

    fn give_up(&mut self) {
        let survivor = self.worlds.iter().rev().find_map(|(&world, members)| {
            let rank = members.ranks.iter().position(|rank| rank.is_living())?;
            Some(ProcessId { world, rank: rank as u32 })
        });
        if let Some(id) = survivor {
            let message = format!("{} was killed, but its end is not confirmed", self.describe(id));
            self.actions.push_back(Action::Print(message));
            self.failure.get_or_insert(1);
        }
        self.worlds.clear();
    }

    fn signal_world(&mut self, world: u32, signal: i32) {
        let started = self.worlds.get(&world).filter(|world| world.phase != Phase::Waiting);
        for (rank, it) in (0..).zip(started.map_or(&[][..], |world| &world.ranks)) {
            let order = Order::Signal(ProcessId { world, rank }, signal);
            self.actions
                .extend((it.state != State::Closed).then_some(Action::Order(it.host, order)));
        }
    }
}
