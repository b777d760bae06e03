//! Which ports and GIDs are chosen, and the errors when none is usable.

use std::{fs, net::Ipv6Addr};

use tempfile::TempDir;
use twill_transport::{Error, settings::Settings};
use twill_transport_verbs::{
    Options,
    device::{Gid, PortState},
    open_with,
    select::{Chosen, Preference, Survey},
    strict::{Adapter, Fabric},
};

use crate::process::{Process, assert_mentions, identity, options};

fn set(name: &str, value: &str) -> Options {
    Options { locked_memory: None, ..Options::new(&Settings::from_vars([(name, value)]).unwrap()) }
}

/// Each chosen port with its GID's index, as `ib0:1/0`. A standby is in parentheses.
fn choice(adapters: Vec<Adapter>, options: &Options) -> String {
    let fabric = Fabric::default();
    let survey = Survey::take(&fabric.host(|_| adapters).library(), options).unwrap();
    let chosen = survey.choose().unwrap();
    let describe = |it: &Chosen<'_>| {
        let port = format!("{}/{}", it.candidate, it.setup.entry.index);
        if it.is_standby { format!("({port})") } else { port }
    };
    chosen.iter().map(describe).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_unusable(adapter: Adapter, options: &Options, parts: &[&str]) {
    let fabric = Fabric::default();
    let opened = open_with(&fabric.host(|_| vec![adapter]).library(), identity(0), options);
    let Err(Error::Unusable { reason, .. }) = opened else { panic!("it is not unusable") };
    assert!(parts.iter().all(|part| reason.contains(part)), "{reason:?} lacks one of {parts:?}");
}

#[test]
fn gids_are_taken_in_order_of_reach_from_a_sparse_table() {
    let fabric = Fabric::default();
    let mut adapter = Adapter::routed_roce(1);
    let mut self_assigned = adapter.ports[0].gids[4];
    self_assigned.index = 3;
    self_assigned.gid = Gid("::ffff:169.254.3.4".parse::<Ipv6Addr>().unwrap().octets());
    adapter.ports[0].gids.push(self_assigned);
    use Preference::*;
    for due in [(12, RoutableIpv4), (5, RoutableIpv6), (2, LinkLocal), (3, LinkLocal), (1, RoceV1)]
    {
        let survey = Survey::take(&fabric.host(|_| vec![adapter.clone()]).library(), &options());
        let taken = survey.unwrap().ports[0].verdict.clone().unwrap();
        assert_eq!((taken.entry.index, taken.reason), due);
        adapter.ports[0].gids.retain(|entry| entry.index != due.0);
    }
}

#[test]
fn infiniband_comes_before_roce_and_only_active_ports_count() {
    let (roce, mut infiniband) = (Adapter::routed_roce(1), Adapter::small_infiniband(1));
    assert_eq!(
        choice(vec![roce.clone(), infiniband.clone()], &options()),
        "ib0:1/0 ib0:2/0 (roce0:1/12)"
    );
    infiniband.ports[0].state = PortState::Down;
    assert_eq!(choice(vec![roce.clone(), infiniband.clone()], &options()), "ib0:2/0 (roce0:1/12)");
    infiniband.ports[1].state = PortState::Init;
    assert_eq!(choice(vec![roce, infiniband], &options()), "roce0:1/12");
}

/// A RoCE adapter with these files in `sysfs`, whose names are relative to its directory.
fn with_files(sysfs: &TempDir, name: &str, files: &[(&str, &str)]) -> Adapter {
    let directory = sysfs.path().join("infiniband").join(name);
    for (file, text) in files {
        fs::create_dir_all(&directory).unwrap();
        fs::create_dir_all(directory.join(file).parent().unwrap()).unwrap();
        fs::write(directory.join(file), format!("{text}\n")).unwrap();
    }
    Adapter {
        name: name.into(),
        directory: directory.display().to_string(),
        ..Adapter::routed_roce(1)
    }
}

fn placed(sysfs: &TempDir, adapters: &[(&str, u32)]) -> Vec<Adapter> {
    let adapter = |(index, (cpus, rate)): (usize, &(&str, u32))| {
        let files = [("device/local_cpulist", *cpus), ("ports/1/rate", &format!("{rate} Gb/sec"))];
        with_files(sysfs, &format!("hca{index}"), &files)
    };
    adapters.iter().enumerate().map(adapter).collect()
}

#[test]
fn the_fastest_device_is_taken_and_among_equals_the_nearest() {
    let sysfs = tempfile::tempdir().unwrap();
    let adapters = placed(&sysfs, &[("0-3,8-11", 100), ("4-7,12", 100), ("13", 25)]);
    let on = |cpus: &[usize]| {
        choice(adapters.clone(), &Options { cpus: cpus.into(), ..options() }).replace(":1/12", "")
    };
    assert_eq!([on(&[9]), on(&[12])], ["hca0 (hca1) (hca2)", "hca1 (hca0) (hca2)"]);
    assert_eq!([on(&[0, 4]), on(&[13])], ["hca0 hca1 (hca2)"; 2]);
}

#[test]
fn the_ranks_of_a_socket_spread_over_its_ports_and_all_keep_the_first_port() {
    let sysfs = tempfile::tempdir().unwrap();
    let adapters =
        placed(&sysfs, &[("0", 200), ("0", 200), ("1", 200), ("1", 200), ("1", 200), ("1", 200)]);
    for stride in [1, 2, 4] {
        let of = |local_rank| {
            choice(adapters.clone(), &Options { cpus: vec![1], local_rank, ..options() })
        };
        let choices: Vec<_> = (0..8).map(|index| of(index * stride)).collect();
        let count =
            |port| choices.iter().filter(|it| it.starts_with(&format!("hca{port}"))).count();
        assert_eq!([2, 3, 4, 5].map(count), [2; 4], "{choices:?}");
        assert!(choices.iter().all(|it| it.contains("(hca0")), "{choices:?}");
    }
}

#[test]
fn a_full_member_key_is_taken_unless_a_partition_is_set() {
    let key = |keys: &[u16], options: &Options| {
        let (fabric, mut adapter) = (Fabric::default(), Adapter::small_infiniband(1));
        adapter.ports[0].partition_keys = keys.into();
        let survey = Survey::take(&fabric.host(|_| vec![adapter]).library(), options).unwrap();
        survey.ports[0].verdict.clone().map(|setup| (setup.partition_index, setup.partition.0))
    };
    assert_eq!(key(&[0x7fff, 0x8000, 0x8012, 0x8013], &options()), Ok((2, 0x8012)));
    assert_eq!(key(&[0, 0x7fff], &options()), Ok((1, 0x7fff)));
    for typed in ["0x8013", "0X13", "13"] {
        assert_eq!(
            key(&[0xffff, 0x13, 0x8013], &set("TWILL_VERBS_PARTITION", typed)),
            Ok((2, 0x8013))
        );
    }
    let error = key(&[0xffff], &set("TWILL_VERBS_PARTITION", "0x8013")).unwrap_err();
    assert_mentions(&error, &["not in partition 0x0013", "0xffff (full member)"]);
}

#[test]
fn roce_v2_takes_the_configured_traffic_class_or_else_the_lossless_one() {
    let sysfs = tempfile::tempdir().unwrap();
    let configured = with_files(&sysfs, "hca0", &[("tc/1/traffic_class", "Global tclass=162")]);
    let class = |adapter: Adapter, options: &Options| {
        let fabric = Fabric::default();
        let survey = Survey::take(&fabric.host(|_| vec![adapter]).library(), options).unwrap();
        survey.ports[0].verdict.clone().unwrap().traffic_class
    };
    let adapters = [Adapter::routed_roce(1), configured.clone(), Adapter::small_infiniband(1)];
    assert_eq!(adapters.map(|adapter| class(adapter, &options())), [106, 162, 0]);
    assert_eq!(class(configured, &set("TWILL_VERBS_TRAFFIC_CLASS", "0")), 0);
}

#[test]
fn a_bond_gets_a_queue_pair_for_each_active_member() {
    for (mode, queue_pairs) in [("802.3ad 4", 2), ("active-backup 1", 1)] {
        let (sysfs, fabric) = (tempfile::tempdir().unwrap(), Fabric::default());
        let files = [
            ("ports/1/gid_attrs/ndevs/12", "bond0"),
            ("../../net/bond0/bonding/mode", mode),
            ("../../net/bond0/bonding/ad_num_ports", "2"),
        ];
        let mut a = Process::new(&fabric, |_| with_files(&sysfs, "bond", &files));
        let mut b = Process::new(&fabric, Adapter::routed_roce);
        let _link = a.busy_link(&mut b);
        assert_eq!([a.queue_pairs(), b.queue_pairs()], [1 + queue_pairs; 2]);
    }
}

#[test]
fn ports_and_the_gid_can_be_set() {
    let both = vec![Adapter::routed_roce(1), Adapter::small_infiniband(1)];
    let ports = set("TWILL_VERBS_PORTS", "ib0:2, roce0,ib0");
    assert_eq!(choice(both, &ports), "ib0:2/0 roce0:1/12 ib0:1/0");
    assert_eq!(
        choice(vec![Adapter::routed_roce(1)], &set("TWILL_VERBS_GID_INDEX", "8")),
        "roce0:1/8"
    );
    for bad in ["ib0:", ":1", "ib0:0", "ib0:x", "ib0,,ib1"] {
        assert!(Settings::from_vars([("TWILL_VERBS_PORTS", bad)]).is_err(), "{bad}");
    }
}

#[test]
fn the_service_level_and_traffic_class_are_on_every_route() {
    let (fabric, options) =
        (Fabric::default(), Options { service_level: 3, traffic_class: Some(96), ..options() });
    let [mut a, mut b] = [(); 2].map(|()| Process::with(&fabric, Adapter::routed_roce, &options));
    let _link = a.busy_link(&mut b);
    assert_eq!([a.host.counters().classes, b.host.counters().classes], [[(3, 96); 2]; 2]);
}

#[test]
fn each_fault_comes_with_what_was_found_what_is_needed_and_the_remedy() {
    let (roce, infiniband) = (Adapter::routed_roce(1), Adapter::small_infiniband(1));
    let low = Options { locked_memory: Some(64 << 10), ..options() };
    assert_unusable(
        roce.clone(),
        &low,
        &["is 64 KiB", "2048 KiB is needed", "ulimit -l unlimited"],
    );

    let mut down = infiniband.clone();
    (down.ports[0].state, down.ports[1].state) = (PortState::Down, PortState::Init);
    assert_unusable(
        down,
        &options(),
        &["ib0:1 is DOWN and must be ACTIVE", "cable", "ib0:2 is INIT", "opensm"],
    );

    let mut bare = roce.clone();
    bare.ports[0].gids.clear();
    assert_unusable(bare, &options(), &["roce0:1 has 0 GIDs and needs 1", "ip address add"]);
    assert_unusable(
        roce,
        &set("TWILL_VERBS_GID_INDEX", "4"),
        &["INDEX=4", "12 (10.0.1.1, RoCE v2)"],
    );
    assert_unusable(
        infiniband,
        &set("TWILL_VERBS_PORTS", "ib0:3"),
        &["names ib0:3", "has ib0:1, ib0:2"],
    );
}
