//! Every pair of nodes, in rounds.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use twill_hw_tests::{pattern::Pattern, speed::PING};
use twill_report::{Distribution, Figure, Outcome, Quantity};

use super::{
    Campaign,
    ledger::{Key, Ledger, Test},
};
use crate::validate::{
    job::{CUT_SHORT, Task},
    message::{Finding, Step},
    rounds::{self, Pair},
};

/// A node is left out once this many of its jobs in a row have broken down, since each may take
/// the whole timeout.
const STRIKES: u32 = 3;
/// The longest that a soak stays with one round, so that every pair has an early turn.
const LONGEST_TURN: Duration = Duration::from_secs(15);
/// With more nodes than this, the pairs that pass share one check.
const MOST_LISTED: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    First,
    /// It repeats all the traffic, or it would count fewer retransmissions.
    Retest,
    Soak {
        cycle: u64,
        turn: Duration,
    },
}

struct Tournament<'c> {
    campaign: &'c mut Campaign,
    ledger: Ledger,
    spreads: BTreeMap<Test, Distribution>,
    strikes: Vec<u32>,
    /// The nodes with which a job has run to its end.
    proven: BTreeSet<usize>,
}

impl Campaign {
    /// Leaves out the nodes that it blames, and gives a sound pair of middling bandwidth.
    pub(super) fn check_pairs(&mut self) -> Option<Pair> {
        let (rounds, strikes) =
            (rounds::all_pairs(self.nodes().len()), vec![0; self.nodes().len()]);
        let (ledger, spreads, proven) = Default::default();
        let mut tournament = Tournament { campaign: self, ledger, spreads, strikes, proven };
        tournament.play_all("pairs", &rounds, &[Visit::First]);
        tournament.retest();
        tournament.soak(&rounds);
        tournament.file_figures();
        tournament.file_checks(&rounds)
    }
}

impl Tournament<'_> {
    fn steps(&self, (a, b): Pair, visit: Visit) -> Vec<(Key, Step)> {
        let Campaign { plan, .. } = &*self.campaign;
        let (bytes, seeds) = (plan.bytes, Pattern(plan.seed).child(a as u64).child(b as u64));
        let integrity =
            |cycle, time| Step::Integrity { seed: seeds.child(cycle).0, largest: bytes, time };
        if let Visit::Soak { cycle, turn } = visit {
            return vec![((Test::Soak, a, b), integrity(cycle, turn))];
        }
        let mut steps = vec![
            ((Test::VerbsLatency, a, b), Step::VerbsLatency),
            ((Test::VerbsBandwidth, a, b), Step::VerbsBandwidth { sender: 0, bytes }),
            ((Test::VerbsBandwidth, b, a), Step::VerbsBandwidth { sender: 1, bytes }),
            ((Test::Latency, a, b), Step::Latency { bytes: PING }),
            ((Test::Bandwidth, a, b), Step::Bandwidth { sender: 0, bytes }),
            ((Test::Bandwidth, b, a), Step::Bandwidth { sender: 1, bytes }),
            ((Test::Integrity, a, b), integrity(0, Duration::ZERO)),
        ];
        // On one node there is no way back.
        steps.dedup_by_key(|(key, _)| *key);
        steps.retain(|((test, ..), _)| {
            plan.has(test.group()) && (self.campaign.is_verbs() || *test >= Test::Latency)
        });
        steps
    }

    /// Plays every round for each visit, as one phase.
    fn play_all(&mut self, phase: &str, rounds: &[Vec<Pair>], visits: &[Visit]) {
        let steps = |visit: &Visit| {
            rounds.iter().flatten().map(|&pair| self.steps(pair, *visit).len()).sum::<usize>()
        };
        let steps = visits.first().map_or(0, steps) * visits.len();
        if steps == 0 {
            return;
        }
        self.campaign.fleet.announce(phase.into(), steps);
        for (index, &visit) in visits.iter().enumerate() {
            let broken = self.ledger.broken();
            let is_open = |pair: &&Pair| !broken.contains(pair);
            let can_run = |&(a, b): &Pair| self.campaign.hindrance(&[a, b]).is_none();
            if index > 0 && !rounds.iter().flatten().filter(is_open).any(can_run) {
                break;
            }
            for round in rounds {
                self.play(&round.iter().filter(is_open).copied().collect::<Vec<_>>(), visit);
            }
        }
    }

    fn play(&mut self, round: &[Pair], visit: Visit) {
        let (keys, tasks): (Vec<Vec<_>>, Vec<_>) = (round.iter())
            .map(|&(a, b)| {
                let (keys, steps) = self.steps((a, b), visit).into_iter().unzip();
                (keys, Task { nodes: vec![a, b], steps })
            })
            .unzip();
        let before = self.campaign.retransmissions();
        let found = self.campaign.run(tasks);
        let after = self.campaign.retransmissions();
        for ((&(a, b), keys), findings) in round.iter().zip(keys).zip(found) {
            let has_stopped = |it: &&Finding| it.fatal || it.outcome == Outcome::Skipped;
            let stop = findings.iter().find(has_stopped).cloned();
            if self.campaign.counts() {
                let (key, nodes) =
                    ((Test::Retransmissions, a, b), &[a, b][..1 + usize::from(a != b)]);
                match (&stop, visit) {
                    // Killing a worker makes its peer repeat packets.
                    (Some(Finding { fatal: true, .. }), _) => {
                        self.ledger.enter(key, Finding::skipped(CUT_SHORT));
                    }
                    (Some(skip), _) => self.ledger.enter(key, Finding::skipped(&skip.detail)),
                    (None, Visit::Soak { .. }) => {
                        self.ledger.raise(key, self.campaign.retransmitted(nodes, &before, &after));
                    }
                    (None, _) => {
                        self.ledger.enter(key, self.campaign.retransmitted(nodes, &before, &after))
                    }
                }
            }
            match stop {
                None => self.succeed([a, b]),
                Some(stop) if stop.fatal => self.strike([a, b], &stop.culprits),
                Some(_) => {}
            }
            for (key, mut finding) in keys.into_iter().zip(findings) {
                let histogram = std::mem::take(&mut finding.histogram);
                if visit == Visit::First && !histogram.is_empty() {
                    self.spreads.entry(key.0).or_default().absorb(&histogram);
                }
                self.ledger.enter(key, finding);
            }
        }
    }

    fn succeed(&mut self, nodes: [usize; 2]) {
        self.proven.extend(nodes);
        nodes.into_iter().for_each(|node| self.strikes[node] = 0);
    }

    /// A breakdown with a peer that has never worked says nothing against a node.
    fn strike(&mut self, [a, b]: [usize; 2], culprits: &[usize]) {
        for (node, peer) in [(a, b), (b, a)] {
            let counts = match culprits {
                [] => self.proven.is_empty() || self.proven.contains(&peer),
                known => known.contains(&node),
            };
            self.strikes[node] += u32::from(counts);
            if self.strikes[node] >= STRIKES {
                self.campaign.unfit[node] =
                    Some(format!("{STRIKES} of its jobs in a row broke down"));
            }
        }
    }

    fn retest(&mut self) {
        for _ in 0..self.campaign.plan.retests {
            let doubtful =
                self.ledger.doubtful(&self.campaign.plan.standard, &self.campaign.fleet.hosts);
            self.play_all("retests", &rounds::pack(doubtful, self.strikes.len()), &[Visit::Retest]);
        }
    }

    fn soak(&mut self, rounds: &[Vec<Pair>]) {
        let Some(duration) = self.campaign.plan.soak else { return };
        let broken = self.ledger.broken();
        for &(a, b) in &broken {
            self.ledger.enter((Test::Soak, a, b), Finding::skipped("the pair has failed already"));
        }
        // Only rounds in which something runs take their share of the time.
        let can_run = |pair @ &(a, b): &Pair| {
            !broken.contains(pair) && self.campaign.hindrance(&[a, b]).is_none()
        };
        let busy = rounds.iter().filter(|round| round.iter().any(can_run)).count();
        let each = duration / busy.max(1) as u32;
        let cycles = each.div_duration_f64(LONGEST_TURN).ceil().max(1.0) as u32;
        let visit = |cycle: u32| Visit::Soak { cycle: cycle.into(), turn: each / cycles };
        self.play_all("soak", rounds, &(1..=cycles).map(visit).collect::<Vec<_>>());
    }

    fn file_figures(&mut self) {
        let Campaign { report, plan, method, .. } = &mut *self.campaign;
        let [latencies, bandwidths] = [Test::Latency, Test::Bandwidth].map(|test| {
            self.ledger
                .values(test)
                .map(|(a, b, value)| ((a, b), value))
                .collect::<BTreeMap<_, _>>()
        });
        let nodes = self.strikes.len();
        let ways = (0..nodes).flat_map(|from| (0..nodes).map(move |to| (from, to)));
        let is_measured = !(latencies.is_empty() && bandwidths.is_empty());
        for (from, to) in ways.filter(|(from, to)| is_measured && (from != to || nodes == 1)) {
            report.pairs.push(twill_report::Pair {
                from,
                to,
                transport: method.fabric.kind().name().into(),
                latency_ns: latencies.get(&(from.min(to), from.max(to))).copied(),
                bytes_per_second: bandwidths.get(&(from, to)).copied(),
            });
        }
        for (test, bytes, quantity) in [
            (Test::VerbsLatency, PING, Quantity::Latency),
            (Test::VerbsBandwidth, plan.bytes, Quantity::Bandwidth),
        ] {
            report.figures.extend(self.ledger.values(test).map(|(from, to, value)| Figure {
                group: test.group().name(),
                name: test.name().into(),
                nodes: vec![from, to],
                bytes: bytes as u64,
                quantity,
                value,
            }));
        }
        for (test, spread) in std::mem::take(&mut self.spreads) {
            report.distributions.push(Distribution {
                name: test.name().into(),
                bytes: PING as u64,
                ..spread
            });
        }
    }

    fn file_checks(self, rounds: &[Vec<Pair>]) -> Option<Pair> {
        let Self { campaign, ledger, .. } = self;
        let verdicts = ledger.conclude(&campaign.plan.standard, &campaign.fleet.hosts);
        let (mut failed, mut shared) = (BTreeSet::new(), BTreeMap::<_, Vec<Pair>>::new());
        for ((test, (a, b)), finding) in verdicts {
            if finding.outcome == Outcome::Fail {
                failed.insert((a, b));
                // A slow path is no reason to leave its ends out, but a broken one is.
                let is_decisive = finding.culprits.len() == 1 || finding.fatal;
                for &node in finding.culprits.iter().filter(|_| is_decisive && a != b) {
                    campaign.unfit[node].get_or_insert("it failed in pairs".into());
                }
            } else if campaign.nodes().len() > MOST_LISTED {
                let why = (finding.outcome == Outcome::Skipped).then_some(finding.detail);
                shared.entry((test, why)).or_default().push((a, b));
                continue;
            }
            campaign.record(
                &test.group().name(),
                test.name(),
                &[a, b][..1 + usize::from(a != b)],
                finding,
            );
        }
        for ((test, why), pairs) in shared {
            let nodes: BTreeSet<_> = pairs.iter().flat_map(|&(a, b)| [a, b]).collect();
            let count = format!("{} pairs", pairs.len());
            let finding = why.map_or(Finding::passed(&count), |why| {
                Finding::skipped(format!("{why} ({count})"))
            });
            campaign.record(&test.group().name(), test.name(), &Vec::from_iter(nodes), finding);
        }

        for test in Test::TIMINGS.into_iter().filter(|&test| ledger.values(test).next().is_some()) {
            if campaign.plan.standard.baseline_lacks(test.name()) {
                let (name, why) = (
                    format!("{} against the baseline", test.name()),
                    "the baseline has no such figure",
                );
                campaign.record(&test.group().name(), &name, &[], Finding::skipped(why));
            }
        }

        let rates: BTreeMap<_, _> =
            ledger.values(Test::Bandwidth).map(|(a, b, it)| ((a, b), it as u64)).collect();
        let mut sound = rounds.concat();
        sound.retain(|pair| {
            !failed.contains(pair) && campaign.hindrance(&[pair.0, pair.1]).is_none()
        });
        sound.sort_by_key(|pair| rates.get(pair));
        sound.get(sound.len() / 2).copied()
    }
}
