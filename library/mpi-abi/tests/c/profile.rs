//! The profile names the cause that was planted in a case of `slow.c`.

use std::{fs, process::Command, sync::LazyLock};

use serde_json::Value;
use tempfile::TempDir;

use crate::install::{PREFIX, Program, launcher, source};

static SLOW: LazyLock<Program> = LazyLock::new(|| {
    Program::build_with("slow", |_| {
        let mut compiler = Command::new(PREFIX.join("bin/mpicc"));
        compiler.arg("-g");
        compiler
    })
});

struct Profiled {
    status: Option<i32>,
    /// In one line.
    summary: String,
    json: Value,
    directory: TempDir,
}

/// `options` begin with the number of ranks.
fn command(options: &str, case: &str, directory: &TempDir) -> Command {
    let mut options = options.split(' ');
    let mut command = launcher(options.next().unwrap());
    command
        .args(["--bind-to", "none"])
        .args(options)
        .arg(&SLOW.path)
        .arg(case)
        .arg(directory.path());
    command.env("TWILL_TCP_INTERFACE", "lo").current_dir(directory);
    command
}

fn profile(options: &str, case: &str) -> Profiled {
    let directory = tempfile::tempdir().unwrap();
    let output =
        command(&format!("{options} --profile p.json"), case, &directory).output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    let file = fs::read(directory.path().join("p.json")).expect(&text);
    assert!(!output.status.success() || text.lines().count() <= 24, "{text}");
    assert!(!directory.path().join("p.json.parts").exists());
    let summary = Vec::from_iter(text.split_whitespace()).join(" ");
    Profiled {
        status: output.status.code(),
        summary,
        json: serde_json::from_slice(&file).unwrap(),
        directory,
    }
}

fn line_of(marker: &str) -> usize {
    let text = fs::read_to_string(source("slow")).unwrap();
    text.lines().position(|it| it.ends_with(&format!("/* {marker} */"))).unwrap() + 1
}

impl Profiled {
    #[track_caller]
    fn leads_with(&self, kind: &str, phrases: &[&str]) {
        assert_eq!(self.json["findings"][0]["kind"], kind, "{}", self.summary);
        let first = self.json["findings"][0]["text"].as_str().unwrap();
        assert!(self.summary.contains(&format!("twill: {first}")), "{}", self.summary);
        phrases.iter().for_each(|it| assert!(first.contains(it), "no {it:?} in {first:?}"));
    }

    fn find(&self, list: &str, key: &str, value: impl Into<Value>) -> Option<&Value> {
        let value = value.into();
        self.json[list].as_array().unwrap().iter().find(|it| it[key] == value)
    }
}

#[test]
fn a_late_rank_is_named_in_a_collective_of_any_algorithm() {
    let site = format!("MPI_Allreduce at slow.c:{}", line_of("allreduce"));
    for options in ["2", "5", "5 -x TWILL_COLLECTIVES=allreduce=ring"] {
        let found = profile(options, "late");
        let late = found.find("findings", "kind", "late_rank").expect(&found.summary);
        let text = late["text"].as_str().unwrap();
        assert!(text.contains(&site) && text.ends_with("waiting for rank 1"), "{text}");
        match options.contains("ring") {
            true => {
                assert!(found.summary.contains("forces ring on allreduce"), "{}", found.summary)
            }
            false => found.leads_with("late_rank", &[]),
        }
    }
}

#[test]
fn a_chain_of_waits_is_followed_to_its_end() {
    let found = profile("4", "chain");
    found.leads_with(
        "late_rank",
        &[&format!("MPI_Recv at slow.c:{}", line_of("chain")), "for rank 0"],
    );
    let receives = found.find("functions", "name", "MPI_Recv").unwrap();
    assert_eq!(
        [&receives["calls"], &receives["bytes"], &receives["sizes"][0]["up_to"]],
        [30, 30_000, 1024]
    );
    let cells = found.json["peers"]["cells"].as_array().unwrap();
    let cells = Vec::from_iter(
        cells
            .iter()
            .map(|it| format!("{} {} {} {}", it["from"], it["to"], it["transport"], it["bytes"])),
    );
    assert_eq!(cells, [r#"0 1 "shm" 10000"#, r#"1 2 "shm" 10000"#, r#"2 3 "shm" 10000"#]);
}

#[test]
fn a_balanced_program_has_no_finding() {
    let found = profile("2", "balanced");
    assert!(found.summary.starts_with("twill: nothing stands out"), "{}", found.summary);
}

#[test]
fn a_flood_of_tiny_messages_is_named() {
    profile("2", "flood")
        .leads_with("tiny_messages", &[&format!("MPI_Send at slow.c:{}", line_of("flood"))]);
}

#[test]
fn a_pair_on_tcp_is_named() {
    profile("2 -x TWILL_TRANSPORTS=tcp", "exchange")
        .leads_with("tcp", &["ranks 0 and 1", "600 messages"]);
}

#[test]
fn ranks_on_one_core_are_named() {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let list = status.lines().find_map(|it| it.strip_prefix("Cpus_allowed_list:")).unwrap().trim();
    let cpu = list.split([',', '-']).next().unwrap();
    let found = profile(&format!("2 --cpu-set {cpu}"), "compute");
    found.leads_with("shared_core", &[&format!("ranks 0-1 share processor {cpu} ")]);
}

#[test]
fn sends_without_credit_are_named() {
    let found = profile("2 -x TWILL_UNEXPECTED_BUDGET=1M", "starved");
    let finding = found.find("findings", "kind", "no_credit").expect(&found.summary);
    assert!(finding["text"].as_str().unwrap().contains("most at rank 0"));
}

#[test]
fn tiny_writes_are_named() {
    let site = format!("MPI_File_write_at at slow.c:{}", line_of("file"));
    profile("1", "file").leads_with("tiny_file_accesses", &["20000", &site]);
}

#[test]
fn sites_regions_and_pauses_are_counted_exactly() {
    let found = profile("2 --timeline t.json", "regions");
    for (marker, calls) in [("first", 6), ("second", 6), ("recursion", 200)] {
        assert_eq!(
            found.find("sites", "line", line_of(marker)).unwrap()["calls"],
            calls,
            "{marker}"
        );
    }
    assert_eq!(found.find("functions", "name", "MPI_Alltoallv").unwrap()["bytes"], 6 * 32);
    assert_eq!(found.find("functions", "name", "MPI_Send").unwrap()["bytes"], 0);
    assert!(found.find("functions", "name", "MPI_Bcast").is_none());
    for (name, entries, calls) in [("<b>solve</b>\x1b[31m", 6, 18), ("7", 6, 12), ("1", 2, 0)] {
        let region = found.find("regions", "name", name).unwrap();
        assert_eq!([&region["entries"], &region["mpi"]["calls"]], [entries, calls], "{name}");
    }
    assert!(
        found.summary.contains("solve") && !found.summary.contains('\x1b'),
        "{}",
        found.summary
    );
    let timeline: Value =
        serde_json::from_slice(&fs::read(found.directory.path().join("t.json")).unwrap()).unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    assert_eq!(
        events.iter().filter(|it| it["name"] == "MPI_Barrier" && it["pid"] == 2).count(),
        106
    );
}

#[test]
fn a_job_that_aborts_or_runs_out_of_time_leaves_its_unfinished_call() {
    for (options, case, status, reason) in
        [("2", "abort", 3, "rank 1 aborted"), ("2 --timeout 3", "hang", 124, "a signal")]
    {
        let found = profile(options, case);
        assert_eq!(found.status, Some(status));
        assert!(found.json["interrupted"].as_str().unwrap().contains(reason), "{}", found.summary);
        assert!(found.summary.contains("This covers 2 of its 2 ranks"), "{}", found.summary);
        let site = found.find("sites", "line", line_of("never")).unwrap();
        assert!(site["waiting"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn a_file_that_cannot_be_written_or_holds_something_else_is_refused_at_the_start() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("solver.c"), "int main;").unwrap();
    for (file, cause) in [("missing/p.json", "No such file"), ("solver.c", "it exists, and is no")]
    {
        let output = command(&format!("2 --profile {file}"), "hang", &directory).output().unwrap();
        let text = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && text.contains(&format!("{file}: {cause}")), "{text}");
    }
    assert_eq!(fs::read(directory.path().join("solver.c")).unwrap(), b"int main;");
}

#[test]
fn a_deadlock_is_still_proved_and_a_handled_signal_still_handled() {
    let found = profile("2", "deadlock");
    assert!(found.summary.contains("deadlock: every thread"), "{}", found.summary);
    assert_eq!(profile("2", "chained").status, Some(0));
}
