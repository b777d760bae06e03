//! What an algorithm works with: some ranks, and messages between them.
//!
//! An error does not end an algorithm. The call notes it and goes on, so that no partner is left
//! waiting and no buffer is given back while a message still refers to it. Whatever the call sends
//! from then on has a wrong length, which passes the failure on to the ranks that depend on it.

use super::{
    call::Call,
    layout::Tier,
    memory::{self, Way},
    select::{Algorithm, Case, Kind},
};
use crate::{Buffer, Error, ErrorClass, request::Request};

/// The ranks of one tier, in one call of a collective.
#[derive(Clone, Copy)]
pub struct Team<'a> {
    pub(super) call: &'a Call<'a>,
    pub(super) tier: &'a Tier,
}

/// A message on its way.
#[must_use]
pub(super) struct Transfer {
    request: Request,
    /// The rank in the communicator at the other end.
    peer: u32,
    /// The fewest bytes that a receive must bring.
    least: usize,
}

impl Transfer {
    /// Lets a block that is not passed on be shorter than its place, as other libraries do.
    pub fn or_shorter(self) -> Self {
        Self { least: self.least.min(1), ..self }
    }
}

impl Team<'_> {
    #[inline(always)]
    pub(super) fn rank(self) -> usize {
        self.tier.rank
    }

    #[inline(always)]
    pub(super) fn size(self) -> usize {
        self.tier.size
    }

    /// The rank `distance` places on round the ring. The distance is at most the size.
    #[inline(always)]
    pub(super) fn after(self, distance: usize) -> usize {
        let rank = self.rank() + distance;
        if rank >= self.size() { rank - self.size() } else { rank }
    }

    #[inline(always)]
    pub(super) fn before(self, distance: usize) -> usize {
        self.after(self.size() - distance)
    }

    #[inline(always)]
    pub(super) fn choose(
        self,
        kind: Kind,
        bytes: usize,
        commutes: bool,
        may_share: bool,
    ) -> Algorithm {
        let case =
            Case { tier: self.tier, bytes, commutes, may_share: may_share && self.call.has_turn() };
        self.call.tuning().choose(kind, case).algorithm
    }

    /// Counts `algorithm` if statistics are kept, and gives it back.
    #[inline(always)]
    pub(super) fn note_run(self, kind: Kind, algorithm: Algorithm) -> Algorithm {
        if let Some(stats) = &self.call.engine().diagnosis.stats {
            stats.note_run(kind, algorithm);
        }
        algorithm
    }

    #[inline]
    pub(super) fn start(self, way: Way, rank: usize, buffer: Buffer) -> Transfer {
        static SPOILT: [u8; 1] = [0];
        let (peer, len) = (self.tier.global(rank), buffer.len());
        let (request, least) = match way {
            Way::In => (self.call.start_receive(peer, buffer), len),
            Way::Out if self.call.has_failed() && self.call.is_abandoned() => {
                (Request::succeeded(), 0)
            }
            Way::Out if self.call.has_failed() => {
                // SAFETY: the byte is static, and a send only reads it.
                let spoilt = unsafe { Buffer::contiguous(SPOILT.as_ptr(), usize::from(len == 0)) };
                (self.call.start_send(peer, spoilt), 0)
            }
            Way::Out => (self.call.start_send(peer, buffer), 0),
        };
        Transfer { request, peer, least }
    }

    #[inline]
    pub(super) async fn finish(self, transfer: Transfer) {
        match transfer.request.await {
            Ok(status) if status.bytes >= transfer.least => {}
            Ok(status) => {
                let sent = Some(status.bytes).filter(|&bytes| bytes != 0);
                self.call.mismatch(transfer.peer, sent, transfer.least);
            }
            Err(error) => self.call.fail(error),
        }
    }

    #[inline]
    pub(super) fn transfer(
        self,
        way: Way,
        rank: usize,
        buffer: Buffer,
    ) -> impl Future<Output = ()> {
        self.finish(self.start(way, rank, buffer))
    }

    #[inline]
    pub(super) fn send(self, to: usize, buffer: Buffer) -> impl Future<Output = ()> {
        self.transfer(Way::Out, to, buffer)
    }

    #[inline]
    pub(super) fn receive(self, from: usize, buffer: Buffer) -> impl Future<Output = ()> {
        self.transfer(Way::In, from, buffer)
    }

    /// The send goes first, since the partner waits for it, and nothing arrives before progress.
    #[inline]
    pub(super) fn exchange(
        self,
        to: usize,
        out: Buffer,
        from: usize,
        into: Buffer,
    ) -> impl Future<Output = ()> {
        let (send, receive) = (self.start(Way::Out, to, out), self.start(Way::In, from, into));
        async move {
            self.finish(send).await;
            self.finish(receive).await;
        }
    }

    /// Delivers this rank's block to itself.
    pub(super) fn copy(self, target: &Buffer, source: &Buffer) {
        if source.len() > target.len() {
            let (sent, room) = (source.len(), target.len());
            let message =
                format!("this rank's own block has {sent} bytes, but its place only {room}");
            self.call.fail(Error::new(ErrorClass::Truncate, message));
        }
        memory::copy(target, source);
    }
}

/// Transfers that run side by side, a bounded number at a time.
pub(super) struct Batch<'a> {
    team: Team<'a>,
    window: [Option<Transfer>; Batch::WINDOW],
    added: usize,
}

impl<'a> Batch<'a> {
    const WINDOW: usize = 16;

    pub fn new(team: Team<'a>) -> Self {
        Self { team, window: [const { None }; Self::WINDOW], added: 0 }
    }

    pub fn add(
        &mut self,
        way: Way,
        rank: usize,
        buffer: Buffer,
    ) -> impl Future<Output = ()> + use<'a> {
        self.push(Some(self.team.start(way, rank, buffer)))
    }

    /// As [`Self::add`], but an empty block is no message at all.
    pub fn add_data(
        &mut self,
        way: Way,
        rank: usize,
        buffer: Buffer,
    ) -> impl Future<Output = ()> + use<'a> {
        self.push((!buffer.is_empty()).then(|| self.team.start(way, rank, buffer).or_shorter()))
    }

    /// The future waits for the oldest transfer, if the window was full.
    fn push(&mut self, transfer: Option<Transfer>) -> impl Future<Output = ()> + use<'a> {
        let team = self.team;
        let oldest = transfer.and_then(|transfer| {
            self.added += 1;
            self.window[(self.added - 1) % Self::WINDOW].replace(transfer)
        });
        async move {
            if let Some(oldest) = oldest {
                team.finish(oldest).await;
            }
        }
    }

    pub async fn finish(&mut self) {
        for index in 0..std::mem::take(&mut self.added).min(Self::WINDOW) {
            if let Some(transfer) = self.window[index].take() {
                self.team.finish(transfer).await;
            }
        }
    }
}
