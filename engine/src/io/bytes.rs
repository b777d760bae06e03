//! The memory that an access moves data between: packed bytes, and an image of part of a file.

use std::ops::Range;

use twill_transport::Region;

use super::{access::Direction, tiling::Tiling};
use crate::{Buffer, Error, datatype::Runs, fallible};

/// How many bytes were moved before an error or the end of the file.
#[derive(Default)]
pub(super) struct Moved {
    pub bytes: usize,
    pub error: Option<Error>,
}

impl Moved {
    pub fn all(bytes: usize) -> Self {
        Self { bytes, error: None }
    }

    /// Adds the result of a step of `len` bytes, and returns whether to go on.
    pub fn add(&mut self, step: Self, len: usize) -> bool {
        (self.bytes, self.error) = (self.bytes + step.bytes, step.error);
        step.bytes == len && self.error.is_none()
    }
}

impl From<Error> for Moved {
    fn from(error: Error) -> Self {
        Self { bytes: 0, error: Some(error) }
    }
}

/// Contiguous memory to read a file into, or to write to one.
pub(super) enum Bytes<'a> {
    Read(&'a mut [u8]),
    Write(&'a [u8]),
}

impl Bytes<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Read(bytes) => bytes.len(),
            Self::Write(bytes) => bytes.len(),
        }
    }

    pub fn part(&mut self, range: Range<usize>) -> Bytes<'_> {
        match self {
            Self::Read(bytes) => Bytes::Read(&mut bytes[range]),
            Self::Write(bytes) => Bytes::Write(&bytes[range]),
        }
    }
}

/// Gives `step` all of `memory` with its offset: at once if it is contiguous, and otherwise through a
/// bounce buffer of at most `most` bytes.
pub(super) fn packed(
    direction: Direction,
    memory: &Buffer,
    most: usize,
    mut step: impl FnMut(usize, Bytes<'_>) -> Moved,
) -> Moved {
    match (direction, memory.bytes(), memory.region()) {
        (Direction::Write, Some(bytes), _) => return step(0, Bytes::Write(bytes)),
        (Direction::Read, _, Some(Region { start, len })) => {
            // SAFETY: nothing else uses a buffer that an operation receives into.
            return step(0, Bytes::Read(unsafe { std::slice::from_raw_parts_mut(start, len) }));
        }
        _ => {}
    }
    let mut bounce = match fallible::zeroed(most.min(memory.len())) {
        Ok(bounce) => bounce,
        Err(error) => return error.into(),
    };
    let mut moved = Moved::default();
    while moved.bytes < memory.len() {
        let (at, len) = (moved.bytes, most.min(memory.len() - moved.bytes));
        let bounce = &mut bounce[..len];
        let done = if direction == Direction::Write {
            memory.read(at, bounce);
            step(at, Bytes::Write(bounce))
        } else {
            let done = step(at, Bytes::Read(bounce));
            memory.write(at, &bounce[..done.bytes]);
            done
        };
        if !moved.add(done, len) {
            break;
        }
    }
    moved
}

/// Memory that stands for a range of a file. Other processes may be using other bytes of it.
#[derive(Clone, Copy)]
pub(super) struct Image {
    /// The file offset of its first byte.
    start: usize,
    region: Region,
}

// SAFETY: the terms of `new` hold for any thread.
unsafe impl Send for Image {}
// SAFETY: as for `Send`.
unsafe impl Sync for Image {}

impl Image {
    /// # Safety
    /// `region` can be read and written, and nothing borrows it, for as long as the result or a buffer
    /// from it is used.
    pub unsafe fn new(start: usize, region: Region) -> Self {
        Self { start, region }
    }

    /// Copies between ascending `runs` of the file and `packed`. It panics unless they fit both.
    #[inline]
    pub fn copy(&self, runs: Runs, packed: Bytes<'_>) {
        assert!(runs.is_within(self.start..self.start + self.region.len));
        assert_eq!(runs.bytes(), packed.len());
        let runs = Runs { offset: runs.offset - self.start, ..runs };
        // SAFETY: both sides were just checked, and `packed` is a borrow, which the region is not.
        unsafe {
            match packed {
                Bytes::Read(out) => runs.copy::<true>(self.region.start, out.as_mut_ptr()),
                Bytes::Write(data) => {
                    runs.copy::<false>(self.region.start, data.as_ptr().cast_mut())
                }
            }
        }
    }

    /// Copies between `packed` and the data of `tiling` from `position` on.
    pub fn copy_tiled(&self, tiling: &Tiling, position: usize, mut packed: Bytes<'_>) {
        let mut at = 0;
        tiling.for_each_runs(position..position + packed.len(), |runs| {
            self.copy(runs, packed.part(at..at + runs.bytes()));
            at += runs.bytes();
        });
    }

    /// The bytes that stand for `span` of the file.
    pub fn buffer(&self, span: Range<usize>) -> Buffer {
        assert!(self.start <= span.start && span.end <= self.start + self.region.len);
        // SAFETY: they are in the region.
        unsafe { Buffer::contiguous(self.region.start.add(span.start - self.start), span.len()) }
    }
}
