//! One Slurm step that starts a listening agent on each of many nodes.
//!
//! A step for each node would cost the controller thousands, and would end with the node that runs
//! its `srun`. Each agent announces its endpoint on `srun`'s standard output, which only the job's
//! user can read.

use std::{
    collections::HashMap,
    env,
    ffi::OsString,
    io::{self, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::{ChildStdout, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use twill_bootstrap::pmi::wire::{Line, Lines, encode};
use wait_timeout::ChildExt;

use super::{
    LISTENING_AGENT_FLAG,
    children::{CLOSE_TIME, LOGIN_TIME},
    connection::Shell,
    slurm::{STEP_VARIABLES, slurm_command},
};
use crate::{
    HostId, Poller, Ready,
    pipe::read_some,
    scheduler::hostlist,
    tree::{Contact, Endpoint},
};

const CLOSE_TIME_PER_NODE: Duration = Duration::from_millis(3);
/// The prefixes of more variables that `srun` would take as options. These would confine an agent to
/// the resources of one task.
const TASK_VARIABLES: &[&str] = &[
    "SLURM_CPUS_PER_",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_HOSTFILE",
];
/// What the step sets to its own shape. Ranks get the job's.
const SHAPE_VARIABLES: &[&str] = &[
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_NNODES",
    "SLURM_JOB_NUM_NODES",
    "SLURM_TASKS_PER_NODE",
];

/// Whether the ranks need `name` from the launcher. `srun` passes on the rest, and gives some, such
/// as those that name a node's GPUs, the right values for each node.
pub fn is_withheld(name: &OsString) -> bool {
    let mut prefixes = [STEP_VARIABLES, TASK_VARIABLES, SHAPE_VARIABLES].into_iter().flatten();
    prefixes.any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

pub struct Step {
    srun: Shell,
    output: Option<ChildStdout>,
    lines: Lines,
    /// The nodes whose agents have not announced themselves.
    awaited: HashMap<String, HostId>,
    nodes: u32,
    deadline: Instant,
}

impl Step {
    /// `srun` is the program and any arguments, and `program` is Twill on the `nodes`.
    pub fn start(
        srun: &[String],
        program: &Path,
        nodes: &[(String, HostId)],
        is_fault_tolerant: bool,
    ) -> Result<Self> {
        let name = srun.first().map_or("srun", String::as_str);
        let mut command = slurm_command(name, &[STEP_VARIABLES, TASK_VARIABLES].concat());
        let list = hostlist::compress(nodes.iter().map(|(node, _)| node.as_str()));
        command.args(["--nodes", "--ntasks"].map(|option| format!("{option}={}", nodes.len())));
        command.arg(format!("--nodelist={list}")).args(["--ntasks-per-node=1", "--overlap"]);
        command.args(["--whole", "--mpi=none", "--cpu-bind=none", "--export=ALL", "--quiet"]);
        // The launcher decides what the end of one agent means for the others.
        command.args(["--kill-on-bad-exit=0", "--wait=0"]);
        command.args(is_fault_tolerant.then_some("--no-kill")).args(srun.iter().skip(1));
        command.arg(program).arg(LISTENING_AGENT_FLAG).env("SLURM_EXTERNAL_LAUNCHER", "1");
        // srun would handle Ctrl-C itself.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let cannot = || format!("cannot run {name:?} (--launcher ssh does without it)");
        let mut srun = Shell::spawn(command).with_context(cannot)?;
        let output = srun.0.stdout.take();
        output.iter().try_for_each(|pipe| rustix::io::ioctl_fionbio(pipe, true))?;
        let (awaited, deadline) = (nodes.iter().cloned().collect(), Instant::now() + LOGIN_TIME);
        Ok(Self {
            srun,
            output,
            lines: Lines::default(),
            awaited,
            nodes: nodes.len() as u32,
            deadline,
        })
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        self.output.iter().for_each(|pipe| poller.readable(pipe));
        poller.wake_at((!self.awaited.is_empty()).then_some(self.deadline));
    }

    /// The contact of each agent that has started, and the reason for each that will not.
    pub fn advance(
        &mut self,
        ready: &Ready,
        now: Instant,
    ) -> Vec<(HostId, Result<Contact, String>)> {
        let mut contacts = Vec::new();
        if let Some(pipe) = self.output.as_ref().filter(|pipe| ready.contains(pipe)) {
            let lines = read_some(pipe).and_then(|bytes| self.lines.feed(&bytes).ok());
            self.output.take_if(|_| lines.is_none());
            // Other lines come from a site's prolog.
            for (node, endpoint) in lines.iter().flatten().filter_map(announcement) {
                let host = self.awaited.remove(node);
                contacts.extend(host.map(|host| (host, Ok(Contact::Socket(endpoint)))));
                self.deadline = now + LOGIN_TIME;
            }
        }
        if !self.awaited.is_empty() && (self.output.is_none() || self.deadline <= now) {
            let reason = match self.srun.0.wait_timeout(Duration::from_millis(200)) {
                Ok(Some(status)) => format!("srun ended ({status}) before Twill started there"),
                _ => format!("srun has not started Twill there in {LOGIN_TIME:?}"),
            };
            let mut hosts: Vec<_> = self.awaited.drain().map(|(_, host)| host).collect();
            hosts.sort_unstable();
            contacts.extend(hosts.into_iter().map(|host| (host, Err(reason.clone()))));
        }
        contacts
    }

    /// Ends the agents that have no parent, and gives Slurm time to record the step as completed.
    pub fn close(mut self) {
        self.srun.0.stdin = None;
        Shell::wait_for_all(vec![self.srun], CLOSE_TIME + self.nodes * CLOSE_TIME_PER_NODE);
    }
}

/// In an agent: tells the [`Step`] where it listens.
pub fn announce(endpoint: &Endpoint) -> Result<()> {
    let node = env::var("SLURMD_NODENAME").context("srun has not set SLURMD_NODENAME")?;
    let endpoint = encode(&postcard::to_stdvec(endpoint)?);
    Ok(io::stdout()
        .write_all(format!("\ncmd=twill_agent node={node} at={endpoint}\n").as_bytes())?)
}

fn announcement(line: &Line) -> Option<(&str, Endpoint)> {
    let node = line.get("node").filter(|_| line.command() == "twill_agent")?;
    Some((node, postcard::from_bytes(&line.bytes("at")?).ok()?))
}
