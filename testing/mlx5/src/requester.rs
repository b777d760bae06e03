//! The sending side of a queue pair: reads WQEs, sends requests, and completes them in order.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::adapter::Resources;
use crate::capabilities::{MAX_MESSAGE, MTU};
use crate::counts::Count;
use crate::cq::{Cqe, Kind, syndrome};
use crate::fabric::{Header, Packet, flag, opcode};
use crate::fields::Fields;
use crate::memory::{LOCAL_READ, Segment, Span};
use crate::qp::{self, Qp, State};

/// The unit in which WQEs take space in the ring.
pub const BASIC_BLOCK: usize = 64;
const SEND_COUNTER: usize = 1;
const INLINE: u32 = 1 << 31;
// Bits of `fm_ce_se` in `struct mlx5_wqe_ctrl_seg`.
const SOLICITED: u8 = 2;
const SIGNALLED: u8 = 8;
const FENCE: u8 = 0x80;

pub struct Sq {
    ring: Span,
    record: Span,
    /// Basic blocks that have been read.
    consumed: u16,
    outstanding: VecDeque<Request>,
    /// When the peer was found to be unreachable.
    silent_since: Option<Instant>,
}

struct Request {
    index: u16,
    opcode: u8,
    signalled: bool,
    psn: u32,
    /// Where the response's data goes.
    list: Vec<Segment>,
    /// The response's data, or a syndrome.
    outcome: Option<Result<Vec<u8>, u8>>,
}

impl Sq {
    pub fn new(ring: Span, record: Span) -> Self {
        Self { ring, record, consumed: 0, outstanding: VecDeque::new(), silent_since: None }
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.ring, self.record);
    }

    /// A copy of the next WQE, which may wrap around the ring.
    fn peek(&self) -> Option<Vec<u8>> {
        if self.record.counter(SEND_COUNTER) as u16 == self.consumed {
            return None;
        }
        let block = |index| {
            let offset = (usize::from(self.consumed) + index) * BASIC_BLOCK % self.ring.length;
            self.ring.part(offset, BASIC_BLOCK).read()
        };
        let mut wqe = block(0);
        let length = 16 * usize::from(wqe[7] & 0x3f).max(1);
        (1..length.div_ceil(BASIC_BLOCK)).for_each(|index| wqe.extend(block(index)));
        wqe.truncate(length);
        Some(wqe)
    }

    pub fn take_response(&mut self, Packet { header, data }: Packet) {
        let awaited =
            |request: &&mut Request| request.psn == header.psn && request.outcome.is_none();
        let Some(request) = self.outstanding.iter_mut().find(awaited) else { return };
        match header.syndrome {
            0 => request.outcome = Some(Ok(data)),
            syndrome::RETRY_EXCEEDED => drop(self.silent_since.get_or_insert_with(Instant::now)),
            syndrome => request.outcome = Some(Err(syndrome)),
        }
    }
}

impl Qp {
    pub fn progress_sends(&mut self, resources: &mut Resources) {
        while matches!(self.state, State::Rts | State::Error)
            && let Some(wqe) = self.sq.peek()
        {
            let stopped =
                self.sq.outstanding.back().is_some_and(|last| {
                    wqe[11] & FENCE != 0 || matches!(last.outcome, Some(Err(_)))
                });
            if stopped && self.state == State::Rts {
                break;
            }
            let mut request = Request {
                index: self.sq.consumed,
                opcode: wqe[3],
                signalled: wqe[11] & SIGNALLED != 0,
                psn: self.psn(qp::SQ_PSN),
                list: Vec::new(),
                outcome: None,
            };
            if self.state == State::Rts
                && let Err(syndrome) = self.issue(&wqe, &mut request, resources)
            {
                request.outcome = Some(Err(syndrome));
            }
            self.sq.consumed =
                self.sq.consumed.wrapping_add(wqe.len().div_ceil(BASIC_BLOCK) as u16);
            self.sq.outstanding.push_back(request);
        }
        while let Some(outcome) = self.oldest_outcome(resources)
            && let Some(request) = self.sq.outstanding.pop_front()
        {
            self.complete(&request, outcome, resources);
        }
    }

    fn issue(
        &mut self,
        wqe: &[u8],
        request: &mut Request,
        resources: &mut Resources,
    ) -> Result<(), u8> {
        Count::Wqes.add();
        // The control segment is followed by segments that depend on the opcode, and then by data.
        let (count, mut at) = match (request.opcode, self.datagram) {
            (opcode::NOP, _) => {
                request.outcome = Some(Ok(Vec::new()));
                return Ok(());
            }
            (opcode::SEND, _) => (Count::Sends, 16),
            (opcode::SEND_IMM, _) => (Count::SendsWithImmediate, 16),
            (opcode::WRITE, false) => (Count::Writes, 32),
            (opcode::WRITE_IMM, false) => (Count::WritesWithImmediate, 32),
            (opcode::READ, false) => (Count::Reads, 32),
            (opcode::COMPARE_SWAP, false) => (Count::CompareSwaps, 48),
            (opcode::FETCH_ADD, false) => (Count::FetchAdds, 48),
            _ => return Err(syndrome::LOCAL_QP_OPERATION),
        };
        count.add();
        let mut header = Header {
            opcode: request.opcode,
            flags: if wqe[11] & SOLICITED != 0 { flag::SOLICITED } else { 0 },
            immediate: wqe.at(12),
            address: wqe.be64(16),
            key: wqe.be32(24),
            swap_or_add: wqe.be64(32),
            compare: wqe.be64(40),
            psn: request.psn,
            source_qpn: self.number,
            qpn: self.get(qp::PEER_QPN),
            lid: self.peer_lid(),
            retry_nanoseconds: self.retry_nanoseconds(),
            rnr_retries: self.get(qp::RNR_RETRIES),
            ..Header::default()
        };
        if self.datagram {
            Count::DatagramWqes.add();
            at += self.address(&wqe[at..], &mut header);
        }

        let fetches =
            matches!(request.opcode, opcode::READ | opcode::COMPARE_SWAP | opcode::FETCH_ADD);
        let (mut data, mut inline) = (Vec::new(), false);
        while at < wqe.len() {
            if wqe.be32(at) & INLINE != 0 {
                let end = at + 4 + (wqe.be32(at) & !INLINE) as usize;
                data.extend(wqe.get(at + 4..end).ok_or(syndrome::LOCAL_QP_OPERATION)?);
                (at, inline) = (end.next_multiple_of(16), true);
                continue;
            }
            let segment = Segment::parse(&wqe[at..]);
            if fetches {
                request.list.push(segment);
            } else {
                let span = resources.regions.resolve(self.pd, segment, LOCAL_READ);
                data.extend(span.ok_or(syndrome::LOCAL_PROTECTION)?.read());
            }
            at += 16;
        }
        Count::InlineWqes.add_if(inline);
        let length = data.len() + request.list.iter().map(|segment| segment.length).sum::<usize>();
        if length > if self.datagram { MTU } else { MAX_MESSAGE } {
            return Err(syndrome::LOCAL_LENGTH);
        }
        resources.fabric.send(Header { length: length as u32, ..header }, &data);
        self.advance(qp::SQ_PSN);
        request.outcome = self.datagram.then_some(Ok(Vec::new()));
        Ok(())
    }

    /// Reads `struct mlx5_wqe_av`, and returns its length: the short form has no global part.
    fn address(&self, vector: &[u8], header: &mut Header) -> usize {
        let extended = vector.be32(8) >> 31 != 0;
        let global = extended && vector.be32(28) >> 30 & 1 != 0;
        header.key = if vector.be32(0) >> 31 != 0 { self.get(qp::QKEY) } else { vector.be32(0) };
        (header.qpn, header.lid) = (vector.be32(8) & 0xff_ffff, vector.be16(14));
        header.flags |= flag::DATAGRAM | if global { flag::GRH } else { 0 };
        if extended { 48 } else { 16 }
    }

    fn oldest_outcome(&mut self, resources: &Resources) -> Option<Result<Vec<u8>, u8>> {
        let outcome = self.sq.outstanding.front_mut()?.outcome.take();
        if self.state == State::Error {
            return Some(Err(syndrome::FLUSHED));
        }
        outcome.or_else(|| {
            if resources.fabric.is_gone(self.peer_lid()) {
                self.sq.silent_since.get_or_insert_with(Instant::now);
            }
            let expired =
                self.sq.silent_since?.elapsed() > Duration::from_nanos(self.retry_nanoseconds());
            expired.then_some(Err(syndrome::RETRY_EXCEEDED))
        })
    }

    fn complete(
        &mut self,
        request: &Request,
        outcome: Result<Vec<u8>, u8>,
        resources: &mut Resources,
    ) {
        let cq = resources.cqs.get_mut(&self.send_cq).expect("a queue in use is not destroyed");
        let cqe = Cqe { wqe_opcode: request.opcode, ..self.cqe(request.index) };
        let may_scatter = self.scatter_responses && request.signalled && cq.entry_size == 64;
        let placed = outcome.as_deref().map_err(|syndrome| *syndrome).and_then(|data| {
            let cqe = Cqe { length: data.len() as u32, ..cqe };
            if may_scatter && data.len() <= 32 {
                return Ok(Cqe { scattered: data, ..cqe });
            }
            let written = resources.regions.scatter(self.pd, &request.list, 0, data);
            written.map(|()| cqe).ok_or(syndrome::LOCAL_PROTECTION)
        });
        match placed {
            Ok(cqe) if request.signalled => cq.push(cqe),
            Ok(_) => {}
            Err(syndrome) => {
                cq.push(Cqe { kind: Kind::RequestError, syndrome, ..cqe });
                self.fail();
            }
        }
    }
}
