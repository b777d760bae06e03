//! The options for the ranks' standard input and output.

use std::fs;

use tempfile::TempDir;

use crate::{
    harness::{Running, run, script},
    remote::Hosts,
};

const BOTH: &str = "printf o; printf 'ut\\n%s\\n' $PMI_RANK; printf err >&2";

#[test]
fn each_line_gets_its_prefix_once() {
    for (options, out, err) in [
        ("-l", "[1] ", "[1] "),
        ("-prepend-pattern %h:%g.%r%%", "b:0.1%", "b:0.1%"),
        ("--tag-output", "[1,1]<stdout>:", "[1,1]<stderr>:"),
    ] {
        let outcome =
            run(&mut Hosts::new().script(&format!("--hosts a,b {options}"), BOTH)).succeeds();
        assert_eq!(outcome.lines(out), ["1", "out"], "{options}");
        assert!(outcome.stderr.lines().any(|line| line == format!("{err}err")), "{outcome:?}");
    }
}

#[test]
fn a_timestamp_precedes_the_tag_and_errors_can_join_the_output() {
    let outcome = run(&mut script("--output tag,timestamp,merge", "echo err >&2")).succeeds();
    let shape = outcome.stdout.replace(|letter: char| letter.is_ascii_digit(), "9");
    assert_eq!((&*shape, &*outcome.stderr), ("[9999-99-99T99:99:99.999Z] [9,9]<stdout>:err\n", ""));
}

#[test]
fn output_goes_to_files_that_keep_nothing_of_an_earlier_job() {
    let folder = TempDir::new().unwrap();
    let job = |options, body| run(script(options, body).current_dir(&folder));
    let text = |path: &str| fs::read_to_string(folder.path().join(path)).unwrap();
    let outcome = job("-n 2 -outfile-pattern out.%r -errfile-pattern errors", BOTH).succeeds();
    assert_eq!([text("out.0"), text("out.1"), text("errors")], ["out\n0\n", "out\n1\n", "errerr"]);
    assert_eq!(outcome.stdout + &outcome.stderr, "");
    job("-outfile-pattern out.%r", "true").succeeds();
    assert_eq!(text("out.0"), "");
    // More files than stay open at once.
    let outcome = job("-n 100 --output-filename 100%r", BOTH).succeeds();
    assert_eq!(outcome.lines("out").len(), 100);
    assert_eq!(
        [text("100%r/1/rank.007/stdout"), text("100%r/1/rank.099/stderr")],
        ["out\n7\n", "err"]
    );
    job("-outfile-pattern errors/%r", "sleep 300")
        .fails(1, "cannot write the job's output to \"errors/0\"");
}

#[test]
fn standard_input_goes_to_the_ranks_that_are_named() {
    for (options, expected) in [
        ("--stdin 1", "0 1in 2"),
        ("--stdin 2", "0 1 2in"),
        ("--stdin none", "0 1 2"),
        ("-s all", "0in 1in 2in"),
        ("-s 0,2-2", "0in 1 2in"),
    ] {
        let hosts = Hosts::new();
        let options = format!("--hosts localhost:2,a {options}");
        let job = Running::start(&mut hosts.script(&options, "echo $PMI_RANK$(cat)"));
        assert_eq!(
            job.feed(b"in".into()).finish().succeeds().lines("").join(" "),
            expected,
            "{options}"
        );
    }
}

#[test]
fn a_reader_that_ends_does_not_hold_up_the_others() {
    let hosts = Hosts::new();
    let job =
        Running::start(&mut hosts.script("--hosts a,b:2 -s all", "[ $PMI_RANK != 2 ] || wc -c"));
    assert_eq!(job.feed(vec![0; 1 << 20]).finish().succeeds().stdout.trim(), "1048576");
}
