//! The options by which `twill doctor`, `stuck` and `validate` name hosts.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use twill_launcher::{Slots, remote::RemoteShell};

use crate::run::hostfile;

/// The options that name hosts. Their slots are ignored.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Hosts {
    /// The hosts, such as a,b,c
    #[arg(long, alias = "host", value_name = "LIST")]
    pub hosts: Vec<String>,
    /// The same from a file
    #[arg(long, value_name = "FILE")]
    pub hostfile: Option<PathBuf>,
    /// How to reach other hosts [default: ssh]
    #[arg(long, value_name = "COMMAND")]
    pub rsh: Option<String>,
}

impl Hosts {
    /// Each host once, in the order given. There are none if no option names any.
    pub fn names(&self) -> Result<Vec<String>> {
        let mut hosts = Vec::new();
        for list in &self.hosts {
            hosts.extend(Slots::parse_list(list).map_err(|why| anyhow!("--hosts: {why}"))?);
        }
        if let Some(path) = &self.hostfile {
            hosts.extend(hostfile::read(path).context("--hostfile")?.entries);
        }
        Ok(Slots::merged(hosts).into_iter().map(|slots| slots.host).collect())
    }

    pub fn shell(&self) -> Result<RemoteShell> {
        let chosen = self.rsh.as_deref().map(str::parse).transpose();
        let mut shell: RemoteShell =
            chosen.map_err(|why| anyhow!("--rsh: {why}"))?.unwrap_or_default();
        // A pipe is empty the second time, and `names` reports what is wrong with a file.
        let file = self.hostfile.as_ref().filter(|path| path.is_file());
        shell.logins = file.and_then(|path| hostfile::read(path).ok()).unwrap_or_default().logins;
        Ok(shell)
    }
}
