//! TCP between a parent and an agent, each of which shows the other a token first.

use std::{
    collections::VecDeque,
    io::{self, Read},
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
};
use twill_transport::JobKey;

use crate::{Poller, Ready};

/// How many connections may have shown no token yet. The oldest makes way for another.
const MAX_UNAUTHENTICATED: usize = 16;

/// Accepts the connections that begin with a token, and closes any other.
pub struct Acceptor {
    listener: TcpListener,
    token: JobKey,
    /// With what each has sent so far.
    unauthenticated: VecDeque<(TcpStream, Vec<u8>)>,
}

impl Acceptor {
    pub fn new(listener: TcpListener, token: [u8; 16]) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener, token: JobKey(token), unauthenticated: VecDeque::new() })
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        poller.readable(&self.listener);
        self.unauthenticated.iter().for_each(|(socket, _)| poller.readable(socket));
    }

    pub fn accept(&mut self, ready: &Ready) -> Option<TcpStream> {
        if ready.contains(&self.listener)
            && let Ok((socket, _)) = self.listener.accept()
            && socket.set_nonblocking(true).is_ok()
        {
            self.unauthenticated.push_front((socket, Vec::new()));
            self.unauthenticated.truncate(MAX_UNAUTHENTICATED);
        }
        let index = self.unauthenticated.iter().position(|(socket, _)| ready.contains(socket))?;
        let (socket, mut token) = self.unauthenticated.remove(index)?;
        let missing = (size_of::<JobKey>() - token.len()) as u64;
        let read = (&socket).take(missing).read_to_end(&mut token);
        if read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            self.unauthenticated.insert(index, (socket, token));
            return None;
        }
        (JobKey(token.try_into().ok()?) == self.token && tune(&socket).is_ok()).then_some(socket)
    }
}

/// Begins to connect. The socket becomes writable when that has succeeded or failed.
pub fn connect(address: SocketAddr) -> Result<OwnedFd, Errno> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    tune(&socket)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error),
    }
}

/// Has frames leave at once, and a dead host noticed even by a job that sends no heartbeats.
pub fn tune(socket: impl AsFd) -> Result<(), Errno> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    // With the kernel's nine probes, that allows for the longest `TWILL_PEER_TIMEOUT`.
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(100))?;
    sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(100))
}

#[cfg(test)]
mod tests {
    use std::{io::Write, time::Instant};

    use super::*;

    #[test]
    fn only_the_token_is_accepted_however_many_connections_stay_silent() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let mut acceptor = Acceptor::new(listener, [7; 16]).unwrap();
        let send = |bytes: &[u8]| {
            let mut socket = TcpStream::connect(address).unwrap();
            socket.write_all(bytes).map(|()| socket).unwrap()
        };
        let silent = (0..2 * MAX_UNAUTHENTICATED).map(|_| send(b""));
        let _others: Vec<_> = silent.chain([send(&[8; 16]), send(&[7; 15])]).collect();
        let (right, deadline) = (send(&[7; 16]), Instant::now() + Duration::from_secs(60));
        let accepted = loop {
            assert!(
                Instant::now() < deadline && acceptor.unauthenticated.len() <= MAX_UNAUTHENTICATED
            );
            let mut poller = Poller::default();
            poller.wake_at(Some(deadline));
            acceptor.watch(&mut poller);
            let ready = poller.wait().unwrap();
            if let Some(socket) = acceptor.accept(&ready) {
                break socket;
            }
        };
        assert_eq!(accepted.peer_addr().unwrap(), right.local_addr().unwrap());
    }
}
