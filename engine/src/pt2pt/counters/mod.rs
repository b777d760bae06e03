//! What the profile and MPI_T count of the protocols.

mod link;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;
use twill_transport::{Kind, Link};

use super::{
    Engine,
    endpoint::{Connection, State},
};
use crate::{
    group::Address,
    worker::{EndpointId, lock},
};

#[derive(Clone, Copy)]
enum Protocol {
    Eager,
    Synchronous,
    MultiFragment,
    Rendezvous,
    OneSided,
    Control,
    Get,
    Put,
    Atomic,
}

/// The names of the protocols in those of the counters.
pub(crate) const PROTOCOLS: [&str; 9] = [
    "eager",
    "synchronous",
    "pushed",
    "rendezvous",
    "one-sided",
    "control",
    "remote get",
    "remote put",
    "remote atomic",
];

/// A kind of queue whose greatest length is kept.
#[derive(Clone, Copy)]
pub(super) enum Queue {
    Posted,
    Unexpected,
    Pending,
    Backlog,
    OpenSends,
}

/// The names of the queues there.
pub(crate) const QUEUES: [&str; 5] = [
    "posted receives",
    "unexpected messages",
    "pending messages",
    "sends queued for a peer",
    "sends open to a peer",
];

/// What one endpoint has sent by one transport. Only the endpoint's owner writes it.
struct Traffic {
    peer: Address,
    kind: Kind,
    /// Messages and bytes.
    sent: [[AtomicU64; 2]; PROTOCOLS.len()],
    /// They form a list, which a signal handler can read.
    next: OnceLock<Arc<Traffic>>,
}

/// The last of the list, and each by its endpoint and transport.
type Index = (Option<Arc<Traffic>>, FxHashMap<(EndpointId, Kind), Arc<Traffic>>);

#[derive(Default)]
pub(crate) struct Counters {
    first: OnceLock<Arc<Traffic>>,
    index: Mutex<Index>,
    pub(crate) longest: [AtomicU64; QUEUES.len()],
    pub(crate) sends_without_credit: AtomicU64,
    /// The gets, puts and atomics that have started and not ended.
    transfers: AtomicUsize,
}

impl Counters {
    /// Makes the link of `connection` count, unless it does.
    pub(super) fn watch(self: &Arc<Self>, id: EndpointId, connection: Connection) -> Connection {
        if connection.is_counted {
            return connection;
        }
        let (kind, (last, by_endpoint)) = (connection.kind, &mut *lock(&self.index));
        let traffic = by_endpoint.entry((id, kind)).or_insert_with(|| {
            let (sent, next) = Default::default();
            let new = Arc::new(Traffic { peer: id.peer(), kind, sent, next });
            last.as_ref().map_or(&self.first, |it| &it.next).get_or_init(|| Arc::clone(&new));
            Arc::clone(last.insert(new))
        });
        let link: Box<dyn Link> = Box::new(link::CountingLink::new(
            connection.link,
            Arc::clone(traffic),
            Arc::clone(self),
        ));
        Connection { link, is_counted: true, ..connection }
    }

    fn traffic(&self) -> impl Iterator<Item = &Arc<Traffic>> {
        std::iter::successors(self.first.get(), |it| it.next.get())
    }

    /// Messages and bytes.
    pub(crate) fn sent(&self, kind: Kind, protocol: usize) -> [u64; 2] {
        let of_kind = || self.traffic().filter(|it| it.kind == kind);
        [0, 1].map(|part| of_kind().map(|it| it.sent[protocol][part].load(Relaxed)).sum())
    }

    #[cold]
    fn record_length(&self, queue: Queue, len: usize) {
        if self.longest[queue as usize].load(Relaxed) < len as u64 {
            self.longest[queue as usize].fetch_max(len as u64, Relaxed);
        }
    }
}

impl Drop for Counters {
    /// Frees the list from its front, since its length would overflow the stack.
    fn drop(&mut self) {
        *lock(&self.index) = Default::default();
        let mut next = self.first.take();
        while let Some(mut traffic) = next.and_then(Arc::into_inner) {
            next = traffic.next.take();
        }
    }
}

impl Engine {
    /// Keeps the counters from now on.
    #[doc(hidden)]
    pub fn start_counting(&self) {
        let counters = self.protocols.counters.get_or_init(Arc::default);
        for peer in self.processes.peers() {
            let counters = Arc::clone(counters);
            self.with(&peer.endpoint, move |_, endpoint| {
                let id = EndpointId::new(endpoint.peer, endpoint.vci);
                endpoint.state = match std::mem::replace(&mut endpoint.state, State::Unused) {
                    State::Up(connection) => State::Up(counters.watch(id, connection)),
                    state => state,
                };
            });
        }
    }

    /// Records the length of a queue, if the counters are kept.
    #[inline(always)]
    pub(super) fn record_length(&self, queue: Queue, len: impl FnOnce() -> usize) {
        if let Some(counters) = self.protocols.counters.get() {
            counters.record_length(queue, len());
        }
    }

    /// Whether an adapter or a peer is moving data for this process, as far as that is counted.
    pub(super) fn has_transfers(&self) -> bool {
        self.protocols.counters.get().is_some_and(|it| it.transfers.load(Relaxed) > 0)
    }

    /// The messages and bytes that have gone to each rank of this world, by each transport.
    pub(crate) fn traffic_by_peer(&self) -> impl Iterator<Item = (u32, Kind, [u64; 2])> {
        let mut sums = BTreeMap::<_, [u64; 2]>::new();
        for traffic in self.protocols.counters.get().into_iter().flat_map(|it| it.traffic()) {
            let Some(rank) = traffic.peer.own_rank() else { continue };
            let sum = sums.entry((rank, traffic.kind)).or_default();
            // A get or put that carries a rendezvous would count its bytes again.
            for [messages, bytes] in &traffic.sent[..Protocol::Control as usize] {
                *sum = [sum[0] + messages.load(Relaxed), sum[1] + bytes.load(Relaxed)];
            }
        }
        sums.into_iter().filter(|it| it.1[0] > 0).map(|((rank, kind), sum)| (rank, kind, sum))
    }
}
