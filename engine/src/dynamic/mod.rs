//! Meeting other worlds, and parting from them.
//!
//! Every meeting goes through a port: the two leaders exchange their cards, and the two groups
//! then make an intercommunicator as any two would. Spawn and join only hand a port over.

mod connect;
mod endpoint;
mod join;
mod lobby;
mod names;
mod parting;
mod port;
mod spawn;

pub(crate) use endpoint::Endpoints;
pub(crate) use lobby::Lobby;
pub use port::MAX_PORT_NAME;
pub use spawn::Program;
