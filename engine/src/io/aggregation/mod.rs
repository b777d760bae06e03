//! Collective access. Where members' runs are short, a few *aggregators* access the file for all, in
//! long aligned windows: two-phase I/O (del Rosario, Bordawekar and Choudhary, 1993).
//!
//! An access takes three reductions, however many windows it has. All else is between one
//! member and one aggregator, as `wire` describes.

mod aggregator;
mod buffers;
mod coverage;
mod member;
mod pipeline;
mod plan;
mod wire;

use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

pub(super) use buffers::Buffers;
use futures_util::future::join;
pub(super) use plan::Plan;
use twill_matching::Pattern;
use wire::NO_WINDOW;

use super::{
    access::{Access, Data, Direction},
    agreement::{Agreement, Call},
    bytes::Moved,
    hints::Hint,
};
use crate::{
    Buffer, Error, Result,
    buffer::lend_mut,
    collective::Allreduce,
    comm::Comm,
    datatype::Datatype,
    op::Op,
    pt2pt::SendFlags,
    worker::{Request, lock},
};

/// Runs are short if the first so many bytes have several. A local call costs about as much as copying
/// these once more, and a remote one as a stripe does.
const LOCAL_READ: usize = 8 << 10;
const LOCAL_WRITE: usize = 32 << 10;
const REMOTE: usize = 1 << 20;
/// How many such lengths are looked at.
const SAMPLE: usize = 4;

impl Access<'_> {
    /// Moves `data` together with the other members.
    pub async fn collective(&self, data: Data) -> Moved {
        let (file, is_write) = (self.file, self.direction == Direction::Write);
        let agreement = Agreement::new(&file.comm, if is_write { Call::Write } else { Call::Read });
        // It also orders this access after every member's last, which many programs rely on.
        match agreement.greatest(Ok([self.wants_aggregation(&data).into()])).await {
            Ok([0]) => self.independent(data).await,
            Ok(_) if data.extent.is_ascending => self.two_phase(&agreement, &data).await,
            Ok(_) => {
                let moved = self.independent(data).await;
                let served = self.two_phase(&agreement, &Data::none()).await;
                Moved { error: moved.error.or(served.error), ..moved }
            }
            Err(error) => error.into(),
        }
    }

    fn wants_aggregation(&self, data: &Data) -> bool {
        let (facts, hints) = (&self.file.facts, &self.hints);
        // Atomic mode needs each member's data to be written as a whole.
        if self.is_atomic || !facts.is_one_file || !data.extent.is_ascending {
            return false;
        }
        let (switch, short) = match self.direction {
            Direction::Read => (Hint::AggregateReads, LOCAL_READ),
            Direction::Write => (Hint::AggregateWrites, LOCAL_WRITE),
        };
        let chosen = hints.switch(switch).or(hints.flag(Hint::OnlyCollective).filter(|&it| it));
        chosen.or(hints.flag(Hint::Buffering).filter(|&it| !it)).unwrap_or_else(|| {
            let is_contiguous = data.extent.span.len() == data.positions.len();
            let short = if facts.is_remote { REMOTE } else { short };
            let (start, len) = (data.positions.start, data.positions.len().min(SAMPLE * short));
            let mut count = 0;
            self.view.tiling.for_each_runs(start..start + len, |runs| count += runs.count);
            self.file.comm.size() > 1 && len / count < short && (facts.is_remote || !is_contiguous)
        })
    }

    async fn two_phase(&self, agreement: &Agreement<'_>, data: &Data) -> Moved {
        let ended = async {
            let buffers = self.buffers(agreement).await?;
            let exchange = Exchange { access: self, buffers, shortfall: Mutex::default() };
            exchange.run(data).await?;
            let (offset, error) =
                lock(&exchange.shortfall).take().unwrap_or((isize::MAX as usize, None));
            agreement.greatest_and_error([!(offset as i64)], error).await
        };
        match ended.await {
            Ok(([lowest], _)) if !lowest as usize >= data.extent.span.end => {
                Moved::all(data.positions.len())
            }
            Ok(([lowest], error)) => {
                let end = self.view.tiling.position_of(!lowest as usize, data.positions.clone());
                Moved { bytes: end - data.positions.start, error }
            }
            Err(error) => error.into(),
        }
    }

    async fn buffers(&self, agreement: &Agreement<'_>) -> Result<Arc<Buffers>> {
        let file = self.file;
        if let Some(buffers) = file.state().buffers.clone() {
            return Ok(buffers);
        }
        let plan = Plan::new(&file.comm, &self.hints, file.facts.is_remote);
        let buffers = Arc::new(Buffers::new(&file.comm, plan, agreement).await?);
        Ok(Arc::clone(file.state().buffers.insert(buffers)))
    }
}

/// One two-phase access. A file's failure does not stop it. Any other halts the file's collectives, which
/// ends every member's waits.
struct Exchange<'a> {
    access: &'a Access<'a>,
    buffers: Arc<Buffers>,
    /// The lowest offset that this aggregator has not reached, and why, unless the file ends there.
    shortfall: Mutex<Option<(usize, Option<Error>)>>,
}

impl Exchange<'_> {
    async fn run(&self, data: &Data) -> Result<()> {
        if let Some((shares, firsts)) = self.check(self.shares(data)) {
            // Each aggregator learns how many members have data for it.
            let mut members: Vec<_> = firsts.iter().map(|&it| u32::from(it != NO_WINDOW)).collect();
            let reduction = Op::SUM.bind(&Datatype::of::<u32>())?;
            // SAFETY: the collective ends before `members` is used again.
            let receive = unsafe { lend_mut(&mut members) };
            self.comm().collective(&Allreduce { send: None, receive, reduction }).await?;
            let own = self.buffers.plan.aggregators.iter().position(|&it| it == self.comm().rank());
            let members = own.map_or(0, |index| members[index]);
            join(self.take_part(data, shares, firsts), self.aggregate(members)).await;
        }
        self.comm().context().halt().map_or(Ok(()), |halt| Err(halt.error().clone()))
    }

    fn comm(&self) -> &Comm {
        &self.access.file.comm
    }

    fn is_write(&self) -> bool {
        self.access.direction == Direction::Write
    }

    fn send(&self, buffer: Buffer, to: u32, tag: i32) -> Request {
        self.comm().team().send(buffer, to, tag, false)
    }

    fn send_synchronously(&self, buffer: Buffer, to: u32, tag: i32) -> Request {
        match self.comm().group().address(to).filter(|_| self.has_not_failed()) {
            Some(peer) => {
                let flags = SendFlags { synchronous: true, wakes: false };
                self.comm().team().send_to(peer, buffer, tag, flags)
            }
            None => self.send(buffer, to, tag),
        }
    }

    fn receive(&self, buffer: Buffer, source: u32, tag: i32) -> Request {
        self.comm().team().receive(Pattern { source, tag }, buffer, false)
    }

    /// Waits for all `requests`, whatever fails, since they use their callers' memory.
    async fn finish(&self, requests: impl IntoIterator<Item = Request>) {
        for request in requests {
            self.check(request.await);
        }
    }

    fn check<T>(&self, result: Result<T>) -> Option<T> {
        result.inspect_err(|error| self.comm().halt_collectives(error)).ok()
    }

    fn has_not_failed(&self) -> bool {
        self.comm().context().halt().is_none()
    }

    /// Notes how much of `span` was `moved`, and gives the offset that was reached.
    fn record(&self, span: Range<usize>, Moved { bytes, error }: Moved) -> usize {
        let (end, mut shortfall) = (span.start + bytes, lock(&self.shortfall));
        if end < span.end && shortfall.as_ref().is_none_or(|it| end < it.0) {
            *shortfall = Some((end, error));
        }
        end
    }
}
