//! Who the other processes are: their addresses, their cards, and groups of them.

mod card;
mod group;
mod sparse;
mod table;

pub(crate) use card::Card;
pub use group::Group;
pub use table::Address;
pub(crate) use table::ProcessTable;
