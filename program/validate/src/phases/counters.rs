//! The ports' counters: before and after the run, and around each round.

use std::collections::BTreeMap;

use twill_hw_tests::counters::{CounterKind, is_saturated};
use twill_report::Counter;

use super::Validator;
use crate::{Criteria, message::Finding, plan::Group};

/// With the packets sent, by name, of the ports that carry a job.
pub type Retransmissions = BTreeMap<String, u64>;

impl Validator {
    pub(super) fn checks_counters(&self) -> bool {
        self.plan.has(Group::Counters) && self.is_verbs()
    }

    pub(super) fn read_counters(&mut self) {
        if self.checks_counters()
            && let Some(counters) = self.runner.read_counters(self.method)
        {
            self.counters = counters;
        }
    }

    pub(super) fn record_initial_counters(&mut self) {
        self.read_counters();
        for (node, ports) in self.counters.iter().enumerate() {
            for (port, values) in ports.iter().flatten() {
                let faults = values.iter().filter(|it| !is_sent(it.0));
                self.report.counters.extend(faults.map(|(name, &before)| Counter {
                    node,
                    port: port.clone(),
                    name: name.clone(),
                    before,
                    after: None,
                }));
            }
        }
    }

    /// Each node's counts as last read.
    pub(super) fn retransmissions(&self) -> Vec<Retransmissions> {
        let of_node = |node: usize| {
            let ports = self.inventories[node].iter().flat_map(|found| {
                found.chosen.iter().flatten().filter(|port| found.relies_on(port))
            });
            let values = ports.filter_map(|port| self.counters[node].as_ref()?.get(port)).flatten();
            let mut sums = Retransmissions::new();
            for (name, value) in values.filter(|it| {
                is_sent(it.0) || CounterKind::of(it.0) == Some(CounterKind::Retransmission)
            }) {
                let sum = sums.entry(name.clone()).or_default();
                *sum = sum.saturating_add(*value);
            }
            sums
        };
        self.nodes().map(of_node).collect()
    }

    /// What `nodes` counted between two calls of [`Self::retransmissions`].
    pub(super) fn retransmitted(
        &self,
        nodes: &[usize],
        before: &[Retransmissions],
        after: &[Retransmissions],
    ) -> Finding {
        let hosts = nodes.iter().map(|&node| (self.host(node), &before[node], &after[node]));
        check_retransmissions(&hosts.collect::<Vec<_>>(), &self.plan.criteria)
    }

    pub(super) fn check_counters(&mut self) {
        const NAME: &str = "port errors";
        if !self.plan.has(Group::Counters) {
            return;
        }
        let group = &Group::Counters.name();
        if let Some(skip) = self.skip_without_verbs() {
            return self.record(group, NAME, &[], skip);
        }
        self.read_counters();
        let mut errors = vec![Vec::new(); self.nodes().len()];
        for counter in &mut self.report.counters {
            let port =
                self.counters[counter.node].as_ref().and_then(|ports| ports.get(&counter.port));
            counter.after = port.and_then(|values| values.get(&counter.name)).copied();
            if CounterKind::of(&counter.name) == Some(CounterKind::Error) {
                errors[counter.node].push(counter.clone());
            }
        }
        for (node, errors) in errors.iter().enumerate() {
            self.record(group, NAME, &[node], check_errors(errors));
        }
    }
}

fn is_sent(name: &str) -> bool {
    CounterKind::of(name) == Some(CounterKind::Sent)
}

/// Of each host, with its counts before and after. The value is how many more were counted than are
/// allowed.
fn check_retransmissions(
    hosts: &[(&str, &Retransmissions, &Retransmissions)],
    criteria: &Criteria,
) -> Finding {
    if hosts.iter().all(|(_, _, after)| after.keys().all(|name| is_sent(name))) {
        return Finding::skipped("the driver has no counter of retransmissions that Twill knows");
    }
    let (mut count, mut packets, mut names) = (0u64, 0u64, Vec::new());
    for (host, before, after) in hosts {
        let rises = after.iter().filter_map(|(name, after)| {
            Some((name, after.checked_sub(*before.get(name)?).filter(|&rise| rise > 0)?))
        });
        let (sent, lost): (Vec<_>, Vec<_>) = rises.partition(|it| is_sent(it.0));
        packets = packets.saturating_add(sent.iter().map(|it| it.1).max().unwrap_or(0));
        for (name, rise) in lost {
            count = count.saturating_add(rise);
            names.push(format!("{name} +{rise} on {host}"));
        }
    }
    let allowed = criteria.allowed_retransmissions(packets);
    let among = if packets > 0 { format!(" in {packets} packets") } else { String::new() };
    let names = if count > allowed { format!(": {}", names.join(", ")) } else { String::new() };
    Finding {
        detail: format!("{count} were counted{among}, and {allowed} are allowed{names}"),
        ..Finding::measured(Some(count as f64 - allowed as f64))
    }
}

/// Of one node's error counters.
fn check_errors(errors: &[Counter]) -> Finding {
    let list = |describe: fn(&Counter) -> Option<String>| {
        let text = errors
            .iter()
            .filter_map(|it| Some(format!("{} {} {}", it.port, it.name, describe(it)?)));
        Some(text.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
    };
    let rose = |it: &Counter| {
        it.after
            .filter(|&after| after > it.before)
            .map(|after| format!("rose from {} to {after}", it.before))
    };
    if let Some(risen) = list(rose) {
        Finding::failed(risen)
    } else if errors.is_empty() || errors.iter().any(|counter| counter.after.is_none()) {
        Finding::skipped("the node's error counters could not be read")
    } else if let Some(stuck) =
        list(|it| is_saturated(&it.name, it.before).then(|| "is full".into()))
    {
        Finding::skipped(format!("{stuck}; reset the counters with `perfquery -R`"))
    } else {
        Finding::passed("none rose")
    }
}

#[cfg(test)]
mod tests {
    use twill_report::Outcome;

    use super::*;

    #[test]
    fn retransmissions_are_judged_against_the_packets_sent_unless_a_number_is_given() {
        let fails = |lost: u64, sent: u64, most| {
            let counts = |lost, sent| {
                let all =
                    [("packet_seq_err", lost), ("port_xmit_packets", sent), ("tx_pkts", sent)];
                Retransmissions::from(all.map(|(name, value)| (name.into(), value)))
            };
            let criteria = Criteria::new(Default::default(), None, 0.2, 1.5, most);
            let hosts = [("a", &counts(7, 9), &counts(7 + lost, 9 + sent))];
            check_retransmissions(&hosts, &criteria).value > Some(0.0)
        };
        assert!(!fails(100, 1_000_000, None) && fails(101, 1_000_000, None));
        assert!(!fails(10, 0, None) && fails(24, 1200, None));
        assert!(!fails(0, 1_000_000, Some(0)) && fails(1, 1_000_000, Some(0)));
    }

    #[test]
    fn only_a_rise_fails_and_a_counter_that_cannot_rise_is_no_pass() {
        let judged = |before, after| {
            let (port, name) = ("mlx5_0:1".into(), "symbol_error".into());
            check_errors(&[Counter { node: 0, port, name, before, after }])
        };
        assert_eq!(judged(7, Some(9)), Finding::failed("mlx5_0:1 symbol_error rose from 7 to 9"));
        assert_eq!(judged(7, Some(7)).outcome, Outcome::Pass);
        assert_eq!(judged(7, None).outcome, Outcome::Skipped);
        assert_eq!(judged(65_535, Some(65_535)).outcome, Outcome::Skipped);
    }
}
