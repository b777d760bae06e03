//! Creations, and the communicators that they must give.

use std::collections::BTreeMap;

use super::{
    Planner, Step,
    model::{Actor, Name},
};

#[derive(Debug)]
pub struct Creation {
    /// Who takes part, and on which communicator.
    pub parents: Vec<Name>,
    pub way: Way,
    /// A process that is in none of these gets no communicator.
    pub results: Vec<Name>,
}

#[derive(Debug)]
pub enum Way {
    Dup,
    /// Each member waits for it only when it first needs it.
    Idup,
    /// With each member's colour and key.
    Split(BTreeMap<Actor, (Option<u32>, i32)>),
}

impl Planner {
    pub(super) fn create(&mut self, parent: Name) {
        match self.rng.u32(..12) {
            0..2 => self.dup(parent, Way::Dup),
            2..5 => self.dup(parent, Way::Idup),
            5 => self.dup_deeply(parent),
            _ => self.split(parent),
        }
    }

    fn record(&mut self, parents: Vec<Name>, way: Way, results: Vec<Vec<Vec<Actor>>>) {
        let results = results.into_iter().map(|sides| self.add(sides)).collect();
        self.steps.push(Step::Create(Creation { parents, way, results }));
    }

    fn dup(&mut self, parent: Name, way: Way) {
        self.record(vec![parent], way, vec![self.models[parent].sides.clone()]);
    }

    /// Makes so many generations that an id may run out of room, and a root must be minted.
    fn dup_deeply(&mut self, mut parent: Name) {
        for generation in 0..self.rng.u32(5..20) {
            for way in [Way::Dup, Way::Idup] {
                self.dup(parent, way);
            }
            let (sibling, child) = (self.models.len() - 2, self.models.len() - 1);
            self.free(sibling);
            if generation > 0 {
                self.free(parent);
            }
            parent = child;
        }
    }

    fn split(&mut self, parent: Name) {
        let (rng, model) = (&mut self.rng, &self.models[parent]);
        let (colours, keys) = (rng.u32(1..=3), rng.i32(0..5));
        let mut choose = || ((rng.u32(..8) > 0).then(|| rng.u32(..colours)), rng.i32(-keys..=keys));
        let choices: BTreeMap<_, _> = model.members().map(|actor| (actor, choose())).collect();
        let of_colour = |colour| -> Vec<Vec<Actor>> {
            let mut sides = model.sides.clone();
            for side in &mut sides {
                side.retain(|actor| choices[actor].0 == Some(colour));
                side.sort_by_key(|actor| choices[actor].1);
            }
            sides
        };
        let whole = |sides: &Vec<Vec<Actor>>| sides.iter().all(|side| !side.is_empty());
        let results = (0..colours).map(of_colour).filter(whole).collect();
        self.record(vec![parent], Way::Split(choices), results);
    }
}
