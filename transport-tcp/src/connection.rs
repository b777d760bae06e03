//! A socket whose other end has proved itself, shared by its reader and at most one link.

use std::{
    io,
    net::SocketAddr,
    os::fd::OwnedFd,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use rustix::net::{Shutdown, shutdown};
use twill_transport::{Error, Kind, ProcessName};

use crate::{
    frame::{FAREWELL, HEADER_LEN},
    socket,
};

/// The longest that closing waits for the peer's kernel to acknowledge the last messages.
const LINGER: Duration = Duration::from_secs(2);

pub struct Connection {
    pub socket: OwnedFd,
    pub peer: ProcessName,
    pub remote: SocketAddr,
    /// Set by the reader once it has delivered all that there will be.
    pub ending: OnceLock<Ending>,
    /// Why a write failed. The kernel tells only one caller, and the reader has to report it.
    write_error: OnceLock<String>,
    has_had_writer: AtomicBool,
}

pub struct Ending {
    /// Whether the peer had said farewell.
    pub orderly: bool,
    pub error: Error,
}

impl Connection {
    pub fn new(socket: OwnedFd, peer: ProcessName, remote: SocketAddr) -> Arc<Self> {
        let (ending, write_error, has_had_writer) = Default::default();
        Arc::new(Self { socket, peer, remote, ending, write_error, has_had_writer })
    }

    /// The right to send, which is given once.
    pub fn writer(self: &Arc<Self>) -> Option<Writer> {
        (!self.has_had_writer.swap(true, Relaxed)).then(|| Writer(self.clone()))
    }

    pub fn is_local(&self) -> bool {
        self.remote.ip().is_loopback()
    }

    pub fn error(&self, cause: &str) -> Error {
        Error::Lost {
            kind: Kind::Tcp,
            peer: self.peer,
            reason: format!("{}: {cause}", self.remote),
        }
    }

    pub fn write_error(&self) -> Option<&str> {
        self.write_error.get().map(String::as_str)
    }

    /// Gives up writing, and makes the reader come to the end of the stream.
    pub fn break_off(&self, error: &io::Error) {
        self.write_error.get_or_init(|| error.to_string());
        _ = shutdown(&self.socket, Shutdown::Both);
    }

    fn has_data_in_flight(&self) -> bool {
        // Loopback loses nothing, so there is no need to wait for a delayed acknowledgement.
        let measure = if self.is_local() { socket::unsent } else { socket::unacknowledged };
        measure(&self.socket) > HEADER_LEN
    }
}

impl Drop for Connection {
    /// A closed socket answers input with a reset, which discards what it has yet to deliver.
    fn drop(&mut self) {
        let is_open = self.ending.get().is_none() && self.write_error().is_none();
        let deadline = Instant::now() + LINGER;
        while is_open && Instant::now() < deadline {
            match socket::receive(&self.socket, &mut [0; 16 << 10]) {
                Ok(0) if self.has_data_in_flight() => thread::sleep(Duration::from_millis(1)),
                Ok(0) | Err(_) => break,
                Ok(_) => {}
            }
        }
        // A forked child may hold the descriptor too.
        _ = shutdown(&self.socket, Shutdown::Both);
    }
}

/// The sending half of a connection. Dropping it says farewell.
pub struct Writer(pub Arc<Connection>);

impl Drop for Writer {
    fn drop(&mut self) {
        // If this fails, the peer is gone or is right to report a loss.
        _ = socket::send(&self.0.socket, bytemuck::bytes_of(&FAREWELL), &[]);
    }
}
