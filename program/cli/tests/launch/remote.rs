//! `twill run` through a remote shell.

use std::{fs, process::Command};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{
    contract::Launcher,
    harness::{Running, TWILL, await_death, kill, rank_command, run, twill, write_script},
    local::{WITH_CHILD, pids_with_children},
    wrappers::CLOSING,
};

/// Stands in for ssh: it prints a banner, starts elsewhere with no variables, and gives its words
/// to a shell that it does not replace. The host `down` cannot be reached.
pub const RSH: &str = r#"[ "$1" = down ] && { echo no route >&2; exit 255; }
host=$1; shift; echo Welcome; cd /
env -i PATH=/usr/bin:/bin REACHED="$host" sh -c "$*"; exit $?"#;

pub struct Hosts(pub TempDir);

impl Hosts {
    pub fn new() -> Self {
        let hosts = Self(TempDir::new().unwrap());
        write_script(hosts.rsh().as_ref(), RSH);
        hosts
    }

    pub fn rsh(&self) -> String {
        format!("{}/remote shell", self.0.path().display())
    }

    pub fn script(&self, options: &str, script: &str) -> Command {
        let mut command = twill(options);
        command.args(["--rsh", &self.rsh(), "sh", "-c", script]).current_dir(&self.0);
        command
    }

    fn launcher(&self) -> Launcher {
        Launcher::new(&[TWILL, "run", "--rsh", &self.rsh(), "--hosts", "a,localhost,b"])
    }
}

#[test]
fn hosts_with_one_kernel_are_one_node_and_keep_the_contract() {
    Hosts::new().launcher().keeps_the_contract(&[0; 4]);
}

#[test]
fn worlds_are_spawned_on_the_jobs_hosts_and_on_new_ones() {
    let hosts = Hosts::new();
    hosts.launcher().spawns(2, "");
    hosts.launcher().spawns(1, "c");
    let outcome = hosts.launcher().run(1, "spawn-on:down").succeeds();
    assert!(outcome.lines("answer Refused")[0].contains("host down"), "{outcome:?}");
}

#[test]
fn remote_ranks_join_twice_through_a_wrapper_that_closes_descriptors() {
    let hosts = Hosts::new();
    let body = format!(r#"{CLOSING}; closing "$0" "$@" && closing "$0" "$@""#);
    let mut command = twill("--hosts a,b");
    command.args(["--rsh", &hosts.rsh(), "bash", "-c", &body]).args(rank_command("exchange"));
    assert_eq!(run(&mut command).succeeds().lines("rank 1/2").len(), 2);
}

#[test]
fn ranks_are_mapped_by_slots() {
    let hosts = Hosts::new();
    fs::write(hosts.0.path().join("hosts"), "a slots=2\r\nb\r\n").unwrap();
    for (options, expected) in [
        ("--hosts a,b:2", "0a 1b 2b"),
        ("--hostfile hosts -n 4", "0a 1a 2b 3a"),
        ("-f hosts --ppn 1", "0a 1b"),
        ("--hosts a,b,down -ppn 2 -n 3", "0a 1a 2b"),
    ] {
        let outcome = run(&mut hosts.script(options, "echo $PMI_RANK$REACHED")).succeeds();
        assert_eq!(outcome.lines("").join(" "), expected, "{options}");
    }
}

#[test]
fn arguments_variables_and_the_directory_arrive_intact() {
    let hosts = Hosts::new();
    let awkward = "a  b'\"$(exit 1);`x`*\\\n\u{e9}";
    let mut command = hosts.script("--hosts a", r#"printf '[%s]' "$0" "$1" "$V" "$PWD""#);
    let outcome = run(command.args([awkward, ""]).env("V", awkward)).succeeds();
    let directory = hosts.0.path().canonicalize().unwrap();
    assert_eq!(outcome.stdout, format!("[{awkward}][][{awkward}][{}]\n", directory.display()));
}

#[test]
fn a_host_file_gives_the_remote_shell_a_port_and_a_user() {
    let hosts = Hosts::new();
    write_script(hosts.rsh().as_ref(), r#"echo "$1 $2 $3" >&2; shift 3; eval exec "$*""#);
    fs::write(hosts.0.path().join("hosts"), "localhost port=2222 user=ada\n").unwrap();
    let outcome = run(&mut hosts.script("-f hosts", "true")).succeeds();
    assert_eq!(outcome.stderr, "-p 2222 ada@localhost\n");
}

#[test]
fn only_the_variables_that_are_listed_reach_other_hosts() {
    let hosts = Hosts::new();
    let mut command = hosts.script("--hosts a -genvlist A,C", "echo $A-$B-$REACHED");
    assert_eq!(run(command.envs([("A", "1"), ("B", "2")])).succeeds().stdout, "1--a\n");
}

#[test]
fn excluding_a_variable_sends_none_of_the_logins() {
    let hosts = Hosts::new();
    let mut command = hosts.script("--hosts a -genvexcl B", "echo $A-$B-$DISPLAY");
    let outcome = run(command.envs([("A", "1"), ("B", "2"), ("DISPLAY", ":0")])).succeeds();
    assert_eq!(outcome.stdout, "1--\n");
}

#[test]
fn the_unfinished_line_of_a_lost_host_is_written() {
    let hosts = Hosts::new();
    let body = r#"[ $PMI_RANK = 0 ] || printf 'agent %s\nlast' $PPID; exec sleep 300"#;
    let job = Running::start(&mut hosts.script("--hosts localhost,a --output file=out", body));
    kill(&job.expect("agent "));
    assert_eq!(job.finish().fails(1, "host a").stdout, "last\n");
    let text = fs::read_to_string(hosts.0.path().join("out.1.1.stdout")).unwrap();
    assert!(text.ends_with("\nlast"), "{text:?}");
}

#[test]
fn a_prefix_says_where_twill_is_on_other_hosts() {
    let hosts = Hosts::new();
    let bin = hosts.0.path().join("opt/bin");
    fs::create_dir_all(&bin).unwrap();
    let job = || run(&mut hosts.script("--hosts a --prefix opt", "echo [$FROM]"));
    job().fails(1, "opt/bin/twill\" exists there");
    write_script(&bin.join("mpirun"), "");
    assert!(job().succeeds().stderr.contains("for another MPI library: --prefix"));
    write_script(&bin.join("twill"), &format!(r#"FROM=opt exec '{TWILL}' "$@""#));
    assert_eq!(job().succeeds().stdout, "[opt]\n");
}

#[test]
fn much_input_passes_through_a_remote_rank_unchanged() {
    let hosts = Hosts::new();
    let text: String = (0..400_000).map(|line| format!("line {line}\n")).collect();
    let job = Running::start(&mut hosts.script("--hosts a,b", "cat"));
    assert!(job.feed(text.clone().into()).finish().succeeds().stdout == text);
}

#[test]
fn a_host_that_cannot_be_reached_is_named_and_nothing_starts() {
    let outcome = run(&mut Hosts::new().script("--hosts a,down", "echo started"));
    assert_eq!(outcome.fails(1, "twill: host down: ").stdout, "");
    run(&mut twill("--hosts a --rsh no-such-shell true")).fails(1, "\"no-such-shell\"");
}

#[test]
fn a_remote_shell_that_garbles_the_stream_is_an_error() {
    let hosts = Hosts::new();
    write_script(hosts.rsh().as_ref(), r#"shift; "$@" </dev/null; echo garbage; exec sleep 300"#);
    run(&mut hosts.script("--hosts a", "true")).fails(1, "host a: a message claims");
}

#[test]
fn a_killed_launcher_leaves_nothing_on_other_hosts() {
    let hosts = Hosts::new();
    let job =
        Running::start(&mut hosts.script("--hosts a,b", &WITH_CHILD.replace("$$", "$$ $PPID")));
    let pids = pids_with_children(&job, 2);
    job.signal(Signal::KILL);
    await_death(&pids);
}

#[test]
fn a_killed_agent_ends_the_job_and_leaves_nothing() {
    let hosts = Hosts::new();
    let job =
        Running::start(&mut hosts.script("--hosts a,b", &WITH_CHILD.replace("$$", "$PPID $$")));
    let pids = pids_with_children(&job, 2);
    kill(&pids[0]);
    job.finish().fails(1, "was lost");
    await_death(&pids);
}

#[test]
fn a_fault_tolerant_job_gives_up_an_unresponsive_host() {
    let hosts = Hosts::new();
    write_script(hosts.rsh().as_ref(), r#"shift; eval exec "$*""#);
    let options = "--fault-tolerant -x TWILL_HOST_TIMEOUT=2 --hosts a";
    let job = Running::start(&mut hosts.script(options, "kill -STOP $PPID; exec sleep 300"));
    job.finish().fails(1, "host a: it has been silent for 2s");
}

#[test]
fn a_host_kills_its_ranks_when_the_launcher_of_a_fault_tolerant_job_is_unresponsive() {
    let hosts = Hosts::new();
    let options = "--fault-tolerant -x TWILL_HOST_TIMEOUT=3 --hosts a";
    let job = Running::start(&mut hosts.script(options, "echo pid $$; exec sleep 300"));
    let pid = job.expect("pid ");
    job.signal(Signal::STOP);
    await_death(&[pid]);
    job.signal(Signal::CONT);
    job.finish().fails(1, "the launcher is silent");
}
