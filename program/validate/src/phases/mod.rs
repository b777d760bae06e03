//! The phases of a run, in order, and the report that they fill.

mod collectives;
mod counters;
mod nodes;
mod pair_report;
mod pair_results;
mod pairs;

use std::{
    env,
    process::Command,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use twill_report::{Check, Outcome, Run, Validation};

use crate::{
    Group, Plan, Progress,
    job::{INTERRUPTED, Task},
    message::{Counters, Fabric, Finding, Inventory, JobSettings},
    runner::Runner,
};

/// The group of the checks that are always made.
const NODES: &str = "nodes";

struct Validator {
    runner: Runner,
    plan: Plan,
    method: JobSettings,
    report: Validation,
    /// Of the nodes that reported one.
    inventories: Vec<Option<Inventory>>,
    /// Why each node is left out of further jobs, if it is.
    excluded: Vec<Option<String>>,
    /// As last read, of the nodes that answered.
    counters: Vec<Option<Counters>>,
}

/// Validates `hosts`, each of which comes with the command that starts the launcher's agent there.
/// It takes over the process's signals, and calls `show` whenever it waits.
pub fn run(
    hosts: Vec<(String, Command)>,
    plan: Plan,
    show: impl Fn(&Progress) + 'static,
) -> Result<Validation> {
    let runner = Runner::start(hosts, plan.timeout, Box::new(show))?;
    let (start, nodes) = (Instant::now(), runner.hosts.len());
    let run = Run {
        version: env!("CARGO_PKG_VERSION").into(),
        optimized: !cfg!(debug_assertions),
        started: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        seconds: 0.0,
        command: env::args_os().map(|word| word.to_string_lossy().into()).collect(),
        seed: plan.seed,
        message_bytes: plan.bytes as u64,
    };
    let mut validator = Validator {
        method: JobSettings { fabric: Fabric::Verbs, time: plan.time, timeout: plan.timeout },
        report: Validation { run, limits: plan.criteria.limits.clone(), ..Validation::default() },
        inventories: vec![None; nodes],
        excluded: vec![None; nodes],
        counters: vec![None; nodes],
        runner,
        plan,
    };
    validator.inspect_nodes();
    validator.check_conformance();
    // Not before, since conformance provokes errors on purpose.
    validator.record_initial_counters();
    let typical = validator.check_pairs();
    validator.measure_curves(typical);
    validator.check_collectives();
    validator.check_counters();
    validator.report_lost_nodes();

    let mut report = validator.report;
    report.run.seconds = start.elapsed().as_secs_f64();
    report.busy = validator.runner.busy_nodes();
    report.interrupted = validator.runner.is_interrupted();
    if !report.checks.iter().any(|it| it.group != NODES && it.outcome != Outcome::Skipped) {
        report.obstacle.get_or_insert("no check of the fabric could be made".into());
    }
    report.conclude();
    Ok(report)
}

impl Validator {
    fn nodes(&self) -> std::ops::Range<usize> {
        0..self.runner.hosts.len()
    }

    fn host(&self, node: usize) -> &str {
        &self.runner.hosts[node]
    }

    fn is_verbs(&self) -> bool {
        self.method.fabric == Fabric::Verbs
    }

    /// Why no job can run on these nodes, if none can.
    fn skip_reason(&self, nodes: &[usize]) -> Option<String> {
        let own = nodes.iter().find_map(|&node| {
            let lost = self.runner.loss(node).map(|_| "it does not answer");
            Some(format!(
                "{} is left out: {}",
                self.host(node),
                lost.or(self.excluded[node].as_deref())?
            ))
        });
        own.or(self.runner.is_interrupted().then(|| INTERRUPTED.into()))
    }

    /// Runs the tasks that can be run, at the same time. The steps of the others are skipped.
    fn run(&mut self, tasks: Vec<Task>) -> Vec<Vec<Finding>> {
        let skip = |task: &Task| {
            self.skip_reason(&task.nodes).map(|why| vec![Finding::skipped(why); task.steps.len()])
        };
        let skipped: Vec<_> = tasks.iter().map(skip).collect();
        self.runner.skip_steps(skipped.iter().flatten().map(Vec::len).sum());
        let able = tasks.into_iter().zip(&skipped).filter(|(_, skipped)| skipped.is_none());
        let mut found =
            self.runner.run(able.map(|(task, _)| task).collect(), self.method).into_iter();
        skipped.into_iter().filter_map(|skipped| skipped.or_else(|| found.next())).collect()
    }

    /// Runs one task as a phase of its own.
    fn run_alone(&mut self, group: Group, task: Task) -> Vec<Finding> {
        self.runner.begin_phase(group.name(), task.steps.len());
        self.run(vec![task]).concat()
    }

    /// Records a check. If one that ran on one node fails, that node is blamed.
    fn record(&mut self, group: &str, name: &str, nodes: &[usize], finding: Finding) {
        let Finding { outcome, detail, mut blamed, seconds, .. } = finding;
        if outcome == Outcome::Fail && nodes.len() == 1 {
            blamed = nodes.into();
        }
        blamed.dedup();
        let (group, name, nodes) = (group.into(), name.into(), nodes.into());
        self.report.checks.push(Check { group, name, nodes, outcome, detail, blamed, seconds });
    }
}
