//! MPI-IO under conditions that a program cannot choose for itself.

use std::process::{Command, Output};

use twill_mpi_table::Abi;

use crate::install::{Program, launcher, succeeds};

fn output_of(job: &mut Command) -> String {
    let Output { status, stdout, stderr } = job.output().unwrap();
    let output = String::from_utf8([stdout, stderr].concat()).unwrap();
    assert!(status.success(), "{output}");
    output
}

#[test]
fn files_agree_with_their_model_across_nodes() {
    let program = Program::build("file_model", Abi::Standard);
    let conditions = [("TWILL_TRANSPORTS", "tcp"), ("TWILL_FAKE_LAYOUT", "0:2,1,2")];
    for ((name, value), first) in conditions.into_iter().zip(["100", "200"]) {
        succeeds(program.on("4").args([first, "15"]).env(name, value));
    }
}

#[test]
fn a_failure_at_an_aggregator_reaches_other_nodes() {
    succeeds(Program::build("file_calls", Abi::Standard).on("3").env("TWILL_FAKE_LAYOUT", "0:2,1"));
}

#[test]
fn a_later_window_does_not_take_the_data_of_an_earlier_one() {
    let nodes: Vec<_> = (0..20).map(|node| node.to_string()).collect();
    let program = Program::build("file_windows", Abi::Standard);
    succeeds(program.on("20").env("TWILL_FAKE_LAYOUT", nodes.join(",")));
}

#[test]
fn a_death_inside_a_write_is_an_error_for_the_others_and_leaves_no_side_file() {
    let program = Program::build("file_survivors", Abi::Standard);
    for arguments in [&["0"][..], &["2"], &["0", "atomic"], &["2", "atomic"]] {
        let output =
            output_of(launcher("4").arg("--fault-tolerant").arg(&program.path).args(arguments));
        assert_eq!(output.matches("has survived").count(), 3, "{output}");
    }
}

#[test]
fn a_program_that_checks_nothing_does_not_lose_its_data_in_silence() {
    let program = Program::build("file_unchecked", Abi::Standard);
    for (path, cause) in [("/dev/full", "No space left"), ("/no-folder/data", "No such file")] {
        let output = output_of(program.on("1").arg(path));
        assert!(output.contains(path) && output.contains(cause), "{output}");
    }
    assert_eq!(output_of(program.on("1").arg("/dev/null")), "");
}
