//! The arguments and the result of one `poll(2)`, gathered from the parts of an event loop.
//!
//! Not epoll: it refuses regular files, which the standard streams may be, and a registration
//! outlives `close` while a child that the application forked holds the descriptor.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
    time::Instant,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

/// The descriptors and the deadline to wait for.
#[derive(Default)]
pub struct Poller<'a> {
    descriptors: Vec<PollFd<'a>>,
    deadline: Option<Instant>,
}

/// Whether each descriptor had an event, by its number.
pub struct Ready(Vec<bool>);

impl<'a> Poller<'a> {
    /// Ends the wait when `source` is readable.
    pub fn readable(&mut self, source: &'a impl AsFd) {
        self.descriptors.push(PollFd::new(source, PollFlags::IN));
    }

    /// Ends the wait when `sink` is writable.
    pub fn writable(&mut self, sink: &'a impl AsFd) {
        self.descriptors.push(PollFd::new(sink, PollFlags::OUT));
    }

    /// Ends the wait by `deadline`.
    pub fn wake_at(&mut self, deadline: Option<Instant>) {
        self.deadline = self.deadline.into_iter().chain(deadline).min();
    }

    /// Waits. A signal may end the wait with nothing ready.
    pub fn wait(mut self) -> io::Result<Ready> {
        let left = self.deadline.map(|it| it.saturating_duration_since(Instant::now()));
        match poll(&mut self.descriptors, left.and_then(|it| Timespec::try_from(it).ok()).as_ref())
        {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut ready = Vec::new();
        for descriptor in self.descriptors.iter().filter(|it| !it.revents().is_empty()) {
            let number = descriptor.as_fd().as_raw_fd() as usize;
            ready.resize(ready.len().max(number + 1), false);
            ready[number] = true;
        }
        Ok(Ready(ready))
    }
}

impl Ready {
    /// Whether `descriptor` had an event.
    pub fn contains(&self, descriptor: impl AsFd) -> bool {
        self.0.get(descriptor.as_fd().as_raw_fd() as usize) == Some(&true)
    }
}
