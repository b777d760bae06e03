//! Jobs in allocations of PBS, LSF and Grid Engine, with scripts in place of their commands. Those
//! in a real Slurm are in `foreign.rs`.

use std::{env, fs, process::Command};

use tempfile::TempDir;

use crate::{
    harness::{Running, kill, rank_command, run, twill, write_script},
    tree::agents,
};

/// It takes the index of a line of the node file, and gives its task no input, output or variables.
const PBSDSH: &str = r#"[ "$1 $3" = '-n --' ] || exit 2
node=$2; shift 3; env -i PATH=/usr/bin:/bin PBS_NODENUM=$node "$@" </dev/null >/dev/null; exit $?"#;
const BLAUNCH: &str = r#"host=$1; shift; REACHED=$host sh -c "$*""#;
const QRSH: &str = r#"[ "$1 $2" = '-inherit -V' ] || exit 2
host=$3; shift 3; REACHED=$host sh -c "$*""#;

struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(TempDir::new().unwrap());
        for (name, body) in
            [("pbsdsh", PBSDSH), ("blaunch", BLAUNCH), ("qrsh", QRSH), ("ssh", "exit 255")]
        {
            write_script(&site.0.path().join(name), body);
        }
        site
    }

    /// `twill run` in a job whose `variable` names a file of `hosts`. This machine is `HERE` there.
    fn twill(&self, options: &str, variable: &str, hosts: &str) -> Command {
        let (file, mut command) = (self.0.path().join("hosts"), twill(options));
        let here = rustix::system::uname().nodename().to_string_lossy().into_owned();
        fs::write(&file, hosts.replace("HERE", &format!("{here}.example"))).unwrap();
        let path = format!("{}:{}", self.0.path().display(), env::var("PATH").unwrap());
        command.env(variable, file).env("PATH", path).env("HOME", self.0.path());
        command.env("TWILL_LAUNCH_FANOUT", "1").env("PBS_NODENUM", "0");
        command
    }
}

#[test]
fn a_job_fills_its_allocation_through_the_schedulers_command() {
    for (variable, hosts, expected) in [
        ("PBS_NODEFILE", "HERE\na\na\nb\n", "0:0 1:1 2:1 3:3"),
        ("LSB_DJOB_HOSTFILE", "HERE\na\na\nb\n", "0:0 1:a 2:a 3:b"),
        (
            "PE_HOSTFILE",
            "HERE 1 q UNDEFINED\na 2 q UNDEFINED\nb 1 q UNDEFINED\n",
            "0:0 1:a 2:a 3:b",
        ),
    ] {
        let site = Site::new();
        let mut command = site.twill("sh -c", variable, hosts);
        let outcome =
            run(command.arg("echo $WORD$PMI_RANK:${REACHED-$PBS_NODENUM}").env("WORD", "rank "));
        assert_eq!(outcome.succeeds().lines("rank ").join(" "), expected, "{variable}");
        assert_eq!(fs::read_dir(&site.0).unwrap().count(), 5, "a file of tokens is left");
    }
}

#[test]
fn an_agent_outlives_the_signals_that_a_scheduler_sends_to_a_job() {
    for (variable, hosts) in
        [("PBS_NODEFILE", "a\n"), ("LSB_DJOB_HOSTFILE", "a\n"), ("PE_HOSTFILE", "a 1\n")]
    {
        let site = Site::new();
        let mut command = site.twill("sh -c", variable, hosts);
        let outcome = run(command.arg("kill -USR1 $PPID && kill -TERM $PPID && echo alive"));
        assert_eq!(outcome.succeeds().stdout, "alive\n", "{variable}");
    }
}

#[test]
fn a_task_that_pbs_does_not_start_is_named() {
    let site = Site::new();
    write_script(&site.0.path().join("pbsdsh"), "exit 1");
    run(&mut site.twill("true", "PBS_NODEFILE", "a\n"))
        .fails(1, "host a: pbsdsh ended before Twill started");
}

#[test]
fn a_fault_tolerant_job_under_pbs_keeps_the_hosts_below_a_killed_agent() {
    let site = Site::new();
    let mut command = site.twill("--fault-tolerant", "PBS_NODEFILE", "a\nb\nc\n");
    let job = Running::start(command.args(rank_command("survive")));
    kill(&agents(&job, 3)[1]);
    assert_eq!(job.finish().succeeds().lines("survived "), ["0", "2"]);
}
