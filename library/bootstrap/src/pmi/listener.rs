//! A new PMI connection to `twill run`, for a rank whose wrapper has closed the inherited one.
//!
//! Each host has one abstract datagram socket. A rank sends it a token and one end of a socket
//! pair, so the host keeps no state for a sender without a token. Any process can send to an
//! abstract name, and bind it once it is free, so the host replies with a second token.

use std::{
    env,
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram, UnixStream},
    },
    process,
};

use rustix::{
    cmsg_space,
    io::retry_on_intr,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
};
use twill_transport::{JobKey, WorldName};

use super::wire::{decode, encode};

/// Holds the socket's name, a colon, and the rank's tokens.
pub const JOIN_VARIABLE: &str = "PMI_TWILL_JOIN";
const PREFIX: &str = "twill-pmi/";
/// Bounds the work that a flood of requests causes in one round.
const MAX_BATCH: usize = 64;

/// The secrets with which a rank and its host authenticate each other.
pub struct Tokens {
    rank: JobKey,
    host: JobKey,
}

impl Tokens {
    /// A new pair.
    pub fn random() -> io::Result<Self> {
        Ok(Self { rank: JobKey::random()?, host: JobKey::random()? })
    }

    fn parse(text: &str) -> Option<Self> {
        let bytes = decode(text)?;
        let (rank, host) = bytes.split_first_chunk()?;
        Some(Self { rank: JobKey(*rank), host: JobKey(host.try_into().ok()?) })
    }
}

/// A connection whose sender is not yet known to be a rank.
pub struct Request {
    token: JobKey,
    socket: UnixStream,
}

impl Request {
    /// Whether the sender presented the rank's token.
    pub fn has(&self, tokens: &Tokens) -> bool {
        self.token == tokens.rank
    }

    /// Replies with the host's token, and returns the connection.
    pub fn accept(mut self, tokens: &Tokens) -> io::Result<UnixStream> {
        self.socket.set_nonblocking(true)?;
        self.socket.write_all(&tokens.host.0)?;
        Ok(self.socket)
    }
}

/// The host's socket. It is readable when a request is pending.
pub struct Listener {
    socket: UnixDatagram,
    name: String,
}

impl Listener {
    /// Binds a new, random name.
    pub fn bind() -> io::Result<Self> {
        let name = format!("{PREFIX}{}/{}", process::id(), WorldName::random()?.bits());
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        Ok(Self { socket, name })
    }

    /// The value of [`JOIN_VARIABLE`] for the rank that has `tokens`.
    pub fn address(&self, tokens: &Tokens) -> String {
        format!("{}:{}", self.name, encode(&[tokens.rank.0, tokens.host.0].concat()))
    }

    /// A batch of the pending requests. Malformed ones are dropped.
    pub fn requests(&self) -> impl Iterator<Item = Request> {
        (0..MAX_BATCH).map_while(|_| self.receive().ok()).flatten()
    }

    fn receive(&self) -> io::Result<Option<Request>> {
        let (mut token, mut space) = ([0; 16], [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        recvmsg(&self.socket, &mut [IoSliceMut::new(&mut token)], &mut control, flags)?;
        let socket = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok(socket.map(|socket| Request { token: JobKey(token), socket: socket.into() }))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The id of the process whose listener this process's environment names.
pub(crate) fn owner() -> Option<u32> {
    env::var(JOIN_VARIABLE).ok()?.strip_prefix(PREFIX)?.split_once('/')?.0.parse().ok()
}

/// Connects to an `address` that a [`Listener`] gave.
pub fn connect(address: &str) -> io::Result<UnixStream> {
    let parsed = address.split_once(':').and_then(|(name, it)| Some((name, Tokens::parse(it)?)));
    let (name, tokens) = parsed.ok_or_else(|| io::Error::other("its address is damaged"))?;
    let (mut ours, theirs) = UnixStream::pair()?;
    let sender = UnixDatagram::unbound()?;
    sender.connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let (descriptors, token) = ([theirs.as_fd()], [IoSlice::new(&tokens.rank.0)]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    retry_on_intr(|| sendmsg(&sender, &token, &mut control, SendFlags::NOSIGNAL))?;
    // So that a refusal closes the connection.
    drop(theirs);
    let mut answer = [0; 16];
    match ours.read_exact(&mut answer) {
        Ok(()) if JobKey(answer) == tokens.host => Ok(ours),
        _ => Err(io::Error::other("it has no such rank running")),
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    /// Whether a rank that has `claimed` gets a connection from a host that has `known`.
    fn connects(claimed: [u8; 2], known: [u8; 2]) -> bool {
        let tokens =
            |[rank, host]: [u8; 2]| Tokens { rank: JobKey([rank; 16]), host: JobKey([host; 16]) };
        let (listener, known) = (Listener::bind().unwrap(), tokens(known));
        let address = listener.address(&tokens(claimed));
        let rank = thread::spawn(move || connect(&address).is_ok());
        let deadline = Timespec { tv_sec: 60, tv_nsec: 0 };
        assert_eq!(poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&deadline)), Ok(1));
        for request in listener.requests().filter(|request| request.has(&known)) {
            request.accept(&known).unwrap();
        }
        rank.join().unwrap()
    }

    #[test]
    fn both_sides_need_their_token() {
        assert!(connects([1, 2], [1, 2]));
        assert!(!connects([3, 2], [1, 2]));
        assert!(!connects([1, 2], [1, 3]));
    }
}
