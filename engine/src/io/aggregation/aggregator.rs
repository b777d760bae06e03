//! An aggregator's side of a two-phase access.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range};

use bytemuck::Zeroable;
use futures_util::stream;

use super::{
    Exchange,
    coverage::Coverage,
    pipeline::pipeline,
    wire::{FIRST_TAG, Grant, HEADER_TAG, Header, LIST_TAG, List, NO_WINDOW, lane_tags},
};
use crate::{
    Buffer, Result,
    buffer::lend_mut,
    comm::ANY_SOURCE,
    error::fail,
    fallible,
    io::{
        access::Direction,
        bytes::{Bytes, Image, Moved, packed},
        direct::Limits,
    },
};

/// The members on other nodes whose data for one window is in transit at a time.
const MOST_IN_TRANSIT: usize = 16;

/// What one member has in a window.
pub(super) struct Claim {
    rank: u32,
    pub header: Header,
    pub list: List,
}

/// Each member's next window here, lowest first.
type Upcoming = BinaryHeap<Reverse<(usize, u32)>>;

impl Exchange<'_> {
    /// Serves every window here in which one of so many `members` has data.
    pub(super) async fn aggregate(&self, members: u32) {
        let mut upcoming = Upcoming::new();
        for _ in 0..members {
            let mut first = [0];
            // SAFETY: the receive ends before the number is read.
            let received = self.receive(unsafe { lend_mut(&mut first) }, ANY_SOURCE, FIRST_TAG);
            let Some(status) = self.check(received.await) else { return };
            upcoming.push(Reverse((first[0], status.source)));
        }
        let windows = stream::unfold(upcoming, |mut upcoming: Upcoming| async {
            let Reverse((window, _)) = *upcoming.peek()?;
            let claims = self.check(self.gather(window, &mut upcoming).await)?;
            self.has_not_failed().then_some(((window, claims), upcoming))
        });
        pipeline(
            self.buffers.plan.slots,
            windows,
            |slot, (window, claims): (_, Vec<_>)| async move {
                self.check(self.serve(window, slot, &claims).await);
            },
        )
        .await
    }

    /// Receives the claims on `window`, which is the lowest that is upcoming.
    async fn gather(&self, window: usize, upcoming: &mut Upcoming) -> Result<Vec<Claim>> {
        let mut claims = Vec::new();
        while let Some(&Reverse((_, rank))) = upcoming.peek().filter(|it| it.0.0 == window) {
            upcoming.pop();
            fallible::push(
                &mut claims,
                Claim { rank, header: Header::zeroed(), list: List::default() },
            )?;
        }
        let headers = claims.iter_mut().map(|Claim { rank, header, .. }| {
            // SAFETY: the receives end before the claims are used again.
            self.receive(unsafe { lend_mut(std::slice::from_mut(header)) }, *rank, HEADER_TAG)
        });
        self.finish(headers.collect::<Vec<_>>()).await;
        let span = self.buffers.plan.span(window);
        for Claim { rank, header, list } in &mut claims {
            let Header { next, start, end, bytes, list_len, .. } = *header;
            let is_inside =
                span.start <= start && start < end && end <= span.end && bytes <= end - start;
            if !is_inside
                || next <= window
                || next != NO_WINDOW && next.checked_mul(span.len()).is_none()
            {
                fail!(Intern, "rank {rank} sent a damaged request for offsets {span:?} of a file");
            }
            list.0 = fallible::zeroed(list_len)?;
            upcoming.extend((next != NO_WINDOW).then_some(Reverse((next, *rank))));
        }
        let lists = claims.iter_mut().filter(|it| it.header.list_len > 0).map(|it| {
            // SAFETY: as above.
            self.receive(unsafe { lend_mut(&mut it.list.0) }, it.rank, LIST_TAG)
        });
        self.finish(lists.collect::<Vec<_>>()).await;
        Ok(claims)
    }

    async fn serve(&self, window: usize, slot: usize, claims: &[Claim]) -> Result<()> {
        // SAFETY: the exchange holds the buffers until all work on them has ended.
        let Some(image) = (unsafe { self.buffers.image(window, slot) }) else {
            fail!(Intern, "a peer takes this rank for the aggregator of window {window} of a file");
        };
        let (file, window) = (self.access.file, self.buffers.plan.span(window));
        let start = claims.iter().map(|it| it.header.start).min().unwrap_or(window.end);
        let span = start..claims.iter().map(|it| it.header.end).max().unwrap_or(window.end);
        // A call on a local file only copies, which a second thread of this rank would not speed up.
        let is_inline = self.access.is_blocking && !file.facts.is_remote;
        let mut end = span.end;
        if !self.is_write() {
            let memory = image.buffer(span.clone());
            let read = self.access.run(is_inline, move |storage| {
                packed(Direction::Read, &memory, 0, |_, bytes| storage.transfer(start, bytes))
            });
            end = self.record(span.clone(), read.await);
        }
        self.exchange(image, &window, Grant { slot, end }, claims).await;
        if self.is_write() && self.has_not_failed() {
            let coverage = Coverage::of(&window, claims)?;
            let limits = Limits::new(Direction::Write, &file.storage, &self.access.hints);
            let len = span.len();
            let write = self.access.run(is_inline, move |storage| {
                match coverage.write(storage, image, limits) {
                    Ok(()) => Moved::all(len),
                    Err((offset, error)) => {
                        Moved { bytes: offset.saturating_sub(start), error: Some(error) }
                    }
                }
            });
            self.record(span, write.await);
        }
        Ok(())
    }

    /// Has the data of all `claims` moved to or from `image`.
    async fn exchange(&self, image: Image, window: &Range<usize>, grant: Grant, claims: &[Claim]) {
        let (near, far): (Vec<_>, Vec<_>) =
            claims.iter().partition(|it| self.buffers.is_shared_with(it.rank));
        let (end, mut grant) = (grant.end, [grant]);
        // SAFETY: the sends end before the function does.
        let grant = unsafe { lend_mut(&mut grant) };
        let copies = near.into_iter().flat_map(|Claim { rank, header, .. }| {
            let tags = lane_tags(header.lane);
            [self.receive(Buffer::EMPTY, *rank, tags.1), self.send(grant.clone(), *rank, tags.0)]
        });
        let copies: Vec<_> = copies.collect();
        pipeline(MOST_IN_TRANSIT.min(far.len() + 1), stream::iter(far), |_, claim| async move {
            self.check(self.exchange_packed(image, window, end, claim).await);
        })
        .await;
        self.finish(copies).await;
    }

    async fn exchange_packed(
        &self,
        image: Image,
        window: &Range<usize>,
        end: usize,
        claim: &Claim,
    ) -> Result<()> {
        let Claim { rank, header, list } = claim;
        let (tag, span) = (lane_tags(header.lane).1, header.start..header.end);
        if header.bytes == span.len() {
            let memory = image.buffer(span).first(end.saturating_sub(header.start));
            let transfer = if self.is_write() { Self::receive } else { Self::send };
            return transfer(self, memory, *rank, tag).await.map(drop);
        }
        let mut data = fallible::zeroed(header.bytes)?;
        if self.is_write() {
            // SAFETY: the receive ends before the data is read.
            self.receive(unsafe { lend_mut(&mut data) }, *rank, tag).await?;
            return list.for_each(window, header.bytes, |runs, at| {
                image.copy(runs, Bytes::Write(&data[at]))
            });
        }
        let mut valid = 0;
        list.for_each(window, header.bytes, |runs, at| {
            image.copy(runs, Bytes::Read(&mut data[at]));
            valid += runs.bytes_before(end);
        })?;
        // SAFETY: the send ends before the data is dropped.
        self.send(unsafe { lend_mut(&mut data[..valid]) }, *rank, tag).await.map(drop)
    }
}
