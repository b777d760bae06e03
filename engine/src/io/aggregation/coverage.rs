//! Which bytes of a window the members have written. Only those go to the file.

use std::ops::Range;

use super::aggregator::Claim;
use crate::{
    Error, Result,
    datatype::{Constructor, Datatype},
    fallible,
    io::{
        access::Direction,
        bytes::{Image, packed},
        direct::{self, Limits},
        storage::Storage,
        tiling::Tiling,
    },
};

/// A window with holes is written in batches of this many runs, which bounds their list.
const MOST_RUNS: usize = 4096;

pub(super) struct Coverage {
    /// The offset of the first unit.
    start: usize,
    /// A power of two that divides all offsets and lengths.
    unit: usize,
    /// For each unit from the first covered to the last, 1 if it is covered. Counting bytes would not
    /// do, since members' data may overlap.
    marks: Vec<u8>,
}

impl Coverage {
    pub fn of(window: &Range<usize>, claims: &[Claim]) -> Result<Self> {
        let (mut start, mut end, mut grain) = (window.end, window.start, 0);
        for Claim { header, .. } in claims {
            (start, end, grain) =
                (start.min(header.start), end.max(header.end), grain | header.grain);
        }
        let shift = (grain | (start - window.start) | (end - window.start)).trailing_zeros();
        let mut marks = fallible::zeroed::<u8>((end - start) >> shift)?;
        let span = start..end;
        for Claim { header, list, .. } in claims {
            list.for_each(window, header.bytes, |runs, _| {
                assert!(runs.is_within(span.clone()), "a peer's runs lie outside its request");
                let (len, stride) =
                    (runs.len >> shift, (runs.stride as usize >> shift).max(runs.len >> shift));
                let steps =
                    marks[(runs.offset - start) >> shift..].chunks_mut(stride).take(runs.count);
                match len {
                    1 => steps.for_each(|step| step[0] = 1),
                    _ => steps.for_each(|step| step[..len].fill(1)),
                }
            })?;
        }
        Ok(Self { start, unit: 1 << shift, marks })
    }

    /// The offsets of the covered runs, in order.
    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let mut rest = 0..self.marks.len();
        std::iter::from_fn(move || {
            let marks = &self.marks[rest.clone()];
            let first = marks.iter().position(|&it| it == 1)?;
            let len = match marks[first..].contains(&0) {
                true => marks[first..].iter().take_while(|&&it| it == 1).count(),
                false => marks.len() - first,
            };
            let start = self.start + (rest.start + first) * self.unit;
            rest.start += first + len;
            Some(start..start + len * self.unit)
        })
    }

    /// Writes the covered bytes of `image`. An error comes with the offset before which all were written.
    pub fn write(
        &self,
        storage: &Storage,
        image: Image,
        limits: Limits,
    ) -> Result<(), (usize, Error)> {
        let mut runs = self.runs().peekable();
        while let Some(&Range { start, .. }) = runs.peek() {
            let batch: Vec<_> = runs.by_ref().take(MOST_RUNS).collect();
            let memory = image.buffer(start..batch[batch.len() - 1].end);
            if batch.len() == 1 {
                let moved =
                    packed(Direction::Write, &memory, 0, |_, it| storage.transfer(start, it));
                moved.error.map_or(Ok(()), |error| Err((start + moved.bytes, error)))?;
                continue;
            }
            let (lengths, displacements) =
                batch.iter().map(|it| (it.len(), (it.start - start) as isize)).unzip();
            let pattern = Datatype::new(Constructor::Hindexed {
                lengths,
                displacements,
                item: Datatype::BYTE,
            });
            let pattern = pattern.map_err(|error| (start, error))?;
            let base = memory.region().expect("an image is contiguous").start;
            // SAFETY: the pattern lies within `memory`.
            let covered = unsafe { pattern.buffer(base, 1) }.map_err(|error| (start, error))?;
            let tiling = Tiling::new(start, pattern);
            let moved =
                direct::transfer(storage, (Direction::Write, limits), (&tiling, 0), &covered);
            moved.error.map_or(Ok(()), |error| Err((tiling.offset_of(moved.bytes), error)))?;
        }
        Ok(())
    }
}
