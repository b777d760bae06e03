//! Which host and which CPU each rank gets.

use std::collections::HashMap;

use super::world::Rank;
use crate::serve::{Binding, HostId, Machine, Plan, Program, Slots};

/// The hosts that a job knows.
pub struct Cluster {
    hosts: Vec<Site>,
    ids: HashMap<String, HostId>,
    /// The job's own list. Others join `hosts` when a program names them.
    slots: Vec<(HostId, u32)>,
    binding: Binding,
}

struct Site {
    name: String,
    called: bool,
    machine: Option<Machine>,
}

impl Cluster {
    pub fn new(plan: Plan) -> Self {
        let (hosts, ids, slots) = Default::default();
        let mut cluster = Self { hosts, ids, slots, binding: plan.binding };
        cluster.slots = cluster.enrol(&plan.hosts);
        cluster
    }

    pub fn name(&self, host: HostId) -> &str {
        &self.hosts[host].name
    }

    pub fn total_slots(&self) -> u64 {
        self.slots.iter().map(|&(_, count)| u64::from(count)).sum()
    }

    /// The node of a host that is ready.
    pub fn node(&self, host: HostId) -> Option<&str> {
        self.hosts[host].machine.as_ref().map(|machine| machine.kernel.as_str())
    }

    /// Returns whether the host has yet to be connected to, which the caller then sees to.
    pub fn call(&mut self, host: HostId) -> bool {
        !std::mem::replace(&mut self.hosts[host].called, true)
    }

    pub fn arrive(&mut self, host: HostId, machine: Machine) {
        self.hosts[host].machine = Some(machine);
    }

    pub fn depart(&mut self, host: HostId) {
        (self.hosts[host].called, self.hosts[host].machine) = (false, None);
    }

    /// Fills each host's slots in turn, going round again if need be. Slots that `running` ranks
    /// hold are passed over.
    pub fn deal<'a>(
        &mut self,
        programs: &[Program],
        running: impl Iterator<Item = &'a Rank>,
    ) -> Vec<Rank> {
        let own_slots: Vec<_> = programs.iter().map(|program| self.enrol(&program.hosts)).collect();
        let mut loads = vec![0; self.hosts.len()];
        running.for_each(|rank| loads[rank.host] += 1);
        let mut ranks = Vec::new();
        for (index, (program, own)) in programs.iter().zip(&own_slots).enumerate() {
            let slots = if own.is_empty() { &self.slots } else { own };
            let mut left = program.count;
            while left > 0 {
                let emptiest = slots.iter().min_by_key(|&&(host, count)| loads[host] / count);
                let &(host, count) = emptiest.expect("a job has a host");
                let taken = left.min(count - loads[host] % count);
                ranks.extend((0..taken).map(|_| Rank::new(host, index)));
                loads[host] += taken;
                left -= taken;
            }
        }
        ranks
    }

    /// Gives the ranks of a new world the CPUs that `running` ranks leave free.
    pub fn bind<'a>(&self, ranks: &mut [Rank], running: impl Iterator<Item = &'a Rank>) {
        let mut crowds: HashMap<_, usize> = HashMap::new();
        let mut users: HashMap<_, usize> = HashMap::new();
        let mut count = |rank: &Rank| {
            *crowds.entry(self.node(rank.host)).or_default() += 1;
            *users.entry((self.node(rank.host), rank.cpu)).or_default() += 1;
        };
        running.for_each(&mut count);
        ranks.iter().for_each(count);
        for rank in ranks {
            let node = self.node(rank.host);
            let cpus = self.hosts[rank.host].machine.as_ref().map_or(&[][..], |it| &it.cpus);
            let bound = match self.binding {
                Binding::WhereRoom => crowds[&node] <= cpus.len(),
                Binding::Core => true,
                Binding::None => false,
            };
            if bound {
                rank.cpu = cpus.iter().copied().min_by_key(|&cpu| users.get(&(node, Some(cpu))));
                *users.entry((node, rank.cpu)).or_default() += 1;
            }
        }
    }

    fn enrol(&mut self, list: &[Slots]) -> Vec<(HostId, u32)> {
        let enrol = |Slots { host, count }: &Slots| {
            let known_as = if Slots::is_local(host) { String::new() } else { host.to_lowercase() };
            let id = self.ids.entry(known_as).or_insert_with(|| {
                self.hosts.push(Site { name: host.clone(), called: false, machine: None });
                self.hosts.len() - 1
            });
            (*id, *count.max(&1))
        };
        let mut slots: Vec<(HostId, u32)> = Vec::new();
        for (host, count) in list.iter().map(enrol) {
            match slots.iter_mut().find(|(other, _)| *other == host) {
                Some((_, total)) => *total = total.saturating_add(count),
                None => slots.push((host, count)),
            }
        }
        slots
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(hosts: &str, binding: Binding, kernels: &[&str]) -> Cluster {
        let mut cluster = Cluster::new(Plan { hosts: Slots::parse_list(hosts).unwrap(), binding });
        for (host, &kernel) in kernels.iter().enumerate() {
            cluster.arrive(host, Machine { kernel: kernel.into(), cpus: vec![4, 6, 5] });
        }
        cluster
    }

    fn place(cluster: &mut Cluster, count: u32, running: &[Rank]) -> Vec<Rank> {
        let program = Program { launch: Default::default(), count, hosts: Vec::new() };
        let mut ranks = cluster.deal(&[program], running.iter());
        cluster.bind(&mut ranks, running.iter());
        ranks
    }

    fn cpus(ranks: &[Rank]) -> Vec<Option<u32>> {
        ranks.iter().map(|rank| rank.cpu).collect()
    }

    #[test]
    fn ranks_fill_slots_in_order_and_then_go_round_again() {
        let ranks = place(&mut cluster("a,b:2", Binding::None, &["a", "b"]), 5, &[]);
        assert_eq!(ranks.iter().map(|rank| rank.host).collect::<Vec<_>>(), [0, 1, 1, 0, 1]);
    }

    #[test]
    fn a_spawned_world_gets_only_free_cpus() {
        let mut cluster = cluster("a", Binding::WhereRoom, &["a"]);
        let parents = place(&mut cluster, 1, &[]);
        assert_eq!(cpus(&place(&mut cluster, 2, &parents)), [Some(6), Some(5)]);
        assert_eq!(cpus(&place(&mut cluster, 3, &parents)), [None; 3]);
    }

    #[test]
    fn two_names_for_one_kernel_share_its_cpus() {
        let one = place(&mut cluster("a,b", Binding::WhereRoom, &["k", "k"]), 2, &[]);
        let two = place(&mut cluster("a,b", Binding::WhereRoom, &["k", "l"]), 2, &[]);
        assert_eq!((cpus(&one), cpus(&two)), (vec![Some(4), Some(6)], vec![Some(4), Some(4)]));
    }

    #[test]
    fn binding_on_request_shares_cpus_evenly() {
        let ranks = place(&mut cluster("a", Binding::Core, &["a"]), 4, &[]);
        assert_eq!(cpus(&ranks), [4, 6, 5, 4].map(Some));
    }
}
