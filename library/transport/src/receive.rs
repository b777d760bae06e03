//! The receiving side of a transport.

use std::{os::fd::RawFd, sync::Arc, time::Duration};

use crate::{
    Capabilities, Error, Header, Identity, Kind, Link, PeerAddress, ProcessName, Registry,
    SharedSegments, ShortMessage,
};

/// One process's endpoint on a fabric.
pub trait Transport: Send {
    /// Which transport this is.
    fn kind(&self) -> Kind;

    /// What it can do besides carrying messages.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// What a peer needs to connect here: at most 128 bytes, since PMI values are short.
    fn address(&self) -> Vec<u8>;

    /// Starts a link to `peer`. Until it is up, the link may answer [`Sent::Full`](crate::Sent).
    ///
    /// The engine holds one link to a peer at a time. Both sides may connect at once, and a peer
    /// may connect and send before this process knows of it or its world. [`Error::Unreachable`]
    /// makes the engine try the next transport.
    fn connect(&mut self, peer: &PeerAddress<'_>) -> Result<Box<dyn Link>, Error>;

    /// Delivers a bounded batch of arrivals, and returns whether anything happened.
    ///
    /// The engine spins on this, so with nobody connected it makes no system call. The sink may
    /// use this transport's links before it returns.
    fn poll(&mut self, sink: &mut dyn Sink) -> bool;

    /// Does the work that is too expensive for [`Self::poll`], such as accepting connections, and
    /// returns whether anything happened.
    ///
    /// The engine calls this every few milliseconds while busy, more often while it waits, and
    /// after every sleep.
    fn progress_slow(&mut self, sink: &mut dyn Sink) -> bool;

    /// Prepares to sleep.
    ///
    /// The engine then calls [`Self::poll`] and [`Self::progress_slow`] and retries its links once
    /// more, and sleeps only if nothing happened. Whatever that pass could not see must wake it: a
    /// message, a connection, free space on a link that was full, a transfer's completion. Other
    /// threads may go on using the transport and its links between this call and [`Self::disarm`].
    fn arm(&mut self) -> WakeSource;

    /// Undoes [`Self::arm`], so that peers stop paying for wake-ups.
    fn disarm(&mut self);

    /// Releases every descriptor and mapping held for `peer`. The engine has dropped its link.
    fn forget(&mut self, peer: ProcessName);

    /// Stops all traffic with `peer` for good, so that another transport can continue it with nothing
    /// lost or repeated. `None` if it cannot be continued.
    ///
    /// One side calls this when its link or [`Sink::lost`] reports [`Error::Unreachable`], and the other
    /// when it is told so. From then on the link takes nothing, refuses its transfers and reports that
    /// error. What the receipt covers is delivered by further polls.
    fn hand_off(&mut self, peer: ProcessName) -> Option<Handoff> {
        let _ = peer;
        None
    }

    /// Opens another endpoint on the same fabric, with a name and key of its own, for a few short
    /// messages. Whoever connects to it can reach neither this endpoint nor the process's memory.
    fn open_separate(&self, identity: Identity) -> Result<Box<dyn Transport>, Error> {
        let _ = identity;
        Err(Error::Absent { kind: self.kind(), reason: "it has only one endpoint".into() })
    }

    /// Opens the endpoint of one more virtual communication interface (VCI) of this process. It has
    /// this one's identity, settings and capabilities and an address of its own, and only the same
    /// VCI of a peer connects to it. Messages on the two write no memory in common.
    fn open_vci(&self) -> Result<Box<dyn Transport>, Error> {
        Err(Error::Absent { kind: self.kind(), reason: "it has only one VCI".into() })
    }

    /// The registry for remote access, if [`Capabilities::remote_access`] is set.
    fn registry(&self) -> Option<Arc<dyn Registry>> {
        None
    }

    /// The shared segments of a node, if [`Capabilities::maps_memory`] is set.
    fn shared_segments(&self) -> Option<Arc<dyn SharedSegments>> {
        None
    }
}

/// Messages with their payloads, in the order in which they were sent.
pub type Messages = Vec<(Header, Vec<u8>)>;

/// How far the traffic with a peer had come at [`Transport::hand_off`].
pub struct Handoff {
    /// Tells the peer which of its messages have arrived.
    pub receipt: u64,
    /// Given the peer's receipt, returns the messages that the link took and that did not arrive.
    pub undelivered: Box<dyn FnOnce(u64) -> Messages + Send>,
}

/// Where a transport puts what it receives.
pub trait Sink {
    /// Takes one message, which is then consumed whatever the result.
    fn deliver(&mut self, from: ProcessName, header: &Header, payload: &[u8]) -> Flow;

    /// Takes messages from the front of `run`, at least one unless it is empty, and returns how
    /// many. A sink can do once for all of them what [`Self::deliver`] does for each.
    fn deliver_run(&mut self, from: ProcessName, run: &[ShortMessage]) -> (usize, Flow) {
        let pauses =
            |it: &ShortMessage| self.deliver(from, &it.header, it.payload()) == Flow::Pause;
        run.iter().position(pauses).map_or((run.len(), Flow::Continue), |at| (at + 1, Flow::Pause))
    }

    /// Reports that `peer` is gone, after all that it sent whole has been delivered. A peer that
    /// dropped its link or its transport cleanly is not reported.
    fn lost(&mut self, peer: ProcessName, error: Error);
}

/// Whether a poll should look for another message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Go on.
    Continue,
    /// Return now: a caller waits for this very message, and looking further costs a cache miss.
    Pause,
}

/// What a sleeping process waits for on behalf of one transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WakeSource {
    /// Becomes readable when there is work. It stays open as long as the transport.
    pub descriptor: Option<RawFd>,
    /// The longest that the sleep may last.
    pub limit: Option<Duration>,
}
