//! Alltoall.

use super::doublings;
use crate::collective::{
    memory::{Blocks, Scratch, Way},
    team::{Batch, Team},
};

/// Each rank deals with each other directly, a few at a time. `send` is absent when in place.
pub async fn pairwise(team: Team<'_>, send: Option<Blocks<'_>>, receive: Blocks<'_>) {
    let Some(send) = send else { return swap(team, receive).await };
    let mut batch = Batch::new(team);
    for distance in 1..team.size() {
        let (to, from) = (team.after(distance), team.before(distance));
        batch.add_data(Way::In, from, receive.get(from)).await;
        batch.add_data(Way::Out, to, send.get(to)).await;
    }
    team.copy(&receive.get(team.rank()), &send.get(team.rank()));
    batch.finish().await;
}

/// Needs room for one block only. At each step, the ranks that add up to it meet.
async fn swap(team: Team<'_>, blocks: Blocks<'_>) {
    for step in 0..team.size() {
        let partner = (step + team.size() - team.rank()) % team.size();
        let block = blocks.get(partner);
        if partner != team.rank() && !block.is_empty() {
            let out = Scratch::new(block.len());
            out.load(&block, 0);
            team.exchange(partner, out.buffer(), partner, block).await;
        }
    }
}

/// A block travels the distance to its rank one bit at a time. All blocks have one length.
pub async fn bruck(team: Team<'_>, send: Blocks<'_>, receive: Blocks<'_>) {
    let (size, each) = (team.size(), receive.len(0));
    let [held, out, into] = [size, size / 2, size / 2].map(|blocks| Scratch::new(blocks * each));
    send.shuttle(Way::Out, (0..size).map(|distance| team.after(distance)), *held);
    let whole = held.buffer();
    for bit in doublings(size) {
        let moving = (0..size).filter(move |distance| distance & bit != 0);
        let len = moving.clone().count() * each;
        let (out, into) = (out.part(0..len), into.part(0..len));
        Blocks::Even(&whole, each).shuttle(Way::Out, moving.clone(), out);
        team.exchange(team.after(bit), out.buffer(), team.before(bit), into.buffer()).await;
        Blocks::Even(&whole, each).shuttle(Way::In, moving, into);
    }
    receive.shuttle(Way::In, (0..size).map(|distance| team.before(distance)), *held);
}
