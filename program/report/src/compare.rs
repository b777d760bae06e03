//! Compares runs, each against the first.

use std::collections::BTreeSet;

use maud::{Render, html};
use twill_profile::Profile;

use crate::{
    Outcome, Stored, Validation, bench, doctor,
    page::{self, Banner, MAX_ROWS, plot},
    profile,
    show::{
        count, grouped, min_median_max,
        table::{self, Cell, Table, Tone, row},
        units::{Unit, date, size},
    },
    spreadsheet,
    summary::{PAIR_FIGURES, extremes},
};

const LETTERS: [&str; 8] = ["A", "B", "C", "D", "E", "F", "G", "H"];
/// A change is called better or worse only from this ratio up.
const SIGNIFICANT_RATIO: f64 = 1.05;

/// Reports of one kind, each with its file's name.
pub struct Comparison(Vec<(String, Stored)>);

/// Why reports cannot be compared.
#[derive(Debug, thiserror::Error)]
pub enum CompareError {
    /// There are none, or too many.
    #[error("{0} reports are given, and from 1 to 8 fit side by side")]
    Count(usize),
    /// They are of different kinds.
    #[error("{:?} is from {}, and {:?} from {}; give reports of one kind", .0[0].0, .0[0].1, .0[1].0, .0[1].1)]
    Mixed([(String, &'static str); 2]),
}

/// Identifies a figure across runs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    section: String,
    /// Empty for a point of a curve.
    name: String,
    bytes: Option<u64>,
    unit: Unit,
}

/// A figure's value in each run.
type AlignedRow = (Key, Vec<Option<f64>>);

impl Comparison {
    /// The most reports that fit.
    pub const MOST: usize = LETTERS.len();

    /// Compares `runs`.
    pub fn new(runs: Vec<(String, Stored)>) -> Result<Self, CompareError> {
        if !(1..=Self::MOST).contains(&runs.len()) {
            return Err(CompareError::Count(runs.len()));
        }
        match runs.iter().find(|(_, run)| run.command() != runs[0].1.command()) {
            Some(odd) => {
                Err(CompareError::Mixed([&runs[0], odd].map(|it| (it.0.clone(), it.1.command()))))
            }
            None => Ok(Self(runs)),
        }
    }

    /// As text for a terminal.
    pub fn to_table(&self) -> String {
        let profiles = self.profiles();
        let most = if profiles.is_empty() { MAX_ROWS } else { profile::TERMINAL_ROWS };
        let figures = self.sections().into_iter();
        let figures = figures.map(|(title, rows)| self.table(&title, &rows).at_most(most));
        let changes = self.changes().map(|table| table.at_most(40));
        let start = [self.legend(), profile::compare::findings(&profiles)];
        table::text(start.into_iter().chain(changes).chain(figures))
    }

    /// As one page.
    pub fn to_html(&self) -> String {
        let changes = self.changes().map(|table| table.at_most(MAX_ROWS));
        let profiles = self.profiles();
        let mut sections = vec![
            html! { (self.legend()) (profile::compare::findings(&profiles)) @for table in changes { (table) } },
            profile::compare::plot(&profiles),
        ];
        for (title, rows) in self.sections() {
            let line = |(run, (file, _)): (usize, &(String, Stored))| {
                let points =
                    rows.iter().filter_map(|(key, all)| Some((key.bytes? as f64, all[run]?)));
                (format!("{}: {file}", LETTERS[run]), points.collect())
            };
            let Key { name, unit, .. } = &rows[0].0;
            sections.push(if name.is_empty() && rows.len() > 1 && profiles.is_empty() {
                let lines = self.0.iter().enumerate().map(line).collect();
                let plot = plot::curves("By message size", *unit, lines);
                page::section(
                    &title,
                    &[plot, html! { div { (self.table("Figures", &rows)) } }],
                    html! {},
                )
            } else if profiles.is_empty() {
                self.table(&title, &rows).render()
            } else {
                let (first, rest) = self.table(&title, &rows).split(profile::TERMINAL_ROWS, "More");
                html! { (first) (rest.collapsed()) }
            });
        }
        let (origin, headline) =
            ("twill report".into(), count(self.0.len(), "run") + " side by side");
        let lines = vec![format!("From {}. Each change is against A.", self.0[0].1.command())];
        page::page(&Banner { origin, headline: &headline, tone: Tone::Plain, lines }, &sections)
    }

    /// A row for each figure, and a column for each run.
    pub fn to_csv(&self) -> String {
        let files = self.0.iter().map(|(file, _)| file.as_str());
        let columns: Vec<_> =
            ["section", "figure", "bytes", "unit"].into_iter().chain(files).collect();
        let rows = self.sections().into_iter().flat_map(|(_, rows)| rows).map(|(key, values)| {
            let bytes = key.bytes.map(|bytes| bytes.to_string()).unwrap_or_default();
            let unit = key.unit.stored_name().into();
            let start =
                [spreadsheet::text(&key.section), spreadsheet::text(&key.name), bytes, unit];
            start.into_iter().chain(values.into_iter().map(spreadsheet::number)).collect()
        });
        spreadsheet::write(&columns, rows)
    }

    /// The runs that are profiles, each with its letter.
    fn profiles(&self) -> Vec<(&str, &Profile)> {
        let runs = LETTERS.into_iter().zip(&self.0);
        let profiles = runs.filter_map(|(letter, (_, run))| match run {
            Stored::Profile(profile) => Some((letter, &**profile)),
            _ => None,
        });
        profiles.collect()
    }

    fn legend(&self) -> Table {
        let rows = LETTERS.iter().zip(&self.0).map(|(letter, (file, run))| match run {
            Stored::Bench(it) => {
                row![letter, file, date(it.environment.started), bench::layout(it)]
            }
            Stored::Validation(it) => {
                let (verdict, tone) = it.verdict.shown();
                row![
                    letter,
                    file,
                    date(it.run.started),
                    Cell::from(verdict).toned(tone),
                    it.tally()
                ]
            }
            Stored::Diagnosis(it) => row![letter, file, it.tally()],
            Stored::Profile(it) => row![letter, file, date(it.started), profile::headline(it)],
        });
        Table::list("Runs", rows)
    }

    /// What `items` returns for each run, aligned by key.
    fn align<'a, K: Ord + Clone, V: Clone>(
        &'a self,
        items: impl Fn(&'a Stored) -> Vec<(K, V)>,
    ) -> Vec<(K, Vec<Option<V>>)> {
        let runs = self.0.iter().enumerate();
        let all =
            runs.flat_map(|(run, it)| items(&it.1).into_iter().map(move |it| (it.0, (run, it.1))));
        let lined_up = grouped(all).into_iter().map(|(key, found)| {
            let mut values = vec![None; self.0.len()];
            found.into_iter().rev().for_each(|(run, value)| values[run] = Some(value));
            (key, values)
        });
        lined_up.collect()
    }

    /// The facts and the outcomes that are not the same in all runs.
    fn changes(&self) -> [Table; 2] {
        let columns = [&[""], &LETTERS[..self.0.len()]].concat();
        let facts = differing(self.align(facts), |fact| fact.into());
        let outcomes = differing(self.align(outcomes), Outcome::cell);
        [
            Table::new("What differs", &columns, facts),
            Table::new("Checks that differ", &columns, outcomes),
        ]
    }

    fn sections(&self) -> Vec<(String, Vec<AlignedRow>)> {
        let rows = self.align(figures).into_iter().map(|row| (row.0.section.clone(), row));
        let mut sections = grouped(rows);
        let has_profiles = !self.profiles().is_empty();
        for (title, rows) in &mut sections {
            if has_profiles && title != profile::compare::JOB {
                rows.sort_by(|a, b| largest_change(&b.1).total_cmp(&largest_change(&a.1)));
            } else if rows[0].0.name.is_empty() {
                rows.sort_by_key(|(key, _)| key.bytes);
            }
        }
        sections
    }

    fn table(&self, title: &str, rows: &[AlignedRow]) -> Table {
        let later = LETTERS[1..self.0.len()].iter().flat_map(|letter| [letter, "change"]);
        let columns: Vec<_> = ["figure", "size", "A"].into_iter().chain(later).collect();
        let negligible =
            self.profiles().first().map_or(0.0, |it| profile::compare::negligible_ns(it.1));
        let rows = rows.iter().map(|(Key { name, bytes, unit, .. }, values)| {
            let bytes = Cell::number(bytes.map(size).unwrap_or_default());
            let mut cells = row![name, bytes, Cell::value(*unit, values[0])];
            for &value in &values[1..] {
                let change = change(*unit, values[0].zip(value), negligible);
                cells.extend([Cell::value(*unit, value), change]);
            }
            cells
        });
        Table::new(title, &columns, rows).at_most(MAX_ROWS)
    }
}

fn differing<V: PartialEq>(
    rows: Vec<(String, Vec<Option<V>>)>,
    cell: fn(V) -> Cell,
) -> Vec<Vec<Cell>> {
    let rows = rows.into_iter().filter(|(_, values)| values.iter().any(|it| *it != values[0]));
    let rows = rows.map(|(name, values)| {
        let cells = values.into_iter().map(|value| value.map_or("-".into(), cell));
        [name.into()].into_iter().chain(cells).collect()
    });
    rows.collect()
}

/// Against the first value. One that is missing counts as 0.
fn largest_change(values: &[Option<f64>]) -> f64 {
    values.iter().map(|it| (it.unwrap_or(0.0) - values[0].unwrap_or(0.0)).abs()).fold(0.0, f64::max)
}

/// A difference under `negligible` is neither better nor worse.
fn change(unit: Unit, values: Option<(f64, f64)>, negligible: f64) -> Cell {
    if let (Unit::Percent, Some((first, later))) = (unit, values)
        && (later - first).is_finite()
    {
        // A ratio of two small shares would be noise.
        return judged(format!("{:+.0} points", later - first), 1.0 + (first - later) / 100.0);
    }
    let Some((first, later)) = values.filter(|(first, later)| (later / first).is_finite()) else {
        return "".into();
    };
    let times_worse =
        if (later - first).abs() < negligible { 1.0 } else { unit.times_worse(later, first) };
    match later / first {
        times @ 10.0.. => judged(format!("{} times", Unit::Count.show(times)), times_worse),
        times => judged(format!("{:+.1}%", (times - 1.0) * 100.0), times_worse),
    }
}

fn judged(change: String, times_worse: f64) -> Cell {
    let (word, tone) = match times_worse {
        times if times >= SIGNIFICANT_RATIO => (" worse", Tone::Bad),
        times if times <= 1.0 / SIGNIFICANT_RATIO => (" better", Tone::Good),
        _ => ("", Tone::Plain),
    };
    Cell::from(change + word).toned(tone)
}

fn facts(run: &Stored) -> Vec<(String, String)> {
    match run {
        Stored::Bench(report) => bench::facts(report),
        Stored::Validation(run) => doctor::merged_facts(&run.nodes)
            .into_iter()
            .chain(bench::busy_fact(&run.busy))
            .collect(),
        Stored::Diagnosis(diagnosis) => doctor::merged_facts(&diagnosis.nodes),
        Stored::Profile(it) => profile::tables::facts(it),
    }
}

fn outcomes(run: &Stored) -> Vec<(String, Outcome)> {
    let Stored::Validation(run) = run else { return Vec::new() };
    let checks = run.checks_by_name().into_iter();
    checks.map(|((group, name), all)| (format!("{group}: {name}"), Outcome::worst(&all))).collect()
}

fn figures(run: &Stored) -> Vec<(Key, f64)> {
    let mut figures = Vec::new();
    let mut add = |section: &str, name: &str, bytes, unit, value| {
        figures.push((Key { section: section.into(), name: name.into(), bytes, unit }, value));
    };
    match run {
        Stored::Bench(report) => {
            for series in &report.benchmarks {
                let (what, (unit, value)) = bench::headline(series);
                let section = format!("{}, {what}", series.name);
                series
                    .rows
                    .iter()
                    .for_each(|row| add(&section, "", Some(row.bytes), unit, value(series, row)));
            }
        }
        Stored::Validation(run) => validation_figures(run, add),
        Stored::Diagnosis(_) => {}
        Stored::Profile(it) => {
            for ((section, name, unit), value) in profile::compare::figures(it) {
                add(section, &name, None, unit, value);
            }
        }
    }
    figures
}

fn validation_figures(run: &Validation, mut add: impl FnMut(&str, &str, Option<u64>, Unit, f64)) {
    for figure in PAIR_FIGURES {
        let three = extremes(figure.unit, &run.pair_values(figure)).map(|(three, _)| three);
        for (which, value) in ["best", "median", "worst"].iter().zip(three.into_iter().flatten()) {
            add("Pairs", &format!("{which} {}", figure.name), None, figure.unit, value);
        }
    }
    for all in run.figures_by_name() {
        if let (it, Some([_, median, _])) = (all[0].0, min_median_max(all.iter().map(|it| it.1))) {
            let name = format!("{}: {}", it.group, it.name);
            add("Figures, as medians", &name, Some(it.bytes), it.quantity.into(), median);
        }
    }
    for it in &run.distributions {
        for (which, percent) in [("median", 50.0), ("p99", 99.0)] {
            let (name, ns) = (format!("{}, {which}", it.name), it.percentile(percent));
            add("Latency distribution", &name, Some(it.bytes), Unit::Time, ns.unwrap_or(f64::NAN));
        }
    }
    // A curve's nodes may change between runs, so they only tell curves of the same name apart.
    let mut seen = BTreeSet::new();
    for curve in &run.curves {
        let mut section =
            format!("{}, {}", curve.name, format!("{:?}", curve.quantity).to_lowercase());
        if !seen.insert(section.clone()) {
            section += &format!(" ({})", run.hosts(&curve.nodes));
        }
        for point in &curve.points {
            add(&section, "", Some(point.bytes), curve.quantity.into(), point.value);
        }
    }
    for figure in PAIR_FIGURES {
        let values = run.pair_values(figure).into_iter();
        let ends = values.flat_map(|(pair, value)| [(pair.from, value), (pair.to, value)]);
        let section = format!("Each node's {}, as the median of its pairs", figure.name);
        for (node, values) in grouped(ends) {
            let median = min_median_max(values).map_or(f64::NAN, |[_, median, _]| median);
            add(&section, run.host(node), None, figure.unit, median);
        }
    }
}
