//! An open file, and the calls that query or change its state.

use std::{
    io::SeekFrom,
    ops::Deref,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use super::{
    Mode, View,
    access::Direction,
    aggregation::{Buffers, Plan},
    agreement::{Agreement, Call},
    direct::Limits,
    hints::{Hint, Hints},
    server::{Reset, Server},
    storage::Storage,
    thread::IoThread,
    view::CheckedView,
};
use crate::{
    Info, Result,
    comm::Comm,
    error::fail,
    group::Group,
    pt2pt::Engine,
    worker::{Completer, Outcome, Request, lock, until},
};

/// A file that the members of a communicator have opened together. A clone is the same file.
///
/// A method that says so is collective: all members call it, in the same order. It first waits for
/// this member's nonblocking accesses, and fails at all members if it does at one.
#[derive(Clone)]
pub struct File(Arc<Shared>);

pub struct Shared {
    /// A private duplicate. Its id names the file to its [`Server`].
    pub(super) comm: Comm,
    pub(super) storage: Storage,
    pub(super) facts: Facts,
    pub(super) thread: IoThread,
    /// The nonblocking independent accesses that have not ended.
    pub(super) pending: AtomicUsize,
    state: Mutex<State>,
}

/// What is settled when a file is opened.
pub(super) struct Facts {
    pub name: PathBuf,
    pub mode: Mode,
    /// If the members' names lead to different files, no member may access data for another.
    pub is_one_file: bool,
    /// Whether any member's file system is not a local one.
    pub is_remote: bool,
    pub delete_on_close: Option<PathBuf>,
}

pub(super) struct State {
    pub view: Arc<CheckedView>,
    /// The position of the individual file pointer.
    pub pointer: usize,
    pub shared: Reset,
    /// The same at every member.
    pub hints: Hints,
    pub is_atomic: bool,
    /// Made by the first two-phase access with these hints.
    pub buffers: Option<Arc<Buffers>>,
    /// It completes with the latest collective call.
    last_turn: Option<Request>,
}

impl Deref for File {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

/// A collective call's place in the order of a file's. They share its communicator and buffers, so they
/// run one at a time.
pub(super) struct Turn {
    previous: Option<Request>,
    own: Completer,
}

impl Turn {
    pub async fn wait(&mut self) {
        if let Some(previous) = self.previous.take() {
            let _ = previous.await;
        }
    }

    pub fn end(self, engine: &Engine) {
        engine.complete(self.own, Outcome::SUCCESS);
    }
}

impl File {
    /// Both file pointers begin at `start`.
    pub(super) fn new(
        comm: Comm,
        storage: Storage,
        facts: Facts,
        hints: Hints,
        start: usize,
    ) -> Result<Self> {
        let state = Mutex::new(State {
            view: Arc::new(CheckedView::new(View::default(), true)?),
            pointer: start,
            shared: Reset::default().then(start),
            hints,
            is_atomic: false,
            buffers: None,
            last_turn: None,
        });
        let (thread, pending) = Default::default();
        Ok(Self(Arc::new(Shared { comm, storage, facts, thread, pending, state })))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(super) fn queue(&self) -> Turn {
        let (request, own) = Request::pending();
        Turn { previous: self.state().last_turn.replace(request), own }
    }

    /// Runs a collective call that is no access, once all earlier accesses have ended.
    pub(super) fn in_turn<T>(&self, call: Call, body: impl AsyncFnOnce(Agreement<'_>) -> T) -> T {
        let mut turn = self.queue();
        self.engine().block_on(async {
            turn.wait().await;
            until(|| (self.pending.load(SeqCst) == 0).then_some(())).await;
            let value = body(Agreement::new(&self.comm, call)).await;
            turn.end(self.engine());
            value
        })
    }

    /// Runs `action` at rank 0 when all members have come with `valid` arguments, and gives all its result.
    async fn at_first(
        &self,
        agreement: &Agreement<'_>,
        valid: Result<()>,
        action: impl AsyncFnOnce() -> Result<usize>,
    ) -> Result<usize> {
        agreement.check(valid).await?;
        let acts = self.comm.rank() == 0 || !self.facts.is_one_file;
        let own = if acts { action().await } else { Ok(0) };
        Ok(agreement.greatest(own.map(|it| [it as i64])).await?[0] as usize)
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        if self.facts.mode.contains(Mode::READ) {
            fail!(
                ReadOnly,
                "cannot write {}: it was opened read-only",
                self.storage.path.display()
            );
        }
        Ok(())
    }

    pub(super) fn check_random_access(&self) -> Result<()> {
        if self.facts.mode.contains(Mode::SEQUENTIAL) {
            let path = self.storage.path.display();
            fail!(UnsupportedOperation, "{path} is sequential, and allows only its shared pointer");
        }
        Ok(())
    }

    /// The engine that it belongs to.
    pub fn engine(&self) -> &Arc<Engine> {
        self.comm.engine()
    }

    pub(crate) fn comm(&self) -> &Comm {
        &self.comm
    }

    /// Its members.
    pub fn group(&self) -> &Group {
        self.comm.group()
    }

    /// How it was opened.
    pub fn mode(&self) -> Mode {
        self.facts.mode
    }

    /// Its length in bytes.
    pub fn size(&self) -> Result<u64> {
        Ok(self.storage.size()? as u64)
    }

    /// Cuts it off at `size` bytes, or extends it with zeros. It is collective.
    pub fn set_size(&self, size: u64) -> Result<()> {
        self.resize(Call::Resize, size, Storage::set_size)
    }

    /// Allocates storage for its first `size` bytes. It is collective.
    pub fn preallocate(&self, size: u64) -> Result<()> {
        self.resize(Call::Preallocate, size, Storage::preallocate)
    }

    fn resize(&self, call: Call, size: u64, change: fn(&Storage, u64) -> Result<()>) -> Result<()> {
        let valid = self.check_writable().and(self.check_random_access()).and_then(|()| {
            match size as i64 {
                size @ ..0 => fail!(Arg, "a file cannot have the size {size}"),
                _ => Ok(()),
            }
        });
        self.in_turn(call, async |agreement| {
            let agreement = agreement.with_same("size", size as i64);
            self.at_first(&agreement, valid, async || change(&self.storage, size).map(|()| 0))
                .await?;
            self.storage.invalidate();
            Ok(())
        })
    }

    /// Has all members' writes reach the device, and makes them visible to all. It is collective.
    pub fn sync(&self) -> Result<()> {
        self.in_turn(Call::Sync, async |agreement| {
            agreement.check(self.storage.flush_if_dirty()).await?;
            self.storage.invalidate();
            Ok(())
        })
    }

    /// Whether it is in atomic mode.
    pub fn is_atomic(&self) -> bool {
        self.state().is_atomic
    }

    /// In atomic mode each access happens as a whole, and is then visible to all. It is collective.
    pub fn set_atomic(&self, is_atomic: bool) -> Result<()> {
        self.in_turn(Call::SetAtomicity, async |agreement| {
            agreement.with_same("atomicity", is_atomic.into()).check(Ok(())).await?;
            self.state().is_atomic = is_atomic;
            Ok(())
        })
    }

    /// The hints in effect.
    pub fn hints(&self) -> Result<Info> {
        let mut hints = self.state().hints;
        let plan = Plan::new(&self.comm, &hints, self.facts.is_remote);
        hints.set(Hint::Aggregators, Some(plan.aggregators.len()));
        hints.set(Hint::BufferSize, hints.get(Hint::BufferSize).or(Some(plan.buffer_size())));
        for (direction, hint) in
            [(Direction::Read, Hint::SieveSize), (Direction::Write, Hint::MapSize)]
        {
            hints.set(hint, Some(Limits::new(direction, &self.storage, &hints).span));
        }
        let (mut info, name) = (hints.to_info()?, self.facts.name.as_os_str().as_bytes());
        if name.len() <= Info::MAX_VALUE {
            info.set_bytes(b"filename", name)?;
        }
        Ok(info)
    }

    /// Changes these hints, and keeps the others. It is collective.
    pub fn set_hints(&self, hints: &Info) -> Result<()> {
        self.in_turn(Call::SetHints, async |agreement| {
            self.agree_on_hints(&agreement, hints, Ok(())).await
        })
    }

    async fn agree_on_hints(
        &self,
        agreement: &Agreement<'_>,
        hints: &Info,
        own: Result<()>,
    ) -> Result<()> {
        let given = Hints(agreement.greatest(own.map(|()| Hints::parse(hints).0)).await?);
        let mut state = self.state();
        let before = state.hints;
        state.hints.update(given);
        if state.hints != before {
            state.buffers = None;
        }
        Ok(())
    }

    /// This member's view.
    pub fn view(&self) -> View {
        self.state().view.view.clone()
    }

    /// Sets the view and `hints`, and both file pointers to 0. It is collective, so a member that has no
    /// valid view gives its error.
    pub fn set_view(&self, view: Result<View>, hints: &Info) -> Result<()> {
        self.in_turn(Call::SetView, async |agreement| {
            let mut view = view;
            if self.facts.mode.contains(Mode::SEQUENTIAL) {
                let old = self.checked_view();
                let offset = async || Ok(old.byte_offset(self.advance_shared(0).await?)? as usize);
                let offset = self.at_first(&agreement, Ok(()), offset).await? as u64;
                let current = view.iter_mut().filter(|it| it.displacement == View::CURRENT);
                current.for_each(|it| it.displacement = offset);
            }
            let is_writable = !self.facts.mode.contains(Mode::READ);
            let view = view.and_then(|it| CheckedView::new(it, is_writable));
            let own = view.as_ref().map(drop).map_err(Clone::clone);
            self.agree_on_hints(&agreement, hints, own).await?;
            let mut state = self.state();
            (state.view, state.pointer, state.shared) = (Arc::new(view?), 0, state.shared.then(0));
            Ok(())
        })
    }

    /// The byte of the file at which the view's etype number `offset` begins.
    pub fn byte_offset(&self, offset: u64) -> Result<u64> {
        let state = self.state();
        state.view.byte_offset(state.view.position(offset)?)
    }

    /// The individual file pointer, in etypes.
    pub fn position(&self) -> Result<u64> {
        self.check_random_access()?;
        let state = self.state();
        Ok((state.pointer / state.view.unit) as u64)
    }

    /// Moves the individual file pointer, by etypes.
    pub fn seek(&self, to: SeekFrom) -> Result<()> {
        self.check_random_access()?;
        let mut state = self.state();
        state.pointer = self.sought(&state.view, state.pointer, to)?;
        Ok(())
    }

    /// The shared file pointer, in etypes.
    pub fn shared_position(&self) -> Result<u64> {
        let position = self.engine().block_on(self.advance_shared(0))?;
        Ok((position / self.state().view.unit) as u64)
    }

    /// Moves the shared file pointer, by etypes. It is collective.
    pub fn seek_shared(&self, to: SeekFrom) -> Result<()> {
        let distance = match to {
            SeekFrom::Start(offset) => offset as i64,
            SeekFrom::Current(offset) | SeekFrom::End(offset) => offset,
        };
        self.in_turn(Call::Seek, async |agreement| {
            let (agreement, view) = (agreement.with_same("offset", distance), self.checked_view());
            let sought = async || self.sought(&view, self.advance_shared(0).await?, to);
            let position = self.at_first(&agreement, self.check_random_access(), sought).await?;
            let mut state = self.state();
            state.shared = state.shared.then(position);
            Ok(())
        })
    }

    fn checked_view(&self) -> Arc<CheckedView> {
        Arc::clone(&self.state().view)
    }

    pub(super) async fn advance_shared(&self, len: usize) -> Result<usize> {
        let reset = self.state().shared;
        Server(&self.comm).advance(reset, len).await
    }

    fn sought(&self, view: &CheckedView, current: usize, to: SeekFrom) -> Result<usize> {
        let (from, distance) = match to {
            SeekFrom::Start(offset) => return view.position(offset),
            SeekFrom::Current(distance) => (current / view.unit, distance),
            SeekFrom::End(distance) => {
                (view.tiling.end(self.storage.size()?).div_ceil(view.unit), distance)
            }
        };
        match (from as u64).checked_add_signed(distance) {
            Some(offset) => view.position(offset),
            None => fail!(Arg, "{distance} etypes from {from} is before the start of the view"),
        }
    }
}
