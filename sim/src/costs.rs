//! The messages and rounds that each kind of creation takes.

use twill::{Result, raw::Comm};

use crate::{Failure, Layout, Rank, Simulation, Traffic};

/// A kind of creation, and the traffic of one call by every rank.
pub type Cost = (&'static str, Traffic);

/// Makes one communicator in each way, on a calm network. It needs at least two ranks.
pub fn creation_costs(ranks: u32, layout: Layout) -> Result<Vec<Cost>, Failure> {
    let simulation = Simulation::new(0).ranks(ranks).layout(layout).calm().most_turns(u64::MAX);
    Ok(simulation.try_run(create_each)?.results.swap_remove(0))
}

async fn create_each(rank: Rank) -> Result<Vec<Cost>> {
    let (world, mut costs) = (rank.world(), Vec::new());
    let mut note = async |kind, made: Comm| {
        costs.push((kind, rank.settle().await));
        made
    };
    note("dup, idup", world.dup().await?).await;
    let half = world.split(Some(world.rank() % 2), 0).await?.expect("every rank has a colour");
    note("split", half).await;
    Ok(costs)
}
