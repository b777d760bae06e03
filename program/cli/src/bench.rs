//! `twill bench`: starts ranks unless a launcher has, and shows what they measure.

use std::{env, ffi::OsString, io::Write, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Result, anyhow};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use twill::{Communicator, Multiple};
use twill_benches::{Benchmark, Busy, Plan, Progress, Sizes, table};
use twill_launcher::{Machine, OnBrokenPipe, remote::own_executable};
use twill_report::{Destinations, Format, Stored};

use crate::{report, run, units};

/// Marks the copies of this command that it starts itself.
const RANK_FLAG: &str = "as-rank";

#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: a first look at each kind, at 8, 4K and 1M]
    #[arg(value_name = "BENCHMARK", value_parser = benchmark_names())]
    benchmarks: Vec<Benchmark>,
    /// Sizes and doubling ranges, such as 0,100,1K-4M [default: 1-4M; for rates, 1-4K]
    #[arg(long, alias = "size", value_name = "LIST")]
    sizes: Option<Sizes>,
    /// About how long to measure each size, such as 20ms or 2s
    #[arg(long, default_value = "100ms", value_parser = units::span("1ms", "60min"))]
    time: Duration,
    /// The threads of a rank in thread_latency and thread_rate [default: its CPUs, from 2 to 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    threads: Option<u32>,
    /// Write a report as JSON to FILE, or to standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    json: Option<PathBuf>,
    /// Write one page with plots, which needs no network, to FILE
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write a row for each size as CSV to FILE, or to standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    csv: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Starting ranks, as in twill run")]
    launch: Launch,
    #[arg(long = RANK_FLAG, hide = true)]
    is_rank: bool,
}

#[derive(clap::Args)]
struct Launch {
    /// The number of ranks [default: one for each slot of the hosts, else 2; for multi_rate
    /// alone, one for each core]
    #[arg(short = 'n', long = "np", value_name = "N")]
    ranks: Option<OsString>,
    /// The hosts and their slots, such as a,b:4
    #[arg(long)]
    hosts: Option<OsString>,
    /// The same from a file
    #[arg(long, value_name = "FILE")]
    hostfile: Option<OsString>,
    /// N slots on every host
    #[arg(long, value_name = "N")]
    ppn: Option<OsString>,
    /// How to reach other hosts [default: ssh]
    #[arg(long, value_name = "COMMAND")]
    rsh: Option<OsString>,
    /// core, l3cache, numa, socket or none [default: core, if every rank gets one]
    #[arg(long, value_name = "WHAT")]
    bind_to: Option<OsString>,
}

impl Launch {
    /// The options that were given, for `twill run`.
    fn words(&self) -> Vec<OsString> {
        let options = [
            ("-n", &self.ranks),
            ("--hosts", &self.hosts),
            ("--hostfile", &self.hostfile),
            ("--ppn", &self.ppn),
            ("--rsh", &self.rsh),
            ("--bind-to", &self.bind_to),
        ];
        let given =
            options.into_iter().flat_map(|(flag, value)| Some([flag.into(), value.clone()?]));
        given.flatten().collect()
    }

    fn sets_count(&self) -> bool {
        [&self.ranks, &self.hosts, &self.hostfile, &self.ppn].iter().any(|it| it.is_some())
    }
}

fn benchmark_names() -> impl TypedValueParser<Value = Benchmark> {
    PossibleValuesParser::new(Benchmark::all().map(Benchmark::name)).try_map(|name| name.parse())
}

impl Options {
    fn has_threads(&self) -> bool {
        self.benchmarks.iter().any(|benchmark| benchmark.has_threads())
    }

    fn plan(&self) -> Plan {
        let (benchmarks, sizes) = (self.benchmarks.clone(), self.sizes.clone());
        if benchmarks.is_empty() {
            let first_look = Plan::first_look(self.time);
            return Plan { sizes: sizes.or(first_look.sizes), ..first_look };
        }
        Plan { benchmarks, sizes, time_per_size: self.time, threads: self.threads }
    }

    /// The ranks to start on this node, if no option says.
    fn usual_ranks(&self) -> usize {
        let cores = || Machine::here().cpus.iter().filter(|cpu| cpu.thread_index == 0).count();
        if self.benchmarks == [Benchmark::MultiRate] { (cores() / 2).max(1) * 2 } else { 2 }
    }
}

pub fn main(options: &Options) -> ExitCode {
    if options.threads.is_some() && !options.has_threads() {
        return report::could_not_run(anyhow!("--threads needs thread_latency or thread_rate"));
    }
    let launched =
        ["PMI_FD", "PMI_PORT", "PMIX_RANK"].iter().any(|name| env::var_os(name).is_some());
    let is_rank = options.is_rank || launched && options.launch.words().is_empty();
    let outcome = if is_rank { run_as_rank(options) } else { start_ranks(options) };
    outcome.unwrap_or_else(|error| {
        crate::print_error(&error);
        ExitCode::FAILURE
    })
}

fn start_ranks(options: &Options) -> Result<ExitCode> {
    let Options { launch, json, html, csv, .. } = options;
    let mut words = launch.words();
    if !launch.sets_count() {
        words.extend(["-n".into(), options.usual_ranks().to_string().into()]);
    }
    if launch.bind_to.is_none() && !options.has_threads() {
        // Shares of the node, which threads need, would put two ranks on different sockets.
        words.extend(["--map-by", "core"].map(OsString::from));
    }
    let program = own_executable()?;
    words.extend(["--".into(), program.into(), "bench".into(), format!("--{RANK_FLAG}").into()]);
    words.extend(env::args_os().skip(2));
    let writes_file = [json, html, csv].into_iter().flatten().any(|path| path.as_os_str() != "-");
    Ok(run::launch(&words, if writes_file { OnBrokenPipe::Continue } else { OnBrokenPipe::EndJob }))
}

fn run_as_rank(options: &Options) -> Result<ExitCode> {
    let measure_or_abort = |world: &Communicator, threaded: Option<&Communicator<Multiple>>| {
        if let Err(error) = measure(world, threaded, options) {
            world.abort(1, &format!("{error:#}"));
        }
    };
    if options.has_threads() {
        let universe = twill::init_multiple()?;
        measure_or_abort(&universe.world().funneled(), Some(&universe.world()));
        universe.finalize()?;
    } else {
        let universe = twill::init()?;
        measure_or_abort(&universe.world(), None);
        universe.finalize()?;
    }
    Ok(ExitCode::SUCCESS)
}

fn measure(
    world: &Communicator,
    threaded: Option<&Communicator<Multiple>>,
    options: &Options,
) -> Result<()> {
    let Options { json, html, csv, .. } = options;
    let named = [(Format::Json, json), (Format::Html, html), (Format::Csv, csv)];
    let hostfile = options.launch.hostfile.as_ref().map(PathBuf::from);
    let files =
        Destinations::new(if world.rank() == 0 { &named } else { &[] }, hostfile.as_slice())?;
    if cfg!(debug_assertions) && world.rank() == 0 {
        eprintln!("twill: this is a debug build, and many times slower than an optimized one");
    }
    // The table also shows progress, so it goes to standard error when a report takes standard
    // output.
    let mut stream = report::stream(&files);
    let mut gap = "";
    let show = |progress: Progress<'_>| {
        let text = match progress {
            Progress::Began(benchmark, series, environment) => {
                let gap = std::mem::replace(&mut gap, "\n");
                format!("{gap}{}\n", table::heading(benchmark, series, environment))
            }
            Progress::Measured(benchmark, series, row) => {
                table::line(benchmark, series, row) + "\n"
            }
        };
        // A closed pipe, as after `head`, must not prevent the report from being written.
        _ = stream.write_all(twill_diagnosis::visible_lines(&text).as_bytes());
    };

    let Some(report) = twill_benches::run(world, threaded, &options.plan(), show)? else {
        return Ok(());
    };
    if let Some(warning) = Busy::warning(&report.busy()) {
        eprintln!("twill: {}", twill_report::visible(&warning));
    }
    let report = Stored::Bench(report);
    Ok(files.write_with(|format| report.render(format))?)
}
