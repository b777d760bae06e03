//! A stand-in for one process.

use std::{
    collections::BTreeMap,
    os::fd::BorrowedFd,
    thread,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use twill_transport::{
    Access, Error, Flow, Header, Identity, JobKey, Link, Operation, PeerAddress, ProcessName,
    Region, RegisteredMemory, RemoteKey, Sent, Sink, Transfer, TransferId, Transport, WorldName,
    settings::Settings,
};
use twill_transport_verbs::{
    Costs, Options, open_with,
    strict::{Adapter, Fabric, Host},
};

const DEADLINE: Duration = Duration::from_secs(90);

/// The defaults, whatever this machine's locked-memory limit and speed are, with no TCP to fall back to.
pub fn options() -> Options {
    let costs = Some(Costs { registered_byte: 0.001, ..Costs::MODEL });
    Options {
        locked_memory: None,
        costs,
        has_fallback: false,
        ..Options::new(&Settings::default())
    }
}

/// Ticks follow the short timeout, but a slow machine's silence is no failure.
pub fn quick_ticks(timeout_millis: u64) -> Options {
    let timeout = Duration::from_millis(timeout_millis);
    Options { timeout, tolerated_silence: Duration::from_secs(60), ..options() }
}

pub fn identity(rank: u32) -> Identity {
    Identity { name: ProcessName::new(WorldName::from_bits(7), rank), key: JobKey([9; 16]) }
}

pub fn until(what: &str, mut step: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !step() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::yield_now();
    }
}

pub struct Process {
    pub host: Host,
    pub identity: Identity,
    pub transport: Box<dyn Transport>,
    pub inbox: Inbox,
}

#[derive(Default)]
pub struct Inbox {
    pub counts: BTreeMap<ProcessName, usize>,
    /// Each with the number of messages that had come from it by then.
    pub lost: Vec<(ProcessName, String, usize)>,
    /// The tags that are not 0, in order.
    pub tags: Vec<i32>,
}

impl Inbox {
    pub fn total(&self) -> usize {
        self.counts.values().sum()
    }
}

impl Sink for Inbox {
    fn deliver(&mut self, from: ProcessName, header: &Header, _: &[u8]) -> Flow {
        self.tags.extend((header.tag != 0).then_some(header.tag));
        *self.counts.entry(from).or_default() += 1;
        Flow::Continue
    }

    fn lost(&mut self, peer: ProcessName, error: Error) {
        self.lost.push((peer, error.to_string(), self.counts.get(&peer).copied().unwrap_or(0)));
    }
}

impl Process {
    pub fn new(fabric: &Fabric, adapter: impl FnOnce(u16) -> Adapter) -> Self {
        Self::with(fabric, adapter, &options())
    }

    pub fn with(fabric: &Fabric, adapter: impl FnOnce(u16) -> Adapter, options: &Options) -> Self {
        Self::with_adapters(fabric, |host| vec![adapter(host)], options)
    }

    pub fn with_adapters(
        fabric: &Fabric,
        adapters: impl FnOnce(u16) -> Vec<Adapter>,
        options: &Options,
    ) -> Self {
        let mut rank = 0;
        let host = fabric.host(|number| {
            rank = number.into();
            adapters(number)
        });
        Self::on(host, rank, options)
    }

    pub fn on(host: Host, rank: u32, options: &Options) -> Self {
        let transport = open_with(&host.library(), identity(rank), options).unwrap();
        Self { host, identity: identity(rank), transport, inbox: Inbox::default() }
    }

    pub fn connect(&mut self, peer: &Self) -> Result<Box<dyn Link>, Error> {
        self.transport
            .connect(&PeerAddress { identity: peer.identity, address: &peer.transport.address() })
    }

    /// A link that has delivered one message.
    pub fn link(&mut self, peer: &mut Self) -> Box<dyn Link> {
        let mut link = self.connect(peer).unwrap();
        peer.receive(&mut *link, 1, 8);
        link
    }

    /// A link whose messages go on a connection.
    pub fn busy_link(&mut self, peer: &mut Self) -> Box<dyn Link> {
        let mut link = self.connect(peer).unwrap();
        self.keep_busy(&mut *link, peer);
        link
    }

    /// Sends until a message goes on a connection.
    pub fn keep_busy(&mut self, link: &mut dyn Link, peer: &mut Self) {
        let before = self.sends();
        until("a message goes on a connection", || {
            peer.receive(link, 1, 8);
            self.progress();
            self.sends() > before
        });
    }

    /// The messages that its host has sent on connections.
    pub fn sends(&self) -> u64 {
        self.host.counters().sends.values().sum()
    }

    pub fn datagrams(&self) -> u64 {
        self.host.counters().datagrams.values().sum()
    }

    pub fn queue_pairs(&self) -> usize {
        self.host.counters().queue_pairs
    }

    pub fn progress(&mut self) -> bool {
        self.transport.poll(&mut self.inbox) | self.transport.progress_slow(&mut self.inbox)
    }

    /// Makes `link` send `count` messages of `len` bytes here.
    pub fn receive(&mut self, link: &mut dyn Link, count: usize, len: usize) {
        let (due, mut left) = (self.inbox.total() + count, count);
        until("the messages arrive", || {
            left -= burst(link, left, len);
            link.advance(&mut |_, _| ()).unwrap();
            self.progress();
            self.inbox.total() == due
        });
    }

    /// Sleeps as the engine does until a peer is reported lost.
    pub fn sleep_until_loss(&mut self) -> (ProcessName, String, usize) {
        until("a peer is reported lost", || {
            let wake_source = self.transport.arm();
            if !self.progress() && self.inbox.lost.is_empty() {
                // SAFETY: the descriptor stays open as long as the transport.
                let descriptor = unsafe { BorrowedFd::borrow_raw(wake_source.descriptor.unwrap()) };
                let limit = Timespec::try_from(wake_source.limit.unwrap_or(DEADLINE)).unwrap();
                _ = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit));
            }
            self.transport.disarm();
            !self.inbox.lost.is_empty()
        });
        self.inbox.lost.remove(0)
    }
}

/// Sends up to `count` messages of `len` bytes, and returns how many the link took.
pub fn burst(link: &mut dyn Link, count: usize, len: usize) -> usize {
    let payload = vec![1; len];
    (0..count).take_while(|_| link.send(&Header::default(), &payload) != Sent::Full).count()
}

/// Keeps a message waiting on `link` until it reports that it is dead.
pub fn error_of(link: &mut dyn Link) -> String {
    let mut error = None;
    until("the link fails", || {
        burst(link, 1, 8);
        error = link.advance(&mut |_, _| ()).err();
        error.is_some()
    });
    error.unwrap().to_string()
}

/// Sends messages of several lengths, with the tags from `*next` up to `last`, while the link takes them.
pub fn send_tags(link: &mut dyn Link, next: &mut i32, last: i32) {
    while *next <= last {
        let payload = &[7; 5000][..[8, 0, 100, 8, 5000][*next as usize % 5]];
        if link.send(&Header { tag: *next, ..Header::default() }, payload) == Sent::Full {
            break;
        }
        *next += 1;
    }
    link.advance(&mut |_, _| ()).unwrap();
}

pub fn region(bytes: &mut [u8]) -> Region {
    Region { start: bytes.as_mut_ptr(), len: bytes.len() }
}

pub fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).collect();
    period.repeat(len / 251 + 1)[..len].into()
}

pub fn register(
    owner: &Process,
    bytes: &mut [u8],
    access: Access,
) -> Result<RegisteredMemory, Error> {
    // SAFETY: each test's memory outlives its registrations.
    unsafe { owner.transport.registry().unwrap().register(region(bytes), access) }
}

pub fn start(link: &mut dyn Link, operation: Operation, local: &mut [u8], remote: RemoteKey) {
    // SAFETY: each test waits for completion, or drops the link before the memory.
    unsafe { link.start(Transfer { operation, local: region(local), remote }, TransferId(0)) }
        .unwrap();
}

/// Waits for all transfers, and returns the last outcome.
pub fn finish(link: &mut dyn Link) -> Result<(), Error> {
    let mut outcome = Ok(());
    until("the transfers end", || !link.advance(&mut |_, end| outcome = end).unwrap().unfinished);
    outcome
}

pub fn get(link: &mut dyn Link, into: &mut [u8], remote: RemoteKey) {
    into.fill(0);
    start(link, Operation::Get, into, remote);
    finish(link).unwrap();
    assert!(into == pattern(into.len()), "the get brought other bytes");
}

#[track_caller]
pub fn assert_mentions(error: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| error.contains(part)), "{error:?} lacks one of {parts:?}");
}
