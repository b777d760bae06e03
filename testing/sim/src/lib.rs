//! Many Twill engines in one process, on a virtual network and clock that one seed drives.
//!
//! A [`Simulation`] runs an `async` closure once for each [`Rank`], with no threads. The seed picks
//! the [`Conditions`], the [`Layout`] and every delay, so a failure replays exactly. A run fails if
//! a rank panics or returns an error, if the ranks deadlock, or if anything is left over at the end.
//!
//! ```
//! use twill_sim::{Simulation, receive, seeds, send};
//!
//! for seed in seeds(0..10) {
//!     let run = Simulation::new(seed).ranks(5).run(async |rank| {
//!         let comm = rank.world().dup().await?;
//!         let sending = send(&comm, vec![comm.rank() as u8], (comm.rank() + 1) % 5, 0)?;
//!         let data = receive(&comm, 1, (comm.rank() + 4) % 5, 0)?.data().await?;
//!         sending.data().await?;
//!         Ok(data[0])
//!     });
//!     assert_eq!(run.results, [4, 0, 1, 2, 3]);
//! }
//! ```
//!
//! A program awaits where a real one would block: a blocking call that has to wait is a failure.

mod clock;
mod conditions;
mod costs;
mod failures;
mod launcher;
mod layout;
mod leaks;
mod message;
mod network;
mod panic_hook;
mod random;
mod rank;
mod scheduler;
mod simulation;

pub use conditions::{Conditions, Corruption, Fabric, Outages};
pub use costs::{Cost, creation_costs};
pub use failures::{FailureScenario, FailureStats};
pub use layout::Layout;
pub use message::{InFlight, receive, send};
pub use network::{Count, Fault, Traffic};
pub use random::Scenario;
pub use rank::Rank;
pub use simulation::{Failure, Run, Simulation, seeds};
