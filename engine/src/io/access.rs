//! One read or write (MPI 4.1 section 14.4). Blocking and nonblocking calls poll the same future.

use std::{
    ops::Range,
    pin::pin,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use super::{
    Items, Mode,
    agreement::{Agreement, Call},
    bytes::Moved,
    direct::{self, Limits},
    file::File,
    hints::Hints,
    server::Server,
    storage::{FileSystem, Storage},
    tiling::Extent,
    view::CheckedView,
};
use crate::{
    Buffer, Result,
    buffer::lend_mut,
    collective::{Bcast, Scan, leak_if_unfinished},
    datatype::Datatype,
    error::fail,
    op::Op,
    worker::{Outcome, Request, Status},
};

/// Copying this much to the page cache takes about as long as waking a thread.
const SHORT_WRITE: usize = 32 << 10;

/// Whether data comes from a file or goes to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the file.
    Read,
    /// To the file.
    Write,
}

/// Where in the view an access begins. A number converts to an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum At {
    /// At so many etypes from its start.
    Offset(u64),
    /// At this process's file pointer, which then advances.
    Individual,
    /// At the pointer that all members share. In a collective access they take their turns by rank.
    Shared,
}

impl From<u64> for At {
    fn from(offset: u64) -> Self {
        Self::Offset(offset)
    }
}

/// A read or write, apart from its memory.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Which of the two.
    pub direction: Direction,
    /// Where it begins.
    pub at: At,
    /// Whether all members take part. One whose arguments are invalid does so with no data.
    pub is_collective: bool,
}

/// An access that is under way.
pub(super) struct Access<'a> {
    pub file: &'a File,
    pub direction: Direction,
    pub is_blocking: bool,
    pub view: Arc<CheckedView>,
    pub hints: Hints,
    pub is_atomic: bool,
}

/// The data of an access: where it lies in the view, in the file and in memory.
pub(super) struct Data {
    pub positions: Range<usize>,
    pub extent: Extent,
    pub memory: Buffer,
}

impl Data {
    pub fn none() -> Self {
        Self { positions: 0..0, extent: Extent::default(), memory: Buffer::EMPTY }
    }
}

impl File {
    /// Reads or writes `items`. The status has the bytes that were moved, also after an error.
    pub fn transfer(&self, transfer: Transfer, items: Items) -> Outcome {
        self.engine().block_on(self.access(transfer, items, true))
    }

    /// Starts a [transfer](Self::transfer). The individual file pointer advances at once.
    pub fn start(&self, transfer: Transfer, items: Items) -> Request {
        // Collective accesses are waited for by their turns.
        let (file, pending) = (self.clone(), usize::from(!transfer.is_collective));
        self.pending.fetch_add(pending, SeqCst);
        let request = self.engine().spawn(leak_if_unfinished(async move {
            let outcome = file.access(transfer, items, false).await;
            file.pending.fetch_sub(pending, SeqCst);
            outcome
        }));
        let needs_progress =
            transfer.is_collective || transfer.at == At::Shared || self.is_atomic();
        if needs_progress && !request.is_complete() {
            self.engine().prompt_progress_thread();
        }
        request
    }

    /// Its first step takes its turn and its place in the file, so those follow the order of the calls.
    async fn access(&self, transfer: Transfer, items: Items, is_blocking: bool) -> Outcome {
        let Transfer { direction, at, is_collective } = transfer;
        let access = {
            let state = self.state();
            let (view, hints, is_atomic) = (Arc::clone(&state.view), state.hints, state.is_atomic);
            Access { file: self, direction, is_blocking, view, hints, is_atomic }
        };
        let representation = &access.view.view.representation;
        let mut staged =
            self.check(transfer).and_then(|()| representation.stage(direction, &items));
        let memory = match &mut staged {
            // SAFETY: the transfer ends before the bytes are used again, or this future is leaked.
            Ok(Some(staged)) => Ok(unsafe { lend_mut(&mut staged.bytes) }),
            Ok(None) => Ok(items.buffer.clone()),
            Err(error) => Err(error.clone()),
        };
        let len = memory.as_ref().map_or(0, Buffer::len);

        let mut turn = is_collective.then(|| self.queue());
        let start = match (at, &mut turn) {
            (At::Offset(offset), _) => access.view.position(offset),
            (At::Individual, _) => Ok(self.advance_individual(len)),
            (At::Shared, None) => self.advance_shared(len).await,
            (At::Shared, Some(turn)) => {
                turn.wait().await;
                self.advance_in_rank_order(len).await
            }
        };
        let data = memory.and_then(|memory| {
            let positions = start.clone().map(|start| start..start + len)?;
            let extent = access.view.tiling.extent(positions.clone())?;
            if direction == Direction::Write && extent.span.len() < len {
                fail!(Io, "the filetype's extent is so short that this write would overlap itself");
            }
            Ok(Data { positions, extent, memory })
        });
        let Moved { bytes, error } = match (turn, data) {
            (None, Ok(data)) => access.independent(data).await,
            (None, Err(error)) => error.into(),
            // All members have failed to find their places.
            (Some(turn), Err(error)) if at == At::Shared && start.is_err() => {
                turn.end(self.engine());
                error.into()
            }
            (Some(mut turn), data) => {
                turn.wait().await;
                let invalid = data.as_ref().err().cloned();
                let moved =
                    Box::pin(access.collective(data.unwrap_or_else(|_| Data::none()))).await;
                turn.end(self.engine());
                invalid.map_or(moved, Moved::from)
            }
        };
        if let (At::Individual, Ok(start), true) = (at, start, is_blocking && bytes < len) {
            self.take_back(start + bytes / access.view.unit * access.view.unit..start + len);
        }

        let bytes = match &staged {
            Ok(Some(staged)) => {
                let unstage =
                    pin!(async { representation.unstage(direction, (staged, bytes), &items) });
                let has_callback = representation.has_callback() && direction == Direction::Read;
                self.engine().on_program_thread(has_callback, unstage).await
            }
            _ => Ok(bytes),
        };
        let status = Status { bytes: *bytes.as_ref().unwrap_or(&0), ..Status::EMPTY };
        Outcome { status, error: error.or(bytes.err()) }
    }

    fn check(&self, Transfer { direction, at, .. }: Transfer) -> Result<()> {
        if at != At::Shared {
            self.check_random_access()?;
        }
        if direction == Direction::Read && self.mode().contains(Mode::WRITE) {
            fail!(Access, "cannot read {}: it was opened write-only", self.storage.path.display());
        }
        if direction == Direction::Write { self.check_writable() } else { Ok(()) }
    }

    fn advance_individual(&self, len: usize) -> usize {
        let mut state = self.state();
        let end = (state.pointer + len).min(isize::MAX as usize);
        std::mem::replace(&mut state.pointer, end)
    }

    /// Moves the individual pointer back over `unmoved` data, unless another call has moved it since.
    fn take_back(&self, unmoved: Range<usize>) {
        let mut state = self.state();
        if state.pointer == unmoved.end {
            state.pointer = unmoved.start;
        }
    }

    /// Advances the shared pointer over all members' data, and gives the position of this one's.
    async fn advance_in_rank_order(&self, len: usize) -> Result<usize> {
        let (comm, mut end, mut first) = (&self.comm, [len], [0]);
        Agreement::new(comm, Call::Ordered).check(Ok(())).await?;
        let (reduction, last) = (Op::SUM.bind(&Datatype::of::<usize>())?, comm.size() - 1);
        // SAFETY: each collective ends before its array is used again.
        let receive = unsafe { lend_mut(&mut end) };
        comm.collective(&Scan { send: None, receive, reduction }).await?;
        // Only the last member knows the total.
        if comm.rank() == last {
            let advanced = self.advance_shared(end[0]).await;
            first[0] = advanced.inspect_err(|error| comm.halt_collectives(error))?;
        }
        // SAFETY: as above.
        let buffer = unsafe { lend_mut(&mut first) };
        comm.collective(&Bcast { buffer, root: last.into() }).await?;
        Ok(first[0].saturating_add(end[0].wrapping_sub(len)).min(isize::MAX as usize))
    }
}

impl Access<'_> {
    /// Moves `data` by this member's own system calls.
    pub async fn independent(&self, Data { positions, extent, memory }: Data) -> Moved {
        let (file, direction, is_write) =
            (self.file, self.direction, self.direction == Direction::Write);
        if positions.is_empty() {
            return Moved::default();
        }
        let _lock = match self.is_atomic {
            false => None,
            true => match Server(&file.comm).lock(extent.span.clone(), is_write).await {
                Ok(lock) => Some(lock),
                Err(error) => return error.into(),
            },
        };
        let is_quick = file.storage.system == FileSystem::Local
            && is_write
            && extent.span.len() == positions.len()
            && positions.len() <= SHORT_WRITE
            // It must not overtake an earlier write.
            && file.pending.load(SeqCst) <= 1;
        let how = (direction, Limits::new(direction, &file.storage, &self.hints));
        let (view, is_atomic) = (Arc::clone(&self.view), self.is_atomic);
        self.run(self.is_blocking || is_quick, move |storage| {
            let is_cached = is_atomic && storage.system == FileSystem::Other;
            if is_cached {
                storage.invalidate();
            }
            let moved = direct::transfer(storage, how, (&view.tiling, positions.start), &memory);
            let flushed = if is_cached && is_write { storage.flush() } else { Ok(()) };
            Moved { error: moved.error.or(flushed.err()), ..moved }
        })
        .await
    }

    /// Makes the system calls of `work` on this thread if `is_inline`, and otherwise on the file's.
    pub async fn run(
        &self,
        is_inline: bool,
        work: impl FnOnce(&Storage) -> Moved + Send + 'static,
    ) -> Moved {
        if is_inline {
            return work(&self.file.storage);
        }
        let file = self.file.clone();
        self.file.thread.run(self.file.engine(), move || work(&file.storage)).await
    }
}
