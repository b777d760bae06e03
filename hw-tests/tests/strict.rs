//! The checks behind `twill validate`, on the strict device: without defects, and then with each
//! defect.

use std::{fs, sync::mpsc, thread, time::Duration};

use twill_hw_tests::{
    CheckError, Result, TestPort,
    conformance::CHECKS,
    counters::{self, CounterKind},
    reach,
    speed::{self, Exchange},
};
use twill_transport::settings::Settings;
use twill_transport_verbs::{
    Options,
    select::Survey,
    strict::{Adapter, Defect, Fabric, Host},
};

/// The strict device completes a request when it is posted, so one thread never needs to wait.
const AT_ONCE: Duration = Duration::from_millis(1);
const LONG: Duration = Duration::from_secs(60);

fn test_ports(host: &Host, timeout: Duration) -> Vec<TestPort> {
    let (library, options) = (host.library(), Options::new(&Settings::default()));
    library.protect_from_fork().unwrap();
    let survey = Survey::take(&library, &options).unwrap();
    survey.choose().unwrap().iter().map(|it| TestPort::new(it, &options, timeout)).collect()
}

fn add(fabric: &Fabric, adapter: fn(u16) -> Adapter) -> Host {
    fabric.host(|number| vec![adapter(number)])
}

fn run(fabric: &Fabric, host: &Host, name: &str) -> Result<String> {
    let check = CHECKS.iter().find(|check| check.name == name).unwrap();
    let outcome = check.run(&test_ports(host, AT_ONCE)[0]);
    let on_purpose = match name {
        "queue-pair states" => "goes through its states in order",
        "completion-queue overrun" => "never overruns",
        _ => "no other check breaks a rule",
    };
    let violations = fabric.take_violations();
    assert!(violations.iter().all(|rule| rule.contains(on_purpose)), "{name}: {violations:?}");
    outcome
}

#[test]
fn healthy_adapters_pass_every_check_that_they_support() {
    let fabric = Fabric::default();
    fabric.delay_writes();
    let unshared = |number| Adapter { shared_receives: 0, ..Adapter::routed_roce(number) };
    let plain = |number| Adapter { atomics: false, ..Adapter::routed_roce(number) };
    for (adapter, lacks) in [
        (Adapter::small_infiniband as fn(u16) -> Adapter, ""),
        (Adapter::small_infiniband, "inline boundary"),
        (Adapter::small_infiniband, ""),
        (Adapter::routed_roce, ""),
        (plain, "atomics under contention"),
        (unshared, "shared receive queue"),
    ] {
        let host = add(&fabric, adapter);
        for check in CHECKS {
            match run(&fabric, &host, check.name) {
                Ok(_) if check.name != lacks => {}
                Err(CheckError::Skipped(_)) if check.name == lacks => {}
                other => panic!("{}: {other:?}", check.name),
            }
        }
    }
}

fn connectionless(number: u16) -> Adapter {
    Adapter { reads_in_flight: 0, ..Adapter::routed_roce(number) }
}

fn with_key<const KEY: u16>(number: u16) -> Adapter {
    let mut adapter = Adapter::routed_roce(number);
    adapter.ports[0].partition_keys = vec![KEY];
    adapter
}

#[test]
fn what_a_port_cannot_do_is_skipped_with_the_reason() {
    let fabric = Fabric::default();
    let (connectionless, limited) =
        (add(&fabric, connectionless), add(&fabric, with_key::<0x7fff>));
    for name in CHECKS.map(|check| check.name) {
        let skips = |host, why| matches!(run(&fabric, host, name), Err(CheckError::Skipped(it)) if it.contains(why));
        assert_eq!(skips(&connectionless, "no reliable connections"), name != "datagrams");
        assert!(skips(&limited, "limited member"), "{name}");
    }
    run(&fabric, &connectionless, "datagrams").unwrap();
}

#[test]
fn every_check_fails_on_an_adapter_with_its_defect() {
    let cases = [
        ("queue-pair states", Defect::SkipsStates, "INIT to RTS was accepted"),
        ("send and receive", Defect::FlipsBit(4096), "send of 4097 bytes: at offset 4096"),
        ("immediate data", Defect::DropsImmediate, "Some(0), and should be Some(1020304)"),
        ("scatter-gather", Defect::SwapsSegments, "a gathered send"),
        ("inline boundary", Defect::CorruptsFullInline, "256 of at most 256 bytes: at offset 255"),
        ("MTU boundaries", Defect::CorruptsShortTail, "MTU of 256: a send of 257 bytes"),
        ("unaligned buffers", Defect::RoundsAddresses, "from 0 to 1 bytes past"),
        ("RDMA write", Defect::FlipsBit(65_538), "write of 65539 bytes: at offset 65538"),
        ("RDMA read", Defect::FlipsBit(0), "(1 bit differs)"),
        ("atomics under contention", Defect::LosesUpdates, "must be fetched once"),
        ("shared receive queue", Defect::MisnamesReceiver, "is reported for 0"),
        ("datagrams", Defect::IgnoresQueueKeys, "wrong queue key"),
        ("completion events", Defect::NeverNotifies, "gave no event"),
        ("bad key", Defect::IgnoresKeys, "REM_ACCESS_ERR: it succeeded"),
        ("region overrun", Defect::IgnoresKeys, "REM_ACCESS_ERR: it succeeded"),
        ("receive overrun", Defect::CutsLongMessages, "it succeeded"),
        ("receive overrun status", Defect::MisreportsOverrun, "should get REM_INV_REQ_ERR"),
        ("receiver not ready", Defect::DropsWhenNotReady, "RNR_RETRY_EXC_ERR: it succeeded"),
        ("completion-queue overrun", Defect::HidesOverrun, "no CQ_ERR event came"),
    ];
    assert_eq!(cases.map(|(name, ..)| name), CHECKS.map(|check| check.name));
    for (name, defect, message) in cases {
        let fabric = Fabric::default();
        fabric.inject_defect(defect);
        let outcome = run(&fabric, &add(&fabric, Adapter::routed_roce), name);
        let Err(CheckError::Failed(why) | CheckError::Corrupt(why)) = outcome else {
            panic!("{name}: {outcome:?}")
        };
        assert!(why.contains(message), "{name}: {why}");
    }
}

#[test]
fn an_adapter_that_completes_nothing_fails_instead_of_hanging() {
    let fabric = Fabric::default();
    fabric.pause(true);
    let outcome = run(&fabric, &add(&fabric, Adapter::routed_roce), "RDMA read");
    assert!(outcome.unwrap_err().to_string().contains("no completion came in 1ms"));
}

/// Runs `side` on two hosts at once, and returns the leader's result and then the other's.
fn between<T: Send>(
    fabric: &Fabric,
    adapter: fn(u16) -> Adapter,
    side: impl Fn(&TestPort, bool, Exchange<'_>) -> T + Sync,
) -> [T; 2] {
    among(fabric, [adapter; 2], LONG, |ports, leads, exchange| side(&ports[0], leads, exchange))
}

/// The same with an adapter for each host, and all its ports.
fn among<T: Send>(
    fabric: &Fabric,
    adapters: [fn(u16) -> Adapter; 2],
    timeout: Duration,
    side: impl Fn(&[TestPort], bool, Exchange<'_>) -> T + Sync,
) -> [T; 2] {
    let ((to_leader, for_leader), (to_other, for_other)) = (mpsc::channel(), mpsc::channel());
    let side = &side;
    thread::scope(|scope| {
        let sides = [(true, to_other, for_leader), (false, to_leader, for_other)];
        let threads = sides.map(|(leads, out, back)| {
            let ports = test_ports(&add(fabric, adapters[usize::from(!leads)]), timeout);
            scope.spawn(move || {
                side(&ports, leads, &|bytes| {
                    _ = out.send(bytes.to_vec());
                    back.recv_timeout(LONG).map_err(|_| CheckError::Failed("the peer left".into()))
                })
            })
        });
        threads.map(|thread| thread.join().unwrap())
    })
}

#[test]
fn dissimilar_ports_are_timed_within_the_limits_of_both() {
    for adapter in [Adapter::small_infiniband, Adapter::routed_roce] {
        let fabric = Fabric::default();
        fabric.delay_writes();
        let [leader, other] = between(&fabric, adapter, |test_port, leads, exchange| {
            let trips = speed::round_trips(test_port, leads, AT_ONCE, exchange).unwrap();
            (trips, speed::write_bandwidth(test_port, leads, 250_000, AT_ONCE, exchange).unwrap())
        });
        assert!(leader.0.len() >= 16 && leader.1.is_some_and(|rate| rate > 0.0), "{leader:?}");
        assert_eq!(other, (vec![], None));
    }
}

#[test]
fn a_pair_needs_matching_keys_and_datagrams_of_every_length() {
    let fails = |fabric: &Fabric, adapters, message: &str| {
        let outcomes = among(fabric, adapters, AT_ONCE, |ports, leads, exchange| {
            reach::find(ports, leads, exchange)?.check_datagrams(exchange)
        });
        outcomes
            .iter()
            .all(|it| matches!(it, Err(CheckError::Failed(why)) if why.contains(message)))
    };
    let (fabric, full, limited) = (Fabric::default(), with_key::<0x8001>, with_key::<1>);
    assert!(!fails(&fabric, [full, limited], ""));
    assert!(fails(&fabric, [limited, limited], "key 0x0001 (limited member) there"));
    assert!(fails(&fabric, [full, with_key::<0x8002>], "key 0x8002 (full member)"));
    // A datagram that overruns its receive is not delivered.
    fabric.tamper(|send| send.data.extend((send.data.len() > 8).then_some(0)));
    assert!(fails(&fabric, [full, full], "those of 1024 do not"));
    fabric.tamper(|send| send.data.push(0));
    assert!(fails(&fabric, [full, full], "no two ports exchange datagrams"));
}

#[test]
fn working_datagrams_do_not_excuse_connections_that_fail() {
    let fabric = Fabric::default();
    fabric.pause(true);
    let outcomes = among(&fabric, [Adapter::routed_roce; 2], AT_ONCE, |ports, leads, exchange| {
        let pair = reach::find(ports, leads, exchange).unwrap();
        pair.check_datagrams(exchange).unwrap();
        speed::round_trips(&pair.here, leads, AT_ONCE, exchange)
    });
    assert!(outcomes.iter().all(|it| matches!(it, Err(CheckError::Failed(_)))), "{outcomes:?}");
}

#[test]
fn both_sides_skip_a_timing_if_one_has_no_connections() {
    let adapters = [Adapter::routed_roce, connectionless];
    let outcomes = among(&Fabric::default(), adapters, LONG, |ports, leads, exchange| {
        speed::round_trips(&ports[0], leads, AT_ONCE, exchange)
    });
    assert!(outcomes.iter().all(|it| matches!(it, Err(CheckError::Skipped(_)))), "{outcomes:?}");
}

#[test]
fn a_bandwidth_with_wrong_data_is_a_failure() {
    let fabric = Fabric::default();
    fabric.inject_defect(Defect::FlipsBit(77));
    let [_, target] = between(&fabric, Adapter::routed_roce, |test_port, leads, exchange| {
        speed::write_bandwidth(test_port, leads, 1000, AT_ONCE, exchange)
    });
    assert!(target.unwrap_err().to_string().contains("at offset 77"));
}

#[test]
fn counters_of_faults_and_of_packets_sent_are_read_and_no_others() {
    let class = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("counters/symbol_error", "3\n"),
        ("counters/port_rcv_data", "99\n"),
        ("counters/port_xmit_packets", "70\n"),
        ("counters/link_downed", "N/A (no PMA)\n"),
        ("hw_counters/packet_seq_err", "5\n"),
    ] {
        let path = class.path().join("mlx5_0/ports/2").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let found = &counters::read(class.path())["mlx5_0:2"];
    let found: Vec<_> = found.iter().map(|(name, value)| (CounterKind::of(name), *value)).collect();
    assert_eq!(
        found,
        [
            (Some(CounterKind::Retransmission), 5),
            (Some(CounterKind::Sent), 70),
            (Some(CounterKind::Error), 3)
        ]
    );
}
