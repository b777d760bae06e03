//! Makes address handles on threads of their own.
//!
//! On RoCE the kernel looks for the next hop, and takes a second to give up on one that is
//! unreachable. Neither the program nor the control thread may wait for that, nor may a likelier route.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex},
    thread::JoinHandle,
};

use rustc_hash::FxHashMap;

use crate::{
    control::{Command, Commands},
    device::{AddressHandle, ProtectionDomain, Route},
    lock,
    stream::Confidence,
};

/// For each rail and confidence.
const MAX_THREADS: usize = 16;

pub type Resolved = (usize, Route, io::Result<AddressHandle>);

pub struct Resolver {
    shared: Arc<Mutex<Work>>,
    threads: Vec<JoinHandle<()>>,
    /// Told of each result.
    on_result: Commands,
}

#[derive(Default)]
struct Work {
    queues: FxHashMap<(usize, Confidence), Queue>,
    resolved: Vec<Resolved>,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Route>,
    threads: usize,
}

impl Resolver {
    pub fn new(on_result: Commands) -> Self {
        Self { shared: Arc::default(), threads: Vec::new(), on_result }
    }

    /// Returns whether a result will come.
    pub fn start(
        &mut self,
        rail: usize,
        domain: &ProtectionDomain,
        route: Route,
        confidence: Confidence,
    ) -> bool {
        let mut work = lock(&self.shared);
        let queue = work.queues.entry((rail, confidence)).or_default();
        if queue.threads < MAX_THREADS {
            let (shared, domain, on_result) =
                (self.shared.clone(), domain.clone(), self.on_result.clone());
            let resolve = move || resolve(&shared, (rail, confidence), &domain, &on_result);
            let spawned = twill_transport::threads::spawn("twill-resolve", resolve);
            self.threads
                .extract_if(.., |thread| thread.is_finished())
                .for_each(|thread| _ = thread.join());
            queue.threads += usize::from(spawned.is_ok());
            self.threads.extend(spawned);
        }
        queue.waiting.extend((queue.threads > 0).then_some(route));
        queue.threads > 0
    }

    pub fn take_results(&self) -> Vec<Resolved> {
        std::mem::take(&mut lock(&self.shared).resolved)
    }
}

fn resolve(
    shared: &Mutex<Work>,
    queue: (usize, Confidence),
    domain: &ProtectionDomain,
    on_result: &Commands,
) {
    let mut work = lock(shared);
    while let Some(route) = work.queues.entry(queue).or_default().waiting.pop_front() {
        drop(work);
        let handle = AddressHandle::new(domain, &route);
        work = lock(shared);
        work.resolved.push((queue.0, route, handle));
        on_result.push(Command::Resolved);
    }
    work.queues.entry(queue).or_default().threads -= 1;
}

impl Drop for Resolver {
    fn drop(&mut self) {
        lock(&self.shared).queues.values_mut().for_each(|queue| queue.waiting.clear());
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
