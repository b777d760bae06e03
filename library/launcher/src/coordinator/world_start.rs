//! Making a world, and starting it once its hosts are ready.

use std::time::Instant;

use twill_bootstrap::{
    WorldIdentity,
    pmi::{MAPPING_KEY, mapping},
};

use super::{
    Action, Coordinator,
    world::{Phase, Rank, World},
};
use crate::{
    Input, Order, Position, ProcessId, Program,
    placement::{Origin, Process},
};

impl Coordinator {
    /// Makes a world, and connects to its hosts.
    pub(super) fn create_world(
        &mut self,
        programs: Vec<Program>,
        origin: Origin,
    ) -> Result<u32, String> {
        let mut world = World::new(programs, origin);
        let identity = WorldIdentity::random().map_err(|error| error.0)?;
        world.set_identity(WorldIdentity { key: self.key, ..identity });
        if origin == Origin::Launched && self.cluster.plan.needs_topology() {
            let candidates = self.cluster.candidates(&world.programs);
            world.hosts = candidates.into_iter().map(|host| (host, Vec::new())).collect();
        } else {
            self.map_ranks(&mut world)?;
        }
        for &host in world.hosts.keys() {
            world.awaited.extend(self.cluster.node(host).is_none().then_some(host));
            if self.cluster.needs_connection(host) {
                self.actions.push_back(Action::Connect(host, self.cluster.name(host).into()));
            }
        }
        let number = self.next_world;
        self.next_world += 1;
        self.forget_old_worlds();
        self.world_names.push((number, identity.world));
        self.worlds.insert(number, world);
        Ok(number)
    }

    fn map_ranks(&mut self, world: &mut World) -> Result<(), String> {
        let running = self.worlds.values().flat_map(World::living).map(|rank| rank.host);
        let processes = self.cluster.map(&world.programs, world.origin, running)?;
        world.set_ranks(processes.into_iter().map(Rank::from).collect());
        Ok(())
    }

    pub(super) fn start_worlds(&mut self, now: Instant) {
        let is_due = |world: &World| world.phase == Phase::Waiting && world.awaited.is_empty();
        let due: Vec<u32> = self.worlds.iter().filter(|it| is_due(it.1)).map(|it| *it.0).collect();
        for number in due {
            let Some(mut world) = self.worlds.remove(&number) else { continue };
            let placed = self.place(&mut world);
            self.worlds.insert(number, world);
            match placed {
                Ok(()) => self.start_world(number),
                Err(reason) => self.fail(number, 1, reason, now),
            }
        }
    }

    /// Does what needs the hosts' topology.
    fn place(&mut self, world: &mut World) -> Result<(), String> {
        if world.ranks.is_empty() {
            self.map_ranks(world)?;
        }
        let process = |rank: &Rank| Process::new(rank.host, rank.program);
        let mut processes: Vec<_> = world.ranks.iter().map(process).collect();
        let started = self.worlds.values().filter(|other| other.phase != Phase::Waiting);
        let running = started.flat_map(World::living).map(|rank| (rank.host, &rank.cpus[..]));
        self.cluster.bind(&mut processes, world.origin, running)?;
        if world.origin == Origin::Launched {
            self.cluster.rank(&mut processes);
        }
        world.set_ranks(processes.into_iter().map(Rank::from).collect());
        Ok(())
    }

    fn start_world(&mut self, number: u32) {
        if self.cluster.plan.show_bindings {
            self.show_bindings(number);
        }
        if self.cluster.plan.is_dry_run {
            return self.worlds.clear();
        }
        let Self { worlds, cluster, actions, input, .. } = self;
        let world = worlds.get_mut(&number).expect("it was just placed");
        world.phase = Phase::Running;
        let nodes = mapping::renumber(world.ranks.iter().map(|rank| cluster.node(rank.host)));
        world.values.insert(MAPPING_KEY.into(), mapping::format(&nodes));
        let (mut totals, mut started) = (vec![0; world.hosts.len()], vec![0; world.hosts.len()]);
        nodes.iter().for_each(|&node| totals[node as usize] += 1);
        let is_spawned = world.origin == Origin::Spawned;
        for ((index, rank), &node) in (0..).zip(&world.ranks).zip(&nodes) {
            let (local_rank, local_size) = (started[node as usize], totals[node as usize]);
            started[node as usize] += 1;
            let reads = !is_spawned && cluster.plan.readers.contains(index);
            let inherits = cluster.plan.inherits.get(&rank.program).filter(|_| !is_spawned);
            let start = Order::Start {
                id: ProcessId { world: number, rank: index },
                launch: Box::new(world.programs[rank.program].launch.clone()),
                position: Position { size: nodes.len() as u32, local_rank, local_size, is_spawned },
                inherits: inherits.cloned().unwrap_or_default(),
                cpus: rank.cpus.clone(),
                input: if reads { input(cluster.name(rank.host)) } else { Input::Nothing },
            };
            actions.push_back(Action::Order(rank.host, start));
        }
    }

    fn show_bindings(&mut self, world: u32) {
        for (rank, state) in (0..).zip(&self.worlds[&world].ranks) {
            let who = self.describe(ProcessId { world, rank });
            let line = format!("{who}: {}", self.cluster.describe_binding(state.host, &state.cpus));
            self.actions.push_back(Action::Print(line));
        }
    }
}

impl From<Process> for Rank {
    fn from(Process { host, program, cpus, .. }: Process) -> Self {
        Self { cpus, ..Self::new(host, program) }
    }
}
