//! Waiting for requests and testing them.

use crate::{
    abi::ABI,
    argument::{HandleCell, Handles, Numbers, Out, StatusOut, Statuses},
    fault::{Fault, Result},
    handle::Handle,
    objects::{Pending, Stage, is_stall},
    process,
};

/// How a call treats its requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// It blocks, and frees what is complete.
    Wait,
    /// It frees what is complete.
    Test,
    /// It changes nothing.
    Look,
}

impl Manner {
    /// Makes progress, once or for as long as it takes, until `ready` has an answer.
    fn until<T>(self, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
        if let Some(answer) = ready()? {
            return Ok(Some(answer));
        }
        let engine = &process::running()?.engine;
        if self == Self::Wait {
            return engine.wait_for(|| ready().transpose()).map(Some);
        }
        engine.progress();
        ready()
    }

    fn end(self, request: HandleCell, status: StatusOut) -> Result {
        match self {
            Self::Look => Pending::report(request.get(), status),
            Self::Wait | Self::Test => wait(request, status),
        }
    }

    /// Ends each request. If any fails, every status gets its error field.
    #[inline(always)]
    fn end_each(
        self,
        requests: impl Iterator<Item = HandleCell> + Clone,
        statuses: Statuses,
    ) -> Result {
        let ended = match self {
            Self::Look => 0,
            Self::Wait | Self::Test => Pending::wait_while_plain(requests.clone(), statuses),
        };
        let mut first = None;
        for (index, request) in requests.enumerate().skip(ended) {
            match self.end(request, statuses.at(index)) {
                Ok(()) if first.is_none() => {}
                Ok(()) => statuses.at(index).set_error(ABI.SUCCESS),
                Err(fault) => note_failure(&mut first, fault, index, statuses),
            }
        }
        first.map_or(Ok(()), Err)
    }
}

#[cold]
fn note_failure(first: &mut Option<Fault>, mut fault: Fault, index: usize, statuses: Statuses) {
    let (code, message) = (fault.0.code, &fault.0.message);
    statuses.at(index).set_error(code);
    super::error_codes::remember(code, &format!("request {index}: {message}"));
    if first.is_none() {
        (0..index).for_each(|earlier| statuses.at(earlier).set_error(ABI.SUCCESS));
        fault.0.message = format!("request {index}: {message}");
        fault.0.code = ABI.ERR_IN_STATUS;
        *first = Some(fault);
    }
}

fn stage(request: HandleCell) -> Result<Stage> {
    Pending::stage(request.get(), request.name)
}

#[inline(always)]
pub fn wait(request: HandleCell, status: StatusOut) -> Result {
    match Pending::wait_while_plain([request].into_iter(), status.into()) {
        0 => Pending::wait(request, status),
        _ => Ok(()),
    }
}

#[inline(always)]
pub fn waitall(count: usize, requests: Handles, statuses: Statuses) -> Result {
    Manner::Wait.end_each(requests.cells(count)?, statuses)
}

fn has_ended(handle: Handle) -> Result<bool> {
    let ended = || Ok((Pending::stage(handle, "request")? != Stage::Running).then_some(()));
    Ok(Manner::Test.until(ended)?.is_some())
}

pub fn test(request: HandleCell, flag: Out, status: StatusOut) -> Result {
    tell(has_ended(request.get())?, flag, || wait(request, status))
}

pub fn request_get_status(request: Handle, flag: Out, status: StatusOut) -> Result {
    tell(has_ended(request)?, flag, || Pending::report(request, status))
}

/// Sets `flag`, and gives the `report` of a request that has `ended`. One that is stalled has not.
fn tell(ended: bool, flag: Out, report: impl FnOnce() -> Result) -> Result {
    flag.set(ended)?;
    let reported = if ended { report() } else { Ok(()) };
    if is_stall(&reported) {
        flag.set(false)?;
    }
    reported
}

pub fn all(
    manner: Manner,
    count: usize,
    requests: Handles,
    flag: Out,
    statuses: Statuses,
) -> Result {
    let requests = requests.cells(count)?;
    let ended = manner.until(|| {
        for request in requests.clone() {
            if stage(request)? == Stage::Running {
                return Ok(None);
            }
        }
        Ok(Some(()))
    })?;
    flag.set(ended.is_some())?;
    ended.map_or(Ok(()), |()| manner.end_each(requests, statuses))
}

type Complete = Vec<(usize, HandleCell)>;

/// Up to `most` complete requests, or none at all if none is active. `None` if they all run on.
fn complete(
    manner: Manner,
    count: usize,
    requests: Handles,
    most: usize,
) -> Result<Option<Complete>> {
    let requests = requests.cells(count)?.enumerate();
    manner.until(|| {
        let (mut complete, mut running) = (Vec::new(), false);
        for (index, request) in requests.clone() {
            match stage(request)? {
                Stage::Complete => complete.push((index, request)),
                stage => running |= stage == Stage::Running,
            }
            if complete.len() == most {
                break;
            }
        }
        Ok((!running || !complete.is_empty()).then_some(complete))
    })
}

fn one_of(manner: Manner, complete: Option<Complete>, index: Out, status: StatusOut) -> Result {
    let first = complete.as_ref().and_then(|complete| complete.first());
    index.set_or_undefined(first.map(|&(index, _)| index))?;
    if first.is_none() && complete.is_some() {
        status.clear();
    }
    first.map_or(Ok(()), |&(_, request)| manner.end(request, status))
}

pub fn waitany(count: usize, requests: Handles, index: Out, status: StatusOut) -> Result {
    one_of(Manner::Wait, complete(Manner::Wait, count, requests, 1)?, index, status)
}

pub fn any(
    manner: Manner,
    count: usize,
    requests: Handles,
    index: Out,
    flag: Out,
    status: StatusOut,
) -> Result {
    let complete = complete(manner, count, requests, 1)?;
    index.set_or_undefined(None::<usize>)?;
    tell(complete.is_some(), flag, || one_of(manner, complete, index, status))
}

pub fn some(
    manner: Manner,
    count: usize,
    requests: Handles,
    ended: Out,
    indices: Numbers,
    statuses: Statuses,
) -> Result {
    let Some(complete) = complete(manner, count, requests, usize::MAX)? else {
        return ended.set(0);
    };
    ended.set_or_undefined(Some(complete.len()).filter(|&len| len > 0))?;
    indices.write(complete.iter().map(|&(index, _)| index))?;
    manner.end_each(complete.iter().map(|&(_, request)| request), statuses)
}
