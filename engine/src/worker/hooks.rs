//! How the worker calls the layers above it.

use std::time::Duration;

use rustix::event::PollFd;
use twill_bootstrap::Notice;
use twill_transport::Sink;

use super::{EndpointId, LongWait, Poller, Sleeping, WaitReason, WakeSources, Worker};

/// The protocols that a worker drives. These calls are on the message path, so they are static.
pub(crate) trait Protocols: Sized + Send + Sync + 'static {
    /// Where the arrivals of one VCI go. It belongs to that one's poller.
    type Routes: Send;
    /// The sending side towards one peer.
    type Endpoint: Send;
    /// The credit that one peer has with this process.
    type Account: Default + Send + 'static;

    fn new_routes(vci: u8) -> Self::Routes;

    fn new_endpoint(id: EndpointId) -> Self::Endpoint;

    /// What the transports deliver to.
    fn sink<'a>(worker: &'a Worker<Self>, routes: &'a mut Self::Routes) -> impl Sink + 'a;

    /// Advances an endpoint that was [scheduled](Worker::schedule_endpoint). Returns whether anything
    /// moved, and whether it stays scheduled.
    fn advance(worker: &Worker<Self>, endpoint: &mut Self::Endpoint) -> (bool, bool);

    /// Begins slow-path progress. The poller has only just been taken, so its inbox is empty.
    fn progress_slow(worker: &Worker<Self>, poller: &mut Poller<Self>);

    /// Whether a transfer is running without this process, so that a profile sees no waiting.
    fn is_moving_data(worker: &Worker<Self>) -> bool;

    /// Handles a notice from the launcher, after all arrivals that came before it.
    fn launcher_notice(worker: &Worker<Self>, routes: &mut Self::Routes, notice: Notice);

    fn hooks(&self) -> impl Iterator<Item = &dyn Hooks<Self>>;
}

/// A chapter's part in slow-path progress and in waiting. None of it is on the message path.
#[expect(unused_variables)]
pub(crate) trait Hooks<P: Protocols> {
    /// Polls event sources of its own, and returns whether anything happened. The poller is owned.
    fn progress_slow(&self, now: Duration) -> bool {
        false
    }

    /// Follows slow-path progress, when this thread owns no cell and is the program's.
    fn after_progress_slow(&self, worker: &Worker<P>, now: Duration) {}

    /// As [`Transport::arm`](twill_transport::Transport::arm), for its own event sources.
    fn arm(&self, sources: &mut WakeSources) {}

    fn disarm(&self) {}

    /// Sleeps on `watched` in the worker's place, unless it returns false.
    fn sleep(
        &self,
        worker: &Worker<P>,
        sleeping: Sleeping<'_>,
        watched: &[PollFd<'_>],
        limit: Option<Duration>,
    ) -> bool {
        false
    }

    /// Whether each long wait is to call [`Self::check_long_wait`] at intervals.
    fn checks_long_waits(&self, worker: &Worker<P>) -> bool {
        false
    }

    /// Gets all the `reasons` for a long wait, so that it can fail one that will never end.
    fn check_long_wait(&self, worker: &Worker<P>, reasons: &[WaitReason]) {}

    /// A wait has become long, or a long one has ended. The list is locked meanwhile.
    fn long_waits_changed(&self, worker: &Worker<P>, waits: &[LongWait]) {}
}
