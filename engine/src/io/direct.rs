//! An access by the rank's own system calls.
//!
//! Short runs that lie close together are read at once, holes included (data sieving). They are never
//! written that way, since that would undo what a neighbour has written to the holes meanwhile. A local
//! file takes them through a mapping, and any other one by one.

use std::ops::Range;

use twill_transport::Region;

use super::{
    access::Direction,
    bytes::{Bytes, Image, Moved, packed},
    hints::{Hint, Hints},
    storage::{FileSystem, Mapped, Storage},
    tiling::Tiling,
};
use crate::{Buffer, datatype::Runs, fallible};

/// Mapping costs about as much as this many writes.
const LEAST_MAPPED_RUNS: usize = 32;
/// A failure ends a walk only after this much data.
const LONGEST_WALK: usize = 16 << 20;

/// Which runs are moved together.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// The longest run, and the longest hole.
    gap: usize,
    /// The longest cluster, and the size of any buffer.
    pub span: usize,
}

impl Limits {
    pub fn new(direction: Direction, storage: &Storage, hints: &Hints) -> Self {
        let (switch, size) = match direction {
            Direction::Read => (Hint::SieveReads, Hint::SieveSize),
            Direction::Write => (Hint::MapWrites, Hint::MapSize),
        };
        // A gap costs about as much as a call. A local buffer stays in the processor's cache.
        let (gap, span) = match (direction, storage.system) {
            (Direction::Read, FileSystem::Local) => (4 << 10, 256 << 10),
            (Direction::Read, _) => (256 << 10, 4 << 20),
            (Direction::Write, _) => (if storage.may_map() { 2 << 10 } else { 0 }, 4 << 20),
        };
        let span = hints.get(size).unwrap_or(span);
        let gap = match hints.switch(switch) {
            Some(false) => 0,
            Some(true) if gap > 0 => span,
            _ => gap,
        };
        Self { gap, span }
    }
}

/// Ascending runs that are moved together.
#[derive(Default)]
struct Cluster {
    data: Range<usize>,
    span: Range<usize>,
    runs: usize,
}

impl Cluster {
    fn is_contiguous(&self) -> bool {
        self.data.len() == self.span.len()
    }

    /// Takes as many of the first `runs` as the limits allow, and one if it is empty. Returns how many.
    #[inline]
    fn take(&mut self, Runs { offset, len, stride, count }: Runs, limits: Limits) -> usize {
        if self.runs == 0 {
            self.span = offset..offset;
        }
        let room = (self.span.start + limits.span).checked_sub(offset + len);
        let is_near = |hole: Option<usize>| hole.is_some_and(|it| it.max(len) <= limits.gap);
        let hole = offset.checked_sub(self.span.end);
        // A long run gains nothing from company, and would be copied once more.
        let is_long = self.is_contiguous() && self.data.len() > limits.gap;
        let taken = match room.filter(|_| is_near(hole) && !is_long) {
            Some(room)
                if count > 1 && stride > 0 && is_near((stride as usize).checked_sub(len)) =>
            {
                count.min(room / stride as usize + 1)
            }
            Some(_) => 1,
            None if hole == Some(0) && self.is_contiguous() => 1,
            None => return 0,
        };
        self.span.end = offset + (taken - 1) * stride.max(0) as usize + len;
        (self.data.end, self.runs) = (self.data.end + taken * len, self.runs + taken);
        taken
    }
}

/// Moves `memory` to or from the data of `tiling` at `position`, which must have an extent.
pub(super) fn transfer(
    storage: &Storage,
    (direction, limits): (Direction, Limits),
    (tiling, position): (&Tiling, usize),
    memory: &Buffer,
) -> Moved {
    let mut direct = Direct { storage, tiling, sieve: Vec::new() };
    packed(direction, memory, limits.span, |at, bytes| {
        direct.transfer(position + at, bytes, limits)
    })
}

struct Direct<'a> {
    storage: &'a Storage,
    tiling: &'a Tiling,
    sieve: Vec<u8>,
}

impl Direct<'_> {
    fn transfer(&mut self, position: usize, mut bytes: Bytes<'_>, limits: Limits) -> Moved {
        let (tiling, end) = (self.tiling, position + bytes.len());
        let (mut moved, mut goes_on) = (Moved::default(), true);
        let mut finish = |cluster: &mut Cluster| {
            let next = Cluster { data: cluster.data.end..cluster.data.end, ..Cluster::default() };
            let cluster = std::mem::replace(cluster, next);
            let part = bytes.part(cluster.data.start - position..cluster.data.end - position);
            moved.add(self.move_cluster(&cluster, part, limits), cluster.data.len())
        };
        let mut cluster = Cluster { data: position..position, ..Cluster::default() };
        while goes_on && cluster.data.end < end {
            let from = cluster.data.end;
            tiling.for_each_runs(from..end.min(from + LONGEST_WALK), |mut runs| {
                while goes_on && runs.count > 0 {
                    let taken = cluster.take(runs, limits);
                    goes_on = taken > 0 || finish(&mut cluster);
                    runs.offset =
                        runs.offset.wrapping_add(taken.wrapping_mul(runs.stride as usize));
                    runs.count -= taken;
                }
            });
        }
        if goes_on {
            finish(&mut cluster);
        }
        moved
    }

    fn move_cluster(&mut self, cluster: &Cluster, mut bytes: Bytes<'_>, limits: Limits) -> Moved {
        if cluster.is_contiguous() {
            return self.storage.transfer(cluster.span.start, bytes);
        }
        let together = match &mut bytes {
            Bytes::Read(out) => self.read_sieved(cluster, out),
            Bytes::Write(data) => self.write_mapped(cluster, data),
        };
        // This also finds the exact byte at which a write fails, and why.
        together.unwrap_or_else(|| {
            self.transfer(cluster.data.start, bytes, Limits { gap: 0, ..limits })
        })
    }

    fn read_sieved(
        &mut self,
        Cluster { data, span, .. }: &Cluster,
        out: &mut [u8],
    ) -> Option<Moved> {
        if self.sieve.len() < span.len() {
            self.sieve = fallible::zeroed(span.len()).ok()?;
        }
        let sieve = &mut self.sieve[..span.len()];
        let Moved { bytes: len, error } = self.storage.transfer(span.start, Bytes::Read(sieve));
        let bytes = match len == span.len() {
            true => data.len(),
            false => self.tiling.position_of(span.start + len, data.clone()) - data.start,
        };
        // SAFETY: the borrow of the sieve is given up to the image, which ends here.
        let image = unsafe { Image::new(span.start, Region { start: sieve.as_mut_ptr(), len }) };
        image.copy_tiled(self.tiling, data.start, Bytes::Read(&mut out[..bytes]));
        Some(Moved { bytes, error })
    }

    fn write_mapped(&self, cluster: &Cluster, data: &[u8]) -> Option<Moved> {
        if cluster.runs < LEAST_MAPPED_RUNS || !self.storage.may_map() {
            return None;
        }
        // Writing the last byte extends the file. Setting its size could cut off a neighbour's data.
        let last = Bytes::Write(&data[data.len() - 1..]);
        self.storage.transfer(cluster.span.end - 1, last).error.is_none().then_some(())?;
        let mapped = self.storage.map(cluster.span.clone())?;
        let (mut batch, mut part, mut is_whole) =
            (Vec::with_capacity(Mapped::MOST_RUNS), 0..0, true);
        self.tiling.for_each_runs(cluster.data.clone(), |runs| {
            for offset in runs.offsets() {
                batch.push(mapped.run(offset, runs.len));
                part.end += runs.len;
                if batch.len() == Mapped::MOST_RUNS || part.end == data.len() {
                    is_whole = is_whole && mapped.write(&batch, &data[part.clone()]);
                    part.start = part.end;
                    batch.clear();
                }
            }
        });
        is_whole.then(|| Moved::all(data.len()))
    }
}
