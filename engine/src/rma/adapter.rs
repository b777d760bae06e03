//! Accumulates and swaps of one word by the target's adapter: where they are atomic, and their order.
//!
//! An adapter does not take the accumulate lock. It is used only where that is not needed:
//!
//! - This process has acquired the target's exclusive lock, so no other process accesses it.
//! - The adapter has [`Atomics::Processor`], and so the target's CPUs use [`Words`](super::words).
//!
//! Transfers are ordered neither with each other nor with messages, but one origin's accumulates
//! must be (MPI 4.1, section 12.7.2). So in such an epoch each accumulate holds a [`Claim`]: a word
//! has at most one transfer in flight, and a target never has both transfers and messages. That also
//! keeps an exclusive holder's own messages atomic with its transfers.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use twill_transport::{Atomics, Operation};

use super::{
    Access, Flavor, Member, Window,
    access::Checked,
    words::{WORD, is_word},
};
use crate::{
    Buffer,
    op::Predefined,
    worker::{lock, until},
};

/// This process's accumulates and swaps on one member.
#[derive(Default)]
pub(super) struct InFlight {
    /// The offsets of the words that have a transfer, each with that transfer's serial number.
    transfers: FxHashMap<usize, u64>,
    serial: u64,
    /// The messages that wait to be sent, or for a reply. One without a reply counts until it is
    /// recorded as posted, and from then on as unconfirmed.
    messages: usize,
}

/// An entry in [`InFlight`], which is removed when this is dropped.
pub(super) struct Claim {
    in_flight: Arc<Mutex<InFlight>>,
    /// The operation and its word's offset, or `None` for a message.
    pub(super) transfer: Option<(Operation, usize)>,
    /// Receives the previous value of a transfer, if the program does not want it.
    discarded: Vec<u8>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut in_flight = lock(&self.in_flight);
        match self.transfer {
            Some((_, offset)) => drop(in_flight.transfers.remove(&offset)),
            None => in_flight.messages -= 1,
        }
    }
}

impl Window {
    /// Whether the adapter of `member` is atomic with every other path in the present epoch. The
    /// answer changes only between epochs, when nothing is in flight.
    #[inline]
    pub(super) fn may_use_adapter(&self, member: &Member) -> bool {
        let atomics = member.control_keys.atomics();
        let is_atomic = match atomics {
            Atomics::None => false,
            Atomics::Adapter => member.epoch.holds_exclusive_lock(),
            Atomics::Processor => true,
        };
        // A transfer that is certain to be refused would only make later accumulates wait.
        is_atomic
            && member.control.is_none()
            && (self.flavor == Flavor::Dynamic || member.memory_keys.atomics() == atomics)
            && self.members[self.comm.rank() as usize].control_keys.atomics() != Atomics::None
    }

    /// Chooses between a transfer and a message, and waits until that cannot overtake an earlier
    /// accumulate. A transfer's `access` is made to fetch, so that if the link refuses, its message
    /// has a reply, and the claim lasts until the target has applied it.
    pub(super) async fn claim(
        &self,
        member: &Member,
        access: &mut Access,
        checked: &Checked<'_>,
    ) -> Claim {
        let in_flight = Arc::clone(member.in_flight.get_or_init(Arc::default));
        let transfer = as_transfer(member, access, checked);
        // A fetch waits for the transfer before it. An accumulate that does not fetch is often one
        // of many, which are pipelined only as messages.
        if let Some((_, offset)) = transfer
            && !matches!(access, Access::Accumulate { old: None, .. })
        {
            let serial = || lock(&in_flight).transfers.get(&offset).copied();
            if let earlier @ Some(_) = serial() {
                until(|| (serial() != earlier).then_some(())).await;
            }
        }
        let transfer = {
            let state = &mut *lock(&in_flight);
            let transfer = transfer.filter(|(_, offset)| {
                state.messages == 0
                    && !self.outstanding.has_unconfirmed(checked.target.rank)
                    && !state.transfers.contains_key(offset)
            });
            state.serial += 1;
            match transfer {
                Some((_, offset)) => drop(state.transfers.insert(offset, state.serial)),
                None => state.messages += 1,
            }
            transfer
        };
        let mut claim = Claim { in_flight, transfer, discarded: Vec::new() };
        if transfer.is_none() {
            // No transfer begins while this message is counted, so the wait ends.
            until(|| lock(&claim.in_flight).transfers.is_empty().then_some(())).await;
        } else if let Access::Accumulate { old: old @ None, .. } = access {
            claim.discarded = vec![0; WORD];
            // SAFETY: the claim is kept until the operation completes, and nothing reads the bytes.
            *old = Some(unsafe { Buffer::contiguous(claim.discarded.as_mut_ptr(), WORD) });
        }
        claim
    }
}

/// What an adapter would do for `access`, and the offset of its word.
fn as_transfer(
    member: &Member,
    access: &Access,
    checked: &Checked<'_>,
) -> Option<(Operation, usize)> {
    let offset = checked.memory.region()?.start.addr();
    // A dynamic window has no keys of its own, and its offsets are addresses.
    if checked.len != WORD
        || !checked.target.datatype.uniform_primitive().is_some_and(is_word)
        || !member.memory_keys.at(offset).is_aligned_for_atomics()
    {
        return None;
    }
    let value = |buffer: &Buffer| {
        let mut bytes = [0; WORD];
        buffer.read(0, &mut bytes);
        u64::from_ne_bytes(bytes)
    };
    let operation = match access {
        Access::Accumulate { data, op: Predefined::Sum, .. } => Operation::FetchAdd(value(data)),
        // Adding 0 writes the word back, which could undo a store by the target's program.
        Access::Accumulate { op: Predefined::NoOp, .. } => match member.control_keys.atomics() {
            Atomics::Processor => Operation::FetchAdd(0),
            _ => Operation::Get,
        },
        Access::CompareSwap { desired, expected, .. } => {
            Operation::CompareSwap { expected: value(expected), desired: value(desired) }
        }
        _ => return None,
    };
    Some((operation, offset))
}
