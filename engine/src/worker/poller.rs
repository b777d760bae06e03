//! The receiving side of a worker: its transports and its launcher. One thread uses it at a time.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use futures_channel::oneshot;
use slab::Slab;
use smallvec::{SmallVec, smallvec};
use twill_bootstrap::{Answer, Bootstrap, Notice, Question};
use twill_transport::{Capabilities, Kind, Loopback, Registry, Sink, Transport, WakeSource};
use twill_transports::LateTransport;

use super::{EndpointAddress, Protocols, Worker};
use crate::{Error, ErrorClass, Result};

pub(crate) type WakeSources = SmallVec<[WakeSource; 6]>;

/// The receiving side of one VCI.
pub(crate) struct VciPoller<P: Protocols> {
    pub(crate) routes: P::Routes,
    /// In order of preference. It is empty once the engine is closed.
    pub(crate) transports: Vec<OpenTransport>,
}

/// That of the first VCI, with the launcher.
pub(crate) struct Poller<P: Protocols> {
    pub(crate) first: VciPoller<P>,
    /// Opened when this process first connects to another world.
    pub(crate) late_transports: Vec<LateTransport>,
    pub(crate) bootstrap: Box<dyn Bootstrap>,
    /// This process's endpoint address, less the transports' parts.
    address: EndpointAddress,
    /// The launcher's open questions, by ticket.
    questions: Slab<oneshot::Sender<Result<Answer>>>,
    /// The launcher's notices, until the next slow-path progress.
    notices: Vec<Notice>,
    /// Why the launcher cannot be asked any more.
    launcher_gone: Option<Error>,
}

impl<P: Protocols> Deref for Poller<P> {
    type Target = VciPoller<P>;

    #[inline(always)]
    fn deref(&self) -> &VciPoller<P> {
        &self.first
    }
}

impl<P: Protocols> DerefMut for Poller<P> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut VciPoller<P> {
        &mut self.first
    }
}

pub(crate) struct OpenTransport {
    pub(crate) transport: Box<dyn Transport>,
    pub(crate) capabilities: Capabilities,
    pub(crate) registry: Option<Arc<dyn Registry>>,
    /// Whether it has ever had work. Until then only slow-path progress polls it.
    pub(crate) is_active: bool,
}

impl OpenTransport {
    fn new(transport: Box<dyn Transport>) -> Self {
        let (capabilities, registry) = (transport.capabilities(), transport.registry());
        Self { transport, capabilities, registry, is_active: false }
    }
}

/// The transports that have ever had work.
pub(crate) struct ActiveTransports<'a>(&'a mut [OpenTransport]);

impl ActiveTransports<'_> {
    /// Polls each, and returns whether anything happened.
    #[inline(always)]
    pub(crate) fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let active = self.0.iter_mut().filter(|open| open.is_active);
        active.fold(false, |happened, open| happened | open.transport.poll(sink))
    }
}

impl<P: Protocols> VciPoller<P> {
    pub(super) fn new(vci: u8, transports: impl IntoIterator<Item = Box<dyn Transport>>) -> Self {
        let transports = transports.into_iter().map(OpenTransport::new).collect();
        Self { routes: P::new_routes(vci), transports }
    }

    /// The part of an endpoint address that each transport has.
    pub(crate) fn addresses(&self) -> Vec<(Kind, Vec<u8>)> {
        self.transports.iter().map(|it| (it.transport.kind(), it.transport.address())).collect()
    }

    /// Delivers arrivals, and returns whether anything happened.
    #[inline(always)]
    pub(super) fn poll(&mut self, worker: &Worker<P>) -> bool {
        ActiveTransports(&mut self.transports).poll(&mut P::sink(worker, &mut self.routes))
    }

    /// Does what costs too much for every poll, and returns whether anything happened.
    pub(super) fn progress_slow(&mut self, worker: &Worker<P>) -> bool {
        let (mut sink, mut happened) = (P::sink(worker, &mut self.routes), false);
        for OpenTransport { transport, is_active, .. } in &mut self.transports {
            let worked =
                transport.progress_slow(&mut sink) | (!*is_active && transport.poll(&mut sink));
            *is_active |= worked;
            happened |= worked;
        }
        happened
    }

    /// Prepares the transports to sleep, and adds what to wait for.
    pub(super) fn arm(&mut self, sources: &mut WakeSources) {
        sources.extend(self.transports.iter_mut().map(|open| open.transport.arm()));
    }

    pub(super) fn disarm(&mut self) {
        self.transports.iter_mut().for_each(|open| open.transport.disarm());
    }
}

impl<P: Protocols> Poller<P> {
    pub(super) fn new(
        bootstrap: Box<dyn Bootstrap>,
        transports: Vec<Box<dyn Transport>>,
        credit_per_peer: usize,
    ) -> Self {
        let identity = bootstrap.job().identity;
        let loopback: Box<dyn Transport> = Box::new(Loopback::new(identity.name));
        let (kernel, domain, addresses) = Default::default();
        Self {
            first: VciPoller::new(0, [loopback].into_iter().chain(transports)),
            late_transports: Vec::new(),
            bootstrap,
            address: EndpointAddress { identity, credit_per_peer, kernel, domain, addresses },
            questions: Slab::new(),
            notices: Vec::new(),
            launcher_gone: None,
        }
    }

    pub(super) fn endpoint_address(&self) -> EndpointAddress {
        EndpointAddress { addresses: self.addresses(), ..self.address }
    }

    pub(super) fn publish(&mut self, kernel: u64, domain: u32) -> Result<()> {
        (self.address.kernel, self.address.domain) = (kernel, domain);
        let address = self.endpoint_address().encode();
        Ok(self.bootstrap.publish(&address)?)
    }

    /// Delivers arrivals, and returns whether anything happened.
    #[inline(always)]
    pub(super) fn poll(&mut self, worker: &Worker<P>) -> bool {
        self.first.poll(worker) | (!self.questions.is_empty() && self.poll_launcher())
    }

    /// Does what costs too much for every poll, and returns whether anything happened.
    #[cold]
    pub(super) fn progress_slow(&mut self, worker: &Worker<P>, now: Duration) -> bool {
        P::progress_slow(worker, self);
        let mut happened = worker.is_fault_tolerant() && self.poll_launcher();
        happened |= self.first.progress_slow(worker);
        worker.protocols.hooks().for_each(|it| happened |= it.progress_slow(now));
        // A closed engine has no links, and would report its peers as unreachable.
        if self.notices.is_empty() || self.transports.is_empty() {
            return happened;
        }
        self.drain_arrivals(worker);
        // Control messages have only been queued for the routes, so the notices queue behind them.
        for notice in self.notices.drain(..) {
            worker.with_routes(move |worker, routes| P::launcher_notice(worker, routes, notice));
        }
        true
    }

    /// What a dead peer sent whole, and has arrived by now, can still be received.
    fn drain_arrivals(&mut self, worker: &Worker<P>) {
        const MOST_POLLS: usize = 4096;
        (0..MOST_POLLS).all(|_| self.first.poll(worker));
    }

    #[cold]
    pub(super) fn poll_launcher(&mut self) -> bool {
        let mut received = false;
        while self.launcher_gone.is_none() {
            match self.bootstrap.poll() {
                Ok(None) => break,
                Ok(Some((ticket, answer))) => {
                    self.questions.try_remove(ticket as usize).map(|it| it.send(Ok(answer)));
                }
                Err(error) => {
                    let error = self.launcher_gone.insert(error.into());
                    self.questions.drain().for_each(|it| drop(it.send(Err(error.clone()))));
                }
            }
            received = true;
        }
        let known = self.notices.len();
        self.notices.extend(std::iter::from_fn(|| self.bootstrap.next_notice()));
        received || self.notices.len() > known
    }

    pub(super) fn shrink(&mut self) {
        self.questions.shrink_to_fit();
    }

    pub(crate) fn open_questions(&self) -> usize {
        self.questions.len()
    }

    /// Why the job cannot go on, if the launcher has died.
    pub(super) fn orphaned(&self) -> Option<&Error> {
        self.launcher_gone.as_ref().filter(|_| !self.transports.is_empty())
    }

    /// Prepares everything to sleep, and lists what to wait for.
    pub(super) fn arm(&mut self, worker: &Worker<P>) -> WakeSources {
        let launcher = self.bootstrap.descriptor().filter(|_| self.launcher_gone.is_none());
        let mut sources = smallvec![WakeSource { descriptor: launcher, limit: None }];
        self.first.arm(&mut sources);
        worker.protocols.hooks().for_each(|it| it.arm(&mut sources));
        sources
    }

    pub(super) fn disarm(&mut self, worker: &Worker<P>) {
        self.first.disarm();
        worker.protocols.hooks().for_each(|it| it.disarm());
    }
}

impl<P: Protocols> Worker<P> {
    /// Runs `body` on the routes and the transports, unless progress has more to do than to poll them.
    #[inline(always)]
    pub(crate) fn poll_directly<T>(
        &self,
        body: impl FnOnce(&mut P::Routes, ActiveTransports<'_>) -> Option<T>,
    ) -> Option<T> {
        if self.has_scheduled_work() | self.vcis.are_in_use() {
            return None;
        }
        let poller = &mut *self.poller.enter()?;
        if !poller.questions.is_empty() || !self.vcis.first.count_round_unless_slow() {
            return None;
        }
        body(&mut poller.first.routes, ActiveTransports(&mut poller.first.transports))
    }

    /// Delivers all that has arrived. It comes before deaths that a peer has reported are handled.
    pub(crate) async fn drain_arrivals(&self) {
        self.query(&self.poller, |worker, poller| {
            poller.first.progress_slow(worker);
            poller.drain_arrivals(worker);
        })
        .await;
        self.wake();
    }

    /// This process's endpoint address for another world, which may be on any node.
    pub(crate) async fn external_endpoint_address(&self) -> EndpointAddress {
        self.query(&self.poller, |worker, poller| {
            for transport in poller.late_transports.drain(..).filter_map(|open| open()) {
                tracing::debug!(transport = %transport.kind(), "opened for another world");
                poller.first.transports.push(OpenTransport::new(transport));
                poller.first.transports.sort_by_key(|open| open.transport.kind());
                // A thread that sleeps does not watch it yet.
                worker.wake();
            }
            poller.endpoint_address()
        })
        .await
    }

    pub(crate) fn with_bootstrap(
        &self,
        operation: impl FnOnce(&mut dyn Bootstrap) + Send + 'static,
    ) {
        self.with(&self.poller, |_, poller| operation(&mut *poller.bootstrap));
    }

    /// Asks the launcher. The question leaves now, not when the answer is first awaited.
    pub fn ask(&self, question: Question) -> impl Future<Output = Result<Answer>> + Send + use<P> {
        let (sender, answer) = oneshot::channel();
        self.with(&self.poller, |_, poller| match &poller.launcher_gone {
            Some(error) => drop(sender.send(Err(error.clone()))),
            None => poller.bootstrap.ask(poller.questions.insert(sender) as u64, question),
        });
        self.wake();
        let dropped = |_| Err(Error::new(ErrorClass::Other, "the engine has been finalized"));
        async move { answer.await.unwrap_or_else(dropped) }
    }
}
