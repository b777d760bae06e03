//! Requests.
//!
//! A request's handle leads to a slot, like any other: an MPICH handle is too narrow for a pointer,
//! an error needs the communicator, and a stale handle must be refused.

use std::{any::Any, sync::Mutex};

use twill::{
    datatype::Datatype,
    raw::{self, FailureWatch, Handover, Outcome, Owner, Request, cold_path},
};

use super::Object;
use crate::{
    abi::ABI,
    argument::{HandleCell, StatusOut, Statuses},
    error::{Result, fail},
    handle::{FreeList, Handle, Kind, Slots},
    process, thread,
};

/// A vacant slot holds a complete [`Work::Plain`], whose memory the next receive there can use.
static REQUESTS: Slots<MpiRequest> = Slots::new();

/// The vacant slots of `REQUESTS` that the calling thread uses.
#[inline(always)]
unsafe fn free_list() -> &'static FreeList {
    static WITHOUT_THREADS: FreeList = FreeList::unbounded();
    if process::has_threads() { &thread::current().requests } else { &WITHOUT_THREADS }
}

/// The handle of every operation that the engine had no need to track, with nothing to report. It is of
/// no [`Kind`], and takes no slot.
const SUCCEEDED: Handle = Handle(0xf800_0000);

/// The state of a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// It is null, or persistent and not started.
    Inactive,
    Running,
    /// Or else stalled by a failure, which is reported like an end and leaves it active.
    Complete,
}

/// A request that is more than one operation of the engine.
pub trait CompoundRequest: Any + Send + Sync {
    /// It makes no progress.
    fn stage(&self) -> Stage;

    /// Inspects the engine's request for it, if it has one now.
    fn inspect(&self, _inspect: &mut dyn FnMut(&Request)) {}

    /// Reports how the complete request ended, and leaves it as it is.
    fn report(&self, status: StatusOut) -> Result;

    /// Ends the complete request, and returns whether its handle stays, to be started again.
    fn finish(&self) -> Result<bool>;

    /// The fast path of a wait, under the terms of [`MpiRequest::wait_while_plain`]. If the request
    /// succeeds, it reports and finishes it.
    fn wait_if_plain(&self, _status: StatusOut, _has_others: bool) -> Option<bool> {
        None
    }

    fn cancel(&self) -> Result;

    fn start(&self) -> Result {
        not_persistent()
    }

    /// `MPI_Request_free`. Returns whether its handle must stay for now.
    fn free(&self) -> Result<bool> {
        Ok(false)
    }
}

fn not_persistent() -> Result {
    fail!(ERR_REQUEST, "the request is not persistent, so it cannot be started")
}

/// An `MPI_Request`.
pub struct MpiRequest {
    /// The object whose handler gets its error.
    owner: Handle,
    work: Work,
}

enum Work {
    Plain(Request),
    Compound(Box<dyn CompoundRequest>),
}

impl Work {
    #[inline]
    fn stage(&self) -> Stage {
        match self {
            Self::Plain(request) => stage_of(request),
            Self::Compound(compound) => compound.stage(),
        }
    }
}

impl Default for MpiRequest {
    fn default() -> Self {
        Self { owner: Handle::NONE, work: Work::Plain(Request::succeeded()) }
    }
}

impl Object for MpiRequest {
    const NOUN: &str = "request";

    fn null() -> Handle {
        ABI.REQUEST_NULL
    }

    fn class() -> i32 {
        ABI.ERR_REQUEST
    }

    /// Null and finished requests have no object.
    #[inline(always)]
    unsafe fn find(handle: Handle) -> Option<&'static Self> {
        REQUESTS.get(handle)
    }
}

impl MpiRequest {
    /// Call it before starting an operation, which could not be undone if its handle had no memory.
    #[inline(always)]
    pub fn reserve() -> Result {
        // SAFETY: the terms of `process::open`.
        unsafe { REQUESTS.reserve(free_list(), Kind::Request) }
    }

    /// Takes the vacant slots of a thread that is ending.
    pub unsafe fn give_back(list: &FreeList) {
        REQUESTS.drain(list);
    }

    /// The handle for an operation that has started on `owner`.
    #[inline(never)]
    pub fn plain(owner: Handle, request: Request) -> Result<Handle> {
        Self::insert(owner, Work::Plain(request))
    }

    /// The same, for a receive of `datatype`.
    pub fn receive(owner: Handle, request: Request, datatype: &Datatype) -> Result<Handle> {
        match datatype.primitive() {
            Some(_) => Self::plain(owner, request),
            None => Self::compound(owner, DerivedReceive { request, datatype: datatype.clone() }),
        }
    }

    /// The same, for an operation that `start` begins in the place of an old request. Gives `None`
    /// if `start` does, and without calling it if this thread has no vacant slot.
    #[inline(always)]
    pub unsafe fn try_start(
        owner: Handle,
        start: impl FnOnce(&mut Request) -> Option<()>,
    ) -> Option<Handle> {
        REQUESTS.try_occupy(
            free_list(),
            #[inline(always)]
            |pending| {
                let Work::Plain(request) = &mut pending.work else { return None };
                pending.owner = owner;
                start(request)
            },
        )
    }

    /// As [`Self::plain`], for an operation whose status is empty, such as a send.
    #[inline(always)]
    pub fn without_status(owner: Handle, request: Request) -> Result<Handle> {
        // Under the check it takes a slot, so that it is found if it leaks.
        if request.is_shared() && !process::checks() {
            return Ok(SUCCEEDED);
        }
        cold_path();
        Self::plain(owner, request)
    }

    /// The handle for an operation that `start` begins, each time.
    pub fn persistent(
        owner: Handle,
        start: impl FnMut() -> Result<Request> + Send + 'static,
    ) -> Result<Handle> {
        Self::compound(owner, Persistent::new(start))
    }

    /// The handle for a persistent operation of the engine.
    pub fn persistent_operation(owner: Handle, mut operation: raw::Persistent) -> Result<Handle> {
        Self::persistent(owner, move || Ok(operation.start()?))
    }

    /// The same, for a receive of `datatype`.
    pub fn persistent_receive(
        owner: Handle,
        mut operation: raw::Persistent,
        datatype: &Datatype,
    ) -> Result<Handle> {
        let persistent = Persistent::new(move || Ok(operation.start()?));
        Self::compound(owner, Persistent { datatype: datatype.clone(), ..persistent })
    }

    pub fn compound(owner: Handle, compound: impl CompoundRequest) -> Result<Handle> {
        Self::insert(owner, Work::Compound(Box::new(compound)))
    }

    /// The request behind `handle`, if it is a `T`.
    pub unsafe fn downcast<T: CompoundRequest>(handle: Handle) -> Option<&'static T> {
        match &Self::find(handle)?.work {
            Work::Plain(_) => None,
            Work::Compound(compound) => (&**compound as &dyn Any).downcast_ref(),
        }
    }

    #[inline(always)]
    fn insert(owner: Handle, work: Work) -> Result<Handle> {
        let fill = |_, place: &mut Self| *place = Self { owner, work };
        // SAFETY: the terms of `process::open`.
        unsafe { REQUESTS.occupy(free_list(), Kind::Request, fill) }
    }

    /// Drops the request. An operation in flight runs on.
    pub unsafe fn remove(handle: Handle) {
        REQUESTS.take(free_list(), handle);
    }

    /// The request of a handle that is not null, or `None` if that has succeeded already.
    #[inline(always)]
    unsafe fn unless_succeeded(
        handle: Handle,
        name: &'static str,
    ) -> Result<Option<&'static Self>> {
        if handle == SUCCEEDED { Ok(None) } else { Self::get(handle, name).map(Some) }
    }

    #[inline(always)]
    pub unsafe fn stage(handle: Handle, name: &'static str) -> Result<Stage> {
        if handle == Self::null() {
            return Ok(Stage::Inactive);
        }
        Ok(Self::unless_succeeded(handle, name)?.map_or(Stage::Complete, |it| it.work.stage()))
    }

    /// Whether the request has failed or is stalled, as far as is known without a callback.
    pub unsafe fn has_failed(handle: Handle) -> bool {
        let mut has_failed = false;
        Self::find(handle)
            .inspect(|it| it.inspect(&mut |request| has_failed = request.has_failed()));
        has_failed
    }

    pub fn inspect(&self, inspect: &mut dyn FnMut(&Request)) {
        match &self.work {
            Work::Plain(request) => inspect(request),
            Work::Compound(compound) => compound.inspect(inspect),
        }
    }

    /// Reports how a request ended that is not running, and leaves it as it is.
    pub unsafe fn report(handle: Handle, status: StatusOut) -> Result {
        let Some(Self { owner, work }) = Self::find(handle) else {
            status.clear();
            return Ok(());
        };
        let reported = match work {
            Work::Plain(request) => report(request, status),
            Work::Compound(compound) if compound.stage() == Stage::Complete => {
                compound.report(status)
            }
            Work::Compound(_) => Self::report(Self::null(), status),
        };
        reported.map_err(|error| error.on(*owner))
    }

    /// The fast path of [`Self::wait`] for each of `cells` in turn. It stops before the first that
    /// is not a simple success, or that it would wait for although the call `has_others`, of which
    /// one may have failed. It returns how many it completed.
    #[inline(always)]
    pub unsafe fn wait_while_plain(
        cells: impl Iterator<Item = HandleCell>,
        statuses: Statuses,
        has_others: bool,
    ) -> usize {
        let (list, null, mut ended) = (free_list(), Self::null(), 0);
        for cell in cells {
            let (handle, status) = (cell.get(), statuses.at(ended));
            let succeed = |pending: &Self| {
                let Work::Plain(request) = &pending.work else { return None };
                let outcome = request.outcome().or_else(|| {
                    cold_path();
                    await_outcome(request, has_others)
                })?;
                outcome.error.is_none().then(|| status.set_received(&outcome.status))
            };
            if handle == SUCCEEDED || handle == null {
                status.clear();
            } else if REQUESTS.free_if(list, handle, succeed).is_none() {
                cold_path();
                let Some(Self { work: Work::Compound(it), .. }) = Self::find(handle) else { break };
                let Some(stays) = it.wait_if_plain(status, has_others) else { break };
                if stays {
                    ended += 1;
                    continue;
                }
                REQUESTS.take(list, handle);
            }
            // A null handle may be a constant.
            if handle != null {
                cell.write(null);
            }
            ended += 1;
        }
        ended
    }

    /// Waits for a request, reports how it ended, and frees it unless it is persistent. If the
    /// caller `should_stop` first, it does nothing and gives `false`.
    #[inline(never)]
    pub unsafe fn wait(
        cell: HandleCell,
        status: StatusOut,
        should_stop: &mut dyn FnMut() -> bool,
    ) -> Result<bool> {
        let handle = cell.get();
        let stage = Self::stage(handle, cell.name)?;
        let Some(Self { owner, work }) = Self::find(handle).filter(|_| stage != Stage::Inactive)
        else {
            status.clear();
            if handle == SUCCEEDED {
                cell.write(Self::null());
            }
            return Ok(true);
        };
        let has_ended = || match work.stage() {
            Stage::Running => should_stop().then_some(false),
            _ => Some(true),
        };
        if stage == Stage::Running && !process::running()?.engine.wait_for_requests(has_ended) {
            return Ok(false);
        }
        let owner = *owner;
        let reported = Self::report(handle, status);
        if is_stall(&reported) {
            return reported.map(|()| true);
        }
        let stays = match work {
            Work::Plain(_) => Ok(false),
            Work::Compound(compound) => compound.finish().map_err(|error| error.on(owner)),
        };
        if !matches!(stays, Ok(true)) {
            Self::remove(handle);
            cell.set(Self::null())?;
        }
        reported.and(stays.map(|_| true))
    }

    /// Reports to `engine` the requests that the program still holds.
    pub unsafe fn record_leaks(engine: &raw::Engine) {
        for pending in REQUESTS.iter() {
            let mut is_noted = false;
            pending.inspect(&mut |request| {
                engine.record_leak(Some(request));
                is_noted = true;
            });
            if !is_noted {
                engine.record_leak(None);
            }
        }
    }

    #[inline]
    pub unsafe fn start(cell: HandleCell) -> Result {
        match Self::unless_succeeded(cell.get(), cell.name)? {
            Some(Self { owner, work: Work::Compound(compound) }) => {
                compound.start().map_err(|error| error.on(*owner))
            }
            _ => not_persistent(),
        }
    }

    pub unsafe fn cancel(cell: HandleCell) -> Result {
        match Self::unless_succeeded(cell.get(), cell.name)? {
            Some(Self { work: Work::Plain(request), .. }) => cancel(request),
            Some(Self { owner, work: Work::Compound(compound) }) => {
                compound.cancel().map_err(|error| error.on(*owner))
            }
            None => Ok(()),
        }
    }

    pub unsafe fn free(cell: HandleCell) -> Result {
        let handle = cell.get();
        let stays = match Self::unless_succeeded(handle, cell.name)? {
            Some(Self { work: Work::Compound(compound), .. }) => compound.free(),
            _ => Ok(false),
        };
        if !matches!(stays, Ok(true)) {
            Self::remove(handle);
        }
        cell.set(Self::null()).and(stays.map(drop))
    }
}

/// Waits for `request`, unless it stalls, or nothing could end it, or it `has_others` beside it of
/// which one may have failed.
#[inline(never)]
fn await_outcome(request: &Request, has_others: bool) -> Option<&Outcome> {
    let mut failures = FailureWatch::default();
    process::running().ok()?.engine.wait_for_requests(|| match request.outcome_or_stall() {
        Some(ended) => Some(ended.ok()),
        None => (has_others && failures.has_new_failure()).then_some(None),
    })
}

/// Sets `status`, if `outcome` is a success with whole elements of `datatype`.
#[inline(always)]
fn report_success(outcome: &Outcome, datatype: &Datatype, status: StatusOut) -> Option<()> {
    let is_whole =
        outcome.error.is_none() && datatype.check_whole_elements(outcome.status.bytes).is_ok();
    is_whole.then(|| status.set_received(&outcome.status))
}

#[inline(always)]
fn stage_of(request: &Request) -> Stage {
    if request.is_complete() || request.is_stalled() { Stage::Complete } else { Stage::Running }
}

/// Whether a request that was reported so is still active.
pub fn is_stall(reported: &Result) -> bool {
    reported.as_ref().is_err_and(|error| error.0.code == ABI.MPIX_ERR_PROC_FAILED_PENDING)
}

#[cold]
fn stall() -> Result {
    fail!(MPIX_ERR_PROC_FAILED_PENDING, "a possible sender has failed; acknowledge that, or cancel")
}

#[inline(always)]
fn report(request: &Request, status: StatusOut) -> Result {
    request.outcome().map_or_else(stall, |outcome| status.report(outcome))
}

fn report_received(request: &Request, datatype: &Datatype, status: StatusOut) -> Result {
    request.outcome().map_or_else(stall, |outcome| status.report_received(outcome, datatype))
}

fn cancel(request: &Request) -> Result {
    process::running()?.engine.cancel(request);
    Ok(())
}

/// A receive of a derived type, whose message must end between two of that type's elements.
struct DerivedReceive {
    request: Request,
    datatype: Datatype,
}

impl CompoundRequest for DerivedReceive {
    fn stage(&self) -> Stage {
        stage_of(&self.request)
    }

    fn inspect(&self, inspect: &mut dyn FnMut(&Request)) {
        inspect(&self.request);
    }

    fn report(&self, status: StatusOut) -> Result {
        report_received(&self.request, &self.datatype, status)
    }

    fn finish(&self) -> Result<bool> {
        Ok(false)
    }

    fn wait_if_plain(&self, status: StatusOut, has_others: bool) -> Option<bool> {
        let outcome =
            self.request.outcome().or_else(|| await_outcome(&self.request, has_others))?;
        report_success(outcome, &self.datatype, status).map(|()| false)
    }

    fn cancel(&self) -> Result {
        cancel(&self.request)
    }
}

/// An operation that `F` begins, each time. It shares no cache line with another thread's.
#[repr(align(64))]
pub struct Persistent<F> {
    /// Another thread may cancel it. The cell's bias spares its usual thread any atomic operation.
    state: Handover<PersistentState<F>>,
    /// Held during a cancel, which still reads `state` after its effect can be seen.
    cancelling: Mutex<()>,
    /// What it receives, or bytes.
    datatype: Datatype,
}

struct PersistentState<F> {
    start: F,
    active: Option<Request>,
}

impl<F> Persistent<F> {
    pub fn new(start: F) -> Self {
        let state = Handover::new(PersistentState { start, active: None });
        Self { state, cancelling: Mutex::default(), datatype: Datatype::BYTE }
    }

    /// It waits only for another thread's call on this very request.
    #[inline(always)]
    fn state(&self) -> Owner<'_, PersistentState<F>> {
        loop {
            match self.state.enter() {
                Some(state) => return state,
                None => std::thread::yield_now(),
            }
        }
    }
}

impl<F: FnMut() -> Result<Request> + Send + 'static> CompoundRequest for Persistent<F> {
    fn stage(&self) -> Stage {
        self.state().active.as_ref().map_or(Stage::Inactive, stage_of)
    }

    fn inspect(&self, inspect: &mut dyn FnMut(&Request)) {
        self.state().active.iter().for_each(inspect);
    }

    fn report(&self, status: StatusOut) -> Result {
        self.state()
            .active
            .as_ref()
            .map_or(Ok(()), |it| report_received(it, &self.datatype, status))
    }

    fn finish(&self) -> Result<bool> {
        self.state().active = None;
        Ok(true)
    }

    fn wait_if_plain(&self, status: StatusOut, has_others: bool) -> Option<bool> {
        let mut failures = FailureWatch::default();
        // The cell is free between the checks, for a thread that cancels.
        let mut check = || {
            let active = &mut self.state().active;
            let Some(request) = active else { return Some(None) };
            match request.outcome_or_stall() {
                Some(ended) => {
                    let reported =
                        ended.ok().and_then(|it| report_success(it, &self.datatype, status));
                    Some(reported.map(|()| active.take().is_some()))
                }
                None => (has_others && failures.has_new_failure()).then_some(None),
            }
        };
        check().unwrap_or_else(|| process::running().ok()?.engine.wait_for_requests(check))
    }

    fn cancel(&self) -> Result {
        let _cancelling = crate::lock(&self.cancelling);
        self.state().active.as_ref().map_or(Ok(()), cancel)
    }

    fn free(&self) -> Result<bool> {
        drop(crate::lock(&self.cancelling));
        Ok(false)
    }

    fn start(&self) -> Result {
        let state = &mut *self.state();
        if state.active.is_some() {
            fail!(ERR_REQUEST, "the request is active already; wait for it first");
        }
        state.active = Some((state.start)()?);
        Ok(())
    }
}
