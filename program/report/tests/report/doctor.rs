//! The problems that an inspection finds, and the differences among nodes.

use twill_report::{
    Diagnosis, Node,
    Severity::{self, Error, Warning},
};
use twill_transport_verbs::{
    device::{Mtu, PortState},
    strict::Adapter,
};

use crate::{
    has,
    machine::{BRIDGE, DEVICE, FUNCTION, Machine},
};

fn table(machine: &Machine) -> String {
    Diagnosis::new(vec![machine.inspect()]).to_table()
}

/// Asserts that `misconfigure` causes exactly this one problem on a healthy machine.
#[track_caller]
fn finds(
    severity: Severity,
    found: &str,
    remedy: &str,
    misconfigure: impl FnOnce(&mut Machine),
) -> Node {
    let mut machine = Machine::healthy();
    misconfigure(&mut machine);
    let node = machine.inspect();
    let [problem] = &node.problems[..] else { panic!("{:#?}", node.problems) };
    let is_right = problem.found.contains(found) && problem.remedy.contains(remedy);
    assert!(is_right && problem.severity == severity, "{problem:#?}");
    node
}

#[test]
fn a_healthy_node_is_described_in_full_and_has_no_problem() {
    let parts = [
        "firmware 22.39.1002",
        "PCIe 16 GT/s x16; the adapter can do 16 GT/s x16",
        "PCI address 0000:3b:00.0",
        "NUMA node 1, near CPUs 8-15",
        "memory 252 GiB",
        "link layer Ethernet",
        "rate 100 Gb/s",
        "MTU 4096 of at most 4096",
        "8 RoCE v1 10.0.1.1",
        "12* RoCE v2 10.0.1.1",
        "chosen because RoCE v2 over IPv4 crosses routers",
        "locked-memory limit unlimited",
        "between nodes verbs",
        "ports in use mlx5_0:1",
        "registration cache off: TWILL_VERBS_REGISTRATION_CACHE is off",
        "pool of queue pairs 256 for one rank, and 256 each for 16 ranks",
        "read if cached, from ",
        "rate of the ports 100 Gb/s",
        "registering a page ",
        "partition key 0xffff (full member)",
        "traffic class 106",
        "0 errors and 0 warnings on 1 node",
    ];
    has(&table(&Machine::healthy()), &parts);
}

#[test]
fn with_no_device_it_says_so_and_describes_the_rest() {
    let mut machine = Machine { locked_memory: Some(64 << 10), ..Machine::bare() };
    machine.set("SLURM_JOB_ID", "7");
    machine.set("PMIX_RANK", "0");
    let parts = ["RDMA devices none", "between nodes tcp", "limit 64 KiB", "by Slurm with PMIx"];
    has(&table(&machine), &parts);
    assert_eq!(machine.inspect().problems, []);
}

#[test]
fn a_bus_below_what_the_adapter_or_its_ports_can_do_is_found() {
    finds(Warning, "16 GT/s x8, and can do 16 GT/s x16", "reseat", |it| {
        it.write(FUNCTION, "current_link_width=8");
    });
    finds(Warning, "8 GT/s x16, and can do 16", "slot gives only 8 GT/s x16", |it| {
        it.write(FUNCTION, "current_link_speed=8 GT/s");
        it.write(BRIDGE, "max_link_speed=8 GT/s");
    });
    finds(Warning, "400 Gb/s of active ports, and its PCIe 16 GT/s x16 carries 252", "bus", |it| {
        it.write(DEVICE, "ports/1/rate=400 Gb/sec (4X NDR)");
    });
}

#[test]
fn a_link_that_the_kernel_does_not_know_is_no_problem() {
    let machine = Machine::healthy();
    machine.write(FUNCTION, "current_link_speed=Unknown|current_link_width=0");
    has(&table(&machine), &["PCIe unknown; the adapter", "0 warnings"]);
}

#[test]
fn what_slows_a_job_is_a_warning() {
    finds(Warning, "NUMA node 1, far from the allowed CPUs 0-1,4", "CPUs 8-15", |it| {
        it.cpus = vec![0, 1, 4];
    });
    finds(Warning, "does not know the NUMA node", "BIOS", |it| it.write(FUNCTION, "numa_node=-1"));
    finds(Warning, "MTU of 1024, and can do 4096", "ip link set ens1 mtu", |it| {
        it.adapter().ports[0].mtu = Mtu::at_most(1024);
    });
    finds(Warning, "limit is 8 MiB", "ulimit -l", |it| it.locked_memory = Some(8 << 20));
    finds(Warning, "key 0x7fff (limited member)", "full member", |it| {
        it.adapter().ports[0].partition_keys = vec![0x7fff];
    });
    finds(Warning, "64 queue pairs (max_qp), which leaves 2 to each of 16", "fewer ranks", |it| {
        it.adapter().queue_pairs = 64;
    });
    finds(Warning, "not cached (registered pages are hidden", "RDMAV_FORK_SAFE", |it| {
        it.variables.clear();
        it.adapter().needs_fork_init = true;
    });
    finds(Warning, "attach is refused", "SYS_PTRACE", |it| it.attaches = false);
    finds(Warning, "attach is refused", "ptrace_scope=1", |it| {
        it.attaches = false;
        it.write("proc/sys/kernel/yama", "ptrace_scope=2");
    });
    finds(Warning, "leaves out verbs", "unset", |it| it.set("TWILL_TRANSPORTS", "shm,tcp"));
    finds(Warning, "4 tasks without PMI", "--mpi=pmi2", |it| it.set("SLURM_STEP_NUM_TASKS", "4"));
    finds(Warning, "PCI 0000:5e:00.0 has no RDMA device", "mlx5_ib", |it| {
        it.write("sys/bus/pci/devices/0000:5e:00.0", "class=0x020700|vendor=0x15b3");
    });
}

#[test]
fn what_keeps_a_job_from_the_adapter_is_an_error_and_leaves_tcp() {
    let nodes = [
        finds(Error, "mlx5_0:1 is DOWN", "cable", |it| {
            it.adapter().ports[0].state = PortState::Down
        }),
        finds(Error, "0 GIDs", "ip address add", |it| it.adapter().ports[0].gids.clear()),
        finds(Error, "limit is 64 KiB", "ulimit -l", |it| it.locked_memory = Some(64 << 10)),
        finds(Error, "GID_INDEX=3", "set one of 1 (", |it| it.set("TWILL_VERBS_GID_INDEX", "3")),
        finds(Error, "names mlx5_9", "it has mlx5_0:1", |it| it.set("TWILL_VERBS_PORTS", "mlx5_9")),
        finds(Error, "libibverbs.so.1 is missing", "rdma-core", |it| it.adapters = None),
        finds(Error, "/dev/infiniband is empty", "ib_uverbs", |it| it.adapters = Some(vec![])),
        finds(Error, "no provider", "ibverbs-providers", |it| {
            it.adapters = Some(vec![]);
            it.write("dev/infiniband", "uverbs0=");
        }),
    ];
    for node in nodes {
        assert_eq!(node.between_nodes.as_deref(), Some("tcp"));
        assert_eq!((node.used_ports().count(), node.devices[0].ports[0].megabits), (0, 100_000));
    }
}

#[test]
fn a_second_port_that_is_down_is_only_a_warning() {
    let node = finds(Warning, "mlx5_0:2 is DOWN", "cable", |it| {
        let mut second = it.adapter().ports[0].clone();
        second.state = PortState::Down;
        it.adapter().ports.push(second);
    });
    assert!(node.used_ports().map(|(_, port)| port.number).eq([1]));
}

#[test]
fn what_an_adapter_lacks_and_a_bond_are_plain_facts() {
    let mut machine = Machine::healthy();
    let adapter = machine.adapter();
    (adapter.shared_receives, adapter.reads_in_flight, adapter.queue_pairs) = (0, 0, 64);
    machine.write("sys/class/net/ens1/bonding", "mode=802.3ad 4|ad_num_ports=2");
    let parts = ["reliable connections none", "receive queue none", "bond members 2", "0 warnings"];
    has(&table(&machine), &parts);
}

/// With a second, slower adapter that is far from the allowed CPUs and has a small MTU.
fn with_standby(key: u16) -> Machine {
    let mut machine = Machine::healthy();
    let (directory, function) =
        ("sys/class/infiniband/irdma0", "sys/class/infiniband/irdma0/device");
    machine.write(directory, "ports/1/rate=25 Gb/sec");
    machine.write(function, "numa_node=0|local_cpulist=0-7|max_link_width=8");
    let directory = machine.root.path().join(directory).display().to_string();
    let mut standby = Adapter { name: "irdma0".into(), directory, ..Adapter::routed_roce(2) };
    standby.ports[0].partition_keys = vec![key];
    machine.adapters.as_mut().unwrap().push(standby);
    machine.cpus = (8..16).collect();
    machine
}

#[test]
fn a_standby_is_shown_and_is_not_compared() {
    has(&table(&with_standby(0xffff)), &["ports in use mlx5_0:1\n", "standby yes", "0 warnings"]);
    let nodes = vec![Machine::healthy().inspect(), with_standby(0xffff).inspect()];
    has(&Diagnosis::new(nodes).to_table(), &["registering a page", "0 warnings"]);
}

#[test]
fn what_two_nodes_will_use_follows_from_all_their_ports_and_keys() {
    let keyed = |mut machine: Machine, key| {
        machine.adapter().ports[0].partition_keys = vec![key];
        machine
    };
    let found = |machines: [Machine; 2]| {
        let nodes = Diagnosis::new(machines.map(|it| it.inspect()).into()).nodes;
        nodes[1].problems.iter().map(|it| format!("{}\n", it.found)).collect::<String>()
    };
    let (healthy, limited) = (Machine::healthy, || keyed(Machine::healthy(), 0x7fff));
    let differs = "the partition is 0x0012, but 0x7fff on 1 other node";
    has(&found([healthy(), keyed(healthy(), 0x8012)]), &[differs, "1 other node use TCP"]);
    has(&found([healthy(), keyed(with_standby(0xffff), 0x8012)]), &[differs, "use a standby"]);
    has(&found([limited(), limited()]), &["use TCP"]);
    assert!(!found([healthy(), limited()]).contains("its pairs"));
    let mut without_tcp = limited();
    without_tcp.set("TWILL_TRANSPORTS", "shm,verbs");
    has(&found([limited(), without_tcp]), &["have no transport"]);
}

#[test]
fn a_setting_that_stops_every_job_does_not_stop_the_inspection() {
    let node =
        finds(Error, "TWILL_TRANSPORT is", "TRANSPORTS", |it| it.set("TWILL_TRANSPORT", "a"));
    assert_eq!(node.between_nodes.as_deref(), Some("verbs"));
    finds(Error, "TIMEOUT=\"soon\"", "correct it", |it| it.set("TWILL_VERBS_TIMEOUT", "soon"));
    finds(Error, "no algorithm", "correct it", |it| it.set("TWILL_COLLECTIVES", "bcast=bush"));
}

#[test]
fn among_many_nodes_the_outliers_are_named_on_one_screen() {
    let node = Machine::healthy().inspect();
    let mut nodes: Vec<_> =
        (1..=200).map(|it| Node { host: format!("n{it}"), ..node.clone() }).collect();
    nodes[6].devices[0].firmware = "22.31.1014".into();
    nodes[8].devices[0].ports[0].megabits = 25_000;
    nodes[9] = Node::unreachable("n10", "no route");
    let report = Diagnosis::new(nodes);
    let table = report.to_table();
    let parts = [
        "mlx5_0 firmware 22.39.1002 n[1-6,8-9,11-200]\n 22.31.1014 n7\n",
        "warning n9 the port's rate is 25 Gb/s, but 100 Gb/s on 198 other nodes",
        "error n10 no answer: no route",
        "1 error and 2 warnings on 200 nodes",
    ];
    has(&table, &parts);
    assert!(!report.has_no_errors() && table.lines().count() < 60, "{table}");
}
