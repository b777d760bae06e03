//! What [`#[twill::test]`](macro@crate::test) expands to.
//!
//! The test program starts itself again as a launcher, which starts it again as each rank. Every copy runs
//! just that one test.

use std::{
    env,
    ffi::OsString,
    process::{self, Command, ExitCode, Stdio, Termination},
    time::Duration,
};

use twill_launcher::{Binding, Job, Launch, OnBrokenPipe, Plan, Program, Slots};
use twill_transport::settings::Settings;

use super::{Communicator, Threading, Universe};

/// The number of ranks in the launcher, and [`RANK`] in those.
const ROLE: &str = "CARGO_TWILL_TEST";
const RANK: &str = "rank";
/// A rank's last line. A test that is not found by its name would otherwise pass.
const PASSED: &str = "twill: the rank has passed";

/// Runs the test at `path` once for each count of `ranks`, and panics if a job fails.
pub fn run<T: Threading, R: Termination>(
    path: &str,
    ranks: &[u32],
    seconds: u64,
    body: impl FnOnce(&Communicator<'_, T>) -> R,
) {
    let program = env::current_exe().expect("the test program has a path");
    let name = path.split_once("::").map_or(path, |(_, name)| name);
    let arguments =
        [name, "--exact", "--include-ignored", "--nocapture", "--test-threads=1", "--quiet"];
    match env::var(ROLE).as_deref() {
        Ok(RANK) => process::exit(run_rank(body)),
        Ok(count) => {
            let directory = OsString::from(env::current_dir().expect("the test has a directory"));
            let launch = Launch {
                program: program.into(),
                arguments: arguments.map(OsString::from).into(),
                environment: vec![(ROLE.into(), RANK.into())],
                origin: directory.clone(),
                directory,
                ..Launch::default()
            };
            process::exit(launch_job(launch, count.parse().expect("it was set below"), seconds))
        }
        Err(_) => {}
    }
    for &count in ranks {
        let mut launcher = Command::new(&program);
        launcher.args(arguments).env(ROLE, count.to_string()).stdin(Stdio::null());
        let job = launcher.output().expect("the test program can be started again");
        let [stdout, stderr] = [&job.stdout, &job.stderr].map(|it| String::from_utf8_lossy(it));
        // The test harness shows this if the test fails, or with --nocapture.
        let is_own = |line: &&str| !line.is_empty() && ![PASSED, "running 1 test"].contains(line);
        let errors = stderr.lines().filter(|_| job.status.success());
        stdout.lines().chain(errors).filter(is_own).for_each(|line| println!("{line}"));
        assert!(
            job.status.success(),
            "the job of {count} ranks ended with {}:\n{stderr}",
            job.status
        );
        assert_eq!(
            stdout.matches(PASSED).count(),
            count as usize,
            "not every rank ran {name} to its end"
        );
    }
}

fn launch_job(launch: Launch, count: u32, seconds: u64) -> i32 {
    let settings = Settings::from_env().expect("the TWILL_ variables are valid");
    // Tests run side by side, so no processor is this job's own.
    let plan = Plan { hosts: vec![Slots::local()], binding: Binding::None, ..Plan::default() };
    let programs = vec![Program { launch, count, hosts: Vec::new() }];
    let timeout = Some(Duration::from_secs(seconds));
    let job = Job {
        plan,
        programs,
        access: Default::default(),
        output: Default::default(),
        settings,
        timeout,
    };
    twill_launcher::run(job, OnBrokenPipe::EndJob).expect("the launcher runs").into()
}

fn run_rank<T: Threading, R: Termination>(body: impl FnOnce(&Communicator<'_, T>) -> R) -> i32 {
    // The harness's main thread only waits for this one. Under a name of Twill's, it does not keep a
    // deadlock from being proved. Failing that, the job runs into its time limit.
    if rustix::thread::gettid() != rustix::process::getpid() {
        let _ = std::fs::write("/proc/self/comm", "twill-test");
    }
    let universe = Universe::<T>::join().expect("the rank joins its job");
    if body(&universe.world()).report() != ExitCode::SUCCESS {
        return 1;
    }
    universe.finalize().expect("the rank leaves its job");
    println!("\n{PASSED}");
    0
}
