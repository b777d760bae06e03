//! Where `twill run` puts ranks, and what counts as a node.

use tempfile::TempDir;

use crate::{
    contract::Launcher,
    harness::{TWILL, run, script, write_script},
};

#[test]
fn the_bindings_that_are_shown_are_those_that_ranks_get() {
    let show = "echo $PMI_RANK $(sed -n 's/Cpus_allowed_list://p' /proc/self/status)";
    for options in ["--bind-to core", "--bind-to numa", "--map-by numa", "--map-by l3cache"] {
        let options = format!("-n 2 --show-bindings {options}");
        let outcome = run(&mut script(&options, show)).succeeds();
        for (rank, line) in outcome.stderr.lines().enumerate() {
            let cpus = outcome.lines(&format!("{rank} "))[0];
            assert!(line.starts_with(&format!("twill: rank {rank} on ")), "{line}");
            assert!(line.contains(": bound to CPU") && line.contains(&format!(" {cpus} in NUMA")));
        }
        assert_eq!(outcome.stderr.lines().count(), 2);
    }
}

/// The layouts that three ranks, dealt in turn to two hosts, report. Each host is new namespaces,
/// in which `setup` runs with the host as `$0`.
fn layouts_on_hosts_made_by(setup: &str) -> Vec<String> {
    let folder = TempDir::new().unwrap();
    let rsh = format!("{}/rsh", folder.path().display());
    let body = format!(
        r#"cd '{}' && exec unshare --map-root-user --mount --uts --ipc --pid --fork --kill-child \
            --mount-proc sh -ec '{setup}; eval "exec $*"' "$@""#,
        folder.path().display()
    );
    write_script(rsh.as_ref(), &body);
    let words = [TWILL, "run", "--rsh", &rsh, "--hosts", "a:2,b:2", "--map-by", "node"];
    let mut command = Launcher::new(&words).command(3, "layout");
    let outcome = run(command.env("TWILL_TCP_INTERFACE", "lo")).succeeds();
    outcome.lines("layout ").into_iter().map(Into::into).collect()
}

#[test]
#[ignore = "needs user namespaces"]
fn two_kernels_with_one_host_name_are_two_nodes() {
    let setup = "hostname twin; cat /proc/sys/kernel/random/uuid >$0; \
                 mount --bind $0 /proc/sys/kernel/random/boot_id";
    let expected = ["2 nodes, 2 levels, with [0, 2]"; 2];
    assert_eq!(
        layouts_on_hosts_made_by(setup),
        [&expected[..], &["2 nodes, 2 levels, with [1]"]].concat()
    );
}

#[test]
#[ignore = "needs user namespaces"]
fn containers_with_their_own_host_names_are_one_node() {
    assert_eq!(layouts_on_hosts_made_by("hostname $0"), ["1 nodes, 1 levels, with [0, 1, 2]"; 3]);
}
