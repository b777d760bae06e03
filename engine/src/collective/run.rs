//! Running a collective on a team: its tags, its turn, and the polling of its algorithm.

use std::{
    pin::pin,
    sync::OnceLock,
    task::{Context, Poll, Waker},
};

use super::{
    Collective, Layout, Team, Types,
    arguments::PeerLengths,
    call::{Call, CallId, State},
    disagreement::detecting_disagreement,
    inter::InterTeams,
    layout::{Placement, Subgroup},
    leak_if_unfinished,
    subteam::Subteam,
    tag::Order,
};
use crate::{
    Error, Result,
    worker::{report_wait_reason, with_wait_reason, yield_now},
};

/// A loop of blocking collectives makes a round of progress at least this often.
const PROGRESS_EVERY: u32 = 256;
/// Copying this many bytes takes longer than waking a thread.
const LONG: usize = 128 << 10;

/// The tags of a place in a communicator's order of collectives, taken ahead of time. Any number of
/// collectives may run with them, one after another, whatever else the communicator does meanwhile.
#[derive(Clone, Copy)]
pub struct ReservedTags {
    pub(super) id: CallId,
    /// For an intercommunicator, the id within the local group.
    local: CallId,
}

impl Team {
    /// Checks this rank's arguments. Under `TWILL_CHECK`, returns the types to compare with others'.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        collective: &impl Collective,
        types: impl FnOnce() -> Types,
    ) -> Result<Option<Types>> {
        collective.check(self.shape())?;
        Ok(self.engine.is_checked().then(types))
    }

    /// Whether `collective` reduces with a function of the program's.
    pub(crate) fn has_callback(&self, collective: &impl Collective) -> bool {
        collective.arguments(self.shape()).reduction.is_some_and(|it| it.predefined().is_none())
    }

    /// Whether it is long, and the progress thread may run it.
    pub(crate) fn suits_progress_thread(&self, collective: &impl Collective) -> bool {
        let is_long = |it| matches!(it, PeerLengths::Each(LONG..) | PeerLengths::Only(_, LONG..));
        let arguments = collective.arguments(self.shape());
        (is_long(arguments.sent) || is_long(arguments.expected)) && !self.has_callback(collective)
    }

    /// [`Self::run_in_order`] for a blocking caller, with no future around the algorithm's own.
    #[inline(always)]
    pub(crate) fn run_blocking<C: Collective>(
        &self,
        collective: &C,
        types: impl FnOnce() -> Types,
    ) -> Result<()> {
        collective.check(self.shape())?;
        let Some(layout) = self.plain_layout() else { return self.block_on(collective, types) };
        let error = OnceLock::new();
        // SAFETY: a wait runs its future to the end, or aborts the process.
        let call = unsafe { self.begin(Order::Blocking, collective, layout, &error) };
        let team = Subteam::new(&call, &layout.top);
        if !(call.has_turn() && call.may_run() && collective.run_single_step(team)) {
            drive_algorithm(team, collective);
        }
        // Steps in shared memory may never wait, and other processes may need this one's progress.
        // It is the last call of so many, since many teams have only a first.
        if call.id.number % PROGRESS_EVERY == PROGRESS_EVERY - 1 {
            self.engine.progress_once();
        }
        call.end()
    }

    /// On an intercommunicator, or under `TWILL_CHECK`.
    #[inline(never)]
    fn block_on(&self, collective: &impl Collective, types: impl FnOnce() -> Types) -> Result<()> {
        let types = self.engine.is_checked().then(types);
        self.engine.block_on(self.run_in_order(Order::Blocking, collective, types.as_ref()))
    }

    /// Runs the next call of `order`. `types` is from [`Self::check`].
    pub(crate) async fn run_in_order<C: Collective>(
        &self,
        order: Order,
        collective: &C,
        types: Option<&Types>,
    ) -> Result<()> {
        if self.is_inter() || types.is_some() {
            // The check holds a program to the single order that MPI requires.
            let reserved =
                self.reserve_tags(if types.is_some() { Order::Blocking } else { order }, order);
            return Box::pin(self.run_reported(reserved, collective, types)).await;
        }
        let (layout, error) = (self.layout(), OnceLock::new());
        // SAFETY: the only future that is given the call is leaked if it does not end.
        let call = unsafe { self.begin(order, collective, layout, &error) };
        // Behind a peer the first step may be all of the work, and this program is likely to compute again.
        if order == Order::Nonblocking
            && self.engine.has_progress_thread_taken_over()
            && self.suits_progress_thread(collective)
        {
            yield_now().await;
        }
        call.await_turn().await;
        if call.may_run() {
            let team = Subteam::new(&call, &layout.top);
            let work = pin!(leak_if_unfinished(collective.run_intra(team)));
            let work = pin!(detecting_disagreement(work, Some(&call)));
            with_wait_reason(work, || call.wait_reason()).await;
        }
        call.end()
    }

    /// # Safety
    /// As for [`Call::new`].
    #[inline(always)]
    unsafe fn begin<'a, C: Collective>(
        &'a self,
        order: Order,
        collective: &'a C,
        layout: &Layout,
        error: &'a OnceLock<Error>,
    ) -> Call<'a> {
        // SAFETY: the caller's promise.
        let mut call = unsafe { Call::new(self, self.state.next(order), error) };
        call.arguments = collective;
        if C::TAKES_TURN && layout.top.placement != Placement::Disjoint {
            call.queue();
        }
        call
    }

    /// Takes the next tags of `sequence`, for calls that are run as those of `order` are.
    pub(crate) fn reserve_tags(&self, sequence: Order, order: Order) -> ReservedTags {
        self.reserve_by(|state| CallId { order, ..state.next(sequence) })
    }

    pub(crate) fn reserve_persistent_tags(&self) -> ReservedTags {
        self.reserve_by(State::next_persistent)
    }

    fn reserve_by(&self, next: impl Fn(&State) -> CallId) -> ReservedTags {
        let id = next(&self.state);
        ReservedTags { id, local: if self.is_inter() { next(&self.local().state) } else { id } }
    }

    /// As [`Self::run_with_tags`], for a user's call, which hang reports name. With `types`, the
    /// members' arguments are compared first.
    pub(crate) async fn run_reported<C: Collective>(
        &self,
        reserved: ReservedTags,
        collective: &C,
        types: Option<&Types>,
    ) -> Result<()> {
        let work = pin!(async {
            if let Some(types) = types {
                // SAFETY: it is on the heap, and is leaked if it does not end.
                let compare = unsafe { self.compare_arguments(reserved, collective, types) };
                leak_if_unfinished(async { Box::pin(compare).await }).await?;
            }
            self.run_with_tags(reserved, collective, types.is_none()).await
        });
        with_wait_reason(work, || self.wait_reason(reserved.id, collective)).await
    }

    /// Messages of another pattern show a disagreement only if the collective is `alone` with its tags.
    pub(crate) async fn run_with_tags<C: Collective>(
        &self,
        reserved: ReservedTags,
        collective: &C,
        alone: bool,
    ) -> Result<()> {
        collective.check(self.shape())?;
        self.check_not_halted()?;
        let (error, top) = (OnceLock::new(), &self.local().layout().top);
        // SAFETY: the only future that is given the calls is leaked if it does not end.
        let [call, local] = [(self, reserved.id), (self.local(), reserved.local)]
            .map(|(team, id)| unsafe { Call::new(team, id, &error) });
        let work = pin!(leak_if_unfinished(async {
            let local = Subteam::new(&local, top);
            if !self.is_inter() {
                return collective.run_intra(local).await;
            }
            let remote = Subgroup::flat(0, self.targets.size() as usize, top.tuning);
            let teams = InterTeams { local, remote: Subteam::new(&call, &remote) };
            // Boxed, since every start of a persistent collective copies this future.
            Box::pin(collective.run_inter(teams)).await;
        }));
        // A persistent call has one content only if it has one algorithm.
        let is_flat = !self.is_inter() && top.split.is_none();
        let can_detect = alone && (is_flat || !reserved.id.tags.is_persistent());
        detecting_disagreement(work, can_detect.then_some(&local)).await;
        call.end()
    }
}

#[inline(never)]
fn drive_algorithm(team: Subteam<'_>, collective: &impl Collective) {
    if !team.call.has_turn() {
        team.call.engine().block_on(team.call.await_turn());
    }
    if team.call.may_run() {
        team.call.drive(collective.run_intra(team));
    }
}

impl Call<'_> {
    /// As [`Engine::block_on`](crate::raw::Engine::block_on), but a step in shared memory counts as
    /// progress, so that a long collective does not put the thread to sleep.
    #[inline(always)]
    fn drive(&self, future: impl Future<Output = ()>) {
        let (engine, mut future, mut polls) = (self.engine(), pin!(future), 0);
        let mut poll = || match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(()) => Some(true),
            Poll::Pending => {
                report_wait_reason(|| self.wait_reason());
                self.poll_for_disagreement(&mut polls);
                engine.take_step().then_some(false)
            }
        };
        while !engine.wait_for(&mut poll) {}
    }

    /// As [`Self::drive`], keeping the future out of the caller's frame.
    #[cold]
    #[inline(never)]
    pub(super) fn drive_cold<F: Future<Output = ()>>(&self, future: impl FnOnce() -> F) {
        self.drive(future());
    }
}
