//! The letters that have arrived.

use std::{collections::VecDeque, sync::Mutex};

use rustc_hash::FxHashMap;

use super::Subject;
use crate::{
    Error, Result,
    process::Address,
    runtime::{Engine, lock},
};

/// Only creations use it, so a lock costs no message anything.
#[derive(Default)]
pub(crate) struct Mailbox(Mutex<FxHashMap<Address, Sender>>);

/// What has come from one process. It exists only while it holds something.
#[derive(Default)]
struct Sender {
    /// The parts so far of the letter that is arriving.
    parts: Vec<u8>,
    letters: VecDeque<(Subject, Vec<u8>)>,
    /// Why no more will come.
    lost: Option<Error>,
}

impl Mailbox {
    fn with<T>(&self, peer: Address, operation: impl FnOnce(&mut Sender) -> T) -> T {
        let mut senders = lock(&self.0);
        let sender = senders.entry(peer).or_default();
        let result = operation(sender);
        if sender.parts.is_empty() && sender.letters.is_empty() && sender.lost.is_none() {
            senders.remove(&peer);
        }
        result
    }

    /// The body of the oldest letter from `peer` about `subject`, or why there will be none.
    pub(super) fn take(&self, peer: Address, subject: &Subject) -> Option<Result<Vec<u8>>> {
        self.with(peer, |sender| match sender.letters.iter().position(|it| it.0 == *subject) {
            Some(at) => sender.letters.remove(at).map(|(_, body)| Ok(body)),
            None => sender.lost.clone().map(Err),
        })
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
        lock(&self.0).values().map(|sender| sender.letters.len()).sum()
    }
}

impl Engine {
    /// Takes in a part of a letter, after which there may be `more`.
    #[cold]
    pub(crate) fn take_letter(&self, from: Address, part: &[u8], more: bool) {
        let whole = self.mailbox.with(from, |sender| {
            sender.parts.extend_from_slice(part);
            (!more).then(|| std::mem::take(&mut sender.parts))
        });
        let Some(whole) = whole else { return };
        match postcard::take_from_bytes(&whole) {
            Ok((Subject::Probe, _)) => {}
            Ok((Subject::Knock { port }, body)) => self.hear_knock(from, port, body),
            Ok((Subject::Leaving, _)) => self.bid_farewell(from),
            Ok((subject, body)) => {
                self.mailbox.with(from, |sender| sender.letters.push_back((subject, body.into())));
            }
            Err(error) => self.reject(from, format_args!("a letter with no subject ({error})")),
        }
    }
}
