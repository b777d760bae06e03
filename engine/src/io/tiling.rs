//! Where the data of a view lies. A *position* counts bytes of data, and an *offset* bytes of the
//! file. The filetype is walked, never flattened.

use std::ops::Range;

use crate::{
    Result,
    datatype::{Ascent, Datatype, Runs},
    error::fail,
};

/// A filetype, repeated from a displacement on.
pub(super) struct Tiling {
    displacement: usize,
    tile: Datatype,
    /// How the runs of one tile lie, and those of several.
    ascent: (Ascent, Ascent),
}

/// Where some data lies.
#[derive(Default)]
pub(super) struct Extent {
    /// It covers all the data, and is exact if that is ascending.
    pub span: Range<usize>,
    /// Whether each byte lies after the one before.
    pub is_ascending: bool,
}

impl Tiling {
    pub fn new(displacement: usize, tile: Datatype) -> Self {
        Self { displacement, ascent: tile.ascent(), tile }
    }

    pub fn tile(&self) -> &Datatype {
        &self.tile
    }

    /// How the runs of one tile lie.
    pub fn ascent(&self) -> Ascent {
        self.ascent.0
    }

    /// Whether `data` has [an extent](Self::extent) is for the caller to check.
    #[inline]
    pub fn for_each_runs(&self, data: Range<usize>, visit: impl FnMut(Runs)) {
        self.tile.for_each_runs(self.displacement, data, visit);
    }

    pub fn offset_of(&self, position: usize) -> usize {
        let mut offset = 0;
        self.for_each_runs(position..position + 1, |runs| offset = runs.offset);
        offset
    }

    /// Fails unless all of `data` has a place in a file.
    pub fn extent(&self, data: Range<usize>) -> Result<Extent> {
        let Self { displacement, tile, .. } = self;
        if data.is_empty() {
            return Ok(Extent::default());
        }
        if tile.size() == 0 {
            fail!(Io, "the view's filetype is empty, so {} bytes have no place in it", data.len());
        }
        let tiles = [data.start, data.end - 1].map(|it| it / tile.size());
        let lowest = *displacement as i128 + tile.true_lower_bound() as i128;
        let starts = tiles.map(|it| lowest + it as i128 * tile.extent() as i128);
        let (start, end) = (starts[0].min(starts[1]), starts[0].max(starts[1]));
        let (Ok(start @ 0..), Ok(end)) =
            (i64::try_from(start), i64::try_from(end + tile.true_extent() as i128))
        else {
            fail!(Arg, "bytes {data:?} of the view lie outside a file's offsets, 0 to 2^63");
        };
        let ascent = if tiles[0] == tiles[1] { self.ascent.0 } else { self.ascent.1 };
        let is_ascending = ascent == Ascent::Strict;
        let span = match is_ascending {
            true => self.offset_of(data.start)..self.offset_of(data.end - 1) + 1,
            false => start as usize..end as usize,
        };
        Ok(Extent { span, is_ascending })
    }

    /// The first position in ascending `data` that lies at or after `offset`, or else its end.
    pub fn position_of(&self, offset: usize, mut data: Range<usize>) -> usize {
        // No more data than that fits before the offset, which spares a long access most steps.
        if !data.is_empty() {
            data.end = data.end.min(data.start + offset.saturating_sub(self.offset_of(data.start)));
        }
        self.search(offset, data)
    }

    fn search(&self, offset: usize, mut data: Range<usize>) -> usize {
        while !data.is_empty() {
            let middle = data.start + data.len() / 2;
            if self.offset_of(middle) < offset {
                data.start = middle + 1;
            } else {
                data.end = middle;
            }
        }
        data.start
    }

    /// The first position past the end of a file of `size` bytes.
    pub fn end(&self, size: usize) -> usize {
        let first = self.displacement.saturating_add_signed(self.tile.true_lower_bound());
        let tiles = match usize::try_from(self.tile.extent()) {
            Ok(extent @ 1..) => size.saturating_sub(first).div_ceil(extent),
            _ => 1,
        };
        self.search(size, 0..tiles.saturating_mul(self.tile.size()).min(isize::MAX as usize))
    }
}

impl Runs {
    pub(super) fn bytes(&self) -> usize {
        self.len * self.count
    }

    /// Whether they are ascending and all in `span`. They may have come from a peer.
    #[inline]
    pub(super) fn is_within(&self, span: Range<usize>) -> bool {
        let steps = self.count.wrapping_sub(1) as u128;
        let end = self.offset as u128 + steps * self.stride as usize as u128 + self.len as u128;
        self.len > 0
            && self.count > 0
            && (self.count == 1 || self.stride > 0 && self.stride as usize >= self.len)
            && span.start <= self.offset
            && end <= span.end as u128
    }

    /// How many bytes of ascending runs lie before `offset`.
    pub(super) fn bytes_before(&self, offset: usize) -> usize {
        let (distance, stride) = (offset.saturating_sub(self.offset), self.stride as usize);
        match distance.checked_div(stride).filter(|_| self.count > 1) {
            Some(whole) if whole >= self.count => self.bytes(),
            Some(whole) => whole * self.len + self.len.min(distance % stride),
            None => self.len.min(distance),
        }
    }

    pub(super) fn offsets(self) -> impl Iterator<Item = usize> {
        (0..self.count)
            .map(move |run| self.offset.wrapping_add(run.wrapping_mul(self.stride as usize)))
    }
}
