//! The options for where the hosts come from and how they are reached.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use twill_launcher::{
    remote::{Access, RemoteShell, Starter},
    scheduler::{Allocation, Scheduler, Variables},
};

#[derive(Default)]
pub struct AccessOptions {
    starter: Option<Starter>,
    /// With whether it comes from the command line.
    shell: Option<(RemoteShell, bool)>,
    shell_arguments: Vec<String>,
    /// The schedulers whose allocations count, if not all.
    schedulers: Option<Vec<Scheduler>>,
    program: Option<PathBuf>,
}

/// The scheduler that has this name, or a command of this name.
fn scheduler(name: &str) -> Option<Scheduler> {
    match name {
        "slurm" | "srun" => Some(Scheduler::Slurm),
        "pbs" | "tm" | "pbsdsh" | "pbs_tmrsh" => Some(Scheduler::Pbs),
        "lsf" | "blaunch" => Some(Scheduler::Lsf),
        "sge" | "qrsh" => Some(Scheduler::GridEngine),
        _ => None,
    }
}

impl AccessOptions {
    pub fn set_launcher(&mut self, name: &str, is_on_command_line: bool) -> Result<()> {
        self.starter = Some(match name {
            "ssh" | "rsh" => Starter::Shell,
            "fork" => Starter::Fork,
            _ => Starter::Scheduler(scheduler(name).with_context(|| {
                format!("cannot launch by {name:?}; the choices are ssh, rsh, fork, slurm, pbs, lsf and sge")
            })?),
        });
        if name == "rsh" && self.shell.is_none() {
            self.set_shell(name, is_on_command_line)?;
        }
        Ok(())
    }

    pub fn set_shell(&mut self, text: &str, is_on_command_line: bool) -> Result<()> {
        self.shell =
            Some((text.parse().map_err(|reason: String| anyhow!(reason))?, is_on_command_line));
        Ok(())
    }

    pub fn add_shell_arguments(&mut self, text: &str) -> Result<()> {
        let words = shlex::split(text).context("a quote is not closed")?;
        // Slurm sets this one in every job, and a step gets it in any case.
        self.shell_arguments.extend(words.into_iter().filter(|word| word != "--external-launcher"));
        Ok(())
    }

    pub fn set_scheduler(&mut self, name: &str) -> Result<()> {
        self.schedulers = Some(match scheduler(name) {
            Some(scheduler) => vec![scheduler],
            None if name == "user" => Vec::new(),
            None => {
                bail!("Twill cannot read {name:?}; the choices are user, slurm, pbs, lsf and sge")
            }
        });
        Ok(())
    }

    /// Returns whether the prefix is used. That of another library is not.
    pub fn set_prefix(&mut self, prefix: &Path) -> Result<bool> {
        let program = std::path::absolute(prefix.join("bin/twill"))?;
        let is_another = !program.exists() && prefix.join("bin/mpirun").exists();
        self.program = (!is_another).then_some(program);
        Ok(!is_another)
    }

    /// An allocation that cannot be read is an error only if the job `needs_hosts`.
    pub fn into_access(self, variable: Variables, needs_hosts: bool) -> Result<Access> {
        let schedulers = self.schedulers.unwrap_or(Scheduler::ALL.into());
        let found = schedulers.into_iter().find_map(|it| Allocation::of(it, variable).transpose());
        let allocation = if needs_hosts { found.transpose()? } else { found.and_then(Result::ok) };
        let (mut shell, is_on_command_line) = self.shell.unwrap_or_default();
        let command = match shell.words() {
            [only] => only.rsplit('/').next().unwrap_or(only),
            _ => "",
        };
        let starter = match (scheduler(command), self.starter, &allocation) {
            (Some(scheduler), ..) => Starter::Scheduler(scheduler),
            (None, Some(starter), _) => starter,
            (None, None, Some(allocation)) if !is_on_command_line => {
                Starter::Scheduler(allocation.scheduler)
            }
            (None, None, _) => Starter::Shell,
        };
        // A variable's remote shell is for jobs that use one, and `pbsdsh` does what `pbs_tmrsh` would.
        let is_foreign =
            starter != Starter::Shell && !is_on_command_line && scheduler(command).is_none();
        if is_foreign || command == "pbs_tmrsh" {
            shell = RemoteShell::default();
        }
        if starter == Starter::Shell || shell.is_chosen() {
            shell.add_arguments(self.shell_arguments);
        } else if starter == Starter::Scheduler(Scheduler::Slurm)
            && self.starter.is_some()
            && !self.shell_arguments.is_empty()
        {
            shell = "srun".parse().map_err(|reason: String| anyhow!(reason))?;
            shell.add_arguments(self.shell_arguments);
        }
        Ok(Access { starter, shell, allocation, program: self.program })
    }
}
