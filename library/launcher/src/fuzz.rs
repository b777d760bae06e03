//! Damaged frames between a launcher and its agents.

use std::time::Instant;

use serde::{Serialize, de::DeserializeOwned};
use twill_fuzz::{Rng, cases, mutate};
use twill_transport::{JobKey, settings::Settings};

use crate::{
    Action, Binding, Coordinator, Cpu, Exit, Input, Launch, Machine, Mapping, Order, Plan,
    Position, ProcessId, Program, Report, Resource, Slots, Stream,
    remote::{
        frame::{Decoder, Greeting},
        link::{Setup, ToChild},
    },
    tree::{Command, Down},
};

/// What a decoder returns for `messages` after damage, and whether it failed.
fn round_trip<T: Serialize + DeserializeOwned>(rng: &mut Rng, messages: &[T]) -> (Vec<T>, bool) {
    let mut stream = Vec::new();
    for message in messages {
        let mut body = postcard::to_stdvec(message).unwrap();
        if rng.usize(..messages.len()) == 0 {
            mutate(rng, &mut body);
        }
        stream.extend((body.len() as u32).to_le_bytes().into_iter().chain(body).chain([b'\n']));
    }
    if rng.u8(..4) == 0 {
        mutate(rng, &mut stream);
    }
    let (mut decoder, mut taken) = (Decoder::new(Greeting::None), Vec::new());
    for piece in stream.chunks(rng.usize(1..40)) {
        let Ok(messages) = decoder.feed(piece) else { return (taken, true) };
        taken.extend::<Vec<T>>(messages);
    }
    (taken, false)
}

/// A coordinator does no I/O, so no host is contacted and nothing is started.
#[test]
fn damaged_reports_are_refused_or_leave_the_job_an_outcome() {
    let cpu = |id| Cpu {
        thread_index: id / 4,
        package: id & 2,
        numa: id & 2,
        cache: id & 3,
        l2: id & 3,
        core: id & 3,
        id,
    };
    let machine =
        Machine { kernel: "k".into(), cpus: (0..8).map(cpu).collect(), devices: Vec::new() };
    let [first, second] = [0, 1].map(|rank| ProcessId { world: 0, rank });
    let reports = [
        Report::Ready(machine),
        Report::Request(first, "cmd=init".into()),
        Report::Output(second, Stream::Err, b"text\n".into()),
        Report::Request(second, "cmd=barrier_in".into()),
        Report::Exited(first, Exit::Signal(9)),
        Report::NotStarted { id: second, status: 127, reason: "missing".into() },
        Report::Closed(first),
    ];
    cases(500, |rng| {
        let bindings =
            [Binding::To(Resource::Core.into()), Binding::Auto, Binding::To(Resource::Numa.into())];
        let mappings = [
            Mapping::Slot,
            Mapping::Across(Resource::L3.into()),
            Mapping::PerResource(2, Resource::Package),
        ];
        let (binding, mapping) = (rng.choice(bindings).unwrap(), rng.choice(mappings).unwrap());
        let hosts = Slots::parse_list("a:3").unwrap();
        let plan = Plan {
            hosts,
            binding,
            mapping,
            show_bindings: true,
            fault_tolerant: rng.bool(),
            ..Plan::default()
        };
        let mut job = Coordinator::new(plan, JobKey([0; 16]), &Settings::default());
        let program = Program { launch: Launch::default(), count: 3, hosts: Vec::new() };
        job.launch(vec![program], |_| Input::Nothing).unwrap();
        assert!(matches!(job.next_action(), Some(Action::Connect(0, _))));
        let ((reports, refused), now) = (round_trip(rng, &reports), Instant::now());
        reports.into_iter().for_each(|report| job.report(0, report, now));
        job.host_lost(0, "gone", now);
        assert!(job.outcome().is_some());
        refused
    });
}

/// They are decoded and not executed, since an order may start any program.
#[test]
fn damaged_orders_are_refused_or_read() {
    let (id, environment) = (ProcessId { world: 1, rank: 2 }, vec![("A".into(), "1".into())]);
    let launch = Launch { arguments: vec!["x".into()], environment, ..Launch::default() };
    let orders = [
        Order::Start {
            id,
            launch: launch.into(),
            position: Position::default(),
            inherits: crate::Inherits::AllBut(vec!["B".into()]),
            cpus: vec![0, 1],
            input: Input::Relayed,
        },
        Order::Reply(id, "cmd=barrier_out".into()),
        Order::Input(b"text".into()),
        Order::Signal(id, 15),
    ];
    let commands = orders.map(Command::Order).into();
    let frames = [
        ToChild::Setup { agent: 1, is_adoptable: true, setup: Setup::default() },
        ToChild::Tree(Down::Commands { route: vec![2], number: 1, ack: 0, commands }),
        ToChild::Tree(Down::Broadcast(2, Order::Ping)),
    ];
    cases(500, |rng| round_trip(rng, &frames).1);
}
