//! The agreements that a process is in, and the letters that carry their notes.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use twill_matching::ContextId;

use super::{
    Faults, Tally, Verdict,
    agreement::{Agreement, Note},
};
use crate::{
    post::{self, Correspondent, Subject},
    process::{Address, Group},
    request::Request,
    runtime::{Engine, Replier, reply_channel},
};

/// A communicator's context, and the number of one of its agreements.
type Key = (ContextId, u64);

#[derive(Default)]
pub(super) struct Assemblies {
    open: BTreeMap<Key, Assembly>,
    /// Votes in agreements that this process has yet to enter.
    early: BTreeMap<Key, Vec<(Address, Note)>>,
    /// Those of other worlds that have sent a note, and may wait for one that this process has
    /// already forgotten about.
    partners: FxHashSet<Address>,
}

struct Assembly {
    members: Group,
    agreement: Agreement,
    /// Until it has had the verdict, with the letters that pass that on.
    caller: Option<Replier<(Verdict, Vec<Request>)>>,
}

impl Assemblies {
    pub(super) fn forget_world(&mut self, world: u32) {
        self.partners.retain(|peer| peer.world != world);
        self.early.retain(|_, votes| {
            votes.retain(|(voter, _)| voter.world != world);
            !votes.is_empty()
        });
    }
}

fn write(engine: &Engine, peer: Address, (context, number): Key, note: Note) -> Request {
    let subject = Subject::Agreement { context: context.to_words(), number };
    Correspondent { peer, subject }.write(engine, &Ok(note))
}

impl Assembly {
    /// Sends what is due, and says whether the agreement is still needed.
    fn advance(&mut self, engine: &Engine, key: Key) -> bool {
        let send = |notes: Vec<(u32, Note)>| -> Vec<Request> {
            let addressed =
                |(rank, note)| Some(write(engine, self.members.address(rank)?, key, note));
            notes.into_iter().filter_map(addressed).collect()
        };
        let letters = send(self.agreement.deliberate(|| engine.mint().to_words()));
        if let Some(verdict) = self.agreement.verdict() {
            self.caller.take().inspect(|caller| caller.send((verdict.clone(), letters)));
            engine.rouse();
            // Where a death ends the job, nobody will ask for the verdict again.
            if !engine.is_fault_tolerant() {
                return false;
            }
        }
        send(self.agreement.wind_up());
        !self.agreement.is_released()
    }
}

impl Faults {
    fn enter(&mut self, engine: &Engine, key: Key, mut assembly: Assembly) {
        self.gone.bury_in(&assembly.members, &mut assembly.agreement);
        for (from, note) in self.assemblies.early.remove(&key).unwrap_or_default() {
            if let Some(rank) = assembly.members.rank_of(from) {
                assembly.agreement.hear(rank, note);
            }
        }
        if assembly.advance(engine, key) {
            self.assemblies.open.insert(key, assembly);
        }
    }

    fn hear(&mut self, engine: &Engine, from: Address, key: Key, note: Note) {
        if self.gone.contains(from) {
            return;
        }
        if from.world != 0
            && self.assemblies.partners.insert(from)
            && self.failed.iter().any(|(peer, _)| *peer == from)
        {
            engine.accuse(from);
        }
        let Some(assembly) = self.assemblies.open.get_mut(&key) else {
            return match note {
                Note::Vote(_) => self.assemblies.early.entry(key).or_default().push((from, note)),
                Note::Released => {}
                // There is no verdict without this process's vote, so it has been released.
                Note::Decided(_) | Note::Settled => drop(write(engine, from, key, Note::Released)),
            };
        };
        let Some(rank) = assembly.members.rank_of(from) else {
            return engine.reject(from, format_args!("a vote on a communicator that it is not in"));
        };
        assembly.agreement.hear(rank, note);
        if !assembly.advance(engine, key) {
            self.assemblies.open.remove(&key);
            engine.rouse();
        }
    }

    /// Mends every agreement, now that more processes are gone.
    pub(super) fn reconvene(&mut self, engine: &Engine) {
        self.assemblies.early.retain(|_, votes| {
            votes.retain(|&(from, _)| !self.gone.contains(from));
            !votes.is_empty()
        });
        self.assemblies.open.retain(|&key, assembly| {
            self.gone.bury_in(&assembly.members, &mut assembly.agreement);
            assembly.advance(engine, key)
        });
    }

    /// Whether an agreement needs `peer`, as one may after its communicator was freed.
    pub(super) fn agrees_with(&self, peer: Address) -> bool {
        let Assemblies { open, partners, .. } = &self.assemblies;
        partners.contains(&peer) || open.values().any(|it| it.members.contains(peer))
    }

    /// Takes in that the agreements with `members` are over, as a disconnect shows.
    pub(crate) fn part_from(&mut self, members: &Group) {
        self.assemblies.partners.retain(|&peer| !members.contains(peer));
    }

    /// The agreements that are open or have votes waiting.
    pub(crate) fn agreements(&self) -> usize {
        self.assemblies.open.len() + self.assemblies.early.len()
    }
}

impl super::Gone {
    fn bury_in(&self, members: &Group, agreement: &mut Agreement) {
        let ended = members.addresses().take_while(|_| !self.worlds.is_empty());
        let gone = self.processes.iter().copied().chain(ended.filter(|&it| self.contains(it)));
        gone.filter_map(|peer| members.rank_of(peer)).for_each(|rank| agreement.bury(rank));
    }
}

impl Engine {
    /// Takes part in the agreement `key` among `members`, whoever of them dies. Afterwards this
    /// process knows of every death in the verdict.
    pub(crate) async fn assemble(&self, key: Key, members: &Group, vote: Tally) -> Verdict {
        // A failure that this process has reported must be in the verdict, so it must be certain.
        let group = members.clone();
        self.watch_routes(move |_, routes| (!routes.faults.suspects_any(&group)).then_some(()))
            .await;
        let me = members.rank().expect("only members take part");
        let (agreement, (caller, answer)) =
            (Agreement::new(me, members.size(), vote), reply_channel());
        let assembly = Assembly { members: members.clone(), agreement, caller: Some(caller) };
        self.with_routes(move |engine, routes| routes.faults.enter(engine, key, assembly));
        let (verdict, letters) = answer.await;
        for letter in letters {
            // Whoever misses the verdict because of a death gets it from another.
            let _ = letter.await;
        }
        if !verdict.tally.dead.is_empty() {
            let dead: Vec<_> =
                verdict.tally.dead.iter().filter_map(|&it| members.address(it)).collect();
            self.hear_out().await;
            self.query_routes(move |engine, routes| routes.bury_all(engine, &dead)).await;
        }
        verdict
    }

    #[cold]
    pub(crate) fn hear_agreement(&self, from: Address, key: Key, body: &[u8]) {
        match post::open(body) {
            Ok(note) => self.with_routes(move |engine, it| it.faults.hear(engine, from, key, note)),
            Err(error) => self.reject(from, format_args!("{error}")),
        }
    }

    /// Waits until no member can need a verdict that this process has, on `context` or on any.
    pub(crate) async fn await_release(&self, context: Option<ContextId>) {
        self.watch_routes(move |_, routes| {
            let mut open = routes.faults.assemblies.open.iter();
            let chosen = |id| context.is_none_or(|context| context == id);
            (!open.any(|(key, it)| chosen(key.0) && it.caller.is_none())).then_some(())
        })
        .await;
    }
}
