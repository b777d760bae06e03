//! Other people's launchers, and real ssh. The scripts in `.ci/steps` set each up, and give its
//! command in a variable.

use std::{env, process::Command};

use rustix::process::Signal;

use crate::{
    contract::Launcher,
    harness::{Running, TWILL, await_death, playing, run, twill},
    local::{FAMILY, family},
    validate,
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
fn open_mpi_takes_its_ranks_along_when_killed() {
    let job = Running::start(&mut launcher("OPEN_MPI", "--allow-run-as-root").command(1, "hang"));
    let pid = job.expect("pid ");
    job.signal(Signal::KILL);
    await_death(&[pid]);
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
    let nodes = |outcome: crate::harness::Outcome| -> String {
        outcome.succeeds().lines("rank ").iter().filter_map(|line| line.chars().last()).collect()
    };
    assert_eq!(nodes(srun("-N 2 -m block").run(4, "exchange")), "0011");
    assert_eq!(nodes(srun("-N 2 -m cyclic").run(4, "exchange")), "0101");
    assert_eq!(srun("-N 2").run(4, "engine").succeeds().lines("talked ").len(), 4);
}

#[test]
#[ignore = "needs a running Slurm"]
fn slurm_without_pmi_gets_a_warning() {
    let outcome = launcher("SRUN", "--mpi=none --overcommit").run(2, "exchange").succeeds();
    assert!(outcome.stderr.contains("--mpi=pmi2"), "{outcome:?}");
}

#[test]
#[ignore = "needs a running Slurm with two nodes"]
fn slurm_gives_validate_its_nodes() {
    for (program, options) in [("SALLOC", "-N 2"), ("SRUN", "-N 2 -n 4 --mpi=pmi2")] {
        let mut command = Command::new(given(program));
        command.args(options.split(' ')).args([TWILL, "validate", "--transport", "tcp"]);
        command.args(validate::QUICK.split(' ')).env("TWILL_TCP_INTERFACE", "lo");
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
    run(across().args(playing("quit:3"))).fails(3, "rank 0");
    let job = Running::start(across().args(["sh", "-c", FAMILY]));
    let pids = family(&job, 2);
    job.signal(Signal::KILL);
    await_death(&pids);
}
