//! What profiles are compared by. Times are means over the ranks, so jobs of any size line up.

use maud::Markup;
use twill_profile::{Location, Profile, Site};

use super::{PARTS, clip, mean_parts, sentences, time};
use crate::{
    page::bars::{self, Bar},
    show::{
        grouped,
        table::{Table, row},
        units::Unit,
    },
};

/// The section whose rows keep their order. The others have the largest change first.
pub const JOB: &str = "The job";
/// The most findings of one run.
const FINDINGS: usize = 3;

/// Each figure's section, name, unit and value.
pub fn figures(profile: &Profile) -> Vec<((&'static str, String, Unit), f64)> {
    let mut figures = Vec::new();
    let mut add =
        |section, name: &str, unit, value| figures.push(((section, clip(name), unit), value));
    let mean_ns = |seconds: f64| 1e9 * seconds / profile.ranks.len().max(1) as f64;
    add(JOB, "elapsed", Unit::Time, 1e9 * profile.elapsed());
    for (name, seconds) in PARTS.into_iter().zip(mean_parts(&profile.ranks)) {
        add(JOB, name, Unit::Time, 1e9 * seconds);
    }
    add(
        JOB,
        "calls of all ranks",
        Unit::Count,
        profile.ranks.iter().map(|it| it.calls as f64).sum(),
    );
    for it in &profile.peers.transports {
        add(JOB, &format!("messages by {}", it.name), Unit::Count, it.messages as f64);
        add(JOB, &format!("bytes by {}", it.name), Unit::Volume, it.bytes as f64);
    }
    for it in &profile.functions {
        add("Functions, time of a rank", &it.name, Unit::Time, mean_ns(it.cost.seconds.total));
    }
    for it in &profile.sites {
        add(
            "Call sites, time of a rank",
            &site_key(it),
            Unit::Time,
            mean_ns(it.cost.seconds.total),
        );
    }
    for it in &profile.regions {
        add("Regions, time of a rank", &it.name, Unit::Time, mean_ns(it.seconds.total));
    }
    for it in &profile.counters {
        add("Counters", &it.name, Unit::Count, it.total as f64);
    }
    grouped(figures).into_iter().map(|(key, values)| (key, values.iter().sum())).collect()
}

/// A site by what outlasts a new build: its line, or else its caller, and only then its address.
fn site_key(Site { function, location, .. }: &Site) -> String {
    match location {
        Location { line: None, caller: Some(caller), .. } => format!("{function} in {caller}"),
        _ => format!("{function} at {location}"),
    }
}

/// A change of fewer nanoseconds against `first` is neither better nor worse.
pub fn negligible_ns(first: &Profile) -> f64 {
    0.01 * 1e9 * first.elapsed()
}

/// The first findings of runs, each of which has a name.
pub fn findings(runs: &[(&str, &Profile)]) -> Table {
    let rows = runs.iter().flat_map(|&(name, profile)| {
        sentences(profile).into_iter().take(FINDINGS).map(move |(text, _)| row![name, text])
    });
    Table::list("Findings", rows)
}

pub fn plot(runs: &[(&str, &Profile)]) -> Markup {
    let bars = runs.iter().map(|&(name, profile)| {
        let parts = mean_parts(&profile.ranks);
        Bar { name: name.into(), parts, value: time(parts.iter().sum()) }
    });
    bars::plot("Time of a rank", &bars.collect::<Vec<_>>())
}
