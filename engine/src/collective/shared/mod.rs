//! Collectives among the ranks of one node, through memory that they share.
//!
//! No rank forwards for another, so a short collective is one round. On a crowded node each rank
//! then has to run only once for it.

mod board;
mod desk;
mod pool;
mod sleeper;
mod track;

use std::ops::Range;

pub(super) use desk::Desk;
pub(crate) use pool::Pool;
pub(super) use pool::{Seat, asks_at_once};

use super::{
    Kind,
    flat::reduce::Vectors,
    fold::Fold,
    memory::{Blocks, Scratch, Span, copy, part, pieces},
};
use crate::Buffer;

/// A reduction whose unit is longer than this goes by messages.
pub(super) const LARGEST_UNIT: usize = 4 << 10;

/// A broadcast's readers start when this much of a chunk is written.
const PIECE: usize = 16 << 10;

/// While a rank would read no more than this beyond what slices need, it reduces the whole
/// vector itself, which saves a round.
const MOST_REDUNDANT: usize = 32 << 10;

pub(super) async fn barrier(desk: Desk<'_>) {
    let desk = desk.in_lockstep();
    let (step, _) = desk.begin(0).await;
    desk.post(step, 0, true).await;
    desk.look_ahead(step, 0);
    desk.read_all(step, 0).await;
}

/// [`barrier`] for a blocking caller.
#[inline(always)]
pub(super) fn barrier_now(desk: Desk<'_>) {
    // SAFETY: it has no bytes.
    unsafe { desk.in_lockstep().exchange_now(Span::EMPTY) };
}

/// The first step of a collective of `kind` that goes on by messages, where ranks with shorter
/// lengths would be on the board. Says whether it does go on.
pub(super) async fn agree(desk: Desk<'_>, kind: Kind) -> bool {
    let desk = if matches!(kind, Kind::Bcast | Kind::Reduce) { desk } else { desk.in_lockstep() };
    let (step, _) = desk.begin(0).await;
    let posted = desk.post(step, 0, true).await;
    desk.all_agree(step, posted).await
}

/// Whether `piece` is the first of several in `0..len`, after which [`Desk::all_agree`] is due.
#[inline(always)]
fn is_first_of_several(piece: &Range<usize>, len: usize) -> bool {
    piece.start == 0 && piece.end < len
}

pub(super) async fn bcast(desk: Desk<'_>, buffer: &Buffer, root: usize) {
    for chunk in pieces(buffer.len(), desk.chunk()) {
        let (len, is_root, mut posted) = (chunk.len(), desk.team.rank() == root, false);
        let (step, room) = desk.begin(if is_root { len } else { 0 }).await;
        if is_root {
            for piece in pieces(len, PIECE) {
                room.part(piece.clone()).load(buffer, chunk.start + piece.start);
                posted = desk.post(step, piece.end, piece.end == len).await;
            }
        } else {
            posted = desk.post(step, 0, true).await;
            desk.look_ahead(step, 0);
            for piece in pieces(len, PIECE) {
                let data = desk.read(root, step, piece.end, len).await;
                data.part(piece.clone()).store(buffer, chunk.start + piece.start);
            }
        }
        if is_first_of_several(&chunk, buffer.len()) && !desk.all_agree(step, posted).await {
            return;
        }
    }
}

pub(super) async fn allgather(desk: Desk<'_>, blocks: Blocks<'_>) {
    let desk = desk.in_lockstep();
    let longest = (0..desk.team.size()).map(|rank| blocks.len(rank)).max().unwrap_or(0);
    for chunk in pieces(longest, desk.chunk()) {
        let of = |rank| {
            let ((buffer, start), len) = (blocks.locate(rank), blocks.len(rank));
            (buffer, start + chunk.start.min(len), chunk.end.min(len).saturating_sub(chunk.start))
        };
        let (buffer, start, len) = of(desk.team.rank());
        let (step, room) = desk.begin(len).await;
        room.load(buffer, start);
        let posted = desk.post(step, len, true).await;
        desk.look_ahead(step, len);
        for rank in desk.others() {
            let (buffer, start, len) = of(rank);
            desk.read(rank, step, len, len).await.store(buffer, start);
        }
        desk.all_posted(step);
        if is_first_of_several(&chunk, longest) && !desk.all_agree(step, posted).await {
            return;
        }
    }
}

/// Each step carries a piece of the block for every other rank, the nearest first.
pub(super) async fn alltoall(desk: Desk<'_>, send: Option<Blocks<'_>>, receive: Blocks<'_>) {
    let (desk, team, each) = (desk.in_lockstep(), desk.team, receive.len(0));
    let (source, target) = (send.unwrap_or(receive).locate(0).0, receive.locate(0).0);
    let others = team.size() - 1;
    for piece in pieces(each, desk.chunk() / others) {
        let (len, at) = (piece.len(), |rank| rank * each + piece.start);
        let (step, room) = desk.begin(others * len).await;
        for (index, rank) in desk.others().enumerate() {
            room.block(index, len).load(source, at(rank));
        }
        let posted = desk.post(step, room.len(), true).await;
        desk.look_ahead(step, room.len());
        if send.is_some() {
            let own = at(team.rank())..at(team.rank()) + len;
            copy(&part(target, own.clone()), &part(source, own));
        }
        for index in 0..others {
            let rank = team.before(index + 1);
            let data = desk.read(rank, step, room.len(), room.len()).await;
            data.block(index, len).store(target, at(rank));
        }
        desk.all_posted(step);
        if is_first_of_several(&piece, each) && !desk.all_agree(step, posted).await {
            return;
        }
    }
}

#[inline(always)]
pub(super) fn allreduce(desk: Desk<'_>, vectors: Vectors<'_>) -> impl Future<Output = ()> {
    reduce(desk.in_lockstep(), vectors)
}

/// [`allreduce`] for a blocking caller, if it takes one step. Says whether it has run.
#[inline(always)]
pub(super) fn allreduce_now(desk: Desk<'_>, vectors: Vectors<'_>) -> bool {
    let desk = desk.in_lockstep();
    let is_short = !needs_slices(desk, vectors) && vectors.len() <= desk.chunk();
    if is_short {
        assert!(!vectors.input.is_absent());
        // SAFETY: the input is the caller's own memory, and the scratch space outlives its one use.
        let (step, scratch) =
            unsafe { (desk.exchange_now(vectors.input), scratch_for(desk, vectors)) };
        fold_step(desk, step, vectors, &scratch);
    }
    is_short
}

#[inline(always)]
fn needs_slices(desk: Desk<'_>, vectors: Vectors<'_>) -> bool {
    vectors.len() * (desk.team.size() - 2) > MOST_REDUNDANT
}

/// # Safety
/// As for [`Scratch::new`].
#[inline(always)]
unsafe fn scratch_for(desk: Desk<'_>, vectors: Vectors<'_>) -> Scratch {
    let len = Fold::new(desk.team.size()).scratch_len(vectors.reduction.unit(), vectors.len());
    // SAFETY: the caller's promise.
    unsafe { Scratch::new(desk.team, len) }
}

/// Reduce or allreduce: the ranks that have an output get the result.
#[inline(always)]
pub(super) async fn reduce(desk: Desk<'_>, vectors: Vectors<'_>) {
    let (len, unit) = (vectors.len(), vectors.reduction.unit());
    // SAFETY: it outlives the steps, which use it in turn.
    let scratch = unsafe { scratch_for(desk, vectors) };
    if needs_slices(desk, vectors) {
        Box::pin(reduce_in_slices(desk, vectors, &scratch)).await;
    } else if len <= desk.chunk() {
        reduce_whole(desk, vectors, &scratch).await;
    } else {
        for chunk in pieces(len, desk.chunk() / unit * unit) {
            let (step, posted) = reduce_whole(desk, vectors.part(chunk.clone()), &scratch).await;
            if is_first_of_several(&chunk, len) && !desk.all_agree(step, posted).await {
                return;
            }
        }
    }
}

/// Each rank posts its operand, which fits in a chunk, and reduces all of them itself. Gives the
/// step, and whether it has posted it as good.
#[inline(always)]
async fn reduce_whole(desk: Desk<'_>, vectors: Vectors<'_>, scratch: &Scratch) -> (u64, bool) {
    let len = vectors.len();
    let (step, room) = desk.begin(len).await;
    room.copy_from(vectors.input);
    let posted = desk.post(step, len, true).await;
    desk.look_ahead(step, len);
    if vectors.has_output() {
        desk.read_all(step, len).await;
        fold_step(desk, step, vectors, scratch);
    }
    (step, posted)
}

/// Reduces what all ranks have posted in `step`.
#[inline(always)]
fn fold_step(desk: Desk<'_>, step: u64, vectors: Vectors<'_>, scratch: &Scratch) {
    let (me, len) = (desk.team.rank(), vectors.len());
    if desk.team.size() == 2 {
        let theirs = desk.data(1 - me, step, len);
        return vectors.merge(desk.team, vectors.output, vectors.input, 1 - me, theirs);
    }
    let operand = move |rank| if rank == me { vectors.input } else { desk.data(rank, step, len) };
    Fold::new(desk.team.size()).reduce(
        (desk.team, vectors.reduction),
        vectors.output,
        **scratch,
        operand,
    );
}

/// For each chunk, a rank posts what others will reduce, and then its own slice of the result.
async fn reduce_in_slices(desk: Desk<'_>, vectors: Vectors<'_>, scratch: &Scratch) {
    let (me, size, unit) = (desk.team.rank(), desk.team.size(), vectors.reduction.unit());
    for chunk in pieces(vectors.len(), desk.chunk() / unit * unit) {
        let (len, is_first, vectors) = (chunk.len(), chunk.start == 0, vectors.part(chunk));
        let share = (len / unit).div_ceil(size) * unit;
        let slice = |rank: usize| len.min(rank * share)..len.min((rank + 1) * share);

        let (operands, room) = desk.begin(len).await;
        for theirs in [0..slice(me).start, slice(me).end..len] {
            room.part(theirs.clone()).copy_from(vectors.input.part(theirs));
        }
        let posted = desk.post(operands, len, true).await;
        desk.read_all(operands, len).await;
        if is_first && !desk.all_agree(operands, posted).await {
            return;
        }

        let (results, room) = desk.begin(slice(me).len()).await;
        let operand =
            |rank| if rank == me { vectors.input } else { desk.data(rank, operands, len) };
        Fold::new(size).reduce((desk.team, vectors.reduction), room, **scratch, |rank| {
            operand(rank).part(slice(me))
        });
        desk.post(results, room.len(), true).await;
        if vectors.has_output() {
            vectors.output.part(slice(me)).copy_from(room);
            for rank in desk.others() {
                let len = slice(rank).len();
                vectors
                    .output
                    .part(slice(rank))
                    .copy_from(desk.read(rank, results, len, len).await);
            }
            desk.all_posted(results);
        }
    }
}
