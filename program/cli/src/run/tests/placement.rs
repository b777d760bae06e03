//! Where command lines put ranks, on made-up hosts.
//!
//! Every host has two sockets, each a NUMA domain with two L3 caches of two cores. Core N has the
//! CPUs N and N + 8. In hwloc's terms that is `package:2 [numa] l3:2 l2:2 core:1 pu:2`, on which the
//! rows of [`OPEN_MPI`], [`HYDRA`] and [`INTEL_MPI`] are what Open MPI 5.0.11, MPICH 5.0 and
//! Intel MPI 2021.18 print.

use std::time::Instant;

use twill_launcher::{Action, Coordinator, Cpu, Cpus, Device, Input, Job, Machine, Order, Report};
use twill_transport::JobKey;

use super::job;

/// A command line, and for each rank its host and then its cores, or after `#` its CPUs. A host
/// alone means that it is not bound.
type Row = (&'static str, &'static str);

const OPEN_MPI: &[Row] = &[
    ("-H a:8,b:8 --map-by ppr:1:package", "a0-3 a4-7 b0-3 b4-7"),
    ("-H a:8,b:8 -n 4 --map-by ppr:1:package:PE=2", "a0-1 a4-5 b0-1 b4-5"),
    ("-H a:8,b:8 -n 6 --map-by ppr:2:package --bind-to core", "a0 a1 a4 a5 b0 b1"),
    ("-H a:8,b:8 --map-by ppr:2:node:PE=3", "a0-2 a4-6 b0-2 b4-6"),
    ("-H a:8,b:8 --npersocket 2 --bind-to core -n 4", "a0 a1 a4 a5"),
    ("-H a:8,b:8 --pernode --bind-to core", "a0 b0"),
    ("-H a:8,b:8 --npernode 2 --bind-to core", "a0 a1 b0 b1"),
    ("-H a:8,b:8 -n 4 --map-by slot:PE=4", "a0-3 a4-7 b0-3 b4-7"),
    ("-H a:8,b:8 -n 3 --map-by node:PE=2", "a0-1 b0-1 a2-3"),
    ("-H a:8 -n 2 --map-by slot:PE=2:HWTCPUS", "a0 a1"),
    ("-H a:2,b:2 -n 3 --map-by slot --bind-to core", "a0 a1 b0"),
    ("-H a:2,b:2 -n 3 --map-by core", "a0 a1 b0"),
    ("-H a:3,b:1,c:2 --map-by node --bind-to core", "a0 b0 c0 a1 c1 a2"),
    ("-H a:8 -n 5 --map-by slot --bind-to package", "a0-3 a0-3 a0-3 a0-3 a4-7"),
    ("-H a:8 -n 2 --bind-to package", "a0-3 a4-7"),
    ("-H a:8 -n 2 --map-by numa", "a0-3 a4-7"),
    ("-H a:4,b:4 -n 6 --map-by package --bind-to core --rank-by slot", "a0 a4 a1 a5 b0 b4"),
    ("-H a:4,b:4 -n 6 --map-by package --bind-to core --rank-by fill", "a0 a1 a4 a5 b0 b4"),
    ("-H a:4,b:4 -n 6 --map-by package:span --bind-to core", "a0 a4 b0 b4 a1 a5"),
    ("-H a:8,b:8 --map-by ppr:2:package --bind-to core --rank-by span", "a0 a4 b0 b4 a1 a5 b1 b5"),
    ("-H a:2,b:2 --map-by core --rank-by node", "a0 b0 a1 b1"),
    ("-H a:2,b:2 --map-by node --bind-to core --rank-by slot", "a0 a1 b0 b1"),
    ("-H a:8 -n 3 --map-by pe-list=1,2,5:ordered", "a1 a2 a5"),
    (
        "-H a:2,b:2 --rankfile '@rank 0=b slot=1:0-2;rank 1=a slot=0:0,1;rank 2=a slot=5-6'",
        "b4-6 a0-1 a5-6",
    ),
    ("-H a:2 -n 2 --bind-to none", "a a"),
];

const HYDRA: &[Row] = &[
    ("-hosts a:3 -bind-to core", "a0 a1 a2"),
    ("-hosts a:5 -bind-to core:2", "a0-1 a2-3 a4-5 a6-7 a0-1"),
    ("-hosts a:4 -bind-to core:3", "a0-2 a3-5 a0,6-7 a1-3"),
    ("-hosts a:3 -bind-to hwthread", "a#0 a#8 a#1"),
    ("-hosts a:3 -bind-to hwthread:4", "a0-1 a2-3 a4-5"),
    ("-hosts a:3 -bind-to socket", "a0-3 a4-7 a0-3"),
    ("-hosts a:3 -bind-to numa", "a0-3 a4-7 a0-3"),
    ("-hosts a:3 -bind-to l3cache", "a0-1 a2-3 a4-5"),
    ("-hosts a:2 -bind-to l2ucache:2", "a0-1 a2-3"),
    ("-hosts a:2 -bind-to machine", "a0-7 a0-7"),
    ("-hosts a:3 -bind-to rr", "a#0 a#1 a#2"),
    ("-hosts a:4 -bind-to user:0+2,1+4,3", "a#0,2 a#1,4 a#3 a"),
    ("-hosts a:4 -bind-to core -map-by socket", "a0 a4 a1 a5"),
    ("-hosts a:3 -bind-to core:2 -map-by numa", "a0-1 a4-5 a2-3"),
    ("-hosts a:3 -bind-to core -map-by core:2", "a0 a2 a4"),
    ("-hosts a:3 -bind-to hwthread -map-by core", "a#0 a#1 a#2"),
    ("-hosts a:3 -bind-to socket -map-by l3cache", "a0-3 a0-3 a4-7"),
    ("-hosts a,b -ppn 2 -n 5 -bind-to core", "a0 a1 b0 b1 a2"),
    ("-hosts a,b -rankmap 1,0,1 -n 3 -bind-to core", "b0 a0 b1"),
    ("-f '@a:2 binding=user:3,5;b:1' -bind-to core", "a#3 a#5 b0"),
];

const INTEL_MPI: &[Row] = &[
    ("I_MPI_PIN_DOMAIN=socket -hosts a:4", "a0-3 a4-7 a0-3 a4-7"),
    ("I_MPI_PIN_DOMAIN=numa -hosts a:3", "a0-3 a4-7 a0-3"),
    ("I_MPI_PIN_DOMAIN=cache3 -hosts a:2", "a0-1 a4-5"),
    ("I_MPI_PIN_DOMAIN=core -hosts a:4", "a0 a1 a4 a5"),
    ("I_MPI_PIN_DOMAIN=auto -hosts a:4", "a0-1 a2-3 a4-5 a6-7"),
    ("I_MPI_PIN_DOMAIN=omp -hosts a:2", "a0-3 a4-7"),
    ("I_MPI_PIN_DOMAIN=omp OMP_NUM_THREADS=4 -hosts a:2", "a0-1 a4-5"),
    ("I_MPI_PIN_ORDER=compact -genv I_MPI_PIN_DOMAIN 4 -hosts a:2", "a0-1 a2-3"),
    ("I_MPI_PIN_DOMAIN=2 I_MPI_PIN_ORDER=scatter -hosts a:3", "a0 a4 a2"),
    ("I_MPI_PIN_DOMAIN=2 I_MPI_PIN_ORDER=spread -hosts a:4", "a0 a2 a4 a6"),
    ("I_MPI_PIN_PROCESSOR_LIST=3,0-1 -hosts a:3", "a#3 a#0 a#1"),
    ("I_MPI_PIN_PROCESSOR_EXCLUDE_LIST=0-1,8-9 -hosts a:3", "a2-3 a4-5 a6-7"),
];

/// As the manuals of Open MPI 4, Hydra and Intel MPI have them.
const FROM_MANUALS: &[Row] = &[
    ("-H a:4 --map-by socket --bind-to core", "a0 a4 a1 a5"),
    ("-H a:4 --map-by ppr:2:socket:pe=2 --rank-by socket", "a0-1 a4-5 a2-3 a6-7"),
    ("-H a:4 --map-by socket:PE=2,OVERSUBSCRIBE --rank-by core", "a0-1 a2-3 a4-5 a6-7"),
    ("-H a:2 --cpus-per-proc 3", "a0-2 a4-6"),
    ("-H a,b --map-by ppr:1:l3cache --bind-to numa -n 5", "a0-3 a0-3 a4-7 a4-7 b0-3"),
    ("-H a:2 --cpu-set 1-6 --map-by slot:PE=2 -n 3 --oversubscribe", "a1-2 a3-4 a5-6"),
    ("-H a:2 --cpu-set 2-3,6-7 --bind-to none", "a2-3,6-7 a2-3,6-7"),
    ("-H a:2 --cpu-list 5,1 --bind-to cpu-list:ordered", "a5 a1"),
    ("-H a,b -n 3 --bynode --bind-to-core", "a0 b0 a1"),
    ("-H a,b -rf '@rank 1=+n0 slot=0:*;rank 0=+n1 slot=0:1,1:0'", "b1,4 a0-3"),
    ("--hostfile '@b;a;b' --mca rmaps seq --bind-to core", "b0 a0 b1"),
    ("--hostfile '@a slots=1 max_slots=1;b slots=1' -n 3 --bind-to none", "a b b"),
    ("OMPI_MCA_hwloc_base_binding_policy=none -H a:2", "a a"),
    ("-H a:2,b:2 --mca rmaps_base_mapping_policy node", "a0-3 b0-3 a4-7 b4-7"),
    ("-H a:2,b:2 --map-by core:PE=4:span", "a0-3 a4-7 b0-3 b4-7"),
    ("-hosts a:3 -bind-to gpu -map-by gpu", "a0-3 a4-7 a0-3"),
    ("-hosts a:2 -bind-to gpu1", "a4-7 a4-7"),
    ("-hosts a -bind-to gpu:2", "a0-7"),
    ("-hosts a -bind-to ib", "a4-7"),
    ("-hosts a -bind-to pci:1a:00.0", "a0-3"),
    ("I_MPI_PIN_DOMAIN=4:platform -hosts a:2", "a#0-3 a#4-7"),
    ("I_MPI_PIN_DOMAIN=[55,aa] -hosts a:2", "a#0,2,4,6 a#1,3,5,7"),
    ("I_MPI_PIN_PROCESSOR_LIST=allcores:map=scatter -hosts a:3", "a0 a4 a1"),
    ("I_MPI_PIN=off -hosts a:2", "a a"),
    ("I_MPI_PIN=off -hosts a:2 -bind-to core", "a0 a1"),
    (
        "I_MPI_PERHOST=2 -hosts-group n[1-2] -binding 'pin=1;domain=cache3'",
        "n10-1 n14-5 n20-1 n24-5",
    ),
];

const DEFAULTS: &[Row] = &[
    ("-H a", "a0-7"),
    ("-H a:2,b:4", "a0-3 a4-7 b0-1 b2-3 b4-5 b6-7"),
    ("-H a:3", "a0-1 a2-4 a5-7"),
    ("-H a:6", "a0 a1 a2-3 a4 a5 a6-7"),
    ("-H a:10", "a#0 a#8 a1 a2 a3 a#4 a#12 a5 a6 a7"),
    ("-H a:17", "a a a a a a a a a a a a a a a a a"),
    ("-H a,b:2 -n 5 --bind-to none", "a b b a b"),
    ("-H a:4 --map-by numa", "a0-1 a4-5 a2-3 a6-7"),
    ("-H a:3 --cpu-set 0-2 --map-by l3cache", "a0 a2 a1"),
    ("OMP_NUM_THREADS=8 -H a:2", "a0-3 a4-7"),
    ("OMP_NUM_THREADS=8 -H a:2 --map-by core", "a0-3 a4-7"),
    ("OMP_NUM_THREADS=8 -H a:2 --bind-to core", "a0 a1"),
    ("OMP_NUM_THREADS=8 -H a:3", "a a a"),
    ("OMP_NUM_THREADS=8 -H a:4 --map-by numa", "a0-3 a4-7 a0-3 a4-7"),
    ("-H a:4 -n 1 p : -n 3 -H b:2,a:2", "a0-3 b0-3 b4-7 a4-7"),
];

/// Options and variables together.
const COMBINATIONS: &[Row] = &[
    ("-H a --map-by 'seq:PE=2:FILE=@b;a;b'", "b0-1 a0-1 b2-3"),
    ("-rf '@rank 0=b;rank 1=b' --cpus-per-proc 2", "b0-1 b2-3"),
    ("-H a,b,a --map-by seq --bind-to core", "a0 b0 a1"),
    ("--hosts a,b --cpus-per-proc 2 p : --hosts a,b --cpus-per-proc 2", "a0-1 b0-1"),
    ("-H a -env I_MPI_PIN_DOMAIN core p : -H b -env I_MPI_PIN_DOMAIN core", "a0 b0"),
    ("OMPI_MCA_rmaps_base_cpus_per_proc=1 -H a:2 --cpus-per-proc 2", "a0-1 a2-3"),
    ("OMPI_MCA_rmaps_base_mapping_policy=node:PE=1 -H a:2,b --cpus-per-proc 2", "a0-1 b0-1 a2-3"),
    ("I_MPI_PIN_DOMAIN=socket -H a:2 --cpus-per-proc 2", "a0-1 a2-3"),
    ("I_MPI_PIN_DOMAIN=core -hosts a:2,b:2 --rank-by node", "a0 b0 a4 b4"),
    ("I_MPI_PIN=off -hosts a:2,b:2 -rr", "a b a b"),
    ("I_MPI_PIN_DOMAIN=socket -hosts a:2,b:2 -rr", "a0-3 b0-3 a4-7 b4-7"),
    ("I_MPI_PIN_DOMAIN=core -hosts a:4,b -rr", "a0 b0 a1 a4 a5"),
    ("I_MPI_PIN_DOMAIN=core I_MPI_PIN_ORDER=scatter -hosts a:3,b -rr", "a0 b0 a4 a1"),
    ("I_MPI_PIN_PROCESSOR_LIST=3,1 -hosts a:2,b -rr", "a#3 b#3 a#1"),
    ("I_MPI_PIN=off -hosts a:2 --map-by socket", "a0-3 a4-7"),
];

const ALLOCATIONS: &[Row] = &[
    ("SLURM_JOB_NODELIST=a,b SLURM_TASKS_PER_NODE=2(x2) -H b,b.cluster", "b0-3 b4-7"),
    ("SLURM_JOB_NODELIST=a,b SLURM_TASKS_PER_NODE=2(x2) -H b.cluster,b -ppn 1", "b0-7"),
    (
        "SLURM_JOB_NODELIST=a,b SLURM_TASKS_PER_NODE=2(x2) -rf '@rank 0=b;rank 1=b.cluster'",
        "b0-3 b4-7",
    ),
    ("SLURM_JOB_NODELIST=[a-c] SLURM_STEP_ID=0 -H a", "a0-7"),
    ("SLURM_JOB_NODELIST=a,b,c SLURM_TASKS_PER_NODE=2(x2),1", "a0-3 a4-7 b0-3 b4-7 c0-7"),
    (
        "SLURM_JOB_NODELIST=a,b SLURM_TASKS_PER_NODE=2(x2) SLURM_CPUS_PER_TASK=4",
        "a0-1 a4-5 b0-1 b4-5",
    ),
    ("SLURM_JOB_NODELIST=a,b SLURM_JOB_CPUS_PER_NODE=16,8 SLURM_CPUS_PER_TASK=8", "a0-3 a4-7 b0-3"),
    ("SLURM_JOB_NODELIST=a,b SLURM_TASKS_PER_NODE=8(x2) -n 2 -ppn 1", "a0-7 b0-7"),
    (
        "SLURM_JOB_NODELIST=a,b SLURM_TASKS_PER_NODE=8(x2) --map-by ppr:1:socket",
        "a0-3 a4-7 b0-3 b4-7",
    ),
    ("SLURM_JOB_NODELIST=a,b SLURM_TASKS_PER_NODE=2(x2) SLURMD_NODENAME=a --nolocal", "b0-3 b4-7"),
    ("SLURM_JOB_NODELIST=a,b SLURM_TASKS_PER_NODE=2(x2) -H b", "b0-7"),
    ("PBS_NODEFILE='@a;a;b'", "a0-3 a4-7 b0-7"),
    ("LSB_MCPU_HOSTS='a 1 b 2 '", "a0-7 b0-3 b4-7"),
    ("LSB_DJOB_HOSTFILE='@a;b;b' -n 2", "a0-7 b0-7"),
    ("PE_HOSTFILE='@a 1 all.q UNDEFINED;b 1 all.q 0,0;a 1 fast.q UNDEFINED'", "a0-3 a4-7 b0-7"),
];

/// A command line, and why no rank starts.
const REFUSALS: &[Row] = &[
    ("-H a,b -n 5 --map-by ppr:1:socket", "the hosts have room for 4"),
    ("-H a:2 -n 3 --nooversubscribe", "the hosts have room for 2"),
    ("--hostfile '@a max_slots=2' -n 3", "the hosts have room for 2"),
    ("-H a --map-by ppr:2:socket:PE=3", "host a: it has 8 of Core to use, not 4 times 3"),
    ("-H a --map-by ppr:4:node:PE=3", "host a: it has 8 of Core to use, not 4 times 3"),
    ("OMPI_MCA_rmaps_base_oversubscribe=1 -H a:2 -n 3 --nooversubscribe", "have room for 2"),
    ("-f '@a max_slots=1' -rf '@rank 0=a;rank 1=a'", "host a: it has room for 1 of"),
    ("-H a,b -rankmap 1,1 --nooversubscribe", "host b: it has room for 1 of"),
    ("-rf '@rank 0=a;rank 1=a' -H a p : -H b", "host a: the mapping lists it for a program whose"),
    ("-H a -bind-to user:16", "host a: it has no CPU 16 to use; it has CPUs 0-15"),
    ("-rf '@rank 0=a slot=2:0'", "no Core 0 of Package 2"),
    ("-rf '@rank 0=a' -n 2", "2 ranks are asked for, and only 1 have a place"),
    ("-H a -bind-to eth", "no such device to bind near; it has [gpu0, gpu1, ib0]"),
    ("-H a --cpu-set 0 -bind-to ib0", "no CPU that is local to ib0"),
    ("-H a -n 16000000", "a host takes 4096"),
];

fn machine(kernel: String) -> Machine {
    let cpu = |id| {
        let (core, thread_index) = (id % 8, id / 8);
        Cpu { thread_index, package: core / 4, numa: core / 4, cache: core / 2, l2: core, core, id }
    };
    let device = |(address, name, cpus): (&str, &str, &str)| Device {
        address: address.into(),
        name: name.into(),
        cpus: cpus.into(),
    };
    let (first, second) = ("0-3,8-11", "4-7,12-15");
    let devices = [
        ("0000:1a:00.0", "gpu0", first),
        ("0000:af:00.0", "gpu1", second),
        ("0000:b1:00.0", "ib0", second),
    ];
    Machine { kernel, cpus: (0..16).map(cpu).collect(), devices: devices.map(device).into() }
}

/// Each rank's place, as a [`Row`] has it.
pub fn place(job: Job) -> Result<Vec<String>, String> {
    let mut coordinator = Coordinator::new(job.plan, JobKey([0; 16]), &job.settings);
    coordinator.launch(job.programs, |_| Input::Nothing)?;
    let mut ranks = Vec::new();
    while let Some(action) = coordinator.next_action() {
        match action {
            Action::Connect(host, name) => {
                coordinator.report(host, Report::Ready(machine(name)), Instant::now())
            }
            Action::Order(host, Order::Start { cpus, .. }) => {
                let cores: Cpus = cpus.iter().map(|cpu| cpu % 8).collect();
                let place = match 2 * cores.iter().count() == cpus.len() {
                    true => cores.to_string(),
                    false => format!("#{}", Cpus::from_iter(cpus)),
                };
                ranks.push(format!("{}{place}", coordinator.host_name(host)));
            }
            Action::Print(message) => return Err(message),
            Action::Order(..) | Action::Broadcast(_) => {}
        }
    }
    Ok(ranks)
}

#[test]
fn each_command_line_gives_its_placement() {
    let wrong = |(line, expected): Row| {
        let placed = place(job(&format!("{line} program"))).map(|ranks| ranks.join(" "));
        (placed.as_deref() != Ok(expected)).then(|| format!("{line}: {placed:?}, not {expected}"))
    };
    let rows =
        [OPEN_MPI, HYDRA, INTEL_MPI, FROM_MANUALS, DEFAULTS, COMBINATIONS, ALLOCATIONS].concat();
    let wrong: Vec<_> = rows.into_iter().filter_map(wrong).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_placement_that_the_hosts_cannot_give_is_refused() {
    for (line, cause) in REFUSALS {
        let error = place(job(&format!("{line} program"))).expect_err(line);
        assert!(error.contains(cause), "{line}: {error}");
    }
}
