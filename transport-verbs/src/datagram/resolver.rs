//! Makes address handles on threads of their own.
//!
//! On RoCE the kernel looks for the next hop, and takes a second to give up on one that is
//! unreachable. Neither the program nor the control thread may wait for that.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex},
    thread::JoinHandle,
};

use crate::{
    control::{Command, Commands},
    device::{AddressHandle, ProtectionDomain, Route},
    lock,
};

const MAX_THREADS: usize = 16;
/// Guesses get no more, so that unreachable ones never hold up the rest.
const MAX_THREADS_FOR_GUESSES: usize = 8;

pub type Resolved = (usize, Route, io::Result<AddressHandle>);

pub struct Resolver {
    shared: Arc<Mutex<Work>>,
    threads: Vec<JoinHandle<()>>,
    /// Told of each result.
    on_result: Commands,
}

#[derive(Default)]
struct Work {
    waiting: VecDeque<(usize, ProtectionDomain, Route)>,
    resolved: Vec<Resolved>,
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
        is_guess: bool,
    ) -> bool {
        let mut work = lock(&self.shared);
        if is_guess && work.threads >= MAX_THREADS_FOR_GUESSES {
            return false;
        }
        if work.threads < MAX_THREADS {
            let (shared, on_result) = (self.shared.clone(), self.on_result.clone());
            let spawned = twill_transport::threads::spawn("twill-resolve", move || {
                resolve(&shared, &on_result)
            });
            self.threads
                .extract_if(.., |thread| thread.is_finished())
                .for_each(|thread| _ = thread.join());
            work.threads += usize::from(spawned.is_ok());
            self.threads.extend(spawned);
        }
        let will_run = work.threads > 0;
        work.waiting.extend(will_run.then(|| (rail, domain.clone(), route)));
        will_run
    }

    pub fn take_results(&self) -> Vec<Resolved> {
        std::mem::take(&mut lock(&self.shared).resolved)
    }
}

fn resolve(shared: &Mutex<Work>, on_result: &Commands) {
    let mut work = lock(shared);
    while let Some((rail, domain, route)) = work.waiting.pop_front() {
        drop(work);
        let handle = AddressHandle::new(&domain, &route);
        work = lock(shared);
        work.resolved.push((rail, route, handle));
        on_result.push(Command::Resolved);
    }
    work.threads -= 1;
}

impl Drop for Resolver {
    fn drop(&mut self) {
        lock(&self.shared).waiting.clear();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
