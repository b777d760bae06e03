//! `PMI_process_mapping`, which gives each rank's node.
//!
//! Flux RFC 13, "Local Process Group Information", has `(vector,(first node,nodes,ranks on each),...)`,
//! which is all that Slurm writes. MPICH's Hydra also writes a node alone, for one rank, and
//! `[block,...]xN` to repeat blocks. Where the blocks end before the ranks do, they repeat from the
//! first that starts at node 0.

use std::fmt::Write;

use crate::NodeMap;

/// Writes the node of each rank.
pub fn format(nodes: &[u32]) -> String {
    let repeats = |&period: &usize| nodes.iter().zip(&nodes[period..]).all(|(a, b)| a == b);
    let mut runs = nodes.chunk_by(|a, b| a == b).scan(0, |end, run| {
        *end += run.len();
        Some(*end)
    });
    let period = runs.find(repeats).unwrap_or(0);
    let mut blocks: Vec<(u32, u32, usize)> = Vec::new();
    for run in nodes[..period].chunk_by(|a, b| a == b) {
        match blocks.last_mut() {
            Some((first, count, each)) if *first + *count == run[0] && *each == run.len() => {
                *count += 1;
            }
            _ => blocks.push((run[0], 1, run.len())),
        }
    }
    let mut text = String::from("(vector");
    for (first, count, each) in blocks {
        write!(text, ",({first},{count},{each})").expect("a string takes any text");
    }
    text + ")"
}

/// Reads the nodes of a world of `size` ranks.
pub fn parse(text: &str, size: u32) -> Option<NodeMap> {
    let text: String = text.split_whitespace().collect();
    let mut rest = text.strip_prefix("(vector")?;
    let size = size as usize;
    let (mut nodes, mut group_start, mut cycle_start) = (Vec::new(), None, None);
    while rest != ")" {
        rest = rest.strip_prefix(',')?;
        if take(&mut rest, "[") && group_start.replace(nodes.len()).is_some() {
            return None;
        }
        let [first, count, each] = block(&mut rest)?;
        cycle_start = cycle_start.or((first == 0).then_some(nodes.len()));
        let block_nodes = first..first.checked_add(if each == 0 { 0 } else { count })?;
        let ranks = block_nodes.flat_map(|node| std::iter::repeat_n(node, each as usize));
        nodes.extend(ranks.take(size - nodes.len()));
        if take(&mut rest, "]x") {
            let (start, times) = (group_start.take()?, number(&mut rest)? as usize);
            let more = (nodes.len() - start).saturating_mul(times.checked_sub(1)?);
            let end = nodes.len().saturating_add(more).min(size);
            repeat(&mut nodes, start, end);
        }
    }
    if let Some(start @ 1..) = cycle_start.filter(|&start| start < nodes.len()) {
        repeat(&mut nodes, start, size);
    }
    (group_start.is_none() && !nodes.is_empty()).then(|| number_nodes(nodes))
}

/// Repeats `nodes[start..]` until there are `length`.
fn repeat(nodes: &mut Vec<u32>, start: usize, length: usize) {
    for index in start..start + (length - nodes.len()) {
        nodes.push(nodes[index]);
    }
}

fn block(rest: &mut &str) -> Option<[u32; 3]> {
    if !take(rest, "(") {
        return Some([number(rest)?, 1, 1]);
    }
    let mut before = |mark| number(rest).filter(|_| take(rest, mark));
    Some([before(",")?, before(",")?, before(")")?])
}

fn take(rest: &mut &str, mark: &str) -> bool {
    rest.strip_prefix(mark).map(|after| *rest = after).is_some()
}

fn number(rest: &mut &str) -> Option<u32> {
    let (digits, after) = rest.split_at(rest.find(|it: char| !it.is_ascii_digit())?);
    *rest = after;
    digits.parse().ok()
}

/// Numbers nodes from 0 in the order in which ranks first use them.
pub fn number_nodes<T: Eq + std::hash::Hash>(nodes: impl IntoIterator<Item = T>) -> NodeMap {
    NodeMap::repeating(renumber(nodes))
}

/// Replaces each value by the number of distinct values before its first appearance.
pub fn renumber<T: Eq + std::hash::Hash>(values: impl IntoIterator<Item = T>) -> Vec<u32> {
    let mut numbers = std::collections::HashMap::new();
    let number = |value| {
        let next = numbers.len() as u32;
        *numbers.entry(value).or_insert(next)
    };
    values.into_iter().map(number).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regular_layouts_are_written_short() {
        assert_eq!(format(&[0, 0, 1, 1, 2, 2]), "(vector,(0,3,2))");
        assert_eq!(format(&[0, 1, 0, 1, 0]), "(vector,(0,2,1))");
    }

    #[test]
    fn any_layout_is_read_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let nodes = renumber((0..random.usize(1..12)).map(|_| random.u32(0..3)));
            let map = parse(&format(&nodes), nodes.len() as u32).unwrap();
            assert!((0..).zip(&nodes).all(|(rank, &node)| map.node_of(rank) == node), "{nodes:?}");
        }
    }

    #[test]
    fn every_form_of_hydra_and_slurm_is_read() {
        for (text, nodes) in [
            ("(vector,0,1,1,2)", "0112"),
            ("(vector,[(0,2,2),2]x2,(3,1,2))", "001120011233"),
            ("(vector,0,[1,2]x2,[(3,2,1)]x4000000000)", "01212343434"),
            (" ( vector , ( 0 , 2 , 1 ) ) ", "01010"),
            ("(vector,(2,1,1),(0,2,2))", "011221122"),
            ("(vector,(0,2,1),(2,1,0),(0,1,2))", "0100"),
        ] {
            let map = parse(text, nodes.len() as u32).expect(text);
            let read: String =
                (0..nodes.len() as u32).map(|it| map.node_of(it).to_string()).collect();
            assert_eq!(read, nodes, "{text}");
        }
    }

    #[test]
    fn damaged_mappings_are_refused_and_huge_ones_cost_nothing() {
        for text in ["", "(vector)", "(vector,(0,1))", "(vector,(0,4000000000,0))", "(vector,(a))"]
        {
            assert_eq!(parse(text, 4), None, "{text}");
        }
        for text in ["(vector,[0,1)", "(vector,0]x2)", "(vector,[[0]x2]x2)", "(vector,[0]x0)"] {
            assert_eq!(parse(text, 4), None, "{text}");
        }
        assert_eq!(parse("(vector,(0,4000000000,4000000000))", 4).unwrap().node_of(3), 0);
    }
}
