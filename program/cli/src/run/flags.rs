//! The launcher's flags, under all the names that other launchers use.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use anyhow::{Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flag {
    // For one program.
    Count,
    Env,
    Directory,
    Path,
    Host,
    Forward(Forward),
    // For the whole job.
    Export,
    ExportList,
    GlobalEnv,
    GlobalDirectory,
    GlobalPath,
    GlobalForward(Forward),
    Hosts,
    HostRanges,
    Hostfile,
    PerNode,
    NoLocal,
    Place(Place),
    Pin(Pin),
    Io(Io),
    Rsh,
    RshArguments,
    Launcher,
    Scheduler,
    Prefix,
    Timeout,
    /// Sets this variable in every rank.
    Setting(&'static str),
    ShowBindings,
    DryRun,
    /// A file of more options and programs.
    ConfigFile,
    Help,
    Version,
    /// Selects what Twill does by default.
    NoOp,
    /// Only tunes another library.
    Tuning,
    /// A parameter of Open MPI's, with a name and a value.
    Mca,
    /// A file of those, or of Intel MPI's.
    TuningFile,
    /// Cannot be honoured. With what to do instead.
    Refused(&'static str),
}

/// Which of the launcher's variables go to other hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forward {
    All,
    Only,
    AllBut,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    MapBy,
    BindTo,
    RankBy,
    /// Qualifiers of `--map-by` that have flags of their own.
    Qualifier,
    CpuSet,
    RankMap,
    Membind,
}

/// Intel MPI's pinning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pin {
    Enable,
    Domain,
    Order,
    List,
    Exclude,
    Cell,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    /// Open MPI 5's list of directives.
    Output,
    Directory,
    Prefix,
    OutFile,
    ErrFile,
    Stdin,
}

/// The values that follow a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    Nothing,
    One,
    Two,
    /// `NAME=VALUE`, or `NAME VALUE`.
    Variable,
    /// None, and the flag stands for this one.
    Fixed(&'static str),
    /// One, which goes between these.
    Between(&'static str, &'static str),
}

use Takes::{Between, Fixed, Nothing, One, Two, Variable};

const MAP_BY: Flag = Flag::Place(Place::MapBy);
const BIND_TO: Flag = Flag::Place(Place::BindTo);
const QUALIFIER: Flag = Flag::Place(Place::Qualifier);
const OUTPUT: Flag = Flag::Io(Io::Output);
pub const FAULT_TOLERANT: Flag = Flag::Setting("TWILL_FAULT_TOLERANT");
pub const INTERFACE: Flag = Flag::Setting("TWILL_TCP_INTERFACE");

/// One or two dashes may precede any name. The first name is the usual one.
pub const FLAGS: &[(Flag, Takes, &[&str])] = &[
    (Flag::Count, One, &["np", "n", "c"]),
    (Flag::Env, Variable, &["env"]),
    (Flag::Directory, One, &["wdir", "wd"]),
    (Flag::Path, One, &["path"]),
    (Flag::Host, One, &["host", "H"]),
    (Flag::Forward(Forward::All), Nothing, &["envall"]),
    (Flag::Forward(Forward::Only), One, &["envlist"]),
    (Flag::Forward(Forward::Only), Fixed(""), &["envnone"]),
    (Flag::Forward(Forward::AllBut), One, &["envexcl"]),
    (Flag::Export, One, &["x", "set-env"]),
    (Flag::GlobalEnv, Variable, &["genv"]),
    (Flag::GlobalDirectory, One, &["gwdir"]),
    (Flag::GlobalPath, One, &["gpath"]),
    (Flag::GlobalForward(Forward::All), Nothing, &["genvall"]),
    (Flag::GlobalForward(Forward::Only), One, &["genvlist"]),
    (Flag::GlobalForward(Forward::Only), Fixed(""), &["genvnone"]),
    (Flag::GlobalForward(Forward::AllBut), One, &["genvexcl"]),
    (Flag::Hosts, One, &["hosts", "hostlist"]),
    (Flag::HostRanges, One, &["hosts-group"]),
    (Flag::Hostfile, One, &["hostfile", "f", "default-hostfile"]),
    (Flag::Hostfile, One, &["machinefile", "machine", "machines", "machinelist"]),
    (Flag::PerNode, One, &["ppn", "npernode", "perhost", "N", "grr"]),
    (Flag::PerNode, Fixed("1"), &["pernode"]),
    (Flag::NoLocal, Nothing, &["nolocal", "skip-launch-node"]),
    (MAP_BY, One, &["map-by"]),
    (MAP_BY, Fixed("node"), &["bynode", "rr"]),
    (MAP_BY, Fixed("slot"), &["byslot"]),
    (MAP_BY, Fixed("core"), &["bycore"]),
    (MAP_BY, Fixed("socket"), &["bysocket"]),
    (MAP_BY, Between("ppr:", ":socket"), &["npersocket"]),
    (MAP_BY, Between("ppr:", ""), &["ppr"]),
    (MAP_BY, Between("rankfile:file=", ""), &["rankfile", "rf"]),
    (QUALIFIER, Between("pe=", ""), &["cpus-per-proc", "cpus-per-rank"]),
    (QUALIFIER, Fixed("hwtcpus"), &["use-hwthread-cpus"]),
    (QUALIFIER, Fixed("oversubscribe"), &["oversubscribe"]),
    (QUALIFIER, Fixed("nooversubscribe"), &["nooversubscribe"]),
    (BIND_TO, One, &["bind-to", "binding"]),
    (BIND_TO, Fixed("core"), &["bind-to-core"]),
    (BIND_TO, Fixed("socket"), &["bind-to-socket"]),
    (BIND_TO, Fixed("none"), &["bind-to-none"]),
    (Flag::Place(Place::RankBy), One, &["rank-by"]),
    (Flag::Place(Place::CpuSet), One, &["cpu-set", "cpu-list"]),
    (Flag::Place(Place::RankMap), One, &["rankmap"]),
    (Flag::Place(Place::Membind), One, &["membind"]),
    (Flag::ShowBindings, Nothing, &["show-bindings", "report-bindings", "print-rank-map"]),
    (Flag::ShowBindings, Nothing, &["display-map", "display-devel-map", "display-allocation"]),
    (Flag::ShowBindings, One, &["display"]),
    (Flag::DryRun, Nothing, &["dry-run", "do-not-launch"]),
    (OUTPUT, One, &["output"]),
    (OUTPUT, Fixed("tag"), &["tag-output"]),
    (OUTPUT, Fixed("timestamp"), &["timestamp-output", "prepend-timestamp"]),
    (OUTPUT, Fixed("merge-stderr-to-stdout"), &["merge-stderr-to-stdout"]),
    (Flag::Io(Io::Directory), One, &["output-filename", "output-directory"]),
    (Flag::Io(Io::Prefix), Fixed("[%r] "), &["prepend-rank", "l"]),
    (Flag::Io(Io::Prefix), One, &["prepend-pattern"]),
    (Flag::Io(Io::OutFile), One, &["outfile-pattern", "outfile"]),
    (Flag::Io(Io::ErrFile), One, &["errfile-pattern", "errfile"]),
    (Flag::Io(Io::Stdin), One, &["stdin", "s"]),
    (Flag::Rsh, One, &["rsh", "launcher-exec", "bootstrap-exec"]),
    (Flag::RshArguments, One, &["bootstrap-exec-args"]),
    (Flag::Launcher, One, &["launcher", "bootstrap"]),
    (Flag::Scheduler, One, &["rmk"]),
    (Flag::Prefix, One, &["prefix"]),
    (Flag::Timeout, One, &["timeout"]),
    (Flag::Setting("TWILL_CHECK"), Fixed("1"), &["check"]),
    (Flag::Setting("TWILL_PROFILE"), One, &["profile"]),
    (Flag::Setting("TWILL_TIMELINE"), One, &["timeline"]),
    (Flag::Setting("TWILL_STATS"), Fixed("1"), &["stats"]),
    (Flag::Setting("TWILL_SHOW_TRANSPORTS"), Fixed("1"), &["show-transports", "prot"]),
    (FAULT_TOLERANT, Fixed("1"), &["fault-tolerant", "disable-auto-cleanup", "enable-recovery"]),
    (FAULT_TOLERANT, One, &["with-ft"]),
    (INTERFACE, One, &["iface"]),
    (Flag::ConfigFile, One, &["configfile", "app"]),
    (Flag::Help, Nothing, &["help", "h"]),
    (Flag::Version, Nothing, &["version", "V", "info"]),
    (Flag::NoOp, Nothing, &["allow-run-as-root", "quiet", "q", "noprefix", "hetero-nodes"]),
    (Flag::NoOp, Nothing, &["enable-auto-cleanup", "disable-recovery", "disable-x"]),
    (Flag::NoOp, Nothing, &["report-state-on-timeout", "ordered-output"]),
    (Flag::Mca, Two, &["mca", "gmca", "prtemca", "pmixmca", "gpmixmca", "omca", "gomca"]),
    (Flag::TuningFile, One, &["tune", "am"]),
    (Flag::Tuning, Nothing, &["verbose", "v", "debug-daemons", "leave-session-attached"]),
    (Flag::Tuning, Nothing, &["show-progress", "display-topo", "do-not-resolve", "novm"]),
    (Flag::Tuning, Nothing, &["get-stack-traces", "print-all-exitcodes", "pmi-port"]),
    (Flag::Tuning, Nothing, &["disable-hostname-propagation", "enable-hostname-propagation"]),
    (Flag::Tuning, Nothing, &["silent-abort", "aps", "mps", "trace", "check_mpi", "hybrid-hosts"]),
    (Flag::Tuning, One, &["demux", "topolib", "localhost", "tmpdir", "personality"]),
    (Flag::Tuning, One, &["launch-agent", "branch-count", "spawn-timeout", "pmix-prefix"]),
    (Flag::Refused("give it in --rsh, as in --rsh 'ssh -X'"), Nothing, &["enable-x"]),
    (
        Flag::Refused("choose a GPU by MPI_LOCALRANKID in a wrapper script"),
        Nothing,
        &["gpus-per-proc", "gpu-subdevs-per-proc", "g"],
    ),
    (
        Flag::Refused("put the files where every host has them"),
        Nothing,
        &["preload-binary", "preload-files", "set-cwd-to-session-dir"],
    ),
    (
        Flag::Refused("start the tool as the program, as in -n 1 gdb PROGRAM"),
        Nothing,
        &["gdb", "gtool", "gtoolfile", "debugger", "debug", "tv", "xterm"],
    ),
    (
        Flag::Refused("jobs share service names through TWILL_NAME_DIR"),
        Nothing,
        &["nameserver", "ompi-server"],
    ),
    (Flag::Refused("the universe has the slots of the hosts"), Nothing, &["usize", "soft"]),
    (Flag::Refused("list the hosts with --hosts"), Nothing, &["order-nodes", "add-host", "arch"]),
    (Flag::Refused("use --bind-to"), Nothing, &["cpu-bind", "slot-list", "cartofile"]),
    (Flag::Refused("use --tag-output"), Nothing, &["xml", "xml-file", "output-from"]),
];

/// The flag that `word` names, and the value joined to it as in `--np=4` or `-n4`.
pub fn recognise(word: &OsStr) -> Result<(Flag, Takes, Option<&OsStr>)> {
    let bytes = word.as_bytes();
    let bare = bytes.strip_prefix(b"--").or(bytes.strip_prefix(b"-")).unwrap_or(bytes);
    let (name, value) = match bare {
        [b'n', b'0'..=b'9', ..] => (&bare[..1], Some(&bare[1..])),
        [b'n', b'p', b'0'..=b'9', ..] => (&bare[..2], Some(&bare[2..])),
        _ => {
            let mut parts = bare.splitn(2, |&byte| byte == b'=');
            (parts.next().unwrap_or_default(), parts.next())
        }
    };
    let (word, name) = (word.display(), &*String::from_utf8_lossy(name));
    // Open MPI 5 takes `--mapby` for `--map-by`, and so on.
    let is_name = |known: &&str| *known == name || known.replace('-', "") == name;
    match FLAGS.iter().find(|(.., names)| names.iter().any(is_name)) {
        Some((Flag::Refused(instead), ..)) => bail!("Twill cannot honour {word}; {instead}"),
        Some((flag, takes, _)) => return Ok((*flag, *takes, value.map(OsStr::from_bytes))),
        None => {}
    }
    let distance = |known: &&&str| strsim::damerau_levenshtein(known, name);
    let closest = FLAGS.iter().flat_map(|(.., names)| *names).min_by_key(distance);
    match closest.filter(|known| distance(known) <= 2.min(name.len() / 2)) {
        Some(known) => bail!("unknown option {word}; did you mean --{known}?"),
        None => bail!("unknown option {word}; twill run --help lists the options"),
    }
}
