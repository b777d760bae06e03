//! The engine of a real process: its launcher, the node's transports and the system's clock.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::{process::Pid, thread::sched_getaffinity};
use twill_bootstrap::{Bootstrap, Job};
use twill_transport::{
    Transport, descriptors,
    settings::{self, Settings},
};
use twill_transports::Locality;

use crate::{
    Result,
    diagnosis::{Diagnosis, Hosts},
    error::fail,
    group::Address,
    pt2pt::Engine,
    worker::{Clock, Parts, Threads},
};

struct SystemClock(Instant);

impl Clock for SystemClock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    fn tick(&self) -> u32 {
        rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse).tv_nsec as u32
    }
}

impl Engine {
    /// Joins the job that this process was launched in, or makes a world of one.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn from_environment(threads: Threads) -> Result<Arc<Self>> {
        let settings = Settings::from_env()?;
        // This is quick only until a transport or a launcher has started a thread.
        twill_matching::barrier::is_available();
        descriptors::prepare();
        let mut bootstrap = twill_bootstrap::join(twill_launcher::start_embedded)?;
        twill_transport::log::init(&settings, bootstrap.job().identity.name.rank());
        let hosts = Hosts::begin(&mut *bootstrap);
        let transports = twill_transports::open(bootstrap.job(), &settings)?;
        let locality = Locality::announce(bootstrap.job(), &transports);
        // SAFETY: the caller's promise.
        let engine = unsafe { Self::in_real_time(bootstrap, transports, settings, threads)? };
        engine.defer_network(locality);
        engine.chapter::<Diagnosis>().listen(&engine, hosts);
        let launcher = twill_bootstrap::launcher_pid();
        let processors = sched_getaffinity(Pid::from_raw(launcher as i32)).ok();
        // A rank's own may be just the one that it is bound to.
        engine.chapter::<crate::io::Files>().use_processors(processors);
        if let Some(processors) = processors.filter(|_| launcher != std::process::id()) {
            engine.share_processors(processors.count() as usize);
        }
        if engine.settings().value(&settings::PROGRESS_THREAD)
            && let Err(error) = engine.start_progress_thread(processors)
        {
            let advice = "raise ulimit -u and -v, or set TWILL_PROGRESS_THREAD=off";
            fail!(NoMem, "cannot start the progress thread: {error}; {advice}");
        }
        if engine.settings().get(&settings::SHOW_TRANSPORTS) == Some(true) {
            engine.block_on(engine.show_transports())?;
        }
        engine.chapter::<Diagnosis>().start_profile(&engine)?;
        Ok(engine)
    }

    /// An engine on the system's clock, which can sleep.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub(crate) unsafe fn in_real_time(
        bootstrap: Box<dyn Bootstrap>,
        transports: Vec<Box<dyn Transport>>,
        settings: Settings,
        threads: Threads,
    ) -> Result<Arc<Self>> {
        let clock = Box::new(SystemClock(Instant::now()));
        let warn = Box::new(twill_transport::log::warn_once_a_node);
        // SAFETY: the caller's promise.
        let engine =
            unsafe { Self::new(Parts { bootstrap, transports, clock, settings, warn }, threads)? };
        engine.prepare_to_sleep()?;
        Ok(engine)
    }

    /// Defers the network transports that this world does not need until it connects to another.
    fn defer_network(&self, mut locality: Locality) {
        let mut poller = self.acquire(&self.poller);
        for (kind, open) in locality.deferred(self.job(), self.settings()) {
            poller.transports.retain(|open| open.transport.kind() != kind);
            poller.late_transports.push(open);
        }
        // Other ranks may still be looking for it.
        *poller.routes.chapters.get() = locality;
    }

    /// The first rank of each node prints how it reaches its own node and each later one.
    async fn show_transports(&self) -> Result<()> {
        let Job { identity, size, nodes, .. } = self.job();
        let me = identity.name.rank();
        if !nodes.first_ranks(*size).contains(&me) {
            return Ok(());
        }
        let here = nodes.node_of(me);
        let mut seen: HashSet<_> = (0..me).map(|rank| nodes.node_of(rank)).collect();
        let host = twill_transport::host_name();
        for rank in (me + 1..*size).filter(|&rank| seen.insert(nodes.node_of(rank))) {
            let (there, kind) = (nodes.node_of(rank), self.transport_to(Address::own(rank)).await?);
            eprintln!(
                "twill: node {here} ({host}, rank {me}) to node {there} (rank {rank}): {kind}"
            );
        }
        Ok(())
    }
}
