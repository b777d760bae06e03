//! The engine of a real process: its launcher, the node's transports and the system's clock.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use twill_bootstrap::{Bootstrap, Job};
use twill_transport::{
    Error as TransportError, Kind, Transport,
    settings::{self, Settings},
};

use super::{Clock, Engine, Parts, Threads, diagnosis::Hosts, strangers::LateTransport};
use crate::{Result, process::Address};

struct SystemClock(Instant);

impl Clock for SystemClock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }
}

impl Engine {
    /// Joins the job that this process was launched in, or makes a world of one.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn from_environment(threads: Threads) -> Result<Arc<Self>> {
        let settings = Settings::from_env()?;
        let mut bootstrap = twill_bootstrap::join()?;
        let hosts = Hosts::begin(&mut *bootstrap);
        let transports = open_transports(bootstrap.job(), &settings)?;
        let late = late_verbs(bootstrap.job(), &settings, &transports);
        // SAFETY: the caller's promise.
        let engine = unsafe { Self::in_real_time(bootstrap, transports, settings, threads)? };
        engine.with(&engine.poller, |_, poller| poller.late_transport = late);
        engine.open_door(hosts);
        if engine.settings().get(&settings::SHOW_TRANSPORTS) == Some(true) {
            engine.block_on(engine.show_transports())?;
        }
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
        // SAFETY: the caller's promise.
        let engine =
            unsafe { Self::new(Parts { bootstrap, transports, clock, settings }, threads)? };
        engine.sleep.prepare()?;
        Ok(engine)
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

/// Opens the transports that are allowed. One that fails is an error only if the job needs it.
fn open_transports(job: &Job, settings: &Settings) -> Result<Vec<Box<dyn Transport>>> {
    let chosen = settings.get(&settings::TRANSPORTS);
    let allows = |kind| chosen.as_ref().is_none_or(|chosen| chosen.contains(&kind));
    let spans_nodes = job.nodes.spans_nodes(job.size);
    let mut opened = Vec::new();
    if allows(Kind::Shm) {
        match twill_transport_shm::open(job.identity, settings) {
            Ok(shm) => opened.push(shm),
            Err(error) if !allows(Kind::Tcp) && !allows(Kind::Verbs) => return Err(error.into()),
            Err(error) => warn_once_a_node(job, &error, "ranks on this node will use the network"),
        }
    }
    if allows(Kind::Verbs) && (spans_nodes || opened.is_empty()) {
        match twill_transport_verbs::open(job.identity, settings) {
            Ok(verbs) => opened.push(verbs),
            Err(error) if !allows(Kind::Tcp) => return Err(error.into()),
            Err(TransportError::Absent { .. }) => {}
            Err(error) => warn_once_a_node(job, &error, "falling back to TCP"),
        }
    }
    if allows(Kind::Tcp) {
        let has = |kind| opened.iter().any(|transport| transport.kind() == kind);
        let needed = !has(Kind::Verbs) && (spans_nodes || !has(Kind::Shm));
        match twill_transport_tcp::open(job.identity, settings) {
            Ok(tcp) => opened.push(tcp),
            Err(error) if needed => return Err(error.into()),
            Err(_) => {}
        }
    }
    Ok(opened)
}

/// Verbs for a job on one node, which needs it only if it meets another world.
fn late_verbs(
    job: &Job,
    settings: &Settings,
    opened: &[Box<dyn Transport>],
) -> Option<LateTransport> {
    let allowed = settings.get(&settings::TRANSPORTS).is_none_or(|it| it.contains(&Kind::Verbs));
    let has_shm = opened.iter().any(|transport| transport.kind() == Kind::Shm);
    if !allowed || !has_shm || job.nodes.spans_nodes(job.size) {
        return None;
    }
    let (job, settings) = (job.clone(), settings.clone());
    Some(Box::new(move || match twill_transport_verbs::open(job.identity, &settings) {
        Ok(verbs) => Some(verbs),
        Err(TransportError::Absent { .. }) => None,
        Err(error) => {
            warn_once_a_node(&job, &error, "other jobs cannot be reached by it");
            None
        }
    }))
}

fn warn_once_a_node(job: &Job, error: &TransportError, consequence: &str) {
    if job.nodes.first_ranks(job.size).contains(&job.identity.name.rank()) {
        eprintln!("twill: warning: {}: {error}; {consequence}", twill_transport::host_name());
    }
}
