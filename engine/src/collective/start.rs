//! The ways to run a collective on a communicator.

use std::{
    pin::pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll, Waker},
};

use bytemuck::Pod;

use super::{
    Allgather, Barrier, Choice, Collective, Kind, Layout, Types,
    call::Call,
    inter::Sides,
    layout::{Spread, Tier},
    operations::Shape,
    select::Case,
    team::Team,
};
use crate::{
    Buffer, Result,
    comm::{Comm, Persistent},
    op::Op,
    request::Request,
    runtime::{mention, mentioning},
};

/// A loop of blocking collectives makes a round of progress at least this often.
const PROGRESS_EVERY: u32 = 256;

/// A place in a communicator's order of collectives, taken ahead of time. Any number of
/// collectives may run on it, one after another, whatever else the communicator does meanwhile.
#[derive(Clone, Copy)]
pub struct Lane {
    tag: i32,
    /// For an intercommunicator, the tag within the local group.
    local_tag: i32,
}

impl Comm {
    /// Runs a collective and waits for its end.
    #[inline(always)]
    pub fn run<C: Collective>(&self, collective: &C) -> Result<()> {
        self.run_typed(collective, Types::default)
    }

    /// As [`Self::run`]. `types` is called only under `TWILL_CHECK`.
    #[inline(always)]
    pub fn run_typed<C: Collective>(
        &self,
        collective: &C,
        types: impl FnOnce() -> Types,
    ) -> Result<()> {
        collective.check(self.shape())?;
        let Some(layout) = self.layout().filter(|_| !self.engine().diagnosis.observes) else {
            return self.run_aside(collective, types);
        };
        let error = OnceLock::new();
        let call = self.call(collective, layout, &error);
        let team = Team { call: &call, tier: &layout.top };
        if !(call.is_due() && call.may_run() && collective.in_one_step(team)) {
            self.run_in_steps(team, collective);
        }
        // Steps on a board may never wait, and other processes may depend on this one's progress.
        if call.is_one_in(PROGRESS_EVERY) {
            self.engine().progress_once();
        }
        call.end()
    }

    #[inline(never)]
    fn run_in_steps<C: Collective>(&self, team: Team<'_>, collective: &C) {
        self.engine().block_on(team.call.await_turn());
        if team.call.may_run() {
            self.drive(team.call, collective.within(team));
        }
    }

    /// Between groups, under the check, or where algorithms are counted.
    #[inline(never)]
    fn run_aside<C: Collective>(
        &self,
        collective: &C,
        types: impl FnOnce() -> Types,
    ) -> Result<()> {
        let types = self.engine().is_checked().then(types);
        match self.layout().filter(|_| types.is_none()) {
            Some(_) => self.engine().block_on(self.in_order(collective, None)),
            None => self.engine().block_on(self.in_view(self.lane(), collective, types.as_ref())),
        }
    }

    /// As [`Self::on_lane`], for a call that reports name. With `types` it is checked first.
    async fn in_view<C: Collective>(
        &self,
        lane: Lane,
        collective: &C,
        types: Option<&Types>,
    ) -> Result<()> {
        let work = pin!(async {
            if let Some(types) = types {
                Box::pin(self.compare_terms(lane, collective, types)).await?;
            }
            self.on_lane(lane, collective).await
        });
        mentioning(work, || self.mention_of(lane.tag, collective)).await
    }

    /// As [`Engine::block_on`](crate::raw::Engine::block_on), but a step on a board counts as
    /// progress, so that a long collective does not put the thread to sleep.
    #[inline(always)]
    fn drive(&self, call: &Call<'_>, future: impl Future<Output = ()>) {
        let (engine, mut future) = (self.engine(), pin!(future));
        let mut poll = || match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(()) => Some(true),
            Poll::Pending => {
                mention(|| call.mention());
                engine.take_step().then_some(false)
            }
        };
        while !engine.wait_for(&mut poll) {}
    }

    /// As [`Self::drive`], keeping the future out of the caller's frame.
    #[cold]
    #[inline(never)]
    pub(super) fn drive_seldom<F: Future<Output = ()>>(
        &self,
        call: &Call<'_>,
        future: impl FnOnce() -> F,
    ) {
        self.drive(call, future());
    }

    /// Starts a collective.
    pub fn start<C: Collective>(&self, collective: C) -> Result<Request> {
        self.start_typed(collective, Types::default)
    }

    /// As [`Self::start`]. `types` is called only under `TWILL_CHECK`.
    pub fn start_typed<C: Collective>(
        &self,
        collective: C,
        types: impl FnOnce() -> Types,
    ) -> Result<Request> {
        collective.check(self.shape())?;
        let (comm, types) = (self.clone(), self.engine().is_checked().then(types));
        Ok(self.engine().spawn(async move { comm.in_order(&collective, types.as_ref()).await }))
    }

    /// A persistent collective. Members may start theirs in any order, so it uses no board.
    pub fn collective_init<C: Collective>(&self, collective: C) -> Result<Persistent> {
        self.collective_init_typed(collective, Types::default)
    }

    /// As [`Self::collective_init`]. `types` is called only under `TWILL_CHECK`.
    pub fn collective_init_typed<C: Collective>(
        &self,
        collective: C,
        types: impl FnOnce() -> Types,
    ) -> Result<Persistent> {
        collective.check(self.shape())?;
        let lane = self.lane_of(|comm| comm.collective_state().persistent_tag());
        let work = Arc::new((self.clone(), collective, self.engine().is_checked().then(types)));
        Ok(Persistent::new(move || {
            let (engine, work) = (work.0.engine(), Arc::clone(&work));
            Ok(engine.spawn(async move { work.0.in_view(lane, &work.1, work.2.as_ref()).await }))
        }))
    }

    /// A collective as a future. It takes its place in the communicator's order when first polled.
    pub async fn collective<C: Collective>(&self, collective: &C) -> Result<()> {
        collective.check(self.shape())?;
        self.in_order(collective, self.engine().is_checked().then(Types::default).as_ref()).await
    }

    async fn in_order<C: Collective>(&self, collective: &C, types: Option<&Types>) -> Result<()> {
        let Some(layout) = self.layout().filter(|_| types.is_none()) else {
            return Box::pin(self.in_view(self.lane(), collective, types)).await;
        };
        let error = OnceLock::new();
        let call = self.call(collective, layout, &error);
        call.await_turn().await;
        if call.may_run() {
            let work = pin!(collective.within(Team { call: &call, tier: &layout.top }));
            mentioning(work, || call.mention()).await;
        }
        call.end()
    }

    /// Takes the next place in the order of collectives, for an operation of several steps.
    pub fn lane(&self) -> Lane {
        self.lane_of(Self::next_collective_tag)
    }

    fn lane_of(&self, tag: impl Fn(&Self) -> i32) -> Lane {
        Lane { tag: tag(self), local_tag: self.local().map_or(0, tag) }
    }

    /// Runs a collective on a lane of this communicator.
    pub async fn on_lane<C: Collective>(&self, lane: Lane, collective: &C) -> Result<()> {
        collective.check(self.shape())?;
        self.check_whole()?;
        let error = OnceLock::new();
        let call = Call::new(self, lane.tag, &error);
        let tier = &self.group().layout(self.engine()).top;
        match self.local() {
            None => collective.within(Team { call: &call, tier }).await,
            Some(local) => {
                let local = Team { call: &Call::new(local, lane.local_tag, &error), tier };
                let remote =
                    Team { call: &call, tier: &Tier::flat(0, self.targets().size() as usize) };
                collective.between(Sides { local, remote }).await;
            }
        }
        call.end()
    }

    /// How the members lie on nodes. An intercommunicator has no layout.
    #[inline(always)]
    pub fn layout(&self) -> Option<&Layout> {
        self.local().is_none().then(|| self.group().layout(self.engine()))
    }

    /// The algorithm that a collective of `kind` settles on, and why, on an intracommunicator.
    ///
    /// `bytes` is the length of one block for a gather, scatter or alltoall, and otherwise of all
    /// the data. A communicator uses messages until it has its shared buffers.
    pub fn choice(&self, kind: Kind, bytes: usize, op: Option<&Op>) -> Option<Choice> {
        let (tier, error) = (&self.layout()?.top, OnceLock::new());
        let call = Call::new(self, 0, &error);
        let may_share = call.pool().is_open() && !call.seat(tier.id).was_refused();
        let commutes = op.is_none_or(Op::commutes);
        Some(call.tuning().choose(kind, Case { tier, bytes, commutes, may_share }))
    }

    /// Waits until every member has entered.
    pub async fn barrier(&self) -> Result<()> {
        self.collective(&Barrier).await
    }

    /// Every member's `value`, by rank. Nobody has it before all have entered, which creation
    /// relies on.
    pub(crate) async fn allgather_values<T: Pod + Send>(&self, value: T) -> Result<Vec<T>> {
        let mut values = vec![value; self.size() as usize];
        let len = size_of_val(&values[..]);
        // SAFETY: the collective ends before `values` is touched again.
        let receive = unsafe { Buffer::contiguous(values.as_mut_ptr().cast(), len) };
        self.collective(&Allgather { send: None, receive }).await?;
        Ok(values)
    }

    #[inline(always)]
    fn call<'a, C: Collective>(
        &'a self,
        collective: &'a C,
        layout: &Layout,
        error: &'a OnceLock<crate::Error>,
    ) -> Call<'a> {
        let mut call = Call::new(self, self.next_collective_tag(), error);
        call.about = collective;
        if C::TAKES_TURN && layout.top.spread != Spread::Disjoint {
            call.queue();
        }
        call
    }

    #[inline(always)]
    pub(super) fn shape(&self) -> Shape {
        Shape {
            rank: self.rank() as usize,
            size: self.size() as usize,
            peers: self.targets().size() as usize,
            is_inter: self.local().is_some(),
        }
    }
}
