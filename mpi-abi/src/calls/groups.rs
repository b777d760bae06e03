//! Groups.

use crate::{
    argument::{HandleCell, Out},
    fault::Result,
    objects::{Members, Object},
};

pub fn group_size(group: &Members, size: Out) -> Result {
    size.set(group.raw.size())
}

pub fn group_rank(group: &Members, rank: Out) -> Result {
    rank.set_or_undefined(group.raw.rank())
}

pub fn group_free(group: HandleCell) -> Result {
    Members::free(group.get(), group.name)?;
    group.set(Members::null())
}
