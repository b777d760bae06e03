//! The coordinator in virtual time, with scripted hosts.

use std::time::Duration;

use twill_bootstrap::pmi::address_key;

use super::*;
use crate::{Binding, Exit, Machine, Slots};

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
        job.report(
            host,
            Report::Ready(Machine { kernel: host.to_string(), ..Machine::default() }),
            now,
        );
    }
    job.actions.clear();
    job
}

fn rank(rank: u32) -> ProcessId {
    ProcessId { world: 0, rank }
}

#[test]
fn an_unresponsive_rank_gets_sigterm_then_sigkill_and_is_then_given_up() {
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
    assert!(matches!(job.next_action(), Some(Action::Print(it)) if it.starts_with("rank 1 on b")));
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

fn request(job: &mut Coordinator, from: u32, line: &str, now: Instant) {
    job.report(from as usize, Report::Request(rank(from), line.into()), now);
}

/// A fault-tolerant job with one rank on each of three hosts, past `MPI_Init` if `initialized`.
fn tolerant_job(initialized: bool, now: Instant) -> Coordinator {
    let hosts = Slots::parse_list("a,b,c").unwrap();
    let plan = Plan { hosts, binding: Binding::None, fault_tolerant: true, ..Plan::default() };
    let mut job = Coordinator::new(plan, JobKey([0; 16]), &Settings::default());
    let program = Program { launch: Default::default(), count: 3, hosts: Vec::new() };
    job.launch(vec![program], |_| Input::Nothing).unwrap();
    for host in 0..3 {
        job.report(
            host,
            Report::Ready(Machine { kernel: host.to_string(), ..Machine::default() }),
            now,
        );
    }
    for line in ["init", "put", "barrier_in", "twill_watch"].into_iter().take(if initialized {
        4
    } else {
        2
    }) {
        for from in 0..3 {
            request(&mut job, from, &format!("cmd={line} key={} value=0", address_key(from)), now);
        }
    }
    job.actions.clear();
    job
}

fn report_unreachable(job: &mut Coordinator, reporter: u32, target: u32, now: Instant) {
    let name = twill_transport::ProcessName::new(job.worlds[&0].name.unwrap(), target);
    request(job, reporter, &format!("cmd=twill_unreachable name={}", name.bits()), now);
}

/// The ranks that have been sent a line that starts with `start`.
fn recipients(job: &Coordinator, start: &str) -> Vec<u32> {
    let recipients = |action: &Action| match action {
        Action::Order(_, Order::Reply(id, line)) if line.starts_with(start) => Some(id.rank),
        _ => None,
    };
    job.actions.iter().filter_map(recipients).collect()
}

#[test]
fn a_rank_that_runs_ahead_waits_for_the_others_and_then_finds_no_old_key() {
    let now = Instant::now();
    let mut job = tolerant_job(true, now);
    let (name, get) = (job.worlds[&0].name, format!("cmd=get key={}", address_key(0)));
    ["cmd=finalize", "cmd=init"].into_iter().for_each(|line| request(&mut job, 0, line, now));
    request(&mut job, 1, "cmd=finalize", now);
    request(&mut job, 2, &get, now);
    assert_eq!(recipients(&job, "cmd=get_result rc=0"), [2]);
    assert_eq!(recipients(&job, "cmd=response_to_init"), []);
    request(&mut job, 2, "cmd=finalize", now);
    request(&mut job, 1, "cmd=init", now);
    request(&mut job, 1, &get, now);
    assert_eq!(recipients(&job, "cmd=response_to_init"), [0, 1]);
    assert_eq!(recipients(&job, "cmd=get_result rc=-1"), [1]);
    assert!(job.worlds[&0].name != name && !job.worlds[&0].has_finalized);
}

#[test]
fn cached_values_are_dropped_before_a_fence_that_changes_one_completes() {
    let now = Instant::now();
    let mut job = tolerant_job(true, now);
    for (key, is_changed) in [("new".into(), false), (address_key(0), true)] {
        request(&mut job, 0, &format!("cmd=put key={key} value=1"), now);
        job.actions.clear();
        (0..3).for_each(|from| request(&mut job, from, "cmd=barrier_in", now));
        assert_eq!(job.next_action() == Some(Action::Broadcast(Order::Invalidate(0))), is_changed);
    }
}

#[test]
fn a_scripts_next_world_does_not_start_without_a_rank_that_failed_in_the_last() {
    let now = Instant::now();
    let mut job = tolerant_job(true, now);
    job.report(2, Report::Exited(rank(2), Exit::Signal(libc::SIGKILL)), now);
    for line in ["cmd=finalize", "cmd=init", "cmd=barrier_in"] {
        (0..2).for_each(|from| request(&mut job, from, line, now));
    }
    assert!(job.is_terminating() && recipients(&job, "cmd=barrier_out").is_empty());
}

#[test]
fn a_lost_host_is_announced_and_no_fence_waits_for_its_ranks() {
    let now = Instant::now();
    let mut job = tolerant_job(true, now);
    (0..2).for_each(|from| request(&mut job, from, "cmd=barrier_in", now));
    job.host_lost(2, "it is silent", now);
    let is_notice = |it: &&Action| matches!(it, Action::Broadcast(Order::Notice(line)) if line.starts_with("cmd=twill_died"));
    assert_eq!(job.actions.iter().filter(is_notice).count(), 1);
    assert_eq!(recipients(&job, "cmd=barrier_out"), [0, 1]);
    assert!(!job.is_terminating());
}

#[test]
fn a_failure_before_the_address_exchange_ends_even_a_tolerant_job() {
    let now = Instant::now();
    let mut job = tolerant_job(false, now);
    job.report(1, Report::Exited(rank(1), Exit::Signal(libc::SIGKILL)), now);
    assert!(job.is_terminating());
}

#[test]
fn of_ranks_that_cannot_reach_each_other_only_the_most_reported_is_killed() {
    let now = Instant::now();
    let mut job = tolerant_job(true, now);
    (0..3).for_each(|from| request(&mut job, from, "cmd=twill_waiting long=true", now));
    assert!(job.all_waiting_epoch().is_some());
    for (reporter, target) in [(2, 0), (2, 1), (0, 2), (1, 2)] {
        report_unreachable(&mut job, reporter, target, now);
    }
    // The kill will end the others' waits, so this is not a deadlock.
    assert_eq!(job.all_waiting_epoch(), None);
    job.tick(job.deadline().unwrap());
    assert_eq!(job.all_waiting_epoch(), None);
    job.actions.retain(|action| !matches!(action, Action::Print(_)));
    assert_eq!(job.actions, [Action::Order(2, Order::Signal(rank(2), libc::SIGKILL))]);
}

#[test]
fn an_unreachable_report_is_dropped_when_its_reporter_fails() {
    let now = Instant::now();
    let mut job = tolerant_job(true, now);
    report_unreachable(&mut job, 2, 0, now);
    job.host_lost(2, "it is silent", now);
    job.actions.clear();
    job.tick(job.deadline().unwrap());
    assert_eq!(job.next_action(), None);
}

#[test]
fn a_job_remembers_its_living_worlds_and_a_bounded_number_of_ended_ones() {
    let mut job = job(Instant::now());
    for _ in 0..100 {
        let program = Program { launch: Default::default(), count: 1, hosts: Vec::new() };
        let world = job.create_world(vec![program], Origin::Spawned).unwrap();
        job.close(ProcessId { world, rank: 0 });
    }
    let numbers: Vec<_> = job.snapshot().worlds.iter().filter_map(|world| world.number).collect();
    assert_eq!(numbers, Vec::from_iter([0].into_iter().chain(68..=100)));
}
