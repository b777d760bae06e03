//! How `twill run` starts the agent of each host.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::PathBuf,
};

use anyhow::{Context, Result};

use super::{AGENT_FLAG, CALLING_AGENT_FLAG, RemoteShell, own_executable, step};
use crate::{
    Slots,
    scheduler::{Allocation, Scheduler},
    tree::Contact,
};

/// Variables, or their prefixes, that describe this login and not the job.
const LOGIN_VARIABLES: &[&str] = &[
    "HOSTNAME=",
    "HOST=",
    "DISPLAY=",
    "SSH_",
    "XDG_RUNTIME_DIR=",
    "XDG_SESSION_",
    "KRB5CCNAME=",
    "DBUS_SESSION_",
];

/// The same for what PBS sets in each of its tasks.
const PBS_TASK_VARIABLES: &[&str] =
    &["PBS_TASKNUM=", "PBS_NODENUM=", "PBS_VNODENUM=", "PBS_MOMPORT=", "CUDA_VISIBLE_DEVICES="];

/// A way to start agents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Starter {
    /// A remote shell.
    #[default]
    Shell,
    /// A process on this machine, whatever the host's name.
    Fork,
    /// The scheduler's own command.
    Scheduler(Scheduler),
}

/// How a job reaches its hosts.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// The way. That of a scheduler is for the hosts of `allocation`, and others get ssh.
    pub starter: Starter,
    /// The command, if the user chose one, and the logins.
    pub shell: RemoteShell,
    /// The allocation that the job runs in.
    pub allocation: Option<Allocation>,
    /// Twill on other hosts, if it is not where it is here.
    pub program: Option<PathBuf>,
}

pub enum Route {
    /// The launcher runs the host's ranks itself.
    Local,
    /// With whether only the launcher may run the command.
    Command(Contact, bool),
    /// A Slurm step starts the agent, on the node of this name.
    Step(String),
}

impl Access {
    /// Whether the launcher runs the ranks of `host` itself.
    pub fn is_local(&self, host: &str) -> bool {
        match (self.scheduler_of(host), &self.allocation) {
            // Slurm sends a job's signals to its steps and not to its script, and all ranks need them.
            (Some((Scheduler::Slurm, _)), Some(allocation)) if allocation.hosts.len() > 1 => false,
            (Some((_, name)), Some(allocation)) => allocation.is_here(name),
            _ => self.shell.is_local(host),
        }
    }

    /// Whether `host` names this machine, in or outside the allocation.
    pub fn is_this_machine(&self, host: &str) -> bool {
        let is_here = |it: &Allocation| it.name_of(host).is_some_and(|name| it.is_here(name));
        self.shell.is_local(host) || self.allocation.as_ref().is_some_and(is_here)
    }

    pub(crate) fn program(&self) -> Result<PathBuf> {
        self.program.clone().map_or_else(own_executable, Ok)
    }

    pub(crate) fn route(&self, host: &str, is_fault_tolerant: bool) -> Result<Route> {
        if self.is_local(host) {
            return Ok(Route::Local);
        }
        let agent = [self.program()?.into_os_string(), AGENT_FLAG.into()];
        let by = |shell: &RemoteShell, host: &str, words: &[OsString], is_direct| {
            let command = shell.wrap(host, words)?;
            let words = [command.get_program()].into_iter().chain(command.get_args());
            Ok(Route::Command(Contact::Command(words.map(OsStr::to_owned).collect()), is_direct))
        };
        // The user's command replaces the scheduler's program, and keeps its arguments.
        let shell = |program: &str, arguments: &[&str]| {
            let chosen = self.shell.is_chosen().then(|| self.shell.words().to_vec());
            let words = chosen.unwrap_or_else(|| vec![program.into()]).into_iter();
            RemoteShell::new(words.chain(arguments.iter().map(|&it| it.into())).collect())
        };
        match (self.starter, self.scheduler_of(host)) {
            (Starter::Fork, _) => Ok(Route::Command(Contact::Command(agent.into()), false)),
            (_, Some((Scheduler::Slurm, name))) => Ok(Route::Step(name.into())),
            // LSF ends a task with its `blaunch`, so no agent could outlive its parent.
            (_, Some((Scheduler::Lsf, name))) => by(
                &shell(&in_folder("LSF_BINDIR", "blaunch"), &[]),
                name,
                &agent,
                is_fault_tolerant,
            ),
            // Grid Engine counts each `qrsh` against the slots that it gave the job's first host.
            (_, Some((Scheduler::GridEngine, name))) => {
                let arch = env::var("ARC").or_else(|_| env::var("SGE_ARCH")).unwrap_or_default();
                let qrsh = in_folder("SGE_ROOT", &format!("bin/{arch}/qrsh"));
                by(&shell(&qrsh, &["-inherit", "-V"]), name, &agent, true)
            }
            (_, Some((Scheduler::Pbs, name))) => {
                let index =
                    self.allocation.as_ref().and_then(|allocation| allocation.index_of(name));
                let index = index.context("pbsdsh needs a PBS job, and PBS_NODEFILE is not set")?;
                let pbsdsh =
                    shell(&in_folder("PBS_EXEC", "bin/pbsdsh"), &["-n", &index.to_string(), "--"]);
                let [program, _] = agent;
                let words = pbsdsh
                    .words()
                    .iter()
                    .map(Into::into)
                    .chain([program, CALLING_AGENT_FLAG.into()]);
                Ok(Route::Command(Contact::Callback(words.collect()), false))
            }
            (Starter::Scheduler(_), _) if self.shell.is_chosen() => {
                let mut ssh = RemoteShell::default();
                ssh.logins.clone_from(&self.shell.logins);
                by(&ssh, host, &agent, false)
            }
            _ => by(&self.shell, host, &agent, false),
        }
    }

    /// The launcher's variables that agents must be sent.
    pub(crate) fn environment<'a>(
        &self,
        mut hosts: impl Iterator<Item = &'a Slots>,
    ) -> Vec<(OsString, OsString)> {
        let is_scheduled =
            hosts.all(|it| self.is_local(&it.host) || self.scheduler_of(&it.host).is_some());
        let is_among = |name: &OsString, prefixes: &[&str]| {
            let entry = format!("{}=", name.display());
            prefixes.iter().any(|prefix| entry.starts_with(prefix))
        };
        let is_needed = |name: &OsString| match self.starter {
            Starter::Scheduler(Scheduler::Pbs) if is_among(name, PBS_TASK_VARIABLES) => false,
            // The others pass them on themselves, with the right values for each host.
            Starter::Scheduler(it) if it != Scheduler::Pbs && is_scheduled => {
                step::is_withheld(name)
            }
            _ => !is_among(name, LOGIN_VARIABLES),
        };
        env::vars_os().filter(|(name, _)| is_needed(name)).collect()
    }

    /// The scheduler that starts the agent of `host`, and its name for that host.
    fn scheduler_of<'a>(&'a self, host: &'a str) -> Option<(Scheduler, &'a str)> {
        let Starter::Scheduler(scheduler) = self.starter else { return None };
        let name = self.allocation.as_ref().map_or(Some(host), |it| it.name_of(host));
        Some((scheduler, name?))
    }
}

/// The file `path` in the folder that `variable` names, or else its last part, for `PATH` to find.
fn in_folder(variable: &str, path: &str) -> String {
    let file = env::var(variable).map(|folder| format!("{folder}/{path}"));
    let file = file.ok().filter(|file| PathBuf::from(file).is_file());
    file.unwrap_or_else(|| path.rsplit('/').next().unwrap_or(path).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::Login;

    #[test]
    fn a_host_outside_the_allocation_keeps_its_login() {
        let variable = |name: &str| (name == "LSB_MCPU_HOSTS").then(|| "a 1".to_owned());
        let mut shell = RemoteShell::new(vec!["blaunch".into()]);
        shell.logins.insert("b".into(), Login { user: Some("ada".into()), port: Some(2222) });
        let allocation = Allocation::of(Scheduler::Lsf, &variable).unwrap();
        let access = Access {
            starter: Starter::Scheduler(Scheduler::Lsf),
            shell,
            allocation,
            program: None,
        };
        let Ok(Route::Command(Contact::Command(words), _)) = access.route("b", false) else {
            panic!("it is not reached by a command");
        };
        assert_eq!(words[..4], ["ssh", "-p", "2222", "ada@b"]);
    }
}
