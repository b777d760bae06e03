//! The receiving side of a queue pair: executes requests in order, and responds to them.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::adapter::Resources;
use crate::capabilities::gid;
use crate::counts::Count;
use crate::cq::{Cqe, Kind, syndrome};
use crate::events::Event;
use crate::fabric::{Fabric, Header, Packet, flag, opcode};
use crate::fields::Fields;
use crate::memory::{REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE, Segment, Span};
use crate::qp::{self, Qp, State};

const GRH_SIZE: usize = 40;
const RETRY_FOR_EVER: u8 = 7;

/// A request that a real requester would retransmit waits here instead.
#[derive(Default)]
pub struct Inbox {
    pub requests: VecDeque<Packet>,
    waiting_since: Option<Instant>,
}

enum Refusal {
    /// The request may succeed later.
    Wait,
    Syndrome(u8),
}

/// A syndrome of `RETRY_EXCEEDED` stands for silence, and starts the requester's timer.
pub fn respond(fabric: &mut Fabric, request: &Header, syndrome: u8, data: &[u8]) {
    if request.flags & flag::DATAGRAM == 0 {
        let (lid, qpn) = (request.source_lid, request.source_qpn);
        fabric.send(Header { opcode: opcode::RESPONSE, lid, qpn, syndrome, ..*request }, data);
    }
}

impl Qp {
    pub fn progress_receives(&mut self, resources: &mut Resources) {
        while let Some(request) = self.inbox.requests.pop_front() {
            let (syndrome, data) = match self.execute(&request, resources) {
                Ok(data) => {
                    self.advance(qp::RQ_PSN);
                    (0, data)
                }
                Err(Refusal::Wait) if !self.datagram => {
                    return self.inbox.requests.push_front(request);
                }
                Err(Refusal::Wait) => (syndrome::RETRY_EXCEEDED, Vec::new()),
                Err(Refusal::Syndrome(syndrome)) => (syndrome, Vec::new()),
            };
            self.inbox.waiting_since = None;
            respond(&mut resources.fabric, &request.header, syndrome, &data);
        }
        while self.state == State::Error
            && let Some(receive) = self.rq.take()
        {
            self.fail_receive(receive.index, syndrome::FLUSHED, resources);
        }
    }

    pub fn abandon_requests(&mut self, fabric: &mut Fabric) {
        for request in self.inbox.requests.drain(..) {
            respond(fabric, &request.header, syndrome::RETRY_EXCEEDED, &[]);
        }
    }

    fn execute(&mut self, request: &Packet, resources: &mut Resources) -> Result<Vec<u8>, Refusal> {
        let header = &request.header;
        if matches!(self.state, State::Reset | State::Init) {
            let limit = Duration::from_nanos(header.retry_nanoseconds);
            return Err(self.wait(limit, syndrome::RETRY_EXCEEDED));
        }
        if self.state == State::Error || !self.expects(header) {
            return Err(Refusal::Syndrome(syndrome::RETRY_EXCEEDED));
        }
        if matches!(header.opcode, opcode::SEND | opcode::SEND_IMM | opcode::WRITE_IMM) {
            let rq = self.srq.map_or(&self.rq, |srq| &resources.srqs[&srq]);
            if rq.posted() == 0 {
                Count::RnrWaits.add_if(self.inbox.waiting_since.is_none());
                let limit = match header.rnr_retries {
                    RETRY_FOR_EVER => Duration::MAX,
                    retries => self.rnr_delay() * retries.into(),
                };
                return Err(self.wait(limit, syndrome::RNR_RETRY_EXCEEDED));
            }
        }
        match header.opcode {
            opcode::READ if header.length == 0 => {}
            opcode::READ => return Ok(self.target(header, REMOTE_READ, resources)?.read()),
            opcode::COMPARE_SWAP | opcode::FETCH_ADD => return self.atomic(header, resources),
            opcode::WRITE | opcode::WRITE_IMM if header.length > 0 => {
                self.target(header, REMOTE_WRITE, resources)?.write(0, &request.data);
            }
            _ => {}
        }
        if !matches!(header.opcode, opcode::READ | opcode::WRITE) {
            self.receive(request, resources)?;
        }
        Ok(Vec::new())
    }

    fn expects(&self, header: &Header) -> bool {
        if header.flags & flag::DATAGRAM != 0 {
            return self.datagram && header.key == self.get(qp::QKEY);
        }
        let peer = (self.peer_lid(), self.get(qp::PEER_QPN), self.psn(qp::RQ_PSN));
        !self.datagram && (header.source_lid, header.source_qpn, header.psn) == peer
    }

    fn wait(&mut self, limit: Duration, syndrome: u8) -> Refusal {
        let waited = self.inbox.waiting_since.get_or_insert_with(Instant::now).elapsed();
        if waited < limit { Refusal::Wait } else { Refusal::Syndrome(syndrome) }
    }

    fn refuse(&mut self, event: Event, syndrome: u8) -> Refusal {
        self.events.raise(event);
        self.fail();
        Refusal::Syndrome(syndrome)
    }

    fn target(
        &mut self,
        header: &Header,
        access: u32,
        resources: &Resources,
    ) -> Result<Span, Refusal> {
        let segment =
            Segment { key: header.key, address: header.address, length: header.length as usize };
        let enabled = self.get::<u32>(qp::ACCESS) & access != 0;
        let span = resources.regions.resolve(self.pd, segment, access).filter(|_| enabled);
        span.ok_or_else(|| self.refuse(Event::QpAccessError, syndrome::REMOTE_ACCESS))
    }

    fn atomic(&mut self, header: &Header, resources: &Resources) -> Result<Vec<u8>, Refusal> {
        if !header.address.is_multiple_of(8) || header.length != 8 {
            return Err(self.refuse(Event::QpRequestError, syndrome::REMOTE_INVALID_REQUEST));
        }
        let target = self.target(header, REMOTE_ATOMIC, resources)?;
        let before = if header.opcode == opcode::FETCH_ADD {
            target.atomic().fetch_add(header.swap_or_add, SeqCst)
        } else {
            let swapped = target.atomic().compare_exchange(
                header.compare,
                header.swap_or_add,
                SeqCst,
                SeqCst,
            );
            swapped.unwrap_or_else(|found| found)
        };
        Ok(before.to_ne_bytes().into())
    }

    fn receive(
        &mut self,
        Packet { header, data }: &Packet,
        resources: &mut Resources,
    ) -> Result<(), Refusal> {
        let rq = self.srq.and_then(|srq| resources.srqs.get_mut(&srq)).unwrap_or(&mut self.rq);
        let receive = rq.take().ok_or(Refusal::Wait)?;
        let (kind, data) = match header.opcode {
            opcode::WRITE_IMM => (Kind::ReceivedWrite, &[][..]),
            opcode::SEND_IMM => (Kind::ReceivedSendWithImmediate, &data[..]),
            _ => (Kind::ReceivedSend, &data[..]),
        };
        let skip = if self.datagram { GRH_SIZE } else { 0 };
        if skip + data.len() > receive.list.iter().map(|segment| segment.length).sum() {
            self.fail_receive(receive.index, syndrome::LOCAL_LENGTH, resources);
            return Err(Refusal::Syndrome(syndrome::REMOTE_INVALID_REQUEST));
        }
        let cq = resources.cqs.get_mut(&self.receive_cq).expect("a queue in use is not destroyed");
        let in_cqe = self.scatter_receives && (1..=cq.entry_size / 2).contains(&data.len());
        let has_grh = header.flags & flag::GRH != 0;
        let place = |skip, bytes: &[u8]| {
            resources.regions.scatter(receive.pd, &receive.list, skip, bytes).is_some()
        };
        if !(in_cqe || place(skip, data) && (!has_grh || place(0, &grh(header)))) {
            self.fail_receive(receive.index, syndrome::LOCAL_PROTECTION, resources);
            return Err(Refusal::Syndrome(syndrome::REMOTE_OPERATION));
        }
        Count::ScatteredReceives.add_if(in_cqe);
        cq.push(Cqe {
            kind,
            length: skip as u32 + header.length,
            immediate: if kind == Kind::ReceivedSend { 0 } else { header.immediate },
            source_lid: header.source_lid,
            source_qpn: header.source_qpn,
            has_grh,
            solicited: header.flags & flag::SOLICITED != 0,
            scattered: if in_cqe { data } else { &[] },
            ..self.cqe(receive.index)
        });
        Ok(())
    }

    fn fail_receive(&mut self, index: u16, syndrome: u8, resources: &mut Resources) {
        let cq = resources.cqs.get_mut(&self.receive_cq).expect("a queue in use is not destroyed");
        cq.push(Cqe { kind: Kind::ReceiveError, syndrome, ..self.cqe(index) });
        self.fail();
    }
}

/// The global route header: an IPv6 header whose next header is InfiniBand's transport.
fn grh(header: &Header) -> [u8; GRH_SIZE] {
    let mut grh = [0; GRH_SIZE];
    (grh[0], grh[6]) = (0x60, 0x1b);
    grh.set(8, [gid(header.source_lid), gid(header.lid)]);
    grh
}
