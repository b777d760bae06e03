//! A message and a reduction are awaited. Any executor will do.

use twill::op::Op;

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let (rank, size) = (world.rank(), world.size());
    pollster::block_on(async {
        let received = world.futures().recv(vec![0; 2], twill::ANY_SOURCE, 0);
        let total = world.futures().allreduce_in_place(1, &Op::SUM);
        world.futures().send([rank, rank], (rank + 1) % size, 0).await?;
        let (data, status) = received.await?;
        assert_eq!((data, total.await?), (vec![status.source; 2], size));
        Ok::<_, twill::Error>(())
    })?;
    universe.finalize()
}
