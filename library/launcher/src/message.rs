//! The messages between a coordinator and its hosts.

use std::{ffi::OsString, fmt};

use serde::{Deserialize, Serialize};
use signal_hook::low_level::signal_name;
use twill_diagnosis::{JobId, Query};

use crate::{Launch, Machine};

/// A host's index in its job's list.
pub type HostId = usize;

/// A process of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId {
    /// Its world, counted from 0 in order of launch.
    pub world: u32,
    /// Its rank there.
    pub rank: u32,
}

/// Where a process's standard input comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Input {
    /// It is empty.
    Nothing,
    /// It is the host's own.
    Inherited,
    /// It comes in [`Order::Input`].
    Relayed,
}

/// Which of the variables of [`Order::Prepare`] a process gets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Inherits {
    /// Every one.
    #[default]
    All,
    /// Those with other names than these.
    AllBut(Vec<OsString>),
    /// None.
    Nothing,
}

impl Inherits {
    pub(crate) fn includes(&self, name: &OsString) -> bool {
        match self {
            Self::All => true,
            Self::AllBut(names) => !names.contains(name),
            Self::Nothing => false,
        }
    }
}

/// Where processes' standard output and error go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    /// To the host's own.
    Inherited,
    /// Into [`Report::Output`].
    Relayed,
    /// Likewise, with standard output a terminal, so that programs write each line at once.
    RelayedToTerminal,
}

/// One of a process's two outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output.
    Out,
    /// Standard error.
    Err,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// With this status.
    Status(u8),
    /// By this signal.
    Signal(i32),
}

impl fmt::Display for Exit {
    /// A predicate, such as "exited with status 3".
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Status(status) => write!(f, "exited with status {status}"),
            Self::Signal(signal) => {
                write!(f, "was killed by signal {signal}")?;
                signal_name(signal).map_or(Ok(()), |name| write!(f, " ({name})"))
            }
        }
    }
}

/// What a process's environment says about its place in its world.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The number of processes in the world.
    pub size: u32,
    /// How many of them precede it on its node.
    pub local_rank: u32,
    /// How many are on its node.
    pub local_size: u32,
    /// Whether the world has parents.
    pub is_spawned: bool,
}

/// From the coordinator to a host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// Gives later processes these variables and this kind of output.
    Prepare(Vec<(OsString, OsString)>, Output),
    /// Starts a process.
    Start {
        /// Its world and rank.
        id: ProcessId,
        /// What it runs.
        launch: Box<Launch>,
        /// Where it is in its world.
        position: Position,
        /// Which variables of [`Order::Prepare`] it gets.
        inherits: Inherits,
        /// The CPUs that it is bound to. With none, it is not bound.
        cpus: Vec<u32>,
        /// Its standard input.
        input: Input,
    },
    /// Sends a process one PMI line.
    Reply(ProcessId, String),
    /// Sends a process the [`Order::Notice`]s from now on.
    Subscribe(ProcessId),
    /// Ends that for the processes of a world.
    Unsubscribe(u32),
    /// Sends one PMI line to every process that has subscribed.
    Notice(String),
    /// Drops the cached values of a world's key-value store, which has changed or is gone.
    Invalidate(u32),
    /// Signals a process and its children.
    Signal(ProcessId, i32),
    /// Queries a job's ranks on the host. The reply is [`Report::Snapshot`] with the same number.
    QueryRanks(u64, JobId, Query),
    /// More standard input, or with no bytes its end. The reply is [`Report::InputTaken`] or
    /// [`Report::InputClosed`].
    Input(Vec<u8>),
    /// Stops or resumes reading output, for when the launcher's buffer is full.
    Throttle(bool),
    /// Checks both directions of the connection. The reply is [`Report::Pong`].
    Ping,
}

/// From a host to the coordinator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// The host can take orders.
    Ready(Machine),
    /// A process could not be started. This is its last report.
    NotStarted {
        /// The process.
        id: ProcessId,
        /// The status that a shell would give.
        status: u8,
        /// The cause.
        reason: String,
    },
    /// A process sent one PMI line.
    Request(ProcessId, String),
    /// A process wrote something.
    Output(ProcessId, Stream, Vec<u8>),
    /// A process ended. Its children may still write.
    Exited(ProcessId, Exit),
    /// The last report about a process.
    Closed(ProcessId),
    /// An encoded [`Snapshot`](twill_diagnosis::Snapshot) of the host's ranks, or nothing on
    /// failure.
    Snapshot(u64, Vec<u8>),
    /// The host can take more standard input.
    InputTaken,
    /// No process of the host reads standard input any more.
    InputClosed,
    /// The reply to an [`Order::Ping`].
    Pong,
    /// A warning about the children of a process that has ended.
    Leftovers(ProcessId, String),
}

impl Report {
    /// The first report of a host on this machine.
    pub fn ready() -> Self {
        Self::Ready(Machine::here())
    }

    /// The process that it is about, if any.
    pub fn process(&self) -> Option<ProcessId> {
        match *self {
            Self::NotStarted { id, .. }
            | Self::Request(id, _)
            | Self::Output(id, ..)
            | Self::Exited(id, _)
            | Self::Closed(id)
            | Self::Leftovers(id, _) => Some(id),
            Self::Ready(_)
            | Self::Snapshot(..)
            | Self::InputTaken
            | Self::InputClosed
            | Self::Pong => None,
        }
    }
}
