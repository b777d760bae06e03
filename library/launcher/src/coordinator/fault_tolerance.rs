//! Fault tolerance: failure notices, and which process is killed when a connection breaks.
//!
//! The launcher is the job's only failure detector, and has no false positives. It announces only
//! processes that have ended. Where two living ones cannot reach each other, it kills one first.

use std::time::{Duration, Instant};

use twill_bootstrap::{Notice, pmi::address_key};
use twill_transport::{ProcessName, WorldName};

use super::{Action, Coordinator, pmi::result_line, world::State};
use crate::{Order, ProcessId};

/// How long a report of an unreachable peer waits for the exit that usually explains it, and for
/// further reports.
const RESOLVE_DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct FaultTolerance {
    /// The notices of the worlds that are remembered, for the processes that start later.
    notices: Vec<Notice>,
    /// Each reporter and the peer that it cannot reach, oldest first.
    unreachable: Vec<(ProcessId, ProcessId)>,
    /// When they are resolved.
    pub resolve_at: Option<Instant>,
    /// The status of the first failure since a rank last finalized.
    pub unrecovered_status: Option<u8>,
}

impl FaultTolerance {
    pub fn forget(&mut self, world: WorldName) {
        self.notices.retain(|notice| match notice {
            Notice::Died(name, _) => name.world() != world,
            Notice::Finalized(name) => *name != world,
        });
    }
}

impl Coordinator {
    /// Sends `id` every notice from now on, and those that it has missed.
    pub(super) fn subscribe(&mut self, id: ProcessId) {
        let notices = self.tolerance.as_ref().map(|tolerance| tolerance.notices.clone());
        let granted =
            notices.as_ref().map(drop).ok_or_else(|| "the job is not fault tolerant".into());
        self.reply(id, result_line("twill_watch_result", granted));
        if let Some((notices, rank)) = notices.zip(self.rank(id)) {
            self.actions.push_back(Action::Order(rank.host, Order::Subscribe(id)));
            notices.iter().for_each(|notice| self.notify(id, notice));
        }
    }

    /// Whether the job can continue without `id`. It cannot before its world has exchanged
    /// addresses in `MPI_Init`.
    pub(super) fn can_tolerate(&self, id: ProcessId) -> bool {
        let world = self.worlds.get(&id.world);
        let has_address =
            world.is_some_and(|world| world.values.contains_key(&address_key(id.rank)));
        self.tolerance.is_some() && self.termination.is_none() && has_address
    }

    /// Notifies the user and the other ranks that `id` has ended, in the given `state`.
    pub(super) fn tolerate_failure(
        &mut self,
        id: ProcessId,
        state: State,
        (status, cause): (u8, String),
        now: Instant,
    ) {
        let Some((world, tolerance)) = self.worlds.get_mut(&id.world).zip(self.tolerance.as_mut())
        else {
            return;
        };
        let rank = &mut world.ranks[id.rank as usize];
        rank.state = State::Exited;
        world.fenced -= usize::from(std::mem::take(&mut rank.fenced));
        world.dead += 1;
        if !world.has_finalized {
            tolerance.unrecovered_status.get_or_insert(status);
        }
        let name = world.name.filter(|_| state != State::Finalized);
        let others = self.worlds.values().any(|world| world.living().next().is_some());
        let suffix = if others { "; the other ranks go on" } else { "" };
        self.actions.push_back(Action::Print(format!("{cause}{suffix}")));
        if let Some(world) = name {
            self.broadcast(Notice::Died(ProcessName::new(world, id.rank), cause));
        }
        self.unpublish_names(id);
        self.complete_fence(id.world, now);
    }

    /// Records that a rank of a world has finalized, which it does only once all living ranks are
    /// finalizing.
    pub(super) fn record_finalized(&mut self, number: u32) {
        let Some((world, tolerance)) = self.worlds.get_mut(&number).zip(self.tolerance.as_mut())
        else {
            return;
        };
        tolerance.unrecovered_status = None;
        if let (false, Some(name)) = (std::mem::replace(&mut world.has_finalized, true), world.name)
        {
            self.actions.push_back(Action::Broadcast(Order::Unsubscribe(number)));
            self.broadcast(Notice::Finalized(name));
        }
    }

    /// Records that `reporter` cannot reach the process called `name`.
    pub(super) fn report_unreachable(
        &mut self,
        reporter: ProcessId,
        name: ProcessName,
        now: Instant,
    ) {
        let Some(tolerance) = &mut self.tolerance else { return };
        let Some((&world, _)) = self.worlds.iter().find(|it| it.1.name == Some(name.world()))
        else {
            // It belongs to another job, so the report cannot be checked.
            if !tolerance.notices.contains(&Notice::Finalized(name.world())) {
                self.notify(reporter, &Notice::Died(name, format!("{name} is out of reach")));
            }
            return;
        };
        let pair = (reporter, ProcessId { world, rank: name.rank() });
        if !tolerance.unreachable.contains(&pair) {
            tolerance.unreachable.push(pair);
            tolerance.resolve_at.get_or_insert(now + RESOLVE_DELAY);
        }
    }

    /// Kills the process with the most reports against it, until no report is left between two
    /// running ones.
    pub(super) fn kill_unreachable(&mut self, now: Instant) {
        let Some(tolerance) = &mut self.tolerance else { return };
        if tolerance.resolve_at.take_if(|due| *due <= now).is_none() {
            return;
        }
        let mut open = std::mem::take(&mut tolerance.unreachable);
        open.retain(|&(reporter, target)| self.is_running(reporter) && self.is_running(target));
        let times = |open: &[(_, _)], target| open.iter().filter(|it| it.1 == target).count();
        while let Some(&(reporter, target)) = open.iter().rev().max_by_key(|it| times(&open, it.1))
        {
            open.retain(|&(one, other)| one != target && other != target);
            let (who, reporter) = (self.describe(target), self.describe(reporter));
            self.actions
                .push_back(Action::Print(format!("killing {who}: {reporter} cannot reach it")));
            if let Some(world) = self.worlds.get_mut(&target.world) {
                let rank = &mut world.ranks[target.rank as usize];
                rank.is_being_killed = true;
                self.actions
                    .push_back(Action::Order(rank.host, Order::Signal(target, libc::SIGKILL)));
            }
        }
    }

    fn is_running(&self, id: ProcessId) -> bool {
        self.rank(id).is_some_and(|rank| rank.state == State::Initialized && !rank.is_being_killed)
            && !self.worlds[&id.world].has_finalized
    }

    fn broadcast(&mut self, notice: Notice) {
        self.actions.push_back(Action::Broadcast(Order::Notice(notice.to_line())));
        self.tolerance.iter_mut().for_each(|tolerance| tolerance.notices.push(notice.clone()));
    }

    fn notify(&mut self, id: ProcessId, notice: &Notice) {
        self.reply(id, notice.to_line());
    }
}
