//! What a finished operation reports.

use twill_matching::{Envelope, Pattern};

use crate::{Error, Result};

/// The message that a receive or probe matched. Other operations give [`Self::EMPTY`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// The sender's rank.
    pub source: u32,
    /// The message's tag.
    pub tag: i32,
    /// The number of bytes received, or for a probe, sent.
    pub bytes: usize,
    /// Whether the operation was cancelled, and so did nothing.
    pub cancelled: bool,
}

impl Status {
    /// No source, no tag and no bytes.
    pub const EMPTY: Self =
        Self { source: Pattern::ANY_SOURCE, tag: Pattern::ANY_TAG, bytes: 0, cancelled: false };

    #[inline(always)]
    pub(crate) fn of(Envelope { source, tag }: Envelope, bytes: usize) -> Self {
        Self { source, tag, bytes, cancelled: false }
    }
}

/// How an operation ended. A truncated receive has both a status and an error.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// What was matched.
    pub status: Status,
    /// What went wrong.
    pub error: Option<Error>,
}

impl Outcome {
    /// Success, with an empty status.
    pub const SUCCESS: Self = Self { status: Status::EMPTY, error: None };

    pub(crate) const CANCELLED: Self =
        Self { status: Status { cancelled: true, ..Status::EMPTY }, error: None };

    /// The error if there is one, and otherwise the status.
    #[inline(always)]
    pub fn to_result(&self) -> Result<Status> {
        match &self.error {
            None => Ok(self.status),
            Some(error) => Err(error.clone()),
        }
    }
}

impl From<Status> for Outcome {
    #[inline(always)]
    fn from(status: Status) -> Self {
        Self { status, error: None }
    }
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self { status: Status::EMPTY, error: Some(error) }
    }
}

impl From<Result<()>> for Outcome {
    fn from(result: Result<()>) -> Self {
        Self { status: Status::EMPTY, error: result.err() }
    }
}
