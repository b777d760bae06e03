//! Which members aggregate, and which part of a file each one accesses.

use std::ops::Range;

use crate::{
    comm::Comm,
    io::hints::{Hint, Hints},
};

/// A window that stays in the processors' caches, and is still long beside its messages.
const LOCAL_WINDOW: usize = 512 << 10;
/// The usual size of a stripe or of a server's request.
const REMOTE_WINDOW: usize = 1 << 20;
/// The most windows that an aggregator, or a member, has under way.
pub(super) const MOST_WINDOWS: usize = 16;
/// The default buffer does not grow past this with the stripes.
const LARGEST_BUFFER: usize = 256 << 20;
/// The most aggregators for each node or stripe, unless a hint asks for more.
const MOST_SHARERS: usize = 4;

/// The file is cut into aligned windows, which are dealt to the aggregators in turn. With a window for
/// each stripe, an aggregator keeps to the same servers, and shares no lock with another.
#[derive(Debug)]
pub(in crate::io) struct Plan {
    pub aggregators: Vec<u32>,
    pub window: usize,
    /// The windows in an aggregator's buffer. One is filled while another is written.
    pub slots: usize,
}

impl Plan {
    /// Every member works out the same.
    pub fn new(comm: &Comm, hints: &Hints, is_remote: bool) -> Self {
        Self::for_nodes(&comm.team().layout().ranks_by_node(), hints, is_remote)
    }

    fn for_nodes(nodes: &[Vec<u32>], hints: &Hints, is_remote: bool) -> Self {
        let (least, slots) =
            if is_remote { (REMOTE_WINDOW, MOST_WINDOWS) } else { (LOCAL_WINDOW, 2) };
        let mut window = hints.get(Hint::StripeSize).map_or(least, |it| least.next_multiple_of(it));
        let buffer = hints.get(Hint::BufferSize);
        let buffer = buffer.unwrap_or((least * slots).max(2 * window).min(LARGEST_BUFFER));
        while window > 1 && 2 * window > buffer {
            window = window.div_ceil(2);
        }

        let on_nodes = |most: usize| nodes.iter().map(|it| it.len().min(most)).sum::<usize>();
        let count = match (hints.get(Hint::AggregatorsPerNode), hints.get(Hint::StripeCount)) {
            (Some(most), _) => on_nodes(most),
            _ if !is_remote => on_nodes(MOST_SHARERS),
            (_, Some(stripes)) if stripes <= nodes.len() => {
                stripes * (nodes.len() / stripes).min(MOST_SHARERS)
            }
            (_, Some(stripes)) => {
                (1..=on_nodes(MOST_SHARERS)).rfind(|&it| stripes.is_multiple_of(it)).unwrap_or(1)
            }
            (_, None) => nodes.len(),
        };
        let count = hints.get(Hint::Aggregators).unwrap_or(count).min(on_nodes(usize::MAX));
        Self {
            aggregators: spread(nodes, count),
            window,
            slots: (buffer / window).clamp(1, MOST_WINDOWS),
        }
    }

    pub fn buffer_size(&self) -> usize {
        self.window * self.slots
    }

    pub(super) fn aggregator_of(&self, window: usize) -> u32 {
        self.aggregators[window % self.aggregators.len()]
    }

    /// The offsets in the window with this number.
    pub(super) fn span(&self, window: usize) -> Range<usize> {
        window * self.window..(window + 1) * self.window
    }
}

/// `count` ranks, as evenly over the nodes and over each node's ranks as can be.
fn spread(nodes: &[Vec<u32>], count: usize) -> Vec<u32> {
    if count <= nodes.len() {
        return (0..count).map(|index| nodes[index * nodes.len() / count][0]).collect();
    }
    let rounds = (0..).flat_map(|round| nodes.iter().enumerate().map(move |node| (round, node)));
    let chosen: Vec<_> =
        rounds.filter(|(round, (_, ranks))| *round < ranks.len()).take(count).collect();
    let mut shares = vec![0; nodes.len()];
    chosen.iter().for_each(|(_, (node, _))| shares[*node] += 1);
    chosen.iter().map(|(round, (node, ranks))| ranks[round * ranks.len() / shares[*node]]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Info;

    fn plan(nodes: u32, each: u32, hints: &[(&str, &str)]) -> Plan {
        let nodes: Vec<_> = (0..nodes).map(|it| (it * each..(it + 1) * each).collect()).collect();
        let mut info = Info::new();
        hints.iter().for_each(|(key, value)| info.set(key, value).unwrap());
        Plan::for_nodes(&nodes, &Hints::parse(&info), true)
    }

    #[test]
    fn aggregators_follow_the_nodes_the_stripes_and_the_hints() {
        assert_eq!(plan(3, 4, &[]).aggregators, [0, 4, 8]);
        assert_eq!(plan(4, 4, &[("cb_nodes", "2")]).aggregators, [0, 8]);
        assert_eq!(plan(2, 4, &[("cb_config_list", "*:2")]).aggregators, [0, 4, 2, 6]);
        assert_eq!(plan(1, 3, &[("cb_nodes", "99")]).aggregators, [0, 1, 2]);
        assert_eq!(plan(100, 100, &[("striping_factor", "48")]).aggregators.len(), 96);
        assert_eq!(plan(5, 100, &[("striping_factor", "48")]).aggregators.len(), 16);
    }

    #[test]
    fn windows_keep_to_the_stripes_and_fit_the_buffer() {
        let sizes =
            |hints| Some(plan(2, 2, hints)).map(|it| (it.window, it.buffer_size())).unwrap();
        assert_eq!(sizes(&[("striping_unit", "4194304")]), (4 << 20, 16 << 20));
        assert_eq!(sizes(&[("striping_unit", "393216")]), (9 << 17, 126 << 17));
        assert_eq!(sizes(&[("cb_buffer_size", "100000")]), (32 << 10, 96 << 10));
        assert_eq!(sizes(&[("cb_buffer_size", "1")]), (1, 1));
    }
}
