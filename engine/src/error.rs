//! The engine's errors, sorted into the MPI standard's classes.

use std::fmt;

/// The result of a call on the engine.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What failed, with which value, and what to do about it.
///
/// It is one pointer wide, so that a `Result` costs the message path nothing.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.1)]
pub struct Error(Box<(ErrorClass, String)>);

impl Error {
    /// An error of `class` that reads `message`.
    #[cold]
    pub fn new(class: ErrorClass, message: impl fmt::Display) -> Self {
        Self(Box::new((class, message.to_string())))
    }

    /// The kind of error.
    #[doc(alias = "MPI_Error_class")]
    pub fn class(&self) -> ErrorClass {
        self.0.0
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.class())
    }
}

/// Returns an error of the given class, with a message as for `format!`.
macro_rules! fail {
    ($class:ident, $($message:tt)*) => {
        return Err($crate::Error::new($crate::ErrorClass::$class, format_args!($($message)*)))
    };
}
pub(crate) use fail;

/// The kinds of [`Error`]. Each stands for the `MPI_ERR_` class of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorClass {
    /// Permission for a file was denied, or its mode does not allow reading.
    Access,
    /// A file's mode contradicts itself.
    Amode,
    /// An argument that no other class covers is wrong.
    Arg,
    /// A name cannot be that of a regular file.
    BadFile,
    /// A buffer is invalid, or the attached buffer is full.
    Buffer,
    /// The communicator is of the wrong kind.
    Comm,
    /// A data representation could not convert data.
    Conversion,
    /// A count or length is wrong.
    Count,
    /// A displacement in a window is negative.
    Disp,
    /// A grid's dimensions are wrong.
    Dims,
    /// A data representation of this name exists already.
    DupDatarep,
    /// A file that was to be new exists.
    FileExists,
    /// A file is busy.
    FileInUse,
    /// A group is unfit for the call.
    Group,
    /// An info key is empty or too long.
    InfoKey,
    /// An info value is too long.
    InfoValue,
    /// A peer sent something that this version of Twill cannot have sent.
    Intern,
    /// Reading or writing a file failed, or a view is invalid.
    Io,
    /// No port is published under the service name.
    Name,
    /// Memory or another resource ran out.
    NoMem,
    /// The file system is full.
    NoSpace,
    /// A file or its directory does not exist.
    NoSuchFile,
    /// Members disagree about a collective call on a file.
    NotSame,
    /// The reduction does not apply to the type.
    Op,
    /// A setting, the launcher or the system has failed.
    Other,
    /// A port is malformed or stale.
    Port,
    /// A peer died or cannot be reached.
    ProcFailed,
    /// A process that could have sent to a wildcard receive died. The receive is still posted.
    ProcFailedPending,
    /// A disk quota is used up.
    Quota,
    /// A rank is out of range.
    Rank,
    /// A file or its file system is read-only.
    ReadOnly,
    /// A request is in the wrong state.
    Request,
    /// The communicator was revoked.
    Revoked,
    /// Memory cannot be attached to a window.
    RmaAttach,
    /// The window is of the wrong kind.
    RmaFlavor,
    /// An access reaches outside its window.
    RmaRange,
    /// The ranks cannot share memory.
    RmaShared,
    /// A call does not suit the epoch that its window is in.
    RmaSync,
    /// A root is out of range.
    Root,
    /// A service name cannot be published or removed.
    Service,
    /// Processes could not be spawned.
    Spawn,
    /// A tag is out of range.
    Tag,
    /// The communicator lacks the topology that the call needs.
    Topology,
    /// A message is longer than its receive buffer.
    Truncate,
    /// A datatype is unfit for the call.
    Type,
    /// No data representation has this name.
    UnsupportedDatarep,
    /// Twill does not implement this.
    UnsupportedOperation,
}

impl From<twill_transport::Error> for Error {
    fn from(error: twill_transport::Error) -> Self {
        use twill_transport::Error::{Lost, Unreachable};
        match error {
            Lost { .. } | Unreachable { .. } => Self::new(ErrorClass::ProcFailed, error),
            _ => Self::new(ErrorClass::Other, error),
        }
    }
}

impl From<twill_transport::settings::SettingError> for Error {
    fn from(error: twill_transport::settings::SettingError) -> Self {
        Self::new(ErrorClass::Other, error)
    }
}

impl From<twill_bootstrap::Error> for Error {
    fn from(error: twill_bootstrap::Error) -> Self {
        Self::new(ErrorClass::Other, error)
    }
}
