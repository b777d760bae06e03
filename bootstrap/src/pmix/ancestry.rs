//! What the processes above this one tell of its PMIx launcher.

use std::{env, fs};

/// The variables that give a process its place.
const PLACE: [&str; 2] = ["PMIX_NAMESPACE", "PMIX_RANK"];
/// How many wrapper scripts may stand between a process and its launcher.
const DEPTH: usize = 8;

/// Whether a PMIx launcher started this process. A rank's own children inherit its variables too.
pub fn is_rank() -> bool {
    let entry = |name| Some(format!("{name}={}", env::var(name).ok()?));
    let [Some(namespace), Some(rank)] = PLACE.map(entry) else { return false };
    let has_this_place = |process: &str| {
        let environment = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        let has =
            |entry: &str| environment.split(|&byte| byte == 0).any(|it| it == entry.as_bytes());
        has(&namespace) && has(&rank)
    };
    !ancestors().any(|process| has_this_place(&process) && library_of(&process).is_some())
}

/// The copy of `libpmix` that the launcher has loaded, which is sure to understand it and is often
/// installed where the loader does not look.
pub fn launchers_library() -> Option<String> {
    ancestors().find_map(|process| library_of(&process))
}

fn ancestors() -> impl Iterator<Item = String> {
    let parent = |process: &str| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
    };
    std::iter::successors(parent("self"), move |process| parent(process)).take(DEPTH)
}

fn library_of(process: &str) -> Option<String> {
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).ok()?;
    let line = maps.lines().find(|line| line.contains("/libpmix.so"))?;
    Some(line[line.find('/')?..].to_owned())
}
