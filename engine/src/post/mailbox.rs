//! The letters that have arrived.

use std::{collections::VecDeque, sync::Mutex};

use rustc_hash::FxHashMap;
use twill_matching::ContextId;

use super::Subject;
use crate::{
    Error, Result,
    process::Address,
    protocol::Halt,
    runtime::{Engine, Routes, lock},
};

/// Only creations use it, so a lock costs no message anything.
#[derive(Default)]
pub(crate) struct Mailbox {
    senders: Mutex<FxHashMap<Address, Sender>>,
    /// Locked after `senders`, if both are.
    halts: Mutex<FxHashMap<ContextId, Halt>>,
}

/// What has come from one process. It exists only while it holds something.
#[derive(Default)]
struct Sender {
    /// The parts so far of the letter that is arriving.
    parts: Vec<u8>,
    letters: VecDeque<(Subject, Vec<u8>)>,
    /// Why no more will come.
    lost: Option<Error>,
}

impl Sender {
    fn is_empty(&self) -> bool {
        self.parts.is_empty() && self.letters.is_empty() && self.lost.is_none()
    }
}

impl Mailbox {
    fn with<T>(&self, peer: Address, operation: impl FnOnce(&mut Sender) -> T) -> T {
        let mut senders = lock(&self.senders);
        let sender = senders.entry(peer).or_default();
        let result = operation(sender);
        if sender.is_empty() {
            senders.remove(&peer);
        }
        result
    }

    /// The body of the oldest letter from `peer` about `subject`, or why there will be none.
    pub(super) fn take(&self, peer: Address, subject: &Subject) -> Option<Result<Vec<u8>>> {
        self.with(peer, |sender| match sender.letters.iter().position(|it| it.0 == *subject) {
            Some(at) => sender.letters.remove(at).map(|(_, body)| Ok(body)),
            None => self.halt_of(subject).or_else(|| sender.lost.clone()).map(Err),
        })
    }

    /// Why the exchange about `subject` is over, if its communicator was halted.
    pub(crate) fn halt_of(&self, subject: &Subject) -> Option<Error> {
        let (id, takes_revoke) = subject.halted_by()?;
        match lock(&self.halts).get(&id)? {
            Halt::Collectives(_) if takes_revoke => None,
            halt => Some(halt.error().clone()),
        }
    }

    /// Fails the waits for letters that `halt` ends on the context `id`, and drops such letters.
    pub(crate) fn halt(&self, id: ContextId, halt: &Halt) {
        let mut senders = lock(&self.senders);
        match halt {
            Halt::Everything(_) => drop(lock(&self.halts).insert(id, halt.clone())),
            Halt::Collectives(_) => drop(lock(&self.halts).entry(id).or_insert(halt.clone())),
        }
        for sender in senders.values_mut() {
            sender.letters.retain(|(subject, _)| self.halt_of(subject).is_none());
        }
    }

    /// Drops the halt of the context `id`, which is retired, and the letters about it.
    pub(crate) fn forget(&self, id: ContextId) {
        lock(&self.senders).retain(|_, sender| {
            sender.letters.retain(|(subject, _)| subject.halted_by().is_none_or(|it| it.0 != id));
            !sender.is_empty()
        });
        lock(&self.halts).remove(&id);
    }

    /// The number of halted contexts that are `chosen`.
    pub(crate) fn halts(&self, chosen: impl Fn(ContextId) -> bool) -> usize {
        lock(&self.halts).keys().filter(|&&id| chosen(id)).count()
    }

    /// Drops all about the processes of `world`.
    pub(crate) fn forget_world(&self, world: u32) {
        lock(&self.senders).retain(|peer, _| peer.world != world);
    }

    /// Drops what has come from `peer`.
    pub(crate) fn empty(&self, peer: Address) {
        self.with(peer, |sender| (sender.parts, sender.letters) = Default::default());
    }

    /// Fails every wait for a letter from `peer` that has not come.
    pub(crate) fn lose(&self, peer: Address, error: &Error) {
        self.with(peer, |sender| sender.lost = Some(error.clone()));
    }

    /// Undoes [`Self::lose`], and says whether there was anything to undo.
    pub(crate) fn pardon(&self, peer: Address) -> bool {
        self.with(peer, |sender| sender.lost.take().inspect(|_| sender.parts.clear()).is_some())
    }

    /// The number of letters that wait to be read.
    pub(crate) fn unread(&self) -> usize {
        lock(&self.senders).values().map(|sender| sender.letters.len()).sum()
    }
}

impl Routes {
    /// Takes in a part of a letter, after which there may be `more`.
    #[cold]
    pub(crate) fn take_letter(&mut self, engine: &Engine, from: Address, part: &[u8], more: bool) {
        let whole = engine.mailbox.with(from, |sender| {
            sender.parts.extend_from_slice(part);
            (!more).then(|| std::mem::take(&mut sender.parts))
        });
        let Some(whole) = whole else { return };
        match postcard::take_from_bytes(&whole) {
            Ok((Subject::Probe, _)) => {}
            Ok((Subject::Leaving, _)) => engine.bid_farewell(from),
            Ok((Subject::Revocation { context }, body)) => {
                engine.hear_revocation(from, ContextId::from_words(context), body);
            }
            Ok((Subject::Agreement { context, number }, body)) => {
                engine.hear_agreement(from, (ContextId::from_words(context), number), body);
            }
            Ok((subject, body)) => self.keep_letter(engine, from, subject, body),
            Err(error) => engine.reject(from, format_args!("a letter with no subject ({error})")),
        }
    }

    fn keep_letter(&mut self, engine: &Engine, from: Address, subject: Subject, body: &[u8]) {
        let parent = subject.halted_by().map(|(id, _)| id);
        engine.mailbox.with(from, |sender| {
            if engine.mailbox.halt_of(&subject).is_none() {
                sender.letters.push_back((subject, body.into()));
            }
        });
        // A creation that failed here may have left its parent, and that may be freed by now.
        if let Some(parent) = parent.filter(|&id| self.contexts.get(id).is_none()) {
            self.faults.forget_when_retired(parent);
            self.forget_retired(engine);
        }
    }
}
