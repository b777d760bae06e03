//! An agent's copies of the values that its ranks and its children have looked up.

use std::collections::{BTreeSet, HashMap, VecDeque};

use super::{AgentId, Lookup, Value};
use crate::ProcessId;

#[derive(Default)]
pub struct Cache {
    values: HashMap<Lookup, String>,
    /// The lookups that the parent has been sent.
    pending: HashMap<Lookup, Waiters>,
    /// Each rank's requests, with the replies that are known. It gets them in order.
    queues: HashMap<ProcessId, VecDeque<(Lookup, Option<String>)>>,
}

#[derive(Default)]
pub struct Waiters {
    pub children: BTreeSet<AgentId>,
    pub ranks: BTreeSet<ProcessId>,
}

/// What became of a lookup.
pub enum Found {
    Here(String),
    /// The parent has been asked already.
    Pending,
    /// The parent must be asked.
    Missing,
}

impl Cache {
    pub fn look_up_for_child(&mut self, child: AgentId, lookup: &Lookup) -> Found {
        self.look_up(lookup, |waiters| _ = waiters.children.insert(child))
    }

    /// The reply comes from [`Self::next_reply`].
    pub fn look_up_for_rank(&mut self, id: ProcessId, lookup: &Lookup) -> Found {
        let found = self.look_up(lookup, |waiters| _ = waiters.ranks.insert(id));
        let reply = if let Found::Here(reply) = &found { Some(reply.clone()) } else { None };
        self.queues.entry(id).or_default().push_back((lookup.clone(), reply));
        found
    }

    fn look_up(&mut self, lookup: &Lookup, wait: impl FnOnce(&mut Waiters)) -> Found {
        if let Some(reply) = self.values.get(lookup) {
            return Found::Here(reply.clone());
        }
        let found = if self.pending.contains_key(lookup) { Found::Pending } else { Found::Missing };
        wait(self.pending.entry(lookup.clone()).or_default());
        found
    }

    /// Takes the parent's reply, and returns who waits for it.
    pub fn insert(&mut self, lookup: &Lookup, value: &Value) -> Waiters {
        let waiters = self.pending.remove(lookup).unwrap_or_default();
        let (Ok(reply) | Err(reply)) = value;
        for id in &waiters.ranks {
            let requests = self.queues.get_mut(id).into_iter().flatten();
            for (_, known) in requests.filter(|(other, _)| other == lookup) {
                known.get_or_insert_with(|| reply.clone());
            }
        }
        self.values.extend(value.is_ok().then(|| (lookup.clone(), reply.clone())));
        waiters
    }

    /// The reply to a rank's oldest request, once it is known.
    pub fn next_reply(&mut self, id: ProcessId) -> Option<String> {
        let queue = self.queues.get_mut(&id)?;
        let reply = queue.front_mut()?.1.take()?;
        queue.pop_front();
        Some(reply)
    }

    /// Drops the requests of a rank's program, which has ended.
    pub fn forget_rank(&mut self, id: ProcessId) {
        self.queues.remove(&id);
    }

    pub fn invalidate(&mut self, world: u32) {
        self.values.retain(|lookup, _| lookup.world != world);
    }

    pub fn pending(&self) -> impl Iterator<Item = &Lookup> {
        self.pending.keys()
    }
}
