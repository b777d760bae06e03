//! The results of each pair, and the checks that follow from them.

use std::collections::{BTreeMap, BTreeSet};

use twill_report::{Outcome, Unit};

use crate::{
    blame::{self, Cause},
    criteria::{self, Criteria, Reading},
    message::Finding,
    plan::Group,
    rounds::Pair,
};

/// What is done to each pair, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Test {
    Datagrams,
    VerbsLatency,
    VerbsBandwidth,
    Latency,
    Bandwidth,
    Integrity,
    Retransmissions,
    Soak,
}

impl Test {
    pub const TIMINGS: [Self; 4] =
        [Self::VerbsLatency, Self::VerbsBandwidth, Self::Latency, Self::Bandwidth];

    pub fn group(self) -> Group {
        match self {
            Self::Datagrams => Group::Verbs,
            Self::VerbsLatency | Self::Latency => Group::Latency,
            Self::VerbsBandwidth | Self::Bandwidth => Group::Bandwidth,
            Self::Integrity | Self::Soak => Group::Integrity,
            Self::Retransmissions => Group::Counters,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Datagrams => "datagrams between nodes",
            Self::VerbsLatency => "verbs send",
            Self::VerbsBandwidth => "verbs RDMA write",
            Self::Latency => criteria::LATENCY,
            Self::Bandwidth => criteria::BANDWIDTH,
            Self::Integrity => "every protocol and size",
            Self::Retransmissions => "retransmissions",
            Self::Soak => "soak",
        }
    }

    /// That of its figure, if it is a timing.
    pub fn unit(self) -> Option<Unit> {
        match self.group() {
            Group::Latency => Some(Unit::Time),
            Group::Bandwidth => Some(Unit::Bandwidth),
            _ => None,
        }
    }
}

/// A test, and its sender and receiver. Only for a bandwidth may the higher node come first.
pub type Key = (Test, usize, usize);

fn pair_of((_, from, to): Key) -> Pair {
    (from.min(to), from.max(to))
}

#[derive(Default)]
pub struct PairResults(BTreeMap<Key, Finding>);

impl PairResults {
    /// Records a finding. Of a figure that is measured again the better is kept, and a soak adds
    /// up.
    pub fn record(&mut self, key: Key, new: Finding) {
        let Some(old) = self.0.get_mut(&key) else { return drop(self.0.insert(key, new)) };
        let seconds = old.seconds + new.seconds;
        let is_better = match key.0.unit() {
            Some(Unit::Bandwidth) => new.value > old.value,
            _ => new.value < old.value,
        };
        match (old.outcome, new.outcome) {
            (Outcome::Fail, _) | (_, Outcome::Skipped) => {}
            (Outcome::Pass, Outcome::Pass) if key.0 == Test::Soak => old.merge(new),
            (Outcome::Pass, Outcome::Pass) if !is_better => {}
            _ => *old = new,
        }
        old.seconds = seconds;
    }

    /// Records the retransmissions beyond those allowed, keeping the higher.
    pub fn record_max(&mut self, key: Key, new: Finding) {
        if self.0.get(&key).is_none_or(|old| new.value > old.value) {
            self.0.insert(key, new);
        }
    }

    pub fn values(&self, test: Test) -> impl Iterator<Item = (usize, usize, f64)> {
        let all = self.0.range((test, 0, 0)..=(test, usize::MAX, 0));
        let passed = all.filter(|(_, finding)| finding.outcome == Outcome::Pass);
        passed.filter_map(|(&(_, from, to), finding)| Some((from, to, finding.value?)))
    }

    /// The pairs in which something went wrong, whatever their figures.
    pub fn broken(&self) -> BTreeSet<Pair> {
        let failed = self.0.iter().filter(|(_, finding)| finding.outcome == Outcome::Fail);
        failed.map(|(key, _)| pair_of(*key)).collect()
    }

    /// What is wrong with each figure that misses the criteria.
    fn violations(&self, criteria: &Criteria, hosts: &[String]) -> BTreeMap<Key, String> {
        let mut violations = BTreeMap::new();
        for test in Test::TIMINGS {
            let unit = test.unit().expect("these are timings");
            let best = criteria::best_quartile(unit, self.values(test).map(|it| it.2));
            for (from, to, value) in self.values(test) {
                let hosts = &[&hosts[from][..], &hosts[to]];
                let text =
                    criteria.violation(&Reading { name: test.name(), unit, hosts, value }, best);
                let direction =
                    if unit == Unit::Time { String::new() } else { format!("from {}, ", hosts[0]) };
                violations.extend(text.map(|text| ((test, from, to), direction + &text)));
            }
        }
        for (from, to, _) in self.values(Test::Retransmissions).filter(|it| it.2 > 0.0) {
            let key = (Test::Retransmissions, from, to);
            violations.insert(key, self.0[&key].detail.clone());
        }
        violations
    }

    /// The pairs that work, but miss the criteria.
    pub fn to_retest(&self, criteria: &Criteria, hosts: &[String]) -> BTreeSet<Pair> {
        &self.violations(criteria, hosts).into_keys().map(pair_of).collect() - &self.broken()
    }

    /// One finding for each test of each pair, in which a failure names its likely cause.
    pub fn conclude(
        &self,
        criteria: &Criteria,
        hosts: &[String],
    ) -> BTreeMap<(Test, Pair), Finding> {
        let mut violations = self.violations(criteria, hosts);
        let mut verdicts = BTreeMap::<_, Finding>::new();
        for (key, finding) in &self.0 {
            let mut finding = finding.clone();
            if let Some(text) = violations.remove(key) {
                (finding.outcome, finding.detail) = (Outcome::Fail, text);
            } else if let (Outcome::Pass, Some(value)) = (finding.outcome, finding.value) {
                finding.detail = match key.0.unit() {
                    Some(unit) => unit.show(value),
                    None if key.0 == Test::Retransmissions => finding.detail,
                    None => format!("{:.0} MB checked", value / 1e6),
                };
            }
            let earlier = verdicts.remove(&(key.0, pair_of(*key)));
            let both = earlier.into_iter().fold(finding, |back, mut out| {
                let seconds = out.seconds + back.seconds;
                if [out.outcome, back.outcome] == [Outcome::Pass; 2] {
                    out.detail = format!("{}, and {} back", out.detail, back.detail);
                }
                out.merge(back);
                Finding { seconds, ..out }
            });
            verdicts.insert((key.0, pair_of(*key)), both);
        }
        assign_blame(&mut verdicts, hosts);
        verdicts
    }
}

fn assign_blame(verdicts: &mut BTreeMap<(Test, Pair), Finding>, hosts: &[String]) {
    let causes = |test: Option<Test>| {
        let with = |outcome| -> BTreeSet<Pair> {
            let of_test = verdicts.iter().filter(|(key, _)| test.is_none_or(|test| key.0 == test));
            of_test.filter(|(_, it)| it.outcome == outcome).map(|(key, _)| key.1).collect()
        };
        let bad = with(Outcome::Fail);
        blame::explain(&bad, &(&with(Outcome::Pass) - &bad))
    };
    // A faulty node may fail one test with one peer, and another with the next.
    let overall = causes(None);
    let tests: BTreeSet<_> = verdicts.keys().map(|key| key.0).collect();
    let by_test: Vec<_> = tests.into_iter().map(|test| (test, causes(Some(test)))).collect();
    for (test, causes) in by_test {
        let failures = causes.len();
        for (pair, cause) in causes {
            let finding = verdicts.get_mut(&(test, pair)).expect("the pair failed this test");
            if !finding.blamed.is_empty() {
                continue;
            }
            let (blamed, remark) = match (cause, overall[&pair]) {
                (Cause::Everywhere, _) if failures > 1 => (vec![], "; no pair passed this".into()),
                (Cause::Node { node, bad, peers }, _) | (_, Cause::Node { node, bad, peers }) => {
                    (vec![node], format!("; {} fails with {bad} of {peers} peers", hosts[node]))
                }
                (Cause::Link, _) => {
                    let remark = "; both work with other nodes, so suspect the path between them";
                    (vec![pair.0, pair.1], remark.into())
                }
                _ => (vec![pair.0, pair.1], String::new()),
            };
            finding.blamed = blamed;
            finding.detail += &remark;
        }
    }
}

#[cfg(test)]
mod tests {
    use twill_report::Limits;

    use super::*;

    fn with_latencies(values: [f64; 3]) -> (PairResults, Criteria, [String; 3]) {
        let mut results = PairResults::default();
        for ((a, b), value) in [(0, 1), (0, 2), (1, 2)].into_iter().zip(values) {
            results.record((Test::Latency, a, b), Finding::measured(Some(value)));
        }
        (
            results,
            Criteria::new(Limits::default(), None, 0.2, 1.5, None),
            ["a", "b", "c"].map(String::from),
        )
    }

    fn blamed(verdicts: BTreeMap<(Test, Pair), Finding>) -> Vec<Vec<usize>> {
        verdicts
            .into_values()
            .filter(|it| it.outcome == Outcome::Fail)
            .map(|it| it.blamed)
            .collect()
    }

    #[test]
    fn a_retest_clears_a_pair_and_a_worse_one_changes_nothing() {
        let (mut results, criteria, hosts) = with_latencies([1e3, 9e3, 9e3]);
        assert_eq!(blamed(results.conclude(&criteria, &hosts)), [[2], [2]]);
        results.record((Test::Latency, 0, 2), Finding::measured(Some(2e3)));
        results.record((Test::Latency, 0, 1), Finding::measured(Some(9e3)));
        assert_eq!(results.to_retest(&criteria, &hosts), [(1, 2)].into());
        assert_eq!(blamed(results.conclude(&criteria, &hosts)), [[1, 2]]);
    }

    #[test]
    fn a_retest_never_clears_a_failure_and_different_failures_blame_one_node() {
        let (mut results, criteria, hosts) = with_latencies([1e3, 1e3, 9e3]);
        results.record((Test::Integrity, 0, 1), Finding::failed("wrong byte"));
        results.record((Test::Integrity, 0, 1), Finding::measured(Some(1.0)));
        assert_eq!(blamed(results.conclude(&criteria, &hosts)), [[1], [1]]);
    }
}
