//! RMA operations. One uses RDMA if the link allows. Otherwise it goes as an active message, with
//! an optional reply, which needs no credit and no matching.

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;
use twill_transport::{
    Atomics, Capabilities, Header, Kind, Operation, ProcessName, Region, RemoteKey, Transfer,
    TransferId,
};

use super::{
    Engine, PacketType,
    endpoint::{Endpoint, Queued, State},
};
use crate::{Buffer, Error, Result, group::Address};

/// Set in the transfer id of an RMA operation, and clear in that of a rendezvous.
const RMA_TRANSFER: u64 = 1 << 63;

/// The remote keys of one byte of registered memory.
///
/// Every member of a window holds these for every other, so there are only two slots: one for a
/// transport within the node, and one for a transport between nodes.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RemoteKeys {
    /// By slot, one more than the [`Kind`] that the key belongs to, or 0.
    transports: [u8; 2],
    /// The [`Atomics`] of the transport between nodes.
    atomics: u8,
    _padding: [u8; 5],
    keys: [RemoteKey; 2],
}

impl RemoteKeys {
    /// Whether the slot for a transport with `capabilities` is free.
    pub(crate) fn has_slot(&self, capabilities: Capabilities) -> bool {
        self.transports[usize::from(capabilities.crosses_nodes)] == 0
    }

    pub(crate) fn set(&mut self, kind: Kind, capabilities: Capabilities, key: RemoteKey) {
        let slot = usize::from(capabilities.crosses_nodes);
        (self.transports[slot], self.keys[slot]) = (kind as u8 + 1, key);
        if capabilities.crosses_nodes {
            self.atomics = capabilities.atomics as u8;
        }
    }

    fn get(&self, kind: Kind) -> Option<RemoteKey> {
        self.transports.iter().position(|&it| it == kind as u8 + 1).map(|slot| self.keys[slot])
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.transports == [0; 2]
    }

    pub(crate) fn crosses_nodes(&self) -> bool {
        self.transports[1] != 0
    }

    /// What the atomics of the transport between nodes are atomic with.
    #[inline]
    pub(crate) fn atomics(&self) -> Atomics {
        let scopes = [Atomics::Adapter, Atomics::Processor];
        scopes.into_iter().find(|&it| it as u8 == self.atomics).unwrap_or(Atomics::None)
    }

    /// Whether the byte begins an aligned word for the transport between nodes.
    pub(crate) fn is_aligned_for_atomics(&self) -> bool {
        self.keys[1].address.is_multiple_of(size_of::<u64>() as u64)
    }

    /// The key to use for atomics, if any. There is only one, since the atomics of two transports
    /// need not be atomic with each other.
    pub(crate) fn for_atomics(self) -> Option<Self> {
        (self.atomics() != Atomics::None)
            .then_some(Self { transports: [0, self.transports[1]], ..self })
    }

    /// The keys of the byte at `offset` from this one.
    pub(crate) fn at(mut self, offset: usize) -> Self {
        self.keys.iter_mut().for_each(|key| key.address = key.address.wrapping_add(offset as u64));
        self
    }
}

/// An operation as RDMA.
pub(crate) struct RdmaAccess {
    operation: Operation,
    local: Region,
    remote: RemoteKeys,
}

impl RdmaAccess {
    /// # Safety
    /// `local` is valid for `operation` until the [`RmaOperation`] that holds this has completed.
    pub(crate) unsafe fn new(operation: Operation, local: Region, remote: RemoteKeys) -> Self {
        Self { operation, local, remote }
    }
}

/// An operation as an active message: `head` and then `data`, in fragments that those of no other
/// operation come between. The last fragment's tag is the id for the reply.
pub(crate) struct RmaMessage {
    header: Header,
    head: SmallVec<[u8; 64]>,
    data: Buffer,
    sent: usize,
    reply: Option<ExpectedReply>,
}

struct ExpectedReply {
    buffer: Buffer,
    /// Gives the error for a nonzero status from a target.
    to_error: fn(usize, ProcessName) -> Error,
    /// The bytes so far, or `None` until the whole request has been sent.
    received: Option<usize>,
}

impl RmaMessage {
    /// If a `reply` is wanted, that buffer receives it, or `to_error` translates its status.
    pub(crate) fn request(
        header: Header,
        head: SmallVec<[u8; 64]>,
        data: Buffer,
        reply: Option<Buffer>,
        to_error: fn(usize, ProcessName) -> Error,
    ) -> Self {
        let reply = reply.map(|buffer| ExpectedReply { buffer, to_error, received: None });
        Self { header, head, data, sent: 0, reply }
    }

    /// The reply to the request with `id`. A `status` of 0 means success.
    pub(crate) fn reply(id: i32, status: usize, head: SmallVec<[u8; 64]>, data: Buffer) -> Self {
        let header = PacketType::RmaReply.control(status, [id as u64, 0]);
        Self { header, head, data, sent: 0, reply: None }
    }

    fn fill(&self, out: &mut [u8]) {
        let head = self.head.get(self.sent..).unwrap_or_default();
        let (front, back) = out.split_at_mut(head.len().min(out.len()));
        front.copy_from_slice(&head[..front.len()]);
        self.data.read(self.sent.saturating_sub(self.head.len()), back);
    }
}

/// How an operation completed, unless it failed. In each case its buffers may be reused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RmaOutcome {
    /// It is complete at the target.
    Done,
    /// It was sent. The reply to any later operation shows that it is complete at the target.
    Posted,
    /// It had no message, and the link cannot do it by RDMA.
    Refused,
}

pub(crate) struct RmaOperation {
    /// Tried first.
    pub(crate) direct: Option<RdmaAccess>,
    pub(crate) message: Option<RmaMessage>,
    /// Runs inside progress.
    pub(crate) then: Box<dyn FnOnce(Result<RmaOutcome>) + Send>,
}

impl RmaOperation {
    pub(super) fn fail(self, error: &Error) {
        (self.then)(Err(error.clone()));
    }
}

impl Engine {
    pub(crate) fn start_rma_operation(&self, peer: Address, operation: RmaOperation) {
        let operation = Box::new(operation);
        self.with_endpoint(peer, |engine, endpoint| {
            // RDMA bypasses the backlog, which drains only when the peer makes progress.
            if let Some(operation) = endpoint.start_direct(engine, operation) {
                endpoint.submit(engine, Queued::RmaOperation(operation));
            }
        });
        // If it completed at once, another thread's flush may be waiting for that.
        self.wake();
    }

    /// Handles one fragment of the reply to the operation `id`.
    pub(super) fn take_reply(&self, from: Address, id: u64, status: usize, part: &[u8]) {
        let endpoint = &self.processes.peer(from).endpoint;
        if let Some(mut endpoint) = endpoint.enter() {
            return endpoint.take_reply(self, id as usize, status, part);
        }
        let part = part.to_vec();
        self.with(endpoint, move |engine, it| it.take_reply(engine, id as usize, status, &part));
    }
}

impl Endpoint {
    /// Returns `operation` unless the link has started it.
    fn start_direct(
        &mut self,
        engine: &Engine,
        mut operation: Box<RmaOperation>,
    ) -> Option<Box<RmaOperation>> {
        if let State::Up(connection) = &mut self.state
            && let Some(RdmaAccess { operation: access, local, remote }) = operation.direct.take()
            && let Some(remote) = remote.get(connection.kind)
        {
            let transfer = Transfer { operation: access, local, remote };
            let id = TransferId(RMA_TRANSFER | self.in_flight.rma_operations.vacant_key() as u64);
            // SAFETY: the region is valid until the operation completes, which it does only after
            // the transfer has ended or the link was dropped.
            match unsafe { connection.link.start(transfer, id) } {
                Ok(()) => {
                    self.mark_used(engine);
                    self.in_flight.rma_operations.insert(operation);
                    self.schedule(engine);
                    return None;
                }
                Err(error) => tracing::trace!(peer = ?self.peer, %error, "RDMA not started"),
            }
        }
        Some(operation)
    }

    /// Returns what is left of `operation` if the link is full.
    pub(super) fn transmit_rma(
        &mut self,
        engine: &Engine,
        operation: Box<RmaOperation>,
    ) -> Option<Queued> {
        let mut operation = self.start_direct(engine, operation)?;
        let Some(message) = &mut operation.message else {
            (operation.then)(Ok(RmaOutcome::Refused));
            return None;
        };
        let len = message.head.len() + message.data.len();
        while let State::Up(connection) = &mut self.state {
            let header =
                Header { tag: self.in_flight.rma_operations.vacant_key() as i32, ..message.header };
            let part = connection.max_payload().min(len - message.sent);
            let sent = connection.link.send_with(&header, part, &mut |out| message.fill(out));
            if !self.after_send(engine, sent) {
                break;
            }
            message.sent += part;
            if message.sent < len {
                continue;
            }
            if let Some(reply) = &mut message.reply {
                reply.received = Some(0);
                self.mark_used(engine);
                self.in_flight.rma_operations.insert(operation);
            } else {
                (operation.then)(Ok(RmaOutcome::Posted));
            }
            return None;
        }
        Some(Queued::RmaOperation(operation))
    }

    /// Completes the transfer `id`, of an RMA operation or of a rendezvous.
    pub(super) fn end_transfer(
        &mut self,
        engine: &Engine,
        id: TransferId,
        result: Result<(), twill_transport::Error>,
    ) {
        if id.0 & RMA_TRANSFER == 0 {
            return self.end_get(engine, id, result);
        }
        let operation = self.in_flight.rma_operations.remove((id.0 ^ RMA_TRANSFER) as usize);
        match result {
            Ok(()) => (operation.then)(Ok(RmaOutcome::Done)),
            Err(twill_transport::Error::Refused(reason)) => {
                tracing::trace!(peer = ?self.peer, %reason, "RDMA refused; using a message");
                self.submit(engine, Queued::RmaOperation(operation))
            }
            Err(error) => operation.fail(&error.into()),
        }
    }

    fn take_reply(&mut self, engine: &Engine, id: usize, status: usize, part: &[u8]) {
        let reply = self
            .in_flight
            .rma_operations
            .get_mut(id)
            .and_then(|it| it.message.as_mut()?.reply.as_mut());
        let fits = |it: &&mut ExpectedReply| {
            it.received.is_some_and(|received| part.len() <= it.buffer.len() - received)
        };
        let Some(ExpectedReply { buffer, to_error, received: Some(received) }) = reply.filter(fits)
        else {
            return engine.reject(self.peer, format_args!("an RMA reply that matches no request"));
        };
        buffer.write(*received, part);
        *received += part.len();
        if status != 0 {
            let error = to_error(status, engine.processes.name_of(self.peer));
            self.in_flight.rma_operations.remove(id).fail(&error);
        } else if *received == buffer.len() {
            (self.in_flight.rma_operations.remove(id).then)(Ok(RmaOutcome::Done));
        }
    }
}
