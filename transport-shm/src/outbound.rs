//! A link's connection. The link signals on it, and the transport listens to it.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex, OnceLock},
};

use rustix::{
    io::{Errno, Result},
    net,
};
use twill_transport::{Error, Identity, Kind, ProcessName};

use crate::{
    bell::Bell,
    connection::{Connection, Heard, Peeked},
    heap::View,
    local::{Local, Token},
    segment::Segment,
    wire::{Address, DIED, Hello, Signal},
};

/// How a connection ended.
pub enum Ending {
    Orderly,
    Failed(&'static str),
}

/// What the peer has passed.
struct Welcome {
    bell: Segment<Bell>,
    /// Until the link takes it.
    heap: Mutex<Option<View>>,
}

pub struct Outbound {
    pub peer: ProcessName,
    pub connection: Connection,
    /// Whether the peer's heap is to be mapped.
    maps_heap: bool,
    /// Set once the peer has accepted the ring.
    welcome: OnceLock<Welcome>,
    /// Why the link is dead.
    death: OnceLock<String>,
}

impl Outbound {
    pub fn new(peer: ProcessName, socket: OwnedFd, maps_heap: bool) -> Self {
        let connection = Connection(socket);
        Self { peer, connection, maps_heap, welcome: OnceLock::new(), death: OnceLock::new() }
    }

    /// Tells the peer of a message in a ring that it had parked.
    pub fn ring_bell(&self, tone: usize) {
        // Without the bell a poke does the same, though only when the peer next tends.
        if self.welcome().is_none_or(|welcome| welcome.bell.ring(tone)) {
            self.connection.signal(Signal::Poke);
        }
    }

    /// Leaves the welcome in the socket, since taking a packet here might take a sleeper's poke.
    fn welcome(&self) -> Option<&Welcome> {
        if self.welcome.get().is_none() {
            self.adopt(self.connection.peek(&mut [0])?);
        }
        self.welcome.get()
    }

    /// Maps what `packet` brings, if it is the welcome.
    fn adopt(&self, packet: Peeked) {
        if let Ok([bell, heap @ ..]) = packet.files.as_deref()
            && let Ok(bell) = Segment::adopt(bell)
        {
            let heap = heap.first().filter(|_| self.maps_heap).and_then(View::adopt);
            let _ = self.welcome.set(Welcome { bell, heap: heap.into() });
        }
    }

    /// The peer's heap, once that has come. It is given once.
    pub fn take_heap(&self) -> Option<View> {
        self.welcome()?.heap.lock().ok()?.take()
    }

    /// Reads the peer's signals, and marks the link dead if they end the connection.
    pub fn listen(&self) -> Option<Ending> {
        let ending = loop {
            // Only what has been looked at is taken, or a welcome's descriptors could be lost.
            if self.welcome.get().is_none() {
                self.adopt(self.connection.peek(&mut [0])?);
            }
            match self.connection.listen() {
                Heard::Nothing => return None,
                Heard::Signal(Signal::Goodbye) => break Ending::Orderly,
                // The peer is not at fault, so only this link fails.
                Heard::Signal(Signal::WrongKey) => {
                    self.kill("it refused the job key; is it part of another job?");
                    break Ending::Orderly;
                }
                Heard::Signal(Signal::OutOfDescriptors) => {
                    break Ending::Failed(
                        "it is out of file descriptors; raise the hard limit (ulimit -Hn)",
                    );
                }
                Heard::Signal(Signal::CannotMap) => {
                    break Ending::Failed(
                        "it could not map the ring; is it out of memory (ulimit -v)?",
                    );
                }
                Heard::Signal(Signal::Welcome | Signal::Poke) => {}
                // The link hung up itself.
                Heard::End if self.death.get().is_some() => break Ending::Orderly,
                Heard::End => break Ending::Failed(DIED),
            }
        };
        self.kill(match ending {
            Ending::Orderly => "the process has closed it",
            Ending::Failed(reason) => reason,
        });
        Some(ending)
    }

    /// Marks the link dead. The first reason stands.
    pub fn kill(&self, reason: &str) {
        let _ = self.death.set(reason.into());
    }

    pub fn is_dead(&self) -> bool {
        self.death.get().is_some()
    }

    pub fn check(&self) -> std::result::Result<(), Error> {
        self.death.get().map_or(Ok(()), |reason| Err(lost(self.peer, reason)))
    }
}

pub fn lost(peer: ProcessName, reason: &str) -> Error {
    Error::Lost { kind: Kind::Shm, peer, reason: reason.into() }
}

/// The handing over of a ring. It takes one attempt, unless the kernel's queues are full.
pub struct Dial {
    pub local: Arc<Local>,
    pub address: Address,
    hello: Hello,
    ring_file: OwnedFd,
    token: Token,
    /// Known once the socket is connected.
    pid: Option<libc::pid_t>,
}

impl Dial {
    pub fn new(
        local: Arc<Local>,
        peer: Identity,
        address: Address,
        ring_file: OwnedFd,
        token: Token,
    ) -> Self {
        local.begin_dialling();
        let name = local.identity.name.bits();
        let hello = Hello { address: local.address, name, key: peer.key.0 };
        Self { local, address, hello, ring_file, token, pid: None }
    }

    /// Gives the peer's pid once the ring is on its way, and `None` if it is too early.
    pub fn attempt(&mut self, connection: &Connection) -> Result<Option<libc::pid_t>> {
        match self.say_hello(connection) {
            Ok(()) => Ok(self.pid),
            Err(Errno::AGAIN | Errno::TOOMANYREFS) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    fn say_hello(&mut self, connection: &Connection) -> Result<()> {
        if self.pid.is_none() {
            net::connect(connection, &self.address.socket()?)?;
            self.pid = Some(connection.peer_of_same_user()?);
            self.local.watch(connection, self.token)?;
        }
        let files: Vec<_> =
            [self.ring_file.as_fd()].into_iter().chain(self.local.files()).collect();
        connection.send(bytemuck::bytes_of(&self.hello), &files)
    }
}

impl Drop for Dial {
    fn drop(&mut self) {
        self.local.end_dialling();
    }
}

/// Why there is no way to the peer, if that is what a failed [`Dial::attempt`] means.
pub fn obstacle(errno: Errno) -> Option<&'static str> {
    match errno {
        Errno::CONNREFUSED | Errno::PIPE | Errno::CONNRESET => {
            Some("it has ended, or is in another network namespace")
        }
        Errno::ACCESS | Errno::PERM => Some("it belongs to another user or sandbox"),
        _ => None,
    }
}
