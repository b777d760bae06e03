//! Equal, disjoint shares of a node's CPUs, along the lines of its topology.

use super::topology::parts;
use crate::{Cpu, Resource};

const LEVELS: [Resource; 5] =
    [Resource::Package, Resource::Numa, Resource::L3, Resource::L2, Resource::Core];

/// Divides all of `cpus` among `ranks`, which are no more than they. The shares differ by at most
/// one core, or by one thread where there are more ranks than cores.
pub fn divide(cpus: &[Cpu], ranks: usize) -> Vec<&[Cpu]> {
    let has_cores = parts(cpus, Resource::Core).count() >= ranks;
    let atom = if has_cores { Resource::Core } else { Resource::Thread };
    let least = parts(cpus, atom).count() / ranks;
    let mut shares = Vec::new();
    Division { atom, least }.divide(cpus, ranks, &mut shares);
    shares
}

struct Division {
    /// What is never split.
    atom: Resource,
    /// How many of those a share has, or one more.
    least: usize,
}

impl Division {
    fn divide<'a>(&self, cpus: &'a [Cpu], ranks: usize, shares: &mut Vec<&'a [Cpu]>) {
        // The outermost level whose parts can each be divided by itself.
        for level in LEVELS.into_iter().filter(|_| ranks > 1) {
            let parts: Vec<_> = parts(cpus, level).collect();
            if let Some(counts) = (parts.len() > 1).then(|| self.allot(&parts, ranks)).flatten() {
                let parts = parts.into_iter().zip(counts);
                return parts.for_each(|(part, ranks)| self.divide(part, ranks, shares));
            }
        }
        let sizes: Vec<_> = parts(cpus, self.atom).map(<[Cpu]>::len).collect();
        let mut rest = cpus;
        for rank in 0..ranks {
            let atoms = rank * sizes.len() / ranks..(rank + 1) * sizes.len() / ranks;
            let (share, after) = rest.split_at(sizes[atoms].iter().sum());
            shares.push(share);
            rest = after;
        }
    }

    /// How many of `ranks` each of `groups` takes, if their shares can then be equal.
    fn allot(&self, groups: &[&[Cpu]], ranks: usize) -> Option<Vec<usize>> {
        let sizes: Vec<_> = groups.iter().map(|group| parts(group, self.atom).count()).collect();
        let mut counts: Vec<_> = sizes.iter().map(|size| size.div_ceil(self.least + 1)).collect();
        for _ in 0..ranks.checked_sub(counts.iter().sum())? {
            let roomiest = (0..sizes.len())
                .min_by(|&a, &b| ((counts[a] + 1) * sizes[b]).cmp(&((counts[b] + 1) * sizes[a])))?;
            counts[roomiest] += 1;
        }
        counts.iter().zip(sizes).all(|(count, size)| count * self.least <= size).then_some(counts)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::topology::sort, *};

    /// Two packages of two NUMA domains, each with two caches of six cores of two threads.
    fn machine(allows: impl FnMut(&u32) -> bool) -> Vec<Cpu> {
        let cpu = |id| {
            let (core, thread_index) = (id % 48, id / 48);
            Cpu {
                thread_index,
                package: core / 24,
                numa: core / 12,
                cache: core / 6,
                l2: core,
                core,
                id,
            }
        };
        let mut cpus: Vec<_> = (0..96).filter(allows).map(cpu).collect();
        sort(&mut cpus);
        cpus
    }

    #[test]
    fn shares_of_any_mask_are_disjoint_and_equal_and_leave_no_cpu_idle() {
        let mut random = fastrand::Rng::with_seed(1);
        for density in 1..=20 {
            let cpus = machine(|_| random.u32(..20) < density);
            for ranks in 1..=cpus.len() {
                let shares = divide(&cpus, ranks);
                assert_eq!((shares.len(), shares.concat()), (ranks, cpus.clone()));
                let has_cores = ranks <= parts(&cpus, Resource::Core).count();
                let atom = if has_cores { Resource::Core } else { Resource::Thread };
                let sizes = || shares.iter().map(|share| parts(share, atom).count());
                assert_eq!(sizes().sum::<usize>(), parts(&cpus, atom).count());
                let (least, most) = (sizes().min().unwrap(), sizes().max().unwrap());
                assert!(least > 0 && most <= least + 1, "{ranks} ranks: {least} to {most}");
            }
        }
    }

    #[test]
    fn a_share_spans_no_more_of_the_topology_than_its_size_needs() {
        let cpus = machine(|_| true);
        let is_within = |ranks, resource| {
            divide(&cpus, ranks).iter().all(|share| parts(share, resource).count() == 1)
        };
        assert!([2, 6, 10, 11].into_iter().all(|ranks| is_within(ranks, Resource::Package)));
        assert!([4, 12, 13, 15].into_iter().all(|ranks| is_within(ranks, Resource::Numa)));
        assert!([8].into_iter().chain(16..=96).all(|ranks| is_within(ranks, Resource::L3)));
        assert!((48..=96).all(|ranks| is_within(ranks, Resource::Core)));
    }
}
