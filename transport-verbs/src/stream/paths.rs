//! Which of this process's ports reach which of a peer's, in order of preference.
//!
//! Addresses cannot show that: two planes may have one subnet prefix. So a path counts once a
//! datagram has come by it, however late, and stops counting when retransmissions get no answer.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use slab::Slab;
use smallvec::SmallVec;
use twill_transport::JobKey;

use super::Micros;
use crate::{
    device::GidKind,
    select::MAX_PORTS,
    wire::{DatagramHeader, PortAddress},
};

/// From one of this process's rails to one of a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path(u8);

impl Path {
    pub fn new(here: usize, there: usize) -> Self {
        Self((here * MAX_PORTS + there) as u8)
    }

    pub fn here(self) -> usize {
        usize::from(self.0) / MAX_PORTS
    }

    pub fn there(self) -> usize {
        usize::from(self.0) % MAX_PORTS
    }

    fn bit(self) -> u16 {
        1 << self.0
    }
}

pub type Paths = SmallVec<[Path; MAX_PORTS * MAX_PORTS]>;

/// The most bytes of a stream that a datagram between two ports carries.
pub fn max_data(here: PortAddress, there: PortAddress) -> u16 {
    (here.mtu.min(there.mtu).bytes() - size_of::<DatagramHeader>()) as u16
}

/// This process's ports.
pub struct Local {
    pub ports: SmallVec<[PortAddress; MAX_PORTS]>,
    pub is_down: [bool; MAX_PORTS],
}

/// What the peers that have the same ports and job key share.
pub struct Node {
    pub ports: Box<[PortAddress]>,
    /// Unknown until this process has the address of one of them.
    pub key: Option<JobKey>,
    pub has_answered: bool,
    /// A peer there has timed out, and none has ever answered.
    pub is_unreachable: bool,
    /// The paths that may work, the best first.
    order: Paths,
    answered: u16,
    next_probe: Micros,
    probe_pause: u32,
    peers: u32,
}

const FIRST_PROBE_PAUSE: u32 = 4_000;
const LONGEST_PROBE_PAUSE: u32 = 10_000_000;

impl Node {
    fn new(local: &Local, ports: Box<[PortAddress]>, key: Option<JobKey>) -> Self {
        let all = (0..local.ports.len())
            .flat_map(|here| (0..ports.len()).map(move |there| Path::new(here, there)));
        let ends = |path: &Path| (local.ports[path.here()], ports[path.there()]);
        let mut order: Paths = all.filter(|path| ends(path).0.may_reach(&ends(path).1)).collect();
        order.sort_by_key(|path| {
            let (here, there) = ends(path);
            // The rails of a RoCE cluster are usually subnets of their own.
            let differing = u128::from_be_bytes(here.gid.0) ^ u128::from_be_bytes(there.gid.0);
            let prefix =
                (here.kind() == GidKind::RoceV2).then(|| differing.leading_zeros().min(120) / 8);
            (Reverse(here.rate.min(there.rate)), path.here(), Reverse(prefix), path.there())
        });
        Self {
            ports,
            key,
            has_answered: false,
            is_unreachable: false,
            order,
            answered: 0,
            next_probe: 0,
            probe_pause: FIRST_PROBE_PAUSE,
            peers: 0,
        }
    }

    /// The paths whose local port is up, or all if there is none.
    pub fn candidates<'a>(&'a self, local: &'a Local) -> impl Iterator<Item = Path> + Clone + 'a {
        let are_all_down = self.order.iter().all(|path| local.is_down[path.here()]);
        self.order.iter().copied().filter(move |path| are_all_down || !local.is_down[path.here()])
    }

    pub fn max_data(&self, local: &Local, path: Option<Path>) -> u16 {
        path.map_or(u16::MAX, |path| max_data(local.ports[path.here()], self.ports[path.there()]))
    }

    pub fn works(&self, path: Path) -> bool {
        self.answered & path.bit() != 0
    }

    /// The best path that works, or else the best guess.
    pub fn best(&self, local: &Local) -> Option<Path> {
        self.candidates(local).find(|path| self.works(*path)).or(self.candidates(local).next())
    }

    pub fn has_working_path(&self, local: &Local) -> bool {
        self.best(local).is_some_and(|path| self.works(path))
    }

    /// Notes a datagram from the port `from` on `rail`.
    pub fn heard(&mut self, rail: usize, from: &PortAddress) {
        (self.has_answered, self.is_unreachable) = (true, false);
        let Some(there) = self.ports.iter().position(|port| port == from) else { return };
        let path = Path::new(rail, there);
        if !self.works(path) {
            self.answered |= path.bit();
            if !self.order.contains(&path) {
                self.order.push(path);
            }
        }
    }

    pub fn doubt(&mut self, path: Path) {
        if self.works(path) {
            self.answered &= !path.bit();
            (self.next_probe, self.probe_pause) = (0, FIRST_PROBE_PAUSE);
        }
    }

    /// The paths on which to send a copy of a datagram now, in case they are better than the best.
    pub fn take_probes(&mut self, local: &Local, now: Micros) -> Paths {
        let Some(best) =
            self.best(local).filter(|_| self.order.len() > 1 && now >= self.next_probe)
        else {
            return Paths::new();
        };
        let paths: Paths = match self.works(best) {
            true => self.candidates(local).take_while(|path| *path != best).collect(),
            // One of the peer's fast ports is on this rail's plane, so the first message need not wait.
            false => {
                let is_equal = |path: &Path| {
                    path.here() == best.here() && self.rate(local, *path) == self.rate(local, best)
                };
                self.candidates(local).skip(1).filter(is_equal).collect()
            }
        };
        if !paths.is_empty() {
            self.pause_probes(now);
        }
        paths
    }

    /// The paths that have not answered, and would give a connection more than it can have now.
    pub fn take_lane_probes(&mut self, local: &Local, now: Micros, is_new: bool) -> Paths {
        if now < self.next_probe && !is_new || self.has_best_lanes(local) {
            return Paths::new();
        }
        self.pause_probes(now);
        self.candidates(local).filter(|path| !self.works(*path)).collect()
    }

    /// Whether no further answer could make a connection faster.
    pub fn has_best_lanes(&self, local: &Local) -> bool {
        self.total_rate(local, &self.lanes(local))
            >= self.total_rate(local, &self.lanes_among(local, |_| true))
    }

    fn pause_probes(&mut self, now: Micros) {
        self.next_probe = now + Micros::from(self.probe_pause);
        self.probe_pause = (2 * self.probe_pause).min(LONGEST_PROBE_PAUSE);
    }

    pub fn may_connect(&self, local: &Local) -> bool {
        !self.lanes_among(local, |_| true).is_empty()
    }

    /// The paths of a new connection's queue pairs: the best that works, and as many more as share no
    /// port and use no standby. A bond has one for each member.
    pub fn lanes(&self, local: &Local) -> Paths {
        self.lanes_among(local, |path| self.works(path))
    }

    fn lanes_among(&self, local: &Local, is_allowed: impl Fn(Path) -> bool) -> Paths {
        let mut lanes = Paths::new();
        for path in self.candidates(local).filter(|path| is_allowed(*path)) {
            let ends = [local.ports[path.here()], self.ports[path.there()]];
            let is_apart =
                |other: &Path| other.here() != path.here() && other.there() != path.there();
            if ends.iter().all(|port| port.has(PortAddress::HAS_CONNECTIONS))
                && (lanes.is_empty()
                    || !ends.iter().any(PortAddress::is_standby) && lanes.iter().all(is_apart))
            {
                lanes.extend(std::iter::repeat_n(
                    path,
                    ends[0].bond_members().max(ends[1].bond_members()),
                ));
            }
        }
        lanes.truncate(MAX_PORTS);
        lanes
    }

    fn rate(&self, local: &Local, path: Path) -> u32 {
        // A port that does not tell its rate still counts.
        u32::from(local.ports[path.here()].rate.min(self.ports[path.there()].rate)).max(1)
    }

    pub fn total_rate(&self, local: &Local, lanes: &[Path]) -> u32 {
        lanes.chunk_by(|a, b| a == b).map(|same| self.rate(local, same[0])).sum()
    }
}

type PortsAndKey = (Box<[PortAddress]>, Option<[u8; 16]>);

/// The nodes that some peer is on.
#[derive(Default)]
pub struct Nodes {
    list: Slab<Node>,
    indices: FxHashMap<PortsAndKey, u32>,
}

impl Nodes {
    /// Counts one more peer with these ports. It keeps what is known of the paths of `before`.
    pub fn join(
        &mut self,
        local: &Local,
        ports: Box<[PortAddress]>,
        key: Option<JobKey>,
        before: Option<u32>,
    ) -> u32 {
        let entry = self.indices.entry((ports.clone(), key.map(|key| key.0)));
        let index = *entry.or_insert_with(|| self.list.insert(Node::new(local, ports, key)) as u32);
        self[index].peers += 1;
        if let Some(before) = before {
            let old = &self[before];
            let working = old.order.iter().filter(|path| old.works(**path));
            let working: Vec<_> =
                working.map(|path| (path.here(), old.ports[path.there()])).collect();
            working.iter().for_each(|(rail, port)| self[index].heard(*rail, port));
            self.leave(before);
        }
        index
    }

    pub fn leave(&mut self, index: u32) {
        self[index].peers -= 1;
        if self[index].peers == 0 {
            let Node { ports, key, .. } = self.list.remove(index as usize);
            self.indices.remove(&(ports, key.map(|key| key.0)));
        }
    }
}

impl std::ops::Index<u32> for Nodes {
    type Output = Node;

    fn index(&self, index: u32) -> &Node {
        &self.list[index as usize]
    }
}

impl std::ops::IndexMut<u32> for Nodes {
    fn index_mut(&mut self, index: u32) -> &mut Node {
        &mut self.list[index as usize]
    }
}
