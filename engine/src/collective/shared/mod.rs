//! Collectives among the ranks of one node, through memory that they share.
//!
//! No rank forwards for another, so a short collective is one round. On an oversubscribed node each
//! rank then has to be scheduled only once for it.

mod cursor;
mod pool;
mod ring;
mod segment;
mod waiters;
mod wake;

use std::ops::Range;

pub(super) use cursor::Cursor;
pub(super) use pool::{SegmentSlot, sets_up_at_once};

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
const MAX_REDUNDANT: usize = 32 << 10;

pub(super) async fn barrier(cursor: Cursor<'_>) {
    let cursor = cursor.in_lockstep();
    let (step, _) = cursor.begin(0).await;
    cursor.publish(step, 0, true).await;
    cursor.prefetch_next(step, 0);
    cursor.read_all(step, 0).await;
}

/// [`barrier`] for a blocking caller.
#[inline(always)]
pub(super) fn barrier_blocking(cursor: Cursor<'_>) {
    // SAFETY: it has no bytes.
    unsafe { cursor.in_lockstep().exchange_blocking(Span::EMPTY) };
}

/// The first step of a collective of `kind` that continues by messages, where ranks with shorter
/// lengths would use the segment. Returns whether it does continue.
pub(super) async fn agree(cursor: Cursor<'_>, kind: Kind) -> bool {
    let cursor =
        if matches!(kind, Kind::Bcast | Kind::Reduce) { cursor } else { cursor.in_lockstep() };
    let (step, _) = cursor.begin(0).await;
    let published = cursor.publish(step, 0, true).await;
    cursor.all_agree(step, published).await
}

/// Whether `piece` is the first of several in `0..len`, after which [`Cursor::all_agree`] is due.
#[inline(always)]
fn is_first_of_several(piece: &Range<usize>, len: usize) -> bool {
    piece.start == 0 && piece.end < len
}

pub(super) async fn bcast(cursor: Cursor<'_>, buffer: &Buffer, root: usize) {
    for chunk in pieces(buffer.len(), cursor.chunk()) {
        let (len, is_root, mut published) = (chunk.len(), cursor.team.rank() == root, false);
        let (step, out) = cursor.begin(if is_root { len } else { 0 }).await;
        if is_root {
            for piece in pieces(len, PIECE) {
                out.part(piece.clone()).load(buffer, chunk.start + piece.start);
                published = cursor.publish(step, piece.end, piece.end == len).await;
            }
        } else {
            published = cursor.publish(step, 0, true).await;
            cursor.prefetch_next(step, 0);
            for piece in pieces(len, PIECE) {
                let data = cursor.read(root, step, piece.end, len).await;
                data.part(piece.clone()).store(buffer, chunk.start + piece.start);
            }
        }
        if is_first_of_several(&chunk, buffer.len()) && !cursor.all_agree(step, published).await {
            return;
        }
    }
}

pub(super) async fn allgather(cursor: Cursor<'_>, blocks: Blocks<'_>) {
    let cursor = cursor.in_lockstep();
    let longest = (0..cursor.team.size()).map(|rank| blocks.len(rank)).max().unwrap_or(0);
    for chunk in pieces(longest, cursor.chunk()) {
        let of = |rank| {
            let ((buffer, start), len) = (blocks.locate(rank), blocks.len(rank));
            (buffer, start + chunk.start.min(len), chunk.end.min(len).saturating_sub(chunk.start))
        };
        let (buffer, start, len) = of(cursor.team.rank());
        let (step, out) = cursor.begin(len).await;
        out.load(buffer, start);
        let published = cursor.publish(step, len, true).await;
        cursor.prefetch_next(step, len);
        for rank in cursor.others() {
            let (buffer, start, len) = of(rank);
            cursor.read(rank, step, len, len).await.store(buffer, start);
        }
        cursor.all_published(step);
        if is_first_of_several(&chunk, longest) && !cursor.all_agree(step, published).await {
            return;
        }
    }
}

/// Each step carries a piece of the block for every other rank, the nearest first.
pub(super) async fn alltoall(cursor: Cursor<'_>, send: Option<Blocks<'_>>, receive: Blocks<'_>) {
    let (cursor, team, each) = (cursor.in_lockstep(), cursor.team, receive.len(0));
    let (source, target) = (send.unwrap_or(receive).locate(0).0, receive.locate(0).0);
    let others = team.size() - 1;
    for piece in pieces(each, cursor.chunk() / others) {
        let (len, at) = (piece.len(), |rank| rank * each + piece.start);
        let (step, out) = cursor.begin(others * len).await;
        for (index, rank) in cursor.others().enumerate() {
            out.block(index, len).load(source, at(rank));
        }
        let published = cursor.publish(step, out.len(), true).await;
        cursor.prefetch_next(step, out.len());
        if send.is_some() {
            let own = at(team.rank())..at(team.rank()) + len;
            copy(&part(target, own.clone()), &part(source, own));
        }
        for index in 0..others {
            let rank = team.before(index + 1);
            let data = cursor.read(rank, step, out.len(), out.len()).await;
            data.block(index, len).store(target, at(rank));
        }
        cursor.all_published(step);
        if is_first_of_several(&piece, each) && !cursor.all_agree(step, published).await {
            return;
        }
    }
}

/// An allreduce for a blocking caller, if it takes one step. Returns whether it has run.
#[inline(always)]
pub(super) fn allreduce_blocking(cursor: Cursor<'_>, vectors: Vectors<'_>) -> bool {
    let cursor = cursor.in_lockstep();
    let is_short = !needs_slices(cursor, vectors) && vectors.len() <= cursor.chunk();
    if is_short {
        assert!(!vectors.input.is_absent());
        // SAFETY: the input is the caller's own memory, and the scratch space outlives its one use.
        let (step, scratch) =
            unsafe { (cursor.exchange_blocking(vectors.input), scratch_for(cursor, vectors)) };
        fold_step(cursor, step, vectors, &scratch);
    }
    is_short
}

#[inline(always)]
fn needs_slices(cursor: Cursor<'_>, vectors: Vectors<'_>) -> bool {
    vectors.len() * (cursor.team.size() - 2) > MAX_REDUNDANT
}

/// # Safety
/// As for [`Scratch::new`].
#[inline(always)]
unsafe fn scratch_for(cursor: Cursor<'_>, vectors: Vectors<'_>) -> Scratch {
    let len = Fold::new(cursor.team.size()).scratch_len(vectors.reduction.unit(), vectors.len());
    // SAFETY: the caller's promise.
    unsafe { Scratch::new(cursor.team, len) }
}

/// Reduce, if it `has_root`, or allreduce: the ranks that have an output get the result.
#[inline(always)]
pub(super) async fn reduce(cursor: Cursor<'_>, vectors: Vectors<'_>, has_root: bool) {
    let (len, unit) = (vectors.len(), vectors.reduction.unit());
    // SAFETY: it outlives the steps, which use it in turn.
    let scratch = unsafe { scratch_for(cursor, vectors) };
    if needs_slices(cursor, vectors) {
        Box::pin(reduce_in_slices(cursor, vectors, &scratch)).await;
    } else if len <= cursor.chunk() {
        reduce_whole(cursor, vectors, has_root, &scratch).await;
    } else {
        for chunk in pieces(len, cursor.chunk() / unit * unit) {
            let (step, published) =
                reduce_whole(cursor, vectors.part(chunk.clone()), has_root, &scratch).await;
            if is_first_of_several(&chunk, len) && !cursor.all_agree(step, published).await {
                return;
            }
        }
    }
}

/// Each rank publishes its operand, which fits in a chunk, and reduces all of them itself. Returns
/// the step, and whether it was published without a failure.
#[inline(always)]
async fn reduce_whole(
    cursor: Cursor<'_>,
    vectors: Vectors<'_>,
    has_root: bool,
    scratch: &Scratch,
) -> (u64, bool) {
    let len = vectors.len();
    // Nobody reads a root's operand.
    let shared = if has_root && vectors.has_output() { 0 } else { len };
    let (step, out) = cursor.begin(shared).await;
    out.copy_from(vectors.input.part(0..shared));
    let published = cursor.publish(step, shared, true).await;
    cursor.prefetch_next(step, shared);
    if vectors.has_output() {
        cursor.read_all(step, len).await;
        fold_step(cursor, step, vectors, scratch);
    }
    (step, published)
}

/// Reduces what all ranks have published in `step`.
#[inline(always)]
fn fold_step(cursor: Cursor<'_>, step: u64, vectors: Vectors<'_>, scratch: &Scratch) {
    let (me, len) = (cursor.team.rank(), vectors.len());
    if cursor.team.size() == 2 {
        let theirs = cursor.data(1 - me, step, len);
        return vectors.merge(cursor.team, vectors.output, vectors.input, 1 - me, theirs);
    }
    let operand = move |rank| if rank == me { vectors.input } else { cursor.data(rank, step, len) };
    let how = (cursor.team, vectors.reduction);
    Fold::new(cursor.team.size()).reduce(how, vectors.output, **scratch, operand);
}

/// For each chunk, a rank publishes what others will reduce, and then its own slice of the result.
async fn reduce_in_slices(cursor: Cursor<'_>, vectors: Vectors<'_>, scratch: &Scratch) {
    let (me, size, unit) = (cursor.team.rank(), cursor.team.size(), vectors.reduction.unit());
    for chunk in pieces(vectors.len(), cursor.chunk() / unit * unit) {
        let (len, is_first, vectors) = (chunk.len(), chunk.start == 0, vectors.part(chunk));
        let share = (len / unit).div_ceil(size) * unit;
        let slice = |rank: usize| len.min(rank * share)..len.min((rank + 1) * share);

        let (operands, out) = cursor.begin(len).await;
        for theirs in [0..slice(me).start, slice(me).end..len] {
            out.part(theirs.clone()).copy_from(vectors.input.part(theirs));
        }
        let published = cursor.publish(operands, len, true).await;
        cursor.read_all(operands, len).await;
        if is_first && !cursor.all_agree(operands, published).await {
            return;
        }

        let (results, out) = cursor.begin(slice(me).len()).await;
        let operand =
            |rank| if rank == me { vectors.input } else { cursor.data(rank, operands, len) };
        Fold::new(size).reduce((cursor.team, vectors.reduction), out, **scratch, |rank| {
            operand(rank).part(slice(me))
        });
        cursor.publish(results, out.len(), true).await;
        if vectors.has_output() {
            vectors.output.part(slice(me)).copy_from(out);
            for rank in cursor.others() {
                let len = slice(rank).len();
                let theirs = cursor.read(rank, results, len, len).await;
                vectors.output.part(slice(rank)).copy_from(theirs);
            }
            cursor.all_published(results);
        }
    }
}
