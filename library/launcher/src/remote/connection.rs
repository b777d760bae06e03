//! The local side of a connection to a host: the remote shell's process, and frames on its pipes.

use std::{
    ffi::OsString,
    fmt, io,
    os::unix::process::CommandExt,
    process::{Child, ChildStderr, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Serialize, de::DeserializeOwned};
use wait_timeout::ChildExt;

use super::{
    AGENT_FLAG,
    frame::{Channel, Greeting},
    own_executable,
};
use crate::{
    Poller, Ready,
    pipe::read_some,
    signals::{die_with_parent, reset_signals, restore_sigchld},
};

/// How long to wait for the status of a shell that has closed its output, or was killed.
const EXIT_TIME: Duration = Duration::from_millis(200);

/// Where the standard error of a remote shell goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stderr {
    /// To this process's.
    Inherited,
    /// Into the error that the loss of the connection gives.
    Captured,
}

/// The end of a process's standard error. It prints as a colon and one line, or as nothing.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    const MAX_BYTES: usize = 600;

    /// Appends `bytes`.
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
        self.0.drain(..self.0.len().saturating_sub(Self::MAX_BYTES));
    }
}

impl fmt::Display for Tail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = Vec::from_iter(String::from_utf8_lossy(&self.0).split_whitespace()).join(" ");
        if line.is_empty() { Ok(()) } else { write!(f, ": {line}") }
    }
}

pub struct Connection {
    name: String,
    /// The path of Twill on the host.
    program: OsString,
    shell: Shell,
    channel: Channel,
    stderr: Option<ChildStderr>,
    tail: Tail,
}

/// The remote shell's process, which is killed on drop.
pub struct Shell(pub Child);

impl Connection {
    pub fn open(mut command: Command, greeting: Greeting, stderr: Stderr) -> Result<Self> {
        let name = command.get_program().to_string_lossy().into_owned();
        let program = command.get_args().zip(command.get_args().skip(1));
        let program = program.filter(|(_, next)| *next == AGENT_FLAG).last().map(|it| it.0.into());
        let program = program.unwrap_or_else(|| own_executable().unwrap_or_default().into());
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        if stderr == Stderr::Captured {
            command.stderr(Stdio::piped());
        }
        let cannot = || format!("cannot run the remote shell {name:?} (--rsh chooses another)");
        let mut shell = Shell::spawn(command).with_context(cannot)?;
        let Child { stdin, stdout, stderr, .. } = &mut shell.0;
        let (source, sink) = stdout.take().zip(stdin.take()).expect("both are piped");
        let stderr = stderr.take();
        stderr.iter().try_for_each(|pipe| rustix::io::ioctl_fionbio(pipe, true))?;
        let channel = Channel::new(source.into(), sink.into(), greeting)?;
        Ok(Self { name, program, shell, channel, stderr, tail: Tail::default() })
    }

    /// The name of the remote shell.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the remote program's greeting has arrived.
    pub fn is_established(&self) -> bool {
        self.channel.decoder.has_greeting()
    }

    pub fn send(&mut self, message: &impl Serialize) {
        self.channel.send(message);
    }

    pub fn channel(&mut self) -> &mut Channel {
        &mut self.channel
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        self.channel.watch(poller);
        self.stderr.iter().for_each(|pipe| poller.readable(pipe));
    }

    /// The messages that have arrived. An error means that the connection is lost.
    pub fn advance<T: DeserializeOwned>(&mut self, ready: &Ready) -> Result<Vec<T>> {
        if self.stderr.as_ref().is_some_and(|pipe| ready.contains(pipe)) {
            self.read_stderr();
        }
        let messages = self.channel.advance(ready);
        if let Some(messages) = messages.map_err(|error| self.error(error))? {
            return Ok(messages);
        }
        let status = self.shell.0.wait_timeout(EXIT_TIME).ok().flatten();
        let status = status.map(|status| format!(" ({status})")).unwrap_or_default();
        self.read_stderr();
        let Self { name, program, tail, .. } = &*self;
        if self.is_established() {
            bail!("the connection to it was lost: {name} ended{status}{tail}");
        }
        bail!(
            "{name} ended{status} before Twill started there{tail}; check the login, and that \
             {program:?} exists there too"
        )
    }

    /// An error for `cause`, with what was captured of standard error.
    pub fn error(&self, cause: impl fmt::Display) -> anyhow::Error {
        anyhow!("{cause:#}{}", self.tail)
    }

    /// Closes the pipes, which ends an agent. Returns the shell, if it will then exit by itself.
    pub fn close(self) -> Option<Shell> {
        self.is_established().then_some(self.shell)
    }

    fn read_stderr(&mut self) {
        match self.stderr.as_ref().and_then(read_some) {
            Some(bytes) => self.tail.push(&bytes),
            None => self.stderr = None,
        }
    }
}

impl Shell {
    /// Starts a child that ends with this thread. It stays in the terminal's foreground, to prompt
    /// for a password, but must survive Ctrl-C and Ctrl-Z in order to forward them to the ranks.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        restore_sigchld();
        let parent = rustix::process::getpid();
        // SAFETY: the closure only makes system calls, and installs no handler.
        unsafe {
            command.pre_exec(move || {
                reset_signals();
                for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP] {
                    libc::signal(signal, libc::SIG_IGN);
                }
                die_with_parent(parent)
            });
        }
        command.spawn().map(Self)
    }

    /// Gives `shells` up to `limit` in all to exit, and kills those that do not.
    pub fn wait_for_all(shells: Vec<Self>, limit: Duration) {
        let deadline = Instant::now() + limit;
        for mut shell in shells {
            _ = shell.0.wait_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // It has usually exited already. One that is stuck in a driver survives the signal.
        _ = self.0.kill().and_then(|()| self.0.wait_timeout(EXIT_TIME));
    }
}
