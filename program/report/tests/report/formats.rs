//! The table, JUnit, the page and CSV.

use std::{env, fs, path::Path};

use quick_xml::{Reader, events::Event};
use serde_json::Value;
use twill_report::{Distribution, Format, Outcome, Stored, Validation, Verdict};

use crate::{
    has,
    stored::{BENCH, DOCTOR_REPORTS, VALIDATIONS, every_format, leaves},
    synthetic,
};

/// The names of the elements of a document, which must be well formed.
fn elements(xml: &str) -> Vec<String> {
    let (mut reader, mut names) = (Reader::from_str(xml), Vec::new());
    loop {
        match reader.read_event().unwrap() {
            Event::Start(tag) | Event::Empty(tag) => {
                assert!(tag.attributes().all(|attribute| attribute.is_ok()));
                names.push(tag.name().0.to_owned());
            }
            Event::Eof => return names,
            _ => {}
        }
    }
}

#[test]
fn only_a_complete_run_with_a_pass_and_no_failure_passes() {
    let verdict = |change: fn(&mut Validation)| {
        let mut run = synthetic::run(2, None);
        change(&mut run);
        run.conclude();
        let has_fault = elements(&run.to_junit()).iter().any(|it| it == "error" || it == "failure");
        assert_eq!(has_fault, run.verdict != Verdict::Pass);
        run.verdict
    };
    assert_eq!(verdict(|_| {}), Verdict::Pass);
    assert_eq!(verdict(|run| run.checks[0].outcome = Outcome::Fail), Verdict::Fail);
    assert_eq!(verdict(|run| run.interrupted = true), Verdict::CouldNotRun);
    assert_eq!(verdict(|run| run.obstacle = Some("no device".into())), Verdict::CouldNotRun);
    assert_eq!(verdict(|run| run.checks.retain(|it| it.name == "atomics")), Verdict::CouldNotRun);
}

#[test]
fn the_table_of_128_nodes_fits_a_screen_and_ends_with_the_slow_node_and_the_verdict() {
    let table = synthetic::run(128, Some(77)).to_table();
    let parts = [
        "pass verbs RDMA read 128 of 128",
        "skipped verbs atomics 0 of 128",
        "verbs: atomics node[000-127] it has no atomics",
        "node077 mlx5_0:1 symbol_error 5 95 +90",
        "point at node077 (127 checks).\nFAIL: 128 passed, 127 failed, 128 skipped, on 128 nodes",
    ];
    has(&table, &parts);
    assert!(table.lines().count() < 50, "{table}");
}

#[test]
fn junit_has_a_case_for_each_check_and_a_skip_is_no_pass() {
    let xml = synthetic::run(3, Some(1)).to_junit();
    let count = |name| elements(&xml).iter().filter(|element| *element == name).count();
    assert_eq!(["testsuite", "testcase", "failure", "skipped"].map(count), [2, 8, 2, 3]);
    let totals = r#"name="twill validate" tests="8" failures="2" errors="0" skipped="3""#;
    has(&xml, &[totals, r#"message="over 2 µs (points at node001)""#]);
}

/// With `KEEP_PAGES=DIRECTORY`, the pages are kept there for viewing.
#[test]
fn a_page_has_the_verdict_first_and_a_dark_cross_for_the_slow_node() {
    for nodes in [3, 128, 130] {
        let page = synthetic::run(nodes, (nodes > 3).then_some(17)).to_html();
        if let Some(directory) = env::var_os("KEEP_PAGES") {
            fs::write(Path::new(&directory).join(format!("{nodes}.html")), &page).unwrap();
        }
        let (top, rest) = page.split_once("</header>").unwrap();
        assert!(top.contains(if nodes > 3 { "<h1>FAIL" } else { "<h1>PASS" }));
        assert_eq!(rest.matches("<svg").count(), 5);
        let across = if nodes > 128 { nodes / 2 } else { nodes };
        let cross = if nodes > 3 { 2 * (across - 1) + usize::from(nodes > 128) } else { 0 };
        assert_eq!(rest.matches(r#"<rect class="h4""#).count(), 2 * cross);
        assert!(["<script", "<link", "src=", "href=", "url("].iter().all(|it| !page.contains(it)));
        assert!(page.len() < 1 << 20, "{nodes} nodes take {} bytes", page.len());
    }
}

#[test]
fn one_slow_node_of_three_is_dark_and_one_slow_link_of_many_is_ringed() {
    let page = synthetic::run(3, Some(1)).to_html();
    assert_eq!(page.matches(r#"<rect class="h4""#).count(), 2 * 4);
    let mut run = synthetic::run(40, None);
    run.pairs[50].latency_ns = None;
    let page = run.to_html();
    has(&page, &[r#"<rect class="h6" x="12" y="1""#, "node001 to node012: -", "no figure"]);
    assert_eq!(page.matches(r#"r="7""#).count(), 1);
}

#[test]
fn a_run_that_never_began_renders_in_every_format() {
    let run = Validation { obstacle: Some("no host answered".into()), ..Validation::default() };
    let formats = every_format(&Stored::Validation(run.into()));
    has(&formats[0], &["no host answered", "COULD NOT RUN"]);
    has(&formats[1], &["no host answered", "<h1>COULD NOT RUN"]);
}

#[test]
fn names_are_escaped_in_every_format() {
    const NAME: &str = "=1+1;\"><odd>&]]>\u{1b}[2J\u{9b}\u{0}\u{202e}\u{ffff}\n=2,=3";
    let profile = twill_profile::example(3, Some(1)).to_json();
    for text in [VALIDATIONS[0], DOCTOR_REPORTS[0], BENCH, &profile] {
        let original: Value = serde_json::from_str(text).unwrap();
        let mut value = original.clone();
        let is_fixed = |pointer: &str| {
            ["format", "verdict", "outcome", "unit", "severity", "class"]
                .iter()
                .any(|it| pointer.ends_with(it))
        };
        for (pointer, old) in leaves(&original) {
            if let Some(old) = old.as_str().filter(|_| !is_fixed(&pointer)) {
                *value.pointer_mut(&pointer).unwrap() = format!("{NAME}{old}").into();
            }
        }
        let formats = every_format(&Stored::from_json(&value.to_string()).unwrap());
        assert!(formats[..3].iter().all(|format| format.contains("odd")));
        for format in &formats {
            assert!(
                !format.contains(['\u{1b}', '\u{9b}', '\0', '\u{202e}', '\u{ffff}']),
                "{format}"
            );
            assert!(!format.contains("\n=2"));
            assert!(!(format.starts_with('<') && format.contains("<odd")), "{format}");
        }
        for sheet in [&formats[2], &formats[5]] {
            let rows = csv::Reader::from_reader(sheet.as_bytes()).into_records();
            assert!(rows.map(Result::unwrap).all(|row| row.iter().all(|it| !it.starts_with('='))));
        }
        assert!(
            formats.get(6).is_none_or(|junit| elements(junit).iter().all(|name| name != "odd"))
        );
    }
}

#[test]
fn a_benchmarks_csv_has_a_row_for_each_size_with_the_stored_figures() {
    let report = twill_benches::Report::from_json(BENCH).unwrap();
    let sheet = Stored::Bench(report.clone()).render(Format::Csv);
    let mut reader = csv::Reader::from_reader(sheet.as_bytes());
    let column = reader.headers().unwrap().iter().position(|name| name == "median_ns").unwrap();
    let medians = reader.records().map(|row| row.unwrap()[column].parse::<f64>().unwrap());
    assert!(medians.eq(report.benchmarks.iter().flat_map(|it| &it.rows).map(|it| it.median_ns)));
}

#[test]
fn percentiles_of_a_distribution_are_within_two_percent() {
    let mut times = Distribution::default();
    times.add((1..=1000).map(|it| f64::from(it) * 10.0));
    for (percent, exact) in [(0.0, 10.0), (50.0, 5000.0), (99.0, 9900.0), (100.0, 10_000.0)] {
        assert!((times.percentile(percent).unwrap() / exact - 1.0).abs() <= 0.02, "{percent}");
    }
}
