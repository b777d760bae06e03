//! A member's side of a two-phase access.

use std::ops::Range;

use bytemuck::Zeroable;
use futures_util::stream;

use super::{
    Exchange,
    pipeline::pipeline,
    plan::MOST_WINDOWS,
    wire::{FIRST_TAG, Grant, HEADER_TAG, Header, LIST_TAG, List, NO_WINDOW, lane_tags},
};
use crate::{
    Buffer, Result,
    buffer::lend_mut,
    collective::part,
    error::fail,
    fallible,
    io::{
        access::Data,
        bytes::{Moved, packed},
    },
};

/// Noncontiguous memory is packed in pieces that stay in the first-level cache.
const BOUNCE: usize = 16 << 10;

/// The data that a member has in one window.
pub(super) struct Share {
    window: usize,
    positions: Range<usize>,
    /// The next window with data at the same aggregator.
    next: usize,
}

impl Exchange<'_> {
    /// The shares of ascending `data` in order, and for each aggregator the first window that it gets.
    pub(super) fn shares(&self, data: &Data) -> Result<(Vec<Share>, Vec<usize>)> {
        let (tiling, plan) = (&self.access.view.tiling, &self.buffers.plan);
        let (mut shares, mut rest) = (Vec::new(), data.positions.clone());
        while !rest.is_empty() {
            let window = tiling.offset_of(rest.start) / plan.window;
            let end = tiling.position_of(plan.span(window).end, rest.clone());
            fallible::push(
                &mut shares,
                Share { window, positions: rest.start..end, next: NO_WINDOW },
            )?;
            rest.start = end;
        }
        let mut firsts = vec![NO_WINDOW; plan.aggregators.len()];
        for share in shares.iter_mut().rev() {
            let first = &mut firsts[share.window % plan.aggregators.len()];
            share.next = std::mem::replace(first, share.window);
        }
        Ok((shares, firsts))
    }

    /// Members and aggregators begin their windows in ascending order, so the lowest can always end.
    pub(super) async fn take_part(&self, data: &Data, shares: Vec<Share>, mut firsts: Vec<usize>) {
        let announcements = firsts.chunks_mut(1).filter(|it| it[0] != NO_WINDOW).map(|first| {
            let aggregator = self.buffers.plan.aggregator_of(first[0]);
            // SAFETY: the sends end before the function does.
            self.send(unsafe { lend_mut(first) }, aggregator, FIRST_TAG)
        });
        let announcements: Vec<_> = announcements.collect();
        let shares = stream::iter(shares.into_iter().take_while(|_| self.has_not_failed()));
        pipeline(MOST_WINDOWS, shares, |lane, share: Share| async move {
            let at = |position| position - data.positions.start;
            let memory = part(&data.memory, at(share.positions.start)..at(share.positions.end));
            self.check(self.move_share(lane, share, memory).await);
        })
        .await;
        self.finish(announcements).await;
    }

    async fn move_share(&self, lane: usize, share: Share, memory: Buffer) -> Result<()> {
        let (tiling, plan) = (&self.access.view.tiling, &self.buffers.plan);
        let (aggregator, is_write) = (plan.aggregator_of(share.window), self.is_write());
        let (is_shared, positions) = (self.buffers.is_shared_with(aggregator), &share.positions);
        let (mut list, grain) = match is_shared && !is_write {
            true => Default::default(),
            false => List::of(tiling, positions.clone(), plan.span(share.window).start)?,
        };
        let mut header = [Header {
            next: share.next,
            lane,
            start: tiling.offset_of(positions.start),
            end: tiling.offset_of(positions.end - 1) + 1,
            bytes: positions.len(),
            list_len: list.0.len(),
            grain,
        }];
        // SAFETY: both sends end before the function does.
        let (header, list) = unsafe { (lend_mut(&mut header), lend_mut(&mut list.0)) };
        let header = self.send(header, aggregator, HEADER_TAG);
        let list = (!list.is_empty()).then(|| self.send(list, aggregator, LIST_TAG));
        let data_tag = lane_tags(lane).1;
        self.check(match (is_shared, is_write) {
            (true, _) => self.copy_share(lane, &share, memory).await,
            // The lane's tag must not be used again before this message has been matched.
            (false, true) => self.send_synchronously(memory, aggregator, data_tag).await.map(drop),
            (false, false) => self.receive(memory, aggregator, data_tag).await.map(drop),
        });
        self.finish(list.into_iter().chain([header])).await;
        Ok(())
    }

    /// Copies straight between the program's memory and the aggregator's slot.
    async fn copy_share(&self, lane: usize, share: &Share, memory: Buffer) -> Result<()> {
        let (tiling, positions) = (&self.access.view.tiling, &share.positions);
        let (aggregator, tags) = (self.buffers.plan.aggregator_of(share.window), lane_tags(lane));
        let mut grant = [Grant::zeroed()];
        // SAFETY: the receive ends before the grant is read.
        self.receive(unsafe { lend_mut(&mut grant) }, aggregator, tags.0).await?;
        let [Grant { slot, end }] = grant;
        // SAFETY: the exchange holds the buffers.
        let Some(image) = (unsafe { self.buffers.image(share.window, slot) }) else {
            fail!(Intern, "rank {aggregator} has granted the slot {slot}, which it does not have");
        };
        let len = match end > tiling.offset_of(positions.end - 1) {
            true => positions.len(),
            false => tiling.position_of(end, positions.clone()) - positions.start,
        };
        let direction = self.access.direction;
        let copied = packed(direction, &memory.first(len), BOUNCE, |at, bytes| {
            let len = bytes.len();
            image.copy_tiled(tiling, positions.start + at, bytes);
            Moved::all(len)
        });
        copied.error.map_or(Ok(()), Err)?;
        self.send(Buffer::EMPTY, aggregator, tags.1).await.map(drop)
    }
}
