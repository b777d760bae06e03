//! Runs side by side.

use twill_benches::Report;
use twill_report::{Comparison, Stored};

use crate::{has, stored::BENCH, synthetic};

fn compare(first: Stored, second: Stored) -> Comparison {
    Comparison::new(vec![("old.json".into(), first), ("new.json".into(), second)]).unwrap()
}

#[test]
fn benchmarks_line_up_by_name_and_size_and_a_change_is_better_or_worse() {
    let report = Report::from_json(BENCH).unwrap();
    let run = |rows: &[(&str, u64, f64)]| {
        let mut run = report.clone();
        run.benchmarks = (rows.iter())
            .map(|&(name, bytes, ns)| {
                let mut series = report.benchmarks[0].clone();
                series.rows.truncate(1);
                let row = &mut series.rows[0];
                (series.name, row.bytes, row.median_ns, row.mean_ns) = (name.into(), bytes, ns, ns);
                series
            })
            .collect();
        Stored::Bench(run)
    };
    let old =
        run(&[("pingpong", 8, 1000.0), ("pingpong", 64, 2000.0), ("bandwidth", 1000, 1000.0)]);
    let new = run(&[("bandwidth", 1000, 500.0), ("pingpong", 8, 1500.0), ("pingpong", 1, 900.0)]);
    let both = compare(old, new);
    let rows = "1 B - 900 ns\n 8 B 1.00 µs 1.50 µs +50.0% worse\n 64 B 2.00 µs -\n";
    has(&both.to_table(), &[rows, "1000 B 1000 MB/s 2000 MB/s +100.0% better"]);
    has(&both.to_csv(), &[r#""old.json","new.json""#, r#"8,"ns",1000,1500"#]);
    has(&both.to_html(), &["<svg", "B: new.json"]);
}

#[test]
fn validations_show_what_changed_in_the_nodes_the_checks_and_the_figures() {
    let (old, mut new) = (synthetic::run(8, None), synthetic::run(8, Some(5)));
    new.nodes[5].devices[0].firmware = "22.31.1014".into();
    let table = compare(Stored::Validation(old.into()), Stored::Validation(new.into())).to_table();
    let firmware = "firmware 22.39.1002 22.39.1002; 22.31.1014 on node005";
    has(&table, &[firmware, "pairs: latency - FAIL", "UTC PASS", "UTC FAIL"]);
    let worse = table.lines().filter(|line| line.contains("  node") && line.ends_with("worse"));
    assert!(worse.map(|line| &line[2..9]).eq(["node005"; 2]), "{table}");
}

#[test]
fn reports_of_two_kinds_are_refused() {
    let validation = Stored::Validation(Box::default());
    let runs = vec![("a".into(), Stored::from_json(BENCH).unwrap()), ("b".into(), validation)];
    let error = Comparison::new(runs).err().unwrap().to_string();
    has(&error, &[r#""a" is from twill bench, and "b" from twill validate"#]);
}
