//! Comparing figures with the limits, a baseline, and each other.

use std::collections::HashMap;

use twill_report::{Limits, Unit, Validation, min_median_max};

/// The names under which the engine's figures of a pair are checked.
pub const LATENCY: &str = "ping-pong";
pub const BANDWIDTH: &str = "stream";

/// What figures must meet.
pub struct Criteria {
    pub(crate) limits: Limits,
    baseline: Option<Baseline>,
    tolerance: f64,
    max_spread: f64,
    max_retransmissions: Option<u64>,
}

/// The figures of an earlier run, by name.
struct Baseline {
    transport: String,
    nodes: usize,
    by_hosts: HashMap<(String, Vec<String>), f64>,
    medians: HashMap<String, f64>,
}

/// One figure to check.
pub struct Reading<'a> {
    pub name: &'a str,
    pub unit: Unit,
    /// The sender and the receiver, or none for all nodes.
    pub hosts: &'a [&'a str],
    pub value: f64,
}

impl Baseline {
    fn new(run: &Validation) -> Self {
        let of_pairs = run.pairs.iter().flat_map(|pair| {
            let figures = [(LATENCY, pair.latency_ns), (BANDWIDTH, pair.bytes_per_second)];
            figures.map(|(name, value)| Some((name, vec![pair.from, pair.to], value?)))
        });
        let others = run.figures.iter().map(|it| (&*it.name, it.nodes.clone(), it.value));
        let (mut by_hosts, mut by_name) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for (name, nodes, value) in of_pairs.flatten().chain(others).filter(|it| it.2 > 0.0) {
            let hosts = nodes.iter().filter_map(|&node| Some(run.nodes.get(node)?.host.clone()));
            by_hosts.insert((name.to_owned(), hosts.collect()), value);
            by_name.entry(name.to_owned()).or_default().push(value);
        }
        let medians =
            by_name.into_iter().filter_map(|(name, all)| Some((name, min_median_max(all)?[1])));
        let transport = run.pairs.first().map(|pair| pair.transport.clone()).unwrap_or_default();
        Self { transport, nodes: run.nodes.len(), by_hosts, medians: medians.collect() }
    }

    /// The same pair's figure, or for hosts that it did not have, the median.
    fn find(&self, reading: &Reading<'_>) -> Option<(f64, &'static str)> {
        let key = (reading.name.to_owned(), reading.hosts.iter().map(|&it| it.into()).collect());
        let same = self.by_hosts.get(&key).map(|value| (*value, "the baseline's"));
        let median = self.medians.get(reading.name).filter(|_| !reading.hosts.is_empty());
        same.or(median.map(|value| (*value, "the baseline's median of")))
    }
}

/// The value that the best quarter of `values` reach. One slow node of three slows two pairs of the
/// three, so the median would not do.
pub fn best_quartile(unit: Unit, values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_unstable_by(f64::total_cmp);
    if unit != Unit::Time {
        values.reverse();
    }
    (values.len() >= 3).then(|| values[(values.len() - 1) / 4])
}

impl Criteria {
    /// `tolerance` is the fraction by which a figure may be worse than in the `baseline`, and
    /// `max_spread` the factor by which it may be worse than the best pairs'.
    pub fn new(
        limits: Limits,
        baseline: Option<Validation>,
        tolerance: f64,
        max_spread: f64,
        max_retransmissions: Option<u64>,
    ) -> Self {
        let baseline = baseline.as_ref().map(Baseline::new);
        Self { limits, baseline, tolerance, max_spread, max_retransmissions }
    }

    /// The retransmissions that may be counted while so many packets are sent. A healthy RoCE
    /// fabric without flow control drops a few.
    pub(crate) fn allowed_retransmissions(&self, packets: u64) -> u64 {
        self.max_retransmissions.unwrap_or((packets / 10_000).max(10))
    }

    /// Drops a baseline that cannot be compared with a run over `transport`, and returns why.
    pub(crate) fn check_baseline(&mut self, transport: &str, nodes: usize) -> Result<(), String> {
        if let Some(other) = self.baseline.take_if(|baseline| baseline.transport != transport) {
            let taken = other.transport;
            return Err(format!(
                "the baseline was taken over {taken}, and this run over {transport}"
            ));
        }
        if let Some(baseline) = self.baseline.as_mut().filter(|it| it.nodes != nodes) {
            // What all nodes do together depends on their number.
            baseline.by_hosts.retain(|(_, hosts), _| !hosts.is_empty());
        }
        Ok(())
    }

    /// Whether there is a baseline, and it has no figure with this name.
    pub(crate) fn baseline_lacks(&self, name: &str) -> bool {
        self.baseline.as_ref().is_some_and(|baseline| !baseline.medians.contains_key(name))
    }

    /// What is wrong with a figure, given the [`best_quartile`] of its kind.
    pub(crate) fn violation(&self, reading: &Reading<'_>, best: Option<f64>) -> Option<String> {
        let Reading { name, unit, value, .. } = *reading;
        let is_time = unit == Unit::Time;
        let limit = match name {
            LATENCY => self.limits.max_latency_ns,
            BANDWIDTH => self.limits.min_bytes_per_second,
            _ => None,
        };
        let side = if is_time { "over" } else { "under" };
        let past_limit = limit.filter(|&limit| unit.times_worse(value, limit) > 1.0);
        let past_limit =
            past_limit.map(|limit| format!("{side} the limit of {}", unit.show(limit)));

        let earlier = self.baseline.as_ref().and_then(|baseline| baseline.find(reading));
        let regressed = earlier.and_then(|(earlier, whose)| {
            let loss = if is_time { value / earlier - 1.0 } else { 1.0 - value / earlier };
            let (percent, earlier) = (loss * 100.0, unit.show(earlier));
            (loss > self.tolerance).then(|| format!("{percent:.0}% {side} {whose} {earlier}"))
        });

        // Paths through more switches take longer, and carry as much.
        let allowed = self.max_spread * if is_time { 2.0 } else { 1.0 };
        let lagging = best.filter(|&best| unit.times_worse(value, best) > allowed).map(|best| {
            let times = unit.times_worse(value, best);
            format!("{times:.1} times worse than the best pairs' {}", unit.show(best))
        });
        let faults: Vec<_> = [past_limit, regressed, lagging].into_iter().flatten().collect();
        (!faults.is_empty()).then(|| format!("{} is {}", unit.show(value), faults.join(", and ")))
    }
}

#[cfg(test)]
mod tests {
    use twill_report::{Node, Pair};

    use super::*;

    fn rate(hosts: &'static [&str], value: f64) -> Reading<'static> {
        Reading { name: BANDWIDTH, unit: Unit::Bandwidth, hosts, value }
    }

    #[test]
    fn a_limit_is_met_exactly_and_missed_just_past_it() {
        let limits = Limits { min_bytes_per_second: Some(11.25e9), ..Limits::default() };
        let criteria = Criteria::new(limits, None, 0.2, 1.5, None);
        assert_eq!(criteria.violation(&rate(&[], 11.25e9), None), None);
        let text = criteria.violation(&rate(&[], 11.2e9), None).unwrap();
        assert_eq!(text, "11200 MB/s is under the limit of 11250 MB/s");
    }

    #[test]
    fn an_adapter_at_half_its_width_stands_out_even_among_three_nodes() {
        let best = best_quartile(Unit::Bandwidth, [6.4e9, 6.4e9, 12e9, 6.4e9, 12.1e9, 6.4e9]);
        let criteria = Criteria::new(Limits::default(), None, 0.2, 1.5, None);
        assert!(criteria.violation(&rate(&[], 6.4e9), best).unwrap().contains("1.9 times worse"));
        assert_eq!(criteria.violation(&rate(&[], 11e9), best), None);
    }

    #[test]
    fn a_baseline_is_matched_by_host_and_else_by_its_median() {
        let pair = |from, to, rate| Pair {
            from,
            to,
            transport: "verbs".into(),
            bytes_per_second: Some(rate),
            ..Pair::default()
        };
        let earlier = Validation {
            nodes: ["b", "a"].map(|host| Node { host: host.into(), ..Node::default() }).into(),
            pairs: vec![pair(0, 1, 1e9), pair(1, 0, 3e9)],
            ..Validation::default()
        };
        let mut criteria = Criteria::new(Limits::default(), Some(earlier), 0.2, 1.5, None);
        let text = |hosts, value| criteria.violation(&rate(hosts, value), None).unwrap_or_default();
        assert_eq!(text(&["b", "a"], 0.81e9), "");
        assert!(text(&["a", "b"], 1.5e9).ends_with("50% under the baseline's 3000 MB/s"));
        assert!(text(&["a", "z"], 1.5e9).ends_with("25% under the baseline's median of 2000 MB/s"));
        assert!(
            criteria.check_baseline("verbs", 2).is_ok()
                && criteria.check_baseline("tcp", 2).is_err()
        );
    }
}
