//! The control context, on which processes agree about communicators that do not exist yet.
//!
//! Its messages are letters. They are matched by sender and [`Subject`], exactly and in order, and
//! each holds a value or an error, so that a failure travels the same way as a result.

mod mailbox;
mod tree;

pub(crate) use mailbox::Mailbox;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
pub(crate) use tree::Tree;
use twill_matching::ContextId;

use crate::{
    Error, ErrorClass, Result,
    process::{Address, Roster},
    request::Request,
    runtime::{Engine, Mention, mentioning, until},
};

/// What a letter is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Subject {
    /// The creation with this number on the communicator with this context.
    Step { context: [u64; 2], number: u64 },
    /// Two leaders who know each other through the communicator with this context.
    Bridge { context: [u64; 2], tag: i32 },
    /// A creation by some members of the communicator with this context.
    Subgroup { context: [u64; 2], tag: i32, members: Roster },
    /// A creation from one or two groups, with no communicator.
    Groups { tag: String, groups: Vec<Roster> },
    /// A spawned world's meeting with its parents.
    Parents,
    /// The connection that began with a call at a port, from the endpoint with this name. It
    /// is random, and as bytes its length is not, so that a simulation replays.
    Call { caller: [u8; 8] },
    /// The last letter before its sender hangs up, in the disconnect of this context.
    Parting { context: [u64; 2] },
    /// The sender is finalizing.
    Leaving,
    /// The sender knows that the receiver is finalizing, and will send it nothing more.
    Farewell,
    /// Nothing: sending it shows whether the receiver still exists.
    Probe,
    /// The communicator with this context is revoked.
    Revocation { context: [u64; 2] },
    /// The agreement with this number on the communicator with this context.
    Agreement { context: [u64; 2], number: u64 },
}

impl Subject {
    /// The communicator whose halt ends the exchange, and whether that takes a revoke.
    fn halted_by(&self) -> Option<(ContextId, bool)> {
        match *self {
            Self::Step { context, .. } => Some((ContextId::from_words(context), false)),
            Self::Bridge { context, .. } | Self::Subgroup { context, .. } => {
                Some((ContextId::from_words(context), true))
            }
            _ => None,
        }
    }
}

/// What can be in a letter.
pub(crate) trait Content: Serialize + DeserializeOwned + Send + Sync {}

impl<T: Serialize + DeserializeOwned + Send + Sync> Content for T {}

/// The item of a list that is always empty. Unlike `()`, it takes room in a letter.
pub(crate) type Nothing = u8;

/// An error's place in [`CLASSES`], and its text.
type Complaint = (usize, String);

/// The classes that keep their identity in a letter. Any other becomes the first.
const CLASSES: [ErrorClass; 13] = {
    use ErrorClass::*;
    [Other, Arg, Comm, Group, InfoValue, Intern, NoMem, Port, ProcFailed, Rank, Spawn, Tag, Revoked]
};

fn seal<T: Content>(subject: &Subject, content: &Result<T>) -> Vec<u8> {
    let content = content.as_ref().map_err(|error| -> Complaint {
        (CLASSES.iter().position(|&it| it == error.class()).unwrap_or(0), error.to_string())
    });
    postcard::to_stdvec(&(subject, content)).expect("plain data can be written to memory")
}

/// Reads what follows a letter's subject.
pub(crate) fn open<T: Content>(body: &[u8]) -> Result<T> {
    let content: Result<T, Complaint> = postcard::from_bytes(body).map_err(|error| {
        let advice = "do all ranks make the same call, with the same version of Twill?";
        Error::new(
            ErrorClass::Intern,
            format!("a peer's letter makes no sense ({error}); {advice}"),
        )
    })?;
    content.map_err(|(class, text)| Error::new(*CLASSES.get(class).unwrap_or(&CLASSES[0]), text))
}

/// One process, and what this one has to discuss with it.
#[derive(Clone)]
pub(crate) struct Correspondent {
    pub(crate) peer: Address,
    pub(crate) subject: Subject,
}

impl Engine {
    /// Sends `peer` an empty letter, so that its link finds out whether it still exists.
    pub(crate) fn probe_process(&self, peer: Address) -> Request {
        Correspondent { peer, subject: Subject::Probe }.write(self, &Ok(()))
    }
}

impl Correspondent {
    pub(crate) fn write<T: Content>(&self, engine: &Engine, content: &Result<T>) -> Request {
        engine.send_letter(self.peer, seal(&self.subject, content))
    }

    /// The next letter, if it has come or never will.
    pub(crate) fn try_read<T: Content>(&self, engine: &Engine) -> Option<Result<T>> {
        Some(engine.mailbox.take(self.peer, &self.subject)?.and_then(|body| open(&body)))
    }

    pub(crate) async fn read<T: Content>(&self, engine: &Engine) -> Result<T> {
        let letter = std::pin::pin!(until(|| self.try_read(engine)));
        mentioning(letter, || Mention::Letter(self.peer)).await
    }

    /// Writes `ours` and reads theirs. Either side's error is the result on both.
    pub(crate) async fn swap<T: Content>(
        &self,
        engine: &Engine,
        ours: Result<T>,
    ) -> Result<[T; 2]> {
        let written = self.write(engine, &ours);
        let theirs = self.read(engine).await;
        written.await?;
        Ok([ours?, theirs?])
    }
}
