//! Keeping idle peers small.
//!
//! An endpoint's [`InFlight`] and the capacity of its backlog are made on first use, and stay while it is
//! busy now and then, so that its messages allocate nothing. Such endpoints are listed. While there are
//! many, a sweep frees both for those that have not used them since the sweep before.

use std::{
    collections::VecDeque,
    mem,
    ops::{Deref, DerefMut},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use crossbeam_queue::SegQueue;
use twill_matching::thread::as_guest;

use super::{
    Chapter, Engine, Pt2pt,
    endpoint::{Endpoint, InFlight, State},
};
use crate::worker::{EndpointId, Hooks};

/// With no more listed endpoints than this there is no sweep, and so no bias is revoked for one.
const NEVER_SWEPT: usize = 64;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// An [`InFlight`] that reads as empty until it is first written. [`Endpoint::mark_used`] must come
/// before whatever adds to it.
#[derive(Default)]
pub(super) struct LazyInFlight(Option<Box<InFlight>>);

impl LazyInFlight {
    /// For changes that do nothing to an empty one.
    #[inline(always)]
    pub(super) fn existing(&mut self) -> Option<&mut InFlight> {
        self.0.as_deref_mut()
    }
}

impl Deref for LazyInFlight {
    type Target = InFlight;

    #[inline(always)]
    fn deref(&self) -> &InFlight {
        const EMPTY: &InFlight = &InFlight::new();
        self.0.as_deref().unwrap_or(EMPTY)
    }
}

impl DerefMut for LazyInFlight {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut InFlight {
        #[cold]
        fn allocate() -> Box<InFlight> {
            Box::new(InFlight::new())
        }

        self.0.get_or_insert_with(allocate)
    }
}

/// Whether an endpoint is listed, and if so whether it was used since the last sweep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Usage {
    Unlisted,
    Stale,
    Recent,
}

/// The chapter.
#[derive(Default)]
pub(crate) struct IdlePeers {
    listed: SegQueue<EndpointId>,
    /// When the next sweep may be, in nanoseconds.
    sweep_due: AtomicU64,
}

impl Chapter for IdlePeers {}

impl Hooks<Pt2pt> for IdlePeers {
    fn after_progress_slow(&self, engine: &Engine, now: Duration) {
        let (due, next) = (self.sweep_due.load(Relaxed), (now + SWEEP_INTERVAL).as_nanos() as u64);
        if now.as_nanos() as u64 >= due
            && self.sweep_due.compare_exchange(due, next, Relaxed, Relaxed).is_ok()
            && let listed = self.listed.len()
            && listed > NEVER_SWEPT
        {
            as_guest(|| self.sweep(engine, listed));
        }
    }
}

impl IdlePeers {
    #[cold]
    fn sweep(&self, engine: &Engine, listed: usize) {
        for id in (0..listed).map_while(|_| self.listed.pop()) {
            // The entry of another world's process may have been reset, and a lookup would claim it.
            let Some(peer) = engine.processes.existing_peer(id) else { continue };
            if peer.endpoint.enter().is_none_or(|mut it| it.sweep()) {
                self.listed.push(id);
            }
        }
        // Connecting to many peers at once has left an entry for each.
        engine.shrink_idle_tables();
    }
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn mark_used(&mut self, engine: &Engine) {
        #[cold]
        fn list(engine: &Engine, id: EndpointId) {
            engine.chapter::<IdlePeers>().listed.push(id);
        }

        if mem::replace(&mut self.usage, Usage::Recent) == Usage::Unlisted {
            list(engine, self.id());
        }
    }

    /// Follows the first flush. Most first messages need the backlog only to wait for the link, and
    /// the next peer's can then use the same memory.
    pub(super) fn shrink_if_among_many(&mut self, engine: &Engine) {
        if engine.chapter::<IdlePeers>().listed.len() > NEVER_SWEPT {
            self.shrink();
        }
    }

    /// Frees what only a busy endpoint needs, unless that is in use. Returns whether it did.
    fn shrink(&mut self) -> bool {
        let is_idle = self.backlog.is_empty() && self.in_flight.is_empty();
        if is_idle {
            (self.backlog, self.in_flight) = (VecDeque::new(), LazyInFlight(None));
            if let State::Up(connection) = &mut self.state {
                connection.starved.shrink();
            }
        }
        is_idle
    }

    /// Returns whether it stays listed.
    fn sweep(&mut self) -> bool {
        let usage = self.usage;
        self.usage = match usage {
            Usage::Recent => Usage::Stale,
            Usage::Stale if !self.shrink() => Usage::Stale,
            _ => Usage::Unlisted,
        };
        self.usage != Usage::Unlisted
    }
}
