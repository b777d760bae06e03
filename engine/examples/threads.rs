//! Two threads of each rank reduce at once, each on a communicator of its own.

use twill::op::Op;

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init_multiple()?;
    let comms = [universe.world().dup()?, universe.world().dup()?];
    std::thread::scope(|threads| {
        for (comm, weight) in comms.iter().zip(1..) {
            threads.spawn(move || {
                assert_eq!(comm.allreduce_value(weight, &Op::SUM), Ok(weight * comm.size()))
            });
        }
    });
    universe.finalize()
}
