//! Each collective on a subteam: it looks up its algorithm in the table, and runs it.
//!
//! Hierarchical algorithms recurse into this module for each level, so their futures are boxed.

use super::{
    flat::{self, reduce::Vectors},
    levels,
    memory::{self, Blocks, Direction, Scratch},
    select::{Algorithm, Kind},
    shared::{self, Cursor},
    subteam::Subteam,
    tag::{Content, Pattern},
};
use crate::{Buffer, op::Reduction};

/// What to run, with the segment or the subteam that it runs on.
enum Plan<'a> {
    Shared(Cursor<'a>),
    Other(Algorithm, Subteam<'a>),
    /// The first step in the shared segment has shown that the ranks disagree.
    Failed,
}

/// `reduction` is the operation, if there is one.
#[inline(always)]
async fn plan<'a>(
    team: Subteam<'a>,
    kind: Kind,
    bytes: usize,
    reduction: Option<&Reduction>,
) -> Plan<'a> {
    let is_shared = Cursor::is_available(team, bytes, true)
        && choose(team, kind, bytes, reduction, true) == Algorithm::Shared;
    // Ranks that would send messages take a first step in a whole team's segment too, so this call
    // needs no pattern.
    if is_shared
        && team.subgroup.id == 0
        && let Some(cursor) = Cursor::if_attached(team, bytes)
    {
        team.record_run(kind, Algorithm::Shared);
        return Plan::Shared(cursor);
    }
    let algorithm = choose(team, kind, bytes, reduction, false);
    team.call.fix_pattern(|| pattern(team, kind, bytes, algorithm));
    if Cursor::is_available(team, bytes, is_shared)
        && (is_shared || shares_if_short(team, kind, reduction))
        && let Some(cursor) = Cursor::take(team, bytes).await
    {
        if is_shared {
            team.record_run(kind, Algorithm::Shared);
            return Plan::Shared(cursor);
        }
        if !shared::agree(cursor, kind).await {
            return Plan::Failed;
        }
    }
    Plan::Other(team.record_run(kind, algorithm), team.sending(Content::of(kind, algorithm)))
}

/// Whether a rank that passed a shorter length would use the shared segment.
fn shares_if_short(team: Subteam<'_>, kind: Kind, reduction: Option<&Reduction>) -> bool {
    let shortest = |kind| team.choose(kind, 0, reduction.is_none_or(Reduction::commutes), true);
    match shortest(kind) {
        Algorithm::Allreduce => shortest(Kind::Allreduce) == Algorithm::Shared,
        algorithm => algorithm == Algorithm::Shared,
    }
}

/// The pattern of a call whose first choice among messages is `algorithm`.
fn pattern(team: Subteam<'_>, kind: Kind, bytes: usize, algorithm: Algorithm) -> Pattern {
    /// Up to this length, no choice of an inner level depends on it.
    const SHORT: usize = 1 << 10;
    let content = Content::of(kind, algorithm);
    let sets_up_at_once = shared::sets_up_at_once(bytes)
        && !matches!(kind, Kind::Gather | Kind::Scatter | Kind::Alltoall);
    match (kind, algorithm) {
        _ if team.call.id.tags.is_persistent() => content as Pattern,
        // Nearly all limits of the inner levels are powers of two, so this uses those around it.
        (_, Algorithm::Levels) if bytes > SHORT => {
            8 + ((bytes.ilog2() + (bytes - 1).ilog2()) % 7) as Pattern
        }
        (Kind::Bcast, Algorithm::Tree) if bytes > flat::bcast::SHORT => {
            2 + 4 * Pattern::from(sets_up_at_once)
        }
        _ => content as Pattern + 4 * Pattern::from(sets_up_at_once),
    }
}

/// The cursor that [`plan`] would return, if it would not have to set up a segment.
#[inline(always)]
fn ready_cursor<'a>(
    team: Subteam<'a>,
    kind: Kind,
    bytes: usize,
    reduction: Option<&Reduction>,
) -> Option<Cursor<'a>> {
    match choose(team, kind, bytes, reduction, true) {
        Algorithm::Shared => Cursor::if_attached(team, bytes),
        _ => None,
    }
}

#[inline(always)]
fn choose(
    team: Subteam<'_>,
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
pub(super) fn barrier_blocking(team: Subteam<'_>) -> bool {
    let Some(cursor) = ready_cursor(team, Kind::Barrier, 0, None) else { return false };
    team.record_run(Kind::Barrier, Algorithm::Shared);
    shared::barrier_blocking(cursor);
    true
}

#[inline(always)]
pub(super) fn allreduce_blocking(team: Subteam<'_>, vectors: Vectors<'_>) -> bool {
    let has_run = ready_cursor(team, Kind::Allreduce, vectors.len(), Some(vectors.reduction))
        .is_some_and(
            #[inline(always)]
            |cursor| shared::allreduce_blocking(cursor, vectors),
        );
    if has_run {
        team.record_run(Kind::Allreduce, Algorithm::Shared);
    }
    has_run
}

pub(super) async fn barrier(team: Subteam<'_>) {
    if team.size() == 1 {
        return;
    }
    match plan(team, Kind::Barrier, 0, None).await {
        Plan::Shared(cursor) => shared::barrier(cursor).await,
        Plan::Other(Algorithm::Levels, team) => levels::barrier(team).await,
        Plan::Other(_, team) => flat::dissemination(team).await,
        Plan::Failed => {}
    }
}

pub(super) async fn bcast(team: Subteam<'_>, buffer: &Buffer, root: usize) {
    if team.size() == 1 {
        return;
    }
    match plan(team, Kind::Bcast, buffer.len(), None).await {
        Plan::Shared(cursor) => shared::bcast(cursor, buffer, root).await,
        Plan::Other(Algorithm::Levels, team) => Box::pin(levels::bcast(team, buffer, root)).await,
        Plan::Other(Algorithm::Ring, team) => Box::pin(flat::bcast::ring(team, buffer, root)).await,
        Plan::Other(_, team) => flat::bcast::tree(team, buffer, root).await,
        Plan::Failed => {}
    }
}

/// A gather or scatter of blocks of one length. `own` is absent at a root that works in place.
pub(super) async fn gather(
    team: Subteam<'_>,
    direction: Direction,
    own: Option<&Buffer>,
    whole: &Buffer,
    root: usize,
) {
    let each = match own {
        Some(own) if team.rank() != root => own.len(),
        _ => whole.len() / team.size(),
    };
    let blocks = Blocks::Even(whole, each);
    let kind = if direction == Direction::In { Kind::Gather } else { Kind::Scatter };
    let algorithm = team.record_run(kind, team.choose(kind, each, true, false));
    team.call.fix_pattern(|| pattern(team, kind, each, algorithm));
    let team = team.sending(Content::of(kind, algorithm));
    if algorithm == Algorithm::Linear {
        return flat::gather::linear(team, direction, own, blocks, root).await;
    }
    // These move the root's block like any other, so it goes through a copy of the right length.
    // SAFETY: it outlives its spans and transfers, which use it in turn.
    let spare = unsafe { Scratch::new(team, if team.rank() == root { each } else { 0 }) };
    let copy = spare.buffer();
    let at_root = own.filter(|_| team.rank() == root);
    let block = own.filter(|_| team.rank() != root).unwrap_or(&copy);
    if team.rank() == root && direction == Direction::In {
        team.copy(block, at_root.unwrap_or(&blocks.get(root)));
    }
    match algorithm {
        Algorithm::Levels => levels::gather(team, direction, block, blocks, root).await,
        _ => flat::gather::tree(team, direction, block, blocks, root).await,
    }
    if let (Some(own), Direction::Out) = (at_root, direction) {
        team.sending(Content::Whole).copy(own, block);
    }
}

/// Each rank's own block is in its place already.
pub(super) async fn allgather(team: Subteam<'_>, blocks: Blocks<'_>) {
    if team.size() == 1 {
        return;
    }
    match plan(team, Kind::Allgather, blocks.total(), None).await {
        Plan::Shared(cursor) => shared::allgather(cursor, blocks).await,
        Plan::Other(Algorithm::Levels, team) => Box::pin(levels::allgather(team, blocks)).await,
        Plan::Other(Algorithm::Bruck, team) => flat::allgather::bruck(team, blocks).await,
        Plan::Other(_, team) => flat::allgather::ring(team, blocks, None).await,
        Plan::Failed => {}
    }
}

/// `send` is absent when in place.
pub(super) async fn alltoall(team: Subteam<'_>, send: Option<Blocks<'_>>, receive: Blocks<'_>) {
    let from = send.unwrap_or(receive);
    let plan = match from {
        Blocks::Even(_, sent) if team.size() > 1 => plan(team, Kind::Alltoall, sent, None).await,
        _ => Plan::Other(team.record_run(Kind::Alltoall, Algorithm::Pairwise), team),
    };
    // The other algorithms have one length for what is sent and what is received.
    if from.len(0) != receive.len(0)
        && matches!(plan, Plan::Shared(_) | Plan::Other(Algorithm::Levels | Algorithm::Bruck, _))
    {
        return Box::pin(alltoall_unequal(team, plan, from, receive)).await;
    }
    run_alltoall(plan, send, from, receive).await;
}

#[inline(always)]
async fn run_alltoall(
    plan: Plan<'_>,
    send: Option<Blocks<'_>>,
    from: Blocks<'_>,
    into: Blocks<'_>,
) {
    match plan {
        Plan::Shared(cursor) => shared::alltoall(cursor, send, into).await,
        Plan::Other(Algorithm::Levels, team) => Box::pin(levels::alltoall(team, from, into)).await,
        Plan::Other(Algorithm::Bruck, team) => flat::alltoall::bruck(team, from, into).await,
        Plan::Other(_, team) => flat::alltoall::pairwise(team, send, into).await,
        Plan::Failed => {}
    }
}

/// Receives into blocks as long as those that this rank sends, and copies them from there.
async fn alltoall_unequal(team: Subteam<'_>, plan: Plan<'_>, from: Blocks<'_>, to: Blocks<'_>) {
    // SAFETY: it outlives its spans and transfers, which use it in turn.
    let staged = unsafe { Scratch::new(team, from.total()) };
    let whole = staged.buffer();
    let into = Blocks::Even(&whole, from.len(0));
    run_alltoall(plan, Some(from), from, into).await;
    // A failure arrives as no data, so a rank that sent none cannot detect it, and must not succeed.
    let team = if from.len(0) == 0 { team.sending(Content::Packed) } else { team };
    (0..team.size()).for_each(|rank| team.copy(&to.get(rank), &into.get(rank)));
}

/// Only the root has an output.
pub(super) async fn reduce(team: Subteam<'_>, vectors: Vectors<'_>, root: usize) {
    if team.size() == 1 {
        return vectors.output.copy_from(vectors.input);
    }
    match plan(team, Kind::Reduce, vectors.len(), Some(vectors.reduction)).await {
        Plan::Shared(cursor) => shared::reduce(cursor, vectors, true).await,
        Plan::Other(Algorithm::Levels, team) => Box::pin(levels::reduce(team, vectors, root)).await,
        Plan::Other(Algorithm::Tree, team) => flat::reduce::tree(team, vectors, root).await,
        Plan::Other(_, team) => Box::pin(flat::reduce::rabenseifner_to(team, vectors, root)).await,
        Plan::Failed => {}
    }
}

pub(super) async fn allreduce(team: Subteam<'_>, vectors: Vectors<'_>) {
    if team.size() == 1 {
        return vectors.output.copy_from(vectors.input);
    }
    match plan(team, Kind::Allreduce, vectors.len(), Some(vectors.reduction)).await {
        Plan::Shared(cursor) => shared::reduce(cursor.in_lockstep(), vectors, false).await,
        Plan::Other(Algorithm::Levels, team) => Box::pin(levels::allreduce(team, vectors)).await,
        Plan::Other(Algorithm::Doubling, team) => flat::reduce::doubling(team, vectors).await,
        Plan::Other(Algorithm::Ring, team) => Box::pin(flat::reduce::ring(team, vectors)).await,
        Plan::Other(_, team) => Box::pin(flat::reduce::rabenseifner(team, vectors)).await,
        Plan::Failed => {}
    }
}

/// `output` may overlap `input`, all of which is read before any of it is written.
pub(super) async fn reduce_scatter(
    team: Subteam<'_>,
    input: Blocks<'_>,
    output: &Buffer,
    reduction: &Reduction,
) {
    let (kind, total) = (Kind::ReduceScatter, input.total());
    if team.size() == 1 {
        return memory::copy(output, &input.get(0));
    }
    if team.choose(kind, total, reduction.commutes(), false) == Algorithm::Allreduce {
        team.record_run(kind, Algorithm::Allreduce);
        // SAFETY: it outlives its spans and transfers, which use it in turn.
        let all = unsafe { Scratch::new(team, total) };
        input.copy_packed(Direction::Out, 0..team.size(), *all);
        allreduce(team, Vectors { input: *all, output: *all, reduction }).await;
        let start = (0..team.rank()).map(|rank| input.len(rank)).sum();
        return all.part(start..start + output.len()).store(output, 0);
    }
    match plan(team, kind, total, Some(reduction)).await {
        Plan::Other(Algorithm::Levels, team) => {
            levels::reduce_scatter(team, input, output, reduction).await
        }
        Plan::Other(_, team) => flat::reduce::pairwise(team, input, output, reduction).await,
        Plan::Shared(_) | Plan::Failed => {}
    }
}
