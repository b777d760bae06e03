//! Each collective on a team: it asks the table, and runs the algorithm that it names.
//!
//! Algorithms by levels come back here for each level, so their futures are boxed.

use super::{
    flat::{self, reduce::Vectors},
    levels,
    memory::{Blocks, Scratch, Way},
    select::{Algorithm, Kind},
    shared::{self, Desk},
    team::Team,
};
use crate::{Buffer, op::Reduction};

/// What to run, which for [`Algorithm::Shared`] comes with the buffers.
enum Plan<'a> {
    Shared(Desk<'a>),
    Other(Algorithm),
}

/// `reduction` is the operation, if there is one.
#[inline(always)]
async fn plan<'a>(
    team: Team<'a>,
    kind: Kind,
    bytes: usize,
    reduction: Option<&Reduction>,
) -> Plan<'a> {
    match choose(team, kind, bytes, reduction, true) {
        Algorithm::Shared => match Desk::take(team, bytes).await {
            Some(desk) => {
                team.note_run(kind, Algorithm::Shared);
                Plan::Shared(desk)
            }
            None => Plan::Other(team.note_run(kind, choose(team, kind, bytes, reduction, false))),
        },
        algorithm => Plan::Other(team.note_run(kind, algorithm)),
    }
}

/// The desk that [`plan`] would give, if it would not have to ask for a board.
#[inline(always)]
fn ready_desk<'a>(
    team: Team<'a>,
    kind: Kind,
    bytes: usize,
    reduction: Option<&Reduction>,
) -> Option<Desk<'a>> {
    match choose(team, kind, bytes, reduction, true) {
        Algorithm::Shared => Desk::if_seated(team, bytes),
        _ => None,
    }
}

#[inline(always)]
fn choose(
    team: Team<'_>,
    kind: Kind,
    bytes: usize,
    reduction: Option<&Reduction>,
    may_share: bool,
) -> Algorithm {
    let commutes = reduction.is_none_or(Reduction::commutes);
    let fits = reduction.is_none_or(|reduction| reduction.unit() <= shared::LARGEST_UNIT);
    team.choose(kind, bytes, commutes, may_share && fits)
}

#[inline(always)]
pub(super) fn barrier_now(team: Team<'_>) -> bool {
    let Some(desk) = ready_desk(team, Kind::Barrier, 0, None) else { return false };
    shared::barrier_now(desk);
    true
}

#[inline(always)]
pub(super) fn allreduce_now(team: Team<'_>, vectors: Vectors<'_>) -> bool {
    match ready_desk(team, Kind::Allreduce, vectors.len(), Some(vectors.reduction)) {
        Some(desk) if vectors.len() != 0 => shared::allreduce_now(desk, vectors),
        _ => false,
    }
}

pub(super) async fn barrier(team: Team<'_>) {
    if team.size() == 1 {
        return;
    }
    match plan(team, Kind::Barrier, 0, None).await {
        Plan::Shared(desk) => shared::barrier(desk).await,
        Plan::Other(Algorithm::Levels) => levels::barrier(team).await,
        Plan::Other(_) => flat::dissemination(team).await,
    }
}

pub(super) async fn bcast(team: Team<'_>, buffer: &Buffer, root: usize) {
    if team.size() == 1 || buffer.is_empty() {
        return;
    }
    match plan(team, Kind::Bcast, buffer.len(), None).await {
        Plan::Shared(desk) => shared::bcast(desk, buffer, root).await,
        Plan::Other(Algorithm::Levels) => levels::bcast(team, buffer, root).await,
        Plan::Other(Algorithm::Ring) => Box::pin(flat::bcast::ring(team, buffer, root)).await,
        Plan::Other(_) => flat::bcast::tree(team, buffer, root).await,
    }
}

/// A gather or scatter of blocks of one length. `own` is absent at a root that works in place.
pub(super) async fn gather(
    team: Team<'_>,
    way: Way,
    own: Option<&Buffer>,
    whole: &Buffer,
    root: usize,
) {
    let each = match own {
        Some(own) if team.rank() != root => own.len(),
        _ => whole.len() / team.size(),
    };
    let blocks = Blocks::Even(whole, each);
    let kind = if way == Way::In { Kind::Gather } else { Kind::Scatter };
    let algorithm = team.note_run(kind, team.choose(kind, each, true, false));
    if algorithm == Algorithm::Linear || each == 0 {
        return flat::gather::linear(team, way, own, blocks, root).await;
    }
    // These move the root's block like any other, so it goes through a copy of the right length.
    let spare = Scratch::new(if team.rank() == root { each } else { 0 });
    let stand_in = spare.buffer();
    let at_root = own.filter(|_| team.rank() == root);
    let block = own.filter(|_| team.rank() != root).unwrap_or(&stand_in);
    if team.rank() == root && way == Way::In {
        team.copy(block, at_root.unwrap_or(&blocks.get(root)));
    }
    match algorithm {
        Algorithm::Levels => levels::gather(team, way, block, blocks, root).await,
        _ => flat::gather::tree(team, way, block, blocks, root).await,
    }
    if let (Some(own), Way::Out) = (at_root, way) {
        team.copy(own, block);
    }
}

/// Each rank's own block is in its place already.
pub(super) async fn allgather(team: Team<'_>, blocks: Blocks<'_>) {
    let total = blocks.total();
    if team.size() == 1 || total == 0 {
        return;
    }
    match plan(team, Kind::Allgather, total, None).await {
        Plan::Shared(desk) => shared::allgather(desk, blocks).await,
        Plan::Other(Algorithm::Levels) => levels::allgather(team, blocks).await,
        Plan::Other(Algorithm::Bruck) => flat::allgather::bruck(team, blocks).await,
        Plan::Other(_) => flat::allgather::ring(team, blocks, None).await,
    }
}

/// `send` is absent when in place.
pub(super) async fn alltoall(team: Team<'_>, send: Option<Blocks<'_>>, receive: Blocks<'_>) {
    let from = send.unwrap_or(receive);
    let plan = match (from, receive) {
        (Blocks::Even(_, sent), Blocks::Even(_, each))
            if sent == each && each != 0 && team.size() > 1 =>
        {
            plan(team, Kind::Alltoall, each, None).await
        }
        _ => Plan::Other(team.note_run(Kind::Alltoall, Algorithm::Pairwise)),
    };
    match plan {
        Plan::Shared(desk) => shared::alltoall(desk, send, receive).await,
        Plan::Other(Algorithm::Levels) => levels::alltoall(team, from, receive).await,
        Plan::Other(Algorithm::Bruck) => flat::alltoall::bruck(team, from, receive).await,
        Plan::Other(_) => flat::alltoall::pairwise(team, send, receive).await,
    }
}

/// Only the root has an output.
pub(super) async fn reduce(team: Team<'_>, vectors: Vectors<'_>, root: usize) {
    if team.size() == 1 || vectors.len() == 0 {
        return vectors.output.copy_from(vectors.input);
    }
    match plan(team, Kind::Reduce, vectors.len(), Some(vectors.reduction)).await {
        Plan::Shared(desk) => shared::reduce(desk, vectors).await,
        Plan::Other(Algorithm::Levels) => levels::reduce(team, vectors, root).await,
        Plan::Other(Algorithm::Tree) => flat::reduce::tree(team, vectors, root).await,
        Plan::Other(_) => Box::pin(flat::reduce::rabenseifner_to(team, vectors, root)).await,
    }
}

pub(super) async fn allreduce(team: Team<'_>, vectors: Vectors<'_>) {
    if team.size() == 1 || vectors.len() == 0 {
        return vectors.output.copy_from(vectors.input);
    }
    match plan(team, Kind::Allreduce, vectors.len(), Some(vectors.reduction)).await {
        Plan::Shared(desk) => shared::allreduce(desk, vectors).await,
        Plan::Other(Algorithm::Levels) => levels::allreduce(team, vectors).await,
        Plan::Other(Algorithm::Doubling) => flat::reduce::doubling(team, vectors).await,
        Plan::Other(Algorithm::Ring) => Box::pin(flat::reduce::ring(team, vectors)).await,
        Plan::Other(_) => Box::pin(flat::reduce::rabenseifner(team, vectors)).await,
    }
}

/// `output` may overlap `input`, all of which is read before any of it is written.
pub(super) async fn reduce_scatter(
    team: Team<'_>,
    input: Blocks<'_>,
    output: &Buffer,
    reduction: &Reduction,
) {
    let algorithm = team.choose(Kind::ReduceScatter, input.total(), reduction.commutes(), false);
    match team.note_run(Kind::ReduceScatter, algorithm) {
        Algorithm::Levels => levels::reduce_scatter(team, input, output, reduction).await,
        Algorithm::Pairwise => flat::reduce::pairwise(team, input, output, reduction).await,
        _ => {
            let all = Scratch::new(input.total());
            input.shuttle(Way::Out, 0..team.size(), *all);
            allreduce(team, Vectors { input: *all, output: *all, reduction }).await;
            let start = (0..team.rank()).map(|rank| input.len(rank)).sum();
            all.part(start..start + output.len()).store(output, 0);
        }
    }
}
