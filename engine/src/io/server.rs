//! The shared file pointer (MPI 4.1 section 14.4.4) and the byte-range locks of atomic mode (section
//! 14.6.1). A file's rank 0 keeps both, so they need neither a side file nor the file system's locks.

use std::{
    ops::Range,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::*},
    },
};

use rustc_hash::FxHashMap;
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

use crate::{
    Error, ErrorClass, Result,
    comm::Comm,
    group::Address,
    pt2pt::{Chapter, ControlPeer, Engine, Pt2pt, Routes, decode},
    worker::{Hooks, lock},
};

/// What an engine keeps for all its files.
#[derive(Default)]
pub(crate) struct Files {
    /// By context id. An entry is made by the first request, so opening a file sends none.
    served: Mutex<FxHashMap<[u64; 2], Served>>,
    tickets: AtomicU64,
    /// The jobs that I/O threads have yet to finish.
    pub(super) jobs: AtomicUsize,
    /// Where I/O threads may run.
    pub(super) processors: OnceLock<CpuSet>,
}

/// The position that a collective call has given the shared pointer. Every request carries it, so
/// setting the pointer takes no message.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Reset {
    number: u64,
    position: usize,
}

impl Reset {
    /// Every request so far must have been answered.
    pub fn then(self, position: usize) -> Self {
        Self { number: self.number + 1, position }
    }
}

#[derive(Serialize, Deserialize)]
enum Ask {
    /// The answer is the position before.
    Advance(Reset, usize),
    Lock {
        span: Range<usize>,
        is_exclusive: bool,
    },
    /// Of the lock with the same ticket. It has no answer.
    Unlock,
}

#[derive(Default)]
struct Served {
    reset: Reset,
    position: usize,
    /// Held and waiting, in the order of their requests. A lock waits for every earlier one that it
    /// conflicts with, so none starves.
    locks: Vec<RangeLock>,
    /// Whether a writer has died with its lock, so that none is granted any more.
    is_broken: bool,
}

struct RangeLock {
    owner: (Address, u64),
    span: Range<usize>,
    is_exclusive: bool,
    /// The earlier locks that it conflicts with. It is held once there are none.
    blockers: usize,
}

impl RangeLock {
    fn conflicts(&self, other: &Self) -> bool {
        (self.is_exclusive || other.is_exclusive)
            && self.span.start < other.span.end
            && other.span.start < self.span.end
    }
}

/// They are sent once the table is unlocked.
type Answers = Vec<((Address, u64), Result<usize>)>;

impl Served {
    fn handle(&mut self, owner: (Address, u64), ask: Ask, answers: &mut Answers) {
        match ask {
            Ask::Advance(reset, len) => {
                if reset != self.reset {
                    (self.reset, self.position) = (reset, reset.position);
                }
                answers.push((owner, Ok(self.position)));
                self.position = self.position.saturating_add(len).min(isize::MAX as usize);
            }
            Ask::Lock { .. } if self.is_broken => answers.push((owner, Err(torn_write()))),
            Ask::Lock { span, is_exclusive } => {
                let mut lock = RangeLock { owner, span, is_exclusive, blockers: 0 };
                lock.blockers = self.locks.iter().filter(|it| it.conflicts(&lock)).count();
                answers.extend((lock.blockers == 0).then_some((owner, Ok(0))));
                self.locks.push(lock);
            }
            Ask::Unlock => self.remove(|it| it.owner == owner, answers),
        }
    }

    /// Removes the `chosen` locks, and grants those that have waited only for them.
    fn remove(&mut self, chosen: impl Fn(&RangeLock) -> bool, answers: &mut Answers) {
        while let Some(index) = self.locks.iter().rposition(&chosen) {
            let removed = self.locks.remove(index);
            for later in self.locks[index..].iter_mut().filter(|it| it.conflicts(&removed)) {
                later.blockers -= 1;
                answers.extend((later.blockers == 0).then_some((later.owner, Ok(0))));
            }
        }
    }
}

fn torn_write() -> Error {
    let reason = "a process has died during an atomic write, which may be half done";
    Error::new(ErrorClass::ProcFailed, reason)
}

impl Files {
    pub(crate) fn use_processors(&self, processors: Option<CpuSet>) {
        processors.map(|it| self.processors.get_or_init(|| it));
    }

    fn update(
        &self,
        engine: &Engine,
        change: impl FnOnce(&mut FxHashMap<[u64; 2], Served>, &mut Answers),
    ) {
        let mut answers = Answers::new();
        change(&mut lock(&self.served), &mut answers);
        for (owner, answer) in answers {
            drop(channel(engine, owner).write(engine, &answer));
        }
    }
}

fn channel(engine: &Engine, (peer, ticket): (Address, u64)) -> ControlPeer {
    ControlPeer { peer, topic: engine.topic::<Files>(0, [ticket, 0]) }
}

impl Hooks<Pt2pt> for Files {}

impl Chapter for Files {
    fn control_message(&self, engine: &Engine, from: Address, body: &[u8]) {
        match decode(body) {
            Ok((file, ticket, ask)) => self.update(engine, |served, answers| {
                // An unlock may arrive after the file has been closed.
                if served.contains_key(&file) || !matches!(ask, Ask::Unlock) {
                    served.entry(file).or_default().handle((from, ticket), ask, answers);
                }
            }),
            Err(error) => engine.reject(from, format_args!("{error}")),
        }
    }

    fn peers_gone(&self, engine: &Engine, routes: &mut Routes) {
        let is_gone = |it: &RangeLock| routes.failures.gone.contains(it.owner.0);
        self.update(engine, |served, answers| {
            for file in served.values_mut() {
                if file.locks.iter().any(|it| is_gone(it) && it.blockers == 0 && it.is_exclusive) {
                    file.is_broken = true;
                    let waiting = file.locks.drain(..).filter(|it| it.blockers > 0);
                    answers.extend(waiting.map(|it| (it.owner, Err(torn_write()))));
                }
                file.remove(is_gone, answers);
            }
        });
    }

    fn is_busy(&self) -> bool {
        self.jobs.load(SeqCst) > 0
    }
}

/// A member's side of the protocol, for the file that has this communicator.
#[derive(Clone, Copy)]
pub(super) struct Server<'a>(pub &'a Comm);

impl<'a> Server<'a> {
    fn address(self) -> Address {
        self.0.group().address(0).expect("a communicator has a rank 0")
    }

    fn send(self, ticket: u64, ask: Ask) {
        let (engine, file) = (self.0.engine(), self.0.id().to_words());
        // If it is lost, so is the server, which fails the wait for the answer.
        drop(engine.send_to_handler::<Files>(self.address(), (file, ticket, ask)));
    }

    async fn ask(self, ask: Ask) -> Result<(u64, usize)> {
        let engine = self.0.engine();
        let ticket = engine.chapter::<Files>().tickets.fetch_add(1, Relaxed);
        self.send(ticket, ask);
        Ok((ticket, channel(engine, (self.address(), ticket)).read(engine).await?))
    }

    /// Advances the shared pointer by `len`, and gives its position before.
    pub async fn advance(self, reset: Reset, len: usize) -> Result<usize> {
        Ok(self.ask(Ask::Advance(reset, len)).await?.1)
    }

    /// Locks `span` until the result is dropped.
    pub async fn lock(self, span: Range<usize>, is_exclusive: bool) -> Result<impl Send + 'a> {
        let (ticket, _) = self.ask(Ask::Lock { span, is_exclusive }).await?;
        Ok(scopeguard::guard((), move |()| self.send(ticket, Ask::Unlock)))
    }

    /// Drops the file's entry, if this process is its server. Every member must be closing the file.
    pub fn forget(self) {
        lock(&self.0.engine().chapter::<Files>().served).remove(&self.0.id().to_words());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_waits_only_for_earlier_ones_that_it_conflicts_with() {
        let mut served = Served::default();
        let mut granted = |ticket, ask| {
            let mut answers = Answers::new();
            served.handle((Address::own(0), ticket), ask, &mut answers);
            answers.into_iter().map(|((_, ticket), _)| ticket).collect::<Vec<_>>()
        };
        let lock = |span, is_exclusive| Ask::Lock { span, is_exclusive };
        assert_eq!(granted(0, lock(0..10, false)), [0]);
        assert_eq!(granted(1, lock(5..15, false)), [1]);
        assert_eq!(granted(2, lock(9..10, true)), []);
        assert_eq!(granted(3, lock(0..10, false)), []);
        assert_eq!(granted(4, lock(15..20, true)), [4]);
        assert_eq!(granted(0, Ask::Unlock), []);
        assert_eq!(granted(1, Ask::Unlock), [2]);
        assert_eq!(granted(2, Ask::Unlock), [3]);
    }
}
