//! Each rank draws a ticket from a counter at rank 0, which takes no part in that.

use twill::{Lock, op::Op};

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let mut counter = world.window::<u32>(1)?;
    let ticket = counter.locked(0, Lock::Shared, |epoch| epoch.fetch_and_op(1, 0, 0, &Op::SUM))?;
    let mut tickets = world.allgather_vec(&ticket)?;
    tickets.sort_unstable();
    assert!(tickets.into_iter().eq(0..world.size()));
    counter.free()?;
    universe.finalize()
}
