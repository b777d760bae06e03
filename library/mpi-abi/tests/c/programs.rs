//! The programs in `tests/programs`, each in both ABIs at the rank counts on its first line.

use std::{fs, process::Output};

use twill_mpi_table::Abi;

use crate::install::{Program, launcher, source, succeeds};

fn passes(name: &str) {
    let text = fs::read_to_string(source(name)).unwrap();
    let (_, counts) = text.lines().next().unwrap().split_once("ranks:").unwrap();
    let counts: Vec<_> = counts.trim_end_matches("*/").split_whitespace().collect();
    let standard = Program::build(name, Abi::Standard);
    for ranks in &counts {
        succeeds(&mut standard.on(ranks));
    }
    // The ABIs differ in nothing that depends on the number of ranks.
    succeeds(&mut Program::build(name, Abi::Mpich).on(counts[counts.len() / 2]));
}

macro_rules! programs {
    ($($test:ident: $name:literal,)*) => {$(
        #[test]
        fn $test() {
            passes($name);
        }
    )*};
}

programs! {
    every_mode_of_send_delivers: "point_to_point",
    every_form_of_wait_and_test_completes_requests: "completion",
    a_burst_with_odd_messages_in_it_arrives_whole: "bursts",
    allocated_memory_carries_messages_and_is_not_shared_with_a_child: "allocated",
    a_buffer_may_be_freed_before_its_inactive_request: "remapped",
    bad_arguments_give_their_error_class: "errors",
    derived_types_pick_their_bytes: "datatypes",
    every_collective_works_in_every_form: "collectives",
    blocking_and_nonblocking_calls_may_interleave_differently: "collective_order",
    receives_that_exhaust_memory_give_an_error: "receives_exhaust_memory",
    threads_create_communicators_at_once: "threads_create",
    threads_pass_requests_and_share_a_type: "thread_requests",
    threads_share_a_communicator_that_has_no_any_tag: "no_any_tag",
    ranks_may_send_before_they_receive: "send_first",
    a_session_needs_no_world: "groups_first",
    a_session_begins_while_another_thread_communicates: "session_threads",
    intercommunicators_come_and_go_with_no_barrier: "intercomm_churn",
    every_rank_spawns_from_itself: "spawn_from_self",
    groups_and_communicators_are_made_in_every_way: "creation",
    jobs_connect_by_spawn_port_name_and_socket: "dynamic",
    communicators_split_by_hardware: "hardware",
    neighbours_exchange_on_every_topology: "topologies",
    partitions_are_sent_one_by_one: "partitioned",
    infos_attributes_and_queries_work: "environment",
    tools_read_and_write_settings_and_read_queues_and_counters: "tools",
    every_access_works_in_every_epoch_and_window: "one_sided",
    a_passive_target_need_not_call_mpi: "passive_target",
    windows_answer_queries_and_refuse_misuse: "windows",
    a_short_send_is_copied_before_its_call_returns: "reused_buffers",
    sends_and_receives_are_cancelled_in_any_order: "cancels",
    a_revoked_communicator_leaves_nothing_behind: "revoke_churn",
    random_programs_agree_with_their_model: "random_programs",
    an_early_message_reaches_its_communicator: "early_message",
    wrong_arguments_and_epochs_give_their_class_at_their_handler: "misuse",
    an_input_may_not_share_memory_with_an_output: "aliasing",
    a_message_ends_between_elements_and_an_empty_one_needs_no_type: "type_matching",
    strings_keep_their_bytes_and_ignored_hints_are_not_reported: "hints",
    a_failed_request_is_reported_while_others_are_pending: "failed_request",
    large_arguments_give_the_no_memory_error: "large_arguments",
    fortrans_procedures_take_each_compilers_sections: "fortran_symbols",
    files_have_modes_pointers_hints_and_representations: "files",
    random_views_and_accesses_agree_with_a_byte_array: "file_model",
    file_access_takes_few_calls_overlaps_and_reports_failures: "file_calls",
}

#[test]
fn a_failed_request_ends_the_job_while_others_are_pending() {
    let output = Program::build("failed_request", Abi::Standard).on("2").arg("fatal").output();
    let stderr = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(stderr.contains("MPI_Waitall: request 2"), "{stderr}");
}

#[test]
fn no_lock_and_no_flush_starves() {
    let program = Program::build("fairness", Abi::Standard);
    for transport in ["shm", "tcp"] {
        succeeds(program.on("5").env("TWILL_TRANSPORTS", transport));
    }
}

#[test]
fn the_first_session_of_a_funneled_process_must_begin_on_its_main_thread() {
    succeeds(Program::build("session_threads", Abi::Standard).on("2").arg("funneled"));
}

#[test]
fn each_large_allocation_may_fail() {
    let program = Program::build("no_memory", Abi::Standard);
    succeeds(&mut program.on("1"));
    succeeds(&mut program.on("3"));
    succeeds(program.on("3").env("TWILL_FAKE_LAYOUT", "0,1").env("TWILL_SHM_SINGLE_COPY", "off"));
}

#[test]
fn windows_work_by_messages_where_memory_is_out_of_reach() {
    let program = Program::build("one_sided", Abi::Standard);
    succeeds(program.on("3").env("TWILL_TRANSPORTS", "tcp"));
    succeeds(program.on("3").env("TWILL_SHM_SINGLE_COPY", "off"));
}

#[test]
fn random_programs_agree_with_their_model_under_other_conditions() {
    let program = Program::build("random_programs", Abi::Standard);
    let conditions = [
        ("TWILL_TRANSPORTS", "tcp"),
        ("TWILL_FAKE_LAYOUT", "0:2,1,2"),
        ("TWILL_UNEXPECTED_BUDGET", "0"),
        ("POLLING_THREAD", "1"),
    ];
    for ((name, value), first) in conditions.into_iter().zip(["100", "200", "300", "400"]) {
        succeeds(program.on("4").args([first, "3"]).env(name, value));
    }
}

#[test]
fn survivors_use_every_call_of_fault_tolerance() {
    for (abi, transports) in [(Abi::Standard, "shm"), (Abi::Mpich, "tcp")] {
        let program = Program::build("recovery", abi);
        let mut job = launcher("6");
        job.arg("--fault-tolerant").arg(&program.path).env("TWILL_TRANSPORTS", transports);
        let Output { status, stdout, stderr } = job.output().unwrap();
        let output = String::from_utf8([stdout, stderr].concat()).unwrap();
        assert!(status.success() && output.matches("has survived").count() == 3, "{output}");
    }
}

/// The status and the output of a job that `fatal.c` ends.
fn ended_by(how: &str) -> (Option<i32>, String) {
    let output = Program::build("fatal", Abi::Standard).on("2").arg(how).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn abort_ends_the_job_with_its_code_and_loses_no_output() {
    let (status, output) = ended_by("abort");
    assert_eq!(status, Some(42), "{output}");
    assert!(output.contains("last words"), "{output}");
}

#[test]
fn a_fatal_error_names_the_call_the_value_and_the_class() {
    let (status, output) = ended_by("error");
    assert_eq!(status, Some(6), "{output}");
    assert!(
        ["MPI_Send", "4711", "MPI_ERR_RANK"].iter().all(|part| output.contains(part)),
        "{output}"
    );
}

#[test]
fn a_fatal_error_before_init_escapes_control_characters() {
    let (_, output) = ended_by("control");
    assert!(output.contains("\\u{1b}[2J") && !output.contains('\x1b'), "{output:?}");
}

#[test]
fn a_call_outside_init_and_finalize_says_so() {
    for (how, cause) in [("early", "before MPI_Init"), ("late", "after MPI_Finalize")] {
        let (status, output) = ended_by(how);
        assert!(status != Some(0) && output.contains(cause), "{output}");
    }
}
