//! Accepting rings from peers, after a check of their user and job key.

use std::{collections::BTreeMap, os::fd::OwnedFd};

use bytemuck::Zeroable;
use rustix::{
    io::{Errno, Result, fcntl_dupfd_cloexec},
    net,
};
use twill_transport::{JobKey, ProcessName, descriptors};

use crate::{
    attach::PeerMemory,
    connection::{Connection, SOCKET_FLAGS, new_socket},
    heap::View,
    help::Helper,
    inbound::Inbound,
    local::{Local, Token},
    pairs::Pairs,
    segment::Segment,
    wire::{Hello, Signal, VERSION},
};

/// What came of a connection.
pub enum Arrival {
    Ring {
        inbound: Box<Inbound>,
        takes_barriers: bool,
    },
    /// A peer with the right key had to be turned away.
    Failed(ProcessName, Errno),
}

pub struct Listener {
    pub socket: OwnedFd,
    /// Given up when descriptors run out, to accept a peer and tell it so.
    spare: Option<OwnedFd>,
    /// Connections that have not said hello yet, and their pids.
    callers: BTreeMap<Token, (Connection, libc::pid_t)>,
    pub pairs: Pairs,
}

impl Listener {
    pub fn open(local: &Local) -> Result<Self> {
        let socket = new_socket()?;
        net::bind(&socket, &local.address.socket()?)?;
        // The kernel cuts this down to its own limit.
        net::listen(&socket, i32::MAX)?;
        let spare = Some(descriptors::open(|| fcntl_dupfd_cloexec(&local.bell_file, 0))?);
        Ok(Self { socket, spare, callers: BTreeMap::new(), pairs: Pairs::default() })
    }

    /// Accepts the connections that wait, and gives those that have said hello, oldest first.
    pub fn arrivals(&mut self, local: &Local, next_token: &mut Token) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        for (token, caller) in std::mem::take(&mut self.callers) {
            arrivals.extend(self.greet(local, token, caller));
        }
        while let Some(connection) = self.accept() {
            *next_token += 1;
            if let Ok(pid) = connection.peer_of_same_user()
                && local.watch(&connection, *next_token).is_ok()
            {
                arrivals.extend(self.greet(local, *next_token, (connection, pid)));
            }
        }
        self.spare = self.spare.take().or_else(|| fcntl_dupfd_cloexec(&local.bell_file, 0).ok());
        arrivals
    }

    pub fn awaits(&self, token: Token) -> bool {
        self.callers.contains_key(&token)
    }

    fn accept(&mut self) -> Option<Connection> {
        loop {
            match descriptors::open(|| net::accept_with(&self.socket, SOCKET_FLAGS)) {
                Ok(socket) => return Some(Connection(socket)),
                Err(Errno::MFILE | Errno::NFILE) => drop(self.spare.take()?),
                Err(_) => return None,
            }
        }
    }

    fn greet(
        &mut self,
        local: &Local,
        token: Token,
        (connection, pid): (Connection, libc::pid_t),
    ) -> Option<Arrival> {
        let mut hello = Hello::zeroed();
        let Some(packet) = connection.peek(bytemuck::bytes_of_mut(&mut hello)) else {
            self.callers.insert(token, (connection, pid));
            return None;
        };
        connection.listen();
        let turn_away = |signal| {
            local.unwatch(&connection);
            connection.close(signal);
        };
        let understood = packet.len == size_of::<Hello>() && hello.address.version == VERSION;
        if !understood || JobKey(hello.key) != local.identity.key {
            turn_away(Signal::WrongKey);
            return None;
        }
        let peer = ProcessName::from_bits(hello.name);
        let segments = packet.files.and_then(|files| match &files[..] {
            [ring, bell, heap @ ..] => {
                let heap = heap.first().filter(|_| local.address.shares_heaps != 0);
                Ok(((Segment::adopt(ring)?, Segment::adopt(bell)?), heap.and_then(View::adopt)))
            }
            _ => Err(Errno::PROTO),
        });
        match segments {
            Ok((segments, heap)) => {
                let mut memory = PeerMemory::new(pid, &hello.address, &local.address);
                memory.heap = heap;
                let helper = Helper::new(memory);
                let pair = self.pairs.with(local, peer, &hello.address);
                // SAFETY: a link passes its ring once, and `pair` is for its process.
                let inbound =
                    unsafe { Inbound::new(peer, token, connection, segments, helper, pair) };
                let mut inbound = Box::new(inbound);
                inbound.welcome(local);
                Some(Arrival::Ring { inbound, takes_barriers: hello.address.takes_barriers != 0 })
            }
            Err(errno) => {
                let full = errno == Errno::MFILE;
                turn_away(if full { Signal::OutOfDescriptors } else { Signal::CannotMap });
                Some(Arrival::Failed(peer, errno))
            }
        }
    }
}

impl Drop for Listener {
    /// Peers that were never accepted must not take this for a death.
    fn drop(&mut self) {
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
        for (connection, _) in std::mem::take(&mut self.callers).into_values() {
            connection.close(Signal::Goodbye);
        }
        while let Some(connection) = self.accept() {
            connection.close(Signal::Goodbye);
        }
    }
}
