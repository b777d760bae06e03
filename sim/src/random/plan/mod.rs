//! Writing a random program.

pub(super) mod burst;
pub(super) mod creation;
pub(super) mod model;

use std::{collections::VecDeque, rc::Rc};

use burst::{Burst, Message};
use creation::Creation;
use fastrand::Rng;
use model::{Model, Name};

use crate::conditions::pick;

pub(super) struct Plan {
    pub(super) ranks: u32,
    pub(super) steps: Vec<Step>,
    /// Every communicator that the program ever has, by [`Name`]. The first is the world.
    pub(super) models: Vec<Model>,
}

#[derive(Debug)]
pub(super) enum Step {
    Create(Creation),
    Send(Rc<Burst>),
    Receive(Rc<Burst>),
    /// Waits for a burst's sends and receives, and checks them.
    Check(Rc<Burst>),
    Start(Rc<Gathering>),
    Finish(Rc<Gathering>),
    /// Sends messages that nobody will receive, and frees the communicator.
    Free(Name, Vec<Message>),
}

/// A collective.
#[derive(Debug)]
pub(super) struct Gathering {
    pub(super) id: u64,
    pub(super) comm: Name,
    pub(super) kind: Kind,
    /// The bytes that each member gives, or gives to each.
    pub(super) len: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Allgather,
    Allreduce,
    Alltoall,
}

struct Planner {
    rng: Rng,
    steps: Vec<Step>,
    models: Vec<Model>,
    /// The communicators that have not been freed.
    live: Vec<Name>,
    /// The remaining steps of each operation that has begun.
    open: Vec<VecDeque<Step>>,
    last_id: u64,
}

impl Plan {
    pub(super) fn new(rng: Rng, ranks: u32, operations: u32) -> Self {
        let (steps, models, live, open) = Default::default();
        let mut planner = Planner { rng, steps, models, live, open, last_id: 0 };
        planner.add(vec![(0..ranks).collect()]);
        // Some programs finish each operation at once, and others keep many in flight.
        let haste = pick(&mut planner.rng, [0.3, 0.6, 0.9]);
        for _ in 0..operations {
            planner.begin_operation();
            while !planner.open.is_empty() && planner.rng.f32() < haste {
                planner.continue_any();
            }
        }
        while !planner.open.is_empty() {
            planner.continue_any();
        }
        Self { ranks, steps: planner.steps, models: planner.models }
    }

    /// Far more turns than the program needs under the worst conditions.
    pub(super) fn most_turns(&self) -> u64 {
        let ranks = u64::from(self.ranks);
        (1_000_000 + ranks * ranks * 10).max(ranks * 20_000) * self.steps.len().max(1) as u64 / 10
    }
}

impl Planner {
    fn begin_operation(&mut self) {
        let comm = self.choose();
        match self.rng.u32(..10) {
            0..3 => self.create(comm),
            3..7 => self.burst(comm),
            7 => self.gather(comm),
            _ => self.free(comm),
        }
    }

    /// The newest communicator is favoured, since its first messages race with its creation.
    fn choose(&mut self) -> Name {
        let last = self.live.len() - 1;
        self.live[if self.rng.bool() { last } else { self.rng.usize(..=last) }]
    }

    fn add(&mut self, sides: Vec<Vec<model::Actor>>) -> Name {
        self.models.push(Model::new(sides));
        self.live.push(self.models.len() - 1);
        self.models.len() - 1
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn begin(&mut self, steps: impl Into<VecDeque<Step>>) {
        self.open.push(steps.into());
        self.advance(self.open.len() - 1);
    }

    fn continue_any(&mut self) {
        let at = self.rng.usize(..self.open.len());
        self.advance(at);
    }

    fn advance(&mut self, at: usize) {
        self.steps.extend(self.open[at].pop_front());
        if self.open[at].is_empty() {
            self.open.remove(at);
        }
    }

    /// Starts the sends and receives that `comm` still owes, so that no later ones pass them.
    fn catch_up(&mut self, comm: Name) {
        let owes = |steps: &VecDeque<Step>| matches!(&steps[0], Step::Send(burst) | Step::Receive(burst) if burst.comm == comm);
        if let Some(at) = self.open.iter().position(owes) {
            self.advance(at);
        }
    }

    fn gather(&mut self, comm: Name) {
        let kind = pick(&mut self.rng, [Kind::Allgather, Kind::Allreduce, Kind::Alltoall]);
        let (kind, len) = match self.models[comm].members().count() {
            ..=64 => (kind, pick(&mut self.rng, [0, 8, 8, 264, 1024])),
            _ => (Kind::Allreduce, 8),
        };
        let gathering = Rc::new(Gathering { id: self.next_id(), comm, kind, len });
        self.begin([Step::Start(Rc::clone(&gathering)), Step::Finish(gathering)]);
    }

    fn free(&mut self, comm: Name) {
        if comm == 0 {
            return self.create(comm);
        }
        self.catch_up(comm);
        self.live.retain(|&name| name != comm);
        let count = self.rng.usize(..4);
        let abandoned = self.messages(comm, count);
        self.steps.push(Step::Free(comm, abandoned));
    }
}
