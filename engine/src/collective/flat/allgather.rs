//! Allgather, of blocks of any lengths. Each rank's own block is in its place already.

use super::doublings;
use crate::collective::{
    memory::{Blocks, Scratch, Way},
    team::{Batch, Team},
};

/// Nothing is sent to the rank that is `complete` already.
pub async fn ring(team: Team<'_>, blocks: Blocks<'_>, complete: Option<usize>) {
    let mut batch = Batch::new(team);
    for step in 1..team.size() {
        if complete != Some(team.rank()) {
            batch.add_data(Way::In, team.before(1), blocks.get(team.before(step))).await;
        }
        if complete != Some(team.after(1)) {
            batch.add_data(Way::Out, team.after(1), blocks.get(team.before(step - 1))).await;
        }
        batch.finish().await;
    }
}

pub async fn bruck(team: Team<'_>, blocks: Blocks<'_>) {
    let size = team.size();
    let rotated = |count| (0..count).map(move |distance| team.after(distance));
    let start = |count| rotated(count).map(|rank| blocks.len(rank)).sum();
    let all = Scratch::new(blocks.total());
    blocks.shuttle(Way::Out, rotated(1), *all);
    for distance in doublings(size) {
        let count = distance.min(size - distance);
        let (out, into) =
            (all.part(0..start(count)), all.part(start(distance)..start(distance + count)));
        team.exchange(team.before(distance), out.buffer(), team.after(distance), into.buffer())
            .await;
    }
    blocks.shuttle(Way::In, rotated(size).skip(1), all.part(start(1)..all.len()));
}
