//! The hosts and slots that a batch scheduler has given the job that this process runs in.

pub mod hostlist;
mod slurm;

use std::{collections::HashMap, fs, net::IpAddr};

use anyhow::{Context, Result, anyhow, ensure};

use crate::Slots;

/// Reads an environment variable. An empty one counts as unset.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A batch scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheduler {
    /// Slurm.
    Slurm,
    /// PBS Professional, OpenPBS or Torque.
    Pbs,
    /// IBM Spectrum LSF.
    Lsf,
    /// Grid Engine, in any of its forks.
    GridEngine,
}

impl Scheduler {
    /// Slurm comes first, since it can set the variables of PBS too.
    pub const ALL: [Self; 4] = [Self::Slurm, Self::Pbs, Self::Lsf, Self::GridEngine];
}

/// What a scheduler has given a job.
#[derive(Clone, Debug)]
pub struct Allocation {
    /// The scheduler.
    pub scheduler: Scheduler,
    /// Each host once, with its number of tasks.
    pub hosts: Vec<Slots>,
    /// The CPUs that the job asked for, for each task.
    pub cpus_per_task: Option<u32>,
    /// The name of the host on which this process runs as part of the job.
    here: Option<String>,
    /// By a host's name, and by its name without the domain: its name, and its first entry's index.
    names: HashMap<String, (String, usize)>,
}

impl Allocation {
    /// That of `scheduler`, if this process is in one of its jobs.
    pub fn of(scheduler: Scheduler, variable: Variables) -> Result<Option<Self>> {
        let from_file = |name, entry: fn(&str) -> Result<Slots, String>| {
            let read = |path: String| {
                let text =
                    fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
                let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
                lines
                    .map(entry)
                    .collect::<Result<Vec<_>, _>>()
                    .map_err(|why| anyhow!("{path}: {why}"))
            };
            variable(name).map(read).transpose().context(name)
        };
        let entries = match scheduler {
            Scheduler::Slurm => slurm::entries(variable)?,
            Scheduler::Pbs => from_file("PBS_NODEFILE", Slots::parse)?,
            Scheduler::Lsf => match variable("LSB_MCPU_HOSTS") {
                Some(list) => {
                    Some(lsf_entries(&list).map_err(|why| anyhow!("LSB_MCPU_HOSTS: {why}"))?)
                }
                // LSF leaves the variable out when it would be too long.
                None => from_file("LSB_DJOB_HOSTFILE", Slots::parse)?,
            },
            Scheduler::GridEngine => from_file("PE_HOSTFILE", host_and_count)?,
        };
        let Some(entries) = entries else { return Ok(None) };
        ensure!(!entries.is_empty(), "the job's allocation has no host");
        let mut names = HashMap::new();
        for spell in [str::to_lowercase, short_name] {
            for (index, Slots { host, .. }) in entries.iter().enumerate() {
                names.entry(spell(host)).or_insert_with(|| (host.clone(), index));
            }
        }
        // A shell from `salloc` is outside the job, even on one of its nodes.
        let (here, cpus_per_task) = match scheduler {
            Scheduler::Slurm => (variable("SLURMD_NODENAME"), slurm::cpus_per_task(variable)),
            _ => (Some(twill_transport::host_name()), None),
        };
        let mut allocation =
            Self { scheduler, hosts: Slots::merged(entries), cpus_per_task, here: None, names };
        allocation.here = here.and_then(|here| allocation.name_of(&here).map(Into::into));
        Ok(Some(allocation))
    }

    /// The scheduler's name for `host`, if that is one of the job's.
    pub fn name_of(&self, host: &str) -> Option<&str> {
        self.find(host).map(|(name, _)| name.as_str())
    }

    /// The index of the first entry for `host` in the scheduler's list.
    pub(crate) fn index_of(&self, host: &str) -> Option<usize> {
        self.find(host).map(|&(_, index)| index)
    }

    /// Whether this process runs in the job on the host that the scheduler calls `name`.
    pub(crate) fn is_here(&self, name: &str) -> bool {
        self.here.as_deref() == Some(name)
    }

    fn find(&self, host: &str) -> Option<&(String, usize)> {
        self.names.get(&host.to_lowercase()).or_else(|| self.names.get(&short_name(host)))
    }
}

fn short_name(host: &str) -> String {
    let is_address = host.parse::<IpAddr>().is_ok();
    host.split(|letter| letter == '.' && !is_address).next().unwrap_or(host).to_lowercase()
}

/// Reads `HOST COUNT`, and ignores what follows.
fn host_and_count(text: &str) -> Result<Slots, String> {
    let mut words = text.split_whitespace();
    let slots = Slots::parse(words.next().unwrap_or_default())?;
    Ok(Slots { count: Slots::parse_count(words.next().unwrap_or_default())?, ..slots })
}

fn lsf_entries(list: &str) -> Result<Vec<Slots>, String> {
    let words: Vec<_> = list.split_whitespace().collect();
    words.chunks(2).map(|pair| host_and_count(&pair.join(" "))).collect()
}
