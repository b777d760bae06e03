//! The order in which mapped and bound processes get their ranks.

use std::collections::HashMap;

use super::{Cluster, Process, topology::instance};
use crate::Ranking;

impl Cluster {
    /// Sorts the processes of each program.
    pub fn rank(&self, processes: &mut Vec<Process>) {
        if self.plan.ranking == Ranking::AsMapped {
            return;
        }
        let (mut host_order, mut turns) = (HashMap::new(), HashMap::new());
        let key = |process: &Process| {
            let next = host_order.len();
            let host = *host_order.entry((process.program, process.host)).or_insert(next);
            let cpus = self.cpus(process.host);
            let first = || cpus.iter().position(|cpu| process.cpus.first() == Some(&cpu.id));
            let domain = process.domain as usize;
            // How many processes have gone to this part of its host before it.
            let mut turn_in = |part: usize| {
                *turns.entry((host, part)).and_modify(|turn| *turn += 1).or_insert(0usize)
            };
            let order = match self.plan.ranking {
                Ranking::AsMapped | Ranking::Slot => [host, 0, 0],
                Ranking::Node => [turn_in(0), host, 0],
                Ranking::Fill => [host, domain, first().unwrap_or(0)],
                Ranking::Span => [turn_in(domain), host, domain],
                Ranking::Across(resource) => {
                    let part = first().map_or(domain, |at| instance(&cpus[at], resource) as usize);
                    [host, turn_in(part), part]
                }
            };
            (process.program, order)
        };
        let keys: Vec<_> = processes.iter().map(key).collect();
        let mut keyed: Vec<_> = keys.into_iter().zip(processes.drain(..)).collect();
        keyed.sort_by_key(|(key, _)| *key);
        processes.extend(keyed.into_iter().map(|(_, process)| process));
    }
}
