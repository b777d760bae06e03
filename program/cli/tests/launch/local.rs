//! `twill run` on one machine.

use std::{ffi::OsStr, fs, os::unix::ffi::OsStrExt, process::Command};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::{
    Running, TWILL, await_death, eventually, kill, rank_command, run, script, state, twill,
};

/// Prints the ids of a rank and of a child that it waits for.
pub const WITH_CHILD: &str = "sleep 300 & echo pids $$ $!; wait";

pub fn pids_with_children(job: &Running, ranks: usize) -> Vec<String> {
    let pair = |_| job.expect("pids ").split(' ').map(String::from).collect::<Vec<_>>();
    (0..ranks).flat_map(pair).collect()
}

#[test]
fn programs_after_a_colon_share_one_world_and_keep_their_own_options() {
    let show = "echo $PMI_RANK/$PMI_SIZE $A $B $(pwd -P)";
    let mut command = script("-x A=all -np 2 -env B own -wdir /", show);
    let outcome = run(command.args([":", "-wdir", "/dev", "sh", "-c", show])).succeeds();
    assert_eq!(outcome.lines(""), ["0/3 all own /", "1/3 all own /", "2/3 all /dev"]);
}

#[test]
fn it_runs_under_the_names_mpiexec_and_mpirun() {
    let scratch = TempDir::new().unwrap();
    for name in ["mpiexec", "mpirun"] {
        let link = scratch.path().join(name);
        std::os::unix::fs::symlink(TWILL, &link).unwrap();
        assert_eq!(
            run(Command::new(link).args(["-n", "2", "echo", "a"])).succeeds().stdout,
            "a\na\n"
        );
    }
}

#[test]
fn arguments_need_not_be_text() {
    let mut command = script("", "printf %s \"$0$V\" | od -An -tx1");
    command.arg(OsStr::from_bytes(b"\xff\n")).env("V", OsStr::from_bytes(b"\xfe"));
    assert_eq!(run(&mut command).succeeds().stdout.trim(), "ff 0a fe");
}

#[test]
fn lines_stay_whole_however_they_are_written() {
    let body = "for i in 1 2 3; do printf $PMI_RANK; sleep 0.1; printf %070000d 0; echo $PMI_RANK; done; printf end";
    let outcome = run(&mut script("-n 3", body)).succeeds();
    let line = |rank| format!("{rank}{}{rank}", "0".repeat(70_000));
    let expected = (0..9).map(|index| line(index / 3)).chain(["end"; 3].map(String::from));
    assert!(outcome.lines("") == expected.collect::<Vec<_>>());
}

#[test]
fn only_rank_zero_gets_standard_input() {
    let job = Running::start(&mut script("-n 2", "echo $PMI_RANK:$(cat)"));
    assert_eq!(job.feed(b"hello".into()).finish().lines(""), ["0:hello", "1:"]);
}

#[test]
fn a_lone_ranks_prompt_appears_before_it_is_answered() {
    let scratch = TempDir::new().unwrap();
    let log = scratch.path().join("log");
    let shell = r#""$0" run sh -c 'printf "n? "; read n; echo $n' >"$1""#;
    let job = Running::start(Command::new("sh").args(["-c", shell, TWILL]).arg(&log));
    eventually("the prompt appears", || fs::read(&log).is_ok_and(|text| text == b"n? "));
    job.feed(b"5\n".into()).finish().succeeds();
    assert_eq!(fs::read_to_string(log).unwrap(), "n? 5\n");
}

#[test]
fn a_closed_output_pipe_ends_the_job() {
    let outcome = run(Command::new("sh").args(["-c", r#""$0" run -n 2 yes | head -1"#, TWILL]));
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("y\n", ""));
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let shell = r#""$0" run echo lost >/dev/full"#;
    run(Command::new("sh").args(["-c", shell, TWILL])).fails(1, "No space left");
}

#[test]
fn the_first_failure_gives_the_status_and_ends_even_ranks_that_ignore_sigterm() {
    let body = "trap '' TERM; [ $PMI_RANK = 1 ] && exit 7; sleep 300";
    let outcome = run(&mut script("-n 3", body)).fails(7, "exited with status 7");
    assert!(outcome.stderr.starts_with("twill: rank 1 on ") && outcome.stderr.lines().count() == 1);
}

#[test]
fn a_rank_that_never_joins_does_not_hang_the_others() {
    let mut command = twill("true :");
    run(command.args(rank_command("exchange"))).fails(1, "exited while other ranks wait for it");
}

#[test]
fn a_script_may_run_several_programs_in_a_row() {
    let mut command = script("-n 2", r#""$0" "$@" && "$0" "$@""#);
    assert_eq!(run(command.args(rank_command("exchange"))).succeeds().lines("rank ").len(), 4);
}

#[test]
fn a_killed_rank_is_named_and_leaves_nothing() {
    let job = Running::start(&mut script("-n 2", WITH_CHILD));
    let pids = pids_with_children(&job, 2);
    kill(&pids[0]);
    job.finish().fails(137, "signal 9 (SIGKILL)");
    await_death(&pids);
}

#[test]
fn a_killed_launcher_leaves_no_rank_nor_any_child_of_one() {
    let job = Running::start(&mut script("-n 2", WITH_CHILD));
    let pids = pids_with_children(&job, 2);
    job.signal(Signal::KILL);
    await_death(&pids);
}

#[test]
fn signals_reach_every_rank() {
    let body =
        "trap 'echo usr1' USR1; trap 'echo term; exit' TERM; echo up; while :; do sleep 1; done";
    let job = Running::start(&mut script("-n 2", body));
    for (seen, next) in [("up", Signal::USR1), ("usr1", Signal::TERM)] {
        (0..2).for_each(|_| drop(job.expect(seen)));
        job.signal(next);
    }
    assert_eq!(job.finish().lines("term").len(), 2);
}

#[test]
fn a_job_stops_continues_and_is_interrupted_as_one() {
    let job = Running::start(&mut script("-n 2", "echo pid $$; exec sleep 300"));
    let pids = [job.expect("pid "), job.expect("pid ")];
    let stopped = |pid: &String| state(pid) == Some('T');
    job.signal(Signal::TSTP);
    // The launcher stops last, and would stay so if it were continued before that.
    eventually("the job stops", || pids.iter().all(stopped) && stopped(&job.pid()));
    job.signal(Signal::CONT);
    eventually("the ranks go on", || !pids.iter().any(stopped));
    job.signal(Signal::INT);
    job.finish().fails(130, "SIGINT");
}

#[test]
fn ranks_get_a_cpu_each_unless_oversubscribed_or_unbound() {
    let show = "grep Cpus_allowed_list /proc/self/status";
    let free = run(Command::new("sh").args(["-c", show])).stdout;
    let cpus = rustix::thread::sched_getaffinity(None).unwrap().count();
    let bound = run(&mut script(&format!("-n {cpus}"), show));
    let mut masks = bound.lines("Cpus_allowed_list:\t");
    masks.dedup();
    assert!(masks.len() == cpus as usize && masks.iter().all(|mask| mask.parse::<u32>().is_ok()));
    let oversubscribed = run(&mut script(&format!("-n {}", cpus + 1), show));
    assert_eq!(oversubscribed.stdout, free.repeat(cpus as usize + 1));
    assert_eq!(run(&mut script("--bind-to none", show)).stdout, free);
    assert_eq!(run(&mut script("-n 1", show)).stdout, free);
}

#[test]
fn a_dry_run_shows_the_bindings_and_starts_nothing() {
    let outcome = run(&mut script("-n 2 --dry-run", "echo started")).succeeds();
    assert!(
        outcome.stdout.is_empty() && outcome.stderr.contains("twill: rank 1 on "),
        "{outcome:?}"
    );
}

#[test]
fn what_cannot_be_run_is_named_once() {
    let outcome =
        run(&mut twill("-n 4 no-such-program")).fails(127, "\"no-such-program\": not found");
    assert_eq!(outcome.stderr.lines().count(), 1);
    run(&mut twill("/etc/passwd")).fails(126, "not executable");
    run(&mut twill("-wdir /no/such true")).fails(1, "\"/no/such\" does not exist");
    run(&mut twill("-n 50000 true")).fails(1, "a host takes 4096");
    run(&mut twill("--bogus true")).fails(2, "unknown option --bogus");
    run(twill("true").env("TWILL_TRANSPORT", "shm")).fails(2, "TWILL_TRANSPORTS");
}

#[test]
fn nonsense_on_the_pmi_socket_ends_the_job() {
    let mut command = twill("bash -c");
    run(command.arg("echo hello >&$PMI_FD; sleep 300"))
        .fails(1, "\"hello\", which is no PMI request");
}
