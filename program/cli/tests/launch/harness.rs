//! Running a job with a deadline.

use std::{
    env,
    fs::{self, Permissions},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

pub const TWILL: &str = env!("CARGO_BIN_EXE_twill");
const DEADLINE: Duration = Duration::from_secs(60);

/// `twill run`, with `options` split at spaces.
pub fn twill(options: &str) -> Command {
    let mut command = Command::new(TWILL);
    command.arg("run").args(options.split_whitespace()).env_remove("OMP_NUM_THREADS");
    command
}

/// `twill run OPTIONS sh -c SCRIPT`.
pub fn script(options: &str, script: &str) -> Command {
    let mut command = twill(options);
    command.args(["sh", "-c", script]);
    command
}

/// The words that run this binary as a rank with the given `role`.
pub fn rank_command(role: &str) -> Vec<String> {
    let program = env::current_exe().unwrap().into_os_string().into_string().unwrap();
    let words = ["--exact", "rank::main", "--ignored", "--nocapture", "--quiet"];
    [program].into_iter().chain(words.map(Into::into)).chain([format!("role:{role}")]).collect()
}

pub fn write_script(path: &Path, body: &str) {
    // Written by another process, since one forked here while it was open would keep it busy.
    let mut writer = Command::new("tee");
    Running::start(writer.arg(path))
        .feed(format!("#!/bin/sh\n{body}\n").into())
        .finish()
        .succeeds();
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}

pub fn run(command: &mut Command) -> Outcome {
    Running::start(command).finish()
}

pub struct Running {
    child: Child,
    lines: Receiver<Vec<u8>>,
    stderr: Option<JoinHandle<Vec<u8>>>,
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let (stdout, mut stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(stdout)
                .split(b'\n')
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        let stderr = thread::spawn(move || {
            let mut bytes = Vec::new();
            stderr.read_to_end(&mut bytes).unwrap();
            bytes
        });
        Self { child, lines, stderr: Some(stderr) }
    }

    pub fn feed(mut self, bytes: Vec<u8>) -> Self {
        let mut stdin = self.child.stdin.take().unwrap();
        thread::spawn(move || -> io::Result<()> { stdin.write_all(&bytes) });
        self
    }

    /// What follows `prefix` in the next line that starts with it.
    pub fn expect(&self, prefix: &str) -> String {
        loop {
            let line =
                self.lines.recv_timeout(DEADLINE).unwrap_or_else(|_| panic!("no {prefix:?}"));
            if let Some(rest) = String::from_utf8_lossy(&line).strip_prefix(prefix) {
                return rest.into();
            }
        }
    }

    pub fn pid(&self) -> String {
        self.child.id().to_string()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn finish(mut self) -> Outcome {
        drop(self.child.stdin.take());
        let stderr = self.stderr.take().unwrap();
        eventually("the job ends", || self.child.try_wait().unwrap().is_some());
        eventually("nothing keeps the job's output open", || stderr.is_finished());
        let lines =
            self.lines.iter().map(|line| String::from_utf8_lossy(&line).into_owned() + "\n");
        Outcome {
            stdout: lines.collect(),
            status: self.child.wait().unwrap().code(),
            stderr: String::from_utf8_lossy(&stderr.join().unwrap()).into(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Outcome {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn fails(self, status: i32, cause: &str) -> Self {
        assert!(self.status == Some(status) && self.stderr.contains(cause), "{self:#?}");
        self
    }

    /// What follows `prefix` in the lines that start with it, sorted.
    pub fn lines(&self, prefix: &str) -> Vec<&str> {
        let mut lines: Vec<_> =
            self.stdout.lines().filter_map(|line| line.strip_prefix(prefix)).collect();
        lines.sort_unstable();
        lines
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < DEADLINE, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Runs `body` while two processes compute. This one's time would count as the launcher's.
pub fn while_busy<R>(body: impl FnOnce() -> R) -> R {
    struct Spinner(std::process::Child);
    impl Drop for Spinner {
        fn drop(&mut self) {
            _ = (self.0.kill(), self.0.wait());
        }
    }
    let spin = |()| {
        Spinner(Command::new("sh").args(["-c", "while kill -0 $PPID; do :; done"]).spawn().unwrap())
    };
    let _until_dropped = [(); 2].map(spin);
    body()
}

/// The state letter of a process, unless it is dead.
pub fn state(pid: &str) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|&state| state != 'Z')
}

pub fn kill(pid: &str) {
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
}

#[track_caller]
pub fn await_death(pids: &[String]) {
    eventually("no process is left", || pids.iter().all(|pid| state(pid).is_none()));
}
