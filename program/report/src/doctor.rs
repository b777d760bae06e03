//! The report of `twill doctor`: one node, or the differences among several.

use std::{cmp::Reverse, collections::BTreeSet, net::IpAddr};

use serde::{Deserialize, Serialize};
use twill_transport::{
    Kind,
    settings::{self, Settings},
};
use twill_transport_verbs::{
    device::{Gid, GidKind, PartitionKey},
    select::may_reach,
};

use crate::{
    Device, Node, Port, Problem, ReadError, Severity, describe,
    show::{
        count, grouped, hosts,
        table::{self, Cell, Table, Tone, row},
    },
    stored,
};

pub(crate) const FORMAT: &str = "twill-doctor";

/// One run of `twill doctor`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Diagnosis {
    /// The nodes that were inspected.
    pub nodes: Vec<Node>,
}

impl Diagnosis {
    /// Compares the nodes, and adds a problem to each that differs from the majority.
    pub fn new(mut nodes: Vec<Node>) -> Self {
        for rule in RULES {
            rule.apply(&mut nodes);
        }
        find_unreachable(&mut nodes);
        Self { nodes }
    }

    /// Whether every node answered and has no error. It may have warnings.
    pub fn has_no_errors(&self) -> bool {
        self.count(Severity::Error) == 0
    }

    /// Serializes it.
    pub fn to_json(&self) -> String {
        stored::write(FORMAT, self)
    }

    /// Reads what [`Self::to_json`] wrote in this or any earlier release.
    pub fn from_json(text: &str) -> Result<Self, ReadError> {
        stored::read(FORMAT, text)
    }

    /// As text for a terminal: one node in full, or what several share and where they differ.
    pub fn to_table(&self) -> String {
        let tables = match &self.nodes[..] {
            [only] => only.tables(),
            nodes => {
                let (same, different) = fact_tables(nodes);
                vec![same, different, describe::tuning_table(nodes)]
            }
        };
        table::text(tables.into_iter().chain([problem_table(&self.nodes)])) + &self.tally() + "\n"
    }

    fn count(&self, severity: Severity) -> usize {
        self.nodes.iter().flat_map(problems).filter(|it| it.severity == severity).count()
    }

    pub(crate) fn tally(&self) -> String {
        let [errors, warnings] = [Severity::Error, Severity::Warning].map(|it| self.count(it));
        let nodes = count(self.nodes.len(), "node");
        format!("{} and {} on {nodes}", count(errors, "error"), count(warnings, "warning"))
    }
}

/// Something in which the nodes of one job should agree.
struct Rule {
    what: &'static str,
    of: fn(&Node) -> Option<String>,
    severity: Severity,
    remedy: &'static str,
}

const RULES: [Rule; 8] = [
    Rule {
        what: "Twill's version",
        of: |node| Some(node.version.clone()),
        severity: Severity::Error,
        remedy: "install one version on all nodes",
    },
    Rule {
        what: "the transport between nodes",
        of: |node| node.between_nodes.clone(),
        severity: Severity::Warning,
        remedy: "pairs that do not both have verbs use TCP; give every node a working RDMA port",
    },
    Rule {
        what: "the kind of address",
        of: |node| first_used(node).and_then(|(_, port)| port.address_kind()),
        severity: Severity::Warning,
        remedy: "give the ports one kind of address, or choose ports with TWILL_VERBS_PORTS and \
                 TWILL_VERBS_GID_INDEX",
    },
    Rule {
        what: "the partition",
        of: |node| {
            let keys = node.used_ports().filter_map(|(_, port)| port.partition_key);
            let names = keys.map(|key| format!("{:#06x}", PartitionKey(key).partition()));
            names.collect::<BTreeSet<_>>().into_iter().reduce(|all, next| all + " and " + &next)
        },
        severity: Severity::Warning,
        remedy: "name one that all nodes are in with TWILL_VERBS_PARTITION, or add the ports to one \
                 in the subnet manager",
    },
    Rule {
        what: "the number of ports in use",
        of: |node| first_used(node).map(|_| node.used_ports().count().to_string()),
        severity: Severity::Warning,
        remedy: "a pair stripes only over what both have; check the other ports and their cables",
    },
    Rule {
        what: "the port's rate",
        of: |node| {
            let (_, port) = first_used(node)?;
            let members = port.bond_members.map(|members| format!("{members} x "));
            Some(members.unwrap_or_default() + &port.rate())
        },
        severity: Severity::Warning,
        remedy: "check the cable and the switch port of the slower nodes",
    },
    Rule {
        what: "the MTU",
        of: |node| first_used(node).map(|(_, port)| port.mtu.to_string()),
        severity: Severity::Warning,
        remedy: "a pair uses the smaller one; set one MTU on all nodes and switches",
    },
    Rule {
        what: "the firmware",
        of: |node| first_used(node).map(|(device, _)| device.firmware.clone()),
        severity: Severity::Warning,
        remedy: "put one version on all adapters of a model",
    },
];

fn first_used(node: &Node) -> Option<(&Device, &Port)> {
    node.used_ports().next()
}

impl Rule {
    fn apply(&self, nodes: &mut [Node]) {
        let values = answered(nodes).filter_map(|(index, node)| Some(((self.of)(node)?, index)));
        let values = commonest_first(values);
        let Some(((usual, most), odd)) = values.split_first() else { return };
        let usual = format!("{usual} on {}", count(most.len(), "other node"));
        for (value, indices) in odd {
            let found = format!("{} is {value}, but {usual}", self.what);
            let problem = Problem { severity: self.severity, found, remedy: self.remedy.into() };
            indices.iter().for_each(|&index| nodes[index].problems.push(problem.clone()));
        }
    }
}

/// What decides whether an opened port may reach another. The host's part of its GID does not.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Network {
    kind: usize,
    prefix: [u8; 16],
    key: u16,
    is_standby: bool,
}

impl Network {
    const KINDS: [GidKind; 3] = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2];

    fn of(port: &Port) -> Option<Self> {
        let gid = port.gids.iter().find(|gid| Some(gid.index) == port.gid_index)?;
        let kind = Self::KINDS.iter().position(|kind| kind.to_string() == gid.kind)?;
        let prefix = match gid.address.parse().ok()? {
            IpAddr::V4(_) => 0xffff << 32,
            IpAddr::V6(ip) if Self::KINDS[kind] == GidKind::InfiniBand => ip.to_bits() >> 64 << 64,
            IpAddr::V6(_) => 0,
        };
        let (prefix, key) = (prefix.to_be_bytes(), port.partition_key?);
        Some(Self { kind, prefix, key, is_standby: port.standby })
    }

    fn may_reach(&self, other: &Self) -> bool {
        let parts = |it: &Self| (Self::KINDS[it.kind], Gid(it.prefix), PartitionKey(it.key));
        may_reach(parts(self), parts(other))
    }
}

/// Adds a problem where two nodes have verbs and cannot use it, or only a standby. It goes to the
/// node that has fewer like it.
fn find_unreachable(nodes: &mut [Node]) {
    let networks = answered(nodes).filter_map(|(index, node)| {
        let all = node.opened_ports().map(|(_, port)| Network::of(port));
        Some((all.collect::<Option<BTreeSet<_>>>().filter(|all| !all.is_empty())?, index))
    });
    let groups = commonest_first(networks);
    for (place, (own, indices)) in groups.iter().enumerate() {
        let (mut unreached, mut by_standby) = (0, 0);
        for (others, holders) in &groups[..=place] {
            let paths = own.iter().flat_map(|here| others.iter().map(move |there| (here, there)));
            let paths = paths.filter(|(here, there)| here.may_reach(there));
            let peers = holders.len() - usize::from(others == own);
            match paths.map(|(here, there)| here.is_standby || there.is_standby).min() {
                None => unreached += peers,
                Some(true) => by_standby += peers,
                Some(false) => {}
            }
        }
        for &index in indices {
            let node = &mut nodes[index];
            let set = node.settings.iter().filter(|(name, _)| *name == "TWILL_TRANSPORTS");
            let allowed = Settings::from_vars(set).unwrap_or_default().get(&settings::TRANSPORTS);
            let without_verbs = match allowed.is_none_or(|it| it.contains(&Kind::Tcp)) {
                true => (Severity::Warning, "use TCP"),
                false => (Severity::Error, "have no transport"),
            };
            let standby = (Severity::Warning, "use a standby port");
            for (peers, (severity, effect)) in [(unreached, without_verbs), (by_standby, standby)] {
                node.problems.extend((peers > 0).then(|| {
                    Problem {
                        severity,
                        found: format!("its pairs with {} {effect}", count(peers, "other node")),
                        remedy:
                            "give the fastest ports one kind of address, one InfiniBand subnet \
                             prefix, and full membership of one partition"
                                .into(),
                    }
                }));
            }
        }
    }
}

fn answered(nodes: &[Node]) -> impl Iterator<Item = (usize, &Node)> {
    nodes.iter().enumerate().filter(|(_, node)| node.unreachable.is_none())
}

fn commonest_first<K: Ord + Clone, V>(values: impl Iterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut values = grouped(values);
    values.sort_by_key(|(_, holders)| Reverse(holders.len()));
    values
}

fn problems(node: &Node) -> impl Iterator<Item = Problem> {
    let unreachable = node.unreachable.iter().map(|why| Problem {
        severity: Severity::Error,
        found: format!("no answer: {why}"),
        remedy: "check that the node is up, that the login works, and that Twill is at the same \
                 path there"
            .into(),
    });
    unreachable.chain(node.problems.iter().cloned())
}

/// Each problem once, with the nodes that have it, and its remedy beneath.
pub(crate) fn problem_table(nodes: &[Node]) -> Table {
    let all = nodes.iter().flat_map(|node| {
        problems(node).map(|it| ((it.severity, it.found, it.remedy), node.host.as_str()))
    });
    let mut all = grouped(all);
    all.sort_by_key(|((severity, ..), _)| *severity);
    let rows = all.into_iter().flat_map(|((severity, found, remedy), names)| {
        let severity = match severity {
            Severity::Error => Cell::from("error").toned(Tone::Bad),
            Severity::Warning => Cell::from("warning").toned(Tone::Warning),
        };
        let on = if nodes.len() > 1 { hosts::fold(names) } else { String::new() };
        [row![severity, on, found], row!["", "", format!("remedy: {remedy}")]]
    });
    Table::list("Problems", rows)
}

/// Each fact with its values, the commonest first, and the hosts that have each.
type FactValues<'a> = (String, Vec<(String, Vec<&'a str>)>);

fn tally(nodes: &[Node]) -> Vec<FactValues<'_>> {
    let facts = answered(nodes).flat_map(|(index, node)| {
        node.facts().into_iter().map(move |(name, value)| (name, (value, index)))
    });
    let facts = grouped(facts).into_iter().map(|(name, mut values)| {
        let have: BTreeSet<_> = values.iter().map(|(_, index)| *index).collect();
        let lack = answered(nodes).filter(|(index, _)| !have.contains(index));
        values.extend(lack.map(|(index, _)| ("none".into(), index)));
        let values = values.into_iter().map(|(value, index)| (value, nodes[index].host.as_str()));
        (name, commonest_first(values))
    });
    facts.collect()
}

/// What the nodes share, and where they differ.
pub(crate) fn fact_tables(nodes: &[Node]) -> (Table, Table) {
    let (mut same, mut different) = (Vec::new(), Vec::new());
    for (name, values) in tally(nodes) {
        if let [(value, _)] = &values[..] {
            same.push(row![name, value]);
            continue;
        }
        for (place, (value, names)) in values.into_iter().enumerate() {
            let (name, tone) = if place == 0 { (&*name, Tone::Plain) } else { ("", Tone::Warning) };
            different.push(row![name, Cell::from(value).toned(tone), hosts::fold(names)]);
        }
    }
    let all = hosts::fold(answered(nodes).map(|(_, node)| node.host.as_str()));
    (Table::list(&format!("The same on {all}"), same), Table::list("Where nodes differ", different))
}

/// The facts of all the nodes, one line each.
pub(crate) fn merged_facts(nodes: &[Node]) -> Vec<(String, String)> {
    let facts = tally(nodes).into_iter().map(|(name, values)| {
        let values = values.into_iter().enumerate().map(|(place, (value, names))| match place {
            0 => value,
            _ => format!("{value} on {}", hosts::fold(names)),
        });
        (name, values.collect::<Vec<_>>().join("; "))
    });
    let all = hosts::fold(answered(nodes).map(|(_, node)| node.host.as_str()));
    [("nodes that answered".into(), all)].into_iter().chain(facts).collect()
}
