//! Starting worlds.

use std::{cell::Cell, collections::BTreeMap, rc::Rc};

use twill::raw::{Clock, Comm, Engine, Parts, Threads};
use twill_bootstrap::{Answer, Command, Job, NodeMap};
use twill_transport::{Identity, JobKey, ProcessName, Transport, WorldName, settings::Settings};

use super::{Process, Program, Scheduler, Threading};
use crate::{
    Rank,
    clock::VirtualClock,
    launcher::VirtualBootstrap,
    network::{Locality, VirtualTransport},
    rank::Suspend,
};

/// Some ranks of a world: how many, their program, and its arguments.
type Part<'a> = (u32, &'a dyn Program, Vec<String>);

impl<'a> Scheduler<'a> {
    pub(super) fn serve_spawns(&mut self) -> Result<(), String> {
        loop {
            let Some((requester, commands, port)) = self.network.lock().launcher.spawns.pop_front()
            else {
                return Ok(());
            };
            let (key, tolerant) = {
                let network = self.network.lock();
                let parent = network.identities().nth(requester.0).map(|(_, it)| it.key);
                (parent, network.launcher.fault_tolerant)
            };
            let granted = |world| if tolerant { Answer::World(world) } else { Answer::Done };
            let answer =
                match commands.iter().map(|it| self.find(it)).collect::<Result<Vec<_>, _>>() {
                    Ok(parts) => self.launch(&parts, key.zip(Some(port))).map(granted)?,
                    Err(reason) => Answer::Refused(reason),
                };
            self.network.lock().answer(requester, answer);
        }
    }

    fn find(&self, command: &Command) -> Result<Part<'a>, String> {
        let name = command.program.to_string_lossy();
        let program = self.programs.get(&*name).ok_or(format!("there is no program {name:?}"))?;
        let arguments = command.arguments.iter().map(|it| it.to_string_lossy().into_owned());
        Ok((command.count, &**program, arguments.collect()))
    }

    /// Starts a job, or a world of the job that has the `parent`'s key and port.
    pub(super) fn launch(
        &mut self,
        parts: &[Part<'a>],
        parent: Option<(JobKey, String)>,
    ) -> Result<WorldName, String> {
        let size = parts.iter().map(|part| part.0).sum();
        let (settings, nodes) = (self.settings_for(size)?, self.node_map(size));
        let (world, key) = {
            let rng = &mut self.network.lock().rng;
            (WorldName::from_bits(rng.u64(..)), JobKey(rng.u128(..).to_le_bytes()))
        };
        let (key, parent_port) = parent.map_or((key, None), |(key, port)| (key, Some(port)));
        let of_each_rank =
            (0..).zip(parts).flat_map(|(index, part)| (0..part.0).map(move |_| (index, part)));
        for (rank, (program, part)) in (0..).zip(of_each_rank) {
            let identity = Identity { name: ProcessName::new(world, rank), key };
            let (nodes, parent_port) = (nodes.clone(), parent_port.clone());
            let job = Job { identity, size, program, universe_size: None, nodes, parent_port };
            self.start(job, settings.clone(), part).map_err(|error| error.to_string())?;
        }
        self.worlds += 1;
        Ok(world)
    }

    fn start(&mut self, job: Job, settings: Settings, part: &Part<'a>) -> twill::Result<()> {
        let (network, rank) = (|| self.network.clone(), job.identity.name.rank());
        let node = self.layout.node_of(rank);
        let pid = self.network.lock().add_host(job.identity, node);
        let open = |locality| -> Box<dyn Transport> {
            Box::new(VirtualTransport::new(network(), pid, locality))
        };
        let (clock, threads): (Box<dyn Clock>, _) = match self.threading {
            Threading::None => (Box::new(VirtualClock(network())), Threads::OneAtATime),
            #[cfg(shuttle)]
            Threading::AnySecondThread => {
                (Box::new(crate::clock::SteppingClock::new(network(), pid)), Threads::Concurrent)
            }
            #[cfg(shuttle)]
            Threading::ProgressThread(level) => {
                (Box::new(crate::clock::SteppingClock::new(network(), pid)), level)
            }
        };
        let fallback = self.network.lock().conditions.fallback.as_ref().map(|_| Locality::Fallback);
        let (localities, warned) = ([Locality::Node, Locality::Cluster], network());
        let parts = Parts {
            bootstrap: Box::new(VirtualBootstrap { network: network(), pid, job }),
            transports: localities.into_iter().chain(fallback).map(open).collect(),
            clock,
            settings,
            warn: Box::new(move |_, _, warning| warned.lock().warnings.push(warning.to_string())),
        };
        // SAFETY: a program has threads of its own only where its engine is concurrent.
        let new = || unsafe { Engine::new(parts, threads) };
        #[cfg(shuttle)]
        let new = || twill_preempt::thread::with_locals_of(pid, new);
        let engine = new()?;
        let (suspend, world) = (Rc::new(Cell::new(Suspend::Nothing)), Comm::world(&engine)?);
        let (_, program, arguments) = part.clone();
        let (seed, step) = (self.seed, Rc::<Cell<_>>::default());
        let pending_fault = Rc::<Cell<_>>::default();
        let program = program.start(Rank {
            world,
            seed,
            node,
            arguments,
            suspend: suspend.clone(),
            step: step.clone(),
            pending_fault: pending_fault.clone(),
        });
        let name = match self.worlds {
            0 => format!("rank {rank}"),
            world => format!("rank {rank} of world {world}"),
        };
        self.processes.push(Process {
            name,
            engine,
            program: Some(program),
            suspend,
            step,
            pending_fault,
            asleep: true,
            busy_turns: 0,
            alarm: 0,
        });
        let longest = self.network.lock().conditions.launcher_delay;
        self.grant_turn(pid, longest);
        Ok(())
    }

    fn settings_for(&self, size: u32) -> Result<Settings, String> {
        let credit = self.network.lock().conditions.credit;
        let budget = credit.map(|credit| {
            ("TWILL_UNEXPECTED_BUDGET".into(), (credit * u64::from(size)).to_string())
        });
        Settings::from_vars(budget.into_iter().chain(self.settings.iter().cloned()))
            .map_err(|error| error.to_string())
    }

    /// A launcher numbers a world's nodes from 0, in the order of their first ranks.
    fn node_map(&self, size: u32) -> NodeMap {
        let mut numbers = BTreeMap::new();
        let number = |rank| {
            let next = numbers.len() as u32;
            *numbers.entry(self.layout.node_of(rank)).or_insert(next)
        };
        NodeMap::repeating((0..size).map(number).collect())
    }
}
