//! Who the other processes are: their addresses, their cards, and groups of them.

mod algebra;
mod card;
mod group;
mod node;
mod roster;
mod sparse;
mod table;

pub use algebra::{Likeness, RankRange};
pub(crate) use card::Card;
pub use group::Group;
pub(crate) use roster::Roster;
pub use table::Address;
pub(crate) use table::{Peer, ProcessTable};
