//! An agent that connects back to its parent, for a command that relays no input, as `pbsdsh` is.
//!
//! Other users can read a command line, so the tokens are in a private file in the home directory,
//! which is removed once the agent has connected.

use std::{
    env, fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::{ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use twill_transport::{JobKey, WorldName};

use super::{
    connection::Shell,
    socket::{Acceptor, tune},
};
use crate::{Poller, Ready, pipe::read_some};

#[derive(Serialize, Deserialize)]
struct Parent {
    host: String,
    port: u16,
    parent_token: [u8; 16],
    agent_token: [u8; 16],
}

/// A parent's wait for its agent.
pub struct Callback {
    name: String,
    acceptor: Acceptor,
    token: [u8; 16],
    file: PathBuf,
    /// The command's, which closes when that ends.
    output: ChildStdout,
}

impl Callback {
    /// Runs `command` with the file as its last argument.
    pub fn start(mut command: Command) -> Result<(Self, Shell)> {
        let name = command.get_program().display().to_string();
        let listener = TcpListener::bind("[::]:0").or_else(|_| TcpListener::bind("0.0.0.0:0"))?;
        let (host, port) = (twill_transport::host_name(), listener.local_addr()?.port());
        let (parent_token, agent_token) = (JobKey::random()?.0, JobKey::random()?.0);
        let acceptor = Acceptor::new(listener, agent_token)?;
        let home = env::home_dir().context("there is no home directory")?;
        let file = home.join(format!(".twill-agent-{}", WorldName::random()?));
        let bytes = postcard::to_stdvec(&Parent { host, port, parent_token, agent_token })?;
        let created = fs::File::options().write(true).create_new(true).mode(0o600).open(&file);
        created
            .and_then(|mut it| it.write_all(&bytes))
            .with_context(|| format!("cannot write {file:?}"))?;
        command.arg(&file).stdin(Stdio::null()).stdout(Stdio::piped());
        let shell = Shell::spawn(command).inspect_err(|_| _ = fs::remove_file(&file));
        let mut shell = shell
            .with_context(|| format!("cannot run {name:?} (--launcher ssh does without it)"))?;
        let output = shell.0.stdout.take().expect("it is piped");
        let callback = Self { name, acceptor, token: parent_token, file, output };
        rustix::io::ioctl_fionbio(&callback.output, true)?;
        Ok((callback, shell))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        self.acceptor.watch(poller);
        poller.readable(&self.output);
    }

    /// The agent's connection, once it has come.
    pub fn advance(&mut self, ready: &Ready) -> Result<Option<TcpStream>> {
        if let Some(mut socket) = self.acceptor.accept(ready) {
            socket.write_all(&self.token)?;
            return Ok(Some(socket));
        }
        if ready.contains(&self.output) && read_some(&self.output).is_none() {
            bail!(
                "{} ended before Twill started there; it needs this program and {:?} there too, \
                 and --launcher ssh does without it",
                self.name,
                self.file.parent().unwrap_or(&self.file)
            );
        }
        Ok(None)
    }
}

impl Drop for Callback {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.file);
    }
}

/// In the agent: connects to the parent that `file` names.
pub fn connect(file: &Path) -> Result<TcpStream> {
    let bytes = fs::read(file).with_context(|| format!("cannot read {file:?}"))?;
    let Parent { host, port, parent_token, agent_token } = postcard::from_bytes(&bytes)?;
    let mut socket = TcpStream::connect((&*host, port))
        .with_context(|| format!("cannot reach port {port} of {host}"))?;
    tune(&socket)?;
    let mut token = [0; 16];
    socket.write_all(&agent_token).and_then(|()| socket.read_exact(&mut token))?;
    ensure!(JobKey(token) == JobKey(parent_token), "another program has port {port} of {host}");
    Ok(socket)
}
