//! Workers as threads, on the strict verbs device.

use std::{
    io::{BufRead, BufReader, Read},
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::mpsc::{self, Sender},
    thread,
    time::Duration,
};

use twill_bootstrap::pmi::Client;
use twill_launcher::{Exit, Order, ProcessId, Report, Stream};
use twill_report::Outcome;
use twill_transport_verbs::{
    Options,
    strict::{self, Adapter, Defect},
};

use super::*;
use crate::{
    job::{Job, Task},
    message::JobSettings,
};

const METHOD: JobSettings = JobSettings {
    fabric: Fabric::Verbs,
    time: Duration::from_millis(1),
    timeout: Duration::from_secs(60),
};
const BYTES: usize = 100_000;
const INTEGRITY: Step = Step::Integrity { seed: 1, largest: BYTES, time: Duration::ZERO };

/// Starts a worker, and threads that report on it as a host would. Returns its PMI socket.
fn start(
    id: ProcessId,
    size: u32,
    assignment: String,
    host: strict::Host,
    reports: &Sender<Report>,
) -> UnixStream {
    let (pmi, their_pmi) = UnixStream::pair().unwrap();
    let (mut output, their_output) = io::pipe().unwrap();
    let library = host.library();
    let options = Options { locked_memory: None, ..Options::new(&Settings::default()) };
    let worker = thread::spawn(move || {
        let client = Box::new(Client::join(their_pmi, id.rank, size).unwrap());
        let adapters = Adapters::of(library, options).unwrap().into();
        run_steps(&assignment, client, OwnedFd::from(their_output).into(), adapters).unwrap();
    });
    let (lines, sender) = (BufReader::new(pmi.try_clone().unwrap()).lines(), reports.clone());
    thread::spawn(move || {
        lines.map_while(Result::ok).try_for_each(|line| sender.send(Report::Request(id, line)))
    });
    let sender = reports.clone();
    thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let count @ 1.. = output.read(&mut buffer).unwrap() {
            sender.send(Report::Output(id, Stream::Out, buffer[..count].into()))?;
        }
        sender.send(Report::Exited(id, Exit::Status(worker.join().is_err().into())))?;
        sender.send(Report::Closed(id))
    });
    pmi
}

fn run(fabric: &strict::Fabric, ranks: usize, steps: &[Step]) -> Vec<Finding> {
    run_on(fabric, Adapter::routed_roce, ranks, steps)
}

fn run_on(
    fabric: &strict::Fabric,
    adapter: fn(u16) -> Adapter,
    ranks: usize,
    steps: &[Step],
) -> Vec<Finding> {
    let hosts = ["a", "b", "c"].map(String::from);
    let task = Task { nodes: (0..ranks).collect(), steps: steps.into() };
    let mut job = Job::new(0, task, &hosts, METHOD, "worker".as_ref(), Instant::now());
    let ((sender, reports), mut sockets) = (mpsc::channel(), Vec::new());
    while !job.is_over() && !job.has_ended_early() {
        while let Some((node, order)) = job.next_order(Instant::now()) {
            match order {
                Order::Start { id, launch, .. } => {
                    let assignment = launch.arguments[1].display().to_string();
                    let host = fabric.host(|number| vec![adapter(number)]);
                    sockets.push(start(id, ranks as u32, assignment, host, &sender));
                }
                Order::Reply(_, line) => writeln!(sockets[node], "{line}").unwrap(),
                other => panic!("{other:?}"),
            }
        }
        let report = reports.recv_timeout(METHOD.timeout).unwrap();
        let is_failure = matches!(report, Report::Exited(_, exit) if exit != Exit::Status(0));
        assert!(!is_failure, "a worker panicked");
        job.report(report.process().unwrap().rank as usize, report, Instant::now());
    }
    sockets.iter().for_each(|socket| socket.shutdown(Shutdown::Both).unwrap());
    job.findings()
}

#[test]
fn every_step_passes_and_keeps_the_rules_of_verbs() {
    let of_pairs = [
        Step::VerbsLatency,
        Step::VerbsBandwidth { sender: 1, bytes: BYTES },
        Step::Latency { bytes: 8 },
        Step::Bandwidth { sender: 1, bytes: BYTES },
        INTEGRITY,
    ];
    let bytes = BYTES;
    let of_all = [Step::ManyToOne { bytes }, Step::Bisection { bytes }, Step::Allreduce { bytes }];
    for (ranks, steps) in [(2, &of_pairs[..]), (3, &of_all)] {
        for finding in run(&strict::Fabric::default(), ranks, steps) {
            assert!(finding.outcome == Outcome::Pass && finding.value > Some(0.0), "{finding:?}");
        }
    }
}

const OF_A_PAIR: [Step; 4] = [
    Step::Datagrams,
    Step::VerbsLatency,
    Step::VerbsBandwidth { sender: 1, bytes: BYTES },
    Step::Latency { bytes: 8 },
];

#[test]
fn first_ports_on_different_planes_are_no_failure() {
    let crossed = |number| {
        let mut adapter = Adapter::routed_roce(number);
        adapter.ports.extend(Adapter::routed_roce(number + 8).ports);
        adapter.ports[usize::from(number % 2)].network = 1;
        adapter
    };
    let findings = run_on(&strict::Fabric::default(), crossed, 2, &OF_A_PAIR);
    assert!(findings.iter().all(|it| it.outcome == Outcome::Pass), "{findings:?}");
    assert!(findings[0].detail.contains("roce0:1 and RoCE v2 10.0.10.1"), "{findings:?}");
}

#[test]
fn without_connections_only_the_raw_timings_are_skipped() {
    use Outcome::{Pass, Skipped};
    let adapter = |number| Adapter { reads_in_flight: 0, ..Adapter::routed_roce(number) };
    let findings = run_on(&strict::Fabric::default(), adapter, 2, &OF_A_PAIR);
    assert!(
        findings.iter().map(|it| it.outcome).eq([Pass, Skipped, Skipped, Pass]),
        "{findings:?}"
    );
}

#[test]
fn a_slow_standby_in_another_numa_node_does_not_decide_the_binding() {
    let (fabric, class) = (strict::Fabric::default(), tempfile::tempdir().unwrap());
    let adapter = |(name, rate, cpus): (&str, &str, &str)| {
        let directory = class.path().join(name);
        for (file, text) in [("ports/1/rate", rate), ("device/local_cpulist", cpus)] {
            std::fs::create_dir_all(directory.join(file).parent().unwrap()).unwrap();
            std::fs::write(directory.join(file), text).unwrap();
        }
        let directory = directory.display().to_string();
        Adapter { name: name.into(), directory, ..Adapter::routed_roce(1) }
    };
    let host = fabric.host(|_| [("a", "25", "0-1"), ("b", "200", "2-3")].map(adapter).into());
    let options = Options { cpus: (0..4).collect(), ..Options::new(&Settings::default()) };
    let adapters = Adapters::of(host.library(), options).unwrap();
    assert_eq!((adapters.near_cpus(), adapters.slow_standbys()), (vec![2, 3], vec!["a:1".into()]));
}

#[test]
fn a_flipped_bit_is_named_with_its_pair_offset_and_bytes() {
    // The first is in a message, after its header. The second is past any message, so in RDMA.
    for (offset, place) in [
        (132, "in a burst of 101 bytes: at offset 100,"),
        (99_999, "of 100000 bytes: at offset 99999,"),
    ] {
        let fabric = strict::Fabric::default();
        fabric.inject_defect(Defect::FlipsBit(offset));
        let Finding { outcome, detail, .. } = &run(&fabric, 2, &[INTEGRITY])[0];
        assert_eq!(*outcome, Outcome::Fail);
        for part in ["on a: from b, ", "on b: from a, ", place, " and found ", "(1 bit differs)"] {
            assert!(detail.contains(part), "{detail}");
        }
    }
}

#[test]
fn wrong_data_in_a_measurement_fails_it_and_the_job_goes_on() {
    let fabric = strict::Fabric::default();
    fabric.inject_defect(Defect::FlipsBit(5000));
    let findings =
        run(&fabric, 3, &[Step::ManyToOne { bytes: 6000 }, Step::Allreduce { bytes: 8 }]);
    assert!(findings[0].detail.contains("from rank 1, at offset 4968"), "{findings:?}");
    assert_eq!([findings[0].outcome, findings[1].outcome], [Outcome::Fail, Outcome::Pass]);
}
