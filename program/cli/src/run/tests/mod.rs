//! Command lines, and the jobs that they give.

mod placement;

use std::{ffi::OsString, fs, time::Duration};

use anyhow::{Result, bail};
use tempfile::TempDir;
use twill_fuzz::{cases, mutate_text};
use twill_launcher::{Inherits, Job, remote::Starter, scheduler::Scheduler};

use super::options::{Invocation, parse};

/// Reads a line as a shell would, with variables first. A word such as `@a;b` stands for a file with
/// the lines `a` and `b`. Also returns what was ignored.
fn read(line: &str) -> Result<(Job, Vec<String>)> {
    let folder = TempDir::new()?;
    let with_file = |(index, word): (usize, String)| {
        let Some((before, text)) = word.split_once('@') else { return word };
        let path = folder.path().join(index.to_string());
        fs::write(&path, text.replace(';', "\n")).unwrap();
        format!("{before}{}", path.display())
    };
    let words = shlex::split(line).unwrap_or_default();
    let words: Vec<_> = words.into_iter().enumerate().map(with_file).collect();
    let is_variable = |word: &&String| word.starts_with(char::is_uppercase) && word.contains('=');
    let (variables, words) = words.split_at(words.iter().take_while(is_variable).count());
    let variables = variables.iter().filter_map(|it| it.split_once('='));
    let words: Vec<_> = words.iter().map(OsString::from).collect();
    match parse(&words, variables.map(|(name, value)| (name.into(), value.into())).collect())? {
        Invocation::Run(job, ignored) => Ok((*job, ignored)),
        Invocation::Print(text) => bail!(text),
    }
}

fn job(line: &str) -> Job {
    read(line).unwrap_or_else(|error| panic!("{line}: {error:#}")).0
}

/// Each program's count, name, arguments and variables.
fn programs(line: &str) -> Vec<String> {
    let describe = |program: twill_launcher::Program| {
        let launch = program.launch;
        let variables =
            launch.environment.into_iter().map(|(name, value)| [name, value].join("=".as_ref()));
        let words =
            [program.count.to_string().into(), launch.program].into_iter().chain(launch.arguments);
        Vec::from_iter(words.chain(variables)).join("|".as_ref()).display().to_string()
    };
    job(line).programs.into_iter().map(describe).collect()
}

#[test]
fn counts_are_read_in_every_spelling() {
    for flag in ["-n 3", "-np 3", "--np=3", "-n3", "--hosts a,b:2", "-host a,a,b", "-ppn 3"] {
        assert_eq!(
            programs(&format!("--oversubscribe {flag} prog -n 7")),
            ["3|prog|-n|7"],
            "{flag}"
        );
    }
}

#[test]
fn env_is_for_one_program_and_genv_for_all() {
    assert_eq!(programs("-env A 1 one x : -genv B=2=3 two"), ["1|one|x|B=2=3|A=1", "1|two|B=2=3"]);
    assert_eq!(
        programs("A1=1 A2=2 B=3 -x 'A*' -x C --mca mca_base_env_list 'B;D=4' p"),
        ["1|p|A1=1|A2=2|B=3|D=4"]
    );
}

#[test]
fn a_list_of_variables_keeps_the_others_from_other_hosts() {
    let line = "A=1 B=2 C=3 TWILL_CHECK=1 -genvlist A,B one : -envnone two : -envall three : -envexcl A,B,TWILL_CHECK four";
    let expected = ["1|one|A=1|B=2|TWILL_CHECK=1", "1|two|TWILL_CHECK=1", "1|three", "1|four"];
    assert_eq!(programs(line), expected);
    let all_but = Inherits::AllBut(vec!["A".into(), "B".into()]);
    let inherits = [(0, Inherits::Nothing), (1, Inherits::Nothing), (3, all_but)];
    assert_eq!(job(line).plan.inherits, inherits.into());
}

#[test]
fn an_option_sets_a_variable_after_a_list_in_the_environment() {
    assert_eq!(programs("OMPI_MCA_mca_base_env_list='A=1;B=2' -x A=3 p"), ["1|p|A=1|B=2|A=3"]);
}

#[test]
fn a_file_of_programs_reads_as_the_command_line_does() {
    let expected = programs("-genv A 1 -n 2 one 'a b' : -n 3 two x : three");
    for line in [
        r#"-configfile '@-genv A 1;# two parts;;-n 2 one "a b" # first;-n 3 \;  two x : three'"#,
        r#"--app '@-np 2 one "a b" :;-np 3 two x;: three' -x A=1"#,
    ] {
        assert_eq!(programs(line), expected, "{line}");
    }
}

#[test]
fn a_time_limit_is_in_seconds_unless_it_has_a_unit() {
    let options = ["600", "10m", "10min", "0:10:00"]
        .map(|limit| format!("MPIEXEC_TIMEOUT=5 --timeout {limit} p"));
    for line in options
        .iter()
        .map(String::as_str)
        .chain(["MPIEXEC_TIMEOUT=600 p", "I_MPI_JOB_TIMEOUT=600 p"])
    {
        assert_eq!(job(line).timeout, Some(Duration::from_secs(600)), "{line}");
    }
    assert_eq!(job("MPIEXEC_TIMEOUT=-1 p").timeout, None);
}

#[test]
fn what_only_tunes_another_library_is_listed() {
    let line = "OMPI_MCA_pml=ucx --mca btl self,tcp -demux select --allow-run-as-root -iface ib0 p";
    assert_eq!(read(line).unwrap().1, ["--mca btl", "-demux"]);
    assert_eq!(programs(line), ["1|p|TWILL_TCP_INTERFACE=ib0"]);
}

#[test]
fn agents_are_started_by_the_scheduler_unless_the_user_chooses_a_way() {
    let slurm = "SLURM_JOB_NODELIST=a SLURM_TASKS_PER_NODE=1";
    let by = Starter::Scheduler;
    for (line, starter, words) in [
        ("p", Starter::Shell, ""),
        ("-launcher rsh p", Starter::Shell, "rsh"),
        ("--mca plm rsh p", Starter::Shell, ""),
        ("OMPI_MCA_plm=rsh p", Starter::Shell, ""),
        ("-launcher fork p", Starter::Fork, ""),
        ("--mca plm_rsh_agent 'oarsh : ssh' --mca plm_rsh_args -q p", Starter::Shell, "oarsh -q"),
        ("HYDRA_LAUNCHER_EXTRA_ARGS=-q p", Starter::Shell, "ssh -q"),
        (&format!("{slurm} p"), by(Scheduler::Slurm), ""),
        (&format!("{slurm} OMPI_MCA_plm_rsh_agent=oarsh p"), by(Scheduler::Slurm), ""),
        (&format!("{slurm} -bootstrap ssh p"), Starter::Shell, ""),
        (&format!("{slurm} -rmk user p"), Starter::Shell, ""),
        (
            &format!("{slurm} HYDRA_BOOTSTRAP=slurm HYDRA_LAUNCHER_EXTRA_ARGS=-x --rsh oarsh p"),
            Starter::Shell,
            "oarsh",
        ),
        ("-bootstrap rsh -bootstrap-exec /pbs/bin/pbs_tmrsh p", by(Scheduler::Pbs), ""),
        ("-bootstrap-exec /lsf/blaunch p", by(Scheduler::Lsf), "/lsf/blaunch"),
    ] {
        let access = job(line).access;
        assert_eq!((access.starter, &*access.shell.words().join(" ")), (starter, words), "{line}");
    }
}

#[test]
fn mistakes_are_named() {
    for (line, cause) in [
        ("--hostfil f p", "did you mean --hostfile"),
        ("-n 0 p", "-n: \"0\" is not a whole number"),
        ("-n p q", "\"p\" is not a whole number"),
        ("-n 2", "no program"),
        ("p :", "no program"),
        ("p : : q", "a program is missing"),
        ("-wdir", "a value is missing"),
        ("--bind-to moon p", "core and none"),
        ("--map-by moon p", "socket and node"),
        ("--hosts -oProxyCommand=x p", "is not a host"),
        ("-x TWILL_TRANSPORT=shm p", "TWILL_TRANSPORTS"),
        ("p : -env TWILL_TRANSPORTS ib q", "\"ib\""),
        ("-x TWILL_COLLECTIVES=allreduce=rung p", "\"rung\" is no algorithm"),
        ("-n 16777216 p : q", "at most 16777216"),
        ("--map-by socket:moon p", "cannot honour \"moon\""),
        ("--map-by slot:PE=2 --bind-to socket p", "PE=N binds to cores"),
        ("--map-by node p : --map-by socket q", "another mapping"),
        ("-bind-to core p : -bind-to numa q", "holds for the whole job"),
        ("p : -env I_MPI_PIN_DOMAIN 2 q", "I_MPI_PIN_DOMAIN: it holds for the whole job"),
        ("-env I_MPI_PIN_DOMAIN 2 p : q", "I_MPI_PIN_DOMAIN: it holds for the whole job"),
        ("--map-by slot:PE=8 p : --map-by slot:PE=1 q", "--map-by: it holds for the whole job"),
        ("--cpus-per-proc 2 p : --cpus-per-proc 1 q", "holds for the whole job"),
        ("--rank-by node p : --rank-by slot q", "--rank-by: it holds for the whole job"),
        ("-rf '@rank 0=a' p : -rf '@rank 0=b' q", "holds for the whole job"),
        ("-hosts a,b -rankmap 0,1 p : -rankmap 1,0 q", "another mapping"),
        ("--hostfile @a p : --hostfile @b q", "its own hosts with -host"),
        ("-H a,localhost --nolocal -rf '@rank 0=localhost' p", "lists this host for rank 0"),
        ("-membind interleave:0,1 p", "numactl"),
        ("-gpus-per-proc 1 p", "cannot honour -gpus-per-proc"),
        ("--mca rmaps_dist_device mlx5_0 p", "--mca rmaps_dist_device: Twill cannot honour it"),
        ("--tune '@-x A=1' p", "sets variables"),
        ("I_MPI_PIN_DOMAIN=4:scatter p", "I_MPI_PIN_DOMAIN: cannot honour the layout"),
        ("-rf '@rank 0=a slot=0;rank 2=a slot=1' p", "rank 1 has no line"),
        ("-rf '@rank 0=a slot=0;rank 0=b' p", "line 2 (\"rank 0=b\"): rank 0 has a line"),
        ("-rf '@rank 0=a slot=1 2' p", "not a list of numbers"),
        ("--app '@-n 2 p;-n x q'", "line 2: -n: \"x\" is not"),
        ("--app '@-n 2 p;-n 3'", "line 2: -n: a program is missing"),
        ("--app '@--app f'", "cannot name another"),
        ("-outfile-pattern %x p", "has a % that is none of"),
        ("-n 2 --stdin 2 p", "the ranks are 0 to 1"),
        ("-launcher pdsh p", "cannot launch by"),
        ("--nolocal p", "leaves no host"),
        ("SLURM_JOB_NODELIST=n[1-2] SLURM_TASKS_PER_NODE=4 p", "SLURM_TASKS_PER_NODE"),
        ("PBS_NODEFILE=/no/such p", "PBS_NODEFILE: cannot read /no/such"),
    ] {
        let error = format!("{:#}", read(line).err().expect(line));
        assert!(error.contains(cause), "{line}: {error}");
    }
}

#[test]
fn a_damaged_line_or_file_is_refused_or_places_every_rank() {
    let lines = [
        "-H a:4,b --map-by ppr:2:numa:pe=2 --rank-by span --cpu-set 0-3,4-7 p",
        "-H a:4 -n 5 -bind-to user:0+2,1-3 -map-by l3cache:2 -s 1-2 p",
        "I_MPI_PIN_DOMAIN=[f,f0] I_MPI_PIN_PROCESSOR_EXCLUDE_LIST=9 -hosts-group n[1-2] p",
        "SLURM_JOB_NODELIST=n[1-2] SLURM_TASKS_PER_NODE=2(x2) SLURM_CPUS_PER_TASK=3 p",
        "-rf '@rank 0=a slot=1:0-2;rank 1=+n0 slot=0:*' --app '@-n 1 p;-n 1 q'",
    ];
    cases(1000, |rng| {
        let line = rng.choice(lines).unwrap();
        let line = mutate_text(rng, line);
        let job = read(&String::from_utf8_lossy(&line[..line.len().min(200)])).map(|it| it.0);
        let is_small = |job: &Job| job.programs.iter().all(|it| it.count < 1000);
        let placed = job.ok().filter(is_small).and_then(|job| placement::place(job).ok());
        placed.inspect(|ranks| assert!(!ranks.is_empty())).is_none()
    });
}
