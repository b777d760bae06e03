//! Starting one process so that neither it nor its children can outlive the launcher.

use std::{
    env,
    ffi::OsString,
    io::{self, PipeWriter},
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::{
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    process::{Child, Command, Stdio},
};

use rustix::{
    process::{Pid, PidfdFlags, Resource, Rlimit, Signal},
    pty::{self, OpenptFlags},
    termios,
    thread::CpuSet,
};
use twill_bootstrap::{RANK_MARKER, marker, pmi::listener::JOIN_VARIABLE};

use crate::{
    Exit, Inherits, Input, Launch, Output, Stream,
    signals::{die_with_parent, reset_signals},
};

/// `fcntl` command, the same on every architecture that Twill runs on.
const F_SETSIG: libc::c_int = 10;

/// What all processes of a host start with.
pub struct Defaults {
    pub environment: Vec<(OsString, OsString)>,
    pub output: Output,
    /// The limit on open files, where the host has raised its own.
    pub open_files: Option<Rlimit>,
}

/// A process that leads its own process group. Dropping it kills the group.
pub struct Process {
    child: Child,
    reaped: bool,
    /// Readable once it has ended. Kernels before 5.3 have none.
    pub pidfd: Option<OwnedFd>,
    /// The inode of its standard input, unless that is empty.
    pub input_inode: Option<u64>,
    /// When this closes, for any reason, the kernel kills the group.
    _kill_pipe: PipeWriter,
}

/// The launcher's sides of a new process's pipes and socket.
pub struct Descriptors {
    pub pmi: UnixStream,
    pub input: Option<OwnedFd>,
    pub outputs: Vec<(Stream, OwnedFd)>,
}

impl Process {
    /// A failure gives a shell's status and the reason.
    pub fn start(
        launch: &Launch,
        cpus: &[u32],
        input: Input,
        inherits: &Inherits,
        join_address: Option<String>,
        defaults: &Defaults,
    ) -> Result<(Self, Descriptors), (u8, String)> {
        let forwarded = || defaults.environment.iter().filter(|(name, _)| inherits.includes(name));
        let variables = || forwarded().chain(&launch.environment).cloned();
        let path = variables().rfind(|(name, _)| name == "PATH").map(|(_, path)| path);
        let file = launch.locate(path.or_else(|| env::var_os("PATH")).as_deref())?;
        let mut command = Command::new(&file);
        // Remove the variables of an enclosing launcher.
        let inherited = env::vars_os().chain(forwarded().cloned());
        let inherited = inherited.filter(|(name, _)| !is_launcher_variable(name));
        command.env_clear().envs(inherited).env("PWD", &launch.directory);
        command.envs(launch.environment.iter().cloned());
        command.envs(join_address.map(|address| (JOIN_VARIABLE, address)));
        super::redirect::use_twill(&file, &mut command).map_err(|reason| (126, reason))?;
        command.args(&launch.arguments).current_dir(&launch.directory);
        command.stdin(match input {
            Input::Nothing => Stdio::null(),
            Input::Inherited => Stdio::inherit(),
            Input::Relayed => Stdio::piped(),
        });
        let size = variables().rfind(|(name, _)| name == "PMI_SIZE");
        let has_peers = size.is_some_and(|(_, size)| size != "1");
        Self::spawn(command, cpus, input, has_peers, defaults).map_err(|error| {
            let hint = match error.raw_os_error() {
                Some(libc::ENOENT) => "; the interpreter or loader that it names is missing",
                Some(libc::EMFILE) => "; each rank needs five, so raise ulimit -Hn",
                Some(libc::EAGAIN) => "; raise ulimit -u",
                _ => "",
            };
            (126, format!("cannot run {file:?}: {error}{hint}"))
        })
    }

    fn spawn(
        mut command: Command,
        cpus: &[u32],
        input: Input,
        has_peers: bool,
        defaults: &Defaults,
    ) -> io::Result<(Self, Descriptors)> {
        let mut outputs = Vec::new();
        if defaults.output != Output::Inherited {
            let wants_terminal = defaults.output == Output::RelayedToTerminal;
            let (out, their_out) =
                wants_terminal.then(terminal).and_then(Result::ok).map_or_else(pipe, Ok)?;
            let (err, their_err) = pipe()?;
            command.stdout(their_out).stderr(their_err);
            outputs = vec![(Stream::Out, out), (Stream::Err, err)];
            for (_, output) in &outputs {
                rustix::io::ioctl_fionbio(output, true)?;
            }
        }
        let (pmi, their_pmi) = UnixStream::pair()?;
        let (their_kill_pipe, kill_pipe) = io::pipe()?;
        // Above the low numbers that scripts redirect.
        let their_pmi = rustix::io::fcntl_dupfd_cloexec(their_pmi, 10)?;
        let their_kill_pipe = rustix::io::fcntl_dupfd_cloexec(their_kill_pipe, 10)?;
        let (pmi_number, kill_pipe_number) = (their_pmi.as_raw_fd(), their_kill_pipe.as_raw_fd());
        // Only an error message depends on it.
        let rank_marker = has_peers.then(|| marker(RANK_MARKER).ok()).flatten();
        let marker_number = rank_marker.as_ref().map(AsRawFd::as_raw_fd);
        command.env("PMI_FD", pmi_number.to_string()).process_group(0);

        let mut mask = CpuSet::new();
        let cpus = cpus.iter().map(|&cpu| cpu as usize);
        cpus.filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| mask.set(cpu));
        let (parent, open_files) = (rustix::process::getpid(), defaults.open_files);
        let prepare = move || {
            die_with_parent(parent)?;
            arm(kill_pipe_number)?;
            keep_open(pmi_number)?;
            marker_number.map_or(Ok(()), keep_open)?;
            reset_signals();
            if mask.count() > 0 {
                // A CPU that has just gone offline is no reason to fail.
                let _ = rustix::thread::sched_setaffinity(None, &mask);
            }
            if let Some(limit) = open_files {
                rustix::process::setrlimit(Resource::Nofile, limit)?;
            }
            Ok(())
        };
        // SAFETY: `prepare` only makes system calls. It takes no lock and allocates nothing.
        let mut child = unsafe { command.pre_exec(prepare) }.spawn()?;
        let pidfd = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).ok();
        let descriptors = Descriptors { pmi, input: child.stdin.take().map(Into::into), outputs };
        let input_file = match input {
            Input::Inherited => rustix::fs::fstat(io::stdin()).ok(),
            _ => descriptors.input.as_ref().and_then(|pipe| rustix::fs::fstat(pipe).ok()),
        };
        let input_inode = input_file.map(|file| file.st_ino);
        Ok((Self { child, reaped: false, pidfd, input_inode, _kill_pipe: kill_pipe }, descriptors))
    }

    /// Its id, which is also its group's.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Whether its group has a member, once it has been reaped. The kernel gives the number to no
    /// process while that holds, so a process that has it shows that the group is another.
    pub fn has_group(&self) -> bool {
        let pid = Pid::from_child(&self.child);
        rustix::process::test_kill_process_group(pid).is_ok()
            && rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH)
    }

    /// Signals the process and its children, unless its id may have been reused.
    pub fn signal(&mut self, signal: i32) {
        let is_ours = !self.reaped || self.has_group();
        let Some(signal) = Signal::from_named_raw(signal).filter(|_| is_ours) else { return };
        let pid = Pid::from_child(&self.child);
        let left_group = !self.reaped && rustix::process::getpgid(Some(pid)) != Ok(pid);
        // These fail only if no process is left.
        let _ = rustix::process::kill_process_group(pid, signal);
        if left_group {
            let _ = rustix::process::kill_process(pid, signal);
        }
    }

    /// How the process ended, once it has.
    pub fn try_reap(&mut self) -> Option<Exit> {
        let exit = match self.child.try_wait() {
            Ok(status) => {
                let status = status?;
                status.signal().map_or(Exit::Status(status.code().unwrap_or(1) as u8), Exit::Signal)
            }
            // The application that embeds this launcher has reaped the child itself.
            Err(_) => Exit::Status(0),
        };
        self.reaped = true;
        Some(exit)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(libc::SIGKILL);
    }
}

fn is_launcher_variable(name: &OsString) -> bool {
    let name = name.as_encoded_bytes();
    let others = ["PMIX_RANK", "PMIX_NAMESPACE", "OMPI_COMM_WORLD_SIZE", "TWILL_SINGLETON"];
    name.starts_with(b"PMI_") || others.iter().any(|other| name == other.as_bytes())
}

fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

/// A pseudo-terminal that passes output through unchanged.
fn terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    let mut modes = termios::tcgetattr(&theirs)?;
    modes.make_raw();
    termios::tcsetattr(&theirs, termios::OptionalActions::Now, &modes)?;
    Ok((ours, theirs))
}

/// Has the kernel kill this process group when the pipe's writer closes. Unlike the parent-death
/// signal, that reaches the real program under a wrapper script.
fn arm(kill_pipe: RawFd) -> io::Result<()> {
    fcntl(kill_pipe, libc::F_SETOWN, -rustix::process::getpid().as_raw_nonzero().get())?;
    fcntl(kill_pipe, F_SETSIG, libc::SIGKILL)?;
    fcntl(kill_pipe, libc::F_SETFL, libc::O_ASYNC)?;
    keep_open(kill_pipe)
}

fn keep_open(descriptor: RawFd) -> io::Result<()> {
    fcntl(descriptor, libc::F_SETFD, 0)
}

fn fcntl(descriptor: RawFd, command: libc::c_int, value: libc::c_int) -> io::Result<()> {
    // SAFETY: every command used here takes an integer and touches no memory.
    match unsafe { libc::fcntl(descriptor, command, value) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
