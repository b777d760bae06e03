//! A profile as text, as CSV and as the figures of a comparison. Its page is in [`crate::page`].

pub mod compare;
mod read;
pub mod tables;

pub use read::from_json;
use twill_profile::{Cost, Profile, Rank, findings};

use crate::{
    show::{count, table, units::Unit, visible},
    spreadsheet,
};

/// The most rows of a table on a terminal.
pub const TERMINAL_ROWS: usize = 20;

/// The parts that every time is split into.
pub const PARTS: [&str; 4] = ["outside MPI", "moving", "waiting", "files"];

/// A rank's seconds in each of the [`PARTS`].
pub fn parts(rank: &Rank) -> [f64; 4] {
    let Rank { seconds, mpi, waiting, file, .. } = *rank;
    [seconds - mpi, mpi - waiting - file, waiting, file].map(|part| part.max(0.0))
}

/// The mean seconds of `ranks` in each of the [`PARTS`].
pub fn mean_parts(ranks: &[Rank]) -> [f64; 4] {
    let sum = |at: usize| ranks.iter().map(|rank| parts(rank)[at]).sum::<f64>();
    std::array::from_fn(|at| sum(at) / ranks.len().max(1) as f64)
}

pub fn time(seconds: f64) -> String {
    Unit::Time.show(seconds * 1e9)
}

/// As in `41.3%`. Shares are read down a column, so they all have one decimal.
pub fn percent(part: f64, whole: f64) -> String {
    Some(100.0 * part / whole)
        .filter(|it| it.is_finite())
        .map_or("-".into(), |it| format!("{it:.1}%"))
}

/// A name without its middle if it is too long for a row, as those of C++ templates are.
pub fn clip(name: &str) -> String {
    const HALF: usize = 40;
    match name.char_indices().nth(HALF).zip(name.char_indices().nth_back(HALF - 1)) {
        Some(((head, _), (tail, _))) if head < tail => {
            format!("{}…{}", &name[..head], &name[tail..])
        }
        _ => name.into(),
    }
}

pub fn layout(profile: &Profile) -> String {
    format!("{} on {}", count(profile.size as usize, "rank"), count(profile.hosts.len(), "host"))
}

/// As in `solver: 64 ranks on 1 host for 20.0 s`.
pub fn headline(profile: &Profile) -> String {
    let program = profile.command.first().and_then(|path| path.rsplit('/').next());
    let program = program.map(|name| clip(name) + ": ").unwrap_or_default();
    format!("{program}{} for {}", layout(profile), time(profile.elapsed()))
}

/// How the time is split, and what the profile lacks.
pub fn totals(profile: &Profile) -> Vec<String> {
    let parts = mean_parts(&profile.ranks);
    let [_, moving, waiting, files] = parts.map(|part| percent(part, parts.iter().sum()));
    let mpi = percent(parts[1..].iter().sum(), parts.iter().sum());
    let split =
        format!("In MPI {mpi} of the time: waiting {waiting}, moving {moving}, files {files}.");
    let interrupted = profile.interrupted.as_ref().map(|reason| {
        let (known, size) = (profile.ranks.len(), profile.size);
        format!("The job did not finalize: {reason}. This covers {known} of its {size} ranks.")
    });
    interrupted.into_iter().chain([split]).collect()
}

/// Each finding and its advice as sentences, the most important first. There is always one.
pub fn sentences(profile: &Profile) -> Vec<(String, Option<String>)> {
    let sentence = |text: &str| {
        let mut letters = text.chars();
        letters
            .next()
            .into_iter()
            .flat_map(char::to_uppercase)
            .chain(letters)
            .chain(['.'])
            .collect()
    };
    match &findings(profile)[..] {
        [] => vec![("Nothing stands out.".into(), None)],
        found => found
            .iter()
            .map(|it| (sentence(&it.text), it.advice.as_deref().map(sentence)))
            .collect(),
    }
}

pub fn to_text(profile: &Profile) -> String {
    let findings = sentences(profile).into_iter();
    let findings =
        findings.flat_map(|(text, advice)| [Some(text), advice.map(|it| format!("  {it}"))]);
    let lines = findings.flatten().chain([String::new(), headline(profile)]).chain(totals(profile));
    let tables = [
        tables::functions(profile),
        tables::sites(profile),
        tables::regions(profile),
        tables::files(profile),
        tables::spread(profile),
        tables::late_ranks(profile),
        tables::sizes(profile),
        tables::transports(profile),
        tables::busiest_pairs(profile),
    ];
    let whole = [tables::counters(profile), tables::run(profile)];
    lines.map(|line| visible(&line) + "\n").collect::<String>()
        + "\n"
        + &table::text(tables.map(|it| it.at_most(TERMINAL_ROWS)).into_iter().chain(whole))
}

/// A row for each function, call site, region and rank.
pub fn to_csv(profile: &Profile) -> String {
    let columns = "kind name place rank calls bytes seconds mpi_seconds waiting_seconds ranks \
                   min_seconds min_rank max_seconds max_rank";
    let summed = |kind, name: &str, place: &str, it: &twill_profile::Spread, cost: &Cost| {
        let text = [kind, name, place, ""].map(spreadsheet::text);
        let counts = [cost.calls, cost.bytes].map(|it| it.to_string());
        let times = [it.total, cost.seconds.total, cost.waiting];
        let spread = [it.ranks.into(), it.min, it.min_rank.into(), it.max, it.max_rank.into()];
        let numbers = times.into_iter().chain(spread).map(spreadsheet::number);
        text.into_iter().chain(counts).chain(numbers).collect()
    };
    let rank = |it: &Rank| {
        let text = ["rank", "", host(profile, it)].map(spreadsheet::text);
        let counts = [it.rank.into(), it.calls, it.sent].map(|it| it.to_string());
        let times = [it.seconds, it.mpi, it.waiting].map(spreadsheet::number);
        [&text[..], &counts, &times, &[const { String::new() }; 5]].concat()
    };
    let Profile { functions, sites, regions, ranks, .. } = profile;
    let rows =
        (functions.iter().map(|it| summed("function", &it.name, "", &it.cost.seconds, &it.cost)))
            .chain(sites.iter().map(|it| {
                summed("site", &it.function, &it.location.to_string(), &it.cost.seconds, &it.cost)
            }))
            .chain(regions.iter().map(|it| summed("region", &it.name, "", &it.seconds, &it.mpi)))
            .chain(ranks.iter().map(rank));
    spreadsheet::write(&columns.split_whitespace().collect::<Vec<_>>(), rows)
}

pub fn host<'a>(profile: &'a Profile, rank: &Rank) -> &'a str {
    profile.hosts.get(rank.host as usize).map_or("?", String::as_str)
}

/// As in `rank 3` or `ranks 80-159`.
pub fn rank_range(first: u32, last: u32) -> String {
    if first >= last { format!("rank {first}") } else { format!("ranks {first}-{last}") }
}

/// The ranks of the peer matrix's row or column that begins at `first`.
pub fn bin_name(profile: &Profile, first: u32) -> String {
    rank_range(first, first.saturating_add(profile.peers.bin).min(profile.size).saturating_sub(1))
}
