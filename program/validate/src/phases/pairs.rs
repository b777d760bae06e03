//! Every pair of nodes, in rounds.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use twill_hw_tests::{pattern::Pattern, speed::PING};
use twill_report::{Distribution, Outcome};

use super::{
    Validator,
    pair_results::{Key, PairResults, Test},
};
use crate::{
    job::{CUT_SHORT, Task},
    message::{Finding, Step},
    rounds::{self, Pair},
};

/// A node is excluded once this many of its jobs in a row have failed to finish, since each may
/// take the whole timeout.
const MAX_FATAL_IN_A_ROW: u32 = 3;
/// The longest that a soak stays with one round, so that every pair is tested early.
const MAX_SOAK_ROUND: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    First,
    /// It repeats all the traffic, or it would count fewer retransmissions.
    Retest,
    Soak {
        cycle: u64,
        time: Duration,
    },
}

struct PairRounds<'c> {
    validator: &'c mut Validator,
    results: PairResults,
    distributions: BTreeMap<Test, Distribution>,
    fatal_in_a_row: Vec<u32>,
    /// The nodes with which a job has run to its end.
    has_worked: BTreeSet<usize>,
}

impl Validator {
    /// Excludes the nodes that it blames, and returns the passing pair with the median bandwidth.
    pub(super) fn check_pairs(&mut self) -> Option<Pair> {
        let (rounds, fatal_in_a_row) =
            (rounds::all_pairs(self.nodes().len()), vec![0; self.nodes().len()]);
        let (results, distributions, has_worked) = Default::default();
        let mut pair_rounds =
            PairRounds { validator: self, results, distributions, fatal_in_a_row, has_worked };
        pair_rounds.run_phase("pairs", &rounds, &[Pass::First]);
        pair_rounds.retest();
        pair_rounds.soak(&rounds);
        let PairRounds { results, distributions, .. } = pair_rounds;
        self.report_figures(&results, distributions);
        let failed = self.report_checks(&results);
        self.typical_pair(&results, &rounds, &failed)
    }
}

impl PairRounds<'_> {
    fn steps(&self, (a, b): Pair, pass: Pass) -> Vec<(Key, Step)> {
        let Validator { plan, .. } = &*self.validator;
        let (bytes, seeds) = (plan.bytes, Pattern(plan.seed).child(a as u64).child(b as u64));
        let integrity =
            |cycle, time| Step::Integrity { seed: seeds.child(cycle).0, largest: bytes, time };
        if let Pass::Soak { cycle, time } = pass {
            return vec![((Test::Soak, a, b), integrity(cycle, time))];
        }
        let mut steps = vec![
            ((Test::Datagrams, a, b), Step::Datagrams),
            ((Test::VerbsLatency, a, b), Step::VerbsLatency),
            ((Test::VerbsBandwidth, a, b), Step::VerbsBandwidth { sender: 0, bytes }),
            ((Test::VerbsBandwidth, b, a), Step::VerbsBandwidth { sender: 1, bytes }),
            ((Test::Latency, a, b), Step::Latency { bytes: PING }),
            ((Test::Bandwidth, a, b), Step::Bandwidth { sender: 0, bytes }),
            ((Test::Bandwidth, b, a), Step::Bandwidth { sender: 1, bytes }),
            ((Test::Integrity, a, b), integrity(0, Duration::ZERO)),
        ];
        // On one node both directions are the same.
        steps.dedup_by_key(|(key, _)| *key);
        steps.retain(|((test, ..), _)| {
            plan.has(test.group()) && (self.validator.is_verbs() || *test >= Test::Latency)
        });
        steps
    }

    /// Runs every round for each pass, as one phase.
    fn run_phase(&mut self, phase: &str, rounds: &[Vec<Pair>], passes: &[Pass]) {
        let steps = |pass: &Pass| {
            rounds.iter().flatten().map(|&pair| self.steps(pair, *pass).len()).sum::<usize>()
        };
        let steps = passes.first().map_or(0, steps) * passes.len();
        if steps == 0 {
            return;
        }
        self.validator.runner.begin_phase(phase.into(), steps);
        for (index, &pass) in passes.iter().enumerate() {
            let broken = self.results.broken();
            let is_open = |pair: &&Pair| !broken.contains(pair);
            let can_run = |&(a, b): &Pair| self.validator.skip_reason(&[a, b]).is_none();
            if index > 0 && !rounds.iter().flatten().filter(is_open).any(can_run) {
                break;
            }
            for round in rounds {
                self.run_round(&round.iter().filter(is_open).copied().collect::<Vec<_>>(), pass);
            }
        }
    }

    fn run_round(&mut self, round: &[Pair], pass: Pass) {
        let (keys, tasks): (Vec<Vec<_>>, Vec<_>) = (round.iter())
            .map(|&(a, b)| {
                let (keys, steps) = self.steps((a, b), pass).into_iter().unzip();
                (keys, Task { nodes: vec![a, b], steps })
            })
            .unzip();
        let before = self.validator.retransmissions();
        let found = self.validator.run(tasks);
        if !round.is_empty() {
            self.validator.read_counters();
        }
        let after = self.validator.retransmissions();
        for ((&(a, b), keys), findings) in round.iter().zip(keys).zip(found) {
            // An earlier step alone is skipped for what an adapter lacks.
            let skip = findings.last().filter(|it| it.outcome == Outcome::Skipped);
            let stop = findings.iter().find(|it| it.fatal).or(skip).cloned();
            if self.validator.checks_counters() {
                let (key, nodes) =
                    ((Test::Retransmissions, a, b), &[a, b][..1 + usize::from(a != b)]);
                match (&stop, pass) {
                    // Killing a worker makes its peer retransmit.
                    (Some(Finding { fatal: true, .. }), _) => {
                        self.results.record(key, Finding::skipped(CUT_SHORT));
                    }
                    (Some(skip), _) => self.results.record(key, Finding::skipped(&skip.detail)),
                    (None, Pass::Soak { .. }) => {
                        self.results
                            .record_max(key, self.validator.retransmitted(nodes, &before, &after));
                    }
                    (None, _) => self
                        .results
                        .record(key, self.validator.retransmitted(nodes, &before, &after)),
                }
            }
            match stop {
                None => self.count_success([a, b]),
                Some(stop) if stop.fatal => self.count_fatal([a, b], &stop.blamed),
                Some(_) => {}
            }
            for (key, mut finding) in keys.into_iter().zip(findings) {
                let histogram = std::mem::take(&mut finding.histogram);
                if pass == Pass::First && !histogram.is_empty() {
                    self.distributions.entry(key.0).or_default().merge(&histogram);
                }
                self.results.record(key, finding);
            }
        }
    }

    fn count_success(&mut self, nodes: [usize; 2]) {
        self.has_worked.extend(nodes);
        nodes.into_iter().for_each(|node| self.fatal_in_a_row[node] = 0);
    }

    /// A fatal failure with a peer that has never worked does not count against a node.
    fn count_fatal(&mut self, [a, b]: [usize; 2], blamed: &[usize]) {
        for (node, peer) in [(a, b), (b, a)] {
            let counts = match blamed {
                [] => self.has_worked.is_empty() || self.has_worked.contains(&peer),
                known => known.contains(&node),
            };
            self.fatal_in_a_row[node] += u32::from(counts);
            if self.fatal_in_a_row[node] >= MAX_FATAL_IN_A_ROW {
                self.validator.excluded[node] =
                    Some(format!("{MAX_FATAL_IN_A_ROW} of its jobs in a row failed to finish"));
            }
        }
    }

    fn retest(&mut self) {
        for _ in 0..self.validator.plan.retests {
            let to_retest =
                self.results.to_retest(&self.validator.plan.criteria, &self.validator.runner.hosts);
            self.run_phase(
                "retests",
                &rounds::pack(to_retest, self.fatal_in_a_row.len()),
                &[Pass::Retest],
            );
        }
    }

    fn soak(&mut self, rounds: &[Vec<Pair>]) {
        let Some(duration) = self.validator.plan.soak else { return };
        let broken = self.results.broken();
        for &(a, b) in &broken {
            self.results
                .record((Test::Soak, a, b), Finding::skipped("the pair has failed already"));
        }
        // Only rounds in which something runs take their share of the time.
        let can_run = |pair @ &(a, b): &Pair| {
            !broken.contains(pair) && self.validator.skip_reason(&[a, b]).is_none()
        };
        let busy = rounds.iter().filter(|round| round.iter().any(can_run)).count();
        let each = duration / busy.max(1) as u32;
        let cycles = each.div_duration_f64(MAX_SOAK_ROUND).ceil().max(1.0) as u32;
        let pass = |cycle: u32| Pass::Soak { cycle: cycle.into(), time: each / cycles };
        self.run_phase("soak", rounds, &(1..=cycles).map(pass).collect::<Vec<_>>());
    }
}
