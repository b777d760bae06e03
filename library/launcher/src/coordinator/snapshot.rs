//! The coordinator's input to hang diagnosis.

use twill_diagnosis::{self as diagnosis, JobId, ProcessId, Snapshot};

use super::{
    Coordinator,
    world::{Rank, State},
};

impl Coordinator {
    /// The job's public name.
    pub fn job_id(&self) -> JobId {
        JobId::of(self.key)
    }

    /// If every rank is in a long wait, a number that changes whenever one enters or leaves it.
    pub fn all_waiting_epoch(&self) -> Option<u64> {
        // What the coordinator is about to do may wake them.
        if self.deadline().is_some() {
            return None;
        }
        let is_busy = |rank: &Rank| {
            rank.is_living()
                && !(rank.waits && !rank.is_being_killed && rank.state == State::Initialized)
        };
        let worlds = || self.worlds.values();
        (!worlds().any(|world| world.has_rank(is_busy))
            && worlds().any(|world| world.has_rank(Rank::is_living)))
        .then_some(self.wait_changes)
    }

    /// Drops all but the latest of the worlds that have ended. Those may still be named in
    /// diagnoses, and in `twill_unreachable` requests in flight.
    pub(super) fn forget_old_worlds(&mut self) {
        const KEPT: usize = 32;
        let has_ended = |(number, _): &(u32, _)| !self.worlds.contains_key(number);
        let excess =
            self.world_names.iter().filter(|it| has_ended(it)).count().saturating_sub(KEPT);
        for (_, name) in self.world_names.extract_if(.., |it| has_ended(it)).take(excess) {
            self.tolerance.iter_mut().for_each(|tolerance| tolerance.forget(name));
        }
    }

    /// The job as far as it is known without querying the ranks.
    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot::new(self.job_id());
        for (number, name) in &self.world_names {
            let ranks = self.worlds.get(number).map_or(&[][..], |world| &world.ranks);
            snapshot.worlds.push(diagnosis::World {
                name: name.bits(),
                size: ranks.len() as u32,
                number: Some(*number),
            });
            snapshot.ranks.extend((0..).zip(ranks).map(|(rank, it)| diagnosis::Rank {
                who: ProcessId { world: name.bits(), rank },
                host: Some(self.cluster.name(it.host).into()),
                pid: None,
                state: match it.state {
                    State::Started => diagnosis::State::BeforeInit,
                    State::Initialized if it.fenced => diagnosis::State::InInit,
                    State::Initialized => diagnosis::State::Unreached,
                    State::Finalized if it.awaits_reinit => diagnosis::State::InInit,
                    State::Finalized => diagnosis::State::Finalized,
                    State::Exited | State::Closed => diagnosis::State::Ended,
                },
            }));
        }
        snapshot.ranks.sort_by_key(|rank| rank.who);
        snapshot
    }
}
