//! The nodes of a Slurm job, and the command that runs this program on one as a step of its own.

use std::{env, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result, anyhow, ensure};

use super::own_executable;
use crate::scheduler::hostlist;

/// The prefixes of the variables that `srun` would take from a surrounding job or step as options.
pub(super) const STEP_VARIABLES: &[&str] = &[
    "SLURM_NTASKS_PER_",
    "SLURM_CPU_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_LABELIO",
    "SLURM_UNBUFFEREDIO",
    "SLURM_STDINMODE",
    "SLURM_STDOUTMODE",
    "SLURM_STDERRMODE",
    "PMI_",
    "PMIX_",
];
/// The same where the step is for a given job, which need not be the surrounding one.
const JOB_VARIABLES: &[&str] = &["SLURM_", "SRUN_", "SQUEUE_"];

/// The nodes of a running Slurm job.
pub struct SlurmJob {
    /// In Slurm's short form, such as `n[1-4]`.
    nodes: String,
    /// The job's id, unless it comes from the environment.
    job: Option<String>,
}

fn number(name: &str) -> u32 {
    env::var(name).ok().and_then(|value| value.parse().ok()).unwrap_or(0)
}

fn is_one_of_several_tasks() -> bool {
    number("SLURM_STEP_NUM_TASKS") > 1
}

/// Whether this process is a task of a Slurm step, other than task 0.
pub fn is_secondary_task() -> bool {
    is_one_of_several_tasks() && number("SLURM_PROCID") > 0
}

impl SlurmJob {
    /// The nodes of the step that runs this process as one of several, or else those of its job.
    pub fn current() -> Option<Self> {
        let name =
            if is_one_of_several_tasks() { "SLURM_STEP_NODELIST" } else { "SLURM_JOB_NODELIST" };
        let nodes = env::var(name).ok().filter(|list| !list.is_empty())?;
        Some(Self { nodes, job: None })
    }

    /// The nodes of the job with the id `job`.
    pub fn of_job(job: &str) -> Result<Self> {
        let mut squeue = slurm_command("squeue", JOB_VARIABLES);
        let lists =
            words(squeue.args(["--noheader", "--states=running", "--format=%N", "--jobs", job]));
        let nodes = lists?.into_iter().next().context("it is not running")?;
        Ok(Self { nodes, job: Some(job.into()) })
    }

    /// The name of each node.
    pub fn hosts(&self) -> Result<Vec<String>> {
        hostlist::expand(&self.nodes).map_err(|reason| anyhow!(reason))
    }

    /// The command that runs this program on `host`, beside the job's tasks.
    pub fn command(&self, host: &str, arguments: &[&str]) -> Result<Command> {
        let removed = if self.job.is_some() { JOB_VARIABLES } else { STEP_VARIABLES };
        let mut command = slurm_command("srun", removed);
        command.args(self.job.iter().flat_map(|job| ["--jobid", job]));
        command.args(["--nodes=1", "--ntasks=1", "--overlap", "--mpi=none", "--cpu-bind=none"]);
        command.args(["--export=ALL", "--quiet"]).arg(format!("--nodelist={host}"));
        command.arg(own_executable()?).args(arguments);
        // srun would handle Ctrl-C itself.
        command.process_group(0);
        Ok(command)
    }
}

/// Runs `program` without the variables that start with one of `removed`, but for `SLURM_CONF*`.
pub(super) fn slurm_command(program: &str, removed: &[&str]) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let starts_with = |prefix: &&str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
        if removed.iter().any(starts_with) && !starts_with(&"SLURM_CONF") {
            command.env_remove(name);
        }
    }
    command
}

/// The words that `command` prints.
fn words(command: &mut Command) -> Result<Vec<String>> {
    let name = command.get_program().display().to_string();
    let remedy = "put Slurm's programs on PATH, or give --hosts and --rsh";
    let output = command.output().with_context(|| format!("cannot run {name} ({remedy})"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{name} ended with {}: {}", output.status, stderr.trim());
    Ok(String::from_utf8_lossy(&output.stdout).split_whitespace().map(String::from).collect())
}
