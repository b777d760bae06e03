//! The even and the odd ranks each get a communicator, and so does each node.

use twill::op::Op;

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let half = world.split(Some(world.rank() % 2), 0)?.expect("every rank has a colour");
    assert_eq!(half.allreduce_value(world.rank(), &Op::MIN)?, world.rank() % 2);
    let node = world.split_by_node(0)?.expect("every rank is on a node");
    println!("rank {} is one of {} on {}", world.rank(), node.size(), universe.processor_name());
    universe.finalize()
}
