//! The control thread, which does for all VCIs what must go on while the program computes.
//!
//! It retransmits and acknowledges datagrams, which distinguishes a busy peer from a dead one, and
//! makes, probes and closes connections. It delivers no message, and otherwise sleeps.

mod connections;
mod handshake;
mod vci;

use std::{
    io,
    os::fd::{AsFd, AsRawFd, RawFd},
    process,
    sync::{Arc, mpsc},
    thread::JoinHandle,
    time::Instant,
};

use crossbeam_queue::SegQueue;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use twill_transport::ProcessName;
use vci::Vci;

use crate::{
    resources::{Eventfd, Resources},
    wire::Control,
};

/// For the control thread. A connection is named by its peer and its id.
pub enum Command {
    /// A link wants a connection.
    Connect(ProcessName),
    /// A frame about a connection has come, with this payload.
    Frame(ProcessName, Control, Box<[u8]>),
    /// The link has found that its connection has failed.
    Close(ProcessName, u64),
    /// The receiving side has found a fault that ends all traffic with the peer.
    Fail(ProcessName, u64, String),
    /// The traffic with a peer has ended.
    Drop(ProcessName),
    /// The engine no longer needs a peer's connection.
    Forget(ProcessName),
    /// Reclaims the send buffers that idle links hold.
    ReclaimBuffers,
    /// An address handle has been made, for which datagrams wait.
    Resolved,
    /// Serves one more VCI.
    AddVci(Box<Vci>),
    /// Ends the VCI whose queue it is in.
    ShutDown,
}

/// One VCI's commands, in order.
#[derive(Clone)]
pub struct Commands(Arc<SegQueue<Command>>, Eventfd);

impl Commands {
    pub fn new(wakes: Eventfd) -> Self {
        Self(Arc::default(), wakes)
    }

    pub fn push(&self, command: Command) {
        self.0.push(command);
        self.1.notify();
    }
}

/// A VCI's handle on the thread. Dropping it waits until what the VCI has sent has arrived.
pub struct ControlThread {
    commands: Commands,
    /// Disconnects once the thread has dropped the VCI.
    dropped: mpsc::Receiver<()>,
    thread: Arc<Thread>,
}

/// The thread ends with its last VCI.
struct Thread {
    handle: Option<JoinHandle<()>>,
    /// A forked child has the handle and not the thread.
    process: u32,
}

impl ControlThread {
    /// Starts a thread, unless there is a `sibling`.
    pub fn start(resources: &Arc<Resources>, sibling: Option<&Self>) -> io::Result<Self> {
        let (alive, dropped) = mpsc::channel();
        let vci = Vci::new(resources.clone(), alive);
        let thread = match sibling {
            Some(sibling) => {
                // It is ahead of the sibling's shutdown, so the thread cannot end without it.
                sibling.commands.push(Command::AddVci(Box::new(vci)));
                sibling.thread.clone()
            }
            None => {
                let handle =
                    Some(twill_transport::threads::spawn("twill-verbs", || run(vec![vci]))?);
                Arc::new(Thread { handle, process: process::id() })
            }
        };
        Ok(Self { commands: resources.commands.clone(), dropped, thread })
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        if self.thread.process == process::id() {
            self.commands.push(Command::ShutDown);
            _ = self.dropped.recv();
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        let handle = self.handle.take();
        if self.process != process::id() {
            return std::mem::forget(handle);
        }
        handle.map(JoinHandle::join);
    }
}

fn run(mut vcis: Vec<Vci>) {
    let mut broken = Vec::new();
    while let Some(any) = vcis.first().map(|vci| vci.resources.clone()) {
        any.commands.1.clear();
        any.registrations.release_stale();
        let mut added = Vec::new();
        for vci in &mut vcis {
            vci.serve(&mut added);
        }
        // A VCI's queues must be gone when its end is reported.
        drop(any);
        let is_new = !added.is_empty();
        vcis.extend(added);
        // Their descriptors' numbers may be given out again.
        vcis.extract_if(.., |vci| vci.has_shut_down()).for_each(|_| broken.clear());
        if !is_new {
            sleep(&mut vcis, &mut broken);
        }
    }
}

/// The descriptors of a device that was removed stay ready for ever, so they are noted as `broken`.
fn sleep(vcis: &mut [Vci], broken: &mut Vec<RawFd>) {
    let all: Vec<_> = vcis.iter().map(|vci| vci.resources.clone()).collect();
    let Some(first) = all.first() else { return };
    let devices = first.rails.iter().map(|rail| rail.domain.device());
    let sources = devices.clone().map(AsFd::as_fd).chain([first.commands.1.as_fd()]);
    let sources = sources.chain(all.iter().flat_map(|resources| resources.datagrams.descriptors()));
    let sources = sources
        .map(|fd| if broken.contains(&fd.as_raw_fd()) { first.commands.1.as_fd() } else { fd });
    let mut watched: Vec<_> =
        sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let limit =
        vcis.iter().map(Vci::deadline).min().map(|it| it.saturating_duration_since(Instant::now()));
    // An early return only costs one more round.
    _ = poll(&mut watched, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref());
    let have_failed =
        watched.iter().filter(|it| it.revents().intersects(PollFlags::ERR | PollFlags::HUP));
    broken.extend(have_failed.map(|it| it.as_fd().as_raw_fd()));
    let mut are_ready = watched.iter().map(|it| !it.revents().is_empty());
    for (device, _) in devices.zip(&mut are_ready).filter(|(_, is_ready)| *is_ready) {
        while let Some(event) = device.next_event() {
            tracing::debug!(device = device.name(), ?event, "asynchronous event");
            vcis.iter_mut().for_each(|vci| vci.handle_event(device.name(), &event));
        }
    }
    let mut are_ready = are_ready.skip(1);
    for vci in vcis {
        vci.is_signalled |=
            are_ready.by_ref().take(first.rails.len() + 1).fold(false, |any, it| any | it);
    }
}
