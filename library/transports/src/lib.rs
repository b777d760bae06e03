//! Chooses and opens the transports of a process, so that the engine names none of them.
//!
//! A process calls [`open`] and [`Locality::announce`], publishes its endpoint address, which waits
//! for the rest of its world, and then asks [`Locality::deferred`] which networks can wait.

mod presence;

use presence::Presence;
use twill_bootstrap::Job;
use twill_transport::{
    Error, Kind, Transport,
    settings::{self, Settings},
};
use twill_transport_verbs::Options;

/// Opens a transport that the job did not need for itself, if the node has it.
pub type LateTransport = Box<dyn FnOnce() -> Option<Box<dyn Transport>> + Send>;

/// Opens the transports that are allowed. One that fails is an error only if the job needs it.
pub fn open(job: &Job, settings: &Settings) -> Result<Vec<Box<dyn Transport>>, Error> {
    let allows = |kind| allows(settings, kind);
    let spans_nodes = job.nodes.spans_nodes(job.size);
    let mut opened = Vec::new();
    if allows(Kind::Shm) {
        twill_transport_shm::admit_descendants_of(twill_bootstrap::launcher_pid(), settings);
        match twill_transport_shm::open(job.identity, settings) {
            Ok(shm) => opened.push(shm),
            Err(error) if !allows(Kind::Tcp) && !allows(Kind::Verbs) => return Err(error),
            Err(error) => warn_once_a_node(job, &error, "ranks on this node will use the network"),
        }
    }
    if allows(Kind::Verbs) && (spans_nodes || opened.is_empty()) {
        match open_verbs(job, settings) {
            Ok(verbs) => opened.push(verbs),
            Err(error) if !allows(Kind::Tcp) => return Err(error),
            Err(Error::Absent { .. }) => {}
            Err(error) => warn_once_a_node(job, &error, "falling back to TCP"),
        }
    }
    if allows(Kind::Tcp) && job.size > 1 {
        let has = |kind| opened.iter().any(|transport| transport.kind() == kind);
        let needed = !has(Kind::Verbs) && (spans_nodes || !has(Kind::Shm));
        match twill_transport_tcp::open(job.identity, settings) {
            Ok(tcp) => opened.push(tcp),
            Err(error) if needed => return Err(error),
            Err(_) => {}
        }
    }
    Ok(opened)
}

/// Finds out whether shared memory reaches the whole world. Keep it until the process finalizes,
/// since other ranks may still be looking for this one.
#[derive(Default)]
pub struct Locality {
    /// Whether this process has shared memory, and its world is on one node.
    is_on_one_node: bool,
    presence: Option<Presence>,
}

impl Locality {
    /// Shows the other ranks of the node whether shared memory is among those `opened` here.
    pub fn announce(job: &Job, opened: &[Box<dyn Transport>]) -> Self {
        let has_shm = opened.iter().any(|transport| transport.kind() == Kind::Shm);
        let is_on_one_node = has_shm && !job.nodes.spans_nodes(job.size);
        let presence =
            (is_on_one_node && job.size > 1).then(|| Presence::announce(job.identity.name).ok());
        Self { is_on_one_node, presence: presence.flatten() }
    }

    /// The networks that this world does not need until it connects to another. The caller closes
    /// those that are open.
    pub fn deferred(&mut self, job: &Job, settings: &Settings) -> Vec<(Kind, LateTransport)> {
        // Until now TCP had to listen, in case a rank that shared memory does not reach sent first.
        let is_local = job.size == 1
            || self.presence.as_mut().is_some_and(|presence| presence.finds_all(job.size));
        let mut deferred = Vec::new();
        if allows(settings, Kind::Verbs) && self.is_on_one_node {
            deferred.push((Kind::Verbs, late(open_verbs, job, settings)));
        }
        if allows(settings, Kind::Tcp) && is_local {
            deferred.push((
                Kind::Tcp,
                late(
                    |job, settings| twill_transport_tcp::open(job.identity, settings),
                    job,
                    settings,
                ),
            ));
        }
        deferred
    }
}

fn allows(settings: &Settings, kind: Kind) -> bool {
    settings.get(&settings::TRANSPORTS).is_none_or(|chosen| chosen.contains(&kind))
}

fn open_verbs(job: &Job, settings: &Settings) -> Result<Box<dyn Transport>, Error> {
    let rank = job.identity.name.rank();
    let local = || (0..job.size).filter(|it| job.nodes.node_of(*it) == job.nodes.node_of(rank));
    let (local_rank, local_ranks) =
        (local().filter(|it| *it < rank).count() as u32, local().count() as u32);
    twill_transport_verbs::open(
        job.identity,
        &Options { local_rank, local_ranks, ..Options::new(settings) },
    )
}

type Open = fn(&Job, &Settings) -> Result<Box<dyn Transport>, Error>;

fn late(open: Open, job: &Job, settings: &Settings) -> LateTransport {
    let (job, settings) = (job.clone(), settings.clone());
    Box::new(move || match open(&job, &settings) {
        Ok(transport) => Some(transport),
        Err(Error::Absent { .. }) => None,
        Err(error) => {
            warn_once_a_node(&job, &error, "other jobs cannot be reached by it");
            None
        }
    })
}

fn warn_once_a_node(job: &Job, error: &Error, consequence: &str) {
    if job.nodes.first_ranks(job.size).contains(&job.identity.name.rank()) {
        eprintln!("twill: warning: {}: {error}; {consequence}", twill_transport::host_name());
    }
}
