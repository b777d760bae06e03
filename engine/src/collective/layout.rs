//! How a group's members lie on nodes, and the subgroups that hierarchical algorithms run on.

use rustc_hash::FxHashMap;
use twill_bootstrap::locality::LARGEST_UNSPLIT;

use super::{Resources, select::Tuning};
use crate::{group::Group, pt2pt::Engine};

/// Where a process runs. Every process must see the same location for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Location {
    pub node: u64,
    /// The last-level cache or NUMA domain within the node.
    pub domain: u32,
}

/// How ranks are placed, as far as that affects the choice of an algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    /// One on each node.
    Disjoint,
    /// All on one node.
    Node,
    /// Many on one node, in several domains.
    Domains,
    /// On several nodes, some of which hold more than one.
    Nodes,
}

/// How the members of an intracommunicator lie on nodes. Each works out the same, with no message.
pub struct Layout {
    nodes: usize,
    most_on_a_node: usize,
    pub(super) top: Subgroup,
}

impl Layout {
    /// How the members of `group`, among which this process is, lie on nodes. It is worked out once.
    pub(super) fn of_group<'a>(group: &'a Group, engine: &Engine) -> &'a Self {
        group.cache().get_or_init(|| {
            let rank = group.rank().expect("only a communicator's group has a layout");
            let mut tuning = engine.chapter::<Resources>().tuning;
            tuning.logs_runs = tracing::enabled!(tracing::Level::TRACE);
            Self::new(rank, group.size(), tuning, |rank| {
                let at = group.address(rank).expect("a layout names only members");
                Location { node: engine.node_of(group, at), domain: engine.domain_of(group, at) }
            })
        })
    }

    /// The layout of `size` members as member `rank` sees it.
    fn new(rank: u32, size: u32, tuning: Tuning, location: impl Fn(u32) -> Location) -> Self {
        let top = Subgroup::flat(rank as usize, size as usize, tuning).located(&location);
        let (nodes, most_on_a_node) = match (top.placement, &top.split) {
            (Placement::Disjoint, _) => (top.size, 1),
            (Placement::Nodes, Some(split)) => {
                let sizes = (0..split.parts()).map(|part| split.part(part).len());
                (split.parts(), sizes.max().unwrap_or(0))
            }
            _ => (1, top.size),
        };
        Self { nodes, most_on_a_node, top }
    }

    /// The number of nodes that hold a member.
    pub fn nodes(&self) -> usize {
        self.nodes
    }

    /// The most members that share a node.
    pub fn most_on_a_node(&self) -> usize {
        self.most_on_a_node
    }

    /// Whether no two members share a node.
    pub fn is_disjoint(&self) -> bool {
        self.most_on_a_node == 1
    }

    /// The number of levels at which this member takes part in a collective: domain, node, network.
    pub fn levels(&self) -> usize {
        std::iter::successors(Some(&self.top), |subgroup| Some(&subgroup.split.as_ref()?.local))
            .count()
    }

    /// The ranks on each node. Nodes are in the order of their lowest ranks.
    pub(crate) fn ranks_by_node(&self) -> Vec<Vec<u32>> {
        match (self.top.placement, &self.top.split) {
            (Placement::Disjoint, _) => (0..self.top.size as u32).map(|rank| vec![rank]).collect(),
            (Placement::Nodes, Some(split)) => {
                (0..split.parts()).map(|part| split.part(part).to_vec()).collect()
            }
            _ => vec![self.ranks_on_my_node()],
        }
    }

    /// The ranks on this member's node, in order.
    pub fn ranks_on_my_node(&self) -> Vec<u32> {
        match (self.top.placement, &self.top.split) {
            (Placement::Disjoint, _) => vec![self.top.rank as u32],
            (Placement::Nodes, Some(split)) => split.part(split.part_of(self.top.rank)).to_vec(),
            _ => (0..self.top.size as u32).collect(),
        }
    }
}

/// Some members of a communicator, this process among them, numbered from 0.
pub(super) struct Subgroup {
    /// Unique within a layout, and below [`Self::IDS`].
    pub id: usize,
    pub rank: usize,
    pub size: usize,
    pub placement: Placement,
    pub split: Option<Box<Split>>,
    /// A copy of the engine's, so that choosing an algorithm follows no further pointer.
    pub tuning: Tuning,
    /// Their ranks in the communicator, unless they are all of it.
    members: Option<Box<[u32]>>,
}

/// A subgroup in parts, which are nodes or domains. The lowest rank of a part is its leader.
pub(super) struct Split {
    /// This process's part.
    pub local: Subgroup,
    /// The leaders, if this process is one.
    pub leaders: Option<Subgroup>,
    /// The subgroup's ranks, part by part.
    pub order: Box<[u32]>,
    /// Where each part begins in `order`, and where the last ends.
    pub starts: Box<[u32]>,
    part_of: Box<[u32]>,
}

impl Subgroup {
    pub const IDS: usize = 5;

    /// A subgroup on which only flat algorithms run.
    pub fn flat(rank: usize, size: usize, tuning: Tuning) -> Self {
        let placement = Placement::Disjoint;
        Self { id: 0, rank, size, placement, split: None, tuning, members: None }
    }

    /// Works out its placement and split.
    fn located(mut self, location: &dyn Fn(u32) -> Location) -> Self {
        let locations = (0..self.size).map(|rank| location(self.global(rank)));
        let node = location(self.global(0)).node;
        let spans_nodes = locations.clone().any(|it| it.node != node);
        if spans_nodes || self.size > LARGEST_UNSPLIT {
            let key = |it: Location| if spans_nodes { it.node } else { it.domain.into() };
            self.split = self.split_by(locations.map(key), location);
        }
        self.placement = match (spans_nodes, self.split.is_some()) {
            (true, true) => Placement::Nodes,
            (true, false) => Placement::Disjoint,
            (false, true) => Placement::Domains,
            (false, false) => Placement::Node,
        };
        self
    }

    /// Splits by a key for each rank, unless all are alike or all differ.
    fn split_by(
        &self,
        keys: impl Iterator<Item = u64>,
        location: &dyn Fn(u32) -> Location,
    ) -> Option<Box<Split>> {
        let mut parts = FxHashMap::default();
        let number = |key| {
            let next = parts.len() as u32;
            *parts.entry(key).or_insert(next)
        };
        let part_of: Box<[u32]> = keys.map(number).collect();
        if parts.len() == 1 || parts.len() == self.size {
            return None;
        }
        let mut order: Box<[u32]> = (0..self.size as u32).collect();
        order.sort_by_key(|&rank| part_of[rank as usize]);
        let start = |part| order.partition_point(|&rank| part_of[rank as usize] < part) as u32;
        let starts: Box<[u32]> = (0..=parts.len() as u32).map(start).collect();
        let subgroup = |id, ranks: &[u32]| {
            let rank = ranks.iter().position(|&rank| rank as usize == self.rank)?;
            let members = ranks.iter().map(|&rank| self.global(rank as usize)).collect();
            let flat = Self::flat(rank, ranks.len(), self.tuning);
            Some(Self { id, members: Some(members), ..flat }.located(location))
        };
        let mine = part_of[self.rank] as usize;
        let local =
            subgroup(2 * self.id + 1, &order[starts[mine] as usize..starts[mine + 1] as usize])?;
        let firsts: Vec<u32> = starts[..parts.len()].iter().map(|&at| order[at as usize]).collect();
        let leaders = subgroup(2 * self.id + 2, &firsts);
        Some(Box::new(Split { local, leaders, order, starts, part_of }))
    }

    /// The rank in the communicator of member `rank`.
    #[inline(always)]
    pub fn global(&self, rank: usize) -> u32 {
        self.members.as_ref().map_or(rank as u32, |members| members[rank])
    }
}

impl Split {
    pub fn parts(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn part_of(&self, rank: usize) -> usize {
        self.part_of[rank] as usize
    }

    fn part(&self, part: usize) -> &[u32] {
        &self.order[self.starts[part] as usize..self.starts[part + 1] as usize]
    }

    pub fn members(&self, part: usize) -> impl Iterator<Item = usize> {
        self.part(part).iter().map(|&rank| rank as usize)
    }

    pub fn leader(&self, part: usize) -> usize {
        self.part(part)[0] as usize
    }

    /// The subgroup's ranks, part by part.
    pub fn ranks(&self) -> impl Iterator<Item = usize> + Clone {
        self.order.iter().map(|&rank| rank as usize)
    }

    /// The number that `rank` has in this process's part, if it is there.
    pub fn local_rank(&self, me: usize, rank: usize) -> Option<usize> {
        self.part(self.part_of(me)).binary_search(&(rank as u32)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_member_sees_the_same_layout_however_ranks_are_dealt() {
        let cases: [(&[u64], _); 4] = [
            (&[7, 7, 7], (1, 3, false)),
            (&[3, 1, 2], (3, 1, true)),
            (&[0, 1, 0, 1, 0], (2, 3, false)),
            (&[5, 9, 9, 9, 2], (3, 3, false)),
        ];
        for (nodes, expected) in cases {
            for rank in 0..nodes.len() as u32 {
                let location = |rank| Location { node: nodes[rank as usize], domain: 0 };
                let layout = Layout::new(rank, nodes.len() as u32, Tuning::default(), location);
                assert_eq!(
                    (layout.nodes(), layout.most_on_a_node(), layout.is_disjoint()),
                    expected
                );
                let neighbours =
                    (0..nodes.len() as u32).filter(|&other| location(other) == location(rank));
                assert_eq!(layout.ranks_on_my_node(), neighbours.collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn a_large_node_has_a_level_for_its_domains() {
        let location = |rank| Location { node: u64::from(rank / 32), domain: rank % 4 };
        assert_eq!(
            [8, 32, 64].map(|size| Layout::new(5, size, Tuning::default(), location).levels()),
            [1, 2, 3]
        );
    }
}
