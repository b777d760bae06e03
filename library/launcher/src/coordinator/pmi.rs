//! The PMI-1 server. Flux RFC 13 has the grammar, under "Protocol Definition".

use std::{ffi::OsString, time::Instant};

use twill_bootstrap::{
    Command, abort_message,
    pmi::{
        PARENT_KEY,
        wire::{Line, encode},
    },
};
use twill_transport::ProcessName;

use super::{Action, Coordinator, world::State};
use crate::{Order, ProcessId, Program, placement::Origin};

/// A reply that carries only success or failure.
pub fn result_line(command: &str, result: Result<(), String>) -> String {
    match result {
        Ok(()) => format!("cmd={command} rc=0"),
        Err(reason) => {
            format!("cmd={command} rc=-1 msg=refused reason={}", encode(reason.as_bytes()))
        }
    }
}

/// Whether the reply to `request` is the same for all ranks of a world, so that it may be cached.
pub fn is_lookup(request: &Line) -> bool {
    matches!(request.command(), "get" | "get_maxes" | "get_my_kvsname" | "get_universe_size")
}

impl Coordinator {
    /// The reply to a request that [`is_lookup`]. It holds until the next [`Order::Invalidate`],
    /// unless it is a refusal.
    pub(crate) fn look_up(&self, world: u32, request: &Line) -> Result<String, String> {
        let refusal = |reason| result_line("get_result", Err(reason));
        let world = self.worlds.get(&world).ok_or_else(|| refusal("the world has ended".into()))?;
        Ok(match request.command() {
            "get_maxes" => "cmd=maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_my_kvsname" => format!("cmd=my_kvsname rc=0 kvsname={}", world.kvs_name),
            "get_universe_size" => {
                let size = self.cluster.total_slots().max(world.ranks.len() as u64);
                format!("cmd=universe_size rc=0 size={size}")
            }
            _ => {
                let key = request.get("key").unwrap_or_default();
                let missing = || refusal(format!("no rank has put the key {key}"));
                let value = world.values.get(key).ok_or_else(missing)?;
                format!("cmd=get_result rc=0 msg=success value={value}")
            }
        })
    }

    pub(super) fn request(&mut self, id: ProcessId, line: String, now: Instant) {
        let line = Line(line);
        let Some(world) = self.worlds.get_mut(&id.world) else { return };
        let rank = &mut world.ranks[id.rank as usize];
        let field = |key| line.get(key).unwrap_or_default();
        // Twill's own clients encode these; others send plain words.
        let text = |key| line.text(key).unwrap_or_else(|| field(key).into());
        let reply = match line.command() {
            _ if !rank.is_living() => return,
            _ if is_lookup(&line) => self.look_up(id.world, &line).unwrap_or_else(|miss| miss),
            "init" => return self.init(id, now),
            "finalize" => {
                rank.state = State::Finalized;
                self.unpublish_names(id);
                self.record_finalized(id.world);
                self.reply(id, "cmd=finalize_ack rc=0".into());
                return self.try_reinit(id.world, now);
            }
            "get_appnum" => format!("cmd=appnum rc=0 appnum={}", rank.program),
            "put" => {
                world.staged.push((field("key").into(), field("value").into()));
                result_line("put_result", Ok(()))
            }
            "barrier_in" => return self.fence(id, now),
            "abort" => {
                let code = field("exitcode").parse().unwrap_or(1);
                let message = abort_message(&self.describe(id), code, &text("reason"));
                // A status has eight bits, and losing the rest must not turn it into success.
                let status = if code != 0 && code as u8 == 0 { 1 } else { code as u8 };
                return self.process_failed(id, status, message, now);
            }
            "twill_waiting" => {
                rank.waits = field("long") == "true";
                self.wait_changes += 1;
                return;
            }
            "twill_lost" => {
                rank.lost_peer = true;
                return;
            }
            "twill_watch" => return self.subscribe(id),
            "twill_unreachable" if field("name").parse::<u64>().is_ok() => {
                let name = ProcessName::from_bits(field("name").parse().unwrap_or_default());
                return self.report_unreachable(id, name, now);
            }
            "publish_name" => {
                let result = self.names.publish(&text("service"), &text("port"));
                self.publishers.extend(result.is_ok().then(|| (text("service"), id)));
                result_line("publish_result", result)
            }
            "unpublish_name" => {
                self.publishers.remove(&text("service"));
                result_line("unpublish_result", self.names.unpublish(&text("service")))
            }
            "lookup_name" => match self.names.lookup(&text("service")) {
                Ok(port) if line.text("service").is_none() => {
                    format!("cmd=lookup_result rc=0 port={port}")
                }
                Ok(port) => format!("cmd=lookup_result rc=0 port={}", encode(port.as_bytes())),
                Err(reason) => result_line("lookup_result", Err(reason)),
            },
            "twill_spawn" => match self.spawn(id, &line, now) {
                Ok(()) => return,
                refused => result_line("spawn_result", refused),
            },
            _ => {
                let start: String = line.0.chars().take(60).collect();
                let who = self.describe(id);
                let message =
                    format!("{who} sent {start:?}, which is no PMI request that Twill serves");
                return self.fail(id.world, 1, message, now);
            }
        };
        self.reply(id, reply);
    }

    pub(super) fn unpublish_names(&mut self, id: ProcessId) {
        self.publishers
            .retain(|service, owner| *owner != id || self.names.unpublish(service).is_err());
    }

    fn fence(&mut self, id: ProcessId, now: Instant) {
        let Some(world) = self.worlds.get_mut(&id.world) else { return };
        if !std::mem::replace(&mut world.ranks[id.rank as usize].fenced, true) {
            world.fenced += 1;
        }
        self.complete_fence(id.world, now);
    }

    /// Releases a world's ranks from their fence, once all living ones have entered.
    pub(super) fn complete_fence(&mut self, number: u32, now: Instant) {
        let Some(world) = self.worlds.get_mut(&number) else { return };
        if world.fenced + world.dead < world.ranks.len() {
            return self.check_fence(number, now);
        }
        world.fenced = 0;
        world.ranks.iter_mut().for_each(|rank| rank.fenced = false);
        let mut has_overwritten = false;
        for (key, value) in std::mem::take(&mut world.staged) {
            has_overwritten |= world.values.insert(key, value).is_some();
        }
        self.actions
            .extend(has_overwritten.then_some(Action::Broadcast(Order::Invalidate(number))));
        let (size, parent) = (world.ranks.len() as u32, world.parent.take());
        let name = world.name.filter(|_| self.tolerance.is_some());
        for rank in 0..size {
            self.reply(ProcessId { world: number, rank }, result_line("barrier_out", Ok(())));
        }
        // Only now is it certain that the children will connect to their parents.
        if let Some(parent) = parent {
            let name = name.map(|name| format!(" twill_world={}", name.bits()));
            self.reply(parent, result_line("spawn_result", Ok(())) + &name.unwrap_or_default());
        }
    }

    fn spawn(&mut self, parent: ProcessId, line: &Line, now: Instant) -> Result<(), String> {
        if self.termination.is_some() {
            return Err("the job is ending".into());
        }
        let request = line.bytes("request").unwrap_or_default();
        let (origin, commands, port): (OsString, Vec<Command>, String) =
            postcard::from_bytes(&request).map_err(|error| format!("damaged request: {error}"))?;
        let program = self.rank(parent).map_or(0, |rank| rank.program);
        let inherited = self.worlds[&parent.world].programs.get(program);
        let inherited = inherited.map_or(&[][..], |program| &program.launch.environment);
        let program = |command| {
            let mut program = Program::spawned(command, &origin)?;
            program.launch.environment.splice(..0, inherited.iter().cloned());
            Ok(program)
        };
        let programs = commands.iter().map(program).collect::<Result<_, String>>()?;
        let number = self.create_world(programs, Origin::Spawned)?;
        let world = self.worlds.get_mut(&number).expect("it was just made");
        world.parent = Some(parent);
        world.values.insert(PARENT_KEY.into(), encode(port.as_bytes()));
        self.start_worlds(now);
        Ok(())
    }
}
