//! The bytes of a stream that have arrived and are no whole frame yet.

use bytemuck::pod_read_unaligned;
use twill_transport::Header;

use super::outbound::{MAX_WINDOW, is_before};
use crate::{sizes::HEADER, wire::payload_len};

#[derive(Default)]
pub struct Reassembly {
    /// The start of a frame.
    partial: Vec<u8>,
    /// What came after a gap, by position.
    early: Vec<(u32, Box<[u8]>)>,
}

impl Reassembly {
    pub fn is_empty(&self) -> bool {
        self.partial.is_empty() && self.early.is_empty()
    }

    pub fn has_gap(&self) -> bool {
        !self.early.is_empty()
    }

    pub fn early_bytes(&self) -> usize {
        self.early.iter().map(|(_, data)| data.len()).sum()
    }

    pub fn partial_len(&self) -> u32 {
        self.partial.len() as u32
    }

    /// Takes `data` at `position` of a stream whose bytes before `received` are here, and passes on
    /// the frames that it completes.
    pub fn add(
        &mut self,
        received: &mut u32,
        position: u32,
        data: &[u8],
        frame: &mut impl FnMut(Header, &[u8]),
    ) {
        if is_before(*received, position) {
            let is_in_window =
                position.wrapping_sub(*received) < MAX_WINDOW && self.early.len() < 128;
            let place = self.early.partition_point(|(start, _)| is_before(*start, position));
            if is_in_window && self.early.get(place).is_none_or(|(start, _)| *start != position) {
                self.early.insert(place, (position, data.into()));
            }
            return;
        }
        self.append(received, position, data, frame);
        while self.early.first().is_some_and(|(start, _)| !is_before(*received, *start)) {
            let (position, data) = self.early.remove(0);
            self.append(received, position, &data, frame);
        }
    }

    fn append(
        &mut self,
        received: &mut u32,
        position: u32,
        data: &[u8],
        frame: &mut impl FnMut(Header, &[u8]),
    ) {
        let new = data.get(received.wrapping_sub(position) as usize..).unwrap_or_default();
        *received = received.wrapping_add(new.len() as u32);
        if self.partial.is_empty() {
            self.partial.extend_from_slice(split_frames(new, frame));
        } else {
            self.partial.extend_from_slice(new);
            let done = self.partial.len() - split_frames(&self.partial, frame).len();
            self.partial.drain(..done);
        }
    }
}

/// Passes on the whole frames of `bytes`, and returns the rest.
fn split_frames<'a>(mut bytes: &'a [u8], frame: &mut impl FnMut(Header, &[u8])) -> &'a [u8] {
    while let Some((header, rest)) = bytes.split_at_checked(HEADER)
        && let header = pod_read_unaligned(header)
        && let Some((payload, rest)) = rest.split_at_checked(payload_len(&header))
    {
        frame(header, payload);
        bytes = rest;
    }
    bytes
}
