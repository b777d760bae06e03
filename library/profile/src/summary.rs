//! The one screen that a profiled job ends with.

use std::fmt::Write;

use twill_diagnosis::visible;

use crate::{
    Counter, Location, Profile, Rank, findings,
    units::{self, percent, plural},
};

const LINES: usize = 22;
const WIDTH: usize = 100;
const MOST_FINDINGS: usize = 3;
const MOST_SITES: usize = 6;
const MOST_REGIONS: usize = 3;

/// The findings, and then the totals and the longest calls. It is safe to print on a terminal.
pub fn summary(profile: &Profile) -> String {
    let (mut text, found) = (String::new(), findings(profile));
    let share =
        |part: fn(&Rank) -> f64| percent(profile.share(profile.ranks.iter().map(part).sum()));
    if found.is_empty() {
        let mpi = share(|it| it.mpi);
        wrap(&mut text, "twill: ", &format!("nothing stands out: {mpi} of the time is in MPI."));
    }
    for (at, finding) in found.iter().take(MOST_FINDINGS).enumerate() {
        let advice = finding.advice.as_ref().map_or(String::new(), |it| format!(" {it}."));
        let lead = if at == 0 { "twill: " } else { " also: " };
        wrap(&mut text, lead, &format!("{}.{advice}", finding.text));
    }
    text.push('\n');
    if let Some(reason) = &profile.interrupted {
        let (known, size) = (profile.ranks.len(), profile.size);
        wrap(
            &mut text,
            "",
            &format!(
                "The job did not finalize: {reason}. This covers {known} of its {size} ranks."
            ),
        );
    }
    let program = profile.command.first().and_then(|it| it.rsplit('/').next()).unwrap_or_default();
    let totals = format!(
        "{}: {} on {} for {}. In MPI {}: waiting {}, moving {}, files {}.",
        cut(program, 24),
        plural(profile.size.into(), "rank"),
        plural(profile.hosts.len() as u64, "host"),
        units::seconds(profile.elapsed()),
        share(|it| it.mpi),
        share(|it| it.waiting),
        share(|it| (it.mpi - it.waiting - it.file).max(0.0)),
        share(|it| it.file),
    );
    wrap(&mut text, "", &totals);
    let mut end = String::new();
    for region in profile.regions.iter().take(MOST_REGIONS) {
        let [all, mpi, waiting] =
            [region.seconds.total, region.mpi.seconds.total, region.mpi.waiting]
                .map(|it| percent(profile.share(it)));
        let name = cut(&region.name, 32);
        let _ = writeln!(end, "Region {name}: {all} of the time, in MPI {mpi}, waiting {waiting}.");
    }
    let sent = profile.peers.transports.iter().map(|it| {
        format!("{} in {} by {}", units::bytes(it.bytes), plural(it.messages, "message"), it.name)
    });
    if let sent @ [_, ..] = &sent.collect::<Vec<_>>()[..] {
        wrap(&mut end, "", &format!("Sent {}.", sent.join(", ")));
    }
    let free = LINES.saturating_sub(text.lines().count() + end.lines().count() + 1);
    sites(&mut text, profile, free.min(MOST_SITES));
    text + &end
}

/// Every counter, with its sum and its greatest value.
pub fn counters_table(profile: &Profile) -> String {
    let mut text = format!("{:<40}{:>16}{:>16}{:>9}\n", "counter", "total", "most", "at rank");
    for Counter { name, total, max, max_rank } in &profile.counters {
        let _ = writeln!(text, "{:<40}{total:>16}{max:>16}{max_rank:>9}", cut(name, 40));
    }
    text
}

fn sites(text: &mut String, profile: &Profile, most: usize) {
    let mut row = |[time, waiting, calls, bytes, least, most, call]: [&str; 7]| {
        let _ =
            writeln!(text, "{time:>6}{waiting:>9}{calls:>7}{bytes:>9}{least:>9}{most:>9}  {call}");
    };
    if most > 0 && !profile.sites.is_empty() {
        row(["time", "waiting", "calls", "bytes", "rank min", "rank max", "call"]);
    }
    for site in profile.sites.iter().take(most) {
        let cost = &site.cost;
        row([
            &percent(profile.share(cost.seconds.total)),
            &percent(profile.share(cost.waiting)),
            &units::count(cost.calls),
            &if cost.bytes > 0 { units::bytes(cost.bytes) } else { String::new() },
            &units::seconds(cost.seconds.min),
            &units::seconds(cost.seconds.max),
            &cut(&format!("{} at {}", site.function, place(&site.location)), WIDTH - 51),
        ]);
    }
}

/// A row has no room for both a caller and an address.
fn place(location: &Location) -> String {
    match &location.caller {
        Some(caller) if location.line.is_none() => caller.clone(),
        _ => location.to_string(),
    }
}

/// `name` without control characters, and without its middle if it is longer than `most`.
fn cut(name: &str, most: usize) -> String {
    let name: Vec<_> = visible(name).to_string().chars().collect();
    match name.len().checked_sub(most) {
        Some(extra @ 1..) => {
            name[..most / 2].iter().chain(&['…']).chain(&name[most / 2 + extra + 1..]).collect()
        }
        _ => name.into_iter().collect(),
    }
}

/// Adds a paragraph whose lines are indented as far as `lead` is long.
fn wrap(text: &mut String, lead: &str, paragraph: &str) {
    let mut line = lead.to_owned();
    for word in paragraph.split(' ').map(|it| cut(it, WIDTH / 2)) {
        if line.chars().count() + word.chars().count() > WIDTH {
            let _ = writeln!(text, "{}", line.trim_end());
            line = " ".repeat(lead.len());
        }
        line = line + &word + " ";
    }
    let _ = writeln!(text, "{}", line.trim_end());
}
