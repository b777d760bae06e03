//! Files (MPI 4.1, chapter 14). [`Communicator::open`](crate::Communicator::open) opens one.
//!
//! Twill takes no file lock, makes no side file, and never writes back bytes that it has read.

// | file | concern |
// |---|---|
// | `file`, `open` | a file's state, and the collective calls that change it |
// | `agreement` | the reduction by which members learn of each other's errors |
// | `hints`, `mode` | what a program chooses when it opens a file |
// | `view`, `tiling`, `representation` | where data lies in a file, and in what form |
// | `access` | one read or write, from its file pointer to its status |
// | `direct`, `aggregation` | a rank's own system calls, and two-phase access |
// | `bytes` | the memory that both move data between |
// | `server` | the shared file pointer and the locks of atomic mode, at rank 0 |
// | `storage`, `lustre`, `thread` | system calls, stripes, and the thread that makes slow calls |

mod access;
mod aggregation;
mod agreement;
mod bytes;
mod direct;
mod file;
mod hints;
mod lustre;
mod mode;
mod open;
mod representation;
mod server;
mod storage;
mod thread;
mod tiling;
mod view;

pub use access::At;
pub use mode::Mode;
pub use open::delete;
pub use representation::{Conversion, Items, ItemsMut, Representation};
pub(crate) use server::Files;
pub use view::View;

/// What [`raw`](crate::raw) exports.
pub(crate) mod exports {
    pub use super::{
        access::{Direction, Transfer},
        file::File,
    };
}
