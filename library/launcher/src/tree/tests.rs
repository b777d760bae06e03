//! Whole jobs in one thread: a coordinator, the root and a relay for each host, joined by queues
//! that deliver in a random order. Each rank is a script of PMI requests.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    time::{Duration, Instant},
};

use twill_bootstrap::pmi::{address_key, wire::Line};
use twill_transport::{JobKey, settings::Settings};

use super::*;
use crate::{
    Action, Coordinator, Exit, HostId, Input, Machine, Plan, ProcessId, Program, Slots, Stream,
};

/// How many lines each rank prints.
const LINES: usize = 3;

struct Link {
    parent: Option<HostId>,
    agent: AgentId,
    host: HostId,
    down: VecDeque<Down>,
    up: VecDeque<Result<Up, LinkEvent>>,
    is_cut: bool,
}

struct Node {
    relay: Relay,
    /// The index of the link to its parent.
    link: usize,
    is_adoptable: bool,
    /// Each rank's requests, of which the first has been sent.
    ranks: BTreeMap<ProcessId, VecDeque<String>>,
}

/// The work of the root.
#[derive(Debug, Default)]
struct Counts {
    links: usize,
    messages: usize,
    bytes: usize,
    lookups: usize,
}

struct Simulation {
    coordinator: Coordinator,
    root: Root,
    is_fault_tolerant: bool,
    /// How many addresses each rank looks up.
    peers: u32,
    nodes: HashMap<HostId, Node>,
    links: Vec<Link>,
    /// The links that their parents hold.
    open: HashMap<Option<HostId>, BTreeMap<AgentId, usize>>,
    /// A link and a direction, for each message in flight. `true` is down.
    in_flight: Vec<(usize, bool)>,
    random: fastrand::Rng,
    now: Instant,
    counts: Counts,
    output: BTreeMap<u32, Vec<u8>>,
    lost: BTreeSet<HostId>,
    has_exchanged: bool,
}

impl Simulation {
    fn new(hosts: u32, each: u32, fanout: usize, is_fault_tolerant: bool, seed: u64) -> Self {
        let slots = (0..hosts).map(|index| Slots { host: format!("n{index}"), count: each });
        let plan =
            Plan { hosts: slots.collect(), fault_tolerant: is_fault_tolerant, ..Plan::default() };
        let mut coordinator = Coordinator::new(plan, JobKey([0; 16]), &Settings::default());
        let program =
            Program { launch: Default::default(), count: hosts * each, hosts: Vec::new() };
        coordinator.launch(vec![program], |_| Input::Nothing).unwrap();
        let (nodes, links, open, in_flight, counts, output, lost) = Default::default();
        let root = Root::new(fanout, is_fault_tolerant.then_some(Duration::from_secs(10)));
        let (random, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let mut simulation = Self {
            coordinator,
            root,
            is_fault_tolerant,
            peers: 2,
            nodes,
            links,
            open,
            in_flight,
            random,
            now,
            counts,
            output,
            lost,
            has_exchanged: false,
        };
        simulation.run_root();
        simulation
    }

    /// Delivers one message, or lets time pass. Returns whether there was anything to do.
    fn step(&mut self) -> bool {
        if self.in_flight.is_empty() {
            let Some(due) = self.root.deadline().or(self.coordinator.deadline()) else {
                return false;
            };
            self.now = due;
            self.root.tick(due);
            self.coordinator.tick(due);
            self.run_root();
            return true;
        }
        let (index, is_down) =
            self.in_flight.swap_remove(self.random.usize(..self.in_flight.len()));
        let Link { parent, agent, host, down, up, is_cut } = &mut self.links[index];
        let (parent, agent, host) = (*parent, *agent, *host);
        if is_down {
            if let Some((message, node)) = down.pop_front().zip(self.nodes.get_mut(&host))
                && node.link == index
                && !*is_cut
            {
                node.relay.receive_from_parent(message);
                self.run_node(host);
            }
        } else if let Some(arrival) = up.pop_front()
            && let Some(held) =
                self.open.get_mut(&parent).filter(|it| it.get(&agent) == Some(&index))
        {
            if matches!(arrival, Err(LinkEvent::Lost(..))) {
                held.remove(&agent);
            }
            self.arrive(parent, agent, arrival);
        }
        true
    }

    fn arrive(&mut self, parent: Option<HostId>, child: AgentId, arrival: Result<Up, LinkEvent>) {
        match (parent.and_then(|host| self.nodes.get_mut(&host)), arrival) {
            (Some(node), Ok(message)) => node.relay.receive_from_child(child, message),
            (Some(node), Err(event)) => node.relay.push(Event::Link(child, event)),
            (None, Ok(message)) => {
                self.count(&message);
                self.root.receive(child, message, self.now);
            }
            (None, Err(event)) => self.root.handle_link(None, child, event, self.now),
        }
        match parent {
            Some(host) => self.run_node(host),
            None => self.run_root(),
        }
    }

    fn count(&mut self, message: &impl Serialize) {
        self.counts.messages += 1;
        self.counts.bytes += postcard::to_stdvec(message).unwrap().len();
    }

    fn run_root(&mut self) {
        loop {
            while let Some(action) = self.coordinator.next_action() {
                match action {
                    Action::Connect(host, _) => self.root.add(
                        host,
                        Some(Contact::Command(vec![host.to_string().into()])),
                        false,
                    ),
                    Action::Order(host, order) => self.root.order(host, order),
                    Action::Broadcast(order) => self.root.broadcast(order),
                    Action::Print(_) => {}
                }
            }
            let action = self.root.next_action().or_else(|| {
                self.root.flush();
                self.root.next_action()
            });
            match action {
                None => return,
                Some(RootAction::Link(action)) => self.perform(None, action),
                Some(RootAction::Report(_, Report::Output(id, _, bytes))) => {
                    self.output.entry(id.rank).or_default().extend(bytes)
                }
                Some(RootAction::Report(host, report)) => {
                    self.coordinator.report(host, report, self.now)
                }
                Some(RootAction::Lost(host, reason)) => {
                    let has_ranks = self.nodes.get(&host).is_some_and(|it| !it.ranks.is_empty());
                    assert!(
                        !has_ranks || !self.is_fault_tolerant,
                        "host {host} runs, and is said to be lost"
                    );
                    self.lost.insert(host);
                    self.coordinator.host_lost(host, &reason, self.now);
                }
                Some(RootAction::LookUp(child, lookup)) => {
                    self.counts.lookups += 1;
                    let value =
                        self.coordinator.look_up(lookup.world, &Line(lookup.request.clone()));
                    self.root.answer(child, lookup, value);
                }
                Some(RootAction::StartsDirectly(..)) => {}
            }
        }
    }

    fn run_node(&mut self, host: HostId) {
        while let Some(node) = self.nodes.get_mut(&host) {
            let action = node.relay.next_action().or_else(|| {
                node.relay.flush();
                node.relay.next_action()
            });
            let link = node.link;
            match action {
                None => return,
                Some(RelayAction::SendUp(message)) => self.send_up(link, Ok(message)),
                Some(RelayAction::Link(action)) => self.perform(Some(host), action),
                Some(RelayAction::Execute(order)) => self.execute(host, order),
            }
        }
    }

    fn send_up(&mut self, link: usize, arrival: Result<Up, LinkEvent>) {
        self.links[link].up.push_back(arrival);
        self.in_flight.push((link, false));
    }

    fn perform(&mut self, parent: Option<HostId>, action: LinkAction) {
        let open = self.open.entry(parent).or_default();
        let (links, message): (Vec<usize>, _) = match action {
            LinkAction::Open(agent, contact, purpose) => {
                return self.open_link(parent, agent, contact, purpose);
            }
            LinkAction::Release(agent) => {
                open.remove(&agent);
                return;
            }
            LinkAction::Send(agent, message) => {
                (open.get(&agent).copied().into_iter().collect(), message)
            }
            LinkAction::SendToAll(message) => (open.values().copied().collect(), message),
        };
        for link in links {
            if parent.is_none() {
                self.count(&message);
            }
            self.links[link].down.push_back(message.clone());
            self.in_flight.push((link, true));
        }
    }

    fn open_link(
        &mut self,
        parent: Option<HostId>,
        agent: AgentId,
        contact: Contact,
        purpose: Purpose,
    ) {
        let Contact::Command(words) = contact else { panic!("{contact:?}") };
        let (host, link) = (words[0].to_str().unwrap().parse().unwrap(), self.links.len());
        self.links.push(Link {
            parent,
            agent,
            host,
            down: VecDeque::new(),
            up: VecDeque::new(),
            is_cut: false,
        });
        self.open.entry(parent).or_default().insert(agent, link);
        self.counts.links = self.counts.links.max(self.open[&None].len());
        match (purpose, self.nodes.get_mut(&host)) {
            (Purpose::Start { is_adoptable }, _) => {
                let mut relay = Relay::new(agent, true, self.is_fault_tolerant);
                relay.push(Event::Started(is_adoptable.then(String::new)));
                relay.report(Report::Ready(Machine {
                    kernel: host.to_string(),
                    ..Machine::default()
                }));
                self.nodes.insert(host, Node { relay, link, is_adoptable, ranks: BTreeMap::new() });
            }
            (Purpose::Adopt(_), Some(node)) => {
                assert!(node.is_adoptable);
                node.relay.push(Event::Adopted);
                let old = std::mem::replace(&mut node.link, link);
                self.cut(old, Loss::Broken);
            }
            (Purpose::Adopt(_), None) => self.cut(link, Loss::Ended),
        }
        self.run_node(host);
    }

    /// Breaks a link, which loses some of what is in it.
    fn cut(&mut self, link: usize, loss: Loss) {
        let Link { up, is_cut, .. } = &mut self.links[link];
        *is_cut = true;
        up.truncate(self.random.usize(..=up.len()));
        self.send_up(link, Err(LinkEvent::Lost(loss, "cut".into())));
    }

    fn kill(&mut self, host: HostId) {
        if let Some(node) = self.nodes.remove(&host) {
            self.open.remove(&Some(host));
            self.cut(node.link, Loss::Broken);
        }
    }

    fn execute(&mut self, host: HostId, order: Order) {
        let Node { relay, ranks, .. } = self.nodes.get_mut(&host).unwrap();
        let id = match order {
            Order::Start { id, position, .. } => {
                let own = format!("put key={} value={}", address_key(id.rank), id.rank);
                let start = [
                    "init",
                    "get_my_kvsname",
                    "get key=PMI_process_mapping",
                    &own,
                    "barrier_in",
                    "twill_watch",
                ];
                let peers = (1..=self.peers)
                    .map(|it| format!("get key={}", address_key((id.rank + it) % position.size)));
                let end = ["get_appnum"; LINES].into_iter().chain(["barrier_in", "finalize"]);
                let script =
                    start.into_iter().map(Into::into).chain(peers).chain(end.map(Into::into));
                assert!(ranks.insert(id, script.collect()).is_none());
                id
            }
            Order::Reply(_, reply) if reply.starts_with("cmd=twill_died") => return,
            Order::Reply(id, reply) => {
                let Some(script) = ranks.get_mut(&id) else { return };
                let request = script.pop_front().unwrap();
                if let Some(peer) = request.strip_prefix("get key=twill-address-") {
                    assert_eq!(Line(reply).get("value"), Some(peer));
                    self.has_exchanged = true;
                } else if request == "get_appnum" {
                    assert!(reply.starts_with("cmd=appnum"), "{reply}");
                    relay.report(Report::Output(id, Stream::Out, vec![script.len() as u8]));
                }
                id
            }
            Order::Signal(id, signal) if ranks.remove(&id).is_some() => {
                relay.report(Report::Exited(id, Exit::Signal(signal)));
                return relay.report(Report::Closed(id));
            }
            _ => return,
        };
        match ranks[&id].front() {
            Some(request) => relay.report(Report::Request(id, format!("cmd={request}"))),
            None => {
                ranks.remove(&id);
                relay.report(Report::Exited(id, Exit::Status(0)));
                relay.report(Report::Closed(id));
            }
        }
    }

    fn finish(&mut self) -> Option<u8> {
        while self.step() {}
        self.coordinator.outcome()
    }

    /// Whether every line of `rank` has arrived once, and in order.
    fn has_output_of(&self, rank: u32) -> bool {
        self.output.get(&rank).is_some_and(|it| it.iter().copied().eq((2..2 + LINES as u8).rev()))
    }
}

fn counts_of(hosts: u32, each: u32, peers: u32) -> Counts {
    let mut job = Simulation::new(hosts, each, 32, false, 1);
    job.peers = peers;
    assert_eq!(job.finish(), Some(0));
    assert!((0..hosts * each).all(|rank| job.has_output_of(rank)));
    println!("{hosts} hosts of {each} ranks, {peers} lookups each: {:?}", job.counts);
    job.counts
}

#[test]
fn on_ten_thousand_hosts_the_root_has_32_links_and_the_same_work_for_each_rank() {
    let (small, large) = (counts_of(1000, 1, 2), counts_of(10_000, 1, 2));
    assert_eq!((small.links, large.links), (32, 32));
    assert!(large.messages <= 10 * small.messages && large.bytes <= 11 * small.bytes);
}

#[test]
#[ignore = "takes minutes and gigabytes, even when optimized"]
fn a_million_ranks_start_on_ten_thousand_hosts() {
    assert_eq!(counts_of(10_000, 100, 2).links, 32);
}

#[test]
fn the_root_gives_each_value_to_a_child_once_however_many_ranks_look_it_up() {
    let (hosts, each) = (128, 2);
    let counts = counts_of(hosts, each, hosts * each);
    assert_eq!(counts.lookups as u32, 32 * (hosts * each + 2));
}

#[test]
fn a_job_has_more_than_65536_ranks() {
    let mut job = Simulation::new(17, 4000, 32, false, 1);
    while job.nodes.values().map(|node| node.ranks.len()).sum::<usize>() < 68_000 {
        assert!(job.step());
    }
    assert!(job.nodes[&16].ranks.contains_key(&ProcessId { world: 0, rank: 67_999 }));
}

#[test]
fn an_agent_that_dies_takes_only_its_own_ranks_from_a_fault_tolerant_job() {
    let mut killed_parents = 0;
    for seed in 0..300 {
        let mut job = Simulation::new(14, 2, 2, true, seed);
        while !job.has_exchanged {
            assert!(job.step());
        }
        let mut killed = BTreeSet::new();
        for _ in 0..4 {
            (0..job.random.usize(..150)).for_each(|_| _ = job.step());
            let host = job.random.usize(..14);
            let Some(&Node { link, is_adoptable, .. }) = job.nodes.get(&host) else { continue };
            match job.random.u8(..4) {
                0 => job.send_up(link, Err(LinkEvent::Late)),
                1 if is_adoptable => job.cut(link, Loss::Broken),
                _ => {
                    killed_parents +=
                        usize::from(job.open.get(&Some(host)).is_some_and(|it| !it.is_empty()));
                    killed.insert(host);
                    job.kill(host);
                }
            }
        }
        assert_eq!(job.finish(), Some(0), "seed {seed}");
        assert_eq!(job.lost, killed, "seed {seed}");
        let mut survivors = (0..28).filter(|rank| !killed.contains(&(*rank as usize / 2)));
        assert!(survivors.all(|rank| job.has_output_of(rank)), "seed {seed}");
    }
    assert!(killed_parents > 100);
}

#[test]
fn any_other_job_ends_when_an_agent_dies_at_any_time() {
    for seed in 0..300 {
        let mut job = Simulation::new(14, 1, 2, false, seed);
        (0..job.random.usize(..400)).for_each(|_| _ = job.step());
        let host = job.random.usize(..14);
        job.kill(host);
        // One that has not reported yet is started again.
        let status = job.finish();
        assert_eq!(status, Some(job.lost.contains(&host).into()), "seed {seed}");
    }
}

#[test]
fn a_host_that_no_new_parent_reaches_is_lost_only_once_its_lease_has_run_out() {
    let mut job = Simulation::new(3, 1, 1, true, 1);
    while !job.has_exchanged {
        assert!(job.step());
    }
    let (link, start) = (job.nodes.remove(&1).unwrap().link, job.now);
    job.open.remove(&Some(1));
    job.cut(link, Loss::Unreached);
    while job.lost.is_empty() {
        assert!(job.step());
    }
    assert_eq!((job.now - start).as_secs(), 10);
    assert_eq!((job.finish(), job.lost), (Some(0), [1].into()));
}
