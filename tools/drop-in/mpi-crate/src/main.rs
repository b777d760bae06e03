//! A program that knows only the `mpi` crate.

use mpi::{collective::SystemOperation, request, topology::Color, traits::*};

fn main() {
    let universe = mpi::initialize().expect("MPI starts once");
    let world = universe.world();
    let (rank, size) = (world.rank(), world.size());
    let (next, before) = ((rank + 1) % size, (rank + size - 1) % size);

    let outgoing = vec![rank; 100_000];
    request::scope(|scope| {
        let send = world.process_at_rank(next).immediate_send(scope, &outgoing[..]);
        let (incoming, status) = world.any_process().receive_vec::<i32>();
        assert_eq!(status.source_rank(), before);
        assert!(incoming == vec![before; outgoing.len()]);
        send.wait();
    });

    let alike = world.split_by_color(Color::with_value(rank % 2)).expect("every rank has a color");
    let mut sum = -1;
    alike.all_reduce_into(&rank, &mut sum, SystemOperation::sum());
    assert_eq!(sum, (rank % 2..size).step_by(2).sum());
}
