//! Playing one process's part of a plan.

mod collective;
mod creation;
mod memory;
mod receiving;
mod sending;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use creation::Handle;
use fastrand::Rng;
use receiving::Posted;
use twill::{
    Result,
    raw::{Comm, ContextId},
};

use super::plan::{
    Plan, Step,
    model::{Actor, Name},
};
use crate::{InFlight, Rank, conditions::pick};

/// What processes must agree on, and could not tell each other without changing the run.
#[derive(Default)]
pub(super) struct Ledger {
    ids: RefCell<BTreeMap<Name, ContextId>>,
    /// The messages that their receiver has begun to look for.
    sought: RefCell<BTreeSet<(u64, Actor)>>,
}

pub(super) struct Player<'a> {
    plan: &'a Plan,
    ledger: &'a Ledger,
    rank: &'a Rank,
    me: Actor,
    rng: Rng,
    /// The chance that it dawdles before a step.
    sloth: f32,
    comms: BTreeMap<Name, Handle>,
    ids: BTreeSet<ContextId>,
    /// These three are by the id of their burst or collective.
    sends: BTreeMap<u64, Vec<InFlight>>,
    receives: BTreeMap<u64, Posted>,
    collectives: BTreeMap<u64, InFlight>,
    /// Its sends that nobody will receive.
    abandoned: Vec<InFlight>,
    /// The messages to it that it will not receive.
    unwanted: u64,
    checked: u64,
}

impl<'a> Player<'a> {
    pub(super) fn launched(plan: &'a Plan, ledger: &'a Ledger, rank: &'a Rank) -> Self {
        let me = rank.world().rank();
        let mut rng = rank.random(me.into());
        let (ids, sends, receives, collectives, abandoned) = Default::default();
        Self {
            plan,
            ledger,
            rank,
            me,
            sloth: pick(&mut rng, [0.0, 0.0, 0.1, 0.5]),
            rng,
            comms: [(0, Handle::Made(rank.world().clone()))].into(),
            ids,
            sends,
            receives,
            collectives,
            abandoned,
            unwanted: 0,
            checked: 0,
        }
    }

    pub(super) async fn play(mut self) -> Result<u64> {
        for (at, step) in self.plan.steps.iter().enumerate() {
            if self.rng.f32() < self.sloth {
                self.dawdle().await;
            }
            let in_step = |error: twill::Error| {
                twill::Error::new(error.class(), format_args!("in step {at}: {error}"))
            };
            self.step(step).await.map_err(in_step)?;
        }
        while let Some(&name) = self.comms.keys().next() {
            self.free(name).await?;
        }
        for send in self.abandoned {
            send.data().await?;
        }
        self.rank.settle().await;
        let dropped = self.rank.engine().dropped_messages();
        assert_eq!(
            dropped, self.unwanted,
            "the number of messages dropped, and of those abandoned"
        );
        Ok(self.checked)
    }

    async fn step(&mut self, step: &Step) -> Result<()> {
        match step {
            Step::Create(creation) => self.create(creation).await,
            Step::Send(burst) => self.send_burst(burst).await,
            Step::Receive(burst) => self.receive_burst(burst).await,
            Step::Check(burst) => {
                self.check_sends(burst).await?;
                self.check_receives(burst).await
            }
            Step::Start(gathering) => self.start_collective(gathering).await,
            Step::Finish(gathering) => self.check_collective(gathering).await,
            Step::Free(name, messages) if self.plan.models[*name].has(self.me) => {
                self.abandon(*name, messages).await?;
                self.free(*name).await
            }
            Step::Free(..) => Ok(()),
        }
    }

    async fn free(&mut self, name: Name) -> Result<()> {
        let _: Comm = self.comm(name).await?;
        self.comms.remove(&name);
        Ok(())
    }

    /// Lets time pass, with or without progress.
    async fn dawdle(&mut self) {
        for _ in 0..self.rng.u32(1..4) {
            let longest = pick(&mut self.rng, [1, 10, 300]);
            self.rank.compute(Duration::from_micros(longest)).await;
            if self.rng.bool() {
                self.rank.engine().advance();
            }
        }
    }

    /// Maybe dawdles, tries to cancel `operation`, waits for it, and says whether it was cancelled.
    async fn try_cancel(&mut self, operation: &mut InFlight) -> bool {
        if self.rng.bool() {
            self.dawdle().await;
        }
        self.rank.engine().cancel(operation.request());
        operation.outcome().await.status.cancelled
    }
}
