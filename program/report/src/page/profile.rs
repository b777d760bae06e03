//! The page of a profile. Neither its size nor its plots grow with the job beyond 128 ranks.

use maud::{Markup, html};
use twill_profile::{Class, Function, Peers, Profile, Rank, Size};

use super::{
    Banner, MAX_ROWS,
    bars::{self, Bar, PART_CLASSES},
    columns::{Chart, Column, rank_ticks},
    matrix, page, section,
};
use crate::{
    profile::{self, PARTS, clip, mean_parts, parts, percent, rank_range, tables, time},
    show::{
        table::{Table, Tone},
        units::{Unit, date, size},
        visible,
    },
};

/// The rows of a table that are not collapsed.
const FIRST_ROWS: usize = 12;
const BARS: usize = 8;
const RANK_ROWS: usize = 128;
/// The functions that have a colour of their own in the plots of sizes.
const COLOURED_FUNCTIONS: usize = 6;

pub fn profile(profile: &Profile) -> String {
    let tone = if profile.interrupted.is_some() { Tone::Warning } else { Tone::Plain };
    let origin = format!("twill profile, {}", date(profile.started));
    let (headline, lines) = (profile::headline(profile), profile::totals(profile));
    let folded = |table: Table, title| {
        let (first, rest) = table.split(FIRST_ROWS, title);
        html! { (first) (rest.at_most(MAX_ROWS).collapsed()) }
    };
    let beside = |tables: [Table; 2]| {
        html! { @if tables.iter().any(|it| !it.is_empty()) { div.plots.below { @for it in tables { (it) } } } }
    };
    let ranks = html! {
        (beside([tables::spread(profile), tables::late_ranks(profile)]))
        (tables::ranks(profile).at_most(RANK_ROWS).collapsed())
    };
    let calls = html! {
        (site_bars(profile))
        (folded(tables::functions(profile), "More functions"))
        (folded(tables::sites(profile), "More call sites"))
        (folded(tables::regions(profile), "More regions"))
        (folded(tables::files(profile), "More file I/O"))
        @if !profile.functions.is_empty() {
            p.note {
                "A percentage is of all ranks' time, but that after a rank is of the call's waiting. "
                "Min, mean and max are the total times of the ranks that made the call."
            }
        }
    };
    let traffic = [tables::transports(profile).at_most(FIRST_ROWS), tables::busiest_pairs(profile)];
    let run =
        html! { (tables::run(profile)) (tables::counters(profile).at_most(MAX_ROWS).collapsed()) };
    let sections = [
        section("Findings", &[], findings(profile)),
        section("Ranks", &[time_by_rank(profile), waiting_by_cause(profile)], ranks),
        section("Calls", &[], calls),
        section("Who sends to whom", &matrix::maps(profile), beside(traffic)),
        section("Sizes", &sizes(profile), tables::sizes(profile).collapsed()),
        section("Environment", &[], run),
    ];
    page(&Banner { origin, headline: &headline, tone, lines }, &sections)
}

fn findings(profile: &Profile) -> Markup {
    html! {
        ul.findings {
            @for (text, advice) in profile::sentences(profile).iter().take(MAX_ROWS) {
                li { b { (visible(text)) } @if let Some(advice) = advice { br; (visible(advice)) } }
            }
        }
    }
}

fn site_bars(profile: &Profile) -> Markup {
    let whole = profile.seconds();
    let bars = profile.sites.iter().take(BARS).map(|site| {
        let is_file = |it: &Function| it.name == site.function && it.class == Class::File;
        let (moving, waiting) = (site.cost.moving(), site.cost.waiting);
        let parts = match profile.functions.iter().any(is_file) {
            true => [0.0, 0.0, waiting, moving],
            false => [0.0, moving, waiting, 0.0],
        };
        Bar { name: tables::site_name(site), parts, value: percent(site.cost.seconds.total, whole) }
    });
    bars::plot("The longest calls", &bars.collect::<Vec<_>>())
}

/// A chart with a column for each group of consecutive ranks, which `fill` describes.
fn by_rank(profile: &Profile, title: &'static str, fill: impl Fn(&[Rank]) -> Column) -> Chart {
    let (bin, size) = (Peers::bin_for(profile.size), profile.size);
    let columns = profile.ranks.chunk_by(|a, b| a.rank / bin == b.rank / bin).map(|ranks| {
        let first = ranks[0].rank - ranks[0].rank % bin;
        Column { span: first.into()..first.saturating_add(bin).min(size).into(), ..fill(ranks) }
    });
    Chart {
        title,
        unit: Unit::Percent,
        least_top: 0.0,
        extent: size.max(1).into(),
        ticks: rank_ticks(size).map(|rank| (f64::from(rank) + 0.5, rank.to_string())).collect(),
        axis: "rank",
        parts: Vec::new(),
        columns: columns.collect(),
        mark: "",
        note: None,
    }
}

/// The first rank with the most of `value`. There is at least one.
fn with_most(ranks: &[Rank], value: impl Fn(&Rank) -> f64) -> &Rank {
    ranks.iter().fold(&ranks[0], |most, it| if value(it) > value(most) { it } else { most })
}

fn time_by_rank(profile: &Profile) -> Markup {
    let bin = Peers::bin_for(profile.size);
    let chart = by_rank(profile, "Time by rank", |ranks| {
        let mean = mean_parts(ranks);
        let split =
            PARTS.iter().zip(mean).map(|(name, seconds)| format!("{name} {}", time(seconds)));
        let name = rank_range(ranks[0].rank, ranks[ranks.len() - 1].rank);
        let mut tooltip = format!("{name}: {}", split.collect::<Vec<_>>().join(", "));
        // A mean hides one late rank among a hundred.
        let busiest = (bin > 1).then(|| with_most(ranks, |it| parts(it)[0]));
        if let Some(it) = busiest {
            tooltip += &format!("; rank {} is outside MPI for {}", it.rank, time(parts(it)[0]));
        }
        let mark = busiest.map(|it| 1e9 * parts(it)[0]);
        Column { parts: mean.map(|it| 1e9 * it).into(), tooltip, mark, ..Column::default() }
    });
    let notes = [
        (bin > 1).then(|| format!("A column is the mean of {bin} ranks. ")),
        (profile.ranks.iter().any(|it| it.threads > 1))
            .then(|| "The times of a rank's threads add up.".into()),
    ];
    let parts = PART_CLASSES.iter().zip(PARTS).map(|(&class, name)| (class.into(), name.into()));
    let note = notes.into_iter().flatten().reduce(|all, next| all + &next);
    Chart {
        unit: Unit::Time,
        parts: parts.collect(),
        mark: "the longest outside MPI",
        note,
        ..chart
    }
    .draw()
}

fn waiting_by_cause(profile: &Profile) -> Markup {
    const LEAST_TOP: f64 = 10.0;
    if profile.size < 2 || profile.seconds() <= 0.0 {
        return html! {};
    }
    let (whole, bin) = (profile.seconds(), Peers::bin_for(profile.size));
    let worst = with_most(&profile.ranks, |it| it.caused).rank;
    let chart = by_rank(profile, "Waiting caused by each rank", |ranks| {
        let it = with_most(ranks, |it| it.caused);
        let (name, share) = (format!("rank {}", it.rank), 100.0 * it.caused / whole);
        let host = clip(profile::host(profile, it));
        let tooltip = format!("{name} on {host}: {}", percent(it.caused, whole));
        let label = (it.rank == worst && share >= LEAST_TOP / 10.0).then_some(name);
        Column { parts: vec![share], tooltip, label, ..Column::default() }
    });
    let mut note = String::from("The share of all ranks' time in which others waited for it.");
    if bin > 1 {
        note += &format!(" A column is the worst of {bin} ranks.");
    }
    let parts = vec![(PART_CLASSES[2].into(), String::new())];
    Chart { least_top: LEAST_TOP, parts, note: Some(note), ..chart }.draw()
}

/// The calls and their time by size, stacked by function.
fn sizes(profile: &Profile) -> [Markup; 2] {
    let functions: Vec<_> = profile.functions.iter().filter(|it| !it.sizes.is_empty()).collect();
    let (coloured, rest) = functions.split_at(functions.len().min(COLOURED_FUNCTIONS));
    let groups: Vec<_> = coloured.chunks(1).chain([rest]).collect();
    let parts = coloured.iter().enumerate().map(|(at, it)| (format!("c{at}"), clip(&it.name)));
    let parts: Vec<_> = parts.chain([("pale".into(), "others".into())]).collect();
    // Size 0 is in place 0, and 2^n in place n + 1.
    let place = |it: &Size| it.up_to.checked_ilog2().map_or(0, |power| power + 1);
    let name = |place: u32| size(place.checked_sub(1).map_or(0, |power| 1 << power));
    let places = || functions.iter().flat_map(|it| &it.sizes).map(place);
    let Some((first, last)) = places().min().zip(places().max()) else { return Default::default() };
    let chart = |title, unit: Unit, value: &dyn Fn(&Size) -> f64| {
        let column = |at: u32| {
            let sum = |group: &&[&Function]| {
                group.iter().flat_map(|it| &it.sizes).filter(|it| place(it) == at).map(value).sum()
            };
            let values: Vec<f64> = groups.iter().map(sum).collect();
            let named = parts.iter().zip(&values).filter(|(_, value)| **value > 0.0);
            let named: Vec<_> =
                named.map(|((_, name), it)| format!("{name} {}", unit.show(*it))).collect();
            let (tooltip, start) =
                (format!("up to {}: {}", name(at), named.join(", ")), at - first);
            Column {
                span: start.into()..(start + 1).into(),
                parts: values,
                tooltip,
                ..Column::default()
            }
        };
        let ticks = (first..=last).step_by((last - first) as usize / 7 + 1);
        let chart = Chart {
            title,
            unit,
            least_top: if unit == Unit::Count { 5.0 } else { 0.0 },
            extent: (last - first + 1).into(),
            ticks: ticks.map(|at| (f64::from(at - first) + 0.5, name(at))).collect(),
            axis: "bytes of a call, rounded up to a power of two",
            parts: parts.clone(),
            columns: (first..=last).map(column).collect(),
            mark: "",
            note: None,
        };
        chart.draw()
    };
    let ranks = profile.ranks.len().max(1) as f64;
    [
        chart("Calls by size", Unit::Count, &|it| it.calls as f64),
        chart("Time of a rank by size", Unit::Time, &|it| 1e9 * it.seconds / ranks),
    ]
}
