//! Meeting other worlds, and parting from them.
//!
//! Every meeting goes through a port: one leader knocks, the other welcomes it, and the two groups
//! then make an intercommunicator as any two would. Spawn and join only hand a port over.

mod connect;
mod join;
mod lobby;
mod names;
mod parting;
mod port;
mod spawn;

pub(crate) use lobby::Lobby;
pub use port::MAX_PORT_NAME;
pub use spawn::Program;
