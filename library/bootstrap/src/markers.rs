//! Whether a launcher started this process as a rank, and whether an ancestor has already joined as
//! that rank.
//!
//! Environment variables cannot show that: a rank's children inherit them, and a library cannot
//! safely change them. So it is recorded in the names of empty memfds, called markers. A marker is
//! inherited, and where a wrapper closes descriptors it is still visible in that wrapper.

use std::{
    env, io, iter,
    os::fd::{IntoRawFd, OwnedFd},
    process,
};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::{
    pmi::listener::{self, JOIN_VARIABLE},
    pmix,
    procfs::{Environment, ancestors, memfds},
};

/// Held by what `twill run` starts as one of several ranks.
pub const RANK_MARKER: &str = "twill-rank";
/// Held by a process that has joined. Its [`rank_id`] and process id follow.
const JOINED_MARKER: &str = "twill-joined ";
/// The variables in which launchers give the number of processes.
const SIZES: [&str; 4] =
    ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// A new marker, which is closed on exec until that flag is cleared.
pub fn marker(name: &str) -> io::Result<OwnedFd> {
    // Above the low numbers that scripts redirect.
    Ok(rustix::io::fcntl_dupfd_cloexec(memfd_create(name, MemfdFlags::CLOEXEC)?, 10)?)
}

/// The variables that identify this process's job and rank. `twill run` removes those of PMIx, so
/// where both are set, the PMIx launcher is the nearer one.
fn rank_variables() -> Option<[&'static str; 2]> {
    let choices = [pmix::RANK_VARIABLES, [JOIN_VARIABLE, "PMI_RANK"], ["PMI_FD", "PMI_RANK"]];
    choices.into_iter().find(|names| names.iter().all(|name| env::var_os(name).is_some()))
}

fn rank_id() -> Option<String> {
    // What follows a colon is a secret.
    let public = |name| {
        let value = env::var(name).unwrap_or_default();
        value.chars().take_while(|&it| it != ':').take(100).collect::<String>()
    };
    Some(rank_variables()?.map(public).join(" "))
}

/// Records for descendants that this rank has joined. If that fails, they get an error where they
/// would have been singletons.
pub fn mark_joined() {
    let name = format!("{JOINED_MARKER}{} {}", rank_id().unwrap_or_default(), process::id());
    if let Ok(marker) = marker(&name)
        && rustix::io::fcntl_setfd(&marker, rustix::io::FdFlags::empty()).is_ok()
    {
        let _ = marker.into_raw_fd();
    }
}

/// The markers of this process and its ancestors.
pub struct Markers(Vec<String>);

impl Markers {
    pub fn find() -> Self {
        Self(iter::once(process::id()).chain(ancestors()).flat_map(memfds).collect())
    }

    /// Whether an MPI process started this one, which has no rank variables or inherited that
    /// process's.
    pub fn is_started_by_rank(&self) -> bool {
        let (rank, me) = (rank_id(), process::id().to_string());
        let mut joined =
            self.0.iter().filter_map(|name| name.strip_prefix(JOINED_MARKER)?.rsplit_once(' '));
        // A marker with this process's id is from before an exec.
        joined
            .any(|(joined_as, pid)| pid != me && rank.as_ref().is_none_or(|rank| rank == joined_as))
    }

    /// Whether a launcher started this process or an ancestor as one of several.
    pub fn is_below_launcher(&self) -> bool {
        let is_one_of_several = |pid| {
            let environment = Environment::of(pid);
            one_of_several(|name| environment.get(name)).is_some()
        };
        self.0.iter().any(|name| name == RANK_MARKER) || ancestors().any(is_one_of_several)
    }
}

/// The variable that shows a process to be one of several, and their number.
pub fn one_of_several(get: impl Fn(&str) -> Option<String>) -> Option<(&'static str, u32)> {
    let size = |name| Some((name, get(name)?.parse().ok()?));
    let (name, size) = SIZES.into_iter().find_map(size)?;
    // `srun --pty bash` is a login. The other tasks of such a step still fail to join.
    let is_login = name.starts_with("SLURM")
        && get("SLURM_PTY_PORT").is_some()
        && get("SLURM_PROCID").is_some_and(|task| task == "0");
    (size > 1 && !is_login).then_some((name, size))
}

/// The process from which the ranks of this node descend: the launcher or its daemon. Where there
/// is none above this process, it is this process, from which those that it spawns descend.
pub fn launcher_pid() -> u32 {
    let found = rank_variables().and_then(|names| {
        if names[0] == JOIN_VARIABLE {
            return listener::owner().filter(|&owner| ancestors().any(|pid| pid == owner));
        }
        let ancestors: Vec<u32> = ancestors().collect();
        let wrappers = ancestors.iter().rposition(|&pid| Environment::of(pid).shares(&names));
        let above = ancestors.get(wrappers.map_or(0, |last| last + 1)).copied();
        // The parent of an orphan is init, from which everything descends.
        above.filter(|&pid| pid != 1 || pmix::library_of(pid).is_some())
    });
    found.unwrap_or_else(process::id)
}
