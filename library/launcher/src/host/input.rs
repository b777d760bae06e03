//! The pipes to the standard input of a host's processes, which all get the same bytes.

use std::{io, os::fd::OwnedFd};

use crate::{Poller, Report, pipe::WriteQueue};

#[derive(Default)]
pub struct Inputs {
    pipes: Vec<WriteQueue>,
    /// What to do once all is written.
    next: Option<Next>,
}

enum Next {
    RequestMore,
    Close,
}

impl Inputs {
    pub fn add(&mut self, pipe: OwnedFd) -> io::Result<()> {
        WriteQueue::new(pipe).map(|pipe| self.pipes.push(pipe))
    }

    /// No bytes mean the end.
    pub fn write(&mut self, bytes: &[u8]) {
        self.pipes.iter_mut().for_each(|pipe| pipe.enqueue(bytes));
        self.next = Some(if bytes.is_empty() { Next::Close } else { Next::RequestMore });
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        self.pipes.iter().for_each(|pipe| pipe.watch(poller));
    }

    /// Writes what it can, and returns the reply to [`Self::write`] once it is due.
    pub fn advance(&mut self) -> Option<Report> {
        self.pipes.iter_mut().for_each(WriteQueue::flush);
        let next = self.next.take_if(|_| self.pipes.iter().all(|pipe| pipe.backlog() == 0))?;
        self.pipes.retain(|pipe| matches!(next, Next::RequestMore) && !pipe.is_broken());
        Some(if self.pipes.is_empty() { Report::InputClosed } else { Report::InputTaken })
    }
}
