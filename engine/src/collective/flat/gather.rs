//! Gather and scatter, which mirror each other. `way` is how the data moves as the root sees it.

use super::doublings;
use crate::{
    Buffer,
    collective::{
        memory::{Blocks, Scratch, Way},
        team::{Batch, Team},
    },
};

/// The root deals with each rank directly. `own` is absent at a root that works in place.
pub async fn linear(
    team: Team<'_>,
    way: Way,
    own: Option<&Buffer>,
    blocks: Blocks<'_>,
    root: usize,
) {
    let mut batch = Batch::new(team);
    if team.rank() == root {
        for rank in (1..team.size()).map(|distance| team.after(distance)) {
            batch.add_block(way, rank, blocks.get(rank)).await;
        }
        match (own, way) {
            (Some(own), Way::In) => team.copy(&blocks.get(root), own),
            (Some(own), Way::Out) => team.copy(own, &blocks.get(root)),
            (None, _) => {}
        }
    } else if let Some(own) = own {
        batch.add_block(way.reversed(), root, own.clone()).await;
    }
    batch.finish().await;
}

/// A binomial tree, for blocks of one length.
pub async fn tree(team: Team<'_>, way: Way, own: &Buffer, blocks: Blocks<'_>, root: usize) {
    let (size, me, each) = (team.size(), team.before(root), own.len());
    let to_parent = me & me.wrapping_neg();
    let reach = if me == 0 { size } else { to_parent.min(size - me) };
    // SAFETY: it outlives its spans and transfers, which use it in turn.
    let subtree = unsafe { Scratch::new(team, reach * each) };
    let upward = async || match me {
        0 => blocks.shuttle(way, (0..size).map(|distance| team.after(distance)), *subtree),
        _ => team.transfer(way.reversed(), team.before(to_parent), subtree.buffer()).await,
    };
    match way {
        Way::In => subtree.block(0, each).load(own, 0),
        Way::Out => {
            upward().await;
            subtree.block(0, each).store(own, 0);
        }
    }
    let mut batch = Batch::new(team);
    for distance in doublings(reach).rev() {
        let branch = subtree.part(distance * each..reach.min(2 * distance) * each);
        batch.add(way, team.after(distance), branch.buffer()).await;
    }
    batch.finish().await;
    if way == Way::In {
        upward().await;
    }
}
