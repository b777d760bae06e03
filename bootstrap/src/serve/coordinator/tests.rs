//! The coordinator in virtual time, with hosts that do only what a test says.

use std::time::Duration;

use super::*;
use crate::serve::{Binding, Exit, Machine, Slots};

/// A started job with one rank on each of two hosts.
fn job(now: Instant) -> Coordinator {
    let plan = Plan {
        hosts: Slots::parse_list("a,b").unwrap(),
        binding: Binding::None,
        ..Plan::default()
    };
    let mut job = Coordinator::new(plan, JobKey([0; 16]), &Settings::default());
    let program = Program { launch: Default::default(), count: 2, hosts: Vec::new() };
    job.launch(vec![program], |_| Input::Nothing).unwrap();
    for host in 0..2 {
        job.report(host, Report::Ready(Machine { kernel: host.to_string(), cpus: vec![] }), now);
    }
    job.actions.clear();
    job
}

fn rank(rank: u32) -> ProcessId {
    ProcessId { world: 0, rank }
}

#[test]
fn a_silent_host_is_asked_then_killed_then_left_behind() {
    let start = Instant::now();
    let mut job = job(start);
    job.report(0, Report::Exited(rank(0), Exit::Status(3)), start);
    job.report(0, Report::Closed(rank(0)), start);
    job.actions.clear();
    for signal in [libc::SIGTERM, libc::SIGKILL] {
        let due = job.deadline().unwrap();
        assert!(due < start + Duration::from_secs(2));
        job.tick(due);
        assert_eq!(job.next_action(), Some(Action::Order(1, Order::Signal(rank(1), signal))));
        assert_eq!(job.outcome(), None);
    }
    job.tick(job.deadline().unwrap());
    assert!(matches!(job.next_action(), Some(Action::Say(it)) if it.starts_with("rank 1 on b")));
    assert_eq!(job.outcome(), Some(3));
}

#[test]
fn a_second_interrupt_kills_at_once() {
    let now = Instant::now();
    let mut job = job(now);
    job.interrupt(libc::SIGINT, now);
    job.actions.clear();
    job.interrupt(libc::SIGINT, now);
    job.tick(now);
    assert_eq!(job.next_action(), Some(Action::Order(0, Order::Signal(rank(0), libc::SIGKILL))));
}

#[test]
fn any_reports_in_any_order_end_in_an_outcome() {
    let requests = [
        "cmd=init",
        "cmd=barrier_in",
        "cmd=finalize",
        "cmd=get",
        "cmd=put key= value",
        "cmd=twill_spawn request=tw_____",
        "cmd=abort exitcode=-99999999999",
        "=",
    ];
    for seed in 0..2000 {
        let (mut random, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let mut job = job(now);
        for _ in 0..12 {
            let id = ProcessId { world: random.u32(0..5) / 4, rank: random.u32(0..3) };
            let report = match random.u32(0..10) {
                0 => Report::Exited(id, Exit::Signal(random.i32(..))),
                1 => Report::Exited(id, Exit::Status(random.u8(0..2))),
                2 => Report::Closed(id),
                3 => Report::NotStarted { id, status: 127, reason: String::new() },
                _ => Report::Request(id, random.choice(requests).unwrap().into()),
            };
            job.report(random.usize(0..2), report, now);
        }
        (0..2).for_each(|host| job.host_lost(host, "gone", now));
        assert!(job.outcome().is_some(), "seed {seed}");
    }
}
