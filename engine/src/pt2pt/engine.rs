//! The [`Engine`]: a worker that drives the point-to-point protocols.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use twill_bootstrap::Notice;
use twill_matching::{ContextId, IdAllocations};
use twill_transport::{
    ProcessName, Sink,
    settings::{CHECK, UNEXPECTED_BUDGET},
};

use super::{
    Chapter, Counters, Routes,
    arrival::Router,
    chapter::Chapters,
    control::ControlQueue,
    credit::{Account, Budget},
    duplex::Duplex,
    endpoint::Endpoint,
    world_use::WorldUse,
    worlds,
};
use crate::{
    Error, ErrorClass, Result,
    error::fail,
    worker::{EndpointId, Hooks, Origin, Parts, Poller, Protocols, Request, Threads, Worker},
};

/// The counter of the world's context id, which needs no agreement. Allocation starts after it.
const WORLD_ROOT: u64 = 0;

/// One process's whole state: transports, peers, contexts and operations in flight.
pub type Engine = Worker<Pt2pt>;

/// The protocols of an [`Engine`].
pub struct Pt2pt {
    pub(super) budget: Budget,
    /// Each copy of a send's data that is charged to this process holds a clone.
    pub(super) send_copies: Arc<()>,
    pub(super) duplex: Duplex,
    pub(super) control: ControlQueue,
    pub(crate) world_use: WorldUse,
    pub(super) chapters: Chapters,
    pub(super) id_allocations: IdAllocations,
    /// The [id](twill_matching::thread::id) of the thread that made the engine.
    pub(super) first_thread: usize,
    next_root: AtomicU64,
    world_taken: AtomicBool,
    pub(super) dropped: AtomicU64,
    pub(super) has_warned_of_fallback: AtomicBool,
    /// Whether `TWILL_CHECK` is on.
    is_checked: bool,
    /// Present once a profile or a tool wants them.
    pub(crate) counters: OnceLock<Arc<Counters>>,
}

impl Protocols for Pt2pt {
    type Routes = Routes;
    type Endpoint = Endpoint;
    type Account = Account;

    fn new_routes(vci: u8) -> Routes {
        Routes::new(vci)
    }

    fn new_endpoint(id: EndpointId) -> Endpoint {
        Endpoint::new(id)
    }

    #[inline(always)]
    fn sink<'a>(engine: &'a Engine, routes: &'a mut Routes) -> impl Sink + 'a {
        Router { engine, routes }
    }

    #[inline(always)]
    fn advance(engine: &Engine, endpoint: &mut Endpoint) -> (bool, bool) {
        endpoint.advance(engine)
    }

    fn progress_slow(engine: &Engine, poller: &mut Poller<Self>) {
        worlds::forget_unused(engine, poller);
    }

    fn launcher_notice(engine: &Engine, routes: &mut Routes, notice: Notice) {
        routes.launcher_notice(engine, notice);
    }

    fn is_moving_data(engine: &Engine) -> bool {
        engine.has_transfers()
    }

    fn hooks(&self) -> impl Iterator<Item = &dyn Hooks<Self>> {
        self.chapters.iter().map(|chapter| chapter as _)
    }
}

impl Engine {
    /// # Safety
    /// As for [`Self::new`].
    pub(crate) unsafe fn with_chapters(
        parts: Parts,
        threads: Threads,
        chapters: Vec<Box<dyn Chapter>>,
    ) -> Result<Arc<Self>> {
        let (job, settings) = (parts.bootstrap.job(), &parts.settings);
        let budget = Budget::new(settings.get(&UNEXPECTED_BUDGET), job.size);
        let (credit_per_peer, name) = (budget.floor, job.identity.name);
        let is_checked = settings.get(&CHECK) == Some(true);
        let protocols = |routes: &mut Routes| {
            routes.contexts.reserve(world_context(name));
            Pt2pt {
                budget,
                send_copies: Arc::default(),
                duplex: Duplex::default(),
                control: ControlQueue::default(),
                world_use: WorldUse::default(),
                chapters: Chapters::new(chapters),
                id_allocations: routes.contexts.allocations(),
                first_thread: twill_matching::thread::id(),
                next_root: AtomicU64::new(WORLD_ROOT + 1),
                world_taken: AtomicBool::new(false),
                dropped: AtomicU64::new(0),
                has_warned_of_fallback: AtomicBool::new(false),
                is_checked,
                counters: OnceLock::new(),
            }
        };
        // SAFETY: the caller's promise.
        unsafe { Self::build(parts, threads, credit_per_peer, protocols) }
    }

    /// Whether `TWILL_CHECK` is on.
    #[inline(always)]
    pub fn is_checked(&self) -> bool {
        self.protocols.is_checked
    }

    /// The bytes that are now set aside for unexpected messages.
    pub(crate) fn budget(&self) -> usize {
        self.protocols.budget.size()
    }

    /// How many messages were dropped because their communicator had been freed.
    pub fn dropped_messages(&self) -> u64 {
        self.protocols.dropped.load(Relaxed)
    }

    /// Tries to cancel a send or receive. The request completes either way, and its status shows which.
    pub fn cancel(&self, request: &Request) {
        if request.is_complete() {
            return;
        }
        request.slot().mark_unwanted();
        let address = request.slot().address();
        match request.slot().origin {
            Origin::Receive { context, .. } => self.with_routes(move |engine, routes| {
                if let Some(context) = routes.contexts.get(context) {
                    engine.with(context, move |engine, context| context.cancel(engine, address));
                }
            }),
            Origin::Send { endpoint } => self.cancel_send(endpoint, request.slot()),
            Origin::Other => self.wake_cancelled(address),
        }
        self.wake();
    }

    /// Fails every operation in flight and closes the transports, without waiting for any peer.
    pub fn close(&self) {
        self.stop_progress_thread();
        let error = Error::new(ErrorClass::Other, "the engine has been finalized");
        // Tasks may hold the engine alive, so they go too, but only after all that can reach their
        // buffers. Another thread may be the one to close an endpoint, the poller or a context.
        let last = Arc::new(scopeguard::guard(self.shared(), |engine| engine.clear_tasks()));
        for peer in self.processes.peers() {
            let (error, last) = (error.clone(), Arc::clone(&last));
            self.with(&peer.endpoint, move |_, endpoint| {
                endpoint.fail(&error);
                drop(last);
            });
        }
        self.with(&self.poller, move |engine, poller| {
            poller.transports.clear();
            for vci in engine.vcis.all().skip(1) {
                let last = Arc::clone(&last);
                engine.with_vci(vci, move |_, poller| {
                    poller.transports.clear();
                    drop(last);
                });
            }
            poller.late_transports.clear();
            engine.chapters().for_each(Chapter::close);
            for context in poller.routes.contexts.active() {
                let last = Arc::clone(&last);
                engine.with(context, move |_, context| {
                    drop(context.queues.drain_posted(|_, _| true));
                    drop(last);
                });
            }
        });
    }

    /// The id of the world communicator, which there is only one of.
    pub(crate) fn take_world_context(&self) -> Result<ContextId> {
        if self.protocols.world_taken.swap(true, Relaxed) {
            fail!(Other, "the world communicator can be made only once; duplicate it instead");
        }
        Ok(world_context(self.job().identity.name))
    }

    /// An id that no process has used.
    pub(crate) fn allocate_context_id(&self) -> ContextId {
        let counter = self.protocols.next_root.fetch_add(1, Relaxed);
        ContextId::root(self.job().identity.name.bits(), counter)
            .expect("2^53 creations take centuries")
    }
}

pub(super) fn world_context(member: ProcessName) -> ContextId {
    let first = ProcessName::new(member.world(), 0);
    ContextId::root(first.bits(), WORLD_ROOT).expect("a small counter fits")
}
