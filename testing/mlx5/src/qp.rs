//! Queue pairs: their attributes and states.

use std::ops::Range;
use std::os::fd::RawFd;
use std::time::Duration;

use rustix::io::{Errno, Result};

use crate::cq::Cqe;
use crate::events::{Event, Source};
use crate::fields::Fields;
use crate::requester::Sq;
use crate::responder::Inbox;
use crate::rq::Rq;

/// From `enum ibv_qp_state`.
#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Reset = 0,
    Init = 1,
    Rtr = 2,
    Rts = 3,
    Error = 6,
}

/// A bit of `enum ibv_qp_attr_mask`, and its bytes in `struct ib_uverbs_modify_qp`.
pub struct Attribute(u32, Range<usize>);

const STATE: Attribute = Attribute(0, 96..97);
pub const ACCESS: Attribute = Attribute(3, 88..92);
const PKEY_INDEX: Attribute = Attribute(4, 92..94);
const PORT: Attribute = Attribute(5, 104..105);
pub const QKEY: Attribute = Attribute(6, 72..76);
const ADDRESS: Attribute = Attribute(7, 0..32);
const MTU: Attribute = Attribute(8, 98..99);
const TIMEOUT: Attribute = Attribute(9, 105..106);
const RETRIES: Attribute = Attribute(10, 106..107);
pub const RNR_RETRIES: Attribute = Attribute(11, 107..108);
pub const RQ_PSN: Attribute = Attribute(12, 76..80);
const READS: Attribute = Attribute(13, 101..102);
const RNR_TIMER: Attribute = Attribute(15, 103..104);
pub const SQ_PSN: Attribute = Attribute(16, 80..84);
const PEER_READS: Attribute = Attribute(17, 102..103);
pub const PEER_QPN: Attribute = Attribute(20, 84..88);

const RC_INIT: &[Attribute] = &[PKEY_INDEX, PORT, ACCESS];
const RC_RTR: &[Attribute] = &[ADDRESS, MTU, PEER_QPN, RQ_PSN, PEER_READS, RNR_TIMER];
const RC_RTS: &[Attribute] = &[TIMEOUT, RETRIES, RNR_RETRIES, SQ_PSN, READS];
const UD_INIT: &[Attribute] = &[PKEY_INDEX, PORT, QKEY];

pub struct Qp {
    pub number: u32,
    pub user_index: u32,
    pub context: RawFd,
    pub pd: u32,
    pub datagram: bool,
    pub signal_all: bool,
    pub scatter_receives: bool,
    pub scatter_responses: bool,
    /// The BlueFlame register that the kernel chose, unless a thread domain has one.
    pub register: Option<u32>,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub srq: Option<u32>,
    pub sq: Sq,
    pub rq: Rq,
    pub inbox: Inbox,
    pub state: State,
    /// In the layout of `struct ib_uverbs_modify_qp`.
    pub attributes: [u8; 112],
    pub events: Source,
}

impl Qp {
    pub fn get<T: bytemuck::Pod>(&self, attribute: Attribute) -> T {
        self.attributes[attribute.1].at(0)
    }

    pub fn peer_lid(&self) -> u16 {
        self.attributes.at(20)
    }

    /// Sequence numbers count messages here, not packets.
    pub fn psn(&self, which: Attribute) -> u32 {
        self.get::<u32>(which) & 0xff_ffff
    }

    pub fn advance(&mut self, psn: Attribute) {
        let at = psn.1.start;
        let next = (self.psn(psn) + 1) & 0xff_ffff;
        self.attributes.set(at, next);
    }

    /// How long it takes to give up on a silent peer. A timeout of 0 means for ever.
    pub fn retry_nanoseconds(&self) -> u64 {
        match self.get::<u8>(TIMEOUT) & 31 {
            0 => u64::MAX,
            timeout => (4096 << timeout) * (u64::from(self.get::<u8>(RETRIES) & 7) + 1),
        }
    }

    pub fn rnr_delay(&self) -> Duration {
        Duration::from_micros(match self.get::<u8>(RNR_TIMER) & 31 {
            0 => 655_360,
            1 => 10,
            code => (10 + 5 * u64::from(code % 2)) << (code / 2),
        })
    }

    pub fn cqe(&self, wqe_index: u16) -> Cqe<'static> {
        Cqe { qpn: self.number, user_index: self.user_index, wqe_index, ..Cqe::default() }
    }

    pub fn fail(&mut self) {
        if self.state != State::Error && self.srq.is_some() {
            self.events.raise(Event::LastWqeReached);
        }
        self.state = State::Error;
    }

    pub fn modify(&mut self, command: &[u8]) -> Result<()> {
        use State::*;
        let given = |attribute: &Attribute| command.at::<u32>(68) >> attribute.0 & 1 != 0;
        let wanted = if given(&STATE) { command.at(STATE.1.start) } else { self.state as u8 };
        let next = [Reset, Init, Rtr, Rts, Error].into_iter().find(|state| *state as u8 == wanted);
        let next = next.ok_or(Errno::OPNOTSUPP)?;
        let required = match (self.state, next, self.datagram) {
            (Reset, Init, false) => RC_INIT,
            (Init, Rtr, false) => RC_RTR,
            (Rtr, Rts, false) => RC_RTS,
            (Reset, Init, true) => UD_INIT,
            (Rtr, Rts, true) => &[SQ_PSN],
            (_, Reset | Error, _) | (Init, Init | Rtr, _) | (Rts, Rts, _) => &[],
            _ => return Err(Errno::INVAL),
        };
        if !required.iter().all(given) || given(&PORT) && command.at::<u8>(PORT.1.start) != 1 {
            return Err(Errno::INVAL);
        }
        for Attribute(_, bytes) in
            [RC_INIT, RC_RTR, RC_RTS, UD_INIT].into_iter().flatten().filter(|a| given(a))
        {
            self.attributes[bytes.clone()].copy_from_slice(&command[bytes.clone()]);
        }
        match next {
            Error => self.fail(),
            Reset => {
                self.sq.reset();
                self.rq.reset();
            }
            _ => {}
        }
        self.state = next;
        Ok(())
    }

    /// Fills `struct ib_uverbs_query_qp_resp`.
    pub fn query(&self, response: &mut [u8]) {
        response.set(0, self.attributes.at::<[u8; 32]>(0));
        response.set(84, self.attributes.at::<[u8; 36]>(72));
        response.set(108, [self.state as u8; 2]);
        response.set(122, u8::from(self.signal_all));
    }
}
