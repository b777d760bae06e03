//! One step of a collective: sends and receives that run side by side.

use smallvec::SmallVec;

use crate::{Buffer, Result, comm::Comm, request::Request};

pub(super) struct Round<'a> {
    comm: &'a Comm,
    tag: i32,
    requests: SmallVec<[Request; 4]>,
}

impl<'a> Round<'a> {
    #[inline]
    pub(super) fn new(comm: &'a Comm, tag: i32) -> Self {
        Self { comm, tag, requests: SmallVec::new() }
    }

    #[inline]
    pub(super) fn send(&mut self, data: Buffer, to: u32) {
        self.requests.push(self.comm.send_internal(data, to, self.tag));
    }

    #[inline]
    pub(super) fn receive(&mut self, room: Buffer, from: u32) {
        self.requests.push(self.comm.receive_internal(room, from, self.tag));
    }

    /// Waits for all of them, even after an error, so that none outlives its buffer.
    #[inline]
    pub(super) async fn finish(mut self) -> Result<()> {
        let mut result = Ok(());
        for at in 0..self.requests.len() {
            if let Err(error) = (&mut self.requests[at]).await
                && result.is_ok()
            {
                self.requests.iter().for_each(|request| self.comm.engine().cancel(request));
                result = Err(error);
            }
        }
        result
    }
}
