//! A reliable connection (RC) with a busy peer, for both directions: its sending side.
//!
//! Messages move onto it after a [`FrameType::Open`] has been acknowledged, and back after a
//! [`FrameType::Close`], so the peer can keep their order. Each stays here until the peer's adapter has
//! acknowledged it. If the connection fails, the rest go again by datagram.

mod lock;
mod messages;
mod send_buffers;
mod send_queue;

use std::{
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Acquire},
    },
};

pub use lock::LinkLock;
pub use send_buffers::{SendBuffer, SendBuffers};
pub use send_queue::{Finished, InFlight, Memory, Request, SendQueue};
use twill_transport::ProcessName;

use crate::{
    control::Command,
    device::CompletionError,
    resources::Resources,
    stream::{Flags, Path, Status},
    sys,
    wire::FrameType,
};

/// What a link shares with the control thread, which locks it between the engine's calls.
#[repr(align(128))]
pub struct Connection {
    pub sender: LinkLock<Sender>,
    pub id: u64,
    /// The credits that the peer has granted in all.
    pub granted: AtomicU64,
    /// Set by the control thread when it finds the link in use: the link does the probing itself.
    pub is_probe_due: AtomicBool,
}

pub struct Sender {
    /// One for each lane. The first carries messages, puts and atomics. Empty once it has closed.
    pub queues: Vec<SendQueue>,
    /// What has completed, for the link's transfers.
    pub finished: Vec<Finished>,
    pub mode: Mode,
    pub failure: Option<Failure>,
    /// The link has used atomics, so a window's lock may depend on this connection.
    pub has_atomics: bool,
    /// The peer has been told that it may close it, so no first atomic may use it.
    pub is_offered: bool,
    peer: ProcessName,
    id: u64,
    /// The credits that were given back, and whether none has been requested since.
    returned: u64,
    has_returned: bool,
    /// The sleep for which the completion queues were last armed.
    armed_for: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It carries transfers. Messages go by datagram until the peer grants credit.
    Transfers,
    /// Messages wait until the stream is acknowledged up to this position.
    Opening(u32),
    Messages,
    /// Nothing more is posted, and messages wait.
    Draining,
    Closed,
}

pub struct Failure {
    /// It names both ports.
    pub reason: String,
    /// The path that has died, if that is the cause. Otherwise another would fail too.
    pub path: Option<Path>,
}

impl Connection {
    pub fn new(peer: ProcessName, id: u64, queues: Vec<SendQueue>) -> Arc<Self> {
        let sender = Sender {
            queues,
            finished: Vec::new(),
            mode: Mode::Transfers,
            failure: None,
            has_atomics: false,
            is_offered: false,
            peer,
            id,
            returned: 0,
            has_returned: false,
            armed_for: 0,
        };
        Arc::new(Self {
            sender: LinkLock::new(sender),
            id,
            granted: 0.into(),
            is_probe_due: false.into(),
        })
    }
}

impl Sender {
    pub fn is_open(&self) -> bool {
        !matches!(self.mode, Mode::Draining | Mode::Closed)
    }

    /// A count that grows with every message and transfer.
    pub fn uses(&self) -> u64 {
        self.queues.iter().map(SendQueue::uses).sum()
    }

    /// Makes the next completion wake the engine, if it is going to sleep. Poll after this.
    pub fn arm_for_sleep(&mut self, resources: &Resources) {
        // Pairs with the release in `Transport::arm`, after which no earlier notification is taken.
        let sleep = resources.sleep.load(Acquire);
        if sleep != 0 && sleep != self.armed_for {
            self.armed_for = sleep;
            self.on_each_queue(resources, "notification", |queue| queue.arm());
        }
    }

    /// Checks that the peer is still there. A later [`Self::poll_completions`] has the answer.
    pub fn probe(&mut self, resources: &Resources) {
        self.on_each_queue(resources, "a probe", SendQueue::probe);
    }

    fn on_each_queue(
        &mut self,
        resources: &Resources,
        what: &str,
        act: fn(&mut SendQueue) -> std::io::Result<()>,
    ) {
        for lane in 0..self.queues.len() {
            if let (None, Err(error)) = (&self.failure, act(&mut self.queues[lane])) {
                self.fail(resources, lane, true, format_args!("{what} failed: {error}"));
            }
        }
    }

    /// Takes the waiting completions, and returns whether there were any.
    pub fn poll_completions(&mut self, resources: &Resources) -> bool {
        let mut moved = false;
        for lane in 0..self.queues.len() {
            match self.queues[lane].poll(&mut self.finished) {
                Ok(any) => moved |= any,
                Err(error) => {
                    let status = error
                        .get_ref()
                        .and_then(|it| it.downcast_ref::<CompletionError>())
                        .map(|it| it.status);
                    let is_path = status.is_none_or(|it| {
                        matches!(it, sys::IBV_WC_RETRY_EXC_ERR | sys::IBV_WC_WR_FLUSH_ERR)
                    });
                    // A port that has just gone down may fail a request with any status.
                    let rail = &resources.rails[self.queues[lane].path.here()];
                    let is_path = is_path || self.failure.is_none() && rail.is_down();
                    moved |= self.failure.is_none();
                    // The peer's word of a fault may come first, and says less.
                    if let (false, Some(Failure { reason, path: None })) =
                        (is_path, &mut self.failure)
                    {
                        *reason = rail.describe_failure(&self.queues[lane].port, &error);
                    }
                    self.fail(resources, lane, is_path, error);
                }
            }
        }
        moved
    }

    /// Stops posting, and has the control thread close the connection.
    #[cold]
    pub fn fail(&mut self, resources: &Resources, lane: usize, is_path: bool, cause: impl Display) {
        let (None, Some(queue)) = (&self.failure, self.queues.get(lane)) else { return };
        let reason = resources.rails[queue.path.here()].describe_failure(&queue.port, cause);
        tracing::debug!(peer = %self.peer, reason, "connection failed");
        self.failure = Some(Failure { reason, path: is_path.then_some(queue.path) });
        self.drain();
        resources.commands.push(Command::Close(self.peer, self.id));
    }

    pub fn drain(&mut self) {
        self.mode = if self.mode == Mode::Closed { Mode::Closed } else { Mode::Draining };
        self.queues.iter_mut().for_each(|queue| queue.inline_until = 0);
    }

    /// Ends this side once all its requests have completed, or at once if it has failed or `aborts`.
    /// Returns the queue pairs, which the peer may go on using, and the frame that it was sent.
    pub fn close(
        &mut self,
        resources: &Resources,
        aborts: bool,
    ) -> Option<(Vec<SendQueue>, FrameType)> {
        self.drain();
        self.poll_completions(resources);
        let aborts = aborts || self.failure.is_some();
        if !aborts && !self.queues.iter().all(SendQueue::is_acknowledged) {
            self.probe(resources);
            return None;
        }
        let mut queues = std::mem::take(&mut self.queues);
        if aborts {
            queues.iter_mut().for_each(|queue| queue.abort(&mut self.finished));
        }
        if queues[0].has_atomic() {
            let cause = self.failure.take().map_or("the connection failed".into(), |it| it.reason);
            let reason = format!("{cause}, with an atomic in flight that cannot be repeated");
            self.failure = Some(Failure { reason, path: None });
        }
        let kind = match (&self.failure, aborts) {
            (Some(Failure { path: None, .. }), _) => FrameType::Fatal,
            (_, true) => FrameType::Abort,
            (_, false) => FrameType::Close,
        };
        let mut datagrams = resources.datagrams.lock();
        let (arrived, rest) = queues[0].unacknowledged_messages();
        datagrams.send_control(self.peer, kind.about(self.id, arrived), &[]);
        for &(header, payload) in &rest {
            datagrams.send(self.peer, &header, payload.len(), &mut |space| {
                space.copy_from_slice(payload)
            });
        }
        // While it is unacknowledged, no other transport takes over what the peer may have had already.
        if !rest.is_empty() {
            datagrams.send_control(self.peer, kind.about(self.id, arrived), &[]);
        }
        datagrams.connections.remove(&self.peer);
        datagrams.set_flags(self.peer, Flags::IS_CONNECTED, false);
        match &self.failure {
            Some(Failure { reason, path: None }) => {
                datagrams.end(self.peer, Status::Failed, reason.clone())
            }
            Some(Failure { path: Some(path), .. }) => {
                datagrams.set_flags(self.peer, Flags::IS_SUSPECT, true);
                if let Some((node, _)) = datagrams.streams.node(self.peer) {
                    node.doubt(*path);
                }
            }
            None => {}
        }
        drop(datagrams);
        queues.iter_mut().for_each(SendQueue::release_buffers);
        self.mode = Mode::Closed;
        Some((queues, kind))
    }
}
