//! Waiting for and testing several requests (MPI 4.1 section 3.7.5). Inactive ones are ignored.
//!
//! A call that gives an error has ended the request that failed, and no other.

use super::AnyRequest;
use crate::{
    Result,
    raw::{FailureWatch, Status},
};

/// Waits for every request, and gives their statuses. It gives an error as soon as any has failed,
/// since the others may then never end.
///
/// For requests of several element types, give `&mut [one.untyped(), other.untyped()]`.
#[doc(alias = "MPI_Waitall")]
#[track_caller]
pub fn wait_all<R: AnyRequest>(requests: &mut [R]) -> Result<Vec<Status>> {
    profiled!(Completion, "wait_all");
    if let Some(first) = requests.first() {
        let (mut watch, mut ended) = (FailureWatch::default(), 0);
        first.engine().wait_for_requests(|| {
            ended += requests[ended..].iter().take_while(|it| !it.is_pending()).count();
            let failed = || requests.iter().any(R::has_failed);
            (ended == requests.len() || watch.has_new_failure() && failed()).then_some(())
        });
    }
    report_failure(requests)?;
    requests.iter_mut().map(R::finish).collect()
}

/// Waits for one request, and gives its index and status. `None` means that none is active.
#[doc(alias = "MPI_Waitany")]
#[track_caller]
pub fn wait_any<R: AnyRequest>(requests: &mut [R]) -> Result<Option<(usize, Status)>> {
    profiled!(Completion, "wait_any");
    wait_for_one(requests);
    ended(requests).next().transpose()
}

/// Waits for one request, and gives every one that has ended. It is empty if none is active.
#[doc(alias = "MPI_Waitsome")]
#[track_caller]
pub fn wait_some<R: AnyRequest>(requests: &mut [R]) -> Result<Vec<(usize, Status)>> {
    profiled!(Completion, "wait_some");
    wait_for_one(requests);
    report_failure(requests)?;
    ended(requests).collect()
}

/// Makes progress, and gives what [`wait_all`] would if that would not have to wait.
#[doc(alias = "MPI_Testall")]
#[track_caller]
pub fn test_all<R: AnyRequest>(requests: &mut [R]) -> Result<Option<Vec<Status>>> {
    profiled!(Completion, "test_all");
    progress(requests);
    report_failure(requests)?;
    (!requests.iter().any(R::is_pending)).then(|| wait_all(requests)).transpose()
}

/// Makes progress, and gives one request that has ended, if any has.
#[doc(alias = "MPI_Testany")]
#[track_caller]
pub fn test_any<R: AnyRequest>(requests: &mut [R]) -> Result<Option<(usize, Status)>> {
    profiled!(Completion, "test_any");
    progress(requests);
    ended(requests).next().transpose()
}

/// Makes progress, and gives every request that has ended.
#[doc(alias = "MPI_Testsome")]
#[track_caller]
pub fn test_some<R: AnyRequest>(requests: &mut [R]) -> Result<Vec<(usize, Status)>> {
    profiled!(Completion, "test_some");
    progress(requests);
    report_failure(requests)?;
    ended(requests).collect()
}

/// Gives the error of the first request that has failed, if any has.
fn report_failure<R: AnyRequest>(requests: &mut [R]) -> Result<()> {
    requests.iter_mut().find(|it| it.has_failed()).map_or(Ok(()), |it| it.finish().map(drop))
}

fn has_ended<R: AnyRequest>(request: &R) -> bool {
    request.is_started() && !request.is_pending()
}

fn ended<R: AnyRequest>(requests: &mut [R]) -> impl Iterator<Item = Result<(usize, Status)>> {
    let ended = requests.iter_mut().enumerate().filter(|(_, request)| has_ended(request));
    ended.map(|(index, request)| Ok((index, request.finish()?)))
}

fn wait_for_one<R: AnyRequest>(requests: &[R]) {
    if let Some(active) = requests.iter().find(|request| request.is_started()) {
        active.engine().wait_for_requests(|| requests.iter().any(has_ended).then_some(()));
    }
}

fn progress<R: AnyRequest>(requests: &[R]) {
    if let Some(pending) = requests.iter().find(|request| request.is_pending()) {
        pending.engine().progress();
    }
}
