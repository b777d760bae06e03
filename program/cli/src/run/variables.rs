//! The variables and MCA parameters by which scripts give other launchers their options.

use std::{collections::BTreeMap, ffi::OsString};

use super::{
    flags::{Flag, INTERFACE, Pin, Place},
    syntax::Given,
};

/// An environment.
pub type Variables = BTreeMap<OsString, OsString>;

/// The variables of Hydra and Intel MPI.
const VARIABLES: &[(Flag, &[&str])] = &[
    (Flag::Timeout, &["MPIEXEC_TIMEOUT", "I_MPI_JOB_TIMEOUT", "I_MPI_MPIEXEC_TIMEOUT"]),
    (Flag::Hostfile, &["HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE"]),
    (Flag::PerNode, &["I_MPI_PERHOST"]),
    (Flag::Launcher, &["HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP"]),
    (Flag::Rsh, &["HYDRA_LAUNCHER_EXEC", "HYDRA_BOOTSTRAP_EXEC", "I_MPI_HYDRA_BOOTSTRAP_EXEC"]),
    (Flag::RshArguments, &["HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"]),
    (Flag::Scheduler, &["HYDRA_RMK", "I_MPI_HYDRA_RMK"]),
    (INTERFACE, &["HYDRA_IFACE", "I_MPI_HYDRA_IFACE"]),
    (Flag::Place(Place::BindTo), &["HYDRA_BINDING"]),
    (Flag::Place(Place::MapBy), &["HYDRA_MAPPING"]),
    (Flag::Place(Place::Membind), &["HYDRA_MEMBIND"]),
    (Flag::Pin(Pin::Enable), &["I_MPI_PIN"]),
    (Flag::Pin(Pin::Domain), &["I_MPI_PIN_DOMAIN"]),
    (Flag::Pin(Pin::Order), &["I_MPI_PIN_ORDER"]),
    (Flag::Pin(Pin::List), &["I_MPI_PIN_PROCESSOR_LIST"]),
    (Flag::Pin(Pin::Exclude), &["I_MPI_PIN_PROCESSOR_EXCLUDE_LIST"]),
    (Flag::Pin(Pin::Cell), &["I_MPI_PIN_CELL"]),
];

/// The options that `variables` give.
pub fn options_in(variables: &Variables) -> Vec<Given> {
    let option = |(name, value): (&OsString, &OsString)| {
        let source = name.to_str().filter(|_| !value.is_empty())?;
        let given = |flag, name: &str| Given {
            flag,
            source: source.into(),
            name: name.into(),
            value: value.clone(),
        };
        match ["OMPI_MCA_", "PRTE_MCA_"].iter().find_map(|prefix| source.strip_prefix(prefix)) {
            // A site's modules set many that only tune, which are no option of this job's.
            Some(parameter) => {
                Some(translate(given(Flag::Mca, parameter))).filter(|it| it.flag != Flag::Tuning)
            }
            None => VARIABLES.iter().find(|it| it.1.contains(&source)).map(|it| given(it.0, "")),
        }
    };
    variables.iter().filter_map(option).collect()
}

/// The option that an MCA parameter stands for. Any other option stays as it is.
pub fn translate(given: Given) -> Given {
    if given.flag != Flag::Mca {
        return given;
    }
    let (name, value) = (given.name.to_string_lossy(), given.text());
    let is_on = !["0", "false", "no", "disabled", "f", "n"].contains(&&*value.to_lowercase());
    let switch = |flag, value: &str| (if is_on { flag } else { Flag::NoOp }, value.to_owned());
    let (qualifier, map_by) = (Flag::Place(Place::Qualifier), Flag::Place(Place::MapBy));
    // Open MPI 5 says `default` for 4's `base`, and has dropped `orte`.
    let bare = name.replacen("_default_", "_", 1).replacen("_base_", "_", 1);
    let (flag, value) = match bare.trim_start_matches("orte_").trim_start_matches("prte_") {
        "rmaps_mapping_policy" => (map_by, value.to_string()),
        "rmaps" if value == "seq" => (map_by, value.to_string()),
        "rankfile" | "rmaps_rank_file_path" => (map_by, format!("rankfile:file={value}")),
        "rmaps_n_persocket" => (map_by, format!("ppr:{value}:socket")),
        "rmaps_ranking_policy" => (Flag::Place(Place::RankBy), value.to_string()),
        "hwloc_binding_policy" => (Flag::Place(Place::BindTo), value.to_string()),
        "mpi_paffinity_alone" => switch(Flag::Place(Place::BindTo), "core"),
        "hwloc_cpu_list" | "hwloc_cpu_set" => (Flag::Place(Place::CpuSet), value.to_string()),
        "rmaps_cpus_per_proc" | "rmaps_cpus_per_rank" => (qualifier, format!("pe={value}")),
        "hwloc_use_hwthreads_as_cpus" => switch(qualifier, "hwtcpus"),
        "rmaps_oversubscribe" => switch(qualifier, "oversubscribe"),
        "rmaps_no_oversubscribe" => switch(qualifier, "nooversubscribe"),
        "rmaps_no_schedule_local" => switch(Flag::NoLocal, ""),
        "rmaps_n_pernode" => (Flag::PerNode, value.to_string()),
        "hwloc_report_bindings" => switch(Flag::ShowBindings, ""),
        "hostfile" => (Flag::Hostfile, value.to_string()),
        // Its `rsh` tries ssh first.
        "plm" if value == "rsh" => (Flag::Launcher, "ssh".into()),
        "plm" if !value.starts_with('^') && value != "isolated" => {
            (Flag::Launcher, value.to_string())
        }
        // The first of a list such as `ssh : rsh`.
        "plm_rsh_agent" | "plm_ssh_agent" | "rsh_agent" => {
            (Flag::Rsh, value.split(" : ").next().unwrap_or_default().into())
        }
        "plm_rsh_args" | "plm_ssh_args" => (Flag::RshArguments, value.to_string()),
        "mca_env_list" => (Flag::ExportList, value.to_string()),
        other if places_ranks(other) => (Flag::Refused("use --map-by or --bind-to"), String::new()),
        _ => (Flag::Tuning, String::new()),
    };
    let source = if given.source.contains(&*name) {
        given.source.clone()
    } else {
        format!("{} {name}", given.source)
    };
    Given { flag, source, name: OsString::new(), value: value.into() }
}

fn places_ranks(parameter: &str) -> bool {
    let is_harmless = ["verbose", "inherit", "display"].iter().any(|it| parameter.contains(it));
    let is_of_binding = parameter.starts_with("hwloc_") && parameter.contains("bind_to");
    (parameter.starts_with("rmaps") || is_of_binding) && !is_harmless
}

/// Whether the option `given` on the command line leaves `variable` without effect. One that sets
/// several things is taken, and yields in each.
pub fn overrides(given: Flag, variable: Flag) -> bool {
    match (given, variable) {
        (_, Flag::Place(Place::Qualifier) | Flag::ExportList) => false,
        (_, Flag::Pin(pin)) => given == Flag::Place(Place::BindTo) && pin != Pin::Exclude,
        (Flag::Place(Place::RankMap), Flag::Place(Place::MapBy)) => true,
        (Flag::Host | Flag::Hosts | Flag::HostRanges, Flag::Hostfile) => true,
        // Slurm sets these for its own `srun`.
        (Flag::Rsh | Flag::Launcher, Flag::Launcher | Flag::RshArguments) => true,
        _ => given == variable,
    }
}
