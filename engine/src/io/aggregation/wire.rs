//! The messages between a member and an aggregator. The first has the number of the member's first window
//! there. Then, for each window:
//!
//! 1. The member sends a [`Header`], and the list of its runs if the aggregator needs that.
//! 2. If they share memory, the aggregator sends a [`Grant`] once the slot is free or has been read. The
//!    member copies its data, and answers with an empty message.
//! 3. Otherwise the packed data is one message. That of a read is cut short where the file ends.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::{
    Result, collective::PERSISTENT_TAGS, datatype::Runs, error::fail, fallible, io::tiling::Tiling,
};

/// A file's communicator has no persistent collectives. Their tags are halted by a member's death.
pub(super) const FIRST_TAG: i32 = PERSISTENT_TAGS;
pub(super) const HEADER_TAG: i32 = FIRST_TAG - 1;
pub(super) const LIST_TAG: i32 = HEADER_TAG - 1;

/// The tags of the grant and of the data. Windows may overtake each other, so each lane has its own.
pub(super) fn lane_tags(lane: usize) -> (i32, i32) {
    let first = LIST_TAG - 1 - 2 * i32::from(lane as u8);
    (first, first - 1)
}

/// In the place of a window's number.
pub(super) const NO_WINDOW: usize = usize::MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    /// The member's next window at this aggregator. So no round needs a collective, and windows with no
    /// data cost nothing.
    pub next: usize,
    pub lane: usize,
    /// The offsets of its first byte, and past its last.
    pub start: usize,
    pub end: usize,
    pub bytes: usize,
    pub list_len: usize,
    /// The bitwise or of the list's offsets, lengths and strides.
    pub grain: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Grant {
    pub slot: usize,
    /// The offset up to which the slot is valid.
    pub end: usize,
}

/// Runs within a window, as variable-length integers. A regular pattern takes one entry.
#[derive(Default)]
pub(super) struct List(pub Vec<u8>);

impl List {
    /// The list of `data`, which lies in the window at the offset `start`, and its grain.
    pub fn of(tiling: &Tiling, data: Range<usize>, start: usize) -> Result<(Self, usize)> {
        let (mut list, mut grain, mut entry) = (Ok(Vec::new()), 0, [0; 40]);
        tiling.for_each_runs(data, |Runs { offset, len, stride, count }| {
            let fields = (offset - start, len, if count > 1 { stride as usize } else { 0 }, count);
            grain |= fields.0 | fields.1 | fields.2;
            let entry = postcard::to_slice(&fields, &mut entry).expect("an integer takes 10 bytes");
            if let Ok(bytes) = &mut list {
                match fallible::reserve(bytes, entry.len()) {
                    Ok(()) => bytes.extend_from_slice(entry),
                    Err(error) => list = Err(error),
                }
            }
        });
        Ok((Self(list?), grain))
    }

    /// Visits its runs, each with its place among the packed `bytes`. It fails unless they are those
    /// bytes, and lie in `window`.
    pub fn for_each(
        &self,
        window: &Range<usize>,
        bytes: usize,
        mut visit: impl FnMut(Runs, Range<usize>),
    ) -> Result<()> {
        let (mut rest, mut at) = (&self.0[..], 0);
        while let Ok(((offset, len, stride, count), after)) =
            postcard::take_from_bytes::<(usize, usize, usize, usize)>(rest)
        {
            let runs = Runs {
                offset: window.start.saturating_add(offset),
                len,
                stride: stride as isize,
                count,
            };
            if !runs.is_within(window.clone()) || runs.bytes() > bytes - at {
                break;
            }
            visit(runs, at..at + runs.bytes());
            (rest, at) = (after, at + runs.bytes());
        }
        if !rest.is_empty() || at != bytes {
            fail!(Intern, "a peer sent a damaged list of runs for offsets {window:?} of a file");
        }
        Ok(())
    }
}
