//! `twill report`: shows a stored report, or several side by side.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use twill_profile::store;
use twill_report::{CompareError, Comparison, Destinations, Format, Stored, visible};

/// A validation of 1,024 nodes takes about a quarter of this.
const MAX_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Options {
    /// A profile, or what twill bench, validate or doctor wrote with --json. Later files are compared with the first
    #[arg(required = true, value_name = "REPORT")]
    reports: Vec<PathBuf>,
    /// Write one page with plots, which needs no network, to FILE
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the figures as CSV to FILE (- is standard output)
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Write the checks of one validation as JUnit XML to FILE
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

pub fn main(options: &Options) -> ExitCode {
    show(options).map_or_else(could_not_run, |()| ExitCode::SUCCESS)
}

/// Prints why a command could not run, and returns the status for that.
pub fn could_not_run(error: anyhow::Error) -> ExitCode {
    eprintln!("twill: {}", visible(&format!("{error:#}")));
    ExitCode::from(2)
}

/// The stream for a table: standard output, unless a report goes there.
pub fn stream(files: &Destinations) -> Box<dyn Write> {
    if files.uses_stdout() { Box::new(io::stderr()) } else { Box::new(io::stdout()) }
}

pub fn print(table: &str, files: &Destinations) -> Result<()> {
    let table = twill_diagnosis::visible_lines(table);
    crate::print(stream(files), table.as_bytes()).context("cannot print the table")
}

fn show(Options { reports, html, csv, junit }: &Options) -> Result<()> {
    ensure!(reports.len() <= Comparison::MOST, CompareError::Count(reports.len()));
    let named = [(Format::Html, html), (Format::Csv, csv), (Format::Junit, junit)];
    let files = Destinations::new(&named, reports)?;
    let runs = reports.iter().map(|path| {
        let name = path.display().to_string();
        read(path).with_context(|| name.clone()).map(|run| (name, run))
    });
    let runs = runs.collect::<Result<Vec<_>>>()?;
    let has_checks = matches!(runs[..], [(_, Stored::Validation(_))]);
    ensure!(junit.is_none() || has_checks, "--junit takes one report, from twill validate");
    if let [(_, only)] = &runs[..] {
        files.write_with(|format| only.render(format))?;
        return print(&only.to_table(), &files);
    }
    let all = Comparison::new(runs)?;
    files.write_with(|format| if format == Format::Csv { all.to_csv() } else { all.to_html() })?;
    print(&all.to_table(), &files)
}

pub fn read(path: &Path) -> Result<Stored> {
    // Under another launcher, nobody has merged what an interrupted job left.
    if let Some((profile, written)) = store::finish_parts(path) {
        written.unwrap_or_else(|error| crate::print_error(&error.into()));
        return Ok(Stored::from_json(&profile.to_json())?);
    }
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    let is_short = file.metadata()?.len() <= MAX_BYTES
        && file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 <= MAX_BYTES;
    ensure!(is_short, "a report has at most 1 GiB");
    Ok(Stored::from_json(&encoding_rs::UTF_8.decode(&bytes).0)?)
}
