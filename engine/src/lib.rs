//! A message-passing engine for InfiniBand, RoCE and shared memory.
//!
//! [`init`] joins the job and gives its [`Universe`]. A [`Communicator`] from that sends, receives
//! and runs collectives. Start a program with `twill run -n 4 PROGRAM`, or alone as a world of one.
//!
//! ```
//! fn main() -> twill::Result<()> {
//!     let universe = twill::init()?;
//!     let world = universe.world();
//!     let next = (world.rank() + 1) % world.size();
//!     let mut token = [0];
//!     let status = world.sendrecv(&[world.rank()], next, &mut token, twill::ANY_SOURCE, 0)?;
//!     assert_eq!(token, [status.source]);
//!     universe.finalize()
//! }
//! ```

#[warn(missing_debug_implementations)]
mod api;
mod attribute;
mod buffer;
pub mod collective;
mod comm;
pub mod datatype;
mod diagnosis;
mod dpm;
mod error;
mod extensions;
#[doc(hidden)]
pub mod fallible;
mod ft;
mod group;
mod info;
mod init;
pub mod io;
pub mod op;
mod pt2pt;
pub mod raw;
mod rma;
pub mod topology;
mod worker;

pub use api::*;
pub use attribute::Attribute;
pub use buffer::{Buffer, Scatter};
pub use error::{Error, ErrorClass, Result};
pub use ft::Consensus;
pub use info::Info;
pub use raw::{
    ANY_SOURCE, ANY_TAG, Group, Likeness, MAX_TAG, Mode, NO_PROCESS, Program, RankRange,
    SendBuffer, Status,
};
pub use twill_macros::Data;
/// Makes a function of the world a test that plain `cargo test` runs on several ranks.
///
/// ```
/// #[twill::test(ranks = [1, 4], timeout = 10)]
/// fn every_rank_counts(world: &twill::Communicator) -> twill::Result<()> {
///     assert_eq!(world.allreduce_value(1, &twill::op::Op::SUM)?, world.size());
///     Ok(())
/// }
/// ```
///
/// `ranks` is one count or a list, and is 2 by default. The test fails if any rank panics or returns an
/// error, if the job deadlocks, or after `timeout` seconds, which are 60 by default. With
/// `&Communicator<Multiple>` as the parameter, threads may communicate. It needs no installed launcher.
pub use twill_macros::test;
pub use twill_transport::Kind as TransportKind;
