//! Nonblocking reads and writes.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{buffer::spare_capacity, io::Errno};

use crate::Poller;

/// What a nonblocking `source` holds, which may be nothing, or `None` at its end.
pub fn read_some(source: impl AsFd) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(64 << 10);
    match rustix::io::read(source, spare_capacity(&mut bytes)) {
        Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => Some(bytes),
        Ok(0) | Err(_) => None,
    }
}

/// A descriptor, and the bytes that it has not yet accepted. Once its reader is gone, bytes are
/// dropped. The thread must ignore or block `SIGPIPE`.
pub struct WriteQueue {
    sink: OwnedFd,
    waiting: VecDeque<u8>,
    broken: bool,
}

impl WriteQueue {
    /// Makes `sink` nonblocking.
    pub fn new(sink: impl Into<OwnedFd>) -> io::Result<Self> {
        let sink = sink.into();
        rustix::io::ioctl_fionbio(&sink, true)?;
        Ok(Self { sink, waiting: VecDeque::new(), broken: false })
    }

    /// Writes `bytes` now or later.
    pub fn push(&mut self, bytes: &[u8]) {
        self.enqueue(bytes);
        self.flush();
    }

    /// Keeps `bytes` for the next [`Self::flush`].
    pub fn enqueue(&mut self, bytes: &[u8]) {
        self.waiting.extend(bytes);
    }

    /// Writes as much as it can without blocking.
    pub fn flush(&mut self) {
        while !self.waiting.is_empty() {
            match rustix::io::write(&self.sink, self.waiting.as_slices().0) {
                Ok(count) => drop(self.waiting.drain(..count)),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                Err(_) => (self.waiting, self.broken) = (VecDeque::new(), true),
            }
        }
    }

    /// Whether the reader is known to be gone.
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// The number of bytes not yet written.
    pub fn backlog(&self) -> usize {
        self.waiting.len()
    }

    /// Has `poller` wake when more can be written.
    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        if self.backlog() > 0 {
            poller.writable(&self.sink);
        }
    }
}

impl AsFd for WriteQueue {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.sink.as_fd()
    }
}
