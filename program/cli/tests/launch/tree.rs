//! Agents that start and relay for other agents.

use std::{collections::BTreeSet, fs, process::Command};

use rustix::process::{Pid, Signal, kill_process};

use crate::{
    contract::Launcher,
    harness::{
        Running, TWILL, await_death, eventually, kill, rank_command, run, state, write_script,
    },
    local::{WITH_CHILD, pids_with_children},
    remote::{Hosts, RSH},
};

/// The launcher reaches a and b. Below a are c and d, below b are e and f, and below c is g.
const TREE: &str = "-x TWILL_LAUNCH_FANOUT=2 --hosts a,b,c,d,e,f,g";

/// The process id of each rank's agent, in a job of the role `survive`.
pub fn agents(job: &Running, ranks: usize) -> Vec<String> {
    let lines: BTreeSet<_> = (0..ranks).map(|_| job.expect("agent ")).collect();
    lines.iter().map(|line| line.split_once(' ').unwrap().1.into()).collect()
}

fn survivors(hosts: &Hosts, options: &str) -> Running {
    let mut command =
        hosts.script(&format!("--fault-tolerant {TREE} {options}"), r#"exec "$0" "$@""#);
    Running::start(command.args(rank_command("survive")))
}

#[test]
fn a_job_in_a_tree_keeps_the_contract_and_spawns() {
    let hosts = Hosts::new();
    let chain = ["-x", "TWILL_LAUNCH_FANOUT=1", "--hosts", "a,b,c"];
    let launcher = Launcher::new(&[&[TWILL, "run", "--rsh", &hosts.rsh()], &chain[..]].concat());
    launcher.keeps_the_contract(&[0; 4]);
    launcher.spawns(2, "d");
    launcher.run(3, "stuck:scope").fails(124, "twill: deadlock");
}

#[test]
fn each_login_is_made_by_the_parent_of_its_host() {
    let hosts = Hosts::new();
    write_script(hosts.rsh().as_ref(), &format!("echo ${{REACHED-here}}:$1 >&2\n{RSH}"));
    let outcome = run(&mut hosts.script(TREE, "true")).succeeds();
    let logins = BTreeSet::from_iter(outcome.stderr.lines());
    assert_eq!(logins, ["here:a", "here:b", "a:c", "a:d", "b:e", "b:f", "c:g"].into());
}

#[test]
fn hosts_that_cannot_log_in_to_each_other_are_reached_by_the_launcher() {
    let hosts = Hosts::new();
    write_script(hosts.rsh().as_ref(), &format!("[ $REACHED ] && exit 255\n{RSH}"));
    let outcome = run(&mut hosts.script(TREE, "echo $REACHED")).succeeds();
    assert_eq!(outcome.lines("").concat(), "abcdefg");
    assert!(outcome.stderr.contains("are tried from here") && outcome.stderr.lines().count() == 1);
    run(&mut Hosts::new().script(&format!("{TREE},down"), "true")).fails(1, "twill: host down: ");
}

#[test]
fn input_and_much_output_pass_through_the_tree_unchanged() {
    let hosts = Hosts::new();
    let text: String = (0..300_000).map(|line| format!("line {line}\n")).collect();
    let job =
        Running::start(&mut hosts.script(&format!("--fault-tolerant {TREE} --stdin 6"), "cat"));
    assert!(job.feed(text.clone().into()).finish().succeeds().stdout == text);
}

#[test]
fn the_whole_tree_stops_continues_and_is_interrupted_as_one() {
    let hosts = Hosts::new();
    let job = Running::start(&mut hosts.script(TREE, "echo pid $$; exec sleep 300"));
    let pids: Vec<_> = (0..7).map(|_| job.expect("pid ")).collect();
    let stopped = |pid: &String| state(pid) == Some('T');
    job.signal(Signal::TSTP);
    eventually("the job stops", || pids.iter().all(stopped) && stopped(&job.pid()));
    job.signal(Signal::CONT);
    eventually("the ranks go on", || !pids.iter().any(stopped));
    job.signal(Signal::INT);
    job.finish().fails(130, "SIGINT");
    await_death(&pids);
}

#[test]
fn a_killed_launcher_leaves_nothing_in_the_tree() {
    for options in ["", "--fault-tolerant -x TWILL_HOST_TIMEOUT=4"] {
        let hosts = Hosts::new();
        let body = WITH_CHILD.replace("$$", "$$ $PPID");
        let job = Running::start(&mut hosts.script(&format!("{TREE} {options}"), &body));
        let pids = pids_with_children(&job, 7);
        job.signal(Signal::KILL);
        await_death(&pids);
    }
}

#[test]
fn a_killed_agent_in_the_middle_ends_the_job_and_is_named() {
    let hosts = Hosts::new();
    let job = Running::start(&mut hosts.script(TREE, "echo agent $PMI_RANK $PPID; exec sleep 300"));
    let agents = agents(&job, 7);
    kill(&agents[2]);
    job.finish().fails(1, "twill: host c: the connection to it was lost");
    await_death(&agents);
}

#[test]
fn a_fault_tolerant_job_keeps_the_hosts_below_a_killed_agent() {
    for (victim, others) in [(0, "123456"), (2, "013456")] {
        let hosts = Hosts::new();
        let job = survivors(&hosts, "");
        let agents = agents(&job, 7);
        kill(&agents[victim]);
        let outcome = job.finish().succeeds();
        assert_eq!(outcome.lines("survived ").concat(), others);
        assert_eq!(outcome.stderr.matches("was lost with its host").count(), 1, "{outcome:?}");
        await_death(&agents);
    }
}

#[test]
fn a_fault_tolerant_job_keeps_the_hosts_below_an_agent_that_falls_silent() {
    let hosts = Hosts::new();
    write_script(hosts.rsh().as_ref(), r#"shift; eval exec "$*""#);
    let job = survivors(&hosts, "");
    let agents = agents(&job, 7);
    kill_process(Pid::from_raw(agents[0].parse().unwrap()).unwrap(), Signal::STOP).unwrap();
    let outcome = job.finish().succeeds();
    assert_eq!(outcome.lines("survived ").concat(), "123456");
    assert!(outcome.stderr.contains("rank 0 on a was lost with its host: it has been silent"));
}

/// Runs a rank on each of `count` hosts, and returns how many descriptors the launcher has.
fn descriptors_with(count: usize) -> usize {
    let hosts = Hosts::new();
    write_script(hosts.rsh().as_ref(), r#"shift; eval exec "$*""#);
    let mut command = Command::new("sh");
    command.args([
        "-c",
        r#"ulimit -n 128 && exec "$@""#,
        "sh",
        TWILL,
        "run",
        "--rsh",
        &hosts.rsh(),
    ]);
    command.args(["--hosts-group", &format!("n[1-{count}]"), "--stdin", "all"]);
    let job = Running::start(command.args(["sh", "-c", "echo up; read line; echo $line"]));
    (0..count).for_each(|_| drop(job.expect("up")));
    let descriptors = fs::read_dir(format!("/proc/{}/fd", job.pid())).unwrap().count();
    assert_eq!(job.feed(b"done\n".into()).finish().succeeds().lines("done").len(), count);
    descriptors
}

#[test]
fn the_launchers_descriptors_do_not_grow_with_the_hosts() {
    assert_eq!(descriptors_with(100), descriptors_with(32));
}

#[test]
#[ignore = "starts 2,000 processes"]
fn a_thousand_agents_need_no_more_of_the_launchers_descriptors() {
    assert_eq!(descriptors_with(1000), descriptors_with(32));
}
