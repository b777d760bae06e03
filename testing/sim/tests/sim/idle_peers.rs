//! The heap that an engine keeps for each peer that it no longer talks to.
//!
//! The virtual network takes far more for a peer than the engine does. So one engine runs alone here, on a
//! transport that returns each packet as if its receiver had sent it.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ops::Range,
    os::fd::RawFd,
    process::Command,
    time::Duration,
};

use twill::raw::{Clock, Comm, Engine, Parts, Threads};
use twill_bootstrap::{Answer, Bootstrap, Job, NodeMap, Question};
use twill_sim::{receive, send};
use twill_transport::{
    Activity, Error, Header, Identity, JobKey, Kind, Limits, Link, PeerAddress, ProcessName, Sent,
    Sink, TransferId, Transport, WakeSource, WorldName, settings::Settings,
};

/// The size of the world, which decides how little credit a peer starts with.
const RANKS: u32 = 100_000;
const PEERS: u32 = 2048;
/// The most bytes of heap for each, with the allocator's overhead and without the link.
const MOST_BYTES: usize = 448;
/// What glibc takes for the box of an [`EchoLink`].
const LINK_BYTES: usize = 32;

thread_local! {
    static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static PACKETS: RefCell<VecDeque<(u32, Header, Vec<u8>)>> = RefCell::default();
}

fn name_of(rank: u32) -> ProcessName {
    ProcessName::new(WorldName::from_bits(1), rank)
}

struct ManualClock;

impl Clock for ManualClock {
    fn now(&self) -> Duration {
        NOW.get()
    }
}

/// Gives every rank the address that this one has published.
struct EchoLauncher {
    job: Job,
    address: Vec<u8>,
    questions: VecDeque<(u64, u32)>,
}

impl Bootstrap for EchoLauncher {
    fn job(&self) -> &Job {
        &self.job
    }

    fn publish(&mut self, address: &[u8]) -> Result<(), twill_bootstrap::Error> {
        self.address = address.into();
        Ok(())
    }

    fn ask(&mut self, ticket: u64, question: Question) {
        let Question::Address(rank) = question else { panic!("it asked {question:?}") };
        self.questions.push_back((ticket, rank));
    }

    fn poll(&mut self) -> Result<Option<(u64, Answer)>, twill_bootstrap::Error> {
        let Some((ticket, rank)) = self.questions.pop_front() else { return Ok(None) };
        if self.questions.is_empty() {
            self.questions.shrink_to_fit();
        }
        // The name follows the version.
        let mut address = self.address.clone();
        address[8..16].copy_from_slice(&name_of(rank).bits().to_ne_bytes());
        Ok(Some((ticket, Answer::Address(address))))
    }

    fn descriptor(&self) -> Option<RawFd> {
        None
    }

    fn finish(&mut self) -> Result<(), twill_bootstrap::Error> {
        Ok(())
    }

    fn abort(&mut self, _: i32, reason: &str) {
        panic!("{reason}");
    }
}

struct Echo;

impl Transport for Echo {
    fn kind(&self) -> Kind {
        Kind::Verbs
    }

    /// As long as a real one may be.
    fn address(&self) -> Vec<u8> {
        vec![0; 128]
    }

    fn connect(&mut self, peer: &PeerAddress<'_>) -> Result<Box<dyn Link>, Error> {
        Ok(Box::new(EchoLink(peer.identity.name.rank())))
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let packets = PACKETS.take();
        for (source, header, payload) in &packets {
            sink.deliver(name_of(*source), &Header { source: *source, ..*header }, payload);
        }
        !packets.is_empty()
    }

    fn progress_slow(&mut self, _: &mut dyn Sink) -> bool {
        false
    }

    fn arm(&mut self) -> WakeSource {
        WakeSource::default()
    }

    fn disarm(&mut self) {}

    fn forget(&mut self, _: ProcessName) {}
}

struct EchoLink(u32);

impl Link for EchoLink {
    fn limits(&self) -> Limits {
        Limits { max_payload: 8192, eager: 8192, min_get: 8192 }
    }

    fn send(&mut self, header: &Header, payload: &[u8]) -> Sent {
        PACKETS.with_borrow_mut(|it| it.push_back((self.0, *header, payload.into())));
        Sent::Done
    }

    fn send_with(&mut self, header: &Header, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Sent {
        let mut payload = vec![0; len];
        fill(&mut payload);
        self.send(header, &payload)
    }

    fn advance(
        &mut self,
        _: &mut dyn FnMut(TransferId, Result<(), Error>),
    ) -> Result<Activity, Error> {
        Ok(Activity::default())
    }
}

/// The bytes that glibc has handed out, with its overhead. `twill-fuzz` has the global allocator.
fn heap_bytes() -> usize {
    #[repr(C)]
    struct Mallinfo([std::ffi::c_int; 10]);
    unsafe extern "C" {
        safe fn mallinfo() -> Mallinfo;
    }
    let Mallinfo([_, _, _, _, mapped, _, _, in_use, ..]) = mallinfo();
    (mapped + in_use) as usize
}

/// What is kept for each peer after an exchange of `len` bytes, with `at_once` peers at a time.
fn bytes_for_each_peer(len: usize, at_once: usize) -> twill::Result<usize> {
    let job = Job {
        identity: Identity { name: name_of(0), key: JobKey([0; 16]) },
        size: RANKS,
        program: 0,
        universe_size: None,
        nodes: NodeMap::repeating((0..RANKS).collect()),
        parent_port: None,
    };
    let parts = Parts {
        bootstrap: Box::new(EchoLauncher { job, address: Vec::new(), questions: VecDeque::new() }),
        transports: vec![Box::new(Echo)],
        clock: Box::new(ManualClock),
        settings: Settings::default(),
        warn: Box::new(|_, _, warning| panic!("{warning}")),
    };
    // SAFETY: only this thread uses it.
    let engine = unsafe { Engine::new(parts, Threads::OneAtATime) }?;
    let world = Comm::world(&engine)?;
    let exchange = |ranks: Range<u32>| -> twill::Result<usize> {
        for peers in Vec::from_iter(ranks).chunks(at_once) {
            let start =
                |&peer| [receive(&world, len, peer, 0), send(&world, vec![0; len], peer, 0)];
            let started = peers.iter().flat_map(start).collect::<twill::Result<Vec<_>>>()?;
            while engine.advance() {}
            assert!(started.iter().all(|it| it.request().is_complete()));
        }
        for _ in 0..3 {
            NOW.set(NOW.get() + Duration::from_secs(1));
            while engine.advance() {}
        }
        Ok(heap_bytes())
    };
    // The first peers also make what a process needs once.
    let (before, after) = (exchange(1..100)?, exchange(100..100 + PEERS)?);
    drop(world);
    engine.close();
    Ok((after - before) / PEERS as usize - LINK_BYTES)
}

#[test]
fn an_idle_peer_takes_little_memory() -> twill::Result<()> {
    // Other tests use the same heap, so this one runs in a process of its own.
    const ALONE: &str = "SIM_IDLE_PEERS_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut test = Command::new(std::env::current_exe().unwrap());
        let output = test.args(["idle_peers::", "--nocapture"]).env(ALONE, "1").output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && text.contains("1 passed"), "{text}");
        println!("{text}");
        return Ok(());
    }
    // It fills this thread's pool of requests, which has a bound.
    bytes_for_each_peer(8, PEERS as usize)?;
    let mut most = 0;
    for (len, at_once) in [(8, 1), (2000, 1), (9000, 1), (8, PEERS as usize)] {
        let bytes = bytes_for_each_peer(len, at_once)?;
        println!("{bytes} bytes for a peer, after {len} bytes each way with {at_once} at a time");
        most = most.max(bytes);
    }
    assert!(most <= MOST_BYTES);
    Ok(())
}
