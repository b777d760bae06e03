//! The descriptors from which a program reads completion events and asynchronous events.

use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::fields::Fields;

/// From `enum ibv_event_type`.
#[derive(Clone, Copy)]
pub enum Event {
    CqError = 0,
    QpRequestError = 2,
    QpAccessError = 3,
    SrqLimitReached = 15,
    LastWqeReached = 16,
}

pub struct Channel {
    writer: OwnedFd,
    reader: OwnedFd,
}

impl Channel {
    /// Also gives the descriptor that the program will own.
    pub fn open() -> rustix::io::Result<(Arc<Self>, RawFd)> {
        let (writer, reader) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let programs = rustix::io::fcntl_dupfd_cloexec(&reader, 0)?.into_raw_fd();
        Ok((Arc::new(Self { writer, reader }), programs))
    }

    fn send(&self, record: &[u8]) -> bool {
        net::send(&self.writer, record, SendFlags::DONTWAIT).is_ok()
    }
}

/// One object's events on one channel.
pub struct Source {
    channel: Arc<Channel>,
    user_handle: u64,
    sent: u32,
}

impl Source {
    pub fn new(channel: &Arc<Channel>, user_handle: u64) -> Self {
        Self { channel: channel.clone(), user_handle, sent: 0 }
    }

    pub fn notify(&mut self) {
        self.sent += u32::from(self.channel.send(&self.user_handle.to_ne_bytes()));
    }

    pub fn raise(&mut self, event: Event) {
        let mut record = [0; 16];
        record.set(0, self.user_handle);
        record.set(8, event as u32);
        self.sent += u32::from(self.channel.send(&record));
    }

    /// Withdraws unread events, and says how many were read. libibverbs waits until that many are
    /// acknowledged.
    pub fn close(mut self) -> u32 {
        let (mut record, mut others) = ([0; 16], Vec::new());
        while self.sent > 0
            && let Ok((length, _)) =
                net::recv(&self.channel.reader, &mut record, RecvFlags::DONTWAIT)
        {
            if record.at::<u64>(0) == self.user_handle {
                self.sent -= 1;
            } else {
                others.push(record[..length].to_vec());
            }
        }
        for record in others {
            self.channel.send(&record);
        }
        self.sent
    }
}
