//! `twill stuck`, `--timeout`, `--check` and `--stats` with Rust programs.

use std::{
    process::{self, Command},
    thread,
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde_json::Value;
use twill::{Error, ErrorClass, op::Op};

use crate::harness::{Outcome, Running, TWILL, eventually, rank_command, run, state, twill};

/// What the ranks do.
pub fn main(case: &str) -> twill::Result<()> {
    // The test harness has a thread outside MPI, which rules out any proof of deadlock.
    // SAFETY: that thread only waits for this one, and holds no lock.
    if let Some(child) = Pid::from_raw(unsafe { libc::fork() }) {
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        process::exit(status.exit_status().unwrap_or(1));
    }
    let universe = twill::init()?;
    let world = universe.world();
    let (rank, size) = (world.rank(), world.size());
    match case {
        // The last rank stays outside, and the others wait for the next.
        "chain" => {
            let halo = world.dup()?;
            halo.set_name("halo");
            println!("\nrank {rank} {}", process::id());
            if rank == size - 1 {
                thread::sleep(std::time::Duration::MAX);
            }
            halo.recv::<u8>(&mut [], rank + 1, 3)?;
        }
        "busy" => {
            println!("\nrank {rank} {}", process::id());
            loop {
                world.allreduce_in_place(&mut [1], &Op::MAX)?;
            }
        }
        "scope" if rank == 0 => world.scope(|scope| {
            world.nonblocking(scope).barrier()?;
            Err(Error::new(ErrorClass::Other, "the mesh is torn"))
        })?,
        "scope" => _ = world.recv::<u8>(&mut [], 0, 0)?,
        // Rank 1's send ends at once, since the kernel takes it whole.
        "crawl" => {
            let mut data = [0u8; 8000];
            world.barrier()?;
            if rank == 1 {
                world.send(&data, 0, 0)?;
            } else {
                world.recv(&mut data, 1, 0)?;
            }
            world.barrier()?;
        }
        "agree" => {
            let _ = world.agree(1);
            match rank {
                0 => _ = world.agree(1),
                1 => _ = world.shrink()?,
                _ => _ = world.recv::<u8>(&mut [], 0, 0)?,
            }
        }
        "types" if rank == 0 => world.bcast(&mut [0f32], 0)?,
        "types" => world.bcast(&mut [0i32], 0)?,
        "traffic" => {
            let mut large = vec![0u8; 1 << 20];
            if rank == 0 {
                (0..30).try_for_each(|tag| world.send(&[0u64], 1, tag))?;
                world.send(&large, 1, 30)?;
            } else {
                (0..=30).rev().try_for_each(|tag| world.recv(&mut large, 0, tag).map(drop))?;
            }
            world.scan_in_place(&mut [0u16], &Op::SUM)?;
        }
        _ => panic!("unknown case {case}"),
    }
    universe.finalize()?;
    process::exit(0)
}

pub fn stuck(arguments: &[&str]) -> Outcome {
    run(Command::new(TWILL).arg("stuck").args(arguments))
}

/// The process ids of a job's ranks, by rank.
pub fn pids(job: &Running, ranks: usize) -> Vec<String> {
    let mut lines: Vec<_> = (0..ranks).map(|_| job.expect("rank ")).collect();
    lines.sort();
    lines.iter().map(|line| line.split_once(' ').unwrap().1.into()).collect()
}

/// The report of `query`, once the waits have become long enough for it to have every phrase.
#[track_caller]
pub fn report_with(query: impl Fn() -> Outcome, phrases: &[&str]) -> String {
    let mut report = String::new();
    eventually("the report says it all", || {
        let outcome = query().succeeds();
        println!("{}{}", outcome.stderr, outcome.stdout);
        report = outcome.stdout;
        phrases.iter().all(|phrase| report.contains(phrase))
    });
    report
}

pub fn stop(pid: &str) {
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::STOP).unwrap();
    eventually("the rank stops", || state(pid) == Some('T'));
}

#[test]
fn a_running_job_says_who_waits_who_is_outside_and_who_is_stopped() {
    let job = Running::start(twill("-n 3").args(rank_command("stuck:chain")));
    let pids = pids(&job, 3);
    let outside = "rank 2 is outside MPI (blocked in a system call), and rank 1 waits for it";
    let report = report_with(|| stuck(&[&pids[0]]), &[outside, "from rank 1, tag 3, on halo"]);
    assert!(report.contains("in recv for ") && report.contains("last seen in MPI"), "{report}");

    stop(&pids[1]);
    let id = report.split(' ').nth(1).unwrap();
    assert!(stuck(&["--list"]).succeeds().stdout.contains(id));
    let json: Value = serde_json::from_str(&stuck(&["--json", id]).succeeds().stdout).unwrap();
    let awaited = &json["ranks"][0]["state"]["answered"]["waits"][0]["awaited"][0]["receive"];
    assert!(awaited["tag"] == 3 && awaited["peer"]["rank"] == 1, "{json}");
    assert_eq!(json["ranks"][1]["pid"].to_string(), pids[1]);
    assert_eq!(json["findings"][0]["kind"], "stopped");
    let stopped = "rank 1 is stopped by a signal in a wait, and rank 0 waits for it";
    assert_eq!(json["findings"][0]["text"], stopped);
}

#[test]
fn a_job_that_is_busy_answers_and_goes_on() {
    let job = Running::start(twill("-n 2").args(rank_command("stuck:busy")));
    let pids = pids(&job, 2);
    for _ in 0..3 {
        report_with(|| stuck(&[&pids[0]]), &["active", "No rank has waited long."]);
    }
}

#[test]
fn a_reader_that_leaves_is_no_failure() {
    // The rank queries its own job, once the pipe's only reader has ended.
    let script = "exec > >(:); wait $!; exec \"$0\" stuck $PPID";
    assert_eq!(run(twill("bash -c").args([script, TWILL])).succeeds().stderr, "");
}

#[test]
fn a_job_that_is_not_there_and_a_bad_time_limit_are_refused() {
    stuck(&["no-such-program"]).fails(1, "no job of yours called \"no-such-program\"");
    for limit in ["0", "-1", "soon", "inf", "NaN", "1e30"] {
        run(&mut twill(&format!("--timeout {limit} true"))).fails(2, "expected seconds");
    }
    run(&mut twill("--timeout 1000 true")).succeeds();
    run(&mut twill("--timeout 0.2 sleep 100")).fails(124, "the time limit of 0.2 s is up");
}

#[test]
fn a_failed_scope_that_cannot_leave_its_collective_shows_its_error() {
    run(twill("-n 2").args(rank_command("stuck:scope")))
        .fails(124, "twill: deadlock")
        .fails(
            124,
            "rank 0: a scope waits for its collectives after failing with: the mesh is torn",
        )
        .fails(124, "rank 1 has not entered the barrier of rank 0");
}

#[test]
fn an_agree_and_a_shrink_are_shown_by_name() {
    let outcome =
        run(twill("-n 3").args(rank_command("stuck:agree"))).fails(124, "twill: deadlock");
    for call in ["in agree for ", "in shrink for "] {
        let shows = |line: &str| line.contains(call) && line.ends_with("agreement 2 on the world");
        assert!(outcome.stderr.lines().any(shows), "{}", outcome.stderr);
    }
}

#[test]
fn the_check_compares_the_element_types_of_a_rust_program() {
    let outcome = run(twill("-n 2 --check").args(rank_command("stuck:types")));
    let message = "rank 0 gives 4 bytes of float, but rank 1 expects 4 bytes of int32_t";
    assert!(outcome.status != Some(0) && outcome.stderr.contains(message), "{outcome:?}");
}

#[test]
fn statistics_count_messages_queues_and_algorithms() {
    let mut command = twill("-n 2 --stats -x TWILL_TRANSPORTS=tcp -x TWILL_TCP_INTERFACE=lo");
    let table = run(command.args(rank_command("stuck:traffic"))).succeeds().stderr;
    let rows: Vec<_> =
        table.lines().map(|it| Vec::from_iter(it.split_whitespace()).join(" ")).collect();
    for row in [
        "tcp_eager_messages 31 ",
        "tcp_eager_bytes 242 ",
        "tcp_rendezvous_bytes 1048576 1048576 0",
        "most_posted_receives 1 1 1",
        "scan_doubling_runs 2 1 0",
    ] {
        assert!(rows.iter().any(|it| it.starts_with(row)), "no {row:?} in:\n{table}");
    }
    assert!(rows.iter().any(|it| it.contains(" at stuck.rs:")), "no call site in:\n{table}");
    // The large message is unexpected too, if it comes before its receive.
    let is_longest = |it: &String| {
        it.starts_with("most_unexpected_messages")
            && [" 30 1", " 31 1"].iter().any(|end| it.ends_with(end))
    };
    assert!(rows.iter().any(is_longest), "{table}");
}
