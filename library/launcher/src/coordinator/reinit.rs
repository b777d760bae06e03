//! Ranks that are scripts, and run several MPI programs in sequence. Each program is a new world,
//! with its own name and KVS, which starts once every rank has finalized the previous one.

use std::time::Instant;

use twill_bootstrap::WorldIdentity;

use super::{Action, Coordinator, world::State};
use crate::{Order, ProcessId};

const INITIALIZED: &str = "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0";

impl Coordinator {
    /// Handles `MPI_Init` by a program of the living rank `id`.
    pub(super) fn init(&mut self, id: ProcessId, now: Instant) {
        let Some(world) = self.worlds.get_mut(&id.world) else { return };
        let rank = &mut world.ranks[id.rank as usize];
        match rank.state {
            State::Started => {
                rank.state = State::Initialized;
                self.reply(id, INITIALIZED.into());
            }
            State::Finalized if !rank.awaits_reinit => {
                rank.awaits_reinit = true;
                world.awaiting_reinit += 1;
                self.try_reinit(id.world, now);
            }
            _ => self.refuse_second_program(id, now),
        }
    }

    /// Reinitializes a world, if a rank's next program waits for that and all others have
    /// finalized.
    pub(super) fn try_reinit(&mut self, number: u32, now: Instant) {
        let Some(world) = self.worlds.get_mut(&number) else { return };
        if world.awaiting_reinit == 0 || world.has_rank(|it| it.state == State::Initialized) {
            return;
        }
        let identity = match WorldIdentity::random() {
            Ok(identity) => WorldIdentity { key: self.key, ..identity },
            Err(error) => return self.fail(number, 1, error.0, now),
        };
        let waiting = world.reinit(identity);
        self.actions.push_back(Action::Broadcast(Order::Invalidate(number)));
        for (_, name) in self.world_names.iter_mut().filter(|(other, _)| *other == number) {
            *name = identity.world;
        }
        for rank in waiting {
            self.reply(ProcessId { world: number, rank }, INITIALIZED.into());
        }
    }

    /// The two programs may share one socket, on which a refusal would reach either.
    fn refuse_second_program(&mut self, id: ProcessId, now: Instant) {
        let message = format!(
            "{} started an MPI program while an earlier one has not called MPI_Finalize; run them \
             one after the other, or set TWILL_SINGLETON=on for one that is to be a world of one",
            self.describe(id)
        );
        if !self.can_tolerate(id) {
            return self.fail(id.world, 1, message, now);
        }
        let Some(world) = self.worlds.get_mut(&id.world) else { return };
        let rank = &mut world.ranks[id.rank as usize];
        rank.is_being_killed = true;
        let kill = Action::Order(rank.host, Order::Signal(id, libc::SIGKILL));
        self.actions.extend([Action::Print(message), kill]);
    }
}
