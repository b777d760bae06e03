//! Renders any report in any format.

use twill_benches::{Busy, Report};
use twill_profile::Profile;

use crate::{
    Diagnosis, Format, Pair, ReadError, Validation, bench, describe, doctor, page, profile,
    show::table, spreadsheet, stored, validation, visible,
};

/// What a command wrote with `--json` or `--profile`.
#[derive(Clone, Debug, PartialEq)]
pub enum Stored {
    /// From `twill bench`.
    Bench(Report),
    /// From `twill validate`.
    Validation(Box<Validation>),
    /// From `twill doctor`.
    Diagnosis(Diagnosis),
    /// From a profiled job.
    Profile(Box<Profile>),
}

impl Stored {
    /// Reads a file of any kind, from this or any earlier release.
    pub fn from_json(text: &str) -> Result<Self, ReadError> {
        use twill_benches::ReadError as Bench;
        match &*stored::format(text)? {
            validation::FORMAT => Ok(Self::Validation(Validation::from_json(text)?.into())),
            doctor::FORMAT => Diagnosis::from_json(text).map(Self::Diagnosis),
            twill_profile::FORMAT => Ok(Self::Profile(profile::from_json(text)?.into())),
            _ => Report::from_json(text).map(Self::Bench).map_err(|error| match error {
                Bench::Damaged(cause) => ReadError::Damaged(cause),
                Bench::OtherFormat(found) => ReadError::OtherFormat { found, wanted: "Twill" },
                Bench::TooNew(schema) => ReadError::TooNew(schema),
            }),
        }
    }

    /// The command that wrote it.
    pub fn command(&self) -> &'static str {
        match self {
            Self::Bench(_) => "twill bench",
            Self::Validation(_) => "twill validate",
            Self::Diagnosis(_) => "twill doctor",
            Self::Profile(_) => "twill run --profile",
        }
    }

    /// As text for a terminal.
    pub fn to_table(&self) -> String {
        match self {
            Self::Bench(report) => {
                let all = report.benchmarks.iter().map(|it| bench::table(&bench::title(it), it));
                let warning = Busy::warning(&report.busy()).map(|it| visible(&it) + "\n");
                table::text([bench::run_table(report)].into_iter().chain(all))
                    + &warning.unwrap_or_default()
            }
            Self::Validation(run) => run.to_table(),
            Self::Diagnosis(diagnosis) => diagnosis.to_table(),
            Self::Profile(it) => profile::to_text(it),
        }
    }

    /// Renders it in `format`.
    ///
    /// # Panics
    /// For JUnit, unless it is a validation: the others have no checks.
    pub fn render(&self, format: Format) -> String {
        match (self, format) {
            (Self::Validation(run), _) => run.render(format),
            (Self::Bench(report), Format::Json) => report.to_json(),
            (Self::Bench(report), Format::Html) => page::bench(report),
            (Self::Bench(report), Format::Csv) => bench::to_csv(report),
            (Self::Diagnosis(diagnosis), Format::Json) => diagnosis.to_json(),
            (Self::Diagnosis(diagnosis), Format::Html) => diagnosis.to_html(),
            (Self::Diagnosis(diagnosis), Format::Csv) => diagnosis.to_csv(),
            (Self::Profile(it), Format::Json) => it.to_json(),
            (Self::Profile(it), Format::Html) => page::profile(it),
            (Self::Profile(it), Format::Csv) => profile::to_csv(it),
            (_, Format::Junit) => panic!("{} has no checks", self.command()),
        }
    }
}

impl Validation {
    /// Renders it in `format`.
    pub fn render(&self, format: Format) -> String {
        match format {
            Format::Json => self.to_json(),
            Format::Junit => self.to_junit(),
            Format::Html => self.to_html(),
            Format::Csv => self.to_csv(),
        }
    }

    fn to_csv(&self) -> String {
        let row = |pair: &Pair| {
            let names =
                [self.host(pair.from), self.host(pair.to), &pair.transport].map(spreadsheet::text);
            names
                .into_iter()
                .chain([pair.latency_ns, pair.bytes_per_second].map(spreadsheet::number))
                .collect()
        };
        let columns = ["from", "to", "transport", "latency_ns", "bytes_per_second"];
        spreadsheet::write(&columns, self.pairs.iter().map(row))
    }
}

impl Diagnosis {
    fn to_csv(&self) -> String {
        let rows = self.nodes.iter().flat_map(|node| {
            let facts = node.unreachable.clone().map(|why| vec![("no answer".into(), why)]);
            let measured = describe::tuning_facts(std::slice::from_ref(node));
            let measured = measured.into_iter().map(|(name, value)| (name.into(), value));
            let facts = facts.unwrap_or_else(|| node.facts()).into_iter().chain(measured);
            facts.map(|(name, value)| [&*node.host, &name, &value].map(spreadsheet::text).into())
        });
        spreadsheet::write(&["host", "fact", "value"], rows)
    }
}
