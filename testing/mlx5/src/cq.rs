//! Completion queues. The layout of an entry is `struct mlx5_cqe64`.

use std::sync::atomic::Ordering::SeqCst;

use crate::counts::Count;
use crate::events::{Event, Source};
use crate::fields::Fields;
use crate::memory::Span;

/// Why a work request failed.
pub mod syndrome {
    pub const LOCAL_LENGTH: u8 = 0x01;
    pub const LOCAL_QP_OPERATION: u8 = 0x02;
    pub const LOCAL_PROTECTION: u8 = 0x04;
    pub const FLUSHED: u8 = 0x05;
    pub const REMOTE_INVALID_REQUEST: u8 = 0x12;
    pub const REMOTE_ACCESS: u8 = 0x13;
    pub const REMOTE_OPERATION: u8 = 0x14;
    pub const RETRY_EXCEEDED: u8 = 0x15;
    pub const RNR_RETRY_EXCEEDED: u8 = 0x16;
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    #[default]
    Request = 0,
    ReceivedWrite = 1,
    ReceivedSend = 2,
    ReceivedSendWithImmediate = 3,
    RequestError = 13,
    ReceiveError = 14,
}

#[derive(Clone, Copy, Default)]
pub struct Cqe<'a> {
    pub kind: Kind,
    pub qpn: u32,
    pub user_index: u32,
    pub wqe_index: u16,
    pub wqe_opcode: u8,
    pub length: u32,
    pub immediate: u32,
    pub source_lid: u16,
    pub source_qpn: u32,
    pub has_grh: bool,
    pub solicited: bool,
    pub syndrome: u8,
    /// Data that the provider copies to its buffer.
    pub scattered: &'a [u8],
}

const CONSUMER_INDEX: usize = 0;
const ARM: usize = 1;
const INDEX_MASK: u32 = 0xff_ffff;
const SOLICITED_ONLY: u32 = 1 << 24;
/// The provider only writes the arm word and never with this value, so each write can be seen.
const ARM_TAKEN: u32 = !0;

pub struct Cq {
    ring: Span,
    record: Span,
    pub entry_size: usize,
    produced: u32,
    /// What `produced` was after the last solicited or failed completion.
    solicited: u32,
    armed: Option<u32>,
    /// An arm with the sequence number of the last event is ignored: that event is still unread.
    notified_sequence: Option<u32>,
    overrun: bool,
    /// Then the program need not say how far it has read, and UCX does not.
    pub ignores_overrun: bool,
    pub completions: Option<Source>,
    pub events: Source,
}

impl Cq {
    pub fn new(
        ring: Span,
        record: Span,
        entry_size: usize,
        completions: Option<Source>,
        events: Source,
    ) -> Self {
        record.word(ARM).store(ARM_TAKEN, SeqCst);
        let (armed, notified_sequence, overrun) = (None, None, false);
        Self {
            ring,
            record,
            entry_size,
            produced: 0,
            solicited: 0,
            armed,
            notified_sequence,
            overrun,
            ignores_overrun: false,
            completions,
            events,
        }
    }

    pub fn push(&mut self, cqe: Cqe) {
        let entries = (self.ring.length / self.entry_size) as u32;
        let full = self.since(self.record.counter(CONSUMER_INDEX)) >= entries;
        if full && !self.overrun && !self.ignores_overrun {
            self.overrun = true;
            self.events.raise(Event::CqError);
        }
        if self.overrun {
            return;
        }
        let mut bytes = [0; 64];
        bytes.set(22, cqe.source_lid.to_be());
        bytes.set(24, (u32::from(cqe.has_grh) << 28 | cqe.source_qpn).to_be());
        bytes.set(32, cqe.user_index.to_be());
        bytes.set(36, cqe.immediate);
        bytes.set(44, cqe.length.to_be());
        bytes.set(55, cqe.syndrome);
        bytes.set(56, (u32::from(cqe.wqe_opcode) << 24 | cqe.qpn).to_be());
        bytes.set(60, cqe.wqe_index.to_be());
        let entry =
            self.ring.part((self.produced % entries) as usize * self.entry_size, self.entry_size);
        let format = match cqe.scattered.len() {
            0 => 0,
            // Over the source's address, which the provider then reports as garbage.
            length @ ..=32 => {
                bytes[..length].copy_from_slice(cqe.scattered);
                4
            }
            _ => {
                entry.write(0, cqe.scattered);
                8
            }
        };
        let owner = u8::from(self.produced & entries != 0);
        self.produced = self.produced.wrapping_add(1);
        if cqe.solicited || cqe.syndrome != 0 {
            self.solicited = self.produced;
        }
        match cqe.kind {
            Kind::Request => Count::SendCqes.add(),
            Kind::RequestError | Kind::ReceiveError => Count::ErrorCqes.add(),
            _ => Count::ReceiveCqes.add(),
        }
        entry.write(self.entry_size - 64, &bytes[..63]);
        let flags = format | u8::from(cqe.solicited) << 1 | owner;
        entry.publish(self.entry_size - 1, (cqe.kind as u8) << 4 | flags);
    }

    fn since(&self, index: u32) -> u32 {
        self.produced.wrapping_sub(index) & INDEX_MASK
    }

    /// Raises an event if the queue is armed and has an entry beyond the index that armed it.
    pub fn notify(&mut self) {
        let word = u32::from_be(self.record.word(ARM).swap(ARM_TAKEN, SeqCst));
        if word != ARM_TAKEN && Some(word >> 28) != self.notified_sequence {
            self.armed = Some(word);
        }
        let Some(arm) = self.armed else { return };
        let ignored = if arm & SOLICITED_ONLY == 0 { 0 } else { self.since(self.solicited) };
        if self.since(arm) > ignored
            && let Some(completions) = &mut self.completions
        {
            (self.armed, self.notified_sequence) = (None, Some(arm >> 28));
            Count::CompletionEvents.add();
            completions.notify();
        }
    }
}
