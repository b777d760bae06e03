//! This process's status, as `twill stuck` and the launcher receive it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    sync::atomic::Ordering::Relaxed,
};

use twill_diagnosis::{
    ActiveReason, Agreement, Awaited, Comm, Message, ProcessId, RankStatus, Route, Sample, Send,
    SendBlocker, Wait,
};
use twill_matching::{ContextId, Envelope, Pattern};
use twill_transport::threads;

use super::{Diagnosis, listener::is_readable};
use crate::{
    group::Address,
    pt2pt::{Chapter, Context, Engine, SharedContext, Unexpected},
    worker::{Detail, Sleeping, WaitReason, collect_wait_reasons},
};

/// How many communicators are listed beyond those that the status names.
const MOST_IDLE_COMMS: usize = 64;

/// A status that is being built.
struct StatusBuilder<'a> {
    engine: &'a Engine,
    status: RankStatus,
    contexts: BTreeMap<ContextId, SharedContext>,
    /// The contexts that it names, and whether a collective is under way on each.
    named: BTreeMap<ContextId, bool>,
    /// The sends that threads wait for, by the address of their slots.
    awaited_sends: BTreeMap<usize, Option<Send>>,
    worlds: BTreeSet<u32>,
    in_flight: bool,
}

/// It waits for the cells that other threads are using, so this thread must own none.
pub(super) fn status(engine: &Engine, sleeping: Option<Sleeping<'_>>) -> RankStatus {
    // Threads are counted first: one that ends after this has written the doorbell for what it did.
    let threads = program_threads();
    let was_busy = engine.chapters().any(Chapter::is_busy);
    let was_taken_over = engine.has_progress_thread_taken_over();
    engine.unpark_tasks();
    let (moved, background) = collect_wait_reasons(Detail::Brief, || engine.run_scheduled_work());
    if moved {
        engine.wake();
    }
    let waiters = engine.long_waits.inspect(<[_]>::to_vec);
    let mut builder = StatusBuilder::new(engine);
    for reason in waiters.iter().flat_map(|waiter| &waiter.reasons) {
        if let WaitReason::Send(slot) = reason {
            builder.awaited_sends.insert(*slot, None);
        }
    }
    builder.add_sends();
    for waiter in &waiters {
        let awaited = waiter.reasons.iter().filter_map(|it| builder.awaited(it)).collect();
        let seconds = engine.now().saturating_sub(waiter.began).as_secs_f64();
        let call = waiter.call.clone();
        builder.status.waits.push(Wait { number: waiter.number, call, seconds, awaited });
    }
    for reason in background.iter().filter(|it| matches!(it, WaitReason::Collective(..))) {
        if let Some(Awaited::Collective(collective)) = builder.awaited(reason) {
            builder.status.collectives.push(collective);
        }
    }
    builder.add_queues();
    builder.add_comms();

    let StatusBuilder { mut status, in_flight, .. } = builder;
    status.budget = engine.budget() as u64;
    status.call = waiters.is_empty().then(|| engine.long_waits.current_call()).flatten();
    status.other_threads = threads.unwrap_or(0).saturating_sub(waiters.len()) as u32;
    let is_asleep = |it: Sleeping<'_>| {
        waiters.iter().all(|waiter| waiter.is_asleep_in(it.epoch)) && !is_readable(it.doorbell)
    };
    let questions = engine.acquire(&engine.poller).open_questions();
    let active_reasons = [
        (engine.chapters().any(Chapter::is_listening), ActiveReason::OpenPort),
        (threads != Some(waiters.len()), ActiveReason::OtherThread),
        (is_traced(), ActiveReason::Debugger),
        (twill_diagnosis::is_handler_due(), ActiveReason::Signal),
        (engine.longest_sleep().is_some(), ActiveReason::Timer),
        (
            questions > usize::from(engine.chapter::<Diagnosis>().fenced.load(Relaxed)),
            ActiveReason::Launcher,
        ),
        (in_flight || engine.has_busy_endpoints(), ActiveReason::InFlight),
        (was_busy || engine.chapters().any(Chapter::is_busy), ActiveReason::OtherThread),
        (moved || was_taken_over || !sleeping.is_some_and(is_asleep), ActiveReason::Awake),
    ];
    status.active_reason = active_reasons.into_iter().find(|it| it.0).map(|it| it.1);
    status
}

impl<'a> StatusBuilder<'a> {
    fn new(engine: &'a Engine) -> Self {
        let poller = engine.acquire(&engine.poller);
        let directory = &poller.routes.contexts;
        let contexts = directory.ids().filter_map(|id| Some((id, directory.get(id)?.clone())));
        Self {
            engine,
            status: RankStatus::default(),
            contexts: contexts.collect(),
            named: BTreeMap::new(),
            awaited_sends: BTreeMap::new(),
            worlds: BTreeSet::new(),
            in_flight: false,
        }
    }

    fn awaited(&mut self, reason: &WaitReason) -> Option<Awaited> {
        let engine = self.engine;
        let mut wanted = |id, pattern| {
            let context = engine.acquire(self.contexts.get(id)?);
            self.named.entry(*id).or_default();
            Some(wanted(engine, &context, pattern))
        };
        Some(match reason {
            WaitReason::Receive(id, pattern) => Awaited::Receive(wanted(id, *pattern)?),
            WaitReason::Probe(id, pattern) => Awaited::Probe(wanted(id, *pattern)?),
            WaitReason::Send(slot) => Awaited::Send(self.awaited_sends.get(slot)?.clone()?),
            WaitReason::Collective(id, collective) => {
                self.named.insert(*id, true);
                Awaited::Collective(collective.clone())
            }
            WaitReason::ControlMessage(peer) => Awaited::Creation(process_id(engine, *peer)),
            &WaitReason::Agreement(id, number, name) => {
                self.named.entry(id).or_default();
                Awaited::Agreement(Agreement { comm: format!("{id:?}"), number, name: name.into() })
            }
            WaitReason::Finalize => Awaited::Finalize,
            WaitReason::FailedScope(error) => Awaited::FailedScope(error.clone()),
            WaitReason::Other => return None,
        })
    }

    fn add_sends(&mut self) {
        let Self { engine, status, named, .. } = self;
        for peer in engine.processes.peers() {
            let endpoint = engine.acquire(&peer.endpoint);
            self.in_flight |= endpoint.is_under_way();
            self.worlds.extend(endpoint.is_linked().then_some(endpoint.peer().world));
            for blocked in endpoint.blocked_sends() {
                let id = ContextId::from_words(blocked.header.context);
                let mut send = || {
                    named.entry(id).or_default();
                    let route =
                        route(id, Some(process_id(engine, endpoint.peer())), blocked.header.tag);
                    Send { route, bytes: blocked.len as u64, blocker: blocked.blocker }
                };
                status.sends_without_credit += u64::from(blocked.blocker == SendBlocker::Credit);
                match self.awaited_sends.get_mut(&blocked.slot) {
                    Some(awaited) => status.sends.add_first(awaited.insert(send()).clone()),
                    None => status.sends.add(send),
                }
            }
        }
    }

    fn add_queues(&mut self) {
        let Self { engine, status, named, .. } = self;
        for (&id, context) in &self.contexts {
            let context = engine.acquire(context);
            for (pattern, _) in context.queues.posted() {
                status.posted.add(|| {
                    named.entry(id).or_default();
                    wanted(engine, &context, pattern)
                });
            }
        }
        let awaited = status.awaited().filter_map(|awaited| match awaited {
            Awaited::Receive(route) | Awaited::Probe(route) => Some(route.clone()),
            _ => None,
        });
        let wanted: Vec<Route> = awaited.collect();
        let mut add = |list: &mut Sample<_>, id, envelope: Envelope, it: &Unexpected| {
            let route = route(id, Some(process_id(engine, it.sender())), envelope.tag);
            let message = Message { route, bytes: it.len() as u64 };
            // However long the queue is, a message that explains the wait is shown.
            match wanted.iter().any(|it| it.nearly_matches(&message.route)) {
                true => list.add_first(message),
                false if list.first.len() < Sample::<()>::MAX => list.add(|| message),
                false => return list.count += 1,
            }
            named.entry(id).or_default();
        };
        for (&id, context) in &self.contexts {
            for (envelope, message) in engine.acquire(context).queues.unexpected() {
                add(&mut status.unmatched, id, envelope, message);
            }
        }
        for (id, (envelope, message)) in engine.acquire(&engine.poller).routes.contexts.pending() {
            add(&mut status.pending, id, *envelope, message);
        }
    }

    fn add_comms(&mut self) {
        let (engine, mut idle) = (self.engine, 0);
        for (id, context) in &self.contexts {
            let context = engine.acquire(context);
            if context.senders().has_other_worlds() {
                self.worlds.extend(context.senders().addresses().map(|peer| peer.world));
            }
            let in_collective = self.named.get(id);
            idle += usize::from(in_collective.is_none());
            if in_collective.is_none() && idle > MOST_IDLE_COMMS {
                continue;
            }
            let (name, comm) = (context.display_name(engine), crate::comm::Comm::of(&context));
            drop(context);
            let all_members =
                comm.as_ref().filter(|_| in_collective == Some(&true)).map(|it| it.all_members());
            let members = all_members.iter().flat_map(|group| group.addresses());
            self.status.comms.push(Comm {
                id: format!("{id:?}"),
                name,
                collectives: comm.map(|comm| comm.collectives_begun()),
                members: members.map(|peer| process_id(engine, peer)).collect(),
            });
        }
        let others = self.worlds.iter().filter(|&&world| world != 0);
        self.status.other_worlds =
            others.map(|&world| process_id(engine, Address { world, rank: 0 }).world).collect();
    }
}

fn process_id(engine: &Engine, peer: Address) -> ProcessId {
    engine.processes.name_of(peer).into()
}

fn route(id: ContextId, peer: Option<ProcessId>, tag: i32) -> Route {
    Route { comm: format!("{id:?}"), peer, tag: Some(tag).filter(|&tag| tag != Pattern::ANY_TAG) }
}

fn wanted(engine: &Engine, context: &Context, pattern: Pattern) -> Route {
    let peer = context.senders().address(pattern.source).map(|peer| process_id(engine, peer));
    route(context.id(), peer, pattern.tag)
}

/// The number of threads that are not Twill's own.
fn program_threads() -> Option<usize> {
    let mut count = 0;
    for thread in fs::read_dir("/proc/self/task").ok()? {
        let name = fs::read(thread.ok()?.path().join("comm")).unwrap_or_default();
        count +=
            usize::from(threads::NAMES.iter().all(|own| own.as_bytes() != name.trim_ascii_end()));
    }
    Some(count)
}

fn is_traced() -> bool {
    let status = fs::read("/proc/self/status").unwrap_or_default();
    let mut lines = status.split(|&byte| byte == b'\n');
    lines.any(|line| line.strip_prefix(b"TracerPid:").is_some_and(|it| it.trim_ascii() != b"0"))
}
