//! The command that runs this program on a host, through `ssh` or another remote shell.

use std::{
    collections::HashMap,
    env,
    ffi::{OsStr, OsString},
    net::IpAddr,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    process::Command,
    str::FromStr,
    sync::OnceLock,
};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Slots;

/// A remote shell and its arguments, as in `--rsh`. The default is `ssh`.
#[derive(Clone, Debug, Default)]
pub struct RemoteShell {
    words: Option<Vec<String>>,
    /// Those that a host file gives, by the host's name in lower case.
    pub logins: HashMap<String, Login>,
}

/// How to log in to one host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Login {
    /// The account.
    pub user: Option<String>,
    /// The port of its ssh server.
    pub port: Option<u16>,
}

impl FromStr for RemoteShell {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words =
            if Path::new(text).is_file() { Some(vec![text.into()]) } else { shlex::split(text) };
        let words = words.filter(|words| !words.is_empty());
        words.map(Self::new).ok_or_else(|| format!("{text:?} is not a command"))
    }
}

impl RemoteShell {
    pub(crate) fn new(words: Vec<String>) -> Self {
        Self { words: Some(words), logins: HashMap::new() }
    }

    /// Whether the user has chosen it.
    pub fn is_chosen(&self) -> bool {
        self.words.is_some()
    }

    /// Adds arguments, which go before the host's name.
    pub fn add_arguments(&mut self, arguments: Vec<String>) {
        if !arguments.is_empty() {
            self.words.get_or_insert_with(|| vec!["ssh".into()]).extend(arguments);
        }
    }

    /// Its program and arguments, if the user has chosen them.
    pub fn words(&self) -> &[String] {
        self.words.as_deref().unwrap_or_default()
    }

    /// Whether `host` is reached without it. A loopback address is, unless the user chose a shell.
    pub fn is_local(&self, host: &str) -> bool {
        let is_loopback = host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        // A port may lead anywhere, as into a container.
        let has_port = self.logins.get(&host.to_lowercase()).is_some_and(|it| it.port.is_some());
        (Slots::is_local(host) || !self.is_chosen() && is_loopback) && !has_port
    }

    /// The command that runs this program on `host`, with this process's settings and library path.
    pub fn command(&self, host: &str, arguments: &[&str]) -> Result<Command> {
        let program = own_executable()?;
        if self.is_local(host) {
            let mut command = Command::new(program);
            command.args(arguments);
            return Ok(command);
        }
        let variables = env::vars_os()
            .filter(|(name, _)| name.as_bytes().starts_with(b"TWILL_") || name == "LD_LIBRARY_PATH")
            .map(|(name, value)| [name, value].join("=".as_ref()));
        let words = ["env".into()].into_iter().chain(variables).chain([program.into()]);
        self.wrap(host, words.chain(arguments.iter().map(OsString::from)))
    }

    /// The command that runs `words` on `host`.
    pub(crate) fn wrap(
        &self,
        host: &str,
        words: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<Command> {
        let mut shell = self.words().iter();
        let mut command = Command::new(shell.next().map_or("ssh", String::as_str));
        let Login { user, port } =
            self.logins.get(&host.to_lowercase()).cloned().unwrap_or_default();
        command.args(shell).args(port.iter().flat_map(|port| ["-p".into(), port.to_string()]));
        command.arg(user.map_or_else(|| host.into(), |user| format!("{user}@{host}")));
        // The remote side passes the words to a shell.
        for word in words {
            let quoted = shlex::bytes::try_quote(word.as_ref().as_bytes())?;
            command.arg(OsString::from_vec(quoted.into_owned()));
        }
        Ok(command)
    }
}

/// The path of this program, which must be the same on every host.
pub fn own_executable() -> Result<PathBuf> {
    env::current_exe().context("cannot find this program's own file")
}

/// For a command that holds descriptors for each rank or node. If this fails, those that get no
/// descriptor are reported as unreachable. Returns the limit that the process started with.
pub fn raise_descriptor_limit() -> Option<Rlimit> {
    static ORIGINAL: OnceLock<Option<Rlimit>> = OnceLock::new();
    *ORIGINAL.get_or_init(|| {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok().map(|()| limit)
    })
}
