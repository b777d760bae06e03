//! The network: a Unix socket for each LID, and a stream from each sender to each receiver.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use bytemuck::{Pod, Zeroable};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;

use crate::fields::Fields;

/// Opcodes of send WQEs, which packets use too.
pub mod opcode {
    pub const NOP: u8 = 0x00;
    pub const WRITE: u8 = 0x08;
    pub const WRITE_IMM: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMM: u8 = 0x0b;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
    /// Only in packets: an acknowledgement, with the data of a read or an atomic.
    pub const RESPONSE: u8 = 0xff;
}

pub mod flag {
    pub const DATAGRAM: u8 = 1;
    pub const GRH: u8 = 2;
    pub const SOLICITED: u8 = 4;
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub data_length: u64,
    pub address: u64,
    pub swap_or_add: u64,
    pub compare: u64,
    pub retry_nanoseconds: u64,
    /// The rkey, or a datagram's queue key.
    pub key: u32,
    pub length: u32,
    pub immediate: u32,
    pub psn: u32,
    pub source_qpn: u32,
    pub qpn: u32,
    pub source_lid: u16,
    pub lid: u16,
    pub opcode: u8,
    pub flags: u8,
    pub rnr_retries: u8,
    pub syndrome: u8,
}

/// A whole message, whatever the MTU.
pub struct Packet {
    pub header: Header,
    pub data: Vec<u8>,
}

pub struct Fabric {
    pub lid: u16,
    /// Readable when there is something to receive, or space for what waits to be sent.
    pub epoll: OwnedFd,
    directory: PathBuf,
    listener: UnixListener,
    incoming: Vec<(UnixStream, Vec<u8>)>,
    /// `None` for a peer that is gone. Its socket's name stays, so its LID is never reused.
    outgoing: BTreeMap<u16, Option<(UnixStream, VecDeque<u8>)>>,
}

const LAST_UNICAST_LID: u16 = 0xbfff;

impl Fabric {
    pub fn join(directory: PathBuf) -> io::Result<Self> {
        for lid in 1..=LAST_UNICAST_LID {
            let listener = match UnixListener::bind(directory.join(lid.to_string())) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => continue,
                bound => bound?,
            };
            listener.set_nonblocking(true)?;
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            epoll::add(&epoll, &listener, EventData::new_u64(0), EventFlags::IN)?;
            let (incoming, outgoing) = Default::default();
            return Ok(Self { lid, epoll, directory, listener, incoming, outgoing });
        }
        Err(Errno::ADDRINUSE.into())
    }

    pub fn is_gone(&self, lid: u16) -> bool {
        matches!(self.outgoing.get(&lid), Some(None))
    }

    pub fn send(&mut self, header: Header, data: &[u8]) {
        let connect = || {
            let stream = UnixStream::connect(self.directory.join(header.lid.to_string())).ok()?;
            let (lid, flags) =
                (EventData::new_u64(header.lid.into()), EventFlags::OUT | EventFlags::ET);
            epoll::add(&self.epoll, &stream, lid, flags).ok()?;
            Some((stream, VecDeque::new()))
        };
        if let Some((_, unsent)) = self.outgoing.entry(header.lid).or_insert_with(connect) {
            let header = Header { data_length: data.len() as u64, source_lid: self.lid, ..header };
            unsent.extend(bytemuck::bytes_of(&header));
            unsent.extend(data);
        }
    }

    /// Returns whether anything left.
    pub fn flush(&mut self) -> bool {
        let mut moved = false;
        for peer in self.outgoing.values_mut() {
            while let Some((stream, unsent)) =
                peer.as_mut().filter(|(_, unsent)| !unsent.is_empty())
            {
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                match rustix::net::send(stream, unsent.as_slices().0, flags) {
                    Ok(sent) => drop(unsent.drain(..sent)),
                    Err(Errno::AGAIN) => break,
                    Err(_) => *peer = None,
                }
                moved = true;
            }
        }
        moved
    }

    pub fn receive(&mut self) -> Vec<Packet> {
        let mut ready = Vec::with_capacity(64);
        let _ = epoll::wait(
            &self.epoll,
            rustix::buffer::spare_capacity(&mut ready),
            Some(&Default::default()),
        );
        let mut packets = Vec::new();
        for epoll::Event { flags, data, .. } in ready {
            match data.u64() {
                0 => self.accept(),
                token @ INCOMING.. => self.read((token - INCOMING) as i32, &mut packets),
                lid if flags.contains(EventFlags::HUP) => {
                    drop(self.outgoing.insert(lid as u16, None))
                }
                _ => {}
            }
        }
        packets
    }

    fn accept(&mut self) {
        while let Ok((stream, _)) = self.listener.accept() {
            let token = EventData::new_u64(INCOMING + stream.as_raw_fd() as u64);
            stream.set_nonblocking(true).expect("a new socket takes flags");
            epoll::add(&self.epoll, &stream, token, EventFlags::IN).expect("epoll has space");
            self.incoming.push((stream, Vec::new()));
        }
    }

    fn read(&mut self, fd: i32, packets: &mut Vec<Packet>) {
        self.incoming.retain_mut(|(stream, bytes)| {
            if stream.as_raw_fd() != fd {
                return true;
            }
            let open =
                stream.read_to_end(bytes).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            let mut used = 0;
            loop {
                let (header, start) = (bytes.at::<Header>(used), used + size_of::<Header>());
                let Some(data) = bytes.get(start..start + header.data_length as usize) else {
                    break;
                };
                used = start + data.len();
                packets.push(Packet { header, data: data.to_vec() });
            }
            bytes.drain(..used);
            if !open {
                // Closing does not do this while a forked child has the descriptor.
                let _ = epoll::delete(&self.epoll, &*stream);
            }
            open
        });
    }
}

/// An epoll token is 0 for the listener, a LID for an outgoing stream, or this plus a descriptor.
const INCOMING: u64 = 1 << 16;
