//! Slurm's variables, as `sbatch(1)` lists them under "Output environment variables".

use anyhow::{Context, Result, anyhow};

use super::{Variables, hostlist};
use crate::Slots;

/// Steps from this number up are Slurm's own, such as the batch script and the shell of `salloc`.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

pub fn entries(variable: Variables) -> Result<Option<Vec<Slots>>> {
    let Some(list) = variable("SLURM_JOB_NODELIST") else { return Ok(None) };
    // A task of `srun` has its own part of one node, unless it is a login.
    let step = variable("SLURM_STEP_ID").and_then(|step| step.parse::<u32>().ok());
    if step.is_some_and(|step| step < FIRST_SPECIAL_STEP) && variable("SLURM_PTY_PORT").is_none() {
        return Ok(None);
    }
    let hosts = hostlist::expand(&list).map_err(|why| anyhow!("SLURM_JOB_NODELIST: {why}"))?;
    let for_each_node = |name| counts(&variable(name)?, hosts.len());
    let from_cpus = || {
        let each = cpus_per_task(variable).unwrap_or(1);
        Some(for_each_node("SLURM_JOB_CPUS_PER_NODE")?.iter().map(|cpus| cpus / each).collect())
    };
    let counts = for_each_node("SLURM_TASKS_PER_NODE").or_else(from_cpus).with_context(|| {
        format!("SLURM_TASKS_PER_NODE has no count for each of the nodes {list}")
    })?;
    let entry =
        |(host, count): (String, u32)| Ok(Slots { count: count.max(1), ..Slots::parse(&host)? });
    let entries: Result<_, String> = hosts.into_iter().zip(counts).map(entry).collect();
    entries.map(Some).map_err(|why| anyhow!("SLURM_JOB_NODELIST: {why}"))
}

pub fn cpus_per_task(variable: Variables) -> Option<u32> {
    Slots::parse_count(&variable("SLURM_CPUS_PER_TASK")?).ok()
}

/// Reads a list such as `4(x2),3`, if it has `length` counts.
fn counts(list: &str, length: usize) -> Option<Vec<u32>> {
    let mut counts = Vec::new();
    for item in list.split(',') {
        let repeated = item.strip_suffix(')').and_then(|item| item.split_once("(x"));
        let (count, times) = repeated.unwrap_or((item, "1"));
        let times = times.parse().ok().filter(|&times| times <= length - counts.len())?;
        counts.extend(std::iter::repeat_n(count.parse::<u32>().ok()?, times));
    }
    (counts.len() == length).then_some(counts)
}
