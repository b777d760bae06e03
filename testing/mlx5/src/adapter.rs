//! The adapter of this process, and the thread that drives it.
//!
//! One lock covers it. A command takes the lock, so the rings of an object that has been destroyed
//! are never touched again.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, io, mem, ptr, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};

use crate::counts::CountsFile;
use crate::cq::{Cq, syndrome};
use crate::events::Channel;
use crate::fabric::{Fabric, opcode};
use crate::memory::Regions;
use crate::qp::Qp;
use crate::responder::respond;
use crate::rq::Rq;
use crate::uar::Uars;

/// A doorbell wakes nobody, so the thread looks for work after a share of the time that it has
/// been idle, within these limits. Packets wake it at once.
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

static ADAPTER: Mutex<Option<Adapter>> = Mutex::new(None);

pub struct Adapter {
    pub resources: Resources,
    pub qps: BTreeMap<u32, Qp>,
    pub pds: BTreeSet<u32>,
    /// Completion channels by their descriptors, and asynchronous ones by their contexts'.
    pub channels: BTreeMap<RawFd, Arc<Channel>>,
    pub uars: Uars,
    last_handle: u32,
    counts: CountsFile,
}

/// What a queue pair works with.
pub struct Resources {
    pub fabric: Fabric,
    pub regions: Regions,
    pub cqs: BTreeMap<u32, Cq>,
    pub srqs: BTreeMap<u32, Rq>,
}

/// Runs a command, and starts the adapter if it is the first.
pub fn command(run: impl FnOnce(&mut Adapter) -> Result<()>) -> Result<()> {
    let mut guard = ADAPTER.lock().expect("a panic aborts");
    let adapter = match &mut *guard {
        Some(adapter) => adapter,
        None => guard.insert(Adapter::start().map_err(|error| {
            eprintln!(
                "mlx5 stand-in: cannot start: {error}. Run the program under testing/mlx5/with"
            );
            Errno::NODEV
        })?),
    };
    // A real adapter would have sent what was posted, before a command can take anything away.
    adapter.progress();
    let outcome = run(adapter);
    adapter.counts.update();
    outcome
}

impl Adapter {
    fn start() -> io::Result<Self> {
        let directory = |name| {
            env::var_os(name)
                .map(PathBuf::from)
                .ok_or_else(|| io::Error::other(format!("{name} is not set")))
        };
        let fabric = Fabric::join(directory("MLX5_STANDIN_FABRIC")?)?;
        let counts = CountsFile::create(&directory("MLX5_STANDIN_COUNTS")?)?;
        let epoll = fabric.epoll.try_clone()?;
        without_signals(|| {
            thread::Builder::new().name("mlx5-adapter".into()).spawn(move || {
                let _ = std::panic::catch_unwind(|| drive(&epoll));
                std::process::abort()
            })
        })?;
        // Processes number their objects differently, so that using the wrong side's number fails.
        let last_handle = (u32::from(fabric.lid) % 255 + 1) << 12;
        let (regions, cqs, srqs, qps, pds, channels, uars) = Default::default();
        Ok(Self {
            resources: Resources { fabric, regions, cqs, srqs },
            qps,
            pds,
            channels,
            uars,
            last_handle,
            counts,
        })
    }

    /// Handles are queue numbers too, which have 24 bits.
    pub fn new_handle(&mut self) -> Result<u32> {
        self.last_handle =
            Some(self.last_handle + 1).filter(|next| *next < 1 << 24).ok_or(Errno::NOMEM)?;
        Ok(self.last_handle)
    }

    /// Returns whether anything moved.
    fn progress(&mut self) -> bool {
        let resources = &mut self.resources;
        let packets = resources.fabric.receive();
        let received = !packets.is_empty();
        for packet in packets {
            match (self.qps.get_mut(&packet.header.qpn), packet.header.opcode) {
                (Some(qp), opcode::RESPONSE) => qp.sq.take_response(packet),
                (Some(qp), _) => qp.inbox.requests.push_back(packet),
                (None, opcode::RESPONSE) => {}
                (None, _) => {
                    respond(&mut resources.fabric, &packet.header, syndrome::RETRY_EXCEEDED, &[])
                }
            }
        }
        for qp in self.qps.values_mut() {
            qp.progress_sends(resources);
            qp.progress_receives(resources);
        }
        let sent = resources.fabric.flush();
        resources.cqs.values_mut().for_each(Cq::notify);
        self.counts.update();
        received || sent
    }
}

fn drive(epoll: &OwnedFd) {
    // The thread inherits its rank's binding, and should not have to wait for that core.
    let mut everywhere = rustix::thread::CpuSet::new();
    (0..rustix::thread::CpuSet::MAX_CPU).for_each(|cpu| everywhere.set(cpu));
    let _ = rustix::thread::sched_setaffinity(None, &everywhere);
    let mut last_busy = Instant::now();
    loop {
        if ADAPTER.lock().expect("a panic aborts").as_mut().is_some_and(Adapter::progress) {
            last_busy = Instant::now();
        }
        let sleep = (last_busy.elapsed() / 4).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
        let _ = poll(&mut [PollFd::new(epoll, PollFlags::IN)], sleep.try_into().ok().as_ref());
    }
}

/// A thread that is spawned meanwhile takes none of the program's signals.
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: zero is a valid signal set, and both sets outlive the calls.
    unsafe {
        let [mut all, mut before]: [libc::sigset_t; 2] = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        spawned
    }
}
