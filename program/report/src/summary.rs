//! Summary tables of a validation, which fit a screen however many nodes there are.

use std::cmp::Reverse;

use twill_benches::Busy;

use crate::{
    Check, Counter, Figure, Outcome, Pair, Validation, Verdict, doctor,
    show::{
        count, grouped, hosts, min_median_max,
        table::{self, Cell, Table, Tone, row},
        units::{Unit, date, size},
        visible,
    },
};

/// The most rows shown on a terminal of a list that grows with the nodes.
const MAX_TERMINAL_ROWS: usize = 20;

pub(crate) const DEBUG_BUILD: &str = "This is a debug build, whose times mean little.";

/// One of the two figures that every pair has.
#[derive(Clone, Copy)]
pub(crate) struct PairFigure {
    pub name: &'static str,
    pub unit: Unit,
    read: fn(&Pair) -> Option<f64>,
}

pub(crate) const PAIR_FIGURES: [PairFigure; 2] = [
    PairFigure { name: "latency", unit: Unit::Time, read: |pair| pair.latency_ns },
    PairFigure { name: "bandwidth", unit: Unit::Bandwidth, read: |pair| pair.bytes_per_second },
];

impl PairFigure {
    pub fn of(self, pair: &Pair) -> Option<f64> {
        (self.read)(pair).filter(|value| value.is_finite())
    }
}

/// The best, the median and the worst of some values, with the item that has the worst.
pub(crate) fn extremes<T: Copy>(unit: Unit, values: &[(T, f64)]) -> Option<([f64; 3], T)> {
    let mut three = min_median_max(values.iter().map(|(_, value)| *value))?;
    if unit != Unit::Time {
        three.reverse();
    }
    Some((three, values.iter().find(|(_, value)| *value == three[2])?.0))
}

impl Outcome {
    pub(crate) fn cell(self) -> Cell {
        match self {
            Self::Pass => Cell::from("pass").toned(Tone::Good),
            Self::Fail => Cell::from("FAIL").toned(Tone::Bad),
            Self::Skipped => Cell::from("skipped").toned(Tone::Warning),
        }
    }

    /// The combined outcome: a pass only if all passed.
    pub(crate) fn worst(checks: &[&Check]) -> Self {
        let has = |outcome: &Self| checks.iter().any(|check| check.outcome == *outcome);
        [Self::Fail, Self::Skipped].into_iter().find(has).unwrap_or(Self::Pass)
    }
}

impl Verdict {
    pub(crate) fn shown(self) -> (&'static str, Tone) {
        match self {
            Self::Pass => ("PASS", Tone::Good),
            Self::Fail => ("FAIL", Tone::Bad),
            Self::CouldNotRun => ("COULD NOT RUN", Tone::Warning),
        }
    }
}

impl Validation {
    /// The run as text for a terminal. The verdict is last, next to the prompt.
    pub fn to_table(&self) -> String {
        let tables = [self.check_table(), self.pair_table(), self.figure_table()];
        let lists = [
            self.counter_table(),
            doctor::problem_table(&self.nodes),
            self.reasons(Outcome::Skipped),
            self.reasons(Outcome::Fail),
        ];
        let tables = tables.into_iter().chain([self.curve_table(), self.distribution_table()]);
        let tables = table::text(tables.chain(lists.map(|list| list.at_most(MAX_TERMINAL_ROWS))));
        let remarks: String = self.remarks().iter().map(|remark| format!("{remark}\n")).collect();
        format!("{tables}{remarks}{}: {}\n", self.verdict.shown().0, self.tally())
    }

    pub(crate) fn host(&self, node: usize) -> &str {
        self.nodes.get(node).map_or("an unknown node", |node| &node.host)
    }

    /// The names of some nodes, where an empty list means all.
    pub(crate) fn hosts(&self, nodes: &[usize]) -> String {
        match *nodes {
            [] => "all nodes".into(),
            [first, second] => format!("{}, {}", self.host(first), self.host(second)),
            _ => hosts::fold(nodes.iter().map(|&node| self.host(node))),
        }
    }

    pub(crate) fn tally(&self) -> String {
        let [passed, failed, skipped] =
            [Outcome::Pass, Outcome::Fail, Outcome::Skipped].map(|outcome| self.count(outcome));
        let (nodes, time) = (count(self.nodes.len(), "node"), self.run.seconds);
        format!("{passed} passed, {failed} failed, {skipped} skipped, on {nodes} in {time:.1} s")
    }

    /// The blamed nodes with their failure counts, highest first.
    pub(crate) fn blamed_nodes(&self) -> Vec<(usize, usize)> {
        let failures = self.checks.iter().filter(|check| check.outcome == Outcome::Fail);
        let blames = grouped(failures.flat_map(|check| &check.blamed).map(|&node| (node, ())));
        let mut blamed_nodes: Vec<_> =
            blames.iter().map(|(node, all)| (*node, all.len())).collect();
        blamed_nodes.sort_by_key(|&(_, failures)| Reverse(failures));
        blamed_nodes
    }

    /// The sentences that go with the verdict.
    pub(crate) fn remarks(&self) -> Vec<String> {
        let blamed_nodes = self.blamed_nodes();
        let blamed_nodes =
            grouped(blamed_nodes.iter().map(|&(node, failures)| (failures, self.host(node))));
        let blamed_nodes: Vec<_> = (blamed_nodes.into_iter())
            .map(|(failures, all)| format!("{} ({})", hosts::fold(all), count(failures, "check")))
            .collect();
        let remarks = [
            (!self.run.optimized).then(|| DEBUG_BUILD.into()),
            Busy::warning(&self.busy),
            self.interrupted.then(|| "It was interrupted; these are the results so far.".into()),
            self.obstacle.as_ref().map(|obstacle| format!("Obstacle: {obstacle}")),
            (!blamed_nodes.is_empty())
                .then(|| format!("Failures point at {}.", blamed_nodes.join(", "))),
        ];
        remarks.iter().flatten().map(|remark| visible(remark)).collect()
    }

    pub(crate) fn checks_by_name(&self) -> Vec<((&str, &str), Vec<&Check>)> {
        grouped(self.checks.iter().map(|check| ((&*check.group, &*check.name), check)))
    }

    /// A row for each kind of check, over all the nodes that it ran on.
    pub(crate) fn check_table(&self) -> Table {
        let rows = self.checks_by_name().into_iter().map(|((group, name), checks)| {
            let passed = checks.iter().filter(|check| check.outcome == Outcome::Pass).count();
            let seen = match checks[..] {
                [only] if passed == 1 => &only.detail,
                _ => "",
            };
            let share = Cell::number(format!("{passed} of {}", checks.len()));
            row![Outcome::worst(&checks).cell(), group, name, share, seen]
        });
        Table::new("Checks", &["result", "group", "check", "passed", "seen"], rows)
    }

    /// Why checks failed or were skipped. Those with one reason share a row.
    pub(crate) fn reasons(&self, outcome: Outcome) -> Table {
        let checks = self.checks.iter().filter(|check| check.outcome == outcome);
        let rows = grouped(checks.map(|it| ((&it.group, &it.detail), it))).into_iter();
        let rows = rows.map(|((group, detail), checks)| {
            let names = grouped(checks.iter().map(|check| (&check.name, ())));
            let what = match &names[..] {
                [(name, _)] => format!("{group}: {name}"),
                _ => format!("{group}: {}", count(names.len(), "check")),
            };
            let union = |nodes: fn(&Check) -> &[usize]| -> Vec<usize> {
                let all = checks.iter().flat_map(|check| nodes(check)).map(|&node| (node, ()));
                grouped(all).into_iter().map(|(node, _)| node).collect()
            };
            let blamed = union(|check| &check.blamed);
            let blamed = if blamed.is_empty() { String::new() } else { self.hosts(&blamed) };
            let on = self.hosts(&union(|check| &check.nodes));
            row![what, on, Cell::from(blamed).toned(Tone::Bad), detail]
        });
        let title = if outcome == Outcome::Fail { "Failures" } else { "Skipped" };
        Table::new(title, &["check", "on", "points at", "why"], rows)
    }

    pub(crate) fn pair_values(&self, figure: PairFigure) -> Vec<(&Pair, f64)> {
        self.pairs.iter().filter_map(|pair| Some((pair, figure.of(pair)?))).collect()
    }

    pub(crate) fn pair_name(&self, pair: &Pair) -> String {
        format!("{} to {}", self.host(pair.from), self.host(pair.to))
    }

    pub(crate) fn pair_table(&self) -> Table {
        let limits = [self.limits.max_latency_ns, self.limits.min_bytes_per_second];
        let rows = PAIR_FIGURES.into_iter().zip(limits).filter_map(|(figure, limit)| {
            let values = self.pair_values(figure);
            let (three, worst) = extremes(figure.unit, &values)?;
            let [best, median, last] = three.map(|value| Cell::value(figure.unit, value));
            let limit = limit.map_or("".into(), |limit| Cell::value(figure.unit, limit));
            let measured = Cell::number(format!("{} of {}", values.len(), self.pairs.len()));
            Some(row![figure.name, measured, limit, best, median, last, self.pair_name(worst)])
        });
        let transports = grouped(self.pairs.iter().map(|pair| (&*pair.transport, ())));
        let transports: Vec<_> =
            transports.iter().map(|(name, _)| *name).filter(|name| !name.is_empty()).collect();
        let mut title = "Pairs".to_owned();
        if !transports.is_empty() {
            title += &format!(" over {}", transports.join(" and "));
        }
        if self.run.message_bytes > 0 {
            title += &format!(", with the bandwidth at {}", size(self.run.message_bytes));
        }
        Table::new(
            &title,
            &["", "measured", "limit", "best", "median", "worst", "worst pair"],
            rows,
        )
    }

    /// The single figures of one kind, each with its value.
    pub(crate) fn figures_by_name(&self) -> Vec<Vec<(&Figure, f64)>> {
        let figures = self.figures.iter();
        let keyed =
            figures.map(|it| ((&it.group, &it.name, it.bytes, it.quantity), (it, it.value)));
        grouped(keyed).into_iter().map(|(_, figures)| figures).collect()
    }

    pub(crate) fn figure_table(&self) -> Table {
        let rows = self.figures_by_name().into_iter().filter_map(|figures| {
            let unit = figures[0].0.quantity.into();
            let (three, worst) = extremes(unit, &figures)?;
            let [mut best, median, mut last] = three.map(|value| Cell::value(unit, value));
            if figures.len() == 1 {
                (best, last) = ("".into(), "".into());
            }
            let (bytes, on) = (Cell::number(size(worst.bytes)), self.hosts(&worst.nodes));
            Some(row![&worst.group, &worst.name, bytes, best, median, last, on])
        });
        let columns = ["group", "figure", "size", "best", "median", "worst", "worst on"];
        Table::new("Figures", &columns, rows)
    }

    /// The first and last point of each curve. The HTML page has all points.
    fn curve_table(&self) -> Table {
        let rows = self.curves.iter().filter_map(|curve| {
            let ends = [curve.points.first()?, curve.points.last()?].map(|point| {
                [Cell::number(size(point.bytes)), Cell::value(curve.quantity.into(), point.value)]
            });
            Some([row![&curve.name, self.hosts(&curve.nodes)], ends.concat()].concat())
        });
        Table::new("Curves", &["", "on", "from", "", "to", ""], rows).at_most(MAX_TERMINAL_ROWS)
    }

    pub(crate) fn distribution_table(&self) -> Table {
        let rows = self.distributions.iter().map(|it| {
            let times = [0.0, 50.0, 90.0, 99.0, 99.9, 100.0]
                .map(|percent| Cell::value(Unit::Time, it.percentile(percent)));
            let [bytes, samples] = [size(it.bytes), it.samples().to_string()].map(Cell::number);
            [row![&it.name, self.hosts(&it.nodes), bytes, samples], times.to_vec()].concat()
        });
        let columns = ["", "on", "size", "samples", "min", "median", "p90", "p99", "p99.9", "max"];
        Table::new("Latency distribution", &columns, rows).at_most(MAX_TERMINAL_ROWS)
    }

    /// The counters that changed, or could not be read again.
    pub(crate) fn counter_table(&self) -> Table {
        let rise = |it: &Counter| it.after.map(|after| i128::from(after) - i128::from(it.before));
        let mut moved: Vec<_> = self.counters.iter().filter(|it| rise(it) != Some(0)).collect();
        moved.sort_by_key(|counter| Reverse(rise(counter)));
        let unmoved = self.counters.len() - moved.len();
        if moved.is_empty() {
            let all = (unmoved > 0).then(|| row![format!("none of {unmoved} changed")]);
            return Table::list("Port counters", all);
        }
        let rows = moved.into_iter().map(|it| {
            let [before, after, rise] = [
                it.before.to_string(),
                it.after.map_or("not read".into(), |after| after.to_string()),
                rise(it).map(|rise| format!("{rise:+}")).unwrap_or_default(),
            ]
            .map(Cell::number);
            row![self.host(it.node), &it.port, &it.name, before, after, rise.toned(Tone::Warning)]
        });
        let title = format!("Port counters that changed ({unmoved} did not)");
        Table::new(&title, &["node", "port", "counter", "before", "after", "change"], rows)
    }

    pub(crate) fn run_table(&self) -> Table {
        let (run, limits) = (&self.run, &self.limits);
        let facts = [
            ("started", Some(date(run.started))),
            ("command", Some(run.command.join(" "))),
            ("Twill", Some(run.version.clone())),
            ("seed", Some(run.seed.to_string())),
            ("greatest latency", limits.max_latency_ns.map(|ns| Unit::Time.show(ns))),
            ("least bandwidth", limits.min_bytes_per_second.map(|rate| Unit::Bandwidth.show(rate))),
            ("baseline", limits.baseline.clone()),
        ];
        Table::list("Run", facts.into_iter().filter_map(|(name, value)| Some(row![name, value?])))
    }
}
