//! Waiting for requests and testing them (MPI 4.1 sections 3.7.3, 3.7.5 and 3.7.6).

use twill::raw::{FailureWatch, fallible};

use crate::{
    abi::ABI,
    argument::{HandleCell, Handles, Numbers, Out, StatusOut, Statuses},
    error::{Error, Result, error},
    handle::Handle,
    objects::{MpiRequest, Stage, is_stall},
    process,
};

/// How a call treats its requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CompletionMode {
    /// It blocks, and frees what is complete.
    Wait,
    /// It frees what is complete.
    Test,
    /// It changes nothing.
    GetStatus,
}

impl CompletionMode {
    /// Makes progress, once or for as long as it takes, until `ready` gives a value.
    fn until<T>(self, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
        if let Some(value) = ready()? {
            return Ok(Some(value));
        }
        let engine = &process::running()?.engine;
        if self == Self::Wait {
            return engine.wait_for_requests(|| ready().transpose()).map(Some);
        }
        engine.progress();
        ready()
    }

    unsafe fn end(self, request: HandleCell, status: StatusOut) -> Result {
        match self {
            Self::GetStatus => MpiRequest::report(request.get(), status),
            Self::Wait | Self::Test => wait(request, status),
        }
    }

    /// Ends each request, but for the first `ended`. Once one has failed, those that still run may
    /// depend on it and never end, so they are left as they are.
    #[inline(never)]
    unsafe fn end_each(
        self,
        requests: impl Iterator<Item = HandleCell> + Clone,
        ended: usize,
        statuses: Statuses,
    ) -> Summary {
        let (mut summary, mut failures) = (Summary::default(), FailureWatch::default());
        let mut rest = requests.enumerate().skip(ended);
        while let Some((index, request)) = rest.next() {
            let (status, has_errors) = (statuses.at(index), summary.has_errors);
            let mut should_stop = || {
                self == Self::Test
                    || has_errors
                    || failures.has_new_failure() && rest.clone().any(|(_, it)| has_failed(it))
            };
            let result = match self {
                Self::GetStatus if matches!(stage(request), Ok(Stage::Running)) => None,
                Self::GetStatus => Some(MpiRequest::report(request.get(), status)),
                _ if !has_errors && wait_if_plain(request, status, true) => Some(Ok(())),
                _ => MpiRequest::wait(request, status, &mut should_stop)
                    .map(|it| it.then_some(()))
                    .transpose(),
            };
            summary.record(index, result, statuses);
        }
        summary
    }
}

/// How the requests of one call have ended.
#[derive(Default)]
struct Summary {
    first: Option<Error>,
    /// If so, every status gets its error field.
    has_errors: bool,
    has_active: bool,
}

impl Summary {
    /// Records how the request at `index` ended, or with `None` that it is still running.
    unsafe fn record(&mut self, index: usize, result: Option<Result>, statuses: Statuses) {
        self.has_active |= result.as_ref().is_none_or(is_stall);
        let code = match result {
            Some(Ok(())) if !self.has_errors => return,
            Some(Ok(())) => ABI.SUCCESS,
            Some(Err(mut error)) => {
                let code = std::mem::replace(&mut error.0.code, ABI.ERR_IN_STATUS);
                error.0.message = format!("request {index}: {}", error.0.message);
                super::error_codes::remember(code, &error.0.message);
                self.first.get_or_insert(error);
                code
            }
            None => ABI.ERR_PENDING,
        };
        if !std::mem::replace(&mut self.has_errors, true) {
            (0..index).for_each(|earlier| statuses.at(earlier).set_error(ABI.SUCCESS));
        }
        statuses.at(index).set_error(code);
    }

    fn into_result(self) -> Result {
        match self.first {
            Some(error) => Err(error),
            // Another thread has acknowledged the failure that stalled a request.
            None if self.has_errors => Err(error!(ERR_IN_STATUS, "a request is still pending")),
            None => Ok(()),
        }
    }
}

unsafe fn has_failed(request: HandleCell) -> bool {
    MpiRequest::has_failed(request.get())
}

#[inline(always)]
unsafe fn stage(request: HandleCell) -> Result<Stage> {
    MpiRequest::stage(request.get(), request.name)
}

#[inline(always)]
pub unsafe fn wait(request: HandleCell, status: StatusOut) -> Result {
    match wait_if_plain(request, status, false) {
        true => Ok(()),
        false => MpiRequest::wait(request, status, &mut || false).map(drop),
    }
}

/// [`MpiRequest::wait_while_plain`] for one request.
#[inline(always)]
unsafe fn wait_if_plain(request: HandleCell, status: StatusOut, has_others: bool) -> bool {
    MpiRequest::wait_while_plain([request].into_iter(), status.into(), has_others) == 1
}

#[inline(always)]
pub unsafe fn waitall(count: usize, requests: Handles, statuses: Statuses) -> Result {
    let requests = requests.cells(count)?;
    match MpiRequest::wait_while_plain(requests.clone(), statuses, true) {
        ended if ended == count => Ok(()),
        ended => CompletionMode::Wait.end_each(requests, ended, statuses).into_result(),
    }
}

unsafe fn has_ended(handle: Handle) -> Result<bool> {
    let ended = || Ok((MpiRequest::stage(handle, "request")? != Stage::Running).then_some(()));
    Ok(CompletionMode::Test.until(ended)?.is_some())
}

pub unsafe fn test(request: HandleCell, flag: Out, status: StatusOut) -> Result {
    report_if_ended(has_ended(request.get())?, flag, || wait(request, status))
}

pub unsafe fn request_get_status(request: Handle, flag: Out, status: StatusOut) -> Result {
    report_if_ended(has_ended(request)?, flag, || MpiRequest::report(request, status))
}

/// Sets `flag`, and gives the `report` of a request that has `ended`. One that is stalled has not.
fn report_if_ended(ended: bool, flag: Out, report: impl FnOnce() -> Result) -> Result {
    flag.set(ended)?;
    let reported = if ended { report() } else { Ok(()) };
    if is_stall(&reported) {
        flag.set(false)?;
    }
    reported
}

pub unsafe fn all(
    mode: CompletionMode,
    count: usize,
    requests: Handles,
    flag: Out,
    statuses: Statuses,
) -> Result {
    let requests = requests.cells(count)?;
    let mut failures = FailureWatch::default();
    let is_over = mode.until(|| {
        for request in requests.clone() {
            if stage(request)? == Stage::Running {
                return Ok((failures.has_new_failure()
                    && requests.clone().any(|it| has_failed(it)))
                .then_some(()));
            }
        }
        Ok(Some(()))
    })?;
    if is_over.is_none() {
        return flag.set(false);
    }
    let summary = mode.end_each(requests, 0, statuses);
    flag.set(!summary.has_active)?;
    summary.into_result()
}

type Complete = Vec<(usize, HandleCell)>;

/// The complete requests, or none at all if none is active. `None` if they all run on.
unsafe fn complete(
    mode: CompletionMode,
    count: usize,
    requests: Handles,
) -> Result<Option<Complete>> {
    let requests = requests.cells(count)?.enumerate();
    mode.until(|| {
        let (mut complete, mut running) = (Vec::new(), false);
        for (index, request) in requests.clone() {
            match stage(request)? {
                Stage::Complete => fallible::push(&mut complete, (index, request))?,
                stage => running |= stage == Stage::Running,
            }
        }
        Ok((!running || !complete.is_empty()).then_some(complete))
    })
}

type First = Option<(usize, HandleCell)>;

/// As [`complete`], for the first.
unsafe fn first_complete(
    mode: CompletionMode,
    count: usize,
    requests: Handles,
) -> Result<Option<First>> {
    mode.until(|| {
        let (mut from, mut running) = (0, false);
        while let Some((index, request)) =
            requests.next_other_than(ABI.REQUEST_NULL, from..count)?
        {
            match stage(request)? {
                Stage::Complete => return Ok(Some(Some((index, request)))),
                stage => running |= stage == Stage::Running,
            }
            from = index + 1;
        }
        Ok((!running).then_some(None))
    })
}

unsafe fn one_of(
    mode: CompletionMode,
    first: Option<First>,
    index: Out,
    status: StatusOut,
) -> Result {
    index.set_or_undefined(first.flatten().map(|(index, _)| index))?;
    if let Some(None) = first {
        status.clear();
    }
    first.flatten().map_or(Ok(()), |(_, request)| mode.end(request, status))
}

pub unsafe fn waitany(count: usize, requests: Handles, index: Out, status: StatusOut) -> Result {
    one_of(
        CompletionMode::Wait,
        first_complete(CompletionMode::Wait, count, requests)?,
        index,
        status,
    )
}

pub unsafe fn any(
    mode: CompletionMode,
    count: usize,
    requests: Handles,
    index: Out,
    flag: Out,
    status: StatusOut,
) -> Result {
    let complete = first_complete(mode, count, requests)?;
    index.set_or_undefined(None::<usize>)?;
    report_if_ended(complete.is_some(), flag, || one_of(mode, complete, index, status))
}

pub unsafe fn some(
    mode: CompletionMode,
    count: usize,
    requests: Handles,
    ended: Out,
    indices: Numbers,
    statuses: Statuses,
) -> Result {
    let Some(complete) = complete(mode, count, requests)? else {
        return ended.set(0);
    };
    ended.set_or_undefined(Some(complete.len()).filter(|&len| len > 0))?;
    indices.write(complete.iter().map(|&(index, _)| index))?;
    mode.end_each(complete.iter().map(|&(_, request)| request), 0, statuses).into_result()
}
