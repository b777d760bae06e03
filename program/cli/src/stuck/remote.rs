//! The ranks on other nodes, where no `twill run` can query them. This program is run there by
//! `srun` or a remote shell, so it needs the same rights as a login.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use twill_diagnosis::Snapshot;
use twill_launcher::{
    Slots,
    remote::{Query, SlurmJob, Stderr, frame::Greeting},
};

use crate::hosts::Hosts;

const QUERY: Query = Query {
    timeout: Duration::from_secs(60),
    greeting: Greeting::SameVersion,
    stderr: Stderr::Inherited,
};

/// Adds the ranks that `snapshot` lacks, as far as they can be reached.
pub fn complete(mut snapshot: Snapshot, slurm: Option<&str>, hosts: &Hosts) -> Result<Snapshot> {
    let job = snapshot.job.to_string();
    if let Some(step) = slurm.filter(|_| !snapshot.is_complete() && hosts.rsh.is_none()) {
        query_slurm(step, &job).into_iter().for_each(|more| snapshot.merge(more));
    }
    snapshot.hosts.extend(hosts.names()?);
    let mut queried = BTreeSet::new();
    while !snapshot.is_complete() {
        let found = snapshot.ranks.iter().filter(|rank| rank.pid.is_some());
        queried.extend(found.filter_map(|rank| rank.host.clone()));
        // The names come from the job, and must not be taken for options.
        let is_new = |host: &&String| !queried.contains(*host) && Slots::parse(host).is_ok();
        let next: Vec<String> = snapshot.hosts.iter().filter(is_new).cloned().collect();
        if next.is_empty() {
            break;
        }
        query_hosts(&next, Some(&job), hosts)?.into_iter().for_each(|more| snapshot.merge(more));
        queried.extend(next);
    }
    Ok(snapshot)
}

/// The jobs called `wanted` on the hosts that the user gave, or else in the Slurm job of that name.
pub fn search(wanted: Option<&str>, hosts: &Hosts) -> Result<Vec<Snapshot>> {
    let is_number = |word: &str| word.parse::<u32>().is_ok();
    let found = match (hosts.names()?, wanted) {
        (names, _) if !names.is_empty() => query_hosts(&names, wanted, hosts)?,
        (_, Some(step)) if step.splitn(2, '.').all(is_number) => query_slurm(step, step),
        _ => Vec::new(),
    };
    let mut snapshots = BTreeMap::new();
    for snapshot in found {
        snapshots
            .entry(snapshot.job)
            .or_insert_with(|| Snapshot::new(snapshot.job))
            .merge(snapshot);
    }
    snapshots.into_values().map(|snapshot| complete(snapshot, None, hosts)).collect()
}

fn query_hosts(names: &[String], job: Option<&str>, hosts: &Hosts) -> Result<Vec<Snapshot>> {
    let shell = hosts.shell()?;
    let hint = "; --rsh chooses the remote shell";
    query(names, job, |name, arguments| shell.command(name, arguments), hint)
}

/// Queries `job` on each node of the Slurm job that has `step`.
fn query_slurm(step: &str, job: &str) -> Vec<Snapshot> {
    let id = step.split('.').next().unwrap_or(step);
    let snapshots = SlurmJob::of_job(id).and_then(|allocation| {
        query(&allocation.hosts()?, Some(job), |name, words| allocation.command(name, words), "")
    });
    let snapshots = snapshots.with_context(|| format!("cannot query Slurm job {id}"));
    snapshots.inspect_err(crate::print_error).unwrap_or_default()
}

/// The snapshots from the hosts that reply. For each other one, it prints the error and `hint`.
fn query(
    names: &[String],
    job: Option<&str>,
    command: impl Fn(&str, &[&str]) -> Result<Command>,
    hint: &str,
) -> Result<Vec<Snapshot>> {
    let arguments: Vec<_> = ["stuck", "--reply", "--"].into_iter().chain(job).collect();
    let commands = names.iter().map(|name| command(name, &arguments)).collect::<Result<_>>()?;
    let mut snapshots = Vec::new();
    for (name, reply) in names.iter().zip(QUERY.run::<Vec<Snapshot>>(commands)?) {
        match reply {
            Ok(reply) => snapshots.extend(reply),
            Err(error) => crate::print_error(&anyhow!("cannot query {name}: {error:#}{hint}")),
        }
    }
    Ok(snapshots)
}
