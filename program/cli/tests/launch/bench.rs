//! `twill bench`, from the command line to the report.

use std::{fs, process::Command};

use twill_benches::{Benchmark, Report};

use crate::harness::{TWILL, run, twill, while_busy};

const QUICK: &str = "--time 1ms --sizes 0,8,20K";

fn bench(arguments: &str) -> Command {
    let mut command = Command::new(TWILL);
    command.arg("bench").args(arguments.split_whitespace());
    command
}

fn report(command: &mut Command) -> Report {
    Report::from_json(&run(command).succeeds().stdout).unwrap()
}

#[test]
fn with_no_launcher_it_starts_two_ranks_and_prints_a_row_for_each_size() {
    let table = run(&mut bench(&format!("pingpong {QUICK}"))).succeeds().stdout;
    let lines: Vec<_> = table.lines().map(str::trim).collect();
    let starts = ["pingpong over shm: 2 ranks on 1 node", "size", "0 B", "8 B", "20 KiB"];
    assert_eq!(lines.len(), starts.len(), "{table}");
    assert!(lines.iter().zip(starts).all(|(line, start)| line.starts_with(start)), "{table}");
}

#[test]
fn a_reader_that_leaves_ends_the_run_unless_a_report_is_to_be_written() {
    let folder = tempfile::tempdir().unwrap();
    let status_without_reader = |options: &str| {
        // The pipe's only reader has ended before the benchmark starts.
        let script = format!("exec > >(:); wait $!; exec \"$0\" bench pingpong {QUICK} {options}");
        run(Command::new("bash").args(["-c", &script, TWILL]).current_dir(&folder)).status
    };
    assert_eq!(status_without_reader(""), Some(141));
    assert_eq!(status_without_reader("--json run.json"), Some(0));
    let stored = fs::read_to_string(folder.path().join("run.json")).unwrap();
    assert_eq!(Report::from_json(&stored).unwrap().benchmarks[0].rows.len(), 3);
}

#[test]
fn every_benchmark_runs_on_an_odd_number_of_ranks_and_names_its_transport() {
    let names: Vec<_> = Benchmark::all().map(Benchmark::name).collect();
    for transport in ["shm", "tcp"] {
        let mut command = bench(&format!("{} -n 5 --threads 2 {QUICK} --json", names.join(" ")));
        command.env("TWILL_TRANSPORTS", transport).env("TWILL_TCP_INTERFACE", "lo");
        let Report { environment, benchmarks, .. } = report(&mut command);
        assert_eq!(environment.ranks.len(), 5);
        assert_eq!(environment.settings["TWILL_TRANSPORTS"], transport);
        assert!(benchmarks.iter().map(|series| &series.name).eq(&names));
        for series in benchmarks {
            assert_eq!(series.transports, [transport]);
            let has_one_size = ["barrier", "atomic_latency"].contains(&&*series.name);
            assert_eq!(series.rows.len(), if has_one_size { 1 } else { 3 });
            let threads_and_streams = match &*series.name {
                "multi_rate" => (1, 2),
                "thread_latency" => (2, 1),
                "thread_rate" => (2, 4),
                _ => (1, 1),
            };
            assert_eq!((series.threads, series.streams), threads_and_streams, "{}", series.name);
            for row in series.rows.iter().filter(|row| row.bytes > 0) {
                assert!(row.samples >= 10 && row.min_ns > 0.0, "{row:?}");
                assert!([row.min_ns, row.median_ns, row.p99_ns].is_sorted(), "{row:?}");
                assert_eq!(row.exposed_ns.is_some(), series.name.ends_with("_overlap"), "{row:?}");
            }
        }
    }
}

#[test]
fn with_no_name_it_takes_a_first_look_with_one_unit_of_bandwidth() {
    let table = run(&mut bench("--time 1ms --sizes 8")).succeeds().stdout;
    for name in ["pingpong", "multi_rate", "get_bandwidth", "send_overlap", "allreduce"] {
        assert!(table.contains(&format!("{name} over shm: 2 ranks")), "{table}");
    }
    assert_eq!(table.to_lowercase().matches("b/s").count(), table.matches("MB/s").count());
}

#[test]
fn a_node_with_other_work_is_named() {
    let outcome =
        while_busy(|| run(&mut bench("pingpong --sizes 8 --time 500ms --json")).succeeds());
    let report = Report::from_json(&outcome.stdout).unwrap();
    let hosts: Vec<_> = report.busy().into_iter().map(|it| it.host).collect();
    assert_eq!(hosts, [&*report.environment.ranks[0].host]);
    assert!(outcome.stderr.contains("was busy with other work"), "{}", outcome.stderr);
}

#[test]
fn under_a_launcher_it_is_one_of_the_ranks() {
    let mut command = twill("-n 3");
    command.args([TWILL, "bench", "barrier", "--time", "1ms", "--json"]);
    assert_eq!(report(&mut command).environment.ranks.len(), 3);
}

#[test]
fn a_report_in_a_file_leaves_the_table_on_standard_output() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a run; $one.json");
    fs::write(&path, "longer than the report ".repeat(1000)).unwrap();
    let table = run(bench("barrier --time 1ms --json").arg(&path)).succeeds().stdout;
    assert!(table.starts_with("barrier over shm"), "{table}");
    Report::from_json(&fs::read_to_string(path).unwrap()).unwrap();
}

#[test]
fn no_report_replaces_the_host_file() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("hosts"), "localhost:2\n").unwrap();
    run(bench("barrier --hostfile hosts --csv hosts").current_dir(&folder)).fails(1, "named twice");
}

#[test]
fn mistakes_are_named_before_anything_is_measured() {
    for (arguments, status, cause) in [
        ("pingpang", 2, "pingpong"),
        ("rate --sizes 8,lots", 2, "\"lots\""),
        ("rate --time 0", 2, "from 1ms"),
        ("rate --threads 2", 2, "--threads needs thread_latency"),
        ("rate -n many", 2, "\"many\""),
        ("barrier rate -n 1", 1, "rate needs at least 2 ranks"),
        ("rate --json /no/such/directory/report.json", 1, "cannot write /no/such"),
        ("rate --html /no/such/directory/report.html", 1, "cannot write /no/such"),
    ] {
        assert_eq!(run(&mut bench(arguments)).fails(status, cause).stdout, "", "{arguments}");
    }
}
