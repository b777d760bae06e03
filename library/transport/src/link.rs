//! The sending side of a transport.

use crate::{Error, Header, Region, RemoteKey, Transfer, TransferId};

/// An ordered, reliable channel to one peer.
///
/// Once [`Self::advance`] reports it idle, what was sent arrives even if the link is dropped.
pub trait Link: Send {
    /// The sizes that suit this link. They do not change.
    fn limits(&self) -> Limits;

    /// Whether the peer should fetch a message in `buffer` with a get. That holds from
    /// [`Limits::min_get`] up, and below that while the link measures fragments to be slower.
    fn favours_get(&self, buffer: Region) -> bool {
        buffer.len >= self.limits().min_get
    }

    /// Whether a get of `remote` is a copy by the processors that is slower than a plain one.
    fn gets_through_kernel(&self, remote: RemoteKey) -> bool {
        let _ = remote;
        false
    }

    /// Sends a copy of one message, whose payload is at most [`Limits::max_payload`] bytes.
    fn send(&mut self, header: &Header, payload: &[u8]) -> Sent;

    /// As [`Self::send`], but `fill` writes the `len` bytes of payload in place. It is not called
    /// if the link is full.
    fn send_with(&mut self, header: &Header, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Sent;

    /// Sends the first of `messages` with one doorbell, and returns how many, each as if
    /// [`Sent::Done`]. A link that gains nothing by that takes none.
    fn send_chain(&mut self, messages: &mut dyn Iterator<Item = (&Header, &[u8])>) -> usize {
        let _ = messages;
        0
    }

    /// Starts a get, put or atomic. Any number may be started, and they complete in any order, each
    /// reported once by [`Self::advance`].
    ///
    /// # Safety
    /// The transfer's local region stays valid, and untouched by others if it is written, until its
    /// completion is reported or the link is dropped. Its remote key names memory that the peer
    /// keeps registered that long.
    unsafe fn start(&mut self, transfer: Transfer, id: TransferId) -> Result<(), Error> {
        let _ = (transfer, id);
        Err(Error::Refused("this transport only carries messages".into()))
    }

    /// Progresses buffered messages and transfers, and reports the transfers that completed.
    ///
    /// The engine calls it on every round of progress after [`Sent::Buffered`], [`Sent::Full`] or
    /// [`Self::start`], until it reports no work left. An error means that the link is dead.
    fn advance(
        &mut self,
        completed: &mut dyn FnMut(TransferId, Result<(), Error>),
    ) -> Result<Activity, Error>;
}

/// The result of a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Sent {
    /// It will arrive with no further call on this link.
    Done,
    /// The link took it, and needs [`Link::advance`] to pass it on.
    Buffered,
    /// The link did not take it: it is full, is not connected yet, or is dead.
    Full,
}

/// What [`Link::advance`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// There was progress, so it is too early to sleep.
    pub moved: bool,
    /// Buffered messages or transfers remain.
    pub unfinished: bool,
}

/// The sizes at which the engine changes protocol on a link, in bytes of payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The largest payload of one message, at least 64. Longer data goes in fragments of this size.
    pub max_payload: usize,
    /// The largest message worth sending before its receive is known. At most `max_payload`.
    pub eager: usize,
    /// The length from which a get always beats copying in fragments, or `usize::MAX`.
    pub min_get: usize,
}
