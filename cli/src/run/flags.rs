//! The launcher's flags, under all the names that other launchers have taught people.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use anyhow::{Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flag {
    Count,
    Export,
    Env,
    GlobalEnv,
    Directory,
    Path,
    BindTo,
    MapBy,
    ShowBindings,
    Host,
    Hosts,
    Hostfile,
    PerNode,
    Rsh,
    Timeout,
    Check,
    Stats,
    ShowTransports,
    FaultTolerant,
    Help,
    Version,
    /// Asks for what Twill does anyway.
    Needless,
    /// Tunes Open MPI, with a name and a value.
    Mca,
}

/// One or two dashes may precede any name.
const FLAGS: &[(Flag, &[&str])] = &[
    (Flag::Count, &["np", "n", "c"]),
    (Flag::Export, &["x"]),
    (Flag::Env, &["env"]),
    (Flag::GlobalEnv, &["genv"]),
    (Flag::Directory, &["wdir", "wd"]),
    (Flag::Path, &["path"]),
    (Flag::BindTo, &["bind-to"]),
    (Flag::MapBy, &["map-by"]),
    (Flag::ShowBindings, &["show-bindings", "report-bindings"]),
    (Flag::Host, &["host", "H"]),
    (Flag::Hosts, &["hosts", "hostlist"]),
    (Flag::Hostfile, &["hostfile", "machinefile", "f"]),
    (Flag::PerNode, &["ppn", "npernode", "perhost", "N"]),
    (Flag::Timeout, &["timeout"]),
    (Flag::Check, &["check"]),
    (Flag::Stats, &["stats"]),
    (Flag::Rsh, &["rsh", "launcher-exec", "bootstrap-exec"]),
    (Flag::ShowTransports, &["show-transports"]),
    (Flag::FaultTolerant, &["fault-tolerant", "disable-auto-cleanup"]),
    (Flag::Help, &["help", "h"]),
    (Flag::Version, &["version", "V"]),
    (Flag::Needless, &["oversubscribe", "allow-run-as-root", "use-hwthread-cpus"]),
    (Flag::Needless, &["genvall", "envall", "quiet", "q"]),
    (Flag::Mca, &["mca", "gmca", "prtemca", "pmixmca"]),
];

pub const HELP: &str = "\
Start a job. Also called mpiexec and mpirun.

Usage: twill run [OPTION...] PROGRAM [ARG...] [: [OPTION...] PROGRAM [ARG...]]...

For the program that follows:
  -n, -np N           run N ranks (default: one for each slot of the hosts, else 1)
  -env NAME VALUE     set a variable
  -wdir DIR           the working directory
  -path DIRS          look for the program here before PATH
  -host HOSTS         run on these hosts

For the whole job:
  -x NAME[=VALUE]     set a variable; also -genv NAME VALUE
  --bind-to WHAT      core, l3cache, numa, socket or none (default: core, where there is room)
  --map-by WHAT       deal ranks by core (the default), l3cache, numa, socket or node
  --show-bindings     print each rank's host, CPUs and NUMA domain
  --hosts HOSTS       the hosts and their slots, such as a,b:4
  --hostfile FILE     the same from a file, with lines such as `b:4` or `b slots=4`
  --ppn N             N slots on every host
  --timeout SECONDS   then report what each rank waits for, and end with status 124
  --check             compare the arguments of collectives, and list what is left at the end
  --stats             end with the traffic, the longest queues and the algorithms used
  --rsh COMMAND       how to reach other hosts (default: ssh)
  --show-transports   print the transport that each pair of nodes uses
  --fault-tolerant    go on when a rank dies, and tell the others
  -h, --help          print this
  -V, --version       print the version

The exit status is that of the first rank to fail.
";

/// The flag that `word` names, and the value joined to it as in `--np=4` or `-n4`.
pub fn recognise(word: &OsStr) -> Result<(Flag, Option<&OsStr>)> {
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
    if let Some((flag, _)) = FLAGS.iter().find(|(_, names)| names.contains(&name)) {
        return Ok((*flag, value.map(OsStr::from_bytes)));
    }
    let distance = |known: &&&str| strsim::damerau_levenshtein(known, name);
    let closest = FLAGS.iter().flat_map(|(_, names)| *names).min_by_key(distance);
    match closest.filter(|known| distance(known) <= 2.min(name.len() / 2)) {
        Some(known) => bail!("unknown option {word}; did you mean --{known}?"),
        None => bail!("unknown option {word}; twill run --help lists the options"),
    }
}
