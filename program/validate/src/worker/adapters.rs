//! This node's RDMA ports, as a job would take them.

use std::time::Duration;

use rustix::thread::{CpuSet, sched_setaffinity};
use twill_hw_tests::TestPort;
use twill_report::{Node, Sources};
use twill_transport::{Error, Identity, Transport, settings::Settings};
use twill_transport_verbs::{
    Options,
    device::Library,
    select::{self, Candidate, Chosen, Survey},
};

use crate::message::Inventory;

pub struct Adapters {
    library: Library,
    options: Options,
    survey: Survey,
}

pub fn inventory(settings: &Settings) -> Inventory {
    let adapters = Adapters::open(settings);
    let fault = |port: &Candidate| (port.to_string(), port.verdict.clone().err());
    let chosen = adapters.as_ref().map_err(Error::clone).and_then(|it| it.survey.choose());
    let names = chosen
        .map(|ports| ports.iter().map(|Chosen { candidate: port, .. }| port.to_string()).collect());
    // The report is to show what started the agent, not the agent's own PMI.
    let mut sources = Sources::system();
    sources.variables.remove("PMI_FD");
    Inventory {
        node: Node::inspect_with(&sources),
        has_device: !matches!(adapters, Err(Error::Absent { .. })),
        ports: adapters.iter().flat_map(|it| &it.survey.ports).map(fault).collect(),
        slow_standbys: adapters.iter().flat_map(Adapters::slow_standbys).collect(),
        chosen: names.map_err(|error| error.to_string()),
    }
}

impl Adapters {
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        Self::of(select::library()?, Options::new(settings))
    }

    pub fn of(library: Library, options: Options) -> Result<Self, Error> {
        // A worker never forks, so a failure does not matter.
        _ = library.protect_from_fork();
        Ok(Self { survey: Survey::take(&library, &options)?, library, options })
    }

    pub fn slow_standbys(&self) -> Vec<String> {
        let ports = self.survey.choose().unwrap_or_default();
        let is_slow = |it: &&Chosen<'_>| {
            it.is_standby && it.candidate.megabits() < ports[0].candidate.megabits()
        };
        ports.iter().filter(is_slow).map(|it| it.candidate.to_string()).collect()
    }

    /// The allowed CPUs that are near all its ports but the standbys.
    pub fn near_cpus(&self) -> Vec<usize> {
        let mut ports = self.survey.choose().unwrap_or_default();
        ports.retain(|it| !it.is_standby);
        let is_near =
            |cpu: &usize| ports.iter().all(|it| it.candidate.device.is_near(&[*cpu]) == Some(true));
        self.options.cpus.iter().copied().filter(is_near).collect()
    }

    /// Keeps this process in the NUMA node of its ports, if they share one, so that its figures
    /// do not depend on where it happened to start.
    pub fn bind_to_numa_node(&self) {
        let mut near = CpuSet::new();
        self.near_cpus().into_iter().for_each(|cpu| near.set(cpu));
        // Two ranks on one node need a CPU each.
        if near.count() >= 2 {
            _ = sched_setaffinity(None, &near);
        }
    }

    /// The ports that a job opens, the preferred one first.
    pub fn chosen(&self, timeout: Duration) -> Result<Vec<TestPort>, Error> {
        let chosen = self.survey.choose()?;
        Ok(chosen.iter().map(|it| TestPort::new(it, &self.options, timeout)).collect())
    }

    pub fn named(&self, name: &str, timeout: Duration) -> Result<TestPort, String> {
        let port = self.survey.ports.iter().find(|port| port.to_string() == name);
        let port = port.ok_or_else(|| format!("{name} is no longer there"))?;
        let chosen = Chosen { candidate: port, setup: port.verdict.clone()?, is_standby: false };
        Ok(TestPort::new(&chosen, &self.options, timeout))
    }

    pub fn transport(&self, identity: Identity) -> Result<Box<dyn Transport>, Error> {
        twill_transport_verbs::open_with(&self.library, identity, &self.options)
    }
}
