//! A file's I/O thread, which makes the system calls that are to overlap with other work.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::SeqCst, mpsc},
    thread::JoinHandle,
};

use twill_transport::threads;

use super::{Files, bytes::Moved};
use crate::{
    Error, ErrorClass, Result,
    pt2pt::Engine,
    worker::{Outcome, Request, Status, lock},
};

type Job = Box<dyn FnOnce() + Send>;

/// It starts with the first job, and runs jobs in order.
#[derive(Default)]
pub(super) struct IoThread(Mutex<Option<(mpsc::Sender<Job>, JoinHandle<()>)>>);

impl IoThread {
    /// Runs `work` on the thread.
    pub async fn run(
        &self,
        engine: &Arc<Engine>,
        work: impl FnOnce() -> Moved + Send + 'static,
    ) -> Moved {
        let mut request = match self.submit(engine, work) {
            Ok(request) => request,
            Err(error) => return error.into(),
        };
        let error = (&mut request).await.err();
        Moved { bytes: request.outcome().map_or(0, |it| it.status.bytes), error }
    }

    fn submit(
        &self,
        engine: &Arc<Engine>,
        work: impl FnOnce() -> Moved + Send + 'static,
    ) -> Result<Request> {
        let mut thread = lock(&self.0);
        let (jobs, _) = match &mut *thread {
            Some(thread) => thread,
            vacant => vacant.insert(start(engine.chapter())?),
        };
        let ((request, completer), engine) = (Request::pending(), Arc::clone(engine));
        engine.chapter::<Files>().jobs.fetch_add(1, SeqCst);
        let job = move || {
            let Moved { bytes, error } = work();
            engine
                .complete(completer, Outcome { status: Status { bytes, ..Status::EMPTY }, error });
            // After the wake, so that a hang report finds this rank either busy or woken.
            engine.chapter::<Files>().jobs.fetch_sub(1, SeqCst);
        };
        // The thread ends only with its sender.
        let _ = jobs.send(Box::new(job));
        Ok(request)
    }

    /// Waits for the thread to finish its jobs and end.
    pub fn stop(&self) {
        if let Some((jobs, thread)) = lock(&self.0).take() {
            drop(jobs);
            // It aborts the process rather than panic.
            let _ = thread.join();
        }
    }
}

fn start(files: &Files) -> Result<(mpsc::Sender<Job>, JoinHandle<()>)> {
    let ((sender, jobs), processors) = (mpsc::channel::<Job>(), files.processors.get().copied());
    let thread = threads::spawn("twill-io", move || {
        // On the rank's own processor, copying to the page cache would overlap with nothing.
        let _ = processors.map(|it| rustix::thread::sched_setaffinity(None, &it));
        threads::stop_preempting();
        let _on_panic = scopeguard::guard_on_unwind((), |()| std::process::abort());
        threads::unsanitized(|| jobs.into_iter().for_each(|job| job()));
    });
    let refused =
        |cause| Error::new(ErrorClass::NoMem, format_args!("cannot start a thread: {cause}"));
    Ok((sender, thread.map_err(refused)?))
}
