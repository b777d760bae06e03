//! Sorts keys that are spread over the ranks: each rank gets those between two splitters.

use twill::op::Op;

const EACH: usize = 10_000;

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let (mut random, size) = (fastrand::Rng::with_seed(world.rank().into()), world.size() as usize);
    let mut keys: Vec<u64> = (0..EACH).map(|_| random.u64(..)).collect();
    keys.sort_unstable();

    let samples: Vec<_> = (0..size).map(|index| keys[index * EACH / size]).collect();
    let mut samples = world.allgather_vec(&samples)?;
    samples.sort_unstable();
    let splitters: Vec<_> = samples.into_iter().step_by(size).skip(1).collect();
    let mut counts = vec![0; size];
    keys.iter().for_each(|key| counts[splitters.partition_point(|it| it <= key)] += 1);
    let (mut keys, _) = world.alltoall_vec(&keys, &counts)?;
    keys.sort_unstable();

    let before = world.exscan_value(keys[keys.len() - 1], &Op::MAX)?;
    assert!(before <= Some(keys[0]));
    assert_eq!(world.allreduce_value(keys.len(), &Op::SUM)?, EACH * size);
    universe.finalize()
}
