//! The bytes of a stream that are not acknowledged, and how many of them may be in flight.
//!
//! The window follows TCP Reno (RFC 5681), since what overflows is the same: a queue that many share.

use std::collections::VecDeque;

use bytemuck::{bytes_of, pod_read_unaligned};
use twill_transport::Header;

use super::Micros;
use crate::{sizes::HEADER, wire::payload_len};

/// A short datagram takes a whole receive buffer, so it counts as this many bytes.
const LEAST_COST: u32 = 1 << 10;
const INITIAL_WINDOW: u32 = 16 << 10;
/// Also the bytes from which no further message is taken.
pub const MAX_WINDOW: u32 = 64 << 10;

/// Whether position `a` is before `b`. Positions wrap around.
pub fn is_before(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

#[derive(Default)]
pub struct Outbound {
    /// Whole frames, from position `start`.
    bytes: Vec<u8>,
    start: u32,
    /// The start of the frame that holds `acknowledged`.
    frame: u32,
    pub acknowledged: u32,
    /// The first byte to send next.
    next: u32,
    /// The end of the last urgent frame, until that is acknowledged.
    urgent: Option<u32>,
    /// The end and the cost of each datagram in flight.
    flight: VecDeque<(u32, u32)>,
    window: u32,
    slow_start_until: u32,
    /// What was sent again because of a gap, and the end of the flight at the time.
    repair: Option<(u32, u32)>,
    /// The receiver has no room.
    pub is_refused: bool,
    /// When the first byte is sent again, since when it has waited, and the times in a row.
    pub deadline: Micros,
    pub since: Micros,
    pub retries: u32,
    /// How long the peer has not answered.
    pub silence: Micros,
}

/// The data of one datagram.
pub struct Segment<'a> {
    pub position: u32,
    pub data: &'a [u8],
    pub is_first: bool,
    pub is_urgent: bool,
}

impl Outbound {
    /// Starts anew at `position`, and keeps the memory.
    pub fn restart(mut self, position: u32) -> Self {
        self.bytes.clear();
        self.flight.clear();
        Self {
            bytes: self.bytes,
            flight: self.flight,
            start: position,
            frame: position,
            acknowledged: position,
            next: position,
            window: INITIAL_WINDOW,
            slow_start_until: MAX_WINDOW,
            ..Self::default()
        }
    }

    pub fn end(&self) -> u32 {
        self.start.wrapping_add(self.bytes.len() as u32)
    }

    /// The bytes that are not acknowledged.
    pub fn len(&self) -> u32 {
        self.end().wrapping_sub(self.acknowledged)
    }

    pub fn is_all_sent(&self) -> bool {
        self.next == self.end()
    }

    pub fn has_urgent(&self) -> bool {
        self.urgent.is_some()
    }

    fn bytes_from(&self, position: u32) -> &[u8] {
        &self.bytes[position.wrapping_sub(self.start) as usize..]
    }

    /// Appends a frame whose `len` bytes of payload `fill` writes.
    pub fn push(
        &mut self,
        header: &Header,
        len: usize,
        is_urgent: bool,
        fill: &mut dyn FnMut(&mut [u8]),
    ) {
        self.bytes
            .extend_from_slice(bytes_of(&Header { frame: header.frame | len as u32, ..*header }));
        let payload = self.bytes.len();
        self.bytes.resize(payload + len, 0);
        fill(&mut self.bytes[payload..]);
        if is_urgent {
            (self.urgent, self.is_refused) = (Some(self.end()), false);
        }
    }

    /// The frames that are not wholly acknowledged, each with its position.
    pub fn frames(&self) -> impl Iterator<Item = (u32, Header, &[u8])> {
        let mut next = self.frame;
        std::iter::from_fn(move || {
            let (header, rest) = self.bytes_from(next).split_at_checked(HEADER)?;
            let (position, header) = (next, pod_read_unaligned(header));
            next = next.wrapping_add((HEADER + payload_len(&header)) as u32);
            Some((position, header, &rest[..payload_len(&header)]))
        })
    }

    fn segment(&self, position: u32, max_data: u16) -> Segment<'_> {
        let rest = self.bytes_from(position);
        Segment {
            position,
            data: &rest[..rest.len().min(max_data.into())],
            is_first: position == self.frame && position == self.acknowledged,
            is_urgent: self.urgent.is_some(),
        }
    }

    /// The next datagram that the window allows.
    pub fn take_segment(&mut self, max_data: u16) -> Option<Segment<'_>> {
        let (position, len) = (self.next, self.segment(self.next, max_data).data.len() as u32);
        let cost = len.max(LEAST_COST);
        let in_flight: u32 = self.flight.iter().map(|(_, cost)| cost).sum();
        if len == 0 || self.is_refused || in_flight > 0 && in_flight + cost > self.window {
            return None;
        }
        self.next = position.wrapping_add(len);
        self.flight.push_back((self.next, cost));
        Some(self.segment(position, max_data))
    }

    /// Notes that all before `position` has arrived, and returns how many bytes that adds.
    pub fn acknowledge(&mut self, position: u32) -> u32 {
        let more = position.wrapping_sub(self.acknowledged);
        if more == 0 || more > self.len() {
            return 0;
        }
        self.acknowledged = position;
        self.next = if is_before(self.next, position) { position } else { self.next };
        self.urgent.take_if(|end| !is_before(position, *end));
        while let Some(&(_, cost)) =
            self.flight.front().filter(|(end, _)| !is_before(position, *end))
        {
            self.flight.pop_front();
            let growth =
                if self.window < self.slow_start_until { cost } else { cost * cost / self.window };
            self.window = (self.window + growth).min(MAX_WINDOW);
        }
        let starts = self.frames().map(|(start, ..)| start).chain([self.end()]);
        self.frame =
            starts.take_while(|start| !is_before(position, *start)).last().unwrap_or(self.frame);
        let done = self.frame.wrapping_sub(self.start) as usize;
        if done > self.bytes.len() / 2 {
            self.bytes.drain(..done);
            self.start = self.frame;
        }
        more
    }

    /// The datagram to send again for a gap at the receiver, unless that has been done.
    pub fn repair_gap(&mut self, max_data: u16) -> Option<Segment<'_>> {
        let flight_end = match self.repair {
            Some((position, _)) if position == self.acknowledged => return None,
            Some((_, end)) if is_before(self.acknowledged, end) => end,
            _ => {
                self.window = (self.window / 2).max(LEAST_COST);
                self.slow_start_until = self.window;
                self.next
            }
        };
        self.repair = Some((self.acknowledged, flight_end));
        // The window has yet to send what a timeout has put back.
        (self.next != self.acknowledged).then(|| self.segment(self.acknowledged, max_data))
    }

    /// Takes all that is in flight for lost, and starts again with one datagram.
    pub fn go_back(&mut self) {
        if self.retries <= 1 {
            self.slow_start_until = (self.window / 2).max(2 * LEAST_COST);
        }
        (self.next, self.window) = (self.acknowledged, LEAST_COST);
        self.flight.clear();
    }
}
