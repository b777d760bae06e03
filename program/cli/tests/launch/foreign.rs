//! Other people's launchers, and real ssh. The scripts in `.ci/steps` set each up, and give its
//! command in a variable.

use std::{
    collections::BTreeSet,
    env,
    io::{Read, Write},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixStream},
    },
    process::Command,
    time::Duration,
};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{
    contract::Launcher,
    harness::{Outcome, Running, TWILL, await_death, kill, rank_command, run, twill, write_script},
    local::{WITH_CHILD, pids_with_children},
    stuck::{pids, report_with, stop, stuck},
    tree, validate,
};

fn given(variable: &str) -> String {
    env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; see .ci/steps"))
}

fn launcher(variable: &str, options: &str) -> Launcher {
    Launcher::new(&format!("{} {options}", given(variable)).split_whitespace().collect::<Vec<_>>())
}

#[test]
#[ignore = "needs MPICH's mpiexec"]
fn hydra_launches_and_spawns() {
    launcher("HYDRA", "").keeps_the_contract(&[0; 3]);
    launcher("HYDRA", "").spawns(2, "");
    launcher("HYDRA", "").shares_domains();
}

#[test]
#[ignore = "needs MPICH's mpiexec"]
fn hydra_says_where_the_ranks_are() {
    launcher("HYDRA", "-launcher fork -hosts a:2,b:2").keeps_the_contract(&[0, 0, 1, 1]);
}

#[test]
#[ignore = "needs Open MPI's mpirun"]
fn open_mpi_launches_and_spawns() {
    let launcher = launcher("OPEN_MPI", "--allow-run-as-root --oversubscribe");
    launcher.keeps_the_contract(&[0; 3]);
    launcher.spawns(2, "");
    launcher.shares_domains();
    let unloadable = run(launcher.command(1, "exchange").env("TWILL_PMIX_LIBRARY", "/no/such.so"));
    assert!(unloadable.stderr.contains("/no/such.so"), "{unloadable:?}");
}

#[test]
#[ignore = "needs Open MPI's mpirun"]
fn open_mpi_ranks_end_when_mpirun_is_killed() {
    let job = Running::start(&mut launcher("OPEN_MPI", "--allow-run-as-root").command(1, "hang"));
    let pid = job.expect("pid ");
    job.signal(Signal::KILL);
    await_death(&[pid]);
}

#[test]
fn a_rank_ends_when_pmix_3_has_lost_its_server() {
    let folder = TempDir::new().unwrap();
    let (source, library) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/launch/pmix3.c"),
        folder.path().join("pmix.so"),
    );
    run(Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&library)).succeeds();
    let words = rank_command("hang");
    let mut rank = Command::new(&words[0]);
    rank.args(&words[1..]).envs([("PMIX_NAMESPACE", "job"), ("PMIX_RANK", "0")]);
    run(rank.env("TWILL_PMIX_LIBRARY", library)).fails(101, "lost the launcher: PMIx reports -101");
}

#[test]
#[ignore = "needs a running Slurm with two nodes"]
fn slurm_launches_over_pmi2() {
    slurm_launches("pmi2");
}

#[test]
#[ignore = "needs a running Slurm with two nodes"]
fn slurm_launches_over_pmix() {
    slurm_launches("pmix");
}

fn slurm_launches(plugin: &str) {
    let srun = |options| launcher("SRUN", &format!("--mpi={plugin} --overcommit {options}"));
    srun("-N 1").keeps_the_contract(&[0; 3]);
    srun("-N 1").spawns(2, "");
    let nodes = |outcome: Outcome| -> String {
        outcome.succeeds().lines("rank ").iter().filter_map(|line| line.chars().last()).collect()
    };
    assert_eq!(nodes(srun("-N 2 -m block").run(4, "exchange")), "0011");
    assert_eq!(nodes(srun("-N 2 -m cyclic").run(4, "exchange")), "0101");
    assert_eq!(srun("-N 2").run(4, "engine").succeeds().lines("talked ").len(), 4);
}

/// Runs `script` as a batch job with these options of `sbatch`, and with `$TWILL` and `$RANK` set.
fn batch(options: &str, script: &str) -> Outcome {
    let folder = TempDir::new().unwrap();
    write_script(&folder.path().join("job"), script);
    let mut command = Command::new("sbatch");
    command
        .args(["--wait", "--quiet", "--partition=all", "--output=out", "--error=err"])
        .args(options.split(' '));
    let rank = rank_command("engine").join(" ");
    let status =
        run(command.arg("job").env("TWILL", TWILL).env("RANK", rank).current_dir(&folder)).status;
    let [stdout, stderr] =
        ["out", "err"].map(|it| std::fs::read_to_string(folder.path().join(it)).unwrap());
    Outcome { status, stdout, stderr }
}

#[test]
#[ignore = "needs a running Slurm with four nodes"]
fn slurm_gives_a_batch_script_its_hosts_and_starts_the_agents_in_one_step() {
    let script = r#"set -e; export TWILL_LAUNCH_FANOUT=2
        show='echo $0 $PMI_RANK $(hostname) $SLURMD_NODENAME $SLURM_STEP_ID $SLURM_NTASKS'
        $TWILL run sh -c "$show" all
        $TWILL run -n 2 --pernode --nolocal sh -c "$show" some
        $TWILL run $RANK
        $TWILL run --hosts n3 sh -c 'exit 7'"#;
    let outcome =
        batch("--nodes=4 --ntasks-per-node=2 --cpus-per-task=2", script).fails(7, "rank 0 on n3");
    let place = |rank| format!("{rank} n{0} n{0} 0 8", 1 + rank / 2);
    assert_eq!(outcome.lines("all "), Vec::from_iter((0..8).map(place)));
    assert_eq!(outcome.lines("some "), ["0 n2 n2 1 8", "1 n3 n3 1 8"]);
    assert_eq!(outcome.lines("talked ").len(), 8);
    assert_eq!(outcome.lines("talked 0 by "), ["shm"]);
    assert_eq!(outcome.lines("talked 7 by "), ["tcp"]);
}

#[test]
#[ignore = "needs a running Slurm"]
fn slurm_signals_reach_the_ranks_on_every_node_and_one_node_needs_no_step() {
    let script = r#"$TWILL run sh -c 'trap "echo signalled $PMI_RANK; exit 0" USR1; touch up$PMI_RANK; sleep 300 & wait' &
        until [ -e up0 ] && [ -e up1 ]; do sleep 0.1; done
        scancel --signal=USR1 $SLURM_JOB_ID; wait $!"#;
    assert_eq!(batch("--nodes=2 --ntasks=2", script).succeeds().lines("signalled "), ["0", "1"]);
    let alone = batch("--nodes=1 --ntasks=2", "$TWILL run sh -c 'echo step ${SLURM_STEP_ID-none}'");
    assert_eq!(alone.succeeds().lines("step "), ["none"; 2]);
}

/// `twill run` in a shell from `salloc`, with a chain of four agents.
fn in_allocation(options: &str) -> Command {
    let mut command = Command::new(given("SALLOC"));
    command
        .args(["--quiet", "--partition=all", "--nodes=4", "--ntasks=4", TWILL, "run"])
        .args(options.split_whitespace());
    command.env("TWILL_LAUNCH_FANOUT", "1");
    command
}

#[test]
#[ignore = "needs a running Slurm with four nodes"]
fn slurm_jobs_outlive_an_agent_in_the_middle_of_the_tree() {
    let job = Running::start(in_allocation("--fault-tolerant").args(rank_command("survive")));
    kill(&tree::agents(&job, 4)[1]);
    assert_eq!(job.finish().succeeds().lines("survived "), ["0", "2", "3"]);
}

#[test]
#[ignore = "needs a running Slurm with four nodes"]
fn slurm_leaves_nothing_of_a_job_that_is_cancelled_or_whose_launcher_is_killed() {
    for kills_launcher in [false, true] {
        let body = format!("echo job $SLURM_JOB_ID; {}", WITH_CHILD.replace("$$", "$$ $PPID"));
        let job = Running::start(in_allocation("").args(["sh", "-c", &body]));
        let (id, pids) = (job.expect("job "), pids_with_children(&job, 4));
        if kills_launcher {
            let children = format!("/proc/{0}/task/{0}/children", job.pid());
            kill(std::fs::read_to_string(children).unwrap().trim());
        } else {
            run(Command::new("scancel").arg(id)).succeeds();
        }
        await_death(&pids);
        job.finish();
    }
}

#[test]
#[ignore = "needs a running Slurm with two nodes"]
fn slurm_ranks_in_an_arbitrary_order_find_their_nodes() {
    let srun = launcher("SRUN", "--mpi=pmi2 --overcommit -m arbitrary -w n1,n2,n2,n1");
    let outcome = srun.run(4, "exchange").succeeds();
    assert_eq!(
        String::from_iter(outcome.lines("rank ").iter().filter_map(|it| it.chars().last())),
        "0110"
    );
}

#[test]
#[ignore = "needs a running Slurm"]
fn slurm_without_pmi_is_refused() {
    let outcome = launcher("SRUN", "--mpi=none --overcommit").run(2, "exchange");
    assert!(outcome.status != Some(0) && outcome.stderr.contains("--mpi=pmi2"), "{outcome:?}");
}

#[test]
#[ignore = "needs a running Slurm with two nodes"]
fn slurm_gives_validate_its_nodes() {
    for (program, options) in [("SALLOC", "-N 2"), ("SRUN", "-N 2 -n 4 --mpi=pmi2")] {
        let mut command = Command::new(given(program));
        command.args(options.split(' ')).args([TWILL, "validate", "--transport", "tcp"]);
        command.args(validate::QUICK.split(' '));
        let report = validate::report(run(&mut command), 0);
        assert!(report.nodes.iter().map(|node| &node.host).eq(["n1", "n2"]), "{program}");
        assert_eq!(report.pairs.len(), 2);
    }
}

#[test]
#[ignore = "needs two hosts and a remote shell"]
fn a_real_remote_shell_launches_spawns_and_leaves_nothing() {
    let (rsh, hosts) = (given("RSH"), given("HOSTS"));
    let launcher = Launcher::new(&[TWILL, "run", "--rsh", &rsh, "--hosts", &hosts]);
    launcher.keeps_the_contract(&[0; 3]);
    launcher.spawns(2, "");
    let expected = format!("by {}", given("TRANSPORT"));
    assert_eq!(launcher.run(2, "engine").succeeds().lines("talked 0 "), [expected]);
    let across = || {
        let mut command = twill(&format!("--hosts {hosts}"));
        command.args(["--rsh", &rsh]);
        command
    };
    run(across().args(rank_command("quit:3"))).fails(3, "rank 0");
    let job = Running::start(across().args(["sh", "-c", WITH_CHILD]));
    let pids = pids_with_children(&job, 2);
    job.signal(Signal::KILL);
    await_death(&pids);
}

#[test]
#[ignore = "needs two hosts and a remote shell"]
fn a_real_remote_shell_reaches_a_host_again_whose_parent_was_killed() {
    let mut command =
        twill(&format!("--fault-tolerant -x TWILL_LAUNCH_FANOUT=1 --hosts {}", given("HOSTS")));
    let job = Running::start(command.args(["--rsh", &given("RSH")]).args(rank_command("survive")));
    kill(&tree::agents(&job, 2)[0]);
    assert_eq!(job.finish().succeeds().lines("survived "), ["1"]);
}

/// Starts a chain of four ranks on two nodes, and stops the third. Gives the job and its ranks.
fn stuck_job(launcher: &Launcher) -> (Running, Vec<String>) {
    let job = Running::start(&mut launcher.command(4, "stuck:chain"));
    let pids = pids(&job, 4);
    stop(&pids[2]);
    (job, pids)
}

/// No rank of the second node replies to a query.
const STUCK_REPORT: [&str; 4] = [
    "4 ranks on 2 hosts",
    "from rank 1, tag 3, on halo",
    "rank 2 is stopped by a signal",
    "rank 3 is outside MPI",
];

fn end((job, pids): (Running, Vec<String>)) {
    pids.iter().for_each(|pid| kill(pid));
    job.finish();
}

#[test]
#[ignore = "needs a running Slurm with two nodes"]
fn slurm_jobs_say_why_they_are_stuck() {
    for plugin in ["pmi2", "pmix"] {
        let job =
            stuck_job(&launcher("SRUN", &format!("--mpi={plugin} --overcommit -N 2 -m block")));
        let variables = std::fs::read_to_string(format!("/proc/{}/environ", job.1[0])).unwrap();
        let id = variables.split('\0').find_map(|it| it.strip_prefix("SLURM_JOB_ID=")).unwrap();
        // Where no rank can be seen, as on a login node.
        let login = given("LOGIN_NODE");
        let query = |arguments: &[&str]| {
            let mut words = login.split_whitespace();
            run(Command::new(words.next().unwrap())
                .args(words)
                .args([TWILL, "stuck"])
                .args(arguments))
        };
        assert_eq!(query(&["--list"]).succeeds().stdout, "");
        report_with(|| query(&[id]), &STUCK_REPORT);
        end(job);
    }
}

#[test]
#[ignore = "needs tools/netns-cluster"]
fn cluster_jobs_are_asked_through_their_launcher_or_a_remote_shell() {
    let job = stuck_job(&launcher("CLUSTER", "--hosts node0:2,node1:2"));
    report_with(|| stuck(&[&job.1[0]]), &STUCK_REPORT);
    // The launcher is not on this node, and the ranks that are here say where the others are.
    let from_node1 = || {
        run(Command::new("node-sh").args(["node1", TWILL, "stuck", "--rsh", "node-sh", &job.1[3]]))
    };
    report_with(from_node1, &STUCK_REPORT);
    end(job);
}

#[test]
#[ignore = "needs tools/netns-cluster and MPICH's mpiexec"]
fn cluster_jobs_of_hydra_are_asked_through_a_remote_shell() {
    let options = "-launcher rsh -launcher-exec /run/bin/node-sh -hosts node0:2,node1:2";
    let job = stuck_job(&launcher("HYDRA", options));
    report_with(|| stuck(&["--rsh", "node-sh", &job.1[0]]), &STUCK_REPORT);
    report_with(|| stuck(&["--rsh", "false", &job.1[0]]), &["ranks 2-3 are out of reach"]);
    end(job);
}

#[test]
#[ignore = "needs tools/netns-cluster"]
fn cluster_jobs_are_proved_deadlocked_only_with_nothing_in_flight() {
    let across = launcher("CLUSTER", "--hosts node0,node2");
    across.run(2, "stuck:scope").fails(124, "twill: deadlock");
    // Both ranks sleep while a message is in flight on a slow link.
    let throttle = "qdisc add dev eth0 root tbf rate 16kbit burst 1600 latency 60s";
    run(Command::new("node-sh").args(["node2", "tc", throttle])).succeeds();
    across.run(2, "stuck:crawl").succeeds();
}

#[test]
#[ignore = "needs root"]
fn root_alone_may_ask_a_job_of_roots() {
    let job = Running::start(twill("-n 2").args(rank_command("stuck:chain")));
    // Until its ranks have printed their ids, there may be no job to find.
    pids(&job, 2);
    let report = report_with(|| stuck(&[]), &["in recv"]);
    let id = report.split(' ').nth(1).unwrap();
    let sockets = std::fs::read_to_string("/proc/net/unix").unwrap();
    let names = sockets.lines().filter_map(|line| line.split_once(" @")).map(|(_, name)| name);
    let listeners = BTreeSet::from_iter(names.filter(|name| name.contains(id)));
    let answers = |user| {
        let query = |name: &&&str| {
            let mut socket =
                UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
            socket.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
            let look = [1, 0, 0, 0, 0, 0, 0, 0, 0];
            socket.write_all(&look).and_then(|()| socket.read_exact(&mut [0])).is_ok()
        };
        let as_user = || {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(user)).unwrap();
            listeners.iter().filter(query).count()
        };
        std::thread::scope(|scope| scope.spawn(as_user).join().unwrap())
    };
    // The launcher and the rank that is in MPI.
    assert_eq!([0, 65534].map(answers), [2, 0]);
    drop(job);
}
