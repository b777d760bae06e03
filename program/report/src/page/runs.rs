//! The pages of single runs.

use maud::{Markup, Render, html};
use twill_benches::{Report, Row, Series};

use super::{Banner, MAX_ROWS, heat, page, plot, section};
use crate::{
    Diagnosis, Node, Outcome, Quantity, Validation, bench, describe, doctor,
    show::{
        grouped,
        table::{Cell, Table, Tone, row},
        units::{Unit, date, size},
        visible,
    },
    summary::PAIR_FIGURES,
};

/// The failures that come before the plots. The rest are collapsed.
const FIRST_FAILURES: usize = 8;

impl Validation {
    /// The run as one page, with the verdict first.
    pub fn to_html(&self) -> String {
        let (headline, tone) = self.verdict.shown();
        let origin = format!("twill validate, {}", date(self.run.started));
        let lines = [self.tally()].into_iter().chain(self.remarks().into_iter().rev()).collect();
        let (first, rest) = self.reasons(Outcome::Fail).split(FIRST_FAILURES, "More failures");
        let heat_maps = PAIR_FIGURES.map(|figure| heat::map(self, figure));
        let spread = [
            self.histograms(),
            html! { div { (self.distribution_table().transposed("Percentiles")) } },
        ];
        let checks = html! {
            (self.check_table())
            (self.reasons(Outcome::Skipped).at_most(MAX_ROWS))
            (self.counter_table().at_most(MAX_ROWS))
        };
        let sections = [
            html! { (first) (rest.at_most(MAX_ROWS).collapsed()) },
            section("Every pair", &heat_maps, self.pair_table().render()),
            section("By message size", &self.curve_plots(), self.point_table().collapsed()),
            section(
                "Latency distribution",
                if self.distributions.is_empty() { &[] } else { &spread },
                html! {},
            ),
            self.figure_table().render(),
            checks,
            section("Environment", &[], html! { (self.run_table()) (nodes(&self.nodes)) }),
        ];
        page(&Banner { origin, headline, tone, lines }, &sections)
    }

    fn curve_plots(&self) -> Vec<Markup> {
        let lines = self.curves.iter().map(|curve| {
            let points = curve.points.iter().map(|it| (it.bytes as f64, it.value)).collect();
            (curve.quantity, (format!("{} ({})", curve.name, self.hosts(&curve.nodes)), points))
        });
        let plots = grouped(lines).into_iter().map(|(quantity, lines)| {
            let title = match quantity {
                Quantity::Latency => "Latency",
                Quantity::Bandwidth => "Bandwidth",
                Quantity::Rate => "Rate",
            };
            plot::curves(title, quantity.into(), lines)
        });
        plots.collect()
    }

    fn histograms(&self) -> Markup {
        let histograms = self.distributions.iter().map(|it| {
            let each = 100.0 / it.samples() as f64;
            let bars = it.histogram.iter().map(|&(ns, count)| (ns, count as f64 * each));
            (format!("{}, {} ({})", it.name, size(it.bytes), self.hosts(&it.nodes)), bars.collect())
        });
        plot::histograms("Share of samples", histograms.collect())
    }

    fn point_table(&self) -> Table {
        let rows = self.curves.iter().flat_map(|curve| {
            curve.points.iter().map(|point| {
                let value = Cell::value(curve.quantity.into(), point.value);
                row![&curve.name, self.hosts(&curve.nodes), Cell::number(size(point.bytes)), value]
            })
        });
        Table::new("The curves' points", &["curve", "on", "size", "value"], rows).at_most(MAX_ROWS)
    }
}

impl Diagnosis {
    /// The nodes as one page.
    pub fn to_html(&self) -> String {
        let (headline, tone) = match self.has_no_errors() {
            true => ("No errors", Tone::Good),
            false => ("Errors found", Tone::Bad),
        };
        let banner =
            Banner { origin: "twill doctor".into(), headline, tone, lines: vec![self.tally()] };
        page(&banner, &[nodes(&self.nodes)])
    }
}

fn nodes(nodes: &[Node]) -> Markup {
    let (same, different) = doctor::fact_tables(nodes);
    html! {
        (doctor::problem_table(nodes).at_most(MAX_ROWS))
        (different.at_most(MAX_ROWS))
        (same)
        (describe::tuning_table(nodes))
        details {
            summary { "Each node" }
            @for node in nodes.iter().take(MAX_ROWS) {
                details { summary { (visible(&node.host)) } @for table in node.tables() { (table) } }
            }
        }
    }
}

/// A run of `twill bench` as one page.
pub fn bench(report: &Report) -> String {
    let environment = &report.environment;
    let origin = format!("twill bench, {}", date(environment.started));
    let names: Vec<_> = report.benchmarks.iter().map(|series| &*series.name).collect();
    let mut lines = vec![names.join(", ")];
    lines.extend(bench::remarks(report));
    let ranks = environment.ranks.iter().enumerate();
    let ranks = ranks.map(|(rank, it)| row![Cell::number(rank), &it.host, &it.cpus]);
    let ranks = Table::new("Each rank", &["rank", "host", "CPUs"], ranks).at_most(MAX_ROWS);
    let mut sections: Vec<_> = report.benchmarks.iter().map(|it| benchmark(report, it)).collect();
    sections.push(section(
        "Environment",
        &[],
        html! { (bench::run_table(report)) (ranks.collapsed()) },
    ));
    page(&Banner { origin, headline: &bench::layout(report), tone: Tone::Plain, lines }, &sections)
}

fn benchmark(report: &Report, series: &Series) -> Markup {
    let line = |name: &str, value: fn(&Series, &Row) -> f64| {
        let points = series.rows.iter().map(|row| (row.bytes as f64, value(series, row)));
        (name.into(), points.collect())
    };
    let table = bench::table("Figures", series);
    let note = html! {
        @if let Some(meaning) = bench::meaning(report, series) {
            p.note { "One operation is " (meaning) "." }
        }
    };
    if series.rows.len() < 2 {
        return section(&bench::title(series), &[], html! { (table) (note) });
    }
    let times = vec![
        line("median", |_, row| row.median_ns),
        line("99th percentile", |_, row| row.p99_ns),
        line("minimum", |_, row| row.min_ns),
    ];
    let (unit, achieved) = bench::achieved(series);
    let (title, name) = match bench::is_overlap(series) {
        true => ("Overlap by size", "hidden behind computation"),
        false => ("Throughput by size", "sustained"),
    };
    let plots = [
        plot::curves("Time of one operation by size", Unit::Time, times),
        plot::curves(title, unit, vec![line(name, achieved)]),
    ];
    section(&bench::title(series), &plots, html! { (note) (table.collapsed()) })
}
