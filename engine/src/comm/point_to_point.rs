//! Sends and receives (MPI 4.1 sections 3.2, 3.4 and 3.7).

use std::{future::poll_fn, ptr::NonNull, task::Poll};

use twill_matching::{Envelope, Pattern};

use super::Comm;
use crate::{
    Buffer, Error, ErrorClass, Result, collective,
    error::fail,
    group::Address,
    pt2pt::{Halt, Rts, SendFlags},
    worker::{Completer, Origin, Outcome, Request, Slot, Status},
};

/// As a source, accepts every sender.
pub const ANY_SOURCE: u32 = Pattern::ANY_SOURCE;
/// As a source or destination, makes the operation succeed at once and do nothing.
pub const NO_PROCESS: u32 = ANY_SOURCE - 1;
/// As a receive's tag, accepts every tag.
pub const ANY_TAG: i32 = Pattern::ANY_TAG;
/// The largest tag. The smallest is 0.
pub const MAX_TAG: i32 = i32::MAX;

pub(super) const FROM_NO_PROCESS: Status = Status { source: NO_PROCESS, ..Status::EMPTY };

/// When a send may complete. MPI's ready mode is served by the standard one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Once its buffer is free, which may or may not be before it is received.
    Standard,
    /// Once it has matched a receive, too.
    Synchronous,
}

impl From<Mode> for SendFlags {
    #[inline(always)]
    fn from(mode: Mode) -> Self {
        Self { synchronous: mode == Mode::Synchronous, wakes: false }
    }
}

impl Comm {
    /// Starts a send.
    #[inline(always)]
    pub fn isend(&self, buffer: Buffer, to: u32, tag: i32, mode: Mode) -> Result<Request> {
        self.isend_with(buffer, to, tag, mode.into())
    }

    /// Starts a standard send whose end calls a waker.
    pub(crate) fn isend_waking(&self, buffer: Buffer, to: u32, tag: i32) -> Result<Request> {
        self.isend_with(buffer, to, tag, SendFlags { synchronous: false, wakes: true })
    }

    #[inline(always)]
    fn isend_with(&self, buffer: Buffer, to: u32, tag: i32, flags: SendFlags) -> Result<Request> {
        match self.valid_target(&buffer, to, tag) {
            Some(peer) => Ok(self.0.send_to(peer, buffer, tag, flags)),
            None => self.isend_slow(buffer, to, tag, flags),
        }
    }

    /// Starts a standard send, unless it is invalid, goes to no process, or cannot be made.
    #[inline(always)]
    pub fn try_isend(&self, buffer: Buffer, to: u32, tag: i32) -> Option<Request> {
        let peer = self.valid_target(&buffer, to, tag)?;
        Some(self.0.send_to(peer, buffer, tag, Mode::Standard.into()))
    }

    #[inline(always)]
    fn valid_target(&self, buffer: &Buffer, to: u32, tag: i32) -> Option<Address> {
        self.targets().address(to).filter(|_| tag >= 0 && self.0.context.admits_send(buffer.len()))
    }

    /// A send that is invalid, goes to no process, or finds the communicator revoked or sharded.
    #[cold]
    fn isend_slow(&self, buffer: Buffer, to: u32, tag: i32, flags: SendFlags) -> Result<Request> {
        if let Some(shard) = self.shard(tag).filter(|_| self.is_sharded()) {
            return shard.isend_with(buffer, to, tag, flags);
        }
        let peer = self.check_send(&buffer, to, tag)?;
        Ok(match peer.is_some() || self.is_revoked() {
            true => Request::ready(Halt::revocation().error().clone().into()),
            false => Request::succeeded(),
        })
    }

    /// How a receive from [`NO_PROCESS`] ends.
    #[inline(never)]
    fn receive_from_no_process(&self) -> Outcome {
        Outcome { status: FROM_NO_PROCESS, error: self.check_unrevoked().err() }
    }

    /// Sends, and waits until the buffer is free.
    #[inline(always)]
    pub fn send(&self, buffer: Buffer, to: u32, tag: i32, mode: Mode) -> Result<()> {
        self.finish_send(self.isend(buffer, to, tag, mode)?)
    }

    /// Waits for a send that was started on this communicator.
    #[inline(always)]
    pub fn finish_send(&self, request: Request) -> Result<()> {
        if request.is_shared() { Ok(()) } else { self.wait_for_send(request) }
    }

    #[inline(never)]
    fn wait_for_send(&self, request: Request) -> Result<()> {
        self.engine().wait(&request).to_result().map(drop)
    }

    /// Starts a receive.
    #[inline(always)]
    pub fn irecv(&self, buffer: Buffer, source: u32, tag: i32) -> Result<Request> {
        self.irecv_with(buffer, source, tag, false)
    }

    /// `wakes` is as for [`Request::start`].
    #[inline(always)]
    pub(crate) fn irecv_with(
        &self,
        buffer: Buffer,
        source: u32,
        tag: i32,
        wakes: bool,
    ) -> Result<Request> {
        Ok(match self.check_pattern(source, tag)? {
            Some(pattern) => self.receiving_shard(source, tag)?.0.receive(pattern, buffer, wakes),
            None => Request::ready(self.receive_from_no_process()),
        })
    }

    /// Starts a receive in the place of `request`, whose memory it uses if that is complete. It does
    /// nothing if the receive is invalid or from no process.
    #[inline(always)]
    pub fn try_irecv(
        &self,
        buffer: Buffer,
        source: u32,
        tag: i32,
        request: &mut Request,
    ) -> Option<()> {
        let shard = self.shard(tag)?;
        let pattern = shard.valid_pattern(source, tag)?;
        let completer = request.restart(Origin::Receive { context: shard.id(), pattern });
        shard.post(pattern, buffer, completer);
        Some(())
    }

    /// Receives. A wrong argument is an outcome like any other error.
    #[inline(always)]
    pub fn recv(&self, buffer: Buffer, source: u32, tag: i32) -> Outcome {
        let (Some(shard), Some(pattern)) = (self.shard(tag), self.valid_pattern(source, tag))
        else {
            return self.recv_slow(source, tag);
        };
        match shard.engine().receive_directly(&shard.0.context, shard.id(), pattern, &buffer) {
            Some(status) => status.into(),
            None => shard.post_and_wait(pattern, buffer),
        }
    }

    /// A receive that is invalid, or from no process.
    #[cold]
    fn recv_slow(&self, source: u32, tag: i32) -> Outcome {
        self.check_pattern(source, tag).map_or_else(Into::into, |_| self.receive_from_no_process())
    }

    #[inline(never)]
    fn post_and_wait(&self, pattern: Pattern, buffer: Buffer) -> Outcome {
        let mut slot = Slot::pending();
        slot.origin = Origin::Receive { context: self.id(), pattern };
        slot.is_blocking = true;
        // SAFETY: the slot stays here until it is done, since not even a panic leaves a wait.
        self.post(pattern, buffer, unsafe { Completer::new(NonNull::from(&slot)) });
        if !slot.is_done() {
            self.wait_for_receive(&slot);
        }
        slot.into_outcome()
    }

    #[inline(never)]
    fn wait_for_receive(&self, slot: &Slot) {
        self.engine().wait_for_requests(|| slot.is_done().then_some(()));
    }

    /// The blocking form of [`Self::exchange`].
    #[inline(always)]
    pub fn sendrecv(&self, outgoing: (Buffer, u32, i32), incoming: (Buffer, u32, i32)) -> Outcome {
        if outgoing.1 == incoming.1
            && self.targets().address(outgoing.1) == Some(self.engine().me())
            && let Some(status) = self.copy_to_self(&outgoing, &incoming)
        {
            return status.into();
        }
        let (buffer, source, tag) = incoming;
        match self.start_exchange(outgoing, (source, tag), false) {
            Ok(send) if send.is_shared() => self.recv(buffer, source, tag),
            Ok(send) => {
                self.engine().block_on(self.finish_exchange(send, (buffer, source, tag), false))
            }
            Err(error) => error.into(),
        }
    }

    /// An exchange with this rank itself, as across a periodic boundary, unless it needs matching.
    #[inline(never)]
    fn copy_to_self(
        &self,
        (data, rank, tag): &(Buffer, u32, i32),
        (buffer, _, wanted): &(Buffer, u32, i32),
    ) -> Option<Status> {
        self.valid_target(data, *rank, *tag)?;
        let fits = [*tag, ANY_TAG].contains(wanted) && data.len() <= buffer.len();
        (fits && self.engine().is_next_to_match(&self.0.context)).then(|| {
            collective::copy(buffer, data);
            Status::of(Envelope { source: *rank, tag: *tag }, data.len())
        })
    }

    /// Sends and receives at once, so that a ring of such calls cannot deadlock.
    pub async fn exchange(
        &self,
        outgoing: (Buffer, u32, i32),
        incoming: (Buffer, u32, i32),
    ) -> Outcome {
        match self.start_exchange(outgoing, (incoming.1, incoming.2), true) {
            Ok(send) => self.finish_exchange(send, incoming, true).await,
            Err(error) => error.into(),
        }
    }

    /// Starts the send of an exchange, if the arguments of both halves are valid.
    #[inline(always)]
    fn start_exchange(
        &self,
        (data, to, tag): (Buffer, u32, i32),
        from: (u32, i32),
        wakes: bool,
    ) -> Result<Request> {
        self.check_send(&data, to, tag)?;
        self.check_pattern(from.0, from.1)?;
        self.isend_with(data, to, tag, SendFlags { wakes, ..Mode::Standard.into() })
    }

    /// Posts the receive of an exchange, and waits for both halves. A failed send cancels the receive.
    async fn finish_exchange(
        &self,
        send: Request,
        (buffer, source, tag): (Buffer, u32, i32),
        wakes: bool,
    ) -> Outcome {
        let mut receive =
            self.irecv_with(buffer, source, tag, wakes).expect("its pattern has been checked");
        let sent = send.await;
        let stalls = poll_fn(|context| {
            if receive.is_complete() {
                return Poll::Ready(false);
            }
            // A stall wakes only a task that has registered, so it is checked afterwards.
            receive.register(context.waker());
            if receive.is_stalled() { Poll::Ready(true) } else { Poll::Pending }
        });
        if sent.is_err() || stalls.await {
            self.engine().cancel(&receive);
        }
        let mut received = (&mut receive).await;
        let status = receive.outcome().map_or(Status::EMPTY, |outcome| outcome.status);
        if status.cancelled {
            let reason = "a process that could have sent to this wildcard receive has failed";
            received = Err(Error::new(ErrorClass::ProcFailed, reason));
        }
        Outcome { status, error: sent.and(received).err() }
    }

    /// Starts a send with any tag, the engine's own too, to a rank that is known to exist.
    #[inline]
    pub(crate) fn send_internal(&self, buffer: Buffer, to: u32, tag: i32) -> Request {
        self.0.send(buffer, to, tag, true)
    }

    /// Starts a receive with any tag, the engine's own too.
    #[inline]
    pub(crate) fn receive_internal(&self, buffer: Buffer, source: u32, tag: i32) -> Request {
        self.0.receive(Pattern { source, tag }, buffer, true)
    }

    #[inline(always)]
    fn post(&self, pattern: Pattern, buffer: Buffer, completer: Completer) {
        self.engine().post_receive(&self.0.context, pattern, buffer, completer);
    }

    /// Where a send goes, or `None` for [`NO_PROCESS`].
    #[inline(always)]
    pub(super) fn check_send(&self, buffer: &Buffer, to: u32, tag: i32) -> Result<Option<Address>> {
        match self.targets().address(to) {
            Some(peer) if tag >= 0 && buffer.len() <= Rts::MAX_LEN => Ok(Some(peer)),
            _ => self.check_send_slow(buffer.len(), to, tag).map(|()| None),
        }
    }

    #[cold]
    fn check_send_slow(&self, len: usize, to: u32, tag: i32) -> Result<()> {
        if tag < 0 {
            fail!(Tag, "tag {tag} is negative; a message's tag is from 0 to {MAX_TAG}");
        }
        if len > Rts::MAX_LEN {
            fail!(Count, "a message of {len} bytes is past the limit of {}", Rts::MAX_LEN);
        }
        self.check_no_process(to)
    }

    /// What a receive accepts, or `None` for [`NO_PROCESS`].
    #[inline(always)]
    pub(super) fn check_pattern(&self, source: u32, tag: i32) -> Result<Option<Pattern>> {
        self.receiving_shard(source, tag)?;
        match self.valid_pattern(source, tag) {
            None => self.check_pattern_slow(source, tag).map(|()| None),
            pattern => Ok(pattern),
        }
    }

    #[inline(always)]
    fn valid_pattern(&self, source: u32, tag: i32) -> Option<Pattern> {
        let has_source = source < self.targets().size() || source == ANY_SOURCE;
        (has_source && tag >= ANY_TAG).then_some(Pattern { source, tag })
    }

    #[cold]
    fn check_pattern_slow(&self, source: u32, tag: i32) -> Result<()> {
        if tag < ANY_TAG {
            fail!(Tag, "tag {tag} is negative; give one from 0 to {MAX_TAG}, or accept any");
        }
        self.check_no_process(source)
    }

    fn check_no_process(&self, rank: u32) -> Result<()> {
        let last = self.targets().size() - 1;
        let reason = || format!("there is no rank {}; the ranks are 0 to {last}", rank as i32);
        if rank == NO_PROCESS { Ok(()) } else { Err(Error::new(ErrorClass::Rank, reason())) }
    }
}
