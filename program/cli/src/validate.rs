//! `twill validate`: its options, its progress bar and its reports.

use std::{
    env,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use twill_launcher::remote::{AGENT_FLAG, SlurmJob, is_secondary_task};
use twill_report::{Destinations, Format, Limits, Stored, Validation, Verdict};
use twill_transport::{
    WorldName, host_name,
    settings::{self, Settings},
};
use twill_validate::{Criteria, Fabric, Group, MAX_NODES, Plan, Progress};

use crate::{hosts::Hosts, report, units};

/// The status for a check that failed, and for a run that showed nothing, as for bad usage.
const FAILED: u8 = 1;
const COULD_NOT_RUN: u8 = 2;

const DEFAULT_SIZE: usize = 1 << 20;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 passed, 1 a check failed, 2 could not run.")]
pub struct Options {
    /// Run only these groups of checks
    #[arg(long, value_name = "GROUPS", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = one_of(&Group::ALL, Group::name))]
    only: Vec<Group>,
    /// Go on checking integrity for this long, such as 10min or 8h
    #[arg(long, value_name = "TIME", value_parser = units::span("1s", "30d"))]
    duration: Option<Duration>,
    /// What to validate between nodes [default: verbs]
    #[arg(long, ignore_case = true, value_parser = one_of(&Fabric::ALL, |it| it.kind().name().into()))]
    transport: Option<Fabric>,
    /// The message size for bandwidth, and the largest for integrity [default: 1M]
    #[arg(long, value_name = "BYTES", value_parser = size)]
    size: Option<usize>,
    /// About how long to take each measurement
    #[arg(long, default_value = "100ms", value_parser = units::span("1ms", "10min"))]
    time: Duration,
    /// Fail a check, or a node, that reports no progress for this long
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = units::span("1s", "1h"))]
    timeout: Duration,
    /// The seed of the data patterns [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten, next_help_heading = "Nodes (by default, Slurm's allocation or this one)")]
    hosts: Hosts,
    #[command(flatten, next_help_heading = "Limits")]
    limit_options: LimitOptions,
    #[command(flatten, next_help_heading = "Reports")]
    outputs: Outputs,
}

#[derive(clap::Args)]
struct LimitOptions {
    /// The least bandwidth of every pair, such as 11000MB/s; other units, as in 90Gb/s, are converted
    #[arg(long, value_name = "RATE", value_parser = units::bandwidth)]
    min_bandwidth: Option<f64>,
    /// The greatest latency of every pair, such as 2us
    #[arg(long, value_name = "TIME", value_parser = units::latency)]
    max_latency: Option<f64>,
    /// The JSON report of an earlier run to compare the figures with
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// How much worse than in the baseline a figure may be
    #[arg(long, value_name = "PERCENT", default_value = "20%", requires = "baseline", value_parser = units::share)]
    tolerance: f64,
    /// How many times less bandwidth than the best pairs one may have; for latency, twice that
    #[arg(long, value_name = "FACTOR", default_value = "1.5", value_parser = units::factor)]
    max_spread: f64,
    /// The most retransmissions that a pair's ports may count in one round [default: 1 in 10,000
    /// packets sent, and at least 10]
    #[arg(long, value_name = "N")]
    max_retransmissions: Option<u64>,
    /// How often a pair that misses a limit is measured again
    #[arg(long, value_name = "N", default_value = "2", value_parser = clap::value_parser!(u8).range(..=10))]
    retests: u8,
}

#[derive(clap::Args)]
struct Outputs {
    /// Write all results and the environment as JSON to FILE, or to standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    json: Option<PathBuf>,
    /// Write the checks as JUnit XML to FILE
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write one page with plots, which needs no network, to FILE
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn main(options: &Options) -> ExitCode {
    // Under `srun -N 8 twill validate`, task 0 does everything.
    if is_secondary_task() {
        ExitCode::SUCCESS
    } else {
        validate(options).unwrap_or_else(report::could_not_run)
    }
}

fn validate(options: &Options) -> Result<ExitCode> {
    let allocation = SlurmJob::current().filter(|_| options.hosts.rsh.is_none());
    let is_rank = ["PMI_RANK", "PMIX_RANK"].iter().any(|name| env::var_os(name).is_some());
    ensure!(
        !is_rank || allocation.is_some(),
        "twill validate starts its own processes; run it without mpiexec, and give it --hosts"
    );
    let allocated = allocation.as_ref().map(SlurmJob::hosts).transpose()?;
    let hosts = match options.hosts.names()? {
        named if named.is_empty() => allocated.clone().unwrap_or_else(|| vec![host_name()]),
        named => named,
    };
    ensure!(
        hosts.len() <= MAX_NODES,
        "{} hosts are named; validate at most {MAX_NODES} at once",
        hosts.len()
    );
    let plan = options.plan(hosts.len())?;
    let (files, shell) = (options.destinations()?, options.hosts.shell()?);
    let with_agent = |host: String| {
        let command = match allocation.as_ref().zip(allocated.as_ref()) {
            Some((slurm, nodes)) if nodes.contains(&host) => slurm.command(&host, &[AGENT_FLAG]),
            _ => shell.command(&host, &[AGENT_FLAG]),
        };
        Ok((host, command?))
    };
    let hosts = hosts.into_iter().map(with_agent).collect::<Result<_>>()?;
    let run = twill_validate::run(hosts, plan, progress_bar())?;

    let written = files.write_with(|format| run.render(format)).map_err(anyhow::Error::from);
    let delivered =
        report::print(&run.to_table(), &files).and(written).map_err(report::could_not_run);
    Ok(match (run.verdict, delivered) {
        (Verdict::Fail, _) => FAILED.into(),
        (_, Err(status)) => status,
        (Verdict::Pass, _) => ExitCode::SUCCESS,
        (Verdict::CouldNotRun, _) => COULD_NOT_RUN.into(),
    })
}

/// Draws a bar, which is cleared when the closure is dropped.
fn progress_bar() -> impl Fn(&Progress) {
    let style = ProgressStyle::with_template("{msg:14} [{wide_bar}] {pos}/{len} {elapsed}");
    let style = style.expect("the template is valid").progress_chars("=> ");
    let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
    move |Progress { phase, done, total }| {
        bar.update(|state| {
            state.set_pos(*done as u64);
            state.set_len(*total as u64);
        });
        bar.set_message(phase.clone());
    }
}

/// Accepts the `name` of any of `values`.
fn one_of<T: Copy + Send + Sync + 'static>(
    values: &'static [T],
    name: fn(T) -> String,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(values.iter().map(|&value| name(value))).map(move |text| {
        let named = values.iter().find(|&&value| name(value).eq_ignore_ascii_case(&text));
        *named.expect("clap has checked the name")
    })
}

fn size(text: &str) -> Result<usize, String> {
    settings::size(text.trim(), 1 << 10, 256 << 20).map(|bytes| bytes as usize)
}

impl Options {
    fn plan(&self, nodes: usize) -> Result<Plan> {
        let LimitOptions { min_bandwidth, max_latency, tolerance, max_spread, .. } =
            self.limit_options;
        let path = self.limit_options.baseline.as_ref();
        let baseline = path.map(|path| read(path).with_context(|| format!("--baseline {path:?}")));
        let baseline = baseline.transpose()?;
        let earlier = baseline.as_ref().map(|run| run.run.message_bytes.to_string());
        let earlier = earlier.and_then(|bytes| size(&bytes).ok());
        let bytes = self.size.or(earlier).unwrap_or(DEFAULT_SIZE);
        if let Some(earlier) = earlier {
            ensure!(earlier == bytes, "the baseline was taken with --size {earlier}, not {bytes}");
        }
        let limits = Limits {
            min_bytes_per_second: min_bandwidth,
            max_latency_ns: max_latency,
            baseline: path.map(|path| path.display().to_string()),
        };
        let max_retransmissions = self.limit_options.max_retransmissions;
        let random = || WorldName::random().map(WorldName::bits).context("cannot draw a seed");
        let plan = Plan {
            groups: self.only.clone(),
            fabric: self.fabric(nodes)?,
            bytes,
            time: self.time,
            timeout: self.timeout,
            soak: self.duration,
            seed: self.seed.map_or_else(random, Ok)?,
            retests: self.limit_options.retests,
            criteria: Criteria::new(limits, baseline, tolerance, max_spread, max_retransmissions),
        };
        for (given, option, group) in [
            (min_bandwidth.is_some(), "--min-bandwidth", Group::Bandwidth),
            (max_latency.is_some(), "--max-latency", Group::Latency),
            (self.duration.is_some(), "--duration", Group::Integrity),
        ] {
            ensure!(!given || plan.has(group), "{option} needs {} in --only", group.name());
        }
        let measures = [Group::Latency, Group::Bandwidth].into_iter().any(|it| plan.has(it));
        ensure!(path.is_none() || measures, "--baseline needs latency or bandwidth in --only");
        Ok(plan)
    }

    /// Makes sure that every report can be written. Only the JSON may replace the baseline, which
    /// then serves the next run.
    fn destinations(&self) -> Result<Destinations> {
        let Outputs { json, junit, html } = &self.outputs;
        let named = [(Format::Json, json), (Format::Junit, junit), (Format::Html, html)];
        Destinations::new(&named[1..], self.limit_options.baseline.as_slice())?;
        Ok(Destinations::new(&named, self.hosts.hostfile.as_slice())?)
    }

    fn fabric(&self, nodes: usize) -> Result<Option<Fabric>> {
        let allowed = Settings::from_env()?.get(&settings::TRANSPORTS);
        let reaches = |fabric| fabric != Fabric::Shm || nodes == 1;
        let fabric = match (self.transport, allowed) {
            (None, Some(allowed)) if !allowed.contains(&Fabric::Verbs.kind()) => {
                let is_allowed = |it: &Fabric| allowed.contains(&it.kind()) && reaches(*it);
                [Fabric::Shm, Fabric::Tcp].into_iter().find(is_allowed).or(Some(Fabric::Shm))
            }
            (chosen, _) => chosen,
        };
        ensure!(fabric.is_none_or(reaches), "shm does not join {nodes} nodes; use verbs or tcp");
        Ok(fabric)
    }
}

fn read(path: &Path) -> Result<Validation> {
    let Stored::Validation(run) = report::read(path)? else {
        bail!("it is not a report from twill validate --json");
    };
    ensure!(!run.pairs.is_empty(), "that run measured no pair; choose one that did");
    Ok(*run)
}
