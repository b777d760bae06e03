//! `twill validate` on this machine, over TCP between hosts that a script stands in for.

use std::{fs, path::PathBuf, process::Command};

use rustix::process::Signal;
use tempfile::TempDir;
use twill_report::{Check, Outcome, Validation, Verdict};

use crate::harness::{Running, TWILL, eventually, run, while_busy, write_script};

/// Timings on a busy machine are not compared with each other.
pub const QUICK: &str = "--time 1ms --size 20K --max-spread off --json -";

pub fn validate(arguments: &str) -> Command {
    let mut command = Command::new(TWILL);
    command.arg("validate").args(arguments.split_whitespace()).env("TWILL_TCP_INTERFACE", "lo");
    command.env_remove("SLURM_JOB_NODELIST");
    command
}

#[track_caller]
pub fn report(outcome: crate::harness::Outcome, status: i32) -> Validation {
    assert_eq!(outcome.status, Some(status), "{}", outcome.stderr);
    Validation::from_json(&outcome.stdout).unwrap()
}

struct Cluster(TempDir);

impl Cluster {
    /// Host `c` runs `on_c`, in which `agent` starts its agent and `$orders` is a file.
    fn new(on_c: &str) -> Self {
        let cluster = Self(tempfile::tempdir().unwrap());
        let script = format!(
            "host=$1 orders=$0.orders; shift; words=$*; agent() {{ sh -c \"$words\"; }}\n\
             printf 'Welcome\\nto a line without an end'\n\
             if [ $host = c ]; then {on_c}; else agent; fi"
        );
        write_script(&cluster.file("rsh"), &script);
        cluster
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn validate(&self, arguments: &str) -> Command {
        let mut command = validate(&format!("--hosts a,b,c --transport tcp {QUICK} {arguments}"));
        command.arg("--rsh").arg(self.file("rsh"));
        command
    }
}

fn named<'r>(run: &'r Validation, name: &str) -> Vec<&'r Check> {
    run.checks.iter().filter(|check| check.name == name).collect()
}

fn outcomes(run: &Validation, name: &str) -> Vec<Outcome> {
    named(run, name).iter().map(|check| check.outcome).collect()
}

/// Requires that `c` failed for this reason, and that all was done without it.
#[track_caller]
fn assert_only_c_fails(run: &Validation, why: &str) {
    let failures: Vec<_> = run.checks.iter().filter(|it| it.outcome == Outcome::Fail).collect();
    assert!(failures.iter().all(|check| check.blamed == [2]), "{failures:#?}");
    assert!(failures.iter().any(|check| check.detail.contains(why)), "{failures:#?}");
    let integrity = outcomes(run, "every protocol and size");
    assert!(integrity[0] == Outcome::Pass && !integrity[1..].contains(&Outcome::Pass));
    let allreduce = named(run, "long allreduce")[0];
    assert_eq!((allreduce.outcome, &allreduce.nodes[..]), (Outcome::Pass, &[0, 1][..]));
}

#[test]
fn one_node_passes_and_what_it_cannot_do_is_skipped_with_the_reason() {
    let run = report(run(&mut validate(&format!("--transport shm {QUICK}"))), 0);
    assert_eq!(outcomes(&run, "every protocol and size"), [Outcome::Pass]);
    assert_eq!(named(&run, "RDMA read")[0].detail, "the transport is shm");
    assert_eq!(outcomes(&run, "bisection"), [Outcome::Skipped]);
    assert_eq!((run.pairs.len(), run.curves.len(), run.distributions.len()), (1, 2, 1));
}

#[test]
fn a_node_with_other_work_is_named_beside_the_verdict() {
    let mut command = validate("--transport shm --only latency --time 500ms --json -");
    let run = report(while_busy(|| run(&mut command)), 0);
    assert!(run.busy.iter().map(|it| &it.host).eq([&run.nodes[0].host]), "{:?}", run.busy);
    assert!([run.to_table(), run.to_html()].iter().all(|it| it.contains("busy with other work")));
}

#[test]
fn a_run_in_which_everything_is_skipped_is_no_pass() {
    let run = report(run(&mut validate("--transport tcp --only verbs --json -")), 2);
    assert_eq!(run.verdict, Verdict::CouldNotRun);
}

#[test]
fn three_hosts_pass_and_then_miss_a_limit_and_a_better_baseline() {
    let cluster = Cluster::new("agent");
    let mut first = report(run(&mut cluster.validate("")), 0);
    assert!(first.pairs.iter().all(|it| it.latency_ns.and(it.bytes_per_second).is_some()));
    assert_eq!((first.pairs.len(), first.figures.len()), (6, 4));

    for pair in &mut first.pairs {
        let is_fast = (pair.from, pair.to) == (2, 0);
        (pair.latency_ns, pair.bytes_per_second) = (None, Some(if is_fast { 1e15 } else { 1.0 }));
    }
    fs::write(cluster.file("earlier"), first.to_json()).unwrap();
    let mut command = cluster.validate("--only latency,bandwidth --max-latency 1ns --retests 1");
    let second = report(run(command.arg("--baseline").arg(cluster.file("earlier"))), 1);
    let is_over = |it: &&Check| it.detail.contains("over the limit of 1.00 ns; no pair passed");
    assert_eq!(named(&second, "ping-pong").into_iter().filter(is_over).count(), 3);
    assert_eq!(outcomes(&second, "stream"), [Outcome::Pass, Outcome::Fail, Outcome::Pass]);
    assert_eq!(outcomes(&second, "ping-pong against the baseline"), [Outcome::Skipped]);
    let link = named(&second, "stream")[1];
    assert!(link.blamed == [0, 2] && link.detail.starts_with("from c, "), "{link:?}");
}

#[test]
fn a_host_that_refuses_the_login_fails_alone() {
    let cluster = Cluster::new("echo Permission denied >&2; exit 255");
    assert_only_c_fails(&report(run(&mut cluster.validate("")), 1), "Permission denied");
}

#[test]
fn a_host_that_dies_fails_alone() {
    let cluster = Cluster::new("LC_ALL=C sed -u '/Integrity/Q' | agent");
    assert_only_c_fails(&report(run(&mut cluster.validate("")), 1), "connection to it was lost");
}

#[test]
fn a_host_that_hangs_fails_alone() {
    let cluster = Cluster::new("{ LC_ALL=C sed -u '/Integrity/Q'; cat >/dev/null; } | agent");
    let run = report(run(&mut cluster.validate("--timeout 6s")), 1);
    assert_only_c_fails(&run, "has not answered for 6s");
}

#[test]
fn an_interrupted_soak_keeps_the_results_so_far() {
    let cluster = Cluster::new("tee \"$orders\" | agent");
    let job = Running::start(&mut cluster.validate("--duration 1h"));
    eventually("the soak begins", || {
        let orders = fs::read(cluster.file("rsh.orders")).unwrap_or_default();
        String::from_utf8_lossy(&orders).matches("Integrity").count() > 2
    });
    job.signal(Signal::INT);
    let run = report(job.finish(), 2);
    assert!(run.interrupted && run.count(Outcome::Fail) == 0);
    assert_eq!(outcomes(&run, "every protocol and size"), [Outcome::Pass; 3]);
    assert_eq!(named(&run, "bisection")[0].detail, "the run was interrupted");
}

#[test]
fn a_soak_lasts_as_long_as_asked() {
    let run = report(
        run(&mut validate(&format!("--transport shm --only integrity --duration 1s {QUICK}"))),
        0,
    );
    let soak = named(&run, "soak")[0];
    assert!(soak.outcome == Outcome::Pass && soak.seconds >= 1.0, "{soak:?}");
}

#[test]
fn mistakes_are_named_before_anything_runs() {
    for (arguments, cause) in [
        ("--min-bandwidth 90G", "11000MB/s or 90Gb/s"),
        ("--max-latency 2", "units ns, us"),
        ("--only verbs --max-latency 2us", "needs latency in --only"),
        ("--hosts a,b --transport shm", "does not join 2 nodes"),
        ("--baseline /no/such/file", "--baseline \"/no/such/file\""),
        ("--json /no/such/directory/run.json", "cannot write"),
    ] {
        assert_eq!(run(&mut validate(arguments)).fails(2, cause).stdout, "", "{arguments}");
    }
}

#[test]
fn no_report_replaces_the_host_file_and_only_json_the_baseline() {
    let folder = tempfile::tempdir().unwrap();
    let in_folder = |options: &str| {
        let quick = "--transport shm --only latency --time 1ms --hostfile hosts";
        run(validate(&format!("{quick} {options}")).current_dir(&folder))
    };
    fs::write(folder.path().join("hosts"), "localhost\n").unwrap();
    in_folder("--json hosts").fails(2, "named twice");
    in_folder("--json last").succeeds();
    in_folder("--baseline last --html last").fails(2, "named twice");
    let outcome = in_folder("--baseline last --json last");
    assert!(matches!(outcome.status, Some(0 | 1)), "{}", outcome.stderr);
    let stored = fs::read_to_string(folder.path().join("last")).unwrap();
    assert!(Validation::from_json(&stored).unwrap().limits.baseline.is_some());
}
