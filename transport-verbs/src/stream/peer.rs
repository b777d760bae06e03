//! All that is kept for a peer with which nothing is under way.

use crate::select::MAX_PORTS;

pub struct Peer {
    pub instance: u64,
    /// The number of its datagram queue pair on each port of its node.
    pub numbers: [u32; MAX_PORTS],
    pub node: u32,
    /// The stream to it, and the position after the last frame that was queued.
    pub out_stream: u32,
    pub sent: u32,
    /// The stream from it, or 0, and the position before which all has arrived.
    pub in_stream: u32,
    pub received: u32,
    /// The [tick](super::Streams::tick) at which a datagram last came from it.
    pub heard_at: u16,
    /// The traffic to it in one tick, and that tick.
    pub load: u8,
    pub load_at: u16,
    pub status: Status,
    pub flags: Flags,
}

const _: () = assert!(size_of::<Peer>() <= 56);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The engine has a link to it, or has had a message from it.
    InUse,
    /// The engine does not care for it. It is kept while it lives, to recognise repeated datagrams.
    Unused,
    /// It has shut down.
    Left,
    /// It does not answer, and another transport may continue.
    Silent,
    Failed,
}

impl Status {
    pub fn is_alive(self) -> bool {
        matches!(self, Self::InUse | Self::Unused)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Flags(u16);

impl Flags {
    /// A datagram has come from it.
    pub const WAS_HEARD: u16 = 1;
    /// It has been sent this process's ports, or knows them.
    pub const KNOWS_PORTS: u16 = 1 << 1;
    /// It waits to be told that there is room.
    pub const IS_REFUSED: u16 = 1 << 2;
    /// A connection has been asked for, and is neither made nor denied.
    pub const WANTS_CONNECTION: u16 = 1 << 3;
    /// A connection was denied in the tick `load_at`.
    pub const WAS_DENIED: u16 = 1 << 4;
    /// Its adapter answers on a connection, so silence means only that its process is stopped.
    pub const IS_CONNECTED: u16 = 1 << 5;
    /// A connection has failed, and nothing has been acknowledged since.
    pub const IS_SUSPECT: u16 = 1 << 6;
    /// A window's lock may be held through the adapter, which no other transport could release.
    pub const HAS_ATOMICS: u16 = 1 << 7;
    /// It was forgotten after it had shut down.
    pub const HAS_LEFT: u16 = 1 << 8;

    pub fn has(self, any: u16) -> bool {
        self.0 & any != 0
    }

    pub fn set(&mut self, flags: u16, on: bool) {
        self.0 = if on { self.0 | flags } else { self.0 & !flags };
    }
}
